//! Whether a ring's next record is likely to be alone.
//!
//! Such a record is urgent, and looking for another behind it would hold it up for a cache miss. That look also takes the
//! next slot from the producer, who is about to write it. Many programs poll until they find nothing, so the poll
//! after such a record does not look either.

/// After this many polls in a row that stopped at one record, the next takes all that there are.
const LONE_POLLS_MAX: u8 = 31;
/// A skip that may have left a record waiting must be made up for by so many lone records. One may be outstanding.
const DEBT_PER_MISS: u8 = 32;

/// What the last poll did.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    FoundNothing,
    /// It stopped at one record, and the next look may be skipped.
    FoundOne,
    Skipped,
    Other,
}

pub(super) struct BatchPredictor {
    last: Last,
    /// The last poll that took all the records found several.
    backlogged: bool,
    lone_polls: u8,
    debt: u8,
}

impl Default for BatchPredictor {
    fn default() -> Self {
        BatchPredictor { last: Last::Other, backlogged: false, lone_polls: 0, debt: 2 * DEBT_PER_MISS }
    }
}

impl BatchPredictor {
    /// Whether this poll is to leave the ring alone. Two in a row never do.
    #[inline(always)]
    pub(super) fn skips(&mut self, is_allowed: impl FnOnce() -> bool) -> bool {
        let skips = self.last == Last::FoundOne && is_allowed();
        if skips {
            self.last = Last::Skipped;
        }
        skips
    }

    #[inline(always)]
    pub(super) fn found_nothing(&mut self) {
        (self.last, self.backlogged, self.lone_polls) = (Last::FoundNothing, false, 0);
    }

    #[inline(always)]
    pub(super) fn took_all(&mut self, several: bool) {
        self.backlogged = several;
    }

    /// For a poll that has found a record: it was waited for, or is the other half of an exchange.
    #[inline(always)]
    pub(super) fn is_lone(&mut self, after_post: bool) -> bool {
        let expected = self.last == Last::FoundNothing || (after_post && !self.backlogged);
        if !expected || self.lone_polls >= LONE_POLLS_MAX {
            self.debt += if self.last == Last::Skipped && !after_post { DEBT_PER_MISS } else { 0 };
            (self.last, self.lone_polls) = (Last::Other, 0);
            return false;
        }
        self.last = if self.debt <= DEBT_PER_MISS { Last::FoundOne } else { Last::Other };
        (self.lone_polls, self.debt) = (self.lone_polls + 1, self.debt.saturating_sub(1));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_post_only_the_first_record_is_lone() {
        let mut predictor = BatchPredictor::default();
        predictor.found_nothing();
        assert_eq!([(); 3].map(|()| predictor.is_lone(false)), [true, false, false]);
    }

    #[test]
    fn a_flood_during_an_exchange_is_noticed_and_remembered() {
        let mut predictor = BatchPredictor::default();
        assert_eq!((0..100).take_while(|_| predictor.is_lone(true)).count(), LONE_POLLS_MAX.into());
        predictor.took_all(true);
        assert!(!predictor.is_lone(true));
        predictor.took_all(false);
        assert!(predictor.is_lone(true));
    }

    /// How many of 1,000 rounds skip a look, if each waits for a record that has `more` behind it, and polls until there is none.
    fn skipped(predictor: &mut BatchPredictor, more: bool) -> usize {
        let round = |_: &usize| {
            predictor.found_nothing();
            assert!(predictor.is_lone(false));
            let skips = predictor.skips(|| true);
            assert!(!predictor.skips(|| true));
            assert!(!more || !predictor.is_lone(false));
            skips
        };
        (0..1000).filter(round).count()
    }

    #[test]
    fn a_look_is_skipped_only_while_records_come_alone() {
        let mut predictor = BatchPredictor::default();
        for _ in 0..2 {
            assert!(skipped(&mut predictor, false) > 900);
            assert!(skipped(&mut predictor, true) < 40);
        }
    }
}
