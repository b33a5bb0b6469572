//! Accesses that name several of the target's segments, or none.
//!
//! The segments travel in a frame of their own, which the next [`Frame::Listed`] refers to. That is one request, with
//! one body and one answer, so it is ordered, cancelled and counted as any other. A list whose request is cancelled
//! before it leaves is simply replaced by the next.

use ripstop_memory::{Gather, Scatter, Span, SpanMut};
use smallvec::SmallVec;

use crate::completion::{Kind, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::{Limit, SEGMENTS_MAX, TRANSFER_MAX};
use crate::operations::{Request, TransmitId};
use crate::peer::link::{Link, LinkId};
use crate::peer::peers::PeerId;
use crate::rma::regions::{Remote, Segment};
use crate::rma::target::Verb;
use crate::send::post::{AtomicRequest, Options, PostError};
use crate::sink::Sink;
use crate::wire::Frame;

/// A key, an address and a length.
const ENTRY_LEN: usize = 3 * 8;

/// An operation's segments, unless it has just one. It takes one word of every slot in the table.
pub(crate) type List = Option<Box<SmallVec<[Segment; SEGMENTS_MAX]>>>;

/// Makes `payload` that of a [`Frame::Segments`].
pub fn encode_segments(segments: impl Iterator<Item = Segment>, payload: &mut Vec<u8>) {
    payload.clear();
    let words = segments.flat_map(|Segment { remote, len }| [remote.key, remote.address, len as u64]);
    payload.extend(words.flat_map(u64::to_le_bytes));
}

/// Makes `segments` those of a [`Frame::Segments`].
pub fn decode_segments(payload: Span<'_>, segments: &mut Vec<Segment>) -> Result<(), Violation> {
    if payload.len() > SEGMENTS_MAX * ENTRY_LEN || !payload.len().is_multiple_of(ENTRY_LEN) {
        return Err(Violation("a list of segments of an impossible length"));
    }
    segments.clear();
    for start in (0..payload.len()).step_by(ENTRY_LEN) {
        let mut words = [[0; 8]; 3];
        SpanMut::from(words.as_flattened_mut()).copy_from(payload.skip(start));
        let [key, address, len] = words.map(u64::from_le_bytes);
        if len > TRANSFER_MAX as u64 {
            return Err(Violation("a segment of over a terabyte"));
        }
        segments.push(Segment { remote: Remote { key, address }, len: len as usize });
    }
    Ok(())
}

impl Link {
    /// Writes an operation's list, unless that has been done. Returns whether it has left.
    #[cold]
    pub(crate) fn write_list(
        &mut self,
        sink: &mut impl Sink,
        (id, op): (LinkId, TransmitId),
        segments: &[Segment],
        scratch: &mut Vec<u8>,
    ) -> bool {
        if self.last_listed != op {
            encode_segments(segments.iter().copied(), scratch);
            if sink.send(id, &Frame::Segments.encode(), scratch.as_slice().into()) {
                self.last_listed = op;
            }
        }
        self.last_listed == op
    }
}

impl<R: Reporter> Engine<R> {
    /// [`Engine::write`] to these segments, one after another. They must have room for the body, and those that get
    /// none of it are ignored. If any is denied, none is touched.
    pub fn write_segments(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        let (remote, list) = self.trim_segments(segments, body.len())?;
        let buffers = ([body, &Gather::EMPTY], &Scatter::EMPTY);
        self.post(sink, peer, Kind::Write, (Request::Write { remote, data }, list), buffers, options)
    }

    /// The same for [`Engine::read`].
    pub fn read_segments(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let place = self.trim_segments(segments, result.len())?;
        self.post_read(sink, peer, place, result, Options { inject: false, ..options })
    }

    /// The same for [`Engine::atomic`].
    pub fn atomic_segments(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        let len = request.target_len()?;
        let (remote, list) = self.trim_segments(segments, len)?;
        let ((kind, queued), nothing) = (request.at(remote, len), Scatter::EMPTY);
        let buffers = ([&request.operands, &request.comparands], request.result.as_ref().unwrap_or(&nothing));
        self.post(sink, peer, kind, (queued, list), buffers, options)
    }

    /// Cuts segments down to the `len` bytes that are used. An empty access keeps its first, whose key is checked.
    fn trim_segments(
        &mut self,
        segments: impl ExactSizeIterator<Item = Segment>,
        len: usize,
    ) -> Result<(Remote, List), PostError> {
        if segments.len() > SEGMENTS_MAX {
            return Err(PostError::Invalid("more remote segments than rma_iov_limit"));
        }
        let (mut used, mut left) = (SmallVec::<[Segment; SEGMENTS_MAX]>::new(), len);
        if !self.reporter.has_memory() {
            return Err(self.reach(Limit::Memory));
        }
        for Segment { remote, len: room } in segments {
            let taken = room.min(left);
            if taken > 0 || (len == 0 && used.is_empty()) {
                used.push(Segment { remote, len: taken });
            }
            left -= taken;
        }
        match used[..] {
            _ if left > 0 => Err(PostError::Invalid("the remote segments are shorter than the local buffer")),
            [only] => Ok((only.remote, None)),
            _ => Ok((Remote { key: 0, address: 0 }, Some(Box::new(used)))),
        }
    }

    #[cold]
    pub(crate) fn on_listed(
        &mut self,
        id: LinkId,
        verb: Verb,
        len: usize,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        let mut segments = std::mem::take(&mut self.links[id].segments);
        if segments.iter().map(|segment| segment.len).sum::<usize>() != len {
            return Err(Violation("an access that is not as long as its segments"));
        }
        self.serve(id, &segments, verb, payload)?;
        segments.clear();
        self.links[id].segments = segments;
        Ok(())
    }
}
