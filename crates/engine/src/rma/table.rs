//! The regions of a domain, which its engines share, and their registrations with adapters.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use rustc_hash::FxHashMap;

use crate::rma::offload::keys::{EMBEDS, Offloading, Pinned, Registrar, RemoteKey, embedded_shift};
use crate::rma::regions::{Exposed, Region};

/// The most engines that a region knows by name as its users.
const NAMED_USERS_MAX: usize = 4;
/// How many closed regions' keys are remembered.
const CLOSED_MAX: usize = 4096;

/// Why a region was not added to a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RegionError {
    /// Another region has the key.
    KeyInUse,
    /// The table could not grow.
    NoMemory,
}

/// The engines through which peers have reached a region.
#[derive(Clone, Copy, Debug, Default)]
pub struct Users {
    names: [u64; NAMED_USERS_MAX],
    /// One more than there are names, if there were too many to name.
    count: usize,
}

impl Users {
    /// Their names, or `None` if any engine may be one.
    pub fn names(&self) -> Option<&[u64]> {
        self.names.get(..self.count)
    }

    fn add(&mut self, name: u64) {
        if self.names().is_some_and(|names| !names.contains(&name)) {
            if let Some(vacant) = self.names.get_mut(self.count) {
                *vacant = name;
            }
            self.count += 1;
        }
    }
}

/// Regions that any number of engines may [share](crate::Engine::share_regions).
#[derive(Default)]
pub struct RegionTable {
    table: Mutex<Table>,
    offloading: Option<Offloading>,
}

#[derive(Default)]
struct Table {
    by_key: FxHashMap<u64, Entry>,
    serial: u64,
    closed: VecDeque<u64>,
}

struct Entry {
    exposed: Exposed,
    users: Users,
    /// By device. Ending one takes a system call, so that is done without the lock.
    pins: Vec<(u64, Pinned)>,
    was_asked_for: bool,
    is_withheld: bool,
}

impl Table {
    fn take(&mut self, key: u64) -> Option<Entry> {
        let entry = self.by_key.remove(&key)?;
        if self.closed.len() == CLOSED_MAX {
            self.closed.pop_front();
        }
        if self.closed.try_reserve(1).is_ok() {
            self.closed.push_back(key);
        }
        Some(entry)
    }

    fn put(&mut self, key: u64, region: Region, pins: Vec<(u64, Pinned)>) {
        self.serial += 1;
        let (exposed, users) = (Exposed { region, serial: self.serial }, Users::default());
        self.by_key.insert(key, Entry { exposed, users, pins, was_asked_for: false, is_withheld: false });
    }
}

