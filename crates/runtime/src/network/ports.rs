//! Taking an address. The TCP port is always held, even without TCP, since that is what makes the name
//! of the shared-memory socket unique.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ripstop_os::process::{Fd, random};
use ripstop_transport::{shm, tcp};

use super::Role;
use crate::Settings;
use crate::interfaces::{scope, wildcard_like};

/// Where an endpoint is to be.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// What it calls itself. With port 0 it picks a port.
    pub address: SocketAddr,
    /// Peers may also reach that port by any other of the host's addresses.
    pub everywhere: bool,
}

impl Binding {
    /// For an `address` that may be a wildcard. The endpoint then calls itself by `interface`.
    pub fn new(address: SocketAddr, mut interface: SocketAddr) -> Self {
        let everywhere = address.ip().is_unspecified();
        interface.set_port(address.port());
        Binding { address: if everywhere { interface } else { address }, everywhere }
    }
}

impl From<SocketAddr> for Binding {
    fn from(address: SocketAddr) -> Self {
        Binding { address, everywhere: false }
    }
}

pub(super) struct Listeners {
    /// What the endpoint calls itself, which for a passive one may be a wildcard.
    pub address: SocketAddr,
    pub tcp: Fd,
    pub tcp_listens: bool,
    pub shm: Option<Fd>,
}

pub(super) fn bind(binding: Binding, role: Role, settings: &Settings) -> io::Result<Listeners> {
    let mut address = scope::of_own(binding.address);
    address.set_ip(address.ip().to_canonical());
    if address.ip().is_unspecified() && role != Role::Passive {
        return Err(io::Error::new(ErrorKind::InvalidInput, "peers cannot dial a wildcard address"));
    }
    let bind_exactly = |mut address: SocketAddr| -> io::Result<Listeners> {
        let wildcard = (wildcard_like(address.ip()), address.port()).into();
        let tcp = tcp::bind(if binding.everywhere { wildcard } else { address })?;
        address.set_port(tcp::local_address(&tcp)?.port());
        let mut listeners = Listeners { address, tcp, tcp_listens: false, shm: None };
        if role == Role::Unconnected {
            listeners.listen(settings)?;
        }
        Ok(listeners)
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

impl Listeners {
    /// Does nothing the second time.
    pub(super) fn listen(&mut self, settings: &Settings) -> io::Result<()> {
        if self.tcp_listens || self.shm.is_some() {
            return Ok(());
        }
        // Shared memory first: a local peer that found only TCP would stay on it.
        let address = self.address;
        self.shm = match settings.transports.shm.then(|| shm::listen(address)).transpose() {
            Err(error) if error.kind() == ErrorKind::AddrInUse && settings.transports.tcp => {
                log::warn!(
                    "another process holds the shared-memory name of {address}; local peers will use TCP"
                );
                None
            }
            listener => listener?,
        };
        if settings.transports.tcp || settings.may_have_carrier() {
            tcp::listen(&self.tcp)?;
            self.tcp_listens = true;
        }
        Ok(())
    }
}
