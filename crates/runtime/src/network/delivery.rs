//! Receivers that stand between a path and its link or engine.

use ripstop_engine::{Engine, Header, Lane, LinkId, Reporter, Violation};
use ripstop_link::{Closed, Receiver};
use ripstop_memory::{Span, SpanMut};
use ripstop_transport::Count;

/// Passes a local link's records straight to the engine.
pub(super) struct Direct<'a, R> {
    pub engine: &'a mut Engine<R>,
    pub link: LinkId,
}

fn broken(violation: Violation) -> Closed {
    Closed::Broken(violation.0)
}

impl<R: Reporter> Receiver for Direct<'_, R> {
    #[inline(always)]
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.engine.handle_frame(self.link, header, payload).map_err(broken)
    }

    #[inline(always)]
    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        self.engine.handle_frames(self.link, frames).map_err(broken)
    }

    #[inline]
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        Lane::try_from(lane).and_then(|lane| self.engine.handle_chunk(self.link, lane, fill)).map_err(broken)
    }
}

/// Adds up the payloads that pass, for the summary.
pub(super) struct Counted<'a, T> {
    pub receiver: &'a mut T,
    pub bytes: &'a Count,
}

/// `Iterator::inspect` would not be inlined.
struct CountedFrames<'a, I> {
    frames: &'a mut I,
    bytes: usize,
}

impl<'a, I: Iterator<Item = (Header, Span<'a>)>> Iterator for CountedFrames<'_, I> {
    type Item = I::Item;

    #[inline(always)]
    fn next(&mut self) -> Option<I::Item> {
        let (header, payload) = self.frames.next()?;
        self.bytes += payload.len();
        Some((header, payload))
    }
}

impl<T: Receiver> Receiver for Counted<'_, T> {
    #[inline(always)]
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.bytes.add(payload.len());
        self.receiver.frame(header, payload)
    }

    #[inline(always)]
    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        let mut counted = CountedFrames { frames, bytes: 0 };
        let handled = self.receiver.frames(&mut counted);
        self.bytes.add(counted.bytes);
        handled
    }

    #[inline]
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        self.receiver.chunk(lane, |place| {
            let filled = fill(place);
            self.bytes.add(filled);
            filled
        })
    }

    fn frees_a_send(&self) -> bool {
        self.receiver.frees_a_send()
    }

    fn may_resume(&self) -> bool {
        self.receiver.may_resume()
    }

    fn unwritable(&mut self, lane: u8) -> Result<(), Closed> {
        self.receiver.unwritable(lane)
    }
}
