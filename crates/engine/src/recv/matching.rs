//! Which receive takes which message: always the oldest that fits.
//!
//! Selectors of one *class* ignore the same tag bits and all name a source, or none does. Within a
//! class a match is an exact lookup, and programs use few classes, so both sides are hashed by class.

use crate::collections::batch::batch;
use crate::collections::chains::{Chains, hash};
use crate::collections::fifo::Fifo;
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
    pub(crate) fn hash_of(self, envelope: &Envelope) -> u32 {
        let (tag, origin) = self.view(envelope.mark());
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
        Filter { class, tag: tag.unwrap_or(0), origin: origin(source, tag) }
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
    pub(crate) fn takes(&self, envelope: &Envelope) -> bool {
        self.class.view(envelope.mark()) == (self.tag | self.class.ignore, self.origin)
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

/// The receives that wait for a message. Each call is given the way to look up a receive's filter.
pub(crate) struct Posted<K> {
    /// The newest, in posting order. Messages mostly come in that order too, so one of these is hashed
    /// only when a message passes it by, or while they are `scrambled`.
    recent: Fifo<(K, u64)>,
    hashed: Chains<K>,
    /// The hashed again, for when peers are lost.
    by_source: LazyIndex<K>,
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
            by_source: LazyIndex::default(),
            classes: Vec::new(),
            last_taken: 0,
            scrambled: false,
        }
    }

    /// Makes room for the receives in that many slots, and returns whether there was the memory.
    pub(crate) fn reserve(&mut self, slots: usize) -> bool {
        self.recent.reserve(slots) && self.hashed.reserve(slots)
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
            [(only, _)] => self.hashed.find(only.hash_of(envelope), |_| true),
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
    pub(crate) fn insert<'a>(&mut self, receive: K, order: u64, filter: impl Fn(K) -> &'a Filter + Copy) {
        self.hash_recent(order, filter);
        self.hash(receive, order, filter(receive));
    }

    /// Hashes the recent receives up to this order.
    #[inline(never)]
    fn hash_recent<'a>(&mut self, last: u64, filter: impl Fn(K) -> &'a Filter) {
        while let Some(&(receive, order)) = self.recent.front().filter(|&&(_, order)| order <= last) {
            self.recent.pop_front();
            self.hash(receive, order, filter(receive));
        }
    }

    /// A [`batch`] of the receives that name a peer, oldest first. `newest` is the highest order so far.
    pub(crate) fn directed_at<'a>(
        &mut self,
        peer: PeerId,
        newest: u64,
        filter: impl Fn(K) -> &'a Filter + Copy,
    ) -> Vec<(K, u64)> {
        self.hash_recent(u64::MAX, filter);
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

    #[inline(always)]
    fn hash(&mut self, receive: K, order: u64, filter: &Filter) {
        self.hashed.insert(receive, filter.hash(), order);
        self.by_source.insert(receive, || filter.source_hash(), order);
        match self.classes.iter_mut().find(|(class, _)| *class == filter.class) {
            Some((_, count)) => *count += 1,
            None => self.classes.push((filter.class, 1)),
        }
    }

    pub(crate) fn remove<'a>(&mut self, receive: K, order: u64, filter: impl Fn(K) -> &'a Filter) {
        let class = filter(receive).class;
        self.hash_recent(order, filter);
        let index = self.classes.iter().position(|(known, _)| *known == class);
        self.unhash(receive, index.expect("a posted receive's class is in use"));
    }

    #[inline(always)]
    fn unhash(&mut self, receive: K, class: usize) {
        self.hashed.remove(receive);
        self.by_source.remove(receive);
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
        if self.has_hashed()
            && let found @ Some(_) = self.take_hashed(envelope, filter)
        {
            return found;
        }
        loop {
            let (oldest, order) = self.recent.pop_front()?;
            if filter(oldest).takes(envelope) {
                return Some(oldest);
            }
            std::hint::cold_path();
            self.hash_new(oldest, order, filter(oldest));
        }
    }

    fn take_hashed<'a>(&mut self, envelope: &Envelope, filter: impl Fn(K) -> &'a Filter) -> Option<K> {
        let found = self.classes.iter().enumerate().filter_map(|(index, &(class, _))| {
            // A colliding receive of another class would be counted against the wrong one.
            let accepts = |receive| filter(receive).class == class && filter(receive).takes(envelope);
            Some((self.hashed.find(class.hash_of(envelope), accepts)?, index))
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
