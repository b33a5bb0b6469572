//! The end of a ring that writes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use ripstop_memory::Span;

use super::*;
use crate::Header;
use crate::record::{Kind, Prefix, SHORT_PAYLOAD_MAX};
use crate::shm::mapping::fence;

/// How many slots ahead it prefetches: further than the consumer, so that one which has caught up does not
/// take those lines back.
const WRITE_AHEAD: usize = 24;
/// The consumer's count may cost a cache miss, so it is read only this often while there is room.
const REFRESH_EVERY: u64 = 16;

/// Where the next record will go, if it is as long as the last.
#[derive(Clone, Copy, Default)]
pub struct NextSlots {
    first: CacheLine,
    /// It is 0 until anything has been written. Prefetching at an unmapped address would walk the page tables each time.
    count: usize,
}

impl NextSlots {
    /// Starts to take them from the consumer.
    #[inline(always)]
    pub fn claim(self) {
        if self.count == 1 {
            return self.first.claim();
        }
        std::hint::cold_path();
        if let Some(more) = self.count.checked_sub(1) {
            self.first.claim();
            self.first.each_after(more, CacheLine::claim);
        }
    }
}

/// How the consumer wants to hear of new records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Attention {
    Watching,
    Doorbell(usize),
    /// It has not said yet.
    Unknown,
    /// It will read no more.
    Closed,
}

pub(crate) struct Producer {
    half: Half,
    at: Position,
    /// The consumer's count when we last looked.
    consumed: u64,
    /// And ours.
    refreshed_at: u64,
    /// A record of one slot before this line is known to have room, and does not end the lap.
    clear_until: u8,
    /// How many slots after its first the next record is likely to fill.
    more: usize,
    /// Not 0 for the slots whose first word is not the previous lap's prefix, and so might pass for a stamp.
    dirty: [u8; MAPPED_LINES + IN_RING_MAX / LINE],
}

impl Producer {
    pub(crate) fn new(pair: &Pair, index: usize) -> Self {
        Producer {
            half: half(pair, index),
            at: Position::START,
            consumed: 0,
            refreshed_at: 0,
            clear_until: 0,
            more: 0,
            dirty: [0; _],
        }
    }

    #[inline]
    pub(crate) fn produced(&self) -> u64 {
        self.at.count()
    }

    #[inline(always)]
    pub(crate) fn next_slots(&self) -> NextSlots {
        NextSlots { first: Lines::of(&self.half).cache_line(self.at.line()), count: 1 + self.more }
    }

    /// Reads the consumer's count, which costs a cache miss if it has moved. [`Producer::want_room`] still takes
    /// that move for news.
    pub(crate) fn peek_consumed(&self) -> u64 {
        // Acquire: pairs with the release in `Consumer::commit`, after which the slots are ours.
        self.half.word(CONSUMED).load(Acquire).clamp(self.consumed, self.at.count())
    }

    /// The same, in order to use the room.
    #[cold]
    pub(crate) fn refresh(&mut self) -> u64 {
        self.consumed = self.peek_consumed();
        self.refreshed_at = self.at.count();
        self.consumed
    }

    /// One slot more than asked for stays free, for `publish` to clean.
    #[inline(always)]
    fn has_room(&mut self, slots: usize) -> bool {
        let end = self.at.count() + slots as u64;
        end < self.consumed + SLOTS as u64 || end < self.refresh() + SLOTS as u64
    }

    /// Whether more than a third of the ring is unread.
    pub(crate) fn is_filling(&mut self) -> bool {
        if self.seems_filling() && self.at.count() - self.refreshed_at >= REFRESH_EVERY {
            self.refresh();
        }
        self.seems_filling()
    }

    /// The same, as of the last look.
    #[inline(always)]
    fn seems_filling(&self) -> bool {
        self.at.count() - self.consumed > SLOTS as u64 / 3
    }

