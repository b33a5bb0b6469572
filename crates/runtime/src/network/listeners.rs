//! Taking what peers dial from the listening sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use ripstop_engine::{Engine, Reporter};
use ripstop_link::{Driver, Origin, Role};
use ripstop_os::poller::{EVENTS_MAX, Interest};
use ripstop_os::process::Fd;
use ripstop_transport::greeter::{self, Greeter};

use super::Network;
use super::networks::Networks;
use super::opening::RETRY;
use super::paths::{Channel, Entry};
use super::ports::{self, Binding, Listeners};
use super::shared_port::PortShare;
use super::sockets::Token;

#[derive(Default)]
pub(super) struct Listening {
    pub listeners: Option<Listeners>,
    /// What those were asked for by.
    pub binding: Option<Binding>,
    /// In place of its own for TCP, if the endpoint has several contexts.
    share: Option<PortShare>,
    /// They are out of the poller until the timer runs.
    paused: bool,
    /// How many requests may be undecided, if there is a limit.
    backlog: Option<usize>,
}

impl Listening {
    /// The local one comes first.
    fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sockets = self
            .listeners
            .iter()
            .flat_map(|it| it.shm.iter().chain(it.tcp.iter().filter(|_| it.tcp_listens)));
        sockets.map(Fd::as_fd)
    }
}

/// `None` for a local process of another user.
fn origin_of(socket: &Fd) -> Option<Origin> {
    let peer = rustix::net::getpeername(socket).ok().flatten().and_then(|any| SocketAddr::try_from(any).ok());
    match (peer, rustix::net::sockopt::socket_domain(socket)) {
        (Some(peer), _) => Some(Origin::Remote(peer.ip().to_canonical())),
        (None, Ok(rustix::net::AddressFamily::UNIX)) => {
            ripstop_os::sys::is_same_user(socket).then_some(Origin::Local)
        }
        // It has been reset, and what it sent can still be read.
        (None, _) => Some(Origin::Remote(std::net::Ipv4Addr::UNSPECIFIED.into())),
    }
}

impl Network {
    pub(super) fn take_listeners(&mut self, listeners: Listeners, binding: Binding) -> io::Result<()> {
        self.rename(listeners.name);
        // A successor has to name its port.
        self.links.set_first_holder(binding.address.port() == 0);
        let (config, others) = (self.links.config_mut(), listeners.others.clone());
        config.others = others.interfaces.iter().map(|interface| interface.address).collect();
        config.stripes = others.named && !config.others.is_empty();
        let mut networks = Networks::at(listeners.address);
        networks.named = others.named || self.paths.settings.network.interface.is_some();
        networks.has_port = self.paths.role == Role::Connected && binding.address.port() != 0;
        networks.others = others.interfaces;
        (self.paths.networks, self.listening.listeners) = (networks, Some(listeners));
        self.listening.binding = Some(binding);
        self.watch_listeners()
    }

    pub(super) fn take_share(&mut self, share: PortShare) -> io::Result<()> {
        self.paths.poller.watch(self.listening.share.insert(share), Token::Listeners.into(), Interest::Read)
    }

    fn watch_listeners(&mut self) -> io::Result<()> {
        let poller = &self.paths.poller;
        self.listening
            .sockets()
            .try_for_each(|socket| poller.watch(socket, Token::Listeners.into(), Interest::Read))?;
        self.listening.paused = false;
        Ok(())
    }

    pub(crate) fn listen(&mut self, backlog: usize) -> io::Result<()> {
        self.listening.backlog = Some(backlog);
        self.listening
            .listeners
            .as_mut()
            .ok_or(io::ErrorKind::AddrNotAvailable)?
            .listen(&self.paths.settings)?;
        self.watch_listeners()
    }

    pub(crate) fn rebind(&mut self, address: SocketAddr) -> io::Result<()> {
        let (role, own) = (self.paths.role, self.paths.networks.address);
        if address == own || address == self.address() {
            return self.watch_listeners();
        }
        let binding = if role == Role::Passive { address.into() } else { Binding::new(address, own) };
        self.take_listeners(ports::bind(binding, role, &self.paths.settings)?, binding)
    }

    /// Leaves dials waiting in the kernel for a while.
    fn pause_listeners(&mut self) {
        self.listening.sockets().for_each(|socket| self.paths.poller.forget(socket));
        self.listening.paused = true;
        self.paths.wake_at(Instant::now() + RETRY);
    }

    pub(super) fn resume_listeners(&mut self) {
        if self.listening.paused && self.watch_listeners().is_err() {
            self.pause_listeners();
        }
    }

    pub(crate) fn close_listeners(&mut self) {
        self.listening.share.take().into_iter().for_each(|share| self.paths.poller.forget(share));
        self.listening.listeners = None;
    }

    /// The endpoint is closing. While any link may need a new path, peers can still dial for that.
    pub(crate) fn stop_accepting(&mut self) {
        self.links.stop_accepting();
        match &mut self.listening.listeners {
            Some(listeners) if self.paths.role == Role::Unconnected && !self.links.is_empty() => {
                listeners.shm = None
            }
            _ => self.close_listeners(),
        }
    }

    pub(super) fn accept<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        for (socket, hello) in self.listening.share.as_ref().map(PortShare::take).unwrap_or_default() {
            self.add_arrival(engine, socket, Greeter::holding(hello));
        }
        for listener in 0..self.listening.sockets().count() {
            for _ in 0..EVENTS_MAX {
                let undecided = Arc::strong_count(&self.paths.requests) - 1;
                // More accepts would take the very descriptors that paused greetings wait for.
                if self.listening.backlog.is_some_and(|most| undecided >= most)
                    || !self.paths.paused.is_empty()
                {
                    return self.pause_listeners();
                }
                let accepted = self.listening.sockets().nth(listener).map_or(Ok(None), greeter::accept);
                match accepted {
                    Ok(Some(socket)) => self.add_arrival(engine, socket, Greeter::default()),
                    Ok(None) => break,
                    Err(error) => {
                        self.paths.note_shortage(&error);
                        // Silent strangers must not hold the descriptors that real peers need.
                        self.links.expire_oldest(&mut self.paths, 10 * RETRY);
                        return self.pause_listeners();
                    }
                }
            }
        }
    }

    fn add_arrival<R: Reporter>(&mut self, engine: &mut Engine<R>, socket: Fd, greeter: Greeter) {
        let Some(origin) = origin_of(&socket) else { return };
        let id = self.links.new_path();
        self.paths.table.insert(Entry { id, channel: Channel::Arrived(socket, origin), greeter });
        self.paths.watch(id);
        self.links.on_arrival(engine, &mut self.paths, id, origin);
    }
}
