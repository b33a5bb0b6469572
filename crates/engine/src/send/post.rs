//! Accepting sends, RMA and atomics from the caller.

use ripstop_memory::{Atomic, Gather, Scatter, Span};
use slotmap::SlotMap;

use crate::completion::{Kind, Reporter};
use crate::engine::{Engine, Step};
use crate::limits::{FRAME_PAYLOAD_MAX, LONG_FRAME_MAX, Limit, MESSAGE_OVERHEAD, TRANSFER_MAX};
use crate::operations::{Body, Request, Stage, Ticket, Transmit, TransmitId};
use crate::peer::credit::CreditKind;
use crate::peer::link::{BARRIER, Link, LinkId, Standing};
use crate::peer::peers::{PeerId, Peers};
use crate::rma::answers::Awaited;
use crate::rma::lists::List;
use crate::rma::regions::Remote;
use crate::send::requests::write_eager;
use crate::sink::{FrameWriter, Sink};
use crate::wire::Label;

/// What any post may say about its operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Comes back in the completion, and names the operation to [`Engine::cancel`].
    pub context: u64,
    /// Comes back as [`Completion::silent`](crate::Completion::silent).
    pub silent: bool,
    /// The bytes to send are the caller's again when the post returns. If they cannot leave at once, they
    /// are copied.
    pub inject: bool,
    /// Of an injected message: if it cannot leave at once, the post fails with [`PostError::Full`].
    pub unqueued: bool,
    /// How far a send must get before it ends. RMA and atomics wait for delivery, except for a write
    /// that is [translated](crate::translation).
    pub level: Level,
    /// It does not leave, and so nor does any later one, until all earlier ones to that peer have ended.
    pub fence: bool,
    /// Of a message with no fence: it passes all that waits to leave and is not urgent, and a write that is leaving.
    pub urgent: bool,
    /// Another post follows at once, so the driver may keep this one for the same system call.
    pub more: bool,
}

/// How far a send has got when it succeeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Level {
    /// The link has it, and the peer has room for it.
    #[default]
    Sent,
    /// The peer's engine has it.
    Delivered,
    /// A receive has it.
    Matched,
}

/// An atomic and its buffers, which must agree in length.
#[derive(Clone, Debug)]
pub struct AtomicRequest {
    /// What to do.
    pub atomic: Atomic,
    /// Empty for [`Operator::Read`](ripstop_memory::Operator::Read).
    pub operands: Gather,
    /// Empty unless the operator compares.
    pub comparands: Gather,
    /// Where the old values go, if they are wanted.
    pub result: Option<Scatter>,
    /// A word for a completion at the target.
    pub data: Option<u64>,
}

impl AtomicRequest {
    /// How many of the target's bytes it is for.
    #[inline(always)]
    pub(crate) fn target_len(&self) -> Result<usize, PostError> {
        let len = self.result.as_ref().map_or(self.operands.len(), Scatter::len);
        let inputs = self.atomic.operator().inputs();
        if self.operands.len() != len * inputs.min(1) || self.comparands.len() != len * (inputs / 2) {
            return Err(PostError::Invalid("an atomic's buffers differ in length"));
        }
        if !len.is_multiple_of(self.atomic.datatype().size()) {
            return Err(PostError::Invalid("an atomic's length is not a whole number of elements"));
        }
        if len * inputs.max(1) > FRAME_PAYLOAD_MAX {
            return Err(PostError::TooLong);
        }
        Ok(len)
    }

    #[inline(always)]
    pub(crate) fn at(&self, remote: Remote, len: usize) -> (Kind, Request) {
        let (&AtomicRequest { atomic, data, .. }, fetch) = (self, self.result.is_some());
        (
            if fetch { Kind::FetchAtomic } else { Kind::Atomic },
            Request::Atomic { remote, len, atomic, fetch, data },
        )
    }
}

