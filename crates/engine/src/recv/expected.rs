//! The commonest frame: a whole message whose receive is found at once.

use ripstop_memory::{INLINE_COPY_MAX, Span, SpanMut};

use crate::collections::table::Table;
use crate::completion::Reporter;
use crate::engine::Engine;
use crate::limits::MESSAGE_OVERHEAD;
use crate::operations::{Receive, ReceiveId, Role};
use crate::peer::credit::{CreditKind, ReceiveCredit};
use crate::peer::link::{LinkId, Standing};
use crate::peer::peers::{PeerId, Peers};
use crate::recv::matching::{Envelope, Posted};
use crate::recv::receive::describe;
use crate::wire::{Frame, Header};

/// All that taking such messages from one link needs, looked up once for a run of them.
struct Expecting<'a, R> {
    source: PeerId,
    credit: &'a mut ReceiveCredit,
    posted: &'a mut Posted<ReceiveId>,
    receives: &'a mut Table<ReceiveId, Receive>,
    reporter: &'a mut R,
    peers: &'a Peers,
}

impl<R: Reporter> Expecting<'_, R> {
    /// `HASHED` is as for [`Posted::likeliest`]. If this returns `false`, nothing has happened.
    #[inline(always)]
    fn take<const HASHED: bool>(&mut self, header: &Header, payload: Span<'_>) -> bool {
        let Some(label) = Frame::decode_plain_message(header) else { return false };
        let (len, cost) = (payload.len(), payload.len() + MESSAGE_OVERHEAD);
        if Frame::len(header) != len || !self.credit.is_quiet_after(cost) {
            return false;
        }
        let envelope = Envelope { source: self.source, label, len };
        let Some(likeliest) = self.posted.likeliest::<HASHED>(&envelope) else { return false };
        let mut place = SpanMut::EMPTY;
        let Some((ticket, _)) = self.receives.try_vacate(
            likeliest.receive,
            #[inline(always)]
            |receive| {
                receive.filter.takes(&envelope)
                    && matches!(receive.role, Role::Single)
                    && receive
                        .buffer
                        .contiguous()
                        .inspect(|&buffer| place = buffer)
                        .is_some_and(|buffer| buffer.len() >= len)
            },
        ) else {
            return false;
        };
        self.credit.pass(cost);
        self.posted.take_likeliest(likeliest);
        place.copy_from(payload);
        ticket.redeem(
            self.reporter,
            self.peers,
            #[inline(always)]
            |completion| describe(completion, &envelope),
        );
        true
    }
}

impl<R: Reporter> Engine<R> {
    #[inline(always)]
    fn expecting(&mut self, id: LinkId) -> Option<Expecting<'_, R>> {
        let link = &mut self.links[id];
        (link.standing == Standing::Established && link.inflow.is_none()).then_some(Expecting {
            source: link.peer,
            credit: &mut link.receive_credit[CreditKind::Bytes],
            posted: &mut self.posted,
            receives: &mut self.operations.receives,
            reporter: &mut self.reporter,
            peers: &self.peers,
        })
    }

    /// If this returns `false`, nothing has happened.
    #[inline(always)]
    pub(crate) fn take_expected(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        match (self.posted.has_hashed(), payload.len() <= INLINE_COPY_MAX) {
            (false, true) => self.take_one::<false, true>(id, header, payload),
            (true, true) => self.take_one::<true, true>(id, header, payload),
            (_, false) => self.take_one::<true, false>(id, header, payload),
        }
    }

    /// If `SHORT`, it makes no call before its last step, so that its values stay in registers.
    #[inline(never)]
    fn take_one<const HASHED: bool, const SHORT: bool>(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: Span<'_>,
    ) -> bool {
        (!SHORT || payload.len() <= INLINE_COPY_MAX)
            && self.expecting(id).is_some_and(|mut it| it.take::<HASHED>(header, payload))
    }

    /// Takes as many as come, and returns the frame that was not one.
    #[inline(never)]
    pub(crate) fn take_expected_run<'a, const HASHED: bool>(
        &mut self,
        id: LinkId,
        frames: &mut impl Iterator<Item = (Header, Span<'a>)>,
    ) -> Option<(Header, Span<'a>)> {
        let Some(mut expecting) = self.expecting(id) else { return frames.next() };
        loop {
            let (header, payload) = frames.next()?;
            if !expecting.take::<HASHED>(&header, payload) {
                return Some((header, payload));
            }
        }
    }
}
