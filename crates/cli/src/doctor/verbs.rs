//! The checks of verbs devices, and of the locked memory that they need.

use std::fs::{self, OpenOptions};
use std::net::IpAddr;
use std::path::Path;

use ripstop_runtime::Settings;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Report;

const DEVICES: &str = "/sys/class/infiniband";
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
    let port = settings.verbs_port(address);
    match &port {
        Some(port) => {
            let kind = if port.infiniband { "InfiniBand" } else { "RoCE v2" };
            report.ok(
                "verbs",
                format!("{}:{}:{} ({kind}) serves {address}", port.device, port.number, port.gid_index),
            );
        }
        None if !settings.transports.verbs => report.ok("verbs", "RIPSTOP_TRANSPORTS leaves it out"),
        None if settings.bridge().is_some() => report.ok("verbs", "the bridge takes its place"),
        None => explain_absence(report, settings, address),
    }
    let usable = port.as_ref().is_some_and(|port| can_open(report, &port.device));
    locked_memory(report, port.is_some() || settings.bridge().is_some());
    usable
}

fn explain_absence(report: &mut Report, settings: &Settings, address: IpAddr) {
    let (devices, active) = (names(DEVICES), ripstop_runtime::verbs_ports());
    let listed: Vec<String> = (active.iter())
        .map(|it| format!("{}:{}:{} ({})", it.device, it.number, it.gid_index, it.gid.to_canonical()))
        .collect();
    let listed = if listed.is_empty() { "none".into() } else { listed.join(", ") };
    if settings.verbs_device.is_some() {
        let detail = format!("RIPSTOP_VERBS_DEVICE names no active port; those are: {listed}");
        report.problem("verbs", detail, "set it to one of those, or unset it");
    } else if devices.is_empty() {
        report.ok("verbs", "this host has no device");
    } else if active.is_empty() {
        let state = |device: &String| {
            let ports = names(format!("{DEVICES}/{device}/ports"));
            let state = |port| line(format!("{DEVICES}/{device}/ports/{port}/state"));
            ports
                .iter()
                .map(|port| format!("\n{device}:{port} is in state {}", state(port)))
                .collect::<String>()
        };
        report.warning(
            "verbs",
            format!("no port can be used{}", devices.iter().map(state).collect::<String>()),
            "check the cable and the link; InfiniBand needs a subnet manager, and RoCE an IP address and version 2",
        );
    } else {
        report.warning(
            "verbs",
            format!("no device serves {address}, so none will be used; the active ports are: {listed}"),
            "name the device's interface in FI_TCP_IFACE, or the port in RIPSTOP_VERBS_DEVICE",
        );
    }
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
