//! The memory that operations own while they run.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use ripstop_runtime::lock;

/// Bytes that an operation can own and read: `Vec<u8>`, [`Bytes`], [`Pooled`], `&'static [u8]` or
/// `&'static str`.
///
/// An operation takes its buffer by value and returns it with the result, so no program can touch or free
/// memory that a transfer can still reach.
pub trait Buffer: Lend + Send + Unpin + 'static {}

/// A [`Buffer`] that an operation can fill: `Vec<u8>` or [`Pooled`].
pub trait BufferMut: Buffer {}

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
}

impl Memory {
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Memory::None => &[],
            Memory::Vec(bytes) | Memory::Pooled(Pooled { bytes, .. }) => bytes,
            Memory::Bytes(bytes) => bytes,
            Memory::Slice(bytes) => bytes,
            Memory::Text(text) => text.as_bytes(),
        }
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
}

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
