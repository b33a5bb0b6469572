//! Copying, by the quickest way for each length.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

/// Copies of up to this many bytes make no call.
pub const INLINE_COPY_MAX: usize = 32;

/// From here on the C library's way may not be the quickest.
const LONG: usize = 1024;

/// `memmove`, without the call for the sizes of a few scalars.
///
/// # Safety
/// `len` bytes must be readable at `from` and writable at `to`.
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: our caller promises both ranges, and each branch's length is one to two of its words.
    unsafe {
        if (8..=16).contains(&len) {
            copy_ends::<8>(from, to, len)
        } else if len > INLINE_COPY_MAX {
            // So that what must be kept across the call is set aside only here.
            std::hint::cold_path();
            if len < LONG { ptr::copy(from, to, len) } else { copy_long(from, to, len) }
        } else if len > 16 {
            copy_ends::<16>(from, to, len)
        } else if len >= 4 {
            copy_ends::<4>(from, to, len)
        } else if len >= 2 {
            copy_ends::<2>(from, to, len)
        } else if len == 1 {
            copy_ends::<1>(from, to, len)
        }
    }
}

/// # Safety
/// As [`copy`], and `len` is from `WORD` to twice that.
#[inline(always)]
unsafe fn copy_ends<const WORD: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: both words lie within `len`, and both are read before either is written.
    unsafe {
        let first = from.cast::<MaybeUninit<[u8; WORD]>>().read();
        let last = from.add(len - WORD).cast::<MaybeUninit<[u8; WORD]>>().read();
        to.cast::<MaybeUninit<[u8; WORD]>>().write(first);
        to.add(len - WORD).cast::<MaybeUninit<[u8; WORD]>>().write(last);
    }
}

/// # Safety
/// As [`copy`].
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if x86::VECTOR_LENS.contains(&len)
        && from.addr().abs_diff(to.addr()) >= len
        && is_x86_feature_detected!("avx2")
    {
        // SAFETY: our caller promises both ranges, which were just found to be apart, and the processor has AVX2.
        return unsafe { x86::copy_vectors(from, to, len) };
    }
    // SAFETY: our caller promises that `len` bytes can be read at `from` and written at `to`.
    unsafe { ptr::copy(from, to, len) }
}

/// Copies whole blocks of four pages, a line from each in turn, and returns how many bytes that was. Most processors
/// prefetch within a page, so this reads from memory a quarter faster. On the others it copies nothing.
///
/// # Safety
/// As [`copy`].
pub(crate) unsafe fn interleave(from: *const u8, to: *mut u8, len: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    if len >= x86::BLOCK
        && from.addr().abs_diff(to.addr()) >= len
        && is_x86_feature_detected!("avx2")
        && !x86::prefers_one_stream()
    {
        // SAFETY: our caller promises both ranges, which were just found to be apart, and the processor has AVX2.
        return unsafe { x86::interleave(from, to, len) };
    }
    let _ = (from, to, len);
    0
}

/// Writes only the blocks that differ, and returns whether they came to no more than `most` bytes. Beyond that it
/// copies the rest without looking.
///
/// # Safety
/// As [`copy`], for ranges that do not overlap.
pub(crate) unsafe fn update(from: *const u8, to: *mut u8, len: usize, most: usize) -> bool {
    /// Few calls pass over what is the same, and few lines are written for what is not.
    const STRIDE: usize = 2048;
    const BLOCK: usize = 256;
    unsafe extern "C" {
        fn memcmp(one: *const c_void, other: *const c_void, len: usize) -> c_int;
    }
    let differs = |offset: usize, step: usize| {
        // SAFETY: this part lies within both ranges. The C library may compare bytes that were never set.
        unsafe { memcmp(from.add(offset).cast(), to.add(offset).cast(), step.min(len - offset)) != 0 }
    };
    let strides = (0..len).step_by(STRIDE).filter(|&offset| differs(offset, STRIDE));
    let blocks = strides.flat_map(|offset| (offset..len.min(offset + STRIDE)).step_by(BLOCK));
    for (written, offset) in (1..).zip(blocks.filter(|&offset| differs(offset, BLOCK))) {
        let is_too_much = written * BLOCK > most;
        let end = if is_too_much { len } else { len.min(offset + BLOCK) };
        // SAFETY: this part lies within both ranges.
        unsafe { copy(from.add(offset), to.add(offset), end - offset) };
        if is_too_much {
            return false;
        }
    }
    true
}

