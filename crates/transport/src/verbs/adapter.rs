//! An endpoint's share of a device: a queue pair for each link, and the packets on it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::{LinkId, Position, Rdma};
use ripstop_link::Closed;
use ripstop_memory::SpanMut;
use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, IntoBytes};

use super::bulk::{Context, Lander, Shared, Sizes, WRITE, WRITES_MAX, Writer};
use super::hca::{Access, Completion, Hca, Location, Purpose};
use super::offload::Offloads;
use super::queues::{Cqs, Receives};
use crate::packet::{
    Arrival, Buffer, Bulk, Carrier, Landed, Note, Registration, Streams, Token, Verdict, WINDOW_MAX, Work,
};

/// One send in this many is signalled, which frees the places of those before it.
const SIGNAL_EVERY: u64 = 16;
/// A window, the sends that no signal has freed yet, and room for signals that are slow to come.
const SEND_DEPTH: u64 = 2 * WINDOW_MAX;
/// A failure may flush every request, signalled or not.
const COMPLETIONS_PER_LINK: usize = (SEND_DEPTH + WINDOW_MAX) as usize + 1 + 2 * WRITES_MAX;
/// In a work request's id: it is a send, and the rest is how many its queue pair had posted with it.
const SEND: u64 = 1 << 63;
/// Some drivers never say that a queue pair is drained. One that has failed takes nothing more after this long.
const DRAIN_MAX: Duration = Duration::from_millis(100);

struct Channel<H: Hca> {
    qp: H::Qp,
    /// The index of its completion queue.
    cq: usize,
    posted: u64,
    done: u64,
    peer: Location,
    /// Once the peer's adapter has been heard.
    link: Option<LinkId>,
    writer: Writer<H>,
    lander: Lander<H>,
}

pub struct Adapter<H: Hca> {
    /// Declared first, since a queue pair must end before its queues do.
    channels: FxHashMap<Token, Channel<H>>,
    /// Closed queue pairs that may still hold buffers of the shared queue, each with its `cq` and its deadline.
    draining: Vec<(H::Qp, usize, Instant)>,
    tokens: FxHashMap<u32, Token>,
    receives: Receives<H>,
    cqs: Cqs<H>,
    pub(super) offloads: Offloads<H>,
    pub(super) bulk: Shared<H>,
    pub(super) hca: H,
    /// Noticed outside a poll.
    pending: Vec<Arrival>,
    pub(super) work: Arc<Work>,
}

impl<H: Hca> Adapter<H> {
    pub fn new(hca: H, sizes: Sizes, work: Arc<Work>) -> io::Result<Self> {
        let (channels, draining, tokens, offloads, pending) = Default::default();
        let (receives, cqs) = (Receives::new(&hca)?, Cqs::new(&hca, COMPLETIONS_PER_LINK)?);
        let bulk = Shared::new(&hca, sizes, work.clone());
        Ok(Adapter { channels, draining, tokens, receives, cqs, offloads, bulk, hca, pending, work })
    }

    pub(super) fn register_buffers(&mut self, memory: SpanMut<'_>) -> io::Result<Registration> {
        let mr = self.bulk.registrations.insist(&self.hca, memory.as_span(), Access::Write)?;
        Ok(Registration { key: H::keys(&mr).0 as usize, _hold: Box::new(mr) })
    }

    /// Adds to `arrivals`, and returns whether a write has ended.
    #[inline(always)]
    fn collect_into(&mut self, arrivals: &mut Vec<Arrival>) -> bool {
        let Adapter { channels, tokens, receives, cqs, bulk, hca, .. } = self;
        let mut has_written = false;
        cqs.poll(
            hca,
            #[inline(always)]
            |Completion { id, qp, outcome }| {
                let token = tokens.get(&qp).copied();
                if id & WRITE != 0 {
                    has_written = true;
                    return bulk.on_write(hca, id, outcome);
                }
                match (token, outcome, (id & SEND == 0).then(|| receives.take(id)).flatten()) {
                    (Some(token), Ok(len), Some(buffer)) => {
                        arrivals.push(Arrival { token, packet: Ok((buffer, len)) })
                    }
                    (Some(token), Ok(_), None) => channels
                        .get_mut(&token)
                        .into_iter()
                        .for_each(|it| it.done = (id & !SEND).min(it.posted)),
                    (token, outcome, buffer) => {
                        std::hint::cold_path();
                        // This fails only with the device, which an event tells of.
                        buffer.into_iter().for_each(|buffer| drop(receives.give(hca, buffer)));
                        let failure = token.zip(outcome.err());
                        arrivals.extend(
                            failure.map(|(token, status)| Arrival::failure(token, hca.describe(status))),
                        );
                    }
                }
            },
        );
        has_written
    }

