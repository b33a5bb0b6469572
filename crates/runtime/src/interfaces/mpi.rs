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

/// What the user has told the MPI. An empty list says nothing.
struct Lists {
    included: String,
    excluded: String,
}

fn is_under_hydra() -> bool {
    env::var_os("MPI_LOCALRANKID").is_some()
}

impl Lists {
    fn read(interfaces: &[Interface]) -> Self {
        // These variables linger in environments, where they must not mislead another MPI or hide a server.
        let value =
            |name: &str| env::var(name).ok().filter(|_| !(is_under_hydra() && name.starts_with("OMPI_")));
        let mut lists = INCLUDE.into_iter().filter_map(value);
        let included = lists.find(|list| interfaces.iter().any(|it| is_wanted(it, list))).unwrap_or_default();
        Lists { included, excluded: value(EXCLUDE).unwrap_or_default() }
    }
}

fn is_wanted(interface: &Interface, list: &str) -> bool {
    is_listed(interface, list) && (is_rank() || !interface.address.is_loopback())
}

/// Moves the addresses that the MPI may use to the front, in their order. The others stay on offer, for any
/// other user of libfabric in the process, except to MPICH, which would spread its ranks over them all.
pub(super) fn prefer(interfaces: &mut Vec<Interface>) {
    let Lists { included, excluded } = Lists::read(interfaces);
    if is_under_hydra() && !included.is_empty() {
        interfaces.retain(|it| is_wanted(it, &included));
    }
    interfaces.sort_by_cached_key(|it| {
        (!is_wanted(it, &included), it.address.is_loopback(), is_listed(it, &excluded))
    });
}

/// Keeps only the addresses that the MPI may use. Returns whether the user has named those.
pub(super) fn restrict(interfaces: &mut Vec<Interface>) -> bool {
    let Lists { included, excluded } = Lists::read(interfaces);
    interfaces.retain(|it| (included.is_empty() || is_wanted(it, &included)) && !is_listed(it, &excluded));
    !included.is_empty()
}

/// Whether a launcher started this process.
pub(super) fn is_rank() -> bool {
    ["PMI_RANK", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some())
}
