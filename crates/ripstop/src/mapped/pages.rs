//! Memory that the library allocates, and how it is taken back from the peers that have mapped it.

use std::fmt;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ripstop_memory::SpanMut;
use ripstop_os::process::{Birth, Fd};
use ripstop_os::sys::memory_file;
use rustix::fs::{FallocateFlags, FlockOperation, MemfdFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::area::{Area, Backing};
use crate::{Error, Result};

/// The most memory files that a process has for its [`Pages`].
pub(super) const FILES_MAX: usize = 2048;
static FILES: AtomicUsize = AtomicUsize::new(0);

/// While pages are moved, this much is held twice.
const MOVE_STEP: usize = 2 << 20;

/// Zeroed memory that, once [exposed](crate::Endpoint::expose), peers on this host map for themselves. Their reads and
/// writes are then one copy, their atomics one instruction, and the owner need not be running. To other peers it is a
/// region like any other.
///
/// It is a slice of bytes while the program holds it, and costs memory only where it has been touched. A forked child
/// shares it with its parent, rather than getting a copy.
///
/// ```
/// # use ripstop::{Access, Address, Endpoint, Pages};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let (owner, other) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// let mut pages = Pages::new(1 << 20)?;
/// pages[..2].copy_from_slice(b"he");
/// let region = owner.expose(pages, Access::ReadWrite);
/// other.remote(region.handle()).write(2..5, "llo").await?;
/// assert_eq!(&region.revoke()[..5], b"hello");
/// # Ok(()) }
/// ```
pub struct Pages(Box<Allocation>);

struct Allocation {
    area: Area,
    len: usize,
    /// Without one, the owner's endpoint serves local peers too.
    file: Option<File>,
    /// Peers have been able to open the file since it was last known to be ours alone.
    was_listed: bool,
    birth: Birth,
}

/// A memory file that counts towards [`FILES_MAX`].
struct File {
    fd: Fd,
    is_huge: bool,
}

impl File {
    /// Most of the process's descriptors are left to the program.
    fn create(len: usize, is_huge: bool) -> io::Result<File> {
        let most =
            getrlimit(Resource::Nofile).current.map_or(FILES_MAX, |limit| FILES_MAX.min(limit as usize / 4));
        let flags = if is_huge { MemfdFlags::HUGETLB } else { MemfdFlags::empty() };
        let file = File { fd: memory_file("ripstop-pages", len, flags)?, is_huge };
        if FILES.fetch_add(1, Relaxed) >= most {
            return Err(io::Error::other(format!(
                "the process has {most} of them, which is its limit (ulimit -n)"
            )));
        }
        if is_huge {
            // A page that could not be had later would be a signal, here or in a peer.
            retry_on_intr(|| rustix::fs::fallocate(&file.fd, FallocateFlags::empty(), 0, len as u64))?;
        }
        Ok(file)
    }

    /// Each peer's mapping holds a shared lock, which the kernel drops with it.
    fn is_mapped_by_peers(&self) -> bool {
        let lock = |operation| rustix::fs::flock(&self.fd, operation);
        lock(FlockOperation::NonBlockingLockExclusive).and_then(|()| lock(FlockOperation::Unlock)).is_err()
    }

    /// Frees pages although peers have them mapped. Huge ones stay until the peers let go, lest they fault.
    fn discard(&self, range: Range<usize>) {
        if !self.is_huge {
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = retry_on_intr(|| {
                rustix::fs::fallocate(&self.fd, flags, range.start as u64, range.len() as u64)
            });
        }
    }

    /// Moves what has been written into `out`, which is zeroed, and touches none of the rest.
    fn move_into(&self, out: &mut [u8]) -> io::Result<()> {
        let (mut start, mut end) = (0, 0);
        while start < out.len() {
            if start == end {
                start = match rustix::fs::seek(&self.fd, SeekFrom::Data(start as u64)) {
                    Err(Errno::NXIO) => break,
                    found => out.len().min(found? as usize),
                };
                end = rustix::fs::seek(&self.fd, SeekFrom::Hole(start as u64))
                    .map_or(out.len(), |end| end as usize);
            }
            let step = start..end.min(out.len()).min(start + MOVE_STEP);
            let read = retry_on_intr(|| rustix::io::pread(&self.fd, &mut out[step.clone()], start as u64))?;
            self.discard(start..start + read);
            start += read;
        }
        Ok(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        FILES.fetch_sub(1, Relaxed);
    }
}

fn ordinary_file(len: usize) -> Option<File> {
    static LOGGED: Once = Once::new();
    let log = |error| {
        log::warn!("local peers cannot map some regions, since there is no memory file for them: {error}")
    };
    File::create(len, false).map_err(|error| LOGGED.call_once(|| log(error))).ok()
}

impl Pages {
    /// `len` bytes, which start a page.
    pub fn new(len: usize) -> Result<Pages> {
        Pages::aligned(len, 1)
    }

    /// The same, at a multiple of `align`, which is a power of two.
    pub fn aligned(len: usize, align: usize) -> Result<Pages> {
        if !align.is_power_of_two() {
            return Err(Error::Invalid("an alignment must be a power of two"));
        }
        let cannot = |error| Error::setup(format_args!("cannot allocate {len} bytes: {error}"));
        // A memory file could be longer than the host has memory for, where this is refused as `malloc` would be.
        let mut area = Area::map(None, len, align, true).map_err(cannot)?;
        let file = ordinary_file(area.span().len());
        file.iter().try_for_each(|file| area.refill(Backing::File(file.fd.as_fd()))).map_err(cannot)?;
        Ok(Pages::of(area, len, file))
    }

    /// `len` bytes in huge pages, which are taken at once from those that the host has set aside (`vm.nr_hugepages`).
    ///
    /// Unlike ordinary pages, they are freed only when the peers that have mapped them let go. A peer does that when it next
    /// tries the region, as it maps others of the same endpoint's, or when either endpoint closes.
    pub fn huge(len: usize) -> Result<Pages> {
        let allocate = || {
            let page =
                rustix::fs::fstat(memory_file("ripstop-pages", 0, MemfdFlags::HUGETLB)?)?.st_blksize as usize;
            let whole = len.max(1).checked_next_multiple_of(page).ok_or(Errno::NOMEM)?;
            let file = File::create(whole, true)?;
            io::Result::Ok(Pages::of(Area::map(Some(file.fd.as_fd()), whole, page, true)?, len, Some(file)))
        };
        allocate().map_err(|error| {
            Error::setup(format_args!(
                "cannot allocate {len} bytes in huge pages: {error}; raise vm.nr_hugepages, or use Pages::new"
            ))
        })
    }

    fn of(area: Area, len: usize, file: Option<File>) -> Pages {
        Pages(Box::new(Allocation { area, len, file, was_listed: false, birth: Birth::here() }))
    }

    pub(crate) fn span(&self) -> SpanMut<'_> {
        self.0.area.span().take(self.0.len)
    }

    /// The file that peers are to open. [`Pages::take_back`] must follow before the program sees the pages again.
    pub(crate) fn share(&mut self) -> Option<BorrowedFd<'_>> {
        let Allocation { file, was_listed, birth, .. } = &mut *self.0;
        *was_listed = true;
        file.as_ref().filter(|_| !birth.is_inherited()).map(|file| file.fd.as_fd())
    }

    /// Once they are no longer listed: moves the contents to fresh pages at the same address, if any peer has the old ones.
    /// If the kernel gives no others, they are left empty, since that peer could still write them.
    pub(crate) fn take_back(&mut self) {
        let Some(old) = self.0.take_if_mapped() else { return };
        let whole = self.0.area.span().len();
        let fresh =
            old.is_huge.then(|| File::create(whole, true).ok()).flatten().or_else(|| ordinary_file(whole));
        let fresh = fresh.filter(|file| self.0.area.refill(Backing::File(file.fd.as_fd())).is_ok());
        let replaced = if fresh.is_some() { Ok(()) } else { self.0.area.refill(Backing::SharedZeros) };
        let moved = replaced.and_then(|()| old.move_into(self));
        old.discard(0..whole);
        self.0.file = fresh;
        if let Err(error) = moved {
            let len = std::mem::take(&mut self.0.len);
            log::error!(
                "{len} bytes of a revoked region are lost, since there is no memory to move them to: {error}"
            );
        }
    }
}

impl Allocation {
    fn take_if_mapped(&mut self) -> Option<File> {
        let may_be = std::mem::take(&mut self.was_listed) && !self.birth.is_inherited();
        self.file.take_if(|file| may_be && file.is_mapped_by_peers())
    }
}

/// A peer that is stopped must not keep the memory.
impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(file) = self.take_if_mapped() {
            file.discard(0..self.area.span().len());
        }
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes began as zeros, and no peer has them while the program does.
        unsafe { std::slice::from_raw_parts(self.span().as_ptr(), self.0.len) }
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes began as zeros, no peer has them while the program does, and `self` is their only owner.
        unsafe { std::slice::from_raw_parts_mut(self.span().as_ptr(), self.0.len) }
    }
}

impl fmt::Debug for Pages {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pages").field("len", &self.0.len).finish_non_exhaustive()
    }
}
