//! Who is in a group: SWIM failure detection, with stable ranks and versioned views.
//!
//! A [`Membership`] is one member's state. It does no I/O and reads no clock: packets, ticks and the
//! transport's news go in, and packets come out. Time is counted in ticks, so a member that was stalled
//! does not blame the others for its own silence.
//!
//! Each member keeps a [`Record`] for every rank, and of two records the newer wins, so members that have
//! heard the same things agree. News spreads by gossip, and members whose tables differ for long trade them.

#![forbid(unsafe_code)]

mod detection;
mod exchange;
mod packet;
mod table;

use std::collections::VecDeque;
use std::hash::Hash;

use crate::detection::Detector;
pub use crate::packet::Packet;
use crate::packet::{Body, Kind};
use crate::table::Table;
pub use crate::table::{RANKS_MAX, Record};

/// How many members are sent fresh news at each tick, beside those that are probed.
const GOSSIP_FANOUT: usize = 3;
/// A leaver tells this many members itself.
const FAREWELLS: usize = 8;
/// How many ticks lie between a joiner's requests.
const JOIN_INTERVAL: u64 = 2;

/// Where a member is. Its hash must be the same on every member.
pub trait Address: Copy + Ord + Hash {}

impl<A: Copy + Ord + Hash> Address for A {}

/// One member's side of the protocol.
pub struct Membership<A> {
    address: A,
    standing: Standing<A>,
    table: Table<A>,
    detector: Detector,
    now: u64,
    /// When the table's digest last changed, and when the table was last offered to another member.
    changed_at: u64,
    offered_at: u64,
    outbox: VecDeque<(A, Packet<A>)>,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy)]
enum Standing<A> {
    /// It asks this address for a rank.
    Joining(A),
    Member(u32),
    Gone,
}

impl<A: Address> Membership<A> {
    /// The member with this rank in a group whose first members all start from the same list.
    pub fn found(addresses: &[A], rank: u32, seed: u64) -> Self {
        let mut founder = Membership::new(addresses[rank as usize], Standing::Member(rank), seed);
        for (rank, &address) in (0..).zip(addresses) {
            founder.table.set(Record { life: 1, ..Record::reserved(rank, address) });
        }
        founder
    }

    /// A newcomer, which asks `sponsor` to let it in until it has a [rank](Membership::rank).
    pub fn join(address: A, sponsor: A, seed: u64) -> Self {
        let mut joiner = Membership::new(address, Standing::Joining(sponsor), seed);
        joiner.ask_to_join(sponsor);
        joiner
    }

    fn new(address: A, standing: Standing<A>, seed: u64) -> Self {
        let (table, detector, outbox) = (Table::default(), Detector::default(), VecDeque::new());
        let rng = fastrand::Rng::with_seed(seed);
        Membership { address, standing, table, detector, now: 0, changed_at: 0, offered_at: 0, outbox, rng }
    }

    /// Its rank, unless it is joining or has left.
    pub fn rank(&self) -> Option<u32> {
        if let Standing::Member(rank) = self.standing { Some(rank) } else { None }
    }

    /// How many joins and departures it knows of.
    pub fn version(&self) -> u64 {
        self.table.version
    }

    /// Changes whenever the view does, and is the same for members that agree.
    pub fn digest(&self) -> u64 {
        self.table.digest
    }

    /// The members in its view, by rank.
    pub fn members(&self) -> impl Iterator<Item = &Record<A>> {
        self.table.records().filter(|record| record.is_in())
    }

    /// What it knows of a rank, in the view or not.
    pub fn record(&self, rank: u32) -> Option<&Record<A>> {
        self.table.get(rank)
    }

    /// The next packet to send, and its destination. Any of them may be lost.
    pub fn next_packet(&mut self) -> Option<(A, Packet<A>)> {
        self.outbox.pop_front()
    }

    /// One protocol period has passed. Periods that the driver slept through are not made up.
    pub fn tick(&mut self) {
        self.now += 1;
        match self.standing {
            Standing::Joining(sponsor) if self.now.is_multiple_of(JOIN_INTERVAL) => {
                let known = self.pick(1, Record::is_in).pop();
                self.ask_to_join(known.map_or(sponsor, |member| member.address));
            }
            Standing::Member(_) => {
                self.detect();
                if self.table.has_rumours() {
                    self.tell_some(GOSSIP_FANOUT);
                }
            }
            _ => {}
        }
    }

    /// Tells a few members that it is going, and takes no further part.
    pub fn leave(&mut self) {
        if let Some(own) = self.own() {
            self.adopt(Record { life: own.life.saturating_add(1), incarnation: 0, flag: true, ..own });
            self.tell_some(FAREWELLS);
        }
        self.standing = Standing::Gone;
    }

    fn own(&self) -> Option<Record<A>> {
        self.table.get(self.rank()?).copied()
    }

    fn ask_to_join(&mut self, sponsor: A) {
        self.outbox.push_back((sponsor, Packet(Body::Join { address: self.address, forwarded: false })));
    }

    fn tell_some(&mut self, count: usize) {
        for member in self.pick(count, Record::is_in) {
            self.send(member.address, Kind::Gossip, None);
        }
    }

    /// Up to `count` other members, at random.
    fn pick(&mut self, count: usize, wanted: impl Fn(&Record<A>) -> bool) -> Vec<Record<A>> {
        self.table.pick(&mut self.rng, count, |record| record.address != self.address && wanted(record))
    }

    /// Every packet carries our own record and some rumours, and perhaps a record that its receiver must see.
    fn send(&mut self, to: A, kind: Kind<A>, notice: Option<Record<A>>) {
        let Some(from) = self.own() else { return };
        let mut news = self.table.take_rumours();
        news.extend(notice);
        self.outbox.push_back((to, Packet(Body::Member { from, kind, news })));
    }

    /// Stores a record, and spreads it.
    fn adopt(&mut self, record: Record<A>) {
        let digest = self.table.digest;
        self.table.set(record);
        self.table.spread(record.rank);
        self.changed_at = if digest == self.table.digest { self.changed_at } else { self.now };
        self.note_record(record);
    }
}
