//! Every environment variable that ripstop reads, in one table.

mod key;
mod values;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use log::LevelFilter;
use ripstop_engine::limits::RECEIVE_BUDGET_DEFAULT;
use ripstop_transport::verbs::{self, Choice, Port, Quality};

use self::values::{advertised, budget, choice, number, partition, switch, transports};
pub use self::values::{parse_bytes, parse_like_strtol, parse_time};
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

impl Transports {
    const ALL: Transports = Transports { shm: true, tcp: true, verbs: true, bridge: true };
}

/// The values in effect. [`VARIABLES`] says what each means.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Settings {
    pub transports: Transports,
    /// Only this user's processes on this host are let in. Where shared memory works, no port is open.
    pub stays_local: bool,
    pub single_copy: bool,
    /// What a TCP socket may hold that has not begun to leave, and that an urgent message thus waits behind.
    pub unsent_max: Option<usize>,
    pub summary: bool,
    pub top: bool,
    pub hang_report: Option<Duration>,
    pub peer_timeout: Duration,
    pub receive_budget: usize,
    pub progress: Progress,
    pub key: Option<JobKey>,
    pub public: bool,
    pub encrypt: bool,
    /// With port 0, each endpoint keeps its own.
    pub advertise: Option<SocketAddr>,
    /// With none, it depends on the endpoint's name.
    pub stock_peers: Option<bool>,
    pub stock_eager_max: usize,
    pub firewalled: bool,
    pub verbs_device: Option<Choice>,
    pub verbs_quality: Quality,
    pub bridge_provider: Option<String>,
    pub bridge_library: Option<PathBuf>,
    pub providers: Option<String>,
    pub log_level: LevelFilter,
    /// What endpoints follow: `FI_TCP_*`, unless [`Settings::for_provider`] has put an alias's own here.
    pub network: NetworkSettings,
    pub sockets: NetworkSettings,
    pub net: NetworkSettings,
    pub udp: NetworkSettings,
    /// The values of libfabric's own variables that were doubtful, and were taken as libfabric takes them.
    pub warnings: Vec<SettingError>,
}

/// What one provider's variables say about where its endpoints are.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    /// The variable that names interfaces, and its list.
    pub interface: Option<(&'static str, String)>,
    /// The ends of the range of ports. 0 means no limit.
    lowest_port: i64,
    highest_port: i64,
}

impl NetworkSettings {
    fn set_interface(&mut self, variable: &'static str, name: &str) -> Result<(), String> {
        self.interface = Some((variable, name.into()));
        Ok(())
    }

    fn set_lowest_port(&mut self, text: &str) -> Result<(), String> {
        self.lowest_port = parse_like_strtol(text);
        self.check_ports(text, self.lowest_port)
    }

    fn set_highest_port(&mut self, text: &str) -> Result<(), String> {
        self.highest_port = parse_like_strtol(text).min(u16::MAX.into());
        self.check_ports(text, self.highest_port)
    }

    fn check_ports(&self, text: &str, port: i64) -> Result<(), String> {
        if port != 0 && self.ports().is_none() {
            Err("does not make a range of ports, so any port may be used".into())
        } else if text.parse() != Ok(port) {
            Err(format!("is taken as {port}"))
        } else {
            Ok(())
        }
    }

    fn ports(&self) -> Option<RangeInclusive<u16>> {
        let range = match (self.lowest_port.try_into().ok()?, self.highest_port.try_into().ok()?) {
            (0, 0) => return None,
            (0, highest) => highest.min(1024)..=highest,
            (lowest, 0) => lowest..=u16::MAX,
            (lowest, highest) => lowest..=highest,
        };
        (!range.is_empty()).then_some(range)
    }
}

