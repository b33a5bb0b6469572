//! Sharing an endpoint's address and its engine with another protocol.
//!
//! Every dial begins as one of ours. If the peer hangs up on the hello, the engine's link is handed over with nothing
//! sent on it. An address never has links of both protocols.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use ripstop_engine::{Engine, LinkId, PeerAddress, Reporter};

use crate::driver::{Driver, PathId};
use crate::handshake::Bytes;
use crate::link::{Link, Reason, State};
use crate::links::Links;

/// What the other protocol must see to before the engine next writes.
#[allow(missing_docs)]
pub enum Handover {
    /// The peer has hung up on our hello.
    Dial { id: LinkId, peer: SocketAddr },
    /// A dial has come that starts with these bytes, which are no greeting of ours.
    Arrival { path: PathId, ip: IpAddr, start: Bytes },
    /// The peer at this address has dialled in our protocol, and waits until its other link is gone.
    Superseded(SocketAddr),
    /// Our dials to resume a link to this address are reset. If its holder now speaks the other protocol,
    /// [`Links::give_way`] is due.
    Doubt(SocketAddr),
}

#[derive(Default)]
pub(crate) struct Sharing {
    pub listeners: bool,
    pub dials: bool,
    handovers: VecDeque<Handover>,
}

impl Sharing {
    /// Dials go first, since until then their links are in no table.
    pub(crate) fn hand_over(&mut self, handover: Handover) {
        match handover {
            Handover::Dial { .. } => self.handovers.push_front(handover),
            _ => self.handovers.push_back(handover),
        }
    }
}

impl Link {
    /// Whether it is a dial that has taken no frame, and may yet be handed over.
    fn may_be_foreign(&self) -> bool {
        match &self.state {
            State::Dialling(dial) => dial.may_be_foreign,
            state => matches!(state, State::Ended(Reason::Foreign)),
        }
    }
}

impl Links {
    /// From now on strangers' dials are handed over.
    pub fn share_listeners(&mut self) {
        self.common.sharing.listeners = true;
    }

    /// From now on so are our own, if their peers hang up. No frame then leaves ahead of a welcome by TCP.
    pub fn share_dials(&mut self) {
        self.common.sharing.dials = true;
    }

    /// See [`Sink::is_negotiating`](ripstop_engine::Sink::is_negotiating). A link that has been handed over is, until
    /// the engine learns that it is translated.
    pub fn is_negotiating(&self, id: LinkId) -> bool {
        let awaits_welcome =
            |link: &Link| matches!(&link.state, State::Dialling(dial) if dial.awaits_welcome());
        self.table.get(id).is_none_or(|link| link.may_be_foreign() || awaits_welcome(link))
    }

    /// Whether [`Links::next_handover`] has any.
    #[inline]
    pub fn has_handovers(&self) -> bool {
        !self.common.sharing.handovers.is_empty()
    }

    /// Takes the next one.
    pub fn next_handover(&mut self) -> Option<Handover> {
        self.common.sharing.handovers.pop_front()
    }

    /// Takes back a dial that was handed over, for good.
    pub fn take_back(&mut self, driver: &mut impl Driver, id: LinkId, peer: SocketAddr) {
        self.start_dial(driver, id, peer.into(), false);
    }

    /// Frees the name of a path that was handed over or came from [`Links::new_path`], once it is closed.
    pub fn release_path(&mut self, path: PathId) {
        self.common.owners.remove(path);
    }

    /// Logs that a peer speaks something else. Such peers dial again and again, so only the first line of a run is
    /// shown unasked.
    pub fn log_stranger(&mut self, driver: &impl Driver, line: std::fmt::Arguments<'_>) {
        let level = self.common.alarm_level(driver.now());
        log::log!(level, "{} {line}", self.common.config.me.address);
    }

    /// Whether new links are turned away, since the endpoint is closing.
    pub fn is_closed(&self) -> bool {
        self.acceptor.closed
    }

    /// The peer at this address has dialled in the other protocol, which proves the end of our links to it. A dial
    /// on which nothing has been sent is handed over instead.
    pub fn give_way<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        peer: SocketAddr,
    ) -> Option<LinkId> {
        let ids = engine.peers().links(peer).to_vec();
        for &id in &ids {
            let (link, mut cx) = self.with(driver, id);
            let is_unused = link.may_be_foreign();
            link.end(&mut cx, Reason::Vanished);
            if is_unused && ids.len() == 1 {
                self.remove(driver, id, true);
                return Some(id);
            } else if is_unused {
                link.state = State::Ended(Reason::Vanished);
            }
        }
        self.report_failures(engine, driver);
        None
    }

    pub(crate) fn has_foreign_link<R: Reporter>(&self, engine: &Engine<R>, peer: PeerAddress) -> bool {
        engine.peers().links(peer).iter().any(|&id| self.table.get(id).is_none())
    }

    pub(crate) fn hand_over_dial<R: Reporter>(
        &mut self,
        engine: &Engine<R>,
        driver: &mut impl Driver,
        id: LinkId,
    ) {
        let peer = self.remove(driver, id, true).peer.socket;
        // A link that the peer has dialled meanwhile shows what it speaks.
        match engine.peers().links(peer).len() {
            1 => self.common.sharing.hand_over(Handover::Dial { id, peer }),
            _ => self.take_back(driver, id, peer),
        }
    }
}
