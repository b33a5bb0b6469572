//! The answer lane, both ways. Requests are answered in order, so a run of successes is one count.

use std::collections::VecDeque;

use ripstop_memory::{Span, SpanMut};

use crate::completion::{Cause, Denial, Failure, Kind, Reporter};
use crate::engine::{Engine, Step, Violation};
use crate::limits::{ANSWER_OVERHEAD, ANSWER_WINDOW, FRAME_PAYLOAD_MAX};
use crate::loans::Loan;
use crate::operations::TransmitId;
use crate::peer::link::{Link, LinkId, Standing};
use crate::rma::regions::Cursor;
use crate::rma::stride::Stride;
use crate::sink::{Debt, Sink};
use crate::streams::Position;
use crate::wire::{Frame, Lane};

/// A request that the peer will answer. It outlives a cancelled operation, to keep the count.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    pub op: TransmitId,
    /// The bytes that the answer will bring.
    pub len: usize,
}

impl Awaited {
    #[inline]
    pub(crate) fn new(op: TransmitId, len: usize) -> Self {
        Awaited { op, len }
    }

    pub(crate) fn nothing() -> Self {
        Awaited::new(TransmitId::default(), 0)
    }

    #[inline]
    pub(crate) fn is_streamed(self) -> bool {
        self.len > FRAME_PAYLOAD_MAX
    }

    /// What the peer must hold for it at worst.
    #[inline]
    pub(crate) fn cost(self) -> usize {
        answer_cost(self.len)
    }
}

/// What a request takes of the [`ANSWER_WINDOW`] until its answer, which brings `len` bytes, has left.
#[inline]
pub fn answer_cost(len: usize) -> usize {
    ANSWER_OVERHEAD + if len > FRAME_PAYLOAD_MAX { 0 } else { len }
}

impl Link {
    #[inline(always)]
    pub(crate) fn await_answer(&mut self, awaited: Awaited) {
        self.answer_window -= awaited.cost();
        self.awaiting.push_back(awaited);
    }

    /// The request that an answer is for. A success in one frame must be of the `len` asked for.
    #[inline(always)]
    fn take_answered(&mut self, len: Option<usize>) -> Result<TransmitId, Violation> {
        let awaited = *self.awaiting.front().ok_or(Violation("an answer to nothing"))?;
        if len.is_some_and(|len| len != awaited.len) {
            return Err(Violation("an answer of the wrong length"));
        }
        self.awaiting.drop_front();
        self.answered += 1;
        self.answer_landed = 0;
        self.answer_window += awaited.cost();
        Ok(awaited.op)
    }
}

/// The answers that we owe a peer.
#[derive(Default)]
pub(crate) struct Answers {
    queue: VecDeque<Answer>,
    /// The successes that follow all that is in the queue.
    acks: usize,
    /// The payloads of the replies in the queue, from `replies_sent` on.
    replies: Vec<u8>,
    replies_sent: usize,
    /// The segments that the streams in the queue have yet to begin, each with its stream's ordinal.
    later: VecDeque<(u64, Cursor)>,
    stride: Stride,
    /// How many requests have been given an answer, sent or not.
    count: u64,
}

enum Answer {
    Acks(usize),
    Reply(usize),
    Deny(Denial),
    /// It `is_whole` if `cursor` is its only segment.
    Stream {
        ordinal: u64,
        cursor: Cursor,
        is_whole: bool,
    },
}

