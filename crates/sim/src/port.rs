//! One host's side of the network: the driver of its links, and through them the sink of its engine.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ripstop_engine::{Debt, Destination, Header, Held, Lane, LinkId, Loan, Position, Rdma, Sink, Unreadable};
use ripstop_link::handshake::{Bytes, Ciphers, Introduction};
use ripstop_link::{Closed, Driver, Fault, Health, Links, Notice, PathId, Receiver, Route};
use ripstop_memory::Span;
use ripstop_transport::packet::PacketPath;

use crate::arena::Arena;
use crate::connection::{Connection, End, Progress, Record};
use crate::network::{Network, address, host_at};

pub struct Paths<'a> {
    pub network: &'a mut Network,
    pub arena: &'a Arena,
    pub host: usize,
}

pub struct Port<'a> {
    pub links: &'a mut Links,
    pub paths: Paths<'a>,
}

impl Paths<'_> {
    fn find(&self, path: PathId) -> (usize, usize) {
        self.network.hosts[self.host].paths[&path]
    }

    pub fn network_of(&self, path: PathId) -> usize {
        self.network.connections[self.find(path).0].network.unwrap_or(0)
    }

    pub fn peer_of(&self, path: PathId) -> SocketAddr {
        let (connection, side) = self.find(path);
        address(self.network.connections[connection].hosts[1 - side])
    }

    fn end(&mut self, path: PathId) -> &mut End {
        let (connection, side) = self.find(path);
        &mut self.network.connections[connection].ends[side]
    }

    /// Queues a record for the other end. One that is `optional` needs room.
    pub fn write(&mut self, path: PathId, optional: bool, record: impl FnOnce() -> Record) -> bool {
        let ((connection, side), capacity) = (self.find(path), self.network.shape.capacity);
        let Connection { ends, network, .. } = &mut self.network.connections[connection];
        let is_full = ends[side].failed.is_some()
            || capacity
                <= if network.is_none() { ends[1 - side].arrived.bytes } else { ends[side].sending.bytes };
        if is_full && (optional || ends[side].failed.is_some()) {
            ends[side].wants_room = true;
            return false;
        }
        let record = record();
        let is_bare =
            network.is_some() && ends[side].ciphers.is_none() && !matches!(record, Record::Greeting(_));
        assert!(!(is_bare && self.network.shape.encrypted), "a record leaves unencrypted");
        if network.is_none() { &mut ends[1 - side].arrived } else { &mut ends[side].sending }.push(record);
        true
    }

    pub fn owe_connection(&mut self, path: PathId, has_refused: bool) {
        let end = self.end(path);
        end.owed = end.sending.records.len() + usize::from(has_refused);
    }

    pub fn read_connection(&mut self, path: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let (arena, count) = (self.arena, self.network.random.usize(1..8));
        let end = self.end(path);
        end.ended.map_or(Ok(()), Err)?;
        let had_any = !end.arrived.records.is_empty();
        for _ in 0..count {
            let closed = match end.arrived.pop() {
                None => return end.failed.map_or(Ok(had_any), Err),
                Some(Record::Frame(header, payload)) if count % 2 == 0 => {
                    let mut run = vec![(header, payload)];
                    run.extend(std::iter::from_fn(|| end.arrived.pop_frame()).take(count));
                    receiver.frames(&mut run.iter().map(|(header, it)| (*header, it.as_slice().into()))).err()
                }
                Some(Record::Frame(header, payload)) => {
                    receiver.frame(&header, payload.as_slice().into()).err()
                }
                Some(Record::Chunk(lane, bytes)) => deliver(receiver, lane, &bytes, arena).err(),
                Some(Record::Goodbye) => Some(Closed::Goodbye),
                Some(Record::HangUp) => Some(Closed::Lost),
                Some(Record::Greeting(_)) => panic!("a greeting after the handshake"),
            };
            if let Some(closed) = closed {
                assert!(!matches!(closed, Closed::Broken(_)), "a correct peer is accused: {closed:?}");
                (end.arrived, end.ended) = (Default::default(), Some(closed));
                return Err(closed);
            }
        }
        Ok(true)
    }

    fn is_short(&mut self) -> bool {
        self.network.shape.shortages && self.network.random.u8(..4) == 0
    }
}

