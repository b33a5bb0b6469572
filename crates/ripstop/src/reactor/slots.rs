//! The life of a slot, from its opening to its end by completion or cancellation.

use std::sync::Arc;

use super::{Owner, Slot, State, receives};
use crate::buffer::Memory;
use crate::buffer_table::{Ended, Id, Plan};
use crate::mapped::Import;
use crate::{Error, RegionHandle, Result};

impl State {
    #[inline]
    pub(super) fn slot(&mut self, id: Id) -> &mut Slot {
        self.buffers.note(id)
    }

    /// A slot with no operation, which is made ready by hand or by its deadline.
    #[inline(always)]
    pub fn open(&mut self, memory: Memory) -> Id {
        let id = self.buffers.open(memory);
        *self.slot(id) = Slot { ready: self.closed, ..Slot::default() };
        id
    }

    /// Starts an operation. If that fails, the buffer comes back at once.
    #[inline]
    #[expect(clippy::result_large_err, reason = "it is inlined, and a box would need memory")]
    pub fn start(
        &mut self,
        memory: Memory,
        post: impl FnOnce(&mut State, Id) -> Result<()>,
    ) -> Result<Id, Ended> {
        let id = self.open(memory);
        self.posted = true;
        let posted = post(self, id);
        self.settle();
        posted.map(|()| id).map_err(|error| Ended { result: Err(error), ..self.buffers.reclaim(id) })
    }

    /// Starts a list, which may need polls although no path will call for one.
    pub fn start_list(&mut self, id: Id, plan: Plan) -> Result<()> {
        self.buffers.start_list(id, plan)?;
        self.rouse_for_lists();
        Ok(())
    }

    fn rouse_for_lists(&mut self) {
        self.rouse_thread |= self.asleep && self.buffers.has_lists();
    }

    /// Maps a peer's region, if it can.
    #[cold]
    pub fn import(&mut self, handle: &RegionHandle) -> Option<Arc<Import>> {
        if self.buffers.lacks_owner(handle.address) {
            self.buffers.look_for_departures();
            self.settle();
        }
        let import = self.buffers.import(handle);
        self.settle();
        import
    }

    /// Takes a region back, and frees its slot.
    pub fn revoke(&mut self, id: Id) -> Memory {
        self.buffers.revoke(id);
        self.rouse_for_lists();
        self.settle();
        self.finish(id).memory
    }

    #[inline]
    pub fn is_ready(&mut self, id: Id) -> bool {
        self.slot(id).ready
    }

    #[inline(always)]
    pub fn make_ready(&mut self, id: Id) {
        self.unseat(id);
        let slot = self.buffers.note(id);
        (slot.ready, slot.deadline) = (true, None);
        if let Some(waker) = slot.waker.take() {
            self.wakers.push(waker);
        }
    }

    /// For a slot that is rung again and again.
    pub fn make_unready(&mut self, id: Id) {
        self.slot(id).ready = self.closed;
    }

    /// Frees a ready slot.
    #[inline(always)]
    pub fn finish(&mut self, id: Id) -> Ended {
        let slot = self.slot(id);
        let (timed_out, adopted) = (slot.timed_out, slot.adopted.take());
        slot.wants = None;
        self.untaken = self.untaken.saturating_sub(1);
        let mut ended = self.buffers.reclaim(id);
        if let Some(message) = adopted {
            receives::adopt(&mut ended, *message);
        } else if timed_out && let Err(Error::Cancelled(outcome)) = ended.result {
            ended.result = Err(Error::TimedOut(outcome));
        }
        ended
    }

    /// Makes a slot ready now, by cancelling its operation if it has one.
    pub fn cancel(&mut self, id: Id) {
        if self.buffers.is_lent(id) {
            self.buffers.cancel(id);
            self.rouse_for_lists();
            self.settle();
        } else {
            self.make_ready(id);
        }
    }

    /// Frees the slot of a future that has been dropped.
    pub fn abandon(&mut self, id: Id) {
        self.cancel(id);
        let Slot { wants, order, .. } = *self.slot(id);
        let mut ended = self.finish(id);
        if wants.is_some() && ended.result.is_ok() {
            self.give_back(order, &mut ended);
        }
        self.discard(ended.memory);
        self.pass_lead();
    }

    /// Frees a slot that has no operation.
    pub fn free(&mut self, id: Id) {
        self.make_ready(id);
        self.finish(id);
    }

    /// Lets an operation run on without its future.
    pub fn detach(&mut self, id: Id) {
        if self.is_ready(id) {
            let memory = self.finish(id).memory;
            self.discard(memory);
        } else {
            self.unseat(id);
            self.slot(id).owner = Owner::Nobody;
        }
    }

    fn discard(&mut self, memory: Memory) {
        if memory.is_slow_to_drop() {
            self.garbage.push(memory);
        }
    }
}
