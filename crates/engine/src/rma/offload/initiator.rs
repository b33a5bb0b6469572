//! The initiator's part: which way an operation goes, how the two ways keep their order, and what follows a failure.

use std::collections::VecDeque;

use ripstop_memory::Span;
use rustc_hash::FxHashMap;

use super::keys::Keys;
use super::{Chore, Contact, PACKET_NUMBERS, Rdma, RdmaEvent, Signal, Start, Transfer};
use crate::completion::{Cause, Denial, Failure, Reporter};
use crate::engine::{Engine, Violation};
use crate::limits::FRAME_PAYLOAD_MAX;
use crate::operations::{Body, Request, Stage, TransmitId};
use crate::peer::link::{LinkId, Standing};
use crate::sink::Sink;

/// An operation can be offloaded only once all earlier requests have been answered. A short one follows them instead,
/// but only so many in a row, or a stream would never change over.
const DETOURS_MAX: u32 = 64;
/// A link whose queue pairs fail so often in a row, and not by a refusal, waits for a new path.
const FAILURES_MAX: u8 = 2;

#[derive(Default)]
pub(crate) struct Initiator {
    state: State,
    pub(super) keys: Keys,
    /// What the adapter has been given and has not ended, in order. An operation may have been cancelled.
    flights: VecDeque<Flight>,
    /// The number of the first one's first packet.
    first_packet: u32,
    /// How many of them later messages must follow, and how many later writes must.
    before_sends: usize,
    before_writes: usize,
    /// A message has left since the last request that wants an answer.
    has_sent: bool,
    /// The operations that go again as ordinary requests, and whether each may have moved some bytes.
    repeats: FxHashMap<TransmitId, bool>,
    last_to_ask: TransmitId,
    detours: u32,
    failures: u8,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Unreachable,
    Closed,
    Opening,
    Open,
    /// If `is_refused`, the peer's adapter turned the first flight down.
    Recalling {
        is_refused: bool,
    },
}

#[derive(Clone, Copy)]
struct Flight {
    op: TransmitId,
    key: u64,
    packets: u32,
    is_write: bool,
    is_lent: bool,
    before_sends: bool,
    before_writes: bool,
}

/// What becomes of the next request.
#[derive(PartialEq, Eq)]
pub(crate) enum Route {
    Offloaded,
    Waits,
    Link,
}

impl Initiator {
    pub(crate) fn len(&self) -> usize {
        self.flights.len()
    }

    pub(crate) fn operations(&self) -> impl Iterator<Item = TransmitId> + use<> {
        self.flights.iter().map(|flight| flight.op).collect::<Vec<_>>().into_iter()
    }

    /// Returns whether a message may leave now, and takes it that one will.
    #[inline]
    pub(crate) fn admits_message(&mut self) -> bool {
        self.has_sent |= self.before_sends == 0;
        self.before_sends == 0
    }

    /// A request has left whose answer will show that the peer has taken all earlier ones.
    pub(crate) fn note_awaited(&mut self) {
        self.has_sent = false;
    }

    /// How an operation fails, given what the adapter may have done of it.
    pub(crate) fn qualify(&self, op: TransmitId, failure: Failure) -> Failure {
        match (self.repeats.get(&op), failure.cause) {
            (Some(true), Cause::Denied(Denial::UnknownKey)) => {
                Failure { cause: Cause::Denied(Denial::Interrupted), outcome_unknown: true }
            }
            (Some(true), cause) => Failure { cause, outcome_unknown: true },
            _ => failure,
        }
    }

    fn pop(&mut self) -> Option<Flight> {
        let flight = self.flights.pop_front()?;
        self.before_sends -= usize::from(flight.before_sends);
        self.before_writes -= usize::from(flight.before_writes);
        self.first_packet = (self.first_packet + flight.packets) % PACKET_NUMBERS;
        Some(flight)
    }
}

impl<R: Reporter> Engine<R> {
    fn initiator(&mut self, id: LinkId) -> &mut Initiator {
        self.links[id].offload.get_or_insert_default()
    }

    /// Gives the adapter a link's next request, if that can take it now.
    #[inline(never)]
    pub(crate) fn offload(&mut self, sink: &mut impl Sink, id: LinkId, op: TransmitId) -> Route {
        if let Request::Message { .. } = self.operations.transmits[op].request {
            return if self.initiator(id).admits_message() { Route::Link } else { Route::Waits };
        }
        let route = sink.rdma().map_or(Route::Link, |rdma| self.try_offload(rdma, id, op));
        if route == Route::Link && self.initiator(id).len() > 0 { Route::Waits } else { route }
    }

