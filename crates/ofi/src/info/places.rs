//! The interfaces and addresses that `fi_getinfo`'s arguments allow.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ripstop_abi::*;
use ripstop_runtime::interfaces::{self, Interface, scope};
use ripstop_runtime::{NameSecret, Port, Settings};

use super::offer::Mismatch;
use crate::address::service::is_name;
use crate::address::{Extras, Format, names, parse_port, resolve};
use crate::call::array;

/// What `fi_getinfo` is given beside its hints.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub node: Option<&'a str>,
    pub service: Option<&'a str>,
    pub flags: u64,
}

/// Where an endpoint could be, and whom it would talk to.
#[derive(Clone)]
pub struct Place {
    pub interface: Interface,
    pub source: SocketAddr,
    pub destination: Option<SocketAddr>,
    /// Whether other hosts can reach it, or it is the best that there is.
    pub remote: bool,
    /// The caller named a source with no host, and the settings name no interface.
    pub wildcard: bool,
    /// An address on another network, if nothing that the caller said has chosen this one.
    pub fallback: Option<IpAddr>,
    /// An endpoint here is to be given a secret.
    pub is_private: bool,
    /// Those in the names that the caller gave for the source and the destination.
    pub secrets: [Option<NameSecret>; 2],
    /// The verbs port that serves it.
    pub port: Option<Port>,
}

/// The candidates for each end; none means any.
pub struct Ends {
    sources: Vec<SocketAddr>,
    destinations: Vec<SocketAddr>,
    /// The caller has named a host, a fabric or a domain to be on.
    chosen: bool,
    /// It has asked for one family of socket addresses.
    pub are_taken_apart: bool,
    /// It has asked for no format.
    are_opaque: bool,
    secrets: [Option<NameSecret>; 2],
}

impl Ends {
    /// `format` is that of the providers that are wanted.
    ///
    /// # Safety
    /// The addresses in `hints` are null or as long as it says.
    pub unsafe fn new(
        Arguments { node, service, flags }: Arguments<'_>,
        format: Format,
        (hints, names_network): (&fi_info, bool),
    ) -> Result<Ends, Mismatch> {
        let given = |hint: &str, start: Opaque, len: usize| -> Result<Vec<SocketAddr>, Mismatch> {
            if start.is_null() {
                return Ok(Vec::new());
            }
            // SAFETY: our caller promises that the address is as long as the hints say.
            let bytes = unsafe { array(start.cast::<u8>(), len) }.unwrap_or_default();
            format
                .decode(bytes)
                .map(|address| vec![address])
                .ok_or_else(|| format!("{hint} is not an address in addr_format"))
        };
        let located = |ipv4: Ipv4Addr, ipv6: Ipv6Addr| match (node, service) {
            // To `shm` a service is any word, even one that names a port.
            (_, Some(word)) if format == Format::Text && is_name(word) => {
                Some(Err(format!("the service \"{word}\" cannot be part of a name")))
            }
            (Some(node), _) => Some(resolve(node, service, flags & FI_NUMERICHOST != 0)),
            (None, Some(service)) => {
                Some(parse_port(service).map(|port| vec![(ipv4, port).into(), (ipv6, port).into()]))
            }
            (None, None) => None,
        };
        let named = |ipv4, ipv6| {
            let chosen =
                |problem| names::of_node(node, service).filter(|_| format == Format::Text).ok_or(problem);
            Some(located(ipv4, ipv6)?.or_else(|problem| Ok(vec![chosen(problem)?])))
        };
        let (sources, destinations) = match flags & FI_SOURCE {
            0 => (None, named(Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST)),
            _ => (named(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED), None),
        };
        // SAFETY: our caller promises that the addresses are as long as the hints say.
        let [source, destination] =
            [(hints.src_addr, hints.src_addrlen), (hints.dest_addr, hints.dest_addrlen)]
                .map(|(start, len)| unsafe { array(start.cast::<u8>(), len) }.unwrap_or_default());
        let [own, theirs] = [(source, &sources), (destination, &destinations)]
            .map(|(name, named)| Extras::of(format, if named.is_none() { name } else { &[] }));
        // Programs give an entry back as their hints, and so choose nothing.
        let is_ours = own.are_offered();
        Ok(Ends {
            are_opaque: own.is_to_be_private || hints.addr_format == FI_FORMAT_UNSPEC,
            secrets: [own.secret, theirs.secret],
            are_taken_apart: !is_ours && matches!(hints.addr_format, FI_SOCKADDR_IN | FI_SOCKADDR_IN6),
            chosen: !is_ours && (names_network || sources.is_some() || !source.is_empty()),
            sources: sources
                .unwrap_or_else(|| given("src_addr", hints.src_addr, hints.src_addrlen))?
                .into_iter()
                .map(scope::of_own)
                .collect(),
            destinations: destinations
                .unwrap_or_else(|| given("dest_addr", hints.dest_addr, hints.dest_addrlen))?,
        })
    }

