//! Hosts with real engines, and the links between them: bounded queues that deliver when they are told to.

use std::collections::{BTreeMap, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};

use fastrand::Rng;
use ripstop_engine::{
    Completion, Ending, Engine, Header, Lane, Limits, LinkId, Peers, Reporter, Sink, Unreadable,
};
use ripstop_memory::{Scatter, Span, SpanMut};

use crate::arena::Arena;

/// What a record costs a queue beyond its payload.
const RECORD_OVERHEAD: usize = 64;

pub fn address(host: usize) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, 1 + host as u16).into()
}

fn host_at(address: SocketAddr) -> usize {
    usize::from(address.port()) - 1
}

#[derive(Default)]
pub struct Log {
    /// Each with the host that it came from.
    pub completions: Vec<(Completion, Option<usize>)>,
    /// The buffers of fitted receives, by context.
    pub rooms: BTreeMap<u64, SpanMut<'static>>,
}

impl Reporter for Log {
    fn report(&mut self, completion: &Completion, peers: &Peers) {
        let source =
            completion.source.map(|peer| host_at(peers.address(peer).expect("a source that is known")));
        self.completions.push((*completion, source));
    }

    fn room_for(&mut self, context: u64, len: usize) -> Scatter {
        self.rooms[&context].take(len).into()
    }
}

enum Record {
    Frame(Header, Vec<u8>),
    /// The bytes, and how many of them have been delivered.
    Chunk(Lane, Vec<u8>, usize),
}

/// What one end of a link will read.
#[derive(Default)]
struct Inflow {
    records: VecDeque<Record>,
    bytes: usize,
    /// What follows the records.
    ending: Option<Ending>,
}

struct Connection {
    /// The dialer and the acceptor.
    hosts: [usize; 2],
    inflows: [Inflow; 2],
    accepted: bool,
}

/// The sizes that a transport would have.
#[derive(Clone, Copy)]
pub struct Shape {
    pub capacity: usize,
    pub chunk_max: usize,
    pub eager_max: usize,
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
    pub stage: Stage,
    /// Each link's connection, and which of its ends is ours.
    ends: BTreeMap<LinkId, (usize, usize)>,
    dials_waiting: VecDeque<usize>,
    listening: bool,
}

pub struct Network {
    pub hosts: Vec<Host>,
    connections: Vec<Connection>,
    shape: Shape,
    /// The hosts whose packets are dropped, to and from all others.
    pub cut_off: Vec<usize>,
}

/// One host's side of the network, while its engine runs.
pub struct Port<'a> {
    network: &'a mut Network,
    arena: &'a Arena,
    host: usize,
}

impl Port<'_> {
    /// Queues a record for the other end, if it has room.
    fn write(&mut self, link: LinkId, bytes: Span<'_>, record: impl FnOnce(Vec<u8>) -> Record) -> bool {
        self.arena.check_live(bytes);
        let (connection, side) = self.network.hosts[self.host].ends[&link];
        let inflow = &mut self.network.connections[connection].inflows[1 - side];
        let room = inflow.bytes < self.network.shape.capacity;
        if room {
            inflow.bytes += RECORD_OVERHEAD + bytes.len();
            if inflow.ending.is_none() {
                inflow.records.push_back(record(bytes.to_vec()));
            }
        }
        room
    }
}

