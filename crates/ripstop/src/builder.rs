//! Opening an endpoint.

use std::net::SocketAddr;
use std::time::Duration;

use ripstop_runtime::settings::{KEY_LEN, PEER_TIMEOUT_SECONDS, RECEIVE_BUDGET, Transports};
use ripstop_runtime::{Binding, JobKey, OtherNetworks, Settings, interfaces};

use crate::buffer_table::BufferTable;
use crate::{Address, Endpoint, Error, Result, polling};

/// A path between two endpoints. Verbs and the bridge are chosen by `RIPSTOP_TRANSPORTS` alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, to this user's processes on this host.
    Shm,
    /// TCP, to anywhere.
    Tcp,
}

/// How to open an [`Endpoint`]. What is not set here comes from the same environment variables that the C
/// library reads, such as `RIPSTOP_TRANSPORTS` and `FI_TCP_IFACE`.
///
/// ```
/// # use ripstop::{Address, Endpoint, Transport};
/// let endpoint = Endpoint::builder()
///     .address(Address::LOOPBACK)
///     .only(Transport::Tcp)
///     .peer_timeout(std::time::Duration::from_secs(5))
///     .bind()?;
/// # Ok::<(), ripstop::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    address: Option<Address>,
    advertise: Option<Address>,
    only: Option<Transport>,
    peer_timeout: Option<Duration>,
    receive_budget: Option<usize>,
    message_limit: Option<usize>,
    key: Option<Vec<u8>>,
    old_key: Option<Vec<u8>>,
    public: bool,
    encrypt: bool,
}

impl Builder {
    /// The address to take. Port 0 picks a free port, and an unspecified IP address picks the best
    /// interface, as the default does.
    ///
    /// An endpoint that picks its port is private, and one that is given a port is public. The address of an earlier
    /// private endpoint makes it that one's successor, with the same secret.
    pub fn address(self, address: impl Into<Address>) -> Self {
        Builder { address: Some(address.into()), ..self }
    }

    /// The address to give peers instead, from behind a NAT. Its port counts only if [`Builder::address`] names one.
    pub fn advertise(self, address: impl Into<Address>) -> Self {
        Builder { advertise: Some(address.into()), ..self }
    }

    /// Uses one transport, instead of the best for each peer.
    pub fn only(self, transport: Transport) -> Self {
        Builder { only: Some(transport), ..self }
    }

    /// How long a silent host takes to count as lost: from a second to a day, and 600 s by default. A
    /// process that is only busy or stopped is waited for.
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        Builder { peer_timeout: Some(timeout), ..self }
    }

    /// The bytes of unreceived messages to hold before senders must wait: at least 16 KiB, and 64 MiB by
    /// default.
    pub fn receive_budget(self, bytes: usize) -> Self {
        Builder { receive_budget: Some(bytes), ..self }
    }

    /// The longest message that a receive will grow its buffer for, 1 GiB by default.
    pub fn message_limit(self, bytes: usize) -> Self {
        Builder { message_limit: Some(bytes), ..self }
    }

    /// Lets in only peers that hold the same secret, of 16 to 4,096 bytes.
    pub fn key(self, secret: &[u8]) -> Self {
        Builder { key: Some(secret.to_vec()), ..self }
    }

    /// Also lets in, and reaches, peers that still hold this secret instead of the [key](Builder::key).
    pub fn old_key(self, secret: &[u8]) -> Self {
        Builder { old_key: Some(secret.to_vec()), ..self }
    }

    /// Lets in whoever reaches its port, although it picks that itself. Its address then has no secret.
    pub fn public(self) -> Self {
        Builder { public: true, ..self }
    }

    /// Encrypts all that goes by TCP, takes no other path to another host, and refuses peers that do not encrypt. A
    /// public endpoint needs a [key](Builder::key) for that.
    pub fn encrypt(self) -> Self {
        Builder { encrypt: true, ..self }
    }

    /// Opens an async endpoint.
    pub fn bind(&self) -> Result<Endpoint> {
        let settings = self.settings()?;
        Endpoint::start(self.open(&settings)?, settings.top)
    }

    /// Opens an endpoint for one thread to [poll](polling).
    pub fn bind_polling(&self) -> Result<polling::Endpoint> {
        self.open(&self.settings()?).map(polling::Endpoint::new)
    }

    fn open<N: Default>(&self, settings: &Settings) -> Result<BufferTable<N>> {
        let binding =
            Binding { secret: self.address.and_then(|address| address.secret()), ..self.place(settings)? };
        BufferTable::bind(binding.private(), settings, self.message_limit.unwrap_or(1 << 30))
    }

    fn settings(&self) -> Result<Settings> {
        let mut settings = Settings::from_env().map_err(Error::setup)?;
        if let Some(only) = self.only {
            let (shm, tcp) = (only == Transport::Shm, only == Transport::Tcp);
            settings.transports = Transports { shm, tcp, ..Transports::default() };
        }
        settings.advertise = self.advertise.map(Into::into).or(settings.advertise);
        if settings.advertise.is_some_and(|address| address.ip().is_unspecified()) {
            return Err(Error::Invalid("peers cannot dial an unspecified address"));
        }
        (settings.public, settings.encrypt) =
            (settings.public || self.public, settings.encrypt || self.encrypt);
        settings.peer_timeout = self.peer_timeout.unwrap_or(settings.peer_timeout);
        settings.receive_budget = self.receive_budget.unwrap_or(settings.receive_budget);
        if !PEER_TIMEOUT_SECONDS.contains(&settings.peer_timeout.as_secs_f64()) {
            return Err(Error::Invalid("the peer timeout must be from a second to a day"));
        }
        if !RECEIVE_BUDGET.contains(&settings.receive_budget) {
            return Err(Error::Invalid("the receive budget must be from 16 KiB to 512 GiB"));
        }
        if self.key.iter().chain(&self.old_key).any(|secret| !KEY_LEN.contains(&secret.len())) {
            return Err(Error::Invalid("a key must have 16 to 4,096 bytes"));
        }
        settings.key = self.key.as_deref().map(JobKey::new).or(settings.key);
        if let Some(old) = &self.old_key {
            let key = settings.key.ok_or(Error::Invalid("an old key needs a new one"))?;
            settings.key = Some(key.with_old(JobKey::new(old)));
        }
        Ok(settings)
    }

    /// An endpoint tells its peers its address, so that must name one interface.
    fn place(&self, settings: &Settings) -> Result<Binding> {
        let wanted = self.address.map(SocketAddr::from);
        if let Some(address) = wanted.filter(|address| !address.ip().is_unspecified()) {
            return Ok(address.into());
        }
        let usable = interfaces::usable(settings).map_err(Error::setup)?;
        let mut addresses = usable.iter().map(|interface| interface.address);
        let best = addresses.find(|ip| wanted.is_none_or(|wanted| wanted.is_ipv4() == ip.is_ipv4()));
        let best = best.ok_or_else(|| Error::setup("no usable interface has an address of that family"))?;
        let address = SocketAddr::new(best, wanted.map_or(0, |wanted| wanted.port()));
        Ok(Binding { others: OtherNetworks::Any, ..address.into() })
    }
}

/// The key is left out.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder")
            .field("address", &self.address)
            .field("advertise", &self.advertise)
            .field("only", &self.only)
            .finish_non_exhaustive()
    }
}
