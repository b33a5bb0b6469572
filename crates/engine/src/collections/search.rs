//! An index for a search that most programs make rarely or never, such as a cancel's.
//!
//! It is made when searches come close together, and dropped when they stop, so that a rare search does
//! not tax every operation after it. Either way the cost for each operation is a constant on average.

use crate::collections::chains::Chains;
use crate::collections::handle::Handle;

/// Up to this many slots, searching them all is quicker than keeping an index.
const SEARCH_MAX: usize = 64;

pub(crate) struct LazyIndex<K> {
    chains: Option<Box<Chains<K>>>,
    /// Until an entry of this order is added, the last search counts as recent.
    recent_until: u64,
}

impl<K> Default for LazyIndex<K> {
    fn default() -> Self {
        LazyIndex { chains: None, recent_until: 0 }
    }
}

impl<K: Handle> LazyIndex<K> {
    #[inline(always)]
    pub(crate) fn is_kept(&self) -> bool {
        self.chains.is_some()
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, key: K, hash: impl FnOnce() -> u32, order: u64) {
        if self.is_kept() {
            self.insert_or_drop(key, hash(), order);
        }
    }

    #[cold]
    fn insert_or_drop(&mut self, key: K, hash: u32, order: u64) {
        self.chains.take_if(|chains| order > self.recent_until || !chains.reserve(key.slot() + 1));
        self.chains.iter_mut().for_each(|chains| chains.insert(key, hash, order));
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: K) {
        if let Some(chains) = &mut self.chains {
            std::hint::cold_path();
            chains.remove(key);
        }
    }

    /// The index for a search of `slots` slots, or `None` if the caller is to look at them all. `newest` is
    /// the highest order so far, and `entries` gives each entry's key, hash and order.
    pub(crate) fn for_search(
        &mut self,
        slots: usize,
        newest: u64,
        entries: impl Iterator<Item = (K, u32, u64)>,
    ) -> Option<&Chains<K>> {
        let follows_another = newest < std::mem::replace(&mut self.recent_until, newest + slots as u64);
        if self.chains.is_none() && follows_another && slots > SEARCH_MAX {
            self.chains = Chains::of_unsorted(slots, entries).map(Box::new);
        }
        self.chains.as_deref()
    }
}
