//! The members of one group under partitions, stalls, crashes, restarts, joins and lost packets.
//!
//! Nobody may be evicted before the faults begin, and once they stop all views must become the same, hold
//! exactly the living, and stay so.

use std::collections::BTreeMap;

use fastrand::Rng;
use ripstop_membership::{Membership, Packet};

/// Time passes in steps, and each member ticks at its own step of a period.
const STEPS: u64 = 8;
/// These are in periods.
const CALM: u64 = 60;
const TROUBLE: u64 = 150;
const RECOVERY_MAX: u64 = 400;

type Address = u32;

struct Node {
    /// Gone once it has crashed or left.
    member: Option<Membership<Address>>,
    /// Whether dials to it are refused once it is gone. A host that has lost power says nothing.
    refuses: bool,
    phase: u64,
    stalled_until: u64,
    /// Packets pass only between nodes on the same side.
    side: u8,
}

enum Arrival {
    Packet(Packet<Address>),
    Refusal(Address),
}

struct World {
    nodes: Vec<Node>,
    /// By the step that they arrive at.
    in_flight: BTreeMap<u64, Vec<(Address, Arrival)>>,
    now: u64,
    /// Percent.
    loss: u32,
    rng: Rng,
    faults: BTreeMap<&'static str, usize>,
}

pub fn play(seed: u64, size: u32) -> String {
    let mut world = World::new(seed, size);
    let founding = world.living().next().expect("a member").digest();
    for _ in 0..CALM {
        world.run_period();
        assert!(world.living().all(|member| member.digest() == founding), "an eviction with no fault");
    }
    for period in 0..TROUBLE {
        if period % 3 == 0 {
            world.strike();
        }
        world.run_period();
    }
    world.heal();
    let recovery =
        (0..RECOVERY_MAX).find(|_| (world.run_period(), world.has_converged()).1).expect("no convergence");

    // A suspicion that outlived the faults may still have to be refuted.
    (0..CALM).for_each(|_| world.run_period());
    let settled = world.living().next().expect("a survivor").digest();
    for _ in 0..CALM {
        world.run_period();
        assert!(world.living().all(|member| member.digest() == settled), "an eviction after the faults");
    }
    assert!(world.has_converged(), "the views have parted again");
    let faults: Vec<_> = world.faults.iter().map(|(name, count)| format!("{count} {name}")).collect();
    let (living, version) = (world.living().count(), world.living().next().map_or(0, Membership::version));
    format!(
        "seed {seed}: {living} members agree on view {version}, {recovery} periods after {}",
        faults.join(", ")
    )
}

impl World {
    fn new(seed: u64, size: u32) -> World {
        let (nodes, in_flight, faults) = Default::default();
        let mut world = World { nodes, in_flight, now: 0, loss: 0, rng: Rng::with_seed(seed), faults };
        let addresses: Vec<Address> = (0..size).collect();
        for rank in 0..size {
            let founder = Membership::found(&addresses, rank, world.rng.u64(..));
            world.add(founder, 0);
        }
        world
    }

    fn add(&mut self, member: Membership<Address>, side: u8) {
        let phase = self.rng.u64(..STEPS);
        self.nodes.push(Node { member: Some(member), refuses: false, phase, stalled_until: 0, side });
    }

    fn living(&self) -> impl Iterator<Item = &Membership<Address>> {
        self.nodes.iter().filter_map(|node| node.member.as_ref())
    }

    fn has_converged(&self) -> bool {
        let first = self.living().next().expect("a survivor");
        let is_alive = |rank, address: Address| {
            self.nodes[address as usize].member.as_ref().is_some_and(|member| member.rank() == Some(rank))
        };
        let view = |member: &Membership<Address>| -> Vec<_> {
            member.members().map(|record| (record.rank, record.address, record.life)).collect()
        };
        let expected = view(first);
        expected.len() == self.living().count()
            && expected.iter().all(|&(rank, address, _)| is_alive(rank, address))
            && self.living().all(|member| member.version() == first.version() && !member.is_isolated())
            && self.living().all(|member| view(member) == expected)
    }

