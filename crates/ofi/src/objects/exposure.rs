//! The regions that a domain's endpoints expose, kept once for them all, and the counters of their writes.

use std::collections::hash_map::Entry;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread;
use std::time::Duration;

use ripstop_abi::{FI_ENOKEY, FI_ENOMEM};
use ripstop_engine::{Offloading, Region, RegionError, RegionTable};
use ripstop_runtime::{Layout, random};
use rustc_hash::FxHashMap;

use crate::call::{Error, Result, complain, invalid};
use crate::endpoint::Core;
use crate::objects::counter::Counter;
use crate::objects::{Object, Shared};

/// Its lock is taken before any endpoint's, and keeps a key from being used again until its region is closed.
pub struct Exposure {
    regions: Arc<RegionTable>,
    /// Tells whether a new region is all real memory.
    pub layout: Layout,
    /// By the names that the regions know their users by.
    endpoints: FxHashMap<u64, Arc<Core>>,
    counters: Arc<RegionCounters>,
    /// Each of those counters by its address, and how many regions it has.
    in_use: FxHashMap<usize, (Shared<Counter>, usize)>,
}

// SAFETY: the regions are memory that a C caller has lent to peers, whichever thread serves them, and their table
// has a lock.
unsafe impl Send for Exposure {}

/// By the key of the region whose writes each counts.
#[derive(Default)]
pub struct RegionCounters(RwLock<FxHashMap<u64, Shared<Counter>>>);

impl RegionCounters {
    #[cold]
    pub fn count_write(&self, key: u64) {
        self.0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&key)
            .inspect(|counter| counter.count(true));
    }

    fn change<T>(&self, change: impl FnOnce(&mut FxHashMap<u64, Shared<Counter>>) -> T) -> T {
        change(&mut self.0.write().unwrap_or_else(PoisonError::into_inner))
    }
}

/// A later endpoint may get the same name, which at worst has it revoke a region that it never used.
fn name(core: &Arc<Core>) -> u64 {
    Arc::as_ptr(core).addr() as u64
}

impl Exposure {
    pub fn new(offloading: Option<Offloading>) -> Self {
        let (layout, endpoints, counters, in_use) = Default::default();
        Exposure { regions: RegionTable::new(offloading), layout, endpoints, counters, in_use }
    }

    pub fn add_endpoint(&mut self, core: &Arc<Core>) -> Result {
        self.endpoints.try_reserve(1)?;
        self.endpoints.insert(name(core), core.clone());
        core.if_open(|state| state.runtime.share_regions(self.regions.clone(), name(core)))?;
        self.in_use.values().try_for_each(|(counter, _)| self.watch(core, counter))
    }

    pub fn remove_endpoint(&mut self, core: &Arc<Core>) {
        self.endpoints.remove(&name(core));
    }

    /// In a forked child: a thread of the parent's was serving a peer, and has left a lock behind.
    pub fn is_stuck(&self) -> bool {
        let is_locked = || self.regions.is_locked() || self.counters.0.try_write().is_err();
        // The child's own threads hold them only for a moment.
        (0..100).all(|_| {
            is_locked() && {
                thread::sleep(Duration::from_micros(100));
                true
            }
        })
    }

    pub fn add_region(&mut self, key: u64, region: Region) -> Result {
        self.regions.insert(key, region).map_err(|error| match error {
            RegionError::KeyInUse => complain(FI_ENOKEY, format_args!("another region has the key {key:#x}")),
            RegionError::NoMemory => Error(FI_ENOMEM),
        })
    }

    /// The same, under a key of our choosing. One that `is_counted` will be given a counter.
    pub fn add_region_anywhere(&mut self, region: Region, is_counted: bool) -> Result<u64> {
        self.regions
            .insert_anywhere(region, u64::from_ne_bytes(random()), !is_counted)
            .or(Err(Error(FI_ENOMEM)))
    }

    /// Taking the lock of each endpoint that has used the region waits out any copy that is under way.
    pub fn remove_region(&mut self, key: u64) {
        let revoke = |core: &Arc<Core>| core.visit(|state| state.runtime.revoke(key));
        match self.regions.remove(key).names() {
            Some(names) => names.iter().filter_map(|name| self.endpoints.get(name)).for_each(revoke),
            None => self.endpoints.values().for_each(revoke),
        }
        if !self.in_use.is_empty()
            && let Some(counter) = self.counters.change(|counters| counters.remove(&key))
            && let Some((_, regions)) = self.in_use.get_mut(&Arc::as_ptr(&counter).addr())
        {
            *regions -= 1;
            if *regions == 0 {
                self.in_use.remove(&Arc::as_ptr(&counter).addr());
            }
        }
    }

    pub fn count_writes(&mut self, key: u64, counter: &Object<Counter>) -> Result {
        let address = std::ptr::from_ref(counter).addr();
        if !self.in_use.contains_key(&address) {
            self.in_use.try_reserve(1)?;
            self.endpoints.values().try_for_each(|core| self.watch(core, counter))?;
        }
        self.counters.change(|counters| {
            counters.try_reserve(1)?;
            let Entry::Vacant(vacant) = counters.entry(key) else {
                return Err(invalid("the region has a counter already"));
            };
            vacant.insert(counter.share());
            Ok(())
        })?;
        self.regions.withhold(key);
        self.in_use.entry(address).or_insert_with(|| (counter.share(), 0)).1 += 1;
        Ok(())
    }

    /// Has the endpoint count the writes that it serves, and reading the counter make its progress.
    fn watch(&self, core: &Arc<Core>, counter: &Counter) -> Result {
        core.visit(|state| state.runtime.reporter().region_counters = Some(self.counters.clone()));
        counter.members.add(core)
    }
}
