//! The memory that peers may reach, and the check before each access.

use std::sync::Arc;

use ripstop_memory::{Ranges, SpanMut};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::completion::{Denial, Reporter};
use crate::engine::Engine;
use crate::peer::link::LinkId;
use crate::rma::guesses::Guesses;
use crate::rma::offload::keys::{Offloading, Pinned, Registrar};
use crate::rma::stride::Stride;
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

/// A part of a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Segment {
    pub remote: Remote,
    pub len: usize,
}

/// Memory exposed to peers.
#[derive(Clone, Debug)]
pub struct Region {
    /// Empty if it has `ranges`, so that the short ways need no test for those.
    plain: SpanMut<'static>,
    ranges: Option<Arc<Ranges>>,
    pub(super) base: u64,
    readable: bool,
    writable: bool,
}

impl Region {
    /// `base` is the address that peers give for the first byte.
    pub fn new(memory: SpanMut<'static>, base: u64, readable: bool, writable: bool) -> Self {
        Region { plain: memory, ranges: None, base, readable, writable }
    }

    /// The same for memory that is not one span. No access to it is offloaded.
    #[expect(clippy::arc_with_non_send_sync, reason = "whoever lends its memory answers for the threads")]
    pub fn of_ranges(ranges: Ranges, base: u64, readable: bool, writable: bool) -> Self {
        Region { plain: SpanMut::EMPTY, ranges: Some(Arc::new(ranges)), base, readable, writable }
    }

    pub(super) fn pin(&self, registrar: &dyn Registrar, address: Option<u64>) -> Option<Pinned> {
        let memory = Some(self.plain).filter(|memory| !memory.is_empty())?;
        registrar.register(memory, [self.readable, self.writable], address)
    }

    /// Where a segment starts, if the access is permitted and stays within the first `len` bytes.
    #[inline(always)]
    fn offset(&self, segment: Segment, access: Access, len: usize) -> Result<usize, Denial> {
        if (access.read && !self.readable) || (access.write && !self.writable) {
            return Err(Denial::Forbidden);
        }
        let offset = segment.remote.address.checked_sub(self.base).ok_or(Denial::OutOfBounds)? as usize;
        let is_within = offset.checked_add(segment.len).is_some_and(|end| end <= len);
        is_within.then_some(offset).ok_or(Denial::OutOfBounds)
    }

    fn at(&self, cursor: &Cursor, writes: bool, stride: Stride) -> Result<SpanMut<'static>, Denial> {
        match &self.ranges {
            Some(ranges) => {
                let most = if ranges.is_probed() { cursor.left.min(stride.bytes()) } else { cursor.left };
                ranges.at(cursor.offset, most, writes).ok_or(Denial::BadMemory)
            }
            None => Ok(self.plain.skip(cursor.offset).take(cursor.left)),
        }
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
    fn check(&self, segment: Segment, access: Access) -> Result<Cursor, Denial> {
        let Exposed { ref region, serial } = *self;
        let len = region.ranges.as_ref().map_or(region.plain.len(), |ranges| ranges.len());
        let offset = region.offset(segment, access, len)?;
        Ok(Cursor { key: segment.remote.key, serial, offset, left: segment.len })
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
    pub(super) is_reached_by_adapters: bool,
}

impl Regions {
    /// The bytes for use at once, in the commonest case: a permitted access to a cached region of one span.
    #[inline(always)]
    pub(crate) fn try_find(&self, segment: Segment, access: Access) -> Option<SpanMut<'static>> {
        let region = &self.cache.get(&segment.remote.key)?.region;
        let offset = region.offset(segment, access, region.plain.len()).ok()?;
        Some(region.plain.skip(offset).take(segment.len))
    }

    pub(crate) fn check(
        &mut self,
        segment: Segment,
        access: Access,
        guesses: &mut Guesses,
    ) -> Result<Cursor, Denial> {
        let key = segment.remote.key;
        match self.cache.get(&key) {
            Some(exposed) => exposed.check(segment, access),
            None => guesses.look_up(self, key).ok_or(Denial::UnknownKey)?.check(segment, access),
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

    /// Gives `None` if the cursor's region has been closed.
    fn with_region<T>(&self, cursor: &Cursor, work: impl FnOnce(&Region) -> T) -> Option<T> {
        let apply = |exposed: &Exposed| (exposed.serial == cursor.serial).then(|| work(&exposed.region));
        match self.cache.get(&cursor.key) {
            Some(exposed) => apply(exposed),
            None => apply(&self.table.get(cursor.key, self.name)?),
        }
    }

    /// The next contiguous bytes of a range, for use at once.
    pub(crate) fn reach(
        &self,
        cursor: &Cursor,
        writes: bool,
        stride: Stride,
    ) -> Result<SpanMut<'static>, Denial> {
        self.with_region(cursor, |region| region.at(cursor, writes, stride))
            .unwrap_or(Err(Denial::Interrupted))
    }

    /// The same for an adapter, which keeps them beyond the call, and so gets none that needs a probe.
    pub(crate) fn resolve(&self, cursor: &Cursor) -> Option<SpanMut<'static>> {
        let is_probed = |region: &Region| region.ranges.as_ref().is_some_and(|ranges| ranges.is_probed());
        self.with_region(cursor, |region| {
            if is_probed(region) { None } else { region.at(cursor, false, Stride::MAX).ok() }
        })?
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