impl Answers {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.acks == 0
    }

    /// Fails if the peer has overrun its window, which is what bounds this queue.
    #[inline]
    pub(crate) fn check_room(&self) -> Result<(), Violation> {
        let held = self.queue.len() * ANSWER_OVERHEAD + self.replies.len() - self.replies_sent;
        if held < ANSWER_WINDOW { Ok(()) } else { Err(Violation("more requests than its window allows")) }
    }

    #[inline]
    fn push(&mut self, answer: Answer) {
        self.queue_acks();
        self.count += 1;
        self.queue.push_back(answer);
    }

    #[inline]
    fn queue_acks(&mut self) {
        if self.acks > 0 {
            self.queue.push_back(Answer::Acks(std::mem::take(&mut self.acks)));
        }
    }

    #[inline(always)]
    pub(crate) fn conclude(&mut self, outcome: Result<(), Denial>) {
        if let Err(denial) = outcome {
            std::hint::cold_path();
            return self.push(Answer::Deny(denial));
        }
        (self.acks, self.count) = (self.acks + 1, self.count + 1);
        // A peer that never reads must fill the queue, and so be found out.
        if self.acks == ANSWER_WINDOW {
            std::hint::cold_path();
            self.queue_acks();
        }
    }

    /// Queues a reply and returns its payload, to be filled now: later writes must not show in it.
    #[inline]
    pub(crate) fn reply(&mut self, len: usize) -> SpanMut<'_> {
        if len == 0 {
            self.conclude(Ok(()));
            return SpanMut::EMPTY;
        }
        if self.replies_sent == self.replies.len() || self.replies_sent > ANSWER_WINDOW {
            self.replies.drain(..std::mem::take(&mut self.replies_sent));
        }
        self.push(Answer::Reply(len));
        let start = self.replies.len();
        self.replies.resize(start + len, 0);
        SpanMut::from(&mut self.replies[start..])
    }

    /// Why the last request was turned down, if it was and that has not been sent.
    pub(crate) fn last_denial(&self) -> Option<Denial> {
        match self.queue.back() {
            Some(&Answer::Deny(denial)) if self.acks == 0 => Some(denial),
            _ => None,
        }
    }

    /// Queues a stream of these segments, of which some have bytes.
    pub(crate) fn stream(&mut self, cursors: &[Cursor]) {
        let (ordinal, mut filled) = (self.count, cursors.iter().copied().filter(|cursor| cursor.left > 0));
        let cursor = filled.next().expect("a stream has bytes");
        self.later.extend(filled.map(|cursor| (ordinal, cursor)));
        self.push(Answer::Stream { ordinal, cursor, is_whole: cursors.len() == 1 });
    }

    /// The ordinal of the next request.
    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    /// The streams of one segment among the first so many answers, each with its ordinal.
    pub(crate) fn streams(&self, among: usize) -> impl Iterator<Item = (u64, Cursor)> {
        self.queue.iter().take(among).filter_map(|answer| match *answer {
            Answer::Stream { ordinal, cursor, is_whole: true } => Some((ordinal, cursor)),
            _ => None,
        })
    }

    /// Cuts short the streams whose ordinals `unwanted` picks.
    pub(crate) fn interrupt(&mut self, unwanted: impl Fn(u64) -> bool) {
        self.later.retain(|&(ordinal, _)| !unwanted(ordinal));
        for answer in &mut self.queue {
            if matches!(answer, Answer::Stream { ordinal, .. } if unwanted(*ordinal)) {
                *answer = Answer::Deny(Denial::Interrupted);
            }
        }
    }

    /// Drops the failures at the end of the queue: losing the link tells the peer as much.
    pub(crate) fn keep_successes(&mut self) {
        while self.acks == 0 && self.queue.pop_back_if(|answer| matches!(answer, Answer::Deny(_))).is_some() {
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Writes one frame or chunk of the lane.
    #[inline]
    pub(crate) fn write_answer(&mut self, sink: &mut impl Sink, id: LinkId) -> Step {
        let link = &mut self.links[id];
        let answers = &mut link.answers;
        let Some(answer) = answers.queue.front_mut() else {
            if answers.acks == 0 {
                return Step::Idle;
            }
            let sent = sink.send(id, &Frame::Ack { count: answers.acks }.encode(), Span::EMPTY);
            if sent {
                answers.acks = 0;
                sink.owe(id, Debt::Answer);
            }
            return Step::from_sent(sent);
        };
        let (frame, len) = match answer {
            Answer::Acks(count) => (Frame::Ack { count: *count }, 0),
            Answer::Reply(len) => (Frame::Reply, *len),
            Answer::Deny(denial) => {
                sink.cut(id, Lane::Answer);
                (Frame::Deny { denial: *denial }, 0)
            }
            Answer::Stream { .. } => return self.write_stream(sink, id),
        };
        if !sink.send(id, &frame.encode(), Span::from(&answers.replies[answers.replies_sent..][..len])) {
            return Step::Blocked;
        }
        if !matches!(frame, Frame::Deny { .. }) {
            sink.owe(id, Debt::Answer);
        }
        answers.replies_sent += len;
        answers.queue.pop_front();
        Step::Advanced
    }

    /// Writes a chunk of the stream that is the link's first answer.
    #[inline(never)]
    fn write_stream(&mut self, sink: &mut impl Sink, id: LinkId) -> Step {
        let Answers { queue, later, stride, .. } = &mut self.links[id].answers;
        let Answer::Stream { ordinal, ref mut cursor, is_whole } = queue[0] else {
            unreachable!("the first answer is a stream")
        };
        let pushed = self.regions.reach(cursor, false, *stride).and_then(|bytes| {
            let may_move_ahead = is_whole && self.regions.resolve(cursor).is_some();
            let position = may_move_ahead.then(|| Position::of_request(Lane::Answer, ordinal, cursor.left));
            let loan = (!self.reporter.counts_reads()).then(|| Loan::of_region(*cursor, position));
            sink.push(id, Lane::Answer, bytes.as_span(), loan).or(Err(Denial::BadMemory))
        });
        let mut next = || later.pop_front_if(|(own, _)| *own == ordinal);
        let taken = match pushed {
            Ok(taken) => taken,
            Err(denial) => {
                while next().is_some() {}
                queue[0] = Answer::Deny(denial);
                return Step::Advanced;
            }
        };
        cursor.advance(taken);
        stride.note_taken(taken);
        self.pushed += taken;
        if cursor.left > 0 {
            return Step::from_sent(taken > 0);
        }
        if let Some((_, segment)) = next() {
            *cursor = segment;
        } else {
            queue.pop_front();
            sink.owe(id, Debt::Answer);
            self.report_access(id, Kind::RemoteRead, 0, None);
        }
        Step::Advanced
    }

    #[inline(always)]
    pub(crate) fn on_ack(&mut self, id: LinkId, count: usize) -> Result<(), Violation> {
        let link = &mut self.links[id];
        for _ in 0..count {
            if let Some((ticket, _)) = self.operations.transmits.vacate(link.take_answered(Some(0))?) {
                ticket.redeem(&mut self.reporter, &self.peers, |_| {});
            }
        }
        self.resume_requests(id);
        Ok(())
    }

    #[inline]
    pub(crate) fn on_reply(&mut self, id: LinkId, payload: Span<'_>) -> Result<(), Violation> {
        if payload.len() > FRAME_PAYLOAD_MAX {
            return Err(Violation("a long reply that is not a stream"));
        }
        let op = self.take_awaited(id, Some(payload.len()))?;
        self.complete_transmit(op, payload);
        Ok(())
    }

    pub(crate) fn on_deny(&mut self, id: LinkId, denial: Denial) -> Result<(), Violation> {
        let op = self.take_awaited(id, None)?;
        let outcome_unknown = matches!(denial, Denial::Interrupted | Denial::BadMemory);
        self.fail_transmit(op, Failure { cause: Cause::Denied(denial), outcome_unknown });
        Ok(())
    }

    pub(crate) fn on_answer_chunk(
        &mut self,
        id: LinkId,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) -> Result<(), Violation> {
        let link = &self.links[id];
        let awaited = link.awaiting.front().copied().filter(|awaited| awaited.is_streamed());
        let Awaited { op, len } = awaited.ok_or(Violation("bytes that no read asked for"))?;
        let before = link.answer_landed;
        let landed = before
            + match self.operations.transmits.get_mut(op) {
                Some(transmit) => fill(transmit.result.at(before)),
                None => self.swallow(len - before, fill),
            };
        self.links[id].answer_landed = landed;
        if landed == len {
            self.take_awaited(id, None)?;
            self.complete_transmit(op, Span::EMPTY);
        }
        Ok(())
    }

    #[inline(always)]
    fn take_awaited(&mut self, id: LinkId, len: Option<usize>) -> Result<TransmitId, Violation> {
        self.links[id].take_answered(len).inspect(|_| self.resume_requests(id))
    }

    /// An answer may be what a request, or the link's retirement, was waiting for.
    #[inline(always)]
    pub(crate) fn resume_requests(&mut self, id: LinkId) {
        let link = &self.links[id];
        if !link.is_clear() || !link.unmatched.is_empty() || link.standing != Standing::Established {
            self.activate(id);
        }
    }
}
