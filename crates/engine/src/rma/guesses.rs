//! Cutting off a stranger that tries one region key after another.

use crate::completion::Reporter;
use crate::engine::{Engine, Violation};
use crate::peer::link::LinkId;
use crate::rma::regions::{Exposed, Regions};

/// How many different keys in a row may be wrong. Those of regions that have lately closed do not count.
const GUESSES_MAX: usize = 64;

/// What a link ends with then.
pub const GUESSING: Violation = Violation("one wrong region key after another");

/// The wrong keys that a link's peer has tried in a row, if they are counted.
#[derive(Default)]
pub(crate) struct Guesses(Option<Vec<u64>>);

impl Guesses {
    /// Finds a region that the peer has named and that is not cached.
    #[cold]
    pub(super) fn look_up(&mut self, regions: &mut Regions, key: u64) -> Option<Exposed> {
        let found = regions.fetch(key);
        match &mut self.0 {
            Some(wrong) if found.is_some() => wrong.clear(),
            Some(wrong) if !wrong.contains(&key) && !regions.table.was_closed(key) => wrong.push(key),
            _ => {}
        }
        found
    }

    /// After an access has been denied.
    #[cold]
    pub(super) fn check(&self) -> Result<(), Violation> {
        if self.0.as_ref().is_some_and(|wrong| wrong.len() >= GUESSES_MAX) { Err(GUESSING) } else { Ok(()) }
    }
}

impl<R: Reporter> Engine<R> {
    /// Anybody could be at the other end of this link, so its wrong keys are counted.
    pub fn distrust(&mut self, id: LinkId) {
        self.links[id].guesses.0.get_or_insert_default();
    }
}
