//! Chunks that the receiver reads straight from the sender's memory into their place.
//!
//! ```text
//! lender                       reader
//!   Open, Opened    <------>              once: a queue pair for this direction
//!   Offer            ------>              the chunk, behind a key for it alone
//!                   <------   RDMA read   the reader waits for it, so its place is never left lent
//!                   <------   Read
//!   Commit           ------>              only now do the bytes count, at both ends
//! ```
//!
//! The lender can end the key at any moment without the reader's help. A read then breaks the queue
//! pair, which is why packets have another; the next offer opens a new one.
//!
//! Both ends register a chunk for its transfer alone, even one that lies in a region. A registration holds
//! the pages that were there when it was made, and a program may replace those without telling us.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_abi::verbs::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};
use ripstop_memory::{Span, SpanMut};
use ripstop_os::poller::has_hung_up;

use super::device::Mr;
use super::queues::{Cq, Purpose, Qp, Route};
use super::uncommitted::Uncommitted;
use crate::packet::{Note, Work};
use crate::{Closed, Receiver};

/// A shorter chunk is copied, which takes less time than three trips across the network and a registration
/// at each end. An eager message must be shorter, since its place could move between a read and its commit.
pub const LENT_MIN: usize = 256 << 10;
/// The most that a reader waits for at once.
const CHUNK_MAX: usize = 1 << 20;
/// Longer than an adapter's own retries, so this only catches one that is broken.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

pub enum Verdict {
    Copy,
    /// This many bytes have moved. 0 means to push them again later.
    Moved(usize),
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Chunk {
    lane: u8,
    start: usize,
}

enum Lending {
    Closed,
    Opening,
    Idle,
    Lent {
        chunk: Chunk,
        len: usize,
        /// Dropping it ends the key.
        _registration: Mr,
    },
    /// The key has been ended, and the reader has yet to answer.
    Recalled,
    Read {
        chunk: Chunk,
        len: usize,
    },
    Declined,
}

pub struct Bulk {
    state: Lending,
    /// The chunk that is lent or read has been pushed again since it was marked stale.
    renewed: bool,
    /// Bytes to copy before the next offer, since the reader wanted the last one copied.
    to_copy: usize,
    lending: Option<Qp>,
    reading: Option<Qp>,
    reply: Option<Note>,
    uncommitted: Option<Uncommitted>,
    /// For the completions of reads.
    cq: Arc<Cq>,
    route: Route,
    chunk_max: usize,
    work: Arc<Work>,
}

impl Bulk {
    pub(super) fn new(cq: Arc<Cq>, route: Route, message_max: usize, work: Arc<Work>) -> Self {
        let (renewed, to_copy, lending, reading, reply, uncommitted) = Default::default();
        let (state, chunk_max) = (Lending::Closed, CHUNK_MAX.min(message_max));
        Bulk { state, renewed, to_copy, lending, reading, reply, uncommitted, cq, route, chunk_max, work }
    }

    /// The registration for one chunk, unless copying is cheaper or it cannot be had.
    fn register(&self, bytes: Span<'_>, access: u32) -> Option<Mr> {
        let mr = (bytes.len() >= LENT_MIN).then(|| Mr::new(&self.cq.device, bytes, access))?;
        self.work.registrations.add(1);
        mr.inspect_err(|error| log::warn!("copying a long transfer: {error}")).ok()
    }

    /// `write` sends a note, if there is room.
    pub fn push(&mut self, lane: u8, bytes: Span<'_>, mut write: impl FnMut(Note) -> bool) -> Verdict {
        let (bytes, pushed) = (bytes.take(self.chunk_max), Chunk { lane, start: bytes.as_ptr().addr() });
        match self.state {
            Lending::Read { chunk, len } if chunk == pushed && write(Note::Commit { lane, len }) => {
                self.state = Lending::Idle;
                return Verdict::Moved(len);
            }
            Lending::Read { chunk, .. } | Lending::Lent { chunk, .. } if chunk == pushed => {
                self.renewed = true
            }
            _ if bytes.len() < LENT_MIN || self.to_copy > 0 => return Verdict::Copy,
            Lending::Declined => return Verdict::Copy,
            Lending::Closed => match Qp::new(&self.cq, &self.route.port, Purpose::Lending) {
                Ok(qp) if write(Note::Open { number: qp.number() }) => {
                    (self.state, self.lending) = (Lending::Opening, Some(qp));
                }
                Ok(_) => {}
                Err(_) => self.to_copy = self.chunk_max,
            },
            Lending::Idle => match self.register(bytes, IBV_ACCESS_REMOTE_READ) {
                Some(mr) => {
                    let len = bytes.len();
                    if write(Note::Offer { lane, address: pushed.start as u64, key: mr.keys().1, len }) {
                        self.state = Lending::Lent { chunk: pushed, len, _registration: mr };
                        self.renewed = true;
                    }
                }
                None => self.to_copy = bytes.len(),
            },
            _ => {}
        }
        if self.to_copy > 0 && !self.is_lent(pushed) { Verdict::Copy } else { Verdict::Moved(0) }
    }

