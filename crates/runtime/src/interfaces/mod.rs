//! Which of the host's addresses an endpoint should use.

mod mpi;
pub mod scope;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::Path;

pub use ripstop_os::interfaces::Interface;

use crate::Settings;

/// Why no interface can be offered.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum InterfaceError {
    #[error("cannot list the network interfaces: {0}")]
    List(#[from] std::io::Error),
    #[error("{variable}={name}: no such interface is up and has an address; there are: {}", .known.join(", "))]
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
    match &settings.network.interface {
        Some((_, name)) if all.iter().any(|interface| interface.name == *name) => {
            all.retain(|interface| interface.name == *name);
        }
        Some((variable, name)) => {
            let mut known: Vec<String> = all.into_iter().map(|interface| interface.name).collect();
            known.sort();
            known.dedup();
            return Err(InterfaceError::Unknown { variable, name: name.clone(), known });
        }
        // Every interface has a link-local address, even one that leads nowhere.
        None => all.retain(|interface| interface.running && interface.scope == 0),
    }
    let routed = default_routes();
    all.sort_by_cached_key(|interface| {
        (rank(interface, &routed), interface.address.is_ipv6(), interface.scope)
    });
    mpi::prefer(&mut all);
    if all.is_empty() { Err(InterfaceError::AllDown) } else { Ok(all) }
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
