//! The one interface to paths of every kind.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ripstop_engine::{Header, LinkId, Position, Rdma, Unreadable};
use ripstop_memory::{Span, SpanMut};
use slotmap::Key;

use crate::handshake::{Admission, Bytes, Ciphers, Introduction};
use crate::link::Reason;

slotmap::new_key_type! {
    /// A path, from its dial or its arrival at a listener until it is closed.
    pub struct PathId;
}

impl PathId {
    /// A small number that no other open path has, for indexing a table.
    #[inline]
    pub fn index(self) -> usize {
        self.data().as_ffi() as u32 as usize
    }
}

/// Where a dial goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// To the endpoint with this address and that context of it, if it is on this host.
    Local(SocketAddr, u16),
    /// To the address, which is the peer's on its `network`th network.
    #[allow(missing_docs)]
    Remote { address: SocketAddr, network: usize },
    /// To a port that nothing listens on. A refusal shows that the host is there.
    Probe(SocketAddr),
    /// To the address, by plain TCP, for one greeting each way.
    Inquiry(SocketAddr),
}

/// Where a dial came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// This host, by shared memory.
    Local,
    /// This address.
    Remote(IpAddr),
}

/// Why a path did not get through its handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Fault {
    #[error("nothing listens there")]
    Refused,
    #[error("there is no route to its host")]
    Unreachable,
    #[error("it has too many dials waiting")]
    Busy,
    #[error("descriptors or memory have run out")]
    Shortage,
    #[error("the connection was reset")]
    Reset,
    #[error("it hung up before the handshake was done: it died, or is not ripstop")]
    HungUp,
    #[error("the two sides have no path in common that works")]
    Unusable,
}

/// Why a path delivers nothing more. All that arrived before has been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closed {
    /// The peer closed the link on purpose.
    Goodbye,
    /// The peer hung up without a goodbye, or the path cannot be replaced.
    Lost,
    /// A reset came from the other end. The network sends those, and so does a process that dies with bytes unread.
    Reset,
    /// It failed at this end.
    Failed,
    /// The kernel gave up on a silent host, after at least half of the peer timeout.
    TimedOut,
    /// The peer sent something that no correct peer sends.
    Broken(&'static str),
}

/// What the kernel knows of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// The peer's host has not yet answered the dial.
    Connecting,
    /// That host has all that was written.
    Idle,
    /// Bytes are in flight or wait for the peer to read, and its host answers.
    Busy,
    /// Bytes are being sent again, and nothing has been heard for this long.
    Silent(Duration),
}

/// News for an endpoint's owner.
#[allow(missing_docs)]
pub enum Notice {
    /// A passive endpoint has been dialled. The path is now the driver's alone.
    Request { path: PathId, admission: Box<Admission> },
    /// A peer has proved that it may look in. The path is now the driver's alone.
    Inspection { path: PathId, admission: Box<Admission> },
    /// A link's first handshake is done.
    Linked { peer: SocketAddr, note: Vec<u8> },
    /// A link has ended, or a dial has failed. With `last`, the peer has no other.
    Ended { peer: SocketAddr, reason: Reason, last: bool },
}

/// Takes what a path delivers.
pub trait Receiver {
    /// A whole frame. The payload may lie in memory that the peer can still write.
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed>;

    /// A run of frames, all of which must be taken unless one is refused.
    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        frames.try_for_each(|(header, payload)| self.frame(&header, payload))
    }

    /// Calls `fill` with the place for a lane's next bytes, which must not be empty. `fill` returns
    /// how many it put there.
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed>;

    /// Whether a send can now end. Its program may be waiting for that to post the receive for what comes next.
    fn frees_a_send(&self) -> bool {
        false
    }

    /// Whether the link would outlive this path.
    fn may_resume(&self) -> bool {
        false
    }

    /// The place that the last [`Receiver::chunk`] gave could not be written. Unless this ends the path, the
    /// next must give another.
    fn unwritable(&mut self, _lane: u8) -> Result<(), Closed> {
        Err(Closed::Lost)
    }
}

/// Hands a chunk that is already in memory to a receiver.
#[inline]
pub fn deliver_chunk(receiver: &mut impl Receiver, lane: u8, mut bytes: Span<'_>) -> Result<(), Closed> {
    while !bytes.is_empty() {
        receiver.chunk(lane, |place| {
            let copied = place.copy_cold_from(bytes);
            bytes = bytes.skip(copied);
            copied
        })?;
    }
    Ok(())
}

