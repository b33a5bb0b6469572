//! Choosing a device, a port and a GID from what the kernel lists, without loading anything.

use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

const DEVICES: &str = "/sys/class/infiniband";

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

/// What a user has named, as `DEVICE[:PORT[:GID_INDEX]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    device: String,
    port: Option<u8>,
    gid_index: Option<u8>,
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut parts = text.splitn(3, ':');
        let device = parts.next().unwrap_or_default().into();
        let mut number =
            || parts.next().map(str::parse).transpose().or(Err("expected DEVICE[:PORT[:GID_INDEX]]"));
        Ok(Choice { device, port: number()?, gid_index: number()? })
    }
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort_by_key(|name| (name.len(), name.clone()));
    names
}

fn line(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Every address that could be used: those of InfiniBand ports, and those for RoCE v2.
pub fn ports() -> Vec<Port> {
    ports_under(Path::new(DEVICES))
}

fn ports_under(root: &Path) -> Vec<Port> {
    let mut ports = Vec::new();
    for device in names(root) {
        for number in names(&root.join(&device).join("ports")) {
            let directory = root.join(&device).join("ports").join(&number);
            let infiniband = line(&directory.join("link_layer")) == "InfiniBand";
            let active = line(&directory.join("state")).ends_with(" ACTIVE");
            // A table has hundreds of places, nearly all empty. InfiniBand needs only the first.
            for index in (0..if infiniband { 1 } else { 32 }).filter(|_| active) {
                let gid = line(&directory.join(format!("gids/{index}"))).parse().ok();
                let routable = || line(&directory.join(format!("gid_attrs/types/{index}"))) == "RoCE v2";
                if let (Some(gid), Ok(number)) =
                    (gid.filter(|gid: &Ipv6Addr| !gid.is_unspecified()), number.parse())
                    && (infiniband || routable())
                {
                    ports.push(Port { device: device.clone(), number, gid_index: index, gid, infiniband });
                }
            }
        }
    }
    ports
}

/// The port for an endpoint at `address`. `NotFound` means that none was to be expected, so nothing need be logged.
///
/// RoCE has the address among its GIDs. An InfiniBand fabric does not depend on the IP network, so its
/// first port serves any address but loopback, unless the address is that of another's IPoIB interface.
pub fn choose(address: IpAddr, named: Option<&Choice>) -> io::Result<Port> {
    let ports = ports();
    let behind_interface = |port: &Port| {
        let owners =
            ripstop_os::interfaces::list().unwrap_or_default().into_iter().filter(|it| it.address == address);
        owners.map(|interface| Path::new("/sys/class/net").join(interface.name)).any(|net| {
            net.join("device/infiniband").join(&port.device).exists()
                && line(&net.join("dev_port")).parse() == Ok(port.number - 1)
        })
    };
    best(ports, address, named, behind_interface).ok_or_else(|| match named {
        Some(_) => io::Error::other("RIPSTOP_VERBS_DEVICE names no active port"),
        None => io::Error::new(io::ErrorKind::NotFound, format!("no active verbs device serves {address}")),
    })
}

fn best(
    ports: Vec<Port>,
    address: IpAddr,
    named: Option<&Choice>,
    behind: impl Fn(&Port) -> bool,
) -> Option<Port> {
    let has_address = |port: &Port| port.gid.to_canonical() == address;
    let allowed = |port: &Port| match named {
        Some(Choice { device, port: number, gid_index }) => {
            *device == port.device
                && number.is_none_or(|number| number == port.number)
                && gid_index.is_none_or(|index| index == port.gid_index)
        }
        None => has_address(port) || (port.infiniband && !address.is_loopback()),
    };
    let rank = |port: &Port| {
        (!has_address(port), !(port.infiniband && behind(port)), port.gid.to_ipv4_mapped().is_none())
    };
    ports.into_iter().filter(allowed).min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No machine that tests run on has these devices, so the kernel's listing is made up.
    #[test]
    fn the_port_follows_the_address() {
        let root = tempfile::tempdir().unwrap();
        let mapped = "0000:0000:0000:0000:0000:ffff:0a00:0001";
        let local = "fe80:0000:0000:0000:0000:0000:0000:0001";
        let roce = [(local, "IB/RoCE v1"), (local, "RoCE v2"), (mapped, "IB/RoCE v1"), (mapped, "RoCE v2")];
        for (device, layer, state, gids) in [
            ("a_down", "InfiniBand", "1: DOWN", &roce[..1]),
            ("b_first", "InfiniBand", "4: ACTIVE", &roce[..1]),
            ("c_second", "InfiniBand", "4: ACTIVE", &roce[..1]),
            ("d_ethernet", "Ethernet", "4: ACTIVE", &roce[..]),
        ] {
            let write = |name: String, text: &str| {
                let path = root.path().join(device).join("ports/1").join(name);
                fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
            };
            write("link_layer".into(), layer);
            write("state".into(), state);
            for (index, (gid, kind)) in gids.iter().enumerate() {
                write(format!("gids/{index}"), gid);
                write(format!("gid_attrs/types/{index}"), kind);
            }
        }
        let chosen = |address: &str, named: Option<&str>, interface_of: &str| {
            let named = named.map(|name| name.parse().unwrap());
            best(ports_under(root.path()), address.parse().unwrap(), named.as_ref(), |port| {
                port.device == interface_of
            })
            .map_or(String::new(), |port| format!("{}:{}", port.device, port.gid_index))
        };
        assert_eq!(chosen("10.0.0.1", None, ""), "d_ethernet:3");
        assert_eq!(chosen("10.9.0.1", None, ""), "b_first:0");
        assert_eq!(chosen("10.9.0.1", None, "c_second"), "c_second:0");
        assert_eq!(chosen("127.0.0.1", None, ""), "");
        assert_eq!(chosen("127.0.0.1", Some("d_ethernet"), ""), "d_ethernet:3");
        assert_eq!(chosen("10.0.0.1", Some("d_ethernet:1:1"), ""), "d_ethernet:1");
        assert_eq!(chosen("10.0.0.1", Some("a_down"), ""), "");
    }
}
