//! Waiting for a region's first word to reach a number. A wait is an entry with one loan. Its tag is the region's key, and then the word.

#![deny(unsafe_code)]

use ripstop_engine::{Cause, Failure};
use ripstop_memory::SpanMut;

use super::entries::Entries;
use super::{BufferTable, Id};
use crate::Result;
use crate::error::CLOSED;

pub(super) struct Wait {
    id: Id,
    region: Id,
    least: u64,
}

impl<N> Entries<N> {
    /// Ends the waits on the region with this key that are over.
    pub(super) fn review_counts(&mut self, key: u64) {
        let Some(waits) = self.counts.get_mut(&key) else { return };
        let mut bytes = [0; size_of::<u64>()];
        SpanMut::from(&mut bytes[..]).copy_from(self.entries[waits[0].region].memory.span());
        let value = u64::from_le_bytes(bytes);
        for Wait { id, .. } in waits.extract_if(.., |wait| wait.least <= value) {
            (self.entries[id].tag, self.entries[id].loans) = (value, 0);
            self.ended.push_back(id);
        }
        if waits.is_empty() {
            self.counts.remove(&key);
        }
    }

    /// Cancels one wait on the region with this key, or all.
    pub(super) fn cancel_counts(&mut self, key: u64, only: Option<Id>) {
        let Some(waits) = self.counts.get_mut(&key) else { return };
        let cancelled: Vec<_> = waits.extract_if(.., |wait| only.is_none_or(|id| id == wait.id)).collect();
        if waits.is_empty() {
            self.counts.remove(&key);
        }
        for wait in cancelled {
            self.end_loans(wait.id, 1, Some(Failure { cause: Cause::Cancelled, outcome_unknown: false }));
        }
    }
}

impl<N: Default> BufferTable<N> {
    pub fn await_count(&mut self, id: Id, region: Id, least: u64) -> Result<()> {
        let key = self.entry(region).key.filter(|_| self.runtime.is_some()).ok_or(CLOSED)?;
        let entry = self.unlent(id);
        (entry.loans, entry.tag) = (1, key);
        let table = self.table();
        table.counts.entry(key).or_default().push(Wait { id, region, least });
        table.review_counts(key);
        Ok(())
    }
}
