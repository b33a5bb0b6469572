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
        let area = Area { start: NonNull::new(start).expect("a mapping is never at zero"), len, protection };
        match area.replace(file) {
            Ok(()) => Ok(area),
            // Another thread may have been given the addresses since.
            Err(error) if area.has_hole() => Err(error).inspect_err(|_| std::mem::forget(area)),
            Err(error) => Err(error),
        }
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
    pub fn replace(&self, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let start = self.start.as_ptr().cast();
        // SAFETY: the range is this area's own, and keeps its protection, so its spans stay good.
        unsafe {
            match file {
                Some(file) => rustix::mm::mmap(
                    start,
                    self.len,
                    self.protection,
                    MapFlags::SHARED | MapFlags::FIXED,
                    file,
                    0,
                ),
                None => rustix::mm::mmap_anonymous(
                    start,
                    self.len,
                    self.protection,
                    MapFlags::PRIVATE | MapFlags::FIXED,
                ),
            }
        }?;
        Ok(())
    }

    /// Before Linux 6.12, a replacement that failed could leave nothing mapped.
    fn has_hole(&self) -> bool {
        self.sync(MsyncFlags::ASYNC).is_err()
    }

    /// Lets go of its pages, which other threads may be using, for zeros. A memory file is charged only for what is
    /// touched, so this cannot fail half-way.
    pub fn blank(&self) -> io::Result<()> {
        self.replace(Some(memory_file("ripstop-gone", self.len, MemfdFlags::empty())?.as_fd()))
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
