//! What an endpoint is for, and the news of links that it gives to its owner.
//!
//! A connection is an ordinary link whose greetings carry a note. A passive endpoint does the handshake up
//! to the welcome, and then hands the link, as a [`Request`], to an endpoint that has no other.

use std::net::SocketAddr;
use std::sync::Arc;

use ripstop_engine::{Cause, Ending, Engine, LinkId, Reporter};
use ripstop_transport::greeter;
use ripstop_transport::handshake::{Enclosures, Identity, Refusal};
use ripstop_transport::packet::PacketPath;

use super::{Link, Network, Path};

/// Whom an endpoint talks to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Any number of peers. It takes links from the start.
    Unconnected,
    /// Nobody. Once it listens, it turns dials into requests.
    Passive,
    /// The one peer that it connects to, or whose request it accepts.
    Connected,
}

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
    pub(super) path: Option<Box<Path>>,
    pub(super) identity: Identity,
    pub(super) local: SocketAddr,
    pub(super) note: Vec<u8>,
    pub(super) offer: Option<Vec<u8>>,
    pub(super) reply: Vec<u8>,
    /// Its place in the passive endpoint's backlog.
    pub(super) _place: Arc<()>,
}

impl Request {
    /// Who asks.
    pub fn peer(&self) -> SocketAddr {
        self.identity.address
    }

    /// What the peer said.
    pub fn note(&self) -> &[u8] {
        &self.note
    }

    /// Says no, with a note of up to [`NOTE_MAX`](crate::NOTE_MAX) bytes.
    pub fn reject(mut self, note: &[u8]) {
        self.reply = note.to_vec();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Some(socket) = self.path.as_ref().and_then(|path| path.socket()) {
            let enclosures = Enclosures { note: Some(std::mem::take(&mut self.reply)), offer: None };
            let _ = greeter::send(socket, &Refusal::Rejected.to_bytes(&enclosures), &[]);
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

impl Network {
    pub(super) fn tell(&mut self, event: Event) {
        if let Some(observer) = &mut self.observer {
            observer(event);
        }
    }

    /// What our hello or our welcome will say.
    pub(crate) fn begin_connection(&mut self, note: &[u8]) {
        (self.phase, self.note) = (Phase::Pending, Some(note.to_vec()));
    }

    pub(crate) fn accept_request<R: Reporter>(&mut self, engine: &mut Engine<R>, mut request: Request) {
        self.stop_accepting();
        self.me.address = request.local;
        let path = request.path.take().expect("a request is accepted once");
        self.welcome(engine, *path, request.identity, request.offer.take());
        if self.links.iter().next().is_none() && self.acceptor.is_idle() && self.phase == Phase::Pending {
            self.phase = Phase::Over;
            engine.fail_receives(Cause::Refused);
            self.tell(Event::Ended { peer: request.peer(), ending: Ending::Refused, note: Vec::new() });
        }
        self.flush();
    }

    /// Tells the engine and the owner that a link is over.
    pub(super) fn conclude<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        id: LinkId,
        ending: Ending,
        note: Vec<u8>,
    ) {
        let peer = self.links.live(id).peer;
        if ending != Ending::Goodbye {
            self.history.note_failure(peer);
        }
        self.remove(id);
        engine.handle_ending(id, ending);
        if self.role == Role::Connected {
            self.phase = Phase::Over;
            engine.fail_receives(if ending == Ending::Goodbye { Cause::Cancelled } else { ending.cause() });
        }
        if engine.peers().links(peer).is_empty() {
            self.tell(Event::Ended { peer, ending, note });
        }
    }

    /// Says goodbye, and leaves it to the peer to hang up. A dial just ends.
    pub(crate) fn shut_down<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.phase = Phase::Over;
        let Some(&mut Link { id, .. }) = self.links.iter().next() else { return };
        self.with_packet_path(id, PacketPath::relay_owed);
        let link = self.links.live(id);
        match &mut link.path {
            Path::Shm(path) if link.dial.is_none() => path.shut_down(),
            Path::Tcp(path) if link.dial.is_none() => path.shut_down(),
            _ => self.conclude(engine, id, Ending::Goodbye, Vec::new()),
        }
    }
}
