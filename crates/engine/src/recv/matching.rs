//! Which receive takes which message: always the oldest that fits.
//!
//! Selectors of one *class* ignore the same tag bits and all name a source, or none does. Within a
//! class a match is an exact lookup, and programs use few classes, so both sides are hashed by class.

use crate::collections::batch::batch;
use crate::collections::chains::{Chains, hash};
use crate::collections::handle::{Handle, ODD};
use crate::collections::search::LazyIndex;
use crate::peer::peers::PeerId;
use crate::wire::Label;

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
fn origin(source: Option<PeerId>, is_tagged: bool) -> u64 {
    source.map_or(TAGGED, Handle::to_word) ^ (u64::from(!is_tagged) * TAGGED)
}

/// The words of an envelope that matching looks at.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    tag: u64,
    origin: u64,
}

impl Mark {
    /// An untagged message has the tag 0.
    #[inline(always)]
    pub(crate) fn new(source: PeerId, is_tagged: bool, tag: u64) -> Self {
        Mark { tag, origin: origin(Some(source), is_tagged) }
    }
}

impl From<&Envelope> for Mark {
    #[inline(always)]
    fn from(Envelope { source, label, .. }: &Envelope) -> Mark {
        Mark::new(*source, label.tag.is_some(), label.tag.unwrap_or(0))
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Class {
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
    pub(crate) fn hash_of(self, message: impl Into<Mark>) -> u32 {
        let (tag, origin) = self.view(message.into());
        hash(tag, origin)
    }
}

/// A [`Selector`] as plain words, which compare without a branch.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    class: Class,
    pub tag: u64,
    origin: u64,
}

impl From<Selector> for Filter {
    #[inline(always)]
    fn from(Selector { source, tag, ignore }: Selector) -> Self {
        let class = Class { ignore, origin_mask: if source.is_some() { u64::MAX } else { TAGGED } };
        Filter { class, tag: tag.unwrap_or(0), origin: origin(source, tag.is_some()) }
    }
}

impl Filter {
    pub(crate) fn class(&self) -> Class {
        self.class
    }

    #[inline(always)]
    pub(crate) fn hash(&self) -> u32 {
        hash(self.tag | self.class.ignore, self.origin)
    }

    #[inline(always)]
    pub(crate) fn takes(&self, message: impl Into<Mark>) -> bool {
        let Mark { tag, origin } = message.into();
        (tag ^ self.tag) & !self.class.ignore == 0 && origin & self.class.origin_mask == self.origin
    }

    pub(crate) fn is_directed(&self) -> bool {
        self.class.origin_mask == u64::MAX
    }

    /// The same, for one source's messages.
    pub(crate) fn directed(&self, source: PeerId) -> Filter {
        Selector { source: Some(source), ..self.selector() }.into()
    }

    pub(crate) fn selector(&self) -> Selector {
        let source = self.is_directed().then(|| PeerId::from_word(self.origin | TAGGED));
        Selector { source, tag: (self.origin & TAGGED != 0).then_some(self.tag), ignore: self.class.ignore }
    }

    pub(crate) fn names(&self, peer: PeerId) -> bool {
        self.is_directed() && self.origin | TAGGED == peer.to_word()
    }

    fn source_hash(&self) -> u32 {
        hash(self.origin | TAGGED, 0)
    }
}

/// An index of receives that wait for a message. Each call is given the way to look up a receive's filter.
pub(crate) struct Posted<K> {
    hashed: Chains<K>,
    /// The same again, for when peers are lost.
    by_source: LazyIndex<K>,
    /// Each class among them, and how many receives it has.
    classes: Vec<(Class, usize)>,
}

impl<K: Handle> Posted<K> {
    pub(crate) fn new() -> Self {
        Posted { hashed: Chains::default(), by_source: LazyIndex::default(), classes: Vec::new() }
    }

    /// Makes room for the receives in that many slots, and returns whether there was the memory.
    pub(crate) fn reserve(&mut self, slots: usize) -> bool {
        self.hashed.reserve(slots)
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.classes.is_empty()
    }

    /// A receive that is the oldest to take the message, if it takes it at all. With `None`, none does.
    #[inline(always)]
    pub(crate) fn likeliest(&self, mark: Mark) -> Option<K> {
        let found = match self.classes[..] {
            [] => None,
            [(only, _)] => self.hashed.find(only.hash_of(mark), |_| true),
            _ => self.oldest(mark, |_| true),
        };
        found.map(|(receive, _)| receive)
    }

    /// The oldest receive of any class that has a message's hash and is accepted, and its order.
    #[inline(never)]
    fn oldest(&self, mark: Mark, accepts: impl Fn(K) -> bool + Copy) -> Option<(K, u64)> {
        let found =
            self.classes.iter().filter_map(|(class, _)| self.hashed.find(class.hash_of(mark), accepts));
        found.min_by_key(|&(_, order)| order)
    }

    /// A [`batch`] of the receives that name a peer, oldest first. `newest` is the highest order so far.
    pub(crate) fn directed_at<'a>(
        &mut self,
        peer: PeerId,
        newest: u64,
        filter: impl Fn(K) -> &'a Filter + Copy,
    ) -> Vec<(K, u64)> {
        if !self.classes.iter().any(|(class, _)| class.origin_mask == u64::MAX) {
            return Vec::new();
        }
        let all = self.hashed.iter().map(|(receive, order)| (receive, filter(receive).source_hash(), order));
        let is_named = |&(receive, _): &(K, u64)| filter(receive).names(peer);
        match self.by_source.for_search(self.hashed.slots(), newest, all) {
            Some(index) => batch(index.chain(hash(peer.to_word(), 0)).filter(is_named), |it| it.1),
            None => batch(self.hashed.iter().filter(is_named), |it| it.1),
        }
    }

    /// Adds a receive of any age.
    #[inline(always)]
    pub(crate) fn insert(&mut self, receive: K, order: u64, filter: &Filter) {
        self.hashed.insert(receive, filter.hash(), order);
        self.by_source.insert(receive, || filter.source_hash(), order);
        match &mut self.classes[..] {
            [(only, count)] if *only == filter.class => *count += 1,
            _ => self.count(filter.class, 1),
        }
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, receive: K, filter: &Filter) {
        self.hashed.remove(receive);
        self.by_source.remove(receive);
        match &mut self.classes[..] {
            [(_, count @ 2..)] => *count -= 1,
            _ => self.count(filter.class, -1),
        }
    }

    #[inline(never)]
    fn count(&mut self, class: Class, change: isize) {
        let index = self.classes.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
            self.classes.push((class, 0));
            self.classes.len() - 1
        });
        let count = &mut self.classes[index].1;
        *count = count.checked_add_signed(change).expect("a posted receive's class is in use");
        if *count == 0 {
            self.classes.swap_remove(index);
        }
    }

    /// Takes out the oldest receive that accepts the message.
    pub(crate) fn take<'a>(&mut self, envelope: &Envelope, filter: impl Fn(K) -> &'a Filter) -> Option<K> {
        let (receive, _) = self.oldest(envelope.into(), |receive| filter(receive).takes(envelope))?;
        self.remove(receive, filter(receive));
        Some(receive)
    }
}
