//! How much of the modelled wire two hosts use. Each polls all the time, and every transfer's bytes are checked.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use ripstop_engine::limits::RECEIVE_BUDGET_DEFAULT;
use ripstop_engine::{Kind, Label, Limits, Offloading, Options, Region, Remote, Selector};
use ripstop_memory::SpanMut;
use ripstop_transport::verbs::Sizes;

use super::wire::{BYTES_PER_NANOSECOND, LATENCY};
use super::{Manner, PROFILES, Profile, SharedFabric};
use crate::arena::{Arena, PATTERN_MAX, pattern};
use crate::network::{Adapters, Network, Shape, address};

const MIB: usize = 1 << 20;
/// The time between two looks at whether a host is free.
const STEP: u64 = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Send,
    Read,
    Write,
}

struct Case {
    name: &'static str,
    operation: Operation,
    len: usize,
    /// How many are open at once, each with a buffer of its own at each end.
    window: usize,
    /// The buffers have new pages for each transfer.
    is_fresh: bool,
    /// The adapter may reach the region, whose owner then stops polling.
    is_offloaded: bool,
}

const STREAM: Case =
    Case { name: "", operation: Operation::Send, len: MIB, window: 8, is_fresh: false, is_offloaded: true };
const CASES: [Case; 11] = [
    Case { name: "send-64k", len: 64 << 10, window: 32, ..STREAM },
    Case { name: "send-256k", len: 256 << 10, ..STREAM },
    Case { name: "send-1m", ..STREAM },
    Case { name: "send-8m", len: 8 * MIB, window: 1, ..STREAM },
    Case { name: "fresh-8m", len: 8 * MIB, window: 1, is_fresh: true, ..STREAM },
    Case { name: "read-1m", operation: Operation::Read, ..STREAM },
    Case { name: "write-1m", operation: Operation::Write, ..STREAM },
    Case { name: "read-8", operation: Operation::Read, len: 8, window: 1, ..STREAM },
    Case { name: "served-r1m", operation: Operation::Read, is_offloaded: false, ..STREAM },
    Case { name: "served-w1m", operation: Operation::Write, is_offloaded: false, ..STREAM },
    Case { name: "served-r8", operation: Operation::Read, len: 8, window: 1, is_offloaded: false, ..STREAM },
];

struct Run<'a> {
    case: &'a Case,
    network: Network,
    fabric: SharedFabric,
    arena: &'a Arena,
    /// Host 0 posts, and host 1 receives or has the region.
    memory: [SpanMut<'static>; 2],
    /// How many operations each host has posted, and those that have not ended.
    posted: [usize; 2],
    open: [BTreeSet<usize>; 2],
}

