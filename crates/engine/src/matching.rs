//! Which receive takes which message: always the oldest that fits.
//!
//! Selectors of one *class* ignore the same tag bits and all name a source, or none does. Within a
//! class a match is an exact lookup, and programs use few classes, so both sides are hashed by class.

use slotmap::Key;

use crate::chains::{Chains, hash, slot};
use crate::peers::PeerId;
use crate::wire::Label;

/// Each index costs every unexpected message an insertion. MPI uses up to five classes.
const INDEXES_MAX: usize = 8;

/// The messages that a receive will take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Selector {
    /// Only this peer's, or anybody's.
    pub source: Option<PeerId>,
    /// Tagged messages with this tag, or untagged ones.
    pub tag: Option<u64>,
    /// The bits of the tag that need not agree.
    pub ignore: u64,
}

/// All that is known of a message before its body.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub source: PeerId,
    pub label: Label,
    pub len: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    ignore: u64,
    tagged: bool,
    directed: bool,
}

impl Class {
    #[inline]
    fn hash(self, source: Option<PeerId>, tag: Option<u64>) -> u32 {
        let source = source.filter(|_| self.directed).map_or(0, slot);
        hash(tag.unwrap_or(0) | self.ignore, (source as u64) << 1 | u64::from(self.tagged))
    }

    /// The hash of the selectors of this class that would take the message, if any could.
    #[inline]
    fn hash_of(self, envelope: &Envelope) -> Option<u32> {
        let tag = envelope.label.tag;
        (self.tagged == tag.is_some()).then(|| self.hash(Some(envelope.source), tag))
    }
}

impl Selector {
    #[inline]
    fn class(&self) -> Class {
        Class { ignore: self.ignore, tagged: self.tag.is_some(), directed: self.source.is_some() }
    }

    #[inline]
    fn hash(&self) -> u32 {
        self.class().hash(self.source, self.tag)
    }

    #[inline]
    pub(crate) fn accepts(&self, envelope: &Envelope) -> bool {
        let masked = |tag: Option<u64>| tag.map(|tag| tag | self.ignore);
        masked(self.tag) == masked(envelope.label.tag)
            && self.source.is_none_or(|peer| peer == envelope.source)
    }
}

/// The receives that wait for a message.
pub(crate) struct Posted<K> {
    chains: Chains<K>,
    /// Each class in use, and how many receives it has.
    classes: Vec<(Class, usize)>,
}

impl<K: Key> Posted<K> {
    pub(crate) fn new() -> Self {
        Posted { chains: Chains::default(), classes: Vec::new() }
    }

    #[inline]
    pub(crate) fn insert(&mut self, receive: K, selector: &Selector, order: u64) {
        self.chains.insert(receive, selector.hash(), order);
        match self.classes.iter_mut().find(|(class, _)| *class == selector.class()) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((selector.class(), 1)),
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, receive: K, selector: &Selector) {
        self.chains.remove(receive);
        let index = self.classes.iter().position(|(class, _)| *class == selector.class());
        let index = index.expect("a posted receive's class is in use");
        self.classes[index].1 -= 1;
        if self.classes[index].1 == 0 {
            self.classes.swap_remove(index);
        }
    }

    /// The oldest receive that takes the message.
    #[inline]
    pub(crate) fn find<'a>(&self, envelope: &Envelope, selector: impl Fn(K) -> &'a Selector) -> Option<K> {
        let mut oldest = (None, u64::MAX);
        for hash in self.classes.iter().filter_map(|(class, _)| class.hash_of(envelope)) {
            let found = self.chains.find(hash).find(|&(receive, _)| selector(receive).accepts(envelope));
            if let Some((receive, order)) = found.filter(|&(_, order)| order < oldest.1) {
                oldest = (Some(receive), order);
            }
        }
        oldest.0
    }
}

/// The messages that wait for a receive, indexed for each class that has lately been asked for.
pub(crate) struct Unexpected<K> {
    indexes: Vec<(Class, Chains<K>)>,
    len: usize,
}

impl<K: Key> Unexpected<K> {
    pub(crate) fn new() -> Self {
        Unexpected { indexes: Vec::new(), len: 0 }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn insert(&mut self, message: K, envelope: &Envelope, order: u64) {
        self.len += 1;
        for (class, chains) in &mut self.indexes {
            if let Some(hash) = class.hash_of(envelope) {
                chains.insert(message, hash, order);
            }
        }
    }

    pub(crate) fn remove(&mut self, message: K, envelope: &Envelope) {
        self.len -= 1;
        for (class, chains) in &mut self.indexes {
            if class.tagged == envelope.label.tag.is_some() {
                chains.remove(message);
            }
        }
    }

    /// The oldest message that the selector takes. `waiting` lists them all, with their orders, and is
    /// read only if the class has no index yet.
    pub(crate) fn find<'a>(
        &mut self,
        selector: &Selector,
        envelope: impl Fn(K) -> &'a Envelope,
        waiting: impl Iterator<Item = (K, u64)>,
    ) -> Option<K> {
        let class = selector.class();
        let index = self.indexes.iter().position(|(indexed, _)| *indexed == class).unwrap_or_else(|| {
            if self.indexes.len() == INDEXES_MAX {
                self.indexes.remove(0);
            }
            let entries =
                waiting.filter_map(|(key, order)| Some((key, class.hash_of(envelope(key))?, order)));
            self.indexes.push((class, Chains::of(entries)));
            self.indexes.len() - 1
        });
        let mut candidates = self.indexes[index].1.find(selector.hash()).map(|(message, _)| message);
        candidates.find(|&message| selector.accepts(envelope(message)))
    }
}
