//! When to offer messages of about one length.
//!
//! It takes turns between the two ways, and times the last few messages of each turn from the start of one to the start of
//! the next. That counts every cost: the peer's, and that of writing a buffer again after the peer has read it.

use std::time::{Duration, Instant};

const SAMPLES: usize = 5;
/// The caches take a few messages to settle after a change of way.
const TURN_MIN: u16 = SAMPLES as u16 + 3;
const OFFERING_MAX: u16 = 2048;
/// After a turn of offers has lost, the next waits for so many times what it cost. The program may have moved on by then.
const PAUSE_PER_LOSS: f32 = 128.0;
/// A near tie is taken to have cost this share of its time, and each further one four times as much, so that few win by chance.
const TIE_MIN: f32 = 0.2;
const TIE_MAX: f32 = 3.2;
/// Offers must save this share of the time, so that they seldom win by chance.
const MARGIN: f32 = 0.04;
/// Fewer wins in a row may still be chance, and so do not excuse a loss.
const WINS_TRUSTED: u8 = 3;

#[derive(Clone, Copy)]
pub(super) struct Trial {
    is_offering: bool,
    /// The messages that remain of this turn.
    left: u16,
    /// The start and the length of the last message, if it was timed.
    last: Option<(Instant, usize)>,
    /// Seconds for each byte: of this turn's last messages, and the median of the last turn of copying.
    samples: [f32; SAMPLES],
    copying: f32,
    wins: u8,
    /// The present turn of copying does not count until then.
    paused_until: Option<Instant>,
    tie: f32,
}

impl Default for Trial {
    fn default() -> Self {
        Trial {
            is_offering: false,
            left: TURN_MIN,
            last: None,
            samples: [0.0; SAMPLES],
            copying: 0.0,
            wins: 0,
            paused_until: None,
            tie: TIE_MIN,
        }
    }
}

impl Trial {
    /// Asked at the start of each message.
    pub(super) fn wants_offer(&mut self, len: usize, now: Instant) -> bool {
        if self.paused_until.is_some_and(|until| now < until) {
            return false;
        }
        if usize::from(self.left) <= SAMPLES
            && let Some((start, len)) = self.last.replace((now, len))
        {
            self.samples[usize::from(self.left)] = (now - start).as_secs_f32() / len as f32;
        }
        if self.left == 0 {
            self.change_way(len, now);
        }
        self.left -= 1;
        self.is_offering
    }

    fn change_way(&mut self, len: usize, now: Instant) {
        self.samples.sort_unstable_by(f32::total_cmp);
        let median = self.samples[SAMPLES / 2];
        self.left = if !self.is_offering {
            self.copying = median;
            OFFERING_MAX.min(TURN_MIN << (3 * self.wins))
        } else if median < self.copying * (1.0 - MARGIN) {
            self.wins = WINS_TRUSTED.min(self.wins + 1);
            if self.wins == WINS_TRUSTED {
                self.tie = TIE_MIN;
            }
            TURN_MIN
        } else {
            let mut loss = median - self.copying;
            if loss < TIE_MIN * median {
                (loss, self.tie) = (self.tie * median, TIE_MAX.min(4.0 * self.tie));
            }
            let pause = Duration::from_secs_f32(PAUSE_PER_LOSS * loss * len as f32 * f32::from(TURN_MIN));
            self.paused_until = (std::mem::take(&mut self.wins) < WINS_TRUSTED).then(|| now + pause);
            TURN_MIN
        };
        (self.is_offering, self.last) = (!self.is_offering, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of messages that are offered, if `microseconds` gives the time of one that is or is not.
    fn offered(trial: &mut Trial, mut microseconds: impl FnMut(bool) -> u64) -> f64 {
        const MESSAGES: u32 = 200_000;
        let mut now = Instant::now();
        (trial.last, trial.paused_until) = (None, None);
        let offers = (0..MESSAGES).filter(|_| {
            let is_offered = trial.wants_offer(1 << 16, now);
            now += Duration::from_micros(microseconds(is_offered));
            is_offered
        });
        offers.count() as f64 / f64::from(MESSAGES)
    }

    #[test]
    fn it_keeps_to_the_quicker_way_and_follows_a_change() {
        let mut trial = Trial::default();
        for _ in 0..2 {
            assert!(offered(&mut trial, |is_offered| if is_offered { 9 } else { 10 }) > 0.96);
            assert!(offered(&mut trial, |is_offered| if is_offered { 11 } else { 10 }) < 0.02);
        }
    }

    #[test]
    fn it_tries_again_when_the_program_comes_back_to_a_length() {
        let (mut trial, mut now) = (Trial::default(), Instant::now());
        let mut phase = |offered, copied| {
            now += Duration::from_secs(1);
            let is_offered = |_: &u32| {
                let is_offered = trial.wants_offer(1 << 16, now);
                now += Duration::from_micros(if is_offered { offered } else { copied });
                is_offered
            };
            (0..500).filter(is_offered).count()
        };
        assert!(phase(20, 10) < 20 && phase(10, 20) > 450);
    }

    #[test]
    fn it_keeps_to_the_pool_where_computing_hides_the_difference() {
        let mut random = fastrand::Rng::with_seed(1);
        assert!(offered(&mut Trial::default(), |_| random.u64(900..1100)) < 0.1);
    }
}
