//! One seed: a while of work and faults, and then a calm in which everything must finish and be freed.

use std::time::Duration;

use fastrand::Rng;
use ripstop_engine::limits::{BUFFERED_MAX, FRAME_PAYLOAD_MAX, Quota};
use ripstop_engine::{Limits, Pool, Usage};
use ripstop_link::Sizes;
use ripstop_transport::verbs;

use crate::arena::Arena;
use crate::ledger::{Ledger, Tally, Wish, Work};
use crate::network::{Adapters, Host, Network, Shape, Stage};
use crate::rdma::{Manner, PROFILES, SharedFabric};
use crate::workload::World;

const STEPS: usize = 1200;

#[derive(Clone, Copy, Debug)]
enum Action {
    Poll,
    Send,
    Receive,
    Peek,
    Transfer,
    Add,
    Cancel,
    Hole,
    Revoke,
    Disown,
    Stall,
    Wait,
    Cut,
    Reset,
    Crash,
    Close,
    /// A fault of the host's adapter.
    Adapter,
}

/// Each action and its greatest weight. A seed leaves many out, so that the others go deep.
const ACTIONS: [(Action, usize); 15] = {
    use Action::*;
    [
        (Send, 300),
        (Receive, 300),
        (Peek, 50),
        (Transfer, 100),
        (Add, 50),
        (Cancel, 100),
        (Hole, 30),
        (Revoke, 50),
        (Disown, 5),
        (Stall, 10),
        (Wait, 40),
        (Cut, 12),
        (Reset, 20),
        (Crash, 3),
        (Close, 3),
    ]
};

fn draw_adapters(hosts: usize, random: &mut Rng) -> Adapters {
    let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
    let manner = Manner {
        mtu: pick(&[1024, 4096]),
        jitter: pick(&[0, 500, 20_000]) as u64,
        is_timed: false,
        notices: pick(&[0, 1, 1]) == 1,
        survives_fork: pick(&[0, 1, 1, 1]) == 1,
        refusals: pick(&[0, 0, 0, 5]) as f32 / 100.0,
    };
    let sizes = verbs::Sizes { least: pick(&[1000, 5000]), least_reused: 1000, piece: pick(&[5000, 16_000]) };
    let nics = hosts * pick(&[1, 2]);
    let pace = pick(&[500, 5000, 100_000]) as u64;
    let profiles = (0..hosts).map(|_| random.choice(PROFILES).filter(|_| random.u8(..20) > 0)).collect();
    log::info!("{manner:?}, {sizes:?}, {profiles:?}");
    Adapters { fabric: SharedFabric::new(nics, manner, random.u64(..)), profiles, sizes, pace }
}