impl RegionTable {
    /// Without `offloading`, engines serve every access.
    #[expect(clippy::arc_with_non_send_sync, reason = "whoever lends its memory answers for the threads")]
    pub fn new(offloading: Option<Offloading>) -> Arc<Self> {
        Arc::new(RegionTable { table: Mutex::default(), offloading })
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether some thread is using it. In a forked child that may be for ever.
    pub fn is_locked(&self) -> bool {
        matches!(self.table.try_lock(), Err(TryLockError::WouldBlock))
    }

    pub(super) fn put(&self, key: u64, region: Region) {
        self.lock().put(key, region, Vec::new());
    }

    /// Adds a region, at a cost that does not depend on how many engines there are.
    pub fn insert(&self, key: u64, region: Region) -> Result<(), RegionError> {
        self.insert_pinned(key, region, Vec::new())
    }

    fn insert_pinned(&self, key: u64, region: Region, pins: Vec<(u64, Pinned)>) -> Result<(), RegionError> {
        let mut table = self.lock();
        if table.by_key.contains_key(&key) {
            return Err(RegionError::KeyInUse);
        }
        table.by_key.try_reserve(1).map_err(|_| RegionError::NoMemory)?;
        table.put(key, region, pins);
        Ok(())
    }

    /// The same under a key of 63 bits, which is made of `random`. If `may_embed`, it can hold an adapter's own.
    pub fn insert_anywhere(&self, region: Region, random: u64, may_embed: bool) -> Result<u64, RegionError> {
        let Some((registrar, salt)) = self.embedding() else {
            return self.insert(random >> 1, region).map(|()| random >> 1);
        };
        let (plain, upper) = (random >> 2, EMBEDS | random >> 34 << 32);
        let address = region.base.checked_add(embedded_shift(upper, salt)).filter(|_| may_embed);
        let pinned = address.and_then(|address| region.pin(registrar, Some(address)));
        let key = pinned.as_ref().map_or(plain, |pinned| upper | u64::from(pinned.start.key));
        let pins = pinned.map(|pinned| (registrar.device(), pinned));
        self.insert_pinned(key, region, pins.into_iter().collect()).map(|()| key)
    }

    /// Takes a region out, and away from adapters. Its memory is in use, and its key must not be given to another,
    /// until each of the engines that this returns has [revoked](crate::Engine::revoke) it.
    pub fn remove(&self, key: u64) -> Users {
        let entry = self.lock().take(key);
        entry.map(|entry| entry.users).unwrap_or_default()
    }

    /// Whether a region that has lately closed had this key.
    pub(super) fn was_closed(&self, key: u64) -> bool {
        self.lock().closed.contains(&key)
    }

    /// From now on engines serve every access to it, so that they can count them.
    pub fn withhold(&self, key: u64) {
        let _pins = self.lock().by_key.get_mut(&key).map(|entry| {
            entry.is_withheld = true;
            std::mem::take(&mut entry.pins)
        });
    }

    /// The engine of that name becomes one of the region's users.
    pub(super) fn get(&self, key: u64, user: u64) -> Option<Exposed> {
        self.lock().by_key.get_mut(&key).map(|entry| {
            entry.users.add(user);
            entry.exposed.clone()
        })
    }

    pub(super) fn offloads(&self) -> bool {
        self.offloading.is_some()
    }

    fn embedding(&self) -> Option<(&dyn Registrar, u32)> {
        self.offloading.as_ref()?.embedding.as_ref().map(|(registrar, salt)| (&**registrar, *salt))
    }

    /// What peers need to use embedded keys, if those are for this device.
    pub(super) fn salt_for(&self, registrar: &dyn Registrar) -> Option<u32> {
        self.embedding().filter(|(own, _)| own.device() == registrar.device()).map(|(_, salt)| salt)
    }

    /// Registers a region unless it has been, and gives the adapter's key. An error says whether it is final.
    pub(super) fn remote_key(
        &self,
        key: u64,
        is_long: bool,
        registrar: &dyn Registrar,
    ) -> Result<RemoteKey, bool> {
        let only_long = self.offloading.as_ref().ok_or(false)?.only_long;
        let find = |entry: &Entry| {
            let (_, Pinned { start, .. }) =
                entry.pins.iter().find(|(device, _)| *device == registrar.device())?;
            let shift = start.address.wrapping_sub(entry.exposed.region.base);
            Some(RemoteKey { number: start.key, shift, only_long })
        };
        let Exposed { region, serial } = {
            let mut table = self.lock();
            let entry = table.by_key.get_mut(&key).ok_or(false)?;
            if let Some(found) = find(entry) {
                return Ok(found);
            }
            // A region that is made for one long transfer would be registered for nothing.
            let is_new = !std::mem::replace(&mut entry.was_asked_for, true);
            if entry.is_withheld || (is_new && (is_long || only_long)) {
                return Err(entry.is_withheld);
            }
            entry.exposed.clone()
        };
        let pinned = region.pin(registrar, None).ok_or(true)?;
        let mut table = self.lock();
        let entry = table.by_key.get_mut(&key).filter(|it| it.exposed.serial == serial && !it.is_withheld);
        let entry = entry.ok_or(false)?;
        if find(entry).is_none() {
            entry.pins.push((registrar.device(), pinned));
        }
        find(entry).ok_or(false)
    }
}
