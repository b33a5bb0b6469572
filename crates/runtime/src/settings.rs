//! Every environment variable that ripstop reads, in one table.

use std::io::Read;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use log::LevelFilter;
use ripstop_engine::limits::RECEIVE_BUDGET_DEFAULT;
use ripstop_transport::verbs::{self, Choice, Port};

use crate::JobKey;

/// The lengths of a job key, in bytes.
pub const KEY_LEN: RangeInclusive<usize> = 16..=4096;
/// The peer timeouts that are allowed.
pub const PEER_TIMEOUT_SECONDS: RangeInclusive<f64> = 1.0..=86_400.0;
/// The receive budgets that are allowed.
pub const RECEIVE_BUDGET: RangeInclusive<usize> = 16 << 10..=512 << 30;

/// The paths that an endpoint may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transports {
    /// Shared memory, to this user's processes on this host.
    pub shm: bool,
    /// TCP, to anywhere.
    pub tcp: bool,
    /// InfiniBand or RoCE, where both ends have a device.
    pub verbs: bool,
    /// A vendor's libfabric, if one is configured. It then takes the place of verbs.
    pub bridge: bool,
}

/// The values in effect. [`VARIABLES`] says what each means.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub transports: Transports,
    pub summary: bool,
    pub top: bool,
    pub peer_timeout: Duration,
    pub receive_budget: usize,
    pub auto_progress: bool,
    pub key: Option<JobKey>,
    pub verbs_device: Option<Choice>,
    pub bridge_provider: Option<String>,
    pub bridge_library: Option<PathBuf>,
    pub providers: Option<String>,
    pub log_level: LevelFilter,
    pub interface: Option<String>,
    pub lowest_port: Option<u16>,
    pub highest_port: Option<u16>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            transports: Transports { shm: true, tcp: true, verbs: true, bridge: true },
            summary: false,
            top: true,
            peer_timeout: Duration::from_secs(30),
            receive_budget: RECEIVE_BUDGET_DEFAULT,
            auto_progress: false,
            key: None,
            verbs_device: None,
            bridge_provider: None,
            bridge_library: None,
            providers: None,
            log_level: LevelFilter::Error,
            interface: None,
            lowest_port: None,
            highest_port: None,
        }
    }
}

/// One environment variable. An empty value counts as unset.
pub struct Variable {
    /// Its name.
    pub name: &'static str,
    /// What holds when it is unset.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Variable {
    /// Its value in this process's environment.
    pub fn value(&self) -> Option<String> {
        let value = std::env::var_os(self.name)?.to_string_lossy().trim().to_owned();
        (!value.is_empty()).then_some(value)
    }
}

/// A variable with a value that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value}: {problem}")]
pub struct SettingError {
    /// The variable.
    pub name: &'static str,
    /// Its value.
    pub value: String,
    /// What is wrong with it.
    pub problem: String,
}

