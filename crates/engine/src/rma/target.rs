//! Serving a peer's writes, reads and atomics on our regions.
//!
//! Each first tries its commonest case, a short access to one span. [`Engine::serve`] takes all the others.

use ripstop_memory::{Atomic, Span, SpanMut};
use smallvec::SmallVec;

use crate::completion::{Completion, Denial, Kind, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::FRAME_PAYLOAD_MAX;
use crate::peer::link::{Inflow, Link, LinkId};
use crate::rma::landing::Landing;
use crate::rma::regions::{Access, Segment};
use crate::rma::stride::Stride;

/// What a request does, wherever that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Verb {
    Write { data: Option<u64> },
    Read,
    Atomic { atomic: Atomic, fetch: bool, data: Option<u64> },
}

impl Verb {
    #[inline(always)]
    fn access(self) -> Access {
        match self {
            Verb::Write { .. } => Access { read: false, write: true },
            Verb::Read => Access { read: true, write: false },
            Verb::Atomic { atomic, fetch, .. } => {
                let write = atomic.operator().inputs() > 0;
                Access { read: fetch || !write, write }
            }
        }
    }

    #[inline(always)]
    fn data(self) -> Option<u64> {
        match self {
            Verb::Write { data } | Verb::Atomic { data, .. } => data,
            Verb::Read => None,
        }
    }

    /// How many bytes a request brings, if it is for `len` of the target's.
    #[inline(always)]
    pub(crate) fn body_len(self, len: usize) -> Result<usize, Violation> {
        match self {
            Verb::Write { .. } => Ok(len),
            Verb::Read => Ok(0),
            Verb::Atomic { atomic, .. } => {
                let inputs = len * atomic.operator().inputs();
                let fits = inputs <= FRAME_PAYLOAD_MAX && len <= FRAME_PAYLOAD_MAX;
                let is_possible = fits && len.is_multiple_of(atomic.datatype().size());
                is_possible.then_some(inputs).ok_or(Violation("an atomic of an impossible length"))
            }
        }
    }
}

