//! The sender's side. A path has one offer at a time.

use std::thread;
use std::time::{Duration, Instant};

use ripstop_engine::Lane;
use ripstop_memory::Span;
use ripstop_os::process::peer::PeerProcess;
use ripstop_os::process::{Fd, random, with_stack};

use super::trial::Trial;
use super::{LEN_MAX, LEN_MIN, OfferLine, State};
use crate::Count;

/// An offer that the peer has not asked for is open for about as long as copying it would take.
const BYTES_PER_NANOSECOND: usize = 12;
const PATIENCE_MIN: Duration = Duration::from_micros(1);
/// A read that takes longer than this has been held up, so its thread is looked at, this often.
const READ_TIME_MAX: Duration = Duration::from_micros(200);

/// One for each power of two.
const LENGTH_CLASSES: usize = (LEN_MAX / LEN_MIN).ilog2() as usize + 1;
const LANES: usize = 3;

#[derive(Default)]
pub(in crate::shm) struct Offers {
    peer: Peer,
    open: Option<Offer>,
    /// By lane: what the peer has read and no push has yet reported.
    taken: [usize; LANES],
    /// By lane: the rest of the stream goes through the pool.
    is_copying: [bool; LANES],
    /// Until the ring's count is this, the peer may take a new offer for one that was withdrawn.
    stale_until: Option<u64>,
    /// Made at the first long message.
    trials: Option<Box<[Trial; LENGTH_CLASSES]>>,
}

#[derive(Clone, Copy, Default)]
enum Peer {
    #[default]
    Unknown,
    Reads {
        process: PeerProcess,
        proof: u64,
    },
    Unable,
}

struct Offer {
    lane: usize,
    len: usize,
    /// The ring's count after its record.
    record_end: u64,
    deadline: Option<Instant>,
    /// It has been pushed again since [`Offers::mark_stale`].
    is_wanted: bool,
}

impl Offers {
    pub(in crate::shm) fn new(is_allowed: bool) -> Self {
        Offers { peer: if is_allowed { Peer::Unknown } else { Peer::Unable }, ..Offers::default() }
    }

    #[inline]
    pub(in crate::shm) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether it must be pushed again although the peer does nothing more.
    pub(in crate::shm) fn needs_push(&self, line: OfferLine<'_>) -> bool {
        self.open.as_ref().is_some_and(|offer| match line.state() {
            State::Open => offer.deadline.is_some(),
            State::Claimed { .. } => false,
            _ => true,
        })
    }

