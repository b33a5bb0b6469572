//! Which receive takes which message: always the oldest that fits.
//!
//! Selectors of one *class* ignore the same tag bits and all name a source, or none does. Within a
//! class a match is an exact lookup, and programs use few classes, so both sides are hashed by class.

use std::collections::VecDeque;

use slotmap::Key;

use crate::chains::{Chains, hash};
use crate::peers::PeerId;
use crate::table::to_wire;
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

/// In an origin word: there is a tag. A key's version is always odd, so this bit of it is spare.
const TAGGED: u64 = 1 << 32;

/// A source, and whether there is a tag, as one word.
#[inline(always)]
fn origin(source: Option<PeerId>, tag: Option<u64>) -> u64 {
    source.map_or(0, to_wire) & !TAGGED | if tag.is_some() { TAGGED } else { 0 }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Class {
    ignore: u64,
    /// The bits of an origin that must agree.
    origin_mask: u64,
}

impl Class {
    /// What a message looks like to the filters of this class.
    #[inline(always)]
    fn view(self, Envelope { source, label, .. }: &Envelope) -> (u64, u64) {
        (label.tag.unwrap_or(0) | self.ignore, origin(Some(*source), label.tag) & self.origin_mask)
    }

    #[inline(always)]
    fn hash_of(self, envelope: &Envelope) -> u32 {
        let (tag, origin) = self.view(envelope);
        hash(tag, origin)
    }
}

/// A [`Selector`] as plain words, which compare without a branch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Filter {
    class: Class,
    pub tag: u64,
    origin: u64,
}

impl From<Selector> for Filter {
    #[inline(always)]
    fn from(Selector { source, tag, ignore }: Selector) -> Self {
        let class = Class { ignore, origin_mask: if source.is_some() { u64::MAX } else { TAGGED } };
        Filter { class, tag: tag.unwrap_or(0), origin: origin(source, tag) }
    }
}

impl Filter {
    #[inline(always)]
    fn hash(&self) -> u32 {
        hash(self.tag | self.class.ignore, self.origin)
    }

    #[inline(always)]
    fn accepts(&self, envelope: &Envelope) -> bool {
        self.class.view(envelope) == (self.tag | self.class.ignore, self.origin)
    }

    pub(crate) fn names(&self, peer: PeerId) -> bool {
        self.class.origin_mask == u64::MAX && self.origin | TAGGED == to_wire(peer)
    }
}

/// The receives that wait for a message. Each call is given the way to look up a receive's filter.
pub(crate) struct Posted<K> {
    /// The newest, in posting order. Messages mostly come in that order too, so these are hashed only
    /// when one does not.
    recent: VecDeque<(K, u64)>,
    hashed: Chains<K>,
    /// Each class among the hashed, and how many receives it has.
    classes: Vec<(Class, usize)>,
}

impl<K: Key> Posted<K> {
    pub(crate) fn new() -> Self {
        Posted { recent: VecDeque::new(), hashed: Chains::default(), classes: Vec::new() }
    }

    /// Adds a receive that is newer than all others.
    #[inline(always)]
    pub(crate) fn push(&mut self, receive: K, order: u64) {
        self.recent.push_back((receive, order));
    }