impl Sink for Port<'_> {
    fn dial(&mut self, link: LinkId, address: SocketAddr) {
        let (network, target) = (&mut *self.network, host_at(address));
        let mut connection =
            Connection { hosts: [self.host, target], inflows: Default::default(), accepted: false };
        match network.hosts[target].listening {
            true => network.hosts[target].dials_waiting.push_back(network.connections.len()),
            false => connection.inflows[0].ending = Some(Ending::Refused),
        }
        network.hosts[self.host].ends.insert(link, (network.connections.len(), 0));
        network.connections.push(connection);
    }

    fn send(&mut self, link: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.write(link, payload, |bytes| Record::Frame(*header, bytes))
    }

    fn push(&mut self, link: LinkId, lane: Lane, bytes: Span<'_>) -> Result<usize, Unreadable> {
        let bytes = bytes.take(self.network.shape.chunk_max);
        assert!(!bytes.is_empty(), "an empty chunk");
        if self.arena.has_hole(bytes) {
            // As on TCP, where a record that has begun is finished with zeros, but for its last byte.
            let zeros = vec![0; bytes.len() - 1];
            if bytes.len() % 2 == 0 {
                self.write(link, zeros.as_slice().into(), |bytes| Record::Chunk(lane, bytes, 0));
            }
            return Err(Unreadable);
        }
        Ok(if self.write(link, bytes, |bytes| Record::Chunk(lane, bytes, 0)) { bytes.len() } else { 0 })
    }

    fn owe(&mut self, _: LinkId) {}

    fn eager_max(&self, _: LinkId) -> usize {
        self.network.shape.eager_max
    }

    fn hang_up(&mut self, link: LinkId) {
        self.network.let_go(self.host, link, Ending::Goodbye);
    }
}

impl Network {
    pub fn new(hosts: usize, shape: Shape) -> Self {
        Network {
            hosts: (0..hosts).map(|_| Host::default()).collect(),
            connections: Vec::new(),
            shape,
            cut_off: Vec::new(),
        }
    }

    pub fn start(&mut self, host: usize, limits: Limits) {
        self.hosts[host] = Host {
            engine: Some(Engine::with_limits(Log::default(), limits)),
            listening: true,
            ..Host::default()
        };
    }

