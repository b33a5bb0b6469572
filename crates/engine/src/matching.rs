//! Which receive takes which message: always the oldest that fits.
//!
//! Selectors of one *class* ignore the same tag bits and all name a source, or none does. Within a
//! class a match is an exact lookup, and programs use few classes, so both sides are hashed by class.

use crate::chains::{Chains, hash};
use crate::fifo::Fifo;
use crate::handle::{Handle, ODD};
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

/// In an origin word: there is a tag. A key's version is always odd, so this bit of it is spare.
const TAGGED: u64 = ODD;

/// A source, and whether there is a tag, as one word.
#[inline(always)]
fn origin(source: Option<PeerId>, tag: Option<u64>) -> u64 {
    source.map_or(TAGGED, Handle::to_word) ^ (u64::from(tag.is_none()) * TAGGED)
}

/// The words of an envelope that matching looks at.
#[derive(Clone, Copy)]
struct Mark {
    tag: u64,
    origin: u64,
}

impl Envelope {
    #[inline(always)]
    fn mark(&self) -> Mark {
        Mark { tag: self.label.tag.unwrap_or(0), origin: origin(Some(self.source), self.label.tag) }
    }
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
    fn view(self, mark: Mark) -> (u64, u64) {
        (mark.tag | self.ignore, mark.origin & self.origin_mask)
    }

    #[inline(always)]
    fn hash_of(self, mark: Mark) -> u32 {
        let (tag, origin) = self.view(mark);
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
    fn accepts(&self, mark: Mark) -> bool {
        self.class.view(mark) == (self.tag | self.class.ignore, self.origin)
    }

    #[inline(always)]
    pub(crate) fn takes(&self, envelope: &Envelope) -> bool {
        self.accepts(envelope.mark())
    }

    pub(crate) fn selector(&self) -> Selector {
        let source = (self.class.origin_mask == u64::MAX).then(|| PeerId::from_word(self.origin | TAGGED));
        Selector { source, tag: (self.origin & TAGGED != 0).then_some(self.tag), ignore: self.class.ignore }
    }

    pub(crate) fn names(&self, peer: PeerId) -> bool {
        self.class.origin_mask == u64::MAX && self.origin | TAGGED == peer.to_word()
    }
}

/// The receives that wait for a message. Each call is given the way to look up a receive's filter.
pub(crate) struct Posted<K> {
    /// The newest, in posting order. Messages mostly come in that order too, so these are hashed only
    /// when one does not, or while they are `scrambled`.
    recent: Fifo<(K, u64)>,
    hashed: Chains<K>,
    /// Each class among the hashed, and how many receives it has.
    classes: Vec<(Class, usize)>,
    /// The order of the last hashed receive to be taken, and whether it was older than the one before.
    last_taken: u64,
    scrambled: bool,
}

/// A posted receive that has been found, and not yet taken out.
pub(crate) struct Likeliest<K> {
    pub receive: K,
    hashed_order: Option<u64>,
}

impl<K: Handle> Posted<K> {
    pub(crate) fn new() -> Self {
        Posted {
            recent: Fifo::default(),
            hashed: Chains::default(),
            classes: Vec::new(),
            last_taken: 0,
            scrambled: false,
        }
    }

    /// Whether a push is unlikely to allocate.
    #[inline(always)]
    pub(crate) fn has_spare(&self) -> bool {
        self.recent.has_spare()
    }

    #[inline(always)]
    pub(crate) fn has_hashed(&self) -> bool {
        !self.classes.is_empty()
    }

