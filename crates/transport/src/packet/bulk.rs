//! What a packet path asks of a carrier that can move long streams without copying them.

use std::collections::VecDeque;

use ripstop_engine::{Engine, LinkId, Position, Reporter};
use ripstop_link::Closed;
use ripstop_memory::{Span, SpanMut};

use super::{Landed, Note, Token};

/// What to do with a stream's next bytes.
pub(crate) enum Verdict {
    /// Put no more than this in packets.
    Copy {
        most: usize,
    },
    Wait,
    /// They are in place, so only a note need say so.
    Commit {
        id: u16,
        len: usize,
    },
}

/// Each call adds what the peer must be told to `notes`.
pub(crate) trait Bulk {
    /// Whether a pulled message of this length is likely to go without a copy.
    fn pays(&mut self, token: Token, len: usize) -> bool;

    /// The engine has `len` bytes to push.
    fn push(&mut self, token: Token, at: Position, len: usize) -> Verdict;

    /// So many of them have been copied or committed.
    fn pushed(&mut self, token: Token, at: Position, len: usize);

    /// Gives the bytes that the note commits, if any.
    fn on_note(
        &mut self,
        token: Token,
        note: Note,
        notes: &mut VecDeque<Note>,
    ) -> Result<Option<Landed>, Closed>;

    /// Puts the memory of every stream that has ended out of both adapters' reach.
    fn review(&mut self, token: Token, streams: &mut dyn Streams, notes: &mut VecDeque<Note>);

    /// After that: takes the next steps. Returns whether there were any.
    fn advance(&mut self, token: Token, streams: &mut dyn Streams, notes: &mut VecDeque<Note>) -> bool;

    /// As though every stream had ended.
    fn stop(&mut self, token: Token, notes: &mut VecDeque<Note>);

    /// Whether it needs neither reviewing nor advancing.
    fn is_idle(&self, token: Token) -> bool;
}

/// The engine's methods of these names, for one link.
pub(crate) trait Streams {
    fn outgoing(&self, each: &mut dyn FnMut(Position));
    fn source(&self, at: Position) -> Option<Span<'_>>;
    fn place(&mut self, at: Position) -> Option<SpanMut<'_>>;
}

/// It finds nothing without a link.
pub(super) struct LinkStreams<'a, R>(pub &'a mut Engine<R>, pub Option<LinkId>);

impl<R: Reporter> Streams for LinkStreams<'_, R> {
    fn outgoing(&self, each: &mut dyn FnMut(Position)) {
        self.1.into_iter().flat_map(|link| self.0.outgoing(link)).for_each(each);
    }

    fn source(&self, at: Position) -> Option<Span<'_>> {
        self.0.source(self.1?, at)
    }

    fn place(&mut self, at: Position) -> Option<SpanMut<'_>> {
        self.0.place(self.1?, at)
    }
}
