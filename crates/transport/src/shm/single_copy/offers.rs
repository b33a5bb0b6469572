//! The sender's side. It sees the pushes of one lane, and so has one offer at a time.

use std::thread;
use std::time::{Duration, Instant};

use ripstop_memory::Span;
use ripstop_os::process::peer::PeerProcess;
use ripstop_os::process::{Fd, random, with_stack};

use super::trial::Trial;
use super::{LEN_MAX, LEN_MIN, MESSAGE_MAX, OfferLine, State};
use crate::Count;

/// A read that takes longer than this has been held up, so its thread is looked at, this often.
const READ_TIME_MAX: Duration = Duration::from_micros(200);

/// One for each power of two.
const LENGTH_CLASSES: usize = (MESSAGE_MAX / LEN_MIN).ilog2() as usize + 1;

#[derive(Default)]
pub(in crate::shm) struct Offers {
    peer: Peer,
    open: Option<Offer>,
    /// What the peer has read and no push has yet reported.
    taken: usize,
    /// How the rest of a stream that has begun will go.
    rest: Option<Way>,
    /// Until the ring's count is this, the peer may take a new offer for one that was withdrawn.
    stale_until: Option<u64>,
    /// Made at the first long message.
    trials: Option<Box<[Trial; LENGTH_CLASSES]>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Offered,
    Copied,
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
    len: usize,
    is_last: bool,
    /// The ring's count after its record.
    record_end: u64,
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

    /// Whether the peer has done with the offer, so that the next push will move on.
    pub(in crate::shm) fn is_answered(&self, line: OfferLine<'_>) -> bool {
        self.is_open() && !matches!(line.state(), State::Open | State::Claimed { .. })
    }

    /// What a push is to return, if an offer has settled that.
    pub(in crate::shm) fn follow_up(&mut self, line: OfferLine<'_>, sent: &Count) -> Option<usize> {
        if self.is_answered(line) {
            self.settle(line.state(), sent);
        }
        if let Some(offer) = &mut self.open {
            offer.is_wanted = true;
            return Some(0);
        }
        Some(std::mem::take(&mut self.taken)).filter(|&taken| taken > 0)
    }

    /// Whether to offer a stream's next `len` bytes. `consumed` gives the peer's count of the ring.
    pub(in crate::shm) fn chooses(
        &mut self,
        len: usize,
        socket: &Fd,
        consumed: impl FnOnce() -> u64,
    ) -> bool {
        if !(LEN_MIN..=MESSAGE_MAX).contains(&len) || matches!(self.peer, Peer::Unable) {
            return false;
        }
        let class = (len / LEN_MIN).ilog2() as usize;
        let wants_offer = || self.trials.get_or_insert_default()[class].wants_offer(len, Instant::now());
        if !self.rest.map_or_else(wants_offer, |way| way == Way::Offered) {
            return false;
        }
        self.stale_until.take_if(|until| consumed() >= *until);
        if let Peer::Unknown = self.peer {
            let reads = |process| Peer::Reads { process, proof: u64::from_ne_bytes(random()) };
            self.peer = with_stack(|| PeerProcess::behind(socket).map_or(Peer::Unable, reads));
        }
        self.stale_until.is_none() && matches!(self.peer, Peer::Reads { .. })
    }

    /// Only after [`Offers::chooses`] has agreed.
    pub(in crate::shm) fn make(&mut self, line: OfferLine<'_>, bytes: Span<'_>, record_end: u64) {
        let Peer::Reads { proof, .. } = self.peer else {
            unreachable!("an offer is made to a peer that reads")
        };
        let piece = bytes.take(LEN_MAX);
        line.open(piece, proof);
        self.open = Some(Offer {
            len: piece.len(),
            is_last: piece.len() == bytes.len(),
            record_end,
            is_wanted: true,
        });
    }

    /// A push has copied its bytes, or only some of them.
    pub(in crate::shm) fn copied(&mut self, all: bool) {
        self.rest = (!all).then_some(Way::Copied);
    }

    pub(in crate::shm) fn mark_stale(&mut self) {
        self.open.iter_mut().for_each(|offer| offer.is_wanted = false);
    }

    pub(in crate::shm) fn is_stale(&self) -> bool {
        self.open.as_ref().is_some_and(|offer| !offer.is_wanted)
    }

    /// The next push is no part of the last.
    pub(in crate::shm) fn cut(&mut self, line: OfferLine<'_>, sent: &Count) {
        self.recall(line, sent);
        (self.taken, self.rest) = (0, None);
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
        self.taken = taken;
        self.rest =
            if taken < offer.len { Some(Way::Copied) } else { (!offer.is_last).then_some(Way::Offered) };
        sent.add(taken);
    }
}
