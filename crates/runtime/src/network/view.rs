//! The links' part of a [`View`](crate::view::View).

use ripstop_engine::{Engine, Reporter};
use ripstop_link::Stage;

use super::Network;
use super::paths::{Channel, Paths};
use crate::view::{self, LinkState, Traffic};

impl Paths {
    /// The endpoint is making progress.
    #[cold]
    pub(crate) fn note_poll<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.history.note_poll(engine, self.summary.total());
    }
}

impl Network {
    fn carrier_name(&self) -> &'static str {
        if self.paths.settings.bridge().is_some() { "bridge" } else { "verbs" }
    }

    pub(crate) fn receive_budget(&self) -> usize {
        self.paths.settings.receive_budget
    }

    pub(crate) fn traffic(&self) -> Vec<Traffic> {
        let summary = &self.paths.summary;
        [
            ("shm", &summary.shm),
            ("tcp", &summary.tcp),
            ("stock", &summary.stock),
            (self.carrier_name(), &summary.carried),
        ]
        .into_iter()
        .map(|(path, tally)| (path, summary.bytes(tally)))
        .map(|(path, [sent, received])| Traffic { path: path.into(), sent, received })
        .filter(|traffic| traffic.sent > 0 || traffic.received > 0)
        .collect()
    }

    pub(crate) fn view_links<R: Reporter>(&self, engine: &Engine<R>) -> Vec<view::Link> {
        let describe = |(id, peer, stage)| {
            let entry = self.path_of(id).and_then(|path| self.paths.table.get(path));
            let (path, reached) = match entry.map(|entry| &entry.channel) {
                _ if self.stock.has(id) => (Some("stock"), true),
                None => (None, false),
                Some(Channel::Remote(remote)) => (
                    Some(if remote.packet.is_some() { self.carrier_name() } else { "tcp" }),
                    remote.tcp.has_connected(),
                ),
                Some(_) => (Some("shm"), true),
            };
            let state = match stage {
                Stage::Open => LinkState::Open,
                Stage::Resuming => LinkState::Resuming,
                Stage::Dialling if reached => LinkState::Greeting,
                Stage::Dialling => LinkState::Dialling,
            };
            view::Link { peer, path: path.map(Into::into), state, credit: engine.credit(id) }
        };
        self.links.list().chain(self.stock.list()).map(describe).collect()
    }
}
