//! The table that owns every unfinished operation.
//!
//! Accepting an operation makes a [`Ticket`], which cannot be copied, and reporting it consumes the
//! ticket. Everything else names an operation by an [`OpId`], which finds nothing once it has ended.

use ripstop_memory::{Atomic, Gather, Scatter, Span};
use slotmap::{Key, KeyData, SlotMap};
use smallvec::SmallVec;

use crate::chains::{Chains, hash};
use crate::completion::{Completion, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::inbox::MessageId;
use crate::link::LinkId;
use crate::matching::Selector;
use crate::post::{Level, Options};
use crate::regions::Remote;
use crate::wire::Label;

/// Up to this many operations, searching them all is quicker than keeping an index.
const SEARCH_MAX: usize = 64;

slotmap::new_key_type! {
    pub(crate) struct OpId;
}

impl OpId {
    pub(crate) fn to_wire(self) -> u64 {
        self.data().as_ffi()
    }

    pub(crate) fn from_wire(handle: u64) -> Self {
        KeyData::from_ffi(handle).into()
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
    #[inline]
    pub(crate) fn new(kind: Kind, options: Options) -> Self {
        let Options { context, silent, inject, .. } = options;
        let cancellable = !(matches!(kind, Kind::Part { .. }) || inject && silent);
        Ticket { context, kind, silent, cancellable }
    }

    /// For one message in the multi-receive buffer that this ticket is for.
    pub(crate) fn part(&self, tagged: bool) -> Self {
        Ticket { kind: Kind::Part { tagged }, cancellable: false, ..*self }
    }
}

pub(crate) struct Operation {
    pub ticket: Ticket,
    /// Its place in posting order.
    pub order: u64,
    pub work: Work,
}

pub(crate) enum Work {
    Transmit(Transmit),
    Receive(Receive),
}

pub(crate) struct Transmit {
    pub link: LinkId,
    pub request: Request,
    pub body: Body,
    /// Where a read or a fetch lands.
    pub result: Scatter,
    pub fence: bool,
    pub stage: Stage,
}

#[derive(Clone, Copy)]
pub(crate) enum Request {
    Message { label: Label, level: Level },
    Write { remote: Remote, data: Option<u64> },
    Read { remote: Remote },
    Atomic { remote: Remote, len: usize, atomic: Atomic, fetch: bool, data: Option<u64> },
}

pub(crate) enum Body {
    Lent(Gather),
    Copied(SmallVec<[u8; 16]>),
}

impl Body {
    pub(crate) fn copy_of(first: &Gather, second: &Gather) -> Self {
        let mut bytes = SmallVec::from_elem(0, first.len() + second.len());
        let (head, tail) = bytes.split_at_mut(first.len());
        first.copy_to(head);
        second.copy_to(tail);
        Body::Copied(bytes)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Body::Lent(lent) => lent.len(),
            Body::Copied(bytes) => bytes.len(),
        }
    }

    /// The contiguous bytes from `offset` on.
    #[inline]
    pub(crate) fn at(&self, offset: usize) -> Span<'_> {
        match self {
            Body::Lent(lent) => lent.at(offset),
            Body::Copied(bytes) => Span::from(&bytes[offset..]),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In its link's queue: nothing has left.
    Queued,
    /// Its frame has left. The link knows what remains: a body to stream, or an answer to wait for.
    Issued,
    /// It waits for pulls, and at last for `Done`. `listed` if it is in the link's `pulled`.
    Announced { listed: bool, receive: u64, wanted: usize },
}

pub(crate) struct Receive {
    pub buffer: Scatter,
    pub selector: Selector,
    pub role: Role,
    /// The message that it has matched, until that has wholly arrived.
    pub taking: Option<MessageId>,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// It is among the posted receives, unless it is taking a message.
    Single,
    /// It takes a claimed message, and no other.
    Claim,
    /// A multi-receive buffer. It is posted while `open`, and ends when it is not and has no parts.
    Multi { used: usize, min_free: usize, parts: u32, open: bool },
    /// One message's share of a multi-receive buffer.
    Part { parent: OpId },
}

#[derive(Default)]
pub(crate) struct Operations {
    table: SlotMap<OpId, Operation>,
    /// Made by the first cancel in a large table, so that other programs do not pay for it.
    by_context: Option<Chains<OpId>>,
    posts: u64,
    transmits: usize,
}

impl Operations {
    #[inline]
    pub(crate) fn transmits(&self) -> usize {
        self.transmits
    }

    #[inline]
    pub(crate) fn receives(&self) -> usize {
        self.table.len() - self.transmits
    }

    /// Returns the operation's handle and order.
    #[inline(always)]
    pub(crate) fn insert(&mut self, ticket: Ticket, work: Work) -> (OpId, u64) {
        self.posts += 1;
        self.transmits += usize::from(matches!(work, Work::Transmit(_)));
        let (context, order) = (ticket.context, self.posts);
        let id = self.table.insert(Operation { ticket, order, work });
        if let Some(index) = &mut self.by_context {
            index.insert(id, hash(context, 0), order);
        }
        (id, order)
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, id: OpId) -> Option<Operation> {
        let operation = self.table.remove(id)?;
        self.transmits -= usize::from(matches!(operation.work, Work::Transmit(_)));
        if let Some(index) = &mut self.by_context {
            index.remove(id);
        }
        Some(operation)
    }

    #[inline]
    pub(crate) fn get(&self, id: OpId) -> Option<&Operation> {
        self.table.get(id)
    }

    #[inline]
    pub(crate) fn transmit(&mut self, id: OpId) -> Option<&mut Transmit> {
        match &mut self.table.get_mut(id)?.work {
            Work::Transmit(transmit) => Some(transmit),
            Work::Receive(_) => None,
        }
    }

    #[inline]
    pub(crate) fn find_receive(&self, id: OpId) -> Option<&Receive> {
        match &self.table.get(id)?.work {
            Work::Receive(receive) => Some(receive),
            Work::Transmit(_) => None,
        }
    }

    /// For a handle of our own, which is never stale.
    #[inline]
    pub(crate) fn receive(&self, id: OpId) -> &Receive {
        self.find_receive(id).expect("a live receive")
    }

    #[inline]
    pub(crate) fn receive_mut(&mut self, id: OpId) -> &mut Receive {
        match &mut self.table[id].work {
            Work::Receive(receive) => receive,
            Work::Transmit(_) => unreachable!("a live receive"),
        }
    }

    /// The operations that `wanted` picks, in posting order.
    pub(crate) fn select(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<OpId> {
        let mut ids: Vec<OpId> = self.table.iter().filter(|(_, op)| wanted(op)).map(|(id, _)| id).collect();
        ids.sort_unstable_by_key(|&id| self.table[id].order);
        ids
    }

    /// The oldest operation with this context that its caller could mean to cancel.
    pub(crate) fn with_context(&mut self, context: u64) -> Option<OpId> {
        let wanted = |op: &Operation| op.ticket.context == context && op.ticket.cancellable;
        if self.table.capacity() <= SEARCH_MAX {
            return self.select(wanted).first().copied();
        }
        let entries = self.table.iter().map(|(id, op)| (id, hash(op.ticket.context, 0), op.order));
        let index = self.by_context.get_or_insert_with(|| Chains::of(entries));
        index.find(hash(context, 0)).map(|(id, _)| id).find(|&id| wanted(&self.table[id]))
    }
}

impl<R: Reporter> Engine<R> {
    /// The one exit. `describe` fills in what is known beyond the ticket.
    #[inline(always)]
    pub(crate) fn finish(&mut self, ticket: Ticket, describe: impl FnOnce(&mut Completion)) {
        let mut completion = Completion::of(ticket.context, ticket.kind, ticket.silent);
        describe(&mut completion);
        self.reporter.report(&completion, &self.peers);
    }

    /// Ends a transmit operation, unless it has ended.
    #[inline]
    pub(crate) fn end_transmit(&mut self, id: OpId, failure: Option<Failure>) {
        if let Some(Operation { ticket, work: Work::Transmit(transmit), .. }) = self.operations.remove(id) {
            self.finish(ticket, |completion| match failure {
                None => completion.len = transmit.result.len(),
                failure => completion.failure = failure,
            });
        }
    }
}
