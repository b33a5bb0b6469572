//! Paths over a network other than TCP: verbs, or a vendor's libfabric.
//!
//! Such a path starts as a TCP socket, which stays as its *control socket* and tells of the peer's death. Its records are
//! packed into numbered **packets**. A packet goes by the [`Carrier`] once that has been shown to work, and
//! until then, or when the carrier will not take it, is *relayed* over the control socket. A closing link relays
//! what it owes and has not had acknowledged, so no promise depends on how a carrier shuts down.

#[allow(unsafe_code)]
mod buffer;
mod bulk;
mod control;
mod device;
mod format;
mod landed;
mod note;
mod path;
mod pulse;
mod window;

use std::io;
use std::os::fd::BorrowedFd;

use ripstop_engine::{LinkId, Rdma};
use ripstop_memory::SpanMut;

pub use buffer::Buffer;
pub(crate) use buffer::{PACKET_MAX, Registration, SLAB_BUFFERS};
pub(crate) use bulk::{Bulk, Streams, Verdict};
pub use control::ControlSocket;
pub use device::{Arrival, PacketDevice};
pub(crate) use format::token_of;
pub(crate) use landed::Landed;
pub(crate) use note::{LanderNote, Note, WriterNote};
pub use path::PacketPath;
pub(crate) use window::WINDOW_MAX;

use crate::Count;

/// Names a link to its carrier. It is random, and only the peer is told it.
pub type Token = u64;

/// The work that a carrier has been given, for the summary.
#[derive(Default)]
pub struct Work {
    /// Sends, writes and changes to windows posted.
    pub requests: Count,
    /// Registrations of the caller's memory.
    pub registrations: Count,
    /// Payload bytes that were copied through packets, in or out.
    pub copied: Count,
    /// Packet bytes that went over the control socket instead.
    pub relayed: Count,
    /// Bytes that the adapter has read from peers' regions by itself.
    pub read: Count,
    /// And that it has been given to write to them.
    pub written: Count,
}

/// Moves whole packets between buffers of ours. It may reorder them, but must say if it loses one.
pub(crate) trait Carrier: Send {
    /// Both ends must have the same.
    fn name(&self) -> &str;

    /// Makes a link's channel, and returns what the peer needs to reach it.
    fn open(&mut self, token: Token) -> io::Result<Vec<u8>>;

    /// Aims a channel at the peer's.
    fn connect(&mut self, token: Token, theirs: &[u8]) -> io::Result<()>;

    /// A channel has been shown to work, and carries this link.
    fn prove(&mut self, _token: Token, _link: LinkId) {}

    fn close(&mut self, token: Token);

    /// Makes memory fit for buffers, until the registration is dropped.
    fn register(&mut self, memory: SpanMut<'_>) -> io::Result<Registration>;

    /// Adds buffers for packets to arrive in.
    fn add_receives(&mut self, buffers: Vec<Buffer>) -> io::Result<()>;

    /// Whether any channel may use any of those. If not, a window can never shrink.
    fn shares_receives(&self) -> bool {
        true
    }

    /// A channel has been promised so many more of them.
    fn widen(&mut self, _token: Token, _count: u64) {}

    /// Gives back a buffer in which a packet arrived.
    fn repost(&mut self, token: Token, buffer: Buffer);

    /// Takes the first of these packets, and returns how many. It may keep a clone of a buffer.
    fn send(&mut self, token: Token, packets: &[(Buffer, usize)]) -> usize;

    /// Whether the first send to a peer waits for its answer.
    fn connects_in_send(&self) -> bool {
        false
    }

    /// Appends what has happened. Returns whether [`Carrier::rdma`] has events too.
    fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> bool;

    /// Those that become readable after [`Carrier::arm`]. With none, it must be polled.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// Prepares to sleep. Returns `false` if it has news already; a poll must follow either way.
    fn arm(&mut self) -> bool;

    /// One of its descriptors is readable.
    fn on_ready(&mut self) {}

    /// Its way to move streams without copying them, if it has one.
    fn bulk(&mut self) -> Option<&mut dyn Bulk> {
        None
    }

    /// Its way to read and write peers' regions by itself, if it has one.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }
}
