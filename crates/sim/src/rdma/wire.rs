//! The adapters and the wire between them, one packet at a time, on a clock of nanoseconds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use fastrand::Rng;
use ripstop_transport::verbs::{Access, Completion, Target};

use super::objects::{Cq, Effect, Entry, Mr, Qp, Srq, Status, Window, Work};
use crate::arena::Arena;

/// 200 Gbit/s.
pub const BYTES_PER_NANOSECOND: u64 = 25;
pub const LATENCY: u64 = 1000;
/// What RoCE v2 and Ethernet add to each packet.
const HEADERS: usize = 82;
/// Real adapters try for seconds. Less lets a seed see more failures.
const RETRY_TIME: u64 = 50_000;
/// For a packet that has arrived to be reported, and for a failed queue pair to drain.
const SETTLING: u64 = 200;

/// How the hosts and the wire behave.
#[derive(Clone, Copy, Debug)]
pub struct Manner {
    pub mtu: usize,
    /// The most that a packet is held up, beyond [`LATENCY`]. If any, a write's packets leave in any order too.
    pub jitter: u64,
    /// Whether verbs take their processor's time.
    pub is_timed: bool,
    /// Whether the kernel tells of replaced pages.
    pub notices: bool,
    /// The share of registrations, windows and queue pairs for bulk data that are refused.
    pub refusals: f32,
}

#[derive(Default)]
pub struct Nic {
    /// Its processor's time, which is ahead of the fabric's while that is busy.
    pub clock: u64,
    pub is_down: bool,
    pub forks: u32,
    pub changes: Vec<Range<usize>>,
    /// When it next looks for a packet to send, if it will; when its last has left; and whose that was.
    wakes: Option<u64>,
    free: u64,
    last_qp: u32,
}

enum Event {
    Transmit {
        host: usize,
    },
    Arrive(Packet),
    /// Ends a queue pair's oldest request.
    Answer {
        qp: u32,
        outcome: Result<(), Status>,
    },
    Report {
        qp: u32,
        id: u64,
        len: usize,
    },
    Drained {
        qp: u32,
    },
}

struct Packet {
    from: u32,
    to: u32,
    number: u64,
    /// Where a write's bytes go.
    target: Option<Target>,
    bytes: Vec<u8>,
    is_last: bool,
}

pub struct Fabric {
    pub manner: Manner,
    pub now: u64,
    /// The time by the hosts' own clocks.
    pub wall: Instant,
    pub random: Rng,
    pub nics: Vec<Nic>,
    pub(super) cqs: BTreeMap<u32, Cq>,
    pub(super) srqs: BTreeMap<u32, Srq>,
    pub(super) qps: BTreeMap<u32, Qp>,
    pub(super) mrs: BTreeMap<u32, Mr>,
    pub(super) windows: BTreeMap<u32, Window>,
    /// By time, and then in the order of their making.
    events: BTreeMap<(u64, u32), Event>,
    last_number: u32,
    /// How often each thing of note has happened.
    pub tally: BTreeMap<&'static str, u64>,
}

/// Objects are destroyed when they are dropped, so each has one of these.
#[derive(Clone)]
pub struct SharedFabric(Arc<Mutex<Fabric>>);

