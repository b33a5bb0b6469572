//! Streams that a path may move ahead of their turn, straight from memory to memory.
//!
//! Both ends know a stream by one name, so each can find its own end of it. The engine only answers questions here.
//! The bytes count when they are pushed and handled as chunks, in their turn, like any others.

use ripstop_memory::{Span, SpanMut};

use crate::collections::handle::Handle;
use crate::completion::Reporter;
use crate::engine::Engine;
use crate::operations::{Body, Request, Stage, TransmitId};
use crate::peer::link::{Inflow, Link, LinkId, Standing};
use crate::recv::inbox::Content;
use crate::wire::Lane;

/// How far down a lane's queue it looks for streams.
const LOOKAHEAD: usize = 32;

/// The body of a write, the bytes of a read, or the body of a pulled message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// Which of those.
    pub lane: Lane,
    /// The ordinal of the request, or the handles of the send and the receive. No other stream has had it.
    pub name: [u64; 2],
}

/// A place in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// Which one.
    pub stream: Stream,
    /// The bytes from here to its end.
    pub left: usize,
}

impl Position {
    pub(crate) fn of_request(lane: Lane, ordinal: u64, left: usize) -> Self {
        Position { stream: Stream { lane, name: [ordinal, 0] }, left }
    }

    pub(crate) fn of_pull(send: TransmitId, receive: u64, left: usize) -> Self {
        Position { stream: Stream { lane: Lane::Pull, name: [send.to_word(), receive] }, left }
    }
}

impl Link {
    /// The ordinal of the last request to want an answer.
    fn last_ordinal(&self) -> u64 {
        self.answered + self.awaiting.len() as u64 - 1
    }
}

impl<R: Reporter> Engine<R> {
    /// Where the next push of a write's body starts. An eager message has no position, since its place at the peer
    /// can change while it arrives. Nor has a write of several segments.
    pub(crate) fn write_position(&self, id: LinkId) -> Option<Position> {
        let link = &self.links[id];
        let outflow = link.outflow.filter(|outflow| outflow.awaited)?;
        let transmit = self.operations.transmits.get(outflow.op)?;
        let (Request::Write { .. }, Body::Lent(body), None) =
            (transmit.request, &transmit.body, &transmit.list)
        else {
            return None;
        };
        Some(Position::of_request(Lane::Request, link.last_ordinal(), body.len() - outflow.sent))
    }

    /// Where the next push starts in each stream that is soon to leave. Each lane's are in their order.
    pub fn outgoing(&self, id: LinkId) -> impl Iterator<Item = Position> {
        self.links.get(id).into_iter().flat_map(move |link| {
            let reads = (link.answers.streams(LOOKAHEAD))
                .filter(|(_, cursor)| !self.reporter.counts_reads() && self.regions.resolve(cursor).is_some())
                .map(|(ordinal, cursor)| Position::of_request(Lane::Answer, ordinal, cursor.left));
            let pulls = link.pulled.iter().take(LOOKAHEAD).enumerate().filter_map(|(index, &op)| {
                let transmit = self.operations.transmits.get(op)?;
                let (Stage::Announced { receive, wanted, .. }, Body::Lent(_)) =
                    (transmit.stage, &transmit.body)
                else {
                    return None;
                };
                let sent = link.pull_sent.filter(|_| index == 0).unwrap_or(0);
                Some(Position::of_pull(op, receive, wanted - sent))
            });
            self.write_position(id).into_iter().chain(reads).chain(pulls)
        })
    }

    /// The contiguous bytes at a position that an [outgoing](Engine::outgoing) stream has yet to pass.
    pub fn source(&self, id: LinkId, Position { stream, left }: Position) -> Option<Span<'_>> {
        let link = self.links.get(id)?;
        let (transmit, end) = match stream.lane {
            Lane::Answer => {
                let (_, cursor) = link.answers.streams(LOOKAHEAD).find(|(it, _)| *it == stream.name[0])?;
                return Some(self.regions.resolve(&cursor.last(left)?)?.as_span());
            }
            Lane::Request => {
                let transmit = self.operations.transmits.get(link.outflow?.op)?;
                (transmit, transmit.body.len())
            }
            Lane::Pull => {
                let transmit = self.operations.transmits.get(Handle::from_word(stream.name[0]))?;
                let Stage::Announced { wanted, .. } = transmit.stage else { return None };
                (transmit, wanted)
            }
        };
        Some(transmit.body.at(end.checked_sub(left)?).take(left))
    }

    /// The contiguous memory for a peer's bytes at a position, for as long as they are wanted there. From now on it
    /// counts as written to. Once this gives `None`, the driver must keep the peer out before its call returns.
    pub fn place(&mut self, id: LinkId, Position { stream, left }: Position) -> Option<SpanMut<'static>> {
        let link = self.links.get(id).filter(|link| link.standing != Standing::Closing)?;
        let [first, second] = stream.name;
        match stream.lane {
            Lane::Request => {
                let Some(Inflow::Write(landing)) = link.inflow else { return None };
                let is_named = link.answers.count() == first && link.cursors.len() == 1;
                let cursor = landing.place.ok().filter(|_| is_named)?;
                self.regions.resolve(&cursor.last(left)?)
            }
            Lane::Answer => {
                let index = usize::try_from(first.checked_sub(link.answered)?).ok()?;
                let read = link.awaiting.iter().nth(index).filter(|awaited| awaited.is_streamed())?;
                Some(self.operations.transmits.get(read.op)?.result.at(read.len.checked_sub(left)?))
            }
            Lane::Pull => {
                let receive = self.operations.receives.get(Handle::from_word(second))?;
                let message = &mut self.inbox.messages[receive.taking?];
                let offset = message.envelope.len.min(receive.buffer.len()).checked_sub(left)?;
                let Content::Announced { send, landed } = &mut message.content else { return None };
                (message.link == id && *send == first).then(|| {
                    *landed = true;
                    receive.buffer.at(offset).take(left)
                })
            }
        }
    }
}
