//! What the library asks of the process that it lives in: a fork handler, an exit handler, threads that
//! take no signals, and some stack. Nothing is registered until the library is first used.

mod descriptors;
mod exit;
mod fork;
pub mod layout;
pub mod mappings;
pub mod peer;
pub mod probe;
pub mod scheduling;
mod stack;
mod stderr;
mod threads;

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::descriptors::Fd;
pub(crate) use self::descriptors::take_own_descriptors;
pub use self::descriptors::{DESCRIPTORS, Descriptors};
pub use self::exit::{AtExit, at_exit, exit_began, lock_or_give_up};
pub use self::exit::{ExitGuard, ExitMutex};
pub use self::fork::{Birth, Global, GlobalGuard, InChild, at_fork, fork_count};
pub use self::stack::with_stack;
pub use self::stderr::{print_short_line, write_stderr};
pub use self::threads::spawn;
pub use self::threads::with_signals_blocked;

/// Locks a mutex whose data stays consistent even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
