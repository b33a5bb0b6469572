//! The chunks through which a link's bulk data goes. Each direction has its own, in the pair's file.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::Fd;

use super::mapping::Mapping;
use crate::Closed;
use crate::record::LINE;

/// Small enough that the receiver's copy of one chunk overlaps the sender's copy of the next.
pub(super) const CHUNK_LEN: usize = 16 << 10;
const _: () = assert!(ripstop_engine::limits::LONG_FRAME_MAX <= CHUNK_LEN);
/// Enough in flight to keep both copies busy, and few enough to stay in cache.
const CHUNKS: usize = 32;
/// A chunk costs memory once it has been used. An endpoint's links share this many, beyond their floors.
const BUDGET: usize = 1024;
const FLOOR: usize = 8;

/// A multiple of every page size.
const OFFSET: usize = 64 << 10;
const LEN: usize = 2 * CHUNKS * CHUNK_LEN;
pub(super) const FILE_LEN: usize = OFFSET + LEN;

/// How much is made ready while a link is idle, in all and at each poll.
const READY_MAX: usize = 4 * CHUNK_LEN;
const READY_STEP: usize = 2048;

/// How many chunks an endpoint's links have used.
#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

pub(super) struct Pool {
    memory: Mapping<LEN>,
    /// The number of our first chunk, and how many of ours have been used.
    first: usize,
    used: usize,
    budget: Budget,
    /// Chunks that have come back. The last is the likeliest to be in cache.
    recycled: Vec<u16>,
    /// Chunks that the peer may be reading, each with the ring's count at which it no longer is.
    lent: VecDeque<(u64, u16)>,
    /// How much of the last of those is taken. Frames share a chunk.
    filled: usize,
    /// For each of our chunks, the address of the bytes that it was last to keep, or 0. It is only a hint.
    sources: Vec<usize>,
    /// The bytes written since the link was last idle, and how many have been made ready since.
    burst: usize,
    readied: usize,
}

impl Pool {
    pub(super) fn map(file: &Fd, half: usize, budget: Budget) -> io::Result<Self> {
        let (memory, first) = (Mapping::new(file, OFFSET)?, half * CHUNKS);
        let (used, recycled, lent, filled, sources, burst, readied) = Default::default();
        Ok(Pool { memory, first, used, budget, recycled, lent, filled, sources, burst, readied })
    }

    pub(super) fn lent(&self) -> usize {
        self.lent.len()
    }

    pub(super) fn has_recycled(&self) -> bool {
        !self.recycled.is_empty()
    }

    fn fits_last_chunk(&self, len: usize) -> bool {
        !self.lent.is_empty() && self.filled + len <= CHUNK_LEN
    }

    /// A link's share shrinks as the budget is spent, so that the first links do not take it all.
    fn may_grow(&self) -> bool {
        self.used < (BUDGET.saturating_sub(self.budget.0.load(Relaxed)) / 8).clamp(FLOOR, CHUNKS)
    }

    pub(super) fn has_room(&self, len: usize) -> bool {
        self.fits_last_chunk(len) || self.has_recycled() || self.may_grow()
    }

    /// The offset and the place for a payload that has room. It is lent until the ring's count is `until`.
    pub(super) fn lend(&mut self, len: usize, until: u64) -> (usize, SpanMut<'_>) {
        let shared = self.fits_last_chunk(len).then(|| self.lent.pop_back()).flatten();
        let (chunk, start) = match shared {
            Some((_, chunk)) => (chunk, self.filled),
            None => (self.recycled.pop().unwrap_or_else(|| self.take_unused()), 0),
        };
        self.lent.push_back((until, chunk));
        self.filled = start + len.next_multiple_of(LINE);
        self.burst = if std::mem::take(&mut self.readied) > 0 { 0 } else { self.burst } + len;
        let offset = usize::from(chunk) * CHUNK_LEN + start;
        (offset, self.memory.span_mut(offset, len))
    }

