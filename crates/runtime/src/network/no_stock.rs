//! Takes the place of `stock.rs` in a build that leaves stock peers out. No link or path is ever theirs.

use std::net::SocketAddr;

use ripstop_engine::{Debt, Engine, Header, Lane, LinkId, Unreadable};
use ripstop_link::{Links, PathId, Stage};
use ripstop_memory::Span;

use super::Network;
use super::paths::Paths;

pub(super) struct Stock;

impl Stock {
    pub(super) fn new(_: &mut Links) -> Self {
        Stock
    }

    pub(super) fn has(&self, _: LinkId) -> bool {
        false
    }

    pub(super) fn has_path(&self, _: PathId) -> bool {
        false
    }

    pub(super) fn has_work(&self, _: &Links) -> bool {
        false
    }

    pub(super) fn path(&self, _: LinkId) -> Option<PathId> {
        None
    }

    pub(super) fn list(&self) -> impl Iterator<Item = (LinkId, SocketAddr, Stage)> {
        std::iter::empty()
    }

    pub(super) fn debt(&self, _: &mut Paths) -> u64 {
        0
    }

    pub(super) fn owe(&mut self, _: &mut Paths, _: LinkId, _: Debt) {}

    pub(super) fn close(&mut self, _: &mut Paths) {}
}

pub(super) fn rejection(_: &[u8]) -> Vec<u8> {
    unreachable!()
}

impl Network {
    pub(crate) fn take_stock_peers(&mut self) {
        if self.paths.settings.stock_peers == Some(true) {
            log::error!("RIPSTOP_STOCK_PEERS has no effect, since this build leaves stock peers out");
        }
    }

    pub(crate) fn takes_stock_peers(&self) -> bool {
        false
    }

    pub(super) fn send_stock(&mut self, _: LinkId, _: &Header, _: Span<'_>) -> bool {
        unreachable!()
    }

    pub(super) fn push_stock(&mut self, _: LinkId, _: Lane, _: Span<'_>) -> Result<usize, Unreadable> {
        unreachable!()
    }

    pub(super) fn on_stock_socket<R>(&mut self, _: &mut Engine<R>, _: PathId) -> bool {
        unreachable!()
    }

    pub(super) fn accept_stock<R>(&mut self, _: &mut Engine<R>, _: PathId, _: SocketAddr) {
        unreachable!()
    }

    pub(super) fn work_for_stock<R>(&mut self, _: &mut Engine<R>) {}

    pub(super) fn time_stock<R>(&mut self, _: &mut Engine<R>) {}

    pub(super) fn shut_down_stock<R>(&mut self, _: &mut Engine<R>) {}
}
