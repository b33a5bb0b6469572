//! Making a link: choosing its path, and keeping its first frames until the peer has welcomed it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::{Ending, Engine, Header, LinkId, Reporter};
use ripstop_memory::Span;
use ripstop_os::poller::Interest;
use ripstop_os::process::{Fd, is_shortage};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::handshake::{Dialer, Enclosures, Identity, Next, Refusal};
use ripstop_transport::{shm, tcp};
use rustc_hash::FxHashMap;

use super::accept::Listener;
use super::sockets::Token;
use super::{Link, Network, Path, Role};
use crate::interfaces::{self, Interface};

/// The wait before dialling again over TCP an address that has just failed. It doubles each time.
const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(250);
/// How often a step is tried again that lacked descriptors or memory.
pub(super) const RETRY: Duration = Duration::from_millis(10);
/// Descriptors that a stopped process has not taken count against our limit for as long as it likes,
/// so after this long without them a local peer gets TCP.
const SHM_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Dial {
    dialer: Dialer,
    greeter: Greeter,
    /// Every frame so far, for the next attempt if this one is refused.
    early: Vec<(Header, Vec<u8>)>,
    early_cost: usize,
    /// Some of them must arrive even if the endpoint closes.
    pub owed: bool,
    started: Instant,
    avoid_shm: bool,
    /// When to try again the step that could not be taken.
    retry_at: Option<Instant>,
}

impl Dial {
    pub(super) fn may_send_frames(&self) -> bool {
        self.dialer.may_send_frames()
    }

    /// Whether owed frames are still only here.
    pub(super) fn is_withholding(&self, path: &Path) -> bool {
        self.owed && (matches!(path, Path::None) || !self.may_send_frames())
    }
}

#[derive(Default)]
pub(super) struct Dials {
    pending: Vec<LinkId>,
    /// Failures that the engine has yet to hear of.
    failed: Vec<(LinkId, Ending)>,
    /// The last wait for each address that has lately failed, and its end.
    backoffs: FxHashMap<SocketAddr, (Duration, Instant)>,
    /// The one that has our address, once it has been looked for.
    interface: Option<Option<Interface>>,
    /// Some dial may be [withholding](Dial::is_withholding) frames.
    pub may_withhold: bool,
}

impl Dials {
    pub(super) fn has_failures(&self) -> bool {
        !self.failed.is_empty()
    }

    pub(super) fn forgive(&mut self, peer: SocketAddr) {
        self.backoffs.remove(&peer);
    }

    fn back_off(&mut self, peer: SocketAddr) {
        let now = Instant::now();
        let recent = |&(_, until): &(Duration, Instant)| now < until + 4 * BACKOFF_MAX;
        if self.backoffs.len() == self.backoffs.capacity() {
            self.backoffs.retain(|_, backoff| recent(backoff));
        }
        let last = self.backoffs.get(&peer).copied().filter(recent);
        let wait = last.map_or(BACKOFF_MIN, |(wait, _)| BACKOFF_MAX.min(2 * wait));
        self.backoffs.insert(peer, (wait, now + wait));
    }
}

/// A passive endpoint on this host may be listening on every interface.
fn connect_locally(peer: SocketAddr, role: Role) -> io::Result<Option<Fd>> {
    let is_local = || peer.ip().is_loopback() || interfaces::source_for(peer.ip()) == Some(peer.ip());
    match shm::connect(peer)? {
        None if role == Role::Connected && is_local() => {
            shm::connect(SocketAddr::new(interfaces::wildcard_like(peer.ip()), peer.port()))
        }
        found => Ok(found),
    }
}

impl Link {
    fn dial(&mut self) -> &mut Dial {
        self.dial.as_mut().expect("a link that is being dialled")
    }
}

