//! The thread that serves the peers of a program which is computing.
//!
//! It sleeps until an endpoint's [`Watchdog`] calls it, and then borrows that endpoint between two of the program's calls.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use ripstop_runtime::{Alarm, Alarms, AtExit, Birth, Global, Watchdog, ask_for_short_slices, at_exit, spawn};
use rustc_hash::FxHashMap;

use crate::call::{self, Result};
use crate::endpoint::Core;
use crate::guarded;

/// How long the thread waits for a call that began just as it came.
const CALL_PATIENCE: Duration = Duration::from_micros(200);
/// `exit` waits this often for the thread to leave an endpoint. It may have interrupted the allocator.
const EXIT_ATTEMPTS: u32 = 1000;
const EXIT_PAUSE: Duration = Duration::from_micros(100);

static REGISTRY: Global<Option<Registry>> = Global::new(None);

struct Registry {
    birth: Birth,
    alarms: Alarms,
    endpoints: FxHashMap<u64, (Weak<Core>, Arc<Watchdog>)>,
}

/// Between the thread and the exit handler, which can take no lock.
#[derive(Default)]
struct Signals {
    serving: AtomicBool,
    exiting: AtomicBool,
}

/// The thread serves an endpoint until this is dropped.
pub struct Standby(u64);

impl Standby {
    /// Gives `None` if the process can have no more threads.
    pub fn new(core: &Arc<Core>) -> Result<Option<Self>> {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let Some(alarms) = alarms()? else { return Ok(None) };
        let number = NUMBERS.fetch_add(1, SeqCst);
        core.with(|state| {
            // An alarm must find its endpoint, so the thread is kept out until this one is listed.
            let mut registry = REGISTRY.lock();
            let endpoints = &mut registry.as_mut().expect("it has given the alarms").endpoints;
            endpoints.try_reserve(1)?;
            endpoints.insert(number, (Arc::downgrade(core), state.runtime.watch_over(&alarms, number)?));
            Ok(Some(Standby(number)))
        })
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        let own = registry.as_mut().filter(|it| !it.birth.is_inherited());
        if let Some((_, watchdog)) = own.and_then(|it| it.endpoints.remove(&self.0)) {
            watchdog.retire();
        }
    }
}

/// Starts the thread if this process has none.
fn alarms() -> io::Result<Option<Alarms>> {
    let mut registry = REGISTRY.lock();
    std::mem::forget(registry.take_if(|it| it.birth.is_inherited()));
    if registry.is_none() {
        let (alarms, signals) = (Alarms::new()?, Arc::<Signals>::default());
        at_exit(Arc::downgrade(&signals) as _);
        let own = alarms.clone();
        if let Err(error) = spawn("ripstop-standby", move || run(&own, &signals)) {
            log::warn!("peers will be served only within calls: {error}");
            return Ok(None);
        }
        *registry = Some(Registry { birth: Birth::here(), alarms, endpoints: FxHashMap::default() });
    }
    Ok(registry.as_ref().map(|it| it.alarms.clone()))
}

fn run(alarms: &Alarms, signals: &Signals) {
    ask_for_short_slices();
    guarded::prepare_to_borrow();
    let mut tokens = Vec::new();
    loop {
        for alarm in alarms.wait(&mut tokens) {
            signals.serving.store(true, SeqCst);
            if signals.exiting.load(SeqCst) {
                return signals.serving.store(false, SeqCst);
            }
            answer(alarm, signals);
            signals.serving.store(false, SeqCst);
        }
    }
}

fn answer(alarm: Alarm, signals: &Signals) {
    let due = with_entry(alarm, |core, watchdog| watchdog.acknowledge(alarm).then(|| core.upgrade())?);
    let Some(core) = due.flatten() else { return };
    let serve = || {
        let wants_in = || core.guard().is_wanted() || signals.exiting.load(SeqCst);
        core.use_until(Instant::now() + CALL_PATIENCE, |state| state.map(|it| it.runtime.serve(wants_in)))
    };
    // An endpoint that panics has failed, and tells the program so at its next call.
    if core.guard().seems_in_use() || (call::quick_or(None, serve).is_none() && !core.guard().has_failed()) {
        with_entry(alarm, |_, watchdog| watchdog.retry());
    }
}

/// Gives `None` if the endpoint has closed.
fn with_entry<T>(alarm: Alarm, work: impl FnOnce(&Weak<Core>, &Watchdog) -> T) -> Option<T> {
    let registry = REGISTRY.lock();
    let (core, watchdog) = registry.as_ref()?.endpoints.get(&alarm.endpoint())?;
    Some(work(core, watchdog))
}

impl AtExit for Signals {
    /// Buffers and regions may have been on the stack of `main`, which exit handlers now use.
    fn at_exit(&self) {
        self.exiting.store(true, SeqCst);
        for _ in (0..EXIT_ATTEMPTS).take_while(|_| self.serving.load(SeqCst)) {
            thread::sleep(EXIT_PAUSE);
        }
    }
}
