//! What a link has sent and the peer has not acknowledged.
//!
//! Records are numbered by the byte. A chunk counts as its length, so it can be split anywhere. A frame counts
//! as the bytes that it takes here, so an acknowledgement frees a run of frames without looking at them.

use std::collections::VecDeque;

use ripstop_engine::{Header, Held, Loan};
use ripstop_memory::Span;
use zerocopy::{FromBytes, IntoBytes};

use crate::driver::Closed;
use crate::spares::Spares;

/// The copy of a longer loan would push the program's own buffers out of the cache.
const CACHED_MAX: usize = 128 << 10;

/// A frame's header and the length of its payload.
type Head = [u64; 5];

/// How many numbers a frame takes.
#[inline]
pub(crate) fn frame_len(payload: usize) -> u64 {
    (size_of::<Head>() + payload) as u64
}

#[derive(Default)]
pub(crate) struct Outbound {
    /// The first number that is unacknowledged, the first that no path has, and the first that is unused.
    pub acked: u64,
    pub next: u64,
    pub end: u64,
    frames: Vec<u8>,
    /// How many bytes of frames came before the first in `frames`, and how many bytes of chunks there have been.
    frames_before: u64,
    chunk_bytes: u64,
    chunks: VecDeque<Chunk>,
}

struct Chunk {
    start: u64,
    len: usize,
    /// The bytes of all earlier chunks.
    chunk_bytes: u64,
    lane: u8,
    body: Body,
}

pub(crate) enum Body {
    Copied(Vec<u8>),
    /// With as much of it as has been copied so far.
    Lent(Loan, Vec<u8>),
    /// Its memory could not be read.
    Void,
}

pub(crate) enum Record<'a> {
    Frame(Header, &'a [u8]),
    /// What is left of a chunk, from `skip` bytes into its body.
    Chunk {
        lane: u8,
        body: &'a Body,
        skip: usize,
        left: usize,
    },
}

impl Chunk {
    fn end(&self) -> u64 {
        self.start + self.len as u64
    }
}

impl Outbound {
    /// Returns whether there is the memory to keep a frame.
    #[inline]
    pub(crate) fn reserve_frame(&mut self, payload: usize) -> bool {
        self.frames.try_reserve(size_of::<Head>() + payload).is_ok()
    }

    #[inline(always)]
    pub(crate) fn keep_frame(&mut self, &[a, b, c, d]: &Header, payload: Span<'_>) {
        self.frames.extend_from_slice([a, b, c, d, payload.len() as u64].as_bytes());
        payload.append_to(&mut self.frames);
        self.end += frame_len(payload.len());
    }

    pub(crate) fn reserve_chunk(&mut self) -> bool {
        self.chunks.try_reserve(1).is_ok()
    }

    pub(crate) fn keep_chunk(&mut self, lane: u8, len: usize, body: Body) {
        self.chunks.push_back(Chunk { start: self.end, len, chunk_bytes: self.chunk_bytes, lane, body });
        self.end += len as u64;
        self.chunk_bytes += len as u64;
    }

    /// The index of the first chunk that ends after `number`, and where in `frames` the first frame from there is.
    fn locate(&self, number: u64) -> (usize, usize) {
        let index = self.chunks.partition_point(|chunk| chunk.end() <= number);
        let frame_bytes = match self.chunks.get(index) {
            Some(chunk) => number.min(chunk.start) - chunk.chunk_bytes,
            None => number - self.chunk_bytes,
        };
        (index, (frame_bytes - self.frames_before) as usize)
    }

    /// The record that has this number. There may be none if the peer has acknowledged half a frame.
    pub(crate) fn record(&self, number: u64) -> Result<Record<'_>, Closed> {
        let (index, offset) = self.locate(number);
        let chunk = self.chunks.get(index);
        if let Some(chunk) = chunk.filter(|chunk| chunk.start <= number) {
            let skip = (number - chunk.start) as usize;
            return Ok(Record::Chunk { lane: chunk.lane, body: &chunk.body, skip, left: chunk.len - skip });
        }
        let run = &self.frames[offset..][..(chunk.map_or(self.end, |chunk| chunk.start) - number) as usize];
        let frame = Head::read_from_prefix(run).ok().and_then(|([header @ .., len], rest)| {
            let payload = rest.get(..usize::try_from(len).ok()?)?;
            (payload.len() <= ripstop_engine::limits::FRAME_PAYLOAD_MAX)
                .then_some(Record::Frame(header, payload))
        });
        frame.ok_or(Closed::Broken("an acknowledgement of half a frame"))
    }

    /// From now on the chunk that has this number is sent as a void.
    pub(crate) fn make_void(&mut self, number: u64) {
        let (index, _) = self.locate(number);
        self.chunks[index].body = Body::Void;
    }

    pub(crate) fn acknowledge(&mut self, received: u64, spares: &mut Spares) -> Result<(), Closed> {
        if received > self.end {
            return Err(Closed::Broken("an acknowledgement of what was not sent"));
        }
        if received <= self.acked {
            return Ok(());
        }
        let (chunks, frames) = self.locate(received);
        for _ in 0..chunks {
            if let Some(Chunk { body: Body::Copied(bytes) | Body::Lent(_, bytes), .. }) =
                self.chunks.pop_front()
            {
                spares.give(bytes);
            }
        }
        // Moving the rest waits until that costs no more than writing the acknowledged part did.
        if 2 * frames >= self.frames.len() {
            self.frames.drain(..frames);
            self.frames_before += frames as u64;
        }
        (self.acked, self.next) = (received, self.next.max(received));
        Ok(())
    }

    /// Copies up to `most` more bytes of what a send has lent, which all comes before `end`. Returns whether that
    /// was the last of it, or `None` if memory has run out.
    pub(crate) fn copy_loans<'a>(
        &mut self,
        (send, end): (Held, u64),
        mut most: usize,
        lent: impl Fn(Loan) -> Option<Span<'a>>,
        spares: &mut Spares,
    ) -> Option<bool> {
        for chunk in self.chunks.iter_mut().take_while(|chunk| chunk.start < end) {
            let Body::Lent(loan, copy) = &mut chunk.body else { continue };
            let Some(bytes) = lent(*loan).filter(|_| loan.holds(send)) else { continue };
            if copy.is_empty() {
                *copy = spares.take(chunk.len)?;
                copy.clear();
            }
            let part = bytes.take(chunk.len).skip(copy.len()).take(most);
            if chunk.len > CACHED_MAX {
                part.append_uncached_to(copy)
            } else {
                part.append_to(copy)
            }
            most -= part.len();
            if copy.len() < chunk.len {
                return Some(false);
            }
            chunk.body = Body::Copied(std::mem::take(copy));
        }
        Some(true)
    }

    /// Gives back what memory it can, so that a quiet peer costs little.
    pub(crate) fn trim(&mut self) {
        if self.acked == self.end {
            (self.frames, self.chunks) = Default::default();
            self.frames_before = self.end - self.chunk_bytes;
        }
    }
}
