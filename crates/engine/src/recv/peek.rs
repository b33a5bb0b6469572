//! Looking at waiting messages, and claiming or dropping them.

use ripstop_memory::Scatter;

use crate::completion::{Cause, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::operations::{Role, Ticket};
use crate::recv::inbox::{Holder, MessageId};
use crate::recv::matching::{Envelope, Selector};
use crate::recv::receive::describe;
use crate::send::post::{Options, PostError};

/// What a peek does with the message that it finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peek {
    /// Leaves it for any receive.
    Look,
    /// Keeps it for [`Engine::receive_claimed`] or [`Engine::discard_claimed`] with the same context.
    Claim,
    /// Drops it.
    Discard,
}

impl<R: Reporter> Engine<R> {
    /// Whether a peek with this selector would find a message.
    pub fn has_waiting(&mut self, selector: Selector) -> bool {
        self.inbox.find(&selector.into()).is_some()
    }

    /// Whether a peek with this context has claimed a message.
    pub fn has_claim(&self, context: u64) -> bool {
        self.inbox.claims.contains_key(&context)
    }

    /// Ends at once, describing the oldest waiting message that the selector takes, or with
    /// [`Cause::NoMessage`].
    pub fn peek(&mut self, selector: Selector, action: Peek, options: Options) -> Result<(), PostError> {
        if action == Peek::Claim && self.inbox.claims.contains_key(&options.context) {
            return Err(PostError::Invalid("that context has already claimed a message"));
        }
        let ticket = Ticket::new(if selector.tag.is_some() { Kind::TaggedPeek } else { Kind::Peek }, options);
        let Some(message) = self.inbox.find(&selector.into()) else {
            self.operations.missed_peek = Some(selector);
            self.finish(ticket, |completion| {
                completion.tag = selector.tag.unwrap_or(0);
                completion.failure = Some(Failure::certain(Cause::NoMessage));
            });
            return Ok(());
        };
        let envelope = self.inbox.messages[message].envelope;
        self.finish(ticket, |completion| describe(completion, &envelope));
        match action {
            Peek::Look => {}
            Peek::Claim => {
                self.inbox.hand(message, Holder::Claim);
                self.inbox.claims.insert(options.context, message);
            }
            Peek::Discard => self.discard(message),
        }
        Ok(())
    }

    /// Receives the message that a peek with the same context claimed.
    pub fn receive_claimed(&mut self, buffer: Scatter, options: Options) -> Result<(), PostError> {
        let (message, envelope) = self.claimed(options.context)?;
        let selector = Selector { tag: envelope.label.tag, ..Selector::default() };
        let ticket = Ticket::new(Kind::receive(selector.tag), options);
        let id = self.accept_receive(ticket, selector, buffer, Role::Claim)?;
        self.inbox.claims.remove(&options.context);
        self.take(id, message);
        Ok(())
    }

    /// Drops the message that a peek with the same context claimed.
    pub fn discard_claimed(&mut self, options: Options) -> Result<(), PostError> {
        let (message, envelope) = self.claimed(options.context)?;
        self.inbox.claims.remove(&options.context);
        let ticket =
            Ticket::new(if envelope.label.tag.is_some() { Kind::TaggedPeek } else { Kind::Peek }, options);
        self.finish(ticket, |completion| describe(completion, &envelope));
        self.discard(message);
        Ok(())
    }

    fn claimed(&self, context: u64) -> Result<(MessageId, Envelope), PostError> {
        let message = self
            .inbox
            .claims
            .get(&context)
            .ok_or(PostError::Invalid("that context has claimed no message"))?;
        Ok((*message, self.inbox.messages[*message].envelope))
    }

    /// Drops every waiting message that the selector takes.
    pub fn discard_waiting(&mut self, selector: Selector) {
        while let Some(message) = self.inbox.find(&selector.into()) {
            self.discard(message);
        }
    }
}
