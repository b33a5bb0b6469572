//! Lists of interfaces as people write them: names, the starts of names, addresses and subnets.

use std::net::IpAddr;

use super::Interface;

pub(super) fn is_listed(interface: &Interface, list: &str) -> bool {
    position(interface, list).is_some()
}

/// Which entry is the first that stands for this address.
pub(super) fn position(interface: &Interface, list: &str) -> Option<usize> {
    entries(list).position(|entry| names(entry, &interface.name) || is_in_subnet(interface.address, entry))
}

pub(super) fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(|it: char| it.is_whitespace() || ",;\"'".contains(it)).filter(|entry| !entry.is_empty())
}

/// `ib` and `ib*` stand for `ib0`. `eth1` does not stand for `eth10`, nor `lo` for `lowpan0`.
fn names(entry: &str, name: &str) -> bool {
    let (entry, name) = (&*entry.to_ascii_lowercase(), &*name.to_ascii_lowercase());
    match entry.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None if entry == "lo" || entry == "loopback" => name == "lo",
        None if entry.ends_with(|last: char| last.is_ascii_digit()) => name == entry,
        None => name.starts_with(entry),
    }
}

/// Open MPI lets trailing zeros be left out, as in `10.99/16`.
pub(super) fn is_in_subnet(address: IpAddr, subnet: &str) -> bool {
    let (network, prefix_len) = subnet.split_once('/').map_or((subnet, None), |(it, len)| (it, Some(len)));
    let padding =
        if network.contains(':') { 0 } else { 3_usize.saturating_sub(network.matches('.').count()) };
    let (differing, bits): (u128, u32) = match (address, format!("{network}{}", ".0".repeat(padding)).parse())
    {
        (IpAddr::V4(own), Ok(IpAddr::V4(network))) => ((own.to_bits() ^ network.to_bits()).into(), 32),
        (IpAddr::V6(own), Ok(IpAddr::V6(network))) => (own.to_bits() ^ network.to_bits(), 128),
        _ => return false,
    };
    let host_bits = prefix_len.map_or(Some(0), |len| bits.checked_sub(len.parse().ok()?));
    host_bits.is_some_and(|host_bits| differing.unbounded_shr(host_bits) == 0)
}
