//! Contiguous ranges of memory that are only ever copied, never referenced.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

use crate::copy::{copy, interleave, stream, update};

/// Bytes that may be read.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Bytes that may be read and written. Like `&[Cell<u8>]`, it can be copied.
#[derive(Clone, Copy, Debug)]
pub struct SpanMut<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Span<'a> {
    /// No bytes.
    pub const EMPTY: Span<'static> = Span { start: ptr::dangling(), len: 0, memory: PhantomData };

    /// # Safety
    /// `len` bytes at `start` must stay readable for as long as the span or a copy of it is used.
    /// For memory lent to an operation, that is until the operation ends.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Span { start, len, memory: PhantomData }
    }

    /// A vector's bytes, with no reference to them in between, so that its other spans stay good.
    #[inline]
    #[expect(clippy::ptr_arg, reason = "a slice would be such a reference")]
    pub fn of_vec(bytes: &'a Vec<u8>) -> Self {
        Span { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }

    /// The first byte's address, for system calls.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What follows the first `count` bytes, if anything.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Span { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        Span { len: count.min(self.len), ..self }
    }

    /// Copies the bytes to the end of `out`.
    #[inline]
    pub fn append_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        // SAFETY: the span is readable, and the copy initialises the room just reserved.
        unsafe {
            copy(self.start, out.as_mut_ptr().add(out.len()), self.len);
            out.set_len(out.len() + self.len);
        }
    }

    /// The same, for bytes that will hardly be read, and so should not push others out of the cache.
    pub fn append_uncached_to(self, out: &mut Vec<u8>) {
        out.reserve(self.len);
        let lead = self.len.min(out.as_ptr().addr().wrapping_add(out.len()).wrapping_neg() % 64);
        self.take(lead).append_to(out);
        // SAFETY: the span is readable, and the copy initialises as much as it says of the room just reserved.
        let streamed = unsafe {
            let streamed = stream(self.start.add(lead), out.as_mut_ptr().add(out.len()), self.len - lead);
            out.set_len(out.len() + streamed);
            streamed
        };
        self.skip(lead + streamed).append_to(out);
    }

    /// A copy of the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

impl<'a> SpanMut<'a> {
    /// No bytes.
    pub const EMPTY: SpanMut<'static> = SpanMut { start: ptr::dangling_mut(), len: 0, memory: PhantomData };

    /// # Safety
    /// As [`Span::from_raw`], and the bytes must be writable too if anything is copied into them.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        SpanMut { start, len, memory: PhantomData }
    }

    /// See [`Span::of_vec`].
    #[inline]
    pub fn of_vec(bytes: &'a mut Vec<u8>) -> Self {
        SpanMut { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }

    /// The first byte's address, for system calls.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The same bytes, for reading.
    #[inline]
    pub fn as_span(self) -> Span<'a> {
        Span { start: self.start, len: self.len, memory: PhantomData }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// What follows the first `count` bytes, if anything.
    #[inline]
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        SpanMut { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    pub fn take(self, count: usize) -> Self {
        SpanMut { len: count.min(self.len), ..self }
    }

    /// Takes now any page fault that a write would, and changes nothing.
    pub fn fault_in(self) {
        const PAGE_MIN: usize = 4096;
        let mut offset = 0;
        while offset < self.len {
            // SAFETY: the byte lies within the span, and is not taken to be initialised.
            unsafe {
                let byte = self.start.add(offset).cast::<MaybeUninit<u8>>();
                byte.write_volatile(byte.read_volatile());
            }
            offset += PAGE_MIN - (self.start.addr() + offset) % PAGE_MIN;
        }
    }

    /// Copies as much of `source` as fits, and returns how much that was.
    #[inline(always)]
    pub fn copy_from(self, source: Span<'_>) -> usize {
        let len = self.len.min(source.len);
        // SAFETY: both spans cover at least `len` bytes.
        unsafe { copy(source.start, self.start, len) };
        len
    }

    /// The same, where one side is probably not in this core's cache.
    pub fn copy_cold_from(self, source: Span<'_>) -> usize {
        // SAFETY: both spans cover that length.
        let fetched = unsafe { interleave(source.start, self.start, self.len.min(source.len)) };
        fetched + self.skip(fetched).copy_from(source.skip(fetched))
    }

    /// The same, bypassing the cache where the processor needs to be told.
    pub fn copy_uncached_from(self, source: Span<'_>) -> usize {
        // SAFETY: both spans cover that length.
        let streamed = unsafe { stream(source.start, self.start, self.len.min(source.len)) };
        streamed + self.skip(streamed).copy_from(source.skip(streamed))
    }

    /// The same, where this probably has those bytes already. What is equal is not written, and so stays in other cores'
    /// caches. Returns whether three quarters were.
    pub fn update_from(self, source: Span<'_>) -> bool {
        let len = self.len.min(source.len);
        if source.start.addr().abs_diff(self.start.addr()) < len {
            return self.copy_from(source) == 0;
        }
        // SAFETY: both spans cover that length, and were just found to be apart.
        unsafe { update(source.start, self.start, len, len / 4) }
    }
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Span { start: bytes.as_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        SpanMut { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}
