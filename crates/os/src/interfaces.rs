//! The host's network interfaces, as the kernel lists them.

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

/// One address of an interface that is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// The address.
    pub address: IpAddr,
    /// The index of the interface if the address is link-local, and otherwise 0.
    pub scope: u32,
    /// How many leading bits of it name the network.
    pub prefix_len: u32,
    /// Whether it has a carrier.
    pub running: bool,
    /// Whether it leads to a single peer, as tunnels do.
    pub point_to_point: bool,
}

impl Interface {
    /// Its address with a port, and with its scope if it needs one.
    pub fn at(&self, port: u16) -> SocketAddr {
        match self.address {
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.scope).into(),
            ip => SocketAddr::new(ip, port),
        }
    }
}

/// Every IPv4 and IPv6 address of every interface that is up.
pub fn list() -> io::Result<Vec<Interface>> {
    let up = nix::ifaddrs::getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let interfaces = up.filter_map(|entry| {
        let (address, scope) = ip_address(entry.address?)?;
        Some(Interface {
            name: entry.interface_name,
            address,
            scope,
            prefix_len: match ip_address(entry.netmask?)?.0 {
                IpAddr::V4(mask) => mask.to_bits().count_ones(),
                IpAddr::V6(mask) => mask.to_bits().count_ones(),
            },
            // The first follows the second by up to a second.
            running: entry.flags.intersects(InterfaceFlags::IFF_RUNNING | InterfaceFlags::IFF_LOWER_UP),
            point_to_point: entry.flags.contains(InterfaceFlags::IFF_POINTOPOINT),
        })
    });
    Ok(interfaces.collect())
}

/// An address and its scope.
fn ip_address(address: SockaddrStorage) -> Option<(IpAddr, u32)> {
    let v4 = address.as_sockaddr_in().map(|v4| (v4.ip().into(), 0));
    v4.or(address.as_sockaddr_in6().map(|v6| (v6.ip().into(), v6.scope_id())))
}
