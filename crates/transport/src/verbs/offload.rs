//! The queue pairs on which the adapter reads and writes peers' regions, and those on which peers reach ours.

use std::collections::VecDeque;
use std::sync::Arc;

use ripstop_engine::{Contact, LinkId, PACKET_NUMBERS, Rdma, RdmaEvent, Registrar, Start, Target, Transfer};
use ripstop_memory::Span;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::Adapter;
use super::hca::{Access, Completion, Hca, Local, Location, Opcode, Purpose, REMOTE_ACCESS_ERROR};
use super::queues::Cqs;
use crate::packet::{Buffer, PACKET_MAX, SLAB_BUFFERS};

/// The transfers that a link may have under way.
const DEPTH: usize = 64;
/// The buffers for short transfers that an endpoint's links share: 8 MiB.
const BUFFERS_MAX: usize = 1024;

/// A [`Contact`].
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Card {
    gid: [u8; 16],
    lid: u16,
    /// Negative on InfiniBand.
    mtu: i8,
    reads: u8,
    number: u32,
}

impl Card {
    fn of(Location { gid, lid, mtu, infiniband }: Location, reads: u8, number: u32) -> Contact {
        transmute!(Card {
            gid,
            lid,
            mtu: if infiniband == 0 { mtu as i8 } else { -(mtu as i8) },
            reads,
            number
        })
    }

    /// The peer's port and queue pair, with the MTU and the number of reads at once that both ends have.
    fn meet<H: Hca>(contact: Contact, hca: &H) -> (Location, u8, u32) {
        let Card { gid, lid, mtu, reads, number } = transmute!(contact);
        let (infiniband, mtu) = (u8::from(mtu < 0), mtu.unsigned_abs().min(hca.location().mtu));
        (Location { gid, lid, mtu, infiniband }, reads.min(hca.features().reads), number)
    }
}

pub(super) struct Offloads<H: Hca> {
    /// Declared first, since a queue pair must end before its queue and its buffers do.
    initiators: FxHashMap<LinkId, Initiator<H>>,
    targets: FxHashMap<LinkId, H::Qp>,
    /// The initiators, by the numbers of their queue pairs.
    links: FxHashMap<u32, LinkId>,
    /// Made for the first queue pair, and polled only while there are so many transfers.
    cqs: Option<Cqs<H>>,
    under_way: usize,
    /// The links that have a packet path on which the peer's adapter has been heard, and how many.
    reachable: FxHashMap<LinkId, usize>,
    /// Those that have just joined them, and those with transfers that have ended.
    reached: Vec<LinkId>,
    ready: Vec<LinkId>,
    spare: Vec<Buffer>,
    buffers: usize,
}

struct Initiator<H: Hca> {
    /// Declared first: once it is gone, the adapter touches no transfer's memory.
    qp: H::Qp,
    cq: usize,
    mtu: usize,
    posted: VecDeque<Posted<H>>,
    packets: u32,
    /// How many of those have succeeded, and the status of the next if it has failed.
    done: usize,
    failure: Option<i32>,
}

struct Posted<H: Hca> {
    opcode: Opcode,
    len: usize,
    packets: u32,
    /// The buffer that it is copied through, or the registration of the caller's.
    memory: Result<Buffer, Arc<H::Mr>>,
}

impl<H: Hca> Default for Offloads<H> {
    fn default() -> Self {
        let (initiators, targets, links, cqs, under_way, reachable, reached, ready, spare, buffers) =
            Default::default();
        Offloads { initiators, targets, links, cqs, under_way, reachable, reached, ready, spare, buffers }
    }
}

impl<H: Hca> Offloads<H> {
    pub fn reach(&mut self, link: LinkId) {
        *self.reachable.entry(link).or_default() += 1;
        self.reached.push(link);
    }

    pub fn lose(&mut self, link: LinkId) {
        if let Some(paths @ 2..) = self.reachable.remove(&link) {
            self.reachable.insert(link, paths - 1);
        }
    }

    #[inline]
    pub fn has_events(&self) -> bool {
        !self.reached.is_empty() || !self.ready.is_empty()
    }

    #[inline]
    pub fn poll(&mut self, hca: &H) {
        if self.under_way > 0 {
            self.collect(hca);
        }
    }

