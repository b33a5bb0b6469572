//! Counting for the summary.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A total that any thread may read. Only one at a time adds to it, so adding needs no locked instruction.
#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    /// The total so far.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Adds to it.
    #[inline]
    pub fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }
}