    #[inline(never)]
    fn collect(&mut self) -> bool {
        let mut pending = std::mem::take(&mut self.pending);
        let has_written = self.collect_into(&mut pending);
        self.pending = pending;
        has_written
    }

    /// A driver may drop a destroyed queue pair's completions, and with them the buffers that it had taken.
    #[cold]
    fn destroy_drained(&mut self) {
        let (hca, now) = (&self.hca, self.hca.now());
        let drained: Vec<_> = self
            .draining
            .extract_if(.., |(qp, _, deadline)| hca.is_drained(qp) || *deadline <= now)
            .collect();
        self.collect();
        drained.into_iter().for_each(|(_, cq, _)| self.cqs.leave(cq));
    }

    /// Where there is no shared queue.
    fn hand_out(&mut self, token: Token, count: usize) -> io::Result<()> {
        let channel = self.channels.get(&token).filter(|_| self.receives.srq.is_none());
        channel.map_or(Ok(()), |channel| self.receives.hand_out(&self.hca, &channel.qp, count))
    }

    fn with_bulk<T>(
        &mut self,
        token: Token,
        notes: &mut VecDeque<Note>,
        work: impl FnOnce(&mut Writer<H>, &mut Lander<H>, &mut Context<'_, H>) -> T,
    ) -> T {
        let Channel { cq, peer, writer, lander, .. } =
            self.channels.get_mut(&token).expect("an open channel");
        let cq = self.cqs.get(*cq);
        work(
            writer,
            lander,
            &mut Context { hca: &mut self.hca, shared: &mut self.bulk, cq, peer: *peer, notes },
        )
    }
}

impl<H: Hca> Carrier for Adapter<H> {
    fn name(&self) -> &str {
        "verbs"
    }

    fn open(&mut self, token: Token) -> io::Result<Vec<u8>> {
        if self.hca.has_failed() {
            return Err(io::Error::other("the device has failed"));
        }
        let (cq, purpose) = (self.cqs.join(&self.hca)?, Purpose::Packets(self.receives.srq.as_ref()));
        let created = self.hca.create_qp(self.cqs.get(cq), purpose, SEND_DEPTH as usize);
        let qp = created.inspect_err(|_| self.cqs.leave(cq))?;
        self.cqs.allow_for(&self.hca, self.receives.count);
        let offer = [self.hca.location().as_bytes(), H::number(&qp).as_bytes()].concat();
        self.tokens.insert(H::number(&qp), token);
        let (posted, done, peer, link, writer, lander) = Default::default();
        self.channels.insert(token, Channel { qp, cq, posted, done, peer, link, writer, lander });
        Ok(offer)
    }

    fn connect(&mut self, token: Token, theirs: &[u8]) -> io::Result<()> {
        let parsed = Location::read_from_prefix(theirs)
            .ok()
            .and_then(|(to, rest)| Some((to, u32::read_from_bytes(rest).ok()?)));
        let (mut to, number) = parsed.ok_or_else(|| io::Error::other("its offer is malformed"))?;
        let ours = self.hca.location();
        if to.infiniband != ours.infiniband {
            return Err(io::Error::other("one end has InfiniBand and the other RoCE"));
        }
        to.mtu = to.mtu.min(ours.mtu);
        let channel = self.channels.get_mut(&token).expect("an open channel");
        channel.peer = to;
        self.hca.connect(&channel.qp, to, number, 1)
    }

    fn prove(&mut self, token: Token, link: LinkId) {
        self.channels.get_mut(&token).expect("an open channel").link = Some(link);
        self.offloads.reach(link);
    }

    fn close(&mut self, token: Token) {
        self.with_bulk(token, &mut VecDeque::new(), |writer, _, cx| writer.stop(cx));
        let Some(Channel { qp, cq, link, .. }) = self.channels.remove(&token) else { return };
        link.into_iter().for_each(|link| self.offloads.lose(link));
        let number = H::number(&qp);
        self.tokens.remove(&number);
        if self.receives.srq.is_some() {
            self.hca.fail(&qp);
            self.draining.push((qp, cq, self.hca.now() + DRAIN_MAX));
        } else {
            drop(qp);
            self.collect();
            self.receives.reclaim(number);
            self.cqs.leave(cq);
        }
        if self.channels.is_empty() {
            self.bulk.registrations.clear();
        }
    }

    fn register(&mut self, memory: SpanMut<'_>) -> io::Result<Registration> {
        self.register_buffers(memory)
    }