    fn try_offload(&mut self, rdma: &mut dyn Rdma, id: LinkId, op: TransmitId) -> Route {
        let (link, transmit) = (&mut self.links[id], &self.operations.transmits[op]);
        let initiator = link.offload.get_or_insert_default();
        let (remote, len, is_write) = match transmit.request {
            Request::Write { remote, data: None } if transmit.list.is_none() => {
                (remote, transmit.body.len(), true)
            }
            Request::Read { remote } if transmit.list.is_none() => (remote, transmit.result.len(), false),
            _ => {
                initiator.detours = 0;
                return Route::Link;
            }
        };
        let is_long = len > FRAME_PAYLOAD_MAX;
        let is_retiring = matches!(link.standing, Standing::Retiring { .. });
        // An adapter checks no key for an empty access, and a long inject's copy would be registered for one use.
        let is_unfit = len == 0 || (is_long && matches!(transmit.body, Body::Copied { .. }));
        if is_unfit || is_retiring || initiator.repeats.contains_key(&op) {
            return Route::Link;
        }
        let target = initiator.keys.find(remote, is_long);
        let Some(target) = target.filter(|_| initiator.state == State::Open) else {
            // A request that is tried again and again would otherwise fill the link with its questions.
            let is_new = std::mem::replace(&mut initiator.last_to_ask, op) != op;
            self.prepare_offload(rdma, id, (is_new && target.is_none()).then_some((remote.key, is_long)));
            return Route::Link;
        };
        if initiator.has_sent && (transmit.fence || !self.rma_passes_sends) {
            return Route::Link;
        }
        if !link.awaiting.is_empty() {
            initiator.detours += 1;
            return if is_long || initiator.detours > DETOURS_MAX { Route::Waits } else { Route::Link };
        }
        // An adapter lets a write pass a read.
        if is_write && initiator.before_writes > 0 {
            return Route::Waits;
        }
        let transfer = match is_write.then(|| transmit.body.whole(&mut self.scratch)) {
            Some(Some(bytes)) => Transfer::Write(bytes),
            Some(None) => return Route::Link,
            None => Transfer::Read { len, place: transmit.result.contiguous() },
        };
        let (packets, is_lent) = match rdma.start(id, transfer, target) {
            Start::Posted { packets, is_lent } => (packets, is_lent),
            Start::Full => return Route::Waits,
            Start::Unfit => return Route::Link,
        };
        let (before_sends, before_writes) = (is_write || self.orders_after_reads, !is_write && !is_long);
        let key = remote.key;
        initiator.flights.push_back(Flight {
            op,
            key,
            packets,
            is_write,
            is_lent,
            before_sends,
            before_writes,
        });
        initiator.before_sends += usize::from(before_sends);
        initiator.before_writes += usize::from(before_writes);
        initiator.detours = 0;
        self.set_stage(op, Stage::Offloaded);
        Route::Offloaded
    }

    /// Asks for what later operations will need: a queue pair, and perhaps a key.
    fn prepare_offload(&mut self, rdma: &mut dyn Rdma, id: LinkId, wanted: Option<(u64, bool)>) {
        if self.initiator(id).state == State::Closed {
            let contact = rdma.open(id);
            let initiator = self.initiator(id);
            initiator.state = if contact.is_some() { State::Opening } else { State::Unreachable };
            initiator.first_packet = 0;
            contact.into_iter().for_each(|contact| self.signal(id, Signal::Open(contact)));
        }
        let initiator = self.initiator(id);
        if let (Some((key, is_long)), State::Opening | State::Open) = (wanted, initiator.state)
            && initiator.keys.ask(key)
        {
            self.signal(id, Signal::AskKey { key, is_long });
        }
    }

    pub(super) fn on_opened(
        &mut self,
        id: LinkId,
        contact: Option<Contact>,
        salt: Option<u32>,
    ) -> Result<(), Violation> {
        let is_connecting =
            |(link, chore): &(LinkId, Chore)| *link == id && matches!(chore, Chore::Connect(_));
        if self.chores.iter().any(is_connecting) || self.initiator(id).state != State::Opening {
            return Err(Violation("a queue pair that was not asked for"));
        }
        self.initiator(id).keys.salt = salt;
        match contact {
            Some(contact) => self.add_chore(id, Chore::Connect(contact)),
            None => {
                self.initiator(id).state = State::Unreachable;
                self.add_chore(id, Chore::Stop);
            }
        }
        Ok(())
    }

