//! What an endpoint's links have in common.

use std::time::Instant;

use ripstop_engine::LinkId;
use slotmap::SlotMap;

use crate::backoff::Backoffs;
use crate::config::{Config, LONG_SILENCE};
use crate::driver::{Driver, PathId};
use crate::foreign::Sharing;
use crate::gaps::Gaps;
use crate::spares::Spares;

pub(crate) struct Common {
    pub config: Config,
    /// Each path's link. One that is still being accepted has none.
    pub owners: SlotMap<PathId, Option<LinkId>>,
    /// The links that wait for a time, that hold sends, and that are over but whose engine does not know yet.
    pub timed: Vec<LinkId>,
    pub holding: Vec<LinkId>,
    pub ended: Vec<LinkId>,
    /// Some link may have owed records that no path has.
    pub may_withhold: bool,
    pub gaps: Gaps,
    pub spares: Spares,
    pub sharing: Sharing,
    /// When a local link was last made.
    pub last_local: Instant,
    /// How many local dials in a row have lacked descriptors or memory, and when the next may be tried. The wait
    /// is the endpoint's, since the retries of many dials would keep the host from the work that ends a shortage.
    pub shortage: (u32, Instant),
    pub backoffs: Backoffs,
    /// How many times a link has got a path back.
    pub resumptions: u64,
    last_alarm: Option<Instant>,
}

/// What a link is given with each call.
pub(crate) struct Context<'a, D> {
    pub common: &'a mut Common,
    pub driver: &'a mut D,
}

impl Common {
    pub(crate) fn new(config: Config, now: Instant) -> Self {
        let (owners, timed, holding, ended, may_withhold, gaps, spares, sharing, backoffs, last_alarm) =
            Default::default();
        let (last_local, shortage) = (now, (0, now));
        Common {
            config,
            owners,
            timed,
            holding,
            ended,
            may_withhold,
            gaps,
            spares,
            sharing,
            last_local,
            shortage,
            backoffs,
            resumptions: 0,
            last_alarm,
        }
    }

    /// The level for a line about the network. One outage hits many links, and only the first is shown unasked.
    pub(crate) fn alarm_level(&mut self, now: Instant) -> log::Level {
        match self.last_alarm.replace(now) {
            Some(last) if now - last < LONG_SILENCE => log::Level::Warn,
            _ => log::Level::Error,
        }
    }
}

impl<D: Driver> Context<'_, D> {
    pub(crate) fn close(&mut self, path: PathId) {
        self.driver.close(path);
        self.common.owners.remove(path);
    }

    /// Returns whether anything had left.
    pub(crate) fn abort(&mut self, path: PathId) -> bool {
        self.common.owners.remove(path);
        self.driver.abort(path)
    }
}
