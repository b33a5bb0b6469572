//! Putting TCP links on a carrier, where both ends have the same one, and polling it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};
use ripstop_os::poller::Interest;
use ripstop_transport::Closed;
use ripstop_transport::carried::{self, Arrival, Hub, Rider};
use rustc_hash::FxHashMap;

use super::sockets::Token;
use super::{Delivery, Link, Network, Path};

/// How often a sleeping endpoint looks at a carrier that has no way to wake it, or is still connecting.
const NAP: Duration = Duration::from_millis(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Carriage {
    /// Opened for the first link that could use it.
    pub hub: Option<Hub>,
    tried: bool,
    /// Its news makes the poller readable.
    wakes: bool,
    /// It has been said that a link stays on TCP.
    said: bool,
    links: FxHashMap<carried::Token, LinkId>,
    /// Those that may have lent memory to a peer's adapter.
    lenders: Vec<LinkId>,
    probing: Vec<LinkId>,
    /// Kept to spare an allocation.
    arrivals: Vec<Arrival>,
}

impl Network {
    /// Fails if there is no carrier. `NotFound` means that none was to be expected.
    pub(super) fn open_hub(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.carriage.tried, true) {
            return self.carriage.hub.as_ref().map(drop).ok_or(ErrorKind::NotFound.into());
        }
        let (address, work) = (self.me.address.ip(), self.summary.work.clone());
        let hub = match self.settings.bridge() {
            Some((provider, library)) => Hub::bridge(library, provider, address, work),
            None if self.settings.transports.verbs => {
                Hub::verbs(address, self.settings.verbs_device.as_ref(), work)
            }
            None => Err(ErrorKind::NotFound.into()),
        }
        .inspect_err(|_| self.carriage.tried = self.check_descriptors().is_ok())?;
        // The kernel limits how many chains of pollers may lead to one file, and a vendor's may share one.
        let watch = |descriptor| self.poller.watch(descriptor, Token::Carrier.into(), Interest::Read).is_ok();
        self.carriage.wakes = !hub.descriptors().is_empty() && hub.descriptors().into_iter().all(watch);
        self.carriage.hub = Some(hub);
        Ok(())
    }

    /// Fails if so few descriptors are free that a device might seem to be absent, or broken.
    pub(super) fn check_descriptors(&self) -> io::Result<()> {
        const ENOUGH: usize = 8;
        let spares = (0..ENOUGH).map(|_| self.poller.as_fd().try_clone_to_owned());
        spares.collect::<io::Result<Vec<_>>>().map(drop)
    }

    /// A channel for a new link, if we have a carrier.
    pub(super) fn new_rider(&mut self, peer: SocketAddr) -> Option<Box<Rider>> {
        let required = !self.settings.transports.tcp;
        match self.open_hub().and_then(|()| Rider::new(self.hub(), required)) {
            Ok(rider) => return Some(Box::new(rider)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => self.say_no_carrier(peer, &error),
        }
        None
    }

    fn hub(&mut self) -> &mut Hub {
        self.carriage.hub.as_mut().expect("riders come from the hub")
    }

    pub(super) fn say_no_carrier(&mut self, peer: SocketAddr, reason: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.carriage.said, true) {
            log::error!("{} has only TCP to {peer}, and perhaps to others: {reason}", self.me.address);
        }
    }

    /// The acceptor's side: a channel that is connected to the dialer's offer.
    pub(super) fn answer_offer(&mut self, peer: SocketAddr, offer: Option<&[u8]>) -> Option<Box<Rider>> {
        let Some(offer) = offer else {
            if self.open_hub().is_ok() {
                self.say_no_carrier(peer, &"it offers no other network");
            }
            return None;
        };
        let mut rider = self.new_rider(peer)?;
        if let Err(error) = rider.connect(self.hub(), offer) {
            rider.close(self.hub());
            self.say_no_carrier(peer, &error);
            return None;
        }
        Some(rider)
    }

    /// The dialer's side. Returns `false` if the link may not go on.
    pub(super) fn hear_answer(&mut self, id: LinkId, offer: Option<&[u8]>) -> bool {
        let Link { rider: Some(rider), peer, .. } = self.links.live(id) else { return true };
        let (peer, hub) = (*peer, self.carriage.hub.as_mut().expect("riders come from the hub"));
        let Some(offer) = offer else {
            self.drop_rider(id);
            self.say_no_carrier(peer, &"it has no part in our other network");
            return self.settings.transports.tcp;
        };
        // The peer already sends packets, so even without a carrier the link goes on with those.
        let connected = rider.connect(hub, offer).inspect_err(|error| self.say_no_carrier(peer, error));
        self.start_rider(id, true);
        connected.is_ok() || self.settings.transports.tcp
    }

    pub(super) fn start_rider(&mut self, id: LinkId, dialled: bool) {
        let link = self.links.live(id);
        if let (Some(rider), Path::Tcp(path), Some(hub)) =
            (&mut link.rider, &mut link.path, &mut self.carriage.hub)
        {
            rider.start(hub, path.relay(), dialled);
            self.carriage.links.insert(rider.token(), id);
            self.remotes.wrote(link);
        }
    }

    pub(super) fn drop_rider(&mut self, id: LinkId) {
        if let Some(rider) = self.links.live(id).rider.take() {
            self.carriage.links.remove(&rider.token());
            rider.close(self.hub());
        }
    }

    /// Has `work` use a link's rider, if it has one that has started.
    pub(super) fn with_rider<T>(
        &mut self,
        id: LinkId,
        work: impl FnOnce(&mut Rider, &mut Hub) -> T,
    ) -> Option<T> {
        let Link { rider: Some(rider), dial: None, .. } = self.links.get(id)? else { return None };
        Some(work(rider, self.carriage.hub.as_mut()?))
    }

    /// Returns whether it wrote to the witness, or `None` if the link has no rider.
    pub(super) fn flush_rider(&mut self, id: LinkId) -> Option<bool> {
        let (relayed, probing) = self.with_rider(id, |rider, hub| (rider.flush(hub), rider.is_probing()))?;
        if probing && !self.carriage.probing.contains(&id) {
            self.carriage.probing.push(id);
            self.wake_at(Instant::now() + PROBE_INTERVAL);
        }
        Some(relayed)
    }

    pub(super) fn probe_again(&mut self) {
        for id in std::mem::take(&mut self.carriage.probing) {
            self.flush_rider(id);
        }
    }

    pub(super) fn note_lender(&mut self, id: LinkId) {
        if !self.carriage.lenders.contains(&id) {
            self.carriage.lenders.push(id);
        }
    }

    /// Has the engine write, and takes back any lent memory that it no longer pushes. So an operation that
    /// has ended, for whatever reason, is out of every adapter's reach when the call returns.
    pub(crate) fn transmit<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let doubted = std::mem::take(&mut self.carriage.lenders);
        doubted.iter().for_each(|&id| _ = self.with_rider(id, |rider, _| rider.doubt_loan()));
        let wrote = engine.transmit(self);
        for id in doubted {
            if self.with_rider(id, |rider, _| rider.review_loan()) == Some(true) {
                self.note_lender(id);
            }
        }
        if wrote && let Some(path) = self.only_unflushed() {
            path.answered();
        }
        self.flush();
        if engine.is_holding_back() {
            self.watch_for_stall();
        }
        wrote
    }

    #[inline(never)]
    pub(super) fn poll_carrier<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let mut arrivals = std::mem::take(&mut self.carriage.arrivals);
        self.hub().poll(&mut arrivals);
        let found = !arrivals.is_empty();
        for arrival in arrivals.drain(..) {
            let hub = self.carriage.hub.as_mut().expect("it has just been polled");
            let link = self.carriage.links.get(&arrival.token).and_then(|&id| self.links.get(id));
            let Some(link @ &mut Link { id, rider: Some(_), .. }) = link else {
                hub.discard(arrival);
                continue;
            };
            self.remotes.wrote(link);
            let mut delivery = Delivery { engine, link: id, received: &self.summary.carried.received };
            let Some(Err(closed)) = link.rider.as_mut().map(|rider| rider.take(hub, arrival, &mut delivery))
            else {
                continue;
            };
            // A peer that has closed takes its carrier with it, and its witness knows better how it went.
            let known = link.witness_ended;
            if known.is_none() && closed == Closed::Lost {
                self.drain_remote(engine, id);
            }
            if known.is_none() && self.links.get(id).is_some() {
                self.end(engine, id, closed);
            }
        }
        self.carriage.arrivals = arrivals;
        self.flush();
        found
    }

    /// Returns `false` if it has news already.
    pub(super) fn arm_carrier(&mut self) -> bool {
        let Some(hub) = &mut self.carriage.hub else { return true };
        let quiet = hub.arm();
        if !self.carriage.wakes && !self.carriage.links.is_empty() {
            self.wake_at(Instant::now() + NAP);
        }
        quiet
    }
}
