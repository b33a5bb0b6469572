//! Completions that wait to be read.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::net::SocketAddr;

use ripstop_abi::{FI_EADDRNOTAVAIL, FI_ECANCELED, fi_addr_t};
use rustc_hash::FxHashMap;

use crate::completion::router::UNREAD_MAX;

/// It starts as an `fi_cq_tagged_entry` does, and so as the entries of every format do.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: u64,
    pub flags: u64,
    pub len: usize,
    pub place: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
    pub error: c_int,
    /// These two are set only with an error.
    pub prov_errno: c_int,
    pub overflow: usize,
}

impl Entry {
    /// An error that left the operation undone, unlike a truncation.
    #[inline(always)]
    fn is_failure(&self) -> bool {
        self.error != 0 && self.prov_errno != 0
    }
}

/// A queue whose entries are filled in place and read as one slice, which a `VecDeque` allows neither of.
pub struct Entries {
    /// There is always one at `tail`, so that nothing need be kept across growing.
    slots: Vec<Entry>,
    head: usize,
    tail: usize,
    /// How many unfinished operations `slots` has the capacity for, beyond `limit` entries.
    reserved: usize,
    /// With this many entries, no more operations are accepted. It is beyond `tail` until memory runs out.
    limit: usize,
    /// `slots` is within that limit, so it cannot be reached before they grow.
    is_small: bool,
    /// The sender of each entry that has the error `FI_EADDRNOTAVAIL`.
    pub strangers: VecDeque<SocketAddr>,
    /// How many failures have been added, and how many read.
    failures: (u64, u64),
    /// The contexts that were cancelled too late, each with the failures that had been added by then.
    cancelled: FxHashMap<u64, u64>,
}

impl Default for Entries {
    fn default() -> Self {
        let mut entries = Entries {
            slots: vec![Entry::default(); 2],
            head: 0,
            tail: 0,
            reserved: 0,
            limit: 0,
            is_small: false,
            strangers: VecDeque::new(),
            failures: (0, 0),
            cancelled: FxHashMap::default(),
        };
        entries.reserve(0);
        entries
    }
}

impl Entries {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail - self.head
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.tail == self.head
    }

    #[inline(always)]
    pub fn surely_has_room(&self) -> bool {
        self.is_small
    }

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() < self.limit
    }

    /// Makes sure that this many operations can end with no allocation, and returns whether there was the
    /// memory. What is only reserved is never touched, so it takes address space alone.
    pub fn reserve(&mut self, operations: usize) -> bool {
        let grown = self.try_grow(self.slots.len(), operations);
        if grown {
            self.reserved = operations;
        }
        self.set_limit();
        grown
    }

    fn try_grow(&mut self, slots: usize, operations: usize) -> bool {
        self.slots.try_reserve_exact((slots + operations + 1).saturating_sub(self.slots.len())).is_ok()
    }

    fn set_limit(&mut self) {
        self.limit = (self.slots.capacity() - self.reserved - 1).min(UNREAD_MAX);
        self.is_small = self.slots.len() <= self.limit;
    }

    /// Adds an entry. `fill` is given whatever an earlier one left.
    #[inline(always)]
    pub fn push(&mut self, fill: impl FnOnce(&mut Entry)) {
        let entry = &mut self.slots[self.tail];
        fill(entry);
        self.failures.0 += u64::from(entry.is_failure());
        self.tail += 1;
        if self.tail == self.slots.len() {
            self.make_room();
        }
    }

    #[cold]
    fn make_room(&mut self) {
        self.slots.copy_within(self.head..self.tail, 0);
        (self.head, self.tail) = (0, self.len());
        let wanted = self.slots.len().max(2 * self.tail + 16);
        let len =
            if self.try_grow(wanted, self.reserved) { wanted } else { wanted.min(self.slots.capacity()) };
        self.slots.resize(len.max(self.tail + 1), Entry::default());
        self.set_limit();
    }

    #[inline(always)]
    pub fn waiting(&self) -> &[Entry] {
        &self.slots[self.head..self.tail]
    }

    #[inline(always)]
    pub fn consume(&mut self, count: usize) {
        self.head += count;
        if self.is_empty() {
            (self.head, self.tail) = (0, 0);
        }
    }

    pub fn newest(&mut self) -> &mut Entry {
        &mut self.slots[self.tail - 1]
    }

    /// For an entry that is no failure.
    pub fn drop_newest(&mut self) {
        self.tail -= 1;
    }

    /// Makes a failure with this context read as a cancel, if one is waiting. Mercury waits for ever if an
    /// operation that it has cancelled ends in any other error.
    pub fn mark_cancelled(&mut self, context: u64) {
        if context != 0 && self.failures.0 > self.failures.1 && self.cancelled.len() < UNREAD_MAX {
            self.cancelled.insert(context, self.failures.0);
        }
    }

    /// The first entry, if it is an error, and its stranger.
    pub fn pop_error(&mut self) -> Option<(Entry, Option<SocketAddr>)> {
        let mut entry = self.waiting().first().copied().filter(|entry| entry.error != 0)?;
        self.consume(1);
        if entry.is_failure() {
            self.failures.1 += 1;
            if self.cancelled.remove(&entry.context).is_some_and(|added| self.failures.1 <= added) {
                entry.error = FI_ECANCELED;
            }
            if self.failures.0 == self.failures.1 {
                self.cancelled = FxHashMap::default();
            }
        }
        Some((entry, self.strangers.pop_front_if(|_| entry.error == FI_EADDRNOTAVAIL)))
    }

    pub fn append(&mut self, other: &mut Entries) {
        self.strangers.append(&mut other.strangers);
        other.waiting().iter().for_each(|entry| self.push(|slot| *slot = *entry));
        other.consume(other.len());
    }
}
