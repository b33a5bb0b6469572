//! `RIPSTOP_VERBS_DEVICE`: reading it, and finding what it names.

use std::path::Path;
use std::str::FromStr;

use super::listing::{self, Listed};
use super::{Port, Unusable};

/// What a user has named, as `DEVICE[:PORT[:GID_INDEX]]`, or as a list of those that are on one fabric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice(Vec<Name>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Name {
    device: String,
    port: Option<u8>,
    gid_index: Option<u8>,
}

const EXPECTED: &str = "expected DEVICE[:PORT[:GID_INDEX]], such as mlx5_0:1, or several with commas between";

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let entries = text.split([',', ';']).filter(|entry| !entry.trim().is_empty());
        let names: Vec<Name> = entries.map(Name::parse).collect::<Result<_, _>>()?;
        if names.is_empty() { Err(EXPECTED) } else { Ok(Choice(names)) }
    }
}

impl Choice {
    /// The addresses of each name that has some. Hosts may differ, so one such name is enough.
    pub(super) fn ports(&self, sys: &Path, listed: &[Listed]) -> Result<Vec<Vec<Port>>, Unusable> {
        any(self.0.iter().map(|name| name.ports(sys, listed))).map_err(|Unusable { reason, remedy }| {
            Unusable::new(format!("RIPSTOP_VERBS_DEVICE names no usable port: {reason}"), remedy)
        })
    }
}

/// The successes, or else every fault.
fn any<T>(outcomes: impl Iterator<Item = Result<T, Unusable>>) -> Result<Vec<T>, Unusable> {
    let mut faults = Vec::new();
    let found: Vec<T> = outcomes.filter_map(|it| it.map_err(|fault| faults.push(fault)).ok()).collect();
    if found.is_empty() { Err(Unusable::all(&faults)) } else { Ok(found) }
}

impl Name {
    fn parse(text: &str) -> Result<Name, &'static str> {
        // `rdma link` prints `mlx5_0/1`.
        let mut parts = text.splitn(3, [':', '/']).map(str::trim);
        let device = parts.next().filter(|device| !device.is_empty()).ok_or(EXPECTED)?;
        if device.starts_with('^') {
            return Err("cannot leave devices out with ^; name those to use");
        }
        let mut number =
            || parts.next().filter(|it| !it.is_empty()).map(str::parse).transpose().or(Err(EXPECTED));
        Ok(Name { device: device.into(), port: number()?, gid_index: number()? })
    }

    fn ports(&self, sys: &Path, listed: &[Listed]) -> Result<Vec<Port>, Unusable> {
        let on_device = || listed.iter().filter(|it| it.device.eq_ignore_ascii_case(&self.device));
        let named = || on_device().filter(|it| self.port.is_none_or(|number| number == it.number));
        if named().next().is_none() {
            return Err(self.absence(sys, listed, on_device().next().is_some()));
        }
        let addresses = named().map(|it| match self.gid_index {
            Some(index) => it.address(index).map(|port| vec![port]),
            None => it.addresses(),
        });
        Ok(any(addresses)?.concat())
    }

    fn absence(&self, sys: &Path, listed: &[Listed], has_device: bool) -> Unusable {
        let Name { device, port, .. } = self;
        if listed.is_empty() {
            return Unusable::new(
                "this host has no RDMA device",
                "unset RIPSTOP_VERBS_DEVICE, or load the adapter's driver",
            );
        }
        let known = listed.iter().map(Listed::to_string).collect::<Vec<_>>().join(", ");
        let reason = match (port.filter(|_| has_device), listing::behind(sys, device)) {
            (Some(port), _) => format!("{device} has no port {port} (there are {known})"),
            (_, Some((owner, _))) => format!("{device} is a network interface, whose device is {owner}"),
            _ => format!("there is no device {device} (there are {known})"),
        };
        Unusable::new(reason, format!("set RIPSTOP_VERBS_DEVICE to one of {known}, or unset it"))
    }
}
