//! Lists of blocks to move between two regions, and what a peer is told when one has moved.

use std::fmt;
use std::sync::Arc;

use crate::buffer::Memory;
use crate::{Buffer, Error, RegionHandle, Result};

/// The most blocks in one list.
pub const BLOCKS_MAX: usize = 1 << 20;

/// A range of a local region and one of a remote region, in bytes. `(local, remote, len)` converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// Where it starts in our region.
    pub local: usize,
    /// Where it starts in the peer's.
    pub remote: usize,
    /// Its length.
    pub len: usize,
}

impl From<(usize, usize, usize)> for Block {
    fn from((local, remote, len): (usize, usize, usize)) -> Block {
        Block { local, remote, len }
    }
}

/// A list of [`Block`]s, for [`Remote::read_blocks`](crate::Remote::read_blocks) and
/// [`write_blocks`](crate::Remote::write_blocks). It can be used again, in either direction and between any two regions
/// that are long enough. Clones share the list.
///
/// ```
/// # use ripstop::Blocks;
/// const PAGE: usize = 32 << 10;
/// let (ours, theirs) = ([7, 2, 3], [0, 40, 41]);
/// let blocks = Blocks::new(ours.iter().zip(theirs).map(|(ours, theirs)| (ours * PAGE, theirs * PAGE, PAGE)))?;
/// assert_eq!(blocks.bytes(), 3 * PAGE);
/// # Ok::<(), ripstop::Error>(())
/// ```
#[derive(Clone)]
pub struct Blocks(Arc<Prepared>);

#[derive(Default)]
pub(crate) struct Prepared {
    /// Those that follow each other in both regions are one. An empty list has one empty block, which finds out whether the region
    /// is still there.
    pub blocks: Vec<Block>,
    pub bytes: usize,
    /// How long each region must be.
    pub local_end: usize,
    pub remote_end: usize,
}

impl Blocks {
    /// Prepares a list of up to [`BLOCKS_MAX`]. They are moved in order, so where two overlap, the later one counts.
    pub fn new<B: Into<Block>>(blocks: impl IntoIterator<Item = B>) -> Result<Blocks> {
        let mut list = Prepared::default();
        for (index, block) in blocks.into_iter().map(B::into).enumerate() {
            if index == BLOCKS_MAX {
                return Err(Error::Invalid("a list has at most 1,048,576 blocks; split it"));
            }
            list.push(block).ok_or(Error::Invalid("a list's offsets and lengths are too large to add up"))?;
        }
        if list.blocks.is_empty() {
            list.blocks.push(Block { local: 0, remote: 0, len: 0 });
        }
        Ok(Blocks(Arc::new(list)))
    }

    /// The length of all its blocks together.
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    pub(crate) fn prepared(&self) -> &Prepared {
        &self.0
    }
}

impl Prepared {
    fn push(&mut self, block @ Block { local, remote, len }: Block) -> Option<()> {
        self.local_end = self.local_end.max(local.checked_add(len)?);
        self.remote_end = self.remote_end.max(remote.checked_add(len)?);
        self.bytes = self.bytes.checked_add(len)?;
        match self.blocks.last_mut() {
            Some(last) if (last.local + last.len, last.remote + last.len) == (local, remote) => {
                last.len += len
            }
            _ if len > 0 => self.blocks.push(block),
            _ => {}
        }
        Some(())
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Blocks").field("bytes", &self.bytes()).finish_non_exhaustive()
    }
}

/// What follows a list of blocks, once every one of them has landed, and never otherwise. See
/// [`Remote::write_blocks_then`](crate::Remote::write_blocks_then).
pub struct Notice {
    pub(crate) signal: Signal,
    pub(crate) body: Memory,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Signal {
    Message { tag: u64 },
    Count(RegionHandle),
}

impl Notice {
    /// An ordinary message to the owner of the remote region.
    pub fn message(tag: u64, body: impl Buffer) -> Notice {
        Notice { signal: Signal::Message { tag }, body: body.lend() }
    }

    /// Adds one to the [`Counter`](crate::Counter) with this handle. The list ends once the counter's endpoint has done that.
    pub fn count(counter: RegionHandle) -> Notice {
        Notice { signal: Signal::Count(counter), body: Memory::Vec(1u64.to_le_bytes().into()) }
    }
}

impl fmt::Debug for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Notice").field(&self.signal).finish()
    }
}
