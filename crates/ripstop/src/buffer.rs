//! The memory that operations own while they run.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use ripstop_memory::{Span, SpanMut};
use ripstop_runtime::lock;

use crate::{Mapping, MappingMut, Pages};

/// Bytes that an operation can own and read: `Vec<u8>`, [`Bytes`], [`Pooled`], `&'static [u8]`,
/// `&'static str`, [`Pages`], [`Mapping`] or [`MappingMut`].
///
/// An operation takes its buffer by value and returns it with the result, so no program can touch or free
/// memory that a transfer can still reach.
pub trait Buffer: Lend + Send + Unpin + 'static {}

/// A [`Buffer`] whose bytes can be changed in place, as a region's are: `Vec<u8>`, [`Pooled`], [`Pages`] or [`MappingMut`].
pub trait Writable: Buffer + Change {}

/// A [`Buffer`] that an operation can fill, whatever the length: `Vec<u8>` or [`Pooled`].
pub trait BufferMut: Writable {}

/// Any buffer. Moving it does not move its bytes.
#[derive(Default)]
pub enum Memory {
    #[default]
    None,
    Vec(Vec<u8>),
    Pooled(Pooled),
    Bytes(Bytes),
    Slice(&'static [u8]),
    Text(&'static str),
    Pages(Pages),
    Mapping(Mapping),
    MappingMut(MappingMut),
}

impl Memory {
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        match self {
            Memory::None => Span::EMPTY,
            Memory::Vec(bytes) | Memory::Pooled(Pooled { bytes, .. }) => Span::of_vec(bytes),
            Memory::Bytes(bytes) => bytes[..].into(),
            Memory::Slice(bytes) => bytes[..].into(),
            Memory::Text(text) => text.as_bytes().into(),
            Memory::Pages(pages) => pages.span().as_span(),
            Memory::Mapping(Mapping(held)) | Memory::MappingMut(MappingMut(held)) => held.span().as_span(),
        }
    }

    /// Of a [`Writable`].
    pub(crate) fn span_mut(&mut self) -> SpanMut<'_> {
        match self {
            Memory::Pages(pages) => pages.span(),
            Memory::MappingMut(MappingMut(held)) => held.span(),
            vector => SpanMut::of_vec(vector.vec()),
        }
    }

    /// After its region has been revoked. See [`Pages::take_back`].
    pub(crate) fn take_back(&mut self) {
        if let Memory::Pages(pages) = self {
            pages.take_back();
        }
    }

    /// Whether dropping it may take long, or run the program's code.
    pub(crate) fn is_slow_to_drop(&self) -> bool {
        matches!(self, Memory::Bytes(_) | Memory::Pages(_) | Memory::Mapping(_) | Memory::MappingMut(_))
    }

    /// Of a [`BufferMut`].
    #[inline]
    pub(crate) fn vec(&mut self) -> &mut Vec<u8> {
        match self {
            Memory::Vec(bytes) | Memory::Pooled(Pooled { bytes, .. }) => bytes,
            _ => unreachable!("only a BufferMut is written"),
        }
    }
}

/// Seals [`Buffer`]: lending is sound only for types whose bytes stay where they are.
pub trait Lend: Sized {
    fn lend(self) -> Memory;
    fn reclaim(memory: Memory) -> Self;
}

/// Seals [`Writable`].
pub trait Change {}

macro_rules! buffers {
    ($($variant:ident: $type:ty,)*) => {$(
        impl Buffer for $type {}

        impl Lend for $type {
            #[inline]
            fn lend(self) -> Memory {
                Memory::$variant(self)
            }

            #[inline]
            fn reclaim(memory: Memory) -> Self {
                let Memory::$variant(buffer) = memory else { unreachable!("a buffer comes back as it went") };
                buffer
            }
        }
    )*};
}

buffers! {
    Vec: Vec<u8>,
    Pooled: Pooled,
    Bytes: Bytes,
    Slice: &'static [u8],
    Text: &'static str,
    Pages: Pages,
    Mapping: Mapping,
    MappingMut: MappingMut,
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl Writable for $type {}
        impl Change for $type {}
    )*};
}

writable!(Vec<u8>, Pooled, Pages, MappingMut);

impl BufferMut for Vec<u8> {}
impl BufferMut for Pooled {}

/// Buffers that come back when they are dropped, even by a cancelled operation. Clones share the pool.
///
/// ```
/// let pool = ripstop::Pool::new(1 << 20, 16);
/// let mut buffer = pool.get();
/// buffer.extend_from_slice(b"a block");
/// drop(buffer);
/// assert_eq!(pool.idle(), 1);
/// assert!(pool.get().is_empty());
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Shelf>);

struct Shelf {
    capacity: usize,
    idle_max: usize,
    idle: Mutex<Vec<Vec<u8>>>,
}

impl Pool {
    /// A pool of buffers with room for `capacity` bytes, which keeps at most `idle_max` unused ones.
    pub fn new(capacity: usize, idle_max: usize) -> Pool {
        Pool(Arc::new(Shelf { capacity, idle_max, idle: Mutex::default() }))
    }

    /// An empty buffer, which is allocated if none is idle.
    pub fn get(&self) -> Pooled {
        let idle = lock(&self.0.idle).pop();
        Pooled { bytes: idle.unwrap_or_else(|| Vec::with_capacity(self.0.capacity)), home: self.0.clone() }
    }

    /// How many buffers wait to be used again.
    pub fn idle(&self) -> usize {
        lock(&self.0.idle).len()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("capacity", &self.0.capacity).field("idle", &self.idle()).finish()
    }
}

/// A `Vec<u8>` that returns to its [`Pool`] when it is dropped.
pub struct Pooled {
    bytes: Vec<u8>,
    home: Arc<Shelf>,
}

impl Deref for Pooled {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Pooled {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Pooled {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Pooled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes.fmt(f)
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        let mut idle = lock(&self.home.idle);
        if idle.len() < self.home.idle_max && self.bytes.capacity() >= self.home.capacity {
            self.bytes.clear();
            idle.push(std::mem::take(&mut self.bytes));
        }
    }
}
