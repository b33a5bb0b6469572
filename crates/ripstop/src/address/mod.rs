//! Where an endpoint is.

mod resolve;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{AddrParseError, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ripstop_runtime::NameSecret;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Where peers reach an endpoint, by whichever path: an IP address, a port and, if the endpoint is private, a secret.
///
/// A private endpoint lets in only those who have the address that it gave out itself. That survives copying, `Display`
/// and `serde`, but not a [`SocketAddr`]. `Debug` leaves the secret out, so use that for logs. So does a message's
/// source, which serves for replies. Comparisons ignore it.
///
/// Parsing takes only IP addresses. For a host's name, use [`Address::resolve`].
///
/// ```
/// # use ripstop::{Address, Endpoint};
/// let address: Address = "[::1]:7000".parse()?;
/// assert_eq!(address.to_string(), "[::1]:7000");
///
/// let private = Endpoint::bind(Address::LOOPBACK)?.address();
/// assert!(private.to_string().parse::<Address>()?.has_secret());
/// assert!(!format!("{private:?}").parse::<Address>()?.has_secret());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy)]
pub struct Address {
    // Whole words, because every operation copies and compares one, and a `SocketAddr`'s odd fields stall
    // the processor there. An IPv4 address has its IPv6 form, so one endpoint has one spelling.
    ip: [u64; 2],
    port: u64,
    /// Zeros if there is none.
    secret: [u64; 2],
}

impl Address {
    /// Port 0 of 127.0.0.1: binding it picks a free port that only this host can reach.
    pub const LOOPBACK: Address = Address::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

    #[inline(always)]
    const fn new(ip: IpAddr, port: u16) -> Address {
        let ip = match ip {
            IpAddr::V4(ip) => [0, 0xffff << 32 | ip.to_bits() as u64],
            IpAddr::V6(ip) => [(ip.to_bits() >> 64) as u64, ip.to_bits() as u64],
        };
        Address { ip, port: port as u64, secret: [0; 2] }
    }

    /// Whether it has a private endpoint's secret.
    pub fn has_secret(&self) -> bool {
        self.secret != [0; 2]
    }

    pub(crate) fn secret(&self) -> Option<NameSecret> {
        let [high, low] = self.secret.map(u128::from);
        self.has_secret().then(|| NameSecret((high << 64 | low).to_be_bytes()))
    }

    pub(crate) fn with_secret(self, secret: Option<NameSecret>) -> Self {
        let secret = secret.map_or(0, |secret| u128::from_be_bytes(secret.0));
        Address { secret: [(secret >> 64) as u64, secret as u64], ..self }
    }

    /// Whether the secrets are the same too.
    #[inline(always)]
    pub(crate) fn is_identical(&self, other: &Address) -> bool {
        self == other && self.secret == other.secret
    }
}

impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (self.ip, self.port) == (other.ip, other.port)
    }
}

impl Eq for Address {}

impl Ord for Address {
    fn cmp(&self, other: &Self) -> Ordering {
        (self.ip, self.port).cmp(&(other.ip, other.port))
    }
}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.ip, self.port).hash(hasher);
    }
}

impl From<SocketAddr> for Address {
    #[inline(always)]
    fn from(address: SocketAddr) -> Self {
        Address::new(address.ip(), address.port())
    }
}

impl From<Address> for SocketAddr {
    fn from(Address { ip: [high, low], port, .. }: Address) -> Self {
        let ip = Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low));
        SocketAddr::new(ip.to_canonical(), port as u16)
    }
}

/// The text before its secret, and that. Anything else after a slash is left in the text, for the caller to refuse.
fn split_secret(text: &str) -> (&str, Option<NameSecret>) {
    let is_secret =
        |digits: &str| digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
    let parts = text.trim().split_once('/').filter(|(_, digits)| is_secret(digits));
    let secret = parts.and_then(|(_, digits)| u128::from_str_radix(digits, 16).ok());
    (parts.map_or(text.trim(), |(address, _)| address), secret.map(|secret| NameSecret(secret.to_be_bytes())))
}

/// It never looks a name up. [`Address::resolve`] does.
impl FromStr for Address {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, AddrParseError> {
        let (address, secret) = split_secret(text);
        Ok(Address::from(address.parse::<SocketAddr>()?).with_secret(secret))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.secret {
            [0, 0] => SocketAddr::from(*self).fmt(f),
            [high, low] => f.pad(&format!("{self:?}/{high:016x}{low:016x}")),
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::from(*self).fmt(f)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.collect_str(self),
            false => (SocketAddr::from(*self), self.secret().map(|secret| secret.0)).serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom);
        }
        let (address, secret) = <(SocketAddr, Option<[u8; 16]>)>::deserialize(deserializer)?;
        Ok(Address::from(address).with_secret(secret.map(NameSecret)))
    }
}