impl Network {
    pub(super) fn start_dial(&mut self, id: LinkId, peer: SocketAddr) {
        self.links.insert(id, peer, Path::None).dial = Some(Box::new(Dial {
            dialer: Dialer::new(self.me, self.settings.key.as_ref(), &Enclosures::default()),
            greeter: Greeter::default(),
            early: Vec::new(),
            early_cost: 0,
            owed: false,
            started: Instant::now(),
            avoid_shm: false,
            retry_at: None,
        }));
        // Ids of finished dials are dropped when the timer runs, which this makes sure of.
        self.dials.pending.push(id);
        self.wake_at(Instant::now() + self.settings.peer_timeout.min(Duration::from_secs(1)));
        self.attempt(id);
    }

    #[cold]
    pub(super) fn send_early(&mut self, id: LinkId, header: Header, payload: Span<'_>) -> bool {
        let dial = self.links.live(id).dial();
        let cost = dial.early_cost + shm::early_cost(payload.len());
        if cost > shm::EARLY_MAX {
            return false;
        }
        dial.early_cost = cost;
        dial.early.push((header, payload.to_vec()));
        if dial.may_send_frames() {
            self.write(id, &header, payload);
        }
        true
    }

    /// Starts afresh on the best path that is left.
    fn attempt(&mut self, id: LinkId) {
        self.drop_path(id);
        self.schedule.hurry();
        let dial = self.links.live(id).dial();
        dial.greeter = Greeter::default();
        let waited = dial.started.elapsed();
        let opened = self.open_path(id).and_then(|path| {
            if let Some(socket) = path.socket() {
                self.poller.watch(socket, Token::Link(id.index()).into(), Interest::Read)?;
            }
            Ok(path)
        });
        match opened {
            Ok(Path::None) => {}
            Ok(path) => {
                self.links.live(id).path = path;
                self.replay(id);
            }
            // The peer has more dials waiting than it has yet looked at, or a stranger holds its name.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.links.live(id).dial().avoid_shm |=
                    self.settings.transports.tcp && waited >= SHM_PATIENCE;
                self.retry_at(id, Instant::now() + RETRY);
            }
            Err(error) if is_shortage(&error) && waited < self.settings.peer_timeout => {
                self.note_shortage(&error);
                self.retry_at(id, Instant::now() + RETRY);
            }
            Err(error) => self.fail_unconnected(id, &error),
        }
    }

    /// Starts a handshake, and returns its first greeting.
    fn hello(&mut self, id: LinkId) -> Vec<u8> {
        let link = self.links.live(id);
        let enclosures = Enclosures {
            note: self.note.clone(),
            offer: link.packet_path.as_ref().map(|packet_path| packet_path.offer()),
        };
        link.dial().dialer = Dialer::new(self.me, self.settings.key.as_ref(), &enclosures);
        link.dial().dialer.hello()
    }

    /// No path means that a retry has been arranged.
    fn open_path(&mut self, id: LinkId) -> io::Result<Path> {
        let hello = self.hello(id);
        let link = self.links.live(id);
        let (peer, tcp_allowed) = (link.peer, self.settings.transports.tcp);
        let dial = link.dial();
        if let Some(segment) = self.segment.as_ref().filter(|_| !dial.avoid_shm)
            && let Some(socket) = connect_locally(peer, self.role)?
        {
            match shm::Path::dial(socket, segment, &hello) {
                Ok(link) => return Ok(Path::Shm(link)),
                Err(error)
                    if is_shortage(&error) && (!tcp_allowed || dial.started.elapsed() < SHM_PATIENCE) =>
                {
                    return Err(error);
                }
                Err(error) => log::warn!("cannot share memory with {peer}: {error}"),
            }
        }
        if !tcp_allowed && self.packets.device.is_none() && !self.settings.may_have_carrier() {
            if self.settings.transports.verbs {
                self.check_descriptors()?;
            }
            let problem = "it takes no shared-memory link from us, and RIPSTOP_TRANSPORTS leaves out tcp";
            return Err(io::Error::new(ErrorKind::ConnectionRefused, problem));
        }
        if let Some(&(_, until)) = self.dials.backoffs.get(&peer).filter(|(_, until)| *until > Instant::now())
        {
            self.retry_at(id, until);
            return Ok(Path::None);
        }
        let mut link = tcp::Path::dial(peer, self.source_toward(peer), self.settings.peer_timeout)?;
        self.links.live(id).packet_path = self.new_packet_path(peer);
        if !tcp_allowed && self.links.live(id).packet_path.is_none() {
            self.check_descriptors()?;
            let problem = "we have no carrier to it, and RIPSTOP_TRANSPORTS leaves out tcp";
            return Err(io::Error::new(ErrorKind::ConnectionRefused, problem));
        }
        link.greet(&self.hello(id));
        // A program that has asked for a connection need not call again for its peer to hear of it.
        if self.role == Role::Connected {
            link.posted(false);
        }
        Ok(Path::Tcp(link))
    }

    /// The address to dial from, where the kernel's choice might lead out by another interface than ours. Toward
    /// other networks the kernel knows best, unless the user has chosen.
    fn source_toward(&mut self, peer: SocketAddr) -> Option<SocketAddr> {
        let own = self.me.address;
        if own.is_ipv4() != peer.is_ipv4() || own.ip().is_loopback() || peer.ip().is_loopback() {
            return None;
        }
        let find = || interfaces::all().into_iter().find(|it| it.address == own.ip());
        let interface = self.dials.interface.get_or_insert_with(find).as_ref()?;
        (self.settings.network.interface.is_some() || interfaces::is_on_link(interface, peer.ip()))
            .then_some(own)
    }

    /// Writes the early frames, if the handshake has got far enough. A new path has room for them all.
    fn replay(&mut self, id: LinkId) {
        let dial = self.links.live(id).dial();
        if dial.may_send_frames() {
            let (early, owed) = (std::mem::take(&mut dial.early), dial.owed);
            for (header, payload) in &early {
                self.write(id, header, payload.as_slice().into());
            }
            let link = self.links.live(id);
            link.dial().early = early;
            if let (Path::Tcp(path), true) = (&link.path, owed) {
                path.owe();
            }
        }
        let link = self.links.live(id);
        if let Path::Tcp(_) = link.path {
            self.remotes.wrote(link);
        }
    }

    fn retry_at(&mut self, id: LinkId, time: Instant) {
        self.links.live(id).dial().retry_at = Some(time);
        self.wake_at(time);
    }

    /// The socket of a link that has not been welcomed is readable.
    pub(super) fn hear_acceptor<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) {
        let Link { dial: Some(dial), path, .. } = self.links.live(id) else { return };
        let Some(socket) = path.socket() else { return };
        let greeting = match dial.greeter.receive(socket) {
            Ok(Some(greeting)) => greeting,
            Ok(None) => return,
            Err(error) if is_shortage(&error) => {
                self.poller.forget(socket);
                self.note_shortage(&error);
                return self.retry_at(id, Instant::now() + RETRY);
            }
            Err(error) => return self.on_hang_up(id, error),
        };
        match (dial.dialer.receive(&greeting), path) {
            (Ok(Next::Open(identity, enclosures)), _) => self.on_welcome(engine, id, identity, enclosures),
            (Ok(Next::Send(proof)), path) => {
                match path {
                    Path::Tcp(link) => link.greet(&proof),
                    // If this fails the peer has hung up, and reading will tell why.
                    _ => drop(path.socket().map(|socket| greeter::send(socket, &proof, &[]))),
                }
                self.replay(id);
            }
            (Err(Refusal::Expired), _) => {
                dial.started = Instant::now();
                self.attempt(id);
            }
            (Err(Refusal::Path | Refusal::Stranger), Path::Shm(_)) => self.give_up_shm(id),
            (Err(Refusal::Rejected), _) => {
                self.conclude(
                    engine,
                    id,
                    Ending::Refused,
                    Enclosures::of(&greeting).note.unwrap_or_default(),
                );
            }
            (Err(refusal), _) => {
                log::error!("{} cannot link to {}: {refusal}", self.me.address, self.links.live(id).peer);
                self.fail(id, Ending::Refused);
            }
        }
    }

    fn on_welcome<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        id: LinkId,
        identity: Identity,
        enclosures: Enclosures,
    ) {
        let link = self.links.live(id);
        if let (Path::Shm(path), Some(dial)) = (&mut link.path, &link.dial)
            && let Err(error) = path.welcomed(&dial.greeter.descriptors)
        {
            // The peer may have taken frames, so they cannot be sent again.
            log::error!("{} cannot map the shared memory of {}: {error}", self.me.address, link.peer);
            return self.fail(id, Ending::Lost);
        }
        if !self.hear_answer(id, enclosures.offer.as_deref()) {
            return self.fail(id, Ending::Lost);
        }
        let link = self.links.live(id);
        (link.dial, link.incarnation) = (None, identity.incarnation);
        self.established(id, enclosures.note);
        self.on_socket(engine, id);
    }

    fn on_hang_up(&mut self, id: LinkId, error: io::Error) {
        let link = self.links.live(id);
        let in_time = link.dial().started.elapsed() < self.settings.peer_timeout;
        match &link.path {
            // A welcome would have come before the hang-up, so no frame was taken.
            Path::Shm(_) => self.give_up_shm(id),
            Path::Tcp(path) if !path.has_connected() => match path.write_error().unwrap_or(error) {
                error if error.kind() == ErrorKind::TimedOut && in_time => self.attempt(id),
                error => self.fail_unconnected(id, &error),
            },
            _ => {
                log::warn!("{} hung up before the handshake was done: it died, or is not ripstop", link.peer);
                self.fail(id, Ending::Lost);
            }
        }
    }

    fn give_up_shm(&mut self, id: LinkId) {
        self.links.live(id).dial().avoid_shm = true;
        self.attempt(id);
    }

    fn fail_unconnected(&mut self, id: LinkId, error: &io::Error) {
        use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        log::warn!("{} cannot reach {}: {error}", self.me.address, self.links.live(id).peer);
        let refused =
            matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof);
        self.fail(id, if refused { Ending::Refused } else { Ending::Unreachable });
    }

    /// The engine may be in the middle of a post, so it is told by the next poll.
    fn fail(&mut self, id: LinkId, ending: Ending) {
        self.drop_path(id);
        self.dials.back_off(self.links.live(id).peer);
        self.dials.failed.push((id, ending));
        self.schedule.hurry();
    }

    pub(super) fn report_failed_dials<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        if !self.dials.has_failures() {
            return false;
        }
        // The peer may have dialled us, sent something and closed. Its receives must get that first.
        self.accept_from(engine, Listener::Shm);
        self.accept_from(engine, Listener::Tcp);
        for (id, ending) in std::mem::take(&mut self.dials.failed) {
            if self.links.get(id).is_some() {
                self.conclude(engine, id, ending, Vec::new());
            }
        }
        true
    }

    pub(super) fn tend_dials<R: Reporter>(&mut self, engine: &mut Engine<R>, now: Instant) {
        for id in std::mem::take(&mut self.dials.pending) {
            let Some(Link { dial: Some(dial), path, .. }) = self.links.get(id) else { continue };
            self.dials.pending.push(id);
            let deadline = dial.started + self.settings.peer_timeout;
            // We may be the one that was away, while the connection was made.
            if let Path::Tcp(path) = path
                && now >= deadline
                && !path.has_connected()
            {
                path.resume();
            }
            match (dial.retry_at.take(), &*path) {
                (Some(time), _) if time > now => self.retry_at(id, time),
                (Some(_), Path::None) => self.attempt(id),
                (Some(_), path) => {
                    let token = Token::Link(id.index()).into();
                    match path.socket().map(|socket| self.poller.watch(socket, token, Interest::Read)) {
                        Some(Ok(())) => self.hear_acceptor(engine, id),
                        _ => self.retry_at(id, now + RETRY),
                    }
                }
                // Once connected there is no deadline: the peer may be stopped, and that is no fault.
                (None, Path::Tcp(path)) if !path.has_connected() => match now < deadline {
                    true => self.wake_at(deadline),
                    false => self.fail_unconnected(id, &ErrorKind::TimedOut.into()),
                },
                (None, _) => {}
            }
        }
    }
}
