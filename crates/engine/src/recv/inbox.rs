//! The messages that have begun to arrive and have not been consumed.

use rustc_hash::{FxHashMap, FxHashSet};
use slotmap::SlotMap;

use crate::collections::batch::batch;
use crate::completion::{Cause, Denial, Failure, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::{Limit, MESSAGE_OVERHEAD};
use crate::operations::ReceiveId;
use crate::peer::credit::CreditKind;
use crate::peer::link::{Inflow, LinkId};
use crate::recv::matching::{Envelope, Filter};
use crate::recv::stash::{Bytes, Spares};
use crate::recv::unexpected::Unexpected;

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
    /// Its receive was cancelled after they had matched.
    pub cancelled_late: bool,
    /// It was announced before its body began to arrive.
    pub may_be_overtaken: bool,
}

impl Message {
    /// Whether any of it is in its receive's buffer.
    pub(crate) fn has_landed(&self) -> bool {
        matches!(
            self.content,
            Content::Arriving { stash: None, arrived: 1.. } | Content::Announced { landed: true, .. }
        )
    }

    /// Whether it can be parted from its receive as though they had not matched yet. Nothing overtakes an
    /// eager message on its link, so that is so until its first byte lands.
    pub(crate) fn can_be_unmatched(&self) -> bool {
        matches!(self.content, Content::Arriving { .. }) && !self.has_landed() && !self.may_be_overtaken
    }

    /// How its receive fails. Mercury waits for ever if what it has cancelled ends in any other error.
    pub(crate) fn blame(&self, failure: Failure) -> Failure {
        if self.cancelled_late { Failure { cause: Cause::Cancelled, outcome_unknown: true } } else { failure }
    }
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
        /// Some of it has been put in a receive's buffer.
        landed: bool,
    },
    /// It was claimed and will never arrive. The claim learns why when it asks for the body.
    Withdrawn(Failure),
    /// There was no memory for its body. It keeps its place, so that its own receive is the one to fail.
    Dropped,
}

