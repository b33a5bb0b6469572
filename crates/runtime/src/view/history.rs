//! Ages without a clock read for each message.
//!
//! Operations and messages are numbered anyway. Housekeeping notes how far the numbers have come, and
//! an item was made between the last note before its number and the first that includes it.

use std::net::SocketAddr;

use ripstop_engine::{Engine, Item, Reporter, Selector, Sequence};
use ripstop_os::poller::coarse_tick;

use super::Aged;
use super::stillness::Stillness;

/// Notes are thinned to a twentieth of their age apart, and no closer than this. That keeps under a
/// thousand of them for a year.
const RESOLUTION: u64 = 100_000_000;
const AGE_SHARE: u64 = 20;

#[derive(Clone, Copy)]
struct Note {
    tick: u64,
    sequence: Sequence,
}

pub(crate) struct History {
    /// In order. The first is of the opening.
    notes: Vec<Note>,
    polled: u64,
    /// The polls are those of a thread of ours, and so say nothing of the program.
    pub is_standby: bool,
    pub(super) stillness: Stillness,
    pub failed_links: u64,
    pub last_failed_peer: Option<SocketAddr>,
}

fn seconds(from: u64, to: u64) -> f64 {
    (to.saturating_sub(from) / 1_000_000) as f64 / 1e3
}

impl History {
    pub(crate) fn new() -> Self {
        let tick = coarse_tick();
        let notes = vec![Note { tick, sequence: Sequence::default() }];
        let stillness = Stillness::new(tick);
        History { notes, polled: tick, is_standby: false, stillness, failed_links: 0, last_failed_peer: None }
    }

    pub(crate) fn note_failure(&mut self, peer: SocketAddr) {
        (self.failed_links, self.last_failed_peer) = (self.failed_links + 1, Some(peer));
    }

    #[inline]
    pub(crate) fn count_polls(&mut self, polls: u32) {
        self.stillness.polls += if self.is_standby { 0 } else { polls.into() };
    }

    /// `bytes` is all the payload that has been sent and received.
    pub(crate) fn note_poll<R: Reporter>(&mut self, engine: &mut Engine<R>, bytes: u64) {
        self.mark(engine.sequence(), bytes);
        if !self.is_standby {
            self.polled = self.now();
            self.stillness.note_poll(self.polled, engine.take_missed_peek());
        }
    }

    pub(super) fn mark(&mut self, sequence: Sequence, bytes: u64) {
        self.add(Note { tick: coarse_tick(), sequence });
        self.stillness.mark(self.now(), (sequence, bytes));
    }

    fn add(&mut self, note: Note) {
        match &mut self.notes[..] {
            // Of a stretch in which nothing happened, or that is too short to matter, only the ends count.
            [.., before, last] if before.sequence == note.sequence || before.tick == note.tick => {
                *last = note
            }
            _ => {
                if self.notes.len() == self.notes.capacity() {
                    self.thin(note.tick);
                    self.notes.reserve(self.notes.len());
                }
                self.notes.push(note);
            }
        }
    }

    fn thin(&mut self, now: u64) {
        let mut kept = 1;
        for index in 1..self.notes.len() {
            let next = self.notes.get(index + 1).map_or(now, |note| note.tick);
            if next - self.notes[kept - 1].tick > RESOLUTION.max((now - next) / AGE_SHARE) {
                self.notes[kept] = self.notes[index];
                kept += 1;
            }
        }
        self.notes.truncate(kept);
    }

    /// As of the last note.
    fn now(&self) -> u64 {
        self.notes[self.notes.len() - 1].tick
    }

    pub(super) fn uptime(&self) -> f64 {
        seconds(self.notes[0].tick, self.now())
    }

    pub(super) fn unpolled(&self) -> f64 {
        seconds(self.polled, self.now())
    }

    pub(super) fn still(&self) -> f64 {
        seconds(self.stillness.since(), self.now())
    }

    pub(super) fn peek(&self) -> Option<Selector> {
        self.stillness.peek(self.polled)
    }

    /// `count` picks the sequence that the items are numbered in.
    pub(super) fn age(&self, items: Vec<Item>, count: fn(Sequence) -> u64) -> Vec<Aged> {
        let aged = |item: Item| {
            let (at_least, at_most) = self.bounds(item.number, count);
            Aged { item, at_least, at_most }
        };
        items.into_iter().map(aged).collect()
    }

    fn bounds(&self, number: u64, count: fn(Sequence) -> u64) -> (f64, f64) {
        let first = self.notes.partition_point(|note| count(note.sequence) < number);
        let age = |index: usize| self.notes.get(index).map_or(0.0, |note| seconds(note.tick, self.now()));
        (age(first), age(first.saturating_sub(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_day_keeps_few_notes_and_close_bounds() {
        const STEPS: u64 = 864_000;
        let mut history = History::new();
        let start = history.now();
        for posts in 1..=STEPS {
            history
                .add(Note { tick: start + posts * 100_000_000, sequence: Sequence { posts, arrivals: 0 } });
        }
        assert!(history.notes.capacity() <= 1024);
        for number in (1..=STEPS).step_by(997) {
            let (age, (at_least, at_most)) =
                ((STEPS - number) as f64 / 10.0, history.bounds(number, |it| it.posts));
            assert!(at_least <= age && age <= at_most && at_most - at_least <= 0.11 + age / 19.0, "{number}");
        }
    }
}
