//! Filling pool chunks through the cache, or past it.
//!
//! An ordinary store must take its line back from the reader. On some processors that is quicker than going through
//! memory if the cores are near, and on all it is slower if they are far. Processes move, and a virtual machine hides
//! where they are, so a link times its own copies of both kinds.

use std::time::Instant;

use ripstop_memory::{Span, SpanMut};

use super::pool::CHUNK_LEN;

/// How many more slow copies than quick ones end a trial of the cache. That is more than a link's share of the pool,
/// because the first copy into each chunk after a bypass is slow wherever the reader is.
const SLOW_ENOUGH: u32 = 48;
/// The chunks that then bypass the cache. Each trial that fails doubles them.
const BYPASSED_MIN: u32 = 1024;
const BYPASSED_MAX: u32 = 1 << 16;
/// The last so many of those are timed.
const TIMED: u32 = 32;
/// While the cache is winning, so many copies follow each timed one. Reading the clock waits for the copy before.
const UNTIMED: u32 = 6;
/// The guess at a copy past the cache until one has been timed, about 16 GB/s.
const GUESS_NANOSECONDS: u32 = CHUNK_LEN as u32 / 16;

pub(crate) struct Copier {
    /// About the median time of a copy past the cache.
    bypass_nanoseconds: u32,
    /// How many chunks are still to bypass it, and how many the next failed trial sends past.
    bypassing: u32,
    next_bypass: u32,
    /// Of the present trial: its copies, and the excess of slow ones.
    tried: u32,
    slow: u32,
    untimed: u32,
}

impl Default for Copier {
    fn default() -> Self {
        Copier {
            bypass_nanoseconds: GUESS_NANOSECONDS,
            bypassing: 0,
            next_bypass: BYPASSED_MIN,
            tried: 0,
            slow: 0,
            untimed: 0,
        }
    }
}

impl Copier {
    pub(crate) fn is_bypassing(&self) -> bool {
        self.bypassing > 0
    }

    pub(crate) fn copy(&mut self, place: SpanMut<'_>, bytes: Span<'_>) {
        if bytes.len() < CHUNK_LEN {
            place.copy_from(bytes);
        } else if self.bypassing > TIMED {
            self.bypassing -= 1;
            place.copy_uncached_from(bytes);
        } else if self.untimed > 0 {
            self.untimed -= 1;
            place.copy_cold_from(bytes);
        } else {
            let start = Instant::now();
            _ = if self.is_bypassing() {
                place.copy_uncached_from(bytes)
            } else {
                place.copy_cold_from(bytes)
            };
            self.learn(start.elapsed().subsec_nanos());
        }
    }

    fn learn(&mut self, nanoseconds: u32) {
        let bypass = &mut self.bypass_nanoseconds;
        if self.bypassing > 0 {
            *bypass = if nanoseconds > *bypass { *bypass + *bypass / 16 + 1 } else { *bypass - *bypass / 16 };
            self.bypassing -= 1;
            return;
        }
        // After a bypass the reader sets the pace, and takes about half as long again.
        self.slow =
            if nanoseconds > *bypass + *bypass / 2 { self.slow + 1 } else { self.slow.saturating_sub(1) };
        self.untimed = if self.slow == 0 { UNTIMED } else { 0 };
        self.tried = self.tried.saturating_add(1 + self.untimed);
        if self.slow == SLOW_ENOUGH {
            self.bypassing = if self.tried > BYPASSED_MIN { BYPASSED_MIN } else { self.next_bypass };
            (self.next_bypass, self.tried, self.slow) = (BYPASSED_MAX.min(2 * self.bypassing), 0, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of chunks that bypass the cache, if each kind of copy takes this long.
    fn bypassed(copier: &mut Copier, cached: u32, uncached: u32) -> f64 {
        const CHUNKS: u32 = 1 << 20;
        let bypasses = (0..CHUNKS).filter(|_| {
            let bypasses = copier.is_bypassing();
            copier.learn(if bypasses { uncached } else { cached });
            bypasses
        });
        bypasses.count() as f64 / f64::from(CHUNKS)
    }

    #[test]
    fn it_keeps_to_the_quicker_way_on_slow_and_fast_machines() {
        for uncached in [700, 1000, 5000] {
            assert!(bypassed(&mut Copier::default(), 3 * uncached, uncached) > 0.995);
            assert!(bypassed(&mut Copier::default(), uncached, uncached) < 0.005);
        }
    }

    #[test]
    fn it_follows_a_reader_that_moves() {
        let mut copier = Copier::default();
        assert!(bypassed(&mut copier, 10_000, 900) > 0.995);
        assert!(bypassed(&mut copier, 600, 900) < 0.07);
        assert!(bypassed(&mut copier, 10_000, 900) > 0.995);
    }
}
