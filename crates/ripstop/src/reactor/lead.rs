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

/// How long it polls in vain before other tasks run again. A way round the executor takes as long as several polls.
const SPIN: Duration = Duration::from_nanos(400);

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

/// What a future does after a poll that has not ended its wait.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Sleep,
    Poll,
    /// It polls again when other threads have had the lock.
    GiveWay,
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
        let (next, vain_polls) = if leads { self.lead(&mut state, id) } else { (Next::Sleep, 0) };
        if state.is_ready(id) {
            if urgent {
                state.pass_lead();
            }
            if leads {
                pace::polled(true);
            }
            return Poll::Ready(state);
        }
        // A future that wakes itself leaves no waker, whose clone and wake-up would delay its ending.
        let slot = state.slot(id);
        if next == Next::Sleep && !slot.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker())) {
            let old = slot.waker.replace(context.waker().clone());
            state.wakers.extend(old);
        }
        drop(state);
        match next {
            Next::Sleep => return Poll::Pending,
            Next::Poll if vain_polls == 0 => pace::polled(true),
            Next::Poll => (0..vain_polls).for_each(|_| pace::polled(false)),
            Next::GiveWay => std::thread::yield_now(),
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Polls the transports for the leader. Unless its slot is then ready, returns what it should do next, and how
    /// many polls it made if they were all in vain.
    #[inline]
    fn lead(&self, state: &mut State, id: Id) -> (Next, u32) {
        self.attended.store(true, Relaxed);
        let (mut began, mut polls) = (None, 0);
        loop {
            let Some(moved) = self.take_turn(state, None) else { return (Next::GiveWay, 0) };
            if state.is_ready(id) {
                // The thread stands aside, and a leader that never has to wait would not look at the clock.
                if state.lead.round.is_multiple_of(64) {
                    state.expire(Instant::now());
                }
                return (Next::Sleep, 0);
            }
            let now = Instant::now();
            state.expire(now);
            let Some(leader) = &mut state.lead.leader else { return (Next::Sleep, 0) };
            if moved {
                leader.idle_since = None;
                return (Next::Poll, 0);
            }
            polls += 1;
            // Other tasks may have work for the peer, so they run once before the leader spins.
            let Some(idle_since) = leader.idle_since else {
                leader.idle_since = Some(now);
                return (Next::Poll, polls);
            };
            if now - idle_since >= PATIENCE {
                state.lead.leader = None;
                self.attended.store(false, SeqCst);
                state.rouse_thread = true;
                return (Next::Sleep, 0);
            }
            if now - *began.get_or_insert(now) >= SPIN
                || !state.wakers.is_empty()
                || self.is_lock_wanted(state)
            {
                return (Next::Poll, polls);
            }
        }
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
