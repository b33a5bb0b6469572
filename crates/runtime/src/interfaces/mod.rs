//! Which of the host's addresses an endpoint should use.

mod list;
mod mpi;
pub mod scope;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ripstop_link::NETWORKS_MAX;
pub use ripstop_os::interfaces::Interface;

use crate::Settings;

/// Why no interface can be offered.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum InterfaceError {
    #[error("cannot list the network interfaces: {0}")]
    List(#[from] std::io::Error),
    #[error("{variable}={name}: no such interface is up and has an address; there are: {} (an entry is a name, the start of one, an address or a subnet)", .known.join(", "))]
    Unknown { variable: &'static str, name: String, known: Vec<String> },
    #[error("no network interface is up, not even loopback; try `ip link set lo up`")]
    AllDown,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    DefaultRoute,
    Ordinary,
    /// It usually leads to this host's containers.
    Bridge,
    Tunnel,
    Loopback,
}

/// Every address that could be bound, whatever the settings and the state of its link.
pub fn all() -> Vec<Interface> {
    ripstop_os::interfaces::list().unwrap_or_default()
}

/// The addresses that the settings allow, best first; within an interface, IPv4 comes first and link-local last.
pub fn usable(settings: &Settings) -> Result<Vec<Interface>, InterfaceError> {
    let mut all = ripstop_os::interfaces::list()?;
    let chosen = choice(settings, &all)?;
    match chosen {
        Some(chosen) => all.retain(|interface| list::is_listed(interface, chosen)),
        // Every interface has a link-local address, even one that leads nowhere.
        None => all.retain(|interface| interface.running && interface.scope == 0),
    }
    let routed = default_routes();
    all.sort_by_cached_key(|it| {
        let place = chosen.and_then(|chosen| list::position(it, chosen));
        (!it.running, place, rank(it, &routed), it.address.is_ipv6(), it.scope)
    });
    if chosen.is_none() {
        mpi::prefer(&mut all);
    }
    if all.is_empty() { Err(InterfaceError::AllDown) } else { Ok(all) }
}

/// The user's list, if there is one. Where it names nothing on this host, an MPI on libfabric turns to a path
/// of its own, on any network, so a rank goes on too. A server must not listen where it was not told to.
fn choice<'a>(settings: &'a Settings, all: &[Interface]) -> Result<Option<&'a str>, InterfaceError> {
    static WARNED: AtomicBool = AtomicBool::new(false);
    let Some((variable, chosen)) = &settings.network.interface else { return Ok(None) };
    if all.iter().any(|interface| list::is_listed(interface, chosen)) {
        let absent = absent_entries(settings, all);
        // Hosts may differ, so it is no error. A slip would cost the second network unnoticed, though.
        if !absent.is_empty() && !WARNED.swap(true, Relaxed) {
            log::warn!("{variable} names {}, which this host does not have", absent.join(", "));
        }
        return Ok(Some(chosen));
    }
    let known = all.iter().map(|interface| interface.name.clone()).collect::<BTreeSet<_>>();
    let error = InterfaceError::Unknown { variable, name: chosen.clone(), known: Vec::from_iter(known) };
    if !mpi::is_rank() {
        return Err(error);
    }
    if !WARNED.swap(true, Relaxed) {
        log::error!("{error}; this rank takes the best of them");
    }
    Ok(None)
}

/// The entries in the user's list that stand for none of `interfaces`.
pub fn absent_entries<'a>(settings: &'a Settings, interfaces: &[Interface]) -> Vec<&'a str> {
    let entries = settings.network.interface.iter().flat_map(|(_, chosen)| list::entries(chosen));
    entries.filter(|entry| !interfaces.iter().any(|it| list::is_listed(it, entry))).collect()
}

/// The networks that an endpoint has besides its first.
#[derive(Clone, Default)]
pub(crate) struct Others {
    /// One address on each, best first.
    pub interfaces: Vec<Interface>,
    /// The user has named them.
    pub named: bool,
}

