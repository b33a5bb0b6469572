//! The host's network interfaces, as the kernel lists them.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::{io, ptr};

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
    let mut first = ptr::null_mut();
    // SAFETY: `getifaddrs` makes a list whose names and addresses live until it is freed.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return Err(io::Error::last_os_error());
        }
        let entries = std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref());
        let has = |entry: &libc::ifaddrs, flag: libc::c_int| entry.ifa_flags & flag as u32 != 0;
        let interfaces = entries.filter(|entry| has(entry, libc::IFF_UP)).filter_map(|entry| {
            let (address, scope) = ip_address(entry.ifa_addr)?;
            Some(Interface {
                name: CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned(),
                address,
                scope,
                prefix_len: match ip_address(entry.ifa_netmask)?.0 {
                    IpAddr::V4(mask) => mask.to_bits().count_ones(),
                    IpAddr::V6(mask) => mask.to_bits().count_ones(),
                },
                // The first follows the second by up to a second.
                running: has(entry, libc::IFF_RUNNING | libc::IFF_LOWER_UP),
                point_to_point: has(entry, libc::IFF_POINTOPOINT),
            })
        });
        let interfaces = interfaces.collect();
        libc::freeifaddrs(first);
        Ok(interfaces)
    }
}

/// An address and its scope.
///
/// # Safety
/// `address` is null, or a socket address as long as its family says.
unsafe fn ip_address(address: *const libc::sockaddr) -> Option<(IpAddr, u32)> {
    // SAFETY: the family says which structure it is.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let bits = address.cast::<libc::sockaddr_in>().read_unaligned().sin_addr.s_addr;
                Some((Ipv4Addr::from(bits.to_ne_bytes()).into(), 0))
            }
            libc::AF_INET6 => {
                let whole = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some((Ipv6Addr::from(whole.sin6_addr.s6_addr).into(), whole.sin6_scope_id))
            }
            _ => None,
        }
    }
}