pub fn play(seed: u64, has_adapters: bool, arena: &mut Arena, tally: &mut Tally) {
    let mut random = Rng::with_seed(seed);
    let mut pick = |choices: &[usize]| choices[random.usize(..choices.len())];
    let shape = Shape {
        capacity: pick(&[1, 300, 12 << 10, 1 << 20]),
        long_frames: !seed.is_multiple_of(3),
        chunk_max: pick(&[1000, 4096, 64 << 10]),
        eager_max: pick(&[0, 20_000, 1 << 20]),
        sizes: Sizes {
            window: pick(&[64 << 10, 16 << 20]) as u64,
            piggyback: pick(&[1, 1 << 10, 1 << 20]) as u64,
            acknowledge: pick(&[2000, 32 << 10, 512 << 10]) as u64,
            copied: pick(&[100, 12 << 10]),
            copy_step: if seed.is_multiple_of(2) { 100 } else { 12 << 10 },
            stripe: pick(&[1000, 8000]),
        },
        networks: pick(&[1, 1, 2, 2, 3]),
        decoy: pick(&[0, 0, 0, 1]) == 1,
        stripes: pick(&[0, 1]) == 1,
        neighbours: pick(&[0, 0, 1, 1, 2]),
        keyed: pick(&[0, 0, 0, 1]) == 1,
        private: !seed.is_multiple_of(5),
        encrypted: seed % 5 == 4 && !has_adapters,
        datagrams: pick(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1]) == 1,
        shortages: pick(&[0, 0, 0, 1]) == 1,
        timeout: Duration::from_secs(pick(&[20, 600]) as u64),
    };
    let (hosts, budget) = (pick(&[1, 2, 2, 3, 6]), pick(&[16 << 10, 1 << 20, 64 << 20]));
    let mut limits =
        Limits { buffered: pick(&[FRAME_PAYLOAD_MAX, 20_000, BUFFERED_MAX]), ..Limits::new(budget) };
    if pick(&[0, 0, 0, 1]) == 1 {
        (limits.transmits, limits.announcements) = (Quota { total: 100, floor: 4 }, 0);
        limits.inject_bytes = Quota { total: 20_000, floor: FRAME_PAYLOAD_MAX };
    }
    let pooled = random.u8(..8) == 0;
    let mut bag = vec![Action::Poll; random.usize(50..1500)];
    for (action, most) in ACTIONS {
        // The ledger could not tell which of the pool's receives a host had taken with it.
        let left_out = random.u8(..3) == 0 || (pooled && matches!(action, Action::Crash | Action::Close));
        bag.extend(std::iter::repeat_n(action, if left_out { 0 } else { random.usize(1..=most) }));
    }

    // Those links would make no use of an adapter's writes.
    let plain = Shape { neighbours: 0, stripes: false, datagrams: false, ..shape };
    let shape = if has_adapters && random.u8(..8) > 0 { plain } else { shape };
    let mut network = Network::new(hosts, shape, seed);
    if has_adapters {
        network.adapters = Some(draw_adapters(hosts, &mut random));
        // Packets are filled by the processor, which cannot tell of memory that is not there.
        bag.retain(|action| !matches!(action, Action::Hole));
        bag.extend(std::iter::repeat_n(Action::Adapter, random.usize(..3) * random.usize(..10)));
    }

    log::info!("{hosts} hosts: {shape:?}");
    arena.reset();
    let mut world = World {
        limits,
        pool: pooled.then(Pool::default),
        network,
        programs: Vec::new(),
        ledger: Ledger::default(),
        arena,
        random,
        is_segmented: seed >= crate::workload::FIRST_SEGMENTED_SEED,
    };
    world.ledger.datagrams = shape.datagrams;
    (0..hosts).for_each(|host| world.start(host));
    let mut stalled_until = vec![0; hosts];
    for now in 0..STEPS {
        let (host, action) = (world.random.usize(..hosts), bag[world.random.usize(..bag.len())]);
        world.network.pass(Duration::from_micros(world.random.u64(..4000)));
        if now < stalled_until[host] {
            continue;
        }
        world.network.hosts[host].overflowing = false;
        match (world.network.hosts[host].engine.is_some(), action) {
            (false, _) if world.random.u8(..20) == 0 => world.start(host),
            (false, _) => {}
            (true, Action::Stall) => {
                stalled_until[host] = now + world.random.usize(..400);
                world.network.hosts[host].overflowing = world.random.u8(..4) == 0;
            }
            (true, _) => world.act(host, if world.is_open(host) { action } else { Action::Poll }),
        }
        if let Some(engine) = &world.network.hosts[host].engine {
            assert!(engine.usage().lent <= budget, "over budget");
        }
    }
    world.calm();
    let counters: Vec<u64> = world.programs.iter().map(|program| word(program.counter)).collect();
    world.ledger.audit(&counters, tally);
    *tally.entry("path after a link's first".into()).or_default() += world.network.later_paths;
    world.check_all_is_freed();
    world.arena.check_retired();
    for (what, count) in world.network.adapters.iter().flat_map(|it| it.fabric.lock().tally.clone()) {
        *tally.entry(what.into()).or_default() += count;
    }
}

