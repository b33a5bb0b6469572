//! Filling pool chunks through the cache, or past it.
//!
//! Between cores that share a cache, ordinary stores are twice as fast as going through memory. Between
//! chiplets they are half as fast, since every line must be taken back from the reader. Processes move, and
//! a virtual machine hides where they are, so a link times its own copies.

use std::time::Instant;

use ripstop_memory::{Span, SpanMut};

use super::home::CHUNK_LEN;

/// A whole chunk that takes longer than this, about 7 GB/s, was slower than memory would have been.
const SLOW_NANOSECONDS: u128 = CHUNK_LEN as u128 / 7;
/// One slow copy may be an interrupt or a page fault.
const SLOW_IN_A_ROW: u32 = 3;
/// The chunks that then bypass the cache, before it is tried again.
const BYPASSED: u32 = 128;

#[derive(Default)]
pub(crate) struct Copier {
    slow: u32,
    bypassing: u32,
}

impl Copier {
    pub(crate) fn copy(&mut self, place: SpanMut<'_>, bytes: Span<'_>) {
        if bytes.len() < CHUNK_LEN {
            place.copy_from(bytes);
        } else if self.bypassing > 0 {
            self.bypassing -= 1;
            place.copy_uncached_from(bytes);
        } else {
            let start = Instant::now();
            place.copy_from(bytes);
            self.slow = if start.elapsed().as_nanos() > SLOW_NANOSECONDS { self.slow + 1 } else { 0 };
            if self.slow == SLOW_IN_A_ROW {
                (self.slow, self.bypassing) = (0, BYPASSED);
            }
        }
    }
}
