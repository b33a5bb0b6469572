//! Addresses that name their host.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;

use async_lock::{OnceCell, Semaphore};

use super::split_secret;
use crate::{Address, Error, Result};

/// The system's resolver blocks, so each async lookup has a thread. Beyond this many they wait.
static LOOKUPS: Semaphore = Semaphore::new(16);

const HOST_LEN_MAX: usize = 253;
const LABEL_LEN_MAX: usize = 63;

impl Address {
    /// Like `parse`, but the host may be a name, as in `node17:7000`. The system's resolver looks that up on
    /// another thread, so no executor is blocked.
    ///
    /// Of several answers it takes the first IPv4 one, if there is any, so that a server and its clients agree
    /// on `localhost`. Malformed text is [`Error::Invalid`], and a name with no answer [`Error::Setup`].
    ///
    /// ```
    /// # use ripstop::Address;
    /// # #[tokio::main] async fn main() -> ripstop::Result<()> {
    /// assert_eq!(Address::resolve("localhost:7000").await?.to_string(), "127.0.0.1:7000");
    /// # Ok(()) }
    /// ```
    pub async fn resolve(text: &str) -> Result<Address> {
        Ok(Address::resolve_all(text).await?[0])
    }

    /// [`Address::resolve`] on the calling thread.
    pub fn resolve_blocking(text: &str) -> Result<Address> {
        text.parse().or_else(|_| Ok(Name::parse(text)?.look_up()?[0]))
    }

    /// Every answer, of which there is at least one: IPv4 first, and otherwise in the resolver's order.
    pub async fn resolve_all(text: &str) -> Result<Vec<Address>> {
        if let Ok(address) = text.parse() {
            return Ok(vec![address]);
        }
        let name = Name::parse(text)?;
        on_another_thread(move || name.look_up()).await?
    }
}

async fn on_another_thread<T: Clone + Send + Sync + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    // The thread keeps the permit, since a lookup goes on when its future is dropped.
    let (permit, answer) = (LOOKUPS.acquire().await, Arc::new(OnceCell::new()));
    let shared = answer.clone();
    ripstop_runtime::spawn("ripstop-resolve", move || {
        let _ = shared.set_blocking(work());
        drop(permit);
    })
    .map_err(|error| Error::setup(format_args!("cannot start a thread to resolve a name: {error}")))?;
    Ok(answer.wait().await.clone())
}

/// An address whose host has yet to be looked up.
struct Name {
    host: String,
    port: u16,
    secret: Option<ripstop_runtime::NameSecret>,
}

impl Name {
    /// Its errors do not quote the text, which may hold most of a secret.
    fn parse(text: &str) -> Result<Name> {
        let invalid = |problem| Err(Error::Invalid(problem));
        let (rest, secret) = split_secret(text);
        if rest.contains("://") {
            return invalid("an address has no scheme; write it like node17:7000");
        } else if rest.contains('/') {
            return invalid("an address's secret is a slash and 32 hexadecimal digits; copy it whole");
        }
        let Some((host, port)) = rest.rsplit_once(':').filter(|_| !rest.ends_with(']')) else {
            return invalid("an address needs a port, as in node17:7000");
        };
        if host.contains(':') && !host.starts_with('[') {
            return invalid("an IPv6 address goes in brackets before its port, as in [::1]:7000");
        }
        let Some(port) = port.parse().ok().filter(|_| !port.starts_with('+')) else {
            return invalid("an address's port must be a number from 0 to 65535");
        };
        if !is_host_name(host) {
            return invalid("an address's host must be an IP address, or a name such as node17.example.org");
        }
        Ok(Name { host: host.to_owned(), port, secret })
    }

    fn look_up(&self) -> Result<Vec<Address>> {
        self.conclude((self.host.as_str(), self.port).to_socket_addrs())
    }

    fn conclude(&self, answers: std::io::Result<impl Iterator<Item = SocketAddr>>) -> Result<Vec<Address>> {
        let cannot = |why| Error::setup(format_args!("cannot resolve the host \"{}\": {why}", self.host));
        let mut addresses = Vec::new();
        for answer in answers.map_err(|error| cannot(error.to_string()))? {
            let address = Address::from(answer).with_secret(self.secret);
            addresses.extend((!addresses.contains(&address)).then_some(address));
        }
        addresses.sort_by_key(|&address| SocketAddr::from(address).is_ipv6());
        if addresses.is_empty() { Err(cannot("it has no address".into())) } else { Ok(addresses) }
    }
}

/// A name does not end in a number. The resolver would take `10.1.2` for 10.1.0.2, and `010` for octal.
fn is_host_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=LABEL_LEN_MAX).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let is_number = |label: &str| match label.strip_prefix("0x").or(label.strip_prefix("0X")) {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    };
    host.len() <= HOST_LEN_MAX && host.split('.').all(is_label) && !host.rsplit('.').take(1).any(is_number)
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    fn conclude(answers: &[&str]) -> Result<Vec<String>> {
        let answers = answers.iter().map(|answer| answer.parse().unwrap());
        Ok(Name::parse("node17:1")?.conclude(Ok(answers))?.iter().map(Address::to_string).collect())
    }

    #[test]
    fn ipv4_comes_first_and_no_answer_twice() {
        let answers = conclude(&["[::1]:1", "127.0.0.9:1", "127.0.0.2:1", "[::ffff:127.0.0.9]:1"]);
        assert_eq!(answers.unwrap(), ["127.0.0.9:1", "127.0.0.2:1", "[::1]:1"]);
        assert_eq!(conclude(&["[::1]:1"]).unwrap(), ["[::1]:1"]);
    }

    #[test]
    fn a_name_with_no_answer_is_in_its_error() {
        assert_eq!(conclude(&[]), Err(Error::setup("cannot resolve the host \"node17\": it has no address")));
        let name = Name::parse(&format!("node17:1/{}", "a".repeat(32))).unwrap();
        let failed = name.conclude(Err::<std::iter::Empty<_>, _>(std::io::Error::other("unknown")));
        assert_eq!(failed, Err(Error::setup("cannot resolve the host \"node17\": unknown")));
    }

    #[test]
    fn names_that_hosts_have_are_well_formed() {
        for host in ["node17", "17node", "r1-n2.Example.org.", "my_service", "10.0.0.1.example"] {
            assert_eq!(Name::parse(&format!("{host}:1")).unwrap().host, host);
        }
    }

    #[test]
    fn a_slow_lookup_leaves_its_future_pending() {
        let (answer, answered) = std::sync::mpsc::channel();
        let mut lookup = pin!(on_another_thread(move || answered.recv().unwrap()));
        assert_eq!(lookup.as_mut().now_or_never(), None);
        answer.send(7).unwrap();
        assert_eq!(crate::block_on(lookup), Ok(7));
    }
}
