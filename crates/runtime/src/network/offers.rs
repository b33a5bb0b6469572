//! Chunks that local peers may read in place, which must be taken back before their operations end.

use ripstop_memory::Span;
use ripstop_transport::{Count, shm};

use super::paths::Paths;

impl Paths {
    /// Gives `None` if the link with this index is not on shared memory.
    pub(super) fn push_local(&mut self, index: usize, lane: u8, bytes: Span<'_>) -> Option<usize> {
        let path = &mut self.locals.at(index)?.path;
        let taken = path.push(lane, bytes, &self.summary.shm.sent);
        if path.is_offering() && !self.offering.contains(&index) {
            self.offering.push(index);
        }
        self.schedule.copied(taken);
        Some(taken)
    }

    #[inline(always)]
    pub(super) fn has_offers(&self) -> bool {
        !self.offering.is_empty()
    }

    #[cold]
    pub(super) fn each_offer(&mut self, work: fn(&mut shm::Path, &Count)) {
        self.offering.retain(|&index| {
            self.locals.at(index).is_some_and(|local| {
                work(&mut local.path, &self.summary.shm.sent);
                local.path.is_offering()
            })
        });
    }

    /// Before anything that may end a send early. The rest of any other goes through the pool.
    pub(crate) fn recall_offers(&mut self) {
        self.each_offer(shm::Path::recall);
    }
}
