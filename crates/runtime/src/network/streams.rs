//! TCP paths as plain streams of bytes, for stock peers.

use std::net::SocketAddr;

use ripstop_engine::Unreadable;
use ripstop_link::handshake::{Admission, Identity, Introduction, Session, Terms};
use ripstop_link::{Fault, PathId};
use ripstop_memory::{Span, SpanMut};
use ripstop_stock::{Sockets, Streams, Unread};
use ripstop_transport::tcp;
use rustix::io::Errno;

use super::paths::{Channel, Paths};
use super::remote::Remote;

impl Paths {
    fn stream(&mut self, id: PathId) -> &mut Remote {
        self.table.remote(id).expect("a stream is a TCP path")
    }

    /// Nothing resumes such a connection, so an idle one gets the whole timeout.
    fn whole_patience(&self) -> tcp::Patience {
        tcp::Patience { timeout: self.settings.peer_timeout, idle: self.settings.peer_timeout }
    }
}

impl Streams for Paths {
    fn write(&mut self, id: PathId, head: &[u8], payload: Span<'_>) -> bool {
        let remote = self.stream(id);
        let sent = remote.tcp.write(head, payload);
        remote.wants_room |= !sent;
        self.summary.stock.sent.add(if sent { payload.len() } else { 0 });
        self.flush_later(id);
        sent
    }

    fn write_some(&mut self, id: PathId, bytes: Span<'_>) -> Result<usize, Unreadable> {
        self.flush_later(id);
        let remote = self.stream(id);
        let taken = remote.tcp.write_some(bytes)?;
        remote.wants_room |= taken == 0;
        self.summary.stock.sent.add(taken);
        Ok(taken)
    }

    fn end_stream(&mut self, id: PathId) {
        self.stream(id).tcp.end_stream();
    }

    fn read_some(&mut self, id: PathId, place: SpanMut<'_>, rest: &mut [u8]) -> Result<usize, Unread> {
        match self.stream(id).tcp.read(place, rest) {
            Ok(0) => Ok(0),
            Ok(len) => {
                self.note_delivery(id);
                self.remotes.keep_warm();
                Ok(len)
            }
            Err(error) if Errno::from_io_error(&error) == Some(Errno::FAULT) => Err(Unread::Unwritable),
            Err(error) => Err(Unread::Ended(self.fault_of_read(id, error))),
        }
    }

    fn count_payload(&mut self, bytes: usize) {
        self.summary.stock.received.add(bytes);
    }
}

impl Sockets for Paths {
    fn connect(&mut self, id: PathId, peer: SocketAddr) -> Result<(), Fault> {
        let source = self.networks.own_toward(peer.ip());
        let tcp =
            tcp::Path::dial(peer, source, self.whole_patience()).map_err(|error| self.fault_of(&error))?;
        self.add_dial(id, Channel::Remote(Remote::new(tcp, None, true)));
        Ok(())
    }

    fn source(&mut self, id: PathId) -> Option<SocketAddr> {
        let socket = self.table.live(id).channel.socket(&self.locals);
        let mut address = SocketAddr::try_from(rustix::net::getpeername(socket).ok()??).ok()?;
        address.set_ip(address.ip().to_canonical());
        Some(address)
    }

    fn read_dial(&mut self, id: PathId, place: &mut [u8]) -> usize {
        rustix::io::read(self.table.live(id).channel.socket(&self.locals), place).unwrap_or(0)
    }

    fn adopt(&mut self, id: PathId, peer: SocketAddr) {
        let (patience, entry) = (self.whole_patience(), self.table.live(id));
        let Channel::Arrived(socket, _) = std::mem::replace(&mut entry.channel, Channel::Local(0)) else {
            unreachable!("a dial is adopted once")
        };
        entry.channel = Channel::Remote(Remote::new(tcp::Path::accept(socket, peer, patience), None, false));
    }

    fn begin(&mut self, id: PathId, peer: SocketAddr) {
        self.stream(id).started = true;
        self.remotes.count += 1;
        log::debug!("{} has a link to {peer}, which runs stock libfabric", self.me.address);
        self.summary.note_peer(&self.summary.stock, peer);
    }

    fn set_paused(&mut self, id: PathId, paused: bool) {
        self.stream(id).paused = paused;
        self.watch_again(id);
    }

    fn request(&mut self, id: PathId, peer: SocketAddr, note: Vec<u8>) {
        let mut terms = Terms::default();
        terms.note = Some(note);
        let identity = Identity { address: peer, context: 0, incarnation: 1 };
        self.tell_request(
            id,
            Box::new(Admission { hello: Introduction { identity, terms }, session: Session::default() }),
            true,
        );
    }
}
