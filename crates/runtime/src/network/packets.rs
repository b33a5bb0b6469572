//! Putting remote paths on a carrier, where both ends have the same one, and polling it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};
use ripstop_link::{Closed, Driver, Fault, PathId, Receiver};
use ripstop_os::process::random;
use ripstop_transport::packet::{self, Arrival, PacketDevice, PacketPath};
use ripstop_transport::verbs;
use rustc_hash::FxHashMap;

use super::Network;
use super::delivery::Counted;
use super::paths::Paths;
use super::remote::Remote;

/// How often a sleeping endpoint looks at a carrier that has no way to wake it, or is still connecting.
const NAP: Duration = Duration::from_millis(1);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);
/// A peer that goes on writing cannot keep us reading a path that has failed.
const READS_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Packets {
    /// The first is opened for the first link that could use it, and the rest for the endpoint's other networks.
    pub devices: Vec<PacketDevice>,
    pub tried: bool,
    /// The port of each, on verbs, and which of them each address of ours has been given.
    pub ports: Vec<verbs::Port>,
    pub chosen: FxHashMap<IpAddr, usize>,
    /// The news of one does not make the poller readable.
    pub must_poll: bool,
    /// It has been said that a link stays on TCP.
    said: bool,
    paths: FxHashMap<packet::Token, PathId>,
    /// Those that have arrivals.
    ready: Vec<PathId>,
    /// Those that may be [moving streams ahead](PacketPath::is_moving_ahead), or have some waiting for that.
    pub ahead: Vec<PathId>,
    probing: Vec<PathId>,
    /// Kept to spare an allocation.
    arrivals: Vec<Arrival>,
}

