//! Hosts with real engines and links, and the networks between them, on a virtual clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use fastrand::Rng;
use ripstop_engine::{Completion, Engine, Gap, Limits, LinkId, NameSecret, Peers, Reporter};
use ripstop_link::handshake::{Identity, JobKey};
use ripstop_link::{Closed, Config, Fault, Links, Origin, PathId, Reason, Role, Route, Sizes};
use ripstop_memory::{Scatter, SpanMut};
use ripstop_transport::verbs;

use crate::arena::Arena;
use crate::connection::{Connection, Progress};
use crate::port::{Paths, Port};
use crate::rdma::{Packets, Profile, SharedFabric};

/// Like `docker0`'s: a host's address on this network leads to another host.
const DECOY: usize = 3;

fn ip(host: usize, network: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0a00_0001 + ((network << 16) + host) as u32).into()
}

pub fn address(host: usize) -> SocketAddr {
    (ip(host, 0), 1).into()
}

/// The host and the network.
fn place_of(address: SocketAddr) -> (usize, usize) {
    let IpAddr::V4(ip) = address.ip() else { unreachable!("the simulator has no IPv6") };
    let number = (ip.to_bits() - 0x0a00_0001) as usize;
    (number & 0xffff, number >> 16)
}

pub fn host_at(address: SocketAddr) -> usize {
    place_of(address).0
}

/// It stays the same when the host restarts.
fn secret(host: usize) -> NameSecret {
    NameSecret((host as u128 + 1).to_le_bytes())
}

#[derive(Default)]
pub struct Log {
    /// Each with the host that it came from.
    pub completions: Vec<(Completion, Option<usize>)>,
    /// Each with its peer, and how many of the completions came before it.
    pub gaps: Vec<(Gap, usize, usize)>,
    /// The buffers of fitted receives, by context.
    pub rooms: BTreeMap<u64, SpanMut<'static>>,
    /// The hosts' names have secrets.
    is_private: bool,
}

impl Reporter for Log {
    fn report(&mut self, completion: &Completion, peers: &Peers) {
        let source =
            completion.source.map(|peer| host_at(peers.address(peer).expect("a source that is known")));
        self.completions.push((*completion, source));
    }

    fn gap(&mut self, peer: SocketAddr, gap: Gap) {
        self.gaps.push((gap, host_at(peer), self.completions.len()));
    }

    fn secret_of(&self, peer: SocketAddr) -> Option<NameSecret> {
        self.is_private.then(|| secret(host_at(peer)))
    }

    fn room_for(&mut self, context: u64, len: usize) -> Scatter {
        self.rooms[&context].take(len).into()
    }
}

/// What the hosts and their networks are like.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The bytes that each kernel holds for a connection, in each direction.
    pub capacity: usize,
    pub long_frames: bool,
    pub chunk_max: usize,
    pub eager_max: usize,
    pub sizes: Sizes,
    pub networks: usize,
    pub decoy: bool,
    pub stripes: bool,
    /// How many hosts in a row share their memory. With 0, not even a host and itself do.
    pub neighbours: usize,
    pub keyed: bool,
    pub private: bool,
    /// It needs one of those two.
    pub encrypted: bool,
    pub datagrams: bool,
    /// Descriptors run out now and then.
    pub shortages: bool,
    pub timeout: Duration,
}

impl Default for Shape {
    fn default() -> Self {
        Shape {
            capacity: 256 << 10,
            long_frames: true,
            chunk_max: 64 << 10,
            eager_max: 64 << 10,
            sizes: Sizes::default(),
            networks: 1,
            decoy: false,
            stripes: false,
            neighbours: 0,
            keyed: false,
            private: true,
            encrypted: false,
            datagrams: false,
            shortages: false,
            timeout: Duration::from_secs(600),
        }
    }
}

/// The hosts' RDMA adapters.
pub struct Adapters {
    pub fabric: SharedFabric,
    /// By host. Some have none.
    pub profiles: Vec<Option<Profile>>,
    pub sizes: verbs::Sizes,
    /// The most nanoseconds that pass on the fabric in a poll. By the hosts' clocks, no transfer would last from one
    /// call to the next.
    pub pace: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Open,
    /// It has only injects left to deliver.
    WindingDown,
    Closing,
}

