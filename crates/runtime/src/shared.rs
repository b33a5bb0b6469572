//! An endpoint's part in a [`Pool`] of receives.

use std::sync::{Arc, Mutex};

use ripstop_engine::{Pool, Reporter};

use crate::{Endpoint, lock};

pub(crate) struct Share {
    pub pool: Arc<Mutex<Pool>>,
    report_all: bool,
}

impl<R: Reporter> Endpoint<R> {
    /// Has its messages go to the pool's receives. With `report_all`, none of those is silent.
    pub fn join_pool(&mut self, pool: Arc<Mutex<Pool>>, report_all: bool) {
        self.engine.join_pool();
        self.share = Some(Share { pool, report_all });
    }

    /// Takes the pool's receives that it has messages for, and returns whether there were any. Progress does
    /// this too.
    #[cold]
    pub fn draw(&mut self) -> bool {
        let Some(Share { pool, report_all }) = &self.share else { return false };
        let mut pool = lock(pool);
        let before = pool.waiting();
        self.engine.draw(&mut pool, *report_all);
        let drew = pool.waiting() < before;
        drop(pool);
        if self.transmit() || drew {
            self.wake_sleepers(None);
        }
        drew
    }

    /// See [`Engine::cancel_pooled`](ripstop_engine::Engine::cancel_pooled).
    pub fn cancel_pooled(&mut self, context: u64) -> bool {
        let found = self
            .share
            .as_ref()
            .is_some_and(|share| self.engine.cancel_pooled(&mut lock(&share.pool), context));
        self.network.review_streams(&mut self.engine);
        self.wake_sleepers(None);
        found
    }
}