    /// What a push is to return, if an offer has settled that.
    pub(in crate::shm) fn follow_up(&mut self, line: OfferLine<'_>, lane: u8, sent: &Count) -> Option<usize> {
        let lane = usize::from(lane);
        if let Some(offer) = self.open.as_mut().filter(|offer| offer.lane == lane) {
            offer.is_wanted = true;
            match line.state() {
                State::Open if offer.deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                    return Some(0);
                }
                State::Open if !line.change(State::Open, State::Withdrawn) => return Some(0),
                State::Open => self.settle(State::Withdrawn, sent),
                State::Claimed { .. } => return Some(0),
                outcome => self.settle(outcome, sent),
            }
        }
        Some(std::mem::take(self.taken.get_mut(lane)?)).filter(|&taken| taken > 0)
    }

    /// Whether to offer a stream's next `len` bytes. `consumed` gives the peer's count of the ring.
    pub(in crate::shm) fn chooses(
        &mut self,
        (lane, len): (u8, usize),
        socket: &Fd,
        consumed: impl FnOnce() -> u64,
    ) -> bool {
        // A read's answer may be cut short by the peer's frames, and so must never be ahead of its pushes.
        let may_offer = (LEN_MIN..=LEN_MAX).contains(&len)
            && lane != Lane::Answer as u8
            && self.is_copying.get(usize::from(lane)) == Some(&false)
            && self.open.is_none()
            && !matches!(self.peer, Peer::Unable);
        let class = || (len / LEN_MIN).ilog2() as usize;
        if !may_offer || !self.trials.get_or_insert_default()[class()].wants_offer(len, Instant::now) {
            return false;
        }
        self.stale_until.take_if(|until| consumed() >= *until);
        if let Peer::Unknown = self.peer {
            let reads = |process| Peer::Reads { process, proof: u64::from_ne_bytes(random()) };
            self.peer = with_stack(|| PeerProcess::behind(socket).map_or(Peer::Unable, reads));
        }
        self.stale_until.is_none() && matches!(self.peer, Peer::Reads { .. })
    }

    /// Offers all but the `head` of `bytes`, which [`Offers::chooses`] has agreed to.
    pub(in crate::shm) fn make(
        &mut self,
        line: OfferLine<'_>,
        (lane, bytes, head): (u8, Span<'_>, usize),
        record_end: u64,
    ) {
        let Peer::Reads { proof, .. } = self.peer else {
            unreachable!("an offer is made to a peer that reads")
        };
        let bytes = bytes.skip(head);
        line.open(bytes, proof);
        let patience = PATIENCE_MIN + Duration::from_nanos((bytes.len() / BYTES_PER_NANOSECOND) as u64);
        self.open = Some(Offer {
            lane: lane.into(),
            len: bytes.len(),
            record_end,
            deadline: (lane != Lane::Pull as u8).then(|| Instant::now() + patience),
            is_wanted: true,
        });
    }

    /// A push has copied its bytes, or only some of them.
    #[inline]
    pub(in crate::shm) fn copied(&mut self, lane: u8, all: bool) {
        if let Some(is_copying) = self.is_copying.get_mut(usize::from(lane)) {
            *is_copying = !all;
        }
    }

    /// A request has been posted behind the offer, if there is one in that lane.
    pub(in crate::shm) fn hurry(&mut self) -> bool {
        let blocking = self.open.as_mut().filter(|offer| offer.lane == Lane::Request as usize);
        blocking.map(|offer| offer.deadline = Some(Instant::now())).is_some()
    }

    pub(in crate::shm) fn mark_stale(&mut self) {
        self.open.iter_mut().for_each(|offer| offer.is_wanted = false);
    }

    pub(in crate::shm) fn is_stale(&self) -> bool {
        self.open.as_ref().is_some_and(|offer| !offer.is_wanted)
    }

    /// The next push in this lane is no part of the last.
    pub(in crate::shm) fn cut(&mut self, line: OfferLine<'_>, lane: u8, sent: &Count) {
        let lane = usize::from(lane);
        if self.open.as_ref().is_some_and(|offer| offer.lane == lane) {
            self.recall(line, sent);
        }
        (self.taken[lane], self.is_copying[lane]) = (0, false);
    }

    /// Ends any offer now. After this the peer does not touch its bytes.
    #[cold]
    pub(in crate::shm) fn recall(&mut self, line: OfferLine<'_>, sent: &Count) {
        let (Some(_), Peer::Reads { process, .. }) = (&self.open, self.peer) else { return };
        line.empty();
        line.change(State::Open, State::Withdrawn);
        if let claim @ State::Claimed { thread } = line.state() {
            with_stack(|| {
                let (mut reader, start) = (process.reader(thread), Instant::now());
                while line.state() == claim {
                    if start.elapsed() < READ_TIME_MAX {
                        thread::yield_now();
                    } else if reader.has_left() {
                        break;
                    } else {
                        thread::sleep(READ_TIME_MAX);
                    }
                }
            });
            line.change(claim, State::Withdrawn);
        }
        self.settle(line.state(), sent);
    }

    fn settle(&mut self, outcome: State, sent: &Count) {
        let offer = self.open.take().expect("an offer is settled once");
        let mut taken = 0;
        match outcome {
            State::Read { len } => taken = offer.len.min(len as usize),
            State::Withdrawn => self.stale_until = Some(offer.record_end),
            _ => self.peer = Peer::Unable,
        }
        (self.taken[offer.lane], self.is_copying[offer.lane]) = (taken, taken < offer.len);
        sent.add(taken);
    }
}
