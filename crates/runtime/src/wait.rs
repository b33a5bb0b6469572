//! Blocking until there is work, by one routine for every transport: spin, yield, then sleep.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ripstop_transport::poller::{Interest, Poller, Signal};
use ripstop_transport::process::lock;

/// About what a sleep and a wake-up cost, so that waiting never costs more than twice the best choice.
const SPIN: Duration = Duration::from_micros(50);

/// A descriptor that becomes readable when an endpoint that was armed with it has work.
///
/// To sleep on it: [`Waiter::prepare`], [`Endpoint::arm`](crate::Endpoint::arm) each endpoint, check the
/// condition once more, then poll the descriptor. [`Waiter::wait`] does all that.
pub struct Waiter {
    poller: Poller,
    signal: Signal,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    raised: bool,
    /// The thread that last prepared to sleep.
    sleeper: Option<ThreadId>,
    /// One thread at a time sleeps on the descriptor, since preparing clears it. Odd while one does.
    turn: u64,
}

impl Waiter {
    /// A waiter with no endpoints.
    pub fn new() -> io::Result<Self> {
        let (poller, signal) = (Poller::new()?, Signal::new()?);
        poller.watch(&signal, 0, Interest::Read)?;
        Ok(Waiter { poller, signal, state: Mutex::default(), changed: Condvar::new() })
    }

    /// Adds an endpoint, until it closes.
    pub fn attach(&self, endpoint: impl AsFd) -> io::Result<()> {
        self.poller.watch(endpoint, 0, Interest::Read)
    }

    /// Wakes the sleeper, or keeps the next from sleeping if it has already prepared.
    pub fn wake(&self) {
        self.wake_unless(|_| false);
    }

    /// The thread that prepared is awake if it is the one calling.
    pub(crate) fn wake_other_thread(&self) {
        self.wake_unless(|state| state.sleeper == Some(thread::current().id()));
    }

    fn wake_unless(&self, needless: impl FnOnce(&State) -> bool) {
        let mut state = lock(&self.state);
        if !state.raised && !needless(&state) {
            state.raised = true;
            self.signal.raise();
        }
    }

    /// Forgets earlier wake-ups.
    pub fn prepare(&self) {
        let mut state = lock(&self.state);
        state.sleeper = Some(thread::current().id());
        if std::mem::take(&mut state.raised) {
            self.signal.clear();
        }
    }

    /// Sleeps for a while, or until [`Waiter::wake`], whatever the endpoints do.
    pub fn nap(&self, time: Duration) {
        self.signal.sleep(Some(time));
    }

    /// Sleeps until the descriptor is readable or the time is up.
    pub fn sleep(&self, limit: Option<Duration>) {
        self.poller.sleep(limit);
    }

    /// Calls `attempt` until it gives a value or the time is up. `attempt` makes progress and reports to
    /// [`pace::polled`](crate::pace::polled). `arm` arms the endpoints, and returns whether sleeping is safe.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
        mut arm: impl FnMut() -> bool,
    ) -> Option<T> {
        if let done @ Some(_) = attempt() {
            return done;
        }
        let start = Instant::now();
        let mut turn = None;
        loop {
            let waited = start.elapsed();
            let left = match timeout {
                Some(timeout) => Some(timeout.checked_sub(waited)?),
                None => None,
            };
            // Work that does not end the wait, such as serving a peer's reads, is a reason to stay awake.
            if waited >= SPIN && crate::pace::idleness() > 0 {
                if let Some(turn) = turn {
                    self.take_turn(turn, left, &mut arm);
                }
                turn = Some(lock(&self.state).turn);
            }
            if let done @ Some(_) = attempt() {
                return done;
            }
        }
    }

    /// Sleeps on the descriptor, or behind the thread that does. If the turn has changed since before
    /// the caller's last attempt, another thread may have done what it waits for, so it must look again.
    fn take_turn(&self, seen: u64, left: Option<Duration>, arm: impl FnOnce() -> bool) {
        let advance = |state: &mut State| {
            state.turn += 1;
            self.changed.notify_all();
        };
        let mut state = lock(&self.state);
        if state.turn != seen {
            return;
        }
        if seen % 2 == 1 {
            let patience = left.unwrap_or(Duration::from_secs(3600));
            drop(self.changed.wait_timeout(state, patience).unwrap_or_else(PoisonError::into_inner));
            return;
        }
        advance(&mut state);
        drop(state);
        self.prepare();
        if arm() {
            self.sleep(left);
        }
        advance(&mut lock(&self.state));
    }
}

impl AsFd for Waiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
