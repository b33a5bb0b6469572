//! Whether a thread often loses its core. A program that yields by itself, as Open MPI does, never polls in vain for
//! long enough that our own yields would show that.

use std::time::{Duration, Instant};

/// How often the kernel is asked, and how many switches in that time are many.
const PERIOD: Duration = Duration::from_millis(2);
const FREQUENT: u64 = 4;
/// Ranks that copy or compute switch less for a while.
const MEMORY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) struct Switches {
    /// The last answer, and its time.
    asked: Option<(Instant, u64)>,
    frequent_until: Option<Instant>,
}

impl Switches {
    pub(super) const NEW: Switches = Switches { asked: None, frequent_until: None };

    /// `count` gives the thread's preemptions so far.
    pub(super) fn are_frequent(&mut self, now: Instant, count: impl FnOnce() -> u64) -> bool {
        if self.asked.is_none_or(|(then, _)| now - then >= PERIOD) {
            let count = count();
            if let Some((then, before)) = self.asked.replace((now, count))
                && count.saturating_sub(before) >= FREQUENT * (now - then).div_duration_f32(PERIOD) as u64
            {
                self.frequent_until = Some(now + MEMORY);
            }
        }
        self.frequent_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_goes_by_the_rate_and_forgets() {
        let (mut switches, mut now, mut count) = (Switches::NEW, Instant::now(), 1000);
        let mut after = |time, more| {
            (now, count) = (now + time, count + more);
            switches.are_frequent(now, || count)
        };
        assert!(!after(PERIOD, 0) && !after(PERIOD, 1) && !after(100 * PERIOD, 10 * FREQUENT));
        assert!(after(PERIOD, FREQUENT) && after(PERIOD, 0));
        assert!(!after(MEMORY, 0));
    }
}
