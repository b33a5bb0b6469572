//! The network that the user has given the MPI. It is looked up here, in each process, since a subnet's interface
//! has a different name from host to host.

use std::env;

use super::Interface;
use super::list::is_listed;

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
    let (under_hydra, is_rank) = (env::var_os("MPI_LOCALRANKID").is_some(), is_rank());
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

/// Whether a launcher started this process.
pub(super) fn is_rank() -> bool {
    ["PMI_RANK", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some())
}
