//! The buffer of an operation: one span, or several that count as one run of bytes.

use crate::span::{Lent, Span, SpanMut};

macro_rules! segments {
    ($(#[$doc:meta])* $name:ident of $span:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(Segments<$span<'static>>);

        impl $name {
            /// No bytes.
            pub const EMPTY: Self = Self(Segments::One(Lent($span::EMPTY)));

            /// The length of all segments together.
            #[inline]
            pub fn len(&self) -> usize {
                match &self.0 {
                    Segments::One(only) => only.0.len(),
                    Segments::Many(all) => all.iter().map(|span| span.0.len()).sum(),
                }
            }

            /// Whether there are no bytes.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The contiguous bytes from `offset` on; empty only at the end.
            #[inline]
            pub fn at(&self, mut offset: usize) -> $span<'static> {
                match &self.0 {
                    Segments::One(only) => only.0.skip(offset),
                    Segments::Many(all) => {
                        for Lent(span) in all {
                            if offset < span.len() {
                                return span.skip(offset);
                            }
                            offset -= span.len();
                        }
                        $span::EMPTY
                    }
                }
            }
        }

        impl From<$span<'static>> for $name {
            #[inline]
            fn from(span: $span<'static>) -> Self {
                Self(Segments::One(Lent(span)))
            }
        }

        impl FromIterator<$span<'static>> for $name {
            #[inline]
            fn from_iter<I: IntoIterator<Item = $span<'static>>>(spans: I) -> Self {
                let mut spans = spans.into_iter().filter(|span| !span.is_empty());
                let first = spans.next().unwrap_or($span::EMPTY);
                match spans.next() {
                    None => first.into(),
                    Some(second) => {
                        Self(Segments::Many([first, second].into_iter().chain(spans).map(Lent).collect()))
                    }
                }
            }
        }
    };
}

#[derive(Clone, Debug)]
enum Segments<S> {
    One(Lent<S>),
    Many(Box<[Lent<S>]>),
}

segments! {
    /// Lent memory that an operation reads.
    Gather of Span
}

segments! {
    /// Lent memory that an operation writes.
    Scatter of SpanMut
}

impl Gather {
    /// All the bytes, if they are in one piece.
    #[inline]
    pub fn contiguous(&self) -> Option<Span<'static>> {
        match self.0 {
            Segments::One(only) => Some(only.0),
            Segments::Many(_) => None,
        }
    }

    /// Fills `out` from the start of the buffer, as far as both reach.
    pub fn copy_to(&self, out: &mut [u8]) {
        copy_pieces(out, |offset| self.at(offset));
    }
}

impl Scatter {
    /// Copies as much of `source` as fits to the start of the buffer, and returns how much that was.
    #[inline]
    pub fn copy_from(&self, source: Span<'_>) -> usize {
        match &self.0 {
            Segments::One(only) => only.0.copy_from(source),
            Segments::Many(all) => {
                all.iter().fold(0, |done, span| done + span.0.copy_from(source.skip(done)))
            }
        }
    }

    /// Fills `out` from the start of the buffer, as far as both reach.
    pub fn copy_to(&self, out: &mut [u8]) {
        copy_pieces(out, |offset| self.at(offset).as_span());
    }
}

fn copy_pieces(out: &mut [u8], piece_at: impl Fn(usize) -> Span<'static>) {
    let out = SpanMut::from(out);
    let mut done = 0;
    while let copied @ 1.. = out.skip(done).copy_from(piece_at(done)) {
        done += copied;
    }
}
