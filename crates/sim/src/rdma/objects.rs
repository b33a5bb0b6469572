//! What verbs make: queues, queue pairs, registrations and windows.

use std::collections::VecDeque;
use std::ops::Range;

use ripstop_engine::Target;
use ripstop_transport::packet::Buffer;
use ripstop_transport::verbs::{Access, Completion};

/// Why a work request failed.
#[derive(Clone, Copy, Debug)]
pub enum Status {
    Flushed = 5,
    RemoteAccess = 10,
    RetriesExceeded = 12,
    ReceiverNotReady = 13,
}

pub struct Cq {
    pub capacity: usize,
    pub entries: VecDeque<Entry>,
}

pub struct Entry {
    /// When a poll can first see it.
    pub time: u64,
    pub completion: Completion,
    pub effect: Effect,
}

/// What has happened by the time that a completion is polled, and perhaps no sooner.
#[derive(Clone, Copy)]
pub enum Effect {
    /// A buffer has been taken from a receive queue.
    Received,
    /// So many places in the send queue are free.
    Freed(usize),
    Invalidated {
        window: u32,
    },
}

pub struct Srq {
    pub host: usize,
    pub capacity: usize,
    pub receives: VecDeque<(u64, Buffer)>,
    /// Buffers that it has given out, and for which no completion has been polled.
    pub taken: usize,
}

#[derive(Default)]
pub struct Qp {
    pub host: usize,
    pub cq: u32,
    pub srq: Option<u32>,
    pub depth: usize,
    /// Whether its peer may read through it, and write.
    pub permits: [bool; 2],
    pub peer: Option<u32>,
    pub has_failed: bool,
    pub is_drained: bool,
    pub receives: VecDeque<(u64, Buffer)>,
    /// Requests that have not all left, and those that wait to be acknowledged, in order.
    pub unsent: VecDeque<Request>,
    pub unacknowledged: VecDeque<Request>,
    /// What it owes its peer, from the first read on that it has not answered whole.
    pub responses: VecDeque<Response>,
    /// The places of the send queue that are in use, and how many of those the next completion frees.
    pub places: usize,
    pub unreported: usize,
    /// The numbers of its next packet out and in.
    pub sent: u64,
    pub expected: u64,
    /// When its last packet arrives.
    pub last_arrival: u64,
}

pub struct Request {
    pub id: u64,
    pub is_signalled: bool,
    /// When it was posted.
    pub time: u64,
    pub work: Work,
}

pub enum Work {
    Send(Buffer, usize),
    /// With the parts that have yet to leave, the next last.
    Write(Rdma, Vec<Range<usize>>),
    Read(Rdma),
}

pub struct Rdma {
    pub local: Place,
    pub len: usize,
    pub target: Target,
}

pub enum Place {
    Lent { mr: u32, address: usize },
    Buffer(Buffer),
}

pub enum Response {
    /// With its length, and the bytes that have left.
    Read(Target, usize, usize),
    Ack,
}

pub struct Mr {
    pub host: usize,
    pub range: Range<usize>,
    pub access: Access,
    /// The process has other pages there now.
    pub is_stale: bool,
    /// Of a region: what peers call its first byte, and whether they may read and write.
    pub region: Option<(u64, [bool; 2])>,
}

impl Mr {
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end
    }
}

pub struct Window {
    pub host: usize,
    pub binding: Option<Binding>,
}

pub struct Binding {
    pub key: u32,
    pub qp: u32,
    pub mr: u32,
    pub range: Range<usize>,
}
