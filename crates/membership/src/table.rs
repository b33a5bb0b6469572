//! What a member knows of every rank, and which of it is still news.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use crate::Address;

/// The most ranks in a group. Only when all have been handed out does a departed member's go to another.
pub const RANKS_MAX: usize = 1 << 16;

/// They keep a packet within one frame.
const RUMOURS_PER_PACKET: usize = 64;

/// All that is known of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record<A> {
    /// The rank.
    pub rank: u32,
    /// Who has it.
    pub address: A,
    /// Counts its joins and departures, so it is odd while the member is in the view.
    pub life: u32,
    /// The member raises it to refute a suspicion.
    pub(crate) incarnation: u32,
    /// In the view: it is suspected. Out of it: it left of its own accord.
    pub(crate) flag: bool,
}

impl<A: Address> Record<A> {
    /// A rank that is kept for a joiner.
    pub(crate) fn reserved(rank: u32, address: A) -> Self {
        Record { rank, address, life: 0, incarnation: 0, flag: false }
    }

    /// Whether it is in the view, suspected or not.
    pub fn is_in(&self) -> bool {
        self.life % 2 == 1
    }

    /// Whether it left of its own accord.
    pub fn has_left(&self) -> bool {
        !self.is_in() && self.flag
    }

    pub(crate) fn is_suspect(&self) -> bool {
        self.is_in() && self.flag
    }

    pub(crate) fn is_evicted(&self) -> bool {
        !self.is_in() && !self.flag && self.life > 0
    }

    /// The address settles which of two members keeps a rank that both were given.
    pub(crate) fn is_newer_than(&self, other: &Self) -> bool {
        let age = |record: &Self| (record.life, record.address, record.incarnation, record.flag);
        age(self) > age(other)
    }

    fn digest(&self) -> u64 {
        // A sum needs well-mixed terms, and the hash alone is nearly linear.
        let hash = FxBuildHasher.hash_one((self.rank, self.address, self.life));
        if self.life == 0 { 0 } else { fastrand::Rng::with_seed(hash).u64(..) }
    }
}

pub(crate) struct Table<A> {
    /// By rank, each with how many more times to pass it on.
    entries: Vec<(Option<Record<A>>, u8)>,
    /// The ranks that are still to be passed on.
    rumours: VecDeque<u32>,
    /// The sum of all lives.
    pub version: u64,
    pub digest: u64,
    /// How many are in the view.
    pub size: usize,
}

impl<A> Default for Table<A> {
    fn default() -> Self {
        Table { entries: Vec::new(), rumours: VecDeque::new(), version: 0, digest: 0, size: 0 }
    }
}

impl<A: Address> Table<A> {
    pub fn get(&self, rank: u32) -> Option<&Record<A>> {
        self.entries.get(rank as usize)?.0.as_ref()
    }

    pub fn records(&self) -> impl Iterator<Item = &Record<A>> {
        self.entries.iter().filter_map(|(record, _)| record.as_ref())
    }

    /// A rank for a newcomer.
    pub fn vacancy(&self) -> Option<u32> {
        let unused = (self.entries.len() < RANKS_MAX).then_some(self.entries.len() as u32);
        unused.or_else(|| {
            self.records().find(|record| !record.is_in() && record.life > 0).map(|record| record.rank)
        })
    }

    pub fn set(&mut self, record: Record<A>) {
        let rank = record.rank as usize;
        if self.entries.len() <= rank {
            self.entries.resize(rank + 1, (None, 0));
        }
        if let Some(old) = self.entries[rank].0.replace(record) {
            self.version -= u64::from(old.life);
            self.digest = self.digest.wrapping_sub(old.digest());
            self.size -= usize::from(old.is_in());
        }
        self.version += u64::from(record.life);
        self.digest = self.digest.wrapping_add(record.digest());
        self.size += usize::from(record.is_in());
    }

    /// About how many rounds of gossip reach everybody.
    pub fn rounds(&self) -> u32 {
        (self.size + 1).next_power_of_two().ilog2()
    }

    pub fn spread(&mut self, rank: u32) {
        let times = 2 * self.rounds() as u8 + 4;
        if std::mem::replace(&mut self.entries[rank as usize].1, times) == 0 {
            self.rumours.push_front(rank);
        }
    }

    pub fn has_rumours(&self) -> bool {
        !self.rumours.is_empty()
    }

    /// A packet's worth: the newest first, and then the others in turn.
    pub fn take_rumours(&mut self) -> Vec<Record<A>> {
        let count = self.rumours.len().min(RUMOURS_PER_PACKET);
        let mut records = Vec::with_capacity(count + 1);
        for _ in 0..count {
            let Some(rank) = self.rumours.pop_front() else { break };
            let (record, times) = &mut self.entries[rank as usize];
            records.extend(*record);
            *times -= 1;
            if *times > 0 {
                self.rumours.push_back(rank);
            }
        }
        records
    }

    pub fn forget_rumours(&mut self) {
        self.rumours.drain(..).for_each(|rank| self.entries[rank as usize].1 = 0);
    }

    /// Up to `count` different records. Guessing is quick when most are wanted, and a scan is sure.
    pub fn pick(
        &self,
        rng: &mut fastrand::Rng,
        count: usize,
        wanted: impl Fn(&Record<A>) -> bool,
    ) -> Vec<Record<A>> {
        let mut picked = Vec::new();
        for _ in 0..(8 * count).min(self.entries.len()) {
            let guess = self.entries[rng.usize(..self.entries.len())].0;
            picked.extend(guess.filter(|record| wanted(record) && !picked.contains(record)));
            if picked.len() == count {
                return picked;
            }
        }
        rng.choose_multiple(self.records().copied().filter(wanted), count)
    }
}
