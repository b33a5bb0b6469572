//! Hearing from the kernel when the pages at an address are no longer those that were there.
//!
//! A userfaultfd tells of `munmap`, `mremap` and `madvise` in the mappings that it watches. No page is ever
//! protected, so it sees no faults. Each of those calls waits until our thread has read its event. That thread
//! therefore takes no lock and never allocates, or a `free` elsewhere could wait for it for ever.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::mm::UserfaultfdFlags;

use super::peer::is_filtered;
use super::{Birth, Fd, Global, spawn};
use crate::poller::Signal;

/// Whoever has fallen further behind than this many changes takes all memory for changed.
const CHANGES_KEPT: usize = 256;
/// How many mappings are remembered, so as not to read the kernel's list again.
const KNOWN_MAX: usize = 64;
const EVERYTHING: Range<usize> = 0..usize::MAX;

/// The kernel's interface, from `linux/userfaultfd.h`. Each of its structures is a few words.
mod uffd {
    pub const USER_MODE_ONLY: u32 = 1;
    pub const VERSION: u64 = 0xaa;
    /// The events for `mremap`, `madvise` and `munmap`.
    pub const FEATURES: u64 = 1 << 2 | 1 << 3 | 1 << 6;
    pub const MODE_WRITE_PROTECT: u64 = 2;
    pub const MODE_DONT_WAKE: u64 = 2;
    pub const EVENT_REMAP: u8 = 0x14;
    pub const API: u8 = 0x3f;
    pub const REGISTER: u8 = 0;
    pub const WRITE_PROTECT: u8 = 6;
}

struct Watcher {
    file: Fd,
    stop: Signal,
    /// The last changes, each as its start and end, and how many there have been.
    changes: [[AtomicUsize; 2]; CHANGES_KEPT],
    count: AtomicU64,
    /// An event may have been read, and so its call have returned, that is not among the changes yet.
    is_reading: AtomicBool,
}

/// Dropping it ends the thread, and every watch.
struct Running {
    watcher: Arc<Watcher>,
    birth: Birth,
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            self.watcher.stop.raise();
        }
    }
}

/// One reader's view of the changes.
pub struct Mappings {
    watcher: Arc<Watcher>,
    seen: u64,
    /// Mappings that have been looked up and have not changed since, and whether each is watched.
    known: Vec<(Range<usize>, bool)>,
    _running: Arc<Running>,
}

impl Watcher {
    fn start() -> Option<Arc<Watcher>> {
        // A filter may kill the process for a call that it does not know.
        if is_filtered() {
            return None;
        }
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(uffd::USER_MODE_ONLY);
        // SAFETY: the descriptor is never used to fill or protect a page.
        let file = Fd::open(|| unsafe { rustix::mm::userfaultfd(flags) }).ok()?;
        let changes = std::array::from_fn(|_| Default::default());
        let watcher = Arc::new(Watcher {
            file,
            stop: Signal::new().ok()?,
            changes,
            count: 0.into(),
            is_reading: false.into(),
        });
        watcher.control(uffd::API, [uffd::VERSION, uffd::FEATURES, 0]).ok()?;
        let (own, (started, has_started)) = (watcher.clone(), std::sync::mpsc::sync_channel(1));
        // A thread may free memory as it starts, so nothing is watched before that is over.
        let run = move || {
            let _ = started.send(());
            own.run()
        };
        spawn("ripstop-unmap", run).ok()?;
        has_started.recv().ok().map(|()| watcher)
    }

