//! The TCP link that has all the traffic, which is read without asking the poller first.

use ripstop_engine::LinkId;
use ripstop_os::poller::Interest;

use super::sockets::Token;
use super::{Link, Network};

/// After this many deliveries in a row a link is read directly, which saves each message a system call.
const DIRECT_STREAK: u32 = 8;
/// After this many it leaves the poller too, which saves the kernel from noting each packet there.
const UNWATCHED_STREAK: u32 = 64;

#[derive(Default)]
pub(super) struct HotPath {
    /// The last link to deliver, and how many times in a row it was that one.
    link: LinkId,
    streak: u32,
    /// The poller will say nothing of it, so every look at sockets must read it.
    unwatched: bool,
}

impl HotPath {
    pub(super) fn direct(&self) -> Option<LinkId> {
        (self.streak >= DIRECT_STREAK).then_some(self.link)
    }

    pub(super) fn unwatched(&self) -> Option<LinkId> {
        self.unwatched.then_some(self.link)
    }
}

impl Network {
    pub(super) fn note_delivery(&mut self, id: LinkId) {
        if self.remotes.hot.link != id {
            if !self.watch_hot_path() {
                return;
            }
            self.remotes.hot = HotPath { link: id, streak: 0, unwatched: false };
        }
        let hot = &mut self.remotes.hot;
        hot.streak = hot.streak.saturating_add(1);
        if hot.streak == UNWATCHED_STREAK
            && let Link { path, packet_path: None, stalled: false, .. } = self.links.live(id)
            && let Some(socket) = path.socket()
        {
            self.poller.forget(socket);
            hot.unwatched = true;
        }
    }

    /// Leaves the hot path to the poller again. Returns `false` if the kernel has no memory for that.
    pub(super) fn watch_hot_path(&mut self) -> bool {
        let hot = &mut self.remotes.hot;
        hot.streak = hot.streak.min(DIRECT_STREAK);
        let link = hot.unwatched().and_then(|id| self.links.get(id));
        hot.unwatched = link.is_some_and(|link| {
            let interest = if link.stalled { Interest::ReadWrite } else { Interest::Read };
            let token = Token::Link(link.id.index()).into();
            link.path.socket().is_some_and(|socket| self.poller.watch(socket, token, interest).is_err())
        });
        !hot.unwatched
    }
}
