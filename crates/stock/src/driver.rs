//! All that this protocol needs of the world.

use std::net::SocketAddr;

use ripstop_engine::Unreadable;
use ripstop_link::{Driver, Fault, PathId};
use ripstop_memory::{Span, SpanMut};

/// Why a read gave nothing, although it did not have to wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unread {
    /// The connection is over, or could not be made.
    Ended(Fault),
    /// The place cannot be written. The bytes are still there.
    Unwritable,
}

/// The bytes of connections.
pub trait Streams {
    /// Takes both parts, or returns `false` if there is no room now.
    fn write(&mut self, path: PathId, head: &[u8], payload: Span<'_>) -> bool;

    /// Takes the start of some payload, and returns how much: 0 if there is no room.
    fn write_some(&mut self, path: PathId, bytes: Span<'_>) -> Result<usize, Unreadable>;

    /// Ends our direction after what has been written.
    fn end_stream(&mut self, path: PathId);

    /// Reads into `place`, and what follows into `rest`. Gives 0 if nothing has come.
    fn read_some(&mut self, path: PathId, place: SpanMut<'_>, rest: &mut [u8]) -> Result<usize, Unread>;

    /// So many of the bytes that have been read were payload.
    fn count_payload(&mut self, _bytes: usize) {}
}

/// Connections, which are paths to the driver of the endpoint's links too.
pub trait Sockets: Driver + Streams {
    /// Starts a connection from the endpoint's own address, which is what the peer will know us by.
    fn connect(&mut self, path: PathId, peer: SocketAddr) -> Result<(), Fault>;

    /// Where a dial came from, unless it has been reset.
    fn source(&mut self, path: PathId) -> Option<SocketAddr>;

    /// Reads more of a dial that has yet to be adopted. Gives 0 if no more has come.
    fn read_dial(&mut self, path: PathId, place: &mut [u8]) -> usize;

    /// Makes a stream of a dial that a listener gave.
    fn adopt(&mut self, path: PathId, peer: SocketAddr);

    /// The handshake is done.
    fn begin(&mut self, path: PathId, peer: SocketAddr);

    /// While a connection is paused, neither its bytes nor its end make it ready.
    fn set_paused(&mut self, path: PathId, paused: bool);

    /// A passive endpoint has been dialled. The path is now the driver's alone.
    fn request(&mut self, path: PathId, peer: SocketAddr, note: Vec<u8>);
}