impl Paths {
    /// A channel for a new path from the address `ours`, if we have a carrier.
    pub(super) fn new_packet_path(
        &mut self,
        ours: Option<IpAddr>,
        peer: SocketAddr,
    ) -> Option<Box<PacketPath>> {
        let required = !self.settings.transports.tcp;
        let index = self.open_device().map(|()| self.device_for(ours));
        let (token, now) = (u64::from_ne_bytes(random()), Instant::now());
        match index.and_then(|index| match &mut self.packets.devices[index] {
            device if device.avoids(peer, now) => Err(ErrorKind::NotFound.into()),
            device => PacketPath::new(device, token, required, peer, now),
        }) {
            Ok(packet_path) => return Some(Box::new(packet_path)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => self.say_no_carrier(peer, &error),
        }
        None
    }

    pub(super) fn close_packet_path(&mut self, packet: PacketPath) {
        let device = &mut self.packets.devices[packet.device()];
        packet.close(device);
    }

    pub(super) fn say_no_carrier(&mut self, peer: SocketAddr, reason: &dyn std::fmt::Display) {
        if !std::mem::replace(&mut self.packets.said, true) {
            log::error!("{} has only TCP to {peer}, and perhaps to others: {reason}", self.me.address);
        }
    }

    /// The acceptor's side: a channel that is connected to the dialer's offer.
    pub(super) fn answer_offer(
        &mut self,
        ours: Option<IpAddr>,
        peer: SocketAddr,
        offer: Option<&[u8]>,
    ) -> Option<Box<PacketPath>> {
        let Some(offer) = offer else {
            match self.open_device() {
                Ok(()) => self.say_no_carrier(peer, &"it offers no other network"),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => self.say_no_carrier(peer, &error),
            }
            return None;
        };
        let mut packet_path = self.new_packet_path(ours, peer)?;
        if let Err(error) = packet_path.connect(&mut self.packets.devices[packet_path.device()], offer) {
            self.close_packet_path(*packet_path);
            self.say_no_carrier(peer, &error);
            return None;
        }
        Some(packet_path)
    }

    /// The dialer's side.
    pub(super) fn hear_answer(
        &mut self,
        id: PathId,
        peer: SocketAddr,
        offer: Option<&[u8]>,
    ) -> Result<(), Fault> {
        let Some(Remote { packet: Some(packet), .. }) = self.table.remote(id) else { return Ok(()) };
        let device = &mut self.packets.devices[packet.device()];
        // A peer that has answered already sends packets, so even without a carrier the path goes on with those.
        let connected = match offer {
            Some(offer) => packet.connect(device, offer),
            None => {
                self.drop_packet_path(id);
                Err(io::Error::other("it has no part in our other network"))
            }
        };
        let connected = connected.inspect_err(|error| self.say_no_carrier(peer, error));
        if connected.is_ok() || self.settings.transports.tcp { Ok(()) } else { Err(Fault::Unusable) }
    }

    /// Returns whether it is one.
    pub(super) fn start_packet_path(&mut self, id: PathId, link: LinkId) -> bool {
        let Some(remote) = self.table.remote(id) else { return false };
        let Some(packet) = &mut remote.packet else { return false };
        packet.start(&mut self.packets.devices[packet.device()], remote.tcp.relay(), link, remote.dialled);
        self.packets.paths.insert(packet.token(), id);
        self.remotes.wrote(id, remote);
        true
    }

    pub(super) fn drop_packet_path(&mut self, id: PathId) {
        if let Some(remote) = self.table.remote(id)
            && let Some(packet) = remote.packet.take()
        {
            let device = &mut self.packets.devices[packet.device()];
            remote.arrivals.drain(..).for_each(|arrival| device.discard(arrival));
            self.packets.paths.remove(&packet.token());
            packet.close(device);
        }
    }

    /// Has `work` use a packet path, if it is one that has started.
    pub(super) fn with_packet_path<T>(
        &mut self,
        id: PathId,
        work: impl FnOnce(&mut PacketPath, &mut PacketDevice) -> T,
    ) -> Option<T> {
        let Remote { packet: Some(packet), started: true, .. } = self.table.remote(id)? else { return None };
        let device = &mut self.packets.devices[packet.device()];
        Some(work(packet, device))
    }

    /// Has what carriers still owe go by TCP, which needs no more polling.
    pub(crate) fn relay_owed(&mut self) {
        for id in self.table.ids() {
            self.with_packet_path(id, PacketPath::relay_owed);
        }
    }

    /// Returns whether it wrote to the control socket, or `None` if it is no packet path.
    pub(super) fn flush_packet_path(&mut self, id: PathId) -> Option<bool> {
        let (relayed, probing) =
            self.with_packet_path(id, |packet, device| (packet.flush(device), packet.is_probing()))?;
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

    /// Gives each path what the carriers have for it. The first's other events wait for the next poll.
    fn sort_arrivals(&mut self) {
        for index in 0..self.packets.devices.len() {
            self.packets.devices[index].poll(&mut self.packets.arrivals);
            self.sort_arrivals_of(index);
        }
    }

    #[inline(never)]
    fn sort_arrivals_of(&mut self, device: usize) {
        let Packets { devices, paths, ready, arrivals, .. } = &mut self.packets;
        for arrival in arrivals.drain(..) {
            let id = paths.get(&arrival.token).copied();
            let Some((id, remote)) = id.and_then(|id| Some((id, self.table.remote(id)?))) else {
                devices[device].discard(arrival);
                continue;
            };
            ready.extend(remote.arrivals.is_empty().then_some(id));
            remote.arrivals.push(arrival);
        }
    }

    /// The path that the last poll has found a packet for, if it found nothing else.
    #[inline(always)]
    fn only_arrival(&self) -> Option<PathId> {
        let [only] = &self.packets.arrivals[..] else { return None };
        self.packets
            .paths
            .get(&only.token)
            .copied()
            .filter(|_| only.is_packet() && self.packets.ready.is_empty())
    }

    #[inline(always)]
    fn take_only_arrival(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let Some(Remote { packet: Some(packet), .. }) = self.table.remote(id) else { return Ok(false) };
        let Some(arrival) = self.packets.arrivals.pop() else { return Ok(false) };
        let mut counted = Counted { receiver, bytes: &self.summary.carried.received };
        let outcome = packet.take(&mut self.packets.devices[packet.device()], arrival, &mut counted);
        if packet.needs_attention() {
            self.flush_later(id);
            self.watch_if_ahead(id);
        }
        outcome.map(|()| true).map_err(|closed| self.explain(id, closed, receiver))
    }

    /// Delivers a path's arrivals, and returns whether it had any.
    fn take_arrivals(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let Some(remote) = self.table.remote(id) else { return Ok(false) };
        self.remotes.wrote(id, remote);
        let Some(packet) = &mut remote.packet else { return Ok(false) };
        let device = &mut self.packets.devices[packet.device()];
        let (mut receiver, mut outcome) =
            (Counted { receiver, bytes: &self.summary.carried.received }, Ok(false));
        for arrival in remote.arrivals.drain(..) {
            match outcome {
                Ok(_) => outcome = packet.take(device, arrival, &mut receiver).map(|()| true),
                Err(_) => device.discard(arrival),
            }
        }
        self.watch_if_ahead(id);
        outcome
    }

    /// A peer that has closed takes its carrier with it, and its control socket knows better how it went.
    #[cold]
    fn explain(&mut self, id: PathId, closed: Closed, receiver: &mut impl Receiver) -> Closed {
        let reads = std::iter::repeat_with(|| self.read_control_socket(id, receiver));
        let mut reads =
            reads.take(if matches!(closed, Closed::Lost | Closed::Failed) { READS_MAX } else { 0 });
        reads.find(|read| *read != Ok(true)).and_then(Result::err).unwrap_or(closed)
    }

    pub(super) fn read_control_socket(
        &mut self,
        id: PathId,
        receiver: &mut impl Receiver,
    ) -> Result<bool, Closed> {
        let Some(remote) = self.table.remote(id) else { return Ok(false) };
        self.remotes.wrote(id, remote);
        let Some(packet) = &mut remote.packet else { return Ok(false) };
        let device = &mut self.packets.devices[packet.device()];
        let mut counted = Counted { receiver, bytes: &self.summary.carried.received };
        let outcome = remote.tcp.poll(&mut self.remotes.staging, &mut packet.unwrap(device, &mut counted));
        self.watch_if_ahead(id);
        // What the carrier has of this path may be older than the end of its control socket.
        if outcome.is_err_and(|closed| !matches!(closed, Closed::Broken(_))) {
            self.sort_arrivals();
            if let broken @ Err(Closed::Broken(_)) = self.take_arrivals(id, receiver) {
                return broken;
            }
        }
        outcome
    }

    /// Returns `false` if it has news already.
    pub(super) fn arm_carrier(&mut self) -> bool {
        let quiet = self.packets.devices.iter_mut().all(PacketDevice::arm) && self.packets.ready.is_empty();
        if self.packets.must_poll && !self.packets.paths.is_empty() {
            self.wake_at(Instant::now() + NAP);
        }
        quiet
    }
}

impl Network {
    #[inline(always)]
    pub(super) fn poll_carriers<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let (mut found, mut index) = (false, 0);
        while let Packets { devices, arrivals, .. } = &mut self.paths.packets
            && let Some(device) = devices.get_mut(index)
        {
            if device.poll(arrivals) {
                found |= device.rdma().is_some_and(|rdma| engine.poll_offloads(rdma));
            }
            if let Some(id) = self.paths.only_arrival() {
                found |= self.links.receive(
                    engine,
                    &mut self.paths,
                    id,
                    #[inline(always)]
                    |paths, inlet| paths.take_only_arrival(id, inlet),
                );
            }
            if !self.paths.packets.arrivals.is_empty() {
                self.paths.sort_arrivals_of(index);
            }
            index += 1;
        }
        if !self.paths.packets.ready.is_empty() {
            found |= self.take_arrivals(engine);
        }
        found |= self.advance_streams(engine);
        self.flush();
        found
    }

    #[inline(never)]
    fn take_arrivals<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let mut found = false;
        while let Some(id) = self.paths.packets.ready.pop() {
            found |= self.links.receive(engine, &mut self.paths, id, |paths, inlet| {
                paths.take_arrivals(id, inlet).map_err(|closed| paths.explain(id, closed, inlet))
            });
        }
        found
    }
}
