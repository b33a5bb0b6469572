//! Closing an engine: first the injects that it has accepted must leave, and then the answers that it owes.

use crate::completion::{Cause, Reporter};
use crate::engine::Engine;
use crate::operations::Operations;
use crate::peer::credit::CreditKind;
use crate::peer::link::{LinkId, Standing};
use crate::recv::inbox::{Holder, Inbox};
use crate::recv::matching::Posted;
use crate::rma::offload::Chore;
use crate::wire::Frame;

impl<R: Reporter> Engine<R> {
    /// How many injects are still only here, although their callers take them for sent. Those for a peer
    /// that is closing do not count, since it will never take them.
    pub fn owed_injects(&self) -> usize {
        let open = self.links.values().filter(|link| !link.peer_is_closing);
        if self.operations.copies.owed == 0 { 0 } else { open.map(|link| link.copies.owed).sum() }
    }

    /// How many injects are queued, to any peer. It is quick, unlike [`Engine::owed_injects`].
    #[inline(always)]
    pub fn queued_injects(&self) -> usize {
        self.operations.copies.owed
    }

    /// How many of those are not with an adapter either.
    #[inline(always)]
    pub fn unsent_injects(&self) -> usize {
        self.operations.copies.owed - self.operations.offloaded_injects
    }

    /// Whether it has given up the memory of its operations, by [`Engine::wind_down`] or [`Engine::close`].
    pub fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// A link has learnt that its peer is closing, ahead of the frame that says so.
    pub fn handle_closing(&mut self, id: LinkId) {
        self.links[id].peer_is_closing = true;
    }

    /// Discards every operation but the owed injects, and gives up the memory that was lent to them. The
    /// driver then carries on until none is owed, and calls [`Engine::close`].
    pub fn wind_down(&mut self) {
        self.is_closing = true;
        // Otherwise two closing peers would each wait for the other to receive.
        for id in self.links.keys().collect::<Vec<_>>() {
            self.queue_control(id, Frame::Closing);
        }
        while let Some(unowed) = self.operations.transmits.select(|transmit| !transmit.is_owed()) {
            for op in unowed {
                self.take_back(op);
                self.operations.transmits.vacate(op);
            }
        }
        (self.operations.receives, self.operations.recent, self.operations.parts) = Default::default();
        self.posted = Posted::new();
        for message in self.inbox.messages.values_mut() {
            if let Holder::Receive(_) = message.holder {
                message.holder = Holder::Nobody;
            }
        }
        self.inbox.unoffered = None;
    }

    /// Discards every operation and message, and gives up all lent memory. What is left in
    /// [`Engine::backlog`] after [`Engine::transmit`] is acknowledgements that peers are owed.
    /// From here on the driver may not send or accept, and what arrives is dropped.
    pub fn close(&mut self) {
        self.is_closing = true;
        self.operations = Operations::default();
        self.posted = Posted::new();
        self.inbox = Inbox::new(0);
        self.inbox.no_more_messages = Some(Cause::Cancelled);
        self.hungry.clear();
        for id in self.links.keys().collect::<Vec<_>>() {
            if self.links[id].offload.take().is_some() {
                self.chores.push((id, Chore::End));
            }
        }
        for link in self.links.values_mut() {
            link.standing = Standing::Closing;
            link.control.retain(|frame| matches!(frame, Frame::Done { .. }));
            link.requests.clear();
            link.pulled.clear();
            link.unmatched.clear();
            link.announced.clear();
            link.announcements.clear();
            (link.outflow, link.inflow) = (None, None);
            (link.copies, link.cancelled_requests, link.urgent) = Default::default();
            link.answers.interrupt(|_| true);
            link.answers.keep_successes();
            for kind in CreditKind::ALL {
                link.receive_credit[kind].granted();
                link.send_credit[kind].unsent_ask = None;
            }
        }
    }
}
