//! Turning the ends and beginnings of links into news of peers.

#![deny(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ripstop_engine::{Cause, Ending};
use ripstop_runtime::{Event, Observer, lock};
use rustc_hash::FxHashSet;

use super::BufferTable;
use crate::{Address, PeerEvent};

/// At least this many of the latest departures are remembered, and at most twice as many.
const DEPARTURES_KEPT: usize = 2048;

pub(super) struct News {
    inbox: Arc<Inbox>,
    /// The newer half, and the older.
    departed: [FxHashSet<Address>; 2],
}

/// The runtime's observer runs inside our own calls, so the lock is never contended.
#[derive(Default)]
pub(super) struct Inbox {
    waiting: AtomicBool,
    changes: Mutex<VecDeque<(Address, Change)>>,
}

pub(super) enum Change {
    Linked,
    Ended(Ending),
    Gap,
}

impl Inbox {
    pub(super) fn push(&self, peer: Address, change: Change) {
        lock(&self.changes).push_back((peer, change));
        self.waiting.store(true, Relaxed);
    }
}

impl News {
    pub(super) fn new(inbox: Arc<Inbox>) -> Self {
        News { inbox, departed: Default::default() }
    }

    pub(super) fn observer(&self) -> Observer {
        let inbox = self.inbox.clone();
        Box::new(move |event| match event {
            Event::Linked { peer, .. } => inbox.push(peer.into(), Change::Linked),
            Event::Ended { peer, ending, .. } => inbox.push(peer.into(), Change::Ended(ending)),
            Event::Request(_) => {}
        })
    }

    /// Returns whether the peer had departed.
    fn forget(&mut self, peer: Address) -> bool {
        self.departed[0].remove(&peer) | self.departed[1].remove(&peer)
    }

    fn remember(&mut self, peer: Address) {
        if self.departed[0].len() == DEPARTURES_KEPT {
            self.departed[1] = std::mem::take(&mut self.departed[0]);
        }
        self.departed[0].insert(peer);
    }
}

impl<N: Default> BufferTable<N> {
    /// The next news of a peer. Taking it is what ends the receives directed at one that has closed.
    #[inline(always)]
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        if self.has_news() { self.take_event() } else { None }
    }

    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        self.news.inbox.waiting.load(Relaxed)
    }

    #[cold]
    fn take_event(&mut self) -> Option<PeerEvent> {
        loop {
            let Some((peer, change)) = lock(&self.news.inbox.changes).pop_front() else {
                self.news.inbox.waiting.store(false, Relaxed);
                return None;
            };
            let ending = match change {
                Change::Linked => None,
                Change::Ended(ending) => Some(ending),
                Change::Gap => return Some(PeerEvent::Gap(peer)),
            };
            let had_departed = self.news.forget(peer);
            if ending.is_some() {
                self.news.remember(peer);
                self.imports.remove(&peer);
                self.fail_lists(peer);
            } else {
                self.reconsider_import(peer);
            }
            match ending {
                None if had_departed => return Some(PeerEvent::Returned(peer)),
                Some(Ending::Goodbye) => {
                    self.fail_receives_from(peer);
                    return Some(PeerEvent::Closed(peer));
                }
                Some(_) if !had_departed => return Some(PeerEvent::Lost(peer)),
                _ => {}
            }
        }
    }

    /// libfabric leaves them posted after a goodbye, which is one more way for a program to hang.
    fn fail_receives_from(&mut self, peer: Address) {
        for id in 0..self.id_limit() {
            let entry = self.entry(id);
            if entry.loans > 0 && entry.held.is_some() && entry.peer == peer {
                self.cancel(id);
                self.entry(id).failure.iter_mut().for_each(|failure| failure.cause = Cause::Reset);
            }
        }
    }
}
