//! Receives, and their pairing with messages.

use ripstop_memory::{Scatter, Span, SpanMut};

use crate::completion::{Cause, Completion, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::limits::Limit;
use crate::operations::{Operations, Receive, ReceiveId, Role, Ticket};
use crate::recv::inbox::{Content, Holder, MessageId};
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
        let ticket = Ticket::new(Kind::receive(selector.tag), options);
        let needs_a_look = self.inbox.needs_a_look();
        let (id, order) = self.accept_receive(ticket, selector, buffer, Role::Single)?;
        if !(needs_a_look && self.end_at_once(id)) {
            self.posted.push(id, order, &selector.into());
        }
        Ok(())
    }

    /// [`Engine::receive`], if that takes no search and no allocation. If not, nothing happens.
    #[inline(always)]
    pub fn try_receive(&mut self, selector: Selector, buffer: SpanMut<'static>, options: Options) -> bool {
        let Operations { receives, posts, .. } = &mut self.operations;
        if self.inbox.needs_a_look()
            || !receives.has_spare()
            || !self.posted.has_spare()
            || receives.len() >= self.limits.receives
        {
            return false;
        }
        *posts += 1;
        let (id, receive) = receives.occupy(Ticket::new(Kind::receive(selector.tag), options), *posts);
        (receive.filter, receive.role, receive.taking) = (selector.into(), Role::Single, None);
        let _freed_last = std::mem::replace(&mut receive.buffer, buffer.into());
        self.posted.push(id, *posts, &receive.filter);
        true
    }

    /// Finds a new receive a waiting message, or fails it if none can come. Returns whether it did either.
    #[cold]
    pub(crate) fn end_at_once(&mut self, id: ReceiveId) -> bool {
        self.take_waiting(id)
            || self
                .inbox
                .no_more_messages
                .inspect(|&cause| self.fail_receive(id, Failure::certain(cause)))
                .is_some()
    }

    #[inline(always)]
    pub(crate) fn accept_receive(
        &mut self,
        ticket: Ticket,
        selector: Selector,
        buffer: Scatter,
        role: Role,
    ) -> Result<(ReceiveId, u64), PostError> {
        if self.is_full_of_receives() {
            return Err(self.reach(Limit::Receives));
        }
        if !self.reserve_receive() {
            return Err(self.reach(Limit::Memory));
        }
        Ok(self.add_receive(ticket, selector.into(), buffer, role))
    }

    /// Parts do not count, or a peer could fill the table with messages that it announces and never sends.
    #[inline(always)]
    pub(crate) fn is_full_of_receives(&self) -> bool {
        self.operations.receives.len() - self.operations.parts >= self.limits.receives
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
        (receive.filter, receive.role, receive.taking) = (filter, role, None);
        receive.buffer = buffer;
        (id, order)
    }

    /// The receive for a message, no longer posted. Of a multi-receive buffer it is a new part.
    pub(crate) fn match_posted(&mut self, envelope: &Envelope) -> Option<ReceiveId> {
        loop {
            let receives = &self.operations.receives;
            let id = self.posted.take(envelope, |id| &receives[id].filter)?;
            if let Role::Single = receives[id].role {
                return Some(id);
            }
            if let part @ Some(_) = self.carve(id, envelope.len) {
                return part;
            }
        }
    }

    /// Puts a receive back in its place among the posted ones.
    pub(crate) fn repost(&mut self, id: ReceiveId) {
        let receives = &self.operations.receives;
        self.posted.insert(id, receives.order(id), |id| &receives[id].filter);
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
            let receives = &self.operations.receives;
            self.posted.remove(id, receives.order(id), |id| &receives[id].filter);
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
        let Some(message) = found else { return false };
        self.fit(receive, self.inbox.messages[message].envelope.len);
        self.take(receive, message);
        true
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
