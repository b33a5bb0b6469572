//! The checks of verbs devices, and of the locked memory that they need.

use std::fs::{self, OpenOptions};
use std::io;
use std::net::IpAddr;
use std::path::Path;

use ripstop_runtime::{Port, Settings, Unusable, choose_verbs_port};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Report;

/// Each device's character file is named here.
const FILES: &str = "/sys/class/infiniband_verbs";

/// Buffers, regions and the chunks of transfers under way are all locked.
const LOCKED_WANTED: u64 = 256 << 20;

fn names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

fn line(path: String) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

/// Returns whether an endpoint at `address` would use verbs.
pub fn check(report: &mut Report, settings: &Settings, address: IpAddr) -> bool {
    let port = port(report, settings, address);
    let usable = port.as_ref().is_some_and(|port| can_open(report, &port.device));
    locked_memory(report, port.is_some() || settings.bridge().is_some());
    usable
}

fn port(report: &mut Report, settings: &Settings, address: IpAddr) -> Option<Port> {
    if !settings.transports.verbs {
        report.ok("verbs", "RIPSTOP_TRANSPORTS leaves it out");
        return None;
    } else if settings.bridge().is_some() {
        report.ok("verbs", "the bridge takes its place");
        return None;
    }
    match choose_verbs_port(address, settings.verbs_device.as_ref()).map_err(io::Error::downcast) {
        Ok(port) => {
            let Port { device, number, gid_index, gid, infiniband } = &port;
            let kind =
                if *infiniband { "InfiniBand".into() } else { format!("RoCE v2, at {}", gid.to_canonical()) };
            report.ok("verbs", format!("{device}:{number}:{gid_index} ({kind}) serves {address}"));
            return Some(port);
        }
        Err(Ok(Unusable { reason, remedy })) if settings.verbs_device.is_some() => {
            report.problem("verbs", reason, remedy)
        }
        Err(Ok(Unusable { reason, remedy })) => report.warning("verbs", reason, remedy),
        Err(Err(absent)) => report.ok("verbs", absent),
    }
    None
}

fn can_open(report: &mut Report, device: &str) -> bool {
    let Some(file) = names(FILES).into_iter().find(|file| line(format!("{FILES}/{file}/ibdev")) == device)
    else {
        report.problem("verbs", format!("programs have no way to {device}"), "run `modprobe ib_uverbs`");
        return false;
    };
    let path = format!("/dev/infiniband/{file}");
    let opened = OpenOptions::new().read(true).write(true).open(&path);
    if let Err(error) = &opened {
        let remedy = "install rdma-core, whose udev rules open it to users; give a container /dev/infiniband";
        report.problem("verbs", format!("cannot open {path}: {error}"), remedy);
    }
    opened.is_ok()
}

fn locked_memory(report: &mut Report, needed: bool) {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    let Some(limit) = getrlimit(Resource::Memlock).current.filter(|_| !exempt) else {
        return report.ok("memlock", "locked memory is not limited");
    };
    let detail = format!("locked memory is limited to {}", indicatif::BinaryBytes(limit));
    if !needed {
        report.ok("memlock", format!("{detail}; shm and tcp lock none"));
    } else if limit >= LOCKED_WANTED {
        report.ok("memlock", detail);
    } else {
        report.warning(
            "memlock",
            format!("{detail}, and an adapter reaches only what is locked"),
            "`ulimit -l unlimited`; if that is refused, memlock in /etc/security/limits.conf, or LimitMEMLOCK of the batch system's service",
        );
    }
}
