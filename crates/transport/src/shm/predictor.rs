//! Whether a ring's next record is likely to be alone.
//!
//! Such a record is urgent, and looking for another behind it would hold it up for a cache miss.

/// After this many polls in a row that stopped at one record, the next takes all that there are.
const LONE_POLLS_MAX: u8 = 7;

#[derive(Default)]
pub(super) struct BatchPredictor {
    /// The ring was empty at the last look.
    caught_up: bool,
    /// The last poll that took all the records found several.
    backlogged: bool,
    lone_polls: u8,
}

impl BatchPredictor {
    #[inline(always)]
    pub(super) fn found_nothing(&mut self) {
        *self = BatchPredictor { caught_up: true, backlogged: false, lone_polls: 0 };
    }

    #[inline(always)]
    pub(super) fn took_all(&mut self, several: bool) {
        self.backlogged = several;
    }

    /// For a poll that has found a record: it was waited for, or is the other half of an exchange.
    #[inline(always)]
    pub(super) fn is_lone(&mut self, after_post: bool) -> bool {
        let expected = std::mem::take(&mut self.caught_up) || (after_post && !self.backlogged);
        self.lone_polls = if expected && self.lone_polls < LONE_POLLS_MAX { self.lone_polls + 1 } else { 0 };
        self.lone_polls > 0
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
}
