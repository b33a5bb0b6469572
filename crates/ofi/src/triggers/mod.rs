//! Work that waits for a counter to reach a threshold.
//!
//! A counter changes under an endpoint's lock, where nothing can be posted. So the change only rings an alarm, and the
//! work is started by the next call on a counter, or else by a thread that the domain gets with its first work.

mod action;
pub mod deferred;
mod queue;
pub mod tables;
mod transfer;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use ripstop_abi::*;
use ripstop_engine::limits::TRANSMITS_MAX;
use ripstop_runtime::{Birth, lock, spawn};

use self::action::Action;
use self::queue::{Queue, Work};
use crate::call::{self, Error, Result, complain};
use crate::completion::tally::Tally;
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
    /// The counters that have reached a threshold, and whether there are any.
    rung: Mutex<Vec<usize>>,
    is_due: AtomicBool,
    stop: AtomicBool,
    thread: OnceLock<Thread>,
}

struct Condition<'a> {
    counter: &'a Counter,
    threshold: u64,
    counts_errors: bool,
}

impl Alarm {
    /// For the counter with this [`Tally::id`].
    pub fn ring(&self, counter: usize) {
        lock(&self.rung).push(counter);
        if !self.is_due.swap(true, SeqCst) {
            self.wake();
        }
    }

    fn take_rung(&self) -> Vec<usize> {
        if self.is_due.swap(false, SeqCst) { std::mem::take(&mut lock(&self.rung)) } else { Vec::new() }
    }

    fn wake(&self) {
        self.thread.get().into_iter().for_each(Thread::unpark);
    }
}

impl Running {
    fn start() -> Result<Self> {
        let alarm = Arc::<Alarm>::default();
        let queue = Arc::new(Mutex::new(Queue::new(alarm.clone())));
        let (own_alarm, own_queue) = (alarm.clone(), queue.clone());
        let thread = spawn("ripstop-trigger", move || {
            while !own_alarm.stop.load(SeqCst) {
                match call::or(false, || lock(&own_queue).fire()) {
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
        if queue.fire() {
            self.alarm.wake();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.alarm.stop.store(true, SeqCst);
        self.alarm.wake();
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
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

    fn add(&self, condition: Condition<'_>, work: Work) -> Result {
        if self.running.get().is_none() {
            let _alone = lock(&self.starting);
            if self.running.get().is_none() {
                let _ = self.running.set(Running::start()?);
            }
        }
        let inherited = || complain(FI_EOPBADSTATE, "a forked child needs a domain of its own for triggers");
        let (running, mut queue) = self.lock().ok_or_else(inherited)?;
        if queue.len() >= TRANSMITS_MAX {
            return Err(complain(
                FI_EAGAIN,
                format_args!("{TRANSMITS_MAX} operations wait for triggers already"),
            ));
        } else if !heap::has_reserve() {
            return Err(Error(FI_ENOMEM));
        }
        if queue.add(condition, work) {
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

    /// Takes the work that `choose` lists out of the queue, with no ending.
    fn take(&self, choose: impl FnOnce(&Queue) -> Vec<u64>) -> Vec<Work> {
        let Some((_, mut queue)) = self.lock() else { return Vec::new() };
        choose(&queue).into_iter().filter_map(|number| queue.remove(number)).collect()
    }

    /// The same, for the work that waits for a counter, or for any, and that is chosen.
    fn discard(&self, counter: Option<&Tally>, is_chosen: impl Fn(&Work) -> bool) {
        self.take(|queue| {
            queue.list(counter).into_iter().filter(|it| is_chosen(it.1)).map(|it| it.0).collect()
        });
    }

    /// `fi_cancel`. Returns whether such an operation was waiting.
    pub fn cancel(&self, core: &Arc<Core>, context: Opaque) -> bool {
        let is_it = |work: &Work| {
            work.action
                .as_transfer()
                .is_some_and(|it| Arc::ptr_eq(&it.core, core) && it.transfer.context == context)
        };
        let taken = self
            .take(|queue| Vec::from_iter(queue.named(context.addr()).find(|it| is_it(it.1)).map(|it| it.0)));
        taken.iter().filter_map(|work| work.action.as_transfer()).for_each(|waiting| waiting.cancel());
        !taken.is_empty()
    }

    /// It is closing, which discards its operations.
    pub fn forget_endpoint(&self, endpoint: &Object<Endpoint>) {
        self.discard(None, |work| work.action.as_transfer().is_some_and(|it| it.is_for(endpoint)));
    }

    /// It is closing, which it cannot while a transfer would then wait for ever.
    pub fn forget_counter(&self, counter: &Tally) -> Result {
        self.settle();
        let holds_up =
            |queue: &Queue| queue.list(Some(counter)).iter().any(|it| it.1.action.as_transfer().is_some());
        if self.lock().is_some_and(|(_, queue)| holds_up(&queue)) {
            return Err(complain(FI_EBUSY, "operations are waiting for the counter to trigger them"));
        }
        self.discard(Some(counter), |_| true);
        Ok(())
    }
}
