//! Counting a server's calls.
//!
//! Each endpoint's future writes a table of its own, so threads share no cache line and need no atomic addition.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ripstop_runtime::lock;
use serde::{Deserialize, Serialize};

/// How a call ended at its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ending {
    /// Its handler returned a reply, which may be an `Err` of the method's own.
    Answered,
    /// Its handler or a middleware panicked, or its reply was too large.
    Failed,
    /// A middleware refused it, its method or arguments were wrong, or the server was shutting down.
    Refused,
    /// Its deadline passed, while it waited or ran.
    Expired,
    /// Its client dropped it, closed or died.
    Cancelled,
}

/// What has become of the calls that came to a server.
///
/// `received` is the sum of the others. They are read one after another, so on a busy server that holds only roughly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Calls that have come.
    pub received: u64,
    /// Those that are waiting to start now.
    pub waiting: u64,
    /// Those that are in a handler or a middleware now.
    pub running: u64,
    /// See [`Ending::Answered`].
    pub answered: u64,
    /// See [`Ending::Failed`].
    pub failed: u64,
    /// See [`Ending::Refused`].
    pub refused: u64,
    /// See [`Ending::Expired`].
    pub expired: u64,
    /// See [`Ending::Cancelled`]. Dropping the future of `serve` cancels its calls too.
    pub cancelled: u64,
    /// Those that found the queue full. Their clients ask again, which counts as another call.
    pub deferred: u64,
}

/// Where a call is. It counts in one stage at a time.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Waiting,
    Running,
    Deferred,
    Ended(Ending),
}

impl Stage {
    const COUNT: usize = 8;

    #[inline]
    fn index(self) -> usize {
        match self {
            Stage::Waiting => 0,
            Stage::Running => 1,
            Stage::Deferred => 2,
            Stage::Ended(ending) => 3 + ending as usize,
        }
    }
}

/// One method's calls on one endpoint. Calls of unknown methods have a row with no name.
#[derive(Default)]
#[repr(align(64))]
struct Row {
    name: Option<&'static str>,
    received: AtomicU64,
    stages: [AtomicU64; Stage::COUNT],
}

impl Row {
    fn add_to(&self, sum: &mut Counters) {
        let count = |stage: Stage| self.stages[stage.index()].load(Relaxed);
        sum.received += self.received.load(Relaxed);
        sum.waiting += count(Stage::Waiting);
        sum.running += count(Stage::Running);
        sum.deferred += count(Stage::Deferred);
        sum.answered += count(Stage::Ended(Ending::Answered));
        sum.failed += count(Stage::Ended(Ending::Failed));
        sum.refused += count(Stage::Ended(Ending::Refused));
        sum.expired += count(Stage::Ended(Ending::Expired));
        sum.cancelled += count(Stage::Ended(Ending::Cancelled));
    }
}

type ByMethod = BTreeMap<Option<&'static str>, Counters>;

/// The counters of a server and its clones.
#[derive(Default)]
pub(super) struct Totals {
    tables: Vec<Arc<[Row]>>,
    /// Of the endpoints that it serves no longer.
    past: ByMethod,
}

impl Totals {
    pub fn by_method(&self) -> ByMethod {
        let mut sums = self.past.clone();
        self.rows().for_each(|row| row.add_to(sums.entry(row.name).or_default()));
        sums
    }

    pub fn sum(&self) -> Counters {
        let add = |a: Counters, b: Counters| Counters {
            received: a.received + b.received,
            waiting: a.waiting + b.waiting,
            running: a.running + b.running,
            answered: a.answered + b.answered,
            failed: a.failed + b.failed,
            refused: a.refused + b.refused,
            expired: a.expired + b.expired,
            cancelled: a.cancelled + b.cancelled,
            deferred: a.deferred + b.deferred,
        };
        self.by_method().into_values().fold(Counters::default(), add)
    }

    fn rows(&self) -> impl Iterator<Item = &Row> {
        self.tables.iter().flat_map(|table| table.iter())
    }
}

/// The writer of one endpoint's table.
pub(super) struct Tally {
    rows: Arc<[Row]>,
    totals: Arc<Mutex<Totals>>,
}

impl Tally {
    /// It has a row for each method, and then one for unknown ones.
    pub fn new(totals: &Arc<Mutex<Totals>>, methods: impl Iterator<Item = &'static str>) -> Tally {
        let rows: Arc<[Row]> =
            methods.map(Some).chain([None]).map(|name| Row { name, ..Row::default() }).collect();
        lock(totals).tables.push(rows.clone());
        Tally { rows, totals: totals.clone() }
    }

    /// A call has come, and waits.
    #[inline]
    pub fn receive(&mut self, method: usize) {
        let row = &self.rows[method];
        add(&row.received, 1);
        add(&row.stages[Stage::Waiting.index()], 1);
    }

    #[inline]
    pub fn shift(&mut self, method: usize, from: Stage, to: Stage) {
        let stages = &self.rows[method].stages;
        add(&stages[from.index()], -1);
        add(&stages[to.index()], 1);
    }

    /// A call ends without having started.
    pub fn skip(&mut self, method: usize, ending: Ending) {
        self.shift(method, Stage::Waiting, Stage::Ended(ending));
    }
}

#[inline]
fn add(count: &AtomicU64, change: i64) {
    count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
}

impl Drop for Tally {
    fn drop(&mut self) {
        let mut totals = lock(&self.totals);
        totals.tables.retain(|table| !Arc::ptr_eq(table, &self.rows));
        for row in self.rows.iter() {
            let sum = totals.past.entry(row.name).or_default();
            row.add_to(sum);
            sum.cancelled += std::mem::take(&mut sum.waiting) + std::mem::take(&mut sum.running);
        }
    }
}
