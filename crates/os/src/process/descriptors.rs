//! The library's descriptors, which a forked child does not keep.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::{hint, io, mem};

use rustc_hash::{FxBuildHasher, FxHashSet};
use rustix::io::Errno;

use super::Global;

/// More than the small allocations that make up a link, which cannot report a failure of their own.
const HEADROOM: usize = 48 << 10;

/// The descriptors that a forked child must not keep.
pub struct Descriptors(FxHashSet<RawFd>);

/// Whoever makes a descriptor holds this lock until it is adopted, so that no fork comes between.
pub static DESCRIPTORS: Global<Descriptors> = Global::new(Descriptors(FxHashSet::with_hasher(FxBuildHasher)));

thread_local! {
    /// This thread does not share the program's table, so no child of the program's inherits its descriptors.
    pub(super) static HAS_OWN_TABLE: Cell<bool> = const { Cell::new(false) };
}

/// Gives this thread an empty table of descriptors, which only the threads that it spawns share. Linux has that from 5.9.
///
/// # Safety
/// Those threads must own no descriptor yet, and must neither use another thread's nor give it one of theirs.
pub(crate) unsafe fn take_own_descriptors() -> io::Result<()> {
    // SAFETY: our caller has promised the same.
    unsafe { crate::sys::take_empty_descriptor_table() }.map(|()| HAS_OWN_TABLE.set(true))
}

impl Descriptors {
    /// Adds one.
    pub fn adopt(&mut self, fd: OwnedFd) -> Fd {
        if !HAS_OWN_TABLE.get() {
            self.0.insert(fd.as_raw_fd());
        }
        Fd(Some(fd))
    }

    /// A child that kept our sockets open would hide its parent's death. Their numbers stay taken by an
    /// inert descriptor, so that using an inherited object cannot hit somebody else's file.
    pub(super) fn replace_inherited(&mut self) {
        let inherited = mem::take(&mut self.0);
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
}

/// A descriptor that a forked child does not keep.
#[derive(Debug)]
pub struct Fd(Option<OwnedFd>);

impl Fd {
    /// Opens it with no fork in between. Every link and endpoint begins here, so this is also where they
    /// are refused, with `ENOMEM`, while the heap is full.
    pub fn open(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> io::Result<Fd> {
        let mut descriptors = DESCRIPTORS.lock();
        if descriptors.0.try_reserve(1).is_err() || !has_headroom() {
            return Err(Errno::NOMEM.into());
        }
        Ok(descriptors.adopt(open()?))
    }
}

fn has_headroom() -> bool {
    let mut probe = Vec::<u8>::new();
    let fits = probe.try_reserve_exact(HEADROOM).is_ok();
    // The compiler may otherwise leave out an allocation that nothing uses.
    hint::black_box(probe);
    fits
}

impl AsFd for Fd {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("open until dropped").as_fd()
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        let mut descriptors = DESCRIPTORS.lock();
        if let Some(fd) = self.0.take().filter(|_| !HAS_OWN_TABLE.get()) {
            descriptors.0.remove(&fd.as_raw_fd());
        }
    }
}
