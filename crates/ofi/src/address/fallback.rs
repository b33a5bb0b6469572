//! An endpoint's address on a second network, in the eight spare bytes of its `sockaddr_in`.
//!
//! Launchers copy a name whole, so it reaches peers with no help from the program. A program that builds an
//! address itself may leave anything there, so half of the bytes are a checksum.

use std::net::{IpAddr, Ipv4Addr};

use super::{Format, IPV4_LEN};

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