impl Driver for Paths<'_> {
    fn now(&self) -> Instant {
        self.network.now
    }

    fn wake_at(&mut self, time: Instant) {
        let alarm = &mut self.network.hosts[self.host].alarm;
        *alarm = Some(alarm.map_or(time, |alarm| alarm.min(time)));
    }

    fn random(&mut self) -> [u8; 32] {
        std::array::from_fn(|_| self.network.random.u8(..))
    }

    fn notify(&mut self, notice: Notice) {
        if let Notice::Ended { peer, reason, .. } = notice {
            self.network.endings.push(([self.host, host_at(peer)], reason));
        }
    }

    fn may_dial(&mut self, _: IpAddr) -> bool {
        true
    }

    fn open(
        &mut self,
        path: PathId,
        route: Route,
        hello: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        if self.is_short() {
            return Err(Fault::Shortage);
        }
        let connection = self.network.connect(self.host, route)?;
        self.network.hosts[self.host].paths.insert(path, (connection, 0));
        log::info!("host {} dials {route:?}: connection {connection}", self.host);
        let offer = matches!(route, Route::Remote { .. }).then(|| self.offer(path, None)).flatten();
        self.greet(path, &hello(offer));
        Ok(())
    }

    fn greeting(&mut self, path: PathId) -> Result<Option<Bytes>, Fault> {
        if self.network.connections[self.find(path).0].progress == Progress::Refused {
            return Err(Fault::Refused);
        }
        let end = self.end(path);
        match (end.arrived.pop(), end.failed) {
            (Some(Record::Greeting(bytes)), _) => Ok(Some(bytes)),
            (Some(Record::HangUp), _) | (None, Some(Closed::Lost)) => Err(Fault::HungUp),
            // To a handshake, a record is a stranger's bytes.
            (Some(_), _) => Ok(Some(vec![0])),
            (None, Some(Closed::TimedOut)) => Err(Fault::Unreachable),
            (None, Some(_)) => Err(Fault::Reset),
            (None, None) => Ok(None),
        }
    }

    fn greet(&mut self, path: PathId, greeting: &[u8]) {
        self.write(path, false, || Record::Greeting(greeting.into()));
        let (connection, _) = self.find(path);
        // A refusal is followed at once by a close, which may be a reset.
        if self.network.connections[connection].progress == Progress::Connected {
            self.network.carry(connection);
        }
    }

    fn is_same_user(&mut self, path: PathId) -> bool {
        self.network.connections[self.find(path).0].network.is_none()
    }

    /// Every poll looks at every path anyway.
    fn set_aside(&mut self, _: PathId) {}

    fn encrypt(&mut self, path: PathId, ciphers: Ciphers) {
        let (connection, side) = self.find(path);
        self.network.connections[connection].encrypt(side, ciphers);
    }

    fn accept(
        &mut self,
        path: PathId,
        hello: &Introduction,
        welcome: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        if self.network.connections[self.find(path).0].network.is_none() && self.is_short() {
            return Err(Fault::Shortage);
        }
        let offer = hello.terms.offer.as_deref().and_then(|theirs| self.offer(path, Some(theirs)));
        self.write(path, false, || Record::Greeting(welcome(offer)));
        Ok(())
    }

    fn welcomed(&mut self, path: PathId, welcome: &Introduction) -> Result<(), Fault> {
        self.hear_answer(path, welcome.terms.offer.as_deref());
        Ok(())
    }

    fn start(&mut self, path: PathId, link: LinkId, _: SocketAddr) {
        log::info!("host {} starts connection {} for {link:?}", self.host, self.find(path).0);
        let is_first = self.network.hosts[self.host].started.insert(link);
        self.network.later_paths += u64::from(!is_first);
        self.start_packet_path(path, link, self.find(path).1 == 0);
    }

    fn send(&mut self, path: PathId, header: &Header, payload: Span<'_>) -> bool {
        self.arena.check_live(payload);
        let packed = self.with_packet_path(path, |packet, device| packet.send(device, header, payload));
        packed.unwrap_or_else(|| self.write(path, true, || Record::Frame(*header, payload.to_vec())))
    }

    fn takes_long_frames(&self, path: PathId) -> bool {
        self.network.shape.long_frames && !self.has_packet_path(path)
    }

    fn push(
        &mut self,
        path: PathId,
        lane: u8,
        bytes: Span<'_>,
        at: Option<Position>,
    ) -> Result<usize, Unreadable> {
        assert!(!bytes.is_empty(), "an empty chunk");
        self.arena.check_live(bytes);
        if let Some(taken) =
            self.with_packet_path(path, |packet, device| packet.push(device, lane, bytes, at))
        {
            return Ok(taken);
        }
        let bytes = bytes.take(self.network.shape.chunk_max);
        if self.arena.has_hole(bytes) {
            // As on TCP, where a record that has begun is finished with zeros, but for its last byte.
            let filler = bytes.len() - 1;
            let begun = filler % 2 == 1 && self.write(path, true, || Record::Chunk(lane, vec![0; filler]));
            return Err(Unreadable { filler: if begun { filler } else { 0 } });
        }
        Ok(if self.write(path, true, || Record::Chunk(lane, bytes.to_vec())) { bytes.len() } else { 0 })
    }

    fn is_readable(&self, bytes: Span<'_>) -> bool {
        !self.arena.has_hole(bytes)
    }

    fn owe(&mut self, path: PathId) {
        self.with_packet_path(path, |packet, _| packet.owe())
            .unwrap_or_else(|| self.owe_connection(path, false));
    }

    fn debt(&mut self, path: PathId) -> u64 {
        self.with_packet_path(path, PacketPath::relay_owed);
        self.end(path).owed as u64
    }

    fn backlog(&mut self, path: PathId) -> u64 {
        self.with_packet_path(path, |packet, _| packet.backlog()).unwrap_or(0)
            + self.end(path).sending.bytes as u64
    }

    /// A modelled path already has little room.
    fn limit_unsent(&mut self, _: PathId, _: usize) {}

    fn read(&mut self, path: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        self.read_control_socket(path, receiver).unwrap_or_else(|| self.read_connection(path, receiver))
    }

    fn health(&mut self, path: PathId) -> Health {
        let (index, side) = self.find(path);
        self.network.carry(index);
        let connection = &self.network.connections[index];
        match connection.progress {
            Progress::Connecting | Progress::Refused => Health::Connecting,
            _ if connection.ends[side].sending.records.is_empty() => Health::Idle,
            _ if self.network.is_cut(index) => Health::Silent(self.network.now - connection.heard),
            _ => Health::Busy,
        }
    }

    fn has_hung_up(&mut self, path: PathId) -> bool {
        let end = self.end(path);
        end.failed.is_some() || matches!(end.arrived.records.back(), Some(Record::HangUp))
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.first_adapter()
    }

    fn say_goodbye(&mut self, path: PathId) {
        self.with_packet_path(path, PacketPath::relay_owed);
        if self.network.hosts[self.host].goodbyes.insert(path) {
            self.write(path, false, || Record::Goodbye);
            self.network.carry(self.find(path).0);
        }
    }

    fn close(&mut self, path: PathId) {
        self.with_packet_path(path, PacketPath::flush);
        self.drop_packet_path(path);
        self.network.let_go(self.host, path, false);
    }

    fn abort(&mut self, path: PathId) -> bool {
        let connected = self.network.connections[self.find(path).0].progress == Progress::Connected;
        self.drop_packet_path(path);
        self.network.let_go(self.host, path, true);
        connected
    }
}