    #[inline(never)]
    fn collect(&mut self, hca: &H) {
        let Offloads { cqs: Some(cqs), initiators, links, ready, .. } = self else { return };
        let mut note = |link, initiator: &mut Initiator<H>, outcome: Result<usize, i32>| {
            ready.extend((initiator.done == 0 && initiator.failure.is_none()).then_some(link));
            initiator.done += usize::from(outcome.is_ok() && initiator.failure.is_none());
            initiator.failure = initiator.failure.or(outcome.err());
        };
        cqs.poll(hca, |Completion { qp, outcome, .. }| {
            if let Some(link) = links.get(&qp) {
                note(*link, initiators.get_mut(link).expect("a queue pair is in both tables"), outcome);
            }
        });
        if hca.has_failed() {
            initiators.iter_mut().for_each(|(&link, initiator)| note(link, initiator, Err(-1)));
        }
    }

    /// Returns `false` if there is news already.
    pub fn arm(&mut self, hca: &H) -> bool {
        let armed = self.under_way == 0 || self.cqs.as_ref().is_some_and(|cqs| cqs.arm(hca));
        self.poll(hca);
        armed && !self.has_events()
    }

    /// A fork that parts registered pages from the process would lose what a peer then wrote to a region.
    fn cqs(&mut self, hca: &H) -> Option<&mut Cqs<H>> {
        if self.cqs.is_none() && hca.features().reads > 0 && hca.features().survives_fork {
            self.cqs = Cqs::new(hca, DEPTH).ok();
        }
        self.cqs.as_mut()
    }
}

impl<H: Hca> Adapter<H> {
    fn take_buffer(&mut self) -> Option<Buffer> {
        if self.offloads.spare.is_empty() && self.offloads.buffers < BUFFERS_MAX {
            self.offloads.spare = Buffer::slab(|memory| self.register_buffers(memory)).ok()?;
            self.offloads.buffers += SLAB_BUFFERS;
        }
        self.offloads.spare.pop()
    }
}

impl<H: Hca> Rdma for Adapter<H> {
    fn open(&mut self, link: LinkId) -> Option<Contact> {
        self.stop(link);
        let (offloads, hca) = (&mut self.offloads, &self.hca);
        offloads.reachable.get(&link)?;
        let cqs = offloads.cqs(hca)?;
        let cq = cqs.join(hca).ok()?;
        let qp = hca.create_qp(cqs.get(cq), Purpose::Initiator, DEPTH).inspect_err(|_| cqs.leave(cq)).ok()?;
        let (number, (mtu, posted, packets, done, failure)) = (H::number(&qp), Default::default());
        offloads.links.insert(number, link);
        offloads.initiators.insert(link, Initiator { qp, cq, mtu, posted, packets, done, failure });
        Some(Card::of(hca.location(), hca.features().reads, number))
    }

    fn connect(&mut self, link: LinkId, theirs: Contact) -> bool {
        let (to, reads, number) = Card::meet(theirs, &self.hca);
        self.offloads.initiators.get_mut(&link).is_some_and(|initiator| {
            initiator.mtu = to.mtu_bytes();
            reads > 0 && self.hca.connect(&initiator.qp, to, number, reads).is_ok()
        })
    }

