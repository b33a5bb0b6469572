//! How soon an address that has failed is dialled again, and how soon that fails in its turn.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

/// The wait before dialling again an address that has just failed. It doubles each time.
const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(250);
/// A dial that starts within this of the last one's wait goes on with its run of failures.
const RUN_GAP: Duration = Duration::from_secs(1);
/// For how long a paced dial goes on through refusals, by the failures before it. The last holds from there on.
const PATIENCE_MS: [u64; 6] = [0, 0, 0, 500, 4000, 30_000];
/// How often it tries meanwhile.
pub(crate) const REDIAL: Duration = Duration::from_millis(100);

/// How long to wait after this many failures in a row.
pub fn backoff(failures: u32) -> Duration {
    BACKOFF_MAX.min(BACKOFF_MIN * (1 << failures.saturating_sub(1).min(16)))
}

#[derive(Default)]
pub(crate) struct Backoffs {
    /// How often each address has lately failed, and when the wait after the last ends.
    runs: FxHashMap<SocketAddr, (u32, Instant)>,
    /// See [`Links::pace_refusals`](crate::Links::pace_refusals).
    pub is_paced: bool,
}

impl Backoffs {
    /// How many failures a dial follows that starts now.
    pub(crate) fn failures(&self, peer: SocketAddr, now: Instant) -> u32 {
        self.runs.get(&peer).filter(|&&(_, end)| now < end + RUN_GAP).map_or(0, |&(failures, _)| failures)
    }

    pub(crate) fn note(&mut self, peer: SocketAddr, failures: u32, now: Instant) {
        if self.runs.len() == self.runs.capacity() {
            self.runs.retain(|_, &mut (_, end)| now < end + RUN_GAP);
        }
        self.runs.insert(peer, (failures, now + backoff(failures)));
    }

    pub(crate) fn end(&self, peer: SocketAddr) -> Option<Instant> {
        self.runs.get(&peer).map(|&(_, end)| end)
    }

    pub(crate) fn forgive(&mut self, peer: SocketAddr) {
        self.runs.remove(&peer);
    }

    /// For how long a refusal does not end a dial that follows so many failures.
    pub(crate) fn patience(&self, failures: u32) -> Duration {
        let step = if self.is_paced { (failures as usize).min(PATIENCE_MS.len() - 1) } else { 0 };
        Duration::from_millis(PATIENCE_MS[step])
    }
}
