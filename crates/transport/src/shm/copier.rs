//! Filling pool chunks through the cache, or past it.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as going through memory. Between
//! chiplets they are half as fast, since every line must be taken back from the reader. Processes move, and
//! a virtual machine hides where they are, so a link times its own copies.

use std::time::Instant;

use ripstop_memory::{Span, SpanMut};

use super::pool::CHUNK_LEN;

/// A whole chunk that takes longer than this, about 7 GB/s, was slower than memory would have been.
const SLOW_NANOSECONDS: u128 = CHUNK_LEN as u128 / 7;
/// How many more slow copies than quick ones it takes. That is more than a link's share of the pool,
/// because the first copy into each chunk after a bypass is slow wherever the reader is.
const SLOW_ENOUGH: u32 = 48;
/// The chunks that then bypass the cache, before it is tried again.
const BYPASSED: u32 = 1024;

#[derive(Default)]
pub(crate) struct Copier {
    slow: u32,
    bypassing: u32,
}

impl Copier {
    pub(crate) fn is_bypassing(&self) -> bool {
        self.bypassing > 0
    }

    pub(crate) fn copy(&mut self, place: SpanMut<'_>, bytes: Span<'_>) {
        if bytes.len() < CHUNK_LEN {
            place.copy_from(bytes);
        } else if self.bypassing > 0 {
            self.bypassing -= 1;
            place.copy_uncached_from(bytes);
        } else {
            let start = Instant::now();
            place.copy_from(bytes);
            let slow = start.elapsed().as_nanos() > SLOW_NANOSECONDS;
            self.slow = if slow { self.slow + 1 } else { self.slow.saturating_sub(1) };
            if self.slow == SLOW_ENOUGH {
                (self.slow, self.bypassing) = (0, BYPASSED);
            }
        }
    }
}
