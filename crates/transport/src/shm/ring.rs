//! One direction of a pair: a ring of 64-byte slots with one producer and one consumer.
//!
//! The consumer polls the next slot itself, so a short message costs one cache line. A slot is ready
//! when its first byte is the stamp of the current lap. Each side keeps its position privately: nothing
//! that the other writes is used as an index.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use ripstop_memory::Span;

use super::mapping::{AtomicU64, CacheLine, Mapping, bytes_of, fence};
use crate::record::{HEADER_END, Kind, LINE, PAYLOAD_MAX, Prefix, SHORT_PAYLOAD_MAX};
use crate::{Closed, Header};

/// Six pages, so that with the peer's doorbell a pair stays within 32 KiB.
pub(crate) const PAIR_LEN: usize = 24 << 10;
pub(crate) type Pair = Mapping<PAIR_LEN>;

const LINE_WORDS: usize = LINE / 8;
const HALF_LINES: usize = PAIR_LEN / 2 / LINE;

// The words before the slots. `CONSUMED` changes often, so it is two lines from the others.
const CONSUMED: usize = 0;
/// 0 before the link is accepted, then a `WATCHED` value or one more than the doorbell bit, and at last `CLOSED`.
const ATTENTION: usize = 2 * LINE_WORDS;
const WANTS_ROOM: usize = ATTENTION + 1;
const GOODBYE: usize = ATTENTION + 2;
const CONTROL_LINES: usize = 4;

/// Longer payloads go through the pool, to leave the ring for many messages.
pub(crate) const IN_RING_MAX: usize = 512;

pub(crate) const SLOTS: usize = HALF_LINES - CONTROL_LINES;
/// The word of a slot that says where a pooled payload is.
const PLACE: usize = HEADER_END / 8;
const WATCHED: u64 = u64::MAX;
const WATCHED_LOOSELY: u64 = u64::MAX - 1;
const CLOSED: u64 = u64::MAX - 2;

/// How many slots ahead each side prefetches. The producer reaches further, so that a consumer which
/// has caught up does not take those lines back.
const WRITE_AHEAD: usize = 6;
const READ_AHEAD: usize = 3;
/// The consumer's count may cost a cache miss, so it is read only this often while there is room.
const REFRESH_EVERY: u64 = 16;
/// About as many as a core can fetch at once.
const SIMILAR_MAX: usize = 10;

/// Where the next record will go, if it is as long as the last.
#[derive(Clone, Copy, Default)]
pub struct NextSlots {
    first: CacheLine,
    more: usize,
}

impl NextSlots {
    /// Starts to take them from the consumer.
    #[inline(always)]
    pub fn claim(self) {
        self.first.claim();
        if self.more > 0 {
            std::hint::cold_path();
            (0..self.more).for_each(|lines| self.first.after(1 + lines).claim());
        }
    }
}

// The longest record must fit on one side of any position.
const _: () = assert!(2 * (1 + PAYLOAD_MAX / LINE) < SLOTS);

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

/// A place in one of the pair's two rings. Slots go by the number of their line in the pair.
#[derive(Clone, Copy)]
struct Position {
    line: usize,
    /// The line after the ring's last.
    end: usize,
    /// Alternates between 1 and 2, so that zeroed memory is never ready.
    stamp: u8,
    /// The count that line 0 would have on this lap.
    origin: u64,
}

impl Position {
    fn start(half: usize) -> Self {
        let end = (half + 1) * HALF_LINES;
        Position { line: end - SLOTS, end, stamp: 1, origin: ((end - SLOTS) as u64).wrapping_neg() }
    }

    #[inline(always)]
    fn slot(self, pair: &Pair) -> &[AtomicU64; LINE_WORDS] {
        pair.words(self.line * LINE_WORDS)
    }

    /// One of the words before the ring's slots.
    #[inline(always)]
    fn control(self, pair: &Pair, word: usize) -> &AtomicU64 {
        pair.word((self.end - HALF_LINES) * LINE_WORDS + word)
    }

    #[inline(always)]
    fn ahead(self, pair: &Pair, slots: usize) -> CacheLine {
        pair.line(self.wrapped(slots) * LINE_WORDS)
    }

    /// The line that is so many slots ahead.
    #[inline(always)]
    fn wrapped(self, slots: usize) -> usize {
        let line = self.line + slots;
        if line < self.end { line } else { line - SLOTS }
    }

    /// Prefetches `count` slots from `first` ahead, as far as the lap goes.
    #[inline(always)]
    fn slots_ahead(self, pair: &Pair, first: usize, count: usize, prefetch: fn(CacheLine)) {
        let start = self.wrapped(first);
        for line in start..self.end.min(start + count) {
            prefetch(pair.line(line * LINE_WORDS));
        }
    }

