//! The memory that peers may reach, and the check before each access.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use ripstop_memory::{Scatter, SpanMut};
use rustc_hash::FxHashMap;

use crate::completion::{Denial, Reporter};
use crate::engine::Engine;

/// The most regions that an engine keeps copies of.
const CACHED_MAX: usize = 3584;
/// The most engines that a region knows by name as its users.
const NAMED_USERS_MAX: usize = 4;

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The region's key.
    pub key: u64,
    /// Counted from the region's [`Region::base`].
    pub address: u64,
}

/// Memory exposed to peers.
#[derive(Clone, Debug)]
pub struct Region {
    memory: Scatter,
    base: u64,
    readable: bool,
    writable: bool,
}

impl Region {
    /// `base` is the address that peers give for the first byte.
    pub fn new(memory: SpanMut<'static>, base: u64, readable: bool, writable: bool) -> Self {
        Region { memory: memory.into(), base, readable, writable }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub read: bool,
    pub write: bool,
}

/// The rest of a checked range. It holds no pointer, and dies with the region that it was made for,
/// even if another takes the key.
#[derive(Clone, Copy)]
pub(crate) struct Cursor {
    pub key: u64,
    serial: u64,
    offset: usize,
    pub left: usize,
}

impl Cursor {
    pub(crate) fn advance(&mut self, count: usize) {
        self.offset += count;
        self.left -= count;
    }

    /// Its last `left` bytes, if it has so many.
    pub(crate) fn last(mut self, left: usize) -> Option<Self> {
        self.advance(self.left.checked_sub(left)?);
        Some(self)
    }
}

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

/// A region, and a number that tells it from others that have had its key.
#[derive(Clone)]
struct Exposed {
    region: Region,
    serial: u64,
}

impl Exposed {
    #[inline(always)]
    fn check(
        &self,
        remote: Remote,
        len: usize,
        access: Access,
    ) -> Result<(SpanMut<'static>, Cursor), Denial> {
        let Exposed { ref region, serial } = *self;
        if (access.read && !region.readable) || (access.write && !region.writable) {
            return Err(Denial::Forbidden);
        }
        let offset = remote.address.checked_sub(region.base).ok_or(Denial::OutOfBounds)? as usize;
        if offset.checked_add(len).is_none_or(|end| end > region.memory.len()) {
            return Err(Denial::OutOfBounds);
        }
        Ok((region.memory.at(offset).take(len), Cursor { key: remote.key, serial, offset, left: len }))
    }

    fn resolve(&self, cursor: &Cursor) -> Option<SpanMut<'static>> {
        (self.serial == cursor.serial).then(|| self.region.memory.at(cursor.offset).take(cursor.left))
    }
}

/// Regions that any number of engines may [share](Engine::share_regions).
#[derive(Default)]
pub struct RegionTable(Mutex<Table>);

#[derive(Default)]
struct Table {
    by_key: FxHashMap<u64, (Exposed, Users)>,
    serial: u64,
}

impl Table {
    fn put(&mut self, key: u64, region: Region) {
        self.serial += 1;
        self.by_key.insert(key, (Exposed { region, serial: self.serial }, Users::default()));
    }
}

impl RegionTable {
    fn lock(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether some thread is using it. In a forked child that may be for ever.
    pub fn is_locked(&self) -> bool {
        matches!(self.0.try_lock(), Err(TryLockError::WouldBlock))
    }

    /// Adds a region, at a cost that does not depend on how many engines there are.
    pub fn insert(&self, key: u64, region: Region) -> Result<(), RegionError> {
        let mut table = self.lock();
        if table.by_key.contains_key(&key) {
            return Err(RegionError::KeyInUse);
        }
        table.by_key.try_reserve(1).map_err(|_| RegionError::NoMemory)?;
        table.put(key, region);
        Ok(())
    }

    /// Takes a region out. Its memory is in use, and its key must not be given to another, until each of the
    /// engines that this returns has [revoked](Engine::revoke) it.
    pub fn remove(&self, key: u64) -> Users {
        self.lock().by_key.remove(&key).map(|(_, users)| users).unwrap_or_default()
    }
}

/// An engine's way to its regions.
#[derive(Default)]
pub(crate) struct Regions {
    /// Copies of those that peers have reached lately, so that serving a peer seldom takes the table's lock.
    cache: FxHashMap<u64, Exposed>,
    table: Arc<RegionTable>,
    name: u64,
}

impl Regions {
    /// The bytes for use at once, and a cursor for use later.
    #[inline(always)]
    pub(crate) fn check(
        &mut self,
        remote: Remote,
        len: usize,
        access: Access,
    ) -> Result<(SpanMut<'static>, Cursor), Denial> {
        match self.cache.get(&remote.key) {
            Some(exposed) => exposed.check(remote, len, access),
            None => self.fetch(remote.key).ok_or(Denial::UnknownKey)?.check(remote, len, access),
        }
    }

    /// Becomes one of a region's users, and keeps a copy of it if there is memory for that.
    #[cold]
    fn fetch(&mut self, key: u64) -> Option<Exposed> {
        let exposed = self.table.lock().by_key.get_mut(&key).map(|(exposed, users)| {
            users.add(self.name);
            exposed.clone()
        })?;
        if self.cache.len() == CACHED_MAX {
            self.cache.clear();
        }
        if self.cache.try_reserve(1).is_ok() {
            self.cache.insert(key, exposed.clone());
        }
        Some(exposed)
    }

    /// What is left of a range, unless its region has been closed.
    pub(crate) fn resolve(&self, cursor: &Cursor) -> Option<SpanMut<'static>> {
        match self.cache.get(&cursor.key) {
            Some(exposed) => exposed.resolve(cursor),
            // Making the cursor made this engine a user of its region.
            None => self.table.lock().by_key.get(&cursor.key)?.0.resolve(cursor),
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Lets peers reach a region, in place of any with that key.
    pub fn expose(&mut self, key: u64, region: Region) {
        self.regions.cache.remove(&key);
        self.regions.table.lock().put(key, region);
    }

    /// Lets peers reach the regions in `table`, in place of its own. `name` is what [`Users`] calls it.
    pub fn share_regions(&mut self, table: Arc<RegionTable>, name: u64) {
        self.regions = Regions { cache: FxHashMap::default(), table, name };
    }

    /// After this, the region's memory is not touched again. Transfers under way fail at their initiators.
    pub fn revoke(&mut self, key: u64) {
        self.regions.cache.remove(&key);
        self.regions.table.remove(key);
    }
}
