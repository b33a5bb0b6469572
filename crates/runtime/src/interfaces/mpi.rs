//! The network that the user has given the MPI. It is looked up here, in each process, since a subnet's interface
//! has a different name from host to host.

use std::env;
use std::net::IpAddr;

use super::Interface;

/// Lists of interfaces and subnets to use. The launchers of MPICH and Intel MPI set the middle two for `-iface`.
const INCLUDE: [&str; 5] = [
    "OMPI_MCA_btl_tcp_if_include",
    "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
    "HYDRA_BSTRAP_IFACE",
    "I_MPI_HYDRA_IFACE",
    "UCX_NET_DEVICES",
];
const EXCLUDE: &str = "OMPI_MCA_btl_tcp_if_exclude";

/// Moves the addresses that the MPI may use to the front, in their order. The others stay on offer, for any
/// other user of libfabric in the process, except to MPICH, which would spread its ranks over them all.
pub(super) fn prefer(interfaces: &mut Vec<Interface>) {
    // These variables linger in environments, where they must not mislead another MPI or hide a server.
    let is_set = |name| env::var_os(name).is_some();
    let (under_hydra, is_rank) = (is_set("MPI_LOCALRANKID"), is_set("PMI_RANK") || is_set("PMIX_RANK"));
    let value = |name: &str| env::var(name).ok().filter(|_| !(under_hydra && name.starts_with("OMPI_")));
    let wanted = |it: &Interface, list: &str| is_listed(it, list) && (is_rank || !it.address.is_loopback());

    let mut lists = INCLUDE.into_iter().filter_map(value);
    let included = lists.find(|list| interfaces.iter().any(|it| wanted(it, list))).unwrap_or_default();
    if under_hydra && !included.is_empty() {
        interfaces.retain(|it| wanted(it, &included));
    }
    let excluded = value(EXCLUDE).unwrap_or_default();
    interfaces.sort_by_cached_key(|it| {
        (!wanted(it, &included), it.address.is_loopback(), is_listed(it, &excluded))
    });
}

fn is_listed(interface: &Interface, list: &str) -> bool {
    list.split(',')
        .map(str::trim)
        .any(|entry| entry == interface.name || is_in_subnet(interface.address, entry))
}

/// Open MPI lets trailing zeros be left out, as in `10.99/16`.
fn is_in_subnet(address: IpAddr, subnet: &str) -> bool {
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
