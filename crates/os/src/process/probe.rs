//! Learning from the kernel whether addresses can be touched, where finding out by touching would raise a signal.
//!
//! `process_vm_writev` would do the copy too, but filters kill for it, qemu-user lacks it, and it has no atomics.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use crate::sys::PAGE_MIN;

/// Up to so many pages, a call for each is as quick as one for all.
const SINGLY_MAX: usize = 2;

/// Whether reading the addresses now, and writing them too if it `writes`, would raise no signal. It takes the
/// page faults that doing so would, and changes no byte.
pub fn is_accessible(range: Range<usize>, writes: bool) -> bool {
    let pages = range.start / PAGE_MIN..range.end.div_ceil(PAGE_MIN);
    let has_word = |page: usize| {
        let word = range.start.max(page * PAGE_MIN) & !3;
        if writes { can_write(word) } else { can_read(word) }
    };
    // Populating also fails for a device's memory, and before Linux 5.14.
    range.is_empty()
        || (pages.len() > SINGLY_MAX && populating_tells() && populate(range.clone(), writes))
        || pages.into_iter().all(has_word)
}

fn populate(range: Range<usize>, writes: bool) -> bool {
    let start = range.start - range.start % rustix::param::page_size();
    let advice = if writes { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: this advice changes no byte. It only maps pages as an access would, or fails.
    unsafe { libc::madvise(start as _, range.end - start, advice) == 0 }
}

/// An emulator may take any advice and do nothing, and so succeed even for the first page.
fn populating_tells() -> bool {
    const UNKNOWN: u8 = 2;
    static TELLS: AtomicU8 = AtomicU8::new(UNKNOWN);
    if TELLS.load(Relaxed) == UNKNOWN {
        TELLS.store((!populate(0..1, false)).into(), Relaxed);
    }
    TELLS.load(Relaxed) == 1
}

fn can_read(word: usize) -> bool {
    let (operation, other) = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG, 0u32);
    // SAFETY: told to wake and to move no waiter, the call only compares the word.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, &other, 0) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

fn can_write(word: usize) -> bool {
    let (operation, other) = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG, 0u32);
    // A thread that waits on the word is woken if it has this value, which every waiter must allow for.
    const UNLIKELY: libc::c_int = -0x765;
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, UNLIKELY);
    // SAFETY: the kernel adds 0 to the word in one indivisible step, or fails.
    unsafe { libc::syscall(libc::SYS_futex, &other, operation, 0, 0usize, word, add_nothing) >= 0 }
}
