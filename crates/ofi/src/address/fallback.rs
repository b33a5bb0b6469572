//! An endpoint's address on a second network, in the eight spare bytes of its `sockaddr_in`.
//!
//! Launchers copy a name whole, so it reaches peers with no help from the program. A program that builds an
//! address itself may leave anything there, so half of the bytes are a checksum.
//!
//! A `sockaddr_in6` has room only for a mark, in its flow label.

use std::net::{IpAddr, Ipv4Addr};

use super::{Format, IPV4_LEN, IPV6_LEN};

const FLOW: usize = 4;
const START: usize = 8;

fn checksum(name: &[u8]) -> [u8; 4] {
    crc32fast::hash(&name[..START + 4]).to_le_bytes()
}

fn has_room(format: Format, name: &[u8]) -> bool {
    format == Format::Socket && name.len() >= IPV4_LEN && name[..2] == (libc::AF_INET as u16).to_ne_bytes()
}

/// A name with a fallback, if it can hold that one.
pub fn add(format: Format, mut name: Vec<u8>, fallback: Option<IpAddr>) -> Vec<u8> {
    if let Some(IpAddr::V4(fallback)) = fallback.filter(|_| has_room(format, &name)) {
        name[START..][..4].copy_from_slice(&fallback.octets());
        let checksum = checksum(&name);
        name[START + 4..][..4].copy_from_slice(&checksum);
    }
    name
}

/// The fallback in a name.
pub fn of(format: Format, name: &[u8]) -> Option<Ipv4Addr> {
    let is_sound = has_room(format, name) && name[START + 4..][..4] == checksum(name);
    is_sound.then(|| name[START..].first_chunk::<4>().copied().map(Ipv4Addr::from))?
}

/// For a source address that the program did not choose, on a host with a second network.
pub fn offer(format: Format, mut name: Vec<u8>, fallback: Option<IpAddr>) -> Vec<u8> {
    if let Some(mark) = flow_mark(format, &name).filter(|_| fallback.is_some()) {
        name[FLOW..][..4].copy_from_slice(&mark);
    }
    add(format, name, fallback)
}

/// Whether [`offer`] made it.
pub fn is_offered(format: Format, name: &[u8]) -> bool {
    of(format, name).is_some() || flow_mark(format, name).is_some_and(|mark| name[FLOW..][..4] == mark)
}

/// A label has 20 bits, and 0 means none.
fn flow_mark(format: Format, name: &[u8]) -> Option<[u8; 4]> {
    let is_ipv6 = format == Format::Socket
        && name.len() >= IPV6_LEN
        && name[..2] == (libc::AF_INET6 as u16).to_ne_bytes();
    is_ipv6.then(|| (crc32fast::hash(&name[START..][..16]) >> 12 | 1).to_be_bytes())
}
