//! What comes in: every frame is checked and dispatched here, and eager messages are taken in.

use ripstop_memory::{Span, SpanMut};

use crate::completion::{Denial, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::{FRAME_PAYLOAD_MAX, Limit, MESSAGE_OVERHEAD};
use crate::peer::credit::CreditKind;
use crate::peer::link::{Inflow, Link, LinkId, Standing};
use crate::recv::inbox::{Content, Holder, Message, MessageId};
use crate::recv::matching::Envelope;
use crate::rma::lists::decode_segments;
use crate::rma::regions::Segment;
use crate::rma::target::Verb;
use crate::wire::{Frame, Header, Label, Lane, kind};

const ANY_KIND: u8 = 0;

/// What a sender that asked is told of its message.
type Outcome = Result<(), Denial>;

/// How much of an unwanted stream is dropped at a time.
const SWALLOW_MAX: usize = 64 << 10;

#[inline(always)]
fn check_request(link: &Link, body: usize, payload: Span<'_>) -> Result<(), Violation> {
    check_turn(link, body, payload, false)
}

/// Checks what is common to all requests: their turn, and that the frame holds the body that it should. One that
/// `may_be_urgent` can come in the middle of a write.
#[inline(always)]
fn check_turn(link: &Link, body: usize, payload: Span<'_>, may_be_urgent: bool) -> Result<(), Violation> {
    if link.inflow.is_some() && !(may_be_urgent && matches!(link.inflow, Some(Inflow::Write(_)))) {
        return Err(Violation("a request in the middle of another"));
    }
    if payload.len() != if body > FRAME_PAYLOAD_MAX { 0 } else { body } {
        return Err(Violation("a payload of the wrong length"));
    }
    link.answers.check_room()
}

impl<R: Reporter> Engine<R> {
    /// Takes a frame from a live link. The payload may be changing under a peer's hands: it is only
    /// ever copied, and is no longer than [`LONG_FRAME_MAX`](crate::limits::LONG_FRAME_MAX).
    #[inline(always)]
    pub fn handle_frame(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> Result<(), Violation> {
        match header[0] as u8 {
            kind::MESSAGE if self.take_expected(id, header, payload) => Ok(()),
            kind::MESSAGE => self.handle_kind::<{ kind::MESSAGE }>(id, header, payload),
            kind::WRITE => self.handle_kind::<{ kind::WRITE }>(id, header, payload),
            kind::ATOMIC => self.handle_kind::<{ kind::ATOMIC }>(id, header, payload),
            kind::ACK => self.handle_kind::<{ kind::ACK }>(id, header, payload),
            kind::REPLY => self.handle_kind::<{ kind::REPLY }>(id, header, payload),
            _ => self.handle_kind::<ANY_KIND>(id, header, payload),
        }
    }

    /// [`Engine::handle_frame`] for each, which is quicker for a run of messages.
    #[inline(always)]
    pub fn handle_frames<'a>(
        &mut self,
        id: LinkId,
        frames: &mut impl Iterator<Item = (Header, Span<'a>)>,
    ) -> Result<(), Violation> {
        let mut next = match self.matches_in_order() {
            true => self.take_expected_run::<false>(id, frames),
            false => self.take_expected_run::<true>(id, frames),
        };
        while let Some((header, payload)) = next {
            self.handle_frame(id, &header, payload)?;
            next = frames.next();
        }
        Ok(())
    }

    /// A copy is compiled for each `KIND` that is common, free of the others' work.
    #[inline(never)]
    fn handle_kind<const KIND: u8>(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        assert!(KIND == ANY_KIND || header[0] as u8 == KIND);
        let link = &mut self.links[id];
        match link.standing {
            Standing::Unheard => link.standing = Standing::Established,
            Standing::Closing => return Ok(()),
            Standing::Established | Standing::Retiring { .. } | Standing::Translated { .. } => {}
        }
        match Frame::decode(header)? {
            Frame::Message { label, len, confirm } => {
                match payload.len() {
                    FRAME_PAYLOAD_MAX.. if payload.len() == len && link.inflow.is_none() => {
                        link.answers.check_room()?
                    }
                    _ => check_turn(link, len, payload, !confirm && len <= FRAME_PAYLOAD_MAX)?,
                }
                self.on_message(id, label, len, confirm, payload)?;
            }
            Frame::Write { remote, len, data } => {
                self.take_access(id, Segment { remote, len }, Verb::Write { data }, payload)?
            }
            Frame::Put { .. } | Frame::Listed { confirm: false, .. } => {
                return Err(Violation("an access that wants no answer"));
            }
            Frame::Segments => decode_segments(payload, &mut link.segments)?,
            Frame::Listed { verb, len, confirm: true } => {
                check_request(link, verb.body_len(len)?, payload)?;
                self.on_listed(id, verb, len, payload)?;
            }
            Frame::Announce { label, len, send, deferred } => {
                check_turn(link, 0, payload, !deferred)?;
                self.on_announce(id, label, len, (send, deferred))?;
            }
            Frame::Body { send, len } => {
                check_request(link, 0, payload)?;
                self.on_body(id, send, len)?;
            }
            Frame::Unmatched { send } => self.on_unmatched(id, send)?,
            Frame::Read { remote, len } => {
                self.take_access(id, Segment { remote, len }, Verb::Read, payload)?
            }
            Frame::Atomic { remote, len, atomic, fetch, data } => {
                self.take_access(id, Segment { remote, len }, Verb::Atomic { atomic, fetch, data }, payload)?
            }
            Frame::Sync => {
                check_request(link, 0, payload)?;
                self.conclude(id, Ok(()));
            }
            Frame::Cut => self.on_cut(id)?,
            Frame::Ack { count } => self.on_ack(id, count)?,
            Frame::Reply => self.on_reply(id, payload)?,
            Frame::Deny { denial } => self.on_deny(id, denial)?,
            Frame::Abandon { ordinal } => link.answers.interrupt(|candidate| candidate == ordinal),
            Frame::Pull { send, receive, len } => self.on_pull(id, send, receive, len)?,
            Frame::Begin { receive, len } => self.on_begin(id, receive, len)?,
            Frame::Done { send } => self.on_done(id, send),
            Frame::Withdraw { send } => self.on_withdraw(id, send),
            Frame::Grant { kind, amount } => {
                link.send_credit[kind].on_grant(amount);
                if !link.is_clear() || !link.unmatched.is_empty() {
                    self.activate(id);
                }
                self.prime_successor(id);
            }
            Frame::Starved { kind, amount } => self.on_starved(id, kind, amount),
            Frame::Offload(signal) => self.on_signal(id, signal)?,
            Frame::Closing => link.peer_is_closing = true,
        }
        Ok(())
    }

    #[inline(always)]
    fn take_access(
        &mut self,
        id: LinkId,
        segment: Segment,
        verb: Verb,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        check_request(&self.links[id], verb.body_len(segment.len)?, payload)?;
        self.on_access(id, segment, verb, payload)
    }

    /// Takes bytes of a lane's stream from a live link. `fill` is given the place for the next of them,
    /// which is never empty, and returns how many it put there. That may be fewer, or none.
    #[inline]
    pub fn handle_chunk(
        &mut self,
        id: LinkId,
        lane: Lane,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) -> Result<(), Violation> {
        let link = &self.links[id];
        match (lane, &link.inflow) {
            _ if link.standing == Standing::Closing => drop(self.swallow(usize::MAX, fill)),
            (Lane::Request, &Some(Inflow::Message { message, confirm })) => match self.find_place(message) {
                true => self.on_message_chunk(id, message, confirm, fill),
                false => self.drop_body(id, message, fill),
            },
            (Lane::Request, Some(Inflow::Dropped { .. })) => self.on_dropped_chunk(id, fill),
            (Lane::Request, &Some(Inflow::Write(landing))) => self.on_write_chunk(id, landing, fill),
            (Lane::Request, None) => return Err(Violation("a body without a request")),
            (Lane::Answer, _) => self.on_answer_chunk(id, fill)?,
            (Lane::Pull, _) => self.on_pull_chunk(id, fill)?,
        }
        Ok(())
    }

    /// Whether a link is in the middle of a message that no receive has matched.
    pub fn is_arriving_unexpected(&self, id: LinkId) -> bool {
        matches!(self.links[id].inflow, Some(Inflow::Message { message, .. })
            if matches!(self.inbox.messages[message].holder, Holder::Waiting))
    }

    /// Drops up to `left` bytes of a stream, and returns how many.
    pub(crate) fn swallow(&mut self, left: usize, fill: impl FnOnce(SpanMut<'_>) -> usize) -> usize {
        self.scratch.resize(left.min(SWALLOW_MAX), 0);
        fill(SpanMut::from(self.scratch.as_mut_slice()))
    }

    #[inline(always)]
    fn on_message(
        &mut self,
        id: LinkId,
        label: Label,
        len: usize,
        confirm: bool,
        payload: Span<'_>,
    ) -> Result<(), Violation> {
        if len == payload.len() {
            let outcome = self.on_short_message(id, label, payload)?;
            if confirm {
                self.conclude(id, outcome);
            }
            return Ok(());
        }
        self.on_long_message(id, label, len, confirm)
    }

    #[inline(never)]
    fn on_long_message(
        &mut self,
        id: LinkId,
        label: Label,
        len: usize,
        confirm: bool,
    ) -> Result<(), Violation> {
        let link = &mut self.links[id];
        link.receive_credit[CreditKind::Bytes].charge(len + MESSAGE_OVERHEAD)?;
        let envelope = Envelope { source: link.source, label, len };
        let message = self.admit(id, envelope, Content::Arriving { stash: None, arrived: 0 })?;
        self.links[id].inflow = Some(Inflow::Message { message, confirm });
        self.offer(message);
        Ok(())
    }

    fn on_short_message(
        &mut self,
        id: LinkId,
        label: Label,
        payload: Span<'_>,
    ) -> Result<Outcome, Violation> {
        let (link, cost) = (&mut self.links[id], payload.len() + MESSAGE_OVERHEAD);
        link.receive_credit[CreditKind::Bytes].charge(cost)?;
        let envelope = Envelope { source: link.source, label, len: payload.len() };
        if let Some(receive) = self.match_posted(&envelope) {
            self.deliver(receive, &envelope, payload);
            self.free_credit(id, CreditKind::Bytes, cost);
            return Ok(Ok(()));
        }
        let (content, outcome) = match self.inbox.spares.take(payload.len(), &self.reporter) {
            Some(mut bytes) => {
                SpanMut::from(bytes.as_mut_slice()).copy_from(payload);
                (Content::Whole(bytes), Ok(()))
            }
            None => {
                self.reach(Limit::Memory);
                (Content::Dropped, Err(Denial::NoMemory))
            }
        };
        let message = self.admit(id, envelope, content)?;
        self.inbox.hand(message, Holder::Waiting);
        Ok(outcome)
    }

    /// Gives an arriving message a stash, unless it lands in its receive. Returns `false` if there is no
    /// memory. One that is too long for its receive is stashed, since that may have to give it back.
    fn find_place(&mut self, id: MessageId) -> bool {
        let Message { envelope, holder, content, .. } = &mut self.inbox.messages[id];
        let Content::Arriving { stash: stash @ None, .. } = content else { return true };
        if matches!(*holder, Holder::Receive(it) if self.operations.receives[it].buffer.len() >= envelope.len)
        {
            return true;
        }
        *stash = self.inbox.spares.take(envelope.len, &self.reporter);
        stash.is_some()
    }

    #[cold]
    fn drop_body(&mut self, id: LinkId, message: MessageId, fill: impl FnOnce(SpanMut<'_>) -> usize) {
        self.lose_arriving(message);
        match self.inbox.messages[message].holder {
            Holder::Receive(receive) => self.take(receive, message),
            Holder::Nobody => self.dispose(message),
            Holder::Waiting | Holder::Claim => {}
        }
        self.on_dropped_chunk(id, fill);
    }

    fn on_dropped_chunk(&mut self, id: LinkId, fill: impl FnOnce(SpanMut<'_>) -> usize) {
        let Some(Inflow::Dropped { left, answer }) = self.links[id].inflow else {
            unreachable!("the link's inflow is being dropped")
        };
        let left = left - self.swallow(left, fill);
        self.links[id].inflow = (left > 0).then_some(Inflow::Dropped { left, answer });
        if let (0, Some(outcome)) = (left, answer) {
            self.conclude(id, outcome);
        }
    }

    fn on_message_chunk(
        &mut self,
        id: LinkId,
        message_id: MessageId,
        confirm: bool,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) {
        let message = &mut self.inbox.messages[message_id];
        let (envelope, holder) = (message.envelope, message.holder);
        let Content::Arriving { stash, arrived } = &mut message.content else {
            unreachable!("a link's inflow is still arriving")
        };
        *arrived += fill(match (&mut *stash, holder) {
            (Some(bytes), _) => SpanMut::from(&mut bytes[*arrived..]),
            (None, Holder::Receive(receive)) => {
                self.operations.receives[receive].buffer.at(*arrived).take(envelope.len - *arrived)
            }
            (None, _) => unreachable!("a message with no receive has a stash"),
        });
        if *arrived < envelope.len {
            return;
        }

        let bytes = stash.take().unwrap_or_default();
        self.links[id].inflow = None;
        if confirm {
            self.conclude(id, Ok(()));
        }
        match holder {
            Holder::Waiting | Holder::Claim => {
                self.inbox.messages[message_id].content = Content::Whole(bytes)
            }
            Holder::Nobody => self.dispose(message_id),
            Holder::Receive(receive) => {
                self.deliver(receive, &envelope, Span::from(bytes.as_slice()));
                self.inbox.spares.give(bytes);
                self.dispose(message_id);
            }
        }
    }

    fn on_cut(&mut self, id: LinkId) -> Result<(), Violation> {
        let answered = match self.links[id].inflow.take().ok_or(Violation("a cut with no stream"))? {
            Inflow::Message { message, confirm } => {
                self.forget_message(message, self.links[id].withdrawal());
                confirm
            }
            Inflow::Dropped { answer, .. } => answer.is_some(),
            Inflow::Write(_) => true,
        };
        if answered {
            self.conclude(id, Err(Denial::Interrupted));
        }
        Ok(())
    }
}
