//! Where an endpoint is.

use std::fmt;
use std::net::{AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where peers reach an endpoint, by whichever path: an IP address and a port.
///
/// It is the `sockaddr_in` or `sockaddr_in6` that a C program gets from `fi_getname`.
///
/// ```
/// let address: ripstop::Address = "[::1]:7000".parse()?;
/// assert_eq!(address.to_string(), "[::1]:7000");
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "SocketAddr", into = "SocketAddr")]
pub struct Address {
    // Whole words, because every operation copies and compares one, and a `SocketAddr`'s odd fields stall
    // the processor there. An IPv4 address has its IPv6 form, so one endpoint has one spelling.
    ip: [u64; 2],
    port: u64,
}

impl Address {
    /// Port 0 of 127.0.0.1: binding it picks a free port that only this host can reach.
    pub const LOOPBACK: Address = Address::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    #[inline(always)]
    const fn new(ip: IpAddr, port: u16) -> Address {
        let ip = match ip {
            IpAddr::V4(ip) => [0, 0xffff << 32 | ip.to_bits() as u64],
            IpAddr::V6(ip) => [(ip.to_bits() >> 64) as u64, ip.to_bits() as u64],
        };
        Address { ip, port: port as u64 }
    }
}

impl From<SocketAddr> for Address {
    #[inline(always)]
    fn from(address: SocketAddr) -> Self {
        Address::new(address.ip(), address.port())
    }
}

impl From<Address> for SocketAddr {
    fn from(Address { ip: [high, low], port }: Address) -> Self {
        let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
        SocketAddr::new(ip.to_canonical(), port as u16)
    }
}

impl FromStr for Address {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        text.parse::<SocketAddr>().map(Address::from)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}
