//! Ending the slots whose deadlines have passed.
//!
//! Most deadlines are far off and never come, so setting one only notes it in its slot. A scan of the slots
//! finds those before a horizon, and only these are kept in order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use super::State;
use crate::buffer_table::Id;

/// How far a scan looks ahead, and so the least time between two.
const HORIZON: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Deadlines {
    /// No slot's deadline is before this.
    pub alarm: Option<Instant>,
    /// Every deadline before this is in `near`, where it stays even if its slot has ended.
    horizon: Option<Instant>,
    near: BinaryHeap<Reverse<(Instant, Id)>>,
    /// No deadline that is not in `near` is before this.
    far: Option<Instant>,
}

impl Deadlines {
    #[inline]
    fn note(&mut self, id: Id, deadline: Instant) {
        if self.horizon.is_some_and(|horizon| deadline < horizon) {
            self.near.push(Reverse((deadline, id)));
        } else if self.far.is_none_or(|far| deadline < far) {
            self.far = Some(deadline);
        }
    }
}

impl State {
    #[inline]
    pub fn set_deadline(&mut self, id: Id, deadline: Instant) {
        if self.is_ready(id) {
            return;
        }
        self.slot(id).deadline = Some(deadline);
        self.deadlines.note(id, deadline);
        if self.deadlines.alarm.is_none_or(|alarm| deadline < alarm) {
            self.deadlines.alarm = Some(deadline);
            self.rouse_thread |= self.asleep;
        }
    }

    #[inline]
    pub(super) fn expire(&mut self, now: Instant) {
        if self.deadlines.alarm.is_some_and(|alarm| alarm <= now) {
            self.end_overdue(now);
        }
    }

    #[cold]
    fn end_overdue(&mut self, now: Instant) {
        if self.deadlines.far.is_some_and(|far| far <= now) {
            self.deadlines = Deadlines { horizon: Some(now + HORIZON), ..Deadlines::default() };
            for id in 0..self.buffers.id_limit() {
                self.slot(id).deadline.into_iter().for_each(|deadline| self.deadlines.note(id, deadline));
            }
        }
        while let Some(&Reverse((deadline, id))) = self.deadlines.near.peek() {
            let is_set = self.slot(id).deadline == Some(deadline);
            if is_set && deadline > now {
                break;
            }
            self.deadlines.near.pop();
            if is_set {
                self.slot(id).timed_out = true;
                self.cancel(id);
            }
        }
        let near = self.deadlines.near.peek().map(|&Reverse((deadline, _))| deadline);
        self.deadlines.alarm = near.into_iter().chain(self.deadlines.far).min();
    }
}
