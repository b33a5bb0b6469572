//! The request lane, outbound: operations leave in posting order unless [urgent](super::urgent), each as one frame
//! and perhaps a stream.

use ripstop_memory::Span;

use crate::completion::Reporter;
use crate::engine::{Engine, Step};
use crate::limits::{FRAME_PAYLOAD_MAX, MESSAGE_OVERHEAD};
use crate::loans::{Held, Loan};
use crate::operations::{Body, Request, Stage, TransmitId};
use crate::peer::credit::CreditKind;
use crate::peer::link::{BARRIER, Link, LinkId, Outflow, Standing};
use crate::rma::answers::Awaited;
use crate::rma::offload::Route;
use crate::send::post::Level;
use crate::sink::{Debt, FrameWriter, Sink};
use crate::translation::Form;
use crate::wire::{Frame, Label, Lane};

/// Writes an eager message's frame, if there is credit and room for it.
#[inline(always)]
pub(crate) fn write_eager(
    writer: &mut impl FrameWriter,
    id: LinkId,
    link: &mut Link,
    label: Label,
    len: usize,
    payload: Span<'_>,
    (confirm, owed): (bool, bool),
) -> bool {
    let credit = &mut link.send_credit[CreditKind::Bytes].available;
    let Some(rest) = credit.checked_sub(len + MESSAGE_OVERHEAD) else { return false };
    let sent = writer.take(id, &Frame::Message { label, len, confirm }.encode(), payload, owed);
    if sent {
        *credit = rest;
    }
    sent
}

