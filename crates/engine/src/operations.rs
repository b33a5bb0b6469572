//! The table that owns every unfinished operation, and its one exit.
//!
//! Accepting an operation makes a [`Ticket`], which cannot be copied, and reporting it consumes the
//! ticket. Everything else names an operation by an id, which finds nothing once it has ended.

use ripstop_memory::{Atomic, Gather, Scatter, Span};
use smallvec::SmallVec;

use crate::collections::handle::handles;
use crate::collections::table::Table;
use crate::completion::{Completion, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::limits::FRAME_PAYLOAD_MAX;
use crate::peer::link::LinkId;
use crate::peer::peers::Peers;
use crate::recv::inbox::MessageId;
use crate::recv::matching::Filter;
use crate::recv::queue::Queue;
use crate::rma::lists::List;
use crate::rma::regions::Remote;
use crate::send::injects::Copies;
use crate::send::post::{Level, Options};
use crate::view::Failures;
use crate::wire::Label;

handles!(TransmitId, ReceiveId);

impl TransmitId {
    pub(crate) const fn new(word: u64) -> Self {
        TransmitId(word)
    }
}

/// The duty to report one operation.
#[must_use]
pub(crate) struct Ticket {
    context: u64,
    kind: Kind,
    silent: bool,
    cancellable: bool,
}

impl Ticket {
    /// What is left in a free slot.
    pub(crate) const SPENT: Ticket =
        Ticket { context: 0, kind: Kind::Send, silent: false, cancellable: false };

    #[inline(always)]
    pub(crate) fn new(kind: Kind, Options { context, silent, inject, .. }: Options) -> Self {
        // An inject call has no context to be cancelled by.
        Ticket { context, kind, silent, cancellable: !(inject && silent) }
    }

    /// Leaves a spent one in its place.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Ticket::SPENT)
    }

    /// For one message in the multi-receive buffer that this ticket is for.
    pub(crate) fn part(&self) -> Self {
        Ticket { kind: Kind::Part, cancellable: false, ..*self }
    }

    pub(crate) fn reported_if(self, wanted: bool) -> Self {
        Ticket { silent: self.silent && !wanted, ..self }
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> u64 {
        self.context
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn answers_to(&self, context: u64) -> bool {
        self.context == context && self.cancellable
    }

    /// The one exit. `describe` fills in what is known beyond the ticket.
    #[inline(always)]
    pub(crate) fn redeem(
        self,
        reporter: &mut impl Reporter,
        peers: &Peers,
        describe: impl FnOnce(&mut Completion),
    ) {
        let mut completion = Completion::of(self.context, self.kind, self.silent);
        describe(&mut completion);
        reporter.report(&completion, peers);
    }
}

#[derive(Default)]
pub(crate) struct Operations {
    pub transmits: Table<TransmitId, Transmit>,
    pub receives: Table<ReceiveId, Receive>,
    /// The receives that have no entry yet. The table has room reserved for them.
    pub recent: Queue,
    /// How many of the receives are parts of multi-receive buffers, which peers make.
    pub parts: usize,
    pub copies: Copies,
    /// How many of the owed copies are offloaded, and kept only in case that fails.
    pub offloaded_injects: usize,
    pub posts: u64,
    pub failures: Failures,
    /// The last peek that found nothing, until the driver takes note of it.
    pub missed_peek: Option<crate::Selector>,
}

impl Operations {
    #[inline(always)]
    pub(crate) fn receive_count(&self) -> usize {
        self.receives.len() + self.recent.len()
    }

    /// The next place in posting order.
    #[inline(always)]
    pub(crate) fn next_order(&mut self) -> u64 {
        self.posts += 1;
        self.posts
    }
}

#[derive(Default)]
pub(crate) struct Transmit {
    pub link: LinkId,
    pub stage: Stage,
    /// Where a read or a fetch lands.
    pub result: Scatter,
    // These are set only if the post left something to be written later.
    pub request: Request,
    /// It takes the place of the request's own `remote`.
    pub list: List,
    pub body: Body,
    pub fence: bool,
    pub urgent: bool,
    pub level: Level,
}

impl Transmit {
    pub(crate) fn is_owed(&self) -> bool {
        matches!(self.body, Body::Copied { owed: true, .. })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Request {
    Message { label: Label },
    Write { remote: Remote, data: Option<u64> },
    Read { remote: Remote },
    Atomic { remote: Remote, len: usize, atomic: Atomic, fetch: bool, data: Option<u64> },
}

impl Default for Request {
    fn default() -> Self {
        Request::Message { label: Label::default() }
    }
}

pub(crate) enum Body {
    Lent(Gather),
    Copied {
        bytes: SmallVec<[u8; 16]>,
        /// The caller will hear nothing more unless it fails, and so takes it for sent.
        owed: bool,
    },
    /// A copy of this length, which is no longer needed.
    Released(usize),
}

impl Default for Body {
    fn default() -> Self {
        Body::Lent(Gather::EMPTY)
    }
}

impl Body {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Body::Lent(lent) => lent.len(),
            Body::Copied { bytes, .. } => bytes.len(),
            Body::Released(len) => *len,
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> Span<'_> {
        match self {
            Body::Lent(lent) => lent.at(offset),
            Body::Copied { bytes, .. } => Span::from(&bytes[offset..]),
            Body::Released(_) => unreachable!("a copy is kept for as long as it may be sent"),
        }
    }

    /// All of it, unless it is in several parts and too long for a frame.
    #[inline]
    pub(crate) fn whole<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Option<Span<'a>> {
        match self {
            Body::Lent(parts) if parts.contiguous().is_none() => {
                (parts.len() <= FRAME_PAYLOAD_MAX).then(|| {
                    scratch.resize(parts.len(), 0);
                    parts.copy_to(scratch);
                    Span::from(scratch.as_slice())
                })
            }
            _ => Some(self.at(0)),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In its link's queue: nothing has left.
    #[default]
    Queued,
    /// Its frame has left. The link knows what remains: a body to stream, or an answer to wait for.
    Issued,
    /// An adapter has it, or had it when it was stopped.
    Offloaded,
    /// It waits for pulls, and at last for `Done`. `listed` if it is in the link's `pulled`.
    Announced { listed: bool, receive: u64, wanted: usize },
}

#[derive(Default)]
pub(crate) struct Receive {
    pub buffer: Scatter,
    pub filter: Filter,
    pub role: Role,
    /// The message that it has matched, until that has wholly arrived.
    pub taking: Option<MessageId>,
}

impl Receive {
    /// For a slot's new occupant.
    #[inline(always)]
    pub(crate) fn set(&mut self, filter: Filter, buffer: Scatter, role: Role) {
        (self.filter, self.role, self.taking) = (filter, role, None);
        self.buffer = buffer;
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Role {
    /// It is among the posted receives, unless it is taking a message.
    #[default]
    Single,
    /// The same, but its buffer has part of a message that the sender took back.
    Rematching,
    /// The same, but it is given its buffer when it matches.
    Fitted,
    /// It takes a claimed message, and no other.
    Claim,
    /// A multi-receive buffer. It is posted while `open`, and ends when it is not and has no parts.
    Multi { used: usize, min_free: usize, parts: u32, open: bool },
    /// One message's share of a multi-receive buffer.
    Part { parent: ReceiveId },
}

impl<R: Reporter> Engine<R> {
    /// Makes sure that one more transmit can be held and reported with no more memory.
    #[inline(always)]
    pub(crate) fn reserve_transmit(&mut self) -> bool {
        let Operations { transmits, receives, .. } = &mut self.operations;
        transmits.reserve(0, |slots| self.reporter.reserve(slots + receives.reserved()))
    }

    /// The same for a receive.
    #[inline(always)]
    pub(crate) fn reserve_receive(&mut self) -> bool {
        let Operations { transmits, receives, recent, .. } = &mut self.operations;
        receives.reserve(recent.len(), |slots| {
            recent.reserve(slots)
                && self.posted.reserve(slots)
                && self.reporter.reserve(slots + transmits.reserved())
        })
    }

    /// Ends an operation that has no entry in the table.
    #[inline(always)]
    pub(crate) fn finish(&mut self, ticket: Ticket, describe: impl FnOnce(&mut Completion)) {
        ticket.redeem(&mut self.reporter, &self.peers, describe);
    }

    /// Ends a transmit operation in success, unless it has ended. `reply` is what remains of its result.
    #[inline(always)]
    pub(crate) fn complete_transmit(&mut self, id: TransmitId, reply: Span<'_>) {
        if let Some((ticket, transmit)) = self.operations.transmits.vacate(id) {
            if !reply.is_empty() {
                transmit.result.copy_from(reply);
            }
            ticket
                .redeem(&mut self.reporter, &self.peers, |completion| completion.len = transmit.result.len());
        }
    }

    pub(crate) fn fail_transmit(&mut self, id: TransmitId, failure: Failure) {
        if let Some((ticket, transmit)) = self.operations.transmits.vacate(id) {
            let offload = self.links.get(transmit.link).and_then(|link| link.offload.as_ref());
            let failure = offload.map_or(failure, |offload| offload.qualify(id, failure));
            self.operations.failures.note(failure.cause);
            self.finish(ticket, |completion| completion.failure = Some(failure));
        }
    }
}
