//! The scopes of link-local addresses.
//!
//! A scope is the index of an interface, so one that came from another host says nothing here. Each address
//! is given this host's as it comes in, and equal addresses are then the same endpoint.

use std::net::{IpAddr, SocketAddr};

use crate::interfaces::{self, Interface};

/// 0 if it has none.
pub fn id(address: SocketAddr) -> u32 {
    if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 }
}

fn is_needed(address: SocketAddr) -> bool {
    matches!(address.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// `address` with this scope if it needs one, and otherwise with none.
pub(crate) fn with(address: SocketAddr, scope: u32) -> SocketAddr {
    let mut scoped = SocketAddr::new(address.ip(), address.port());
    if let SocketAddr::V6(scoped) = &mut scoped {
        scoped.set_scope_id(if is_needed(address) { scope } else { 0 });
    }
    scoped
}

/// An address of this host. One with no scope gets that of an interface which has it.
pub fn of_own(address: SocketAddr) -> SocketAddr {
    if !is_needed(address) || id(address) != 0 {
        return with(address, id(address));
    }
    let holder = interfaces::all().into_iter().find(|interface| interface.address == address.ip());
    with(address, holder.map_or(0, |holder| holder.scope))
}

/// A peer's address, for an endpoint at `own`. A link-local endpoint has its peers on its own link.
pub fn of_peer(peer: SocketAddr, own: SocketAddr) -> SocketAddr {
    match id(own) {
        0 => with(peer, interface_toward(peer, own.ip()).map_or(0, |interface| interface.scope)),
        scope => with(peer, scope),
    }
}

/// Our link-local address on the link of a link-local peer: by the peer's scope if this host has that one,
/// and otherwise on the interface of `own`.
pub fn interface_toward(peer: SocketAddr, own: IpAddr) -> Option<Interface> {
    let all = is_needed(peer).then(interfaces::all)?;
    let own = all.iter().find(|interface| interface.address == own).map(|interface| &interface.name);
    let on_links = all.iter().filter(|interface| interface.scope != 0);
    on_links.min_by_key(|it| (it.scope != id(peer), Some(&it.name) != own, !it.running)).cloned()
}
