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
use ripstop_runtime::{Unmet, Waiter};

use crate::call::{Error, Result, complain, invalid, non_null, write};
use crate::completion::rotation::{Polled, Rotation, isolated};
use crate::endpoint::{Core, State};
use crate::guarded::{Guarded, Locking};

pub struct Members {
    /// Most queues have one endpoint, and reach it without a lock on the rotation. Once it has closed, an
    /// empty shell stays here.
    first: OnceLock<Arc<Core>>,
    /// The rotation has that one and no other.
    has_only_first: AtomicBool,
    rotation: Guarded<Rotation>,
    pub wait_obj: u32,
    pub waiter: Option<Arc<Waiter>>,
}

impl Members {
    pub fn new(wait_obj: u32, locking: Locking) -> Result<Self> {
        Self::within(None, wait_obj, locking)
    }

    /// As [`Waiter::within`].
    pub fn within(outer: Option<Arc<Waiter>>, wait_obj: u32, locking: Locking) -> Result<Self> {
        let waiter = match wait_obj {
            FI_WAIT_NONE | FI_WAIT_YIELD => None,
            FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_POLLFD => Some(Arc::new(Waiter::within(outer)?)),
            _ => {
                return Err(complain(
                    FI_ENOSYS,
                    "the wait objects are FI_WAIT_NONE, UNSPEC, SET, FD, POLLFD and YIELD",
                ));
            }
        };
        let (first, has_only_first) = Default::default();
        Ok(Members {
            first,
            has_only_first,
            rotation: Guarded::new(Rotation::default(), locking),
            wait_obj,
            waiter,
        })
    }

    /// Does nothing for an endpoint that is a member already.
    pub fn add(&self, core: &Arc<Core>) -> Result {
        if let Some(waiter) = &self.waiter {
            let mut attached = Ok(());
            core.if_open(|state| attached = waiter.attach(&state.runtime))?;
            attached?;
        }
        self.first.get_or_init(|| core.clone());
        self.change(|rotation| rotation.add(core))?;
        // A thread that is asleep has not armed the newcomer.
        self.wake();
        Ok(())
    }

    /// Has this make the progress of another's endpoints too.
    pub fn add_those_of(&self, other: &Members) -> Result {
        other.rotation.with(|rotation| Ok(rotation.cores()))?.iter().try_for_each(|core| self.add(core))
    }

    pub fn remove(&self, core: &Arc<Core>) {
        // If the rotation cannot be had, it keeps an empty shell, which does no harm.
        let _ = self.change(|rotation| {
            rotation.remove(core);
            Ok(())
        });
    }

    fn change(&self, change: impl FnOnce(&mut Rotation) -> Result) -> Result {
        self.rotation.with(|rotation| {
            change(rotation)?;
            self.has_only_first
                .store(self.first.get().is_some_and(|first| rotation.has_only(first)), Release);
            Ok(())
        })
    }

    /// The first endpoint, if there are no others.
    #[inline(always)]
    pub fn only(&self) -> Option<&Core> {
        if self.has_only_first.load(Acquire) { self.first.get().map(|core| &**core) } else { None }
    }

    /// As [`Rotation::poll`].
    #[inline(always)]
    pub fn each(
        &self,
        mut work: impl FnMut(&mut State) -> Polled,
        is_idle: impl Fn(&mut State) -> bool,
    ) -> Result {
        match self.only() {
            Some(only) => isolated(
                only,
                #[inline(always)]
                |state| _ = work(state),
            ),
            None => self.each_in_turn(work, is_idle),
        }
    }

    #[inline(never)]
    fn each_in_turn(
        &self,
        work: impl FnMut(&mut State) -> Polled,
        is_idle: impl Fn(&mut State) -> bool,
    ) -> Result {
        self.rotation.with(
            #[inline(always)]
            |rotation| rotation.poll(&self.waiter, work, is_idle),
        )
    }

    /// Makes progress for an object that keeps nothing in its endpoints, and returns whether anything moved.
    pub fn progress(&self) -> (bool, Result) {
        let mut any_moved = false;
        let poll = |state: &mut State| {
            let moved = state.poll(self.waiter.as_deref());
            any_moved |= moved;
            if moved { Polled::Served } else { Polled::Idle }
        };
        let healthy = self.each(poll, |_| true);
        (any_moved, healthy)
    }

    pub fn wake(&self) {
        self.waiter.iter().for_each(|waiter| waiter.wake());
    }

    /// Arms every endpoint, and returns whether all are quiet and `is_idle` holds for each.
    pub fn arm(&self, is_idle: impl Fn(&mut State) -> bool) -> Result<bool> {
        let waiter =
            self.waiter.as_ref().ok_or_else(|| invalid("the object was opened with nothing to wait on"))?;
        let mut quiet = true;
        let arm = |state: &mut State| quiet = quiet && state.runtime.arm(waiter) && is_idle(state);
        match self.only() {
            Some(only) => isolated(only, arm),
            None => self.rotation.with(|rotation| rotation.arm(arm)),
        }?;
        Ok(quiet)
    }

    /// `fi_trywait` does this before it arms.
    pub fn prepare(&self) {
        self.waiter.iter().for_each(|waiter| waiter.prepare());
    }

    pub fn can_block(&self) -> bool {
        self.wait_obj != FI_WAIT_NONE
    }

    /// As [`Waiter::wait`], with `late` as the error when the time is up. With no waiter it polls, which
    /// yields the core, and no signal ends that, as in libfabric.
    pub fn wait<T>(
        &self,
        (timeout, late): (Option<Duration>, Error),
        mut attempt: impl FnMut() -> Option<Result<T>>,
        arm: impl FnMut() -> bool,
    ) -> Result<T> {
        if let Some(waiter) = &self.waiter {
            return waiter.wait(timeout, attempt, arm).map_err(|unmet| match unmet {
                Unmet::TimedOut => late,
                Unmet::Interrupted => Error(libc::EINTR),
            })?;
        }
        let start = Instant::now();
        loop {
            match attempt() {
                None if timeout.is_none_or(|timeout| start.elapsed() < timeout) => {}
                outcome => return outcome.ok_or(late)?,
            }
        }
    }

    /// `fi_control` for any object that can be waited on.
    ///
    /// # Safety
    /// `argument` is null, or a place for what the command returns.
    pub unsafe fn control(&self, command: c_int, argument: Opaque) -> Result {
        // SAFETY: our caller promises that the argument is a place for what the command returns.
        unsafe {
            match (command, &self.waiter) {
                (FI_GETWAIT, Some(waiter)) if self.wait_obj == FI_WAIT_POLLFD => {
                    let list = &mut *non_null(argument.cast::<fi_wait_pollfd>())?;
                    // The one descriptor never changes.
                    list.change_index = 1;
                    if std::mem::replace(&mut list.nfds, 1) == 0 {
                        return Err(Error(FI_ETOOSMALL));
                    }
                    let fd = waiter.as_fd().as_raw_fd();
                    write(list.fd.cast(), libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
                }
                (FI_GETWAIT, Some(waiter)) => write(argument.cast(), waiter.as_fd().as_raw_fd()),
                (FI_GETWAIT, None) => Err(Error(FI_ENODATA)),
                (FI_GETWAITOBJ, _) if self.wait_obj == FI_WAIT_UNSPEC => write(argument.cast(), FI_WAIT_FD),
                (FI_GETWAITOBJ, _) => write(argument.cast(), self.wait_obj),
                _ => Err(Error(FI_ENOSYS)),
            }
        }
    }
}
