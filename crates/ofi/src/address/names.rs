//! The names that programs choose for endpoints of the `shm` alias, such as `fi_shm://server`.
//!
//! A name stands for a loopback address, which every process works out for itself. So a name is an address
//! like any other: it belongs to one host, only one endpoint can hold it, and a dead one leaves nothing behind.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Mutex;

use ripstop_runtime::lock;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{TEXT_SCHEME, resolve};

/// The scheme of a name that is made of a node and a service.
const SERVICE_SCHEME: &str = "fi_ns://";
/// As in libfabric.
const LEN_MAX: usize = 255;
/// Above the ports that Linux hands out, so that a listener on every interface is unlikely to have one.
const PORTS: RangeInclusive<u16> = 61_000..=65_535;
/// Any more names are shown as their addresses, which serve as well.
const REMEMBERED_MAX: usize = 1 << 16;

static NAMES: Mutex<FxHashMap<SocketAddr, String>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// Whether only `shm` could have an address with this scheme, and the rest is no IP address.
pub fn is_shm_uri(node: &str) -> bool {
    [TEXT_SCHEME, SERVICE_SCHEME].iter().any(|scheme| node.starts_with(scheme))
        && resolve(node, None, true).is_err()
}

/// The address that a name stands for. Its scheme makes no difference, as in libfabric.
pub fn address(name: &str) -> Option<SocketAddr> {
    let bare = name.split_once("://").map_or(name, |(_, bare)| bare);
    if bare.is_empty() || name.len() > LEN_MAX {
        return None;
    }
    // `fi_getinfo` takes a host and a port for what they are, so their name must mean the same.
    let (host, port) = bare.rsplit_once(':').unwrap_or(("127.0.0.1", bare));
    if name.starts_with(SERVICE_SCHEME)
        && !super::service::is_name(port)
        && let Ok(found) = resolve(host, Some(port), false)
    {
        return found.first().copied();
    }
    // libfabric adds this to the name of a process's first endpoint, and peers may count on it.
    let address = hashed(bare.strip_suffix(&suffix(0)).unwrap_or(bare));
    let mut names = lock(&NAMES);
    if names.len() < REMEMBERED_MAX {
        names.entry(address).or_insert_with(|| name.into());
    }
    Some(address)
}

/// The address of the name that `fi_shm(7)` makes of a node and a service.
pub fn of_node(node: Option<&str>, service: Option<&str>) -> Option<SocketAddr> {
    address(&match (node, service) {
        (Some(uri), _) if uri.contains("://") => uri.into(),
        (Some(node), Some(service)) => format!("{SERVICE_SCHEME}{node}:{service}"),
        (Some(node), None) => format!("{TEXT_SCHEME}{node}"),
        (None, service) => format!("{SERVICE_SCHEME}{}", service?),
    })
}

/// The name that this process knows an address by.
pub fn at(address: SocketAddr) -> Option<String> {
    lock(&NAMES).get(&address).cloned()
}

/// For a later endpoint that is opened with a name which is taken: its address, under libfabric's name for it.
pub fn numbered(taken: SocketAddr, number: usize) -> Option<SocketAddr> {
    let name = at(taken).filter(|name| name.starts_with(TEXT_SCHEME) && number > 0)?;
    address(&(name + &suffix(number)))
}

fn suffix(number: usize) -> String {
    format!(":{}:{number}", rustix::process::getuid().as_raw())
}

/// Every build must agree on this, so the hash is FNV-1a, folded to spread its last bytes.
fn hashed(name: &str) -> SocketAddr {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = name.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    let hash = hash ^ hash >> 32;
    // From 127.1.0.0 to 127.254.255.255, clear of the addresses that people use and of the broadcast one.
    const HOSTS: u64 = 254 << 16;
    let ip = Ipv4Addr::from_bits(0x7f01_0000 + (hash % HOSTS) as u32);
    (ip, PORTS.start() + (hash / HOSTS % PORTS.len() as u64) as u16).into()
}
