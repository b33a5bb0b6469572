//! Serving a peer's writes, reads and atomics on our regions.

use ripstop_memory::{Atomic, Span, SpanMut};

use crate::completion::{Completion, Denial, Kind, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::FRAME_PAYLOAD_MAX;
use crate::peer::link::{Inflow, Link, LinkId};
use crate::rma::regions::{Access, Cursor, Remote};

/// A write whose body is arriving.
#[derive(Clone, Copy)]
pub(crate) struct Landing {
    /// Once denied, the rest of the body is dropped.
    pub place: Result<Cursor, Denial>,
    len: usize,
    left: usize,
    data: Option<u64>,
}

impl<R: Reporter> Engine<R> {
    #[inline(always)]
    pub(crate) fn on_write(
        &mut self,
        id: LinkId,
        remote: Remote,
        len: usize,
        data: Option<u64>,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        let checked = self.permit(id, (remote, len), Access { read: false, write: true }, data);
        if checked.is_err() {
            self.links[id].guesses.check()?;
        }
        if len > FRAME_PAYLOAD_MAX {
            let place = checked.map(|(_, cursor)| cursor);
            self.links[id].inflow = Some(Inflow::Write(Landing { place, len, left: len, data }));
            return Ok(());
        }
        if let Ok((memory, _)) = checked {
            memory.copy_from(payload);
            self.report_write(id, remote.key, len, data);
        }
        self.conclude(id, checked.map(drop));
        Ok(())
    }

    pub(crate) fn on_write_chunk(
        &mut self,
        id: LinkId,
        mut landing: Landing,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) {
        let memory =
            landing.place.and_then(|cursor| self.regions.resolve(&cursor).ok_or(Denial::Interrupted));
        let landed = match memory {
            Ok(memory) => fill(memory),
            Err(_) => self.swallow(landing.left, fill),
        };
        landing.left -= landed;
        landing.place = memory.and(landing.place).map(|mut cursor| {
            cursor.advance(landed);
            cursor
        });
        self.links[id].inflow = (landing.left > 0).then_some(Inflow::Write(landing));
        if landing.left == 0 {
            let Landing { place, len, data, .. } = landing;
            let outcome = place.map(|cursor| self.report_write(id, cursor.key, len, data));
            self.conclude(id, outcome);
        }
    }

    #[inline(always)]
    pub(crate) fn on_read(&mut self, id: LinkId, remote: Remote, len: usize) -> Result<(), Violation> {
        let Link { answers, guesses, .. } = &mut self.links[id];
        match self.regions.check((remote, len), Access { read: true, write: false }, || guesses) {
            Ok((_, cursor)) if len > FRAME_PAYLOAD_MAX => answers.stream(cursor),
            Ok((memory, _)) => {
                answers.reply(len).copy_from(memory.as_span());
                self.report_access(id, Kind::RemoteRead, 0, None);
            }
            Err(denial) => {
                guesses.check()?;
                answers.conclude(Err(denial));
            }
        }
        self.activate(id);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn on_atomic(
        &mut self,
        id: LinkId,
        (remote, len): (Remote, usize),
        (atomic, fetch): (Atomic, bool),
        data: Option<u64>,
        inputs: Span<'_>,
    ) -> Result<(), Violation> {
        if len > FRAME_PAYLOAD_MAX || !len.is_multiple_of(atomic.datatype().size()) {
            return Err(Violation("an atomic of an impossible length"));
        }
        let access = Access { read: fetch, write: atomic.operator().inputs() > 0 };
        match self.permit(id, (remote, len), Access { read: access.read || !access.write, ..access }, data) {
            Ok((memory, _)) => {
                atomic.apply(memory, inputs, self.links[id].answers.reply(if fetch { len } else { 0 }));
                if access.write {
                    self.reporter.region_written(remote.key);
                }
                self.report_access(
                    id,
                    if fetch { Kind::RemoteFetchAtomic } else { Kind::RemoteAtomic },
                    len,
                    data,
                );
                self.activate(id);
            }
            Err(denial) => {
                self.links[id].guesses.check()?;
                self.conclude(id, Err(denial));
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn permit(
        &mut self,
        id: LinkId,
        range: (Remote, usize),
        access: Access,
        data: Option<u64>,
    ) -> Result<(SpanMut<'static>, Cursor), Denial> {
        if data.is_some() && !self.reporter.has_room() {
            return Err(Denial::NoRoom);
        }
        self.regions.check(range, access, || &mut self.links[id].guesses)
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

    #[inline(always)]
    fn report_write(&mut self, id: LinkId, key: u64, len: usize, data: Option<u64>) {
        self.reporter.region_written(key);
        self.report_access(id, Kind::RemoteWrite, len, data);
    }

    #[inline(always)]
    pub(crate) fn report_access(&mut self, id: LinkId, kind: Kind, len: usize, data: Option<u64>) {
        let source = Some(self.links[id].peer);
        self.reporter.report(
            &Completion { len, data, source, ..Completion::of(0, kind, data.is_none()) },
            &self.peers,
        );
    }
}
