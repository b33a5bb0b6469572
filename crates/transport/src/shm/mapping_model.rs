//! A stand-in for shared memory under loom. Its words are loom's, and its payload bytes go nowhere.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

pub(crate) use loom::sync::atomic::{AtomicU64, fence};
use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::Fd;

pub(crate) fn create(_name: &str, _len: usize) -> io::Result<Fd> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) struct Mapping<const LEN: usize> {
    words: Arc<Vec<AtomicU64>>,
    first: usize,
}

impl<const LEN: usize> Mapping<LEN> {
    pub(crate) fn new(_file: impl AsFd, _offset: usize) -> io::Result<Self> {
        Ok(Mapping { words: Arc::new((0..LEN / 8).map(|_| AtomicU64::new(0)).collect()), first: 0 })
    }

    pub(crate) fn part<const PART: usize>(&self, index: usize) -> Mapping<PART> {
        Mapping { words: self.words.clone(), first: self.first + index }
    }

    pub(crate) fn span(&self, _offset: usize, _len: usize) -> Span<'_> {
        Span::EMPTY
    }

    pub(crate) fn span_mut(&self, _offset: usize, _len: usize) -> SpanMut<'_> {
        SpanMut::EMPTY
    }

    pub(crate) fn words<const N: usize>(&self, index: usize) -> &[AtomicU64; N] {
        self.words[self.first + index..].first_chunk().expect("words within the mapping")
    }

    pub(crate) fn word(&self, index: usize) -> &AtomicU64 {
        &self.words[self.first + index]
    }

    pub(crate) fn line(&self, _index: usize) -> CacheLine {
        CacheLine
    }
}

pub(crate) fn bytes_of(_words: &[AtomicU64]) -> SpanMut<'_> {
    SpanMut::EMPTY
}

/// Prefetching changes nothing that loom can see.
#[derive(Clone, Copy, Default)]
pub(crate) struct CacheLine;

impl CacheLine {
    pub(crate) fn of(_words: &[AtomicU64]) -> Self {
        CacheLine
    }

    pub(crate) fn fetch(self) {}

    pub(crate) fn claim(self) {}

    pub(crate) fn after(self, _lines: usize) -> Self {
        self
    }
}
