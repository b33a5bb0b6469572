//! What the library asks of the process that it lives in: a fork handler, an exit handler, and threads
//! that take no signals. Nothing is registered until the first descriptor is opened.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::thread::{Builder, JoinHandle};
use std::{io, mem, ptr};

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::lookout::{SUBJECTS, Subjects};
use crate::tcp::Flusher;

/// Everything process-wide, under the one lock that is held across `fork`.
pub(crate) struct Registry {
    descriptors: FxHashSet<RawFd>,
    exit_hooks: Vec<Weak<dyn AtExit>>,
    pub flusher: Option<Arc<Flusher>>,
}

impl Registry {
    const fn new() -> Self {
        Registry { descriptors: FxHashSet::with_hasher(FxBuildHasher), exit_hooks: Vec::new(), flusher: None }
    }

    pub(crate) fn adopt(&mut self, fd: OwnedFd) -> Fd {
        self.descriptors.insert(fd.as_raw_fd());
        Fd(Some(fd))
    }
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry::new());
static FORKS: AtomicU32 = AtomicU32::new(0);

type Held = (MutexGuard<'static, Subjects>, MutexGuard<'static, Registry>);

thread_local! {
    static HELD_FOR_FORK: Cell<Option<Held>> = const { Cell::new(None) };
}

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn registry() -> MutexGuard<'static, Registry> {
    static HANDLERS: Once = Once::new();
    // SAFETY: the handlers are plain functions, in a library that is never unloaded.
    HANDLERS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        libc::atexit(run_exit_hooks);
    });
    lock(&REGISTRY)
}

extern "C" fn before_fork() {
    let _ = HELD_FOR_FORK.try_with(|held| held.set(Some((lock(&SUBJECTS), lock(&REGISTRY)))));
}

extern "C" fn after_fork_in_parent() {
    let _ = HELD_FOR_FORK.try_with(Cell::take);
}

/// A child that kept our sockets open would hide its parent's death. Their numbers stay taken by an
/// inert descriptor, so that closing an inherited object cannot hit somebody else's file.
extern "C" fn after_fork_in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Ok(Some((_subjects, mut registry))) = HELD_FOR_FORK.try_with(Cell::take) else { return };
    registry.exit_hooks.clear();
    // Its thread did not come along, and dropping it would take the lock that we hold.
    mem::forget(registry.flusher.take());
    let inherited = mem::take(&mut registry.descriptors);
    let Some(&first) = inherited.iter().next() else { return };
    // SAFETY: the descriptors are ours, and each is open again when this returns. Closing one first
    // leaves room for the placeholder at any limit.
    unsafe {
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &fd in inherited.iter().filter(|&&fd| fd != inert) {
            libc::dup3(inert, fd, libc::O_CLOEXEC);
        }
        if !inherited.contains(&inert) {
            libc::close(inert);
        }
    }
}

/// Tells the process that made an object from the children that inherit a copy.
#[derive(Clone, Copy, Debug)]
pub struct Birth(u32);

impl Birth {
    /// For an object made now.
    pub fn here() -> Self {
        Birth(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a forked child of the process that made the object.
    pub fn is_inherited(self) -> bool {
        self.0 != Birth::here().0
    }
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Fd(Option<OwnedFd>);

impl Fd {
    /// Opens it under the registry's lock, so that no fork comes in between.
    pub(crate) fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Fd> {
        let mut registry = registry();
        Ok(registry.adopt(open()?))
    }
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let mut registry = registry();
        if let Some(fd) = self.0.take() {
            registry.descriptors.remove(&fd.as_raw_fd());
        }
    }
}

/// Work to do if the process exits while the object is alive. Other threads may be running.
pub trait AtExit: Send + Sync {
    /// Called from `exit`.
    fn at_exit(&self);
}

/// Has `hook` called at exit, if it is still alive then.
pub fn at_exit(hook: Weak<dyn AtExit>) {
    let hooks = &mut registry().exit_hooks;
    if hooks.len() == hooks.capacity() {
        hooks.retain(|hook| hook.strong_count() > 0);
        hooks.reserve(hooks.len());
    }
    hooks.push(hook);
}

extern "C" fn run_exit_hooks() {
    let hooks = mem::take(&mut registry().exit_hooks);
    for hook in hooks.iter().filter_map(Weak::upgrade) {
        // A panic must not unwind into `exit`, nor keep the other hooks from running.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| hook.at_exit()));
    }
}

/// Starts a thread with every signal blocked, so that the program's signals go to its own threads.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(work))
}

/// Any thread that `work` starts inherits the mask.
pub(crate) fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the sets are plain data, and the caller's mask is put back.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let outcome = work();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        outcome
    }
}

/// Whether an error means that the process or the host has run out of something for now.
pub fn is_shortage(error: &io::Error) -> bool {
    use libc::{EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC, ETOOMANYREFS};
    matches!(error.raw_os_error(), Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | ETOOMANYREFS))
}

/// Bytes from the kernel's random source.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        let read = || rustix::rand::getrandom(&mut bytes[filled..], rustix::rand::GetRandomFlags::empty());
        filled += rustix::io::retry_on_intr(read).expect("the kernel has a random source");
    }
    bytes
}
