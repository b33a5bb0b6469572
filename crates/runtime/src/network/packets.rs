//! Putting TCP links on a carrier, where both ends have the same one, and polling it.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};
use ripstop_os::poller::Interest;
use ripstop_transport::Closed;
use ripstop_transport::packet::{self, Arrival, PacketDevice, PacketPath};
use rustc_hash::FxHashMap;

use super::sockets::Token;
use super::{Delivery, Link, Network, Path};

/// How often a sleeping endpoint looks at a carrier that has no way to wake it, or is still connecting.
const NAP: Duration = Duration::from_millis(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Packets {
    /// Opened for the first link that could use it.
    pub device: Option<PacketDevice>,
    tried: bool,
    /// Its news makes the poller readable.
    wakes: bool,
    /// It has been said that a link stays on TCP.
    said: bool,
    links: FxHashMap<packet::Token, LinkId>,
    /// Those that may have lent memory to a peer's adapter.
    loans: Vec<LinkId>,
    probing: Vec<LinkId>,
    /// Kept to spare an allocation.
    arrivals: Vec<Arrival>,
}

impl Network {
    /// Fails if there is no carrier. `NotFound` means that none was to be expected.
    pub(super) fn open_device(&mut self) -> io::Result<()> {
        if std::mem::replace(&mut self.packets.tried, true) {
            return self.packets.device.as_ref().map(drop).ok_or(ErrorKind::NotFound.into());
        }
        let (address, work) = (self.me.address.ip(), self.summary.work.clone());
        let device = match self.settings.bridge() {
            Some((provider, library)) => PacketDevice::bridge(library, provider, address, work),
            None if self.settings.transports.verbs => {
                PacketDevice::verbs(address, self.settings.verbs_device.as_ref(), work)
            }
            None => Err(ErrorKind::NotFound.into()),
        }
        .inspect_err(|_| self.packets.tried = self.check_descriptors().is_ok())?;
        // The kernel limits how many chains of pollers may lead to one file, and a vendor's may share one.
        let watch = |descriptor| self.poller.watch(descriptor, Token::Carrier.into(), Interest::Read).is_ok();
        self.packets.wakes = !device.descriptors().is_empty() && device.descriptors().into_iter().all(watch);
        self.packets.device = Some(device);
        Ok(())
    }

    /// Fails if so few descriptors are free that a device might seem to be absent, or broken.
    pub(super) fn check_descriptors(&self) -> io::Result<()> {
        const ENOUGH: usize = 8;
        let spares = (0..ENOUGH).map(|_| self.poller.as_fd().try_clone_to_owned());
        spares.collect::<io::Result<Vec<_>>>().map(drop)
    }

    /// A channel for a new link, if we have a carrier.
    pub(super) fn new_packet_path(&mut self, peer: SocketAddr) -> Option<Box<PacketPath>> {
        let required = !self.settings.transports.tcp;
        match self.open_device().and_then(|()| PacketPath::new(self.device(), required)) {
            Ok(packet_path) => return Some(Box::new(packet_path)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => self.say_no_carrier(peer, &error),
        }
        None
    }

    fn device(&mut self) -> &mut PacketDevice {
        self.packets.device.as_mut().expect("a packet path has a device")
    }

    pub(super) fn say_no_carrier(&mut self, peer: SocketAddr, reason: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.packets.said, true) {
            log::error!("{} has only TCP to {peer}, and perhaps to others: {reason}", self.me.address);
        }
    }

    /// The acceptor's side: a channel that is connected to the dialer's offer.
    pub(super) fn answer_offer(&mut self, peer: SocketAddr, offer: Option<&[u8]>) -> Option<Box<PacketPath>> {
        let Some(offer) = offer else {
            if self.open_device().is_ok() {
                self.say_no_carrier(peer, &"it offers no other network");
            }
            return None;
        };
        let mut packet_path = self.new_packet_path(peer)?;
        if let Err(error) = packet_path.connect(self.device(), offer) {
            packet_path.close(self.device());
            self.say_no_carrier(peer, &error);
            return None;
        }
        Some(packet_path)
    }

    /// The dialer's side. Returns `false` if the link may not go on.
    pub(super) fn hear_answer(&mut self, id: LinkId, offer: Option<&[u8]>) -> bool {
        let Link { packet_path: Some(packet_path), peer, .. } = self.links.live(id) else { return true };
        let (peer, device) = (*peer, self.packets.device.as_mut().expect("a packet path has a device"));
        let Some(offer) = offer else {
            self.drop_packet_path(id);
            self.say_no_carrier(peer, &"it has no part in our other network");
            return self.settings.transports.tcp;
        };
        // The peer already sends packets, so even without a carrier the link goes on with those.
        let connected =
            packet_path.connect(device, offer).inspect_err(|error| self.say_no_carrier(peer, error));
        self.start_packet_path(id, true);
        connected.is_ok() || self.settings.transports.tcp
    }

    pub(super) fn start_packet_path(&mut self, id: LinkId, dialled: bool) {
        let link = self.links.live(id);
        if let (Some(packet_path), Path::Tcp(path), Some(device)) =
            (&mut link.packet_path, &mut link.path, &mut self.packets.device)
        {
            packet_path.start(device, path.relay(), dialled);
            self.packets.links.insert(packet_path.token(), id);
            self.remotes.wrote(link);
        }
    }

    pub(super) fn drop_packet_path(&mut self, id: LinkId) {
        if let Some(packet_path) = self.links.live(id).packet_path.take() {
            self.packets.links.remove(&packet_path.token());
            packet_path.close(self.device());
        }
    }

    /// Has `work` use a link's packet path, if it has one that has started.
    pub(super) fn with_packet_path<T>(
        &mut self,
        id: LinkId,
        work: impl FnOnce(&mut PacketPath, &mut PacketDevice) -> T,
    ) -> Option<T> {
        let Link { packet_path: Some(packet_path), dial: None, .. } = self.links.get(id)? else {
            return None;
        };
        Some(work(packet_path, self.packets.device.as_mut()?))
    }

    /// Returns whether it wrote to the control socket, or `None` if the link has no packet path.
    pub(super) fn flush_packet_path(&mut self, id: LinkId) -> Option<bool> {
        let (relayed, probing) = self.with_packet_path(id, |packet_path, device| {
            (packet_path.flush(device), packet_path.is_probing())
        })?;
        if probing && !self.packets.probing.contains(&id) {
            self.packets.probing.push(id);
            self.wake_at(Instant::now() + PROBE_INTERVAL);
        }
        Some(relayed)
    }

    pub(super) fn probe_again(&mut self) {
        for id in std::mem::take(&mut self.packets.probing) {
            self.flush_packet_path(id);
        }
    }

    pub(super) fn note_loan(&mut self, id: LinkId) {
        if !self.packets.loans.contains(&id) {
            self.packets.loans.push(id);
        }
    }

    /// Has the engine write, and takes back any lent memory that it no longer pushes. So an operation that
    /// has ended, for whatever reason, is out of every adapter's reach when the call returns.
    pub(crate) fn transmit<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let loans = std::mem::take(&mut self.packets.loans);
        loans
            .iter()
            .for_each(|&id| _ = self.with_packet_path(id, |packet_path, _| packet_path.mark_loan_stale()));
        let wrote = engine.transmit(self);
        for id in loans {
            if self.with_packet_path(id, |packet_path, _| packet_path.review_loan()) == Some(true) {
                self.note_loan(id);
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
        let mut arrivals = std::mem::take(&mut self.packets.arrivals);
        self.device().poll(&mut arrivals);
        let found = !arrivals.is_empty();
        for arrival in arrivals.drain(..) {
            let device = self.packets.device.as_mut().expect("it has just been polled");
            let link = self.packets.links.get(&arrival.token).and_then(|&id| self.links.get(id));
            let Some(link @ &mut Link { id, packet_path: Some(_), .. }) = link else {
                device.discard(arrival);
                continue;
            };
            self.remotes.wrote(link);
            let mut delivery = Delivery { engine, link: id, received: &self.summary.carried.received };
            let Some(Err(closed)) =
                link.packet_path.as_mut().map(|packet_path| packet_path.take(device, arrival, &mut delivery))
            else {
                continue;
            };
            // A peer that has closed takes its carrier with it, and its control socket knows better how it went.
            let known = link.control_ended;
            if known.is_none() && closed == Closed::Lost {
                self.drain_remote(engine, id);
            }
            if known.is_none() && self.links.get(id).is_some() {
                self.end(engine, id, closed);
            }
        }
        self.packets.arrivals = arrivals;
        self.flush();
        found
    }

    /// Returns `false` if it has news already.
    pub(super) fn arm_carrier(&mut self) -> bool {
        let Some(device) = &mut self.packets.device else { return true };
        let quiet = device.arm();
        if !self.packets.wakes && !self.packets.links.is_empty() {
            self.wake_at(Instant::now() + NAP);
        }
        quiet
    }
}
