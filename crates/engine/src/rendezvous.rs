//! Messages that are announced first and pulled once a receive matches them.
//!
//! The sender keeps the message until `Done`, so an aborted receive can leave it to the next one,
//! which pulls it again from the start.

use ripstop_memory::{Span, SpanMut};

use crate::collections::handle::Handle;
use crate::completion::{Cause, Failure, Reporter};
use crate::engine::{Engine, Step, Violation};
use crate::limits::Limit;
use crate::loans::Loan;
use crate::operations::{Body, ReceiveId, Stage, Transmit, TransmitId};
use crate::peer::credit::CreditKind;
use crate::peer::link::{LinkId, PullInflow};
use crate::recv::inbox::{Content, Holder, MessageId};
use crate::recv::matching::Envelope;
use crate::sink::Sink;
use crate::streams::Position;
use crate::wire::{Frame, Label, Lane};

/// The sender's side.
impl<R: Reporter> Engine<R> {
    pub(crate) fn announce(
        &mut self,
        sink: &mut impl Sink,
        id: LinkId,
        op: TransmitId,
        label: Label,
        (len, deferred): (usize, bool),
    ) -> Step {
        let link = &mut self.links[id];
        if !link.send_credit[CreditKind::Announcements].afford(1) {
            return Step::Idle;
        }
        if !link.reserve_announcement() {
            self.reach(Limit::Memory);
            self.release_copy(op);
            self.fail_transmit(op, Failure::certain(Cause::NoMemory));
            return Step::Advanced;
        }
        if !sink.send(id, &Frame::Announce { label, len, send: op.to_word(), deferred }.encode(), Span::EMPTY)
        {
            return Step::Blocked;
        }
        link.send_credit[CreditKind::Announcements].available -= 1;
        link.announced.insert(op);
        link.last_deferred = if deferred { op } else { link.last_deferred };
        let transmit = &mut self.operations.transmits[op];
        transmit.stage = Stage::Announced { listed: false, receive: 0, wanted: 0 };
        Step::Advanced
    }

    /// The send that a peer names, if it is still announced, and to that peer.
    fn announced_send(&mut self, id: LinkId, op: TransmitId) -> Option<&mut Transmit> {
        let transmit = self.operations.transmits.get_mut(op)?;
        (transmit.link == id && matches!(transmit.stage, Stage::Announced { .. })).then_some(transmit)
    }

    pub(crate) fn on_pull(
        &mut self,
        id: LinkId,
        send: u64,
        receive: u64,
        len: usize,
    ) -> Result<(), Violation> {
        let op = Handle::from_word(send);
        let Some(transmit) = self.announced_send(id, op) else { return Ok(()) };
        if len > transmit.body.len() {
            return Err(Violation("a pull beyond the end of a message"));
        }
        let before =
            std::mem::replace(&mut transmit.stage, Stage::Announced { listed: true, receive, wanted: len });
        let link = &mut self.links[id];
        if matches!(before, Stage::Announced { listed: false, .. }) {
            link.pulled.push_back(op);
        } else if link.pulled.front() == Some(&op) {
            link.pull_sent = None;
        }
        self.activate(id);
        Ok(())
    }

    /// Writes one frame or chunk of the pull lane.
    #[inline]
    pub(crate) fn write_pulled(&mut self, sink: &mut impl Sink, id: LinkId) -> Step {
        let link = &mut self.links[id];
        let Some(&op) = link.pulled.front() else { return Step::Idle };
        if let Some(Transmit { body, stage: Stage::Announced { listed, receive, wanted }, .. }) =
            self.operations.transmits.get_mut(op)
        {
            match link.pull_sent {
                None if *wanted > 0 => {
                    sink.cut(id, Lane::Pull);
                    let begun = sink.send(
                        id,
                        &Frame::Begin { receive: *receive, len: *wanted }.encode(),
                        Span::EMPTY,
                    );
                    link.pull_sent = begun.then_some(0);
                    return Step::from_sent(begun);
                }
                Some(sent) if sent < *wanted => {
                    let left = *wanted - sent;
                    let position =
                        matches!(body, Body::Lent(_)).then(|| Position::of_pull(op, *receive, left));
                    let (bytes, loan) = (body.at(sent).take(left), Loan::of_transmit(op, sent, position));
                    let Ok(taken) = sink.push(id, Lane::Pull, bytes, Some(loan)) else {
                        return self.fail_unreadable(op);
                    };
                    link.pull_sent = Some(sent + taken);
                    self.pushed += taken;
                    return Step::from_sent(taken > 0);
                }
                _ => *listed = false,
            }
        }
        link.pulled.pop_front();
        link.pull_sent = None;
        Step::Advanced
    }