fn deliver(receiver: &mut impl Receiver, lane: u8, mut bytes: &[u8], arena: &Arena) -> Result<(), Closed> {
    while !bytes.is_empty() {
        let mut unwritable = false;
        receiver.chunk(lane, |place| {
            assert!(!place.is_empty(), "no place for a chunk");
            arena.check_live(place.as_span());
            unwritable = arena.has_hole(place.take(bytes.len()).as_span());
            let copied = if unwritable { 0 } else { place.copy_from(bytes.into()) };
            bytes = &bytes[copied..];
            copied
        })?;
        if unwritable {
            receiver.unwritable(lane)?;
        }
    }
    Ok(())
}

impl Sink for Port<'_> {
    fn dial(&mut self, link: LinkId, to: Destination) {
        self.links.dial(&mut self.paths, link, to);
    }

    fn send(&mut self, link: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.links.send(&mut self.paths, link, header, payload)
    }

    fn send_long(&mut self, link: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.send(link, header, payload)
    }

    fn push(
        &mut self,
        link: LinkId,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable> {
        self.links.push(&mut self.paths, link, lane, bytes, loan)
    }

    fn hold(&mut self, link: LinkId, send: Held) -> bool {
        self.links.hold(&mut self.paths, link, send)
    }

    fn owe(&mut self, link: LinkId, debt: Debt) {
        self.links.owe(&mut self.paths, link, debt);
    }

    fn eager_max(&self, _: LinkId) -> usize {
        self.paths.network.shape.eager_max
    }

    fn moves_ahead(&mut self, link: LinkId, len: usize) -> bool {
        let path = self.links.first_path(link).filter(|_| self.links.may_move_ahead(link));
        path.and_then(|path| {
            self.paths.with_packet_path(path, |packet, device| packet.moves_ahead(device, len))
        }) == Some(true)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.paths.rdma()
    }

    fn is_negotiating(&self, link: LinkId) -> bool {
        self.links.is_negotiating(link)
    }

    fn hang_up(&mut self, link: LinkId) {
        self.links.hang_up(&mut self.paths, link);
    }
}
