//! What the hosts' programs do.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use ripstop_engine::limits::{INJECT_MAX, SEGMENTS_MAX};
use ripstop_engine::{
    AtomicRequest, Label, Level, Limits, Offloading, Options, Peek, PeerId, Pool, PostError, Region,
    RegionTable, Remote, Segment, Selector,
};
use ripstop_memory::{Atomic, Datatype, Gather, Operator, Probe, Ranges, Scatter, SpanMut};

use crate::arena::{Arena, pattern};
use crate::ledger::{Ledger, Life, Record, URGENT_TAG, Wish, Work};
use crate::network::{Network, Stage, address};

/// The key of the region that holds each host's counter.
const COUNTER: u64 = u64::MAX;
pub const LEN_MAX: usize = 40_000;
/// Seeds from here on also have accesses and regions of several segments, and long injects.
pub const FIRST_SEGMENTED_SEED: u64 = 1_000_000;

/// Cuts a range into segments, of which some may be empty.
pub fn cut_up(random: &mut Rng, Remote { key, address }: Remote, len: usize) -> Vec<Segment> {
    let mut cuts: Vec<_> = (0..random.usize(1..SEGMENTS_MAX)).map(|_| random.usize(..=len)).collect();
    cuts.extend([0, len]);
    cuts.sort_unstable();
    let segment = |ends: &[usize]| Segment {
        remote: Remote { key, address: address + ends[0] as u64 },
        len: ends[1] - ends[0],
    };
    cuts.windows(2).map(segment).collect()
}

pub struct Program {
    pub life: Life,
    pub peers: Vec<PeerId>,
    pub counter: SpanMut<'static>,
    pub regions: Vec<Exposed>,
    /// If it chooses the regions' keys.
    table: Option<Arc<RegionTable>>,
    /// The peeks that have claimed a message.
    pub claims: Vec<usize>,
}

/// A region, whose parts are given out to one operation after another.
pub struct Exposed {
    key: u64,
    memory: SpanMut<'static>,
    used: usize,
    /// Whether it permits reads, and writes.
    permits: [bool; 2],
    operations: Vec<usize>,
}

/// What peers call a region's first byte.
const BASE: u64 = 1000;

pub struct World<'a> {
    pub limits: Limits,
    /// If there is one, all hosts share their receives.
    pub pool: Option<Pool>,
    pub network: Network,
    pub programs: Vec<Program>,
    pub ledger: Ledger,
    pub arena: &'a mut Arena,
    pub random: Rng,
    pub is_segmented: bool,
}