    /// Makes room for a record of this many slots in one piece, if the consumer is far enough along.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, slots: usize) -> bool {
        let to_end = self.at.to_end();
        if slots > to_end {
            std::hint::cold_path();

            if !self.has_room(to_end + slots) {
                return false;
            }
            self.publish(Prefix::new(Kind::Wrap, 0), &[0; 4], to_end);
        }
        self.has_room(slots)
    }

    /// Writes a frame of one slot, if that takes no more than the writing.
    #[inline(always)]
    pub(crate) fn try_write(&mut self, header: &Header, payload: Span<'_>) -> Option<NextSlots> {
        let (lines, at) = (Lines::of(&self.half), self.at);
        if payload.len() > SHORT_PAYLOAD_MAX || at.line >= self.clear_until || self.dirty[at.line() + 1] != 0
        {
            std::hint::cold_path();
            return None;
        }
        (self.at.line, self.more) = (at.line + 1, 0);
        bytes_of(&lines.slot(at)[HEADER_END / 8..]).copy_from(payload);
        finish(lines, at, Prefix::new(Kind::Frame, payload.len()), header);
        Some(NextSlots { first: lines.cache_line(at.line() + 1), count: 1 })
    }

    /// Writes a frame of several slots, if they are known to be free and the ring is not filling up.
    #[inline(always)]
    pub(crate) fn try_write_long(&mut self, header: &Header, payload: Span<'_>) -> bool {
        let (at, more) = (self.at, payload.len().div_ceil(LINE));
        let next = at.line() + 1 + more;
        if !(SHORT_PAYLOAD_MAX + 1..=IN_RING_MAX).contains(&payload.len())
            || next > self.clear_until.into()
            || self.dirty[next] != 0
            || (more > 1 && self.seems_filling())
        {
            return false;
        }
        let marks = self.dirty[at.line() + 1..]
            .first_chunk_mut::<{ IN_RING_MAX / LINE }>()
            .expect("room after the last");
        *marks = (u64::from_le_bytes(*marks) | u64::MAX >> (64 - 8 * more)).to_le_bytes();
        self.at.line = next as u8;
        let lines = Lines::of(&self.half);
        lines.bytes((at.line() + 1) * LINE, payload.len()).copy_from(payload);
        finish(lines, at, Prefix::new(Kind::Frame, payload.len()), header);
        self.expect_similar(at, 1 + more);
        true
    }

    /// Writes a record into reserved room. `place` is where a pooled payload is.
    #[inline(always)]
    pub(crate) fn write(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>, place: u64) {
        let lines = Lines::of(&self.half);
        if prefix.pooled {
            lines.slot(self.at)[PLACE].store(place, Relaxed);
        } else {
            lines.bytes(self.at.line() * LINE + prefix.payload_offset(), prefix.len).copy_from(payload);
        }
        self.publish(prefix, header, prefix.size() / LINE);
    }

    #[inline(always)]
    fn publish(&mut self, prefix: Prefix, header: &Header, slots: usize) {
        let (lines, at) = (Lines::of(&self.half), self.at);
        self.at.advance(slots);
        let next = self.at;
        if slots > 1 {
            self.dirty[at.line() + 1..at.line() + slots].fill(u8::MAX);
        }
        if std::mem::take(&mut self.dirty[next.line()]) != 0 {
            lines.slot(next)[0].store(0, Relaxed);
        }
        finish(lines, at, prefix, header);
        self.expect_similar(at, slots);
        let free = self.consumed + SLOTS as u64 - next.count();
        self.clear_until = next.line + next.to_end().min(free as usize) as u8 - 1;
    }

    /// After a record of this many slots was written `at`: the next ones are likely to be as long.
    #[inline(always)]
    fn expect_similar(&mut self, at: Position, slots: usize) {
        self.more = self.at.similar_to(slots);
        Lines::of(&self.half).prefetch(at, 2 + WRITE_AHEAD + self.more, self.more, CacheLine::claim);
    }

    /// After publishing: how to tell the consumer.
    #[inline(always)]
    pub(crate) fn attention(&self) -> Attention {
        let attention = self.half.word(ATTENTION);
        compiler_fence(SeqCst);
        if MAY_WATCH_LOOSELY {
            if attention.load(Relaxed) == WATCHED_LOOSELY {
                return Attention::Watching;
            }
            std::hint::cold_path();
        }
        // Pairs with the fence in `Consumer::look_away`: it sees our record, or we see that it left.
        fence(SeqCst);
        match attention.load(Relaxed) {
            WATCHED | WATCHED_LOOSELY => Attention::Watching,
            0 => Attention::Unknown,
            CLOSED => Attention::Closed,
            bit => Attention::Doorbell(bit as usize - 1),
        }
    }

    pub(in crate::shm) fn offer_line(&self) -> OfferLine<'_> {
        OfferLine(self.half.words(OFFER))
    }

    pub(crate) fn has_closed(&self) -> bool {
        // Acquire: pairs with the release in `Consumer::close`, so that its last count is seen.
        self.half.word(ATTENTION).load(Acquire) == CLOSED
    }

    /// Asks to be told when the consumer moves on. Returns `false` if it already has.
    pub(crate) fn want_room(&mut self) -> bool {
        self.half.word(WANTS_ROOM).store(1, Relaxed);
        // Pairs with the fence in `Consumer::look_away`: it sees the wish, or we see its count.
        fence(SeqCst);
        self.consumed == { self }.refresh()
    }

    pub(crate) fn say_goodbye(&self) {
        self.half.word(GOODBYE).store(1, Release);
    }
}

/// Makes a record whose payload is in place visible.
#[inline(always)]
fn finish(lines: Lines<'_>, at: Position, prefix: Prefix, header: &Header) {
    let slot = lines.slot(at);
    for (word, value) in slot[1..].iter().zip(header) {
        word.store(*value, Relaxed);
    }
    // Release: pairs with the consumer's acquire of this word.
    slot[0].store(prefix.encode() | u64::from(at.stamp), Release);
    // Owning a line before it is needed keeps the store buffer from filling up behind a miss.
    lines.cache_line(at.ahead(1 + WRITE_AHEAD)).claim();
}
