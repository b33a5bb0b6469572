//! Endpoints that are left unpolled until they have news, so that idle ones cost their poller nothing.
//!
//! A parked endpoint is armed as for a sleep. What comes from a peer then makes its descriptor readable, and
//! what this process does to it is noted here by the call that does it.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ripstop_engine::Reporter;
use ripstop_os::poller::{EVENTS_MAX, Interest, Poller, coarse_tick};

use crate::wait::Sleeper;
use crate::{Endpoint, Waiter, lock, pace};

/// The descriptors are looked at once in this many polls, and whenever the coarse clock has ticked.
const POLLS_PER_LOOK: u32 = 16;

/// A set of parked endpoints, each known by a token of the caller's choice.
pub struct Parking {
    /// Not the waiter's own, nor inside it, since the kernel limits how deeply pollers nest.
    poller: Poller,
    changes: Arc<Changes>,
    polls: u32,
    tick: u64,
}

/// The parked endpoints that calls in this process have changed.
pub(crate) struct Changes {
    tokens: Mutex<Vec<u64>>,
    any: AtomicBool,
    waiter: Option<Arc<Waiter>>,
}

impl Changes {
    pub(crate) fn note(&self, token: u64) {
        lock(&self.tokens).push(token);
        self.any.store(true, SeqCst);
    }

    pub(crate) fn waiter(&self) -> Option<&Arc<Waiter>> {
        self.waiter.as_ref()
    }
}

impl Parking {
    /// A parked endpoint counts as armed with `waiter`, to which it must be attached.
    pub fn new(waiter: Option<Arc<Waiter>>) -> io::Result<Self> {
        let changes = Arc::new(Changes { tokens: Mutex::default(), any: false.into(), waiter });
        Ok(Parking { poller: Poller::new()?, changes, polls: 0, tick: 0 })
    }

    /// Returns `false` if the endpoint must still be polled.
    pub fn park<R: Reporter>(&self, endpoint: &mut Endpoint<R>, token: u64) -> bool {
        endpoint.arm_for(Sleeper::Parked(self.changes.clone(), token), None)
            && self.poller.watch(&*endpoint, token, Interest::Read).is_ok()
    }

    /// For an endpoint that is polled again. Closing one does this too.
    pub fn unpark<R: Reporter>(&self, endpoint: &Endpoint<R>) {
        self.poller.forget(endpoint);
    }

    /// Once for each poll: fills `tokens` with those that have news. Some may no longer be parked.
    #[inline]
    pub fn news(&mut self, tokens: &mut Vec<u64>) {
        tokens.clear();
        self.polls += 1;
        let tick = coarse_tick();
        if self.polls >= POLLS_PER_LOOK || tick != self.tick {
            pace::spend(pace::SYSTEM_CALL);
            self.poller.ready(tokens);
            (self.polls, self.tick) = (if tokens.len() == EVENTS_MAX { POLLS_PER_LOOK } else { 0 }, tick);
        }
        self.take_changes(tokens);
    }

    /// Before a sleep: fills `tokens` with those that have news which would not end it.
    pub fn news_before_sleep(&mut self, tokens: &mut Vec<u64>) {
        tokens.clear();
        self.polls = POLLS_PER_LOOK;
        self.take_changes(tokens);
    }

    #[inline]
    fn take_changes(&self, tokens: &mut Vec<u64>) {
        if self.changes.any.load(SeqCst) {
            self.changes.any.store(false, SeqCst);
            tokens.append(&mut lock(&self.changes.tokens));
        }
    }
}