#[derive(Default)]
pub struct Host {
    pub engine: Option<Engine<Log>>,
    pub links: Option<Links>,
    pub packets: Option<Packets>,
    pub stage: Stage,
    /// Each path's connection, and which of its ends is ours.
    pub paths: BTreeMap<PathId, (usize, usize)>,
    pub alarm: Option<Instant>,
    /// The links that have had a path, and the paths that have had a goodbye.
    pub started: BTreeSet<LinkId>,
    pub goodbyes: BTreeSet<PathId>,
    dials_waiting: VecDeque<usize>,
    listening: bool,
    /// Its listen queue is full, so its kernel drops dials.
    pub overflowing: bool,
}

/// Which dials a host's firewall drops.
#[cfg_attr(not(test), expect(dead_code, reason = "no seed draws a firewall"))]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wall {
    OwnPort,
    AllPorts,
}

pub struct Network {
    pub hosts: Vec<Host>,
    pub connections: Vec<Connection>,
    pub shape: Shape,
    pub now: Instant,
    pub random: Rng,
    /// Hosts, each with a network on which its packets are dropped, to and from all others.
    pub cuts: BTreeSet<(usize, usize)>,
    pub walls: BTreeMap<usize, Wall>,
    /// How long hosts take to answer a dial, even their own.
    pub lag: Duration,
    /// For how long in all some host could not dial another.
    pub outage: Duration,
    /// The links that have ended since this was last taken: whose, to whom, and why.
    pub endings: Vec<([usize; 2], Reason)>,
    /// How many paths links have had after their first.
    pub later_paths: u64,
    pub adapters: Option<Adapters>,
}

impl Network {
    pub fn new(hosts: usize, shape: Shape, seed: u64) -> Self {
        let (connections, cuts, walls, lag, outage, endings, later_paths, adapters) = Default::default();
        let (hosts, random) = ((0..hosts).map(|_| Host::default()).collect(), Rng::with_seed(!seed));
        Network {
            hosts,
            connections,
            shape,
            now: Instant::now(),
            random,
            cuts,
            walls,
            lag,
            outage,
            endings,
            later_paths,
            adapters,
        }
    }

    fn others(&self, host: usize) -> impl Iterator<Item = IpAddr> {
        (1..self.shape.networks)
            .chain(self.shape.decoy.then_some(DECOY))
            .map(move |network| ip(host, network))
    }

    /// The second address in a host's name.
    pub fn fallback(&self, host: usize) -> Option<IpAddr> {
        self.others(host).next()
    }

    pub fn start(&mut self, host: usize, limits: Limits) {
        // Half of the hosts are changing the key, each to one of its own.
        let shared = JobKey::new(b"the job's own secret");
        let key =
            if host.is_multiple_of(2) { shared } else { JobKey::new(&[host as u8; 16]).with_old(shared) };
        let config = Config {
            me: Identity { address: address(host), context: 0, incarnation: self.random.u64(1..) },
            others: self.others(host).collect(),
            stripes: self.shape.stripes,
            role: Role::Unconnected,
            note: None,
            key: self.shape.keyed.then_some(key),
            secret: self.shape.private.then(|| secret(host)),
            is_private: self.shape.private,
            encrypts: self.shape.encrypted,
            timeout: self.shape.timeout,
            local: self.shape.neighbours > 0,
            remote: true,
            firewalled: false,
            sends_early: true,
            datagrams: self.shape.datagrams,
            sizes: self.shape.sizes,
        };
        let mut links = Links::new(config, self.now);
        links.pace_refusals(host % 2 == 1);
        let log = Log { is_private: self.shape.private, ..Log::default() };
        let (engine, links) = (Some(Engine::with_limits(log, limits)), Some(links));
        let open = |it: &Adapters| Packets::new(&it.fabric, &it.nics(host), it.profiles[host]?, it.sizes);
        let packets = self.adapters.as_ref().and_then(open);
        self.hosts[host] = Host { engine, links, packets, listening: true, ..Host::default() };
    }

