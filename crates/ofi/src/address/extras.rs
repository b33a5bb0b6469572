//! What a name holds beside its socket address: an address on a second network, and a private endpoint's secret.
//!
//! Launchers copy a name whole, so both reach peers with no help from the program. A program that builds an address
//! itself may leave anything in its spare bytes, so all is under a checksum.
//!
//! ```text
//! sockaddr_in    family, port, address   second address   checksum ^ marks   [secret, checksum]
//! sockaddr_in6   family, port   checksum ^ marks, as the flow label   address, scope   [secret, checksum]
//! ```

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ripstop_runtime::{Binding, NameSecret};

use super::{Format, IPV4_LEN, IPV6_LEN};

const FLOW: usize = 4;
const START: usize = 8;
/// What follows the socket address in a private endpoint's name.
pub const TAIL_LEN: usize = size_of::<NameSecret>() + 4;

const OTHER_NETWORKS: u32 = 1;
const TO_BE_PRIVATE: u32 = 2;
const HAS_TAIL: u32 = 4;
const MARKS: u32 = OTHER_NETWORKS | TO_BE_PRIVATE | HAS_TAIL;

#[derive(Clone, Copy, Default)]
pub struct Extras {
    /// Only an IPv4 name has room for it.
    pub fallback: Option<IpAddr>,
    pub secret: Option<NameSecret>,
    /// Of a source address from `fi_getinfo`: the program did not choose it, and the host has other networks.
    pub has_other_networks: bool,
    /// Of the same: the program has asked for neither a port nor a format, so it is taken to trade names whole.
    pub is_to_be_private: bool,
}

/// The length of the socket address that a name starts with.
fn socket_len(format: Format, name: &[u8]) -> Option<usize> {
    let len = match u16::from_ne_bytes(*name.first_chunk()?).into() {
        libc::AF_INET => IPV4_LEN,
        libc::AF_INET6 => IPV6_LEN,
        _ => return None,
    };
    (format == Format::Socket && name.len() >= len).then_some(len)
}

/// Where the marks of a socket address lie, and what they are combined with. A flow label has 20 bits, and 0 is none.
fn checksum(socket: &[u8]) -> (usize, u32) {
    match socket.len() {
        IPV4_LEN => (START + 4, crc32fast::hash(&socket[..START + 4])),
        _ => (FLOW, crc32fast::hash(&socket[START..][..16]) >> 12 | (MARKS + 1)),
    }
}

fn marks(format: Format, name: &[u8]) -> u32 {
    let Some(len) = socket_len(format, name) else { return 0 };
    let (place, checksum) = checksum(&name[..len]);
    let marks = name[place..].first_chunk().map_or(0, |&word| u32::from_be_bytes(word) ^ checksum);
    if marks <= MARKS { marks } else { 0 }
}

/// Whether a socket address says that it is the start of a private endpoint's name.
pub fn announces_tail(format: Format, name: &[u8]) -> bool {
    marks(format, name) & HAS_TAIL != 0
}

impl Extras {
    pub fn of(format: Format, name: &[u8]) -> Self {
        let (marks, len) = (marks(format, name), socket_len(format, name).unwrap_or(0));
        let has_fallback = marks & OTHER_NETWORKS != 0 && len == IPV4_LEN;
        let fallback = || name[START..].first_chunk::<4>().map(|&ip| Ipv4Addr::from(ip).into());
        let secret = || {
            let (covered, checksum) = name.get(..len + TAIL_LEN)?.split_last_chunk()?;
            covered.last_chunk().copied().filter(|_| crc32fast::hash(covered).to_be_bytes() == *checksum)
        };
        Extras {
            fallback: has_fallback.then(fallback).flatten(),
            secret: (marks & HAS_TAIL != 0).then(secret).flatten().map(NameSecret),
            has_other_networks: marks & OTHER_NETWORKS != 0,
            is_to_be_private: marks & TO_BE_PRIVATE != 0,
        }
    }

    /// Whether `fi_getinfo` made the address that they were found in, and the program has not chosen it.
    pub fn are_offered(&self) -> bool {
        self.has_other_networks || self.is_to_be_private
    }

    /// Makes a binding as private as its source address says.
    pub fn guard(self, binding: Binding) -> Binding {
        let binding = Binding { secret: self.secret, ..binding };
        if self.is_to_be_private { binding.private() } else { binding }
    }

    /// A name without its secret, for a caller that has room for no more, and with it.
    pub fn forms(self, format: Format, address: SocketAddr) -> (Vec<u8>, Vec<u8>) {
        [Extras { secret: None, ..self }, self]
            .map(|extras| extras.add_to(format, format.encode(address)))
            .into()
    }

    /// Puts as many as fit into an address from [`Format::encode`].
    pub fn add_to(&self, format: Format, mut name: Vec<u8>) -> Vec<u8> {
        let Some(len) = socket_len(format, &name) else { return name };
        let has_other_networks = match self.fallback {
            Some(IpAddr::V4(fallback)) if len == IPV4_LEN => {
                name[START..][..4].copy_from_slice(&fallback.octets());
                true
            }
            _ => self.has_other_networks && len == IPV6_LEN,
        };
        let marks = (OTHER_NETWORKS * u32::from(has_other_networks))
            | (TO_BE_PRIVATE * u32::from(self.is_to_be_private))
            | (HAS_TAIL * u32::from(self.secret.is_some()));
        if marks != 0 {
            let (place, checksum) = checksum(&name);
            name[place..][..4].copy_from_slice(&(checksum ^ marks).to_be_bytes());
        }
        if let Some(NameSecret(secret)) = self.secret {
            name.extend(secret);
            name.extend(crc32fast::hash(&name).to_be_bytes());
        }
        name
    }
}