impl World<'_> {
    pub fn start(&mut self, host: usize) {
        self.network.start(host, self.limits);
        let fallbacks: Vec<_> =
            (0..self.network.hosts.len()).map(|peer| self.network.fallback(peer)).collect();
        let (hosts, counter) = (self.network.hosts.len(), self.arena.fresh(8));
        let registrar = self.network.hosts[host].packets.as_ref().map(|packets| packets.registrar.clone());
        let offloading = registrar.filter(|_| self.random.u8(..4) > 0).map(|registrar| Offloading {
            only_long: self.random.u8(..8) == 0,
            embedding: self.random.bool().then(|| (registrar, self.random.u32(..))),
        });
        let table = offloading.map(|offloading| RegionTable::new(Some(offloading)));
        let peers = self.network.with(host, self.arena, |engine, _| {
            table.iter().for_each(|table| engine.share_regions(table.clone(), 0));
            engine.allow_injects(INJECT_MAX);
            if host % 3 < 2 {
                engine.let_rma_pass_sends();
            }
            if self.ledger.datagrams {
                engine.send_datagrams();
            }
            if host % 2 == 1 {
                engine.order_after_reads();
            }
            if self.pool.is_some() {
                engine.join_pool();
            }
            engine.expose(COUNTER, Region::new(counter, 0, true, true));
            let peers: Vec<_> = (0..hosts).map(|peer| engine.hold_peer(address(peer))).collect();
            peers.iter().zip(fallbacks).for_each(|(&peer, fallback)| engine.set_fallback(peer, fallback));
            peers
        });
        let life = (host, self.programs.get(host).map_or(0, |program| program.life.1 + 1));
        let program = Program { life, peers, counter, regions: Vec::new(), table, claims: Vec::new() };
        match self.programs.get_mut(host) {
            Some(old) => *old = program,
            None => self.programs.push(program),
        }
    }

    pub fn is_open(&self, host: usize) -> bool {
        self.network.hosts[host].engine.is_some() && self.network.hosts[host].stage == Stage::Open
    }

    /// Hands a host's completions to the ledger.
    pub fn collect(&mut self, host: usize) {
        if let Some(pool) = &mut self.pool {
            self.network.with(host, self.arena, |engine, _| engine.draw(pool, true));
        }
        for (hosts, reason) in std::mem::take(&mut self.network.endings) {
            self.ledger.note_ending(hosts, &reason, self.network.outage, self.network.shape.timeout);
        }
        let Some(engine) = &mut self.network.hosts[host].engine else { return };
        let (life, mut gaps) =
            (self.programs[host].life, VecDeque::from(std::mem::take(&mut engine.reporter().gaps)));
        let mut completions = std::mem::take(&mut engine.reporter().completions).into_iter();
        for position in 0.. {
            while let Some((gap, peer, _)) = gaps.pop_front_if(|&mut (.., before)| before <= position) {
                self.ledger.note_gap(host, peer, gap);
            }
            match completions.next() {
                Some((completion, _)) if completion.kind.is_remote() => {}
                Some((completion, source)) => self.ledger.complete(life, &completion, source, self.arena),
                None => break,
            }
        }
    }

    fn len(&mut self) -> usize {
        match self.random.u8(..8) {
            0..4 => self.random.usize(..100),
            4 => self.random.usize(4090..4100),
            5 => self.random.usize(..4096),
            _ => self.random.usize(..=LEN_MAX),
        }
    }

    fn tag(&mut self) -> Option<u64> {
        self.random.u64(..5).checked_sub(1)
    }

    pub fn wish(&mut self) -> Wish {
        let source = self.random.bool().then(|| self.random.usize(..self.programs.len()));
        Wish { source, tag: self.tag(), ignore: if self.random.bool() { 0 } else { self.random.u64(..16) } }
    }

    fn options(&mut self) -> Options {
        let level = [Level::Sent, Level::Sent, Level::Delivered, Level::Matched][self.random.usize(..4)];
        Options {
            context: self.ledger.records.len() as u64,
            level,
            fence: self.random.u8(..30) == 0,
            ..Options::default()
        }
    }

    /// A buffer in one piece or in two.
    fn pieces(&mut self, span: SpanMut<'static>) -> [SpanMut<'static>; 2] {
        let cut = if self.random.u8(..4) == 0 { self.random.usize(..=span.len()) } else { 0 };
        [span.take(cut), span.skip(cut)]
    }

    fn settle(
        &mut self,
        host: usize,
        posted: Result<(), PostError>,
        work: Work,
        buffer: SpanMut<'static>,
    ) -> bool {
        self.settle_as(host, posted, (work, buffer), |_| {})
    }

    fn settle_as(
        &mut self,
        host: usize,
        posted: Result<(), PostError>,
        (work, buffer): (Work, SpanMut<'static>),
        mark: impl FnOnce(&mut Record),
    ) -> bool {
        match posted {
            Ok(()) => {
                self.ledger.add(self.programs[host].life, work, buffer);
                mark(self.ledger.records.last_mut().expect("it has just been added"));
            }
            Err(error) => {
                let awaits_welcome = self.network.with(host, self.arena, |_, port| {
                    port.links.list().any(|(link, ..)| port.links.is_negotiating(link))
                });
                // The usual limits are far above what a seed posts.
                let may_be_full = self.limits.transmits.total < 1000 || awaits_welcome;
                assert!(error == PostError::Full && may_be_full, "{error}")
            }
        }
        self.collect(host);
        posted.is_ok()
    }

    pub fn send(&mut self, host: usize, to: usize) {
        let (len, tag, mut options) = (self.len(), self.tag(), self.options());
        let len = if self.ledger.datagrams { len % 4097 } else { len };
        options.inject = len <= if self.is_segmented { INJECT_MAX } else { 4096 } && self.random.u8(..3) == 0;
        options.silent = options.inject && options.level != Level::Matched && self.random.bool();
        options.unqueued = options.silent && len <= 4096 && self.random.u8(..4) == 0;
        options.urgent = tag == Some(URGENT_TAG);
        options.fence &= !options.urgent;
        let buffer = self.arena.holding(pattern(options.context, len));
        let body: Gather = self.pieces(buffer).map(SpanMut::as_span).into_iter().collect();
        let (peer, label) = (self.programs[host].peers[to], Label { tag, data: Some(options.context) });
        let posted = self
            .network
            .with(host, self.arena, |engine, port| engine.send(port, peer, label, &body, options));
        if options.inject {
            self.arena.retire(buffer);
        }
        if options.unqueued && posted == Err(PostError::Full) {
            return self.collect(host);
        }
        self.settle_as(host, posted, (Work::Send { to, tag }, buffer), |it| it.owed = options.silent);
    }

    fn selector(&self, host: usize, wish: Wish) -> Selector {
        Selector {
            source: wish.source.map(|peer| self.programs[host].peers[peer]),
            tag: wish.tag,
            ignore: wish.ignore,
        }
    }

    pub fn receive(&mut self, host: usize, wish: Wish) {
        let (selector, options) = (self.selector(host, wish), self.options());
        let len = if self.random.u8(..4) == 0 { self.len() } else { LEN_MAX };
        let (buffer, form) = (self.arena.fresh(len), self.random.u8(..6));
        let (scatter, min_free): (Scatter, _) = (self.pieces(buffer).into_iter().collect(), self.len());
        if let Some(pool) = &mut self.pool {
            let posted = pool.receive(wish.tag, wish.ignore, scatter, options);
            let work = Work::Receive(Wish { source: None, ..wish });
            self.settle_as(host, posted, (work, buffer), |it| it.pooled = true);
            return (0..self.programs.len()).for_each(|host| self.collect(host));
        }
        let (many, fitted) = (form < 2 && wish.tag.is_none(), form == 2);
        let posted = self.network.with(host, self.arena, |engine, _| match form {
            _ if many => engine.receive_many(selector.source, buffer, min_free, options),
            _ if fitted => {
                engine.reporter().rooms.insert(options.context, buffer);
                engine.receive_fitted(selector, options)
            }
            3 | 4 if engine.try_receive(selector, buffer, options) => Ok(()),
            _ => engine.receive(selector, scatter, options),
        });
        self.settle_as(host, posted, (Work::Receive(wish), buffer), |it| it.gives_back = many || fitted);
    }

    pub fn peek(&mut self, host: usize) {
        let (wish, options) = (self.wish(), self.options());
        let (selector, action) =
            (self.selector(host, wish), [Peek::Look, Peek::Claim, Peek::Discard][self.random.usize(..3)]);
        // A claim is found by its context, so its receive's place in the ledger is kept for it now.
        let claim = Options { context: options.context + u64::from(action == Peek::Claim), ..options };
        let found = self.network.with(host, self.arena, |engine, _| {
            engine.peek(selector, action, claim).expect("a fresh context");
            let (completion, _) = engine.reporter().completions.last_mut().expect("a peek ends at once");
            completion.context = options.context;
            completion.failure.is_none()
        });
        self.settle(host, Ok(()), Work::Peek(wish, action == Peek::Discard), SpanMut::EMPTY);
        if found && action == Peek::Claim {
            let buffer = self.arena.fresh(LEN_MAX);
            self.ledger.add(self.programs[host].life, Work::Receive(wish), buffer);
            self.programs[host].claims.push(claim.context as usize);
        }
    }

    pub fn receive_claimed(&mut self, host: usize) {
        let Some(index) = self.programs[host].claims.pop() else { return };
        let (buffer, options) =
            (self.ledger.records[index].buffer, Options { context: index as u64, ..Options::default() });
        self.network
            .with(host, self.arena, |engine, _| engine.receive_claimed(buffer.into(), options))
            .expect("a claim");
        self.collect(host);
    }

    /// Makes sure that the host's newest region has `len` bytes that no operation has been given.
    fn make_room(&mut self, host: usize, len: usize) {
        let newest = self.programs[host].regions.last();
        if newest.is_some_and(|it| it.memory.len() - it.used >= len) {
            return;
        }
        let spares = if self.network.adapters.is_some() { 5 } else { 2 };
        let (key, spare) = (self.random.u64(..COUNTER), self.random.usize(..spares) * LEN_MAX);
        let (memory, permits) = (self.arena.fresh(len + spare), [(); 2].map(|()| self.random.u8(..20) > 0));
        let region = if self.is_segmented && self.random.bool() {
            let parts = cut_up(&mut self.random, Remote { key, address: 0 }, memory.len());
            let parts = parts.iter().map(|part| memory.skip(part.remote.address as usize).take(part.len));
            let probe = self.random.bool().then_some::<Probe>(|_, _| true);
            Region::of_ranges(Ranges::of(parts, probe), BASE, permits[0], permits[1])
        } else {
            Region::new(memory, BASE, permits[0], permits[1])
        };
        let key = match &self.programs[host].table {
            Some(table) => table.insert_anywhere(region, key, self.random.u8(..4) > 0).expect("a new key"),
            None => self.network.with(host, self.arena, |engine, _| (engine.expose(key, region), key).1),
        };
        self.collect(host);
        self.programs[host].regions.push(Exposed { key, memory, used: 0, permits, operations: Vec::new() });
    }

    /// A read or a write, on a part of a region that others may be using too.
    pub fn transfer(&mut self, host: usize, to: usize) {
        let (len, options, writes) = (self.len(), self.options(), self.random.bool());
        let (bytes, within) = (pattern(options.context, len), self.random.u8(..20) > 0);
        let buffer = if writes { self.arena.holding(bytes) } else { self.arena.fresh(len) };
        let (mut target, mut remote, mut deniable) = (SpanMut::EMPTY, Remote { key: 0, address: 0 }, true);
        if self.is_open(to) {
            self.make_room(to, len);
            let region = self.programs[to].regions.last_mut().expect("room has just been made");
            let offset = if within { region.used } else { region.memory.len() - len + 1 };
            target = region.memory.skip(region.used).take(len);
            if !writes {
                target.copy_from(bytes.into());
            }
            remote = Remote { key: region.key, address: BASE + offset as u64 };
            deniable = !(within && region.permits[usize::from(writes)]);
            region.used += len;
        }
        let (peer, pieces, quick) = (self.programs[host].peers[to], self.pieces(buffer), self.random.bool());
        let is_listed = self.is_segmented && self.random.bool();
        let segments = if is_listed { cut_up(&mut self.random, remote, len) } else { Vec::new() }.into_iter();
        let inject = is_listed && writes && len <= INJECT_MAX && self.random.bool();
        let posted = self.network.with(host, self.arena, |engine, port| match writes {
            true if is_listed => {
                let body = pieces.map(SpanMut::as_span).into_iter().collect();
                engine.write_segments(port, peer, segments, &body, None, Options { inject, ..options })
            }
            false if is_listed => {
                engine.read_segments(port, peer, segments, &pieces.into_iter().collect(), options)
            }
            true if quick && engine.try_write(port, peer, remote, buffer.as_span(), None, options) => Ok(()),
            true => {
                let body = pieces.map(SpanMut::as_span).into_iter().collect();
                engine.write(port, peer, remote, &body, None, options)
            }
            false => engine.read(port, peer, remote, &pieces.into_iter().collect(), options),
        });
        if inject {
            self.arena.retire(buffer);
        }
        let work = if writes { Work::Write { to, target } } else { Work::Read { to, target } };
        if self.settle_as(host, posted, (work, buffer), |it| it.deniable = deniable) && self.is_open(to) {
            let region = self.programs[to].regions.last_mut().expect("it is still exposed");
            region.operations.push(options.context as usize);
        }
    }

    pub fn add(&mut self, host: usize, to: usize) {
        static ONE: [u8; 8] = 1u64.to_ne_bytes();
        let (buffer, options, peer) = (self.arena.fresh(8), self.options(), self.programs[host].peers[to]);
        let request = AtomicRequest {
            atomic: Atomic::new(Operator::Sum, Datatype::U64).expect("integers have sums"),
            operands: ripstop_memory::Span::from(&ONE[..]).into(),
            comparands: Gather::EMPTY,
            result: Some(buffer.into()),
            data: None,
        };
        let remote = Remote { key: COUNTER, address: 0 };
        let posted = self
            .network
            .with(host, self.arena, |engine, port| engine.atomic(port, peer, remote, &request, options));
        self.settle(host, posted, Work::Add { to }, buffer);
    }

    /// The operations of a host that have been posted and have not ended.
    pub fn unfinished(&self, host: usize) -> Vec<usize> {
        let Program { life, claims, .. } = &self.programs[host];
        let records = self.ledger.records.iter().enumerate();
        let open = records
            .filter(|(index, record)| record.life == *life && record.is_open() && !claims.contains(index));
        open.map(|(index, _)| index).collect()
    }

    pub fn cancel(&mut self, host: usize, index: usize) {
        let record = &mut self.ledger.records[index];
        if record.owed {
            return;
        }
        let is_receive = matches!(record.work, Work::Receive(_));
        // As the Rust API does.
        record.gives_back |= is_receive && self.random.u8(..4) == 0;
        record.cancelled = true;
        let (context, aborts) = (index as u64, record.gives_back);
        let holders = if record.pooled { 0..self.programs.len() } else { host..host + 1 };
        let found = holders.into_iter().any(|host| {
            let found = self.network.with(host, self.arena, |engine, _| {
                self.pool.as_mut().is_some_and(|pool| engine.cancel_pooled(pool, context))
                    || if aborts { engine.abort(context) } else { engine.cancel(context) }
            });
            self.collect(host);
            found
        });
        assert!(found, "nothing to cancel");
        let may_be_late = is_receive && !aborts;
        assert!(may_be_late || !self.ledger.records[index].is_open(), "a cancel must not need the peer");
    }

    /// Spoils a byte of the memory at either end of an operation.
    pub fn make_hole(&mut self, index: usize) {
        let record = &self.ledger.records[index];
        let memory = match record.work {
            Work::Write { target, .. } | Work::Read { target, .. } if self.random.bool() => target,
            _ => record.buffer,
        };
        self.arena.make_hole(memory.skip(self.random.usize(..=memory.len())));
    }

    /// Removes a peer's address, as far as the engine can tell.
    pub fn disown(&mut self, host: usize, peer: usize) {
        let Program { life, ref peers, .. } = self.programs[host];
        for record in self.ledger.records.iter_mut().filter(|it| it.life == life || it.pooled) {
            if let (Work::Receive(wish), true) = (record.work, record.is_open())
                && (wish.source == Some(peer) || record.cancelled)
            {
                (record.disowned, record.gives_back) = (true, true);
            }
        }
        self.network.with(host, self.arena, |engine, _| engine.disown(peers[peer]));
        self.collect(host);
    }

    pub fn revoke(&mut self, host: usize, position: usize) {
        let Exposed { key, memory, operations, .. } = self.programs[host].regions.remove(position);
        if let Some(engine) = &mut self.network.hosts[host].engine {
            engine.revoke(key);
        }
        self.network.review(host, self.arena);
        operations.into_iter().for_each(|index| self.ledger.records[index].deniable = true);
        self.arena.retire(memory);
    }
}
