//! Whether a short answer should wait for the program's reply, and so share its packet.
//!
//! That saves a system call on each side. But if the program computes instead, the peer waits for the
//! flusher. So a link keeps an account of what waiting has or would have earned, and waits only in credit.

use std::time::{Duration, Instant};

use super::flusher::TICK_MAX;

/// About what a packet costs, and so the longest that is worth waiting to save one.
const WAIT: Duration = Duration::from_micros(5);
/// The account starts here, so that a few replies prove nothing.
const DEBT_MAX: i32 = TICK_MAX.as_micros() as i32;

pub(super) struct Piggyback {
    /// When the answer that a reply might follow was written.
    since: Option<Instant>,
    /// In microseconds.
    balance: i32,
}

impl Default for Piggyback {
    fn default() -> Self {
        Piggyback { since: None, balance: -DEBT_MAX }
    }
}

impl Piggyback {
    pub(super) fn pays(&self) -> bool {
        self.balance > 0
    }

    pub(super) fn start(&mut self, now: Instant) {
        self.since.get_or_insert(now);
    }

    /// Whether a reply may yet come in time.
    pub(super) fn is_hoping(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let waited = self.since.map(|since| now() - since);
        if let Some(late) = waited.filter(|&waited| waited > WAIT) {
            self.settle(-(late.min(TICK_MAX).as_micros() as i32));
        }
        self.since.is_some()
    }

    pub(super) fn replied(&mut self, now: impl FnOnce() -> Instant) {
        if self.is_hoping(now) {
            self.settle(WAIT.as_micros() as i32);
        }
    }

    fn settle(&mut self, gain: i32) {
        (self.since, self.balance) = (None, (self.balance + gain).clamp(-DEBT_MAX, DEBT_MAX / 2));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays answers that are followed by a post after these delays, and returns how many waited.
    fn waits(delays: impl Iterator<Item = u64>) -> usize {
        let (mut piggyback, now) = (Piggyback::default(), Instant::now());
        let waited = delays.filter(|&microseconds| {
            let pays = piggyback.pays();
            piggyback.start(now);
            piggyback.replied(|| now + Duration::from_micros(microseconds));
            pays
        });
        waited.count()
    }

    #[test]
    fn a_long_dialogue_shares_packets() {
        assert!(waits([1].into_iter().cycle().take(1000)) > 750);
    }

    #[test]
    fn dialogues_between_computing_do_not() {
        assert_eq!(waits((1..100_000).map(|turn| if turn % 100 == 0 { 10_000 } else { 1 })), 0);
    }

    #[test]
    fn one_long_wait_stops_it() {
        let dialogue = || [1].into_iter().cycle().take(10_000);
        assert_eq!(waits(dialogue().chain([10_000; 100])), waits(dialogue()) + 1);
    }
}
