//! A peer's addresses, and the dial that is under way to each.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::driver::PathId;
use crate::handshake::Dialer;

/// How often a link that has a path tries a network that has failed.
pub(crate) const REJOIN_AFTER: Duration = Duration::from_secs(5);
/// That doubles, this many times at most, with each path there that lasts for less than [`RECOVERED`].
const DOUBLINGS_MAX: u32 = 6;
const RECOVERED: Duration = Duration::from_secs(30);

/// One of the peer's addresses. A link has them best first.
pub(crate) struct Address {
    pub address: SocketAddr,
    pub attempt: Option<Box<Attempt>>,
    /// When it may next be dialled.
    pub next: Instant,
    /// In a row, and how many of the last came too soon to be a silence.
    pub failures: u32,
    pub rejections: u32,
    /// How many paths in a row have been left for another network's soon after they opened.
    pub relapses: u32,
    /// Whatever answers here is the peer, or has taken its place. Any other address may be another host's too.
    pub trusted: bool,
}

pub(crate) struct Attempt {
    pub path: PathId,
    pub number: u64,
    pub dialer: Dialer,
    pub started: Instant,
    pub local: bool,
    /// If frames may follow its hello: the number up to which they have.
    pub early: Option<u64>,
    /// At the last look, the peer's host had taken it, and so only the peer's program was waited for.
    pub answered: bool,
    /// Since when the peer has been waiting for our address to confirm it, and how often we have looked at it since.
    pub held: Option<(Instant, u32)>,
}

impl Address {
    pub(crate) fn new(address: SocketAddr, next: Instant, trusted: bool) -> Self {
        Address { address, attempt: None, next, failures: 0, rejections: 0, relapses: 0, trusted }
    }

    /// The link goes on without its path here. A network may pass handshakes and lose all else, as one with too small
    /// an MTU does, and each return to it then costs a pause.
    pub(crate) fn leave(&mut self, opened: Instant, now: Instant) {
        self.relapses = if now - opened < RECOVERED { DOUBLINGS_MAX.min(self.relapses) } else { 0 };
        self.next = now + REJOIN_AFTER * (1 << self.relapses);
        self.relapses += 1;
    }

    pub(crate) fn is_answered(&self) -> bool {
        self.attempt.as_ref().is_some_and(|attempt| attempt.answered)
    }
}
