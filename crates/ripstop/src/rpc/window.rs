//! The places that a client's calls have at its server.
//!
//! It is a semaphore that takes no lock while nobody waits.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use event_listener::Event;

use super::wire::WINDOW;

#[derive(Debug, Default)]
pub(super) struct Window {
    taken: AtomicUsize,
    /// A waiter counts itself before it looks at `taken`, and a place is freed before this is read, so one
    /// sees the other.
    waiting: AtomicUsize,
    freed: Event,
}

pub(super) struct Place<'a>(&'a Window);

struct Waiting<'a>(&'a Window);

impl Window {
    #[inline]
    pub fn try_take(&self) -> Option<Place<'_>> {
        self.taken.try_update(SeqCst, SeqCst, |taken| (taken < WINDOW).then_some(taken + 1)).ok()?;
        Some(Place(self))
    }

    pub async fn take(&self) -> Place<'_> {
        self.waiting.fetch_add(1, SeqCst);
        let _waiting = Waiting(self);
        loop {
            let freed = self.freed.listen();
            match self.try_take() {
                Some(place) => return place,
                None => freed.await,
            }
        }
    }
}

impl Drop for Place<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, SeqCst);
        if self.0.waiting.load(SeqCst) > 0 {
            self.0.freed.notify_additional(1);
        }
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, SeqCst);
    }
}