/// What is done outside the calls of a C program that has not asked for automatic progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Only injects leave.
    Manual,
    /// Peers that would be kept waiting are served, and transfers go on.
    Standby,
    /// Everything, as if it had asked.
    Auto,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            transports: Transports::ALL,
            stays_local: false,
            single_copy: true,
            unsent_max: None,
            summary: false,
            top: true,
            hang_report: None,
            peer_timeout: Duration::from_secs(600),
            receive_budget: RECEIVE_BUDGET_DEFAULT,
            progress: Progress::Standby,
            key: None,
            public: false,
            encrypt: false,
            advertise: None,
            stock_peers: None,
            stock_eager_max: usize::MAX,
            firewalled: false,
            verbs_device: None,
            verbs_quality: Quality::default(),
            bridge_provider: None,
            bridge_library: None,
            providers: None,
            log_level: LevelFilter::Error,
            network: NetworkSettings::default(),
            sockets: NetworkSettings::default(),
            net: NetworkSettings::default(),
            udp: NetworkSettings::default(),
            warnings: Vec::new(),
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
    /// A problem stops the program only if the variable is our own. One of libfabric's still takes effect.
    apply: fn(&mut Settings, &str) -> Result<(), String>,
}

impl Variable {
    /// Its value in this process's environment.
    pub fn value(&self) -> Option<String> {
        let value = values::bare(&std::env::var_os(self.name)?.to_string_lossy()).to_owned();
        (!value.is_empty()).then_some(value)
    }
}