/// Those of an endpoint at `address`. Unless the user names them, they are the ones that are up and may lead to
/// other hosts.
pub(crate) fn others(settings: &Settings, address: IpAddr) -> Others {
    let mut interfaces =
        if address.is_loopback() { Vec::new() } else { usable(settings).unwrap_or_default() };
    let is_listed = |(_, list): &(&str, String)| interfaces.iter().any(|it| list::is_listed(it, list));
    let named = settings.network.interface.as_ref().is_some_and(is_listed) || mpi::restrict(&mut interfaces);
    let Some(own) = interfaces.iter().find(|it| it.address == address).map(|own| own.name.clone()) else {
        return Others::default();
    };
    let is_link_local =
        |it: &Interface| it.scope != 0 || matches!(it.address, IpAddr::V4(ip) if ip.is_link_local());
    let (routed, mut names) = (default_routes(), vec![own]);
    interfaces.retain(|it| {
        let worst = if named { Rank::Tunnel } else { Rank::Ordinary };
        let suits =
            it.address.is_ipv4() == address.is_ipv4() && !is_link_local(it) && rank(it, &routed) <= worst;
        let is_new = suits && names.len() < NETWORKS_MAX && !names.contains(&it.name);
        names.extend(is_new.then(|| it.name.clone()));
        is_new
    });
    Others { interfaces, named }
}

/// Whether a list such as `FI_TCP_IFACE`'s names any interface of this host.
pub(crate) fn any_is_listed(list: &str) -> bool {
    all().iter().any(|interface| list::is_listed(interface, list))
}

/// Whether `address` is in the interface's own network.
pub(crate) fn is_on_link(interface: &Interface, address: IpAddr) -> bool {
    list::is_in_subnet(address, &network(interface))
}

fn rank(interface: &Interface, routed: &[String]) -> Rank {
    let device = Path::new("/sys/class/net").join(&interface.name);
    let named = |prefixes: &[&str]| prefixes.iter().any(|prefix| interface.name.starts_with(prefix));
    if interface.address.is_loopback() || interface.name == "lo" {
        Rank::Loopback
    } else if interface.point_to_point || device.join("tun_flags").exists() || named(&["tun", "tap", "wg"]) {
        Rank::Tunnel
    } else if routed.contains(&interface.name) {
        Rank::DefaultRoute
    } else if device.join("bridge").exists() || named(&["br", "docker", "virbr"]) {
        Rank::Bridge
    } else {
        Rank::Ordinary
    }
}

/// The interfaces with a default route.
fn default_routes() -> Vec<String> {
    let mut names = Vec::new();
    // Each table's columns of the interface's name and of the route's mask or prefix length.
    for (table, name, mask) in [("route", 0, 7), ("ipv6_route", 9, 1)] {
        let text =
            std::fs::read_to_string(Path::new("/proc/thread-self/net").join(table)).unwrap_or_default();
        for columns in text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
            if columns.get(mask).is_some_and(|mask| mask.bytes().all(|digit| digit == b'0')) {
                names.extend(columns.get(name).map(|name| name.to_string()));
            }
        }
    }
    names
}

/// The address that stands for every interface, in the same family.
pub fn wildcard_like(address: IpAddr) -> IpAddr {
    if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

/// The local address that the kernel would use to reach `destination`. No packet is sent.
pub fn source_for(destination: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind((wildcard_like(destination), 0)).ok()?;
    socket.connect((destination, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// The interface's network, such as `10.1.0.0/16`.
pub fn network(interface: &Interface) -> String {
    let first: IpAddr = match interface.address {
        IpAddr::V4(ip) => Ipv4Addr::from(ip.to_bits() & !u32::MAX.unbounded_shr(interface.prefix_len)).into(),
        IpAddr::V6(ip) => {
            Ipv6Addr::from(ip.to_bits() & !u128::MAX.unbounded_shr(interface.prefix_len)).into()
        }
    };
    format!("{first}/{}", interface.prefix_len)
}

/// Whether a socket can be bound to `address` by way of this interface.
pub fn owns(interface: &Interface, address: IpAddr) -> bool {
    let both_loopback = interface.address.is_loopback() && address.is_loopback();
    interface.address == address || (both_loopback && interface.address.is_ipv4() == address.is_ipv4())
}