    pub(super) fn on_connected(&mut self, id: LinkId, succeeded: bool) {
        self.initiator(id).state = if succeeded { State::Open } else { State::Unreachable };
    }

    /// Takes what a poll of the adapter has found. [`Engine::transmit`] must follow.
    pub fn poll_offloads(&mut self, rdma: &mut dyn Rdma) -> bool {
        let (mut found, mut reached) = (false, Vec::new());
        rdma.take_events(&mut |id, event| {
            found = true;
            if self.links.get(id).is_none_or(|link| link.standing == Standing::Closing) {
                return;
            }
            let initiator = self.initiator(id);
            match event {
                RdmaEvent::Reachable => {
                    initiator.failures = 0;
                    if initiator.state == State::Unreachable {
                        initiator.state = State::Closed;
                        reached.push(id);
                    }
                }
                _ if initiator.state != State::Open => {}
                RdmaEvent::Done(bytes) => {
                    initiator.failures = 0;
                    let op = initiator.pop().expect("an event is of a flight").op;
                    self.land(op, bytes);
                    self.resume_requests(id);
                }
                RdmaEvent::Failed { is_refused } => {
                    initiator.failures += u8::from(!is_refused);
                    self.recall(id, is_refused);
                }
            }
        });
        // Peers are likely to be set up as we are. Then even a first access can do without their processors.
        if !reached.is_empty() && self.regions.table.salt_for(rdma.registrar()).is_some() {
            reached.into_iter().for_each(|id| self.prepare_offload(rdma, id, None));
        }
        found
    }

    fn land(&mut self, op: TransmitId, bytes: Span<'_>) {
        if self.operations.transmits.get(op).is_some() {
            self.release_copy(op);
            self.complete_transmit(op, bytes);
        }
    }

    /// An offloaded operation is about to end early.
    pub(crate) fn take_back_offloaded(&mut self, id: LinkId, op: TransmitId) {
        let initiator = self.initiator(id);
        if initiator.state == State::Open && initiator.flights.iter().any(|it| it.op == op && it.is_lent) {
            self.recall(id, false);
        }
    }

    fn recall(&mut self, id: LinkId, is_refused: bool) {
        self.initiator(id).state = State::Recalling { is_refused };
        self.add_chore(id, Chore::Stop);
        self.signal(id, Signal::Recall);
    }

    /// The peer's queue pair is gone, so no packet of ours can land late. The writes that it took whole are done.
    pub(super) fn on_recalled(&mut self, id: LinkId, next_packet: Option<u32>) -> Result<(), Violation> {
        let initiator = self.initiator(id);
        let State::Recalling { is_refused } = initiator.state else {
            return Err(Violation("an answer to no recall"));
        };
        initiator.state = if initiator.failures < FAILURES_MAX { State::Closed } else { State::Unreachable };
        let total: u32 = initiator.flights.iter().map(|flight| flight.packets).sum();
        let taken = next_packet.map(|next| next.wrapping_sub(initiator.first_packet) % PACKET_NUMBERS);
        let mut taken = taken.filter(|&taken| taken <= total);
        if let Some(refused) = initiator.flights.front().copied().filter(|_| is_refused) {
            initiator.keys.doubt(refused.key);
            // Nothing follows a refused write, whatever the count says. A read can fail after later writes.
            if refused.is_write {
                taken = Some(taken.unwrap_or(1).min(refused.packets - 1));
            }
        }

        let mut repeats = std::mem::take(&mut initiator.repeats);
        let mut again = Vec::new();
        while let Some(Flight { op, packets, is_write, .. }) = self.initiator(id).pop() {
            let its = taken.map(|taken| taken.min(packets));
            taken = taken.map(|taken| taken.saturating_sub(packets));
            match its {
                _ if self.operations.transmits.get(op).is_none() => {}
                Some(its) if is_write && its == packets => self.land(op, Span::EMPTY),
                // The program there may have acted on it, and a second landing would undo that.
                None if is_write => {
                    self.release_copy(op);
                    self.fail_transmit(op, Failure { cause: Cause::Reset, outcome_unknown: true });
                }
                _ => {
                    repeats.insert(op, its != Some(0));
                    again.push(op);
                }
            }
        }
        for &op in again.iter().rev() {
            self.set_stage(op, Stage::Queued);
            let link = &mut self.links[id];
            link.requests.insert(link.urgent, op);
        }
        repeats.retain(|&op, _| self.operations.transmits.get(op).is_some());
        self.initiator(id).repeats = repeats;
        self.activate(id);
        Ok(())
    }
}
