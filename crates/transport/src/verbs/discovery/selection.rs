//! Which fabric an endpoint joins.
//!
//! Each end of a link chooses its port alone, and rails are often separate fabrics. So the fabric is chosen
//! only by what a cluster's hosts have in common, and the place of the process chooses among its ports.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use ripstop_os::interfaces::Interface;

use super::listing::{self, Listed};
use super::nearness::Process;
use super::{Port, Unusable};

/// What a subnet manager gives out unless it is told otherwise, so that separate fabrics often share it.
const DEFAULT_PREFIX: u128 = 0xfe80 << 48;

pub struct Host<'a> {
    pub sys: &'a Path,
    pub interfaces: Vec<Interface>,
    pub process: Process,
}

struct Candidate {
    port: Port,
    /// The endpoint's address is its GID, or that of its IPoIB interface.
    has_address: bool,
    /// The IP networks that it is on.
    subnets: Vec<u128>,
}

fn is_routable(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(ip) => !ip.is_loopback() && !ip.is_link_local(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    }
}

fn subnet(interface: &Interface) -> u128 {
    let (address, width): (Ipv6Addr, u32) = match interface.address {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), 32),
        IpAddr::V6(ip) => (ip, 128),
    };
    address.to_bits() & u128::MAX.unbounded_shl(width - interface.prefix_len)
}

impl Candidate {
    fn reaches_others(&self) -> bool {
        self.port.infiniband || is_routable(self.port.gid.to_canonical())
    }

    /// Ports of different kinds cannot talk to each other. The least is the best.
    fn kind(&self) -> (bool, bool, bool) {
        (!self.port.infiniband, !self.reaches_others(), self.port.gid.to_ipv4_mapped().is_none())
    }

    fn prefix(&self) -> u128 {
        self.port.gid.to_bits() >> 64
    }

    /// Only if something shows it: a wrong guess would put links on TCP, which costs more than a far adapter.
    fn shares_fabric(&self, other: &Candidate) -> bool {
        let shares_subnet = self.subnets.iter().any(|subnet| other.subnets.contains(subnet));
        match (self.port.infiniband, other.port.infiniband) {
            (true, true) => {
                self.prefix() == other.prefix() && (self.prefix() != DEFAULT_PREFIX || shares_subnet)
            }
            (false, false) => shares_subnet,
            _ => false,
        }
    }
}

impl Host<'_> {
    pub fn best(&self, address: IpAddr, listed: &[Listed]) -> Result<Port, Unusable> {
        let (mut faults, mut candidates, ipoib) = (Vec::new(), Vec::new(), self.ipoib());
        for listed in listed {
            let found = listed.addresses().and_then(|ports| {
                let mut found: Vec<_> =
                    ports.into_iter().map(|it| self.candidate(it, address, &ipoib)).collect();
                found.retain(|it| it.has_address || (it.reaches_others() && !address.is_loopback()));
                if found.is_empty() { Err(listed.lacks_address()) } else { Ok(found) }
            });
            match found {
                Ok(found) => candidates.extend(found),
                Err(fault) => faults.push(fault),
            }
        }
        if candidates.is_empty() { Err(Unusable::all(&faults)) } else { Ok(self.among(candidates)) }
    }

    /// Takes the addresses of each name. A user who gives several names says that they are on one fabric.
    pub fn best_named(&self, address: IpAddr, named: Vec<Vec<Port>>) -> Port {
        let ipoib = self.ipoib();
        let candidate = |port| self.candidate(port, address, &ipoib);
        let best_of = |ports: Vec<Port>| candidate(self.among(ports.into_iter().map(candidate).collect()));
        let each: Vec<Candidate> = named.into_iter().map(best_of).collect();
        let kind = each.iter().map(Candidate::kind).min();
        let alike = each.iter().filter(|it| Some(it.kind()) == kind);
        self.process.pick(self.sys, &alike.map(|it| &it.port).collect::<Vec<_>>()).clone()
    }

    /// There is at least one.
    fn among(&self, mut candidates: Vec<Candidate>) -> Port {
        // A fabric has the same number on every host, whatever its device is called there.
        candidates.sort_by_cached_key(|it| {
            let number = if it.port.infiniband { Some(it.prefix()) } else { it.subnets.first().copied() };
            (!it.has_address, it.kind(), number.is_none(), Reverse(it.port.rate(self.sys)), number)
        });
        let first = &candidates[0];
        let mut fabric = vec![&first.port];
        for Candidate { port, .. } in
            candidates.iter().filter(|it| !first.has_address && first.shares_fabric(it))
        {
            if !fabric.iter().any(|it| (&it.device, it.number) == (&port.device, port.number)) {
                fabric.push(port);
            }
        }
        self.process.pick(self.sys, &fabric).clone()
    }

    /// The interfaces that belong to some device's port, with that.
    fn ipoib(&self) -> Vec<(&Interface, (String, u8))> {
        self.interfaces.iter().filter_map(|it| Some((it, listing::behind(self.sys, &it.name)?))).collect()
    }

    fn candidate(&self, port: Port, address: IpAddr, ipoib: &[(&Interface, (String, u8))]) -> Candidate {
        let own: Vec<&Interface> = match port.infiniband {
            true => (ipoib.iter())
                .filter(|(_, (device, number))| (device, *number) == (&port.device, port.number))
                .map(|(interface, _)| *interface)
                .collect(),
            false => self.interfaces.iter().filter(|it| it.address == port.gid.to_canonical()).collect(),
        };
        Candidate {
            has_address: port.gid.to_canonical() == address || own.iter().any(|it| it.address == address),
            subnets: own.into_iter().filter(|it| is_routable(it.address)).map(subnet).collect(),
            port,
        }
    }
}
