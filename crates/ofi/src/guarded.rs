//! State that is locked only if the domain's threading level needs it.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::time::{Duration, Instant};

use ripstop_abi::FI_EOTHER;
use ripstop_runtime::lock;
use rustix::thread::{MembarrierCommand, membarrier};

use crate::call::{Error, Result};

/// Who keeps two threads out of one object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    Ours,
    /// `FI_THREAD_DOMAIN` with no thread of ours: by the contract, no two calls overlap.
    Callers,
}

pub struct Guarded<T> {
    locking: Locking,
    /// With `Ours` every use holds it, and a panic poisons it. With `Callers` only an intruder does.
    mutex: Mutex<()>,
    /// With `Ours` it is always set. With `Callers` it is set during each use, and found set it means that
    /// a panic has left the state half-changed.
    entered: AtomicBool,
    /// An intruder has the state, or waits for it.
    wanted: AtomicBool,
    state: UnsafeCell<T>,
}

// SAFETY: the mutex, or the caller and the two flags, let one thread at a time reach the state.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub fn new(state: T, locking: Locking) -> Self {
        let (mutex, wanted) = Default::default();
        Guarded { locking, mutex, entered: (locking == Locking::Ours).into(), wanted, state: state.into() }
    }

    #[inline(always)]
    pub fn with<U>(&self, work: impl FnOnce(&mut T) -> Result<U>) -> Result<U> {
        let held = if self.entered.load(Relaxed) {
            std::hint::cold_path();
            let held = (self.locking == Locking::Ours).then(|| self.mutex.lock().ok());
            Some(held.flatten().ok_or_else(failed)?)
        } else {
            if !self.enter() {
                self.give_way();
            }
            None
        };
        // SAFETY: no other thread is here, and the mutex or `entered` shows that this one is not here already.
        let outcome = work(unsafe { &mut *self.state.get() });
        match held {
            Some(held) => drop(held),
            None => self.entered.store(false, Release),
        }
        outcome
    }

    /// Gives `None` unless the state can be had with no lock and no wait.
    #[inline(always)]
    pub fn if_unlocked<U>(&self, work: impl FnOnce(&mut T) -> Option<U>) -> Option<U> {
        if self.entered.load(Relaxed) || !self.enter() {
            return None;
        }
        // SAFETY: the caller keeps its other threads out and `enter` an intruder, and `entered` shows that
        // this thread is not here already.
        let outcome = work(unsafe { &mut *self.state.get() });
        self.entered.store(false, Release);
        outcome
    }

    /// Sets `entered`, unless there is an intruder.
    #[inline(always)]
    fn enter(&self) -> bool {
        // Each side sets its flag and then reads the other's. The intruder pays for both fences.
        self.entered.store(true, Relaxed);
        compiler_fence(SeqCst);
        if self.wanted.load(Acquire) {
            std::hint::cold_path();
            self.entered.store(false, Release);
            return false;
        }
        true
    }

    /// Enters behind an intruder. The next one takes the mutex after us, and so sees `entered`.
    #[cold]
    fn give_way(&self) {
        let _held = lock(&self.mutex);
        self.entered.store(true, Relaxed);
    }

    /// Reaches the state between two uses, from a thread that the caller's serialisation does not cover.
    /// It gives up at the deadline, and on a state that has failed.
    pub fn intrude<U>(&self, deadline: Instant, look: impl FnOnce(&mut T) -> U) -> Option<U> {
        let _held = until(deadline, || self.mutex.try_lock().ok())?;
        self.wanted.store(true, Relaxed);
        let alone = self.locking == Locking::Ours
            || fence_every_thread()
                && until(deadline, || (!self.entered.load(Acquire)).then_some(())).is_some();
        // SAFETY: with `Ours` the mutex suffices. With `Callers` no use was under way after the fence, and
        // any later one sees `wanted` and waits for the mutex.
        let look = AssertUnwindSafe(|| look(unsafe { &mut *self.state.get() }));
        // A fault in looking is no reason for the endpoint to fail.
        let outcome = alone.then(|| catch_unwind(look).ok()).flatten();
        self.wanted.store(false, Release);
        outcome
    }

    /// Takes the state even after a panic, so that a failed object can still be closed.
    pub fn salvage(&self) -> T
    where
        T: Default,
    {
        let _held = lock(&self.mutex);
        self.mutex.clear_poison();
        self.entered.store(self.locking == Locking::Ours, Relaxed);
        // SAFETY: no other thread is here, and objects are not closed from within `with`.
        std::mem::take(unsafe { &mut *self.state.get() })
    }
}

/// Has every running thread of the process pass a full memory fence.
fn fence_every_thread() -> bool {
    use MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
    membarrier(RegisterPrivateExpedited).and_then(|()| membarrier(PrivateExpedited)).is_ok()
}

fn until<U>(deadline: Instant, attempt: impl Fn() -> Option<U>) -> Option<U> {
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_micros(20)),
            outcome => return outcome,
        }
    }
}

#[cold]
fn failed() -> Error {
    log::error!("an endpoint has failed, or two threads used it at once under FI_THREAD_DOMAIN");
    Error(FI_EOTHER)
}
