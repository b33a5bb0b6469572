//! The checks that only look: settings, the library, interfaces, ports and descriptors.

use std::net::{IpAddr, TcpListener};

use ripstop_driver::Library;
use ripstop_runtime::interfaces::{self, InterfaceError};
use ripstop_runtime::settings::VARIABLES;
use ripstop_runtime::{Settings, usage};
use rustix::process::{Resource, getrlimit};

use super::Report;

/// A link takes a descriptor, and two while both sides dial, so this serves a job of some thousand ranks.
const DESCRIPTORS_WANTED: u64 = 4096;
/// Counting free ports stops here.
const PORTS_COUNTED: usize = 1000;
/// Open MPI opens a second endpoint for windows.
const ENDPOINTS_PER_RANK: usize = 2;

pub fn settings(report: &mut Report) -> Option<Settings> {
    let known = |name: &str| {
        [usage::VARIABLE, ripstop_runtime::hang_watcher::VARIABLE].contains(&name)
            || VARIABLES.iter().any(|variable| variable.name == name)
    };
    for (name, _) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if name.starts_with("RIPSTOP_") && !known(&name) {
            report.warning(
                "settings",
                format!("{name} is set, and is no setting"),
                "`ripstop info` lists the names",
            );
        }
    }
    match Settings::from_env() {
        Ok(settings) => {
            let set: Vec<String> =
                VARIABLES.iter().filter_map(|it| Some(format!("{}={}", it.name, it.value()?))).collect();
            report.ok(
                "settings",
                if set.is_empty() { "all are at their defaults".into() } else { set.join(" ") },
            );
            for doubtful in &settings.warnings {
                report.warning("settings", doubtful, format!("correct {}, or unset it", doubtful.name));
            }
            Some(settings)
        }
        Err(error) => {
            report.problem("settings", &error, format!("correct {}, or unset it", error.name));
            None
        }
    }
}

/// Returns whether it loads and offers something.
pub fn library(report: &mut Report) -> bool {
    let opened = crate::library::path().and_then(|path| Ok((Library::open(&path)?, path)));
    let offered = opened.and_then(|(library, path)| Ok((library.overhear(|| library.offers(&[]))?, path)));
    match offered {
        Ok(((Ok(_), _), path)) => {
            report.ok("library", path.display());
            let preloaded = std::env::var("LD_PRELOAD").unwrap_or_default();
            let is_rival =
                |entry: &&str| entry.contains("libfabric.so") && path != std::path::Path::new(entry);
            if let Some(rival) = preloaded.split([':', ' ']).find(is_rival) {
                report.problem(
                    "library",
                    format!("{rival} is preloaded ahead of it"),
                    "take that out of LD_PRELOAD",
                );
            }
            return true;
        }
        // The check of the interfaces has more to say about those.
        Ok(((Err(_), reasons), _)) => {
            if let Some(reason) = reasons.iter().find(|reason| reason.starts_with("FI_PROVIDER")) {
                report.problem("library", reason, "unset FI_PROVIDER, or set it to ripstop");
            }
        }
        Err(error) => report.problem(
            "library",
            format!("{error:#}"),
            "set XDG_CACHE_HOME to a directory of your own that allows executables, or install a package",
        ),
    }
    false
}

/// Returns the address that endpoints take.
pub fn interface(report: &mut Report, settings: &Settings) -> Option<IpAddr> {
    let usable = interfaces::usable(settings).inspect_err(|error| {
        let remedy = match error {
            InterfaceError::Unknown { .. } => "set FI_TCP_IFACE to one of those, or unset it",
            InterfaceError::AllDown => "bring an interface up",
            InterfaceError::List(_) => "let the process use netlink sockets, which a sandbox may forbid",
        };
        report.problem("interface", error, remedy);
    });
    let usable = usable.ok()?;
    let best = &usable[0];
    let mut others: Vec<&str> = usable.iter().map(|it| &*it.name).filter(|name| *name != best.name).collect();
    others.sort_unstable();
    others.dedup();
    let chosen = format!("endpoints listen on {}, at {}", best.name, best.address);
    let absent = interfaces::absent_entries(settings, &usable);
    if !best.running {
        report.problem(
            "interface",
            format!("{chosen}, which has no carrier"),
            "check its cable, or unset FI_TCP_IFACE",
        );
    } else if !absent.is_empty() {
        let problem = format!("{chosen}, and this host has no {}", absent.join(", "));
        report.warning(
            "interface",
            problem,
            "check the spelling in FI_TCP_IFACE, unless only other hosts have that",
        );
    } else if best.address.is_loopback() {
        let remedy =
            "for a job on several hosts, bring up an interface that they share and name it in FI_TCP_IFACE";
        report.warning("interface", format!("{chosen}, where no other host can reach them"), remedy);
    } else if others.is_empty() {
        report.ok("interface", chosen);
    } else if settings.network.interface.is_some() {
        report.ok("interface", format!("{chosen}, and also use {}", others.join(", ")));
    } else {
        report.ok("interface", format!("{chosen}; FI_TCP_IFACE can choose {}", others.join(", ")));
    }
    Some(best.address)
}

/// Returns whether there are enough for a trial.
pub fn ports(report: &mut Report, settings: &Settings, address: IpAddr) -> bool {
    let Some(range) = settings.ports() else {
        let taken = TcpListener::bind((address, 0));
        match &taken {
            Ok(_) => report.ok(
                "ports",
                "the kernel picks them; behind a firewall, set FI_TCP_PORT_LOW_RANGE and _HIGH_RANGE",
            ),
            Err(error) => report.problem(
                "ports",
                format!("cannot listen at {address}: {error}"),
                "widen net.ipv4.ip_local_port_range, or set FI_TCP_PORT_LOW_RANGE and FI_TCP_PORT_HIGH_RANGE",
            ),
        }
        return taken.is_ok();
    };
    let is_free = |&port: &u16| TcpListener::bind((address, port)).is_ok();
    let free = range.clone().filter(is_free).take(PORTS_COUNTED).count();
    let wanted = ENDPOINTS_PER_RANK * std::thread::available_parallelism().map_or(1, usize::from);
    let more = if free == PORTS_COUNTED { " or more" } else { "" };
    let detail = format!("{free}{more} free from {} to {}", range.start(), range.end());
    let remedy = format!(
        "widen FI_TCP_PORT_LOW_RANGE to FI_TCP_PORT_HIGH_RANGE: each endpoint takes a port, and a rank on every core may need {wanted}"
    );
    match free {
        ..2 => report.problem("ports", detail, remedy),
        _ if free < wanted.min(PORTS_COUNTED) => report.warning("ports", detail, remedy),
        _ => report.ok("ports", detail),
    }
    free >= 2
}

pub fn descriptors(report: &mut Report) {
    let limit = getrlimit(Resource::Nofile);
    let (soft, raised) = (limit.current.unwrap_or(u64::MAX), crate::run::descriptor_limit());
    let detail = match raised > soft {
        true => format!("{soft} at a time, which `ripstop run` raises to {raised}"),
        false => format!("{soft} at a time"),
    };
    if raised >= DESCRIPTORS_WANTED {
        return report.ok("descriptors", detail);
    }
    report.warning(
        "descriptors",
        format!("{detail}; a process needs one or two for each peer"),
        "raise the hard limit: nofile in /etc/security/limits.conf, or LimitNOFILE of the batch system's service",
    );
}
