//! When to offer chunks of about one length.

/// A loss counts double, so offers go on only while most of them win. The first few may lose because the reader's
/// cache has yet to fill.
const LOSS: u8 = 2;
const STRIKES_MAX: u8 = 4 * LOSS;
/// How many messages go through the pool after a trial. Each one that fails at once doubles them.
const PAUSE_MIN: u16 = 4;
const PAUSE_MAX: u16 = 4096;
/// After this many wins one message goes through the pool, for the reader to time that again.
const WINS_PER_CHECK: u8 = 128;

#[derive(Clone, Copy)]
pub(super) struct Trial {
    pause: u16,
    next_pause: u16,
    strikes: u8,
    wins: u8,
}

impl Default for Trial {
    fn default() -> Self {
        Trial { pause: PAUSE_MIN, next_pause: 2 * PAUSE_MIN, strikes: 0, wins: 0 }
    }
}

impl Trial {
    /// Asked once for each message.
    pub(super) fn wants_offer(&mut self) -> bool {
        let pause = self.pause;
        self.pause = pause.saturating_sub(1);
        pause == 0
    }

    pub(super) fn note(&mut self, won: bool) {
        self.strikes = if won { self.strikes.saturating_sub(1) } else { self.strikes + LOSS };
        self.wins += u8::from(won);
        if self.strikes >= STRIKES_MAX {
            let next_pause = PAUSE_MAX.min(2 * self.next_pause);
            *self = Trial { pause: self.next_pause, next_pause, strikes: 0, wins: 0 };
        } else if self.wins == WINS_PER_CHECK {
            *self = Trial { pause: 1, strikes: self.strikes, ..Trial::default() };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of messages that are offered, if those with these numbers would win.
    fn offered(trial: &mut Trial, wins: impl Fn(u32) -> bool) -> f64 {
        const MESSAGES: u32 = 100_000;
        let offers =
            (0..MESSAGES).filter(|&number| trial.wants_offer() && (trial.note(wins(number)), true).1);
        offers.count() as f64 / f64::from(MESSAGES)
    }

    #[test]
    fn offers_go_on_only_while_most_win() {
        let mut trial = Trial::default();
        assert!(offered(&mut trial, |_| false) < 0.002);
        assert!(offered(&mut trial, |number| number % 10 != 0) > 0.94);
        assert!(offered(&mut trial, |number| number % 2 == 0) < 0.01);
    }
}
