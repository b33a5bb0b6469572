//! The system calls of a handshake: dialling, reading greetings, and making a path of what has been accepted.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ripstop_engine::PeerAddress;
use ripstop_link::handshake::{Bytes, Introduction, Refusal};
use ripstop_link::{Driver, Fault, Origin, PathId, Role, Route};
use ripstop_os::poller::{Interest, has_hung_up};
use ripstop_os::process::{Fd, is_shortage};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::packet::PacketPath;
use ripstop_transport::{shm, tcp};
use rustix::io::Errno;

use super::paths::{Channel, Entry, Paths};
use super::remote::Remote;
use super::sockets::Token;
use crate::interfaces::{self, scope};

/// How often a step is tried again that lacked descriptors or memory.
pub(super) const RETRY: Duration = Duration::from_millis(10);
/// A shortage is logged again only after this long without one.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(60);

/// A passive endpoint on this host may be listening on every interface.
fn connect_locally(address: PeerAddress, role: Role) -> io::Result<Option<Fd>> {
    let peer = address.socket;
    let is_local = || peer.ip().is_loopback() || interfaces::source_for(peer.ip()) == Some(peer.ip());
    match shm::connect(address)? {
        None if role == Role::Connected && is_local() => {
            shm::connect(SocketAddr::new(interfaces::wildcard_like(peer.ip()), peer.port()))
        }
        found => Ok(found),
    }
}

impl Paths {
    pub(super) fn note_shortage(&mut self, problem: &io::Error) {
        let now = Instant::now();
        if self.last_shortage.replace(now).is_none_or(|last| now - last > SHORTAGE_MEMORY) {
            // Too many descriptors are in flight whenever many ranks first meet, and that passes by itself.
            let passes = Errno::from_io_error(problem) == Some(Errno::TOOMANYREFS);
            let level = if passes { log::Level::Warn } else { log::Level::Error };
            log::log!(level, "{} must make new links wait: {problem}", self.me.address);
        }
    }

    pub(super) fn fault_of(&mut self, error: &io::Error) -> Fault {
        use ErrorKind::*;
        match error.kind() {
            _ if is_shortage(error) => {
                self.note_shortage(error);
                Fault::Shortage
            }
            // The peer has more dials waiting than it has yet looked at, or a stranger holds its name.
            WouldBlock => Fault::Busy,
            ConnectionRefused => Fault::Refused,
            ConnectionReset | ConnectionAborted => Fault::Reset,
            BrokenPipe | UnexpectedEof | InvalidData => Fault::HungUp,
            HostUnreachable | NetworkUnreachable | TimedOut => Fault::Unreachable,
            _ => {
                log::warn!("{} cannot dial: {error}", self.me.address);
                Fault::Unreachable
            }
        }
    }

    /// Whether the other end of a path is somebody that the endpoint has dealings with.
    pub(super) fn may_link(&mut self, id: PathId) -> bool {
        let may_link = !self.settings.stays_local || self.is_same_user(id);
        if !may_link {
            log::warn!(
                "{} is of the alias shm, and links only to this user's processes on this host",
                self.me.address
            );
        }
        may_link
    }

    fn patience(&self) -> tcp::Patience {
        let timeout = self.settings.peer_timeout;
        tcp::Patience { timeout, idle: if self.role == Role::Unconnected { timeout / 2 } else { timeout } }
    }