impl Content {
    /// The credit that a message with this content holds.
    fn cost(&self, len: usize) -> (CreditKind, usize) {
        match self {
            Content::Whole(_) | Content::Arriving { .. } | Content::Dropped => {
                (CreditKind::Bytes, len + MESSAGE_OVERHEAD)
            }
            Content::Announced { .. } => (CreditKind::Announcements, 1),
            Content::Withdrawn(_) => (CreditKind::Announcements, 0),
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
    /// With a pool: the messages that have begun to wait since it was last drawn from.
    pub unoffered: Option<Vec<MessageId>>,
    /// Why no more messages will come.
    pub no_more_messages: Option<Cause>,
    pub spares: Spares,
    unexpected: Unexpected<MessageId>,
    /// The memory that those take.
    pub unexpected_bytes: usize,
    pub arrivals: u64,
}

impl Inbox {
    pub(crate) fn new(receive_budget: usize) -> Self {
        Inbox {
            messages: SlotMap::default(),
            claims: FxHashMap::default(),
            unoffered: None,
            no_more_messages: None,
            spares: Spares::new(receive_budget),
            unexpected: Unexpected::new(),
            unexpected_bytes: 0,
            arrivals: 0,
        }
    }

    /// Whether a new receive might end without waiting.
    #[inline(always)]
    pub(crate) fn needs_a_look(&self) -> bool {
        !self.unexpected.is_empty() || self.no_more_messages.is_some()
    }

    /// The waiting message that is next for a receive with this filter.
    #[inline]
    pub(crate) fn find(&mut self, filter: &Filter) -> Option<MessageId> {
        if self.unexpected.is_empty() {
            return None;
        }
        self.unexpected.find(filter, |id| &self.messages[id].envelope)
    }

    /// Makes room for one more message, and returns whether there was the memory.
    fn reserve(&mut self) -> bool {
        let slots = self.messages.len() + 1;
        self.unoffered.as_mut().is_none_or(|unoffered| unoffered.try_reserve(1).is_ok())
            && self.messages.try_reserve(1).is_ok()
            // A slot map never uses its first slot.
            && self.unexpected.reserve(slots + 1)
    }

    /// Keeps the index of unexpected messages in step with who holds one.
    pub(crate) fn hand(&mut self, id: MessageId, holder: Holder) {
        let message = &mut self.messages[id];
        let is_elsewhere = matches!(message.content, Content::Announced { .. });
        let bytes = MESSAGE_OVERHEAD + if is_elsewhere { 0 } else { message.envelope.len };
        if std::mem::replace(&mut message.holder, holder) == Holder::Waiting {
            self.unexpected_bytes -= bytes;
            self.unexpected.remove(id, &message.envelope);
        }
        if holder == Holder::Waiting {
            self.unexpected_bytes += bytes;
            self.unexpected.insert(id, &message.envelope, message.order);
            if let Some(unoffered) = &mut self.unoffered {
                unoffered.push(id);
            }
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Adds a message whose credit has been charged. Without the memory even to note it, its link must end,
    /// which is an error at both ends.
    pub(crate) fn admit(
        &mut self,
        link: LinkId,
        envelope: Envelope,
        content: Content,
    ) -> Result<MessageId, Violation> {
        if !self.inbox.reserve() {
            let (kind, cost) = content.cost(envelope.len);
            self.free_credit(link, kind, cost);
            return Err(self.lack_memory());
        }
        self.peers.hold(envelope.source);
        self.inbox.arrivals += 1;
        let (order, holder) = (self.inbox.arrivals, Holder::Nobody);
        let message = Message {
            envelope,
            link,
            order,
            content,
            holder,
            cancelled_late: false,
            may_be_overtaken: false,
        };
        Ok(self.inbox.messages.insert(message))
    }

    #[cold]
    pub(crate) fn lack_memory(&mut self) -> Violation {
        self.reach(Limit::Memory);
        Violation("a message when this process had no memory left")
    }

    /// There is no memory for the body of a message that is arriving, so the rest of it is dropped.
    #[cold]
    pub(crate) fn lose_arriving(&mut self, id: MessageId) {
        self.reach(Limit::Memory);
        self.drop_rest(id, Err(Denial::NoMemory));
    }

    /// Drops what is still to come of a message that is arriving. A sender that asked is told `outcome`.
    pub(crate) fn drop_rest(&mut self, id: MessageId, outcome: Result<(), Denial>) {
        let rest = self.rest_of(id, outcome);
        let message = &mut self.inbox.messages[id];
        message.content = Content::Dropped;
        self.links[message.link].inflow = Some(rest);
    }

    /// What its link's inflow becomes when a message that is arriving is dropped.
    pub(crate) fn rest_of(&self, id: MessageId, outcome: Result<(), Denial>) -> Inflow {
        let message = &self.inbox.messages[id];
        let (Content::Arriving { arrived, .. }, Some(Inflow::Message { confirm, .. })) =
            (&message.content, &self.links[message.link].inflow)
        else {
            unreachable!("a message that is arriving is its link's inflow")
        };
        Inflow::Dropped { left: message.envelope.len - arrived, answer: confirm.then_some(outcome) }
    }

    /// Keeps what departed peers have left within its limit, by dropping all that waits from those with the
    /// oldest messages. Holding new peers back instead would let the dead shut out the living.
    pub(crate) fn drop_excess_orphans(&mut self) {
        let (orphaned, limit) = (self.budgets[CreditKind::Bytes].orphaned(), self.limits.departed_bytes);
        if orphaned <= limit {
            return;
        }
        self.reach(Limit::Departed);
        // A quarter goes at a time, since finding it means looking at every message.
        let mut excess = orphaned - limit / 4 * 3;
        let mut victims = FxHashSet::default();
        let doomed = self.inbox.unexpected.iter().filter(|&id| {
            let Message { link, envelope, .. } = self.inbox.messages[id];
            if excess > 0 && !self.links.contains_key(link) {
                excess = excess.saturating_sub(envelope.len + MESSAGE_OVERHEAD);
                victims.insert(link);
            }
            victims.contains(&link)
        });
        for id in batch(doomed, |&id| self.inbox.messages[id].order) {
            self.dispose(id);
        }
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
        if let Content::Announced { send, .. } = message.content {
            self.links[message.link].announcements.remove(&send);
        }
        let (kind, cost) = message.content.cost(message.envelope.len);
        self.free_credit(message.link, kind, cost);
    }
}
