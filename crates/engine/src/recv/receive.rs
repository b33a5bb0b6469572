//! Receives, and their pairing with messages.

use ripstop_memory::{Scatter, Span, SpanMut};

use crate::completion::{Cause, Completion, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::limits::Limit;
use crate::operations::{Receive, ReceiveId, Role, Ticket};
use crate::recv::expected::deliver_whole;
use crate::recv::inbox::{Content, Holder, Message, MessageId};
use crate::recv::matching::{Envelope, Filter, Selector};
use crate::send::post::{Options, PostError};
use crate::wire::Frame;

#[inline(always)]
pub(crate) fn describe(completion: &mut Completion, envelope: &Envelope) {
    completion.len = envelope.len;
    completion.tag = envelope.label.tag.unwrap_or(0);
    completion.data = envelope.label.data;
    completion.source = Some(envelope.source);
}

impl Receive {
    /// Takes a message's body, if that is not in place already, and says what came.
    #[inline(always)]
    pub(crate) fn fill(&self, completion: &mut Completion, envelope: &Envelope, payload: Span<'_>) {
        let room = self.buffer.len();
        self.buffer.copy_from(payload);
        describe(completion, envelope);
        if let Some(overflow @ 1..) = envelope.len.checked_sub(room) {
            std::hint::cold_path();
            (completion.len, completion.overflow) = (envelope.len - overflow, overflow);
            completion.failure = Some(Failure::certain(Cause::Truncated));
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Receives the oldest message that the selector takes, now or when it comes.
    #[inline(always)]
    pub fn receive(
        &mut self,
        selector: Selector,
        buffer: Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        self.admit_receive()?;
        let (ticket, filter) = (Ticket::new(Kind::receive(selector.tag), options), selector.into());
        let waiting = self.inbox.find(&filter);
        match buffer.contiguous() {
            Some(buffer) if waiting.is_none() && self.inbox.no_more_messages.is_none() => {
                self.post_receive(ticket, filter, buffer)
            }
            Some(buffer)
                if let Some(id) = waiting
                    && let Message { envelope, content: Content::Whole(bytes), .. } =
                        &self.inbox.messages[id]
                    && buffer.len() >= envelope.len =>
            {
                deliver_whole(
                    &mut self.reporter,
                    &self.peers,
                    ticket,
                    envelope,
                    (buffer, bytes.as_slice().into()),
                );
                self.dispose(id);
            }
            _ => {
                let (id, _) = self.add_receive(ticket, filter, buffer, Role::Single);
                self.start_receive(id, waiting);
            }
        }
        Ok(())
    }

    /// [`Engine::receive`], if that takes no search and no allocation. If not, nothing happens.
    #[inline(always)]
    pub fn try_receive(&mut self, selector: Selector, buffer: SpanMut<'static>, options: Options) -> bool {
        let count = self.operations.receive_count();
        let has_room = count < self.operations.receives.reserved() && count < self.limits.receives;
        if self.inbox.needs_a_look() || !has_room || !self.operations.recent.has_spare() {
            return false;
        }
        self.post_receive(Ticket::new(Kind::receive(selector.tag), options), selector.into(), buffer);
        true
    }

    /// Gives a new receive the message that was `waiting` for it, fails it if none can come, or else posts it.
    #[inline(never)]
    pub(crate) fn start_receive(&mut self, id: ReceiveId, waiting: Option<MessageId>) {
        match (waiting, self.inbox.no_more_messages) {
            (Some(message), _) => self.fit_and_take(id, message),
            (None, Some(cause)) => self.fail_receive(id, Failure::certain(cause)),
            (None, None) => self.repost(id),
        }
    }

    #[inline(always)]
    fn admit_receive(&mut self) -> Result<(), PostError> {
        if self.is_full_of_receives() {
            return Err(self.reach(Limit::Receives));
        }
        if self.reserve_receive() { Ok(()) } else { Err(self.reach(Limit::Memory)) }
    }

    #[inline(always)]
    pub(crate) fn accept_receive(
        &mut self,
        ticket: Ticket,
        selector: Selector,
        buffer: Scatter,
        role: Role,
    ) -> Result<ReceiveId, PostError> {
        self.admit_receive()?;
        Ok(self.add_receive(ticket, selector.into(), buffer, role).0)
    }

    /// Parts do not count, or a peer could fill the table with messages that it announces and never sends.
    #[inline(always)]
    pub(crate) fn is_full_of_receives(&self) -> bool {
        self.operations.receive_count() - self.operations.parts >= self.limits.receives
    }

    /// Returns its id and its order. Room must have been reserved for it.
    #[inline(always)]
    pub(crate) fn add_receive(
        &mut self,
        ticket: Ticket,
        filter: Filter,
        buffer: Scatter,
        role: Role,
    ) -> (ReceiveId, u64) {
        let order = self.operations.next_order();
        let (id, receive) = self.operations.receives.occupy(ticket, order);
        receive.set(filter, buffer, role);
        (id, order)
    }

    /// The receive for a message, no longer posted. Of a multi-receive buffer it is a new part.
    pub(crate) fn match_posted(&mut self, envelope: &Envelope) -> Option<ReceiveId> {
        loop {
            let id = self.take_posted(envelope)?;
            if let Role::Single = self.operations.receives[id].role {
                return Some(id);
            }
            if let part @ Some(_) = self.carve(id, envelope.len) {
                return part;
            }
        }
    }

    /// Puts a receive in its place among the posted ones.
    pub(crate) fn repost(&mut self, id: ReceiveId) {
        let order = self.operations.receives.order(id);
        self.index_recent(order);
        self.posted.insert(id, order, &self.operations.receives[id].filter);
    }

    /// Takes a receive out of the posted ones, if it is among them.
    pub(crate) fn unpost(&mut self, id: ReceiveId) {
        let Receive { role, taking, .. } = &mut self.operations.receives[id];
        let posted = match role {
            Role::Single | Role::Rematching | Role::Fitted => taking.is_none(),
            Role::Multi { open, .. } => std::mem::replace(open, false),
            Role::Claim | Role::Part { .. } => false,
        };
        if posted {
            self.posted.remove(id, &self.operations.receives[id].filter);
        }
    }

    /// Gives a message to the oldest receive that takes it, or leaves it waiting in its place.
    pub(crate) fn offer(&mut self, message: MessageId) {
        let envelope = self.inbox.messages[message].envelope;
        match self.match_posted(&envelope) {
            Some(receive) => self.take(receive, message),
            None => self.inbox.hand(message, Holder::Waiting),
        }
    }

    /// Gives a receive that is not posted the oldest waiting message that it takes, if there is one.
    #[cold]
    pub(crate) fn take_waiting(&mut self, receive: ReceiveId) -> bool {
        let found = self.inbox.find(&self.operations.receives[receive].filter);
        found.inspect(|&message| self.fit_and_take(receive, message)).is_some()
    }

    fn fit_and_take(&mut self, receive: ReceiveId, message: MessageId) {
        self.fit(receive, self.inbox.messages[message].envelope.len);
        self.take(receive, message);
    }

    /// Pairs a receive that is not posted with a message.
    #[inline(never)]
    pub(crate) fn take(&mut self, receive: ReceiveId, id: MessageId) {
        self.inbox.hand(id, Holder::Receive(receive));
        let taker = &mut self.operations.receives[receive];
        taker.taking = Some(id);
        let message = &mut self.inbox.messages[id];
        let envelope = message.envelope;
        match &mut message.content {
            Content::Whole(bytes) => {
                taker.buffer.copy_from(Span::from(bytes.as_slice()));
                self.deliver(receive, &envelope, Span::EMPTY);
                self.dispose(id);
            }
            Content::Arriving { stash, arrived } => {
                if let Some(bytes) = stash.take_if(|_| taker.buffer.len() >= envelope.len) {
                    taker.buffer.copy_from(Span::from(&bytes[..*arrived]));
                    self.inbox.spares.give(bytes);
                }
            }
            Content::Announced { send, landed } => {
                *landed = false;
                let send = *send;
                self.pull(receive, id, send);
            }
            Content::Dropped => {
                self.fail_receive(receive, Failure { cause: Cause::NoMemory, outcome_unknown: true });
                self.dispose(id);
            }
            &mut Content::Withdrawn(failure) => {
                self.fail_receive(receive, failure);
                self.dispose(id);
            }
        }
    }

    /// Ends a receive with its message. `payload` is the body, unless that is already in place.
    pub(crate) fn deliver(&mut self, id: ReceiveId, envelope: &Envelope, payload: Span<'_>) {
        self.end_receive(id, |receive, completion| receive.fill(completion, envelope, payload));
    }

    /// Ends a receive that is neither posted nor holding a message.
    pub(crate) fn fail_receive(&mut self, id: ReceiveId, failure: Failure) {
        self.operations.failures.note(failure.cause);
        self.end_receive(id, |receive, completion| {
            completion.tag = receive.filter.tag;
            completion.failure = Some(failure);
        });
    }

    pub(crate) fn end_receive(&mut self, id: ReceiveId, describe: impl FnOnce(&Receive, &mut Completion)) {
        let (ticket, receive) = self.operations.receives.vacate(id).expect("a live receive");
        let parent = if let Role::Part { parent } = receive.role { Some(parent) } else { None };
        ticket.redeem(&mut self.reporter, &self.peers, |completion| {
            completion.place = parent.map_or(0, |_| receive.buffer.at(0).as_ptr().addr());
            describe(receive, completion);
        });
        if let Some(parent) = parent {
            self.part_ended(parent);
        }
    }

    /// Disposes of a message that has served its purpose, telling a sender that still holds it.
    pub(crate) fn consume(&mut self, id: MessageId) {
        let message = &self.inbox.messages[id];
        if let Content::Announced { send, .. } = message.content {
            self.queue_control(message.link, Frame::Done { send });
        }
        self.dispose(id);
    }

    pub(crate) fn discard(&mut self, id: MessageId) {
        match self.inbox.messages[id].content {
            Content::Arriving { .. } => self.inbox.hand(id, Holder::Nobody),
            _ => self.consume(id),
        }
    }
}
