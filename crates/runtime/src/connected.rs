//! The calls of passive and connected endpoints.

use std::io;
use std::net::SocketAddr;

use ripstop_engine::{Engine, PeerId, PostError, Reporter};

use crate::network::Phase;
use crate::{Endpoint, NOTE_MAX, NameSecret, Request};

impl<R: Reporter> Endpoint<R> {
    /// Has a passive endpoint take dials. They wait while `backlog` of its requests are undecided.
    pub fn listen(&mut self, backlog: usize) -> io::Result<()> {
        self.network.listen(backlog)
    }

    /// Asks a passive endpoint for a connection. An [`Event`](crate::Event) gives the answer.
    pub fn connect(
        &mut self,
        address: SocketAddr,
        secret: Option<NameSecret>,
        note: &[u8],
    ) -> Result<(), PostError> {
        let peer = self.begin_connection(address, secret, note)?;
        self.engine.connect(&mut self.network, peer);
        self.network.flush();
        self.wake_sleepers(None);
        Ok(())
    }

    /// Takes a request, and with it the passive endpoint's address.
    pub fn accept(&mut self, request: Request, note: &[u8]) -> Result<(), PostError> {
        self.begin_connection(request.peer(), None, note)?;
        self.network.accept_request(&mut self.engine, request);
        self.wake_sleepers(None);
        Ok(())
    }

    fn begin_connection(
        &mut self,
        address: SocketAddr,
        secret: Option<NameSecret>,
        note: &[u8],
    ) -> Result<PeerId, PostError> {
        if self.network.paths.phase != Phase::Unused {
            return Err(PostError::Invalid("an endpoint has one connection in its life"));
        }
        if note.len() > NOTE_MAX {
            return Err(PostError::Invalid("the connection data is too long"));
        }
        self.network.begin_connection(note, secret);
        let peer = self.hold_peer(address);
        Ok(*self.partner.insert(peer))
    }

    /// The peer of a connection that is open.
    #[inline]
    pub fn partner(&self) -> Option<PeerId> {
        self.partner.filter(|_| self.network.paths.phase == Phase::Open)
    }

    /// The address of the peer, from the moment that there is one.
    pub fn partner_address(&self) -> Option<SocketAddr> {
        self.engine.peers().address(self.partner?)
    }

    /// Cancels every operation and ends the connection. What was reported as sent still arrives.
    pub fn shut_down(&mut self) {
        self.end_early(Engine::cancel_all);
        self.deliver_injects();
        self.network.close_engine(&mut self.engine);
        self.linger(|this| this.engine.backlog().len() as u64);
        self.network.shut_down(&mut self.engine);
        self.wake_sleepers(None);
    }
}
