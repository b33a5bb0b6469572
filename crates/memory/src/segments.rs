//! The buffer of an operation: one span, or several that count as one run of bytes.

use std::ptr;

use crate::span::{Span, SpanMut};

/// In the length word: the pointer is to a boxed list of this many spans. No span is that long.
const LIST: usize = 1 << (usize::BITS - 1);

/// Two plain words rather than an enum, so that it travels in registers.
#[derive(Debug)]
struct Segments {
    start: *mut u8,
    len: usize,
}

impl Segments {
    const EMPTY: Segments = Segments { start: ptr::dangling_mut(), len: 0 };

    #[inline(always)]
    fn one(span: SpanMut<'static>) -> Self {
        Segments { start: span.as_ptr(), len: span.len() & !LIST }
    }

    fn of(spans: impl Iterator<Item = SpanMut<'static>>) -> Self {
        let mut spans = spans.filter(|span| !span.is_empty());
        let first = spans.next().unwrap_or(SpanMut::EMPTY);
        let Some(second) = spans.next() else { return Segments::one(first) };
        let list = Box::into_raw([first, second].into_iter().chain(spans).collect::<Box<[_]>>());
        Segments { start: list.cast(), len: list.len() | LIST }
    }

    #[inline(always)]
    fn contiguous(&self) -> Option<SpanMut<'static>> {
        // SAFETY: these are the parts of the span that it was made from.
        (self.len & LIST == 0).then(|| unsafe { SpanMut::from_raw(self.start, self.len) })
    }

    fn list(&self) -> &[SpanMut<'static>] {
        assert!(self.len & LIST != 0);
        // SAFETY: the mark shows that these are the parts of our box.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len & !LIST) }
    }

    #[inline(always)]
    fn len(&self) -> usize {
        if self.len & LIST == 0 { self.len } else { total(self.list()) }
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> SpanMut<'static> {
        match self.contiguous() {
            Some(only) => only.skip(offset),
            None => piece_at(self.list(), offset),
        }
    }

    fn copy_to(&self, out: &mut [u8]) {
        let (out, mut done) = (SpanMut::from(out), 0);
        while let copied @ 1.. = out.skip(done).copy_from(self.at(done).as_span()) {
            done += copied;
        }
    }
}

#[cold]
fn total(list: &[SpanMut<'_>]) -> usize {
    list.iter().map(|span| span.len()).sum()
}

#[cold]
fn piece_at(list: &[SpanMut<'static>], mut offset: usize) -> SpanMut<'static> {
    for span in list {
        if offset < span.len() {
            return span.skip(offset);
        }
        offset -= span.len();
    }
    SpanMut::EMPTY
}

#[cold]
fn scatter(list: &[SpanMut<'_>], source: Span<'_>) -> usize {
    list.iter().fold(0, |done, span| done + span.copy_from(source.skip(done)))
}

impl Clone for Segments {
    #[inline(always)]
    fn clone(&self) -> Self {
        match self.contiguous() {
            Some(only) => Segments::one(only),
            None => Segments::of(self.list().iter().copied()),
        }
    }
}

impl Drop for Segments {
    #[inline(always)]
    fn drop(&mut self) {
        if self.len & LIST != 0 {
            std::hint::cold_path();

            let list = ptr::slice_from_raw_parts_mut(self.start.cast::<SpanMut<'static>>(), self.len & !LIST);
            // SAFETY: the mark shows that these are the parts of our box.
            drop(unsafe { Box::from_raw(list) });
        }
    }
}

macro_rules! buffer {
    ($(#[$doc:meta])* $name:ident of $span:ident, by $store:expr, $view:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(Segments);

        impl $name {
            /// No bytes.
            pub const EMPTY: Self = Self(Segments::EMPTY);

            /// The length of all segments together.
            #[inline(always)]
            pub fn len(&self) -> usize {
                self.0.len()
            }

            /// Whether there are no bytes.
            #[inline(always)]
            pub fn is_empty(&self) -> bool {
                self.0.len == 0
            }

            /// All the bytes, if they are in one piece.
            #[inline(always)]
            pub fn contiguous(&self) -> Option<$span<'static>> {
                self.0.contiguous().map($view)
            }

            /// The contiguous bytes from `offset` on; empty only at the end.
            #[inline(always)]
            pub fn at(&self, offset: usize) -> $span<'static> {
                $view(self.0.at(offset))
            }

            /// Fills `out` from the start of the buffer, as far as both reach.
            pub fn copy_to(&self, out: &mut [u8]) {
                self.0.copy_to(out);
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::EMPTY
            }
        }

        impl From<$span<'static>> for $name {
            #[inline(always)]
            fn from(span: $span<'static>) -> Self {
                Self(Segments::one($store(span)))
            }
        }

        impl FromIterator<$span<'static>> for $name {
            fn from_iter<I: IntoIterator<Item = $span<'static>>>(spans: I) -> Self {
                Self(Segments::of(spans.into_iter().map($store)))
            }
        }
    };
}

#[inline(always)]
fn never_written(span: Span<'static>) -> SpanMut<'static> {
    // SAFETY: a `Gather` gives its spans out only for reading.
    unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) }
}

buffer! {
    /// Lent memory that an operation reads.
    Gather of Span, by never_written, SpanMut::as_span
}

buffer! {
    /// Lent memory that an operation writes.
    ///
    /// Its clones write the same bytes, so it stays on its thread. An owner that holds them all, or whose lender
    /// answers for races, may declare itself `Send`.
    ///
    /// ```compile_fail,E0277
    /// let scatter = ripstop_memory::Scatter::EMPTY;
    /// std::thread::spawn(move || drop(scatter));
    /// ```
    Scatter of SpanMut, by std::convert::identity, std::convert::identity
}

impl Scatter {
    /// Copies as much of `source` as fits to the start of the buffer, and returns how much that was.
    #[inline(always)]
    pub fn copy_from(&self, source: Span<'_>) -> usize {
        match self.0.contiguous() {
            Some(only) => only.copy_from(source),
            None => scatter(self.0.list(), source),
        }
    }
}
