//! When to keep a buffer's bytes in the pool from one send of it to the next.
//!
//! A chunk that is not written stays in both cores' caches. So if a buffer is sent again with few changes, it pays to
//! put each part where it was before and to write only what differs. If it has changed, that is slower than the usual
//! way, which takes the chunks back from the reader while the link is idle.

/// The most chunks from one send of a part to the next. A longer buffer would not stay in a core's cache beside its copy.
const PERIOD_MAX: u32 = 18;
/// How many more misses than hits end a trial. All the parts of a buffer miss when it is first sent.
const MISSES_MAX: u32 = PERIOD_MAX + 8;
/// A part that has changed counts as so many misses, since that will not pass.
const CHANGED: u32 = 8;
/// The chunks that follow a trial. Each that fails doubles them.
const PAUSE_MIN: u32 = 256;
const PAUSE_MAX: u32 = 1 << 14;

#[derive(Clone, Copy)]
enum State {
    Pausing {
        left: u32,
    },
    /// For bytes from this address to be sent again.
    Watching {
        source: usize,
        left: u32,
    },
    Keeping {
        misses: u32,
    },
}

/// What became of a part that was to be kept.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Unchanged,
    Changed,
    NotInPool,
}

pub(super) struct Repeats {
    state: State,
    next_pause: u32,
}

impl Default for Repeats {
    fn default() -> Self {
        Repeats { state: State::Pausing { left: 0 }, next_pause: PAUSE_MIN }
    }
}

impl Repeats {
    /// Asked for each chunk, with the address of its bytes. If it agrees, [`Repeats::learn`] must follow.
    pub(super) fn keeps(&mut self, address: usize) -> bool {
        self.state = match self.state {
            State::Keeping { .. } => return true,
            State::Watching { source, .. } if source == address => State::Keeping { misses: 0 },
            State::Pausing { left: 0 } | State::Watching { left: 0, .. } => {
                State::Watching { source: address, left: PERIOD_MAX - 1 }
            }
            State::Pausing { left } => State::Pausing { left: left - 1 },
            State::Watching { source, left } => State::Watching { source, left: left - 1 },
        };
        matches!(self.state, State::Keeping { .. })
    }

    pub(super) fn learn(&mut self, outcome: Outcome) {
        let State::Keeping { misses } = &mut self.state else { return };
        match outcome {
            Outcome::Unchanged => {
                *misses = misses.saturating_sub(1);
                // Only a long run of hits shortens the next pause by much.
                self.next_pause = PAUSE_MIN.max(self.next_pause - 1);
            }
            Outcome::Changed => *misses += CHANGED,
            Outcome::NotInPool => *misses += 1,
        }
        if *misses > MISSES_MAX {
            self.state = State::Pausing { left: self.next_pause };
            self.next_pause = PAUSE_MAX.min(2 * self.next_pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of chunks that are kept, for a buffer of so many that is sent again and again.
    fn kept(repeats: &mut Repeats, parts: usize, outcome: Outcome) -> f64 {
        const CHUNKS: u32 = 1 << 20;
        let kept = (0..parts).cycle().take(CHUNKS as usize).filter(|&part| {
            let keeps = repeats.keeps(part << 14);
            repeats.learn(outcome);
            keeps
        });
        kept.count() as f64 / f64::from(CHUNKS)
    }

    #[test]
    fn it_keeps_a_buffer_only_while_that_stays_the_same() {
        let mut repeats = Repeats::default();
        for parts in [1, 5, PERIOD_MAX as usize] {
            assert!(kept(&mut repeats, parts, Outcome::Unchanged) > 0.98);
            assert!(kept(&mut repeats, parts, Outcome::Changed) < 0.001);
        }
    }

    #[test]
    fn it_never_tries_a_buffer_that_is_too_long() {
        assert_eq!(kept(&mut Repeats::default(), PERIOD_MAX as usize + 1, Outcome::Unchanged), 0.0);
    }
}
