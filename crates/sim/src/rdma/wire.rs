//! The adapters and the wire between them, one packet at a time, on a clock of nanoseconds.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use fastrand::Rng;
use ripstop_engine::Target;
use ripstop_transport::verbs::Completion;

use super::objects::{Cq, Effect, Entry, Mr, Qp, Rdma, Request, Response, Srq, Status, Window, Work};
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
    /// Whether it keeps registered pages with a process that forks.
    pub survives_fork: bool,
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
    /// Part of the answer to a read.
    Return {
        qp: u32,
        offset: usize,
        bytes: Vec<u8>,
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
    body: Body,
    bytes: Vec<u8>,
    is_last: bool,
}

enum Body {
    Send,
    /// The whole write's place and length, and where these bytes are in it.
    Write(Target, usize, usize),
    Read(Target, usize),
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
    /// The first bytes of the writes that have landed whole in regions. See [`Fabric::consume`].
    pub(super) consumed: Vec<usize>,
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
        let (now, cqs, srqs, qps, mrs, windows, consumed, events, last_number, tally) = Default::default();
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
            consumed,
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
        self.check_memory(arena);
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
                Event::Return { qp, offset, bytes } if self.is_up(qp) => {
                    let Work::Read(read) = &self.qps[&qp].unacknowledged[0].work else {
                        panic!("bytes have come back for another request than a read")
                    };
                    self.local(&read.local, offset..offset + bytes.len(), arena)
                        .copy_from(bytes.as_slice().into());
                }
                Event::Return { qp, .. } => self.answer(qp, Err(Status::RetriesExceeded)),
                Event::Report { qp, id, len } => self.complete(qp, self.now, (id, Ok(len)), Effect::Received),
                Event::Drained { qp } => {
                    self.qps.get_mut(&qp).into_iter().for_each(|qp| qp.is_drained = true)
                }
            }
        }
        self.now = end;
        was_busy
    }

    fn is_up(&self, qp: u32) -> bool {
        self.qps.get(&qp).is_some_and(|qp| !qp.has_failed && !self.nics[qp.host].is_down)
    }

    /// Sends one packet, from the next queue pair in turn that has any.
    fn transmit(&mut self, host: usize, arena: &Arena) {
        let (now, nic) = (self.now, &mut self.nics[host]);
        nic.wakes = None;
        let own = self.qps.iter().filter(|(_, qp)| qp.host == host);
        let waiting = own.filter_map(|(&number, qp)| {
            let time = qp.responses.front().map(|_| now).or_else(|| Some(qp.unsent.front()?.time))?;
            Some((time.max(now), number))
        });
        let Some((time, from)) = waiting.min_by_key(|&(time, number)| (time, number <= nic.last_qp, number))
        else {
            return;
        };
        if time > now {
            return self.ring_doorbell(host, time);
        }
        nic.last_qp = from;
        match self.qps.get_mut(&from).and_then(|qp| qp.responses.pop_front()) {
            Some(response) => self.respond(from, response, arena),
            None => self.request(from, arena),
        }
        self.ring_doorbell(host, now);
    }

    /// Puts so many bytes on the wire, and returns when they arrive, and at which queue pair.
    fn occupy_wire(&mut self, from: u32, len: usize) -> (u64, u32) {
        let qp = self.qps.get_mut(&from).expect("a live queue pair");
        let on_wire = len + HEADERS * len.div_ceil(self.manner.mtu).max(1);
        let free = self.now + (on_wire as u64).div_ceil(BYTES_PER_NANOSECOND);
        self.nics[qp.host].free = free;
        qp.last_arrival = qp.last_arrival.max(free + LATENCY + self.random.u64(..=self.manner.jitter));
        (qp.last_arrival, qp.peer.expect("it has been connected"))
    }

    fn request(&mut self, from: u32, arena: &Arena) {
        let qp = self.qps.get_mut(&from).expect("a live queue pair");
        let mut request = qp.unsent.pop_front().expect("it has a request");
        let (body, bytes, is_last) = match &mut request.work {
            Work::Send(buffer, len) => (Body::Send, buffer.span().as_span().take(*len).to_vec(), true),
            Work::Read(rdma) => (Body::Read(rdma.target, rdma.len), Vec::new(), true),
            Work::Write(Rdma { local, len, target }, parts) => {
                let part = parts.pop().expect("a write has bytes");
                let bytes = self.local(local, part.clone(), arena).as_span().to_vec();
                (Body::Write(*target, *len, part.start), bytes, parts.is_empty())
            }
        };
        let ((arrival, to), numbers) = (self.occupy_wire(from, bytes.len()), self.numbers(&body));
        let qp = self.qps.get_mut(&from).expect("a live queue pair");
        match is_last {
            true => qp.unacknowledged.push_back(request),
            false => qp.unsent.push_front(request),
        }
        let packet = Packet { from, to, number: qp.sent, body, bytes, is_last };
        qp.sent += numbers;
        match self.is_up(from) {
            true => self.schedule(arrival, Event::Arrive(packet)),
            false => self.refuse(from, RETRY_TIME, Status::RetriesExceeded),
        }
    }

    /// A read takes a number for each packet of its answer.
    fn numbers(&self, body: &Body) -> u64 {
        if let Body::Read(_, len) = body { len.div_ceil(self.manner.mtu) as u64 } else { 1 }
    }

    /// A read's bytes are taken only as they leave, by when later writes may have landed, and its key ended.
    fn respond(&mut self, from: u32, response: Response, arena: &Arena) {
        let to = self.qps[&from].peer.expect("it has been connected");
        if !self.is_up(from) {
            self.fail(from);
            return self.refuse(to, RETRY_TIME, Status::RetriesExceeded);
        }
        let Response::Read(target, len, offset) = response else {
            let (arrival, _) = self.occupy_wire(from, 0);
            return self.schedule(arrival, Event::Answer { qp: to, outcome: Ok(()) });
        };
        let Some(start) = self.permit(from, target, len, false) else {
            // The writes that followed it are not acknowledged.
            self.qps.get_mut(&from).expect("it is up").responses.clear();
            return self.deny(from, to, arena);
        };
        let end = len.min(offset + self.manner.mtu);
        let bytes = arena.live(start + offset..start + end).as_span().to_vec();
        let (arrival, _) = self.occupy_wire(from, bytes.len());
        self.schedule(arrival, Event::Return { qp: to, offset, bytes });
        if end < len {
            return self
                .qps
                .get_mut(&from)
                .expect("it is up")
                .responses
                .push_front(Response::Read(target, len, end));
        }
        self.count("read of a region by an adapter");
        self.schedule(arrival, Event::Answer { qp: to, outcome: Ok(()) });
    }

    fn refuse(&mut self, qp: u32, delay: u64, status: Status) {
        self.schedule(self.now + delay + self.manner.jitter, Event::Answer { qp, outcome: Err(status) });
    }

    /// The error is reported for the peer's oldest request, which may be an earlier read.
    fn deny(&mut self, target: u32, initiator: u32, arena: &Arena) {
        let is_ack = |response: &mut Response| matches!(response, Response::Ack);
        while let Some(ack) = self.qps.get_mut(&target).and_then(|qp| qp.responses.pop_front_if(is_ack)) {
            self.respond(target, ack, arena);
        }
        let Qp { permits: [is_for_regions, _], last_arrival, .. } = self.qps[&target];
        self.count(if is_for_regions {
            "access that an adapter refused"
        } else {
            "write to a key that had ended"
        });
        self.fail(target);
        self.refuse(initiator, LATENCY.max(last_arrival.saturating_sub(self.now)), Status::RemoteAccess);
    }

    /// Its sender may have been destroyed since it left.
    fn arrive(&mut self, Packet { from, to, number, body, bytes, is_last }: Packet, arena: &Arena) {
        if !self.is_up(to) || (self.qps[&to].peer, self.qps[&to].expected) != (Some(from), number) {
            return self.refuse(from, RETRY_TIME, Status::RetriesExceeded);
        }
        let (numbers, mut response) = (self.numbers(&body), Response::Ack);
        match body {
            Body::Send if self.receive(to, &bytes) => {}
            Body::Send => return self.refuse(from, RETRY_TIME, Status::ReceiverNotReady),
            Body::Read(target, len) if self.permit(to, target, len, false).is_none() => {
                return self.deny(to, from, arena);
            }
            Body::Read(target, len) => response = Response::Read(target, len, 0),
            Body::Write(target, len, offset) => {
                let Some(start) = self.permit(to, target, len, true) else {
                    return self.deny(to, from, arena);
                };
                arena.live(start + offset..start + offset + bytes.len()).copy_from(bytes.as_slice().into());
                match self.qps[&to].permits {
                    [true, _] if is_last => self.consume(start, arena),
                    _ => _ = is_last.then(|| self.count("write by an adapter")),
                }
            }
        }
        let qp = self.qps.get_mut(&to).expect("it is up");
        qp.expected += numbers;
        if is_last && qp.permits[0] {
            qp.responses.push_back(response);
            self.ring_doorbell(self.qps[&to].host, self.now);
        } else if is_last {
            self.schedule(self.now + LATENCY, Event::Answer { qp: from, outcome: Ok(()) });
        }
    }

    /// Returns whether a buffer was waiting.
    fn receive(&mut self, number: u32, bytes: &[u8]) -> bool {
        let qp = self.qps.get_mut(&number).expect("it is up");
        let srq = qp.srq.map(|srq| self.srqs.get_mut(&srq).expect("a queue outlives its queue pairs"));
        let taken = match srq {
            Some(srq) => srq.receives.pop_front().inspect(|_| srq.taken += 1),
            None => Some(qp.receives.pop_front().expect("a packet found no buffer on its own queue pair")),
        };
        // The buffers of a link that has closed are promised again before they are all back.
        let Some((id, buffer)) = taken else {
            self.count("packet with no buffer");
            return false;
        };
        let len = buffer.span().copy_from(bytes.into());
        self.count("packet by an adapter");
        self.schedule(self.now + SETTLING, Event::Report { qp: number, id, len });
        true
    }

    fn answer(&mut self, number: u32, outcome: Result<(), Status>) {
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| !qp.has_failed) else { return };
        if let Err(status) = outcome {
            return self.fail_with(number, status);
        }
        let Request { id, is_signalled, .. } =
            qp.unacknowledged.pop_front().expect("an acknowledgement is of a request");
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
        let unanswered = qp.peer.filter(|_| !std::mem::take(&mut qp.responses).is_empty());
        let sends = qp.unacknowledged.drain(..).chain(qp.unsent.drain(..)).map(|it| it.id);
        let receives = qp.receives.drain(..).map(|(id, _)| (id, Effect::Received));
        for (id, effect) in sends.map(|id| (id, Effect::Freed(1))).chain(receives).collect::<Vec<_>>() {
            self.complete(
                number,
                self.now,
                (id, Err(std::mem::replace(&mut status, Status::Flushed))),
                effect,
            );
        }
        unanswered.into_iter().for_each(|peer| self.refuse(peer, RETRY_TIME, Status::RetriesExceeded));
        self.schedule(self.now + SETTLING, Event::Drained { qp: number });
    }

    /// Fails one of a host's queue pairs, as its firmware might.
    pub fn fail_any(&mut self, host: usize) {
        let own: Vec<_> =
            self.qps.iter().filter(|(_, qp)| qp.host == host).map(|(&number, _)| number).collect();
        self.random.choice(own).into_iter().for_each(|number| self.fail(number));
    }
}
