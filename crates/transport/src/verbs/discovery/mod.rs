//! Choosing a device, a port and a GID from what the kernel lists, without loading anything.

mod choice;
mod listing;
mod nearness;
mod selection;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::{fmt, io};

pub use choice::Choice;
use listing::Listed;
use nearness::Process;
use ripstop_os::interfaces::{self, Interface};

const SYS: &str = "/sys";

/// One address of an active port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Such as `mlx5_0`.
    pub device: String,
    /// From 1.
    pub number: u8,
    /// The GID's place in the port's table.
    pub gid_index: u8,
    /// For RoCE it is an IP address of the port's interface.
    pub gid: Ipv6Addr,
    /// InfiniBand rather than RoCE.
    pub infiniband: bool,
}

/// Why no port was chosen. It is inside every error of [`choose`] but that for a host with no device.
#[derive(Debug)]
pub struct Unusable {
    /// Which devices, and why.
    pub reason: String,
    /// What a user can do about it.
    pub remedy: String,
}

impl Unusable {
    fn new(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Unusable { reason: reason.into(), remedy: remedy.into() }
    }

    /// Says each thing once, since ports often share a fault.
    fn all(faults: &[Unusable]) -> Self {
        let join = |part: fn(&Unusable) -> &str| {
            let parts: Vec<&str> = faults.iter().map(part).collect();
            let first = parts.iter().enumerate().filter(|(at, part)| !parts[..*at].contains(part));
            first.map(|(_, part)| *part).collect::<Vec<_>>().join("; ")
        };
        Unusable::new(join(|it| &it.reason), join(|it| &it.remedy))
    }
}

impl fmt::Display for Unusable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.reason)
    }
}

impl std::error::Error for Unusable {}

/// Every address that could be used: those of InfiniBand ports, and those for RoCE v2.
pub fn ports() -> Vec<Port> {
    listing::list(Path::new(SYS)).iter().flat_map(Listed::addresses).flatten().collect()
}

/// The port for an endpoint at `address`. `NotFound` means that none was to be expected, so nothing need be
/// logged: the host has no device, or the endpoint is on loopback.
///
/// The port that has the address comes first. Any other will do, since the address is only that of the control
/// socket, and a link stays on TCP unless its carrier answers a probe.
pub fn choose(address: IpAddr, named: Option<&Choice>) -> io::Result<Port> {
    choose_under(Path::new(SYS), address, named, || (interfaces::list().unwrap_or_default(), Process::this()))
}

/// `ask` is called only where there is a device.
fn choose_under(
    sys: &Path,
    address: IpAddr,
    named: Option<&Choice>,
    ask: impl FnOnce() -> (Vec<Interface>, Process),
) -> io::Result<Port> {
    let listed = listing::list(sys);
    if listed.is_empty() && named.is_none() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "this host has no RDMA device"));
    }
    let (interfaces, process) = ask();
    let host = selection::Host { sys, interfaces, process };
    match named {
        Some(choice) => choice.ports(sys, &listed).map(|named| host.best_named(address, named)),
        None => host.best(address, &listed),
    }
    .map_err(|unusable| match named.is_none() && address.is_loopback() {
        true => {
            let reason = format!("no device is used for {address}, which is a loopback address");
            let remedy = "name another interface in FI_TCP_IFACE, or a device in RIPSTOP_VERBS_DEVICE";
            io::Error::new(io::ErrorKind::NotFound, Unusable::new(reason, remedy))
        }
        false => io::Error::other(unusable),
    })
}
