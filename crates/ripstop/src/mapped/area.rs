//! Mappings, and the memory files behind them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{self, NonNull};

use ripstop_memory::SpanMut;
use ripstop_os::process::Fd;
use ripstop_os::sys::memory_file;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{MapFlags, MsyncFlags, ProtFlags};

/// What an area shows.
#[derive(Clone, Copy)]
pub(super) enum Backing<'a> {
    File(BorrowedFd<'a>),
    PrivateZeros,
    /// Like a memory file they are charged only as they are touched, but they need no descriptor.
    SharedZeros,
}

/// A range of addresses that is mapped for as long as this lives.
pub(super) struct Area {
    start: NonNull<u8>,
    len: usize,
    protection: ProtFlags,
}

// SAFETY: a mapping belongs to the process, and this gives out only pointers and spans of it.
unsafe impl Send for Area {}
// SAFETY: the one method that changes anything through `&self` is a single system call.
unsafe impl Sync for Area {}

impl Area {
    /// Maps the start of a file, or else zeros of this process's own. `align` is a power of two.
    pub fn map(file: Option<BorrowedFd<'_>>, len: usize, align: usize, writable: bool) -> io::Result<Area> {
        let page = rustix::param::page_size();
        let len = len.max(1).checked_next_multiple_of(page).ok_or(Errno::NOMEM)?;
        let slack = align.max(page) - page;
        let reserved = len.checked_add(slack).ok_or(Errno::NOMEM)?;
        // SAFETY: the kernel picks an unused address.
        let first: *mut u8 = unsafe {
            rustix::mm::mmap_anonymous(ptr::null_mut(), reserved, ProtFlags::empty(), MapFlags::PRIVATE)
        }?
        .cast();
        let before = first.align_offset(align);
        let start = first.wrapping_add(before);
        for (unused, len) in [(first, before), (start.wrapping_add(len), slack - before)] {
            // SAFETY: it is part of what was just reserved, and nothing refers to it. An empty range is only refused.
            let _ = unsafe { rustix::mm::munmap(unused.cast(), len) };
        }
        let protection = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        let mut area =
            Area { start: NonNull::new(start).expect("a mapping is never at zero"), len, protection };
        area.refill(file.map_or(Backing::PrivateZeros, Backing::File)).map(|()| area)
    }

    /// Maps a memory file of another process's, if it is long enough and cannot shrink, which would crash us.
    pub fn map_sealed(file: &Fd, len: usize, writable: bool) -> io::Result<Area> {
        let status = rustix::fs::fstat(file)?;
        if !rustix::fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) || (status.st_size as usize) < len
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // Huge pages are mapped whole.
        let page = (status.st_blksize as usize).next_power_of_two();
        Area::map(Some(file.as_fd()), len.next_multiple_of(page).min(status.st_size as usize), page, writable)
    }

    /// Puts other pages at the same addresses, in one step. No reference to its bytes may be live.
    fn replace(&self, backing: Backing<'_>) -> io::Result<()> {
        let Area { start, len, protection } = *self;
        let (start, shared) = (start.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the range is this area's own, and keeps its protection, so its spans stay good.
        unsafe {
            match backing {
                Backing::File(file) => rustix::mm::mmap(start, len, protection, shared, file, 0),
                Backing::PrivateZeros => {
                    rustix::mm::mmap_anonymous(start, len, protection, MapFlags::PRIVATE | MapFlags::FIXED)
                }
                Backing::SharedZeros => {
                    rustix::mm::mmap_anonymous(start, len, protection, shared | MapFlags::NORESERVE)
                }
            }
        }?;
        Ok(())
    }

    /// The same, where failing is possible. Before Linux 6.12 that could leave nothing mapped, and another thread
    /// may be given the addresses. The area is then empty, and no later call touches them.
    pub fn refill(&mut self, backing: Backing<'_>) -> io::Result<()> {
        let outcome = self.replace(backing);
        if outcome.is_err() && self.sync(MsyncFlags::ASYNC).is_err() {
            self.len = 0;
        }
        outcome
    }

    /// Lets go of its pages, which other threads may be using, for zeros. A memory file is charged only for what is
    /// touched, so this cannot fail half-way.
    pub fn blank(&self) -> io::Result<()> {
        self.replace(Backing::File(memory_file("ripstop-gone", self.len, MemfdFlags::empty())?.as_fd()))
    }

    pub fn sync(&self, flags: MsyncFlags) -> io::Result<()> {
        // SAFETY: it changes no byte.
        Ok(unsafe { rustix::mm::msync(self.start.as_ptr().cast(), self.len, flags) }?)
    }

    /// All of it, which is whole pages. Only a writable one may be copied into.
    #[inline(always)]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: it stays mapped while it is borrowed.
        unsafe { SpanMut::from_raw(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the range is this area's own, and nothing borrows it.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