    /// Calls into a running host's engine, and then has it transmit.
    pub fn with<T>(
        &mut self,
        host: usize,
        arena: &Arena,
        call: impl FnOnce(&mut Engine<Log>, &mut Port<'_>) -> T,
    ) -> T {
        let mut engine = self.hosts[host].engine.take().expect("a running host");
        let mut port = Port { network: self, arena, host };
        let outcome = call(&mut engine, &mut port);
        engine.transmit(&mut port);
        self.hosts[host].engine = Some(engine);
        outcome
    }

    fn is_cut(&self, connection: usize) -> bool {
        let [a, b] = self.connections[connection].hosts;
        a != b && (self.cut_off.contains(&a) || self.cut_off.contains(&b))
    }

    /// Gives a host some of what waits for it, as one poll would. Returns whether anything moved.
    pub fn poll(&mut self, host: usize, arena: &Arena, random: &mut Rng) -> bool {
        let Some(mut engine) = self.hosts[host].engine.take() else { return false };
        let mut moved = false;
        if let Some(&index) = self.hosts[host].dials_waiting.front().filter(|&&index| !self.is_cut(index)) {
            self.hosts[host].dials_waiting.pop_front();
            let connection = &mut self.connections[index];
            let ([dialer, _], current) = (connection.hosts, connection.inflows[1].ending.is_none());
            // A dial that has been reported as failed was never seen by anybody.
            if connection.inflows[0].ending != Some(Ending::Unreachable) {
                connection.accepted = true;
                self.hosts[host]
                    .ends
                    .insert(engine.accept(address(dialer), current && dialer < host), (index, 1));
            }
            moved = true;
        }
        let ends: Vec<_> = self.hosts[host].ends.iter().map(|(&link, &end)| (link, end)).collect();
        for (link, (connection, side)) in ends {
            let cut = self.is_cut(connection);
            let inflow = &mut self.connections[connection].inflows[side];
            for _ in 0..if cut { 0 } else { random.usize(1..8) } {
                moved |= (random.u8(..4) == 0 && deliver_run(&mut engine, link, inflow))
                    || deliver(&mut engine, link, inflow, arena, random);
            }
            if let Some(ending) = inflow.ending.filter(|_| inflow.records.is_empty()) {
                self.let_go(host, link, Ending::Lost);
                engine.handle_ending(link, ending);
                moved = true;
            }
        }
        moved |= engine.transmit(&mut Port { network: self, arena, host });
        self.hosts[host].engine = Some(engine);
        moved
    }

    fn let_go(&mut self, host: usize, link: LinkId, ending: Ending) {
        let (connection, side) = self.hosts[host].ends.remove(&link).expect("a link of this host");
        let inflows = &mut self.connections[connection].inflows;
        inflows[side].records.clear();
        inflows[side].ending.get_or_insert(ending);
        inflows[1 - side].ending.get_or_insert(ending);
    }

    pub fn stop_listening(&mut self, host: usize) {
        self.hosts[host].listening = false;
        for connection in std::mem::take(&mut self.hosts[host].dials_waiting) {
            self.connections[connection].inflows[0].ending.get_or_insert(Ending::Refused);
        }
    }

    /// Takes a host away, by `Goodbye` or `Lost`. What it had written still arrives.
    pub fn stop(&mut self, host: usize, ending: Ending) {
        self.stop_listening(host);
        while let Some((&link, _)) = self.hosts[host].ends.first_key_value() {
            self.let_go(host, link, ending);
        }
        self.hosts[host] = Host::default();
    }

    /// Breaks every link of a host, and loses some of what is on its way.
    pub fn break_links(&mut self, host: usize, random: &mut Rng) {
        for connection in self.connections.iter_mut().filter(|connection| connection.hosts.contains(&host)) {
            for inflow in &mut connection.inflows {
                inflow.records.truncate(random.usize(..=inflow.records.len()));
                inflow.ending.get_or_insert(if connection.accepted {
                    Ending::Lost
                } else {
                    Ending::Unreachable
                });
            }
        }
    }
}

/// Delivers the frames before the next chunk in one call, and returns whether there were any.
fn deliver_run(engine: &mut Engine<Log>, link: LinkId, inflow: &mut Inflow) -> bool {
    let frames = inflow.records.iter().map_while(|record| match record {
        Record::Frame(header, payload) => Some((*header, Span::from(payload.as_slice()))),
        Record::Chunk(..) => None,
    });
    let frames: Vec<_> = frames.collect();
    engine.handle_frames(link, &mut frames.iter().copied()).expect("a correct peer is never accused");
    let count = frames.len();
    inflow.bytes -= frames.iter().map(|(_, payload)| RECORD_OVERHEAD + payload.len()).sum::<usize>();
    inflow.records.drain(..count);
    count > 0
}

/// Delivers a frame, or part of a chunk, and returns whether there was one.
fn deliver(
    engine: &mut Engine<Log>,
    link: LinkId,
    inflow: &mut Inflow,
    arena: &Arena,
    random: &mut Rng,
) -> bool {
    let (handled, finished) = match inflow.records.front_mut() {
        None => return false,
        Some(Record::Frame(header, payload)) => {
            (engine.handle_frame(link, header, payload.as_slice().into()), Some(payload.len()))
        }
        Some(Record::Chunk(lane, bytes, done)) => {
            let end = if random.u8(..4) == 0 { random.usize(*done..=bytes.len()) } else { bytes.len() };
            let mut unwritable = false;
            let handled = engine.handle_chunk(link, *lane, |place| {
                assert!(!place.is_empty(), "no place for a chunk");
                arena.check_live(place.as_span());
                unwritable = arena.has_hole(place.take(end - *done).as_span());
                let copied = if unwritable { 0 } else { place.copy_from(bytes[*done..end].into()) };
                *done += copied;
                copied
            });
            if unwritable {
                engine.handle_unwritable(link, *lane);
            }
            (handled, (*done == bytes.len()).then_some(bytes.len()))
        }
    };
    handled.expect("a correct peer is never accused");
    if let Some(len) = finished {
        inflow.bytes -= RECORD_OVERHEAD + len;
        inflow.records.pop_front();
    }
    true
}