    /// A receive that is the oldest to take the message if it takes it at all. `HASHED` may be
    /// `false` only if [`Posted::has_hashed`] is.
    #[inline(always)]
    pub(crate) fn likeliest<const HASHED: bool>(&self, envelope: &Envelope) -> Option<Likeliest<K>> {
        let hashed = match self.classes[..] {
            _ if !HASHED => None,
            [] => None,
            [(only, _)] => self.hashed.find(only.hash_of(envelope.mark()), |_| true),
            _ => return None,
        };
        match hashed {
            Some((receive, order)) => Some(Likeliest { receive, hashed_order: Some(order) }),
            None => Some(Likeliest { receive: self.recent.front()?.0, hashed_order: None }),
        }
    }

    /// Takes out the receive that [`Posted::likeliest`] named.
    #[inline(always)]
    pub(crate) fn take_likeliest(&mut self, Likeliest { receive, hashed_order }: Likeliest<K>) {
        match hashed_order {
            Some(order) => self.take_out(receive, order, 0),
            None => _ = self.recent.pop_front(),
        }
    }

    /// Adds a receive that is newer than all others.
    #[inline(always)]
    pub(crate) fn push(&mut self, receive: K, order: u64, filter: &Filter) {
        if self.scrambled && self.recent.is_empty() {
            self.hash_new(receive, order, filter);
        } else {
            self.recent.push_back((receive, order));
        }
    }

    #[inline(never)]
    fn hash_new(&mut self, receive: K, order: u64, filter: &Filter) {
        self.hash(receive, order, filter);
    }

    /// Adds a receive of any age.
    pub(crate) fn insert<'a>(&mut self, receive: K, order: u64, filter: impl Fn(K) -> &'a Filter) {
        self.recent.push_back((receive, order));
        self.hash_recent(filter);
    }

    #[inline(never)]
    fn hash_recent<'a>(&mut self, filter: impl Fn(K) -> &'a Filter) {
        while let Some((receive, order)) = self.recent.pop_front() {
            self.hash(receive, order, filter(receive));
        }
    }

    #[inline(always)]
    fn hash(&mut self, receive: K, order: u64, filter: &Filter) {
        self.hashed.insert(receive, filter.hash(), order);
        match self.classes.iter_mut().find(|(class, _)| *class == filter.class) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((filter.class, 1)),
        }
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
        let mark = envelope.mark();
        loop {
            if self.has_hashed()
                && let found @ Some(_) = self.take_hashed(mark, filter)
            {
                return found;
            }
            let &(oldest, _) = self.recent.front()?;
            if filter(oldest).accepts(mark) {
                self.recent.pop_front();
                return Some(oldest);
            }
            std::hint::cold_path();
            self.hash_recent(filter);
        }
    }

    fn take_hashed<'a>(&mut self, mark: Mark, filter: impl Fn(K) -> &'a Filter) -> Option<K> {
        let found = self.classes.iter().enumerate().filter_map(|(index, &(class, _))| {
            // A colliding receive of another class would be counted against the wrong one.
            let accepts = |receive| filter(receive).class == class && filter(receive).accepts(mark);
            Some((self.hashed.find(class.hash_of(mark), accepts)?, index))
        });
        let ((receive, order), index) = found.min_by_key(|&((_, order), _)| order)?;
        self.take_out(receive, order, index);
        Some(receive)
    }

    #[inline(always)]
    fn take_out(&mut self, receive: K, order: u64, class: usize) {
        self.scrambled = order < std::mem::replace(&mut self.last_taken, order);
        self.unhash(receive, class);
    }
}

/// The messages that wait for a receive, indexed for each class that has lately been asked for.
pub(crate) struct Unexpected<K> {
    indexes: Vec<(Class, Chains<K>)>,
    len: usize,
}

impl<K: Handle> Unexpected<K> {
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
            chains.insert(message, class.hash_of(envelope.mark()), order);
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
            let entries = waiting.map(|(key, order)| (key, class.hash_of(envelope(key).mark()), order));
            self.indexes.push((class, Chains::of(entries)));
            self.indexes.len() - 1
        });
        Some(self.indexes[index].1.find(filter.hash(), |message| filter.accepts(envelope(message).mark()))?.0)
    }
}
