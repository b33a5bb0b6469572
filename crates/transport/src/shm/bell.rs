//! The doorbell: one word that an endpoint polls in place of all its quiet rings.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::mapping::{Mapping, fence};

/// Links beyond this many share bits.
pub(crate) const BITS: usize = 64 * 64;

/// One bit for each group that has a bit set.
const SUMMARY: usize = 0;
const SLEEPING: usize = 1;
const GROUPS: usize = 8;

pub(crate) const LEN: usize = (GROUPS + 64) * 8;

pub(crate) struct Bell(pub Mapping<LEN>);

impl Bell {
    /// Returns whether the owner must also be woken. Every ringer decides that for itself, so one that
    /// is stopped half-way holds up no other.
    pub(crate) fn ring(&self, bit: usize) -> bool {
        let (group, mask) = (bit % BITS / 64, 1 << (bit % 64));
        let news = self.0.word(GROUPS + group).fetch_or(mask, SeqCst) & mask == 0;
        self.0.word(SUMMARY).fetch_or(1 << group, SeqCst);
        // Pairs with the fence in `fall_asleep`: the owner sees the ring, or we see it asleep.
        fence(SeqCst);
        news && self.0.word(SLEEPING).load(Relaxed) != 0
    }

    #[inline]
    pub(crate) fn has_rung(&self) -> bool {
        self.0.word(SUMMARY).load(Relaxed) != 0
    }

    /// Clears the bits that are set, and lists them.
    pub(crate) fn take(&self, mut rung: impl FnMut(usize)) {
        self.0.word(SLEEPING).store(0, Relaxed);
        for group in ones(self.0.word(SUMMARY).swap(0, SeqCst)) {
            ones(self.0.word(GROUPS + group).swap(0, SeqCst)).for_each(|bit| rung(group * 64 + bit));
        }
    }

    /// Asks ringers for a wake-up. Returns `false` if one has rung already.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.0.word(SLEEPING).store(1, Relaxed);
        fence(SeqCst);
        !self.has_rung()
    }
}

fn ones(word: u64) -> impl Iterator<Item = usize> {
    let words = std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)));
    words.take_while(|&word| word != 0).map(|word| word.trailing_zeros() as usize)
}
