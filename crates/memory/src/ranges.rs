//! The memory of a region that is not one span: several, or addresses that may have no memory behind them.

use std::ops::Range;

use crate::span::SpanMut;

/// Whether these addresses can be read now, and written too if that is asked, without a signal.
pub type Probe = fn(Range<usize>, bool) -> bool;

/// Ranges of addresses that count as one run of bytes.
#[derive(Debug)]
pub struct Ranges {
    list: Box<[(*mut u8, usize)]>,
    len: usize,
    probe: Option<Probe>,
}

impl Ranges {
    /// With a `probe`, only the parts that pass it are given out.
    pub fn of(spans: impl Iterator<Item = SpanMut<'static>>, probe: Option<Probe>) -> Self {
        // SAFETY: a span is lent whole.
        unsafe { Ranges::from_raw(spans.map(|span| (span.as_ptr(), span.len())), probe) }
    }

    /// Each range is a start and a length, and is cut at the end of the address space.
    ///
    /// # Safety
    /// As [`SpanMut::from_raw`], for the parts that pass the `probe` or, with none, for all.
    pub unsafe fn from_raw(ranges: impl Iterator<Item = (*mut u8, usize)>, probe: Option<Probe>) -> Self {
        let list: Box<[_]> = ranges.map(|(start, len)| (start, len.min(usize::MAX - start.addr()))).collect();
        let len = list.iter().map(|&(_, len)| len).fold(0, usize::saturating_add);
        Ranges { list, len, probe }
    }

    /// The length of all together.
    #[expect(clippy::len_without_is_empty, reason = "only bounds are checked against it")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether a part may be used only straight after it has been given out.
    pub fn is_probed(&self) -> bool {
        self.probe.is_some()
    }

    /// Up to `most` contiguous bytes from `offset` on, unless they fail the probe.
    pub fn at(&self, mut offset: usize, most: usize, writes: bool) -> Option<SpanMut<'static>> {
        for &(start, len) in &self.list {
            if offset >= len {
                offset -= len;
                continue;
            }
            let start = start.wrapping_add(offset);
            let len = most.min(len - offset);
            let is_there = self.probe.is_none_or(|probe| probe(start.addr()..start.addr() + len, writes));
            // SAFETY: it lies within a range that was lent, and has passed any probe.
            return is_there.then(|| unsafe { SpanMut::from_raw(start, len) });
        }
        Some(SpanMut::EMPTY)
    }
}
