//! What the hosts' programs do.

use fastrand::Rng;
use ripstop_engine::{
    AtomicRequest, Label, Level, Options, Peek, PeerId, PostError, Region, Remote, Selector,
};
use ripstop_memory::{Atomic, Datatype, Gather, Operator, Scatter, SpanMut};

use crate::arena::{Arena, pattern};
use crate::ledger::{Ledger, Life, Wish, Work};
use crate::network::{Network, address};

/// The key of the region that holds each host's counter.
const COUNTER: u64 = u64::MAX;
pub const LEN_MAX: usize = 40_000;

pub struct Program {
    pub life: Life,
    pub peers: Vec<PeerId>,
    pub counter: SpanMut<'static>,
    /// Its regions, by the context of the one operation that each is for.
    pub regions: Vec<(usize, SpanMut<'static>)>,
    /// The peeks that have claimed a message.
    pub claims: Vec<usize>,
}

pub struct World<'a> {
    pub network: Network,
    pub programs: Vec<Program>,
    pub ledger: Ledger,
    pub arena: &'a mut Arena,
    pub random: Rng,
}

impl World<'_> {
    pub fn start(&mut self, host: usize, budget: usize) {
        self.network.start(host, budget);
        let (hosts, counter) = (self.network.hosts.len(), self.arena.fresh(8));
        let peers = self.network.with(host, self.arena, |engine, _| {
            engine.expose(COUNTER, Region::new(counter, 0, true, true));
            (0..hosts).map(|peer| engine.hold_peer(address(peer))).collect()
        });
        let life = (host, self.programs.get(host).map_or(0, |program| program.life.1 + 1));
        let program = Program { life, peers, counter, regions: Vec::new(), claims: Vec::new() };
        match self.programs.get_mut(host) {
            Some(old) => *old = program,
            None => self.programs.push(program),
        }
    }

    pub fn is_open(&self, host: usize) -> bool {
        self.network.hosts[host].engine.is_some() && !self.network.hosts[host].closing
    }

    /// Hands a host's completions to the ledger.
    pub fn collect(&mut self, host: usize) {
        let Some(engine) = &mut self.network.hosts[host].engine else { return };
        for (completion, source) in std::mem::take(&mut engine.reporter().0) {
            if !completion.kind.is_remote() {
                self.ledger.complete(self.programs[host].life, &completion, source, self.arena);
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
        assert!(matches!(posted, Ok(()) | Err(PostError::Full)), "{posted:?}");
        if posted.is_ok() {
            self.ledger.add(self.programs[host].life, work, buffer);
        }
        self.collect(host);
        posted.is_ok()
    }

    pub fn send(&mut self, host: usize, to: usize) {
        let (len, tag, mut options) = (self.len(), self.tag(), self.options());
        options.inject = len <= 4096 && self.random.u8(..4) == 0;
        let buffer = self.arena.holding(pattern(options.context, len));
        let body: Gather = self.pieces(buffer).map(SpanMut::as_span).into_iter().collect();
        let (peer, label) = (self.programs[host].peers[to], Label { tag, data: Some(options.context) });
        let posted = self
            .network
            .with(host, self.arena, |engine, port| engine.send(port, peer, label, &body, options));
        assert!(posted.is_ok() || options.inject, "only an inject is turned away below the table's limit");
        if options.inject {
            self.arena.retire(buffer);
        }
        self.settle(host, posted, Work::Send { to, tag }, buffer);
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
        let (buffer, many) = (self.arena.fresh(len), wish.tag.is_none() && self.random.u8(..3) == 0);
        let (scatter, min_free): (Scatter, _) = (self.pieces(buffer).into_iter().collect(), self.len());
        let posted = self.network.with(host, self.arena, |engine, _| match many {
            true => engine.receive_many(selector.source, buffer, min_free, options),
            false => engine.receive(selector, scatter, options),
        });
        self.settle(host, posted, Work::Receive(wish), buffer);
    }

    pub fn peek(&mut self, host: usize) {
        let (wish, options) = (self.wish(), self.options());
        let (selector, action) =
            (self.selector(host, wish), [Peek::Look, Peek::Claim, Peek::Discard][self.random.usize(..3)]);
        // A claim is found by its context, so its receive's place in the ledger is kept for it now.
        let claim = Options { context: options.context + u64::from(action == Peek::Claim), ..options };
        let found = self.network.with(host, self.arena, |engine, _| {
            engine.peek(selector, action, claim).expect("a fresh context");
            let (completion, _) = engine.reporter().0.last_mut().expect("a peek ends at once");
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

    /// A read or a write, on a region that is made for it.
    pub fn transfer(&mut self, host: usize, to: usize) {
        let (len, options, writes) = (self.len(), self.options(), self.random.bool());
        let [full, empty] = [self.arena.holding(pattern(options.context, len)), self.arena.fresh(len)];
        let (buffer, target) = if writes { (full, empty) } else { (empty, full) };
        let (permitted, within) = (self.random.u8(..20) > 0, self.random.u8(..20) > 0);
        let exposed = self.is_open(to);
        if exposed {
            let region = Region::new(target, 1000, permitted != writes, permitted == writes);
            self.network.with(to, self.arena, |engine, _| engine.expose(options.context, region));
            self.collect(to);
            self.programs[to].regions.push((options.context as usize, target));
        }
        let (peer, remote) = (
            self.programs[host].peers[to],
            Remote { key: options.context, address: 1001 - u64::from(within) },
        );
        let pieces = self.pieces(buffer);
        let posted = self.network.with(host, self.arena, |engine, port| match writes {
            true => engine.write(
                port,
                peer,
                remote,
                &pieces.map(SpanMut::as_span).into_iter().collect(),
                None,
                options,
            ),
            false => engine.read(port, peer, remote, &pieces.into_iter().collect(), options),
        });
        assert!(self.settle(
            host,
            posted,
            if writes { Work::Write { to, target } } else { Work::Read { to } },
            buffer
        ));
        self.ledger.records[options.context as usize].deniable = !(permitted && within && exposed);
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
        self.ledger.records[index].cancelled = true;
        assert!(
            self.network.with(host, self.arena, |engine, _| engine.cancel(index as u64)),
            "nothing to cancel"
        );
        self.collect(host);
        assert!(!self.ledger.records[index].is_open(), "a cancel must not need the peer");
    }

    pub fn revoke(&mut self, host: usize, position: usize) {
        let (index, memory) = self.programs[host].regions.swap_remove(position);
        if let Some(engine) = &mut self.network.hosts[host].engine {
            engine.revoke(index as u64);
        }
        self.ledger.records[index].deniable = true;
        self.arena.retire(memory);
    }
}
