//! What an endpoint's links have in common.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::LinkId;
use rustc_hash::FxHashMap;
use slotmap::SlotMap;

use crate::config::{Config, LONG_SILENCE};
use crate::driver::{Driver, PathId};
use crate::foreign::Sharing;
use crate::gaps::Gaps;
use crate::spares::Spares;

/// The wait before dialling again an address that has just failed. It doubles each time.
const BACKOFF_MIN: Duration = Duration::from_millis(1);
const BACKOFF_MAX: Duration = Duration::from_millis(250);

/// How long to wait after this many failures in a row.
pub fn backoff(failures: u32) -> Duration {
    BACKOFF_MAX.min(BACKOFF_MIN * (1 << failures.saturating_sub(1).min(16)))
}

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
    /// How often each address has lately failed, and when the wait after the last ends.
    backoffs: FxHashMap<SocketAddr, (u32, Instant)>,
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
            last_alarm,
        }
    }

    pub(crate) fn back_off(&mut self, peer: SocketAddr, now: Instant) {
        let recent = |&(_, until): &(u32, Instant)| now < until + 4 * BACKOFF_MAX;
        if self.backoffs.len() == self.backoffs.capacity() {
            self.backoffs.retain(|_, backoff| recent(backoff));
        }
        let failures =
            self.backoffs.get(&peer).copied().filter(recent).map_or(1, |(failures, _)| failures + 1);
        self.backoffs.insert(peer, (failures, now + backoff(failures)));
    }

    pub(crate) fn backoff_end(&self, peer: SocketAddr) -> Option<Instant> {
        self.backoffs.get(&peer).map(|&(_, until)| until)
    }

    pub(crate) fn forgive(&mut self, peer: SocketAddr) {
        self.backoffs.remove(&peer);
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