/// The memory of a short access, in order.
type Pieces = SmallVec<[SpanMut<'static>; 2]>;

impl<R: Reporter> Engine<R> {
    #[inline(always)]
    pub(crate) fn on_access(
        &mut self,
        id: LinkId,
        segment: Segment,
        verb: Verb,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        if segment.len <= FRAME_PAYLOAD_MAX
            && self.has_room_for(verb)
            && let Some(memory) = self.regions.try_find(segment, verb.access())
        {
            match verb {
                Verb::Write { .. } => _ = memory.copy_from(payload),
                Verb::Read => _ = self.links[id].answers.reply(segment.len).copy_from(memory.as_span()),
                Verb::Atomic { atomic, fetch, .. } => atomic.apply(
                    memory,
                    payload,
                    self.links[id].answers.reply(if fetch { segment.len } else { 0 }),
                ),
            }
            if verb.access().write {
                self.reporter.region_written(segment.remote.key);
            }
            self.end_access(id, verb, segment.len);
            return Ok(());
        }
        std::hint::cold_path();
        self.serve(id, &[segment], verb, payload)
    }

    #[inline(always)]
    fn has_room_for(&self, verb: Verb) -> bool {
        verb.data().is_none() || self.reporter.has_room()
    }

    /// After a short access has been carried out. Any but a write has its answer by then.
    #[inline(always)]
    fn end_access(&mut self, id: LinkId, verb: Verb, len: usize) {
        match verb {
            Verb::Write { data } => {
                self.report_access(id, Kind::RemoteWrite, len, data);
                return self.conclude(id, Ok(()));
            }
            Verb::Read => self.report_access(id, Kind::RemoteRead, 0, None),
            Verb::Atomic { fetch, data, .. } => self.report_access(
                id,
                if fetch { Kind::RemoteFetchAtomic } else { Kind::RemoteAtomic },
                len,
                data,
            ),
        }
        self.activate(id);
    }

    /// Takes any access. Every segment is checked before one is touched.
    #[inline(never)]
    pub(crate) fn serve(
        &mut self,
        id: LinkId,
        segments: &[Segment],
        verb: Verb,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        let len = segments.iter().map(|segment| segment.len).sum();
        let permitted = self.permit(id, segments, verb);
        let link = &mut self.links[id];
        if permitted.is_err() {
            link.guesses.check()?;
        }
        match (verb, permitted) {
            (Verb::Write { data }, _) if len > FRAME_PAYLOAD_MAX => {
                let first = permitted.map(|()| link.cursors[0]);
                link.inflow = Some(Inflow::Write(Landing::new(first, len, data)));
            }
            (Verb::Read, Ok(())) if len > FRAME_PAYLOAD_MAX => {
                link.answers.stream(&link.cursors);
                self.activate(id);
            }
            _ => match permitted.and_then(|()| self.pieces(id, verb)) {
                Ok(pieces) => self.carry_out(id, (&pieces, len), verb, payload),
                Err(denial) => self.conclude(id, Err(denial)),
            },
        }
        Ok(())
    }

    /// Gives the link a cursor for each segment.
    fn permit(&mut self, id: LinkId, segments: &[Segment], verb: Verb) -> Result<(), Denial> {
        if !self.has_room_for(verb) {
            return Err(Denial::NoRoom);
        }
        let Link { cursors, guesses, .. } = &mut self.links[id];
        cursors.clear();
        for &segment in segments {
            cursors.push(self.regions.check(segment, verb.access(), guesses)?);
        }
        Ok(())
    }

    fn pieces(&self, id: LinkId, verb: Verb) -> Result<Pieces, Denial> {
        let element = if let Verb::Atomic { atomic, .. } = verb { atomic.datatype().size() } else { 1 };
        let mut pieces = Pieces::new();
        for mut cursor in self.links[id].cursors.iter().copied() {
            while cursor.left > 0 {
                let piece = self.regions.reach(&cursor, verb.access().write, Stride::MAX)?;
                if !piece.len().is_multiple_of(element) {
                    return Err(Denial::SplitElement);
                }
                cursor.advance(piece.len());
                pieces.push(piece);
            }
        }
        Ok(pieces)
    }

    fn carry_out(&mut self, id: LinkId, (pieces, len): (&Pieces, usize), verb: Verb, payload: Span<'_>) {
        let reply = match verb {
            Verb::Write { .. } => SpanMut::EMPTY,
            Verb::Atomic { fetch: false, .. } => self.links[id].answers.reply(0),
            Verb::Read | Verb::Atomic { .. } => self.links[id].answers.reply(len),
        };
        let mut done = 0;
        for &piece in pieces {
            match verb {
                Verb::Write { .. } => _ = piece.copy_from(payload.skip(done)),
                Verb::Read => _ = reply.skip(done).copy_from(piece.as_span()),
                Verb::Atomic { atomic, .. } => {
                    self.scratch.clear();
                    for start in [done, len + done] {
                        payload.skip(start).take(piece.len()).append_to(&mut self.scratch);
                    }
                    atomic.apply(piece, self.scratch.as_slice().into(), reply.skip(done));
                }
            }
            done += piece.len();
        }
        if verb.access().write {
            self.report_regions(id);
        }
        self.end_access(id, verb, len);
    }

    /// Queues the answer to a request that returns no bytes.
    #[inline(always)]
    pub(crate) fn conclude(&mut self, id: LinkId, outcome: Result<(), Denial>) {
        let link = &mut self.links[id];
        link.answers.conclude(outcome);
        if !link.active {
            self.activate(id);
        }
    }

    /// Reports each region that the link's cursors are in as written, once.
    pub(super) fn report_regions(&mut self, id: LinkId) {
        let cursors = &self.links[id].cursors;
        for (index, cursor) in cursors.iter().enumerate() {
            if cursors[..index].iter().all(|earlier| earlier.key != cursor.key) {
                self.reporter.region_written(cursor.key);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn report_access(&mut self, id: LinkId, kind: Kind, len: usize, data: Option<u64>) {
        let source = Some(self.links[id].source);
        self.reporter.report(
            &Completion { len, data, source, ..Completion::of(0, kind, data.is_none()) },
            &self.peers,
        );
    }
}
