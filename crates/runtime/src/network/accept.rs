//! Letting in the links that peers dial. Until its handshake is done, a connection is a pending accept.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Reporter};
use ripstop_os::poller::{EVENTS_MAX, Interest};
use ripstop_os::process::{Fd, is_shortage};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::handshake::{self, Enclosures, Identity, Next, Refusal};
use ripstop_transport::{shm, tcp};
use slotmap::SlotMap;

use super::dial::RETRY;
use super::ports::{self, Binding, Listeners};
use super::sockets::Token;
use super::{Event, Network, Path, Request, Role};

/// A dialer that takes too long is told to dial again, so a stopped peer loses nothing by these limits.
const HANDSHAKE_MAX: Duration = Duration::from_secs(5);
const PENDING_MAX: usize = 256;

/// A shortage is logged again only after this long without one.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(60);

slotmap::new_key_type! {
    pub(super) struct PendingId;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Listener {
    Shm,
    Tcp,
}

pub(super) struct Acceptor {
    /// Gone once the endpoint is closing.
    listeners: Option<Listeners>,
    pending: SlotMap<PendingId, PendingAccept>,
    /// Proven links whose welcome could not be sent yet, for too many descriptors in flight.
    pub unwelcomed: Vec<(Path, Identity)>,
    /// The listeners are out of the poller until the timer runs.
    paused: bool,
    last_shortage: Option<Instant>,
    /// Each undecided request holds a count of this, and there may be `backlog` of them.
    requests: Arc<()>,
    backlog: usize,
}

struct PendingAccept {
    socket: Fd,
    kind: Listener,
    greeter: Greeter,
    handshake: handshake::Acceptor,
    deadline: Instant,
    /// It is out of the poller until the timer runs.
    paused: bool,
}

impl Acceptor {
    pub(super) fn is_idle(&self) -> bool {
        self.unwelcomed.is_empty()
    }

    pub(super) fn new(listeners: Listeners) -> Self {
        let (pending, unwelcomed, paused, last_shortage, requests) = Default::default();
        let (listeners, backlog) = (Some(listeners), usize::MAX);
        Acceptor { listeners, pending, unwelcomed, paused, last_shortage, requests, backlog }
    }
}

impl Network {
    fn socket_of(&self, kind: Listener) -> Option<BorrowedFd<'_>> {
        let listeners = self.acceptor.listeners.as_ref()?;
        match kind {
            Listener::Shm => listeners.shm.as_ref().map(Fd::as_fd),
            Listener::Tcp => listeners.tcp_listens.then(|| listeners.tcp.as_fd()),
        }
    }

    pub(super) fn watch_listeners(&mut self) -> io::Result<()> {
        for kind in [Listener::Shm, Listener::Tcp] {
            if let Some(listener) = self.socket_of(kind) {
                self.poller.watch(listener, Token::Listener(kind).into(), Interest::Read)?;
            }
        }
        self.acceptor.paused = false;
        Ok(())
    }

    pub(crate) fn listen(&mut self, backlog: usize) -> io::Result<()> {
        self.acceptor.backlog = backlog;
        self.acceptor.listeners.as_mut().ok_or(io::ErrorKind::AddrNotAvailable)?.listen(&self.settings)?;
        self.watch_listeners()
    }

    pub(crate) fn rebind(&mut self, address: SocketAddr) -> io::Result<()> {
        if address != self.me.address {
            let binding = if self.role == Role::Passive {
                address.into()
            } else {
                Binding::new(address, self.me.address)
            };
            let listeners = ports::bind(binding, self.role, &self.settings)?;
            self.me.address = listeners.address;
            self.acceptor = Acceptor::new(listeners);
        }
        self.watch_listeners()
    }

    /// Leaves dials waiting in the kernel for a while.
    fn pause_listeners(&mut self) {
        [Listener::Shm, Listener::Tcp]
            .into_iter()
            .filter_map(|kind| self.socket_of(kind))
            .for_each(|fd| self.poller.forget(fd));
        self.acceptor.paused = true;
        self.wake_at(Instant::now() + RETRY);
    }

    pub(crate) fn stop_accepting(&mut self) {
        self.acceptor.listeners = None;
        self.acceptor.pending.clear();
        self.acceptor.unwelcomed.clear();
    }

    pub(super) fn note_shortage(&mut self, problem: &dyn std::fmt::Display) {
        let now = Instant::now();
        if self.acceptor.last_shortage.replace(now).is_none_or(|last| now - last > SHORTAGE_MEMORY) {
            log::error!("{} must make new links wait: {problem}", self.me.address);
        }
    }

    pub(super) fn accept_from<R: Reporter>(&mut self, engine: &mut Engine<R>, kind: Listener) {
        for _ in 0..EVENTS_MAX {
            let undecided = Arc::strong_count(&self.acceptor.requests) - 1;
            if undecided >= self.acceptor.backlog {
                return self.pause_listeners();
            }
            match self.socket_of(kind).map_or(Ok(None), greeter::accept) {
                Ok(Some(socket)) => self.add_pending(engine, socket, kind),
                Ok(None) => return,
                Err(error) => {
                    self.note_shortage(&error);
                    // Silent strangers must not hold the descriptors that real peers need.
                    self.expire_oldest_pending(|pending| {
                        !pending.paused && pending.deadline - HANDSHAKE_MAX + 10 * RETRY < Instant::now()
                    });
                    return self.pause_listeners();
                }
            }
        }
    }

    fn add_pending<R: Reporter>(&mut self, engine: &mut Engine<R>, socket: Fd, kind: Listener) {
        if kind == Listener::Shm && !ripstop_os::sys::is_same_user(&socket) {
            return;
        }
        if self.acceptor.pending.len() >= PENDING_MAX {
            self.expire_oldest_pending(|_| true);
        }
        let (greeter, handshake, deadline) =
            (Greeter::default(), handshake::Acceptor::default(), Instant::now() + HANDSHAKE_MAX);
        let id = self.acceptor.pending.insert(PendingAccept {
            socket,
            kind,
            greeter,
            handshake,
            deadline,
            paused: true,
        });
        self.hear_dialer(engine, id);
    }

    fn expire_oldest_pending(&mut self, eligible: impl Fn(&PendingAccept) -> bool) {
        let pending = self.acceptor.pending.iter().filter(|(_, pending)| eligible(pending));
        if let Some((oldest, _)) = pending.min_by_key(|(_, pending)| pending.deadline) {
            self.refuse(oldest, Refusal::Expired);
        }
    }

    /// Takes a dialer's greetings as far as they have come.
    pub(super) fn hear_dialer<R: Reporter>(&mut self, engine: &mut Engine<R>, id: PendingId) {
        let Some(pending) = self.acceptor.pending.get_mut(id) else { return };
        let key = self.settings.key.as_ref();
        match pending.greeter.receive(&pending.socket) {
            Ok(None) => {}
            Ok(Some(greeting)) => match pending.handshake.receive(&greeting, self.me, key) {
                // If this fails the dialer has hung up, which the next read finds.
                Ok(Next::Send(challenge)) => drop(greeter::send(&pending.socket, &challenge, &[])),
                Ok(Next::Open(_, Enclosures { note, .. }))
                    if note.is_some() != (self.role == Role::Passive) =>
                {
                    return self.refuse(id, Refusal::Role);
                }
                Ok(Next::Open(identity, enclosures)) => {
                    return self.open_link(engine, id, identity, enclosures);
                }
                Err(refusal) => return self.refuse(id, refusal),
            },
            Err(error) if is_shortage(&error) => return self.pause_pending(id, &error),
            Err(_) => return drop(self.acceptor.pending.remove(id)),
        }
        let deadline = pending.deadline;
        if std::mem::take(&mut pending.paused)
            && let Err(error) =
                self.poller.watch(&pending.socket, Token::PendingAccept(id).into(), Interest::Read)
        {
            return self.pause_pending(id, &error);
        }
        self.wake_at(deadline);
    }

    fn pause_pending(&mut self, id: PendingId, error: &io::Error) {
        let pending = &mut self.acceptor.pending[id];
        pending.paused = true;
        self.poller.forget(&pending.socket);
        self.note_shortage(error);
        // More accepts would take the very descriptors that this one waits for.
        self.pause_listeners();
    }

    fn refuse(&mut self, id: PendingId, refusal: Refusal) {
        let Some(PendingAccept { socket, .. }) = self.acceptor.pending.remove(id) else { return };
        let origin =
            rustix::net::getpeername(&socket).ok().flatten().and_then(|any| SocketAddr::try_from(any).ok());
        let origin = origin.map_or_else(|| "a local process".into(), |address| address.to_string());
        let level = if refusal == Refusal::Expired { log::Level::Warn } else { log::Level::Error };
        log::log!(level, "{} refused {origin}: {refusal}", self.me.address);
        let _ = greeter::send(&socket, &refusal.to_bytes(&Enclosures::default()), &[]);
    }

    fn open_link<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        id: PendingId,
        identity: Identity,
        enclosures: Enclosures,
    ) {
        let Some(PendingAccept { socket, kind, greeter, .. }) = self.acceptor.pending.remove(id) else {
            return;
        };
        self.poller.forget(&socket);
        let path = match kind {
            Listener::Tcp => {
                Path::Tcp(tcp::Path::accept(socket, identity.address, self.settings.peer_timeout))
            }
            Listener::Shm => match shm::Path::accept(socket, &greeter.descriptors) {
                Ok(link) => Path::Shm(link),
                Err((socket, error)) => {
                    log::error!(
                        "{} cannot map the shared memory of {}: {error}",
                        self.me.address,
                        identity.address
                    );
                    return drop(greeter::send(
                        &socket,
                        &Refusal::Path.to_bytes(&Enclosures::default()),
                        &[],
                    ));
                }
            },
        };
        drop(greeter);
        let Enclosures { note, offer } = enclosures;
        let Some(note) = note else { return self.welcome(engine, path, identity, offer) };
        let (path, local, _place) = (Some(Box::new(path)), self.me.address, self.acceptor.requests.clone());
        self.tell(Event::Request(Request { path, identity, local, note, offer, reply: Vec::new(), _place }));
    }

    pub(super) fn tend_acceptor<R: Reporter>(&mut self, engine: &mut Engine<R>, now: Instant) {
        if self.acceptor.paused && self.watch_listeners().is_err() {
            self.pause_listeners();
        }
        for (path, identity) in std::mem::take(&mut self.acceptor.unwelcomed) {
            self.welcome(engine, path, identity, None);
        }
        for id in self.acceptor.pending.keys().collect::<Vec<_>>() {
            // We may be the one that was stopped, so an overdue socket is read before it is refused.
            self.hear_dialer(engine, id);
            if self.acceptor.pending.get(id).is_some_and(|pending| pending.deadline <= now && !pending.paused)
            {
                self.refuse(id, Refusal::Expired);
            }
        }
    }
}
