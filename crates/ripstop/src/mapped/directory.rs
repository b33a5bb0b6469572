//! The shared page in which an endpoint lists the regions that local peers may map, and shows that it is alive.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use ripstop_os::process::{Birth, Fd, random, spawn};
use ripstop_os::sys::memory_file;
use rustix::fs::{MemfdFlags, Mode};

use super::area::Area;
use super::pages::FILES_MAX;

/// Set in the key of a listed region, so that no other costs a look.
pub(super) const LISTED: u64 = 1 << 63;

/// At least half are vacant.
const SLOTS: usize = 2 * FILES_MAX;

#[repr(C)]
pub(super) struct Table {
    /// The id of a thread that lives as long as the endpoint. It is a robust futex, so the kernel takes the id out when that
    /// thread ends, for whatever reason, and before the process's death shows in any other way.
    life: AtomicU32,
    slots: [Slot; SLOTS],
}

#[repr(C)]
pub(super) struct Slot {
    /// 0 if it is vacant.
    pub key: AtomicU64,
    pub len: AtomicU64,
    pub descriptor: AtomicU32,
    pub writable: AtomicU32,
}

/// A [`Table`], as mapped by its owner or a peer.
pub(super) struct SharedTable(pub Area);

impl SharedTable {
    pub fn map(file: &Fd, writable: bool) -> io::Result<SharedTable> {
        Area::map_sealed(file, size_of::<Table>(), writable).map(SharedTable)
    }

    #[inline(always)]
    fn table(&self) -> &Table {
        // SAFETY: the area starts a page and is long enough, and any bits are valid in atomics.
        unsafe { &*self.0.span().as_ptr().cast() }
    }

    #[inline(always)]
    pub fn slot(&self, key: u64) -> &Slot {
        &self.table().slots[key as usize % SLOTS]
    }

    /// Like every load of a peer's, it is relaxed, since no other is allowed on read-only memory.
    #[inline(always)]
    pub fn is_alive(&self) -> bool {
        self.table().life.load(Relaxed) & libc::FUTEX_TID_MASK != 0
    }
}

/// What a directory's file is called. The fingerprint keeps out peers that the endpoint would not let in.
pub(super) fn file_name(fingerprint: u64) -> String {
    format!("ripstop-regions-{fingerprint:016x}")
}

/// The owner's side.
pub(crate) struct Directory {
    table: Arc<SharedTable>,
    _file: Fd,
    /// The thread ends when this is dropped.
    keeper: Option<(Sender<()>, JoinHandle<()>)>,
    birth: Birth,
}

impl Directory {
    pub fn new(fingerprint: u64) -> io::Result<Directory> {
        let file = memory_file(&file_name(fingerprint), size_of::<Table>(), MemfdFlags::empty())?;
        let table = Arc::new(SharedTable::map(&file, true)?);
        rustix::fs::fchmod(&file, Mode::RUSR)?;
        let ((stop, stopped), (report, reported), own) = (mpsc::channel(), mpsc::channel(), table.clone());
        let keeper = spawn("ripstop-regions", move || {
            hold_while(&own.table().life, |outcome| {
                let _ = report.send(outcome);
                let _ = stopped.recv();
            })
        })?;
        reported.recv().map_err(io::Error::other)??;
        Ok(Directory { table, _file: file, keeper: Some((stop, keeper)), birth: Birth::here() })
    }

    /// Lets peers map the first `len` bytes of a file, and returns the region's key.
    pub fn list(&mut self, file: BorrowedFd<'_>, len: usize, writable: bool) -> io::Result<u64> {
        rustix::fs::fchmod(file, if writable { Mode::RUSR | Mode::WUSR } else { Mode::RUSR })?;
        let mut keys = std::iter::repeat_with(|| LISTED | u64::from_ne_bytes(random()));
        let key = keys.find(|&key| self.table.slot(key).key.load(Relaxed) == 0).expect("the keys never end");
        let slot = self.table.slot(key);
        slot.len.store(len as u64, Relaxed);
        slot.descriptor.store(file.as_fd().as_raw_fd() as u32, Relaxed);
        slot.writable.store(writable.into(), Relaxed);
        slot.key.store(key, SeqCst);
        Ok(key)
    }

    /// A peer's access that succeeds is in the region's memory by the time that this returns.
    pub fn unlist(&mut self, key: u64) {
        if !self.birth.is_inherited() {
            let _ = self.table.slot(key).key.compare_exchange(key, 0, SeqCst, SeqCst);
            std::sync::atomic::fence(SeqCst);
        }
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        match self.keeper.take() {
            Some((stop, keeper)) if !self.birth.is_inherited() => {
                drop(stop);
                let _ = keeper.join();
            }
            // A forked child has no such thread.
            keeper => std::mem::forget(keeper),
        }
    }
}

/// Keeps this thread's id in `word` while `wait` runs, or until the thread dies. It must hold no other robust mutex.
fn hold_while(word: &AtomicU32, wait: impl FnOnce(io::Result<()>)) {
    /// The kernel's `robust_list_head`, and then the list's one entry.
    #[repr(C)]
    struct List {
        first: usize,
        entry_to_word: usize,
        pending: usize,
        entry: usize,
    }
    const HEAD_LEN: usize = std::mem::offset_of!(List, entry);
    // SAFETY: the kernel only notes the address, and the list is taken back before it goes out of scope.
    let register = |list: *const List| unsafe { libc::syscall(libc::SYS_set_robust_list, list, HEAD_LEN) };

    let mut list = List { first: 0, entry_to_word: 0, pending: 0, entry: 0 };
    let head = (&raw const list).expose_provenance();
    let entry = head + HEAD_LEN;
    list =
        List { first: entry, entry_to_word: word.as_ptr().addr().wrapping_sub(entry), entry: head, ..list };
    if register(&raw const list) != 0 {
        return wait(Err(io::Error::last_os_error()));
    }
    word.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
    wait(Ok(()));
    word.store(0, SeqCst);
    register(ptr::null());
}
