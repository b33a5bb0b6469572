//! The messages that have begun to arrive and have not been consumed.

use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use crate::completion::{Cause, Failure, Reporter};
use crate::credit::Currency;
use crate::engine::Engine;
use crate::limits::MESSAGE_OVERHEAD;
use crate::link::LinkId;
use crate::matching::{Envelope, Filter, Unexpected};
use crate::operations::ReceiveId;
use crate::stash::{Bytes, Spares};

slotmap::new_key_type! {
    pub(crate) struct MessageId;
}

pub(crate) struct Message {
    pub envelope: Envelope,
    /// The link that it came by, which may be gone.
    pub link: LinkId,
    /// Its place in arrival order.
    pub order: u64,
    pub content: Content,
    pub holder: Holder,
}

const _: () = assert!(size_of::<Message>() <= MESSAGE_OVERHEAD);

pub(crate) enum Content {
    Whole(Bytes),
    /// An eager message whose stream is under way. With no stash, it lands in its receive's buffer.
    Arriving {
        stash: Option<Bytes>,
        arrived: usize,
    },
    /// The sender still has the body.
    Announced {
        send: u64,
    },
    /// It was claimed and will never arrive. The claim learns why when it asks for the body.
    Lost(Failure),
}

impl Content {
    /// The credit that a message with this content holds.
    fn cost(&self, len: usize) -> (Currency, usize) {
        match self {
            Content::Whole(_) | Content::Arriving { .. } => (Currency::Bytes, len + MESSAGE_OVERHEAD),
            Content::Announced { .. } => (Currency::Announcements, 1),
            Content::Lost(_) => (Currency::Announcements, 0),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// Just arrived or just given back, or discarded while it was arriving.
    Nobody,
    /// It is among the unexpected messages.
    Waiting,
    Claim,
    Receive(ReceiveId),
}

pub(crate) struct Inbox {
    pub messages: SlotMap<MessageId, Message>,
    /// By the context of the peek that claimed them.
    pub claims: FxHashMap<u64, MessageId>,
    /// By link and the sender's handle.
    pub announced: FxHashMap<(LinkId, u64), MessageId>,
    /// With a pool: the messages that have begun to wait since it was last drawn from.
    pub unoffered: Option<Vec<MessageId>>,
    /// Why no more messages will come.
    pub deserted: Option<Cause>,
    pub spares: Spares,
    unexpected: Unexpected<MessageId>,
    pub arrivals: u64,
}

impl Inbox {
    pub(crate) fn new(receive_budget: usize) -> Self {
        Inbox {
            messages: SlotMap::default(),
            claims: FxHashMap::default(),
            announced: FxHashMap::default(),
            unoffered: None,
            deserted: None,
            spares: Spares::new(receive_budget),
            unexpected: Unexpected::new(),
            arrivals: 0,
        }
    }

    /// Whether a new receive might end without waiting.
    #[inline(always)]
    pub(crate) fn needs_a_look(&self) -> bool {
        !self.unexpected.is_empty() || self.deserted.is_some()
    }

    /// The oldest waiting message that the filter takes.
    #[inline]
    pub(crate) fn find(&mut self, filter: &Filter) -> Option<MessageId> {
        if self.unexpected.is_empty() {
            return None;
        }
        let waiting = self.messages.iter().filter(|(_, message)| message.holder == Holder::Waiting);
        let waiting = waiting.map(|(id, message)| (id, message.order));
        self.unexpected.find(filter, |id| &self.messages[id].envelope, waiting)
    }

    /// Keeps the index of unexpected messages in step with who holds one.
    pub(crate) fn hand(&mut self, id: MessageId, holder: Holder) {
        let message = &mut self.messages[id];
        if std::mem::replace(&mut message.holder, holder) == Holder::Waiting {
            self.unexpected.remove(id);
        }
        if holder == Holder::Waiting {
            self.unexpected.insert(id, &message.envelope, message.order);
            if let Some(unoffered) = &mut self.unoffered {
                unoffered.push(id);
            }
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Adds a message whose credit has been charged.
    pub(crate) fn admit(&mut self, link: LinkId, envelope: Envelope, content: Content) -> MessageId {
        self.peers.hold(envelope.source);
        self.inbox.arrivals += 1;
        let order = self.inbox.arrivals;
        self.inbox.messages.insert(Message { envelope, link, order, content, holder: Holder::Nobody })
    }

    /// Removes a message and frees all that was held for it.
    pub(crate) fn dispose(&mut self, id: MessageId) {
        self.inbox.hand(id, Holder::Nobody);
        self.free_content(id);
        let message = self.inbox.messages.remove(id).expect("a live message");
        self.peers.release(message.envelope.source);
        if let Content::Whole(bytes) = message.content {
            self.inbox.spares.give(bytes);
        }
    }

    /// Frees the credit of a message whose content is about to go.
    pub(crate) fn free_content(&mut self, id: MessageId) {
        let message = &self.inbox.messages[id];
        if let Content::Announced { send } = message.content {
            self.inbox.announced.remove(&(message.link, send));
        }
        let (currency, cost) = message.content.cost(message.envelope.len);
        self.free_credit(message.link, currency, cost);
    }
}
