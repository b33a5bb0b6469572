//! Getting queued injects to their peers when the program makes no more calls.

use std::time::Instant;

use ripstop_engine::{Engine, Reporter};

use crate::Endpoint;

/// Bounds the time for which [`Endpoint::progress_fully`] keeps the program out.
const ROUNDS_MAX: usize = 64;

impl<R: Reporter> Endpoint<R> {
    /// A quick form of [`Endpoint::has_queued_injects`], which may still be true after the last has left.
    #[inline(always)]
    pub fn may_have_queued_injects(&self) -> bool {
        self.engine.queued_injects() > 0 || self.network.links.may_withhold()
    }

    /// Whether any inject has yet to leave, or waits for its link to get a path.
    pub fn has_queued_injects(&mut self) -> bool {
        self.engine.queued_injects() > 0
            || (self.network.links.may_withhold() && self.network.links.withholding() > 0)
    }

    /// Makes progress on every path for as long as anything moves, and returns whether anything did.
    pub fn progress_fully(&mut self) -> bool {
        let moves = |_: &usize| {
            self.network.hurry();
            self.progress(None) | self.transmit()
        };
        (0..ROUNDS_MAX).take_while(moves).count() > 0
    }

    /// See [`Engine::wind_down`].
    pub fn wind_down(&mut self) {
        self.network.links.pace_refusals(false);
        self.end_early(Engine::wind_down);
    }

    /// At exit: about how many injects have yet to reach a socket or a ring, whose own handlers do the rest.
    pub fn debt(&mut self) -> u64 {
        self.network.paths.relay_owed();
        (self.engine.owed_injects() + self.network.links.withholding()) as u64
    }

    /// Whether a debt that has not fallen since then has been waited for long enough, which is logged.
    pub fn gives_up(&self, since: Instant) -> bool {
        let (address, patience) = (self.address(), self.network.links.config().timeout);
        let late = since.elapsed() > patience;
        if late {
            log::error!(
                "closing {address} with data undelivered: a peer has taken nothing for {patience:?} \
                 (RIPSTOP_PEER_TIMEOUT)"
            );
        }
        late
    }

    /// Before closing: discards every other operation, and carries on until no inject is owed. Returns `false` if
    /// it gave up.
    pub(crate) fn deliver_injects(&mut self) -> bool {
        self.engine.owed_injects() == 0 || {
            self.wind_down();
            self.linger(|this| this.engine.owed_injects() as u64)
        }
    }
}