    /// Adds a receive of any age.
    pub(crate) fn insert<'a>(&mut self, receive: K, order: u64, filter: impl Fn(K) -> &'a Filter) {
        self.recent.push_back((receive, order));
        self.hash_recent(filter);
    }

    #[inline(never)]
    fn hash_recent<'a>(&mut self, filter: impl Fn(K) -> &'a Filter) {
        let mut index = 0;
        for &(receive, order) in self.recent.make_contiguous().iter() {
            let filter = filter(receive);
            let class = filter.class;
            if self.classes.get(index).is_none_or(|(last, _)| *last != class) {
                index = self.classes.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
                    self.classes.push((class, 0));
                    self.classes.len() - 1
                });
            }
            self.classes[index].1 += 1;
            self.hashed.insert(receive, filter.hash(), order);
        }
        self.recent.clear();
    }

    pub(crate) fn remove<'a>(&mut self, receive: K, filter: impl Fn(K) -> &'a Filter) {
        let class = filter(receive).class;
        self.hash_recent(filter);
        let index = self.classes.iter().position(|(known, _)| *known == class);
        self.unhash(receive, index.expect("a posted receive's class is in use"));
    }

    #[inline(always)]
    fn unhash(&mut self, receive: K, class: usize) {
        self.hashed.remove(receive);
        self.classes[class].1 -= 1;
        if self.classes[class].1 == 0 {
            self.classes.swap_remove(class);
        }
    }

    /// Takes out the oldest receive that accepts the message.
    #[inline(always)]
    pub(crate) fn take<'a>(
        &mut self,
        envelope: &Envelope,
        filter: impl Fn(K) -> &'a Filter + Copy,
    ) -> Option<K> {
        loop {
            if let found @ Some(_) = self.take_hashed(envelope, filter) {
                return found;
            }
            let &(oldest, _) = self.recent.front()?;
            if filter(oldest).accepts(envelope) {
                self.recent.pop_front();
                return Some(oldest);
            }
            self.hash_recent(filter);
        }
    }

    #[inline(always)]
    fn take_hashed<'a>(&mut self, envelope: &Envelope, filter: impl Fn(K) -> &'a Filter) -> Option<K> {
        let (receive, index) = match self.classes[..] {
            [] => return None,
            [(only, _)] => (
                self.hashed
                    .find(
                        only.hash_of(envelope),
                        #[inline(always)]
                        |receive| filter(receive).accepts(envelope),
                    )?
                    .0,
                0,
            ),
            _ => self.oldest_of_any_class(envelope.source, envelope.label.tag, filter)?,
        };
        self.unhash(receive, index);
        Some(receive)
    }

    /// The receive and the index of its class.
    #[inline(never)]
    fn oldest_of_any_class<'a>(
        &self,
        source: PeerId,
        tag: Option<u64>,
        filter: impl Fn(K) -> &'a Filter,
    ) -> Option<(K, usize)> {
        let envelope = &Envelope { source, label: Label { tag, data: None }, len: 0 };
        let found = self.classes.iter().enumerate().filter_map(|(index, &(class, _))| {
            // A colliding receive of another class would be counted against the wrong one.
            let accepts = |receive| filter(receive).class == class && filter(receive).accepts(envelope);
            let (receive, order) = self.hashed.find(class.hash_of(envelope), accepts)?;
            Some((order, receive, index))
        });
        found.min_by_key(|&(order, ..)| order).map(|(_, receive, index)| (receive, index))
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

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn insert(&mut self, message: K, envelope: &Envelope, order: u64) {
        self.len += 1;
        for (class, chains) in &mut self.indexes {
            chains.insert(message, class.hash_of(envelope), order);
        }
    }

    pub(crate) fn remove(&mut self, message: K) {
        self.len -= 1;
        self.indexes.iter_mut().for_each(|(_, chains)| chains.remove(message));
    }

    /// The oldest message that the filter takes. `waiting` lists them all, with their orders, and is
    /// read only if the class has no index yet.
    pub(crate) fn find<'a>(
        &mut self,
        filter: &Filter,
        envelope: impl Fn(K) -> &'a Envelope,
        waiting: impl Iterator<Item = (K, u64)>,
    ) -> Option<K> {
        let class = filter.class;
        let index = self.indexes.iter().position(|(indexed, _)| *indexed == class).unwrap_or_else(|| {
            if self.indexes.len() == INDEXES_MAX {
                self.indexes.remove(0);
            }
            let entries = waiting.map(|(key, order)| (key, class.hash_of(envelope(key)), order));
            self.indexes.push((class, Chains::of(entries)));
            self.indexes.len() - 1
        });
        Some(self.indexes[index].1.find(filter.hash(), |message| filter.accepts(envelope(message)))?.0)
    }
}
