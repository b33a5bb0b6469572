//! Accepting sends, RMA and atomics from the caller.

use ripstop_memory::{Atomic, Gather, Scatter};

use crate::completion::{Kind, Reporter};
use crate::engine::{Engine, Sink, Step};
use crate::limits::{FRAME_PAYLOAD_MAX, TRANSFER_MAX, TRANSMITS_MAX};
use crate::link::{LinkId, Standing};
use crate::operations::{Body, Request, Stage, Ticket, Transmit, Work};
use crate::peers::PeerId;
use crate::regions::Remote;
use crate::requests::write_eager;
use crate::wire::Label;

/// What any post may say about its operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Comes back in the completion, and names the operation to [`Engine::cancel`].
    pub context: u64,
    /// Comes back as [`Completion::silent`](crate::Completion::silent).
    pub silent: bool,
    /// The bytes to send are the caller's again when the post returns. Such an operation is never
    /// queued: if it cannot leave at once, the post fails with [`PostError::Full`].
    pub inject: bool,
    /// How far a send must get before it ends. RMA and atomics always wait for delivery.
    pub level: Level,
    /// It does not leave, and so nor does any later one, until all earlier ones to that peer have ended.
    pub fence: bool,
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

/// Why a post was not accepted. Nothing has happened, and there will be no completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum PostError {
    #[error("a queue or a budget is full; make progress and try again")]
    Full,
    #[error("the transfer is longer than this kind of operation allows")]
    TooLong,
    #[error("{0}")]
    Invalid(&'static str),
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
        let kind = Kind::Send { tagged: label.tag.is_some() };
        // A short message that leaves at once and waits for nothing needs no entry in the table.
        if let Some(id) = self.peers[peer].route
            && let Some(payload) = body.contiguous().filter(|payload| payload.len() <= FRAME_PAYLOAD_MAX)
            && let link = &mut self.links[id]
            && options.level == Level::Sent
            && !options.fence
            && link.standing == Standing::Established
            && link.is_clear()
            && write_eager(sink, id, link, label, payload.len(), payload, false)
        {
            sink.owe(id);
            self.finish(Ticket::new(kind, options), |_| {});
            return Ok(());
        }
        let body = match options.inject && options.level == Level::Matched && body.len() <= FRAME_PAYLOAD_MAX
        {
            true => Body::copy_of(body, &Gather::EMPTY),
            false => Body::Lent(body.clone()),
        };
        let request = Request::Message { label, level: options.level };
        self.post(sink, peer, kind, request, (body, Scatter::EMPTY), options)
    }

    /// Writes to a peer's region. With `data`, the peer gets a completion too.
    #[inline]
    pub fn write(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        let buffers = (Body::Lent(body.clone()), Scatter::EMPTY);
        self.post(sink, peer, Kind::Write, Request::Write { remote, data }, buffers, options)
    }

    /// Reads from a peer's region.
    #[inline]
    pub fn read(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let buffers = (Body::Lent(Gather::EMPTY), result.clone());
        self.post(
            sink,
            peer,
            Kind::Read,
            Request::Read { remote },
            buffers,
            Options { inject: false, ..options },
        )
    }

    /// Applies an atomic to a peer's region. Its inputs together, and its result, must each fit a frame.
    pub fn atomic(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        remote: Remote,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        let &AtomicRequest { atomic, ref operands, ref comparands, ref result, data } = request;
        let len = result.as_ref().map_or(operands.len(), Scatter::len);
        let inputs = atomic.operator().inputs();
        if operands.len() != len * inputs.min(1) || comparands.len() != len * (inputs / 2) {
            return Err(PostError::Invalid("an atomic's buffers differ in length"));
        }
        if !len.is_multiple_of(atomic.datatype().size()) {
            return Err(PostError::Invalid("an atomic's length is not a whole number of elements"));
        }
        if len * inputs.max(1) > FRAME_PAYLOAD_MAX {
            return Err(PostError::TooLong);
        }
        let body =
            if inputs == 2 { Body::copy_of(operands, comparands) } else { Body::Lent(operands.clone()) };
        let fetch = result.is_some();
        let buffers = (body, result.clone().unwrap_or(Scatter::EMPTY));
        let request = Request::Atomic { remote, len, atomic, fetch, data };
        self.post(sink, peer, Kind::Atomic { fetch }, request, buffers, options)
    }

    fn post(
        &mut self,
        sink: &mut impl Sink,
        peer: PeerId,
        kind: Kind,
        request: Request,
        (body, result): (Body, Scatter),
        options: Options,
    ) -> Result<(), PostError> {
        if body.len() > if options.inject { FRAME_PAYLOAD_MAX } else { TRANSFER_MAX }
            || result.len() > TRANSFER_MAX
        {
            return Err(PostError::TooLong);
        }
        if self.operations.transmits() >= TRANSMITS_MAX {
            return Err(PostError::Full);
        }
        let id = self.route(sink, peer);
        let transmit =
            Transmit { link: id, request, body, result, fence: options.fence, stage: Stage::Queued };
        let (op, _) = self.operations.insert(Ticket::new(kind, options), Work::Transmit(transmit));
        let clear = self.links[id].is_clear();
        let mut outcome = Ok(());
        if !clear || self.issue(sink, id, op, options.inject) != Step::Advanced {
            if options.inject {
                self.operations.remove(op);
                outcome = Err(PostError::Full);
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
        let link = &self.links[id];
        if !link.is_clear() || !link.control.is_empty() {
            self.activate(id);
            self.take_turn(sink, id, &mut false);
        }
    }
}
