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

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_abi::verbs::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ};
use ripstop_memory::{Span, SpanMut};

use super::device::{Mr, Mw};
use super::pins;
use super::queues::{Cq, Errand, Purpose, Qp, Route};
use crate::carried::{Note, Work};
use crate::poller::has_hung_up;
use crate::{Closed, Receiver};

/// Up to here a transfer is always copied: three trips across the network would take longer. No eager
/// message may be longer, since its place could move between a read and its commit.
pub const COPIED_MAX: usize = 32 << 10;
pub const PINNED_MIN: usize = COPIED_MAX + 1;
/// From here on copying takes longer even than those trips and a registration at each end.
const UNPINNED_MIN: usize = 256 << 10;
/// The most that a reader waits for at once.
const CHUNK_MAX: usize = 1 << 20;
/// Longer than an adapter's own retries, so this only catches one that is broken.
const ERRAND_MAX: Duration = Duration::from_secs(20);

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
        mr: Arc<Mr>,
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
    /// The chunk that is lent or read has been pushed again since it was doubted.
    renewed: bool,
    /// Bytes to copy before the next offer, since the reader wanted the last one copied.
    to_copy: usize,
    window: Option<Mw>,
    lending: Option<Qp>,
    reading: Option<Qp>,
    reply: Option<Note>,
    errands: Arc<Cq>,
    route: Route,
    chunk_max: usize,
    work: Arc<Work>,
}

impl Bulk {
    pub(super) fn new(errands: Arc<Cq>, route: Route, message_max: usize, work: Arc<Work>) -> Self {
        let (renewed, to_copy, window, lending, reading, reply) = Default::default();
        let (state, chunk_max) = (Lending::Closed, CHUNK_MAX.min(message_max));
        Bulk { state, renewed, to_copy, window, lending, reading, reply, errands, route, chunk_max, work }
    }

    /// The registration for a transfer, unless copying is cheaper or it cannot be had.
    fn registration(&self, bytes: Span<'_>, may_be_pinned: bool, access: u32) -> Option<Arc<Mr>> {
        let device = &self.errands.device;
        let pinned = may_be_pinned.then(|| pins::find(device, bytes, &self.work)).flatten();
        pinned.filter(|mr| access & IBV_ACCESS_LOCAL_WRITE & !mr.access == 0).or_else(|| {
            let mr = (bytes.len() >= UNPINNED_MIN).then(|| Mr::new(device, bytes, access))?;
            self.work.registrations.add(1);
            mr.inspect_err(|error| log::warn!("copying a long transfer: {error}")).ok().map(Arc::new)
        })
    }

