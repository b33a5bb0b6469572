//! Messages that are short enough to be buffered, but are announced so that an adapter can move them without a copy.
//!
//! Only a sender that is already waiting for its peer does that. If no receive is there, the peer asks for the body
//! at once, and it follows as an eager message's would. So the send still waits for no receive.

use ripstop_memory::Span;

use crate::collections::handle::Handle;
use crate::completion::Reporter;
use crate::engine::{Engine, Step, Violation};
use crate::limits::{FRAME_PAYLOAD_MAX, MESSAGE_OVERHEAD};
use crate::operations::{Stage, TransmitId};
use crate::peer::credit::CreditKind;
use crate::peer::link::{Inflow, LinkId, Outflow};
use crate::recv::inbox::{Content, Holder};
use crate::rma::answers::Awaited;
use crate::sink::Sink;
use crate::wire::Frame;

/// Announced, and never pulled.
const UNPULLED: Stage = Stage::Announced { listed: false, receive: 0, wanted: 0 };

impl<R: Reporter> Engine<R> {
    pub(crate) fn on_unmatched(&mut self, id: LinkId, send: u64) -> Result<(), Violation> {
        let (link, op) = (&mut self.links[id], TransmitId::from_word(send));
        // Stale entries are swept in batches. After that, only a peer that asks twice can have left so many.
        let most = 2 * link.announced.len();
        if link.unmatched.len() >= most {
            link.unmatched.retain(|op| link.announced.contains(op));
        }
        if !link.announced.contains(&op) {
            return Ok(());
        }
        if self.operations.transmits[op].body.len() <= FRAME_PAYLOAD_MAX || link.unmatched.len() >= most {
            return Err(Violation("a request for a body that was not deferred"));
        }
        // With no memory it waits for its receive, as it would with no credit.
        if link.unmatched.try_reserve(1).is_ok() {
            link.unmatched.push_back(op);
        }
        self.activate(id);
        Ok(())
    }

    /// Begins the next body that the peer has asked for. `Idle` lets later requests go first.
    #[cold]
    pub(crate) fn write_unmatched(&mut self, sink: &mut impl Sink, id: LinkId) -> Step {
        let link = &mut self.links[id];
        let Some(&op) = link.unmatched.front() else { return Step::Idle };
        // A pull that has come since takes its place.
        if let Some(transmit) = self.operations.transmits.get_mut(op).filter(|it| it.stage == UNPULLED) {
            // Later messages may have overtaken it, so it is not reported as sent until it is known to have arrived.
            let (len, awaited) = (transmit.body.len(), Awaited::new(op, 0));
            let credit = &mut link.send_credit[CreditKind::Bytes];
            if !credit.afford(len + MESSAGE_OVERHEAD) || link.answer_window < awaited.cost() {
                return Step::Idle;
            }
            if !sink.send(id, &Frame::Body { send: op.to_word(), len }.encode(), Span::EMPTY) {
                return Step::Blocked;
            }
            credit.available -= len + MESSAGE_OVERHEAD;
            transmit.stage = Stage::Issued;
            link.announced.remove(&op);
            link.await_answer(awaited);
            link.outflow = Some(Outflow { op, sent: 0, awaited: true });
        }
        link.unmatched.pop_front();
        Step::Advanced
    }

    /// The message keeps its place, and any receive or claim that has taken it meanwhile.
    pub(crate) fn on_body(&mut self, id: LinkId, send: u64, len: usize) -> Result<(), Violation> {
        let link = &mut self.links[id];
        let message = link.announcements.get(&send).copied();
        if len <= FRAME_PAYLOAD_MAX || message.is_some_and(|it| self.inbox.messages[it].envelope.len != len) {
            return Err(Violation("a body that is not its announcement's"));
        }
        link.receive_credit[CreditKind::Bytes].charge(len + MESSAGE_OVERHEAD)?;
        let Some(message) = message else {
            link.inflow = Some(Inflow::Dropped { left: len, answer: Some(Ok(())) });
            self.free_credit(id, CreditKind::Bytes, len + MESSAGE_OVERHEAD);
            return Ok(());
        };
        link.inflow = Some(Inflow::Message { message, confirm: true });
        if link.pull_inflow.message == message {
            link.pull_inflow.receive = Default::default();
        }
        self.free_content(message);
        let message = &mut self.inbox.messages[message];
        (message.content, message.may_be_overtaken) = (Content::Arriving { stash: None, arrived: 0 }, true);
        self.inbox.unexpected_bytes += if message.holder == Holder::Waiting { len } else { 0 };
        Ok(())
    }
}
