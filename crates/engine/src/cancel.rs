//! Ending an operation early, without the peer's help and without disturbing any other.

use crate::completion::{Cause, Failure, Reporter};
use crate::engine::Engine;
use crate::inbox::{Bytes, Content, Holder, MessageId};
use crate::operations::{OpId, Receive, Role, Stage, Work};
use crate::wire::Frame;

impl<R: Reporter> Engine<R> {
    /// Ends the oldest unfinished operation with this context, and returns whether there was one.
    ///
    /// A receive gives back the message that it had begun to take. A message that the peer has only
    /// part of is taken back; a write stops where it is.
    pub fn cancel(&mut self, context: u64) -> bool {
        let Some(id) = self.operations.with_context(context) else { return false };
        match self.operations.find_receive(id) {
            Some(_) => self.abort_receive(id, Failure::certain(Cause::Cancelled)),
            None => self.cancel_transmit(id),
        }
        true
    }

    fn cancel_transmit(&mut self, op: OpId) {
        let transmit = self.operations.transmit(op).expect("a live operation");
        let (id, stage) = (transmit.link, transmit.stage);
        self.end_transmit(
            op,
            Some(Failure { cause: Cause::Cancelled, outcome_unknown: stage != Stage::Queued }),
        );
        let link = &mut self.links[id];
        match stage {
            Stage::Queued => {
                // Stale entries are swept in batches, so that cancelling many is not quadratic.
                link.cancelled_requests += 1;
                if 2 * link.cancelled_requests > link.requests.len() {
                    link.requests.retain(|&queued| self.operations.get(queued).is_some());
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
                link.control.push_back(Frame::Withdraw { send: op.to_wire() });
            }
        }
        self.activate(id);
    }

    /// Fails a receive in any state. The messages that it was taking go to other receives.
    pub(crate) fn abort_receive(&mut self, id: OpId, failure: Failure) {
        self.unpost(id);
        let parts = match self.operations.receive(id).role {
            Role::Multi { parts: 1.., .. } => self.operations.select(
                |op| matches!(op.work, Work::Receive(Receive { role: Role::Part { parent }, .. }) if parent == id),
            ),
            _ => Vec::new(),
        };
        let mut messages: Vec<MessageId> = self.let_go(id).into_iter().collect();
        for part in parts {
            messages.extend(self.let_go(part));
            self.operations.remove(part);
        }
        self.fail_receive(id, failure);
        messages.sort_unstable_by_key(|&message| self.inbox.messages[message].order);
        for message in messages {
            self.offer(message);
        }
    }

    /// Parts a receive from its message, so that the message no longer depends on the buffer.
    fn let_go(&mut self, receive: OpId) -> Option<MessageId> {
        let taker = self.operations.receive_mut(receive);
        let id = taker.taking.take()?;
        self.inbox.hand(id, Holder::Nobody);
        let message = &mut self.inbox.messages[id];
        match &mut message.content {
            Content::Arriving { stash: stash @ None, arrived } => {
                taker
                    .buffer
                    .copy_to(&mut stash.insert(Bytes::from_elem(0, message.envelope.len))[..*arrived]);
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
        let taker = self.operations.receive_mut(receive);
        taker.taking = None;
        let selector = taker.selector;
        match (taker.role, failure.cause) {
            (Role::Single, Cause::NoMessage) => match self.inbox.find(&selector) {
                Some(message) => self.take(receive, message),
                None => {
                    let order = self.operations.get(receive).expect("a live receive").order;
                    self.posted.insert(receive, &selector, order);
                }
            },
            (Role::Part { parent }, Cause::NoMessage) => {
                self.operations.remove(receive);
                self.part_ended(parent);
            }
            _ => self.fail_receive(receive, failure),
        }
    }
}
