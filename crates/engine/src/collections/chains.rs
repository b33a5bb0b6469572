//! A hash index over the entries of a slot map, in which equal hashes keep a given order.
//!
//! Matching needs "the oldest entry with this key" and removal of any entry, each in constant time and
//! with no allocation. A map of queues allocates for every new key; this does not.

use crate::collections::handle::Handle;

const NIL: u32 = u32::MAX;
const BUCKETS_MIN: usize = 16;

pub(crate) struct Chains<K> {
    /// The first node of each chain. There are at least twice as many as entries, so a chain is
    /// nearly always the entries of one hash.
    buckets: Vec<u32>,
    /// By the slot of the entry's key.
    nodes: Vec<Node<K>>,
    len: usize,
    /// Leaves as many of a hash's bits as there are in a bucket's number.
    shift: u32,
}

#[derive(Clone, Copy, Default)]
struct Node<K> {
    key: K,
    order: u64,
    hash: u32,
    /// That of a chain's first node is its last.
    previous: u32,
    next: u32,
}

/// Fibonacci hashing. Its top bits pick the bucket, and for a run of consecutive tags they never collide.
#[inline(always)]
pub(crate) fn hash(a: u64, b: u64) -> u32 {
    (a.wrapping_add(b.wrapping_mul(0xd6e8_feb8_6659_fd93)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Chains {
            buckets: vec![NIL; BUCKETS_MIN],
            nodes: Vec::new(),
            len: 0,
            shift: u32::BITS - BUCKETS_MIN.ilog2(),
        }
    }
}

impl<K: Handle> Chains<K> {
    /// For entries that all have the hash 0, and so make one list.
    pub(crate) fn list() -> Self {
        // An odd number of buckets is never twice the entries, so they never grow.
        Chains { buckets: vec![NIL], ..Chains::default() }
    }

    /// Indexes entries in that many slots, each given as key, hash and order, lowest order first. Gives
    /// `None` if there is no memory.
    pub(crate) fn of(slots: usize, entries: impl Iterator<Item = (K, u32, u64)>) -> Option<Self> {
        let mut chains = Chains::default();
        chains.reserve(slots).then_some(())?;
        entries.for_each(|(key, hash, order)| chains.insert(key, hash, order));
        Some(chains)
    }

    pub(crate) fn of_unsorted(slots: usize, entries: impl Iterator<Item = (K, u32, u64)>) -> Option<Self> {
        let mut sorted = Vec::new();
        sorted.try_reserve_exact(slots).ok()?;
        sorted.extend(entries);
        sorted.sort_unstable_by_key(|&(.., order)| order);
        Chains::of(slots, sorted.into_iter())
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// How many slots it has room for.
    pub(crate) fn slots(&self) -> usize {
        self.nodes.capacity()
    }

    /// Makes room for keys in that many slots, and returns whether there was the memory.
    pub(crate) fn reserve(&mut self, slots: usize) -> bool {
        self.nodes.try_reserve(slots.saturating_sub(self.nodes.len())).is_ok()
    }

    /// Of an entry that is here.
    pub(crate) fn order(&self, key: K) -> u64 {
        self.nodes[key.slot()].order
    }

    /// Every entry and its order, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (K, u64)> {
        self.buckets.iter().flat_map(|&first| self.nodes_from(first)).map(|node| (node.key, node.order))
    }

    fn nodes_from(&self, first: u32) -> impl Iterator<Item = &Node<K>> {
        std::iter::successors(self.nodes.get(first as usize), |node| self.nodes.get(node.next as usize))
    }

    /// The entries with this hash and their orders, lowest first.
    pub(crate) fn chain(&self, hash: u32) -> impl Iterator<Item = (K, u64)> {
        let nodes = self.nodes_from(self.buckets[self.bucket(hash)]);
        nodes.filter(move |node| node.hash == hash).map(|node| (node.key, node.order))
    }

    /// Adds an entry that is not here. It is quickest when `order` is the highest so far.
    #[inline(always)]
    pub(crate) fn insert(&mut self, key: K, hash: u32, order: u64) {
        if 2 * self.len == self.buckets.len() || key.slot() >= self.nodes.len() {
            self.grow(key.slot());
        }
        self.len += 1;
        self.link(key, hash, order);
    }

    /// Removes an entry that is here.
    #[inline(always)]
    pub(crate) fn remove(&mut self, key: K) {
        let Node { key: found, hash, previous, next, .. } = self.nodes[key.slot()];
        debug_assert!(found == key);
        self.len -= 1;
        let bucket = self.bucket(hash);
        let first = &mut self.buckets[bucket];
        if *first == key.slot() as u32 {
            *first = next;
        } else {
            self.nodes[previous as usize].next = next;
        }
        if *first != NIL {
            let follower = if next == NIL { *first } else { next };
            self.nodes[follower as usize].previous = previous;
        }
    }

    /// The entry of lowest order with this hash that `accept` takes, and its order.
    #[inline(always)]
    pub(crate) fn find(&self, hash: u32, mut accept: impl FnMut(K) -> bool) -> Option<(K, u64)> {
        let mut index = self.buckets[self.bucket(hash)];
        while let Some(node) = self.nodes.get(index as usize) {
            // The same key, but one whose slot is known before the node has been loaded.
            let key = Handle::from_word(node.key.to_word() & !u64::from(u32::MAX) | u64::from(index));
            if node.hash == hash && accept(key) {
                return Some((key, node.order));
            }
            index = node.next;
        }
        None
    }

    #[inline(always)]
    fn bucket(&self, hash: u32) -> usize {
        (hash >> self.shift) as usize
    }

    #[inline(always)]
    fn link(&mut self, key: K, hash: u32, order: u64) {
        let (index, bucket) = (key.slot() as u32, self.bucket(hash));
        self.nodes[key.slot()] = Node { key, order, hash, previous: index, next: NIL };
        match &mut self.buckets[bucket] {
            first @ &mut NIL => *first = index,
            _ => self.join(bucket, index),
        }
    }

    /// Puts a node in a chain that has others. One that is not the newest is mostly near the front.
    #[inline(never)]
    fn join(&mut self, bucket: usize, index: u32) {
        let (nodes, first) = (&mut self.nodes, self.buckets[bucket]);
        let (order, last) = (nodes[index as usize].order, nodes[first as usize].previous);
        let mut next = if nodes[last as usize].order > order { first } else { NIL };
        while let Some(older) = nodes.get(next as usize).filter(|node| node.order < order) {
            next = older.next;
        }
        let follower = if next == NIL { first } else { next };
        let previous = std::mem::replace(&mut nodes[follower as usize].previous, index);
        (nodes[index as usize].previous, nodes[index as usize].next) = (previous, next);
        if next == first {
            self.buckets[bucket] = index;
        } else {
            nodes[previous as usize].next = index;
        }
    }

    #[cold]
    fn grow(&mut self, slot: usize) {
        if slot >= self.nodes.len() {
            let len = (slot + 1).next_power_of_two().min(self.nodes.capacity());
            self.nodes.resize(len.max(slot + 1), Node::default());
        }
        // With no memory for more buckets, the chains only get longer.
        let mut doubled = Vec::new();
        if 2 * self.len == self.buckets.len() && doubled.try_reserve_exact(4 * self.len).is_ok() {
            doubled.resize(4 * self.len, NIL);
            self.shift -= 1;
            for mut index in std::mem::replace(&mut self.buckets, doubled) {
                while let Some(&node) = self.nodes.get(index as usize) {
                    self.link(node.key, node.hash, node.order);
                    index = node.next;
                }
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use slotmap::{DefaultKey, SlotMap};

    use super::*;

    pub(crate) fn seeded(cases: u32) -> ProptestConfig {
        ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn agrees_with_a_sorted_list(steps in prop::collection::vec((0..3, 0..80u32, any::<u64>()), 0..400)) {
            let mut entries = SlotMap::<DefaultKey, (u32, u64)>::new();
            let mut chains = Chains::default();
            for (action, pick, order) in steps {
                let hash = pick << 25;
                if action > 0 {
                    chains.insert(entries.insert((hash, order)), hash, order);
                } else if let Some(key) = entries.keys().nth(pick as usize) {
                    entries.remove(key);
                    chains.remove(key);
                }
                let mut expected: Vec<_> =
                    entries.iter().filter(|(_, entry)| entry.0 == hash).map(|(key, entry)| (key, entry.1)).collect();
                expected.sort_by_key(|&(_, order)| order);
                let mut seen = Vec::new();
                chains.find(hash, |key| { seen.push((key, entries[key].1)); false });
                prop_assert_eq!(seen, expected);
            }
        }
    }
}