/// Why a post was not accepted. Nothing has happened, and there will be no completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum PostError {
    #[error("a queue or a budget is full; make progress and try again")]
    Full,
    #[error("there is no memory for another operation")]
    NoMemory,
    #[error("the transfer is longer than this kind of operation allows")]
    TooLong,
    #[error("the peer is behind a firewall, and has no link to this endpoint")]
    Firewalled,
    #[error("{0}")]
    Invalid(&'static str),
}

/// The link to a peer, if a new request may go straight out on it.
#[inline(always)]
fn clear_link<'a>(
    peers: &Peers,
    links: &'a mut SlotMap<LinkId, Link>,
    peer: PeerId,
    options: Options,
) -> Option<(LinkId, &'a mut Link)> {
    let id = peers.route_or_null(peer);
    let link = links.get_mut(id)?;
    (link.standing == Standing::Established && link.is_clear() && !options.fence).then_some((id, link))
}

impl<R: Reporter> Engine<R> {
    /// Sends a message.
    #[inline(always)]
    pub fn send(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        label: Label,
        body: &Gather,
        options: Options,
    ) -> Result<(), PostError> {
        if body.contiguous().is_some_and(|payload| self.try_send(sink, peer, label, payload, options)) {
            return Ok(());
        }
        self.post_message(sink, peer, label, body, options)
    }

