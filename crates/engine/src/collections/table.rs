//! Slots for unfinished operations.
//!
//! A slot map moves its values in and out, which was a third of the cost of a short message. Here a
//! slot keeps its value, and the next occupant sets the fields that it uses.

use std::ops::{Index, IndexMut};

use crate::collections::batch::batch;
use crate::collections::chains::hash;
use crate::collections::handle::{Handle, ODD};
use crate::collections::search::LazyIndex;
use crate::operations::Ticket;

pub(crate) struct Table<K, T> {
    slots: Vec<Slot<K, T>>,
    /// The key that the first free slot will have, if there is one.
    free: K,
    len: usize,
    reserved: usize,
    by_context: LazyIndex<K>,
}

struct Slot<K, T> {
    /// The default while the slot is free.
    key: K,
    /// While it is free: the rest of the list that starts at [`Table::free`].
    next_free: K,
    ticket: Ticket,
    /// The operation's place in posting order.
    order: u64,
    work: T,
}

impl<K: Handle, T> Slot<K, T> {
    #[inline(always)]
    fn release(&mut self, free: &mut K) -> (Ticket, &T) {
        let successor = K::from_word(std::mem::take(&mut self.key).to_word().wrapping_add(2 * ODD));
        self.next_free = std::mem::replace(free, successor);
        (self.ticket.take(), &self.work)
    }
}

impl<K: Handle, T> Default for Table<K, T> {
    fn default() -> Self {
        Table { slots: Vec::new(), free: K::default(), len: 0, reserved: 0, by_context: LazyIndex::default() }
    }
}

impl<K: Handle, T: Default> Table<K, T> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether `occupy` would neither allocate nor index.
    #[inline(always)]
    pub(crate) fn has_spare(&self) -> bool {
        self.free.slot() < self.slots.len() && !self.by_context.is_kept()
    }

    /// Makes sure that one more `occupy` needs no memory, after those that are `promised`. If the table must grow, `others` is asked to make
    /// room for as many operations as it will then have slots.
    #[inline(always)]
    pub(crate) fn reserve(&mut self, promised: usize, others: impl FnOnce(usize) -> bool) -> bool {
        self.len + promised < self.reserved || self.grow(others)
    }

    #[cold]
    fn grow(&mut self, others: impl FnOnce(usize) -> bool) -> bool {
        let slots = (2 * self.reserved).max(4);
        let grown = self.slots.try_reserve_exact(slots - self.slots.len()).is_ok() && others(slots);
        if grown {
            self.reserved = slots;
        }
        grown
    }

    /// How many operations it has room for.
    #[inline(always)]
    pub(crate) fn reserved(&self) -> usize {
        self.reserved
    }

    /// Takes a slot. Its work is whatever the last occupant left.
    #[inline(always)]
    pub(crate) fn occupy(&mut self, ticket: Ticket, order: u64) -> (K, &mut T) {
        if !self.has_spare() {
            self.prepare(ticket.context(), order);
        }
        let key = self.free;
        let slot = &mut self.slots[key.slot()];
        (self.free, self.len) = (slot.next_free, self.len + 1);
        (slot.key, slot.ticket, slot.order) = (key, ticket, order);
        (key, &mut slot.work)
    }

    #[cold]
    fn prepare(&mut self, context: u64, order: u64) {
        if self.free == K::default() {
            self.free = K::from_word(ODD | self.slots.len() as u64);
            let (key, next_free, work) = Default::default();
            self.slots.push(Slot { key, next_free, ticket: Ticket::SPENT, order: 0, work });
        }
        self.by_context.insert(self.free, || hash(context, 0), order);
    }

    /// Frees a slot, if the key is live. Its work can be read until the next `occupy`.
    #[inline(always)]
    pub(crate) fn vacate(&mut self, key: K) -> Option<(Ticket, &T)> {
        let slot = self.slots.get_mut(key.slot()).filter(|slot| slot.key == key)?;
        self.by_context.remove(key);
        self.len -= 1;
        Some(slot.release(&mut self.free))
    }

    #[inline(always)]
    fn slot(&self, key: K) -> Option<&Slot<K, T>> {
        self.slots.get(key.slot()).filter(|slot| slot.key == key)
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: K) -> Option<&T> {
        self.slot(key).map(|slot| &slot.work)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.slots.get_mut(key.slot()).filter(|slot| slot.key == key).map(|slot| &mut slot.work)
    }

    pub(crate) fn ticket(&self, key: K) -> &Ticket {
        &self.slot(key).expect("a live operation").ticket
    }

    pub(crate) fn order(&self, key: K) -> u64 {
        self.slot(key).expect("a live operation").order
    }

    /// A [`batch`] of the operations that `wanted` picks, in posting order, unless there are none.
    pub(crate) fn select(&self, wanted: impl Fn(&T) -> bool) -> Option<Vec<K>> {
        let keys = live(&self.slots, self.len).filter(|slot| wanted(&slot.work)).map(|slot| slot.key);
        Some(batch(keys, |&key| self.order(key))).filter(|keys| !keys.is_empty())
    }

    /// The oldest operation that a cancel of this context could mean, and its order. `newest` is the
    /// highest order so far.
    pub(crate) fn with_context(&mut self, context: u64, newest: u64) -> Option<(K, u64)> {
        let (slots, len) = (&self.slots, self.len);
        let entries = live(slots, len).map(|slot| (slot.key, hash(slot.ticket.context(), 0), slot.order));
        let is_meant = |slot: &Slot<K, T>| slot.ticket.answers_to(context);
        match (len > 0).then(|| self.by_context.for_search(slots.len(), newest, entries))? {
            Some(index) => index.find(hash(context, 0), |key| is_meant(&slots[key.slot()])),
            None => (live(slots, len).filter(|slot| is_meant(slot)))
                .map(|slot| (slot.key, slot.order))
                .min_by_key(|&(_, order)| order),
        }
    }
}

