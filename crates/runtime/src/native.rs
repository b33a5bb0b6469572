//! The calls that the Rust API needs, and libfabric's has no word for.

use std::net::SocketAddr;
use std::sync::Arc;

use ripstop_engine::{Label, Options, PeerId, PostError, Reporter, Selector};
use ripstop_memory::Gather;

use crate::{DirectBytes, Endpoint, NameSecret};

/// What has happened to an endpoint since it was opened. The fields are as in a [`View`](crate::view::View).
#[allow(missing_docs)]
pub struct Totals {
    pub sent: u64,
    pub received: u64,
    pub failed_operations: u64,
    pub failed_links: u64,
    pub resumptions: u64,
}

impl<R: Reporter> Endpoint<R> {
    /// See [`Engine::receive_fitted`](ripstop_engine::Engine::receive_fitted).
    pub fn receive_fitted(&mut self, selector: Selector, options: Options) -> Result<(), PostError> {
        let backlog = self.engine.backlog().len();
        let posted = self.engine.receive_fitted(selector, options);
        // A link that had a backlog already is left to the next poll, or each of many receives would copy
        // a turn's worth.
        if self.engine.backlog().len() > backlog {
            self.transmit();
        }
        self.wake_sleepers(None);
        posted
    }

    /// See [`Engine::room_for_transmits`](ripstop_engine::Engine::room_for_transmits).
    pub fn room_for_transmits(&self, peer: PeerId) -> usize {
        self.engine.room_for_transmits(peer)
    }

    /// See [`Engine::abort`](ripstop_engine::Engine::abort).
    pub fn abort(&mut self, context: u64) -> bool {
        let found = self.end_early(|engine| engine.abort(context));
        self.after_receive(found)
    }

    /// See [`Engine::discard_waiting`](ripstop_engine::Engine::discard_waiting).
    pub fn discard_waiting(&mut self, selector: Selector) {
        self.engine.discard_waiting(selector);
        self.after_receive(());
    }

    /// See [`Engine::hold_again`](ripstop_engine::Engine::hold_again).
    #[inline]
    pub fn hold_again(&mut self, peer: PeerId) {
        self.engine.hold_again(peer);
    }

    /// [`Endpoint::send`], but never to the successor of a peer whose end has yet to be reported.
    pub fn send_on_route(
        &mut self,
        peer: PeerId,
        label: Label,
        body: &Gather,
        options: Options,
    ) -> Result<(), PostError> {
        self.post_on_route(body.len(), options, |engine, sink| engine.send(sink, peer, label, body, options))
    }

    /// See [`Engine::has_open_accesses`](ripstop_engine::Engine::has_open_accesses).
    pub fn has_open_accesses(&self, peer: PeerId) -> bool {
        self.engine.has_open_accesses(peer)
    }

    /// The id of a peer's process, if the link or the dial to it is on shared memory and `/proc` shows it.
    pub fn local_process(&self, peer: PeerId) -> Option<u32> {
        self.network.local_process(self.engine.peers().route(peer)?)
    }

    /// The [fingerprint](ripstop_link::handshake::fingerprint) of an endpoint that has the same job key as this.
    pub fn fingerprint(&self, address: SocketAddr, secret: Option<NameSecret>) -> u64 {
        ripstop_link::handshake::fingerprint(address, secret, self.network.links.config().key.as_ref())
    }

    /// Whether it takes links on shared memory.
    pub fn shares_memory(&self) -> bool {
        self.network.paths.settings.transports.shm
    }

    /// What is added to this counts as traffic on shared memory.
    pub fn direct_bytes(&self) -> Arc<DirectBytes> {
        self.network.paths.summary.direct.clone()
    }

    /// Its counters.
    pub fn totals(&self) -> Totals {
        let traffic = self.network.traffic();
        Totals {
            sent: traffic.iter().map(|path| path.sent).sum(),
            received: traffic.iter().map(|path| path.received).sum(),
            failed_operations: self.engine.failures().count,
            failed_links: self.network.paths.history.failed_links,
            resumptions: self.network.links.resumptions(),
        }
    }

    /// Dials a peer unless it has a link, so that its absence or its end is noticed.
    pub fn watch(&mut self, peer: PeerId) {
        self.engine.connect(&mut self.network, peer);
        self.wake_sleepers(None);
    }
}
