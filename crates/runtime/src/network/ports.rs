//! Taking an address. The TCP port is always held, even without TCP, since that is what makes the name
//! of the shared-memory socket unique.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ripstop_engine::PeerAddress;
use ripstop_os::process::{Fd, random};
use ripstop_transport::{shm, tcp};

use crate::interfaces::{self, Others, scope, wildcard_like};
use crate::{NameSecret, Role, Settings};

/// Where an endpoint is to be.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// What it calls itself. With port 0 it picks a port.
    pub address: SocketAddr,
    /// Peers may also reach that port by any other of the host's addresses.
    pub everywhere: bool,
    /// Which other networks it uses.
    pub others: OtherNetworks,
    /// For its name, unless it is to be public.
    pub secret: Option<NameSecret>,
}

/// Which networks an endpoint uses besides that of its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OtherNetworks {
    /// None.
    Never,
    /// Those that the user has named, since the program has chosen the address.
    Named,
    /// Those, or else any.
    Any,
}

impl Binding {
    /// For an `address` that may be a wildcard. The endpoint then calls itself by `interface`.
    pub fn new(address: SocketAddr, mut interface: SocketAddr) -> Self {
        let everywhere = address.ip().is_unspecified();
        interface.set_port(address.port());
        let others = if everywhere { OtherNetworks::Any } else { OtherNetworks::Named };
        Binding { address: if everywhere { interface } else { address }, everywhere, others, secret: None }
    }

    /// Makes it private, with a new secret, unless it has one or names its port.
    pub fn private(self) -> Self {
        Binding {
            secret: self.secret.or_else(|| (self.address.port() == 0).then(|| NameSecret(random()))),
            ..self
        }
    }
}

impl From<SocketAddr> for Binding {
    fn from(address: SocketAddr) -> Self {
        Binding { address, everywhere: false, others: OtherNetworks::Named, secret: None }
    }
}

pub(super) struct Listeners {
    /// What the endpoint has bound, which for a passive one may be a wildcard, and what it calls itself.
    pub address: SocketAddr,
    pub name: SocketAddr,
    pub others: Others,
    /// The first is for `address`.
    pub tcp: Vec<Fd>,
    pub tcp_listens: bool,
    pub shm: Option<Fd>,
}

pub(super) fn bind(binding: Binding, role: Role, settings: &Settings) -> io::Result<Listeners> {
    /// The kernel picks a port that is free on the first network, and seldom in use on another.
    const PICKS_MAX: usize = 8;
    let mut address = scope::of_own(binding.address);
    address.set_ip(address.ip().to_canonical());
    if address.ip().is_unspecified() && role != Role::Passive {
        return Err(io::Error::new(ErrorKind::InvalidInput, "peers cannot dial a wildcard address"));
    }
    let advertised = settings.advertise.filter(|_| !address.ip().is_loopback());
    let spreads = role == Role::Unconnected && settings.transports.tcp && advertised.is_none();
    let others = match binding.others {
        OtherNetworks::Named | OtherNetworks::Any if spreads => interfaces::others(settings, address.ip()),
        _ => Others::default(),
    };
    let others =
        if others.named || binding.others == OtherNetworks::Any { others } else { Others::default() };
    let bind_once = |mut address: SocketAddr| -> io::Result<Listeners> {
        let wildcard = (wildcard_like(address.ip()), address.port()).into();
        let mut tcp = vec![tcp::bind(if binding.everywhere { wildcard } else { address })?];
        address.set_port(tcp::local_address(&tcp[0])?.port());
        for other in others.interfaces.iter().filter(|_| !binding.everywhere) {
            tcp.push(tcp::bind(other.at(address.port()))?);
        }
        // One port cannot stand for all the endpoints that pick their own.
        let has_port = |name: SocketAddr| name.port() != 0 && binding.address.port() != 0;
        let name =
            advertised.map_or(address, |it| if has_port(it) { it } else { (it.ip(), address.port()).into() });
        let mut listeners =
            Listeners { address, name, others: others.clone(), tcp, tcp_listens: false, shm: None };
        match role {
            Role::Unconnected => listeners.listen(settings)?,
            Role::Connected if binding.address.port() != 0 => tcp::share_port(&listeners.tcp[0])?,
            Role::Connected | Role::Passive => {}
        }
        Ok(listeners)
    };
    let bind_exactly = |address: SocketAddr| {
        let is_unlucky = |error: &io::Error| error.kind() == ErrorKind::AddrInUse && address.port() == 0;
        let mut picks = (1..PICKS_MAX).map(|_| bind_once(address));
        picks.find(|bound| !bound.as_ref().is_err_and(is_unlucky)).unwrap_or_else(|| bind_once(address))
    };
    let Some(ports) = settings.ports().filter(|_| address.port() == 0) else { return bind_exactly(address) };
    // Ranks that start together would otherwise all fight over each port in turn.
    let skipped = usize::from(u16::from_ne_bytes(random())) % ports.len();
    for port in ports.clone().cycle().skip(skipped).take(ports.len()) {
        address.set_port(port);
        match bind_exactly(address) {
            Err(error) if matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) => {}
            bound => return bound,
        }
    }
    let (lowest, highest) = ports.into_inner();
    let problem = format!(
        "no port is free from {lowest} (FI_TCP_PORT_LOW_RANGE) to {highest} (FI_TCP_PORT_HIGH_RANGE)"
    );
    Err(io::Error::new(ErrorKind::AddrInUse, problem))
}

fn listen_locally(address: PeerAddress, settings: &Settings) -> io::Result<Option<Fd>> {
    match settings.transports.shm.then(|| shm::listen(address)).transpose() {
        Err(error) if error.kind() == ErrorKind::AddrInUse && settings.transports.tcp => {
            log::warn!("another process holds the shared-memory name of {address}; local peers will use TCP");
            Ok(None)
        }
        listener => listener,
    }
}

impl Listeners {
    /// Those of another context at the same address, which has none for TCP.
    pub(super) fn for_context(&self, context: u16, settings: &Settings) -> io::Result<Self> {
        let Listeners { address, name, .. } = *self;
        let shm = listen_locally(PeerAddress { socket: name, context }, settings)?;
        Ok(Listeners { address, name, others: self.others.clone(), tcp: Vec::new(), tcp_listens: false, shm })
    }

    /// Does nothing the second time.
    pub(super) fn listen(&mut self, settings: &Settings) -> io::Result<()> {
        if self.tcp_listens || self.shm.is_some() {
            return Ok(());
        }
        // Shared memory first: a local peer that found only TCP would stay on it.
        self.shm = listen_locally(self.name.into(), settings)?;
        if settings.transports.tcp || settings.may_have_carrier() {
            self.tcp.iter().try_for_each(tcp::listen)?;
            self.tcp_listens = true;
        }
        Ok(())
    }
}
