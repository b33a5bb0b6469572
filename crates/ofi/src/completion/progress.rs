//! Automatic progress: a thread for each domain that has it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use ripstop_abi::FI_WAIT_FD;
use ripstop_runtime::{Birth, pace, spawn};

use crate::call::Result;
use crate::completion::members::Members;
use crate::completion::rotation::Polled;
use crate::endpoint::State;
use crate::guarded::Locking;

/// While the program polls for itself the thread only gets in its way, so it looks in this often.
const STAND_ASIDE: Duration = Duration::from_millis(1);
const POLLS_PER_STAND_IN: u32 = 8;

pub struct ProgressThread {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    birth: Birth,
}

struct Shared {
    members: Members,
    stop: AtomicBool,
}

impl ProgressThread {
    pub fn start() -> Result<Self> {
        let shared =
            Arc::new(Shared { members: Members::new(FI_WAIT_FD, Locking::Always)?, stop: false.into() });
        let own = shared.clone();
        Ok(ProgressThread {
            thread: Some(spawn("ripstop-progress", move || own.run())?),
            shared,
            birth: Birth::here(),
        })
    }

    pub fn members(&self) -> &Members {
        &self.shared.members
    }

    /// For a poll of the program's that has found nothing. The thread stands aside for such polls, so now and then one
    /// does its work, for the endpoints that the program does not poll. Returns whether anything moved.
    #[inline(never)]
    pub fn stand_in(&self) -> bool {
        thread_local!(static POLLS: Cell<u32> = const { Cell::new(0) });
        POLLS.set((POLLS.get() + 1) % POLLS_PER_STAND_IN);
        let (members, is_due) = (self.members(), POLLS.get() == 0);
        let mut moved = false;
        if is_due && members.only().is_none() && !self.birth.is_inherited() {
            let poll = |state: &mut State| {
                let own_moved = state.runtime.progress(None);
                moved |= own_moved;
                Polled::busy_if(own_moved)
            };
            let _ = members.each(poll, |_| true);
        }
        moved
    }
}

impl Shared {
    fn run(&self) {
        let waiter = self.members.waiter.as_deref().expect("made with one");
        let until_the_program_polls = || {
            let (mut moved, mut polled) = (false, false);
            let poll = |state: &mut State| {
                let (own_polled, own_moved) =
                    (std::mem::take(&mut state.polled), state.runtime.progress(Some(waiter)));
                (polled, moved) = (polled || own_polled, moved || own_moved);
                Polled::busy_if(own_polled || own_moved)
            };
            // An endpoint that has failed tells the program so at its next call. The others go on.
            let _ = self.members.each(poll, |_| true);
            pace::polled(moved);
            (polled || self.stop.load(SeqCst)).then_some(())
        };
        let arm = || {
            let quiet = self.members.arm(|_| true);
            if quiet.is_err() {
                // The descriptor of an endpoint that has failed may stay readable, so it cannot be slept on.
                waiter.nap(STAND_ASIDE);
            }
            quiet == Ok(true) && !self.stop.load(SeqCst)
        };
        loop {
            let _ = waiter.wait(None, until_the_program_polls, arm);
            waiter.prepare();
            if self.stop.load(SeqCst) {
                return;
            }
            waiter.nap(STAND_ASIDE);
        }
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.birth.is_inherited() => {
                self.shared.stop.store(true, SeqCst);
                self.shared.members.wake();
                let _ = thread.join();
            }
            // A forked child has the handle, but not the thread.
            thread => std::mem::forget(thread),
        }
    }
}
