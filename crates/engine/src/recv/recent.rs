//! The newest posted receives, which wait in a [`Queue`](super::queue::Queue) and need no name.
//!
//! One gets an entry in the table only when something must refer to it, or a message passes it by that the queue cannot
//! place. All that are in the queue are newer than all that are in [`Posted`](super::matching::Posted).

use ripstop_memory::SpanMut;

use crate::completion::Reporter;
use crate::engine::Engine;
use crate::operations::{Operations, ReceiveId, Role, Ticket};
use crate::recv::matching::{Envelope, Filter};
use crate::recv::queue::Recent;

impl Operations {
    #[inline(always)]
    fn enter(&mut self, Recent { ticket, order, filter, buffer }: Recent) -> ReceiveId {
        let (id, receive) = self.receives.occupy(ticket, order);
        receive.set(filter, buffer.into(), Role::Single);
        id
    }
}

impl<R: Reporter> Engine<R> {
    /// Posts a receive that no waiting message matches. Room must have been reserved for it.
    #[inline(always)]
    pub(crate) fn post_receive(&mut self, ticket: Ticket, filter: Filter, buffer: SpanMut<'static>) {
        let order = self.operations.next_order();
        self.operations.recent.push_back(Recent { ticket, order, filter, buffer });
    }

    /// Enters and indexes the recent receives up to this order.
    #[inline(never)]
    pub(crate) fn index_recent(&mut self, last: u64) {
        self.index_while(|oldest| oldest.order <= last);
    }

    #[inline(always)]
    fn index_while(&mut self, is_due: impl Fn(&Recent) -> bool) {
        while let Some(oldest) = self.operations.recent.take_front(&is_due) {
            let (order, filter) = (oldest.order, oldest.filter);
            let id = self.operations.enter(oldest);
            self.posted.insert(id, order, &filter);
        }
    }

    /// Takes the oldest receive that accepts a message out of the posted ones.
    pub(crate) fn take_posted(&mut self, envelope: &Envelope) -> Option<ReceiveId> {
        let Operations { receives, recent, .. } = &mut self.operations;
        if let found @ Some(_) = self.posted.take(envelope, |id| &receives[id].filter) {
            return found;
        }
        if !recent.front()?.filter.takes(envelope) {
            recent.index();
            if recent.is_indexed()
                && let Some(found) = recent.take_indexed(envelope.into(), |_| true)
            {
                return Some(self.operations.enter(found));
            }
            self.index_while(|oldest| !oldest.filter.takes(envelope));
        }
        let found = self.operations.recent.take_front(|_| true)?;
        Some(self.operations.enter(found))
    }
}
