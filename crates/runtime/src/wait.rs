//! Blocking until there is work, by one routine for every transport: spin, yield, then sleep.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use ripstop_engine::Reporter;
use ripstop_os::poller::{Interest, Poller, Signal, Woken, sleep_while, wake_all};
use ripstop_os::process::lock;

use crate::Endpoint;
use crate::parking::Changes;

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
    /// One thread at a time sleeps on the descriptor, since preparing clears it. Odd while one does.
    turn: AtomicU32,
    /// It gets every endpoint and every wake-up of this one.
    outer: Option<Arc<Waiter>>,
}

#[derive(Default)]
struct State {
    raised: bool,
    /// The thread that last prepared to sleep.
    sleeper: Option<ThreadId>,
}

/// Why a wait ended without what it was for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unmet {
    /// The time was up.
    TimedOut,
    /// A signal handler ran while the thread slept.
    Interrupted,
}

impl Waiter {
    /// A waiter with no endpoints.
    pub fn new() -> io::Result<Self> {
        Self::within(None)
    }

    /// The same, for one of several that `outer` stands for. Sleeping on either does not disturb the other.
    pub fn within(outer: Option<Arc<Waiter>>) -> io::Result<Self> {
        let (poller, signal) = (Poller::new()?, Signal::new()?);
        poller.watch(&signal, 0, Interest::Read)?;
        Ok(Waiter { poller, signal, state: Mutex::default(), turn: 0.into(), outer })
    }

    /// Adds an endpoint, until it closes.
    pub fn attach(&self, endpoint: impl AsFd) -> io::Result<()> {
        let mut waiters = std::iter::once(self).chain(self.outer.as_deref());
        waiters.try_for_each(|waiter| waiter.poller.watch(&endpoint, 0, Interest::Read))
    }

    /// Wakes the sleeper, or keeps the next from sleeping if it has already prepared.
    pub fn wake(&self) {
        self.wake_unless(|_| false);
    }

    /// The thread that prepared is awake if it is the one calling.
    fn wake_other_thread(&self) {
        self.wake_unless(|state| state.sleeper == Some(thread::current().id()));
    }

    fn wake_unless(&self, needless: impl Fn(&State) -> bool) {
        for waiter in std::iter::once(self).chain(self.outer.as_deref()) {
            let mut state = lock(&waiter.state);
            if !state.raised && !needless(&state) {
                state.raised = true;
                waiter.signal.raise();
            }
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

    /// Calls `attempt` until it gives a value, or the wait is [`Unmet`]. `attempt` makes progress and reports to
    /// [`pace::polled`](crate::pace::polled). `arm` arms the endpoints, and returns whether sleeping is safe.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
        mut arm: impl FnMut() -> bool,
    ) -> Result<T, Unmet> {
        if let Some(done) = attempt() {
            return Ok(done);
        }
        let start = Instant::now();
        let mut turn = None;
        loop {
            let waited = start.elapsed();
            let left = match timeout {
                Some(timeout) => Some(timeout.checked_sub(waited).ok_or(Unmet::TimedOut)?),
                None => None,
            };
            // Work that does not end the wait, such as serving a peer's reads, is a reason to stay awake.
            if waited >= SPIN && crate::pace::idleness() > 0 {
                if turn.is_some_and(|turn| self.take_turn(turn, left, &mut arm) == Woken::ByHandler) {
                    // That also shows the standby thread that the sleep is over.
                    return attempt().ok_or(Unmet::Interrupted);
                }
                turn = Some(self.turn.load(SeqCst));
            }
            if let Some(done) = attempt() {
                return Ok(done);
            }
        }
    }

    /// Sleeps on the descriptor, or behind the thread that does. If the turn has changed since before
    /// the caller's last attempt, another thread may have done what it waits for, so it must look again.
    fn take_turn(&self, seen: u32, left: Option<Duration>, arm: impl FnOnce() -> bool) -> Woken {
        if seen % 2 == 1 {
            return sleep_while(&self.turn, seen, left);
        }
        if self.turn.compare_exchange(seen, seen + 1, SeqCst, SeqCst).is_err() {
            return Woken::Normally;
        }
        let _turn = Turn(&self.turn);
        self.prepare();
        if arm() { self.poller.sleep(left) } else { Woken::Normally }
    }
}

/// Ends a thread's turn on the descriptor, even if it panics.
struct Turn<'a>(&'a AtomicU32);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, SeqCst);
        wake_all(self.0);
    }
}

/// Who has stopped polling an endpoint, and must be told if anything changes.
pub(crate) enum Sleeper {
    Waiter(Arc<Waiter>),
    /// With the endpoint's token.
    Parked(Arc<Changes>, u64),
}

impl Sleeper {
    pub(crate) fn is(&self, other: &Sleeper) -> bool {
        match (self, other) {
            (Sleeper::Waiter(one), Sleeper::Waiter(other)) => Arc::ptr_eq(one, other),
            (Sleeper::Parked(one, _), Sleeper::Parked(other, _)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }

    /// `reader` is the waiter of the queue that the calling thread is about to read.
    pub(crate) fn wake(&self, reader: Option<&Waiter>) {
        let waiter = match self {
            Sleeper::Waiter(waiter) => Some(waiter),
            Sleeper::Parked(changes, token) => {
                changes.note(*token);
                changes.waiter()
            }
        };
        match (waiter, reader) {
            (Some(waiter), Some(reader)) if std::ptr::eq(reader, &**waiter) => waiter.wake_other_thread(),
            _ => waiter.iter().for_each(|waiter| waiter.wake()),
        }
    }
}

impl<R: Reporter> Endpoint<R> {
    /// Its owner has given the reporter something by itself, which those who sleep on the endpoint must see.
    pub fn note_report(&mut self) {
        self.wake_sleepers(None);
    }
}

impl AsFd for Waiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
