//! Work that waits for a counter to reach a threshold.
//!
//! A counter changes under an endpoint's lock, where nothing can be posted. So the change only rings an alarm, and the
//! work is started by the next call on a counter, or else by a thread that the domain gets with its first work.

mod action;
pub mod deferred;
pub mod tables;
mod transfer;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use ripstop_abi::*;
use ripstop_engine::limits::TRANSMITS_MAX;
use ripstop_runtime::{Birth, lock, spawn};
use rustc_hash::FxHashMap;

use self::action::Action;
use crate::call::{self, Error, Result, complain};
use crate::completion::tally::{ERRORS, SUCCESSES, Tally};
use crate::endpoint::{Core, Endpoint};
use crate::heap;
use crate::objects::Object;
use crate::objects::counter::Counter;

/// How often work is tried again that its endpoint had no room for.
const RETRY: Duration = Duration::from_micros(200);

/// One domain's.
#[derive(Default)]
pub struct Triggers {
    running: OnceLock<Running>,
    starting: Mutex<()>,
}

struct Running {
    alarm: Arc<Alarm>,
    /// Its lock is taken before any endpoint's, and held while work is started, which keeps that in order.
    queue: Arc<Mutex<Queue>>,
    thread: Option<JoinHandle<()>>,
    birth: Birth,
}

#[derive(Default)]
pub struct Alarm {
    is_due: AtomicBool,
    stop: AtomicBool,
    thread: OnceLock<Thread>,
}

struct Condition<'a> {
    counter: &'a Counter,
    threshold: u64,
    counts_errors: bool,
}

struct Work {
    action: Action,
    /// The address of its `fi_deferred_work`, or 0.
    request: usize,
}

#[derive(Default)]
struct Queue {
    /// By the counter's address.
    counters: FxHashMap<usize, Watched>,
    accepted: u64,
    len: usize,
}

struct Watched {
    tally: Arc<Tally>,
    /// By whether errors count, and then by threshold and age.
    work: [BTreeMap<(u64, u64), Work>; 2],
}

