//! Multi-receive buffers, of which each message takes a part.

use ripstop_memory::SpanMut;

use crate::completion::{Kind, Reporter};
use crate::engine::Engine;
use crate::limits::Limit;
use crate::operations::{Receive, ReceiveId, Role, Ticket};
use crate::peer::peers::PeerId;
use crate::recv::matching::Selector;
use crate::send::post::{Options, PostError};

impl<R: Reporter> Engine<R> {
    /// Packs untagged messages into one buffer, each reported as a [`Kind::Part`], until less than `min_free` is
    /// left or the next does not fit.
    pub fn receive_many(
        &mut self,
        source: Option<PeerId>,
        buffer: SpanMut<'static>,
        min_free: usize,
        options: Options,
    ) -> Result<(), PostError> {
        let selector = Selector { source, ..Selector::default() };
        let role = Role::Multi { used: 0, min_free: min_free.max(1), parts: 0, open: true };
        let id =
            self.accept_receive(Ticket::new(Kind::MultiReceive, options), selector, buffer.into(), role)?;
        self.repost(id);
        // No other posted receive takes a waiting message, so each one offered comes to this buffer.
        while let Some(Receive { role: Role::Multi { open: true, .. }, .. }) =
            self.operations.receives.get(id)
            && let Some(message) = self.inbox.find(&selector.into())
        {
            self.offer(message);
        }
        if let Some(cause) = self.inbox.no_more_messages {
            self.fail_receives(cause);
        }
        Ok(())
    }

    /// Makes a part of a multi-receive buffer, or closes the buffer if the message is better off in the
    /// next. Only a message too long for a whole buffer is truncated.
    pub(crate) fn carve(&mut self, parent: ReceiveId, len: usize) -> Option<ReceiveId> {
        if !matches!(self.operations.receives[parent].role, Role::Multi { .. }) {
            self.fit(parent, len);
            return Some(parent);
        }
        self.repost(parent);
        if !self.reserve_receive() {
            self.reach(Limit::Memory);
            self.close_multi(parent);
            return None;
        }
        let Receive { buffer, filter, role: Role::Multi { used, min_free, parts, .. }, .. } =
            &mut self.operations.receives[parent]
        else {
            unreachable!("it has just been seen to be a multi-receive buffer")
        };
        let (rest, filter) = (buffer.at(*used), *filter);
        if len > rest.len() && *used > 0 {
            self.close_multi(parent);
            return None;
        }
        let place = rest.take(len);
        *used += place.len();
        *parts += 1;
        self.operations.parts += 1;
        // Empty messages take no room, and could otherwise be reported without end.
        if rest.len() - place.len() < *min_free || !self.reporter.has_room() {
            self.close_multi(parent);
        }
        let ticket = self.operations.receives.ticket(parent).part();
        Some(self.add_receive(ticket, filter, place.into(), Role::Part { parent }).0)
    }

    fn close_multi(&mut self, id: ReceiveId) {
        self.unpost(id);
        self.release_if_unused(id);
    }

    fn release_if_unused(&mut self, id: ReceiveId) {
        if let Role::Multi { open: false, parts: 0, .. } = self.operations.receives[id].role {
            self.end_receive(id, |_, completion| completion.silent = false);
        }
    }

    pub(crate) fn part_ended(&mut self, parent: ReceiveId) {
        self.operations.parts -= 1;
        if let Role::Multi { parts, .. } = &mut self.operations.receives[parent].role {
            *parts -= 1;
        }
        self.release_if_unused(parent);
    }
}
