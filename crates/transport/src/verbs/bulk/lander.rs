//! The end that has the place.

use std::sync::Arc;
use std::time::Duration;

use ripstop_engine::{Position, Target};
use ripstop_link::Closed;
use ripstop_memory::SpanMut;

use super::{Context, WRITES_MAX};
use crate::packet::{Landed, LanderNote, Note, Streams, WriterNote};
use crate::verbs::hca::{Access, Hca, Purpose};

/// An adapter binds a window by itself, in about a microsecond. This only catches one that is broken.
const BIND_MAX: Duration = Duration::from_secs(1);

pub(in crate::verbs) struct Lander<H: Hca> {
    /// Declared first: once it is gone, the peer can write nothing.
    qp: Option<H::Qp>,
    generation: u16,
    pieces: Vec<Piece<H>>,
    /// Windows that are not bound.
    spare: Vec<H::Mw>,
    /// See [`Shared::polls`](super::Shared::polls).
    registered_at: u64,
}

struct Piece<H: Hca> {
    id: u16,
    at: Position,
    len: usize,
    state: State<H>,
}

enum State<H: Hca> {
    Asked,
    Declined,
    /// The peer has been given the place at this address. Its write may have landed before the key was ended.
    Placed {
        address: usize,
        key: Option<Key<H>>,
        forks: u32,
    },
}

/// Dropping it ends it.
struct Key<H: Hca> {
    /// Declared first, since a registration cannot end while a window is bound to it. Without one, the key is
    /// that of a registration for this piece alone.
    window: Option<H::Mw>,
    mr: Arc<H::Mr>,
}

impl<H: Hca> Default for Lander<H> {
    fn default() -> Self {
        Lander { qp: None, generation: 0, pieces: Vec::new(), spare: Vec::new(), registered_at: 0 }
    }
}

/// Waits for the requests that have just been posted to the queue of binds, which takes no trip to the peer. Returns
/// whether all succeeded.
fn await_binds<H: Hca>(cx: &mut Context<'_, H>, qp: &H::Qp, mut count: usize) -> bool {
    let Some(cq) = &cx.shared.binds else { return false };
    let (deadline, mut failure) = (cx.hca.now() + BIND_MAX, None);
    cx.shared.work.requests.add(count);
    while count > 0 && cx.hca.now() < deadline {
        cx.hca.poll_cq(cq, |completion| {
            if completion.qp == H::number(qp) {
                (count, failure) = (count.saturating_sub(1), failure.or(completion.outcome.err()));
            }
        });
    }
    if let Some(status) = failure {
        log::info!("a memory window could not be changed: {}", cx.hca.describe(status));
    }
    count == 0 && failure.is_none()
}

impl<H: Hca> Lander<H> {
    pub fn is_idle(&self) -> bool {
        self.pieces
            .iter()
            .all(|piece| matches!(piece.state, State::Declined | State::Placed { key: None, .. }))
    }

    /// Gives the bytes that a commit is for.
    pub fn on_note(&mut self, cx: &mut Context<'_, H>, note: WriterNote) -> Result<Option<Landed>, Closed> {
        match note {
            WriterNote::Open { generation, number } => self.open(cx, generation, number),
            WriterNote::Ask { id, at, len } => {
                if self.pieces.len() == WRITES_MAX || self.pieces.iter().any(|piece| piece.id == id) {
                    return Err(Closed::Broken("a request for one place too many"));
                }
                self.pieces.push(Piece { id, at, len, state: State::Asked });
            }
            WriterNote::Stop { id } => drop(self.take(cx, id)),
            WriterNote::Commit { id } => {
                let Some(Piece { at, len, state: State::Placed { address, forks, .. }, .. }) =
                    self.take(cx, id)
                else {
                    return Err(Closed::Broken("a commit of bytes that had no place"));
                };
                // The bytes may be in pages that only the child has now, so the link must send them again.
                if forks != cx.hca.forks() {
                    return Err(Closed::Failed);
                }
                return Ok(Some(Landed { lane: at.stream.lane as u8, address, len }));
            }
        }
        Ok(None)
    }

    fn open(&mut self, cx: &mut Context<'_, H>, generation: u16, number: u32) {
        self.disconnect(cx);
        cx.notes
            .retain(|it| !matches!(it, Note::Lander(LanderNote::Opened { .. } | LanderNote::Closed { .. })));
        if cx.shared.binds.is_none() {
            cx.shared.binds = cx.hca.create_cq(WRITES_MAX).ok();
        }
        let qp =
            cx.shared.binds.as_ref().and_then(|cq| cx.hca.create_qp(cq, Purpose::Landing, WRITES_MAX).ok());
        (self.qp, self.generation) =
            (qp.filter(|qp| cx.hca.connect(qp, cx.peer, number, 1).is_ok()), generation);
        cx.notes.push_back(Note::Lander(match &self.qp {
            Some(qp) => LanderNote::Opened { generation, number: H::number(qp) },
            None => LanderNote::Closed { generation },
        }));
    }

