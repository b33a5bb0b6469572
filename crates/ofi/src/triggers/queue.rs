//! One domain's waiting work, by counter and threshold.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::action::Action;
use super::{Alarm, Condition};
use crate::completion::tally::{ERRORS, SUCCESSES, Tally};

/// Work is numbered in the order of its coming.
type Number = u64;

pub struct Work {
    pub action: Action,
    /// The address of its `fi_deferred_work`, or 0.
    pub request: usize,
}

struct Queued {
    work: Work,
    counter: usize,
    threshold: u64,
}

pub struct Queue {
    alarm: Arc<Alarm>,
    work: BTreeMap<Number, Queued>,
    accepted: Number,
    /// Each is here under the words that it can be cancelled by.
    names: BTreeSet<(usize, Number)>,
    /// By [`Tally::id`].
    counters: FxHashMap<usize, Watched>,
    /// The counters that have due work, which is new or has found no room.
    pending: BTreeSet<usize>,
}

struct Watched {
    tally: Arc<Tally>,
    /// By whether errors count, and then by threshold.
    waiting: [BTreeSet<(u64, Number)>; 2],
    /// It stays due if the counter falls. Some may have been cancelled.
    due: VecDeque<Number>,
}

impl Work {
    fn names(&self) -> impl Iterator<Item = usize> {
        self.action.as_transfer().map(|it| it.transfer.context.addr()).into_iter().chain([self.request])
    }
}

impl Watched {
    /// Moves what has become due, and has the counter ring for the rest.
    fn review(&mut self, alarm: &Arc<Alarm>) {
        loop {
            let heads = self.waiting.each_ref().map(|waiting| waiting.first().copied());
            self.tally.watch(alarm, heads.iter().flatten().map(|head| head.0).min());
            let successes = self.tally.get(SUCCESSES);
            let values = [successes, successes.saturating_add(self.tally.get(ERRORS))];
            let due =
                (0..2).filter_map(|kind| Some((heads[kind].filter(|head| head.0 <= values[kind])?, kind)));
            let Some(((_, number), kind)) = due.min() else { return };
            self.waiting[kind].pop_first();
            self.due.push_back(number);
        }
    }

    fn is_empty(&self) -> bool {
        self.due.is_empty() && self.waiting.iter().all(BTreeSet::is_empty)
    }
}

impl Queue {
    pub fn new(alarm: Arc<Alarm>) -> Self {
        let (work, accepted, names, counters, pending) = Default::default();
        Queue { alarm, work, accepted, names, counters, pending }
    }

    pub fn len(&self) -> usize {
        self.work.len()
    }

    /// Returns whether [`Queue::fire`] has anything to start.
    pub(super) fn add(
        &mut self,
        Condition { counter, threshold, counts_errors }: Condition<'_>,
        work: Work,
    ) -> bool {
        self.accepted += 1;
        let (number, tally) = (self.accepted, &counter.tally);
        self.names.extend(work.names().map(|name| (name, number)));
        self.work.insert(number, Queued { work, counter: tally.id(), threshold });
        let unwatched =
            || Watched { tally: tally.clone(), waiting: Default::default(), due: VecDeque::new() };
        let watched = self.counters.entry(tally.id()).or_insert_with(unwatched);
        watched.waiting[usize::from(counts_errors)].insert((threshold, number));
        watched.review(&self.alarm);
        !watched.due.is_empty() && self.pending.insert(tally.id())
    }

    /// Starts what is due, and returns whether any must be tried again.
    pub fn fire(&mut self) -> bool {
        let mut turns: VecDeque<usize> = std::mem::take(&mut self.pending).into_iter().collect();
        loop {
            // Each start may have made more due, which the next may not undo.
            for counter in self.alarm.take_rung() {
                self.counters.get_mut(&counter).into_iter().for_each(|watched| watched.review(&self.alarm));
                turns.push_back(counter);
            }
            let Some(&counter) = turns.front() else { return !self.pending.is_empty() };
            if !self.start_next(counter) {
                turns.pop_front();
            }
        }
    }

    /// Returns whether the counter may have more to start.
    fn start_next(&mut self, counter: usize) -> bool {
        let Some(watched) = self.counters.get_mut(&counter) else { return false };
        let Some(&number) = watched.due.front() else {
            self.forget_if_empty(counter);
            return false;
        };
        if self.work.get(&number).is_some_and(|queued| !queued.work.action.start()) {
            self.pending.insert(counter);
            return false;
        }
        watched.due.pop_front();
        self.remove(number);
        true
    }

    fn forget_if_empty(&mut self, counter: usize) {
        if self.counters.get(&counter).is_some_and(Watched::is_empty) {
            self.counters
                .remove(&counter)
                .into_iter()
                .for_each(|watched| watched.tally.watch(&self.alarm, None));
        }
    }

    pub fn remove(&mut self, number: Number) -> Option<Work> {
        let Queued { work, counter, threshold } = self.work.remove(&number)?;
        work.names().for_each(|name| _ = self.names.remove(&(name, number)));
        if let Some(watched) = self.counters.get_mut(&counter) {
            watched.waiting.iter_mut().for_each(|waiting| _ = waiting.remove(&(threshold, number)));
        }
        self.forget_if_empty(counter);
        Some(work)
    }

    /// The work that has this context or this request, oldest first, and perhaps other.
    pub fn named(&self, name: usize) -> impl Iterator<Item = (Number, &Work)> {
        self.names
            .range((name, 0)..=(name, Number::MAX))
            .map(|&(_, number)| (number, &self.work[&number].work))
    }

    /// The work that waits for a counter, or for any.
    pub fn list(&self, counter: Option<&Tally>) -> Vec<(Number, &Work)> {
        let with_work = |number: &Number| Some((*number, &self.work.get(number)?.work));
        let Some(counter) = counter else { return self.work.keys().filter_map(with_work).collect() };
        let watched = self.counters.get(&counter.id()).into_iter();
        let numbers =
            watched.flat_map(|it| it.due.iter().chain(it.waiting.iter().flatten().map(|(_, number)| number)));
        numbers.filter_map(with_work).collect()
    }
}
