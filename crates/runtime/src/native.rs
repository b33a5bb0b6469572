//! The calls that the Rust API needs, and libfabric's has no word for.

use ripstop_engine::{Options, PeerId, PostError, Reporter, Selector};

use crate::Endpoint;

impl<R: Reporter> Endpoint<R> {
    /// See [`Engine::receive_fitted`](ripstop_engine::Engine::receive_fitted).
    pub fn receive_fitted(&mut self, selector: Selector, options: Options) -> Result<(), PostError> {
        let posted = self.engine.receive_fitted(selector, options);
        self.after_receive(posted)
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

    /// Dials a peer unless it has a link, so that its absence or its end is noticed.
    pub fn watch(&mut self, peer: PeerId) {
        self.engine.connect(&mut self.network, peer);
        self.wake_sleepers(None);
    }
}
