//! How links begin and end, and what that means for the operations on them.

use std::net::SocketAddr;

use crate::collections::batch::batch;
use crate::completion::{Cause, Failure, Reporter};
use crate::engine::Engine;
use crate::operations::{Stage, Transmit};
use crate::peer::credit::{CreditKind, Each};
use crate::peer::destination::{Destination, PeerAddress};
use crate::peer::link::{Inflow, Link, LinkId, Standing};
use crate::peer::peers::PeerId;
use crate::rma::offload::Chore;
use crate::send::post::PostError;
use crate::sink::Sink;

/// Why a link is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer closed it on purpose.
    Goodbye,
    /// The peer vanished or broke the protocol.
    Lost,
    /// The dial was turned down, so no frame was taken.
    Refused,
    /// The dial got no answer, so no frame was taken.
    Unreachable,
}

impl Ending {
    /// What the link's operations fail with.
    pub fn cause(self) -> Cause {
        match self {
            Ending::Goodbye | Ending::Lost => Cause::Reset,
            Ending::Refused => Cause::Refused,
            Ending::Unreachable => Cause::Unreachable,
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Dials a peer now, unless it has a link or is behind a firewall.
    pub fn connect(&mut self, sink: &mut impl Sink, peer: PeerId) {
        let _ = self.route(sink, peer);
    }

    /// The peer at this address, if there is one, takes no dials. So it is reached only by a link of its own.
    pub fn note_firewall(&mut self, address: SocketAddr) {
        if let Some(peer) = self.peers.find(address) {
            self.peers[peer].firewalled = true;
        }
    }

    /// The link for requests to a peer, dialled if there is none.
    #[inline]
    pub(crate) fn route(&mut self, sink: &mut impl Sink, peer: PeerId) -> Result<LinkId, PostError> {
        match self.peers.route(peer) {
            Some(id) => Ok(id),
            None if self.peers[self.peers[peer].whole].firewalled => Err(PostError::Firewalled),
            None => {
                self.peers.hold(peer);
                let id = self.add_link(peer, Standing::Unheard);
                self.peers.set_route(peer, Some(id));
                let (address, fallback) = (self.peers[peer].address, self.peers[peer].fallback);
                sink.dial(
                    id,
                    Destination { address, fallback, secret: self.reporter.secret_of(address.socket) },
                );
                Ok(id)
            }
        }
    }

    /// Takes a link that a peer dialled. If we have dialled too, exactly one side must say that the
    /// other's link is `preferred`; that side moves over and retires its own.
    pub fn accept(&mut self, address: impl Into<PeerAddress>, preferred: bool) -> LinkId {
        let peer = self.peers.hold_address(address.into());
        let id = self.add_link(peer, Standing::Established);
        let route = self.peers.route(peer).unwrap_or(id);
        self.peers.set_route(peer, Some(route));
        if route != id && preferred {
            self.links[route].standing = Standing::Retiring { successor: id, synced: false };
            self.activate(route);
            self.prime_successor(route);
        }
        id
    }

    /// Asks for credit on the link that will replace a busy one, so that moving does not stall its sender.
    pub(crate) fn prime_successor(&mut self, id: LinkId) {
        let Standing::Retiring { successor, .. } = self.links[id].standing else { return };
        for kind in CreditKind::ALL {
            let busy = self.links[id].send_credit[kind].topped_up;
            let Some(credit) = self.links.get_mut(successor).map(|link| &mut link.send_credit[kind]) else {
                return;
            };
            if busy && !credit.topped_up {
                credit.ask(1);
                self.activate(successor);
            }
        }
    }

    fn add_link(&mut self, peer: PeerId, standing: Standing) -> LinkId {
        let id = self.links.insert(Link::new(
            (peer, self.peers[peer].whole),
            standing,
            Each::new(|kind| self.budgets[kind].open()),
        ));
        self.links[id].follows_failure = std::mem::take(&mut self.peers[peer].dial_failed);
        self.peers[peer].links.push(id);
        id
    }

    pub(crate) fn retire_if_drained(&mut self, sink: &mut impl Sink, id: LinkId) {
        let link = &mut self.links[id];
        let Standing::Retiring { successor, synced: true } = link.standing else { return };
        if !link.is_clear() || link.has_open_requests() {
            return;
        }
        if link.unsynced {
            link.standing = Standing::Retiring { successor, synced: false };
            return self.activate(id);
        }
        let peer = link.peer;
        if self.links.contains_key(successor) {
            self.handle_ending(id, Ending::Goodbye);
            self.peers.set_route(peer, Some(successor));
            sink.hang_up(id);
        } else {
            self.links[id].standing = Standing::Established;
        }
    }

    /// Ends a link, once all that arrived on it has been handled.
    ///
    /// Its transmit operations fail, and so do receives that had begun to take one of its messages.
    /// Messages that had wholly arrived stay. If the peer's endpoint has no other link and did not say goodbye,
    /// the receives directed at it fail too.
    pub fn handle_ending(&mut self, id: LinkId, ending: Ending) {
        let cause = ending.cause();
        let failure = |left: bool| Failure { cause, outcome_unknown: left && cause == Cause::Reset };
        let link = &mut self.links[id];
        let peer = link.peer;
        assert_eq!(link.held, 0, "a link releases its sends before it ends");

        let (awaiting, outflow) = (std::mem::take(&mut link.awaiting), link.outflow);
        let issued = awaiting.iter().map(|awaited| awaited.op).chain(outflow.map(|outflow| outflow.op));
        let (announced, queued) = (std::mem::take(&mut link.announced), std::mem::take(&mut link.requests));
        let offloaded = link.offload.as_ref().map(|offload| offload.operations());
        for op in issued.chain(offloaded.into_iter().flatten()).chain(announced).chain(queued) {
            if let Some(&Transmit { stage, .. }) = self.operations.transmits.get(op) {
                self.release_copy(op);
                self.fail_transmit(op, failure(stage != Stage::Queued));
            }
        }
        while !self.links[id].announcements.is_empty() {
            let announced = self.links[id].announcements.values().copied();
            for message in batch(announced, |&message| self.inbox.messages[message].order) {
                self.forget_message(message, failure(true));
            }
        }
        if let Some(Inflow::Message { message, .. }) = self.links[id].inflow {
            self.forget_message(message, failure(true));
        }

        self.inbox.spares.clear();
        let link = self.links.remove(id).expect("a live link");
        // A peer that answers a request before its body has left ends it with its copy still counted.
        self.operations.copies.bytes -= link.copies.bytes;
        self.operations.copies.owed -= link.copies.owed;
        if link.offload.is_some() {
            self.add_chore(id, Chore::End);
        }
        for kind in CreditKind::ALL {
            self.budgets[kind].close(&link.receive_credit[kind]);
        }
        self.feed_hungry();
        self.drop_excess_orphans();
        self.peers[peer].dial_failed = link.has_put_off && link.standing == Standing::Unheard;
        let links = &mut self.peers[peer].links;
        links.retain(|other| *other != id);
        let other = links.last().copied();
        if self.peers.route(peer) == Some(id) {
            self.peers.set_route(peer, other);
        }
        if self.peers.all_links(peer).next().is_none() && ending != Ending::Goodbye {
            self.fail_directed(link.source, cause);
        }
        self.peers.release(peer);
    }

    fn fail_directed(&mut self, peer: PeerId, cause: Cause) {
        self.index_recent(u64::MAX);
        loop {
            let (receives, newest) = (&self.operations.receives, self.operations.posts);
            let named = self.posted.directed_at(peer, newest, |id| &receives[id].filter);
            if named.is_empty() {
                return;
            }
            self.abort_receives(named.into_iter().map(|(receive, _)| receive), cause);
        }
    }
}
