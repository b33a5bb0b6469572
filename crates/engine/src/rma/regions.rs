//! The memory that peers may reach, and the check before each access.

use std::sync::Arc;

use ripstop_memory::{Scatter, SpanMut};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::completion::{Denial, Reporter};
use crate::engine::Engine;
use crate::peer::link::LinkId;
use crate::rma::guesses::Guesses;
use crate::rma::offload::keys::{Offloading, Pinned, Registrar};
use crate::rma::table::RegionTable;

/// The most regions that an engine keeps copies of.
const CACHED_MAX: usize = 3584;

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
    pub(super) base: u64,
    readable: bool,
    writable: bool,
}

impl Region {
    /// `base` is the address that peers give for the first byte.
    pub fn new(memory: SpanMut<'static>, base: u64, readable: bool, writable: bool) -> Self {
        Region { memory: memory.into(), base, readable, writable }
    }

    pub(super) fn pin(&self, registrar: &dyn Registrar, address: Option<u64>) -> Option<Pinned> {
        let memory = self.memory.contiguous().filter(|memory| !memory.is_empty())?;
        registrar.register(memory, [self.readable, self.writable], address)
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

/// A region, and a number that tells it from others that have had its key.
#[derive(Clone)]
pub(super) struct Exposed {
    pub region: Region,
    pub serial: u64,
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

/// An engine's way to its regions.
#[derive(Default)]
pub(crate) struct Regions {
    /// Copies of those that peers have reached lately, so that serving a peer seldom takes the table's lock.
    cache: FxHashMap<u64, Exposed>,
    pub(super) table: Arc<RegionTable>,
    name: u64,
    /// By a region's key: the links that have been told whether an adapter has it.
    pub(super) told: FxHashMap<u64, FxHashSet<LinkId>>,
}

impl Regions {
    /// The bytes for use at once, and a cursor for use later.
    #[inline(always)]
    pub(crate) fn check<'a>(
        &mut self,
        (remote, len): (Remote, usize),
        access: Access,
        guesses: impl FnOnce() -> &'a mut Guesses,
    ) -> Result<(SpanMut<'static>, Cursor), Denial> {
        match self.cache.get(&remote.key) {
            Some(exposed) => exposed.check(remote, len, access),
            None => guesses().look_up(self, remote.key).ok_or(Denial::UnknownKey)?.check(remote, len, access),
        }
    }

    /// Becomes one of a region's users, and keeps a copy of it if there is memory for that.
    #[cold]
    pub(super) fn fetch(&mut self, key: u64) -> Option<Exposed> {
        let exposed = self.table.get(key, self.name)?;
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
            None => self.table.get(cursor.key, self.name)?.resolve(cursor),
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Lets peers reach a region, in place of any with that key.
    pub fn expose(&mut self, key: u64, region: Region) {
        self.revoke(key);
        self.regions.table.put(key, region);
    }

    /// Lets peers reach the regions in `table`, in place of its own. `name` is what [`Users`](crate::Users) calls it.
    pub fn share_regions(&mut self, table: Arc<RegionTable>, name: u64) {
        self.regions = Regions { table, name, ..Regions::default() };
    }

    /// Lets adapters reach its own regions, of which it must have none yet.
    pub fn offload_regions(&mut self, offloading: Offloading) {
        self.share_regions(RegionTable::new(Some(offloading)), 0);
    }

    /// After this, the region's memory is not touched again. Transfers under way fail at their initiators.
    pub fn revoke(&mut self, key: u64) {
        self.regions.cache.remove(&key);
        self.regions.table.remove(key);
        if !self.regions.told.is_empty() {
            self.retract(key);
        }
    }
}
