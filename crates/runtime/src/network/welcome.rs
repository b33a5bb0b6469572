//! Making a link of a dial that has proved itself, in place of any that it outdates.

use std::os::fd::AsFd;
use std::time::Instant;

use ripstop_engine::{Engine, Reporter};
use ripstop_os::poller::{Interest, has_hung_up};
use ripstop_os::process::is_shortage;
use ripstop_transport::handshake::{self, Enclosures, Identity, Refusal};
use ripstop_transport::packet::PacketPath;
use ripstop_transport::{Closed, greeter};

use super::dial::RETRY;
use super::sockets::Token;
use super::{Link, Network, Path};

impl Network {
    pub(super) fn welcome<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        mut path: Path,
        identity: Identity,
        offer: Option<Vec<u8>>,
    ) {
        let remote = matches!(path, Path::Tcp(_));
        let packet_path = remote.then(|| self.answer_offer(identity.address, offer.as_deref())).flatten();
        if remote
            && packet_path.is_none()
            && (!self.settings.transports.tcp || offer.as_deref().is_some_and(PacketPath::is_required))
        {
            log::error!("{} refused {}: {}", self.me.address, identity.address, Refusal::Path);
            let refusal = Refusal::Path.to_bytes(&Enclosures::default());
            return drop(path.socket().map(|socket| greeter::send(socket, &refusal, &[])));
        }
        let enclosures = Enclosures {
            note: self.note.clone(),
            offer: packet_path.as_ref().map(|packet_path| packet_path.offer()),
        };
        let welcome = handshake::Acceptor::welcome(self.me, &enclosures);
        match (&mut path, &self.segment) {
            (Path::Tcp(link), _) => link.greet(&welcome),
            // A dialer that has gone may still have left messages, so other errors do not stop us.
            (Path::Shm(link), Some(segment)) => match greeter::send(&*link, &welcome, &[segment.as_fd()]) {
                Err(error) if is_shortage(&error) && !has_hung_up(&*link) => {
                    log::warn!("{} must wait to welcome {}: {error}", self.me.address, identity.address);
                    self.acceptor.unwelcomed.push((path, identity));
                    return self.wake_at(Instant::now() + RETRY);
                }
                _ => {}
            },
            _ => return,
        }

        // The word of a dialer that has already gone is old news, and displaces nothing.
        let current = identity.address != self.me.address && !path.socket().is_some_and(has_hung_up);
        if current {
            self.end_superseded(engine, identity);
        }
        let id = engine.accept(identity.address, current && identity.address < self.me.address);
        let link = self.links.insert(id, identity.address, path);
        (link.accepted, link.incarnation, link.packet_path) = (true, identity.incarnation, packet_path);
        if let Path::Tcp(_) = link.path {
            self.remotes.wrote(link);
        }
        let watched = link
            .path
            .socket()
            .map(|fd| self.poller.watch(fd, Token::Link(id.index()).into(), Interest::Read));
        self.start_packet_path(id, false);
        self.established(id, None);
        match watched {
            Some(Err(error)) => {
                self.note_shortage(&error);
                self.end(engine, id, Closed::Lost);
            }
            _ => self.on_socket(engine, id),
        }
    }

    /// A new dial proves the end of any link to an earlier holder of the address, and of one that this
    /// holder dialled before, even if that end has not reached us.
    fn end_superseded<R: Reporter>(&mut self, engine: &mut Engine<R>, identity: Identity) {
        for id in engine.peers().links(identity.address).to_vec() {
            // Reading one link polls the carrier, which may end another.
            let Some(&mut Link { dial: None, accepted, incarnation, .. }) = self.links.get(id) else {
                continue;
            };
            if accepted || incarnation != identity.incarnation {
                self.drain_remote(engine, id);
                if self.links.get(id).is_some() {
                    self.on_socket(engine, id);
                }
                if self.links.get(id).is_some() {
                    self.end(engine, id, Closed::Lost);
                }
            }
        }
    }
}
