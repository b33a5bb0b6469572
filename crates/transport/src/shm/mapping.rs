//! Memory shared with a process that may write anything to it, or die, at any moment.

use std::arch::asm;
use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
pub(crate) use std::sync::atomic::{AtomicU64, fence};

use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::Fd;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

/// Makes a zeroed memory file whose size can never change.
pub(crate) fn create(name: &str, len: usize) -> io::Result<Fd> {
    ripstop_os::sys::memory_file(name, len, MemfdFlags::empty())
}

/// `LEN` bytes of a memory file. It is reached through atomics and spans, never through references.
pub(crate) struct Mapping<const LEN: usize> {
    start: NonNull<u8>,
    area: Arc<Area>,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl<const LEN: usize> Send for Mapping<LEN> {}

/// What one call has mapped, which several mappings may share.
struct Area {
    address: usize,
    len: usize,
}

impl<const LEN: usize> Mapping<LEN> {
    pub(crate) fn new(file: impl AsFd, offset: usize) -> io::Result<Self> {
        debug_assert!(
            offset.is_multiple_of(64 << 10),
            "an offset that a system with larger pages would refuse"
        );
        // A file that could shrink would let its owner crash us with SIGBUS.
        let sealed = rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        if !sealed || (rustix::fs::fstat(&file)?.st_size as usize) < offset + LEN {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe {
            rustix::mm::mmap(ptr::null_mut(), LEN, protection, MapFlags::SHARED, file, offset as u64)
        }?;
        let area = Arc::new(Area { address: start.expose_provenance(), len: LEN });
        Ok(Mapping { start: NonNull::new(start.cast()).expect("a mapping is never at zero"), area })
    }

    /// The `PART` bytes that start at word number `index`.
    pub(crate) fn part<const PART: usize>(&self, index: usize) -> Mapping<PART> {
        assert!(index <= (LEN - PART) / 8);
        // SAFETY: that word was just found to lie within the mapping.
        Mapping { start: unsafe { self.start.add(8 * index) }, area: self.area.clone() }
    }

    /// The cache line of a word.
    #[inline(always)]
    pub(crate) fn line(&self, index: usize) -> CacheLine {
        CacheLine(self.start.as_ptr().addr() + 8 * index)
    }

    /// Those of the `len` bytes at `offset` that lie within the mapping.
    #[inline]
    pub(crate) fn span(&self, offset: usize, len: usize) -> Span<'_> {
        // SAFETY: the whole mapping is readable while it is borrowed.
        unsafe { Span::from_raw(self.start.as_ptr(), LEN) }.skip(offset).take(len)
    }

    #[inline]
    pub(crate) fn span_mut(&self, offset: usize, len: usize) -> SpanMut<'_> {
        // SAFETY: the whole mapping is writable while it is borrowed.
        unsafe { SpanMut::from_raw(self.start.as_ptr(), LEN) }.skip(offset).take(len)
    }

    /// The `N` words that start at word number `index`.
    #[inline]
    pub(crate) fn words<const N: usize>(&self, index: usize) -> &[AtomicU64; N] {
        assert!(index <= LEN / 8 - N);
        // SAFETY: they lie within the mapping, which starts at a word, and any bits are a valid value.
        unsafe { self.start.cast::<AtomicU64>().add(index).cast().as_ref() }
    }

    #[inline]
    pub(crate) fn word(&self, index: usize) -> &AtomicU64 {
        &self.words::<1>(index)[0]
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        // SAFETY: the last mapping of the area is gone, so nothing borrows it.
        let _ = unsafe { rustix::mm::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}

/// Shared words as bytes.
#[inline(always)]
pub(crate) fn bytes_of(words: &[AtomicU64]) -> SpanMut<'_> {
    // SAFETY: atomics may be written through a shared reference, and any bits are a valid value.
    unsafe { SpanMut::from_raw(words.as_ptr().cast_mut().cast(), size_of_val(words)) }
}

/// An address to prefetch. It may outlive its mapping.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheLine(usize);

impl CacheLine {
    #[inline(always)]
    pub(crate) fn of(words: &[AtomicU64]) -> Self {
        CacheLine(words.as_ptr().addr())
    }

    #[inline(always)]
    pub(crate) fn after(self, lines: usize) -> Self {
        CacheLine(self.0 + lines * crate::record::LINE)
    }

    /// Starts to fetch it for reading.
    #[inline(always)]
    pub(crate) fn fetch(self) {
        // SAFETY: a prefetch changes nothing, at any address.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht0 [{}]", in(reg) self.0, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pldl1keep, [{}]", in(reg) self.0, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "powerpc64")]
            asm!("dcbt 0, {}", in(reg) self.0, options(nostack, readonly, preserves_flags));
        }
    }

    /// Starts to take it from other cores, for writing.
    #[inline(always)]
    pub(crate) fn claim(self) {
        // SAFETY: a prefetch changes nothing, at any address.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) self.0, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) self.0, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "powerpc64")]
            asm!("dcbtst 0, {}", in(reg) self.0, options(nostack, readonly, preserves_flags));
        }
    }
}
