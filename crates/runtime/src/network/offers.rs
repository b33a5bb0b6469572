//! Chunks that local peers may read in place, which must be taken back before their operations end.

use ripstop_engine::LinkId;
use ripstop_memory::Span;
use ripstop_transport::{Count, shm};

use super::paths::Paths;

#[derive(Default)]
pub(super) struct Offering {
    /// The links that may have an offer, by index.
    links: Vec<usize>,
    /// No new ones are to be made.
    is_paused: bool,
}

impl Paths {
    /// Gives `None` if the link with this index is not on shared memory.
    pub(super) fn push_local(&mut self, index: usize, lane: u8, bytes: Span<'_>) -> Option<usize> {
        let (path, offering) = (&mut self.locals.at(index)?.path, &mut self.offering);
        let taken = path.push(lane, bytes, !offering.is_paused, &self.summary.shm.sent);
        if path.is_offering() && !offering.links.contains(&index) {
            offering.links.push(index);
        }
        self.schedule.copied(taken);
        Some(taken)
    }

    #[inline(always)]
    pub(crate) fn has_offers(&self) -> bool {
        !self.offering.links.is_empty()
    }

    #[cold]
    pub(super) fn each_offer(&mut self, work: fn(&mut shm::Path, &Count)) {
        self.offering.links.retain(|&index| {
            self.locals.at(index).is_some_and(|local| {
                work(&mut local.path, &self.summary.shm.sent);
                local.path.is_offering()
            })
        });
    }

    /// Ends them all. The engine learns how much was read when it next writes.
    pub(crate) fn recall_offers(&mut self) {
        self.each_offer(shm::Path::recall);
    }

    pub(crate) fn pause_offers(&mut self, is_paused: bool) {
        self.offering.is_paused = is_paused;
    }

    /// See [`shm::Path::hurry_offer`].
    #[cold]
    pub(crate) fn hurry_offer(&mut self, link: Option<LinkId>) -> bool {
        link.and_then(|link| self.locals.at(link.index())).is_some_and(|local| local.path.hurry_offer())
    }
}