    /// Calls into a running host's engine, and then has it transmit.
    pub fn with<T>(
        &mut self,
        host: usize,
        arena: &Arena,
        call: impl FnOnce(&mut Engine<Log>, &mut Port<'_>) -> T,
    ) -> T {
        self.enter(host, arena, |engine, port| (call(engine, port), port.transmit(engine)).0)
    }

    /// Has a host's adapter let go of what its engine has given back, if it is running.
    pub fn review(&mut self, host: usize, arena: &Arena) {
        if self.hosts[host].engine.is_some() {
            self.enter(host, arena, |engine, port| port.paths.review_streams(engine, port.links));
        }
    }

    fn enter<T>(
        &mut self,
        host: usize,
        arena: &Arena,
        call: impl FnOnce(&mut Engine<Log>, &mut Port<'_>) -> T,
    ) -> T {
        let Host { engine, links, .. } = &mut self.hosts[host];
        let (mut engine, mut links) = engine.take().zip(links.take()).expect("a running host");
        let mut port = Port { links: &mut links, paths: Paths { network: self, arena, host } };
        let outcome = call(&mut engine, &mut port);
        (self.hosts[host].engine, self.hosts[host].links) = (Some(engine), Some(links));
        outcome
    }

    pub fn pass(&mut self, time: Duration) {
        // A name has only two addresses.
        let is_down = |network: usize| self.cuts.iter().any(|&(_, cut)| cut == network);
        if (0..self.shape.networks.min(2)).all(is_down) || self.hosts.iter().any(|host| host.overflowing) {
            self.outage += time;
        }
        self.now += time;
    }

    /// Lets time pass in which only the kernels run.
    pub fn wait(&mut self, time: Duration) {
        self.pass(time);
        let open: Vec<_> =
            self.hosts.iter().flat_map(|host| host.paths.values()).map(|&(index, _)| index).collect();
        open.into_iter().for_each(|index| _ = self.carry(index));
    }

    pub fn is_cut(&self, connection: usize) -> bool {
        let Connection { hosts: [a, b], network, .. } = self.connections[connection];
        network
            .is_some_and(|network| a != b && [a, b].iter().any(|&host| self.cuts.contains(&(host, network))))
    }

    pub fn connect(&mut self, host: usize, route: Route) -> Result<usize, Fault> {
        let (Route::Local(address, _)
        | Route::Remote { address, .. }
        | Route::Probe(address)
        | Route::Inquiry(address)) = route;
        let (target, network) = if address.ip().is_loopback() { (host, 0) } else { place_of(address) };
        let target = if network == DECOY { (target + 1) % self.hosts.len() } else { target };
        let (is_local, is_probe) = (matches!(route, Route::Local(..)), matches!(route, Route::Probe(_)));
        if is_local
            && (host / self.shape.neighbours != target / self.shape.neighbours
                || !self.hosts[target].listening)
        {
            return Err(Fault::Refused);
        }
        let (hosts, network, now) = ([host, target], (!is_local).then_some(network), self.now);
        let (ends, progress) = (Default::default(), Progress::Connecting);
        self.connections.push(Connection {
            hosts,
            ends,
            network,
            is_probe,
            progress,
            heard: now,
            active: now,
        });
        if is_local {
            self.carry(self.connections.len() - 1);
        }
        Ok(self.connections.len() - 1)
    }

    /// Lets a connection's two kernels talk, if they can. Returns whether anything moved.
    pub fn carry(&mut self, index: usize) -> bool {
        let (cut, now) = (self.is_cut(index), self.now);
        let connection = &mut self.connections[index];
        let target = &mut self.hosts[connection.hosts[1]];
        if cut {
            let timed_out = connection.progress == Progress::Connected
                && now - connection.heard >= self.shape.timeout / 2;
            let idle = connection.ends.iter_mut().filter(|end| timed_out && end.sending.records.is_empty());
            idle.for_each(|end| end.fail(Closed::TimedOut));
            return false;
        }
        connection.heard = now;
        let wall =
            self.walls.get(&connection.hosts[1]).filter(|_| connection.hosts[0] != connection.hosts[1]);
        let is_dropped = wall.is_some_and(|&wall| wall == Wall::AllPorts || !connection.is_probe);
        match connection.progress {
            Progress::Connecting if is_dropped || now - connection.active < self.lag => return false,
            Progress::Connecting if connection.is_probe || !target.listening => {
                connection.progress = Progress::Refused
            }
            Progress::Connecting if !target.overflowing || connection.network.is_none() => {
                connection.progress = Progress::Connected;
                target.dials_waiting.push_back(index);
            }
            Progress::Connected if connection.network.is_some() => {
                return connection.carry(now, self.shape.capacity, &mut self.random);
            }
            _ => return false,
        }
        true
    }

    /// Gives a host some of what waits for it, as one poll would. Returns whether anything moved.
    pub fn poll(&mut self, host: usize, arena: &Arena) -> bool {
        // The ledger must know why a dial has failed before it hears of that from the peer.
        let again = |engine: &mut Engine<Log>, port: &mut Port<'_>| {
            poll(engine, port) | (port.links.has_failures() && poll(engine, port))
        };
        let is_carrying = self.adapters.as_ref().is_some_and(|Adapters { fabric, pace, .. }| {
            let mut fabric = fabric.lock();
            fabric.wall = self.now;
            fabric.run(self.random.u64(pace / 2..=*pace), arena)
        });
        (self.hosts[host].engine.is_some() && self.with(host, arena, again)) || is_carrying
    }

    pub fn let_go(&mut self, host: usize, path: PathId, abort: bool) {
        let (index, side) = self.hosts[host].paths.remove(&path).expect("a path of this host");
        log::info!("host {host} lets go of connection {index}, abort: {abort}");
        let (heard, connection) = (!self.is_cut(index), &mut self.connections[index]);
        if abort && connection.network.is_some() {
            connection.abort(side, heard);
        }
        connection.close(side, heard);
    }

    /// Takes a host away. What its kernel has still arrives, unless it had something unread.
    pub fn stop(&mut self, host: usize) {
        for index in std::mem::take(&mut self.hosts[host].dials_waiting) {
            let (heard, connection) = (!self.is_cut(index), &mut self.connections[index]);
            if connection.network.is_some() {
                connection.abort(1, heard);
            }
            connection.close(1, heard);
        }
        while let Some((&path, _)) = self.hosts[host].paths.first_key_value() {
            self.let_go(host, path, false);
        }
        self.hosts[host] = Host::default();
    }

    /// Resets some of a host's connections, as a firewall or `ss -K` would.
    pub fn reset(&mut self, host: usize) {
        for (index, side) in self.hosts[host].paths.values().copied().collect::<Vec<_>>() {
            let (heard, connection) = (!self.is_cut(index), &mut self.connections[index]);
            match self.random.u8(..4) {
                _ if connection.network.is_none() || connection.progress != Progress::Connected => {}
                0 => {}
                1 if heard => connection.ends.iter_mut().for_each(|end| end.fail(Closed::Reset)),
                manner => connection.abort(side, heard && manner == 2),
            }
        }
    }

    /// Has every connection end as though its peer had died.
    pub fn sever(&mut self) {
        for end in self.connections.iter_mut().flat_map(|connection| &mut connection.ends) {
            end.fail(Closed::Lost);
        }
    }
}

fn poll(engine: &mut Engine<Log>, port: &mut Port<'_>) -> bool {
    let (host, mut moved) = (port.paths.host, port.poll_adapter(engine));
    let Port { links, paths } = port;
    let is_failing = links.has_failures();
    while let Some(index) = paths.network.hosts[host].dials_waiting.pop_front() {
        let (path, Connection { hosts: [dialer, _], network, .. }) =
            (links.new_path(), &paths.network.connections[index]);
        let origin = network.map_or(Origin::Local, |network| Origin::Remote(ip(*dialer, network)));
        paths.network.hosts[host].paths.insert(path, (index, 1));
        links.on_arrival(engine, paths, path, origin);
        moved = true;
        if !is_failing {
            break;
        }
    }
    if is_failing {
        links.report_failures(engine, paths);
    }
    let mut ready: Vec<_> = paths.network.hosts[host].paths.iter().map(|(&path, &end)| (path, end)).collect();
    paths.network.random.shuffle(&mut ready);
    for (path, (index, side)) in ready {
        moved |= paths.network.carry(index);
        let Connection { ends, progress, .. } = &mut paths.network.connections[index];
        let end = &mut ends[side];
        let has_news =
            !end.arrived.records.is_empty() || end.failed.is_some() || *progress == Progress::Refused;
        if std::mem::take(&mut end.wants_room) || has_news {
            moved |= links.on_ready(engine, paths, path) && has_news;
        }
    }
    let now = paths.network.now;
    if paths.network.hosts[host].alarm.take_if(|alarm| *alarm <= now).is_some() {
        links.on_timer(engine, paths);
        moved = true;
    }
    moved |= is_failing || links.has_failures() || links.is_holding();
    links.release_held(engine, paths);
    port.transmit(engine) | moved
}

impl Adapters {
    /// The fabric has every host's first, and then perhaps every host's second.
    pub fn nics(&self, host: usize) -> Vec<usize> {
        (host..self.fabric.lock().nics.len()).step_by(self.profiles.len()).collect()
    }
}
