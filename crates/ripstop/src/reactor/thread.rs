//! The endpoint's thread, which makes progress when no future does.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use ripstop_runtime::pace;

use super::Reactor;

/// While the program polls for itself the thread only gets in its way, so it looks in this often.
const STAND_ASIDE: Duration = Duration::from_millis(1);

/// How long it polls after work that woke nobody, such as a peer's read, since more is likely.
const SPIN: Duration = Duration::from_micros(50);

impl Reactor {
    pub(super) fn run(&self) {
        let mut busy_until = Instant::now();
        loop {
            self.waiter.prepare();
            if self.attended.swap(false, SeqCst) {
                self.waiter.nap(STAND_ASIDE);
                continue;
            }
            let (mut state, now) = (self.lock(), Instant::now());
            if state.closed {
                return;
            }
            state.asleep = false;
            let Some(moved) = self.take_turn(&mut state, Some(&self.waiter)) else {
                drop(state);
                std::thread::yield_now();
                continue;
            };
            state.expire(now);
            if moved {
                // A task that has been woken needs the core more than this thread does.
                busy_until = if state.wakers.is_empty() { now + SPIN } else { now };
            }
            // Every post would wake a sleeper, though one that ends at once leaves it nothing to do.
            let posting = std::mem::take(&mut state.posted) && !state.lead.is_anybody_waiting();
            if moved || now < busy_until {
                drop(state);
                pace::polled(moved);
            } else if posting {
                drop(state);
                self.waiter.nap(STAND_ASIDE);
            } else if !self.attended.load(SeqCst) && state.buffers.arm(&self.waiter) {
                state.lead.depose();
                state.asleep = true;
                let limit = state.deadlines.alarm.map(|alarm| alarm.saturating_duration_since(now));
                drop(state);
                self.waiter.sleep(limit);
            } else {
                // Arming writes what it can, which may end a send.
                state.settle();
            }
        }
    }
}
