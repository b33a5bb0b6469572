//! Two engines that speak stock libfabric's wire to each other, over streams that take and give bytes in any amounts.
//!
//! One seed draws the work, and whether it has cancels, bad keys and closed regions, which may cut a connection. With
//! none of those, everything must succeed.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;

use fastrand::Rng;
use ripstop_engine::{
    Cause, Completion, Debt, Destination, Ending, Engine, Header, Kind, Label, Lane, Level, LinkId, Loan,
    Options, PeerId, Peers, Region, Remote, Reporter, Segment, Selector, Sink, Unreadable, Usage,
};
use ripstop_link::{Fault, PathId};
use ripstop_memory::{Gather, Span, SpanMut};
use ripstop_stock::{Staging, Stop, Streams, Translator, Unread};

use crate::arena::{Arena, FRESH, pattern};
use crate::ledger::Tally;
use crate::workload::{FIRST_SEGMENTED_SEED, cut_up};

const STEPS: usize = 400;
const TAGS: u64 = 3;
const LENGTHS: [usize; 8] = [0, 8, 300, 4096, 4097, 20_000, 70_000, 300_000];
/// The region that every read is of. Each write has one of its own, whose key is its number.
const SOURCE: u64 = u64::MAX;

#[derive(Default)]
struct Pipe {
    bytes: VecDeque<u8>,
    has_ended: bool,
    /// Its reader has closed its socket, so it never fills.
    is_abandoned: bool,
}

#[derive(Default)]
struct Endings(Vec<Completion>);

impl Reporter for Endings {
    fn report(&mut self, completion: &Completion, _: &Peers) {
        self.0.extend((!completion.kind.is_remote()).then_some(completion));
    }
}

struct Host {
    engine: Engine<Endings>,
    peer: PeerId,
    link: Option<(LinkId, Translator)>,
}

/// One host's ends of the two pipes.
struct Ends<'a> {
    outgoing: &'a mut Pipe,
    incoming: &'a mut Pipe,
    capacity: usize,
    arena: &'a Arena,
    random: &'a mut Rng,
}

impl Streams for Ends<'_> {
    fn write(&mut self, _: PathId, head: &[u8], payload: Span<'_>) -> bool {
        assert!(!self.outgoing.has_ended, "a write after the end of a stream");
        self.arena.check_live(payload);
        (self.outgoing.is_abandoned || self.outgoing.bytes.len() < self.capacity) && {
            self.outgoing.bytes.extend(head.iter().chain(&payload.to_vec()));
            true
        }
    }

    fn write_some(&mut self, path: PathId, bytes: Span<'_>) -> Result<usize, Unreadable> {
        let bytes = bytes.take(self.random.usize(1..=self.capacity.max(5000)));
        Ok(if self.write(path, &[], bytes) { bytes.len() } else { 0 })
    }

    fn end_stream(&mut self, _: PathId) {
        self.outgoing.has_ended = true;
    }

    fn read_some(&mut self, _: PathId, place: SpanMut<'_>, rest: &mut [u8]) -> Result<usize, Unread> {
        if self.incoming.bytes.is_empty() && self.incoming.has_ended {
            return Err(Unread::Ended(Fault::HungUp));
        }
        self.arena.check_live(place.as_span());
        let most =
            [self.random.usize(1..40), self.random.usize(1..10_000), usize::MAX][self.random.usize(..3)];
        let len = most.min(place.len() + rest.len()).min(self.incoming.bytes.len());
        let bytes: Vec<u8> = self.incoming.bytes.drain(..len).collect();
        let placed = place.copy_from(bytes.as_slice().into());
        rest[..len - placed].copy_from_slice(&bytes[placed..]);
        Ok(len)
    }
}

struct Port<'a> {
    translator: &'a mut Translator,
    ends: Ends<'a>,
    eager_max: usize,
}

impl Sink for Port<'_> {
    fn dial(&mut self, _: LinkId, _: Destination) {
        unreachable!("nothing is posted without a link");
    }

    fn send(&mut self, _: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.translator.send(&mut self.ends, header, payload)
    }

    fn push(&mut self, _: LinkId, lane: Lane, bytes: Span<'_>, _: Option<Loan>) -> Result<usize, Unreadable> {
        self.translator.push(&mut self.ends, lane, bytes)
    }

    fn owe(&mut self, _: LinkId, _: Debt) {}

    fn eager_max(&self, _: LinkId) -> usize {
        self.eager_max
    }

    fn hang_up(&mut self, _: LinkId) {
        unreachable!("no link is retiring");
    }
}