    fn run_period(&mut self) {
        for _ in 0..STEPS {
            self.now += 1;
            for (to, arrival) in self.in_flight.remove(&self.now).unwrap_or_default() {
                let node = &mut self.nodes[to as usize];
                match (&mut node.member, arrival) {
                    (_, arrival) if node.stalled_until > self.now => {
                        self.in_flight.entry(node.stalled_until).or_default().push((to, arrival));
                    }
                    (Some(member), Arrival::Packet(packet)) => member.handle(packet),
                    (Some(member), Arrival::Refusal(peer)) => member.peer_lost(peer),
                    (None, _) => {}
                }
            }
            for address in 0..self.nodes.len() {
                let node = &mut self.nodes[address];
                if node.phase == self.now % STEPS && node.stalled_until <= self.now {
                    node.member.iter_mut().for_each(Membership::tick);
                }
                self.transmit(address);
            }
        }
    }

    fn transmit(&mut self, from: usize) {
        while let Some((to, packet)) = self.nodes[from].member.as_mut().and_then(Membership::next_packet) {
            let target = &self.nodes[to as usize];
            if target.side != self.nodes[from].side || self.rng.u32(..100) < self.loss {
                continue;
            }
            let refused = target.member.is_none() && target.refuses;
            let arrival =
                if refused { (from as Address, Arrival::Refusal(to)) } else { (to, Arrival::Packet(packet)) };
            self.in_flight.entry(self.now + self.rng.u64(1..4)).or_default().push(arrival);
        }
    }

    /// Node 0 is never killed, so that joiners have a seed to turn to.
    fn strike(&mut self) {
        let (count, rng) = (self.nodes.len(), &mut self.rng);
        let victims: Vec<usize> = (0..rng.usize(1..=1 + count / 100)).map(|_| rng.usize(1..count)).collect();
        let name = match rng.u32(..16) {
            0 => {
                let (share, side) = (rng.usize(1..=50), rng.u8(1..3));
                self.nodes.iter_mut().filter(|_| rng.usize(..100) < share).for_each(|node| node.side = side);
                "partitions"
            }
            1 => {
                self.nodes.iter_mut().for_each(|node| node.side = 0);
                "reunions"
            }
            2 => {
                self.loss = rng.u32(..20);
                "changes of packet loss"
            }
            3..6 => {
                victims
                    .iter()
                    .for_each(|&victim| self.nodes[victim].stalled_until = self.now + STEPS * rng.u64(1..80));
                "stalls"
            }
            6..9 => {
                victims.iter().for_each(|&victim| {
                    (self.nodes[victim].member, self.nodes[victim].refuses) = (None, rng.bool())
                });
                "crashes"
            }
            9 => {
                self.nodes[victims[0]].member.iter_mut().for_each(Membership::leave);
                self.transmit(victims[0]);
                self.nodes[victims[0]].member = None;
                "departures"
            }
            10 => {
                let broken = victims
                    .iter()
                    .map(|&victim| (rng.u32(..count as u32), Arrival::Refusal(victim as Address)));
                self.in_flight.entry(self.now + 1).or_default().extend(broken);
                "broken links"
            }
            11..13 => {
                let dead = (0..count).filter(|&address| self.nodes[address].member.is_none());
                for address in rng.choose_multiple(dead, 2).into_iter().chain([victims[0]]) {
                    self.nodes[address].member = Some(Membership::join(address as Address, 0, rng.u64(..)));
                }
                "restarts"
            }
            _ => {
                // Sponsors on different sides of a partition hand out the same rank.
                for victim in victims {
                    let sponsor = if self.nodes[victim].member.is_some() { victim } else { 0 };
                    let joiner =
                        Membership::join(self.nodes.len() as Address, sponsor as Address, self.rng.u64(..));
                    self.add(joiner, self.nodes[sponsor].side);
                }
                "joins"
            }
        };
        *self.faults.entry(name).or_default() += 1;
    }

    /// A joiner whose sponsor has died gives up, as `join` does, and its program tries the first seed.
    fn heal(&mut self) {
        self.loss = 0;
        for (address, node) in (0..).zip(&mut self.nodes) {
            node.side = 0;
            if let Some(joiner) = node.member.as_mut().filter(|member| member.members().next().is_none()) {
                *joiner = Membership::join(address, 0, self.rng.u64(..));
            }
        }
        // The last stall is a fault too.
        while self.nodes.iter().any(|node| node.stalled_until > self.now) {
            self.run_period();
        }
    }
}
