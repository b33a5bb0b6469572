//! The registered memory that packets are in.

use std::any::Any;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ripstop_memory::SpanMut;
use ripstop_os::process::Birth;
use rustix::mm::{Advice, MapFlags, ProtFlags};

/// Room for the longest frame, or for a hundred short ones.
pub const PACKET_MAX: usize = 8 << 10;

/// Buffers are registered this many at a time.
pub const SLAB_BUFFERS: usize = 8;
const SLAB_LEN: usize = SLAB_BUFFERS * PACKET_MAX;

/// A carrier's hold on some memory.
pub struct Registration {
    /// What it wants to be given with each address in that memory.
    pub key: usize,
    pub _hold: Box<dyn Any + Send + Sync>,
}

impl Registration {
    const NO_KEY: usize = usize::MAX;

    /// For memory that the carrier does not know.
    pub fn none() -> Self {
        Registration { key: Registration::NO_KEY, _hold: Box::new(()) }
    }
}

struct Pages(Start, Birth);

impl Drop for Pages {
    fn drop(&mut self) {
        // A forked child does not have them, and may have something else there.
        if !self.1.is_inherited() {
            // SAFETY: nothing borrows them any more.
            let _ = unsafe { rustix::mm::munmap(self.0.0.as_ptr().cast(), SLAB_LEN) };
        }
    }
}

struct Slab {
    /// Declared first, so that it ends before the pages do.
    _registration: Registration,
    _pages: Pages,
}

/// Room for one packet. Whoever holds a clone may still be using them.
#[derive(Clone)]
pub struct Buffer(Arc<Part>);

struct Part {
    /// Copies of what the slab knows, which spare each packet a step.
    start: Start,
    key: usize,
    _slab: Arc<Slab>,
}

#[derive(Clone, Copy)]
struct Start(NonNull<u8>);

// SAFETY: the pages belong to the process, and are reached only through spans.
unsafe impl Send for Start {}
// SAFETY: a shared reference gives only spans, which are copied to and from and never referenced.
unsafe impl Sync for Start {}

impl Buffer {
    pub(crate) fn slab(
        register: impl FnOnce(SpanMut<'_>) -> io::Result<Registration>,
    ) -> io::Result<Vec<Buffer>> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), SLAB_LEN, protection, MapFlags::PRIVATE)
        }?;
        let first = NonNull::new(start.cast::<u8>()).expect("a mapping is never at zero");
        let pages = Pages(Start(first), Birth::here());
        // Before Linux 5.12, a write after a fork would move the process to new pages, and leave the adapter the old.
        // SAFETY: a child never uses its parent's endpoints.
        unsafe { rustix::mm::madvise(start, SLAB_LEN, Advice::LinuxDontFork) }?;
        // SAFETY: they stay mapped until after the registration has ended.
        let registration = register(unsafe { SpanMut::from_raw(first.as_ptr(), SLAB_LEN) })?;
        let (key, slab) = (registration.key, Arc::new(Slab { _registration: registration, _pages: pages }));
        // SAFETY: each offset is within the mapping.
        let starts = (0..SLAB_BUFFERS).map(|index| Start(unsafe { first.add(index * PACKET_MAX) }));
        Ok(starts.map(|start| Buffer(Arc::new(Part { start, key, _slab: slab.clone() }))).collect())
    }

    /// Its bytes.
    #[inline]
    pub fn span(&self) -> SpanMut<'_> {
        // SAFETY: its slab is mapped while it is borrowed, and has so many bytes from its start on.
        unsafe { SpanMut::from_raw(self.0.start.0.as_ptr(), PACKET_MAX) }
    }

    /// What its carrier's registration calls it.
    #[inline]
    pub fn key(&self) -> usize {
        self.0.key
    }

    pub(crate) fn is_registered(&self) -> bool {
        self.key() != Registration::NO_KEY
    }

    pub(crate) fn is_only_ours(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}