impl SharedFabric {
    pub fn new(hosts: usize, manner: Manner, seed: u64) -> Self {
        let (now, cqs, srqs, qps, mrs, windows, events, last_number, tally) = Default::default();
        let (wall, random, nics) =
            (Instant::now(), Rng::with_seed(seed), (0..hosts).map(|_| Nic::default()).collect());
        let fabric = Fabric {
            manner,
            now,
            wall,
            random,
            nics,
            cqs,
            srqs,
            qps,
            mrs,
            windows,
            events,
            last_number,
            tally,
        };
        SharedFabric(Arc::new(Mutex::new(fabric)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Fabric> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fabric {
    /// For any object or key.
    pub(super) fn new_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn schedule(&mut self, time: u64, event: Event) {
        let order = self.new_number();
        self.events.insert((time, order), event);
    }

    pub(super) fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    /// Returns the host's time afterwards.
    pub(super) fn spend(&mut self, host: usize, nanoseconds: u64) -> u64 {
        let clock = &mut self.nics[host].clock;
        *clock = self.now.max(*clock) + if self.manner.is_timed { nanoseconds } else { 0 };
        *clock
    }

    pub(super) fn ring_doorbell(&mut self, host: usize, time: u64) {
        let nic = &mut self.nics[host];
        let time = time.max(nic.free);
        if nic.wakes.is_none_or(|wakes| time < wakes) {
            nic.wakes = Some(time);
            self.schedule(time, Event::Transmit { host });
        }
    }

    /// Lets time pass. Returns whether anything was under way.
    pub fn run(&mut self, nanoseconds: u64, arena: &Arena) -> bool {
        self.check_keys(arena);
        let (end, was_busy) = (self.now + nanoseconds, !self.events.is_empty());
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            self.now = self.now.max(next.key().0);
            match next.remove() {
                Event::Transmit { host } if self.nics[host].wakes == Some(self.now) => {
                    self.transmit(host, arena)
                }
                Event::Transmit { .. } => {}
                Event::Arrive(packet) => self.arrive(packet, arena),
                Event::Answer { qp, outcome } => self.answer(qp, outcome),
                Event::Report { qp, id, len } => self.complete(qp, self.now, (id, Ok(len)), Effect::Received),
                Event::Drained { qp } => {
                    self.qps.get_mut(&qp).into_iter().for_each(|qp| qp.is_drained = true)
                }
            }
        }
        self.now = end;
        was_busy
    }

    /// No peer may so much as have a key to memory that has been given back.
    fn check_keys(&self, arena: &Arena) {
        let bound = self.windows.values().filter_map(|window| Some(&window.binding.as_ref()?.range));
        let open = self.mrs.values().filter(|mr| mr.access == Access::RemoteWrite).map(|mr| &mr.range);
        bound.chain(open).for_each(|range| _ = arena.live(range.clone()));
    }

    /// Sends one packet, from the next queue pair in turn that has any.
    fn transmit(&mut self, host: usize, arena: &Arena) {
        let (now, nic) = (self.now, &mut self.nics[host]);
        nic.wakes = None;
        let own = self.qps.iter().filter(|(_, qp)| qp.host == host);
        let waiting = own.filter_map(|(&number, qp)| Some((qp.unsent.front()?.time.max(now), number)));
        let Some((time, from)) = waiting.min_by_key(|&(time, number)| (time, number <= nic.last_qp, number))
        else {
            return;
        };
        if time > now {
            return self.ring_doorbell(host, time);
        }
        let qp = self.qps.get_mut(&from).expect("it has just been found");
        let request = qp.unsent.front_mut().expect("and has a request");
        let (bytes, target, is_last) = match &mut request.work {
            Work::Send(buffer, len) => (buffer.span().as_span().take(*len).to_vec(), None, true),
            Work::Write { mr, address, target, parts } => {
                let part = parts.pop().expect("a write has bytes");
                let mr = self.mrs.get(mr).expect("a registration ended under a write");
                assert!(!mr.is_stale, "a write read pages that had been replaced");
                let bytes = arena.live(*address + part.start..*address + part.end).as_span().to_vec();
                (
                    bytes,
                    Some(Target { address: target.address + part.start as u64, ..*target }),
                    parts.is_empty(),
                )
            }
        };
        if is_last {
            qp.unacknowledged.extend(qp.unsent.pop_front().map(|it| (it.id, it.is_signalled)));
        }
        let on_wire = bytes.len() + HEADERS * bytes.len().div_ceil(self.manner.mtu);
        (nic.free, nic.last_qp) = (now + (on_wire as u64).div_ceil(BYTES_PER_NANOSECOND), from);
        qp.last_arrival = qp.last_arrival.max(nic.free + LATENCY + self.random.u64(..=self.manner.jitter));
        qp.sent += 1;
        let (arrival, to) = (qp.last_arrival, qp.peer.expect("it has been connected"));
        let (packet, is_down) =
            (Packet { from, to, number: qp.sent - 1, target, bytes, is_last }, nic.is_down);
        match is_down {
            true => self.refuse(from, RETRY_TIME, Status::RetriesExceeded),
            false => self.schedule(arrival, Event::Arrive(packet)),
        }
        self.ring_doorbell(host, now);
    }

    fn refuse(&mut self, qp: u32, delay: u64, status: Status) {
        self.schedule(self.now + delay + self.manner.jitter, Event::Answer { qp, outcome: Err(status) });
    }

    /// Its sender may have been destroyed since it left.
    fn arrive(&mut self, Packet { from, to, number, target, bytes, is_last }: Packet, arena: &Arena) {
        let is_up = |qp: &&mut Qp| !qp.has_failed && !self.nics[qp.host].is_down;
        let Some(qp) =
            self.qps.get_mut(&to).filter(is_up).filter(|it| (it.peer, it.expected) == (Some(from), number))
        else {
            return self.refuse(from, RETRY_TIME, Status::RetriesExceeded);
        };
        qp.expected += 1;
        if let Some(Target { address, key }) = target {
            let range = address as usize..address as usize + bytes.len();
            let Some(mr) = self.permit(to, key, &range) else {
                self.count("write to a key that had ended");
                self.fail(to);
                return self.refuse(from, LATENCY, Status::RemoteAccess);
            };
            assert!(!mr.is_stale, "a write landed in pages that had been replaced");
            arena.live(range).copy_from(bytes.as_slice().into());
            is_last.then(|| self.count("write by an adapter"));
        } else {
            let srq = qp.srq.map(|srq| self.srqs.get_mut(&srq).expect("a queue outlives its queue pairs"));
            let taken = match srq {
                Some(srq) => srq.receives.pop_front().inspect(|_| srq.taken += 1),
                None => {
                    Some(qp.receives.pop_front().expect("a packet found no buffer on its own queue pair"))
                }
            };
            // The buffers of a link that has closed are promised again before they are all back.
            let Some((id, buffer)) = taken else {
                qp.expected -= 1;
                self.count("packet with no buffer");
                return self.refuse(from, RETRY_TIME, Status::ReceiverNotReady);
            };
            let len = buffer.span().copy_from(bytes.as_slice().into());
            self.count("packet by an adapter");
            self.schedule(self.now + SETTLING, Event::Report { qp: to, id, len });
        }
        if is_last {
            self.schedule(self.now + LATENCY, Event::Answer { qp: from, outcome: Ok(()) });
        }
    }

    /// The registration behind a remote key, if that lets this queue pair's peer write there.
    fn permit(&self, number: u32, key: u32, range: &Range<usize>) -> Option<&Mr> {
        let qp = self.qps.get(&number).filter(|qp| qp.allows_writes)?;
        match self.windows.values().filter_map(|window| window.binding.as_ref()).find(|it| it.key == key) {
            Some(it) if it.qp == number && it.range.start <= range.start && range.end <= it.range.end => {
                Some(&self.mrs[&it.mr])
            }
            Some(_) => None,
            None => self
                .mrs
                .get(&key)
                .filter(|it| it.host == qp.host && it.access == Access::RemoteWrite && it.covers(range)),
        }
    }

    fn answer(&mut self, number: u32, outcome: Result<(), Status>) {
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| !qp.has_failed) else { return };
        if let Err(status) = outcome {
            return self.fail_with(number, status);
        }
        let (id, is_signalled) = qp.unacknowledged.pop_front().expect("an acknowledgement is of a request");
        qp.unreported += 1;
        if is_signalled {
            let freed = Effect::Freed(std::mem::take(&mut qp.unreported));
            self.complete(number, self.now, (id, Ok(0)), freed);
        }
    }

    pub(super) fn complete(
        &mut self,
        qp: u32,
        time: u64,
        (id, outcome): (u64, Result<usize, Status>),
        effect: Effect,
    ) {
        let Some(cq) = self.qps.get(&qp).and_then(|qp| self.cqs.get_mut(&qp.cq)) else { return };
        assert!(cq.entries.len() < cq.capacity, "a completion queue overflowed");
        let completion = Completion { id, qp, outcome: outcome.map_err(|status| status as i32) };
        cq.entries.push_back(Entry { time, completion, effect });
    }

    pub(super) fn fail(&mut self, number: u32) {
        self.fail_with(number, Status::Flushed);
    }

    /// Every request that is left gets a completion, signalled or not.
    fn fail_with(&mut self, number: u32, mut status: Status) {
        let qp = self.qps.get_mut(&number).expect("a live queue pair");
        qp.has_failed = true;
        let sends = qp.unacknowledged.drain(..).map(|(id, _)| id).chain(qp.unsent.drain(..).map(|it| it.id));
        let receives = qp.receives.drain(..).map(|(id, _)| (id, Effect::Received));
        for (id, effect) in sends.map(|id| (id, Effect::Freed(1))).chain(receives).collect::<Vec<_>>() {
            self.complete(
                number,
                self.now,
                (id, Err(std::mem::replace(&mut status, Status::Flushed))),
                effect,
            );
        }
        self.schedule(self.now + SETTLING, Event::Drained { qp: number });
    }

    /// Fails one of a host's queue pairs, as its firmware might.
    pub fn fail_any(&mut self, host: usize) {
        let own: Vec<_> =
            self.qps.iter().filter(|(_, qp)| qp.host == host).map(|(&number, _)| number).collect();
        self.random.choice(own).into_iter().for_each(|number| self.fail(number));
    }

    /// The process has new pages at these addresses, as after `free` and `malloc`.
    pub fn replace_pages(&mut self, host: usize, range: Range<usize>) {
        let overlaps =
            |mr: &&mut Mr| mr.host == host && mr.range.start < range.end && range.start < mr.range.end;
        self.mrs.values_mut().filter(overlaps).for_each(|mr| mr.is_stale = true);
        self.nics[host].changes.push(range);
    }

    /// Once a host has no link, and has polled.
    pub fn check_freed(&self, host: usize, arena: &Arena) {
        assert!(self.qps.values().all(|qp| qp.host != host), "a queue pair was left behind");
        assert!(self.windows.values().all(|window| window.host != host), "a window was left behind");
        assert!(
            self.mrs.values().all(|mr| mr.host != host || !arena.has(mr.range.start)),
            "memory was left pinned"
        );
        assert!(
            self.srqs.values().all(|srq| srq.host != host || srq.taken == 0),
            "receive buffers were lost"
        );
    }
}
