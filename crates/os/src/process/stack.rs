//! Running deep code for callers that have little stack, such as user-level threads with 16 KiB in all.
//!
//! A caller with plenty of its thread's own stack left stays on it, since garbage collectors and memory
//! checkers expect that. Any other is lent a spare stack for the while.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{mem, ptr};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::exit::this_thread;

/// Enough for any of our calls, with the C library's name resolution.
const PLENTY: usize = 128 << 10;
/// Signal handlers and vendors' libraries may run on it too. Only the pages that are used cost memory.
const SPARE_LEN: usize = 512 << 10;
/// A multiple of every page size.
const GUARD_LEN: usize = 64 << 10;
/// How much of the main thread's stack is counted on if it has no limit.
const MAIN_STACK_MAX: u64 = 64 << 20;

/// A cache line each, on POWER too, since a thread mostly uses one of its own.
#[repr(align(128))]
struct Slot(AtomicPtr<c_void>);

/// The spare stacks that are not in use.
static SPARES: [Slot; 64] = [const { Slot(AtomicPtr::new(ptr::null_mut())) }; 64];

thread_local! {
    /// The start and length of the addresses on this thread's stack that have plenty below them.
    static ROOMY: Cell<(usize, usize)> = const { Cell::new(UNKNOWN) };
}
const UNKNOWN: (usize, usize) = (0, 0);

/// Runs `work` where it has plenty of stack, at a cost of a few hundred bytes of the caller's.
///
/// It adds no frame of its own where it can help it: with the kernel's guards against speculation, each return that
/// follows a system call is mispredicted.
#[inline(never)]
pub fn with_stack<T>(work: impl FnOnce() -> T) -> T {
    if has_plenty() { run(work) } else { with_spare(work) }
}

/// Never inlined, so that the frame of `work` is not merged into its caller's.
#[inline(never)]
fn run<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cold]
#[inline(never)]
fn with_spare<T>(work: impl FnOnce() -> T) -> T {
    let (mut work, mut outcome) = (Some(work), None);
    run_elsewhere(&mut || outcome = work.take().map(run));
    outcome.expect("the work has run")
}

#[inline(always)]
fn has_plenty() -> bool {
    let ((start, len), here) = (ROOMY.get(), mem::MaybeUninit::<u8>::uninit());
    here.as_ptr().addr().wrapping_sub(start) < len
}

#[cold]
#[inline(never)]
fn run_elsewhere(work: &mut dyn FnMut()) {
    if ROOMY.get() == UNKNOWN {
        let (bottom, len) = own_stack().unwrap_or_default();
        ROOMY.set((bottom + PLENTY, len.saturating_sub(PLENTY)));
    }
    // With no memory for a spare, the caller's stack is all that there is.
    let Some(spare) = (!has_plenty()).then(Spare::take).flatten() else { return work() };

    extern "C" fn call(work: &mut &mut dyn FnMut()) {
        work();
    }
    let mut panic = None;
    let mut caught = || panic = catch_unwind(AssertUnwindSafe(&mut *work)).err();
    // SAFETY: the spare is ours alone until it is dropped, its end is page-aligned, and `caught` does not unwind.
    unsafe { call_on(&mut (&mut caught as &mut dyn FnMut()), call, spare.0.byte_add(SPARE_LEN)) };
    if let Some(panic) = panic {
        resume_unwind(panic);
    }
}

/// The lowest address and the length of the stack that the system gave this thread.
#[inline(never)]
fn own_stack() -> Option<(usize, usize)> {
    // For the main thread `pthread_getattr_np` parses a file in /proc, which itself takes much stack.
    if rustix::thread::gettid() == rustix::process::getpid() {
        // SAFETY: the call has no precondition. The kernel puts the program's name at the top of the stack.
        let top = unsafe { libc::getauxval(libc::AT_EXECFN) } as usize;
        let len = getrlimit(Resource::Stack).current.unwrap_or(u64::MAX).min(MAIN_STACK_MAX) as usize;
        return Some((top.checked_sub(len)?, len));
    }
    // SAFETY: the attributes are read and destroyed only if the first call has filled them.
    unsafe {
        let (mut attributes, mut bottom, mut len) = (mem::zeroed(), ptr::null_mut(), 0);
        (libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0).then(|| {
            libc::pthread_attr_getstack(&attributes, &mut bottom, &mut len);
            libc::pthread_attr_destroy(&mut attributes);
            (bottom.addr(), len)
        })
    }
}

/// A mapping of [`SPARE_LEN`] bytes that begins with a guard.
struct Spare(*mut c_void);

fn slots() -> impl Iterator<Item = &'static AtomicPtr<c_void>> {
    let first = (this_thread() >> 12) % 61;
    (0..SPARES.len()).map(move |index| &SPARES[(first + index) % SPARES.len()].0)
}

impl Spare {
    fn take() -> Option<Spare> {
        // Acquire: the last user's writes are over, since it gave the stack back with Release.
        let mut taken = slots()
            .filter(|slot| !slot.load(Relaxed).is_null())
            .map(|slot| slot.swap(ptr::null_mut(), Acquire));
        taken.find(|start| !start.is_null()).map(Spare).or_else(Spare::map)
    }

    fn map() -> Option<Spare> {
        let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
        // SAFETY: the kernel picks an unused address, and the guard lies within the new mapping.
        unsafe {
            let start = rustix::mm::mmap_anonymous(ptr::null_mut(), SPARE_LEN, protection, flags).ok()?;
            let _ = rustix::mm::mprotect(start, GUARD_LEN, MprotectFlags::empty());
            Some(Spare(start))
        }
    }
}

impl Drop for Spare {
    fn drop(&mut self) {
        if !slots().any(|slot| slot.compare_exchange(ptr::null_mut(), self.0, Release, Relaxed).is_ok()) {
            // SAFETY: nothing runs on it any more, and no slot has it.
            let _ = unsafe { rustix::mm::munmap(self.0, SPARE_LEN) };
        }
    }
}

/// Calls `function(argument)` with the stack pointer at `top`. The directives let a debugger walk back.
///
/// # Safety
/// `top` is the end of a stack that nothing else uses, aligned to 16 bytes.
#[unsafe(naked)]
unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: *mut c_void,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov rsp, rdx",
        "call rsi",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        ".cfi_def_cfa x29, 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
    // The new stack starts with the smallest frame, which has the back chain and our TOC pointer.
    #[cfg(target_arch = "powerpc64")]
    naked_asm!(
        ".cfi_startproc",
        "mflr 0",
        "std 0, 16(1)",
        "std 31, -8(1)",
        "mr 31, 1",
        ".cfi_def_cfa 31, 0",
        ".cfi_offset 31, -8",
        ".cfi_offset lr, 16",
        "stdu 1, -32(5)",
        "mr 1, 5",
        "std 2, 24(1)",
        "mr 12, 4",
        "mtctr 12",
        "bctrl",
        "ld 2, 24(1)",
        "mr 1, 31",
        ".cfi_def_cfa 1, 0",
        "ld 31, -8(1)",
        "ld 0, 16(1)",
        "mtlr 0",
        ".cfi_restore 31",
        ".cfi_restore lr",
        "blr",
        ".cfi_endproc",
    );
}
