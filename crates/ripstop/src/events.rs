//! News of peers.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;

use crate::Address;
use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::reactor::Reactor;

const UNREAD_MAX: usize = 4096;

/// What has become of a peer that the endpoint has talked to, or tried to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PeerEvent {
    /// It died, fell silent, or could not be reached. Further failed dials are not reported.
    Lost(Address),
    /// It closed its endpoint.
    Closed(Address),
    /// There is a link again to one of the last 2,048 addresses that were lost or closed. The process there
    /// may be a new one.
    Returned(Address),
    /// A link was given up while both ends lived, and messages to or from it that had been reported as sent may be
    /// lost. The receiver hears of it before any later message.
    Gap(Address),
    /// This many older events were dropped, because 4,096 were unread.
    Missed(u64),
}

/// Unread events.
#[derive(Default)]
pub(crate) struct Backlog {
    events: VecDeque<PeerEvent>,
    missed: u64,
}

impl Backlog {
    pub fn push(&mut self, event: PeerEvent) {
        if self.events.len() == UNREAD_MAX {
            self.events.pop_front();
            self.missed += 1;
        }
        self.events.push_back(event);
    }

    pub fn pop(&mut self) -> Option<PeerEvent> {
        match std::mem::take(&mut self.missed) {
            0 => self.events.pop_front(),
            missed => Some(PeerEvent::Missed(missed)),
        }
    }
}

/// A stream of [`PeerEvent`]s, from [`Endpoint::events`](crate::Endpoint::events) until the endpoint closes.
pub struct Events {
    reactor: Arc<Reactor>,
    slot: Id,
}

impl Events {
    pub(crate) fn new(reactor: &Arc<Reactor>) -> Events {
        let mut state = reactor.lock();
        let slot = state.open(Memory::None);
        state.subscribers.push((slot, Backlog::default()));
        Events { reactor: reactor.clone(), slot }
    }

    /// The next event. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<PeerEvent> {
        futures_util::StreamExt::next(self).await
    }
}

impl Stream for Events {
    type Item = PeerEvent;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<PeerEvent>> {
        loop {
            let mut state = ready!(self.reactor.poll(self.slot, false, context));
            let own = state.subscribers.iter_mut().find(|(slot, _)| *slot == self.slot);
            let event = own.and_then(|(_, backlog)| backlog.pop());
            if event.is_some() || state.is_closed() {
                return Poll::Ready(event);
            }
            state.make_unready(self.slot);
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let mut state = self.reactor.lock();
        state.subscribers.retain(|(slot, _)| *slot != self.slot);
        state.free(self.slot);
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Events").field(&self.reactor.address).finish()
    }
}