    #[inline(always)]
    fn to_end(self) -> usize {
        self.end - self.line
    }

    /// How many slots after this one are worth prefetching, if the last record filled `slots`.
    #[inline(always)]
    fn similar_to(self, slots: usize) -> usize {
        slots.min(SIMILAR_MAX).min(self.to_end()) - 1
    }

    #[inline(always)]
    fn advance(&mut self, slots: usize) {
        self.line += slots;
        if self.line == self.end {
            std::hint::cold_path();
            (self.line, self.stamp) = (self.end - SLOTS, self.stamp ^ 3);
            self.origin = self.origin.wrapping_add(SLOTS as u64);
        }
    }

    /// Slots passed since the start.
    #[inline(always)]
    fn count(self) -> u64 {
        self.origin.wrapping_add(self.line as u64)
    }
}

pub(crate) struct Producer {
    at: Position,
    /// The consumer's count when we last looked.
    consumed: u64,
    /// And ours.
    refreshed_at: u64,
    /// A record of one slot before this line is known to have room, and does not end the lap.
    clear_until: usize,
    /// How many slots after its first the next record is likely to fill.
    more: usize,
    /// The slots whose first word is not the previous lap's prefix, and so might pass for a stamp.
    dirty: [bool; 2 * HALF_LINES + IN_RING_MAX / LINE],
}

impl Producer {
    pub(crate) fn new(half: usize) -> Self {
        Producer {
            at: Position::start(half),
            consumed: 0,
            refreshed_at: 0,
            clear_until: 0,
            more: 0,
            dirty: [false; _],
        }
    }

    #[inline]
    pub(crate) fn produced(&self) -> u64 {
        self.at.count()
    }

    #[inline(always)]
    pub(crate) fn next_slots(&self, pair: &Pair) -> NextSlots {
        NextSlots { first: pair.line(self.at.line * LINE_WORDS), more: self.more }
    }

    /// Reads the consumer's count, which costs a cache miss if it has moved.
    #[cold]
    pub(crate) fn refresh(&mut self, pair: &Pair) -> u64 {
        // Acquire: pairs with the release in `Consumer::commit`, after which the slots are ours.
        let claimed = self.at.control(pair, CONSUMED).load(Acquire);
        self.consumed = claimed.clamp(self.consumed, self.at.count());
        self.refreshed_at = self.at.count();
        self.consumed
    }

    /// One slot more than asked for stays free, for `publish` to clean.
    #[inline(always)]
    fn has_room(&mut self, pair: &Pair, slots: usize) -> bool {
        let end = self.at.count() + slots as u64;
        end < self.consumed + SLOTS as u64 || end < self.refresh(pair) + SLOTS as u64
    }

