//! Finding out who has the other end of a TCP connection within one host.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;

/// As the kernel's tables of sockets write it.
fn spelling(address: SocketAddr) -> String {
    let octets = match address.ip().to_canonical() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = octets.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
    format!("{}:{:04X}", words.collect::<String>(), address.port())
}

/// Whether a living process of our own user has it.
pub fn is_same_user(socket: impl AsFd) -> bool {
    let find = || {
        let ours = SocketAddr::try_from(rustix::net::getsockname(&socket).ok()?).ok()?;
        let theirs = SocketAddr::try_from(rustix::net::getpeername(&socket).ok()??).ok()?;
        // A dial to an address of the host's own leaves from that one, and no other peer should cost a search.
        let [near, far] = [ours, theirs].map(|end| end.ip().to_canonical());
        (near == far || far.is_loopback()).then_some(())?;
        let table = if ours.ip().to_canonical().is_ipv4() { "/proc/net/tcp" } else { "/proc/net/tcp6" };
        let (ends, user) = ([theirs, ours].map(spelling), rustix::process::geteuid().as_raw().to_string());
        // A socket that has been closed has no inode, and is listed as root's.
        let is_it = |line: String| {
            matches!(line.split_whitespace().collect::<Vec<_>>()[..],
                [_, near, far, _, _, _, _, owner, _, inode, ..] if [near, far] == ends && owner == user && inode != "0")
        };
        Some(BufReader::new(File::open(table).ok()?).lines().map_while(Result::ok).any(is_it))
    };
    // The table is read in pieces, and may skip a line while other sockets close.
    (0..3).any(|_| find() == Some(true))
}