/// The table.
pub const VARIABLES: &[Variable] = &[
    Variable {
        name: "RIPSTOP_TRANSPORTS",
        default: "all that work",
        help: "The paths that peers may be reached by",
        apply: |settings, text| transports(text).map(|value| settings.transports = value),
    },
    Variable {
        name: "RIPSTOP_SUMMARY",
        default: "0",
        help: "1 prints the peers and payload bytes of each path when an endpoint closes or its process exits",
        apply: |settings, text| switch(text).map(|value| settings.summary = value),
    },
    Variable {
        name: "RIPSTOP_TOP",
        default: "1",
        help: "0 hides the process from `ripstop top`, and spares it the thread that answers",
        apply: |settings, text| switch(text).map(|value| settings.top = value),
    },
    Variable {
        name: "RIPSTOP_PEER_TIMEOUT",
        default: "30",
        help: "Seconds until a silent host counts as lost, and the longest that closing waits on a stalled peer",
        apply: |settings, text| seconds(text).map(|value| settings.peer_timeout = value),
    },
    Variable {
        name: "RIPSTOP_RECEIVE_BUDGET",
        default: "64M",
        help: "Bytes of unexpected messages that an endpoint holds; K, M and G multiply by 1024s",
        apply: |settings, text| bytes(text).map(|value| settings.receive_budget = value),
    },
    Variable {
        name: "RIPSTOP_PROGRESS",
        default: "manual",
        help: "auto makes progress in a thread even if the program did not ask for that",
        apply: |settings, text| {
            choice(text, &[("manual", false), ("auto", true)]).map(|value| settings.auto_progress = value)
        },
    },
    Variable {
        name: "RIPSTOP_KEY_FILE",
        default: "none",
        help: "A file from `ripstop key`; only peers that hold the same key are let in",
        apply: |settings, path| key_file(path).map(|value| settings.key = Some(value)),
    },
    Variable {
        name: "RIPSTOP_VERBS_DEVICE",
        default: "by address",
        help: "DEVICE[:PORT[:GID_INDEX]], in place of the one that serves the endpoint's address",
        apply: |settings, text| Ok(text.parse().map(|value| settings.verbs_device = Some(value))?),
    },
    Variable {
        name: "RIPSTOP_BRIDGE_LIBRARY",
        default: "none",
        help: "The path of the vendor's libfabric.so.1, for RIPSTOP_BRIDGE",
        apply: |settings, path| match Path::new(path).try_exists() {
            Ok(false) => Err("does not exist".into()),
            _ => {
                settings.bridge_library = Some(Path::new(".").join(path));
                Ok(())
            }
        },
    },
    Variable {
        name: "RIPSTOP_BRIDGE",
        default: "none",
        help: "The provider in that library that carries frames to other hosts, such as psm2",
        apply: |settings, name| match settings.bridge_library {
            None => Err("needs RIPSTOP_BRIDGE_LIBRARY too".into()),
            Some(_) if name.len() > 64 => Err("is too long for a provider's name".into()),
            Some(_) => {
                settings.bridge_provider = Some(name.into());
                Ok(())
            }
        },
    },
    Variable {
        name: "FI_PROVIDER",
        default: "all",
        help: "The provider names that fi_getinfo lists or, after a ^, leaves out",
        apply: |settings, text| {
            settings.providers = Some(text.into());
            Ok(())
        },
    },
    Variable {
        name: "FI_LOG_LEVEL",
        default: "errors only",
        help: "warn, trace, info or debug: how much is logged to standard error",
        apply: |settings, text| {
            use LevelFilter::{Debug, Info, Warn};
            let levels = [("warn", Warn), ("trace", Info), ("info", Info), ("debug", Debug)];
            choice(text, &levels).map(|value| settings.log_level = value)
        },
    },
    Variable {
        name: "FI_TCP_IFACE",
        default: "best",
        help: "The network interface to use",
        apply: |settings, text| {
            settings.interface = Some(text.into());
            Ok(())
        },
    },
    Variable {
        name: "FI_TCP_PORT_LOW_RANGE",
        default: "any",
        help: "The lowest port that an endpoint picks for itself",
        apply: |settings, text| port(text).map(|value| settings.lowest_port = value),
    },
    Variable {
        name: "FI_TCP_PORT_HIGH_RANGE",
        default: "any",
        help: "The highest port that an endpoint picks for itself",
        apply: |settings, text| {
            settings.highest_port = port(text)?;
            match (settings.lowest_port, settings.highest_port) {
                (Some(lowest), Some(highest)) if highest < lowest => {
                    Err("is below FI_TCP_PORT_LOW_RANGE".into())
                }
                _ => Ok(()),
            }
        },
    },
];

impl Settings {
    /// Reads the environment as it is now.
    pub fn from_env() -> Result<Self, SettingError> {
        let mut settings = Settings::default();
        for variable in VARIABLES {
            if let Some(value) = variable.value() {
                let applied = (variable.apply)(&mut settings, &value);
                applied.map_err(|problem| SettingError { name: variable.name, value, problem })?;
            }
        }
        let Transports { shm, tcp, .. } = settings.transports;
        if !shm && !tcp && !settings.may_have_carrier() {
            let problem =
                "names only paths that this host lacks: no verbs device is active, and no bridge is set";
            let (name, value) = (VARIABLES[0].name, VARIABLES[0].value().unwrap_or_default());
            return Err(SettingError { name, value, problem: problem.into() });
        }
        Ok(settings)
    }