    pub(crate) fn on_done(&mut self, id: LinkId, send: u64) {
        let op = Handle::from_word(send);
        if self.announced_send(id, op).is_some() {
            self.links[id].announced.remove(&op);
            self.release_copy(op);
            self.complete_transmit(op, Span::EMPTY);
            self.activate(id);
        }
    }
}

/// The receiver's side.
impl<R: Reporter> Engine<R> {
    pub(crate) fn on_announce(
        &mut self,
        id: LinkId,
        label: Label,
        len: usize,
        (send, deferred): (u64, bool),
    ) -> Result<(), Violation> {
        let link = &mut self.links[id];
        if link.announcements.contains_key(&send) {
            return Err(Violation("one announcement twice"));
        }
        if !link.reserve_announcement() {
            return Err(self.lack_memory());
        }
        link.receive_credit[CreditKind::Announcements].charge(1)?;
        let envelope = Envelope { source: link.source, label, len };
        let message = self.admit(id, envelope, Content::Announced { send, landed: false })?;
        self.links[id].announcements.insert(send, message);
        self.offer(message);
        if deferred && self.inbox.messages.get(message).is_some_and(|it| it.holder == Holder::Waiting) {
            self.queue_control(id, Frame::Unmatched { send });
        }
        Ok(())
    }

    /// Asks for as much of a message as the receive that has taken it can hold.
    pub(crate) fn pull(&mut self, receive: ReceiveId, message: MessageId, send: u64) {
        match self.pull_len(receive, message) {
            0 => self.finish_pull(receive, message),
            len => {
                let link = self.inbox.messages[message].link;
                self.queue_control(link, Frame::Pull { send, receive: receive.to_word(), len });
            }
        }
    }

    /// Takes a pull back. One that has not left is simply dropped, which bounds the control queue.
    pub(crate) fn stop_pull(&mut self, id: LinkId, send: u64, receive: ReceiveId) {
        let control = &mut self.links[id].control;
        let unsent =
            |frame: &Frame| matches!(frame, Frame::Pull { receive: own, .. } if *own == receive.to_word());
        match control.iter().rposition(unsent) {
            Some(index) => drop(control.remove(index)),
            None => self.queue_control(id, Frame::Pull { send, receive: 0, len: 0 }),
        }
    }

    fn pull_len(&self, receive: ReceiveId, message: MessageId) -> usize {
        self.inbox.messages[message].envelope.len.min(self.operations.receives[receive].buffer.len())
    }

    pub(crate) fn on_begin(&mut self, id: LinkId, receive: u64, len: usize) -> Result<(), Violation> {
        let receive = Handle::from_word(receive);
        let taking = self.operations.receives.get(receive).and_then(|receive| receive.taking);
        let message = taking.filter(|&message| {
            let message = &self.inbox.messages[message];
            message.link == id && matches!(message.content, Content::Announced { .. })
        });
        if message.is_some_and(|message| len != self.pull_len(receive, message)) {
            return Err(Violation("more or less than was pulled"));
        }
        self.links[id].pull_inflow =
            PullInflow { receive, message: message.unwrap_or_default(), landed: 0, len };
        Ok(())
    }

    pub(crate) fn on_pull_chunk(
        &mut self,
        id: LinkId,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) -> Result<(), Violation> {
        let PullInflow { receive, message, landed, len } = self.links[id].pull_inflow;
        if landed == len {
            return Err(Violation("bytes that were not pulled"));
        }
        let taker = self.operations.receives.get(receive).filter(|receive| receive.taking == Some(message));
        let place = taker.map(|taker| taker.buffer.at(landed).take(len - landed));
        let landed = landed
            + match place {
                Some(place) => fill(place),
                None => self.swallow(len - landed, fill),
            };
        self.links[id].pull_inflow.landed = landed;
        if place.is_some() && landed == len {
            self.finish_pull(receive, message);
        } else if place.is_some()
            && let Content::Announced { landed: any, .. } = &mut self.inbox.messages[message].content
        {
            *any |= landed > 0;
        }
        Ok(())
    }

    fn finish_pull(&mut self, receive: ReceiveId, message: MessageId) {
        let envelope = self.inbox.messages[message].envelope;
        self.deliver(receive, &envelope, Span::EMPTY);
        self.consume(message);
    }

    pub(crate) fn on_withdraw(&mut self, id: LinkId, send: u64) {
        if let Some(&message) = self.links[id].announcements.get(&send) {
            self.forget_message(message, self.links[id].withdrawal());
        }
    }
}
