//! The library's own allocations, which come from `malloc` and have a reserve to fall back on.
//!
//! What grows with the traffic is allocated fallibly, and fails the operation concerned. The reserve is for
//! the many small allocations that cannot fail, such as a log line's, at which Rust would abort the process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed, Ordering::SeqCst};

/// Longer allocations are made fallibly, and must not use the reserve up.
const SMALL_MAX: usize = 128 << 10;
/// It is never touched, so it takes address space alone. `malloc` needs a MiB at a time once `brk` fails.
const RESERVE: Layout = Layout::new::<[u8; 2 << 20]>();

static HELD: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

/// Whether the reserve is there, or can be had again. Calls that take more memory fail while it cannot.
#[inline(always)]
pub fn has_reserve() -> bool {
    !HELD.load(Relaxed).is_null() || refill()
}

#[cold]
fn refill() -> bool {
    // SAFETY: the layout is not empty.
    let block = unsafe { System.alloc(RESERVE) };
    if !block.is_null() {
        release(HELD.swap(block, SeqCst));
    }
    !block.is_null()
}

/// Returns whether there was a block.
fn release(block: *mut u8) -> bool {
    if !block.is_null() {
        // SAFETY: the block is from `refill`, and the swap that took it out of `HELD` gave it to us alone.
        unsafe { System.dealloc(block, RESERVE) };
    }
    !block.is_null()
}

#[inline(always)]
fn with_reserve(size: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    match allocate() {
        none if none.is_null() && size <= SMALL_MAX && release(HELD.swap(ptr::null_mut(), SeqCst)) => {
            allocate()
        }
        block => block,
    }
}

// SAFETY: every block comes from the system's allocator, and goes back to it with the caller's layout.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller promises that the layout is not empty.
        with_reserve(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller promises that the layout is not empty.
        with_reserve(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: our caller promises that the block is ours, and an attempt that fails leaves it as it was.
        with_reserve(size, || unsafe { System.realloc(block, layout, size) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: our caller promises that the block came from one of the calls above, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}
