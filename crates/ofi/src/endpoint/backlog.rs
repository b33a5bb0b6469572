//! The thread that sends queued injects when the program does not call again, and at its exit.
//!
//! An inject's caller takes it for sent, and may go on to compute, or to wait outside the library for the
//! very peer that lacks it. The thread runs only while injects are queued, and leaves a polled endpoint alone.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use ripstop_runtime::{AtExit, Birth, Global, at_exit, exit_began, spawn, with_stack};

use crate::endpoint::{Core, State};

/// The pause after a round in which something left. It doubles with each in which nothing did.
const PAUSE_MIN: Duration = Duration::from_micros(50);
const PAUSE_MAX: Duration = Duration::from_millis(8);
/// The pause before the first round, by which time most programs have sent the injects themselves.
const PAUSE_FIRST: Duration = Duration::from_millis(1);
/// With nothing to do for this long, the thread ends.
const IDLE_MAX: Duration = Duration::from_secs(1);
/// How long a round waits for a call that is under way.
const CALL_PATIENCE: Duration = Duration::from_millis(10);
/// `exit` gives up after this many pauses in which the thread reached no endpoint. It may have been called
/// from a signal handler that interrupted a call, or the allocator.
const EXIT_ATTEMPTS: u32 = 2000;
const EXIT_PAUSE: Duration = Duration::from_millis(1);

static REGISTRY: Global<Option<Registry>> = Global::new(None);

struct Registry {
    birth: Birth,
    arrivals: Vec<Weak<Core>>,
    thread: Option<Thread>,
    signals: Arc<Signals>,
}

/// Between the thread and the exit handler, which can take no lock.
#[derive(Default)]
struct Signals {
    has_work: AtomicBool,
    exiting: AtomicBool,
    visits: AtomicU64,
}

struct Entry {
    core: Weak<Core>,
    /// Once the process is exiting: the least that the endpoint has owed.
    debt: Option<u64>,
    /// When something last left.
    moved: Instant,
}

#[derive(PartialEq, Eq)]
enum Visit {
    Moved,
    Still,
    Done,
}

/// Called under the endpoint's lock, after a post that left injects queued.
#[cold]
pub(crate) fn note(core: &Arc<Core>, state: &mut State) {
    state.polled = true;
    if !state.has_backlog {
        with_stack(|| enlist(core, state));
    }
}

fn enlist(core: &Arc<Core>, state: &mut State) {
    let mut registry = REGISTRY.lock();
    registry.take_if(|it| it.birth.is_inherited());
    let registry = registry.get_or_insert_with(|| {
        let signals = Arc::<Signals>::default();
        at_exit(Arc::downgrade(&signals) as _);
        Registry { birth: Birth::here(), arrivals: Vec::new(), thread: None, signals }
    });
    if registry.thread.is_none() {
        let signals = registry.signals.clone();
        match spawn("ripstop-inject", move || run(&signals)) {
            Ok(handle) => registry.thread = Some(handle.thread().clone()),
            Err(error) => return log::warn!("queued injects will leave only within calls: {error}"),
        }
    }
    state.has_backlog = true;
    registry.arrivals.push(Arc::downgrade(core));
    if !registry.signals.has_work.swap(true, SeqCst) {
        registry.thread.iter().for_each(Thread::unpark);
    }
}

fn run(signals: &Signals) {
    let (mut entries, mut pause, mut idle) = (Vec::new(), PAUSE_FIRST, false);
    loop {
        if let Some(registry) = &mut *REGISTRY.lock() {
            entries.extend(registry.arrivals.drain(..).map(|core| Entry {
                core,
                debt: None,
                moved: Instant::now(),
            }));
            signals.has_work.store(!entries.is_empty(), SeqCst);
            if idle && entries.is_empty() {
                registry.thread = None;
                return;
            }
        }
        idle = entries.is_empty();
        if idle {
            pause = PAUSE_FIRST;
            thread::park_timeout(IDLE_MAX);
            continue;
        }
        thread::sleep(pause);
        pause = PAUSE_MAX.min(2 * pause);
        entries.retain_mut(|Entry { core, debt, moved }| {
            let Some(core) = core.upgrade() else { return false };
            let exiting = signals.exiting.load(SeqCst);
            let visit = core.borrow_until(Instant::now() + CALL_PATIENCE, |state| match state {
                Some(state) if exiting => finish(state, debt, moved),
                Some(state) => advance(state, moved),
                None => Visit::Done,
            });
            signals.visits.fetch_add(visit.is_some().into(), SeqCst);
            if visit == Some(Visit::Moved) {
                pause = PAUSE_MIN;
            }
            visit != Some(Visit::Done)
        });
    }
}

fn advance(state: &mut State, last_moved: &mut Instant) -> Visit {
    let unattended = !std::mem::take(&mut state.polled);
    let moved = unattended && state.runtime.progress_for_program();
    if moved || !unattended {
        *last_moved = Instant::now();
    }
    state.has_backlog = state.runtime.has_queued_injects();
    match (state.has_backlog, moved) {
        (false, _) => Visit::Done,
        (true, true) => Visit::Moved,
        (true, false) => Visit::Still,
    }
}

/// The program has ended, so the endpoint has nothing left to do but deliver.
fn finish(state: &mut State, least: &mut Option<u64>, since: &mut Instant) -> Visit {
    if least.is_none() {
        state.runtime.wind_down();
    }
    let (moved, debt) = (state.runtime.progress_fully(), state.runtime.debt());
    if debt < *least.get_or_insert(debt) {
        (*least, *since) = (Some(debt), Instant::now());
    }
    if debt == 0 || (!moved && state.runtime.gives_up(exit_began().max(*since))) {
        return Visit::Done;
    }
    if moved { Visit::Moved } else { Visit::Still }
}

impl AtExit for Signals {
    /// The program's own handlers may still use its endpoints.
    fn at_exit(&self) {}

    fn empty_queues(&self) {
        self.exiting.store(true, SeqCst);
        let (mut seen, mut attempts) = (0, 0);
        while self.has_work.load(SeqCst) && attempts < EXIT_ATTEMPTS {
            thread::sleep(EXIT_PAUSE);
            let visits = self.visits.load(SeqCst);
            attempts = if visits == std::mem::replace(&mut seen, visits) { attempts + 1 } else { 0 };
        }
    }
}
