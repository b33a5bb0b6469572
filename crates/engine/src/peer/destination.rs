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

/// One end of a link. An endpoint may be several engines at one address, which it calls its contexts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerAddress {
    /// Where the endpoint listens.
    pub socket: SocketAddr,
    /// Every endpoint has context 0.
    pub context: u16,
}

impl From<SocketAddr> for PeerAddress {
    fn from(socket: SocketAddr) -> Self {
        PeerAddress { socket, context: 0 }
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.context {
            0 => self.socket.fmt(out),
            context => write!(out, "{}#{context}", self.socket),
        }
    }
}

/// All that a peer's name says, and which of its contexts is meant.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    /// Where it listens.
    pub address: PeerAddress,
    /// Its address on a second network.
    pub fallback: Option<IpAddr>,
    /// If it is private.
    pub secret: Option<NameSecret>,
}

impl From<SocketAddr> for Destination {
    fn from(address: SocketAddr) -> Self {
        Destination { address: address.into(), fallback: None, secret: None }
    }
}