#[derive(Clone, Copy)]
enum Work {
    Send { tag: Option<u64> },
    Receive { tag: Option<u64> },
    Read { offset: usize },
    Write { region: SpanMut<'static>, level: Level },
}

struct Operation {
    host: usize,
    work: Work,
    buffer: SpanMut<'static>,
    /// Its failure, once it has ended.
    ending: Option<Option<Cause>>,
    /// Of a send: a receive has taken it.
    is_received: bool,
    /// Of a write: its region has been closed.
    is_revoked: bool,
}

struct World<'a> {
    hosts: [Host; 2],
    pipes: [Pipe; 2],
    /// By number, which is the context, the pattern and a message's data.
    operations: Vec<Operation>,
    /// For each receiver and tag: which message each receive has taken.
    received: BTreeMap<(usize, Option<u64>), BTreeMap<u64, u64>>,
    has_faults: bool,
    is_segmented: bool,
    budget: usize,
    capacity: usize,
    eager_max: usize,
    staging: Staging,
    arena: &'a mut Arena,
    random: Rng,
    tally: &'a mut Tally,
}

fn address(host: usize) -> SocketAddr {
    ([10, 0, 0, 1 + host as u8], 1).into()
}

pub fn play(seed: u64, arena: &mut Arena, tally: &mut Tally) {
    arena.reset();
    let mut random = Rng::with_seed(seed);
    let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
    let (budget, capacity) = (pick(&[16 << 10, 1 << 20, 64 << 20]), pick(&[1, 3000, 1 << 20]));
    let (eager_max, has_faults) = (pick(&[0, 5000, usize::MAX]), pick(&[0, 1]) == 1);
    let hosts = [0, 1].map(|host| {
        let mut engine = Engine::new(Endings::default(), budget);
        engine.expose(SOURCE, Region::new(arena.holding(pattern(0, 400_000)), 0, true, false));
        Host { peer: engine.hold_peer(address(1 - host)), engine, link: None }
    });
    let (pipes, operations, received, staging) = Default::default();
    let mut world = World {
        hosts,
        pipes,
        operations,
        received,
        has_faults,
        is_segmented: seed >= FIRST_SEGMENTED_SEED,
        budget,
        capacity,
        eager_max,
        staging,
        arena,
        random,
        tally,
    };
    let polls = world.random.usize(1..12);
    for _ in 0..STEPS {
        world.connect();
        let host = world.random.usize(..2);
        match world.random.usize(..8 + polls) {
            0..3 => world.send(host),
            3 | 4 => {
                let tag = world.tag();
                world.receive(host, tag)
            }
            5 | 6 => world.transfer(host),
            7 if has_faults && world.random.u8(..4) == 0 => world.disturb(host),
            _ => drop(world.poll(host)),
        }
        world.collect(host);
    }
    world.calm();
    world.audit();
}

