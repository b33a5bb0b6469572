//! Ending an operation early, without the peer's help and without disturbing any other.

use crate::collections::handle::Handle;
use crate::completion::{Cause, Failure, Reporter};
use crate::engine::Engine;
use crate::operations::{Receive, ReceiveId, Role, Stage, TransmitId};
use crate::peer::link::BARRIER;
use crate::peer::peers::PeerId;
use crate::recv::inbox::{Content, Holder, MessageId};
use crate::wire::Frame;

impl<R: Reporter> Engine<R> {
    /// Cancels the oldest unfinished operation with this context, and returns whether there was one.
    ///
    /// A message that the peer has only part of is taken back, and a write stops where it is. For a
    /// receive that has matched it is too late: later messages may have been taken since, and part of the
    /// buffer written. It goes on, and if it then fails, the cause is this cancel and the outcome unknown.
    pub fn cancel(&mut self, context: u64) -> bool {
        self.end_oldest(context, |engine, id| match engine.operations.receives[id].taking {
            Some(message) if !engine.inbox.messages[message].can_be_unmatched() => {
                engine.inbox.messages[message].cancelled_late = true;
            }
            _ => engine.abort_receive(id, Cause::Cancelled),
        })
    }

    /// Like [`Engine::cancel`], but it also ends a receive that has matched, whose message then waits in
    /// its old place. It is for callers who never show a cancelled receive's buffer.
    pub fn abort(&mut self, context: u64) -> bool {
        self.end_oldest(context, |engine, id| engine.abort_receive(id, Cause::Cancelled))
    }

    fn end_oldest(&mut self, context: u64, end_receive: impl FnOnce(&mut Self, ReceiveId)) -> bool {
        let newest = self.operations.posts;
        self.index_recent(newest);
        let transmit = self.operations.transmits.with_context(context, newest);
        match (transmit, self.operations.receives.with_context(context, newest)) {
            (Some((op, order)), receive) if receive.is_none_or(|(_, other)| order < other) => {
                self.abort_transmit(op, Cause::Cancelled)
            }
            (_, Some((id, _))) => end_receive(self, id),
            (_, None) => return false,
        }
        true
    }

    /// Ends every unfinished operation but the owed injects, and any receive that is posted later.
    pub fn cancel_all(&mut self) {
        self.abort_transmits();
        self.fail_receives(Cause::Cancelled);
    }

    /// Ends every unfinished send, read, write and atomic but the owed injects.
    pub fn abort_transmits(&mut self) {
        while let Some(unowed) = self.operations.transmits.select(|transmit| !transmit.is_owed()) {
            unowed.into_iter().for_each(|op| self.abort_transmit(op, Cause::Cancelled));
        }
    }

    /// No more messages will come. Receives fail from now on, unless they match one that is waiting.
    pub fn fail_receives(&mut self, cause: Cause) {
        self.inbox.no_more_messages = Some(cause);
        self.abort_all_receives(cause);
    }

    /// Ends every receive, even one that has matched.
    pub fn abort_all_receives(&mut self, cause: Cause) {
        self.index_recent(u64::MAX);
        while let Some(whole) = self.operations.receives.select(|it| !matches!(it.role, Role::Part { .. })) {
            self.abort_receives(whole, cause);
        }
    }

    /// The caller has removed this peer's address. Ends the receives that are in the middle of its
    /// messages, if they name it or have been cancelled. Any other may be a server's, which goes on.
    pub fn disown(&mut self, peer: PeerId) {
        let messages = self.peers.all_links(peer).flat_map(|id| self.links[id].unfinished_messages());
        let receives = messages.map(|id| &self.inbox.messages[id]).filter_map(|message| {
            let Holder::Receive(id) = message.holder else { return None };
            let receive = &self.operations.receives[id];
            let is_named = receive.filter.names(peer) && !matches!(receive.role, Role::Part { .. });
            (is_named || message.cancelled_late).then_some(id)
        });
        self.abort_receives(receives.collect::<Vec<_>>(), Cause::Removed);
    }

    pub(crate) fn abort_receives(&mut self, receives: impl IntoIterator<Item = ReceiveId>, cause: Cause) {
        // All let go first, or one could take the message that another gives back.
        let mut messages = Vec::new();
        for id in receives {
            self.unpost(id);
            let failure = self.empty(id, cause, &mut messages);
            self.fail_receive(id, failure);
        }
        messages.sort_unstable_by_key(|&message| self.inbox.messages[message].order);
        for message in messages {
            self.offer(message);
        }
    }

