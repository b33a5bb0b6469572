//! A local peer's regions, as mapped here.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::Fd;
use ripstop_runtime::DirectBytes;
use rustix::fs::{FlockOperation, Mode, OFlags};

use super::area::Area;
use super::directory::{LISTED, SharedTable, file_name};
use crate::{Address, Denial, Error, Outcome, Result};

/// The most regions that a process maps, which is a quarter of the mappings that Linux allows it by default.
const IMPORTS_MAX: usize = 1 << 14;
static IMPORTS: AtomicUsize = AtomicUsize::new(0);

/// A local endpoint whose [`Directory`](super::Directory) has been found.
pub(crate) struct Owner {
    address: Address,
    process: u32,
    table: SharedTable,
    /// Its engine may have accesses of ours still to carry out, which a direct one must not overtake.
    pub is_behind: AtomicBool,
    bytes: Arc<DirectBytes>,
}

/// One of its regions.
pub(crate) struct Import {
    pub owner: Arc<Owner>,
    key: u64,
    area: Area,
    len: usize,
    writable: bool,
    is_released: AtomicBool,
}

fn open(path: impl rustix::path::Arg, writable: bool) -> io::Result<Fd> {
    // The descriptor's number may have gone to any other file since it was listed.
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Fd::open(|| {
        rustix::fs::open(path, flags | if writable { OFlags::RDWR } else { OFlags::RDONLY }, Mode::empty())
    })
}

impl Owner {
    pub fn find(
        address: Address,
        process: u32,
        fingerprint: u64,
        bytes: Arc<DirectBytes>,
    ) -> io::Result<Owner> {
        let name = format!("/memfd:{} (deleted)", file_name(fingerprint));
        let paths = std::fs::read_dir(format!("/proc/{process}/fd"))?.flatten().map(|entry| entry.path());
        let mut files =
            paths.filter(|path| path.read_link().is_ok_and(|target| target.as_os_str() == name.as_str()));
        let file = open(files.next().ok_or(io::ErrorKind::NotFound)?, false)?;
        let table = SharedTable::map(&file, false)?;
        Ok(Owner { address, process, table, is_behind: AtomicBool::new(true), bytes })
    }

    pub fn is_alive(&self) -> bool {
        self.table.is_alive()
    }

    /// From now on it counts as dead.
    pub fn release(&self) -> io::Result<()> {
        self.table.0.blank()
    }
}

impl Import {
    /// Whether a region with this key may be in a directory.
    #[inline(always)]
    pub fn may_be_listed(key: u64) -> bool {
        key & LISTED != 0
    }

    /// Gives `None` if the region is not listed.
    pub fn map(owner: &Arc<Owner>, key: u64) -> io::Result<Option<Import>> {
        let slot = owner.table.slot(key);
        let is_listed = || slot.key.load(Relaxed) == key && owner.is_alive();
        if !is_listed() {
            return Ok(None);
        }
        fence(Acquire);
        if IMPORTS.load(Relaxed) >= IMPORTS_MAX {
            return Err(io::Error::other(format!(
                "this process has mapped {IMPORTS_MAX} regions, which is its limit"
            )));
        }
        let (len, writable) = (slot.len.load(Relaxed) as usize, slot.writable.load(Relaxed) != 0);
        let map = || {
            let file =
                open(format!("/proc/{}/fd/{}", owner.process, slot.descriptor.load(Relaxed)), writable)?;
            let area = Area::map_sealed(&file, len, writable)?;
            // It lasts as long as the mapping, and tells the owner that revoking must move the pages.
            rustix::fs::flock(&file, FlockOperation::NonBlockingLockShared)?;
            io::Result::Ok(area)
        };
        let area = map();
        fence(SeqCst);
        if !is_listed() {
            return Ok(None);
        }
        let area = area?;
        IMPORTS.fetch_add(1, Relaxed);
        Ok(Some(Import {
            owner: owner.clone(),
            key,
            area,
            len,
            writable,
            is_released: AtomicBool::new(false),
        }))
    }

    #[inline(always)]
    pub fn is_listed(&self) -> bool {
        self.owner.table.slot(self.key).key.load(Relaxed) == self.key && self.owner.is_alive()
    }

    /// Lets go of the owner's memory, although the program may keep a [`Remote`](crate::Remote). It must be unlisted.
    pub fn release(&self) {
        // Without a descriptor to spare, the memory is let go with the last `Remote`.
        if !self.is_released.swap(true, Relaxed) {
            let _ = self.area.blank();
        }
    }

    /// Whether the region allows an access that ends at `end`.
    #[inline(always)]
    pub fn permits(&self, end: usize, writes: bool) -> Result<()> {
        match () {
            _ if writes && !self.writable => Err(Error::Denied(Denial::Forbidden, Outcome::NeverLeft)),
            _ if end > self.len => Err(Error::Denied(Denial::OutOfBounds, Outcome::NeverLeft)),
            _ => Ok(()),
        }
    }

    /// Has `work` read the region, and says whether that was before any revocation. It moves `len` bytes.
    #[inline(always)]
    pub fn read<T>(&self, len: usize, work: impl FnOnce(Span<'_>) -> T) -> Result<T> {
        self.access(&self.owner.bytes.read, len, |memory| work(memory.as_span()))
    }

    /// The same, to write it, which it must [permit](Import::permits).
    #[inline(always)]
    pub fn write<T>(&self, len: usize, work: impl FnOnce(SpanMut<'_>) -> T) -> Result<T> {
        assert!(self.writable);
        self.access(&self.owner.bytes.written, len, work)
    }

    #[inline(always)]
    fn access<T>(&self, count: &AtomicU64, len: usize, work: impl FnOnce(SpanMut<'_>) -> T) -> Result<T> {
        if !self.is_listed() {
            return Err(self.refusal(Outcome::NeverLeft));
        }
        fence(Acquire);
        let output = work(self.area.span().take(self.len));
        self.confirm_as(count, len).map(|()| output)
    }

    /// Copies `data` to `offset` with no fence, if the region allows that and is there. [`Import::confirm`] must follow.
    #[inline(always)]
    pub fn try_store(&self, offset: usize, data: Span<'_>) -> bool {
        let may = self.writable && offset <= self.len && data.len() <= self.len - offset && self.is_listed();
        if may {
            fence(AcqRel);
            // SAFETY: the range was just found to lie within the area, which is writable.
            unsafe { SpanMut::from_raw(self.area.span().as_ptr().add(offset), data.len()) }.copy_from(data);
        }
        may
    }

    /// Says whether the stores so far, of `len` bytes, came before any revocation.
    #[inline(always)]
    pub fn confirm(&self, len: usize) -> Result<()> {
        self.confirm_as(&self.owner.bytes.written, len)
    }

    #[inline(always)]
    fn confirm_as(&self, count: &AtomicU64, len: usize) -> Result<()> {
        // Either the owner's `unlist` comes after the access, or the look below sees it. On x86 counting is that fence already.
        count.fetch_add(len as u64, SeqCst);
        if cfg!(not(target_arch = "x86_64")) {
            fence(SeqCst);
        }
        if self.is_listed() { Ok(()) } else { Err(self.refusal(Outcome::Unknown)) }
    }

    #[cold]
    fn refusal(&self, outcome: Outcome) -> Error {
        self.release();
        match self.owner.is_alive() {
            true => Error::Denied(Denial::Revoked, outcome),
            false => Error::Lost(self.owner.address, outcome),
        }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        IMPORTS.fetch_sub(1, Relaxed);
    }
}
