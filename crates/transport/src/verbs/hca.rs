//! What the verbs path asks of an adapter. libibverbs is one such, and the simulator's model is another.
//!
//! Each object is destroyed when it is dropped. The rules are those of the InfiniBand specification.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use ripstop_engine::{Registrar, Target};
use ripstop_memory::{Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::packet::Buffer;

/// What an adapter has.
#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// The size of a shared receive queue, or 0 if it has none.
    pub shared_receives: usize,
    /// The size of a completion queue.
    pub completions: usize,
    /// Memory windows of type 2B.
    pub windows: bool,
    /// The RDMA reads that a queue pair may have under way, at either end.
    pub reads: u8,
    /// Registrations that pin nothing, and follow the process's pages.
    pub on_demand: bool,
    /// The kernel gives a forked child copies of registered pages, so the parent keeps its own.
    pub survives_fork: bool,
    /// The longest RDMA read or write.
    pub message_max: usize,
    /// The bytes that the process may have registered.
    pub lockable: usize,
}

/// How to reach a port, as it goes in an offer.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
#[allow(missing_docs)]
pub struct Location {
    pub gid: [u8; 16],
    pub lid: u16,
    pub mtu: u8,
    pub infiniband: u8,
}

impl Location {
    /// Verbs count an MTU from 1, for 256 bytes, to 5.
    pub fn mtu_bytes(self) -> usize {
        128 << self.mtu.clamp(1, 5)
    }
}

/// What a registration allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Our adapter may read it.
    Read,
    /// And write it, and bind windows to it if it has any.
    Write,
    /// And so may whoever has its remote key.
    RemoteWrite,
}

/// What a queue pair is for.
pub enum Purpose<'a, H: Hca> {
    /// Sends, and receives from a shared queue or else from its own.
    Packets(Option<&'a H::Srq>),
    /// Our RDMA writes.
    Writing,
    /// The peer's, and the binding of windows for them.
    Landing,
    /// Our reads and writes of the peer's regions.
    Initiator,
    /// The peer's of ours.
    Target,
}

/// Which way bytes move between our memory and a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Opcode {
    Read,
    Write,
}

/// Our end of an RDMA read or write.
pub enum Local<'a, H: Hca> {
    /// The caller's memory, and a registration that covers it.
    Lent(Span<'a>, &'a H::Mr),
    /// The first so many bytes of a buffer.
    Buffer(&'a Buffer, usize),
}

/// The status of a request whose remote key, range or permission was wrong.
pub const REMOTE_ACCESS_ERROR: i32 = 10;

/// The end of a work request.
pub struct Completion {
    /// As it was posted.
    pub id: u64,
    /// The number of its queue pair.
    pub qp: u32,
    /// The length of what was received, or the status of a failure.
    pub outcome: Result<usize, i32>,
}

/// One endpoint's use of one port.
#[allow(missing_docs, reason = "the plain ones are the verbs of those names")]
pub trait Hca: Send + Sized + 'static {
    type Cq: Send;
    type Srq: Send;
    type Qp: Send;
    type Mr: Send + Sync + 'static;
    type Mw: Send;

    fn features(&self) -> Features;
    fn location(&self) -> Location;
    fn now(&self) -> Instant;

    fn create_cq(&self, entries: usize) -> io::Result<Self::Cq>;
    fn resize_cq(&self, cq: &Self::Cq, entries: usize) -> io::Result<()>;
    /// Gives `each` all that the queue has.
    fn poll_cq(&self, cq: &Self::Cq, each: impl FnMut(Completion));
    /// Has its next completion make a descriptor readable.
    fn arm_cq(&self, cq: &Self::Cq) -> bool;

    fn create_srq(&self, capacity: usize) -> io::Result<Self::Srq>;
    /// The caller keeps the buffer until its completion, as with every post.
    fn post_srq_receive(&self, srq: &Self::Srq, id: u64, buffer: &Buffer) -> io::Result<()>;

    /// It has room for `depth` requests in each queue of its own.
    fn create_qp(&self, cq: &Self::Cq, purpose: Purpose<'_, Self>, depth: usize) -> io::Result<Self::Qp>;
    fn number(qp: &Self::Qp) -> u32;
    /// Both ends must agree on how many `reads` may be under way.
    fn connect(&self, qp: &Self::Qp, to: Location, their_number: u32, reads: u8) -> io::Result<()>;
    /// Moves it to the error state.
    fn fail(&self, qp: &Self::Qp);
    /// Whether one that has failed has given back all that it took from its shared queue.
    fn is_drained(&self, qp: &Self::Qp) -> bool;
    /// The number of the first of its peer's packets that it has not taken. They count from 0.
    fn next_packet(&self, qp: &Self::Qp) -> Option<u32>;

    fn post_receive(&self, qp: &Self::Qp, id: u64, buffer: &Buffer) -> io::Result<()>;
    /// Posts packets in one call. `label` gives each one's id, and whether it is signalled.
    fn post_sends(
        &self,
        qp: &Self::Qp,
        packets: &[(Buffer, usize)],
        label: impl FnMut() -> (u64, bool),
    ) -> io::Result<()>;
    /// This and the next two are signalled.
    fn post_rdma(
        &self,
        qp: &Self::Qp,
        id: u64,
        opcode: Opcode,
        local: Local<'_, Self>,
        target: Target,
    ) -> io::Result<()>;
    /// Opens a window for the peer of this queue pair to write through, and returns its new key.
    fn post_bind(&self, qp: &Self::Qp, mw: &mut Self::Mw, on: (SpanMut<'_>, &Self::Mr)) -> io::Result<u32>;
    fn post_invalidate(&self, qp: &Self::Qp, mw: &Self::Mw) -> io::Result<()>;

    /// It holds the pages that are at those addresses now.
    fn register(&self, memory: Span<'_>, access: Access) -> io::Result<Self::Mr>;
    /// One with [`Access::Write`], which must be given each part's pages before it is used there.
    fn register_on_demand(&self, memory: Span<'_>) -> io::Result<Self::Mr>;
    /// Does that. Otherwise the adapter would stop for each fault, and have its peer wait and try again.
    fn prefetch(&self, mr: &Self::Mr, bytes: Span<'_>, access: Access) -> io::Result<()>;
    fn registrar(&self) -> &dyn Registrar;
    /// The local key and the remote one.
    fn keys(mr: &Self::Mr) -> (u32, u32);
    fn create_mw(&self) -> io::Result<Self::Mw>;

    /// Gives `changed` each watched range that has lost its pages. With a `range`, returns whether that is watched.
    fn watch(&mut self, range: Option<Range<usize>>, changed: impl FnMut(Range<usize>)) -> bool;
    /// A number that changes whenever a fork may have parted registered pages from the process.
    fn forks(&self) -> u32;

    /// Those that become readable with a completion after [`Hca::arm_cq`], or with an event.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;
    /// One of those is readable.
    fn on_ready(&self);
    /// Nothing that was made on it can be trusted any more.
    fn has_failed(&self) -> bool;
    fn describe(&self, status: i32) -> String;
}
