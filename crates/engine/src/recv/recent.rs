//! The newest posted receives, in posting order.
//!
//! Messages mostly come in that order too, so such a receive needs no name and no index. It gets an entry in the
//! table only when a message passes it by, or something else must refer to it. All that are here are newer than
//! all that are in [`Posted`](super::matching::Posted).

use ripstop_memory::SpanMut;

use crate::completion::Reporter;
use crate::engine::Engine;
use crate::operations::{Operations, ReceiveId, Role, Ticket};
use crate::recv::matching::{Envelope, Filter};

/// A receive of one message into one segment.
pub(crate) struct Recent {
    pub ticket: Ticket,
    pub order: u64,
    pub filter: Filter,
    pub buffer: SpanMut<'static>,
}

impl Operations {
    /// Moves the oldest recent receive into the table, unless it is newer than `last`.
    #[inline(always)]
    fn enter_oldest(&mut self, last: u64) -> Option<(ReceiveId, u64)> {
        let oldest = self.recent.front_mut().filter(|oldest| oldest.order <= last)?;
        let (ticket, Recent { order, filter, buffer, .. }) = (oldest.ticket.take(), &*oldest);
        let (id, receive) = self.receives.occupy(ticket, *order);
        receive.set(*filter, (*buffer).into(), Role::Single);
        let order = *order;
        self.recent.drop_front();
        Some((id, order))
    }
}

impl<R: Reporter> Engine<R> {
    /// Posts a receive that no waiting message matches. Room must have been reserved for it.
    #[inline(always)]
    pub(crate) fn post_receive(&mut self, ticket: Ticket, filter: Filter, buffer: SpanMut<'static>) {
        if self.posted.is_scrambled() && self.operations.recent.is_empty() {
            std::hint::cold_path();
            let (id, order) = self.add_receive(ticket, filter, buffer.into(), Role::Single);
            return self.posted.insert(id, order, &filter);
        }
        let order = self.operations.next_order();
        self.operations.recent.push_back(Recent { ticket, order, filter, buffer });
    }

    /// Enters and indexes the recent receives up to this order.
    #[inline(never)]
    pub(crate) fn index_recent(&mut self, last: u64) {
        while let Some((id, order)) = self.operations.enter_oldest(last) {
            self.posted.insert(id, order, &self.operations.receives[id].filter);
        }
    }

    /// Takes the oldest receive that accepts a message out of the posted ones.
    pub(crate) fn take_posted(&mut self, envelope: &Envelope) -> Option<ReceiveId> {
        let receives = &self.operations.receives;
        if let found @ Some(_) = self.posted.take(envelope, |id| &receives[id].filter) {
            return found;
        }
        loop {
            let (id, order) = self.operations.enter_oldest(u64::MAX)?;
            let filter = &self.operations.receives[id].filter;
            if filter.takes(envelope) {
                return Some(id);
            }
            self.posted.insert(id, order, filter);
        }
    }
}
