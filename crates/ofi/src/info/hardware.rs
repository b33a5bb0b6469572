//! What sysfs says of the device behind an entry. A text that it lacks is empty, and a number 0.

#![forbid(unsafe_code)]

use std::ffi::CString;
use std::fs;
use std::path::Path;

use ripstop_abi::*;
use ripstop_runtime::Port;
use ripstop_runtime::interfaces::Interface;

const SYS: &str = "/sys";

/// The most that RoCE adds to a packet's payload.
const ROCE_HEADERS: usize = 96;

#[derive(Default)]
pub struct Hardware {
    pub name: CString,
    pub device_id: CString,
    pub device_version: CString,
    pub vendor_id: CString,
    pub driver: CString,
    pub firmware: CString,
    pub pci: Option<fi_pci_attr>,
    pub address: CString,
    pub mtu: usize,
    /// In bits a second.
    pub speed: usize,
    pub up: bool,
    pub network_type: CString,
}

fn line(directory: &Path, file: &str) -> String {
    fs::read_to_string(directory.join(file)).unwrap_or_default().trim().into()
}

fn string(text: impl Into<Vec<u8>>) -> CString {
    CString::new(text).unwrap_or_default()
}

/// From a name such as `0000:3b:00.1`.
fn pci_address(name: &str) -> Option<fi_pci_attr> {
    let [domain, bus, device, function] = name.split([':', '.']).collect::<Vec<_>>()[..] else { return None };
    let byte = |digits| u8::from_str_radix(digits, 16).ok();
    Some(fi_pci_attr {
        domain_id: u16::from_str_radix(domain, 16).ok()?,
        bus_id: byte(bus)?,
        device_id: byte(device)?,
        function_id: byte(function)?,
    })
}

impl Hardware {
    /// `directory` is a link into the tree of devices.
    fn at(directory: &Path, name: &str) -> Hardware {
        let named = Hardware { name: string(name), ..Hardware::default() };
        let Ok(driver) = fs::read_link(directory.join("device/driver")) else { return named };
        let place = fs::read_link(directory).unwrap_or_default();
        Hardware {
            device_id: string(line(directory, "device/device")),
            device_version: string(line(directory, "device/revision")),
            vendor_id: string(line(directory, "device/vendor")),
            driver: string(driver.file_name().unwrap_or_default().as_encoded_bytes()),
            // Bridges come before the device, and a bus such as virtio may come after it.
            pci: place.iter().rev().find_map(|part| pci_address(part.to_str()?)),
            ..named
        }
    }

    pub fn of_interface(interface: &Interface) -> Hardware {
        // An address may have a label, such as `eth0:1`.
        let name = interface.name.split(':').next().unwrap_or_default();
        let directory = Path::new(SYS).join("class/net").join(name);
        let number = |file| line(&directory, file).parse::<usize>().unwrap_or(0);
        Hardware {
            address: string(line(&directory, "address")),
            mtu: number("mtu"),
            speed: number("speed") * 1_000_000,
            up: interface.running,
            network_type: string(match u16::try_from(number("type")) {
                Ok(libc::ARPHRD_ETHER) => "Ethernet",
                Ok(libc::ARPHRD_INFINIBAND) => "InfiniBand",
                Ok(libc::ARPHRD_LOOPBACK) => "Loopback",
                _ => "Unspecified",
            }),
            ..Hardware::at(&directory, name)
        }
    }

    pub fn of_port(port: &Port) -> Hardware {
        let sys = Path::new(SYS);
        let directory = sys.join("class/infiniband").join(&port.device);
        let roce_mtu = || {
            let interface =
                line(&directory, &format!("ports/{}/gid_attrs/ndevs/{}", port.number, port.gid_index));
            let frame: usize = line(&sys.join("class/net").join(interface), "mtu").parse().ok()?;
            [4096, 2048, 1024, 512, 256].into_iter().find(|mtu| mtu + ROCE_HEADERS <= frame)
        };
        Hardware {
            firmware: string(line(&directory, "fw_ver")),
            address: string(port.gid.to_string()),
            // Only an open device tells an InfiniBand port's.
            mtu: if port.infiniband { 0 } else { roce_mtu().unwrap_or(0) },
            speed: port.rate(sys) as usize * 1_000_000,
            up: true,
            network_type: string(if port.infiniband { "InfiniBand" } else { "Ethernet" }),
            ..Hardware::at(&directory, &port.device)
        }
    }
}