impl Run<'_> {
    fn buffer(&self, host: usize, number: usize) -> SpanMut<'static> {
        self.memory[host].skip(number % self.case.window * self.case.len).take(self.case.len)
    }

    fn post(&mut self, host: usize) {
        let (number, &Case { operation, len, .. }) = (self.posted[host], self.case);
        let (buffer, options) =
            (self.buffer(host, number), Options { context: number as u64, ..Options::default() });
        if self.case.is_fresh {
            self.fabric.lock().replace_pages(host, buffer.as_ptr().addr()..buffer.as_ptr().addr() + len);
        }
        if host == 0 {
            let source = self.buffer(usize::from(operation == Operation::Read), number);
            (0..len)
                .step_by(PATTERN_MAX)
                .for_each(|at| _ = source.skip(at).copy_from(bytes_at(number, at).into()));
        }
        let remote = Remote { key: 0, address: (number % self.case.window * len) as u64 };
        let posted = self.network.with(host, self.arena, |engine, port| {
            let (peer, body) = (engine.hold_peer(address(1 - host)), buffer.as_span().into());
            match operation {
                Operation::Send if host == 1 => engine.receive(Selector::default(), buffer.into(), options),
                Operation::Send => engine.send(port, peer, Label::default(), &body, options),
                Operation::Read => engine.read(port, peer, remote, &buffer.into(), options),
                Operation::Write => engine.write(port, peer, remote, &body, None, options),
            }
        });
        posted.expect("room for a post");
        self.posted[host] += 1;
        self.open[host].insert(number);
    }

    fn poll(&mut self, host: usize) {
        self.network.poll(host, self.arena);
        let engine = self.network.hosts[host].engine.as_mut().expect("both hosts run");
        for (completion, _) in std::mem::take(&mut engine.reporter().completions) {
            assert!(completion.failure.is_none(), "{completion:?}");
            let number = completion.context as usize;
            if matches!(completion.kind, Kind::Receive | Kind::Read | Kind::Write) {
                let bytes =
                    self.buffer(usize::from(completion.kind != Kind::Read), number).as_span().to_vec();
                let mut parts = (0..).step_by(PATTERN_MAX).zip(bytes.chunks(PATTERN_MAX));
                assert!(parts.all(|(at, part)| bytes_at(number, at).starts_with(part)), "wrong bytes");
            }
            assert!(completion.kind.is_remote() || self.open[host].remove(&number), "it ended twice");
        }
    }

    /// Returns the nanoseconds that so many more operations take, from the first post to the last ending. Only the
    /// first so many hosts run.
    fn time(&mut self, count: usize, hosts: usize) -> u64 {
        let (total, start) = (self.posted[0] + count, self.fabric.lock().now);
        let totals = [total, if self.case.operation == Operation::Send { total } else { 0 }];
        while self.posted != totals || self.open.iter().any(|open| !open.is_empty()) {
            let (now, clocks) = {
                let mut fabric = self.fabric.lock();
                fabric.run(STEP, self.arena);
                (fabric.now, [0, 1].map(|host| fabric.nics[host].clock))
            };
            assert!(now - start < 1_000_000_000, "{} is stuck", self.case.name);
            self.network.pass(Duration::from_nanos(STEP));
            for host in (0..hosts).filter(|&host| clocks[host] <= now) {
                while self.posted[host] < totals[host]
                    && self.open[host]
                        .first()
                        .is_none_or(|oldest| self.posted[host] < oldest + self.case.window)
                {
                    self.post(host);
                }
                self.poll(host);
            }
        }
        let fabric = self.fabric.lock();
        fabric.nics.iter().map(|nic| nic.clock).max().unwrap_or(0) - start
    }
}

fn bytes_at(number: usize, offset: usize) -> &'static [u8] {
    pattern((number + offset) as u64, PATTERN_MAX)
}

/// Nanoseconds for each operation, once the link is up and its buffers have been used.
fn measure(case: &Case, profile: Profile, notices: bool, arena: &mut Arena) -> f64 {
    let fabric = SharedFabric::new(
        2,
        Manner { mtu: 4096, jitter: 0, is_timed: true, notices, survives_fork: true, refusals: 0.0 },
        0,
    );
    let mut network = Network::new(2, Shape { eager_max: 0, ..Shape::default() }, 0);
    network.adapters = Some(Adapters {
        fabric: fabric.clone(),
        profiles: vec![Some(profile); 2],
        sizes: Sizes::default(),
        pace: 0,
    });
    arena.reset();
    let memory = [(); 2].map(|()| arena.fresh(case.len * case.window));
    (0..2).for_each(|host| network.start(host, Limits::new(RECEIVE_BUDGET_DEFAULT)));
    network.with(1, arena, |engine, _| {
        case.is_offloaded.then(|| engine.offload_regions(Offloading::default()));
        engine.expose(0, Region::new(memory[1], 0, true, true))
    });
    let mut run = Run { case, network, fabric, arena, memory, posted: [0; 2], open: Default::default() };
    let count = (64 * MIB / case.len).min(1024);
    run.time((count / 2).max(2 * case.window), 2);
    run.time(count, if case.is_offloaded && case.operation != Operation::Send { 1 } else { 2 }) as f64
        / count as f64
}

/// A row for each profile, and two for a kernel that does not tell of replaced pages.
pub fn table(arena: &mut Arena) -> String {
    let mut table =
        CASES.iter().fold(format!("{:20}", "adapter"), |row, case| format!("{row}{:>11}", case.name));
    for (profile, notices) in PROFILES
        .map(|profile| (profile, true))
        .into_iter()
        .chain([(PROFILES[0], false), (PROFILES[1], false)])
    {
        let _ = write!(
            table,
            "\n{:20}",
            format!("{}{}", profile.name, if notices { "" } else { ", no notices" })
        );
        for case in &CASES {
            let time = measure(case, profile, notices, arena);
            let _ = match case.len {
                ..MIB if case.window == 1 => write!(table, "{:5.2} trips", time / (2 * LATENCY) as f64),
                len => write!(table, "{:10.1}%", 100.0 * len as f64 / time / BYTES_PER_NANOSECOND as f64),
            };
        }
    }
    table
}
