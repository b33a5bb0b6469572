//! One direction of a pair: a ring of 64-byte slots with one producer and one consumer.
//!
//! The consumer polls the next slot itself, so a short message costs one cache line. A slot is ready
//! when its first byte is the stamp of the current lap. Each side keeps its position privately: nothing
//! that the other writes is used as an index.

mod consumer;
mod producer;
mod run;

use ripstop_memory::SpanMut;

pub(crate) use self::consumer::Consumer;
pub use self::producer::NextSlots;
pub(crate) use self::producer::{Attention, Producer};
use super::mapping::{AtomicU64, CacheLine, Mapping, bytes_of};
use super::single_copy::OfferLine;
use crate::record::{HEADER_END, LINE, PAYLOAD_MAX};

/// Three pages for each ring, so that with the peer's doorbell a pair stays within 32 KiB.
const LINES: usize = 192;
const CONTROL_LINES: usize = 4;
pub(crate) const SLOTS: usize = LINES - CONTROL_LINES;

/// A ring's mapping has a line for every value of a byte, so that no access needs a check. Those past
/// [`LINES`] are never touched.
const MAPPED_LINES: usize = 256;
const LINE_WORDS: usize = LINE / 8;

pub(crate) type Pair = Mapping<{ (LINES + MAPPED_LINES) * LINE }>;
type Half = Mapping<{ MAPPED_LINES * LINE }>;

// The words before the slots. `CONSUMED` changes often, so it is two lines from the others.
const CONSUMED: usize = 0;
const OFFER: usize = LINE_WORDS;
/// 0 before the link is accepted, then a `WATCHED` value or one more than the doorbell bit, and at last `CLOSED`.
const ATTENTION: usize = 2 * LINE_WORDS;
const WANTS_ROOM: usize = ATTENTION + 1;
const GOODBYE: usize = ATTENTION + 2;

const WATCHED: u64 = u64::MAX;
const WATCHED_LOOSELY: u64 = u64::MAX - 1;
const CLOSED: u64 = u64::MAX - 2;

/// Whether a ring may be watched loosely, which relies on a store leaving its core within a known time. On x86-64
/// stores queue in order, and the queue drains by itself. Others make no such promise, and loom stands for them.
pub const MAY_WATCH_LOOSELY: bool = cfg!(all(target_arch = "x86_64", not(loom)));

/// The word of a slot that says where a pooled payload is.
const PLACE: usize = HEADER_END / 8;

/// Longer payloads go through the pool, to leave the ring for many messages.
pub(crate) const IN_RING_MAX: usize = 512;

/// About as many lines as a core can fetch at once.
const SIMILAR_MAX: usize = 10;

// The longest record must fit on one side of any position.
const _: () = assert!(2 * (1 + PAYLOAD_MAX / LINE) < SLOTS);

fn half(pair: &Pair, half: usize) -> Half {
    pair.part(half * LINES * LINE_WORDS)
}

/// A ring's memory, as one pointer that can stay in a register.
#[derive(Clone, Copy)]
struct Lines<'a>(&'a [AtomicU64; MAPPED_LINES * LINE_WORDS]);

impl<'a> Lines<'a> {
    #[inline(always)]
    fn of(half: &'a Half) -> Self {
        Lines(half.words(0))
    }

    #[inline(always)]
    fn slot(self, at: Position) -> &'a [AtomicU64; LINE_WORDS] {
        &self.0.as_chunks().0[at.line()]
    }

    #[inline(always)]
    fn bytes(self, offset: usize, len: usize) -> SpanMut<'a> {
        bytes_of(self.0).skip(offset).take(len)
    }

    #[inline(always)]
    fn cache_line(self, line: usize) -> CacheLine {
        CacheLine::of(self.0).after(line)
    }

    /// Prefetches `count` slots from `first` ahead, as far as the lap goes.
    #[inline(always)]
    fn prefetch(self, at: Position, first: usize, count: usize, prefetch: fn(CacheLine)) {
        let start = at.ahead(first);
        self.cache_line(start - 1).each_after(count.min(LINES - start), prefetch);
    }
}

impl CacheLine {
    /// Prefetches the `count` lines after this one, which are few.
    #[inline(always)]
    fn each_after(self, count: usize, prefetch: fn(CacheLine)) {
        // A constant bound makes this a row of tests, without a loop's preparation.
        (1..SIMILAR_MAX + 1)
            .take_while(|&lines| lines <= count)
            .for_each(|lines| prefetch(self.after(lines)));
    }
}

/// A place in a ring. Slots go by the number of their line.
#[derive(Clone, Copy)]
struct Position {
    line: u8,
    /// Alternates between 1 and 2, so that zeroed memory is never ready.
    stamp: u8,
    /// The count that line 0 would have on this lap.
    origin: u64,
}

impl Position {
    const START: Position =
        Position { line: CONTROL_LINES as u8, stamp: 1, origin: (CONTROL_LINES as u64).wrapping_neg() };

    #[inline(always)]
    fn line(self) -> usize {
        self.line.into()
    }

    /// The line that is so many slots ahead.
    #[inline(always)]
    fn ahead(self, slots: usize) -> usize {
        let line = self.line() + slots;
        if line < LINES { line } else { line - SLOTS }
    }

    #[inline(always)]
    fn to_end(self) -> usize {
        LINES - self.line()
    }

    /// How many slots after this one are worth prefetching, if the last record filled `slots`.
    #[inline(always)]
    fn similar_to(self, slots: usize) -> usize {
        slots.min(SIMILAR_MAX).min(self.to_end()) - 1
    }

    /// Moves at most to the end of the lap, and from there to the start of the next.
    #[inline(always)]
    fn advance(&mut self, slots: usize) {
        self.line += slots as u8;
        if self.line() == LINES {
            std::hint::cold_path();
            (self.line, self.stamp) = (CONTROL_LINES as u8, self.stamp ^ 3);
            self.origin = self.origin.wrapping_add(SLOTS as u64);
        }
    }

    /// Slots passed since the start.
    #[inline(always)]
    fn count(self) -> u64 {
        self.origin.wrapping_add(self.line.into())
    }
}