    /// Destroys the queue pair, and ends every key.
    fn disconnect(&mut self, cx: &mut Context<'_, H>) {
        if self.qp.take().is_some() {
            cx.notes.push_back(Note::Lander(LanderNote::Closed { generation: self.generation }));
            // A request that was given up may have left its completion.
            cx.shared.binds.iter().for_each(|cq| cx.hca.poll_cq(cq, drop));
        }
        for piece in &mut self.pieces {
            if let State::Placed { key, .. } = &mut piece.state {
                *key = None;
            }
        }
    }

    /// Forgets a piece, whose key is then ended.
    fn take(&mut self, cx: &mut Context<'_, H>, id: u16) -> Option<Piece<H>> {
        let index = self.pieces.iter().position(|piece| piece.id == id)?;
        self.end_key(cx, index);
        use LanderNote::{Decline, Place};
        cx.notes.retain(
            |it| !matches!(*it, Note::Lander(Place { id: its, .. } | Decline { id: its }) if its == id),
        );
        Some(self.pieces.remove(index))
    }

    fn end_key(&mut self, cx: &mut Context<'_, H>, index: usize) {
        let State::Placed { key, .. } = &mut self.pieces[index].state else { return };
        let (Some(mut key), Some(qp)) = (key.take(), &self.qp) else { return };
        let Some(window) = &key.window else { return };
        if cx.hca.post_invalidate(qp, window).is_ok() && await_binds(cx, qp, 1) {
            self.spare.extend(key.window.take());
        } else {
            self.disconnect(cx);
        }
    }

    fn decline(&mut self, cx: &mut Context<'_, H>, index: usize) {
        self.end_key(cx, index);
        let piece = &mut self.pieces[index];
        if let State::Asked = piece.state {
            piece.state = State::Declined;
        }
        cx.notes.push_back(Note::Lander(LanderNote::Decline { id: piece.id }));
    }

    pub fn stop(&mut self, cx: &mut Context<'_, H>) {
        self.disconnect(cx);
    }

    /// Ends the keys to places that the engine has given back, or to something else.
    pub fn review(&mut self, cx: &mut Context<'_, H>, streams: &mut dyn Streams) {
        for index in 0..self.pieces.len() {
            if let Piece { at, state: State::Placed { address, key: Some(_), .. }, .. } = self.pieces[index]
                && streams.place(at).is_none_or(|place| place.as_ptr().addr() != address)
            {
                self.decline(cx, index);
            }
        }
    }

    /// Answers requests for places, and registers at most one. Returns whether there were any.
    pub fn advance(&mut self, cx: &mut Context<'_, H>, streams: &mut dyn Streams) -> bool {
        let (mut binds, mut is_sound, mut advanced) = (0, true, false);
        for index in 0..self.pieces.len() {
            let Piece { id, at, len, state: State::Asked } = self.pieces[index] else { continue };
            advanced = true;
            if self.registered_at == cx.shared.polls {
                break;
            }
            let (made, forks) = (cx.shared.registrations.made, cx.hca.forks());
            let may_have = (1..=2 * cx.shared.sizes.piece).contains(&len) && self.qp.is_some();
            let place = may_have.then(|| streams.place(at)).flatten().filter(|place| place.len() >= len);
            let keyed = place.and_then(|place| Some((place.take(len), self.make_key(cx, place.take(len))?)));
            if cx.shared.registrations.made > made {
                self.registered_at = cx.shared.polls;
            }
            let Some((place, mut key)) = keyed else {
                self.decline(cx, index);
                continue;
            };
            binds += usize::from(key.window.is_some());
            let number = match key.window.as_mut().zip(self.qp.as_ref()) {
                Some((window, qp)) => cx.hca.post_bind(qp, window, (place, &key.mr)),
                None => Ok(H::keys(&key.mr).1),
            };
            let address = place.as_ptr().addr();
            self.pieces[index].state = State::Placed { address, key: Some(key), forks };
            is_sound &= number.is_ok();
            let target = number.map(|key| Target { address: address as u64, key });
            cx.notes.extend(target.map(|target| Note::Lander(LanderNote::Place { id, target })));
        }
        // No note leaves before this returns.
        if binds > 0 && !(is_sound && self.qp.as_ref().is_some_and(|qp| await_binds(cx, qp, binds))) {
            self.disconnect(cx);
        }
        advanced
    }

    /// One whose window, if it has any, has yet to be bound.
    fn make_key(&mut self, cx: &mut Context<'_, H>, place: SpanMut<'_>) -> Option<Key<H>> {
        if self.spare.is_empty() && cx.hca.features().windows {
            self.spare.extend(cx.hca.create_mw());
        }
        let access = if self.spare.is_empty() { Access::RemoteWrite } else { Access::Write };
        let mr = cx.register(place.as_span(), access)?;
        Some(Key { window: self.spare.pop(), mr })
    }
}
