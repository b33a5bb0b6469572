//! A host's packet paths, each beside its modelled connection, driven as the runtime drives them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ripstop_engine::{Engine, LinkId, Rdma, Registrar};
use ripstop_link::{Closed, Links, PathId, Receiver};
use ripstop_memory::Span;
use ripstop_transport::packet::{Arrival, ControlSocket, PacketDevice, PacketPath};
use ripstop_transport::verbs::Sizes;

use super::hca::Model;
use super::{Profile, SharedFabric};
use crate::connection::Record;
use crate::network::Log;
use crate::port::{Paths, Port};

pub struct Packets {
    paths: BTreeMap<PathId, Carried>,
    /// For the first network, and perhaps another for the rest.
    devices: Vec<PacketDevice>,
    pub registrar: Arc<dyn Registrar>,
}

struct Carried {
    path: PacketPath,
    /// Once it has started.
    relayed: Option<Relayed>,
    arrivals: Vec<Arrival>,
}

/// Chunks for the connection, each with whether it is owed.
#[derive(Clone, Default)]
struct Relayed(Arc<Mutex<Vec<(Record, bool)>>>);

impl Relayed {
    fn with<T>(&self, work: impl FnOnce(&mut Vec<(Record, bool)>) -> T) -> T {
        work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl ControlSocket for Relayed {
    fn send(&self, lane: u8, bytes: Span<'_>, owed: bool) {
        self.with(|chunks| chunks.push((Record::Chunk(lane, bytes.to_vec()), owed)));
    }

    fn send_at_exit(&self, lane: u8, bytes: Span<'_>) {
        self.send(lane, bytes, true);
    }

    fn backlog(&self) -> usize {
        self.with(|chunks| chunks.iter().map(|(record, _)| record.cost()).sum())
    }

    /// Only a carrier that connects as it sends asks.
    fn has_hung_up(&self) -> bool {
        false
    }
}

impl Packets {
    /// `None` if it could register no buffers.
    pub fn new(fabric: &SharedFabric, nics: &[usize], profile: Profile, sizes: Sizes) -> Option<Self> {
        let model = |nic| Model::new(fabric.clone(), nic, profile);
        let open = |(index, &nic)| PacketDevice::verbs(index, model(nic), sizes, Arc::default()).ok();
        let devices = nics.iter().enumerate().map(open).collect::<Option<_>>()?;
        Some(Packets { paths: BTreeMap::new(), devices, registrar: Arc::new(model(nics[0])) })
    }
}

impl Paths<'_> {
    fn packets(&mut self) -> Option<&mut Packets> {
        self.network.hosts[self.host].packets.as_mut()
    }

    pub fn first_adapter(&mut self) -> Option<&mut dyn Rdma> {
        self.packets()?.devices[0].rdma()
    }

    fn carried(&mut self) -> Vec<PathId> {
        self.packets().map_or(Vec::new(), |packets| packets.paths.keys().copied().collect())
    }

    /// Makes a channel, aimed at the peer's if that has made an offer, and returns ours.
    pub fn offer(&mut self, id: PathId, theirs: Option<&[u8]>) -> Option<Vec<u8>> {
        self.packets()?;
        let (token, network) = (self.network.random.u64(..), self.network_of(id));
        let (peer, now) = (self.peer_of(id), self.network.now);
        let Packets { paths, devices, .. } = self.packets()?;
        let last = devices.len() - 1;
        let device = &mut devices[network.min(last)];
        if device.avoids(peer, now) {
            self.network.adapters.as_ref()?.fabric.lock().count("path that avoided its adapter");
            return None;
        }
        let mut path = PacketPath::new(device, token, false, peer, now).ok()?;
        if theirs.is_some_and(|theirs| path.connect(device, theirs).is_err()) {
            path.close(device);
            return None;
        }
        let offer = path.offer();
        paths.insert(id, Carried { path, relayed: None, arrivals: Vec::new() });
        Some(offer)
    }

    pub fn hear_answer(&mut self, id: PathId, offer: Option<&[u8]>) {
        let Some(offer) = offer else { return self.drop_packet_path(id) };
        let Packets { paths, devices, .. } = self.packets().expect("it has made an offer");
        let path = &mut paths.get_mut(&id).expect("on this path").path;
        // If this fails, all its packets are relayed.
        let _ = path.connect(&mut devices[path.device()], offer);
    }

    pub fn start_packet_path(&mut self, id: PathId, link: LinkId, dialled: bool) {
        let Some(Packets { paths, devices, .. }) = self.packets() else { return };
        for Carried { path, .. } in paths.values_mut().filter(|it| it.relayed.is_some()) {
            path.give_way(&mut devices[path.device()], link);
        }
        if let Some(Carried { path, relayed, .. }) = paths.get_mut(&id) {
            path.start(
                &mut devices[path.device()],
                relayed.insert(Relayed::default()).clone(),
                link,
                dialled,
            );
        }
        self.relay(id);
    }

    pub fn drop_packet_path(&mut self, id: PathId) {
        if let Some(Packets { paths, devices, .. }) = self.packets()
            && let Some(Carried { path, arrivals, .. }) = paths.remove(&id)
        {
            let device = &mut devices[path.device()];
            arrivals.into_iter().for_each(|arrival| device.discard(arrival));
            path.close(device);
        }
    }

    pub fn has_packet_path(&self, id: PathId) -> bool {
        self.network.hosts[self.host].packets.as_ref().is_some_and(|it| it.paths.contains_key(&id))
    }

    /// Has `work` use a packet path, if it is one that has started.
    pub fn with_packet_path<T>(
        &mut self,
        id: PathId,
        work: impl FnOnce(&mut PacketPath, &mut PacketDevice) -> T,
    ) -> Option<T> {
        let Packets { paths, devices, .. } = self.packets()?;
        let path = &mut paths.get_mut(&id).filter(|it| it.relayed.is_some())?.path;
        let device = &mut devices[path.device()];
        let outcome = work(path, device);
        self.relay(id);
        Some(outcome)
    }

    fn relay(&mut self, id: PathId) {
        let relayed = self.packets().and_then(|packets| packets.paths.get(&id)?.relayed.clone());
        for (record, is_owed) in relayed.map_or(Vec::new(), |relayed| relayed.with(std::mem::take)) {
            let is_taken = self.write(id, false, || record);
            if is_owed {
                self.owe_connection(id, !is_taken);
            }
        }
    }

    pub fn flush_packet_paths(&mut self) {
        for id in self.carried() {
            self.with_packet_path(id, |path, device| path.try_flush(device) || path.flush(device));
        }
    }

    /// Gives `None` if it is no packet path.
    pub fn read_control_socket(
        &mut self,
        id: PathId,
        receiver: &mut impl Receiver,
    ) -> Option<Result<bool, Closed>> {
        self.packets()?.paths.get(&id)?;
        let mut packets = self.network.hosts[self.host].packets.take()?;
        let path = &mut packets.paths.get_mut(&id)?.path;
        let device = &mut packets.devices[path.device()];
        let outcome = self.read_connection(id, &mut path.unwrap(device, receiver));
        self.network.hosts[self.host].packets = Some(packets);
        // What the adapter has of this path may be older than the end of its connection.
        if outcome.is_err() {
            self.sort_arrivals();
            let _ = self.take_arrivals(id, receiver);
        }
        Some(outcome)
    }

    /// Returns the paths that have any.
    fn sort_arrivals(&mut self) -> Vec<PathId> {
        let Some(Packets { paths, devices, .. }) = self.packets() else { return Vec::new() };
        for device in devices {
            let mut arrivals = Vec::new();
            device.poll(&mut arrivals);
            for arrival in arrivals {
                match paths.values_mut().find(|it| it.relayed.is_some() && it.path.token() == arrival.token) {
                    Some(carried) => carried.arrivals.push(arrival),
                    None => device.discard(arrival),
                }
            }
        }
        paths.iter().filter(|(_, it)| !it.arrivals.is_empty()).map(|(&id, _)| id).collect()
    }

    fn take_arrivals(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let Some(Packets { paths, devices, .. }) = self.packets() else { return Ok(false) };
        let (Some(Carried { path, arrivals, .. }), mut outcome) = (paths.get_mut(&id), Ok(false)) else {
            return Ok(false);
        };
        let device = &mut devices[path.device()];
        for arrival in arrivals.drain(..) {
            match outcome {
                Ok(_) => outcome = path.take(device, arrival, receiver).map(|()| true),
                Err(_) => device.discard(arrival),
            }
        }
        assert!(!matches!(outcome, Err(Closed::Broken(_))), "a correct peer is accused: {outcome:?}");
        outcome
    }

    /// A peer that has closed takes its queue pairs with it, and its connection knows better how it went.
    fn read_arrivals(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        self.take_arrivals(id, receiver).map_err(|failed| {
            let mut reads = std::iter::from_fn(|| self.read_control_socket(id, receiver));
            reads.find(|read| *read != Ok(true)).and_then(Result::err).unwrap_or(failed)
        })
    }

    pub fn review_streams(&mut self, engine: &mut Engine<Log>, links: &Links) {
        engine.review_offloads(self.first_adapter());
        for id in self.carried() {
            self.with_packet_path(id, |path, device| path.review(device, engine, links));
        }
    }
}

impl Port<'_> {
    pub fn poll_adapter(&mut self, engine: &mut Engine<Log>) -> bool {
        let ready = self.paths.sort_arrivals();
        let found = self.paths.first_adapter().is_some_and(|rdma| engine.poll_offloads(rdma));
        for &id in &ready {
            self.links.receive(engine, &mut self.paths, id, |paths, inlet| paths.read_arrivals(id, inlet));
        }
        self.advance_streams(engine) || found || !ready.is_empty()
    }

    /// Has the engine write, and returns whether anything moved.
    pub fn transmit(&mut self, engine: &mut Engine<Log>) -> bool {
        self.paths.review_streams(engine, self.links);
        let wrote = engine.transmit(self);
        self.paths.flush_packet_paths();
        self.advance_streams(engine) || wrote
    }

    fn advance_streams(&mut self, engine: &mut Engine<Log>) -> bool {
        let mut advanced = false;
        for id in self.paths.carried() {
            self.paths
                .with_packet_path(id, |path, device| advanced |= path.advance(device, engine, self.links));
        }
        self.paths.flush_packet_paths();
        advanced
    }
}
