//! The endpoints that this one knows of, by address.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slotmap::{Key, SlotMap};
use smallvec::SmallVec;

use crate::collections::handle::Handle;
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
    by_address: FxHashMap<SocketAddr, PeerId>,
}

#[doc(hidden)]
pub struct Peer {
    pub(crate) address: SocketAddr,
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
        self.entries.get(peer).map(|peer| peer.address)
    }

    /// The links to an address.
    pub fn links(&self, address: SocketAddr) -> &[LinkId] {
        self.by_address.get(&address).map_or(&[], |&peer| &self.entries[peer].links)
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
    pub fn find(&self, address: SocketAddr) -> Option<PeerId> {
        self.by_address.get(&address).copied()
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn hold_address(&mut self, address: SocketAddr) -> PeerId {
        let new = || {
            self.entries.insert(Peer {
                address,
                fallback: None,
                firewalled: false,
                dial_failed: false,
                links: SmallVec::new(),
                holds: 0,
            })
        };
        let peer = *self.by_address.entry(address).or_insert_with(new);
        self.routes.resize(self.routes.len().max(peer.slot() + 1), LinkId::null());
        self.hold(peer);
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
            self.by_address.remove(&entry.address);
            self.entries.remove(peer);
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
