//! Taking an address. The TCP port is always held, even without TCP, since that is what makes the name
//! of the shared-memory socket unique.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use ripstop_transport::process::{Fd, random};
use ripstop_transport::{shm, tcp};

use super::Role;
use crate::Settings;
use crate::interfaces::scope;

pub(super) struct Listeners {
    /// As it was bound, which for a passive endpoint may be to every interface.
    pub address: SocketAddr,
    pub tcp: Fd,
    pub tcp_listens: bool,
    pub shm: Option<Fd>,
}

pub(super) fn bind(address: SocketAddr, role: Role, settings: &Settings) -> io::Result<Listeners> {
    let mut address = scope::of_own(address);
    address.set_ip(address.ip().to_canonical());
    if address.ip().is_unspecified() && role != Role::Passive {
        return Err(io::Error::new(ErrorKind::InvalidInput, "peers cannot dial a wildcard address"));
    }
    let bind_exactly = |address| -> io::Result<Listeners> {
        let tcp = tcp::bind(address)?;
        let mut listeners =
            Listeners { address: tcp::local_address(&tcp)?, tcp, tcp_listens: false, shm: None };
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