    fn control<const WORDS: usize>(&self, number: u8, mut argument: [u64; WORDS]) -> Result<(), Errno> {
        let request = rustix::ioctl::opcode::read_write::<[u64; WORDS]>(uffd::VERSION as u8, number);
        // SAFETY: the request names the argument's size, and the kernel writes nothing else for these three.
        match unsafe { libc::ioctl(self.file.as_fd().as_raw_fd(), request as _, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }

    fn run(&self) {
        let mut message = [[0; 8]; 4];
        loop {
            let mut waited =
                [self.file.as_fd(), self.stop.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _ = rustix::event::poll(&mut waited, None);
            if waited[1].revents() == PollFlags::IN {
                // The watches must end before this thread frees anything, and dropping a descriptor takes a lock.
                // SAFETY: both descriptors are ours, and nobody uses the first any more.
                unsafe {
                    libc::dup3(self.stop.as_fd().as_raw_fd(), self.file.as_fd().as_raw_fd(), libc::O_CLOEXEC)
                };
                return;
            }
            self.is_reading.store(true, SeqCst);
            let read = rustix::io::read(&self.file, message.as_flattened_mut());
            let [_, start, end, moved] = message.map(|word| u64::from_ne_bytes(word) as usize);
            match read {
                Ok(_) if message[0][0] == uffd::EVENT_REMAP => self.record(start..start + moved),
                Ok(_) => self.record(start..end),
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The program has closed the descriptor, and with it every watch.
                Err(_) => return self.is_reading.store(false, SeqCst),
            }
            self.is_reading.store(false, SeqCst);
        }
    }

    fn record(&self, range: Range<usize>) {
        let [start, end] = &self.changes[self.count.load(SeqCst) as usize % CHANGES_KEPT];
        start.store(range.start, SeqCst);
        end.store(range.end, SeqCst);
        self.count.fetch_add(1, SeqCst);
    }
}

impl Mappings {
    /// `None` if the kernel or a container's rules do not allow it. The process has the thread while it has any.
    pub fn new() -> Option<Self> {
        static CURRENT: Global<Weak<Running>> = Global::new(Weak::new());
        let mut current = CURRENT.lock();
        // A forked child has its parent's watcher, but neither the thread nor the watches.
        let running = current.upgrade().filter(|running| !running.birth.is_inherited());
        let running = running
            .or_else(|| Some(Arc::new(Running { watcher: Watcher::start()?, birth: Birth::here() })))?;
        *current = Arc::downgrade(&running);
        Some(Mappings {
            watcher: running.watcher.clone(),
            seen: running.watcher.count.load(SeqCst),
            known: Vec::new(),
            _running: running,
        })
    }

    /// Gives `changed` every watched range that has lost its pages since the last call. Returns whether all of
    /// `range` is watched, so that what is learnt of its pages from now on holds until a later call says otherwise.
    pub fn watch(&mut self, range: Range<usize>, mut changed: impl FnMut(Range<usize>)) -> bool {
        self.catch_up(&mut changed);
        let mut next = range.start;
        while next < range.end {
            let known = self.known.iter().find(|(mapping, _)| mapping.contains(&next)).cloned();
            let Some((mapping, true)) = known.or_else(|| self.look_up(next)) else { return false };
            next = mapping.end;
        }
        // The kernel unmaps before it tells us, and another thread may have had the address again already. It turns
        // this request, which changes nothing, down for just that long.
        let page = rustix::param::page_size();
        let unprotect = [(range.start / page * page) as u64, page as u64, uffd::MODE_DONT_WAKE];
        let mut is_settled = self.watcher.control(uffd::WRITE_PROTECT, unprotect).is_ok();
        self.catch_up(|other| {
            is_settled &= other.end <= range.start || range.end <= other.start;
            changed(other)
        });
        is_settled
    }

    /// The first half of [`Mappings::watch`], for one who only wants to let go of what is stale.
    pub fn catch_up(&mut self, mut changed: impl FnMut(Range<usize>)) {
        let watcher = &self.watcher;
        while watcher.is_reading.load(SeqCst) {
            std::thread::yield_now();
        }
        while self.seen < watcher.count.load(SeqCst) {
            let [start, end] = &watcher.changes[self.seen as usize % CHANGES_KEPT];
            let (mut range, count) = (start.load(SeqCst)..end.load(SeqCst), watcher.count.load(SeqCst));
            self.seen += 1;
            if count - self.seen >= CHANGES_KEPT as u64 - 1 {
                (range, self.seen) = (EVERYTHING, count);
            }
            self.known.retain(|(mapping, _)| mapping.end <= range.start || range.end <= mapping.start);
            changed(range);
        }
    }

    /// Watches the whole mapping that has this address, since watching a part would split it. Only private memory
    /// with no file will do: another process can take the pages from under any other.
    fn look_up(&mut self, address: usize) -> Option<(Range<usize>, bool)> {
        let listing = fs::read("/proc/self/maps").ok()?;
        let parse = |line: &str| {
            let mut fields = line.split_ascii_whitespace();
            let (start, end) = fields.next()?.split_once('-')?;
            let mapping = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
            let is_anonymous = fields.next()?.ends_with('p') && fields.nth(2)? == "0";
            mapping.contains(&address).then_some((mapping, is_anonymous && fields.next() != Some("[stack]")))
        };
        let (mapping, is_fit) = String::from_utf8_lossy(&listing).lines().find_map(parse)?;
        let register = [mapping.start as u64, mapping.len() as u64, uffd::MODE_WRITE_PROTECT, 0];
        let found = (mapping, is_fit && self.watcher.control(uffd::REGISTER, register).is_ok());
        if self.known.len() == KNOWN_MAX {
            self.known.remove(0);
        }
        self.known.push(found.clone());
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::c_void;
    use std::time::{Duration, Instant};

    use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

    use super::*;

    const LEN: usize = 1 << 20;

    /// Its protection differs from that of other tests' memory, so that the kernel never joins it to theirs.
    fn map(at: *mut c_void, flags: MapFlags) -> *mut c_void {
        // SAFETY: the address is null, or that of the test's own mapping.
        unsafe { mm::mmap_anonymous(at, LEN, ProtFlags::READ, flags) }.unwrap()
    }

    /// Whether it is watched, and whether it has changed.
    fn look(mappings: &mut Mappings, at: *mut c_void) -> (bool, bool) {
        let (range, mut has_changed) = (at.addr()..at.addr() + LEN, false);
        let note = |other: Range<usize>| has_changed |= other.start < range.end && range.start < other.end;
        (mappings.watch(range.clone(), note), has_changed)
    }

    #[test]
    fn every_way_to_replace_pages_is_heard_of_and_shared_memory_is_not_watched() {
        let Some(mut mappings) = Mappings::new() else { return eprintln!("skipped: no userfaultfd") };
        let (at, fixed) = (map(std::ptr::null_mut(), MapFlags::PRIVATE), MapFlags::PRIVATE | MapFlags::FIXED);
        let elsewhere = map(std::ptr::null_mut(), MapFlags::SHARED);
        assert_eq!([elsewhere, at].map(|it| look(&mut mappings, it)), [(false, false), (true, false)]);
        // SAFETY: nothing refers to either mapping.
        let ways: [&dyn Fn(); 4] = unsafe {
            [
                &|| mm::madvise(at, LEN / 2, Advice::LinuxDontNeed).unwrap(),
                &|| _ = map(at, fixed),
                &|| {
                    _ = mm::mremap_fixed(
                        at,
                        LEN,
                        LEN,
                        MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP,
                        elsewhere,
                    )
                    .unwrap()
                },
                // More than are kept, and only the first is ours.
                &|| {
                    mm::madvise(at, LEN, Advice::LinuxDontNeed).unwrap();
                    (0..CHANGES_KEPT)
                        .for_each(|_| mm::madvise(elsewhere, LEN, Advice::LinuxDontNeed).unwrap());
                },
            ]
        };
        for replace in ways {
            replace();
            assert!(look(&mut mappings, at).1);
            assert_eq!(look(&mut mappings, at), (true, false));
        }
        let (watcher, start) = (Arc::downgrade(&mappings.watcher), Instant::now());
        drop(mappings);
        while watcher.strong_count() > 0 {
            assert!(start.elapsed() < Duration::from_secs(30), "the thread outlived its last reader");
            std::thread::yield_now();
        }
    }
}