    /// Sends a message if it can leave whole and waits for nothing, and so needs no entry in the table.
    /// If not, nothing happens.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        writer: &mut impl FrameWriter,
        peer: PeerId,
        label: Label,
        payload: Span<'_>,
        options: Options,
    ) -> bool {
        if options.level == Level::Sent
            && (payload.len() <= FRAME_PAYLOAD_MAX || self.allows_long_frame(payload.len(), options))
            && let Some((id, link)) = clear_link(&self.peers, &mut self.links, peer, options)
            && link.offload.as_mut().is_none_or(|offload| offload.admits_message())
            && write_eager(writer, id, link, label, payload.len(), payload, (false, true))
        {
            self.finish(Ticket::new(Kind::send(label.tag), options), |_| {});
            return true;
        }
        false
    }

    #[inline(always)]
    fn allows_long_frame(&self, len: usize, options: Options) -> bool {
        len <= LONG_FRAME_MAX.min(self.limits.buffered)
            && !self.datagrams
            && (!options.inject || len <= self.inject_max)
    }

    #[inline(never)]
    fn post_message(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        label: Label,
        body: &Gather,
        options: Options,
    ) -> Result<(), PostError> {
        if self.datagrams && body.len() > FRAME_PAYLOAD_MAX {
            return Err(PostError::TooLong);
        }
        let request = Request::Message { label };
        self.accept_transmit(
            sink,
            peer,
            Kind::send(label.tag),
            (request, None),
            ([body, &Gather::EMPTY], &Scatter::EMPTY),
            options,
        )
    }

    /// Writes to a peer's region. With `data`, the peer gets a completion too.
    #[inline(always)]
    pub fn write(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        self.ask(sink, peer, Kind::Write, Request::Write { remote, data }, (body, &Scatter::EMPTY), options)
    }

    /// [`Engine::write`], if it can leave whole and takes no allocation. If not, nothing happens.
    #[inline(always)]
    pub fn try_write(
        &mut self,
        writer: &mut impl FrameWriter,
        peer: PeerId,
        remote: Remote,
        payload: Span<'_>,
        data: Option<u64>,
        options: Options,
    ) -> bool {
        let request = Request::Write { remote, data };
        self.operations.transmits.has_spare()
            && self.try_ask(writer, peer, Kind::Write, request, (payload, &Scatter::EMPTY), options)
    }

    /// Reads from a peer's region.
    #[inline(always)]
    pub fn read(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let options = Options { inject: false, ..options };
        if self.orders_after_reads && result.len() > FRAME_PAYLOAD_MAX {
            return self.post_read(sink, peer, (remote, None), result, options);
        }
        self.ask(sink, peer, Kind::Read, Request::Read { remote }, (&Gather::EMPTY, result), options)
    }

    /// Queues a read, and behind it a barrier if nothing may overtake it.
    #[cold]
    pub(crate) fn post_read(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        (remote, list): (Remote, List),
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let (request, nothing) = ((Request::Read { remote }, list), Gather::EMPTY);
        let buffers = ([&nothing; 2], result);
        if !self.orders_after_reads || result.len() <= FRAME_PAYLOAD_MAX {
            return self.post(sink, peer, Kind::Read, request, buffers, options);
        }
        let id = self.route(sink, peer)?;
        let requests = &mut self.links[id].requests;
        if requests.try_reserve(2).is_err() {
            return Err(self.reach(Limit::Memory));
        }
        // A run of reads shares one.
        requests.pop_back_if(|last| *last == BARRIER);
        let posted = self.post(sink, peer, Kind::Read, request, buffers, options);
        self.links[id].requests.push_back(BARRIER);
        self.activate(id);
        posted
    }

    /// Applies an atomic to a peer's region. Its inputs together, and its result, must each fit a frame.
    #[inline(always)]
    pub fn atomic(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        let AtomicRequest { atomic, operands, comparands, result, .. } = request;
        let ((kind, request), nothing) = (request.at(remote, request.target_len()?), Scatter::EMPTY);
        let result = result.as_ref().unwrap_or(&nothing);
        match atomic.operator().inputs() {
            2 => self.post(sink, peer, kind, (request, None), ([operands, comparands], result), options),
            _ => self.ask(sink, peer, kind, request, (operands, result), options),
        }
    }

    /// Posts a request that waits for an answer.
    #[inline(always)]
    fn ask(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        kind: Kind,
        request: Request,
        (body, result): (&Gather, &Scatter),
        options: Options,
    ) -> Result<(), PostError> {
        if let Some(payload) = body.contiguous()
            && self.reserve_transmit()
            && self.try_ask(sink, peer, kind, request, (payload, result), options)
        {
            return Ok(());
        }
        self.post(sink, peer, kind, (request, None), ([body, &Gather::EMPTY], result), options)
    }

    /// A request that leaves at once, whole, need not keep its body. The answer window keeps these within
    /// every link's share of the table.
    #[inline(always)]
    fn try_ask(
        &mut self,
        writer: &mut impl FrameWriter,
        peer: PeerId,
        kind: Kind,
        request: Request,
        (payload, result): (Span<'_>, &Scatter),
        options: Options,
    ) -> bool {
        let mut awaited = Awaited::new(TransmitId::default(), result.len());
        if payload.len() <= FRAME_PAYLOAD_MAX
            && let Some((id, link)) = clear_link(&self.peers, &mut self.links, peer, options)
            && link.offload.is_none()
            && awaited.len <= TRANSFER_MAX
            && link.answer_window >= awaited.cost()
            && writer.take(id, &request.frame(payload.len(), awaited.len).encode(), payload, options.inject)
        {
            let order = self.operations.next_order();
            let transmit;
            (awaited.op, transmit) = self.operations.transmits.occupy(Ticket::new(kind, options), order);
            (transmit.link, transmit.stage) = (id, Stage::Issued);
            transmit.result = result.clone();
            link.await_answer(awaited);
            return true;
        }
        false
    }

    /// How many more sends, RMA and atomics would be accepted for a peer now.
    pub fn room_for_transmits(&self, peer: PeerId) -> usize {
        let held = self.peers.route(peer).map_or(0, |id| self.links[id].transmit_count());
        self.limits.transmits.room(held, self.operations.transmits.len())
    }

    /// Whether a peer may have a read, a write or an atomic of ours still to carry out, even one that was cancelled.
    pub fn has_open_accesses(&self, peer: PeerId) -> bool {
        let transmits = &self.operations.transmits;
        let is_access = |op| {
            transmits.get(op).map(|_| !matches!(transmits.ticket(op).kind(), Kind::Send | Kind::TaggedSend))
        };
        self.peers[peer].links.iter().map(|&id| &self.links[id]).any(|link| {
            let mut left =
                link.awaiting.iter().map(|awaited| awaited.op).filter(|&op| op != Awaited::nothing().op);
            link.offloaded() > 0
                || left.any(|op| is_access(op) != Some(false))
                || link.requests.iter().any(|&op| is_access(op) == Some(true))
        })
    }

    pub(crate) fn transmit_room(&self, link: &Link) -> usize {
        self.limits.transmits.room(link.transmit_count(), self.operations.transmits.len())
    }

    /// The body is two buffers, one after the other.
    #[inline(never)]
    pub(crate) fn post(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        kind: Kind,
        request: (Request, List),
        buffers: ([&Gather; 2], &Scatter),
        options: Options,
    ) -> Result<(), PostError> {
        self.accept_transmit(sink, peer, kind, request, buffers, options)
    }

    /// [`Engine::post`]. Messages have a copy compiled for them, free of the other requests' work.
    #[inline(always)]
    fn accept_transmit(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        kind: Kind,
        (request, list): (Request, List),
        (parts, result): ([&Gather; 2], &Scatter),
        options: Options,
    ) -> Result<(), PostError> {
        let longest = if options.inject { self.inject_max } else { TRANSFER_MAX };
        if parts[0].len() + parts[1].len() > longest || result.len() > TRANSFER_MAX {
            return Err(PostError::TooLong);
        }
        let id = self.route(sink, peer)?;
        if self.transmit_room(&self.links[id]) == 0 {
            return Err(self.reach(Limit::Transmits));
        }
        let is_owed = options.inject && options.silent && options.level != Level::Matched;
        if is_owed && self.puts_inject_off(sink, id) {
            return Err(PostError::Full);
        }
        let (link, cost) = (&mut self.links[id], parts[0].len() + MESSAGE_OVERHEAD);
        let clear = link.is_clear();
        if options.unqueued && !(clear && link.send_credit[CreditKind::Bytes].afford(cost)) {
            self.activate(id);
            return Err(PostError::Full);
        }
        let has_memory = self.reporter.has_memory() && self.reserve_transmit();
        if !has_memory || self.links[id].requests.try_reserve(1).is_err() {
            return Err(self.reach(Limit::Memory));
        }
        let body = if options.inject || !parts[1].is_empty() {
            self.keep_copy(id, parts, is_owed)?
        } else {
            Body::Lent(parts[0].clone())
        };
        let order = self.operations.next_order();
        let (op, transmit) = self.operations.transmits.occupy(Ticket::new(kind, options), order);
        let (result, Options { fence, level, .. }) = (result.clone(), options);
        let urgent = options.urgent && !fence && matches!(request, Request::Message { .. });
        *transmit =
            Transmit { link: id, request, list, body, result, fence, urgent, level, stage: Stage::Queued };
        let mut outcome = Ok(());
        if !clear || self.issue(sink, id, op) != Step::Advanced {
            if options.unqueued {
                self.release_copy(op);
                self.operations.transmits.vacate(op);
                outcome = Err(PostError::Full);
            } else if urgent {
                self.queue_urgent(sink, id, op);
            } else {
                self.links[id].requests.push_back(op);
            }
        }
        // Behind a backlog there is nothing to try: whatever clears it will find this request.
        if clear {
            self.follow_up(sink, id);
        }
        outcome
    }

    /// Writes what a new request has left to say: its body, or that it lacks credit.
    #[inline]
    fn follow_up(&mut self, sink: &mut impl Sink, id: LinkId) {
        // With nothing else to write there are no turns to take, and one push is often the whole body.
        if let Link { outflow: Some(outflow), active: false, .. } = self.links[id] {
            self.write_body(sink, id, outflow);
        }
        let link = &self.links[id];
        if !link.is_clear() || link.has_control() {
            self.activate(id);
            self.take_turn(sink, id, &mut false);
        }
    }
}
