//! Who makes progress while futures wait.
//!
//! Sleeping and being woken costs a hundred times what a message does. So one waiting future, the *leader*,
//! polls the transports each time that it is polled, and asks its executor to poll it again; other tasks
//! run in between. When it ends it passes the lead on. When nothing has moved for a while it hands over to
//! the endpoint's thread, which sleeps until there is work.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ripstop_runtime::pace;

use super::{Locked, Reactor, State};
use crate::buffer_table::Id;

/// How long a leader polls in vain: a few times the cost of the two wake-ups that it would save.
const PATIENCE: Duration = Duration::from_micros(150);

/// How many of the latest waiters are considered for the lead.
const CANDIDATES: usize = 4;

thread_local! {
    static BYSTANDER: Cell<bool> = const { Cell::new(false) };
}

/// For a background thread, whose futures are not worth a core.
pub(crate) fn never_poll_on_this_thread() {
    BYSTANDER.set(true);
}

/// Tells live threads apart, more cheaply than their ids do.
fn this_thread() -> usize {
    BYSTANDER.with(|cell| std::ptr::from_ref(cell).addr())
}

#[derive(Default)]
pub(super) struct Lead {
    leader: Option<Leader>,
    /// Every waiting future that could lead.
    seats: Vec<Seat>,
    /// Counts the leaders' polls.
    round: u64,
}

struct Leader {
    id: Id,
    thread: usize,
    /// Since when it has polled in vain.
    idle_since: Option<Instant>,
}

struct Seat {
    id: Id,
    /// Where and when its future was last polled.
    thread: usize,
    round: u64,
    /// A future on another thread took the lead from it, and so gives it back.
    displaced: bool,
}

impl Lead {
    fn is_led_by(&self, id: Id) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.id == id)
    }

    pub(super) fn has_leader(&self) -> bool {
        self.leader.is_some()
    }

    pub(super) fn is_anybody_waiting(&self) -> bool {
        !self.seats.is_empty()
    }

    pub(super) fn depose(&mut self) {
        self.leader = None;
    }
}

impl Reactor {
    /// Waits for a slot, and returns with the lock held once it is ready. Only an `urgent` slot may lead.
    #[inline]
    pub fn poll(&self, id: Id, urgent: bool, context: &mut Context<'_>) -> Poll<Locked<'_>> {
        self.poll_locked(self.lock(), id, urgent, context)
    }

    /// The same, for a caller that holds the lock.
    #[inline]
    pub fn poll_locked<'a>(
        &self,
        mut state: Locked<'a>,
        id: Id,
        urgent: bool,
        context: &mut Context<'_>,
    ) -> Poll<Locked<'a>> {
        let leads = !state.is_ready(id) && urgent && !BYSTANDER.get() && state.seat(id);
        let mut turn = Some(false);
        if leads {
            self.attended.store(true, Relaxed);
            turn = self.take_turn(&mut state, None);
            // The thread stands aside, and a leader that never has to wait would not look at the clock.
            if state.lead.round.is_multiple_of(64) {
                state.expire(Instant::now());
            }
        }
        let again = leads && !state.is_ready(id) && self.carry_on(&mut state, turn != Some(false));
        if state.is_ready(id) {
            if urgent {
                state.pass_lead();
            }
            if leads {
                pace::polled(true);
            }
            return Poll::Ready(state);
        }
        let slot = state.slot(id);
        if !slot.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            let old = slot.waker.replace(context.waker().clone());
            state.wakers.extend(old);
        }
        drop(state);
        if again {
            turn.map_or_else(std::thread::yield_now, pace::polled);
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }

    /// After a poll that did not end the leader's wait: whether it should poll again.
    fn carry_on(&self, state: &mut State, moved: bool) -> bool {
        let now = Instant::now();
        state.expire(now);
        let Some(leader) = &mut state.lead.leader else { return false };
        leader.idle_since = leader.idle_since.filter(|_| !moved);
        if now - *leader.idle_since.get_or_insert(now) < PATIENCE {
            return true;
        }
        state.lead.leader = None;
        self.attended.store(false, SeqCst);
        state.rouse_thread = true;
        false
    }
}

impl State {
    /// Counts a slot among the waiting, and returns whether it leads.
    #[inline]
    fn seat(&mut self, id: Id) -> bool {
        let (lead, thread) = (&mut self.lead, this_thread());
        let seat = Seat { id, thread, round: lead.round, displaced: false };
        // A leader that has not polled since this future last did is not being polled itself.
        let neglected = match self.buffers.note(id).seat {
            Some(index) => std::mem::replace(&mut lead.seats[index], seat).round == lead.round,
            None => {
                self.buffers.note(id).seat = Some(lead.seats.len());
                lead.seats.push(seat);
                false
            }
        };
        match &mut lead.leader {
            Some(leader) if leader.id == id => leader.thread = thread,
            Some(leader) if leader.thread == thread && !neglected => return false,
            _ => {
                let old = lead.leader.replace(Leader { id, thread, idle_since: None });
                if let Some(index) = old.and_then(|old| self.buffers.note(old.id).seat) {
                    lead.seats[index].displaced = lead.seats[index].thread != thread;
                }
            }
        }
        lead.round += 1;
        true
    }

    #[inline]
    pub(super) fn unseat(&mut self, id: Id) {
        let Some(index) = self.slot(id).seat.take() else { return };
        self.lead.seats.swap_remove(index);
        if let Some(moved) = self.lead.seats.get(index) {
            self.buffers.note(moved.id).seat = Some(index);
        }
        if self.lead.is_led_by(id) {
            self.lead.leader = None;
        }
    }

    /// If nobody leads, wakes a waiter to do so. One that sleeps on another thread is left asleep, since
    /// this thread is likely to be back sooner.
    #[inline]
    pub(super) fn pass_lead(&mut self) {
        if self.lead.leader.is_some() || self.lead.seats.is_empty() {
            return;
        }
        let here = this_thread();
        let mut latest = self.lead.seats.iter().rev().take(CANDIDATES);
        if let Some(&Seat { id, thread, .. }) = latest.find(|seat| seat.thread == here || seat.displaced) {
            self.lead.leader = Some(Leader { id, thread, idle_since: None });
            self.wakers.extend(self.buffers.note(id).waker.take());
        }
    }
}
