//! The end of a ring that reads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ripstop_memory::Span;

use super::run::Run;
use super::*;
use crate::record::{Kind, Prefix, SHORT_PAYLOAD_MAX};
use crate::shm::mapping::fence;
use crate::shm::pool::Pool;
use crate::{Closed, Count, Header, Receiver};

/// A record's first line, copied out of shared memory and checked.
pub(crate) struct Record {
    pub prefix: Prefix,
    pub header: Header,
    /// The payload's offset, in the pool or else in the ring.
    pub(super) place: usize,
    pub(super) slots: usize,
}

impl<'a> Lines<'a> {
    /// A slot's prefix, if it has been published.
    #[inline(always)]
    fn peek(self, at: Position) -> Option<u64> {
        // Acquire: pairs with the release in the producer's `finish`.
        Some(self.slot(at)[0].load(Acquire)).filter(|&word| word as u8 == at.stamp)
    }

    #[inline(always)]
    fn header(self, at: Position) -> Header {
        std::array::from_fn(|index| self.slot(at)[1 + index].load(Relaxed))
    }

    /// The header and the payload of a record, if it is a frame of one slot.
    #[inline(always)]
    pub(super) fn short_frame(self, at: Position) -> Option<(Header, Span<'a>)> {
        let slot = self.slot(at);
        // Acquire: pairs with the release in the producer's `finish`.
        let len = Prefix::short_frame_len(slot[0].load(Acquire), at.stamp)?;
        Some((self.header(at), bytes_of(&slot[HEADER_END / 8..]).as_span().take(len)))
    }

    #[inline(always)]
    pub(super) fn record(self, at: Position) -> Result<Option<Record>, Closed> {
        let Some(word) = self.peek(at) else { return Ok(None) };
        let prefix = Prefix::decode(word)?;
        let slots = if prefix.kind == Kind::Wrap { at.to_end() } else { prefix.size() / LINE };
        if slots > at.to_end() {
            return Err(Closed::Broken("a record that overruns its ring"));
        }
        let place = if prefix.pooled {
            self.slot(at)[PLACE].load(Relaxed) as usize
        } else {
            at.line() * LINE + prefix.payload_offset()
        };
        Ok(Some(Record { prefix, header: self.header(at), place, slots }))
    }

    #[inline(always)]
    pub(super) fn payload(self, record: &Record, pool: &'a Pool) -> Result<Span<'a>, Closed> {
        match record.prefix.pooled {
            true => pool.payload(record.place, record.prefix.len),
            false => Ok(self.bytes(record.place, record.prefix.len).as_span()),
        }
    }
}

pub(crate) struct Consumer {
    half: Half,
    at: Position,
    /// The line after the last record of several slots, and how many more the next is likely to fill.
    after_long: (u8, usize),
}

impl Consumer {
    pub(crate) fn new(pair: &Pair, index: usize) -> Self {
        Consumer { half: half(pair, index), at: Position::START, after_long: (0, 0) }
    }

    #[inline(always)]
    pub(crate) fn is_ready(&self) -> bool {
        Lines::of(&self.half).peek(self.at).is_some()
    }

    pub(crate) fn has_offer_next(&self) -> bool {
        matches!(
            Lines::of(&self.half).peek(self.at).map(Prefix::decode),
            Some(Ok(Prefix { kind: Kind::Offer, .. }))
        )
    }

    /// The next record, if it is a frame whose payload is in the ring: its header and that payload.
    #[inline(always)]
    pub(crate) fn next_frame(&mut self) -> Option<(Header, Span<'_>)> {
        let (lines, at) = (Lines::of(&self.half), self.at);
        if let frame @ Some(_) = lines.short_frame(at) {
            self.at.advance(1);
            return frame;
        }
        let len = Prefix::plain_frame_len(lines.peek(at)?, at.stamp)?;
        let more = len.div_ceil(LINE);
        if !(SHORT_PAYLOAD_MAX + 1..=IN_RING_MAX).contains(&len) || more >= at.to_end() {
            return None;
        }
        self.at.advance(1 + more);
        self.after_long = (self.at.line, self.at.similar_to(1 + more));
        Some((lines.header(at), lines.bytes((at.line() + 1) * LINE, len).as_span()))
    }

    #[inline(always)]
    pub(crate) fn fetch_next(&self) {
        Lines::of(&self.half).cache_line(self.at.line()).fetch();
    }

    /// While waiting: polls the rest of a record like the last too, so that its lines come with the first.
    #[inline(always)]
    pub(crate) fn await_similar(&mut self) {
        if let (line, more @ 1..) = self.after_long {
            std::hint::cold_path();
            self.after_long.1 = if line == self.at.line { more } else { 0 };
            Lines::of(&self.half).cache_line(self.at.line()).each_after(self.after_long.1, CacheLine::fetch);
        }
    }

    /// The next record. Its payload stays in place until `commit`.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Result<Option<Record>, Closed> {
        let lines = Lines::of(&self.half);
        let Some(record) = lines.record(self.at)? else { return Ok(None) };
        lines.prefetch(self.at, 1, self.at.similar_to(record.slots), CacheLine::fetch);
        self.at.advance(record.slots);
        self.after_long = (self.at.line, self.at.similar_to(record.slots));
        Ok(Some(record))
    }

    #[inline(always)]
    pub(in crate::shm) fn payload<'a>(&'a self, record: &Record, pool: &'a Pool) -> Result<Span<'a>, Closed> {
        Lines::of(&self.half).payload(record, pool)
    }

    /// Delivers a [`Run`], adds its payloads to `bytes`, and returns how many frames it had.
    #[inline(always)]
    pub(in crate::shm) fn deliver_run(
        &mut self,
        pool: &Pool,
        receiver: &mut impl Receiver,
        bytes: &Count,
    ) -> Result<usize, Closed> {
        let mut run = Run::new(Lines::of(&self.half), self.at, pool);
        let delivered = receiver.frames(&mut run);
        let slots = run.at.line() - self.at.line();
        self.at.advance(slots);
        bytes.add(run.bytes);
        delivered.map(|()| slots - run.later_slots)
    }

    pub(in crate::shm) fn offer_line(&self) -> OfferLine<'_> {
        OfferLine(self.half.words(OFFER))
    }

    pub(crate) fn consumed(&self) -> u64 {
        self.at.count()
    }

    /// Gives back the slots and pool chunks of all records so far.
    #[inline]
    pub(crate) fn commit(&self) {
        // Release: pairs with the acquire in `Producer::refresh`.
        self.half.word(CONSUMED).store(self.at.count(), Release);
    }

    /// Whether the producer has asked to hear of room. A wish that this misses is seen after
    /// `look_away`, or by the next poll.
    #[inline]
    pub(crate) fn take_wish(&self) -> bool {
        let wish = self.half.word(WANTS_ROOM);
        wish.load(Relaxed) != 0 && wish.swap(0, Relaxed) != 0
    }

    pub(crate) fn watch(&self, loosely: bool) {
        let loosely = loosely && MAY_WATCH_LOOSELY;
        self.half.word(ATTENTION).store(if loosely { WATCHED_LOOSELY } else { WATCHED }, Relaxed);
    }

    /// Has the producer ring `bit` from now on. The ring must be looked at once more after this.
    pub(crate) fn look_away(&self, bit: usize) {
        self.half.word(ATTENTION).store(bit as u64 + 1, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn close(&self) {
        self.commit();
        self.half.word(ATTENTION).store(CLOSED, Release);
    }

    pub(crate) fn heard_goodbye(&self) -> bool {
        self.half.word(GOODBYE).load(Acquire) != 0
    }
}