fn word(span: ripstop_memory::SpanMut<'_>) -> u64 {
    u64::from_ne_bytes(span.as_span().to_vec().try_into().expect("one word"))
}

impl World<'_> {
    fn act(&mut self, host: usize, action: Action) {
        let to = self.random.usize(..self.programs.len());
        if matches!(action, Action::Cut | Action::Reset | Action::Crash | Action::Close) {
            log::info!("{action:?} at host {host}, with the cuts {:?}", self.network.cuts);
        }
        match action {
            Action::Poll | Action::Stall => drop(self.poll(host)),
            Action::Send => self.send(host, to),
            Action::Receive if self.random.u8(..8) == 0 => self.receive_claimed(host),
            Action::Receive => {
                let wish = self.wish();
                self.receive(host, wish);
            }
            Action::Peek => self.peek(host),
            // So that an adapter has several when it fails.
            Action::Transfer if self.network.adapters.is_some() && self.random.u8(..4) == 0 => {
                (0..self.random.u8(2..8)).for_each(|_| self.transfer(host, to))
            }
            Action::Transfer => self.transfer(host, to),
            Action::Add => self.add(host, to),
            Action::Cancel => {
                let unfinished = self.unfinished(host);
                self.random.choice(unfinished).into_iter().for_each(|index| self.cancel(host, index));
            }
            Action::Hole => self.unfinished(host).pop().into_iter().for_each(|index| self.make_hole(index)),
            Action::Revoke => {
                let regions = self.programs[host].regions.len();
                self.random
                    .choice(regions.saturating_sub(4)..regions)
                    .into_iter()
                    .for_each(|at| self.revoke(host, at));
            }
            Action::Disown => self.disown(host, to),
            Action::Wait => self.network.wait(Duration::from_millis(self.random.u64(..3000))),
            Action::Cut if self.random.bool() => _ = self.network.cuts.pop_first(),
            Action::Cut => {
                self.ledger.cut = true;
                self.network.cuts.insert((host, self.random.usize(..self.network.shape.networks)));
            }
            Action::Reset => {
                self.ledger.reset = true;
                self.network.reset(host);
            }
            Action::Adapter => {
                self.ledger.reset = true;
                let adapters = self.network.adapters.as_ref().expect("the seed has adapters");
                let host = self.random.choice(adapters.nics(host)).expect("a host has one");
                let mut fabric = adapters.fabric.lock();
                match self.random.u8(..8) {
                    0 => fabric.nics[host].is_down = true,
                    1..4 => fabric.nics[host].is_down = false,
                    4 if !fabric.manner.survives_fork => fabric.nics[host].forks += 1,
                    _ => fabric.fail_any(host),
                }
            }
            Action::Crash => {
                self.ledger.crashed.insert(host);
                self.give_up_memory(host, true);
                self.network.stop(host);
            }
            Action::Close => {
                self.ledger.closed.insert(host);
                self.network.hosts[host].stage = Stage::WindingDown;
                self.network.with(host, self.arena, |engine, port| {
                    port.links.stop_accepting();
                    engine.wind_down();
                });
                self.give_up_memory(host, false);
            }
        }
    }

    fn give_up_memory(&mut self, host: usize, injects_too: bool) {
        self.ledger.discard(self.programs[host].life, injects_too, self.arena);
        self.network.review(host, self.arena);
        while !self.programs[host].regions.is_empty() {
            self.revoke(host, 0);
        }
    }

    fn poll(&mut self, host: usize) -> bool {
        let moved = self.network.poll(host, self.arena);
        self.collect(host);
        let Host { engine: Some(engine), stage, .. } = &mut self.network.hosts[host] else { return moved };
        match stage {
            Stage::WindingDown if engine.owed_injects() == 0 => {
                *stage = Stage::Closing;
                engine.close();
                self.give_up_memory(host, true);
            }
            Stage::Closing if engine.backlog().is_empty() => {
                if self.network.with(host, self.arena, |_, port| port.links.say_goodbye(&mut port.paths)) > 0
                {
                    return moved;
                }
                self.network.stop(host);
            }
            _ => return moved,
        }
        true
    }

    /// Until nothing moves, no timer is set, and idle connections have been probed.
    fn poll_until_quiet(&mut self) {
        let mut probed = false;
        for _ in 0..100_000 {
            if (0..self.programs.len()).filter(|&host| self.poll(host)).count() > 0 {
                probed = false;
                self.network.pass(Duration::from_millis(1));
                continue;
            }
            match self.network.hosts.iter().filter_map(|host| host.alarm).min() {
                Some(alarm) => self.network.pass(alarm.saturating_duration_since(self.network.now)),
                None if !std::mem::replace(&mut probed, true) => self.network.pass(Duration::from_secs(30)),
                None => return,
            }
        }
        panic!("the hosts never fell quiet");
    }

    fn open_hosts(&self) -> Vec<usize> {
        (0..self.programs.len()).filter(|&host| self.is_open(host)).collect()
    }

    /// No more faults: every host receives whatever there is, and then gives up its other receives.
    fn calm(&mut self) {
        self.network.cuts.clear();
        self.network.hosts.iter_mut().for_each(|host| host.overflowing = false);
        self.poll_until_quiet();
        // Only a new link tells of what the last one lost.
        for host in self.open_hosts() {
            let peers = &self.programs[host].peers;
            self.network.with(host, self.arena, |engine, port| {
                peers.iter().for_each(|&peer| engine.connect(port, peer))
            });
        }
        let mut received = true;
        while std::mem::take(&mut received) {
            self.poll_until_quiet();
            for host in self.open_hosts() {
                while !self.programs[host].claims.is_empty() {
                    self.receive_claimed(host);
                    received = true;
                }
                for tag in [None, Some(0)] {
                    received |= self.receive_if_there_is(host, Wish { source: None, tag, ignore: u64::MAX });
                }
            }
        }
        for host in self.open_hosts() {
            for index in self.unfinished(host) {
                assert!(
                    matches!(self.ledger.records[index].work, Work::Receive(_)),
                    "operation {index} is stuck"
                );
                self.cancel(host, index);
            }
        }
        let is_stuck = |host: &Host| host.engine.is_some() && host.stage != Stage::Open;
        assert!(!self.network.hosts.iter().any(is_stuck), "a host never finished closing");
    }

    fn receive_if_there_is(&mut self, host: usize, wish: Wish) -> bool {
        let selector = ripstop_engine::Selector { source: None, tag: wish.tag, ignore: wish.ignore };
        let waiting = self.network.with(host, self.arena, |engine, _| {
            engine
                .peek(selector, ripstop_engine::Peek::Look, Default::default())
                .expect("a look is never refused");
            engine.reporter().completions.pop().is_some_and(|(completion, _)| completion.failure.is_none())
        });
        if waiting {
            self.receive(host, wish);
        }
        waiting
    }

    fn check_all_is_freed(&mut self) {
        self.ledger.crashed.extend(0..self.programs.len());
        self.network.sever();
        self.poll_until_quiet();
        for host in self.open_hosts() {
            let Host { engine: Some(engine), links: Some(links), paths, .. } = &mut self.network.hosts[host]
            else {
                unreachable!("an open host is running")
            };
            assert!(links.is_empty() && paths.is_empty(), "a link or a path was left behind");
            self.programs[host].peers.drain(..).for_each(|peer| engine.release_peer(peer));
            assert_eq!(engine.usage(), Usage::default(), "state was left behind");
            if let Some(adapters) = &self.network.adapters {
                adapters
                    .nics(host)
                    .into_iter()
                    .for_each(|nic| adapters.fabric.lock().check_freed(nic, self.arena));
            }
        }
    }
}
