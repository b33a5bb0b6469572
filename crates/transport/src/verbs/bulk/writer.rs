//! The end that has the bytes.

use std::sync::Arc;

use ripstop_engine::{Position, Target};
use smallvec::SmallVec;

use super::{Context, PIECES_MAX, Shared, WRITES_MAX};
use crate::packet::{LanderNote, Note, Streams, Verdict, WriterNote};
use crate::verbs::hca::{Access, Hca, Local, Opcode, Purpose};

/// After so many misses short messages are sent eagerly again, until there have been this many.
const MISSES_MAX: u32 = 512;
const RETRY_AFTER: u32 = 16 * MISSES_MAX;

pub(in crate::verbs) struct Writer<H: Hca> {
    /// Declared first: once it is gone, the adapter reads no piece.
    qp: Option<H::Qp>,
    is_connected: bool,
    /// Counts the queue pairs, so that a late note about one is not taken for the next.
    generation: u16,
    /// Those of one lane are in their order, and those of one stream have no gaps.
    pieces: Vec<Piece<H>>,
    last_id: u16,
    /// See [`Shared::polls`].
    registered_at: u64,
    /// Pieces in a row that had to be copied, and then the messages that have not tried.
    misses: u32,
}

struct Piece<H: Hca> {
    id: u16,
    at: Position,
    len: usize,
    state: State<H>,
}

enum State<H: Hca> {
    /// It is registered while the peer finds the place.
    Asked {
        mr: Option<Arc<H::Mr>>,
        target: Option<Target>,
    },
    Writing {
        request: u64,
        _mr: Arc<H::Mr>,
    },
    Written,
    /// It goes in packets, and the peer has no record of it.
    Copied,
}

impl<H: Hca> Default for Writer<H> {
    fn default() -> Self {
        Writer {
            qp: None,
            is_connected: false,
            generation: 0,
            pieces: Vec::new(),
            last_id: 0,
            registered_at: 0,
            misses: 0,
        }
    }
}

impl<H: Hca> Piece<H> {
    /// If it is being written, its queue pair must be gone.
    fn give_up(&mut self, cx: &mut Context<'_, H>) {
        match std::mem::replace(&mut self.state, State::Copied) {
            State::Copied => return,
            State::Writing { request, .. } => drop(cx.shared.writes.remove(&request)),
            State::Asked { .. } | State::Written => {}
        }
        cx.notes.push_back(Note::Writer(WriterNote::Stop { id: self.id }));
    }
}

