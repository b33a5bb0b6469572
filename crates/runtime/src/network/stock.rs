//! Driving the links to peers that run stock libfabric. `no_stock.rs` takes its place in a build without them.

use std::net::SocketAddr;

use ripstop_engine::{Engine, Header, Lane, LinkId, Reporter, Unreadable};
use ripstop_link::PathId;
use ripstop_memory::Span;
use ripstop_os::process::with_stack;
use ripstop_stock::Context;
pub(super) use ripstop_stock::{Connections as Stock, rejection};

use super::Network;
use super::paths::Paths;

impl Network {
    pub(crate) fn take_stock_peers(&mut self) {
        self.stock.enable(&mut self.links, self.paths.settings.receive_budget);
    }

    pub(crate) fn takes_stock_peers(&self) -> bool {
        self.stock.is_enabled()
    }

    /// What the engine writes may be what a connection was waiting for, and no socket would tell of that.
    fn with_stock<T>(
        &mut self,
        work: impl FnOnce(&mut Stock, &mut Paths, &mut ripstop_link::Links) -> T,
    ) -> T {
        let outcome = with_stack(|| work(&mut self.stock, &mut self.paths, &mut self.links));
        if self.stock.has_work(&self.links) {
            self.hurry();
        }
        outcome
    }

    fn in_context<R: Reporter, T>(
        &mut self,
        engine: &mut Engine<R>,
        work: impl FnOnce(&mut Stock, &mut Context<'_, R, Paths>) -> T,
    ) -> T {
        self.with_stock(|stock, driver, links| work(stock, &mut Context { engine, links, driver }))
    }

    #[inline(never)]
    pub(super) fn send_stock(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.with_stock(|stock, paths, _| stock.send(paths, id, header, payload))
    }

    #[inline(never)]
    pub(super) fn push_stock(
        &mut self,
        id: LinkId,
        lane: Lane,
        bytes: Span<'_>,
    ) -> Result<usize, Unreadable> {
        self.with_stock(|stock, paths, _| stock.push(paths, id, lane, bytes))
    }

    #[inline(never)]
    pub(super) fn on_stock_socket<R: Reporter>(&mut self, engine: &mut Engine<R>, path: PathId) -> bool {
        self.in_context(engine, |stock, cx| stock.on_ready(cx, path))
    }

    #[inline(never)]
    pub(super) fn work_for_stock<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.in_context(engine, |stock, cx| stock.work(cx));
    }

    pub(super) fn time_stock<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.in_context(engine, |stock, cx| stock.on_timer(cx));
    }

    pub(super) fn accept_stock<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        path: PathId,
        peer: SocketAddr,
    ) {
        self.in_context(engine, |stock, cx| stock.accept(cx, path, peer));
    }

    pub(super) fn shut_down_stock<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.in_context(engine, |stock, cx| stock.shut_down(cx));
    }
}