/// A variable with a value that cannot be used as it is.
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
        name: "RIPSTOP_HANG_REPORT",
        default: "never",
        help: "Seconds (or min, h) in which nothing moves, after which a job prints why; `ripstop run --hang-report` sets it",
        apply: |settings, text| parse_time(text).map(|value| settings.hang_report = Some(value)),
    },
    Variable {
        name: "RIPSTOP_PEER_TIMEOUT",
        default: "600",
        help: "Seconds (or min, h) until a silent host counts as lost, and the longest that closing waits on a stalled peer",
        apply: |settings, text| parse_time(text).map(|value| settings.peer_timeout = value),
    },
    Variable {
        name: "RIPSTOP_RECEIVE_BUDGET",
        default: "64M",
        help: "Bytes of unexpected messages that an endpoint holds; K, M and G multiply by 1024s",
        apply: |settings, text| budget(text).map(|value| settings.receive_budget = value),
    },
    Variable {
        name: "RIPSTOP_PROGRESS",
        default: "standby",
        help: "When a thread makes progress: standby (when a peer is kept waiting), auto (always) or manual (never)",
        apply: |settings, text| {
            let choices =
                [("standby", Progress::Standby), ("manual", Progress::Manual), ("auto", Progress::Auto)];
            choice(text, &choices).map(|value| settings.progress = value)
        },
    },
    Variable {
        name: "RIPSTOP_KEY_FILE",
        default: "none",
        help: "A file from `ripstop key`; only peers that hold the same key are let in",
        apply: |settings, path| key::read(path).map(|value| settings.key = Some(value)),
    },
    Variable {
        name: "RIPSTOP_OLD_KEY_FILE",
        default: "none",
        help: "A second key that peers may hold instead, while the key is being changed",
        apply: |settings, path| {
            let key = settings.key.take().ok_or("needs RIPSTOP_KEY_FILE to name the new key")?;
            key::read(path).map(|old| settings.key = Some(key.with_old(old)))
        },
    },
    Variable {
        name: "RIPSTOP_PUBLIC",
        default: "0",
        help: "1 makes every endpoint public: its name has no secret, and whoever reaches its port is let in",
        apply: |settings, text| switch(text).map(|value| settings.public = value),
    },
    Variable {
        name: "RIPSTOP_ENCRYPT",
        default: "0",
        help: "1 encrypts all that goes by TCP, takes no other path to another host, and refuses peers that do not",
        apply: |settings, text| switch(text).map(|value| settings.encrypt = value),
    },
    Variable {
        name: "RIPSTOP_ADVERTISE",
        default: "the bound address",
        help: "IP or IP:PORT: what endpoints give peers as their address, from behind a NAT",
        apply: |settings, text| advertised(text).map(|value| settings.advertise = Some(value)),
    },
    Variable {
        name: "RIPSTOP_STOCK_PEERS",
        default: "unless a name holds a second network",
        help: "Whether endpoints of the alias tcp take peers that run stock libfabric: 1 or 0",
        apply: |settings, text| switch(text).map(|value| settings.stock_peers = Some(value)),
    },
    Variable {
        name: "RIPSTOP_VERBS_DEVICE",
        default: "by address, then the nearest",
        help: "DEVICE[:PORT[:GID_INDEX]], or a list of those on one fabric",
        apply: |settings, text| {
            settings.verbs_device = Some(text.replace(char::is_whitespace, "").parse()?);
            Ok(())
        },
    },
    Variable {
        name: "RIPSTOP_VERBS_TRAFFIC_CLASS",
        default: "0",
        help: "The byte of DSCP and ECN in RoCE packets, such as 106 for DSCP 26",
        apply: |settings, text| {
            number(text, 255).map(|value| settings.verbs_quality.traffic_class = value as u8)
        },
    },
    Variable {
        name: "RIPSTOP_VERBS_SERVICE_LEVEL",
        default: "0",
        help: "The service level of InfiniBand packets, from 0 to 15",
        apply: |settings, text| {
            number(text, 15).map(|value| settings.verbs_quality.service_level = value as u8)
        },
    },
    Variable {
        name: "RIPSTOP_VERBS_PARTITION",
        default: "the port's first",
        help: "The key of an InfiniBand partition, such as 0x8001",
        apply: |settings, text| partition(text).map(|value| settings.verbs_quality.partition = Some(value)),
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
            if text.split(',').skip(1).any(|name| name.trim().starts_with('^')) {
                return Err("a name after a second ^ has no effect; one ^ covers the whole list".into());
            }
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
            let level = choice(text, &levels);
            settings.log_level = *level.as_ref().unwrap_or(&Warn);
            level.map(drop).map_err(|problem| format!("is taken as warn; {problem}"))
        },
    },
    Variable {
        name: "FI_SHM_DISABLE_CMA",
        default: "0",
        help: "1 keeps local peers from reading each other's buffers with process_vm_readv",
        apply: |settings, text| switch(text).map(|disabled| settings.single_copy = !disabled),
    },
    Variable {
        name: "FI_TCP_IFACE",
        default: "best",
        help: "The network interfaces to use, best first and all at once: names, the starts of names, or subnets",
        apply: |settings, text| settings.network.set_interface("FI_TCP_IFACE", text),
    },
    Variable {
        name: "FI_TCP_PORT_LOW_RANGE",
        default: "any",
        help: "The lowest port that an endpoint picks for itself",
        apply: |settings, text| settings.network.set_lowest_port(text),
    },
    Variable {
        name: "FI_TCP_PORT_HIGH_RANGE",
        default: "any",
        help: "The highest port that an endpoint picks for itself",
        apply: |settings, text| settings.network.set_highest_port(text),
    },
    Variable {
        name: "FI_TCP_FIREWALL_ADDR",
        default: "0",
        help: "1 tells peers that this process cannot be dialled",
        apply: |settings, text| switch(text).map(|value| settings.firewalled = value),
    },
    Variable {
        name: "FI_TCP_MAX_SAVED_SIZE",
        default: "no limit",
        help: "The longest tagged message that a stock peer is sent before it has a receive for it",
        apply: |settings, text| {
            let bytes = parse_like_strtol(text);
            settings.stock_eager_max = bytes.try_into().unwrap_or(usize::MAX);
            if text.parse() == Ok(bytes) { Ok(()) } else { Err(format!("is taken as {bytes}")) }
        },
    },
    Variable {
        name: "FI_SOCKETS_IFACE",
        default: "FI_TCP_IFACE",
        help: "The network interface of the alias sockets",
        apply: |settings, text| settings.sockets.set_interface("FI_SOCKETS_IFACE", text),
    },
    Variable {
        name: "FI_UDP_IFACE",
        default: "FI_TCP_IFACE",
        help: "The network interface of the alias udp",
        apply: |settings, text| settings.udp.set_interface("FI_UDP_IFACE", text),
    },
    Variable {
        name: "FI_NET_IFACE",
        default: "FI_TCP_IFACE",
        help: "The network interface of the alias net",
        apply: |settings, text| settings.net.set_interface("FI_NET_IFACE", text),
    },
    Variable {
        name: "FI_NET_PORT_LOW_RANGE",
        default: "FI_TCP_PORT_LOW_RANGE",
        help: "The lowest port of the alias net",
        apply: |settings, text| settings.net.set_lowest_port(text),
    },
    Variable {
        name: "FI_NET_PORT_HIGH_RANGE",
        default: "FI_TCP_PORT_HIGH_RANGE",
        help: "The highest port of the alias net",
        apply: |settings, text| settings.net.set_highest_port(text),
    },
];

