//! Forking beside other threads. The child has none of them, so it must inherit no process-wide lock that
//! one of them holds: `fork` waits for a moment when none does.

use std::cell::{Cell, UnsafeCell};
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Weak};
use std::time::Duration;

use super::{DESCRIPTORS, exit, lock};

/// The locks on a [`Global`] that threads hold or wait for, and [`FORKING`].
static HOLDERS: AtomicUsize = AtomicUsize::new(0);
const FORKING: usize = 1 << (usize::BITS - 1);
const PAUSE: Duration = Duration::from_micros(50);

static FORKS: AtomicU32 = AtomicU32::new(0);
static CHILDREN: AtomicU32 = AtomicU32::new(0);
static HOOKS: Global<Vec<Weak<dyn InChild>>> = Global::new(Vec::new());

thread_local! {
    /// This thread's part of [`HOLDERS`].
    static OWN: Cell<usize> = const { Cell::new(0) };
    static WIDE_ATOMICS: Cell<Option<ManuallyDrop<MutexGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// A mutex for a `static`, which a forked child never finds locked.
pub struct Global<T>(pub(super) Mutex<T>);

/// The lock on a [`Global`].
pub struct GlobalGuard<'a, T> {
    guard: MutexGuard<'a, T>,
    /// After `guard`, so that it is dropped after it.
    _hold: Hold,
}

/// Keeps other threads from forking.
struct Hold;

impl<T> Global<T> {
    /// An unlocked one.
    pub const fn new(value: T) -> Self {
        Global(Mutex::new(value))
    }

    /// As [`lock`]. A `fork` in another thread waits until the result is dropped.
    pub fn lock(&self) -> GlobalGuard<'_, T> {
        let _hold = Hold::new();
        GlobalGuard { guard: lock(&self.0), _hold }
    }
}

impl<T> Deref for GlobalGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for GlobalGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}

impl Hold {
    fn new() -> Self {
        register_handlers();
        // The thread that forks may come here from the program's own fork handlers.
        let forking_here = OWN.replace(OWN.get() + 1) & FORKING;
        let join = |holders| (holders & FORKING <= forking_here).then_some(holders + 1);
        while HOLDERS.fetch_update(Acquire, Relaxed, join).is_err() {
            std::thread::sleep(PAUSE);
        }
        Hold
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        HOLDERS.fetch_sub(1, Release);
        OWN.set(OWN.get() - 1);
    }
}

/// Unlike `std::sync::Once`, the C library's does not hang a child that was forked in the middle of it.
fn register_handlers() {
    struct Once(UnsafeCell<libc::pthread_once_t>);
    // SAFETY: only `pthread_once` touches it.
    unsafe impl Sync for Once {}
    static ONCE: Once = Once(UnsafeCell::new(libc::PTHREAD_ONCE_INIT));

    extern "C" fn register() {
        // SAFETY: the handlers are plain functions, in a library that is never unloaded.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child));
            libc::atexit(exit::run_hooks);
        }
    }
    // SAFETY: the control word is static, and began as `PTHREAD_ONCE_INIT`.
    unsafe { libc::pthread_once(ONCE.0.get(), register) };
}

extern "C" fn before_fork() {
    // It is not 0 if a signal handler or a log callback forks.
    let own = OWN.get();
    if own & FORKING != 0 {
        return;
    }
    let close = |holders| (holders <= own).then_some(holders | FORKING);
    while HOLDERS.fetch_update(Acquire, Relaxed, close).is_err() {
        std::thread::sleep(PAUSE);
    }
    OWN.set(own | FORKING);
    CHILDREN.fetch_add(1, Release);
    WIDE_ATOMICS.set(Some(ManuallyDrop::new(ripstop_memory::pause_wide_atomics())));
}

extern "C" fn after_fork() {
    CHILDREN.fetch_add(1, Release);
    if let Some(guard) = WIDE_ATOMICS.take() {
        drop(ManuallyDrop::into_inner(guard));
        HOLDERS.fetch_and(!FORKING, Release);
        OWN.set(OWN.get() & !FORKING);
    }
}

extern "C" fn after_fork_in_child() {
    FORKS.fetch_add(1, Relaxed);
    after_fork();
    if let Ok(mut descriptors) = DESCRIPTORS.0.try_lock() {
        descriptors.replace_inherited();
    }
    if let Ok(mut hooks) = HOOKS.0.try_lock() {
        // SAFETY: a child has only the thread that forked, and `fork` has not returned to it yet.
        hooks.drain(..).filter_map(|hook| hook.upgrade()).for_each(|hook| unsafe { hook.in_child() });
    }
}

/// A number that changes as this process begins a fork, and again as it ends one.
pub fn fork_count() -> u32 {
    register_handlers();
    CHILDREN.load(Acquire)
}

/// Work to do on a child's copy of an object.
pub trait InChild: Send + Sync {
    /// Called from `fork`. Another thread of the parent may have been in the middle of using the object.
    ///
    /// # Safety
    /// The process has no other thread.
    unsafe fn in_child(&self);
}

/// Has `hook` called in each child of this process, if it is still alive then.
pub fn at_fork(hook: Weak<dyn InChild>) {
    let hooks = &mut *HOOKS.lock();
    if hooks.len() == hooks.capacity() {
        hooks.retain(|hook| hook.strong_count() > 0);
        hooks.reserve(hooks.len());
    }
    hooks.push(hook);
}

/// Tells the process that made an object from the children that inherit a copy.
#[derive(Clone, Copy, Debug)]
pub struct Birth(u32);

impl Birth {
    /// For an object made now.
    pub fn here() -> Self {
        register_handlers();
        Birth(FORKS.load(Relaxed))
    }

    /// Whether this is a forked child of the process that made the object.
    #[inline]
    pub fn is_inherited(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }
}
