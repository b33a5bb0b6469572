//! The endpoints behind a queue or a counter: reading it makes their progress, and waiting on it sleeps
//! on them all.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{
    AtomicBool,
    Ordering::{Acquire, Release},
};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ripstop_abi::*;
use ripstop_runtime::Waiter;

use crate::call::{Error, Result, complain, invalid, write};
use crate::endpoint::{Core, State};
use crate::guarded::{Guarded, Locking};

pub struct Members {
    /// Most queues have one endpoint, and reach it without a lock on the list. Once it has closed, an
    /// empty shell stays here.
    first: OnceLock<Arc<Core>>,
    others: Guarded<Vec<Arc<Core>>>,
    has_others: AtomicBool,
    wait_obj: u32,
    pub waiter: Option<Arc<Waiter>>,
}

impl Members {
    pub fn new(wait_obj: u32, locking: Locking) -> Result<Self> {
        let waiter = match wait_obj {
            FI_WAIT_NONE | FI_WAIT_YIELD => None,
            FI_WAIT_UNSPEC | FI_WAIT_FD => Some(Arc::new(Waiter::new()?)),
            _ => return Err(complain(FI_ENOSYS, "the wait objects are FI_WAIT_NONE, UNSPEC, FD and YIELD")),
        };
        let (first, has_others) = Default::default();
        Ok(Members { first, others: Guarded::new(Vec::new(), locking), has_others, wait_obj, waiter })
    }

    /// Does nothing for an endpoint that is a member already.
    pub fn add(&self, core: &Arc<Core>) -> Result {
        if let Some(waiter) = &self.waiter {
            let mut attached = Ok(());
            core.if_open(|state| attached = waiter.attach(&state.runtime))?;
            attached?;
        }
        if !Arc::ptr_eq(self.first.get_or_init(|| core.clone()), core) {
            self.change(core, |others| {
                // An endpoint does not know of a counter that has outlived the regions it served.
                others.retain(|other| other.with(|_| Ok(())) != Err(Error(FI_EOPBADSTATE)));
                others.push(core.clone());
            });
        }
        // A thread that is asleep has not armed the newcomer.
        self.wake();
        Ok(())
    }

    pub fn remove(&self, core: &Arc<Core>) {
        self.change(core, |_| {});
    }

    fn change(&self, without: &Arc<Core>, then: impl FnOnce(&mut Vec<Arc<Core>>)) {
        let _ = self.others.with(|others| {
            others.retain(|other| !Arc::ptr_eq(other, without));
            then(others);
            self.has_others.store(!others.is_empty(), Release);
            Ok(())
        });
    }

    /// The first endpoint, if there are no others.
    #[inline(always)]
    pub fn only(&self) -> Option<&Core> {
        if self.has_others.load(Acquire) { None } else { self.first.get().map(|core| &**core) }
    }

    /// Calls `work` for each open endpoint. One that has failed gives the error, once the rest are done.
    #[inline(always)]
    pub fn each(&self, mut work: impl FnMut(&mut State)) -> Result {
        let outcome = match self.first.get() {
            Some(core) => core.if_open(
                #[inline(always)]
                |state| work(state),
            ),
            None => Ok(()),
        };
        if self.has_others.load(Acquire) { self.each_other(&mut work).and(outcome) } else { outcome }
    }

    #[cold]
    fn each_other(&self, work: &mut dyn FnMut(&mut State)) -> Result {
        self.others
            .with(|others| others.iter().map(|core| core.if_open(&mut *work)).fold(Ok(()), Result::and))
    }

    pub fn wake(&self) {
        self.waiter.iter().for_each(|waiter| waiter.wake());
    }

    /// Arms every endpoint, and returns whether all are quiet and `is_idle` holds for each.
    pub fn arm(&self, is_idle: impl Fn(&mut State) -> bool) -> Result<bool> {
        let waiter =
            self.waiter.as_ref().ok_or_else(|| invalid("the object was opened with nothing to wait on"))?;
        let mut quiet = true;
        self.each(|state| quiet = quiet && state.runtime.arm(waiter) && is_idle(state))?;
        Ok(quiet)
    }

    /// `fi_trywait` does this before it arms.
    pub fn prepare(&self) {
        self.waiter.iter().for_each(|waiter| waiter.prepare());
    }

    pub fn can_block(&self) -> bool {
        self.wait_obj != FI_WAIT_NONE
    }

    /// As [`Waiter::wait`]. With no waiter it polls, which yields the core.
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Option<T>,
        arm: impl FnMut() -> bool,
    ) -> Option<T> {
        if let Some(waiter) = &self.waiter {
            return waiter.wait(timeout, attempt, arm);
        }
        let start = Instant::now();
        loop {
            match attempt() {
                None if timeout.is_none_or(|timeout| start.elapsed() < timeout) => {}
                outcome => return outcome,
            }
        }
    }

    /// `fi_control` for any object that can be waited on.
    ///
    /// # Safety
    /// The contract.
    pub unsafe fn control(&self, command: c_int, argument: Opaque) -> Result {
        // SAFETY: the contract.
        unsafe {
            match (command, &self.waiter) {
                (FI_GETWAIT, Some(waiter)) => write(argument.cast(), waiter.as_fd().as_raw_fd()),
                (FI_GETWAIT, None) => Err(Error(FI_ENODATA)),
                (FI_GETWAITOBJ, Some(_)) => write(argument.cast(), FI_WAIT_FD),
                (FI_GETWAITOBJ, None) => write(argument.cast(), self.wait_obj),
                _ => Err(Error(FI_ENOSYS)),
            }
        }
    }
}
