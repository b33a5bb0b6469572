//! The TCP path that has all the traffic, which is read without asking the poller first.

use std::os::fd::AsFd;

use ripstop_link::PathId;

use super::paths::Paths;
use super::remote::Remote;

/// After this many deliveries in a row a path is read directly, which saves each message a system call.
const DIRECT_STREAK: u32 = 8;
/// After this many it leaves the poller too, which saves the kernel from noting each packet there.
const UNWATCHED_STREAK: u32 = 64;

#[derive(Default)]
pub(super) struct HotPath {
    /// The last path to deliver, and how many times in a row it was that one.
    path: PathId,
    streak: u32,
    /// The poller will say nothing of it, so every look at sockets must read it.
    unwatched: bool,
}

impl HotPath {
    pub(super) fn direct(&self) -> Option<PathId> {
        (self.streak >= DIRECT_STREAK).then_some(self.path)
    }

    pub(super) fn unwatched(&self) -> Option<PathId> {
        self.unwatched.then_some(self.path)
    }
}

impl Paths {
    pub(super) fn note_delivery(&mut self, id: PathId) {
        if self.remotes.hot.path != id {
            if !self.watch_hot_path() {
                return;
            }
            self.remotes.hot = HotPath { path: id, streak: 0, unwatched: false };
        }
        let hot = &mut self.remotes.hot;
        hot.streak = hot.streak.saturating_add(1);
        if hot.streak == UNWATCHED_STREAK
            && let Some(Remote { tcp, packet: None, stalled: false, .. }) = self.table.remote(id)
        {
            self.poller.forget(tcp.as_fd());
            hot.unwatched = true;
            // A kernel that refuses the low-water mark only makes long messages slower.
            let _ = tcp.set_unwatched(true);
        }
    }

    /// Leaves the hot path to the poller again. Returns `false` if the kernel has no memory for that.
    pub(super) fn watch_hot_path(&mut self) -> bool {
        let hot = &mut self.remotes.hot;
        hot.streak = hot.streak.min(DIRECT_STREAK);
        let id = hot.path;
        hot.unwatched = hot.unwatched
            && self.table.remote(id).is_some_and(|remote| remote.watch(&self.poller, id).is_err());
        !hot.unwatched
    }
}
