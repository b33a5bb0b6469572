//! Probing members, suspecting those that do not answer, and evicting those that do not refute that.
//!
//! All times are in ticks.

use std::collections::BTreeMap;

use crate::packet::Kind;
use crate::{Address, Membership, Record};

/// An unanswered probe is relayed through a few others at the first age, and is a suspicion at the second.
const RELAY_AT: u64 = 1;
const SUSPECT_AT: u64 = 3;
const RELAYS: usize = 3;

/// A suspect has this long to refute, and two more ticks for each round that gossip needs.
const SUSPICION_MIN: u64 = 10;
/// One whose link has ended has only this long: a broken link is dialled again at once.
const SUSPICION_AFTER_LOSS: u64 = 4;

/// A member that has heard nothing for this long suspects itself.
const ISOLATED_AFTER: u64 = 5;

/// How often an evicted member is tried, which is how the sides of a partition find each other again.
const REUNION_INTERVAL: u64 = 5;

#[derive(Default)]
pub(crate) struct Detector {
    /// The ranks still to probe in this round, shuffled.
    round: Vec<u32>,
    /// Each is named by the tick that it began at.
    probes: Vec<Probe>,
    suspicions: BTreeMap<u32, Suspicion>,
    heard_at: u64,
}

struct Probe {
    began: u64,
    rank: u32,
}

struct Suspicion {
    ends: u64,
    /// The transport saw its link end, which our own isolation would not explain so soon.
    witnessed: bool,
}

impl<A: Address> Membership<A> {
    /// Whether it has lately heard from nobody. It then takes itself for the one that is cut off, and
    /// evicts nobody for being silent.
    pub fn is_isolated(&self) -> bool {
        self.table.size > 1 && self.now - self.detector.heard_at > ISOLATED_AFTER
    }

    /// The transport has seen the link to this address end, or a dial fail.
    pub fn peer_lost(&mut self, address: A) {
        let lost = self.members().find(|record| record.address == address).copied();
        let Some(record) = lost.filter(|_| self.rank().is_some() && address != self.address) else { return };
        let suspect = Record { flag: true, ..record };
        self.adopt(suspect);
        let suspicion = self.detector.suspicions.get_mut(&record.rank).expect("it has just been suspected");
        *suspicion = Suspicion { ends: suspicion.ends.min(self.now + SUSPICION_AFTER_LOSS), witnessed: true };
        self.ping(suspect, 0, None);
    }

    pub(crate) fn detect(&mut self) {
        self.review_probes();
        self.review_suspicions();
        if let Some(target) = self.next_target() {
            self.detector.probes.push(Probe { began: self.now, rank: target.rank });
            self.ping(target, self.now, None);
        }
        if self.now.is_multiple_of(REUNION_INTERVAL)
            && let Some(evicted) = self.pick(1, Record::is_evicted).pop()
        {
            self.ping(evicted, 0, None);
        }
    }

    /// A target that is suspected or evicted is shown its record, so that it can refute it.
    pub(crate) fn ping(&mut self, target: Record<A>, probe: u64, origin: Option<A>) {
        let kind = Kind::Ping { probe, rank: target.rank, origin, digest: self.table.digest };
        self.send(target.address, kind, (target.flag || !target.is_in()).then_some(target));
    }

    pub(crate) fn on_ack(&mut self, probe: u64) {
        self.detector.probes.retain(|unanswered| unanswered.began != probe);
    }

    pub(crate) fn note_hearing(&mut self) {
        if self.is_isolated() {
            // What went unanswered meanwhile says nothing about the others.
            let ends = self.now + self.suspicion_time();
            let unwitnessed = self.detector.suspicions.values_mut().filter(|suspicion| !suspicion.witnessed);
            unwitnessed.for_each(|suspicion| suspicion.ends = ends);
            self.detector.probes.clear();
        }
        self.detector.heard_at = self.now;
    }

    /// Starts or ends the suspicion of a record that has just been stored.
    pub(crate) fn note_record(&mut self, record: Record<A>) {
        if record.is_suspect() {
            let suspicion = Suspicion { ends: self.now + self.suspicion_time(), witnessed: false };
            self.detector.suspicions.entry(record.rank).or_insert(suspicion);
        } else {
            self.detector.suspicions.remove(&record.rank);
        }
    }

    pub(crate) fn end_suspicion(&mut self, rank: u32) {
        self.detector.suspicions.remove(&rank);
    }

    fn suspicion_time(&self) -> u64 {
        SUSPICION_MIN + 2 * u64::from(self.table.rounds())
    }

    /// Going round a shuffled list bounds how long a failure can go unprobed.
    fn next_target(&mut self) -> Option<Record<A>> {
        for _ in 0..2 {
            while let Some(rank) = self.detector.round.pop() {
                if let Some(&record) = self.table.get(rank).filter(|record| record.is_in()) {
                    return Some(record);
                }
            }
            let others = self.members().filter(|record| record.address != self.address);
            self.detector.round = others.map(|record| record.rank).collect();
            self.rng.shuffle(&mut self.detector.round);
        }
        None
    }

    fn review_probes(&mut self) {
        for Probe { began, rank } in std::mem::take(&mut self.detector.probes) {
            let Some(&target) = self.table.get(rank).filter(|record| record.is_in()) else { continue };
            let age = self.now - began;
            if age == RELAY_AT {
                for relay in self.pick(RELAYS, |record| record.is_in() && !record.flag && record.rank != rank)
                {
                    self.send(relay.address, Kind::Relay { probe: began, rank }, None);
                }
            }
            if age < SUSPECT_AT {
                self.detector.probes.push(Probe { began, rank });
            } else if !target.flag && !self.is_isolated() {
                let suspect = Record { flag: true, ..target };
                self.adopt(suspect);
                self.ping(suspect, 0, None);
            }
        }
    }

    fn review_suspicions(&mut self) {
        let (now, isolated) = (self.now, self.is_isolated());
        let due = self
            .detector
            .suspicions
            .iter()
            .filter(|(_, it)| it.ends <= now + SUSPECT_AT && (it.witnessed || !isolated));
        for (rank, ends) in due.map(|(&rank, it)| (rank, it.ends)).collect::<Vec<_>>() {
            let suspect = *self.table.get(rank).expect("a suspect has a record");
            if ends <= now {
                self.adopt(Record {
                    life: suspect.life.saturating_add(1),
                    incarnation: 0,
                    flag: false,
                    ..suspect
                });
            } else {
                // Its refutation may have missed us, so it gets a last few chances to give it in person.
                self.ping(suspect, 0, None);
            }
        }
    }
}
