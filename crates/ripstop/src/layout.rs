//! Which parts of a region or a window an access touches.

use std::ops::Range;

use crate::{Denial, Error, Outcome, Result};

pub(crate) const WRONG_LENGTH: Error = Error::Invalid("the data and the layout differ in length");
pub(crate) const NO_MEMORY_FOR_READ: Error = Error::Invalid("there is no memory for a read of that length");

/// Equal blocks at equal distances: in bytes for a region, and in elements for a window. The local side
/// of an access is always packed. A range converts to a single block.
///
/// ```
/// # use ripstop::Layout;
/// // Column 3 of a matrix with 10 rows of 8, stored row by row.
/// let column = Layout::strided(3, 1, 8, 10);
/// assert_eq!(column.len(), 10);
/// assert_eq!(Layout::from(16..24).len(), 8);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    start: usize,
    block: usize,
    stride: usize,
    count: usize,
}

impl Layout {
    /// `count` blocks of length `block`: the first at `start`, and each `stride` after the one before.
    #[inline]
    pub const fn strided(start: usize, block: usize, stride: usize, count: usize) -> Layout {
        Layout { start, block, stride, count }
    }

    /// The length of all its blocks together.
    #[inline]
    pub const fn len(&self) -> usize {
        self.block.saturating_mul(self.count)
    }

    /// Whether it touches nothing.
    pub const fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether no element of this size is cut by the end of a block.
    pub(crate) fn has_whole(self, size: usize) -> bool {
        self.block.is_multiple_of(size)
    }

    /// Whether every element of this size lies at a multiple of it.
    #[inline]
    pub(crate) fn is_aligned(self, size: usize) -> bool {
        self.start.is_multiple_of(size) && (self.count <= 1 || self.stride.is_multiple_of(size))
    }

    /// Its offset, if it is one block.
    #[inline]
    pub(crate) fn single(self) -> Option<usize> {
        (self.count == 1).then_some(self.start)
    }

    /// Where its last block ends. What overflows is out of any bounds.
    #[inline]
    pub(crate) fn end(self) -> usize {
        self.stride
            .saturating_mul(self.count.saturating_sub(1))
            .saturating_add(self.start)
            .saturating_add(self.block)
    }

    /// Checks it against the length of its region.
    #[inline]
    pub(crate) fn check(self, region_len: usize) -> Result<()> {
        if self.count > 1 && self.stride < self.block {
            return Err(Error::Invalid("a layout's blocks overlap: its stride is less than its block"));
        }
        if self.end() > region_len || self.end() == usize::MAX {
            return Err(Error::Denied(Denial::OutOfBounds, Outcome::NeverLeft));
        }
        Ok(())
    }

    /// From elements of `size` to bytes. What overflows is out of any bounds.
    #[inline]
    pub(crate) fn scaled(self, size: usize) -> Layout {
        let [start, block, stride] = [self.start, self.block, self.stride].map(|n| n.saturating_mul(size));
        Layout { start, block, stride, ..self }
    }

    /// Blocks that touch are one.
    fn merged(self) -> Layout {
        let touching = self.stride == self.block || self.is_empty();
        if touching { Layout { block: self.len(), count: 1, ..self } } else { self }
    }

    /// How many pieces [`Layout::pieces`] gives.
    pub(crate) fn piece_count(self, longest: usize) -> usize {
        let Layout { block, count, .. } = self.merged();
        block.div_ceil(longest).saturating_mul(count)
    }

    /// For each contiguous piece of a checked layout, its remote offset and its place in the packed bytes.
    pub(crate) fn pieces(self, longest: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Layout { start, block, stride, count } = self.merged();
        (0..count).flat_map(move |index| {
            (0..block).step_by(longest).map(move |within| {
                let packed = index * block + within;
                (start + index * stride + within, packed..packed + longest.min(block - within))
            })
        })
    }

    /// A checked layout as layouts of at most `blocks` blocks and `longest` in length, in order.
    pub(crate) fn split(self, blocks: usize, longest: usize) -> impl Iterator<Item = Layout> {
        let Layout { start, block, stride, count } = self.merged();
        let step = (longest / block.max(1)).clamp(1, blocks);
        (0..count).step_by(step).flat_map(move |index| {
            (0..block).step_by(longest).map(move |within| Layout {
                start: start + index * stride + within,
                block: longest.min(block - within),
                stride,
                count: step.min(count - index),
            })
        })
    }
}

impl From<Range<usize>> for Layout {
    #[inline]
    fn from(range: Range<usize>) -> Layout {
        Layout::strided(range.start, range.len(), range.len(), 1)
    }
}
