//! The interfaces and addresses that `fi_getinfo`'s arguments allow.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ripstop_abi::*;
use ripstop_runtime::interfaces::{self, Interface};

use super::offer::Mismatch;
use crate::address::{Format, parse_port, resolve};
use crate::call::array;

/// Where an endpoint could be, and whom it would talk to.
pub struct Place {
    pub interface: Interface,
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
    /// Whether other hosts can reach it, or it is the best that there is.
    pub remote: bool,
    /// The caller named a source with no host.
    pub wildcard: bool,
    /// The verbs device that serves it.
    pub device: Option<String>,
}

/// The candidates for each end; none means any.
pub struct Ends {
    sources: Vec<SocketAddr>,
    destinations: Vec<SocketAddr>,
}

impl Ends {
    /// # Safety
    /// The addresses in `hints` are null or as long as it says.
    pub unsafe fn new(
        node: Option<&str>,
        service: Option<&str>,
        flags: u64,
        hints: &fi_info,
    ) -> Result<Ends, Mismatch> {
        let given = |hint: &str, start: Opaque, len: usize| -> Result<Vec<SocketAddr>, Mismatch> {
            if start.is_null() {
                return Ok(Vec::new());
            }
            // SAFETY: as the caller promises.
            let bytes = unsafe { array(start.cast::<u8>(), len) }.unwrap_or_default();
            let address = Format::of(hints.addr_format).and_then(|format| format.decode(bytes));
            address
                .map(|address| vec![address])
                .ok_or_else(|| format!("{hint} is not an IP address in addr_format"))
        };
        let named = |ipv4: Ipv4Addr, ipv6: Ipv6Addr| match (node, service) {
            (Some(node), _) => Some(resolve(node, service, flags & FI_NUMERICHOST != 0)),
            (None, Some(service)) => {
                Some(parse_port(service).map(|port| vec![(ipv4, port).into(), (ipv6, port).into()]))
            }
            (None, None) => None,
        };
        let (sources, destinations) = match flags & FI_SOURCE {
            0 => (None, named(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)),
            _ => (named(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED), None),
        };
        Ok(Ends {
            sources: sources.unwrap_or_else(|| given("src_addr", hints.src_addr, hints.src_addrlen))?,
            destinations: destinations
                .unwrap_or_else(|| given("dest_addr", hints.dest_addr, hints.dest_addrlen))?,
        })
    }

    /// One place for each interface that will do, best first. `usable` is what the settings allow.
    pub fn places(&self, usable: &[Interface], addr_format: u32) -> Result<Vec<Place>, Mismatch> {
        // An address that the caller names overrules the settings.
        let named = self.sources.iter().any(|source| !source.ip().is_unspecified());
        let others = if named { interfaces::all() } else { Vec::new() };
        let mut places: Vec<Place> = Vec::new();
        for interface in usable.iter().chain(&others) {
            let same_family = |address: &&SocketAddr| address.is_ipv4() == interface.address.is_ipv4();
            let wrong_family = if interface.address.is_ipv4() { FI_SOCKADDR_IN6 } else { FI_SOCKADDR_IN };
            let destination = self.destinations.iter().find(same_family).copied();
            let source = self.source_on(interface);
            if let Some(source) = source
                && addr_format != wrong_family
                && (destination.is_some() || self.destinations.is_empty())
                && places.iter().all(|place| place.interface.name != interface.name)
            {
                let remote = named || !source.ip().is_loopback() || usable[0].address.is_loopback();
                places.push(Place {
                    interface: interface.clone(),
                    source,
                    destination,
                    remote,
                    wildcard: !named && !self.sources.is_empty(),
                    device: None,
                });
            }
        }
        let routed = |place: &Place| {
            let route = place.destination.and_then(|destination| interfaces::source_for(destination.ip()));
            route.is_some_and(|route| interfaces::owns(&place.interface, route))
        };
        if !named && places.iter().any(routed) {
            places.retain(routed);
            places.iter_mut().for_each(|place| place.remote = true);
        }
        if places.is_empty() {
            let list = |addresses: Vec<IpAddr>| {
                addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", ")
            };
            let asked = list(self.sources.iter().chain(&self.destinations).map(SocketAddr::ip).collect());
            let (format, ours) = (
                crate::tostr::name(addr_format, ADDRESS_FORMATS),
                list(usable.iter().map(|interface| interface.address).collect()),
            );
            return Err(format!(
                "no interface suits the addresses [{asked}] and addr_format {format}; we have {ours}"
            ));
        }
        Ok(places)
    }

    fn source_on(&self, interface: &Interface) -> Option<SocketAddr> {
        if self.sources.is_empty() {
            return Some(SocketAddr::new(interface.address, 0));
        }
        self.sources.iter().find_map(|source| match source.ip() {
            ip if ip.is_unspecified() && ip.is_ipv4() == interface.address.is_ipv4() => {
                Some(SocketAddr::new(interface.address, source.port()))
            }
            ip => interfaces::owns(interface, ip).then_some(*source),
        })
    }
}
