//! The fence around raw memory.
//!
//! A caller lends ripstop memory that Rust references cannot describe: it may be uninitialised, two
//! operations may share it, and its owner may read it while a peer writes. [`Span`] and [`SpanMut`]
//! stand for such memory. Making one from a pointer is `unsafe`; everything after that is
//! bounds-checked, so the crates above need no `unsafe` to move data.

mod arithmetic;
#[allow(unsafe_code)]
mod atomic;
#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod long_double;
#[allow(unsafe_code)]
mod ranges;
#[allow(unsafe_code)]
mod segments;
#[allow(unsafe_code)]
mod span;

pub use arithmetic::{Datatype, Operator};
pub use atomic::{Atomic, pause_wide_atomics};
pub use copy::INLINE_COPY_MAX;
pub use ranges::{Probe, Ranges};
pub use segments::{Gather, Scatter};
pub use span::{Span, SpanMut};