    fn run(
        qp: &mut Option<Qp>,
        errand: Errand<'_>,
        work: &Work,
        mut peer_is_gone: impl FnMut() -> bool,
    ) -> io::Result<()> {
        let (mut polls, mut start) = (0u32, None);
        let give_up = || {
            polls += 1;
            polls.is_multiple_of(1024) && {
                std::thread::yield_now();
                peer_is_gone() || start.get_or_insert_with(Instant::now).elapsed() > ERRAND_MAX
            }
        };
        work.requests.add(1);
        *qp = Some(qp.take().ok_or(io::ErrorKind::NotConnected)?.run(errand, give_up)?);
        Ok(())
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
            _ if bytes.len() < PINNED_MIN || self.to_copy > 0 => return Verdict::Copy,
            Lending::Declined => return Verdict::Copy,
            Lending::Closed
                if bytes.len() < UNPINNED_MIN
                    && pins::find(&self.errands.device, bytes, &self.work).is_none() =>
            {
                return Verdict::Copy;
            }
            Lending::Closed => match Qp::new(&self.errands, &self.route.port, Purpose::Lending) {
                Ok(qp) if write(Note::Open { number: qp.number() }) => {
                    self.window = Mw::new(&self.errands.device);
                    (self.state, self.lending) = (Lending::Opening, Some(qp));
                }
                Ok(_) => {}
                Err(_) => self.to_copy = self.chunk_max,
            },
            Lending::Idle => match self.lend(bytes) {
                Some((mr, key)) => {
                    (self.state, self.renewed) =
                        (Lending::Lent { chunk: pushed, len: bytes.len(), mr }, true);
                    if !write(Note::Offer { lane, address: pushed.start as u64, key, len: bytes.len() }) {
                        self.end_loan(Lending::Idle);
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

    /// Pinned memory is shown through a window, since its own key would show all of it, and for good.
    fn lend(&mut self, bytes: Span<'_>) -> Option<(Arc<Mr>, u32)> {
        let mr = self.registration(bytes, self.window.is_some(), IBV_ACCESS_REMOTE_READ)?;
        let Some(mw) = self.window.as_mut().filter(|_| mr.access & IBV_ACCESS_REMOTE_READ == 0) else {
            return Some((mr.clone(), mr.keys().1));
        };
        mw.key = mw.key & !0xff | mw.key.wrapping_add(1) & 0xff;
        if let Err(error) =
            Bulk::run(&mut self.lending, Errand::Bind { mw, mr: &mr, bytes }, &self.work, || false)
        {
            log::warn!("copying long transfers, since a memory window cannot be bound: {error}");
            (self.state, self.window) = (Lending::Declined, None);
            return None;
        }
        Some((mr, mw.key))
    }

    /// After this the peer's adapter cannot read what was lent.
    fn end_loan(&mut self, next: Lending) {
        if let Lending::Lent { mr, .. } = std::mem::replace(&mut self.state, next)
            && let Some(mw) = self.window.as_ref().filter(|_| mr.access & IBV_ACCESS_REMOTE_READ == 0)
            && Bulk::run(&mut self.lending, Errand::Invalidate(mw), &self.work, || false).is_err()
        {
            self.window = None;
        }
        if self.lending.is_none() && matches!(self.state, Lending::Idle) {
            self.state = Lending::Closed;
        }
    }

    fn recall(&mut self) {
        match self.state {
            Lending::Lent { .. } => self.end_loan(Lending::Recalled),
            Lending::Read { .. } => self.end_loan(Lending::Idle),
            _ => {}
        }
    }

    pub fn cut(&mut self, lane: u8) {
        if matches!(self.state, Lending::Lent { chunk, .. } | Lending::Read { chunk, .. } if chunk.lane == lane)
        {
            self.recall();
        }
    }

    pub fn doubt(&mut self) {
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
        witness: impl AsFd,
    ) -> Result<(), Closed> {
        match (note, &self.state) {
            (Note::Open { number }, _) => {
                let qp = Qp::new(&self.errands, &self.route.port, Purpose::Reading);
                self.reading = qp.ok().filter(|qp| qp.connect(&self.route, number).is_ok());
                self.reply = Some(Note::Opened { number: self.reading.as_ref().map_or(0, Qp::number) });
            }
            (Note::Opened { number }, Lending::Opening) => {
                self.lending.take_if(|qp| number == 0 || qp.connect(&self.route, number).is_err());
                self.state = if self.lending.is_some() { Lending::Idle } else { Lending::Declined };
            }
            (Note::Offer { lane, address, key, len }, _) => receiver.chunk(lane, |place| {
                let len = self.read(place.take(len.min(self.chunk_max)), address, key, &witness);
                self.reply = Some(Note::Read { len, failed: self.reading.is_none() });
                0
            })?,
            (Note::Read { len, failed }, &Lending::Lent { chunk, len: offered, .. }) if len <= offered => {
                self.to_copy = if len == 0 { offered } else { 0 };
                self.end_loan(if len == 0 { Lending::Idle } else { Lending::Read { chunk, len } });
                self.close_if(failed);
            }
            (Note::Read { failed, .. }, Lending::Recalled) => {
                self.end_loan(Lending::Idle);
                self.close_if(failed);
            }
            // The place is the one that was read into, or else the bytes are no longer wanted.
            (Note::Commit { lane, mut len }, _) if len <= CHUNK_MAX => {
                while len > 0 {
                    receiver.chunk(lane, |place| {
                        let counted = len.min(place.len());
                        len -= counted;
                        counted
                    })?;
                }
            }
            _ => return Err(Closed::Broken("a note out of turn")),
        }
        Ok(())
    }

    fn close_if(&mut self, failed: bool) {
        if failed {
            (self.state, self.window, self.lending) = (Lending::Closed, None, None);
        }
    }

    /// Returns how much it has put in place.
    fn read(&mut self, place: SpanMut<'_>, address: u64, key: u32, witness: impl AsFd) -> usize {
        let worthwhile = place.len() >= PINNED_MIN;
        let Some(mr) =
            worthwhile.then(|| self.registration(place.as_span(), true, IBV_ACCESS_LOCAL_WRITE)).flatten()
        else {
            return 0;
        };
        let errand = Errand::Read { place, mr: &mr, address, key };
        Bulk::run(&mut self.reading, errand, &self.work, || has_hung_up(&witness)).map_or(0, |()| place.len())
    }
}
