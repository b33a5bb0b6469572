//! What an endpoint shares with all its local peers: its doorbell, and the pool that it sends bulk from.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use ripstop_memory::{Span, SpanMut};
use ripstop_os::poller::has_hung_up;
use ripstop_os::process::Fd;

use super::bell::{self, Bell};
use super::mapping::{self, Mapping};
use crate::Closed;
use crate::record::LINE;

/// Small enough that the receiver's copy of one chunk overlaps the sender's copy of the next.
pub(crate) const CHUNK_LEN: usize = 16 << 10;
/// Only the chunks that have been used cost memory.
const CHUNKS: usize = 1024;
/// Enough in flight to keep both copies busy, and few enough to stay in cache.
const SHARE_MAX: usize = 32;

/// A multiple of every page size.
const POOL_OFFSET: usize = 64 << 10;
const POOL_LEN: usize = CHUNKS * CHUNK_LEN;

/// An endpoint's own segment.
pub struct LocalSegment {
    file: Fd,
    bell: Bell,
    pool: Mapping<POOL_LEN>,
    /// Chunks that have come back. The last is the likeliest to be in cache.
    recycled: Vec<u16>,
    /// This chunk and those after it have never been used.
    fresh: usize,
    /// The chunks of closed links, each lot until its socket hangs up.
    held_back: Vec<(Fd, Vec<u16>)>,
}

impl LocalSegment {
    /// How many doorbell bits there are. A link's bit is its index modulo this.
    pub const BELL_BITS: usize = bell::BITS;

    /// Makes one.
    pub fn new() -> io::Result<Self> {
        let file = mapping::create("ripstop-segment", POOL_OFFSET + POOL_LEN)?;
        let (bell, pool) = (Bell(Mapping::new(&file, 0)?), Mapping::new(&file, POOL_OFFSET)?);
        Ok(LocalSegment { file, bell, pool, recycled: Vec::new(), fresh: 0, held_back: Vec::new() })
    }

    /// Whether any quiet link has news.
    #[inline]
    pub fn has_rung(&self) -> bool {
        self.bell.has_rung()
    }

    /// Lists the bits that have been rung, and clears them.
    pub fn take_rings(&self, rung: impl FnMut(usize)) {
        self.bell.take(rung);
    }

    /// Rings our own doorbell, to come back to a link.
    pub fn remind(&self, bit: usize) {
        self.bell.ring(bit);
    }

    /// Has quiet links wake us through their sockets. Returns `false` if one has news already.
    pub fn fall_asleep(&self) -> bool {
        self.bell.fall_asleep()
    }

    /// Whether idle links should be made to give their chunks back.
    pub fn is_low(&self) -> bool {
        self.share() < SHARE_MAX
    }

    pub(crate) fn hold_back(&mut self, socket: Fd, chunks: Vec<u16>) {
        self.held_back.push((socket, chunks));
    }

    /// Takes back the chunks of closed links whose peers have gone, and says if any are left.
    pub fn awaits_readers(&mut self) -> bool {
        let gone = self.held_back.extract_if(.., |(socket, _)| has_hung_up(&*socket));
        self.recycled.extend(gone.flat_map(|(_, chunks)| chunks));
        !self.held_back.is_empty()
    }

    /// How many chunks one link may hold. It shrinks as the pool empties, so stopped peers cannot drain it.
    #[inline]
    pub(crate) fn share(&self) -> usize {
        (self.recycled.len() + CHUNKS - self.fresh).div_ceil(8).min(SHARE_MAX)
    }

    #[inline]
    pub(crate) fn has_recycled(&self) -> bool {
        !self.recycled.is_empty()
    }

    /// A free chunk. There is one while the share is not zero.
    #[inline]
    pub(crate) fn take_chunk(&mut self) -> u16 {
        self.recycled.pop().unwrap_or_else(|| {
            self.fresh += 1;
            self.fresh as u16 - 1
        })
    }

    #[inline]
    pub(crate) fn place(&self, offset: usize, len: usize) -> SpanMut<'_> {
        self.pool.span_mut(offset, len)
    }

    /// The chunk that would be taken after `taken` others, if it has been used before.
    pub(crate) fn upcoming(&self, taken: usize) -> Option<u16> {
        self.recycled.iter().nth_back(taken).copied()
    }

    /// Takes lines that nobody is reading away from the cores that once did. A prefetch would be dropped.
    pub(crate) fn own(&self, offset: usize, len: usize) {
        (offset..offset + len).step_by(LINE).for_each(|line| self.pool.word(line / 8).store(0, Relaxed));
    }

    #[inline]
    pub(crate) fn recycle(&mut self, chunk: u16) {
        self.recycled.push(chunk);
    }
}

impl AsFd for LocalSegment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A peer's segment.
pub(crate) struct PeerSegment {
    pub bell: Bell,
    pool: Mapping<POOL_LEN, false>,
}

impl PeerSegment {
    pub(crate) fn map(file: &Fd) -> io::Result<Self> {
        Ok(PeerSegment { bell: Bell(Mapping::new(file, 0)?), pool: Mapping::new(file, POOL_OFFSET)? })
    }

    /// Starts to fetch where the next frames' payloads are likely to be.
    #[inline(always)]
    pub(crate) fn prefetch_after(&self, offset: usize, len: usize) {
        let start = self.pool.line((offset % POOL_LEN + len.max(4 * LINE)) / 8);
        (0..len.div_ceil(LINE).min(8)).for_each(|lines| start.after(lines).fetch());
    }

    #[inline]
    pub(crate) fn payload(&self, offset: usize, len: usize) -> Result<Span<'_>, Closed> {
        if len > CHUNK_LEN || offset > POOL_LEN - len {
            return Err(Closed::Broken("a chunk outside its pool"));
        }
        Ok(self.pool.span(offset, len))
    }
}
