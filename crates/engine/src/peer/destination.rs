//! What is known of a peer before it is dialled.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

/// The part of a private endpoint's name that only those who were given the name know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct NameSecret(pub [u8; 16]);

impl fmt::Debug for NameSecret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("NameSecret(..)")
    }
}

/// All that a peer's name says.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// Where it listens.
    pub address: SocketAddr,
    /// Its address on a second network.
    pub fallback: Option<IpAddr>,
    /// If it is private.
    pub secret: Option<NameSecret>,
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Destination { address, fallback: None, secret: None }
    }
}
