//! Waiting for a region's first word to reach a number. A wait is an entry with one loan. Its tag is the region's key, and then the word.
//! Its `ignore` is the number.

#![deny(unsafe_code)]

use std::collections::BTreeSet;

use ripstop_engine::{Cause, Failure};
use ripstop_memory::SpanMut;

use super::entries::Entries;
use super::{BufferTable, Id};
use crate::Result;
use crate::error::CLOSED;

const CANCELLED: Failure = Failure { cause: Cause::Cancelled, outcome_unknown: false };

/// Those on one region.
pub(super) struct Waits {
    region: Id,
    /// Each with the number that it waits for, lowest first.
    ids: BTreeSet<(u64, Id)>,
}

impl<N> Entries<N> {
    /// Ends the waits on the region with this key that are over.
    pub(super) fn review_counts(&mut self, key: u64) {
        let Some(Waits { region, ids }) = self.counts.get_mut(&key) else { return };
        let mut bytes = [0; size_of::<u64>()];
        SpanMut::from(&mut bytes[..]).copy_from(self.entries[*region].memory.span());
        let value = u64::from_le_bytes(bytes);
        for (_, id) in ids.extract_if(..=(value, Id::MAX), |_| true) {
            (self.entries[id].tag, self.entries[id].loans) = (value, 0);
            self.ended.push_back(id);
        }
        if ids.is_empty() {
            self.counts.remove(&key);
        }
    }

    /// Cancels an entry, if it is a wait.
    pub(super) fn cancel_count(&mut self, id: Id) {
        let (key, least) = (self.entries[id].tag, self.entries[id].ignore);
        let Some(Waits { ids, .. }) = self.counts.get_mut(&key) else { return };
        let was_waiting = ids.remove(&(least, id));
        if ids.is_empty() {
            self.counts.remove(&key);
        }
        if was_waiting {
            self.end_loans(id, 1, Some(CANCELLED));
        }
    }

    /// Cancels every wait on the region with this key.
    pub(super) fn cancel_counts(&mut self, key: u64) {
        for (_, id) in self.counts.remove(&key).into_iter().flat_map(|waits| waits.ids) {
            self.end_loans(id, 1, Some(CANCELLED));
        }
    }
}

impl<N: Default> BufferTable<N> {
    pub fn await_count(&mut self, id: Id, region: Id, least: u64) -> Result<()> {
        let key = self.entry(region).key.filter(|_| self.runtime.is_some()).ok_or(CLOSED)?;
        let entry = self.unlent(id);
        (entry.loans, entry.tag, entry.ignore) = (1, key, least);
        let table = self.table();
        table.counts.entry(key).or_insert(Waits { region, ids: BTreeSet::new() }).ids.insert((least, id));
        table.review_counts(key);
        Ok(())
    }
}
