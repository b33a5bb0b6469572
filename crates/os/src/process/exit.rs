//! The exit handler.
//!
//! Programs call `exit` from signal handlers, so it may run on a thread that was interrupted anywhere: with
//! one of our locks, or the allocator's. Nothing here may allocate, free, log or wait for ever on a lock.

use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::{Birth, Global, lock, with_signals_blocked};

/// A lock is tried this often, for two seconds in all. Counting leaves out time that the process is stopped.
const ATTEMPTS: u32 = 2000;
const PAUSE: Duration = Duration::from_millis(1);

static HOOKS: Global<Vec<(Birth, Weak<dyn AtExit>)>> = Global::new(Vec::new());

/// Work to do if the process exits while the object is alive. Other threads may be running.
pub trait AtExit: Send + Sync {
    /// Called from `exit`, perhaps in a signal handler: it must not allocate or free, and takes locks only
    /// with [`lock_or_give_up`].
    fn at_exit(&self);

    /// The same, once the program's own exit handlers have run and can use the object no more.
    fn empty_queues(&self) {}

    /// The same, after that: nothing more is written to any link, or read from one.
    fn after_exit_handlers(&self) {}
}

/// Has `hook` called when this process exits, if it is still alive then. The newest is called first.
pub fn at_exit(hook: Weak<dyn AtExit>) {
    // An `exit` from a handler that ran meanwhile could run no hook at all.
    with_signals_blocked(|| {
        let hooks = &mut *HOOKS.lock();
        if hooks.len() == hooks.capacity() {
            hooks.retain(|(_, hook)| hook.strong_count() > 0);
            hooks.reserve(hooks.len());
        }
        hooks.push((Birth::here(), hook));
    });
}

/// When the first hook asked. Hooks that wait for peers count from then, and so share one deadline.
pub fn exit_began() -> Instant {
    static BEGAN: OnceLock<Instant> = OnceLock::new();
    *BEGAN.get_or_init(Instant::now)
}

pub(super) extern "C" fn run_hooks() {
    each_hook(|hook| hook.at_exit());
}

/// The library's destructor, which runs after every handler that the program has given to `atexit`.
#[used]
#[unsafe(link_section = ".fini_array")]
static LAST: extern "C" fn() = {
    extern "C" fn run_last_hooks() {
        each_hook(|hook| hook.empty_queues());
        each_hook(|hook| hook.after_exit_handlers());
    }
    run_last_hooks
};

fn each_hook(call: impl Fn(&dyn AtExit)) {
    // Backwards, since another thread that sweeps the list meanwhile moves hooks only towards its start.
    let mut next = usize::MAX;
    while let Some(hooks) = lock_or_give_up(&HOOKS.0)
        && let Some(index) = next.min(hooks.len()).checked_sub(1)
    {
        let (birth, hook) = &hooks[index];
        let hook = if birth.is_inherited() { None } else { hook.upgrade() };
        drop(hooks);
        if let Some(hook) = hook {
            // A panic must not unwind into `exit`, nor keep the other hooks from running.
            let _ = catch_unwind(AssertUnwindSafe(|| call(&*hook)));
            mem::forget(hook);
        }
        next = index;
    }
}

/// Locks a mutex, unless its holder seems never to let go. That may be the code that a signal interrupted,
/// or a thread that a fork left behind.
pub fn lock_or_give_up<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    for _ in 0..ATTEMPTS {
        match mutex.try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => thread::sleep(PAUSE),
        }
    }
    None
}

/// A mutex that knows its holder, so that the exit handler need not wait to learn that it interrupted it.
/// It is for locks that are held across system calls, which is where most signals arrive.
#[derive(Default)]
pub struct ExitMutex<T> {
    mutex: Mutex<T>,
    holder: AtomicUsize,
}

/// The lock on an [`ExitMutex`].
pub struct ExitGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    holder: &'a AtomicUsize,
}

#[inline]
pub(super) fn this_thread() -> usize {
    // SAFETY: the call has no precondition.
    unsafe { libc::pthread_self() as usize }
}

impl<T> ExitMutex<T> {
    /// Waits for the lock.
    #[inline]
    pub fn lock(&self) -> ExitGuard<'_, T> {
        self.claim(lock(&self.mutex))
    }

    /// Gives `None` if the lock is held by the code that a signal interrupted, or seems never to be let go.
    pub fn lock_at_exit(&self) -> Option<ExitGuard<'_, T>> {
        let interrupted = self.holder.load(Relaxed) == this_thread();
        if interrupted { None } else { lock_or_give_up(&self.mutex).map(|guard| self.claim(guard)) }
    }

    #[inline]
    fn claim<'a>(&'a self, guard: MutexGuard<'a, T>) -> ExitGuard<'a, T> {
        self.holder.store(this_thread(), Relaxed);
        ExitGuard { guard, holder: &self.holder }
    }
}

impl<T> Deref for ExitGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for ExitGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl<T> Drop for ExitGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.holder.store(0, Relaxed);
    }
}
