//! A standing receive, for a service that takes short messages from anybody.
//!
//! A few ordinary receives would do, until a stopped sender announced a message to each of them. So another
//! is posted as soon as one matches, and not when it ends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::{Owner, Reactor, State};
use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::error::CLOSED;
use crate::message::Channel;
use crate::{Address, Error, Message, Result, Tags};

/// A burst longer than this waits in the engine for a moment.
const SPARES: usize = 64;

/// Fewer receives than this are replaced only at the next collection, so that a lone message is answered first.
pub(super) const SHORTFALL_MIN: usize = 2;

/// With this many uncollected, messages stay in the engine, whose credit holds their senders back.
const UNCOLLECTED_MAX: usize = 256;

/// A refusal waits no longer for a client that is stopped.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(30);

/// In the order that it happened.
pub(crate) enum Mail {
    Message(Message),
    /// A peer was lost, or closed.
    Departure(Address),
}

pub(crate) struct Mailbox {
    reactor: Arc<Reactor>,
    slot: Id,
    is_left_open: bool,
}

pub(super) struct Contents {
    /// Ready while there is mail.
    slot: Id,
    tags: Tags,
    limit: usize,
    /// Its receives that have not matched, in posting order.
    spares: VecDeque<Id>,
    mail: Vec<Mail>,
    /// Once nobody collects: the reply that each call gets.
    refusal: Option<Vec<u8>>,
}

impl Mailbox {
    /// Messages longer than `limit` are dropped. If there is one for these tags already, fails with `taken`.
    pub fn open(reactor: &Arc<Reactor>, tags: Tags, limit: usize, taken: &'static str) -> Result<Mailbox> {
        let mut state = reactor.lock();
        if let Some(other) = state.mailboxes.iter_mut().find(|other| other.tags == tags) {
            other.refusal.take().ok_or(Error::Invalid(taken))?;
            return Ok(Mailbox { reactor: reactor.clone(), slot: other.slot, is_left_open: false });
        }
        let slot = state.open(Memory::None);
        let (spares, mail, refusal) = Default::default();
        state.mailboxes.push(Contents { slot, tags, limit, spares, mail, refusal });
        state.settle();
        Ok(Mailbox { reactor: reactor.clone(), slot, is_left_open: false })
    }

    /// Whether more may have waited behind mail of this length.
    pub fn was_full(len: usize) -> bool {
        len >= UNCOLLECTED_MAX
    }

    /// Leaves the endpoint to answer every call with this, from now until the mailbox is opened again.
    pub fn refuse_calls(&mut self, reply: Vec<u8>) {
        let mut state = self.reactor.lock();
        let contents = state.mailbox(self.slot);
        (contents.refusal, self.is_left_open) = (Some(reply.clone()), true);
        for mail in std::mem::take(&mut contents.mail) {
            if let Mail::Message(call) = mail {
                state.refuse(&call, reply.clone());
            }
        }
        state.make_unready(self.slot);
        state.settle();
    }

    /// Puts all that has come into `mail`, which is empty. Fails once the endpoint has closed.
    pub fn poll_collect(&self, context: &mut Context<'_>, mail: &mut Vec<Mail>) -> Poll<Result<()>> {
        let mut state = self.reactor.lock();
        if !state.is_ready(self.slot) && state.restock_mailboxes(1) {
            state.settle();
        }
        let mut state = ready!(self.reactor.poll_locked(state, self.slot, true, context));
        if state.closed {
            return Poll::Ready(Err(CLOSED));
        }
        state.make_unready(self.slot);
        std::mem::swap(&mut state.mailbox(self.slot).mail, mail);
        if mail.len() >= UNCOLLECTED_MAX {
            state.settle();
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        if self.is_left_open {
            return;
        }
        let mut state = self.reactor.lock();
        state.mailboxes.retain(|contents| contents.slot != self.slot);
        let mut receives = Vec::new();
        for id in 0..state.buffers.id_limit() {
            if state.buffers.is_lent(id) && state.slot(id).owner == Owner::Mailbox(self.slot) {
                state.slot(id).owner = Owner::Nobody;
                receives.push(id);
            }
        }
        receives.into_iter().for_each(|id| state.buffers.cancel(id));
        state.settle();
        state.abandon(self.slot);
    }
}

impl State {
    fn mailbox(&mut self, slot: Id) -> &mut Contents {
        self.mailboxes.iter_mut().find(|contents| contents.slot == slot).expect("it owns its receives")
    }

    pub(super) fn deliver(&mut self, slot: Id, receive: Id) {
        let failed = self.buffers.has_failed(receive);
        let (body, source, tag) = self.buffers.reclaim_vec(receive);
        let contents = self.mailbox(slot);
        if contents.spares.pop_front_if(|spare| *spare == receive).is_none() {
            contents.spares.retain(|&spare| spare != receive);
        }
        match (Message { source, tag, body }, contents.refusal.clone()) {
            _ if failed => {}
            (call, Some(reply)) => self.refuse(&call, reply),
            (message, None) => {
                contents.mail.push(Mail::Message(message));
                self.make_ready(slot);
            }
        }
    }

    /// The caller settles what this starts.
    #[cold]
    fn refuse(&mut self, call: &Message, reply: Vec<u8>) {
        if crate::rpc::parse_cancellation(&call.body).is_some() {
            return;
        }
        let id = self.open(Memory::Vec(reply));
        (self.slot(id).owner, self.posted) = (Owner::Nobody, true);
        match self.send_own(id, call.source, Channel::Reply.tag(call.tag)) {
            Ok(()) => self.set_deadline(id, Instant::now() + REFUSAL_PATIENCE),
            Err(_) => drop(self.buffers.reclaim(id)),
        }
    }

    pub(super) fn announce_departure(&mut self, peer: Address) {
        for index in 0..self.mailboxes.len() {
            if self.mailboxes[index].refusal.is_none() {
                self.mailboxes[index].mail.push(Mail::Departure(peer));
                self.make_ready(self.mailboxes[index].slot);
            }
        }
    }

    /// Fills up those that lack at least this many receives. Returns whether it posted any, which may have
    /// ended already.
    #[inline]
    pub(super) fn restock_mailboxes(&mut self, shortfall: usize) -> bool {
        let (buffers, mut posted) = (&mut self.buffers, false);
        for contents in &mut self.mailboxes {
            while contents.spares.pop_front_if(|spare| buffers.has_matched(*spare)).is_some() {}
            if contents.spares.len() + shortfall > SPARES {
                continue;
            }
            while contents.spares.len() < SPARES && contents.mail.len() < UNCOLLECTED_MAX {
                let id = buffers.open(Memory::Vec(Vec::new()));
                *buffers.note(id) =
                    super::Slot { owner: Owner::Mailbox(contents.slot), ..Default::default() };
                if buffers.receive(id, None, contents.tags, Some(contents.limit)).is_err() {
                    buffers.reclaim(id);
                    break;
                }
                contents.spares.push_back(id);
                posted = true;
            }
        }
        posted
    }
}
