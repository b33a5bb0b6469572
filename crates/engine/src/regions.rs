//! The memory that peers may reach, and the check before each access.

use ripstop_memory::{Scatter, SpanMut};
use rustc_hash::FxHashMap;

use crate::completion::{Denial, Reporter};
use crate::engine::Engine;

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
}

#[derive(Default)]
pub(crate) struct Regions {
    by_key: FxHashMap<u64, (Region, u64)>,
    serial: u64,
}

impl Regions {
    pub(crate) fn insert(&mut self, key: u64, region: Region) {
        self.serial += 1;
        self.by_key.insert(key, (region, self.serial));
    }

    pub(crate) fn remove(&mut self, key: u64) {
        self.by_key.remove(&key);
    }

    /// The bytes for use at once, and a cursor for use later.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        remote: Remote,
        len: usize,
        access: Access,
    ) -> Result<(SpanMut<'static>, Cursor), Denial> {
        let &(ref region, serial) = self.by_key.get(&remote.key).ok_or(Denial::UnknownKey)?;
        if (access.read && !region.readable) || (access.write && !region.writable) {
            return Err(Denial::Forbidden);
        }
        let offset = remote.address.checked_sub(region.base).ok_or(Denial::OutOfBounds)? as usize;
        if offset.checked_add(len).is_none_or(|end| end > region.memory.len()) {
            return Err(Denial::OutOfBounds);
        }
        Ok((region.memory.at(offset).take(len), Cursor { key: remote.key, serial, offset, left: len }))
    }

    /// What is left of a range, unless its region has been closed.
    pub(crate) fn resolve(&self, cursor: &Cursor) -> Option<SpanMut<'static>> {
        let (region, serial) = self.by_key.get(&cursor.key)?;
        (*serial == cursor.serial).then(|| region.memory.at(cursor.offset).take(cursor.left))
    }
}

impl<R: Reporter> Engine<R> {
    /// Lets peers reach a region, in place of any with that key.
    pub fn expose(&mut self, key: u64, region: Region) {
        self.regions.insert(key, region);
    }

    /// After this, the region's memory is not touched again. Transfers under way fail at their initiators.
    pub fn revoke(&mut self, key: u64) {
        self.regions.remove(key);
    }
}
