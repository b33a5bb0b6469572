//! Addresses in the forms that callers use: socket structures, strings, and node and service names.

mod extras;
pub mod names;
pub mod service;

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use ripstop_abi::*;
use ripstop_memory::Span;
use ripstop_runtime::interfaces::{self, scope};
use ripstop_runtime::{PAGE_MIN, is_readable};

pub use self::extras::Extras;
pub use self::service::parse_port;

const IPV4_LEN: usize = size_of::<libc::sockaddr_in>();
const IPV6_LEN: usize = size_of::<libc::sockaddr_in6>();
/// Mercury rebuilds the names of the `shm` provider with this scheme.
const TEXT_SCHEME: &str = "fi_shm://";

/// How an address is laid out in the caller's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A `sockaddr_in` or a `sockaddr_in6`, with any [`Extras`].
    Socket,
    /// A string, padded with zeros to one length, since MPI needs all names to be equally long. Only a name
    /// that the program chose can be longer.
    Text,
}

impl Format {
    pub fn of(addr_format: u32) -> Option<Format> {
        match addr_format {
            FI_FORMAT_UNSPEC | FI_SOCKADDR | FI_SOCKADDR_IN | FI_SOCKADDR_IN6 | FI_SOCKADDR_IP => {
                Some(Format::Socket)
            }
            FI_ADDR_STR => Some(Format::Text),
            _ => None,
        }
    }

    pub fn number(self, address: IpAddr) -> u32 {
        match (self, address) {
            (Format::Text, _) => FI_ADDR_STR,
            (Format::Socket, IpAddr::V4(_)) => FI_SOCKADDR_IN,
            (Format::Socket, IpAddr::V6(_)) => FI_SOCKADDR_IN6,
        }
    }

    pub fn encode(self, address: SocketAddr) -> Vec<u8> {
        let head = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
        let (mut bytes, len) = match (self, address.ip()) {
            (Format::Text, _) => {
                let text = self.describe(address);
                let len = FI_NAME_MAX.max(text.len() + 1);
                (text.into_bytes(), len)
            }
            (Format::Socket, IpAddr::V4(ip)) => ([&head(libc::AF_INET)[..], &ip.octets()].concat(), IPV4_LEN),
            (Format::Socket, IpAddr::V6(ip)) => {
                let scope = scope::id(address).to_ne_bytes();
                ([&head(libc::AF_INET6)[..], &[0; 4], &ip.octets(), &scope].concat(), IPV6_LEN)
            }
        };
        bytes.resize(len, 0);
        bytes
    }

    /// Without the scope, which means nothing to the host that reads it.
    pub fn describe(self, address: SocketAddr) -> String {
        let address = SocketAddr::new(address.ip(), address.port());
        match (self, address) {
            (Format::Text, _) => names::at(address).unwrap_or_else(|| format!("{TEXT_SCHEME}{address}")),
            (Format::Socket, SocketAddr::V4(_)) => format!("fi_sockaddr_in://{address}"),
            (Format::Socket, SocketAddr::V6(_)) => format!("fi_sockaddr_in6://{address}"),
        }
    }

    /// The address that `bytes` start with, if it is one.
    pub fn decode(self, bytes: &[u8]) -> Option<SocketAddr> {
        if self == Format::Text {
            let text = str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()?;
            return parse_uri(text).or_else(|| names::address(text));
        }
        let ([family, port], _) = bytes.first_chunk::<4>()?.as_chunks::<2>() else { return None };
        let port = u16::from_be_bytes(*port);
        match u16::from_ne_bytes(*family).into() {
            libc::AF_INET if bytes.len() >= IPV4_LEN => {
                Some((Ipv4Addr::from(*bytes[4..].first_chunk::<4>()?), port).into())
            }
            libc::AF_INET6 if bytes.len() >= IPV6_LEN => {
                let ip = Ipv6Addr::from(*bytes[8..].first_chunk::<16>()?);
                let scope = if ip.is_unicast_link_local() {
                    u32::from_ne_bytes(*bytes[24..].first_chunk()?)
                } else {
                    0
                };
                Some(SocketAddrV6::new(ip, port, 0, scope).into())
            }
            _ => None,
        }
    }

    /// The bytes of the address at `start`. One of no known family is taken to be as long as `like`.
    ///
    /// # Safety
    /// An address of this format lies at `start`, for as long as the bytes are used.
    pub unsafe fn bytes_at<'a>(self, start: *const u8, like: SocketAddr) -> &'a [u8] {
        // SAFETY: the address says how long it is.
        unsafe {
            let len = match self {
                Format::Text => CStr::from_ptr(start.cast()).count_bytes() + 1,
                Format::Socket => match start.cast::<u16>().read_unaligned().into() {
                    libc::AF_INET => IPV4_LEN,
                    libc::AF_INET6 => IPV6_LEN,
                    _ if like.is_ipv4() => IPV4_LEN,
                    _ => IPV6_LEN,
                },
            };
            let (socket, whole) = (std::slice::from_raw_parts(start, len), len + extras::TAIL_LEN);
            // The program may have kept only the socket address of a name, and anything or nothing may follow that.
            let is_in_page = || start.addr() % PAGE_MIN + whole <= PAGE_MIN;
            if extras::announces_tail(self, socket)
                && (is_in_page() || is_readable(Span::from_raw(start, whole)))
            {
                let name = std::slice::from_raw_parts(start, whole);
                if Extras::of(self, name).secret.is_some() {
                    return name;
                }
            }
            socket
        }
    }
}

/// Takes any scheme, as in `fi_sockaddr_in://10.0.0.1:4000`, with or without the port.
fn parse_uri(uri: &str) -> Option<SocketAddr> {
    let (_, rest) = uri.split_once("://")?;
    let with_port = || {
        let (host, port) =
            rest.rsplit_once(':').filter(|(host, _)| host.ends_with(']') || !host.contains(':'))?;
        let mut address = parse_ip(host)?;
        address.set_port(port.parse().ok()?);
        Some(address)
    };
    with_port().or_else(|| parse_ip(rest))
}

/// Such as `10.0.0.1`, `[::1]` or `fe80::1%eth0`. The port is 0.
fn parse_ip(text: &str) -> Option<SocketAddr> {
    let text = text.trim().trim_matches(['[', ']']);
    let Some((ip, zone)) = text.split_once('%') else { return Some(SocketAddr::new(text.parse().ok()?, 0)) };
    let ip: Ipv6Addr = ip.parse().ok()?;
    let by_name = || interfaces::all().into_iter().filter(|it| it.name == zone).map(|it| it.scope).max();
    let scope = by_name().or_else(|| zone.parse().ok())?;
    Some(SocketAddrV6::new(ip, 0, 0, if ip.is_unicast_link_local() { scope } else { 0 }).into())
}

/// Every address of a node, IPv4 first. `numeric` forbids asking the resolver.
pub fn resolve(node: &str, service: Option<&str>, numeric: bool) -> Result<Vec<SocketAddr>, String> {
    let port = service.map(parse_port).transpose()?;
    let literal = parse_uri(node).or_else(|| parse_ip(node));
    let mut addresses: Vec<SocketAddr> = match literal {
        Some(address) => vec![address],
        None if numeric || node.contains("://") => {
            return Err(format!("the node \"{node}\" is not an IP address"));
        }
        None => {
            (node, 0).to_socket_addrs().map_err(|error| format!("the node \"{node}\": {error}"))?.collect()
        }
    };
    addresses.iter_mut().for_each(|address| address.set_port(port.unwrap_or(address.port())));
    addresses.sort_by_key(SocketAddr::is_ipv6);
    Ok(addresses)
}
