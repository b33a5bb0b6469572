//! Letting in the links that peers dial. Until its handshake is done, a connection is only a visitor.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Reporter};
use ripstop_os::poller::{EVENTS_MAX, Interest};
use ripstop_os::process::{Fd, is_shortage};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::handshake::{Acceptor, Enclosures, Identity, Next, Refusal};
use ripstop_transport::{shm, tcp};
use slotmap::SlotMap;

use super::dial::RETRY;
use super::ports::{self, Binding, Listeners};
use super::sockets::Token;
use super::{Event, Network, Path, Request, Role};

/// A visitor that overstays is told to dial again, so a stopped peer loses nothing by these limits.
const VISIT_MAX: Duration = Duration::from_secs(5);
const VISITORS_MAX: usize = 256;

/// A shortage is logged again only after this long without one.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(60);

slotmap::new_key_type! {
    pub(super) struct VisitorId;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Door {
    Shm,
    Tcp,
}

pub(super) struct Reception {
    /// Gone once the endpoint is closing.
    listeners: Option<Listeners>,
    visitors: SlotMap<VisitorId, Visitor>,
    /// Proven links whose welcome could not be sent yet, for too many descriptors in flight.
    pub unwelcomed: Vec<(Path, Identity)>,
    /// The listeners are out of the poller until the timer runs.
    paused: bool,
    last_shortage: Option<Instant>,
    /// Each undecided request holds a count of this, and there may be `backlog` of them.
    requests: Arc<()>,
    backlog: usize,
}

struct Visitor {
    socket: Fd,
    door: Door,
    greeter: Greeter,
    acceptor: Acceptor,
    deadline: Instant,
    /// It is out of the poller until the timer runs.
    paused: bool,
}

impl Reception {
    pub(super) fn is_idle(&self) -> bool {
        self.unwelcomed.is_empty()
    }

    pub(super) fn new(listeners: Listeners) -> Self {
        let (visitors, unwelcomed, paused, last_shortage, requests) = Default::default();
        let (listeners, backlog) = (Some(listeners), usize::MAX);
        Reception { listeners, visitors, unwelcomed, paused, last_shortage, requests, backlog }
    }
}

impl Network {
    fn listener(&self, door: Door) -> Option<BorrowedFd<'_>> {
        let listeners = self.reception.listeners.as_ref()?;
        match door {
            Door::Shm => listeners.shm.as_ref().map(Fd::as_fd),
            Door::Tcp => listeners.tcp_listens.then(|| listeners.tcp.as_fd()),
        }
    }

    pub(super) fn open_doors(&mut self) -> io::Result<()> {
        for door in [Door::Shm, Door::Tcp] {
            if let Some(listener) = self.listener(door) {
                self.poller.watch(listener, Token::Door(door).into(), Interest::Read)?;
            }
        }
        self.reception.paused = false;
        Ok(())
    }

    pub(crate) fn listen(&mut self, backlog: usize) -> io::Result<()> {
        self.reception.backlog = backlog;
        self.reception.listeners.as_mut().ok_or(io::ErrorKind::AddrNotAvailable)?.listen(&self.settings)?;
        self.open_doors()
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
            self.reception = Reception::new(listeners);
        }
        self.open_doors()
    }

    /// Leaves dials waiting in the kernel for a while.
    fn pause_doors(&mut self) {
        [Door::Shm, Door::Tcp]
            .into_iter()
            .filter_map(|door| self.listener(door))
            .for_each(|fd| self.poller.forget(fd));
        self.reception.paused = true;
        self.wake_at(Instant::now() + RETRY);
    }

    pub(crate) fn stop_accepting(&mut self) {
        self.reception.listeners = None;
        self.reception.visitors.clear();
        self.reception.unwelcomed.clear();
    }

    pub(super) fn note_shortage(&mut self, problem: &dyn std::fmt::Display) {
        let now = Instant::now();
        if self.reception.last_shortage.replace(now).is_none_or(|last| now - last > SHORTAGE_MEMORY) {
            log::error!("{} must make new links wait: {problem}", self.me.address);
        }
    }

    pub(super) fn answer_door<R: Reporter>(&mut self, engine: &mut Engine<R>, door: Door) {
        for _ in 0..EVENTS_MAX {
            let undecided = Arc::strong_count(&self.reception.requests) - 1;
            if undecided >= self.reception.backlog {
                return self.pause_doors();
            }
            match self.listener(door).map_or(Ok(None), greeter::accept) {
                Ok(Some(socket)) => self.add_visitor(engine, socket, door),
                Ok(None) => return,
                Err(error) => {
                    self.note_shortage(&error);
                    // Silent strangers must not hold the descriptors that real peers need.
                    self.expire_oldest_visitor(|visitor| {
                        !visitor.paused && visitor.deadline - VISIT_MAX + 10 * RETRY < Instant::now()
                    });
                    return self.pause_doors();
                }
            }
        }
    }

    fn add_visitor<R: Reporter>(&mut self, engine: &mut Engine<R>, socket: Fd, door: Door) {
        if door == Door::Shm && !ripstop_os::sys::is_same_user(&socket) {
            return;
        }
        if self.reception.visitors.len() >= VISITORS_MAX {
            self.expire_oldest_visitor(|_| true);
        }
        let (greeter, acceptor, deadline) =
            (Greeter::default(), Acceptor::default(), Instant::now() + VISIT_MAX);
        let id = self.reception.visitors.insert(Visitor {
            socket,
            door,
            greeter,
            acceptor,
            deadline,
            paused: true,
        });
        self.hear_visitor(engine, id);
    }

    fn expire_oldest_visitor(&mut self, eligible: impl Fn(&Visitor) -> bool) {
        let visitors = self.reception.visitors.iter().filter(|(_, visitor)| eligible(visitor));
        if let Some((oldest, _)) = visitors.min_by_key(|(_, visitor)| visitor.deadline) {
            self.refuse(oldest, Refusal::Expired);
        }
    }

    /// Takes a visitor's greetings as far as they have come.
    pub(super) fn hear_visitor<R: Reporter>(&mut self, engine: &mut Engine<R>, id: VisitorId) {
        let Some(visitor) = self.reception.visitors.get_mut(id) else { return };
        let key = self.settings.key.as_ref();
        match visitor.greeter.receive(&visitor.socket) {
            Ok(None) => {}
            Ok(Some(greeting)) => match visitor.acceptor.receive(&greeting, self.me, key) {
                // If this fails the visitor has hung up, which the next read finds.
                Ok(Next::Send(challenge)) => drop(greeter::send(&visitor.socket, &challenge, &[])),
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
            Err(error) if is_shortage(&error) => return self.pause_visitor(id, &error),
            Err(_) => return drop(self.reception.visitors.remove(id)),
        }
        let deadline = visitor.deadline;
        if std::mem::take(&mut visitor.paused)
            && let Err(error) = self.poller.watch(&visitor.socket, Token::Visitor(id).into(), Interest::Read)
        {
            return self.pause_visitor(id, &error);
        }
        self.wake_at(deadline);
    }

    fn pause_visitor(&mut self, id: VisitorId, error: &io::Error) {
        let visitor = &mut self.reception.visitors[id];
        visitor.paused = true;
        self.poller.forget(&visitor.socket);
        self.note_shortage(error);
        // More visitors would take the very descriptors that this one waits for.
        self.pause_doors();
    }

    fn refuse(&mut self, id: VisitorId, refusal: Refusal) {
        let Some(Visitor { socket, .. }) = self.reception.visitors.remove(id) else { return };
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
        id: VisitorId,
        identity: Identity,
        enclosures: Enclosures,
    ) {
        let Some(Visitor { socket, door, greeter, .. }) = self.reception.visitors.remove(id) else { return };
        self.poller.forget(&socket);
        let path = match door {
            Door::Tcp => Path::Tcp(tcp::Link::accept(socket, identity.address, self.settings.peer_timeout)),
            Door::Shm => match shm::Link::accept(socket, &greeter.descriptors) {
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
        let (path, local, _place) = (Some(Box::new(path)), self.me.address, self.reception.requests.clone());
        self.tell(Event::Request(Request { path, identity, local, note, offer, reply: Vec::new(), _place }));
    }

    pub(super) fn tend_reception<R: Reporter>(&mut self, engine: &mut Engine<R>, now: Instant) {
        if self.reception.paused && self.open_doors().is_err() {
            self.pause_doors();
        }
        for (path, identity) in std::mem::take(&mut self.reception.unwelcomed) {
            self.welcome(engine, path, identity, None);
        }
        for id in self.reception.visitors.keys().collect::<Vec<_>>() {
            // We may be the one that was stopped, so an overdue visitor gets a hearing first.
            self.hear_visitor(engine, id);
            if self
                .reception
                .visitors
                .get(id)
                .is_some_and(|visitor| visitor.deadline <= now && !visitor.paused)
            {
                self.refuse(id, Refusal::Expired);
            }
        }
    }
}