    fn start(&mut self, link: LinkId, transfer: Transfer<'_>, target: Target) -> Start {
        let (opcode, len, bytes, access) = match transfer {
            Transfer::Write(bytes) => (Opcode::Write, bytes.len(), Some(bytes), Access::Read),
            Transfer::Read { len, place } => (Opcode::Read, len, place.map(|it| it.as_span()), Access::Write),
        };
        let initiator =
            self.offloads.initiators.get(&link).filter(|_| self.offloads.reachable.contains_key(&link));
        let Some(initiator) = initiator.filter(|_| len <= self.hca.features().message_max) else {
            return Start::Unfit;
        };
        let (packets, is_busy) = (len.div_ceil(initiator.mtu) as u32, !initiator.posted.is_empty());
        // Beyond that, a count of packets could not tell which had landed.
        if initiator.posted.len() == DEPTH || (is_busy && initiator.packets + packets > PACKET_NUMBERS / 2) {
            return Start::Full;
        }
        let memory = match bytes.filter(|_| len > PACKET_MAX) {
            Some(bytes) => self.bulk.registrations.get(&mut self.hca, bytes, access, false).map(Err),
            None => (len <= PACKET_MAX).then(|| self.take_buffer()).flatten().map(Ok),
        };
        // What it has under way may be holding what it lacks.
        let Some(memory) = memory else { return if is_busy { Start::Full } else { Start::Unfit } };
        let local = match (&memory, bytes) {
            (Err(mr), bytes) => Local::Lent(bytes.expect("they have been registered"), &**mr),
            (Ok(buffer), bytes) => {
                bytes
                    .filter(|_| opcode == Opcode::Write)
                    .inspect(|&bytes| _ = buffer.span().copy_from(bytes));
                self.work.copied.add(len);
                Local::Buffer(buffer, len)
            }
        };
        let initiator = self.offloads.initiators.get_mut(&link).expect("it has just been found");
        if self.hca.post_rdma(&initiator.qp, 0, opcode, local, target).is_err() {
            self.offloads.spare.extend(memory.ok());
            return Start::Unfit;
        }
        let is_lent = memory.is_err();
        initiator.posted.push_back(Posted { opcode, len, packets, memory });
        initiator.packets += packets;
        self.offloads.under_way += 1;
        self.work.requests.add(1);
        self.work.written.add(if opcode == Opcode::Write { len } else { 0 });
        Start::Posted { packets, is_lent }
    }

    fn stop(&mut self, link: LinkId) {
        let offloads = &mut self.offloads;
        let Some(Initiator { qp, cq, posted, .. }) = offloads.initiators.remove(&link) else { return };
        offloads.links.remove(&H::number(&qp));
        drop(qp);
        offloads.under_way -= posted.len();
        offloads.spare.extend(posted.into_iter().filter_map(|posted| posted.memory.ok()));
        // Its completions must not outlast it, since the next queue pair may have its number.
        offloads.collect(&self.hca);
        offloads.cqs.iter_mut().for_each(|cqs| cqs.leave(cq));
    }

    fn accept(&mut self, link: LinkId, theirs: Contact) -> Option<Contact> {
        self.offloads.targets.remove(&link);
        let (hca, (to, reads, number)) = (&self.hca, Card::meet(theirs, &self.hca));
        // It posts nothing, and so has no completions.
        let qp = hca.create_qp(self.offloads.cqs(hca)?.get(0), Purpose::Target, 1).ok()?;
        hca.connect(&qp, to, number, reads).ok()?;
        let contact = Card::of(hca.location(), reads, H::number(&qp));
        self.offloads.targets.insert(link, qp);
        Some(contact)
    }

    fn shut(&mut self, link: LinkId) -> Option<u32> {
        let qp = self.offloads.targets.remove(&link)?;
        self.hca.fail(&qp);
        self.hca.next_packet(&qp)
    }

    fn registrar(&self) -> &dyn Registrar {
        self.hca.registrar()
    }

    fn poll(&mut self) {
        self.offloads.poll(&self.hca);
    }

    fn take_events(&mut self, each: &mut dyn FnMut(LinkId, RdmaEvent<'_>)) {
        self.offloads.reached.drain(..).for_each(|link| each(link, RdmaEvent::Reachable));
        let mut ready = std::mem::take(&mut self.offloads.ready);
        for link in ready.drain(..) {
            let Some(initiator) = self.offloads.initiators.get_mut(&link) else { continue };
            let done = std::mem::take(&mut initiator.done);
            for Posted { opcode, len, packets, memory } in initiator.posted.drain(..done) {
                let copy = memory.as_ref().ok().filter(|_| opcode == Opcode::Read);
                each(link, RdmaEvent::Done(copy.map_or(Span::EMPTY, |it| it.span().as_span().take(len))));
                self.work.read.add(if opcode == Opcode::Read { len } else { 0 });
                self.offloads.spare.extend(memory.ok());
                initiator.packets -= packets;
            }
            self.offloads.under_way -= done;
            if let Some(status) = initiator.failure {
                log::info!(
                    "an offloaded access failed, so its target is asked: {}",
                    self.hca.describe(status)
                );
                each(link, RdmaEvent::Failed { is_refused: status == REMOTE_ACCESS_ERROR });
                self.stop(link);
            }
        }
        if self.offloads.ready.is_empty() {
            self.offloads.ready = ready;
        }
    }
}
