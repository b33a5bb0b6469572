//! Giving up the core when polling finds nothing, so that more ranks than cores still run well.
//!
//! Idleness is the thread's, not a queue's: a program may poll an idle queue beside a busy one.

mod manner;
mod switches;

use std::cell::Cell;
use std::time::{Duration, Instant};

use ripstop_os::sys::preemptions;

use self::manner::{Action, Manner};
use self::switches::Switches;

/// Idleness is counted in empty polls of shared memory, about 10 ns each. A system call is this many.
pub(crate) const SYSTEM_CALL: u32 = 24;

/// With the core to ourselves a yield only delays the next message, so it is a rare probe.
const CALM_INTERVAL: u32 = 2048;
/// With others waiting for the core, the peer that we wait for is likely to be one of them.
const CROWDED_INTERVAL: u32 = 16;
/// The scheduler ignores yields until a thread has had its share, so each switch takes this many quick
/// ones to forget, up to a limit. A thread that forgot too soon would spin, and so put the others in debt.
const MEMORY_PER_SWITCH: u32 = 32;
const MEMORY_MAX: u32 = 4096;
const NAP: Duration = Duration::from_micros(50);

struct Pace {
    manner: Cell<Manner>,
    switches: Cell<Switches>,
    /// The polls that have found something since the thread last gave way.
    found: Cell<u32>,
    idleness: Cell<u32>,
    yielded_at: Cell<u32>,
    /// How many more quick yields to make before asking whether they ran anybody.
    crowded: Cell<u32>,
    /// The answer when it was last asked.
    preemptions: Cell<u64>,
}

thread_local! {
    static PACE: Pace = const {
        Pace {
            manner: Cell::new(Manner::NEW),
            switches: Cell::new(Switches::NEW),
            found: Cell::new(0),
            idleness: Cell::new(0),
            yielded_at: Cell::new(0),
            crowded: Cell::new(0),
            preemptions: Cell::new(0),
        }
    };
}

/// How long this thread has polled in vain.
#[inline]
pub(crate) fn idleness() -> u32 {
    PACE.with(|pace| pace.idleness.get())
}

/// Whether this thread has lately shared its core with another.
pub(crate) fn is_crowded(now: Instant) -> bool {
    PACE.with(|pace| {
        let mut switches = pace.switches.get();
        let are_frequent = switches.are_frequent(now, preemptions);
        pace.switches.set(switches);
        are_frequent || pace.crowded.get() > 0 || pace.manner.get().is_spinning()
    })
}

#[inline]
pub(crate) fn spend(cost: u32) {
    PACE.with(|pace| pace.idleness.set(pace.idleness.get().saturating_add(cost)));
}

/// Call after each round of polling, with no lock held, saying whether it found anything.
#[inline]
pub fn polled(found: bool) {
    PACE.with(|pace| {
        if found {
            pace.idleness.set(0);
            pace.yielded_at.set(0);
            pace.found.set(pace.found.get().wrapping_add(1));
            return;
        }
        let idleness = pace.idleness.get().saturating_add(1);
        pace.idleness.set(idleness);
        let interval = if pace.crowded.get() > 0 { CROWDED_INTERVAL } else { CALM_INTERVAL };
        if idleness - pace.yielded_at.get() >= interval {
            pace.give_way();
        }
    });
}

impl Pace {
    #[cold]
    fn give_way(&self) {
        let (mut manner, now) = (self.manner.get(), Instant::now());
        match manner.choose(self.found.take(), now) {
            Action::Spin => {}
            Action::Nap => std::thread::sleep(NAP),
            Action::Yield => {
                std::thread::yield_now();
                self.crowded.set(match self.crowded.get() {
                    _ if !manner.yielded(now.elapsed()) => 0,
                    // Those switches may be from long ago, so they earn only a trial.
                    0 => self.earned(MEMORY_PER_SWITCH),
                    1 => self.earned(MEMORY_MAX),
                    left => left - 1,
                });
            }
        }
        self.manner.set(manner);
        self.idleness.set(self.idleness.get().min(u32::MAX / 2));
        self.yielded_at.set(self.idleness.get());
    }

    /// The quick yields that the switches since the last call are worth. The kernel is asked, because in a
    /// virtual machine a yield that runs nobody can take as long as one that does.
    fn earned(&self, most: u32) -> u32 {
        let now = preemptions();
        let switches = now.wrapping_sub(self.preemptions.replace(now));
        switches.saturating_mul(MEMORY_PER_SWITCH.into()).min(most.into()) as u32
    }
}