/// All that links need of the world. It calls [`Links::on_ready`](crate::Links::on_ready) for a path that has
/// something to read, has ended, or has room again.
pub trait Driver {
    /// The time.
    fn now(&self) -> Instant;

    /// Has [`Links::on_timer`](crate::Links::on_timer) called no later than `time`.
    fn wake_at(&mut self, time: Instant);

    /// Bytes that nobody can guess.
    fn random(&mut self) -> [u8; 32];

    /// Tells the endpoint's owner.
    fn notify(&mut self, notice: Notice);

    /// Whether a peer's address on another network may be dialled.
    fn may_dial(&mut self, address: IpAddr) -> bool;

    /// Starts a path. `hello` is given the driver's offer of a faster network, and makes the first greeting.
    fn open(
        &mut self,
        path: PathId,
        route: Route,
        hello: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault>;

    /// The next greeting, once it is whole.
    fn greeting(&mut self, path: PathId) -> Result<Option<Bytes>, Fault>;

    /// Writes a greeting. If that fails, reading tells why.
    fn greet(&mut self, path: PathId, greeting: &[u8]);

    /// Whether the kernel says that a process of our own user, on this host, has the other end.
    fn is_same_user(&mut self, path: PathId) -> bool;

    /// Until it is accepted, what arrives on a path is no reason to call [`Links::on_ready`](crate::Links::on_ready).
    fn set_aside(&mut self, path: PathId);

    /// Enciphers all the records of a path to another host. None has been written or read yet.
    fn encrypt(&mut self, path: PathId, ciphers: Ciphers);

    /// Takes a dial that has proved itself, and writes what `welcome` makes of the answer to its offer.
    fn accept(
        &mut self,
        path: PathId,
        hello: &Introduction,
        welcome: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault>;

    /// Takes the welcome on a path that we dialled.
    fn welcomed(&mut self, path: PathId, welcome: &Introduction) -> Result<(), Fault>;

    /// From now on the path carries this link.
    fn start(&mut self, path: PathId, link: LinkId, peer: SocketAddr);

    /// Takes a whole frame, or returns `false` if there is no room now.
    fn send(&mut self, path: PathId, header: &Header, payload: Span<'_>) -> bool;

    /// Whether those may be [long ones](ripstop_engine::Sink::send_long).
    fn takes_long_frames(&self, _path: PathId) -> bool {
        false
    }

    /// Takes the start of `bytes` as a chunk, and returns how much. With a `position`, the path may have moved
    /// them [ahead](crate::Links::may_move_ahead), or may wait until it has.
    fn push(
        &mut self,
        path: PathId,
        lane: u8,
        bytes: Span<'_>,
        position: Option<Position>,
    ) -> Result<usize, Unreadable>;

    /// Whether pushing these bytes would find them all there.
    fn is_readable(&self, bytes: Span<'_>) -> bool;

    /// All that the path has taken must arrive, even if the process exits now.
    fn owe(&mut self, path: PathId);

    /// How many of those bytes the peer's host has still to take.
    fn debt(&mut self, path: PathId) -> u64;

    /// The same for all the bytes that the path has taken.
    fn backlog(&mut self, path: PathId) -> u64;

    /// From now on the path takes nothing while about this much waits to leave.
    fn limit_unsent(&mut self, path: PathId, bytes: usize);

    /// Delivers some of what has arrived, and returns whether anything had.
    fn read(&mut self, path: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed>;

    /// Tells a silent host from a slow peer.
    fn health(&mut self, path: PathId) -> Health;

    /// Whether the other end has closed, even if what it sent has not all been read.
    fn has_hung_up(&mut self, path: PathId) -> bool;

    /// See [`Sink::rdma`](ripstop_engine::Sink::rdma).
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// Makes the coming hang-up a goodbye.
    fn say_goodbye(&mut self, path: PathId);

    /// Hangs up, after what has been written. The peer takes that for the end of the link.
    fn close(&mut self, path: PathId);

    /// Resets the path, which the peer takes for the end of that path alone. Returns whether anything had left.
    fn abort(&mut self, path: PathId) -> bool;
}
