//! The target's part: a queue pair for each peer that asks, and the adapter's keys to regions.

use super::keys::Registrar;
use super::{Contact, Rdma, Signal};
use crate::completion::Reporter;
use crate::engine::Engine;
use crate::peer::link::LinkId;

impl<R: Reporter> Engine<R> {
    /// Nothing tells us of an offloaded access, so an endpoint that counts accesses takes none.
    pub(super) fn accept_offloads(
        &mut self,
        id: LinkId,
        theirs: Contact,
        rdma: Option<&mut (dyn Rdma + '_)>,
    ) {
        let is_counted = self.reporter.counts_reads() || self.reporter.counts_writes();
        let rdma = rdma.filter(|_| self.regions.table.offloads() && !is_counted);
        let salt = rdma.as_ref().and_then(|rdma| self.regions.table.salt_for(rdma.registrar()));
        let contact = rdma.and_then(|rdma| rdma.accept(id, theirs));
        self.regions.is_reached_by_adapters |= contact.is_some();
        self.signal(id, Signal::Opened { contact, salt });
    }

    /// Whether it has ever let a peer's adapter reach its regions, so that it is too late to count accesses.
    pub fn is_reached_by_adapters(&self) -> bool {
        self.regions.is_reached_by_adapters
    }

    pub(super) fn answer_ask(
        &mut self,
        id: LinkId,
        key: u64,
        is_long: bool,
        registrar: Option<&dyn Registrar>,
    ) {
        // That makes us one of its users, so its closer will wait for this call and have us retract the answer.
        let answer = match registrar.filter(|_| self.regions.fetch(key).is_some()) {
            Some(registrar) => self.regions.table.remote_key(key, is_long, registrar),
            None => Err(false),
        };
        if answer != Err(false) {
            let told = self.regions.told.entry(key).or_default();
            if told.len() > 2 * self.links.len() {
                told.retain(|&link| self.links.contains_key(link));
            }
            told.insert(id);
        }
        self.signal(
            id,
            answer.map_or_else(
                |is_final| Signal::NoKey { key, is_final },
                |remote| Signal::Key { key, remote },
            ),
        );
    }

    /// The adapter would refuse a stale key, but that costs the peer its queue pair.
    pub(crate) fn retract(&mut self, key: u64) {
        let mut told: Vec<_> = self.regions.told.remove(&key).into_iter().flatten().collect();
        told.retain(|&id| self.links.contains_key(id));
        told.into_iter().for_each(|id| self.signal(id, Signal::Retract { key }));
    }
}
