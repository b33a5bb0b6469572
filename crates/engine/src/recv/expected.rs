//! The commonest frame: a whole message whose receive is found at once.

use ripstop_memory::{INLINE_COPY_MAX, Span, SpanMut};

use crate::completion::Reporter;
use crate::engine::Engine;
use crate::limits::MESSAGE_OVERHEAD;
use crate::operations::{Operations, Receive, ReceiveId, Role, Ticket};
use crate::peer::credit::CreditKind;
use crate::peer::link::{LinkId, Standing};
use crate::peer::peers::{PeerId, Peers};
use crate::recv::matching::{Envelope, Mark, Posted};
use crate::recv::queue::Recent;
use crate::recv::receive::describe;
use crate::wire::{Frame, Header, Label};

/// All that taking such messages from one link needs, looked up once for a run of them.
struct Expecting<'a, R> {
    source: PeerId,
    /// What is left of the link's quiet allowance.
    allowance: usize,
    posted: &'a mut Posted<ReceiveId>,
    operations: &'a mut Operations,
    reporter: &'a mut R,
    peers: &'a Peers,
}

impl<R: Reporter> Expecting<'_, R> {
    /// `HASHED` may be `false` only while [`Engine::matches_in_order`]. If this returns `false`, nothing has happened.
    #[inline(always)]
    fn take<const HASHED: bool>(&mut self, header: &Header, payload: Span<'_>) -> bool {
        let len = payload.len();
        let Some(label) = Frame::decode_whole_message(header, len) else { return false };
        let Some(allowance) = self.allowance.checked_sub(len + MESSAGE_OVERHEAD) else { return false };
        // The tag as it came, which spares choosing between it and 0.
        let (tag, is_tagged) = (Frame::tag(header), label.tag.is_some());
        let mark = Mark::new(self.source, is_tagged, tag);
        let envelope = Envelope { source: self.source, label: Label { tag: Some(tag), ..label }, len };
        let Operations { receives, recent, .. } = self.operations;
        if HASHED && let Some(id) = self.posted.likeliest(mark) {
            let Some(place) = receives.get(id).and_then(|receive| receive.place_for(mark, len)) else {
                return false;
            };
            let Some((ticket, receive)) = receives.vacate(id) else { return false };
            deliver_whole(self.reporter, self.peers, ticket, &envelope, (place, payload));
            self.posted.remove(id, &receive.filter);
        } else {
            let found = match recent.is_indexed() {
                true if !HASHED => None,
                true => recent.take_indexed(mark, |it| it.buffer.len() >= len),
                false => recent.take_front(|it| it.filter.takes(mark) && it.buffer.len() >= len),
            };
            let Some(Recent { ticket, buffer, .. }) = found else { return false };
            deliver_whole(self.reporter, self.peers, ticket, &envelope, (buffer, payload));
        }
        self.allowance = allowance;
        true
    }
}

/// Ends a receive that has room for its message, and needs no entry in the table.
#[inline(always)]
pub(super) fn deliver_whole(
    reporter: &mut impl Reporter,
    peers: &Peers,
    ticket: Ticket,
    envelope: &Envelope,
    (place, payload): (SpanMut<'_>, Span<'_>),
) {
    place.copy_from(payload);
    ticket.redeem(
        reporter,
        peers,
        #[inline(always)]
        |completion| describe(completion, envelope),
    );
}

impl Receive {
    /// Its buffer, if it takes a message whole and into one segment.
    #[inline(always)]
    fn place_for(&self, mark: Mark, len: usize) -> Option<SpanMut<'static>> {
        let takes = self.filter.takes(mark) && matches!(self.role, Role::Single);
        self.buffer.contiguous().filter(|buffer| takes && buffer.len() >= len)
    }
}

impl<R: Reporter> Engine<R> {
    /// Whether no posted receive is in an index.
    #[inline(always)]
    pub(crate) fn matches_in_order(&self) -> bool {
        self.posted.is_empty() && !self.operations.recent.is_indexed()
    }

    /// Gives `None` unless the link is in the usual state.
    #[inline(always)]
    fn expect<T>(&mut self, id: LinkId, work: impl FnOnce(&mut Expecting<'_, R>) -> T) -> Option<T> {
        let link = &mut self.links[id];
        if link.standing != Standing::Established || link.inflow.is_some() {
            return None;
        }
        let credit = &mut link.receive_credit[CreditKind::Bytes];
        let allowance = credit.quiet_allowance();
        let mut expecting = Expecting {
            source: link.source,
            allowance,
            posted: &mut self.posted,
            operations: &mut self.operations,
            reporter: &mut self.reporter,
            peers: &self.peers,
        };
        let outcome = work(&mut expecting);
        credit.pass(allowance - expecting.allowance);
        Some(outcome)
    }

    /// If this returns `false`, nothing has happened.
    #[inline(always)]
    pub(crate) fn take_expected(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        match (!self.matches_in_order(), payload.len() <= INLINE_COPY_MAX) {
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
            && self.expect(
                id,
                #[inline(always)]
                |it| it.take::<HASHED>(header, payload),
            ) == Some(true)
    }

    /// Takes as many as come, and returns the frame that was not one.
    #[inline(never)]
    pub(crate) fn take_expected_run<'a, const HASHED: bool>(
        &mut self,
        id: LinkId,
        frames: &mut impl Iterator<Item = (Header, Span<'a>)>,
    ) -> Option<(Header, Span<'a>)> {
        let rest = self.expect(
            id,
            #[inline(always)]
            |expecting| loop {
                let (header, payload) = frames.next()?;
                if !expecting.take::<HASHED>(&header, payload) {
                    return Some((header, payload));
                }
            },
        );
        rest.unwrap_or_else(|| frames.next())
    }
}
