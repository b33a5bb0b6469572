//! Taking in what other members say.

use crate::packet::{Body, Kind};
use crate::{Address, Membership, Packet, RANKS_MAX, Record, Standing};

/// Tables that differ are traded once ours has been still for the first many ticks, so that gossip has had
/// its chance, and in any case after the second many.
const SETTLED: u64 = 5;
const TRADE_OVERDUE: u64 = 25;

/// How many doubtful evictions are put to their subjects for each table that comes.
const CHALLENGES_MAX: usize = 32;

impl<A: Address> Membership<A> {
    /// Takes a packet that has arrived.
    pub fn handle(&mut self, packet: Packet<A>) {
        match (packet.0, self.standing) {
            (Body::Join { address, forwarded }, Standing::Member(_)) => self.on_join(address, forwarded),
            (Body::Member { kind: Kind::Table { records, .. }, .. }, Standing::Joining(_)) => {
                self.on_welcome(records)
            }
            (Body::Member { from, kind, news }, Standing::Member(_)) => {
                self.note_hearing();
                self.merge(from);
                news.into_iter().for_each(|record| self.merge(record));
                self.answer(from, kind);
            }
            _ => {}
        }
    }

    fn answer(&mut self, from: Record<A>, kind: Kind<A>) {
        // The sender may not know that it is suspected, evicted or displaced.
        let notice = self.table.get(from.rank).copied().filter(|ours| ours.is_newer_than(&from));
        match kind {
            Kind::Ping { probe, rank, origin, digest } if Some(rank) == self.rank() => {
                self.send(from.address, Kind::Ack { probe, origin }, notice);
                let wait = if self.now - self.changed_at >= SETTLED { SETTLED } else { TRADE_OVERDUE };
                if digest != self.table.digest && self.now - self.offered_at >= wait {
                    self.offered_at = self.now;
                    self.send_table(from.address, true);
                }
            }
            Kind::Ack { probe, origin: Some(origin) } => {
                self.send(origin, Kind::Ack { probe, origin: None }, None)
            }
            Kind::Ack { probe, origin: None } => self.on_ack(probe),
            Kind::Relay { probe, rank } => {
                if let Some(&target) = self.table.get(rank) {
                    self.ping(target, probe, Some(from.address));
                }
            }
            Kind::Table { records, wants_answer } => {
                self.on_table(records);
                if wants_answer {
                    self.send_table(from.address, false);
                }
            }
            Kind::Ping { .. } | Kind::Gossip => {}
        }
    }

    fn merge(&mut self, record: Record<A>) {
        let ours = self.table.get(record.rank);
        if record.rank as usize >= RANKS_MAX || ours.is_some_and(|ours| !record.is_newer_than(ours)) {
            return;
        }
        if Some(record.rank) != self.rank() {
            // The timer of an older suspicion does not run against a newer one.
            self.end_suspicion(record.rank);
            self.adopt(record);
        } else if record.address != self.address {
            self.adopt(record);
            self.standing = Standing::Joining(record.address);
        } else if record.is_in() {
            self.adopt(Record { incarnation: record.incarnation.saturating_add(1), flag: false, ..record });
        } else {
            // We were cut off, so whatever we concluded about the others is best kept to ourselves.
            self.table.forget_rumours();
            self.enter(record);
        }
    }

    /// Begins a new life in a rank.
    fn enter(&mut self, last: Record<A>) {
        let life = last.life.saturating_add(1) | 1;
        self.adopt(Record { life, ..Record::reserved(last.rank, self.address) });
    }

    /// The far side of a partition has evicted everybody on ours. So an eviction that comes in a table is
    /// only a suspicion, and is put to its subject, who refutes it if it is alive.
    fn on_table(&mut self, records: Vec<Record<A>>) {
        let mut challenges = 0;
        for record in records {
            let doubtful = |ours: &Record<A>| {
                record.is_evicted()
                    && ours.is_in()
                    && record.is_newer_than(ours)
                    && ours.address == record.address
            };
            match self
                .table
                .get(record.rank)
                .copied()
                .filter(|ours| doubtful(ours) && ours.address != self.address)
            {
                None => self.merge(record),
                Some(ours) if !ours.flag && challenges < CHALLENGES_MAX => {
                    challenges += 1;
                    let suspect = Record { flag: true, ..ours };
                    self.table.set(suspect);
                    self.note_record(suspect);
                    self.ping(record, 0, None);
                }
                Some(_) => {}
            }
        }
    }

    fn send_table(&mut self, to: A, wants_answer: bool) {
        let records = self.table.records().copied().collect();
        self.send(to, Kind::Table { records, wants_answer }, None);
    }

    /// The lowest member hands out the ranks, so that two joiners seldom get the same. An address that has
    /// been a member gets its old one.
    fn on_join(&mut self, address: A, forwarded: bool) {
        let lowest = self.members().find(|record| record.address != address).map(|record| record.address);
        if let Some(lowest) = lowest.filter(|&lowest| lowest != self.address && !forwarded) {
            return self.outbox.push_back((lowest, Packet(Body::Join { address, forwarded: true })));
        }
        if !self.table.records().any(|record| record.address == address) {
            let Some(rank) = self.table.vacancy() else { return };
            let life = self.table.get(rank).map_or(0, |departed| departed.life.saturating_add(2));
            self.adopt(Record { life, flag: life > 0, ..Record::reserved(rank, address) });
        }
        self.send_table(address, false);
    }

    fn on_welcome(&mut self, records: Vec<Record<A>>) {
        for record in records.into_iter().filter(|record| (record.rank as usize) < RANKS_MAX) {
            if self.table.get(record.rank).is_none_or(|ours| record.is_newer_than(ours)) {
                self.table.set(record);
                self.note_record(record);
            }
        }
        let Some(&own) = self.table.records().find(|record| record.address == self.address) else { return };
        self.standing = Standing::Member(own.rank);
        self.note_hearing();
        self.enter(own);
        self.tell_some(crate::GOSSIP_FANOUT);
    }
}