impl Request {
    /// The frame of a write, a read or an atomic. A message's depends on its link's credit.
    #[inline(always)]
    pub(crate) fn frame(self, body_len: usize, result_len: usize) -> Frame {
        match self {
            Request::Message { .. } => unreachable!("a message chooses its own frame"),
            Request::Write { remote, data } => Frame::Write { remote, len: body_len, data },
            Request::Read { remote } => Frame::Read { remote, len: result_len },
            Request::Atomic { remote, len, atomic, fetch, data } => {
                Frame::Atomic { remote, len, atomic, fetch, data }
            }
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Writes one frame or chunk of the lane.
    #[inline(never)]
    pub(crate) fn write_request(&mut self, sink: &mut impl Sink, id: LinkId) -> Step {
        let link = &mut self.links[id];
        if let Some(outflow) = link.outflow {
            return self.write_body(sink, id, outflow);
        }
        if !link.unmatched.is_empty()
            && let step @ (Step::Advanced | Step::Blocked) = self.write_unmatched(sink, id)
        {
            return step;
        }
        let link = &mut self.links[id];
        if let Standing::Retiring { synced: synced @ false, .. } = &mut link.standing {
            let awaited = Awaited::nothing();
            if link.answer_window < awaited.cost() {
                return Step::Idle;
            }
            if !sink.send(id, &Frame::Sync.encode(), Span::EMPTY) {
                return Step::Blocked;
            }
            (*synced, link.unsynced) = (true, false);
            link.await_answer(awaited);
            return Step::Advanced;
        }
        let Some(&op) = link.requests.front().filter(|_| link.urgent == 0) else { return Step::Idle };
        let step = if self.operations.transmits.get(op).is_some() {
            self.issue(sink, id, op)
        } else if op == BARRIER {
            if link.awaiting.is_empty() && link.offloaded() == 0 { Step::Advanced } else { Step::Idle }
        } else {
            link.cancelled_requests -= 1;
            Step::Advanced
        };
        if step == Step::Advanced {
            self.links[id].requests.pop_front();
        }
        step
    }

    /// Writes an operation's frame. `Idle` means that it waits for credit or for answers.
    #[inline]
    pub(crate) fn issue(&mut self, sink: &mut impl Sink, id: LinkId, op: TransmitId) -> Step {
        // In an exchange of long messages, grants would otherwise take a packet of their own every few turns.
        if self.links[id].standing == Standing::Established
            && self.links[id].receive_credit[CreditKind::Bytes].is_half_due()
        {
            self.write_grant(sink, id, CreditKind::Bytes);
        }
        let link = &self.links[id];
        if self.operations.transmits[op].fence && link.has_open_requests() {
            return Step::Idle;
        }
        let keeps_order = link.offload.is_some() && !self.operations.transmits[op].is_out_of_order(link);
        match keeps_order.then(|| self.offload(sink, id, op)) {
            Some(Route::Offloaded) => return Step::Advanced,
            Some(Route::Waits) => return Step::Idle,
            Some(Route::Link) | None => {}
        }
        let (link, transmit) = (&mut self.links[id], &mut self.operations.transmits[op]);
        let len = transmit.body.len();
        let awaited = Awaited::new(op, transmit.result.len());
        let level = transmit.level;
        let frame = match transmit.request {
            request if let Standing::Translated { announces } = link.standing => {
                match Form::of(request, (len, awaited.len), level, announces.then(|| sink.eager_max(id))) {
                    Form::Frame(frame) => frame,
                    Form::Announced(label) => return self.announce(sink, id, op, label, (len, false)),
                    Form::None => return self.fail_untranslatable(op),
                }
            }
            Request::Message { label } => {
                if len > FRAME_PAYLOAD_MAX && link.outflow.is_some() {
                    return self.announce(sink, id, op, label, (len, false));
                }
                let buffered = len <= self.limits.buffered;
                if len > FRAME_PAYLOAD_MAX
                    && buffered
                    && level == Level::Sent
                    && link.is_streaming()
                    && sink.moves_ahead(id, len)
                {
                    return self.announce(sink, id, op, label, (len, true));
                }
                let credit = &mut link.send_credit[CreditKind::Bytes];
                let unasked = level != Level::Matched && (buffered || len <= sink.eager_max(id));
                if unasked && credit.afford(len + MESSAGE_OVERHEAD) {
                    let confirm = !self.datagrams
                        && (level == Level::Delivered || link.standing != Standing::Established);
                    Frame::Message { label, len, confirm }
                } else if unasked && buffered && !credit.refused {
                    // Announcing it would make it wait for its receive, although the peer may have room.
                    return Step::Idle;
                } else {
                    return self.announce(sink, id, op, label, (len, false));
                }
            }
            request => request.frame(len, transmit.result.len()),
        };
        let answered = !matches!(frame, Frame::Message { confirm: false, .. } | Frame::Put { .. });
        if answered && link.answer_window < awaited.cost() {
            return Step::Idle;
        }
        let frame = match &transmit.list {
            None => frame,
            Some(segments) if link.write_list(sink, (id, op), segments, &mut self.scratch) => frame.listed(),
            Some(_) => return Step::Blocked,
        };

        let payload = (len <= FRAME_PAYLOAD_MAX).then(|| transmit.body.whole(&mut self.scratch));
        let payload = payload.flatten().unwrap_or(Span::EMPTY);
        let sent = match frame {
            Frame::Message { label, len, confirm } => {
                write_eager(sink, id, link, label, len, payload, (confirm, false))
            }
            _ => sink.send(id, &frame.encode(), payload),
        };
        if !sent {
            return Step::Blocked;
        }
        transmit.stage = Stage::Issued;
        link.unsynced |= !answered;
        if answered {
            link.await_answer(awaited);
            link.offload.iter_mut().for_each(|offload| offload.note_awaited());
        }
        if len > FRAME_PAYLOAD_MAX {
            link.outflow = Some(Outflow { op, sent: 0, awaited: answered });
        } else if !answered || transmit.is_owed() {
            sink.owe(id, if answered { Debt::Answer } else { Debt::Message });
            self.release_copy(op);
            if !answered {
                self.complete_transmit(op, Span::EMPTY);
            }
        } else {
            self.release_copy(op);
        }
        Step::Advanced
    }

    pub(crate) fn write_body(&mut self, sink: &mut impl Sink, id: LinkId, mut outflow: Outflow) -> Step {
        let position = self.write_position(id);
        let link = &mut self.links[id];
        let Some(transmit) = self.operations.transmits.get_mut(outflow.op) else {
            sink.cut(id, Lane::Request);
            let sent = sink.send(id, &Frame::Cut.encode(), Span::EMPTY);
            link.outflow.take_if(|_| sent);
            return Step::from_sent(sent);
        };
        // A copy is freed with its last chunk, so the link cannot borrow from it.
        let loan = matches!(transmit.body, Body::Lent(_))
            .then(|| Loan::of_transmit(outflow.op, outflow.sent, position));
        let Ok(taken) = sink.push(id, Lane::Request, transmit.body.at(outflow.sent), loan) else {
            return self.fail_unreadable(outflow.op);
        };
        outflow.sent += taken;
        self.pushed += taken;
        link.outflow = (outflow.sent < transmit.body.len()).then_some(outflow);
        if link.outflow.is_some() {
            return Step::from_sent(taken > 0);
        }
        if !outflow.awaited || transmit.is_owed() {
            sink.owe(id, if outflow.awaited { Debt::Answer } else { Debt::Message });
        }
        self.release_copy(outflow.op);
        if !outflow.awaited {
            match sink.hold(id, Held(outflow.op)) {
                true => self.links[id].held += 1,
                false => self.complete_transmit(outflow.op, Span::EMPTY),
            }
        }
        Step::Advanced
    }
}