    /// One place for each address that will do, best first. `usable` is what the settings allow.
    pub fn places(
        &self,
        settings: &Settings,
        usable: &[Interface],
        addr_format: u32,
    ) -> Result<Vec<Place>, Mismatch> {
        // An address that the caller names overrules the settings.
        let named = self.sources.iter().any(|source| !source.ip().is_unspecified());
        let others = if named { interfaces::all() } else { Vec::new() };
        let wildcard = !named && !self.sources.is_empty() && settings.network.interface.is_none();
        // So does the scope of a link-local destination.
        let on_link = match self.destinations[..] {
            [peer] if !named => scope::interface_toward(peer, usable[0].address),
            _ => None,
        };
        let mut places: Vec<Place> = Vec::new();
        for interface in on_link.iter().chain(usable).chain(&others) {
            let same_family = |address: &&SocketAddr| address.is_ipv4() == interface.address.is_ipv4();
            let wrong_family = if interface.address.is_ipv4() { FI_SOCKADDR_IN6 } else { FI_SOCKADDR_IN };
            let destination = self.destinations.iter().find(same_family).copied();
            let source = self.source_on(interface);
            if let Some(source) = source
                && addr_format != wrong_family
                && (destination.is_some() || self.destinations.is_empty())
                && !places.iter().any(|place| hides(&place.interface, interface))
            {
                let remote =
                    named || wildcard || !source.ip().is_loopback() || usable[0].address.is_loopback();
                places.push(Place {
                    interface: interface.clone(),
                    source,
                    destination: destination.map(|peer| scope::of_peer(peer, source)),
                    remote,
                    wildcard,
                    fallback: other_network(usable, interface).filter(|_| !self.chosen),
                    is_private: self.are_opaque && source.port() == 0 && !settings.public,
                    secrets: self.secrets,
                    port: settings.verbs_port(source.ip()),
                });
            }
        }
        let routed = |place: &Place| {
            let route = place.destination.and_then(|destination| interfaces::source_for(destination.ip()));
            route.is_some_and(|route| interfaces::owns(&place.interface, route))
        };
        if on_link.is_some() {
            places.truncate(1);
        } else if !named && places.iter().any(routed) {
            places.retain(routed);
            places.iter_mut().for_each(|place| place.remote = true);
        }
        if places.is_empty() {
            let list = |addresses: Vec<IpAddr>| {
                addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", ")
            };
            let asked = list(self.sources.iter().chain(&self.destinations).map(SocketAddr::ip).collect());
            let (format, ours) = (
                crate::diagnostics::tostr::name(addr_format, ADDRESS_FORMATS),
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
            return Some(interface.at(0));
        }
        self.sources.iter().find_map(|source| match source.ip() {
            ip if ip.is_unspecified() && ip.is_ipv4() == interface.address.is_ipv4() => {
                Some(interface.at(source.port()))
            }
            ip => {
                (interfaces::owns(interface, ip) && scope::id(*source) == interface.scope).then_some(*source)
            }
        })
    }
}

fn other_network(usable: &[Interface], own: &Interface) -> Option<IpAddr> {
    let is_other = |it: &&Interface| {
        it.name != own.name && it.address.is_ipv4() == own.address.is_ipv4() && !it.address.is_loopback()
    };
    usable.iter().find(is_other).map(|it| it.address).filter(|_| !own.address.is_loopback())
}

/// An interface is offered with all its addresses of the best sort: IPv4, or else IPv6, or else link-local.
fn hides(offered: &Interface, other: &Interface) -> bool {
    let sort = |interface: &Interface| (interface.address.is_ipv4(), interface.scope);
    offered.name == other.name && (offered.address == other.address || sort(offered) != sort(other))
}
