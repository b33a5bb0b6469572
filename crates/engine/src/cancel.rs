//! Ending an operation early, without the peer's help and without disturbing any other.

use crate::completion::{Cause, Failure, Reporter};
use crate::engine::Engine;
use crate::handle::Handle;
use crate::inbox::{Content, Holder, MessageId};
use crate::operations::{Receive, ReceiveId, Role, Stage, TransmitId};
use crate::wire::Frame;

impl<R: Reporter> Engine<R> {
    /// Ends the oldest unfinished operation with this context, and returns whether there was one.
    ///
    /// A receive gives back the message that it had begun to take. A message that the peer has only
    /// part of is taken back; a write stops where it is.
    pub fn cancel(&mut self, context: u64) -> bool {
        match (
            self.operations.transmits.with_context(context),
            self.operations.receives.with_context(context),
        ) {
            (None, None) => return false,
            (Some((id, order)), receive) if receive.is_none_or(|(_, other)| order < other) => {
                self.cancel_transmit(id)
            }
            (_, receive) => {
                receive
                    .into_iter()
                    .for_each(|(id, _)| self.abort_receive(id, Failure::certain(Cause::Cancelled)));
            }
        }
        true
    }

    /// Cancels every unfinished operation, and any receive that is posted later.
    pub fn cancel_all(&mut self) {
        for op in self.operations.transmits.select(|_| true) {
            self.cancel_transmit(op);
        }
        self.desert(Cause::Cancelled);
    }

    /// No more messages will come. Receives fail from now on, unless they match one that is waiting.
    pub fn desert(&mut self, cause: Cause) {
        self.inbox.deserted = Some(cause);
        self.abort_receives(|_| true, cause);
    }

    pub(crate) fn abort_receives(&mut self, wanted: impl Fn(&Receive) -> bool, cause: Cause) {
        let whole = |receive: &Receive| !matches!(receive.role, Role::Part { .. }) && wanted(receive);
        for id in self.operations.receives.select(whole) {
            // A message that an earlier one gave back may have ended it.
            if self.operations.receives.get(id).is_some() {
                self.abort_receive(id, Failure::certain(cause));
            }
        }
    }

    fn cancel_transmit(&mut self, op: TransmitId) {
        let transmit = &mut self.operations.transmits[op];
        let (id, stage) = (transmit.link, transmit.stage);
        self.fail_transmit(op, Failure { cause: Cause::Cancelled, outcome_unknown: stage != Stage::Queued });
        let link = &mut self.links[id];
        match stage {
            Stage::Queued => {
                // Stale entries are swept in batches, so that cancelling many is not quadratic.
                link.cancelled_requests += 1;
                if 2 * link.cancelled_requests > link.requests.len() {
                    link.requests.retain(|&queued| self.operations.transmits.get(queued).is_some());
                    link.cancelled_requests = 0;
                }
            }
            // A body that is still leaving is cut when its next chunk finds no operation.
            Stage::Issued => {
                let read = link.awaiting.iter().position(|awaited| awaited.op == op && awaited.is_streamed());
                if let Some(index) = read {
                    link.control.push_back(Frame::Abandon { ordinal: link.answered + index as u64 });
                }
            }
            Stage::Announced { .. } => {
                link.announced -= 1;
                link.control.push_back(Frame::Withdraw { send: op.to_word() });
            }
        }
        self.activate(id);
    }

    /// Fails a receive in any state. The messages that it was taking go to other receives.
    fn abort_receive(&mut self, id: ReceiveId, failure: Failure) {
        self.unpost(id);
        let parts = match self.operations.receives[id].role {
            Role::Multi { parts: 1.., .. } => self
                .operations
                .receives
                .select(|part| matches!(part.role, Role::Part { parent } if parent == id)),
            _ => Vec::new(),
        };
        let mut messages: Vec<MessageId> = self.let_go(id).into_iter().collect();
        for part in parts {
            messages.extend(self.let_go(part));
            self.operations.receives.vacate(part);
        }
        self.fail_receive(id, failure);
        messages.sort_unstable_by_key(|&message| self.inbox.messages[message].order);
        for message in messages {
            self.offer(message);
        }
    }

    /// Parts a receive from its message, so that the message no longer depends on the buffer.
    fn let_go(&mut self, receive: ReceiveId) -> Option<MessageId> {
        let taker = &mut self.operations.receives[receive];
        let id = taker.taking.take()?;
        self.inbox.hand(id, Holder::Nobody);
        let message = &mut self.inbox.messages[id];
        match &mut message.content {
            Content::Arriving { stash: stash @ None, arrived } => {
                taker
                    .buffer
                    .copy_to(&mut stash.insert(self.inbox.spares.take(message.envelope.len))[..*arrived]);
            }
            &mut Content::Announced { send } => {
                let link = message.link;
                self.stop_pull(link, send, receive);
            }
            _ => {}
        }
        Some(id)
    }

    /// A message will never arrive whole. If its sender took it back ([`Cause::NoMessage`]), a receive
    /// that had matched it waits for another, just as if the news had come a moment sooner.
    pub(crate) fn forget_message(&mut self, id: MessageId, failure: Failure) {
        let receive = match self.inbox.messages[id].holder {
            Holder::Nobody | Holder::Waiting => return self.dispose(id),
            Holder::Claim => {
                self.free_content(id);
                self.inbox.messages[id].content = Content::Lost(failure);
                return;
            }
            Holder::Receive(receive) => receive,
        };
        self.dispose(id);
        let taker = &mut self.operations.receives[receive];
        taker.taking = None;
        match (taker.role, failure.cause) {
            (Role::Single | Role::Fitted, Cause::NoMessage) => {
                if !self.take_waiting(receive) {
                    self.repost(receive);
                }
            }
            (Role::Part { parent }, Cause::NoMessage) => {
                self.operations.receives.vacate(receive);
                self.part_ended(parent);
            }
            _ => self.fail_receive(receive, failure),
        }
    }
}
