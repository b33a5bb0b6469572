//! Which of our addresses a dial leaves from, and which of a peer's are worth dialling.

use std::cell::OnceCell;
use std::net::{IpAddr, SocketAddr};

use crate::interfaces::{self, Interface, is_on_link};

pub(crate) struct Networks {
    /// What the endpoint has bound.
    pub address: SocketAddr,
    pub(super) others: Vec<Interface>,
    /// The user has chosen them, so even a dial to another network leaves from one.
    pub(super) named: bool,
    /// The program has chosen the port that its one connection leaves from.
    pub(super) has_port: bool,
    /// All of the host's, once they have been needed.
    all: OnceCell<Vec<Interface>>,
}

impl Networks {
    pub(super) fn at(address: SocketAddr) -> Self {
        Networks { address, others: Vec::new(), named: false, has_port: false, all: OnceCell::new() }
    }

    fn all(&self) -> &[Interface] {
        self.all.get_or_init(interfaces::all)
    }

    fn own(&self) -> impl Iterator<Item = &Interface> {
        self.all().iter().find(|it| it.address == self.address.ip()).into_iter().chain(&self.others)
    }

    /// An address that this host has too, as every host has `docker0`'s, would not lead to the peer.
    pub(super) fn may_dial(&self, peer: IpAddr) -> bool {
        let is_ours = peer.is_loopback() || self.all().iter().any(|it| it.address == peer);
        !is_ours && (!self.others.is_empty() || self.own().any(|it| is_on_link(it, peer)))
    }

    /// The address to dial from so that the peer sees the endpoint's own, if that can lead there.
    #[cfg(feature = "stock")]
    pub(super) fn own_toward(&self, peer: IpAddr) -> Option<SocketAddr> {
        let mut own = self.address;
        own.set_port(if self.has_port { own.port() } else { 0 });
        (own.is_ipv4() == peer.is_ipv4() && (!own.ip().is_loopback() || peer.is_loopback())).then_some(own)
    }

    /// The address to dial from, where the kernel's choice might lead out by another interface than ours. Toward
    /// other networks the kernel knows best, unless the user has chosen. `network` is the peer's count of its own.
    pub(super) fn source_toward(&self, peer: IpAddr, network: usize) -> Option<SocketAddr> {
        let own = self.address;
        if own.is_ipv4() != peer.is_ipv4() || (own.ip().is_loopback() && !peer.is_loopback()) {
            return None;
        } else if self.has_port || peer.is_loopback() {
            return self.has_port.then_some(own);
        }
        // Interfaces may share a subnet, and then the two hosts' are paired in order.
        let paired = self.own().nth(network).or(self.own().last());
        let on_link = paired.into_iter().chain(self.own()).find(|it| is_on_link(it, peer));
        on_link.or(paired.filter(|_| self.named)).map(|interface| interface.at(0))
    }
}