/// The `len` slots that are in use.
fn live<K: Handle, T>(slots: &[Slot<K, T>], len: usize) -> impl Iterator<Item = &Slot<K, T>> {
    slots.iter().filter(|slot| slot.key != K::default()).take(len)
}

/// For a key of our own, which is never stale.
impl<K: Handle, T: Default> Index<K> for Table<K, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: K) -> &T {
        self.get(key).expect("a live operation")
    }
}

impl<K: Handle, T: Default> IndexMut<K> for Table<K, T> {
    #[inline(always)]
    fn index_mut(&mut self, key: K) -> &mut T {
        self.get_mut(key).expect("a live operation")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use slotmap::DefaultKey;

    use super::*;
    use crate::{Kind, Options};

    proptest! {
        #![proptest_config(crate::collections::chains::tests::seeded(64))]

        #[test]
        fn agrees_with_a_list(steps in prop::collection::vec((0..5, 0..40u64), 0..600)) {
            let mut table = Table::<DefaultKey, u64>::default();
            let (mut live, mut ended) = (Vec::new(), Vec::new());
            for (order, (action, context)) in (1..).zip(steps) {
                let oldest = live.iter().position(|&(_, _, own)| own == context);
                match (action, oldest) {
                    (0, _) => prop_assert_eq!(table.with_context(context, order), oldest.map(|at| live[at]).map(|(key, order, _)| (key, order))),
                    (1, Some(at)) => {
                        let (key, order, _) = live.remove(at);
                        let (ticket, &work) = table.vacate(key).unwrap();
                        prop_assert_eq!((ticket.context(), work), (context, order));
                        ended.push(key);
                    }
                    _ => {
                        let (key, work) = table.occupy(Ticket::new(Kind::Send, Options { context, ..Options::default() }), order);
                        *work = order;
                        live.push((key, order, context));
                    }
                }
                prop_assert_eq!(table.len(), live.len());
            }
            prop_assert_eq!(table.select(|_| true).unwrap_or_default(), live.iter().map(|entry| entry.0).collect::<Vec<_>>());
            prop_assert!(ended.into_iter().all(|key| table.get(key).is_none() && table.vacate(key).is_none()));
        }
    }

    #[test]
    fn the_quick_path_is_closed_only_while_cancels_keep_coming() {
        let (mut table, mut order) = (Table::<DefaultKey, ()>::default(), 0);
        let mut post = |table: &mut Table<_, _>| {
            order += 1;
            (table.occupy(Ticket::new(Kind::Send, Options::default()), order).0, order)
        };
        let posted: Vec<_> = (0..1000).map(|_| post(&mut table)).collect();
        let _ = table.vacate(posted[0].0);
        table.with_context(1, 1000);
        assert!(table.has_spare());
        table.with_context(1, 1000);
        assert!(!table.has_spare());
        for _ in 0..=1000 {
            let (key, _) = post(&mut table);
            let _ = table.vacate(key);
        }
        assert!(table.has_spare());
    }
}