    fn add_receives(&mut self, buffers: Vec<Buffer>) -> io::Result<()> {
        self.cqs.allow_for(&self.hca, self.receives.count + buffers.len());
        self.receives.add(&self.hca, buffers)
    }

    fn shares_receives(&self) -> bool {
        self.receives.srq.is_some()
    }

    fn widen(&mut self, token: Token, count: u64) {
        if let Err(error) = self.hand_out(token, count as usize) {
            self.pending.push(Arrival::failure(token, error));
        }
    }

    fn repost(&mut self, token: Token, buffer: Buffer) {
        // The link has been promised that buffer, so it cannot go on without it.
        if let Err(error) = self.receives.give(&self.hca, buffer) {
            self.pending.push(Arrival::failure(token, error));
        } else if self.receives.srq.is_none() {
            self.widen(token, 1);
        }
    }

    fn send(&mut self, token: Token, packets: &[(Buffer, usize)]) -> usize {
        let Some(Channel { qp, posted, done, .. }) = self.channels.get_mut(&token) else { return 0 };
        let packets = &packets[..packets.len().min((SEND_DEPTH - (*posted - *done)) as usize)];
        let label = || {
            *posted += 1;
            (SEND | *posted, posted.is_multiple_of(SIGNAL_EVERY))
        };
        if let Some(Err(error)) = (!packets.is_empty()).then(|| self.hca.post_sends(qp, packets, label)) {
            self.pending.push(Arrival::failure(token, error));
        }
        self.work.requests.add(packets.len());
        packets.len()
    }

    fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> bool {
        if !self.draining.is_empty() {
            self.destroy_drained();
        }
        if !self.pending.is_empty() {
            arrivals.append(&mut self.pending);
        }
        self.collect_into(arrivals);
        self.offloads.poll(&self.hca);
        self.bulk.polls += 1;
        self.bulk.registrations.drop_stale(&mut self.hca);
        if self.hca.has_failed() {
            std::hint::cold_path();
            arrivals.extend(
                self.tokens.drain().map(|(_, token)| Arrival::failure(token, "the device has failed")),
            );
        }
        self.offloads.has_events()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.hca.descriptors()
    }

    fn arm(&mut self) -> bool {
        let armed = self.cqs.arm(&self.hca) & self.offloads.arm(&self.hca);
        !self.collect() && armed && self.pending.is_empty()
    }

    fn on_ready(&mut self) {
        self.hca.on_ready();
    }

    fn bulk(&mut self) -> Option<&mut dyn Bulk> {
        Some(self)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        Some(self)
    }
}

impl<H: Hca> Bulk for Adapter<H> {
    fn pays(&mut self, token: Token, len: usize) -> bool {
        self.channels.get_mut(&token).expect("an open channel").writer.pays(len, &self.bulk)
    }

    fn push(&mut self, token: Token, at: Position, len: usize) -> Verdict {
        self.channels[&token].writer.verdict(at, len, &self.bulk)
    }

    fn pushed(&mut self, token: Token, at: Position, len: usize) {
        self.channels.get_mut(&token).expect("an open channel").writer.pushed(at, len);
    }

    fn on_note(
        &mut self,
        token: Token,
        note: Note,
        notes: &mut VecDeque<Note>,
    ) -> Result<Option<Landed>, Closed> {
        self.with_bulk(token, notes, |writer, lander, cx| match note {
            Note::Writer(note) => lander.on_note(cx, note),
            Note::Lander(note) => {
                writer.on_note(cx, note);
                Ok(None)
            }
        })
    }

    fn review(&mut self, token: Token, streams: &mut dyn Streams, notes: &mut VecDeque<Note>) {
        self.with_bulk(token, notes, |writer, lander, cx| {
            lander.review(cx, streams);
            writer.review(cx, streams);
        });
    }

    fn advance(&mut self, token: Token, streams: &mut dyn Streams, notes: &mut VecDeque<Note>) -> bool {
        // Either may register, which takes so long that the peer should first hear what the other has to say.
        self.with_bulk(token, notes, |writer, lander, cx| {
            writer.plan(cx, streams) || writer.advance(cx, streams) | lander.advance(cx, streams)
        })
    }

    fn stop(&mut self, token: Token, notes: &mut VecDeque<Note>) {
        self.with_bulk(token, notes, |writer, lander, cx| {
            writer.stop(cx);
            lander.stop(cx);
        });
    }

    fn is_idle(&self, token: Token) -> bool {
        let Channel { writer, lander, .. } = &self.channels[&token];
        writer.is_idle() && lander.is_idle()
    }
}
