//! A counter's values, which operations can hold on to without keeping the counter open.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use ripstop_runtime::Waiter;

use crate::triggers::Alarm;

pub const SUCCESSES: usize = 0;
pub const ERRORS: usize = 1;

const NEVER: u64 = u64::MAX;

pub struct Tally {
    values: [AtomicU64; 2],
    /// The number of errors that the program has read or set, or that a wait has reported.
    known_errors: AtomicU64,
    /// How many error entries the program has read in this domain, now and when an error was last counted.
    error_entries: Arc<AtomicU64>,
    error_entries_then: AtomicU64,
    /// Makes up for what setting has taken from the values.
    offset: AtomicU64,
    /// It has rung its alarm, and its work has not been looked at since.
    has_rung: AtomicBool,
    /// No work that waits on the counter is due before its values add up to this.
    threshold: AtomicU64,
    alarm: OnceLock<Arc<Alarm>>,
    waiter: Option<Arc<Waiter>>,
}

impl Tally {
    pub fn new(waiter: Option<Arc<Waiter>>, error_entries: Arc<AtomicU64>) -> Arc<Self> {
        Arc::new(Tally {
            values: Default::default(),
            known_errors: 0.into(),
            error_entries,
            error_entries_then: 0.into(),
            offset: 0.into(),
            has_rung: false.into(),
            threshold: NEVER.into(),
            alarm: OnceLock::new(),
            waiter,
        })
    }

    #[inline]
    pub fn get(&self, which: usize) -> u64 {
        self.values[which].load(SeqCst)
    }

    /// Reads a value for the program, which then knows of those errors.
    #[inline]
    pub fn report(&self, which: usize) -> u64 {
        let value = self.get(which);
        // Programs poll this, so it writes only when there is news.
        if which == ERRORS && self.known_errors.load(SeqCst) != value {
            self.known_errors.store(value, SeqCst);
        }
        value
    }

    /// The number of errors that the program can know of. It may have learnt of the last from a queue.
    pub fn known_errors(&self) -> u64 {
        let errors = self.get(ERRORS);
        let has_read_entry = self.error_entries.load(SeqCst) != self.error_entries_then.load(SeqCst);
        if has_read_entry { errors } else { self.known_errors.load(SeqCst) }
    }

    /// Differs from any earlier one if the counter has changed, even back to an old value.
    pub fn version(&self) -> u64 {
        self.get(SUCCESSES).wrapping_add(self.get(ERRORS)).wrapping_add(self.offset.load(SeqCst))
    }

    /// What the queue of work knows it by.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// For an endpoint, which wakes the sleepers itself.
    #[inline]
    pub fn count(&self, success: bool) {
        if !success {
            self.error_entries_then.store(self.error_entries.load(SeqCst), SeqCst);
        }
        self.values[if success { SUCCESSES } else { ERRORS }].fetch_add(1, SeqCst);
        self.changed();
    }

    pub fn add(&self, which: usize, amount: u64) {
        self.values[which].fetch_add(amount, SeqCst);
        if which == ERRORS {
            self.known_errors.fetch_add(amount, SeqCst);
        }
        self.changed();
        self.wake();
    }

    pub fn set(&self, which: usize, value: u64) {
        let old = self.values[which].swap(value, SeqCst);
        if which == ERRORS {
            self.known_errors.store(value, SeqCst);
        }
        self.offset.fetch_add(old.saturating_sub(value).wrapping_add((old > value).into()), SeqCst);
        self.changed();
        self.wake();
    }

    pub fn wake(&self) {
        self.waiter.iter().for_each(|waiter| waiter.wake());
    }

    #[inline]
    fn changed(&self) {
        let threshold = self.threshold.load(SeqCst);
        if threshold != NEVER {
            self.ring_at(threshold);
        }
    }

    #[cold]
    fn ring_at(&self, threshold: u64) {
        if self.get(SUCCESSES).saturating_add(self.get(ERRORS)) >= threshold
            && !self.has_rung.swap(true, SeqCst)
        {
            self.alarm.get().into_iter().for_each(|alarm| alarm.ring(self.id()));
        }
    }

    /// Has the next change that reaches this threshold ring `alarm`. The caller must then look at the values itself.
    pub fn watch(&self, alarm: &Arc<Alarm>, threshold: Option<u64>) {
        self.alarm.get_or_init(|| alarm.clone());
        self.threshold.store(threshold.map_or(NEVER, |it| it.min(NEVER - 1)), SeqCst);
        self.has_rung.store(false, SeqCst);
    }
}