    /// Fails a receive in any state. The messages that it was taking go to other receives.
    fn abort_receive(&mut self, id: ReceiveId, cause: Cause) {
        self.abort_receives([id], cause);
    }

    pub(crate) fn abort_transmit(&mut self, op: TransmitId, cause: Cause) {
        let outcome_unknown = self.operations.transmits[op].stage != Stage::Queued;
        self.take_back(op);
        self.fail_transmit(op, Failure { cause, outcome_unknown });
    }

    /// Tells an operation's link that it is about to end early.
    pub(crate) fn take_back(&mut self, op: TransmitId) {
        self.release_copy(op);
        let transmits = &self.operations.transmits;
        let id = transmits[op].link;
        let link = &mut self.links[id];
        link.unsynced = true;
        match transmits[op].stage {
            Stage::Queued => {
                // Stale entries are swept in batches, so that cancelling many is not quadratic.
                link.cancelled_requests += 1;
                if 2 * link.cancelled_requests > link.requests.len() {
                    let stays = |&it: &TransmitId| it == BARRIER || (it != op && transmits.get(it).is_some());
                    link.urgent = link.requests.iter().take(link.urgent).filter(|it| stays(it)).count();
                    link.requests.retain(stays);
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
            Stage::Offloaded => self.take_back_offloaded(id, op),
            Stage::Announced { .. } => {
                link.announced.remove(&op);
                link.control.push_back(Frame::Withdraw { send: op.to_word() });
            }
        }
        self.activate(id);
    }

    /// Parts a receive from the messages that it is taking, and returns how it is to fail.
    fn empty(&mut self, id: ReceiveId, cause: Cause, messages: &mut Vec<MessageId>) -> Failure {
        let receive = &self.operations.receives[id];
        let mut failure = Failure { cause, outcome_unknown: matches!(receive.role, Role::Rematching) };
        if let Some(message) = receive.taking.map(|message| &self.inbox.messages[message])
            && (message.cancelled_late || cause == Cause::Removed)
        {
            failure = message.blame(Failure { cause, outcome_unknown: true });
        }
        if let Role::Multi { parts: 1.., .. } = receive.role {
            let is_part = |part: &Receive| matches!(part.role, Role::Part { parent } if parent == id);
            while let Some(parts) = self.operations.receives.select(is_part) {
                for part in parts {
                    messages.extend(self.let_go(part));
                    self.operations.receives.vacate(part);
                    self.operations.parts -= 1;
                }
            }
        }
        messages.extend(self.let_go(id));
        failure
    }

    /// Parts a receive from its message, so that the message no longer depends on the buffer.
    fn let_go(&mut self, receive: ReceiveId) -> Option<MessageId> {
        let taker = &mut self.operations.receives[receive];
        let id = taker.taking.take()?;
        self.inbox.hand(id, Holder::Nobody);
        let message = &mut self.inbox.messages[id];
        message.cancelled_late = false;
        match &mut message.content {
            Content::Arriving { stash: stash @ None, arrived: arrived @ 1.. } => {
                match self.inbox.spares.take(message.envelope.len, &self.reporter) {
                    Some(bytes) => taker.buffer.copy_to(&mut stash.insert(bytes)[..*arrived]),
                    None => self.lose_arriving(id),
                }
            }
            &mut Content::Announced { send, .. } => {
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
        let message = &self.inbox.messages[id];
        let receive = match message.holder {
            Holder::Nobody | Holder::Waiting => return self.dispose(id),
            Holder::Claim => {
                self.free_content(id);
                self.inbox.messages[id].content = Content::Withdrawn(failure);
                return;
            }
            Holder::Receive(receive) => receive,
        };
        let (failure, has_landed) = (message.blame(failure), message.has_landed());
        self.dispose(id);
        let taker = &mut self.operations.receives[receive];
        taker.taking = None;
        match (taker.role, failure.cause) {
            (Role::Single | Role::Rematching | Role::Fitted, Cause::NoMessage) => {
                if has_landed && matches!(taker.role, Role::Single) {
                    taker.role = Role::Rematching;
                }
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
