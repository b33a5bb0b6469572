//! The ports in sysfs, and what keeps each from being used.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use super::{Port, Unusable};

/// A table has hundreds of places, nearly all empty.
const GIDS_READ: u8 = 32;

/// In the order that people count them, with `mlx5_2` before `mlx5_10`.
pub fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

pub fn line(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// A port in any state.
pub struct Listed {
    pub device: String,
    pub number: u8,
    /// The device's.
    directory: PathBuf,
}

pub fn list(sys: &Path) -> Vec<Listed> {
    let (devices, mut listed) = (sys.join("class/infiniband"), Vec::new());
    for device in names(&devices) {
        let directory = devices.join(&device);
        let numbers = names(&directory.join("ports")).into_iter().filter_map(|number| number.parse().ok());
        listed.extend(numbers.map(|number| Listed {
            device: device.clone(),
            number,
            directory: directory.clone(),
        }));
    }
    listed
}

impl fmt::Display for Listed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

impl Listed {
    fn read(&self, file: &str) -> String {
        line(&self.directory.join(format!("ports/{}/{file}", self.number)))
    }

    fn gid(&self, index: u8) -> Option<Ipv6Addr> {
        // An empty place is all zeros, but for the prefix on some devices.
        let is_set = |gid: &Ipv6Addr| !gid.is_unspecified() && gid.to_bits() != 0xfe80 << 112;
        self.read(&format!("gids/{index}")).parse().ok().filter(is_set)
    }

    /// Whether it is InfiniBand rather than RoCE, if it is either and is active.
    fn check(&self) -> Result<bool, Unusable> {
        let (kind, layer) = (line(&self.directory.join("node_type")), self.read("link_layer"));
        let unsupported = match (kind.split_once(": ").map_or("CA", |(_, name)| name), layer.as_str()) {
            ("CA", "InfiniBand" | "Ethernet") => None,
            ("RNIC", _) => Some("an iWARP device"),
            ("usNIC" | "usNIC UDP", _) => Some("a usNIC device"),
            ("unspecified", _) => Some("an EFA or other vendor's own kind of device"),
            _ => Some("of an unknown kind"),
        };
        if let Some(kind) = unsupported {
            return Err(Unusable::new(
                format!("{} is {kind}, and ripstop's verbs drives only InfiniBand and RoCE v2", self.device),
                "use the vendor's libfabric through RIPSTOP_BRIDGE, or leave verbs out of RIPSTOP_TRANSPORTS",
            ));
        }
        let (state, infiniband) = (self.read("state"), layer == "InfiniBand");
        let state = state.split_once(": ").map_or("UNKNOWN", |(_, name)| name);
        let remedy = match state {
            "ACTIVE" => return Ok(infiniband),
            "INIT" | "ARMED" if infiniband => "start a subnet manager, such as opensm, on the fabric",
            _ if infiniband => "check the cable and the switch's port",
            _ => "check the cable, and bring the port's network interface up",
        };
        Err(Unusable::new(format!("{self} is not active (its state is {state})"), remedy))
    }

    fn port(&self, gid_index: u8, infiniband: bool) -> Option<Port> {
        let gid = self.gid(gid_index)?;
        (infiniband || self.read(&format!("gid_attrs/types/{gid_index}")) == "RoCE v2").then(|| Port {
            device: self.device.clone(),
            number: self.number,
            gid_index,
            gid,
            infiniband,
        })
    }

    /// At least one. InfiniBand needs only its first.
    pub fn addresses(&self) -> Result<Vec<Port>, Unusable> {
        let infiniband = self.check()?;
        let indexes = 0..if infiniband { 1 } else { GIDS_READ };
        let ports: Vec<Port> = indexes.clone().filter_map(|index| self.port(index, infiniband)).collect();
        if !ports.is_empty() {
            Ok(ports)
        } else if infiniband {
            Err(Unusable::new(format!("{self} has no GID"), "check the fabric's subnet manager"))
        } else if indexes.into_iter().any(|index| self.gid(index).is_some()) {
            Err(Unusable::new(
                format!("{self} has only RoCE v1"),
                "turn on RoCE v2 in the driver, if the adapter has it",
            ))
        } else {
            Err(self.lacks_address())
        }
    }

    pub fn address(&self, index: u8) -> Result<Port, Unusable> {
        self.port(index, self.check()?).ok_or_else(|| match self.addresses() {
            Ok(ports) => {
                let fault = if self.gid(index).is_some() { "is for RoCE v1" } else { "is empty" };
                let show = |port: &Port| format!("{self}:{} ({})", port.gid_index, port.gid.to_canonical());
                let usable = ports.iter().map(show).collect::<Vec<_>>().join(", ");
                Unusable::new(
                    format!("GID {index} of {self} {fault}"),
                    format!("leave the GID index out, or name one of {usable}"),
                )
            }
            Err(unusable) => unusable,
        })
    }

    pub fn lacks_address(&self) -> Unusable {
        let interface = Some(self.read("gid_attrs/ndevs/0")).filter(|name| !name.is_empty());
        Unusable::new(
            format!("{self} has no IP address that other hosts could reach, which RoCE needs"),
            format!("give {} an IP address", interface.as_deref().unwrap_or("the port's network interface")),
        )
    }
}

impl Port {
    /// In Mbit/s, or 0 if the kernel does not say.
    pub fn rate(&self, sys: &Path) -> u64 {
        let rate = line(&sys.join(format!("class/infiniband/{}/ports/{}/rate", self.device, self.number)));
        let gigabits = rate.split(' ').next().and_then(|number| number.parse::<f64>().ok());
        (gigabits.unwrap_or(0.0) * 1000.0) as u64
    }
}

/// The device and the port that a network interface belongs to.
pub fn behind(sys: &Path, interface: &str) -> Option<(String, u8)> {
    let directory = sys.join("class/net").join(interface);
    let device = names(&directory.join("device/infiniband")).pop()?;
    Some((device, line(&directory.join("dev_port")).parse::<u8>().ok()?.checked_add(1)?))
}