    /// The provider and the library, if the bridge is to be used.
    pub fn bridge(&self) -> Option<(&str, &Path)> {
        self.bridge_provider.as_deref().zip(self.bridge_library.as_deref()).filter(|_| self.transports.bridge)
    }

    /// Whether links may ride on verbs or the bridge, with a TCP link beside each.
    pub(crate) fn may_have_carrier(&self) -> bool {
        self.bridge().is_some() || (self.transports.verbs && !verbs::ports().is_empty())
    }

    /// The verbs port that an endpoint at this address would use.
    pub fn verbs_port(&self, address: IpAddr) -> Option<Port> {
        (self.transports.verbs && self.bridge().is_none())
            .then(|| verbs::choose(address, self.verbs_device.as_ref()))?
    }

    /// The ports to choose from, if they are limited.
    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        let highest = self.highest_port.unwrap_or(u16::MAX);
        self.lowest_port
            .or(self.highest_port)
            .map(|_| self.lowest_port.unwrap_or(highest.min(1024))..=highest)
    }
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|&(_, value)| value);
    chosen.ok_or_else(|| {
        format!("expected one of {}", choices.iter().map(|choice| choice.0).collect::<Vec<_>>().join(", "))
    })
}

fn switch(text: &str) -> Result<bool, String> {
    let words = [("1", true), ("0", false), ("yes", true), ("no", false), ("on", true), ("off", false)];
    choice(text, &words).or_else(|problem| text.to_ascii_lowercase().parse().or(Err(problem)))
}

fn transports(text: &str) -> Result<Transports, String> {
    const EXPECTED: &str = "expected a list out of shm, tcp, verbs, bridge";
    let mut chosen = Transports::default();
    for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        match name.to_ascii_lowercase().as_str() {
            "shm" => chosen.shm = true,
            "tcp" => chosen.tcp = true,
            "verbs" => chosen.verbs = true,
            "bridge" => chosen.bridge = true,
            _ => return Err(format!("unknown transport \"{name}\"; {EXPECTED}")),
        }
    }
    if chosen == Transports::default() { Err(EXPECTED.into()) } else { Ok(chosen) }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text
        .strip_suffix('s')
        .unwrap_or(text)
        .parse()
        .ok()
        .filter(|seconds| PEER_TIMEOUT_SECONDS.contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected seconds, from 1 to 86400".into())
}

/// A size such as `512`, `4K` or `64MiB`.
pub fn parse_bytes(text: &str) -> Option<usize> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match unit.trim().to_ascii_uppercase().trim_end_matches("IB").trim_end_matches('B') {
        "" => Some(0),
        "K" => Some(10),
        "M" => Some(20),
        "G" => Some(30),
        _ => None,
    };
    digits.parse::<usize>().ok()?.checked_mul(1 << shift?)
}

fn bytes(text: &str) -> Result<usize, String> {
    parse_bytes(text)
        .filter(|bytes| RECEIVE_BUDGET.contains(bytes))
        .ok_or_else(|| "expected a size from 16K to 512G".into())
}

/// 0 means no limit, as it does for libfabric.
fn port(text: &str) -> Result<Option<u16>, String> {
    text.parse().map(|port| (port != 0).then_some(port)).or(Err("expected a port, up to 65535".into()))
}

fn key_file(path: &str) -> Result<JobKey, String> {
    let describe = |error: std::io::Error| format!("cannot be read: {error}");
    let metadata = std::fs::metadata(path).map_err(describe)?;
    if !metadata.is_file() {
        return Err("is not a regular file".into());
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err("other users can read or change it; run chmod 600 on it".into());
    }
    let mut secret = Vec::new();
    let file = std::fs::File::open(path).map_err(describe)?;
    file.take(*KEY_LEN.end() as u64 + 1).read_to_end(&mut secret).map_err(describe)?;
    if !KEY_LEN.contains(&secret.len()) {
        let (least, most) = KEY_LEN.into_inner();
        return Err(format!("a key has {least} to {most} bytes; make one with `ripstop key`"));
    }
    Ok(JobKey::new(&secret))
}