/// Whether a switch with this value is on.
pub fn is_on(value: &str) -> bool {
    switch(values::bare(value)) == Ok(true)
}

impl Settings {
    /// Reads the environment as it is now.
    pub fn from_env() -> Result<Self, SettingError> {
        let mut settings = Settings::default();
        for variable in VARIABLES {
            if let Some(value) = variable.value()
                && let Err(problem) = (variable.apply)(&mut settings, &value)
            {
                let error = SettingError { name: variable.name, value, problem };
                if !variable.name.starts_with("FI_") {
                    return Err(error);
                }
                settings.warnings.push(error);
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

    /// The settings for the endpoints of a provider, such as `sockets` or `net;ofi_rxm`.
    pub fn for_provider(&self, provider: &str) -> Settings {
        let mut settings = Settings { stays_local: provider == "shm", ..self.clone() };
        let own = match provider.split(';').next() {
            Some("sockets") => &self.sockets,
            Some("net") => &self.net,
            Some("udp") => &self.udp,
            Some("shm" | "verbs") => &NetworkSettings::default(),
            _ => return settings,
        };
        // libfabric applies `FI_TCP_IFACE` to tcp alone, so a name that this host lacks stops no other alias.
        let exists = |(_, name): &(&str, String)| crate::interfaces::any_is_listed(name);
        let network = &mut settings.network;
        network.interface = own.interface.clone().or_else(|| network.interface.take().filter(exists));
        if own.ports().is_some() {
            (network.lowest_port, network.highest_port) = (own.lowest_port, own.highest_port);
        }
        settings
    }

    /// Has RoCE packets carry this DSCP, unless the site has set their class.
    pub fn suggest_dscp(&mut self, dscp: u8) {
        if self.verbs_quality.traffic_class == 0 {
            self.verbs_quality.traffic_class = dscp << 2;
        }
    }

    /// The provider and the library, if the bridge is to be used.
    pub fn bridge(&self) -> Option<(&str, &Path)> {
        self.bridge_provider.as_deref().zip(self.bridge_library.as_deref()).filter(|_| self.transports.bridge)
    }

    /// Whether links may use verbs or the bridge, with a control socket beside each.
    pub(crate) fn may_have_carrier(&self) -> bool {
        self.bridge().is_some() || (self.transports.verbs && !verbs::ports().is_empty())
    }

    /// The verbs port that an endpoint at this address would use.
    pub fn verbs_port(&self, address: IpAddr) -> Option<Port> {
        (self.transports.verbs && self.bridge().is_none())
            .then(|| verbs::choose(address, self.verbs_device.as_ref()).ok())?
    }

    /// The ports to choose from, if they are limited.
    pub fn ports(&self) -> Option<RangeInclusive<u16>> {
        self.network.ports()
    }
}
