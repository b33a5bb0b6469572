//! Whether a waiting thread yields or spins, which it learns from how each turns out.
//!
//! A yield is right when the core's other thread is a peer, which soon yields back. A stranger keeps the core for its
//! whole time slice. So after yields that long the thread tries spinning, and keeps to that while it works.

use std::time::{Duration, Instant};

/// A yield that takes this long has run a thread that does not yield.
const LONG_YIELD: Duration = Duration::from_micros(500);
/// A wait that outlasts this much spinning is for a peer that is not running.
const PATIENCE: Duration = Duration::from_micros(200);
/// Spinning works if this many polls find something between two such waits.
const FINDS_MIN: u32 = 32;
/// It ends when it has failed this many times in a row.
const FAILURES_MAX: u32 = 4;
/// Each trial that fails doubles the long yields before the next, up to this many.
const EVIDENCE_MAX: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Yield,
    Spin,
    /// A short sleep, which the scheduler makes up to the thread when its peer is back.
    Nap,
}

#[derive(Clone, Copy)]
pub(super) struct Manner {
    state: State,
    /// How many long yields start the next trial of spinning.
    evidence: u32,
}

#[derive(Clone, Copy)]
enum State {
    Yielding {
        long_yields: u32,
    },
    /// `since` is when the present wait began, until it outlasts [`PATIENCE`].
    Spinning {
        since: Option<Instant>,
        finds: u32,
        failures: u32,
    },
}

impl Manner {
    pub(super) const NEW: Manner = Manner { state: State::Yielding { long_yields: 0 }, evidence: 1 };

    /// For a thread that has polled in vain for a while. `found` polls have not been in vain since the last call.
    pub(super) fn choose(&mut self, found: u32, now: Instant) -> Action {
        let State::Spinning { since, finds, failures } = &mut self.state else { return Action::Yield };
        if found > 0 {
            (*since, *finds) = (Some(now), finds.saturating_add(found));
        }
        if since.is_some_and(|since| now - since < PATIENCE) {
            return Action::Spin;
        }
        if since.take().is_some() {
            let has_worked = std::mem::take(finds) >= FINDS_MIN;
            (*failures, self.evidence) = if has_worked { (0, 1) } else { (*failures + 1, self.evidence) };
        }
        if *failures < FAILURES_MAX {
            return Action::Nap;
        }
        *self = Manner { evidence: EVIDENCE_MAX.min(2 * self.evidence), ..Manner::NEW };
        Action::Yield
    }

    pub(super) fn is_spinning(self) -> bool {
        matches!(self.state, State::Spinning { .. })
    }

    /// Returns whether it goes on yielding.
    pub(super) fn yielded(&mut self, took: Duration) -> bool {
        let State::Yielding { long_yields } = &mut self.state else { return false };
        *long_yields += u32::from(took > LONG_YIELD);
        let goes_on = *long_yields < self.evidence;
        if !goes_on {
            self.state = State::Spinning { since: None, finds: 0, failures: 0 };
        }
        goes_on
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    /// Plays waits that each follow `found` finds and last for `length`, and counts those in which the thread yielded.
    fn yields(
        manner: &mut Manner,
        waits: usize,
        found: u32,
        length: Duration,
        each_yield: Duration,
    ) -> usize {
        let now = Instant::now();
        let wait = |_: &usize| {
            let yields = [manner.choose(found, now), manner.choose(0, now + length)].contains(&Action::Yield);
            if yields {
                manner.yielded(each_yield);
            }
            yields
        };
        (0..waits).filter(wait).count()
    }

    #[test]
    fn a_peer_that_yields_back_is_always_yielded_to() {
        assert_eq!(yields(&mut { Manner::NEW }, 1000, 1, SLICE, Duration::from_micros(5)), 1000);
    }

    #[test]
    fn a_stranger_is_yielded_to_once_while_the_peer_runs_elsewhere() {
        let mut manner = Manner::NEW;
        assert_eq!(yields(&mut manner, 1000, 1, Duration::from_micros(20), SLICE), 1);
        // Nor does it matter that the peer loses its own core now and then.
        assert_eq!(yields(&mut manner, 1000, 500, SLICE, SLICE), 0);
    }

    #[test]
    fn a_peer_that_computes_on_our_core_is_seldom_kept_waiting_by_a_trial() {
        assert!(yields(&mut { Manner::NEW }, 10_000, 1, SLICE, SLICE) > 9_700);
    }

    #[test]
    fn a_spinning_thread_naps_through_a_long_wait() {
        let (mut manner, now) = (Manner::NEW, Instant::now());
        manner.yielded(SLICE);
        assert_eq!(manner.choose(1, now), Action::Spin);
        assert!((1..100).all(|slices| manner.choose(0, now + slices * SLICE) == Action::Nap));
    }
}
