//! A queue for the fast path. A `VecDeque` spends a dozen instructions a call on wrapping round.

pub(crate) struct Fifo<T> {
    items: Vec<T>,
    /// The items before this have left.
    head: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Fifo { items: Vec::new(), head: 0 }
    }
}

impl<T> Fifo<T> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.head == self.items.len()
    }

    /// Whether a push would neither move nor allocate anything.
    #[inline(always)]
    fn has_spare(&self) -> bool {
        self.items.len() != self.items.capacity()
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&T> {
        self.items.get(self.head)
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.items.len() - self.head
    }

    pub(crate) fn iter(&self) -> std::slice::Iter<'_, T> {
        self.items[self.head..].iter()
    }

    #[inline(always)]
    pub(crate) fn push_back(&mut self, item: T) {
        if !self.has_spare() {
            self.make_room();
        }
        self.items.push(item);
    }

    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.head));
        // As many free places as were just moved, so that a push costs a constant on average.
        let _ = self.items.try_reserve(self.items.len() + 1);
    }

    #[inline(always)]
    pub(crate) fn drop_front(&mut self) {
        debug_assert!(!self.is_empty());
        self.head += 1;
        if self.is_empty() {
            self.items.clear();
            self.head = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::Fifo;

    proptest! {
        #![proptest_config(crate::collections::chains::tests::seeded(64))]

        #[test]
        fn agrees_with_a_deque_and_stays_small(pushes in prop::collection::vec(any::<bool>(), 0..2000)) {
            let (mut fifo, mut model, mut longest) = (Fifo::default(), VecDeque::new(), 0);
            for (item, push) in pushes.into_iter().enumerate() {
                if push {
                    fifo.push_back(item);
                    model.push_back(item);
                } else if let Some(first) = model.pop_front() {
                    prop_assert_eq!(fifo.front(), Some(&first));
                    fifo.drop_front();
                }
                longest = longest.max(model.len());
                prop_assert!(fifo.iter().eq(&model) && fifo.items.capacity() <= 4 * longest + 4);
            }
        }
    }
}