/// Copies whole lines with stores that go to memory without fetching them first, and returns how many
/// bytes that was. On other processors than x86-64, which choose that for themselves, it is none.
///
/// # Safety
/// As [`copy`].
pub(crate) unsafe fn stream(from: *const u8, to: *mut u8, len: usize) -> usize {
    #[cfg(target_arch = "x86_64")]
    if to.addr().is_multiple_of(64) {
        // SAFETY: our caller promises both ranges, and `to` was just found to start a line.
        return unsafe { x86::stream(from, to, len) };
    }
    let _ = (from, to, len);
    0
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    use std::ops::RangeInclusive;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    /// Here the C library uses `rep movsb`, which moves another core's lines at half the speed.
    pub const VECTOR_LENS: RangeInclusive<usize> = super::LONG..=64 << 10;

    const PAGE: usize = 4096;
    pub const BLOCK: usize = 4 * PAGE;

    /// From Zen 5 on, AMD's processors read memory half as fast again in order as from several pages in turn.
    pub fn prefers_one_stream() -> bool {
        const ZEN_5_FAMILY: u32 = 0x1a;
        // A lock would stay held in a forked child, and asking the processor takes microseconds in a virtual machine.
        static FAMILY: AtomicU32 = AtomicU32::new(0);
        if FAMILY.load(Relaxed) == 0 {
            let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
            let signature = __cpuid(1).eax;
            FAMILY.store(if is_amd { (signature >> 8 & 0xf) + (signature >> 20 & 0xff) } else { 1 }, Relaxed);
        }
        FAMILY.load(Relaxed) >= ZEN_5_FAMILY
    }

    /// Assembly may copy bytes that were never set, and is not turned back into a call to `memcpy`.
    ///
    /// # Safety
    /// As [`copy`](super::copy), for the 64 bytes at `offset`, with AVX2.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn copy_line(from: *const u8, to: *mut u8, offset: usize) {
        // SAFETY: it touches only the bytes that our caller promises.
        unsafe {
            asm!(
                "vmovdqu {low}, [{from} + {offset}]",
                "vmovdqu {high}, [{from} + {offset} + 32]",
                "vmovdqu [{to} + {offset}], {low}",
                "vmovdqu [{to} + {offset} + 32], {high}",
                from = in(reg) from, to = in(reg) to, offset = in(reg) offset,
                low = out(ymm_reg) _, high = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
        }
    }

    /// # Safety
    /// As [`copy`](super::copy), for ranges that do not overlap, with AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn interleave(from: *const u8, to: *mut u8, len: usize) -> usize {
        let copied = len / BLOCK * BLOCK;
        for block in (0..copied).step_by(BLOCK) {
            for line in (block..block + PAGE).step_by(64) {
                // SAFETY: each line lies in a whole block within `len`.
                (0..BLOCK / PAGE).for_each(|page| unsafe { copy_line(from, to, line + page * PAGE) });
            }
        }
        std::arch::x86_64::_mm256_zeroupper();
        copied
    }

    /// # Safety
    /// As [`copy`](super::copy), for at least a line that does not overlap its source, with AVX2.
    #[target_feature(enable = "avx2")]
    pub unsafe fn copy_vectors(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: each line lies within `len`.
        let copy_line = |offset: usize| unsafe { copy_line(from, to, offset) };
        copy_line(0);
        let mut offset = 64 - to.addr() % 64;
        while offset < len - 64 {
            copy_line(offset);
            offset += 64;
        }
        copy_line(len - 64);
        std::arch::x86_64::_mm256_zeroupper();
    }

    /// # Safety
    /// As [`copy`](super::copy), and `to` starts a line.
    pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) -> usize {
        let streamed = len / 64 * 64;
        // SAFETY: the stores are aligned and within `len`, and the fence orders them before any later use.
        unsafe {
            for offset in (0..streamed / 16).map(|index| 16 * index) {
                _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
            }
            _mm_sfence();
        }
        streamed
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::x86;

    /// The tests of spans reach this copy only on processors that prefer it.
    #[test]
    fn interleaving_copies_whole_blocks_and_no_more() {
        let (len, whole) = (3 * x86::BLOCK - 1, 2 * x86::BLOCK);
        let (source, mut place): (Vec<u8>, _) =
            ((0..len).map(|index| (1 + index % 251) as u8).collect(), vec![0; len]);
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the two vectors have that length, and the processor has AVX2.
            assert_eq!(unsafe { x86::interleave(source.as_ptr(), place.as_mut_ptr(), len) }, whole);
            assert!(place[..whole] == source[..whole] && place[whole..].iter().all(|&byte| byte == 0));
        }
    }
}
