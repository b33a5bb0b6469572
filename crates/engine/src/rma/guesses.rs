//! Cutting off a stranger that tries one region key after another.

use crate::completion::Reporter;
use crate::engine::{Engine, Violation};
use crate::peer::link::LinkId;
use crate::rma::regions::Exposed;

/// How many different keys in a row may be wrong. Those of regions that have lately closed do not count.
const GUESSES_MAX: usize = 64;

/// What a link ends with then.
pub const GUESSING: Violation = Violation("one wrong region key after another");

impl<R: Reporter> Engine<R> {
    /// Anybody could be at the other end of this link, so its wrong keys are counted.
    pub fn distrust(&mut self, id: LinkId) {
        self.links[id].guesses.get_or_insert_default();
    }

    /// Finds a region that a peer has named and that is not cached.
    #[cold]
    pub(super) fn look_up(&mut self, id: LinkId, key: u64) -> Result<Option<Exposed>, Violation> {
        let found = self.regions.fetch(key);
        match &mut self.links[id].guesses {
            Some(guesses) if found.is_some() => guesses.clear(),
            Some(guesses) if !guesses.contains(&key) && !self.regions.table.was_closed(key) => {
                guesses.push(key);
                if guesses.len() >= GUESSES_MAX {
                    return Err(GUESSING);
                }
            }
            _ => {}
        }
        Ok(found)
    }
}
