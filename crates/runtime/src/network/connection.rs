//! Connections, and the news of links that an endpoint gives to its owner.
//!
//! A connection is an ordinary link whose greetings carry a note. A passive endpoint does the handshake up
//! to the welcome, and then hands the path, as a [`Request`], to an endpoint that has no other.

use std::net::SocketAddr;
use std::sync::Arc;

use ripstop_engine::{Cause, Ending, Engine, NameSecret, Reporter};
use ripstop_link::handshake::{Admission, Identity};
use ripstop_link::{Notice, Origin, PathId, Reason, Role, Stage};
use ripstop_transport::greeter;

use super::Network;
use super::paths::{Channel, Entry, Paths};

/// News for an endpoint's owner.
pub enum Event {
    /// A passive endpoint has been dialled.
    Request(Request),
    /// A handshake is done.
    Linked {
        /// With whom.
        peer: SocketAddr,
        /// What the peer said on accepting our connection.
        note: Vec<u8>,
    },
    /// The last link to a peer has ended, or a dial has failed.
    Ended {
        /// Whose.
        peer: SocketAddr,
        /// How.
        ending: Ending,
        /// What the peer said on rejecting our connection.
        note: Vec<u8>,
    },
}

/// Is told of events from within the endpoint's calls.
pub type Observer = Box<dyn FnMut(Event) + Send>;

/// A peer that has proved itself and waits for a connection. Dropping the request rejects it.
pub struct Request {
    /// Gone once the request is accepted.
    path: Option<Box<Entry>>,
    admission: Box<Admission>,
    /// The peer runs stock libfabric, and `admission` has only its address and its note.
    is_stock: bool,
    passive: Identity,
    reply: Vec<u8>,
    /// Its place in the passive endpoint's backlog.
    _place: Arc<()>,
}

impl Request {
    /// Who asks.
    pub fn peer(&self) -> SocketAddr {
        self.admission.hello.identity.address
    }

    /// What the peer said.
    pub fn note(&self) -> &[u8] {
        self.admission.hello.terms.note.as_deref().unwrap_or_default()
    }

    /// Says no, with a note of up to [`NOTE_MAX`](crate::NOTE_MAX) bytes.
    pub fn reject(mut self, note: &[u8]) {
        self.reply = note.to_vec();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(Channel::Arrived(socket, _)) = self.path.as_ref().map(|path| &path.channel) {
            let refusal = match self.is_stock {
                true => super::stock::rejection(&self.reply),
                false => self.admission.session.rejection(self.passive, std::mem::take(&mut self.reply)),
            };
            let _ = greeter::send(socket, &refusal, &[]);
        }
    }
}

/// How far a connected endpoint has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    Unused,
    Pending,
    Open,
    Over,
}

impl Paths {
    pub(super) fn take_notice(&mut self, notice: Notice) {
        match notice {
            Notice::Request { path, admission } => self.tell_request(path, admission, false),
            Notice::Inspection { path, admission } => {
                if let (Channel::Arrived(socket, _), true) = (self.take(path).channel, self.settings.top) {
                    crate::view::server::answer_peer(socket, admission, self.me);
                }
            }
            Notice::Linked { peer, note } => {
                if self.phase == Phase::Pending {
                    self.phase = Phase::Open;
                }
                self.tell(Event::Linked { peer, note });
            }
            Notice::Ended { peer, reason, last } => {
                let ending = reason.ending();
                if ending != Ending::Goodbye {
                    self.history.note_failure(peer);
                }
                if self.role == Role::Connected {
                    self.phase = Phase::Over;
                }
                if last {
                    let note = if let Reason::Rejected(note) = reason { note } else { Vec::new() };
                    self.tell(Event::Ended { peer, ending, note });
                }
            }
        }
    }

    pub(super) fn tell_request(&mut self, path: PathId, admission: Box<Admission>, is_stock: bool) {
        let (path, _place) = (Some(self.take(path)), self.requests.clone());
        self.tell(Event::Request(Request {
            path,
            admission,
            is_stock,
            passive: self.me,
            reply: Vec::new(),
            _place,
        }));
    }

    fn tell(&mut self, event: Event) {
        if let Some(observer) = &mut self.observer {
            observer(event);
        }
    }
}

impl Network {
    /// What our hello or our welcome will say, and the secret that a hello will prove.
    pub(crate) fn begin_connection(&mut self, note: &[u8], secret: Option<NameSecret>) {
        self.partner_secret = secret;
        (self.paths.phase, self.links.config_mut().note) = (Phase::Pending, Some(note.to_vec()));
    }

    pub(crate) fn accept_request<R: Reporter>(&mut self, engine: &mut Engine<R>, mut request: Request) {
        self.close_listeners();
        self.rename(request.passive.address);
        let (id, entry) = (self.links.new_path(), request.path.take().expect("a request is accepted once"));
        let origin = if let Channel::Arrived(_, origin) = entry.channel { origin } else { Origin::Local };
        self.paths.table.insert(Entry { id, ..*entry });
        self.paths.watch(id);
        match request.is_stock {
            true => self.accept_stock(engine, id, request.peer()),
            false => {
                let session = std::mem::take(&mut request.admission.session);
                let admission = Box::new(Admission { hello: request.admission.hello.clone(), session });
                self.links.admit(engine, &mut self.paths, id, origin, admission)
            }
        }
        if self.links.is_empty() && self.paths.phase == Phase::Pending {
            self.paths.phase = Phase::Over;
            engine.fail_receives(Cause::Refused);
            self.paths.tell(Event::Ended { peer: request.peer(), ending: Ending::Refused, note: Vec::new() });
        }
        self.flush();
    }

    /// Says goodbye, and leaves it to the peer to hang up. A dial just ends.
    pub(crate) fn shut_down<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.paths.phase = Phase::Over;
        self.shut_down_stock(engine);
        let Some((id, _, stage)) = self.links.list().next() else { return };
        match self.links.first_path(id).filter(|_| matches!(stage, Stage::Open | Stage::Resuming)) {
            Some(path) => self.paths.shut_down(path),
            None => self.links.cancel(engine, &mut self.paths, id),
        }
    }
}
