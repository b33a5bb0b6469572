//! The messages that wait for a receive, and the search among them.
//!
//! A search walks them from the oldest. A class of selectors gets an index once its walks have cost as
//! much as making one, and loses it when keeping it has, so no mix of masks is much slower than walking.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::collections::chains::Chains;
use crate::collections::handle::Handle;
use crate::peer::peers::PeerId;
use crate::recv::matching::{Class, Envelope, Filter};

/// A walk this short is quicker than any index.
const WALK_FREE: usize = 4;
/// Putting a message in an index costs about this many steps of a walk.
const STEPS_PER_ENTRY: usize = 2;
/// An index is kept for this many arrivals without a use, and as many more as there are messages.
const IDLE_ARRIVALS: usize = 4096;
/// Bounds on the indexes: how many, and their entries together once there are more than a few.
const INDEXES_MAX: usize = 256;
const INDEXES_FEW: usize = 8;
const ENTRIES_MAX: usize = 1 << 24;
/// How many classes without an index are remembered.
const WALKERS_MAX: usize = 4096;

/// With more messages waiting, receives from anybody take the senders in turn. With fewer they take the
/// oldest, as programs expect, and nobody waits behind more than these.
const BACKLOG_DEEP: usize = 1024;

pub(crate) struct Unexpected<K> {
    /// One chain, in arrival order.
    all: Chains<K>,
    indexes: Vec<Index<K>>,
    /// The steps that each class without an index has walked.
    walked: FxHashMap<Class, usize>,
    /// By the slot of the peer.
    senders: Vec<Sender>,
    /// The slots of the senders whose messages wait, and of some whose last has gone.
    turns: VecDeque<usize>,
    /// The last answer to a receive from anybody. It stays the answer, so a probe foretells its receive.
    chosen: Option<(Filter, K)>,
}

struct Index<K> {
    class: Class,
    chains: Chains<K>,
    idle_arrivals: usize,
}

#[derive(Clone, Copy, Default)]
struct Sender {
    peer: PeerId,
    waiting: usize,
    has_turn: bool,
}

impl<K: Handle> Unexpected<K> {
    pub(crate) fn new() -> Self {
        let (indexes, walked, senders, turns, chosen) = Default::default();
        Unexpected { all: Chains::list(), indexes, walked, senders, turns, chosen }
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.all.len() == 0
    }

    /// Makes room for the messages in this many slots. An index that cannot grow is dropped instead.
    pub(crate) fn reserve(&mut self, slots: usize) -> bool {
        self.indexes.retain_mut(|index| index.chains.reserve(slots));
        self.all.reserve(slots)
    }

    /// Oldest first.
    pub(crate) fn iter(&self) -> impl Iterator<Item = K> {
        self.all.chain(0).map(|(message, _)| message)
    }

    pub(crate) fn insert(&mut self, message: K, envelope: &Envelope, order: u64) {
        self.all.insert(message, 0, order);
        let patience = IDLE_ARRIVALS + self.all.len();
        self.indexes.retain_mut(|index| {
            index.chains.insert(message, index.class.hash_of(envelope), order);
            index.idle_arrivals += 1;
            index.idle_arrivals < patience
        });

        let slot = envelope.source.slot();
        if self.senders.len() <= slot {
            self.senders.resize(slot + 1, Sender::default());
        }
        let sender = &mut self.senders[slot];
        (sender.peer, sender.waiting) = (envelope.source, sender.waiting + 1);
        if !std::mem::replace(&mut sender.has_turn, true) {
            self.turns.push_back(slot);
        }
        // A message that was given back is older than the chosen one, which must not overtake it.
        if self.chosen.is_some_and(|(_, chosen)| self.all.order(chosen) > order) {
            self.chosen = None;
        }
    }

    pub(crate) fn remove(&mut self, message: K, envelope: &Envelope) {
        self.all.remove(message);
        self.indexes.iter_mut().for_each(|index| index.chains.remove(message));
        self.senders[envelope.source.slot()].waiting -= 1;
        if self.chosen.take_if(|(_, chosen)| *chosen == message).is_some() && self.turns.len() > 1 {
            self.turns.rotate_left(1);
        }
    }

