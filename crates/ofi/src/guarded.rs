//! State that is locked only if the domain's threading level needs it.

use std::cell::UnsafeCell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ripstop_abi::FI_EOTHER;
use ripstop_runtime::lock;

use crate::call::{Error, Result};

/// Who keeps two threads out of one object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    Ours,
    /// `FI_THREAD_DOMAIN` with no thread of ours: by the contract, no two calls overlap.
    Callers,
}

pub struct Guarded<T> {
    mutex: Option<Mutex<()>>,
    /// Set during each use. Found set, it means that a panic has left the state half-changed.
    entered: AtomicBool,
    state: UnsafeCell<T>,
}

// SAFETY: the mutex or the caller lets one thread at a time reach the state.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub fn new(state: T, locking: Locking) -> Self {
        Guarded {
            mutex: (locking == Locking::Ours).then(Mutex::default),
            entered: false.into(),
            state: state.into(),
        }
    }

    #[inline(always)]
    pub fn with<U>(&self, work: impl FnOnce(&mut T) -> Result<U>) -> Result<U> {
        let _held = self.mutex.as_ref().map(|mutex| {
            std::hint::cold_path();
            lock(mutex)
        });
        if self.entered.load(Relaxed) {
            return Err(failed());
        }
        // SAFETY: no other thread is here, and `entered` shows that this one is not here already.
        unsafe { self.enter(work) }
    }

    /// Gives `None` unless the state can be had with no lock.
    #[inline(always)]
    pub fn if_unlocked<U>(&self, work: impl FnOnce(&mut T) -> Option<U>) -> Option<U> {
        if self.mutex.is_some() || self.entered.load(Relaxed) {
            return None;
        }
        // SAFETY: the caller keeps other threads out, and `entered` shows that this one is not here already.
        unsafe { self.enter(work) }
    }

    /// # Safety
    /// Nothing else is using the state.
    #[inline(always)]
    unsafe fn enter<U>(&self, work: impl FnOnce(&mut T) -> U) -> U {
        self.entered.store(true, Relaxed);
        // SAFETY: as the caller promises.
        let outcome = work(unsafe { &mut *self.state.get() });
        self.entered.store(false, Relaxed);
        outcome
    }

    /// Takes the state even after a panic, so that a failed object can still be closed.
    pub fn salvage(&self) -> T
    where
        T: Default,
    {
        let _held = self.mutex.as_ref().map(lock);
        self.entered.store(false, Relaxed);
        // SAFETY: no other thread is here, and objects are not closed from within `with`.
        std::mem::take(unsafe { &mut *self.state.get() })
    }
}

#[cold]
fn failed() -> Error {
    log::error!("an endpoint has failed, or two threads used it at once under FI_THREAD_DOMAIN");
    Error(FI_EOTHER)
}
