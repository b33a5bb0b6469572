//! The queue of recent receives, which a message can leave from the middle.
//!
//! While messages come in posting order it is a plain queue. The first that does not has the receives indexed where
//! they lie, all in one pass, so a post never pays for the index.

use ripstop_memory::SpanMut;

use crate::operations::Ticket;
use crate::recv::matching::{Class, Filter, Mark};

const NIL: u32 = u32::MAX;
/// The order of a receive that has left from the middle. No operation has it.
const GAP: u64 = 0;

/// A receive of one message into one segment.
pub(crate) struct Recent {
    pub ticket: Ticket,
    pub order: u64,
    pub filter: Filter,
    pub buffer: SpanMut<'static>,
}

#[derive(Default)]
pub(crate) struct Queue {
    items: Vec<Recent>,
    /// The items before this have left. The one at it is never a gap.
    head: usize,
    /// The items from the head up to this are in the index, and are of one class. It is 0 if there are none.
    indexed: usize,
    /// How many of those have left.
    gaps: usize,
    /// The order of the newest item when the index was last made.
    seen: u64,
    class: Class,
    /// The oldest item of each chain, and for each item the next newer one. A chain may begin with some that have left.
    buckets: Vec<u32>,
    newer: Vec<u32>,
    /// Leaves as many of a hash's bits as there are in a bucket's number.
    shift: u32,
}

impl Queue {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.items.len() - self.head - self.gaps
    }

    /// Whether a push would neither move nor allocate anything.
    #[inline(always)]
    pub(crate) fn has_spare(&self) -> bool {
        self.items.len() != self.items.capacity()
    }

    /// Makes room to hold `len` receives at once, and returns whether there was the memory.
    pub(crate) fn reserve(&mut self, len: usize) -> bool {
        self.items.try_reserve(len.saturating_sub(self.items.len())).is_ok()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Recent> {
        self.items[self.head..].iter().filter(|it| it.order != GAP)
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, receive: Recent) {
        if !self.has_spare() {
            self.make_room();
        }
        self.items.push(receive);
    }

    #[cold]
    fn make_room(&mut self) {
        self.compact();
        // As many free places as were just moved, so that a push costs a constant on average. Without
        // the memory for that, the places that were reserved will do.
        let _ = self.items.try_reserve(self.items.len() + 1);
    }

    fn compact(&mut self) {
        self.items.drain(..self.head);
        if self.gaps > 0 {
            self.items.retain(|it| it.order != GAP);
        }
        (self.head, self.indexed, self.gaps) = (0, 0, 0);
    }

    pub(crate) fn front(&self) -> Option<&Recent> {
        self.items.get(self.head)
    }

    /// Takes out the oldest receive, if it is wanted.
    #[inline(always)]
    pub(crate) fn take_front(&mut self, is_wanted: impl FnOnce(&Recent) -> bool) -> Option<Recent> {
        let is_indexed = self.is_indexed();
        let oldest = self.items.get_mut(self.head).filter(|it| is_wanted(it))?;
        let taken = Recent { ticket: oldest.ticket.take(), ..*oldest };
        if is_indexed {
            self.advance_past_gaps()
        } else {
            self.advance(1)
        }
        Some(taken)
    }

    #[inline(always)]
    fn advance(&mut self, places: usize) {
        self.head += places;
        if self.head == self.items.len() {
            self.items.clear();
            self.head = 0;
        }
    }

    /// For when the oldest item has left, and was in the index.
    #[inline(never)]
    fn advance_past_gaps(&mut self) {
        let rest = &self.items[self.head + 1..self.indexed];
        let gaps = match self.gaps == rest.len() {
            true => {
                self.indexed = 0;
                rest.len()
            }
            false => rest.iter().take_while(|it| it.order == GAP).count(),
        };
        self.gaps -= gaps;
        self.advance(1 + gaps);
    }

    #[inline(always)]
    pub(crate) fn is_indexed(&self) -> bool {
        self.indexed != 0
    }

    /// Takes out the oldest receive that accepts a message, if it is in the index and is wanted.
    #[inline(always)]
    pub(crate) fn take_indexed(
        &mut self,
        mark: Mark,
        is_wanted: impl FnOnce(&Recent) -> bool,
    ) -> Option<Recent> {
        debug_assert!(self.is_indexed());
        let first = &mut self.buckets[(self.class.hash_of(mark) >> self.shift) as usize];
        while (*first as usize) < self.head {
            std::hint::cold_path();
            *first = self.newer[*first as usize];
        }
        let (mut at, mut older) = (*first as usize, None);
        while !self.items.get(at)?.filter.takes(mark) {
            std::hint::cold_path();
            (at, older) = (self.newer[at] as usize, Some(at));
        }
        let found = Some(&mut self.items[at]).filter(|it| is_wanted(it))?;
        match older {
            None => *first = self.newer[at],
            Some(older) => self.newer[older] = self.newer[at],
        }
        let taken =
            Recent { ticket: found.ticket.take(), order: std::mem::replace(&mut found.order, GAP), ..*found };
        if at == self.head {
            self.advance_past_gaps()
        } else {
            self.gaps += 1
        }
        Some(taken)
    }

    /// Indexes the receives up to the first of another class than the oldest's. It does nothing until at least half are
    /// new since the last time, so that each pays a constant on average, nor without the memory.
    pub(crate) fn index(&mut self) {
        if self.len() < 2 || self.items[self.head.midpoint(self.items.len())].order <= self.seen {
            return;
        }
        self.compact();
        let class = self.items[0].filter.class();
        let alike = self.items.iter().take_while(|it| it.filter.class() == class).count();
        let buckets = (2 * alike).next_power_of_two();
        (self.class, self.seen, self.shift) =
            (class, self.items[self.items.len() - 1].order, u32::BITS - buckets.ilog2());
        for (links, len) in [(&mut self.buckets, buckets), (&mut self.newer, alike)] {
            links.clear();
            if links.try_reserve(len).is_err() {
                return;
            }
            links.resize(len, NIL);
        }
        for (at, (receive, newer)) in self.items.iter().zip(&mut self.newer).enumerate().rev() {
            let first = &mut self.buckets[(receive.filter.hash() >> self.shift) as usize];
            *newer = std::mem::replace(first, at as u32);
        }
        self.indexed = alike;
    }
}