    /// A message that the filter takes, and the oldest such of its sender.
    pub(crate) fn find<'a>(
        &mut self,
        filter: &Filter,
        envelope: impl Fn(K) -> &'a Envelope + Copy,
    ) -> Option<K> {
        if filter.is_directed() {
            return self.oldest(filter, envelope);
        }
        if let Some((_, message)) = self.chosen.filter(|(asked, _)| asked == filter) {
            return Some(message);
        }
        let in_turn = self.whose_turn().and_then(|sender| self.oldest(&filter.directed(sender), envelope));
        let message = in_turn.or_else(|| self.oldest(filter, envelope))?;
        self.chosen = Some((*filter, message));
        Some(message)
    }

    fn whose_turn(&mut self) -> Option<PeerId> {
        if self.all.len() <= BACKLOG_DEEP {
            return None;
        }
        while let Some(slot) = self.turns.pop_front_if(|slot| self.senders[*slot].waiting == 0) {
            self.senders[slot].has_turn = false;
        }
        self.turns.front().filter(|_| self.turns.len() > 1).map(|&slot| self.senders[slot].peer)
    }

    fn oldest<'a>(&mut self, filter: &Filter, envelope: impl Fn(K) -> &'a Envelope) -> Option<K> {
        let class = filter.class();
        if let Some(index) = self.indexes.iter_mut().find(|index| index.class == class) {
            index.idle_arrivals = 0;
            return Some(index.chains.find(filter.hash(), |message| filter.takes(envelope(message)))?.0);
        }
        let mut steps = 0usize;
        let found = self.iter().inspect(|_| steps += 1).find(|&message| filter.takes(envelope(message)));
        if steps > WALK_FREE {
            self.note_walk(class, steps - WALK_FREE, envelope);
        }
        found
    }

    #[cold]
    fn note_walk<'a>(&mut self, class: Class, steps: usize, envelope: impl Fn(K) -> &'a Envelope) {
        if self.walked.len() == WALKERS_MAX {
            self.walked.clear();
        }
        let walked = self.walked.entry(class).or_default();
        *walked += steps;
        let (count, slots) = (self.indexes.len(), self.all.slots());
        let allowed = count < INDEXES_FEW || (count < INDEXES_MAX && count * slots < ENTRIES_MAX);
        if allowed && *walked >= STEPS_PER_ENTRY * self.all.len() {
            self.walked.remove(&class);
            let entries = self.all.chain(0).map(|(key, order)| (key, class.hash_of(envelope(key)), order));
            let index = Chains::of(slots, entries).map(|chains| Index { class, chains, idle_arrivals: 0 });
            self.indexes.extend(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use slotmap::{DefaultKey, SlotMap};

    use super::*;
    use crate::{Label, Selector};

    /// How many envelopes are looked at to receive that many waiting messages, in the order of `tags`.
    fn looks(count: u64, masks: u64, tags: impl Iterator<Item = u64>) -> u64 {
        let (mut messages, mut waiting) = (SlotMap::<DefaultKey, _>::new(), Unexpected::new());
        let source = SlotMap::<PeerId, ()>::with_key().insert(());
        for tag in 0..count {
            let envelope = Envelope { source, label: Label { tag: Some(tag), data: None }, len: 0 };
            waiting.insert(messages.insert(envelope), &envelope, tag);
        }
        let looks = Cell::new(0);
        for tag in tags {
            let selector = Selector { source: Some(source), tag: Some(tag), ignore: (tag % masks) << 32 };
            let found = waiting.find(&selector.into(), |key| {
                looks.set(looks.get() + 1);
                &messages[key]
            });
            let found = found.unwrap();
            assert_eq!(messages[found].label.tag, Some(tag));
            waiting.remove(found, &messages[found]);
        }
        looks.get()
    }

    #[test]
    fn many_masks_cost_a_constant_for_each_message() {
        for masks in [1, 9, 40, u64::MAX] {
            assert_eq!(looks(8000, masks, 0..8000), 8000, "in order, with {masks} masks");
        }
        for masks in [1, 9, 40] {
            assert!(looks(8000, masks, (0..8000).rev()) < 8000 * (1 + 5 * masks), "with {masks} masks");
        }
    }
}