impl Alarm {
    pub fn ring(&self) {
        if !self.is_due.swap(true, SeqCst) {
            self.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

impl Watched {
    fn least_threshold(&self) -> Option<u64> {
        self.work.iter().filter_map(|work| Some(work.first_key_value()?.0.0)).min()
    }

    /// Starts what is due. Returns how much that was, and whether any must be tried again.
    fn fire(&mut self) -> (usize, bool) {
        let (mut started, mut is_blocked) = (0, false);
        for (work, errors) in self.work.iter_mut().zip([0, self.tally.get(ERRORS)]) {
            let value = self.tally.get(SUCCESSES).saturating_add(errors);
            while let Some(first) = work.first_entry().filter(|first| first.key().0 <= value) {
                if !first.get().action.start() {
                    is_blocked = true;
                    break;
                }
                first.remove();
                started += 1;
            }
        }
        (started, is_blocked)
    }
}

impl Queue {
    /// Returns whether any must be tried again.
    fn fire(&mut self, alarm: &Arc<Alarm>) -> bool {
        loop {
            alarm.is_due.store(false, SeqCst);
            let outcomes = self.counters.values_mut().map(Watched::fire);
            let (started, is_blocked) = outcomes.fold((0, false), |all, one| (all.0 + one.0, all.1 | one.1));
            if started == 0 {
                return is_blocked;
            }
            // What was started may have made more due.
            self.len -= started;
            self.watch(alarm);
        }
    }

    fn watch(&mut self, alarm: &Arc<Alarm>) {
        self.counters.retain(|_, watched| {
            let threshold = watched.least_threshold();
            watched.tally.watch(alarm, threshold);
            threshold.is_some()
        });
    }

    fn any(&self, is_it: impl Fn(&Tally, &Work) -> bool) -> bool {
        self.counters
            .values()
            .any(|it| it.work.iter().flat_map(BTreeMap::values).any(|work| is_it(&it.tally, work)))
    }
}

impl Running {
    fn start() -> Result<Self> {
        let (alarm, queue) = <(Arc<Alarm>, Arc<Mutex<Queue>>)>::default();
        let (own_alarm, own_queue) = (alarm.clone(), queue.clone());
        let thread = spawn("ripstop-trigger", move || {
            while !own_alarm.stop.load(SeqCst) {
                match call::or(false, || lock(&own_queue).fire(&own_alarm)) {
                    true => thread::park_timeout(RETRY),
                    false => thread::park(),
                }
            }
        })?;
        alarm.thread.get_or_init(|| thread.thread().clone());
        Ok(Running { alarm, queue, thread: Some(thread), birth: Birth::here() })
    }

    /// On the program's thread.
    fn fire(&self, queue: &mut Queue) {
        if queue.fire(&self.alarm) {
            self.alarm.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.alarm.stop.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl Triggers {
    /// A forked child has neither the thread nor any work of its own.
    fn lock(&self) -> Option<(&Running, MutexGuard<'_, Queue>)> {
        self.running
            .get()
            .filter(|it| !it.birth.is_inherited())
            .map(|running| (running, lock(&running.queue)))
    }

    fn add(&self, Condition { counter, threshold, counts_errors }: Condition<'_>, work: Work) -> Result {
        if self.running.get().is_none() {
            let _alone = lock(&self.starting);
            if self.running.get().is_none() {
                let _ = self.running.set(Running::start()?);
            }
        }
        let inherited = || complain(FI_EOPBADSTATE, "a forked child needs a domain of its own for triggers");
        let (running, mut queue) = self.lock().ok_or_else(inherited)?;
        if queue.len >= TRANSMITS_MAX {
            return Err(complain(
                FI_EAGAIN,
                format_args!("{TRANSMITS_MAX} operations wait for triggers already"),
            ));
        } else if !heap::has_reserve() {
            return Err(Error(FI_ENOMEM));
        }
        queue.counters.try_reserve(1)?;
        (queue.accepted, queue.len) = (queue.accepted + 1, queue.len + 1);
        let (key, tally) = ((threshold, queue.accepted), &counter.tally);
        let unwatched = || Watched { tally: tally.clone(), work: Default::default() };
        let watched = queue.counters.entry(Arc::as_ptr(tally).addr()).or_insert_with(unwatched);
        watched.work[usize::from(counts_errors)].insert(key, work);
        tally.watch(&running.alarm, watched.least_threshold());
        if tally.get(SUCCESSES).saturating_add(tally.get(ERRORS)) >= threshold {
            running.fire(&mut queue);
        }
        Ok(())
    }

    /// Starts any work that is due, unless another thread is doing so.
    #[inline]
    pub fn fire(&self) {
        if self.running.get().is_some_and(|running| running.alarm.is_due.load(SeqCst)) {
            self.settle();
        }
    }

    /// The same, but it waits for that thread.
    #[cold]
    pub fn settle(&self) {
        call::or((), || self.lock().into_iter().for_each(|(running, mut queue)| running.fire(&mut queue)));
    }

    /// Takes work out of the queue with no ending, and returns how much.
    fn drop_work(&self, mut is_it: impl FnMut(&Tally, &Work) -> bool) -> usize {
        let Some((running, mut queue)) = self.lock() else { return 0 };
        let mut dropped = 0;
        for Watched { tally, work } in queue.counters.values_mut() {
            dropped += work
                .iter_mut()
                .map(|work| work.extract_if(.., |_, it| is_it(tally, it)).count())
                .sum::<usize>();
        }
        queue.len -= dropped;
        queue.watch(&running.alarm);
        dropped
    }

    /// `fi_cancel`. Returns whether such an operation was waiting.
    pub fn cancel(&self, core: &Arc<Core>, context: Opaque) -> bool {
        let mut found = false;
        self.drop_work(|_, work| {
            let is_it = |it: &&action::Waiting| Arc::ptr_eq(&it.core, core) && it.transfer.context == context;
            let waiting = work.action.as_transfer().filter(is_it).filter(|_| !found);
            found |= waiting.inspect(|it| it.cancel()).is_some();
            waiting.is_some()
        });
        found
    }

    /// It is closing, which discards its operations.
    pub fn forget_endpoint(&self, endpoint: &Object<Endpoint>) {
        self.drop_work(|_, work| work.action.as_transfer().is_some_and(|it| it.is_for(endpoint)));
    }

    /// It is closing, which it cannot while a transfer would then wait for ever.
    pub fn forget_counter(&self, counter: &Tally) -> Result {
        let holds_up =
            |tally: &Tally, work: &Work| std::ptr::eq(tally, counter) && work.action.as_transfer().is_some();
        self.settle();
        if self.lock().is_some_and(|(_, queue)| queue.any(holds_up)) {
            return Err(complain(FI_EBUSY, "operations are waiting for the counter to trigger them"));
        }
        self.drop_work(|tally, _| std::ptr::eq(tally, counter));
        Ok(())
    }
}
