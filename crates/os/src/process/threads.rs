//! Our threads, which take no signals and do not keep the process alive.
//!
//! After `pthread_exit` from `main`, a process ends with its last thread, and ours would be that. So each
//! of the program's threads that starts one of ours is marked. While a marked thread lives, so should the
//! process. Once none does, a watcher counts the threads now and then, and exits when only ours are left.

use std::cell::Cell;
use std::ffi::c_void;
use std::thread::{Builder, JoinHandle};
use std::time::Duration;
use std::{fs, io, mem, ptr, thread};

use super::descriptors::HAS_OWN_TABLE;
use super::{Birth, Global, GlobalGuard};

const WATCH_MIN: Duration = Duration::from_millis(5);
const WATCH_MAX: Duration = Duration::from_secs(1);

static CENSUS: Global<Census> = Global::new(Census::NONE);

struct Census {
    /// The process that was counted.
    birth: Option<Birth>,
    /// Its destructor tells of the end of a marked thread.
    key: Option<libc::pthread_key_t>,
    /// Never more than the kernel has: a thread counts itself in and out.
    ours: usize,
    marked: usize,
    watching: bool,
}

thread_local! {
    /// The process in which this thread was counted, as ours or as marked.
    static COUNTED: Cell<Option<Birth>> = const { Cell::new(None) };
}

fn is_here(birth: Option<Birth>) -> bool {
    birth.is_some_and(|birth| !birth.is_inherited())
}

impl Census {
    const NONE: Census = Census { birth: None, key: None, ours: 0, marked: 0, watching: false };

    fn lock() -> GlobalGuard<'static, Census> {
        let mut census = CENSUS.lock();
        if !is_here(census.birth) {
            *census = Census { birth: Some(Birth::here()), key: census.key, ..Census::NONE };
        }
        census
    }

    fn mark_this_thread(&mut self) {
        self.key = self.key.or_else(|| {
            let mut key = 0;
            // SAFETY: the destructor is a plain function, in a library that is never unloaded.
            (unsafe { libc::pthread_key_create(&mut key, Some(on_marked_thread_end)) } == 0).then_some(key)
        });
        // SAFETY: the key is never deleted, and the value only has to differ from null.
        if self.key.is_some_and(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) } == 0) {
            COUNTED.set(self.birth);
            self.marked += 1;
        }
    }
}

/// Counts the thread that holds it as ours.
struct Counted;

impl Counted {
    fn new() -> Self {
        COUNTED.set(Some(Birth::here()));
        Census::lock().ours += 1;
        Counted
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let mut census = Census::lock();
        census.ours = census.ours.saturating_sub(1);
    }
}

/// Starts a thread with every signal blocked, so that the program's signals go to its own threads.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    if !is_here(COUNTED.get()) {
        Census::lock().mark_this_thread();
    }
    start(name, work)
}

fn start(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let has_own_table = HAS_OWN_TABLE.get();
    let counted = move || {
        HAS_OWN_TABLE.set(has_own_table);
        let _counted = Counted::new();
        work();
    };
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(counted))
}

extern "C" fn on_marked_thread_end(_: *mut c_void) {
    if !is_here(COUNTED.take()) {
        return;
    }
    let mut census = Census::lock();
    census.marked -= 1;
    if census.marked == 0 && !census.watching {
        let mask = change_mask(libc::SIG_BLOCK, None);
        census.watching = start("ripstop-exit", move || watch(&mask)).is_ok();
    }
}

/// `mask` is for the program's exit handlers, which would have run on one of its own threads.
fn watch(mask: &libc::sigset_t) {
    let mut pause = WATCH_MIN;
    loop {
        thread::sleep(pause);
        pause = WATCH_MAX.min(2 * pause);
        let mut census = Census::lock();
        if census.marked > 0 || census.ours == 1 {
            census.watching = false;
            return;
        }
        if threads_after_main() == Some(census.ours) {
            drop(census);
            change_mask(libc::SIG_SETMASK, Some(mask));
            std::process::exit(0);
        }
    }
}

/// How many threads are left, if the main thread has ended. The kernel goes on counting that one.
fn threads_after_main() -> Option<usize> {
    let status = fs::read("/proc/self/stat").ok()?;
    // The program's name comes first, in brackets, and may hold anything.
    let mut fields = str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    let (state, threads) = (fields.next()?, fields.nth(16)?.parse::<usize>().ok()?);
    (state == "Z").then(|| threads - 1)
}

/// Returns the mask that this thread had.
fn change_mask(how: libc::c_int, signals: Option<&libc::sigset_t>) -> libc::sigset_t {
    // SAFETY: zeros are an empty set, and with a null set the call only reads the mask.
    unsafe {
        let mut before = mem::zeroed();
        libc::pthread_sigmask(how, signals.map_or(ptr::null(), ptr::from_ref), &mut before);
        before
    }
}

pub(super) fn with_blocked<T>(signals: &libc::sigset_t, work: impl FnOnce() -> T) -> T {
    let before = change_mask(libc::SIG_BLOCK, Some(signals));
    let outcome = work();
    change_mask(libc::SIG_SETMASK, Some(&before));
    outcome
}

/// Any thread that `work` starts inherits the mask.
pub fn with_signals_blocked<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are an empty set, which the call fills.
    let all = unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        all
    };
    with_blocked(&all, work)
}