    fn is_lent(&self, wanted: Chunk) -> bool {
        matches!(self.state, Lending::Lent { chunk, .. } | Lending::Read { chunk, .. } if chunk == wanted)
    }

    pub fn copied(&mut self, len: usize) {
        self.to_copy = self.to_copy.saturating_sub(len);
    }

    /// After this the peer's adapter cannot read what was lent.
    fn recall(&mut self) {
        match self.state {
            Lending::Lent { .. } => self.state = Lending::Recalled,
            Lending::Read { .. } => self.state = Lending::Idle,
            _ => {}
        }
    }

    pub fn cut(&mut self, lane: u8) {
        if matches!(self.state, Lending::Lent { chunk, .. } | Lending::Read { chunk, .. } if chunk.lane == lane)
        {
            self.recall();
        }
    }

    pub fn mark_stale(&mut self) {
        self.renewed = false;
    }

    /// Takes back a chunk that its sender no longer pushes. Returns whether one is still out.
    pub fn review(&mut self) -> bool {
        if !self.renewed {
            self.recall();
        }
        matches!(self.state, Lending::Lent { .. } | Lending::Read { .. })
    }

    /// What the peer is waiting to hear.
    pub fn reply(&self) -> Option<Note> {
        self.reply
    }

    pub fn replied(&mut self) {
        self.reply = None;
    }

    pub fn on_note(
        &mut self,
        note: Note,
        receiver: &mut impl Receiver,
        control: impl AsFd,
    ) -> Result<(), Closed> {
        match (note, &self.state) {
            (Note::Open { number }, _) => {
                let qp = Qp::new(&self.cq, &self.route.port, Purpose::Reading);
                self.reading = qp.ok().filter(|qp| qp.connect(&self.route, number).is_ok());
                self.reply = Some(Note::Opened { number: self.reading.as_ref().map_or(0, Qp::number) });
            }
            (Note::Opened { number }, Lending::Opening) => {
                self.lending.take_if(|qp| number == 0 || qp.connect(&self.route, number).is_err());
                self.state = if self.lending.is_some() { Lending::Idle } else { Lending::Declined };
            }
            (Note::Offer { lane, address, key, len }, _) => receiver.chunk(lane, |place| {
                let place = place.take(len.min(self.chunk_max));
                let read = self.read(place, (address, key), &control);
                self.uncommitted = read.map(|()| Uncommitted::new(lane, place));
                let len = read.map_or(0, |()| place.len());
                self.reply = Some(Note::Read { len, failed: self.reading.is_none() });
                0
            })?,
            (Note::Read { len, failed }, &Lending::Lent { chunk, len: offered, .. }) if len <= offered => {
                self.to_copy = if len == 0 { offered } else { 0 };
                self.state = if len == 0 { Lending::Idle } else { Lending::Read { chunk, len } };
                self.close_if(failed);
            }
            (Note::Read { failed, .. }, Lending::Recalled) => {
                self.state = Lending::Idle;
                self.close_if(failed);
            }
            (Note::Commit { lane, len }, _) => {
                Uncommitted::commit(&mut self.uncommitted, lane, len, receiver)?
            }
            _ => return Err(Closed::Broken("a note out of turn")),
        }
        Ok(())
    }

    fn close_if(&mut self, failed: bool) {
        if failed {
            (self.state, self.lending) = (Lending::Closed, None);
        }
    }

    /// Fills `place` from an address and a key of the peer's. `None` means that the chunk must be copied.
    fn read(&mut self, place: SpanMut<'_>, source: (u64, u32), control: impl AsFd) -> Option<()> {
        let mr = self.register(place.as_span(), IBV_ACCESS_LOCAL_WRITE)?;
        let (mut polls, mut start) = (0u32, None);
        let give_up = || {
            polls += 1;
            polls.is_multiple_of(1024) && {
                std::thread::yield_now();
                has_hung_up(&control) || start.get_or_insert_with(Instant::now).elapsed() > READ_TIMEOUT
            }
        };
        self.work.requests.add(1);
        self.reading = Some(self.reading.take()?.read((place, &mr), source, give_up).ok()?);
        Some(())
    }
}
