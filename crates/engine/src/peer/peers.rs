//! The endpoints that this one knows of, by address.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use crate::collections::handle::Handle;
use crate::peer::destination::PeerAddress;
use crate::peer::link::LinkId;

slotmap::new_key_type! {
    /// An address, for as long as anything refers to it. It outlives links and restarts.
    pub struct PeerId;
}

/// The table of peers.
#[derive(Default)]
pub struct Peers {
    entries: SlotMap<PeerId, Peer>,
    /// By slot: the one link that our requests take, so that they keep their order, or the null key. Every post
    /// reads this, so it is apart from the rest.
    routes: Vec<LinkId>,
    by_address: FxHashMap<PeerAddress, PeerId>,
}

#[doc(hidden)]
pub struct Peer {
    pub(crate) address: PeerAddress,
    /// Context 0 at the address, which the others hold. It is the source of all their messages.
    pub(crate) whole: PeerId,
    /// Of that one: the others.
    contexts: Vec<PeerId>,
    pub(crate) fallback: Option<IpAddr>,
    pub(crate) firewalled: bool,
    /// For the next link's [`follows_failure`](crate::peer::link::Link::follows_failure).
    pub(crate) dial_failed: bool,
    /// Two when both sides dialled at once, until one is retired.
    pub(crate) links: SmallVec<[LinkId; 2]>,
    /// The driver's handles, links and messages.
    holds: usize,
}

impl Peers {
    /// The address of a peer, unless it has been forgotten.
    pub fn address(&self, peer: PeerId) -> Option<SocketAddr> {
        self.entries.get(peer).map(|peer| peer.address.socket)
    }

    /// The links to an address.
    pub fn links(&self, address: impl Into<PeerAddress>) -> &[LinkId] {
        self.find(address).map_or(&[], |peer| &self.entries[peer].links)
    }

    /// The links to every context of a peer's endpoint.
    pub(crate) fn all_links(&self, peer: PeerId) -> impl Iterator<Item = LinkId> {
        let whole = &self.entries[self.entries[peer].whole];
        whole.links.iter().chain(whole.contexts.iter().flat_map(|&other| &self.entries[other].links)).copied()
    }

    /// The link that a request to a peer would take, if it has one.
    #[inline]
    pub fn route(&self, peer: PeerId) -> Option<LinkId> {
        Some(self.route_or_null(peer)).filter(|id| !id.is_null())
    }

    #[inline(always)]
    pub(crate) fn route_or_null(&self, peer: PeerId) -> LinkId {
        debug_assert!(self.entries.contains_key(peer));
        self.routes[peer.slot()]
    }

    pub(crate) fn set_route(&mut self, peer: PeerId, route: Option<LinkId>) {
        self.routes[peer.slot()] = route.unwrap_or_default();
    }

    /// The peer at an address, if anything refers to it.
    pub fn find(&self, address: impl Into<PeerAddress>) -> Option<PeerId> {
        self.by_address.get(&address.into()).copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn hold_address(&mut self, address: PeerAddress) -> PeerId {
        let peer = self.find(address).unwrap_or_else(|| self.add(address));
        self.hold(peer);
        peer
    }

    fn add(&mut self, address: PeerAddress) -> PeerId {
        let whole = (address.context != 0).then(|| self.hold_address(address.socket.into()));
        let peer = self.entries.insert_with_key(|own| Peer {
            address,
            whole: whole.unwrap_or(own),
            contexts: Vec::new(),
            fallback: None,
            firewalled: false,
            dial_failed: false,
            links: SmallVec::new(),
            holds: 0,
        });
        whole.into_iter().for_each(|whole| self.entries[whole].contexts.push(peer));
        self.by_address.insert(address, peer);
        self.routes.resize(self.routes.len().max(peer.slot() + 1), LinkId::null());
        peer
    }

    #[inline]
    pub(crate) fn hold(&mut self, peer: PeerId) {
        self.entries[peer].holds += 1;
    }

    #[inline]
    pub(crate) fn release(&mut self, peer: PeerId) {
        let entry = &mut self.entries[peer];
        entry.holds -= 1;
        if entry.holds == 0 {
            self.remove(peer);
        }
    }

    #[cold]
    fn remove(&mut self, peer: PeerId) {
        let Peer { address, whole, .. } = self.entries.remove(peer).expect("it was held");
        self.by_address.remove(&address);
        if whole != peer {
            self.entries[whole].contexts.retain(|&other| other != peer);
            self.release(whole);
        }
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, peer: PeerId) -> &Peer {
        &self.entries[peer]
    }
}

impl IndexMut<PeerId> for Peers {
    #[inline]
    fn index_mut(&mut self, peer: PeerId) -> &mut Peer {
        &mut self.entries[peer]
    }
}