    /// Where in `recycled` the chunk is that has kept the bytes from this address.
    pub(super) fn find_kept(&self, source: usize) -> Option<usize> {
        self.recycled.iter().rposition(|&chunk| self.sources[usize::from(chunk) - self.first] == source)
    }

    /// As [`Pool::lend`], for bytes that are likely to be sent again. They get the chunk that [has kept](Pool::find_kept)
    /// them, or else the one that has been free for longest, if there is any.
    pub(super) fn lend_to_keep(
        &mut self,
        bytes: Span<'_>,
        kept: Option<usize>,
        until: u64,
    ) -> Option<(usize, SpanMut<'_>)> {
        let chunk = match kept {
            None if self.may_grow() => self.take_unused(),
            None if !self.has_recycled() => return None,
            _ => self.recycled.remove(kept.unwrap_or(0)),
        };
        self.sources[usize::from(chunk) - self.first] = bytes.as_ptr().addr();
        self.lent.push_back((until, chunk));
        // Making ready would write over what is kept.
        (self.filled, self.burst, self.readied) = (bytes.len().next_multiple_of(LINE), 0, 0);
        let offset = usize::from(chunk) * CHUNK_LEN;
        Some((offset, self.memory.span_mut(offset, bytes.len())))
    }

    fn take_unused(&mut self) -> u16 {
        self.sources.push(0);
        self.budget.0.fetch_add(1, Relaxed);
        self.used += 1;
        (self.first + self.used - 1) as u16
    }

    /// Takes back the chunks that the peer has read.
    pub(super) fn reclaim(&mut self, consumed: u64) {
        while let Some((_, chunk)) = self.lent.pop_front_if(|(until, _)| *until <= consumed) {
            self.recycled.push(chunk);
        }
    }

    #[inline(always)]
    pub(super) fn was_in_use(&self) -> bool {
        self.burst > 0
    }

    /// The next burst is likely to be like the last. Taking its lines back from the reader now, a few at
    /// each idle poll, spares its copy the wait. That takes stores, since a prefetch would be dropped.
    #[cold]
    pub(super) fn make_ready(&mut self, copies_use_cache: bool) {
        let wanted = self.burst.min(READY_MAX);
        let start =
            if self.fits_last_chunk(wanted.min(CHUNK_LEN)) { self.filled } else { CHUNK_LEN } + self.readied;
        let chunk = match start / CHUNK_LEN {
            0 => self.lent.back().map(|&(_, chunk)| chunk),
            later => self.recycled.iter().nth_back(later - 1).copied(),
        };
        let len = READY_STEP.min(wanted - self.readied).min(CHUNK_LEN - start % CHUNK_LEN);
        match chunk.filter(|_| len > 0 && copies_use_cache) {
            Some(chunk) => {
                let offset = usize::from(chunk) * CHUNK_LEN + start % CHUNK_LEN;
                (offset..offset + len)
                    .step_by(LINE)
                    .for_each(|line| self.memory.word(line / 8).store(0, Relaxed));
                self.readied += len;
            }
            None => (self.burst, self.readied) = (0, 0),
        }
    }

    /// Starts to fetch where the next frames' payloads are likely to be.
    #[inline(always)]
    pub(super) fn prefetch_after(&self, offset: usize, len: usize) {
        let start = self.memory.line((offset % LEN + len.max(4 * LINE)) / 8);
        (0..len.div_ceil(LINE).min(8)).for_each(|lines| start.after(lines).fetch());
    }

    /// A payload of the peer's.
    #[inline]
    pub(super) fn payload(&self, offset: usize, len: usize) -> Result<Span<'_>, Closed> {
        if len > CHUNK_LEN || offset > LEN - len {
            return Err(Closed::Broken("a chunk outside its pool"));
        }
        Ok(self.memory.span(offset, len))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.used, Relaxed);
    }
}