impl<H: Hca> Writer<H> {
    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty()
    }

    fn is_full(&self, at: Position) -> bool {
        self.pieces.iter().filter(|piece| piece.at.stream.lane == at.stream.lane).count() == PIECES_MAX
    }

    pub fn pays(&mut self, len: usize, shared: &Shared<H>) -> bool {
        if len >= shared.sizes.least_reused && self.misses >= MISSES_MAX {
            self.misses = (self.misses + 1) % RETRY_AFTER;
        }
        len >= shared.sizes.least_reused && self.misses < MISSES_MAX
    }

    /// What to do with the `len` bytes that the engine has next.
    pub fn verdict(&self, at: Position, len: usize, shared: &Shared<H>) -> Verdict {
        match self.pieces.iter().find(|piece| piece.at.stream == at.stream) {
            Some(piece) if piece.at == at => match piece.state {
                State::Written if piece.len <= len => Verdict::Commit { id: piece.id, len: piece.len },
                State::Asked { .. } | State::Writing { .. } => Verdict::Wait,
                State::Written | State::Copied => Verdict::Copy { most: piece.len },
            },
            None if len >= shared.sizes.least_in(at.stream.lane) && !self.is_full(at) => Verdict::Wait,
            _ => Verdict::Copy { most: len },
        }
    }

    /// So many bytes have been committed or copied.
    pub fn pushed(&mut self, at: Position, len: usize) {
        let Some(index) = self.pieces.iter().position(|piece| piece.at == at) else { return };
        let piece = &mut self.pieces[index];
        if len == piece.len {
            let is_written = matches!(self.pieces.remove(index).state, State::Written);
            self.misses = if is_written { 0 } else { self.misses.max(MISSES_MAX.min(self.misses + 1)) };
        } else {
            (piece.at.left, piece.len) = (piece.at.left - len, piece.len - len);
        }
    }

    pub fn on_note(&mut self, cx: &mut Context<'_, H>, note: LanderNote) {
        match note {
            LanderNote::Opened { generation, number }
                if generation == self.generation && !self.is_connected =>
            {
                self.is_connected =
                    self.qp.as_ref().is_some_and(|qp| cx.hca.connect(qp, cx.peer, number, 1).is_ok());
                if !self.is_connected {
                    self.disconnect(cx);
                }
            }
            LanderNote::Closed { generation } if generation == self.generation => self.disconnect(cx),
            LanderNote::Opened { .. } | LanderNote::Closed { .. } => {}
            LanderNote::Place { id, target } => {
                let piece = self.pieces.iter_mut().find(|piece| piece.id == id);
                if let Some(Piece { state: State::Asked { target: place, .. }, .. }) = piece {
                    *place = Some(target);
                }
            }
            LanderNote::Decline { id } => {
                let is_asked =
                    |piece: &&mut Piece<H>| piece.id == id && matches!(piece.state, State::Asked { .. });
                self.pieces.iter_mut().filter(is_asked).for_each(|piece| piece.give_up(cx));
            }
        }
    }

    /// Destroys the queue pair. All that it has not written is copied.
    fn disconnect(&mut self, cx: &mut Context<'_, H>) {
        (self.qp, self.is_connected) = (None, false);
        let unwritten = self.pieces.iter_mut().filter(|piece| !matches!(piece.state, State::Written));
        unwritten.for_each(|piece| piece.give_up(cx));
    }

    pub fn stop(&mut self, cx: &mut Context<'_, H>) {
        self.drop_pieces(cx, |_| true);
    }

    fn drop_pieces(&mut self, cx: &mut Context<'_, H>, is_unwanted: impl Fn(&Piece<H>) -> bool) {
        if self.pieces.iter().any(|piece| matches!(piece.state, State::Writing { .. }) && is_unwanted(piece))
        {
            self.disconnect(cx);
        }
        self.pieces.extract_if(.., |piece| is_unwanted(piece)).for_each(|mut piece| piece.give_up(cx));
    }

    /// Takes note of the writes that have ended, and drops the pieces of streams that have.
    pub fn review(&mut self, cx: &mut Context<'_, H>, streams: &dyn Streams) {
        if self.pieces.is_empty() {
            return;
        }
        let mut has_failed = false;
        for piece in &mut self.pieces {
            let State::Writing { request, .. } = piece.state else { continue };
            match cx.shared.writes[&request] {
                Some(true) => {
                    cx.shared.writes.remove(&request);
                    piece.state = State::Written;
                }
                outcome => has_failed |= outcome.is_some(),
            }
        }
        if has_failed {
            self.disconnect(cx);
        }
        let outgoing = outgoing(streams);
        self.drop_pieces(cx, |piece| {
            !outgoing.iter().any(|next| next.stream == piece.at.stream && next.left >= piece.at.left)
        });
    }

    /// Asks for the places of as many pieces as the lanes have room for. Returns whether there were any.
    pub fn plan(&mut self, cx: &mut Context<'_, H>, streams: &dyn Streams) -> bool {
        // While the peer takes no notes, no more are made.
        if !cx.notes.is_empty() {
            return false;
        }
        let sizes = cx.shared.sizes;
        for mut at in outgoing(streams) {
            if let Some(last) = self.pieces.iter().rfind(|piece| piece.at.stream == at.stream) {
                at.left = last.at.left - last.len;
            }
            let least = sizes.least_in(at.stream.lane);
            while at.left >= least
                && !self.is_full(at)
                && let Some(bytes) = streams.source(at)
            {
                let len = if bytes.len() < sizes.piece + sizes.least { bytes.len() } else { sizes.piece };
                self.last_id = self.last_id.wrapping_add(1);
                let state = if len >= least && self.open(cx) {
                    cx.notes.push_back(Note::Writer(WriterNote::Ask { id: self.last_id, at, len }));
                    State::Asked { mr: None, target: None }
                } else {
                    State::Copied
                };
                self.pieces.push(Piece { id: self.last_id, at, len, state });
                at.left -= len;
            }
        }
        !cx.notes.is_empty()
    }

    fn open(&mut self, cx: &mut Context<'_, H>) -> bool {
        if self.qp.is_none()
            && let Ok(qp) = cx.hca.create_qp(cx.cq, Purpose::Writing, WRITES_MAX)
        {
            self.generation = self.generation.wrapping_add(1);
            cx.notes.push_back(Note::Writer(WriterNote::Open {
                generation: self.generation,
                number: H::number(&qp),
            }));
            self.qp = Some(qp);
        }
        self.qp.is_some()
    }

    /// Writes the pieces that are ready, and registers at most one. Returns whether there was any to do.
    pub fn advance(&mut self, cx: &mut Context<'_, H>, streams: &dyn Streams) -> bool {
        let (made, mut advanced) = (cx.shared.registrations.made, false);
        for piece in &mut self.pieces {
            let State::Asked { mr, target } = &mut piece.state else { continue };
            let is_ready = target.is_some() && self.is_connected;
            if mr.is_some() && !is_ready {
                continue;
            }
            advanced = true;
            if mr.is_none() && self.registered_at == cx.shared.polls {
                break;
            }
            let bytes = streams.source(piece.at).map(|bytes| bytes.take(piece.len));
            let registered = mr.take().or_else(|| cx.register(bytes?, Access::Read));
            match (bytes.zip(registered), target.zip(self.qp.as_ref()).filter(|_| is_ready)) {
                (None, _) => piece.give_up(cx),
                (Some((_, registered)), None) => *mr = Some(registered),
                (Some((bytes, registered)), Some((target, qp))) => {
                    cx.shared.last_write += 1;
                    let request = cx.shared.last_write;
                    let posted = cx.hca.post_rdma(
                        qp,
                        request,
                        Opcode::Write,
                        Local::Lent(bytes, &*registered),
                        target,
                    );
                    cx.shared.writes.insert(request, posted.is_err().then_some(false));
                    cx.shared.work.requests.add(1);
                    piece.state = State::Writing { request, _mr: registered };
                }
            }
            if cx.shared.registrations.made > made {
                self.registered_at = cx.shared.polls;
            }
        }
        advanced
    }
}

fn outgoing(streams: &dyn Streams) -> SmallVec<[Position; 8]> {
    let mut outgoing = SmallVec::new();
    streams.outgoing(&mut |at| outgoing.push(at));
    outgoing
}
