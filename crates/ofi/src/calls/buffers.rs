//! The caller's buffers, as spans for the engine.

use ripstop_abi::*;
use ripstop_memory::{Gather, Scatter, Span, SpanMut};
use ripstop_runtime::SHORT_PAYLOAD_MAX;

use crate::call::{Result, array, invalid};
use crate::info::limits::IOV_LIMIT;

/// Keeps a sum of segments from overflowing.
const SEGMENT_MAX: usize = isize::MAX as usize / IOV_LIMIT;

/// A buffer as a call describes it. Lengths count elements, which are bytes except in atomics.
#[derive(Clone, Copy)]
pub enum Buffer {
    One(In, usize),
    Many(*const iovec, usize),
}

impl Buffer {
    pub const NONE: Buffer = Buffer::One(std::ptr::null(), 0);

    /// An `fi_ioc` is laid out as an `iovec` is.
    pub fn elements(segments: *const fi_ioc, count: usize) -> Self {
        Buffer::Many(segments.cast(), count)
    }

    /// # Safety
    /// The memory is lent, for reading, until its operation ends.
    #[inline(always)]
    pub unsafe fn gather(self, element: usize) -> Result<Gather> {
        // SAFETY: our caller promises that the segments stay readable until the operation ends.
        unsafe { self.lend(element, |start, len| Span::from_raw(start, len)) }
    }

    /// # Safety
    /// The memory is lent, for writing, until its operation ends.
    #[inline(always)]
    pub unsafe fn scatter(self, element: usize) -> Result<Scatter> {
        // SAFETY: our caller promises that the segments stay writable until the operation ends.
        unsafe { self.lend(element, |start, len| SpanMut::from_raw(start, len)) }
    }

    /// For a receive, where no buffer means no room: programs that expect empty messages post those.
    ///
    /// # Safety
    /// As [`Buffer::scatter`].
    #[inline(always)]
    pub unsafe fn landing(self) -> Result<Scatter> {
        match self {
            Buffer::One(start, _) if start.is_null() => Ok(Scatter::EMPTY),
            // SAFETY: our caller lends the segments for writing until the operation ends.
            _ => unsafe { self.scatter(1) },
        }
    }

    /// Whether it is one segment that fits a slot of a ring.
    #[inline(always)]
    pub fn is_short(self) -> bool {
        matches!(self, Buffer::One(_, len) if len <= SHORT_PAYLOAD_MAX)
    }

    /// The bytes, if they are one sound segment.
    ///
    /// # Safety
    /// The memory is lent until its operation ends, and is only read if it is a source.
    #[inline(always)]
    pub unsafe fn single(self) -> Option<SpanMut<'static>> {
        let (start, len) = match self {
            Buffer::One(start, len) => (start, len),
            // SAFETY: the list is not null, so it has its one segment.
            Buffer::Many(only, 1) if !only.is_null() => unsafe {
                ((*only).iov_base.cast_const(), (*only).iov_len)
            },
            Buffer::Many(..) => return None,
        };
        if start.is_null() || len > SEGMENT_MAX {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: it was just found not to be null, and our caller lends it until the operation ends.
        Some(unsafe { SpanMut::from_raw(start.cast_mut().cast(), len) })
    }

    #[inline(always)]
    unsafe fn lend<S, T: From<S> + FromIterator<S>>(
        self,
        element: usize,
        span: impl Fn(*mut u8, usize) -> S,
    ) -> Result<T> {
        let (start, count) = match self {
            Buffer::One(start, count) => (start, count),
            // SAFETY: our caller promises that a list has `count` segments.
            Buffer::Many(segments, count) => match unsafe { array(segments, count) }? {
                [only] => (only.iov_base.cast_const(), only.iov_len),
                all => {
                    check_all(all, element)?;
                    return Ok(all.iter().map(|it| span(it.iov_base.cast(), it.iov_len * element)).collect());
                }
            },
        };
        check(start, count, element)?;
        Ok(span(start.cast_mut().cast(), count * element).into())
    }
}

#[inline(always)]
fn check(start: In, count: usize, element: usize) -> Result {
    match count.checked_mul(element) {
        Some(len) if len <= SEGMENT_MAX && (len == 0 || !start.is_null()) => Ok(()),
        _ => Err(invalid("a buffer is NULL, or impossibly long")),
    }
}

#[inline(never)]
fn check_all(segments: &[iovec], element: usize) -> Result {
    if segments.len() > IOV_LIMIT {
        return Err(invalid("more segments than iov_limit"));
    }
    segments.iter().try_for_each(|segment| check(segment.iov_base, segment.iov_len, element))
}