impl World<'_> {
    fn tag(&mut self) -> Option<u64> {
        Some(self.random.u64(..=TAGS)).filter(|&tag| tag < TAGS)
    }

    fn length(&mut self) -> usize {
        let kinds = self.random.usize(1..=LENGTHS.len());
        LENGTHS[self.random.usize(..kinds)]
    }

    /// Makes a connection once both ends are done with the last.
    fn connect(&mut self) {
        if self.hosts.iter().all(|host| host.link.is_none()) {
            self.pipes = Default::default();
            for (index, host) in self.hosts.iter_mut().enumerate() {
                let id = host.engine.accept(address(1 - index), false);
                host.engine.translate(id, true);
                host.link = Some((id, Translator::new(id, PathId::default(), self.budget)));
            }
        }
    }

    /// Gives `None` if the host has no link.
    fn with<T>(
        &mut self,
        host: usize,
        work: impl FnOnce(&mut Engine<Endings>, &mut Port<'_>, &mut Staging) -> T,
    ) -> Option<T> {
        let [outgoing, incoming] = self.pipes.get_disjoint_mut([host, 1 - host]).expect("there are two");
        let ends =
            Ends { outgoing, incoming, capacity: self.capacity, arena: self.arena, random: &mut self.random };
        let Host { engine, link, .. } = &mut self.hosts[host];
        let mut port = Port { translator: &mut link.as_mut()?.1, ends, eager_max: self.eager_max };
        Some(work(engine, &mut port, &mut self.staging))
    }

    fn add(&mut self, host: usize, work: Work, buffer: SpanMut<'static>) {
        self.operations.push(Operation {
            host,
            work,
            buffer,
            ending: None,
            is_received: false,
            is_revoked: false,
        });
    }

    fn options(&mut self) -> Options {
        let level = [Level::Sent, Level::Sent, Level::Delivered, Level::Matched][self.random.usize(..4)];
        Options { context: self.operations.len() as u64, level, ..Options::default() }
    }

    fn send(&mut self, host: usize) {
        let (tag, len, options, peer) = (self.tag(), self.length(), self.options(), self.hosts[host].peer);
        let buffer = self.arena.holding(pattern(options.context, len));
        let (label, body) = (Label { tag, data: Some(options.context) }, Gather::from(buffer.as_span()));
        if self.with(host, |engine, port, _| engine.send(port, peer, label, &body, options)) == Some(Ok(())) {
            self.add(host, Work::Send { tag }, buffer);
        }
    }

    fn receive(&mut self, host: usize, tag: Option<u64>) {
        let len = if self.random.u8(..4) == 0 { self.length() } else { LENGTHS[LENGTHS.len() - 1] };
        let (buffer, options) = (self.arena.fresh(len), self.options());
        let selector = Selector { tag, ..Selector::default() };
        self.hosts[host].engine.receive(selector, buffer.into(), options).expect("there is room");
        self.add(host, Work::Receive { tag }, buffer);
    }

    fn segments(&mut self, remote: Remote, len: usize) -> Option<std::vec::IntoIter<Segment>> {
        (self.is_segmented && self.random.bool()).then(|| cut_up(&mut self.random, remote, len).into_iter())
    }

    fn transfer(&mut self, host: usize) {
        let (len, options, peer) = (self.length(), self.options(), self.hosts[host].peer);
        if self.random.bool() {
            let (offset, buffer) = (self.random.usize(..1000), self.arena.fresh(len));
            let remote = Remote { key: SOURCE, address: offset as u64 };
            let segments = self.segments(remote, len);
            if self.with(host, |engine, port, _| match segments {
                Some(segments) => engine.read_segments(port, peer, segments, &buffer.into(), options),
                None => engine.read(port, peer, remote, &buffer.into(), options),
            }) == Some(Ok(()))
            {
                self.add(host, Work::Read { offset }, buffer);
            }
            return;
        }
        let (region, buffer) = (self.arena.fresh(len), self.arena.holding(pattern(options.context, len)));
        let (remote, body) = (Remote { key: options.context, address: 0 }, Gather::from(buffer.as_span()));
        let segments = self.segments(remote, len);
        if self.with(host, |engine, port, _| match segments {
            Some(segments) => engine.write_segments(port, peer, segments, &body, None, options),
            None => engine.write(port, peer, remote, &body, None, options),
        }) == Some(Ok(()))
        {
            self.hosts[1 - host].engine.expose(remote.key, Region::new(region, 0, false, true));
            self.add(host, Work::Write { region, level: options.level }, buffer);
        }
    }

    /// Cancels one of the last operations, or closes its region.
    fn disturb(&mut self, host: usize) {
        let Some(number) = self.random.choice(self.operations.len().saturating_sub(8)..self.operations.len())
        else {
            return;
        };
        let operation = &mut self.operations[number];
        match operation.work {
            Work::Write { region, .. } if operation.host != host && !operation.is_revoked => {
                self.hosts[host].engine.revoke(number as u64);
                self.arena.retire(region);
                operation.is_revoked = true;
            }
            _ if self.random.bool() => drop(self.hosts[host].engine.abort(number as u64)),
            _ => drop(self.hosts[host].engine.cancel(number as u64)),
        }
    }

    fn poll(&mut self, host: usize) -> bool {
        let outcome = self.with(host, |engine, port, staging| {
            let received = port.translator.receive(engine, &mut port.ends, staging);
            received.map(|moved| moved | engine.transmit(port) | port.translator.is_woken())
        });
        match outcome {
            None => return false,
            Some(Ok(moved)) => return moved,
            Some(Err(stop)) => {
                assert!(self.has_faults && !matches!(stop, Stop::Broken(_)), "a connection ended: {stop:?}")
            }
        }
        let (id, translator) = self.hosts[host].link.take().expect("it has just been read");
        if let Some(cut) = translator.cut() {
            *self.tally.entry(format!("cut {cut:?}")).or_default() += 1;
        }
        self.pipes[host].has_ended = true;
        self.pipes[1 - host].is_abandoned = true;
        self.hosts[host].engine.handle_ending(id, Ending::Lost);
        true
    }

    fn collect(&mut self, host: usize) {
        for completion in std::mem::take(&mut self.hosts[host].engine.reporter().0) {
            let (number, cause) = (completion.context, completion.failure.map(|failure| failure.cause));
            let operation = &mut self.operations[number as usize];
            assert!(operation.ending.replace(cause).is_none(), "operation {number} ended twice");
            let (work, buffer) = (operation.work, operation.buffer);
            let bytes = buffer.as_span().to_vec();
            match (work, cause) {
                (Work::Receive { .. }, None | Some(Cause::Truncated)) => {
                    self.check_message(host, &completion, &bytes)
                }
                (Work::Receive { .. }, Some(Cause::Cancelled)) => {}
                (Work::Read { offset }, None) => {
                    assert!(bytes == pattern(0, offset + bytes.len())[offset..], "a wrong read")
                }
                (Work::Write { region, level: Level::Delivered | Level::Matched }, None)
                    if !operation.is_revoked =>
                {
                    assert!(region.as_span().to_vec() == bytes, "a write ended before it had landed")
                }
                (_, None) => {}
                (_, Some(_)) => {
                    assert!(self.has_faults, "operation {number} failed for no reason: {completion:?}")
                }
            }
            self.arena.retire(buffer);
            let kind = if let Kind::TaggedSend | Kind::Send = completion.kind {
                Kind::Send
            } else {
                completion.kind
            };
            *self
                .tally
                .entry(format!("{kind:?} {}", cause.map_or("succeeded".into(), |it| format!("{it:?}"))))
                .or_default() += 1;
        }
    }

    fn check_message(&mut self, host: usize, completion: &Completion, bytes: &[u8]) {
        let number = completion.data.expect("every message has its number");
        let send = &mut self.operations[number as usize];
        let Work::Send { tag } = send.work else { panic!("a message that nobody sent") };
        assert!(send.host != host && !std::mem::replace(&mut send.is_received, true), "a message came twice");
        assert_eq!(completion.len + completion.overflow, send.buffer.len());
        assert!(bytes[..completion.len] == *pattern(number, completion.len), "a message is wrong");
        assert!(self.has_faults || bytes[completion.len..].iter().all(|&byte| byte == FRESH));
        self.received.entry((host, tag)).or_default().insert(completion.context, number);
    }

    /// Gives every message a receive. One that has none may be holding up the payloads of those that have.
    fn calm(&mut self) {
        let mut moved = true;
        while std::mem::take(&mut moved) {
            for host in 0..2 {
                for tag in (0..TAGS).map(Some).chain([None]) {
                    if self.lacks_receives(host, tag) {
                        self.receive(host, tag);
                        moved = true;
                    }
                }
                moved |= self.poll(host);
                self.collect(host);
            }
        }
    }

    fn lacks_receives(&self, host: usize, tag: Option<u64>) -> bool {
        let count =
            |is_it: &dyn Fn(&Operation) -> bool| self.operations.iter().filter(|it| is_it(it)).count();
        count(&|it| {
            it.host == host
                && it.ending.is_none()
                && matches!(it.work, Work::Receive { tag: own } if own == tag)
        }) < count(&|it| {
            it.host != host && !it.is_received && matches!(it.work, Work::Send { tag: own } if own == tag)
        })
    }

    fn audit(mut self) {
        for (number, operation) in self.operations.iter().enumerate() {
            match operation.work {
                Work::Receive { .. } => {}
                _ if operation.ending.is_none() => panic!("operation {number} is stuck"),
                Work::Send { .. } => {
                    assert!(operation.is_received || self.has_faults, "message {number} was lost")
                }
                Work::Write { region, .. } if !self.has_faults => {
                    assert!(
                        region.as_span().to_vec() == pattern(number as u64, region.len()),
                        "write {number} was lost"
                    )
                }
                Work::Write { .. } | Work::Read { .. } => {}
            }
        }
        // A receive that is aborted gives its message to a later one.
        assert!(
            self.has_faults || self.received.values().all(|taken| taken.values().is_sorted()),
            "messages overtook"
        );
        for index in 0..2 {
            let host = &mut self.hosts[index];
            host.engine.cancel_all();
            host.link.take().into_iter().for_each(|(id, _)| host.engine.handle_ending(id, Ending::Lost));
            host.engine.release_peer(host.peer);
            assert_eq!(host.engine.usage(), Usage::default(), "state was left behind");
            self.collect(index);
        }
        assert!(
            self.operations.iter().all(|operation| operation.ending.is_some()),
            "an operation never ended"
        );
        self.arena.check_retired();
    }
}
