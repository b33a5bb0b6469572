//! How operations end, and who is told.

use std::net::SocketAddr;

use ripstop_memory::Scatter;

use crate::peer::destination::{Destination, NameSecret};
use crate::peer::peers::{PeerId, Peers};

/// Takes the ending of every operation, and news of what peers did to our regions.
pub trait Reporter {
    /// Called once for each. `peers` can name the completion's source.
    fn report(&mut self, completion: &Completion, peers: &Peers);

    /// A peer's write or atomic on the region with this key is done.
    fn region_written(&mut self, _key: u64) {}

    /// Messages that were reported as sent, by us or by this peer, may have been lost.
    fn gap(&mut self, _peer: SocketAddr, _gap: Gap) {}

    /// The secret in the name that the program has for this address. It is asked for at each dial, since names change.
    fn secret_of(&self, _peer: SocketAddr) -> Option<NameSecret> {
        None
    }

    /// All the names that the program has, for those who look in on its job.
    fn names(&self) -> Vec<Destination> {
        Vec::new()
    }

    /// Whether anything acts on a [`Kind::RemoteRead`], and so may change the memory that was read.
    fn counts_reads(&self) -> bool {
        false
    }

    /// Whether anything acts on a [`Kind::RemoteWrite`] that has no data.
    fn counts_writes(&self) -> bool {
        false
    }

    /// Whether a peer may add an entry that no local operation accounts for.
    fn has_room(&self) -> bool {
        true
    }

    /// How many reports the program has yet to read.
    fn unread(&self) -> usize {
        0
    }

    /// Whether memory may be spent on holding messages. A driver says no when it is nearly out, to keep the
    /// rest for allocations that cannot fail.
    fn has_memory(&self) -> bool {
        true
    }

    /// Asks for room to report this many unfinished operations, since a report cannot fail. Returns
    /// whether there was the memory.
    fn reserve(&mut self, _operations: usize) -> bool {
        true
    }

    /// The buffer for a [fitted receive](crate::Engine::receive_fitted) that has matched a message of `len`
    /// bytes. It replaces any that the receive had for a message that was taken back.
    fn room_for(&mut self, _context: u64, _len: usize) -> Scatter {
        Scatter::EMPTY
    }
}

/// Whose messages may have been lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// Ours, to the peer.
    Sent,
    /// The peer's, to us.
    Received,
}

/// What ended or happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// An untagged send.
    Send,
    /// A tagged send.
    TaggedSend,
    /// An untagged receive.
    Receive,
    /// A tagged receive.
    TaggedReceive,
    /// A look at an untagged message, or a discard: the length is the message's, and no byte has moved.
    Peek,
    /// The same for a tagged message.
    TaggedPeek,
    /// One message in a multi-receive buffer. The operation goes on.
    Part,
    /// A multi-receive buffer, after its last part.
    MultiReceive,
    /// An RMA read.
    Read,
    /// An RMA write.
    Write,
    /// An atomic with no result.
    Atomic,
    /// An atomic that asked for the old values.
    FetchAtomic,
    /// A peer read one of our regions.
    RemoteRead,
    /// A peer wrote one of our regions.
    RemoteWrite,
    /// A peer applied an atomic to one of our regions.
    RemoteAtomic,
    /// The same, and it asked for the old values.
    RemoteFetchAtomic,
}

impl Kind {
    /// Whether it tells of a peer's access to a region, and so ends no operation of ours.
    #[inline(always)]
    pub fn is_remote(self) -> bool {
        matches!(self, Kind::RemoteRead | Kind::RemoteWrite | Kind::RemoteAtomic | Kind::RemoteFetchAtomic)
    }

    #[inline(always)]
    pub(crate) fn send(tag: Option<u64>) -> Kind {
        if tag.is_some() { Kind::TaggedSend } else { Kind::Send }
    }

    #[inline(always)]
    pub(crate) fn receive(tag: Option<u64>) -> Kind {
        if tag.is_some() { Kind::TaggedReceive } else { Kind::Receive }
    }

    /// Every kind, at the index of its number.
    pub const ALL: [Kind; 16] = {
        use Kind::*;
        [
            Send,
            TaggedSend,
            Receive,
            TaggedReceive,
            Peek,
            TaggedPeek,
            Part,
            MultiReceive,
            Read,
            Write,
            Atomic,
            FetchAtomic,
            RemoteRead,
            RemoteWrite,
            RemoteAtomic,
            RemoteFetchAtomic,
        ]
    };
}

/// The ending of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The word that the operation was posted with. For what a peer did, 0.
    pub context: u64,
    /// What it was.
    pub kind: Kind,
    /// The caller wants to hear only of failure.
    pub silent: bool,
    /// The bytes placed in local memory.
    pub len: usize,
    /// The bytes of a message that did not fit.
    pub overflow: usize,
    /// The address where a part of a multi-receive buffer starts.
    pub place: usize,
    /// The message's tag.
    pub tag: u64,
    /// The word that the peer attached.
    pub data: Option<u64>,
    /// Who sent the message or touched the region.
    pub source: Option<PeerId>,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
}

impl Completion {
    #[inline]
    pub(crate) fn of(context: u64, kind: Kind, silent: bool) -> Self {
        let (data, source, failure) = (None, None, None);
        Completion { context, kind, silent, len: 0, overflow: 0, place: 0, tag: 0, data, source, failure }
    }
}

/// Why an operation failed, and what its caller may conclude.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Why.
    pub cause: Cause,
    /// `false` means that it never left, so no peer has seen or will see any effect of it.
    pub outcome_unknown: bool,
}

impl Failure {
    pub(crate) fn certain(cause: Cause) -> Self {
        Failure { cause, outcome_unknown: false }
    }
}

/// The reason for a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Cause {
    #[error("nothing at the peer's address accepted a link")]
    Refused,
    #[error("the peer's host could not be reached")]
    Unreachable,
    #[error("the link to the peer died")]
    Reset,
    #[error("the caller cancelled it")]
    Cancelled,
    #[error("the message was longer than the buffer")]
    Truncated,
    #[error("no such message is waiting")]
    NoMessage,
    #[error("the peer's address was removed in the middle of its message")]
    Removed,
    #[error("there was no memory to hold the message")]
    NoMemory,
    #[error("part of its buffer is not mapped, or lies beyond the end of a mapped file")]
    BadBuffer,
    #[error("the peer's protocol has no such operation")]
    Unsupported,
    #[error(transparent)]
    Denied(Denial),
}

/// Why a target turned a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Denial {
    #[error("the peer has no region with that key")]
    UnknownKey,
    #[error("the access reaches outside the peer's region")]
    OutOfBounds,
    #[error("the peer's region does not permit that access")]
    Forbidden,
    #[error("the peer's completion queue is full")]
    NoRoom,
    #[error("the peer closed the region during the transfer")]
    Interrupted,
    #[error("the peer had no memory to hold the message")]
    NoMemory,
    #[error("part of the peer's region is not mapped, is protected, or lies beyond the end of a mapped file")]
    BadMemory,
    #[error("an element of the atomic lies in two segments of the peer's region")]
    SplitElement,
}

impl Denial {
    pub(crate) const ALL: &[Denial] = &[
        Denial::UnknownKey,
        Denial::OutOfBounds,
        Denial::Forbidden,
        Denial::NoRoom,
        Denial::Interrupted,
        Denial::NoMemory,
        Denial::BadMemory,
        Denial::SplitElement,
    ];
}
