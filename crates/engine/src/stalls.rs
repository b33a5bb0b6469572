//! Which limits an engine has reached, for the log and for a person who looks in.

use crate::completion::Reporter;
use crate::engine::Engine;
use crate::limits::Limit;
use crate::peer::credit::CreditKind;
use crate::peer::link::Link;
use crate::send::post::PostError;

impl<R: Reporter> Engine<R> {
    /// Logs a limit the first time that it is reached, and returns the error for a post that it turns away.
    #[cold]
    pub fn reach(&mut self, limit: Limit) -> PostError {
        if !self.reached.contains(&limit) {
            self.reached.push(limit);
            log::error!("{limit}");
        }
        if limit == Limit::Memory { PostError::NoMemory } else { PostError::Full }
    }

    /// Logs why peers are held back. A moment of that is ordinary flow control, so the driver calls this
    /// only when it has lasted.
    pub fn log_holding_back(&mut self) {
        for limit in self.stalls() {
            if matches!(limit, Limit::ReceiveBudget | Limit::Announcements) {
                self.reach(limit);
            }
        }
    }

    /// Whether a peer waits for credit that the budget does not have.
    pub fn is_holding_back(&self) -> bool {
        !self.hungry.is_empty()
    }

    /// The limits that hold something back now, and those that have lost something for good.
    pub fn stalls(&self) -> Vec<Limit> {
        let any = |stalled: &dyn Fn(&Link) -> bool| self.links.values().any(stalled);
        let hungry = |kind| any(&|link| link.receive_credit[kind].is_hungry());
        let ever = |limit| self.reached.contains(&limit);
        [
            (Limit::Transmits, any(&|link| self.transmit_room(link) == 0)),
            (Limit::Injects, any(&|link| self.inject_room(link) < self.inject_max)),
            (Limit::Receives, self.is_full_of_receives()),
            (Limit::ReceiveBudget, hungry(CreditKind::Bytes)),
            (Limit::Announcements, hungry(CreditKind::Announcements)),
            (Limit::Departed, ever(Limit::Departed)),
            (Limit::Memory, ever(Limit::Memory)),
            (Limit::Completions, !self.reporter.has_room()),
        ]
        .into_iter()
        .filter_map(|(limit, stalled)| stalled.then_some(limit))
        .collect()
    }
}
