//! The order in which the endpoints of one queue or counter are polled. Busy ones take turns to go first,
//! and idle ones are parked, so that a poll costs the same however many of those there are.

use std::sync::Arc;

use ripstop_abi::FI_EOTHER;
use ripstop_runtime::{Parking, Waiter};
use rustc_hash::FxHashMap;

use crate::call::{self, Error, Result};
use crate::endpoint::{Core, State};

/// This many are polled however idle they are, since a parked endpoint is slower to take its next message.
const NEVER_PARKED: usize = 8;
/// So many empty polls in a row cost about as much as parking an endpoint and taking it back.
const IDLE_POLLS: u32 = 1024;
/// Arming an endpoint for a sleep, and the look at its sockets that follows, cost about this many.
const POLLS_PER_SLEEP: u32 = 32;

/// What came of polling one endpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Polled {
    /// Nothing happened, and it has nothing to be read.
    Idle,
    /// Neither of those, though nothing was read from it.
    Busy,
    /// It has had its turn, so the next poll starts behind it.
    Served,
    /// The next poll must start with it.
    Owed,
}

impl Polled {
    #[inline(always)]
    pub fn busy_if(moved: bool) -> Self {
        if moved { Polled::Busy } else { Polled::Idle }
    }
}

#[derive(Default)]
pub struct Rotation {
    active: Vec<Active>,
    /// The index in `active` at which the next poll starts. Past the end means 0.
    next: usize,
    /// By [`token`].
    parked: FxHashMap<u64, Arc<Core>>,
    /// Made when it is first needed.
    parking: Option<Parking>,
    /// Kept to spare an allocation.
    tokens: Vec<u64>,
    /// At this many endpoints, the closed ones are looked for.
    sweep_at: usize,
}

struct Active {
    core: Arc<Core>,
    idle_polls: u32,
}

fn token(core: &Arc<Core>) -> u64 {
    Arc::as_ptr(core).addr() as u64
}

/// A panic fails that endpoint alone, and not the rotation, whose lock it would otherwise unwind through.
#[inline(always)]
pub fn isolated(core: &Core, work: impl FnOnce(&mut State)) -> Result {
    call::quick_or(
        Err(Error(FI_EOTHER)),
        #[inline(always)]
        || core.if_open(work),
    )
}

impl Rotation {
    fn len(&self) -> usize {
        self.active.len() + self.parked.len()
    }

    /// Whether this is its one endpoint.
    pub fn has_only(&self, core: &Arc<Core>) -> bool {
        self.len() == 1 && self.has(core)
    }

    pub fn cores(&self) -> Vec<Arc<Core>> {
        self.active.iter().map(|it| &it.core).chain(self.parked.values()).cloned().collect()
    }

    fn has(&self, core: &Arc<Core>) -> bool {
        self.parked.contains_key(&token(core)) || self.active.iter().any(|it| Arc::ptr_eq(&it.core, core))
    }

    /// Does nothing for an endpoint that it has already.
    pub fn add(&mut self, core: &Arc<Core>) -> Result {
        if self.has(core) {
            return Ok(());
        }
        if self.len() >= self.sweep_at {
            // An endpoint does not know of a counter that has outlived the regions it served.
            self.active.retain(|it| !it.core.is_closed());
            self.parked.retain(|_, core| !core.is_closed());
            self.sweep_at = 2 * self.len();
        }
        // With room for all, so that unparking needs no memory.
        self.active.try_reserve(self.parked.len() + 1)?;
        self.active.push(Active { core: core.clone(), idle_polls: IDLE_POLLS });
        Ok(())
    }

    pub fn remove(&mut self, core: &Arc<Core>) {
        self.parked.remove(&token(core));
        if let Some(index) = self.active.iter().position(|it| Arc::ptr_eq(&it.core, core)) {
            self.active.remove(index);
            self.next -= usize::from(index < self.next);
        }
    }

    /// Calls `work` for each open endpoint that may have news, in turn. One that has failed gives the error,
    /// once the rest are done. `is_idle` says whether an endpoint has nothing to be read.
    #[inline(always)]
    pub fn poll(
        &mut self,
        waiter: &Option<Arc<Waiter>>,
        mut work: impl FnMut(&mut State) -> Polled,
        is_idle: impl Fn(&mut State) -> bool,
    ) -> Result {
        if let Some(parking) = self.parking.as_mut().filter(|_| !self.parked.is_empty()) {
            parking.news(&mut self.tokens);
            if !self.tokens.is_empty() {
                self.unpark();
            }
        }
        let (count, mut outcome) = (self.active.len(), Ok(()));
        let mut index = self.next;
        for _ in 0..count {
            index = if index < count { index } else { 0 };
            let (active, mut polled) = (&mut self.active[index], Polled::Idle);
            let healthy = isolated(
                &active.core,
                #[inline(always)]
                |state| polled = work(state),
            );
            outcome = outcome.and(healthy);
            active.idle_polls = if polled == Polled::Idle { active.idle_polls.saturating_add(1) } else { 0 };
            match polled {
                Polled::Served => self.next = index + 1,
                Polled::Owed => self.next = index,
                Polled::Idle | Polled::Busy => {}
            }
            index += 1;
        }
        if count > NEVER_PARKED {
            self.park(waiter, &is_idle);
        }
        outcome
    }

    /// Before a sleep: calls `arm` for each open endpoint that is not armed by being parked.
    pub fn arm(&mut self, mut arm: impl FnMut(&mut State)) -> Result {
        if let Some(parking) = &mut self.parking {
            parking.news_before_sleep(&mut self.tokens);
            self.unpark();
        }
        let outcomes = self.active.iter_mut().map(|active| {
            active.idle_polls = active.idle_polls.saturating_add(POLLS_PER_SLEEP);
            isolated(&active.core, &mut arm)
        });
        outcomes.fold(Ok(()), Result::and)
    }

    /// Takes back the endpoints that `tokens` names.
    #[inline(never)]
    fn unpark(&mut self) {
        let Some(parking) = &self.parking else { return };
        for core in self.tokens.iter().filter_map(|token| self.parked.remove(token)) {
            core.visit(|state| parking.unpark(&state.runtime));
            self.active.push(Active { core, idle_polls: 0 });
        }
    }

    /// Parks those that have been idle for long. With no descriptor or memory for that, they are just polled.
    #[inline(never)]
    fn park(&mut self, waiter: &Option<Arc<Waiter>>, is_idle: &dyn Fn(&mut State) -> bool) {
        let (mut spare, mut kept, next) = (self.active.len() - NEVER_PARKED, 0, self.next);
        let mut index = 0;
        self.active.retain_mut(|active| {
            let mut parked = false;
            if spare > 0 && active.idle_polls >= IDLE_POLLS {
                active.idle_polls = 0;
                self.parking = self.parking.take().or_else(|| Parking::new(waiter.clone()).ok());
                if let (Some(parking), Ok(())) = (&self.parking, self.parked.try_reserve(1)) {
                    let _ = isolated(&active.core, |state| {
                        parked = is_idle(state) && parking.park(&mut state.runtime, token(&active.core));
                    });
                }
            }
            if parked {
                self.parked.insert(token(&active.core), active.core.clone());
                spare -= 1;
            }
            kept += usize::from(!parked && index < next);
            index += 1;
            !parked
        });
        self.next = kept;
    }
}