    pub(super) fn dial(
        &mut self,
        id: PathId,
        route: Route,
        hello: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> io::Result<()> {
        let channel = match route {
            Route::Local(socket, context) => {
                self.dial_local(PeerAddress { socket, context }, &hello(None))?
            }
            Route::Remote { address, network } => Channel::Remote(self.dial_remote(address, network, hello)?),
            Route::Inquiry(peer) => {
                let peer = scope::of_peer(peer, self.networks.address);
                let mut tcp =
                    tcp::Path::dial(peer, self.networks.source_toward(peer.ip(), 0), self.patience())?;
                tcp.greet(&hello(None));
                Channel::Remote(Remote::new(tcp, None, true))
            }
            Route::Probe(peer) => {
                let source = self.networks.source_toward(peer.ip(), 0).map(|it| SocketAddr::new(it.ip(), 0));
                let mut nowhere = peer;
                nowhere.set_port(0);
                Channel::Remote(Remote::new(tcp::Path::dial(nowhere, source, self.patience())?, None, true))
            }
        };
        self.add_dial(id, channel);
        Ok(())
    }

    pub(super) fn add_dial(&mut self, id: PathId, channel: Channel) {
        self.table.insert(Entry { id, channel, greeter: Greeter::default() });
        self.flush_later(id);
        self.watch(id);
    }

    fn dial_local(&mut self, peer: PeerAddress, hello: &[u8]) -> io::Result<Channel> {
        let (segment, socket) = self
            .segment
            .as_ref()
            .zip(connect_locally(peer, self.role)?)
            .ok_or(ErrorKind::ConnectionRefused)?;
        let path = shm::Path::dial(socket, segment, hello).inspect_err(|error| {
            if !is_shortage(error) {
                log::warn!("cannot share memory with {peer}: {error}");
            }
        })?;
        Ok(Channel::Shm(Box::new(path)))
    }

    fn dial_remote(
        &mut self,
        peer: SocketAddr,
        network: usize,
        hello: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> io::Result<Remote> {
        let may_carry = self.settings.transports.tcp
            || !self.packets.devices.is_empty()
            || self.settings.may_have_carrier();
        let source = self.networks.source_toward(peer.ip(), network);
        let packet = may_carry.then(|| self.new_packet_path(source.map(|it| it.ip()), peer)).flatten();
        if packet.is_none() && !self.settings.transports.tcp {
            if self.settings.transports.verbs || may_carry {
                self.check_descriptors()?;
            }
            log::warn!(
                "{} has no other path to {peer}, and RIPSTOP_TRANSPORTS leaves out tcp",
                self.me.address
            );
            return Err(ErrorKind::ConnectionRefused.into());
        }
        let mut tcp = match tcp::Path::dial(peer, source, self.patience()) {
            Ok(tcp) => tcp,
            Err(error) => {
                packet.into_iter().for_each(|packet| self.close_packet_path(*packet));
                return Err(error);
            }
        };
        tcp.greet(&hello(packet.as_ref().map(|packet| packet.offer())));
        // A program that has asked for a connection need not call again for its peer to hear of it.
        if self.role == Role::Connected {
            tcp.posted(false);
        }
        Ok(Remote::new(tcp, packet, true))
    }

    /// Puts a path in the poller, or else tries again later.
    pub(super) fn watch(&mut self, id: PathId) {
        let Some(entry) = self.table.get_mut(id) else { return };
        let watched = match &mut entry.channel {
            Channel::Remote(remote) => remote.watch(&self.poller, id),
            channel => self.poller.watch(
                channel.socket(&self.locals),
                Token::Path(id.index()).into(),
                Interest::Read,
            ),
        };
        if let Err(error) = watched {
            self.pause(id, &error);
        }
    }

    fn pause(&mut self, id: PathId, error: &io::Error) {
        self.poller.forget(self.table.live(id).channel.socket(&self.locals));
        self.paused.push(id);
        self.note_shortage(error);
        self.wake_at(Instant::now() + RETRY);
    }

    pub(super) fn read_greeting(&mut self, id: PathId) -> Result<Option<Bytes>, Fault> {
        let Entry { channel, greeter, .. } = self.table.live(id);
        match greeter.receive(channel.socket(&self.locals)) {
            Ok(greeting) => Ok(greeting),
            Err(error) if is_shortage(&error) => {
                self.pause(id, &error);
                Ok(None)
            }
            Err(error) => Err(self.fault_of_read(id, error)),
        }
    }

    pub(super) fn fault_of_read(&mut self, id: PathId, error: io::Error) -> Fault {
        let written = self.table.remote(id).and_then(|remote| remote.tcp.write_error());
        let error = written.filter(|_| error.kind() == ErrorKind::UnexpectedEof).unwrap_or(error);
        let is_rejected = error.kind() == ErrorKind::ConnectionRefused
            && self.table.remote(id).is_some_and(|remote| remote.tcp.was_rejected());
        if is_rejected { Fault::Unreachable } else { self.fault_of(&error) }
    }

    pub(super) fn accept_local(&mut self, id: PathId, peer: SocketAddr, welcome: &[u8]) -> Result<(), Fault> {
        let segment = self.segment.as_ref().ok_or(Fault::Unusable)?;
        let entry = self.table.live(id);
        let was_waiting = matches!(entry.channel, Channel::Shm(_));
        entry.channel = match std::mem::replace(&mut entry.channel, Channel::Local(0)) {
            Channel::Arrived(socket, _) => {
                match shm::Path::accept(socket, &entry.greeter.descriptors, segment) {
                    Ok(path) => Channel::Shm(Box::new(path)),
                    Err((socket, error)) => {
                        log::error!("{} cannot map the shared memory of {peer}: {error}", self.me.address);
                        entry.channel = Channel::Arrived(socket, Origin::Local);
                        return Err(Fault::Unusable);
                    }
                }
            }
            mapped => mapped,
        };
        entry.greeter = Greeter::default();
        let socket = entry.channel.socket(&self.locals);
        match greeter::send(socket, welcome, &[segment.as_fd()]) {
            // Too many descriptors are in flight. The peer can do without our doorbell, but would be slow.
            Err(error) if is_shortage(&error) && !has_hung_up(socket) => {
                log::warn!("{} must wait to welcome {peer}: {error}", self.me.address);
                self.poller.forget(socket);
                Err(Fault::Shortage)
            }
            // A dialer that has gone may still have left messages.
            _ => {
                if was_waiting {
                    self.watch(id);
                }
                Ok(())
            }
        }
    }

    pub(super) fn accept_remote(
        &mut self,
        id: PathId,
        hello: &Introduction,
        welcome: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        let (peer, offer) = (hello.identity.address, hello.terms.offer.as_deref());
        if !self.may_link(id) {
            return Err(Fault::Unusable);
        }
        let ours = match &self.table.live(id).channel {
            Channel::Arrived(socket, _) if offer.is_some() => tcp::local_address(socket).ok(),
            _ => None,
        };
        let packet = self.answer_offer(ours.map(|address| address.ip().to_canonical()), peer, offer);
        if packet.is_none() && (!self.settings.transports.tcp || offer.is_some_and(PacketPath::is_required)) {
            log::warn!("{} has no path for {peer}: {}", self.me.address, Refusal::Path);
            return Err(Fault::Unusable);
        }
        let (patience, entry) = (self.patience(), self.table.live(id));
        let Channel::Arrived(socket, _) = std::mem::replace(&mut entry.channel, Channel::Local(0)) else {
            unreachable!("a dial is accepted once")
        };
        let mut tcp = tcp::Path::accept(socket, peer, patience);
        tcp.greet(&welcome(packet.as_ref().map(|packet| packet.offer())));
        let mut remote = Remote::new(tcp, packet, false);
        self.remotes.wrote(id, &mut remote);
        entry.channel = Channel::Remote(remote);
        // It may have been set aside.
        self.watch(id);
        Ok(())
    }
}