    /// Whether more than a third of the ring is unread.
    pub(crate) fn is_filling(&mut self, pair: &Pair) -> bool {
        if self.seems_filling() && self.at.count() - self.refreshed_at >= REFRESH_EVERY {
            self.refresh(pair);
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
    pub(crate) fn reserve(&mut self, pair: &Pair, slots: usize) -> bool {
        let to_end = self.at.to_end();
        if slots > to_end {
            std::hint::cold_path();

            if !self.has_room(pair, to_end + slots) {
                return false;
            }
            self.publish(pair, Prefix::new(Kind::Wrap, 0), &[0; 4], to_end);
        }
        self.has_room(pair, slots)
    }

    /// Writes a frame of one slot, if that takes no more than the writing.
    #[inline(always)]
    pub(crate) fn try_write(&mut self, pair: &Pair, header: &Header, payload: Span<'_>) -> bool {
        let at = self.at;
        if payload.len() > SHORT_PAYLOAD_MAX || at.line >= self.clear_until || self.dirty[at.line + 1] {
            return false;
        }
        let slot = at.slot(pair);
        bytes_of(&slot[HEADER_END / 8..]).copy_from(payload);
        (self.at.line, self.more) = (at.line + 1, 0);
        finish(pair, at, Prefix::new(Kind::Frame, payload.len()), header);
        true
    }

    /// Writes a frame of several slots, if they are known to be free and the ring is not filling up.
    #[inline(always)]
    pub(crate) fn try_write_long(&mut self, pair: &Pair, header: &Header, payload: Span<'_>) -> bool {
        let (at, more) = (self.at, payload.len().div_ceil(LINE));
        let next = at.line + 1 + more;
        if !(SHORT_PAYLOAD_MAX + 1..=IN_RING_MAX).contains(&payload.len())
            || next > self.clear_until
            || self.dirty[next]
            || (more > 1 && self.seems_filling())
        {
            return false;
        }
        let marks = self.dirty[at.line + 1..]
            .first_chunk_mut::<{ IN_RING_MAX / LINE }>()
            .expect("room after the last");
        marks.iter_mut().enumerate().for_each(|(slot, mark)| *mark |= slot < more);
        self.at.line = next;
        pair.span_mut((at.line + 1) * LINE, payload.len()).copy_from(payload);
        finish(pair, at, Prefix::new(Kind::Frame, payload.len()), header);
        self.expect_similar(pair, at, 1 + more);
        true
    }

    /// Writes a record into reserved room. `place` is where a pooled payload is.
    #[inline(always)]
    pub(crate) fn write(
        &mut self,
        pair: &Pair,
        prefix: Prefix,
        header: &Header,
        payload: Span<'_>,
        place: u64,
    ) {
        if prefix.pooled {
            self.at.slot(pair)[PLACE].store(place, Relaxed);
        } else {
            pair.span_mut(self.at.line * LINE + prefix.payload_offset(), prefix.len).copy_from(payload);
        }
        self.publish(pair, prefix, header, prefix.size() / LINE);
    }

    #[inline(always)]
    fn publish(&mut self, pair: &Pair, prefix: Prefix, header: &Header, slots: usize) {
        let at = self.at;
        self.at.advance(slots);
        let next = self.at;
        if slots > 1 {
            self.dirty[at.line + 1..at.line + slots].fill(true);
        }
        if std::mem::take(&mut self.dirty[next.line]) {
            next.slot(pair)[0].store(0, Relaxed);
        }
        finish(pair, at, prefix, header);
        self.expect_similar(pair, at, slots);
        let free = self.consumed + SLOTS as u64 - next.count();
        self.clear_until = next.line + next.to_end().min(free as usize) - 1;
    }

    /// After a record of this many slots was written `at`: the next ones are likely to be as long.
    #[inline(always)]
    fn expect_similar(&mut self, pair: &Pair, at: Position, slots: usize) {
        self.more = self.at.similar_to(slots);
        at.slots_ahead(pair, 2 + WRITE_AHEAD + self.more, self.more, CacheLine::claim);
    }

    /// After publishing: how to tell the consumer.
    #[inline(always)]
    pub(crate) fn attention(&self, pair: &Pair) -> Attention {
        let attention = self.at.control(pair, ATTENTION);
        compiler_fence(SeqCst);
        if attention.load(Relaxed) == WATCHED_LOOSELY {
            return Attention::Watching;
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

    pub(crate) fn has_closed(&self, pair: &Pair) -> bool {
        // Acquire: pairs with the release in `Consumer::close`, so that its last count is seen.
        self.at.control(pair, ATTENTION).load(Acquire) == CLOSED
    }

    /// Asks to be told when the consumer moves on. Returns `false` if it already has.
    pub(crate) fn want_room(&mut self, pair: &Pair) -> bool {
        self.at.control(pair, WANTS_ROOM).store(1, Relaxed);
        // Pairs with the fence in `Consumer::look_away`: it sees the wish, or we see its count.
        fence(SeqCst);
        self.consumed == { self }.refresh(pair)
    }

    pub(crate) fn say_goodbye(&self, pair: &Pair) {
        self.at.control(pair, GOODBYE).store(1, Release);
    }
}

/// Makes a record whose payload is in place visible.
#[inline(always)]
fn finish(pair: &Pair, at: Position, prefix: Prefix, header: &Header) {
    let slot = at.slot(pair);
    for (word, value) in slot[1..].iter().zip(header) {
        word.store(*value, Relaxed);
    }
    // Release: pairs with the acquire in `Consumer::peek`.
    slot[0].store(prefix.encode() | u64::from(at.stamp), Release);
    // Owning a line before it is needed keeps the store buffer from filling up behind a miss.
    at.ahead(pair, 1 + WRITE_AHEAD).claim();
}

/// A record's first line, copied out of shared memory and checked.
pub(crate) struct Record {
    pub prefix: Prefix,
    pub header: Header,
    /// The payload's offset, in the pool or else in the pair.
    pub place: usize,
    slots: usize,
}

pub(crate) struct Consumer {
    at: Position,
    /// The line after the last record of several slots, and how many more the next is likely to fill.
    after_long: (usize, usize),
}

impl Consumer {
    pub(crate) fn new(half: usize) -> Self {
        Consumer { at: Position::start(half), after_long: (0, 0) }
    }

    /// The next slot's prefix, if it has been published.
    #[inline]
    fn peek(&self, pair: &Pair) -> Option<u64> {
        // Acquire: pairs with the release in `finish`.
        Some(self.at.slot(pair)[0].load(Acquire)).filter(|&word| word as u8 == self.at.stamp)
    }

    #[inline]
    pub(crate) fn is_ready(&self, pair: &Pair) -> bool {
        self.peek(pair).is_some()
    }

    /// The next record, if it is a frame of one slot: its header and its payload.
    #[inline(always)]
    pub(crate) fn next_short<'a>(&mut self, pair: &'a Pair) -> Option<(Header, Span<'a>)> {
        let line = self.at.slot(pair);
        // Acquire: pairs with the release in `finish`.
        let len = Prefix::short_frame_len(line[0].load(Acquire), self.at.stamp)?;
        self.at.advance(1);
        Some((
            std::array::from_fn(|index| line[1 + index].load(Relaxed)),
            bytes_of(&line[HEADER_END / 8..]).as_span().take(len),
        ))
    }

    /// Starts to fetch a slot that a producer which is ahead of us has probably filled.
    #[inline(always)]
    pub(crate) fn prefetch(&self, pair: &Pair) {
        self.at.ahead(pair, READ_AHEAD).fetch();
    }

    #[inline(always)]
    pub(crate) fn fetch_next(&self, pair: &Pair) {
        pair.line(self.at.line * LINE_WORDS).fetch();
    }

    /// While waiting: polls the rest of a record like the last too, so that its lines come with the first.
    #[inline(always)]
    pub(crate) fn await_similar(&mut self, pair: &Pair) {
        if let (line, more @ 1..) = self.after_long {
            std::hint::cold_path();
            self.after_long.1 = if line == self.at.line { more } else { 0 };
            self.at.slots_ahead(pair, 1, self.after_long.1, CacheLine::fetch);
        }
    }

    /// The next record. Its payload stays in place until `commit`.
    #[inline(always)]
    pub(crate) fn next(&mut self, pair: &Pair) -> Result<Option<Record>, Closed> {
        let Some(record) = self.peek_record(pair)? else { return Ok(None) };
        self.at.slots_ahead(pair, 1, self.at.similar_to(record.slots), CacheLine::fetch);
        self.at.advance(record.slots);
        self.after_long = (self.at.line, self.at.similar_to(record.slots));
        Ok(Some(record))
    }

    #[inline(always)]
    pub(crate) fn peek_record(&self, pair: &Pair) -> Result<Option<Record>, Closed> {
        let Some(word) = self.peek(pair) else { return Ok(None) };
        let prefix = Prefix::decode(word)?;
        let to_end = self.at.to_end();
        let slots = if prefix.kind == Kind::Wrap { to_end } else { prefix.size() / LINE };
        if slots > to_end {
            return Err(Closed::Broken("a record that overruns its ring"));
        }
        let line = self.at.slot(pair);
        let header = std::array::from_fn(|index| line[1 + index].load(Relaxed));
        let place = if prefix.pooled {
            line[PLACE].load(Relaxed) as usize
        } else {
            self.at.line * LINE + prefix.payload_offset()
        };
        Ok(Some(Record { prefix, header, place, slots }))
    }

    /// Moves past a record that is likely to have others behind it.
    #[inline(always)]
    pub(crate) fn pass_in_run(&mut self, pair: &Pair, record: &Record) {
        self.at.advance(record.slots);
        self.at.slots_ahead(pair, READ_AHEAD, record.slots.min(SIMILAR_MAX), CacheLine::fetch);
    }

    pub(crate) fn consumed(&self) -> u64 {
        self.at.count()
    }

    /// Gives back the slots and pool chunks of all records so far.
    #[inline]
    pub(crate) fn commit(&self, pair: &Pair) {
        // Release: pairs with the acquire in `Producer::refresh`.
        self.at.control(pair, CONSUMED).store(self.at.count(), Release);
    }

    /// Whether the producer has asked to hear of room. A wish that this misses is seen after
    /// `look_away`, or by the next poll.
    #[inline]
    pub(crate) fn take_wish(&self, pair: &Pair) -> bool {
        let wish = self.at.control(pair, WANTS_ROOM);
        wish.load(Relaxed) != 0 && wish.swap(0, Relaxed) != 0
    }

    pub(crate) fn watch(&self, pair: &Pair, loosely: bool) {
        self.at.control(pair, ATTENTION).store(if loosely { WATCHED_LOOSELY } else { WATCHED }, Relaxed);
    }

    /// Has the producer ring `bit` from now on. The ring must be looked at once more after this.
    pub(crate) fn look_away(&self, pair: &Pair, bit: usize) {
        self.at.control(pair, ATTENTION).store(bit as u64 + 1, Relaxed);
        fence(SeqCst);
    }

    pub(crate) fn close(&self, pair: &Pair) {
        self.commit(pair);
        self.at.control(pair, ATTENTION).store(CLOSED, Release);
    }

    pub(crate) fn heard_goodbye(&self, pair: &Pair) -> bool {
        self.at.control(pair, GOODBYE).load(Acquire) != 0
    }
}
