//! Where an endpoint is.

use std::fmt;
use std::net::{AddrParseError, SocketAddr};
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
pub struct Address(pub(crate) SocketAddr);

impl Address {
    /// Port 0 of 127.0.0.1: binding it picks a free port that only this host can reach.
    pub const LOOPBACK: Address =
        Address(SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 0));
}

impl From<SocketAddr> for Address {
    /// One endpoint has one spelling, so that addresses can be compared.
    fn from(address: SocketAddr) -> Self {
        Address(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }
}

impl From<Address> for SocketAddr {
    fn from(address: Address) -> Self {
        address.0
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
        self.0.fmt(f)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
