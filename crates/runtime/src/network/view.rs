//! The links' part of a [`View`](crate::view::View).

use ripstop_engine::{Engine, Reporter};

use super::{Link, Network, Path};
use crate::view::{self, LinkState, Traffic};

impl Network {
    fn carrier_name(&self) -> &'static str {
        if self.settings.bridge().is_some() { "bridge" } else { "verbs" }
    }

    pub(crate) fn receive_budget(&self) -> usize {
        self.settings.receive_budget
    }

    pub(crate) fn traffic(&self) -> Vec<Traffic> {
        let summary = &self.summary;
        [("shm", &summary.shm), ("tcp", &summary.tcp), (self.carrier_name(), &summary.carried)]
            .into_iter()
            .map(|(path, it)| Traffic { path: path.into(), sent: it.sent.get(), received: it.received.get() })
            .filter(|traffic| traffic.sent > 0 || traffic.received > 0)
            .collect()
    }

    pub(crate) fn view_links<R: Reporter>(&self, engine: &Engine<R>) -> Vec<view::Link> {
        let describe = |link: &Link| {
            let (path, reached) = match &link.path {
                Path::None => (None, false),
                Path::Shm(_) => (Some("shm"), true),
                Path::Tcp(path) => (
                    Some(if link.packet_path.is_some() { self.carrier_name() } else { "tcp" }),
                    path.has_connected(),
                ),
            };
            let state = match link.dial {
                None => LinkState::Open,
                Some(_) if reached => LinkState::Greeting,
                Some(_) => LinkState::Dialling,
            };
            view::Link { peer: link.peer, path: path.map(Into::into), state, credit: engine.credit(link.id) }
        };
        self.links.0.iter().flatten().map(|link| describe(link)).collect()
    }
}
