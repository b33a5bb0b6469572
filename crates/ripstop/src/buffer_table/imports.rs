//! Which local peers' regions the endpoint has mapped, and when it may use them.

#![deny(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustc_hash::FxHashMap;

use super::BufferTable;
use crate::mapped::{Import, Owner};
use crate::{Address, RegionHandle};

/// By address, for as long as there is a link. `None` stands for a peer on another host, or that `/proc` does not show, or
/// whose dial has no path yet.
pub(super) type Imports = FxHashMap<Address, Option<Imported>>;

pub(super) struct Imported {
    owner: Arc<Owner>,
    /// By key. Each is kept until it is revoked, since the faults of a new mapping cost more than the copy.
    regions: FxHashMap<u64, Arc<Import>>,
    /// With this many, those that have been revoked are dropped.
    sweep_at: usize,
}

impl Imported {
    fn region(&mut self, key: u64) -> io::Result<Option<Arc<Import>>> {
        if let Some(import) = self.regions.get(&key) {
            return Ok(Some(import.clone()));
        }
        if self.regions.len() >= self.sweep_at {
            self.regions.extract_if(|_, import| !import.is_listed()).for_each(|(_, import)| import.release());
            self.sweep_at = self.regions.len() + self.regions.len() / 8;
        }
        let import = Import::map(&self.owner, key)?.map(Arc::new);
        self.regions.extend(import.clone().map(|import| (key, import)));
        Ok(import)
    }
}

/// A dead owner's memory is not freed until every peer has let go of it.
impl Drop for Imported {
    fn drop(&mut self) {
        self.owner.is_behind.store(true, Relaxed);
        if self.owner.release().is_ok() || !self.owner.is_alive() {
            self.regions
                .values()
                .filter(|import| Arc::strong_count(import) > 1)
                .for_each(|import| import.release());
        }
    }
}

impl<N: Default> BufferTable<N> {
    /// Whether [`BufferTable::import`] must find the owner's process, which a link that has ended unnoticed would hide.
    pub fn lacks_owner(&self, address: Address) -> bool {
        self.imports
            .get(&address)
            .is_none_or(|known| known.as_ref().is_some_and(|known| !known.owner.is_alive()))
    }

    /// Maps a region, if its owner is on this host and has listed it.
    pub fn import(&mut self, handle: &RegionHandle) -> Option<Arc<Import>> {
        let address = handle.address;
        let log = |error: &io::Error| {
            log::info!("{address:?} must serve a region that cannot be mapped here: {error}")
        };
        if !self.imports.contains_key(&address) {
            let (runtime, peer) = self.route(address).ok()?;
            // The link names the process, and tells of its end.
            runtime.watch(peer);
            let fingerprint = runtime.fingerprint(address.into(), address.secret());
            let find =
                |process| Owner::find(address, process, fingerprint, runtime.direct_bytes()).map(Arc::new);
            // A failure is not remembered, since the peer may yet make its directory.
            let owner = runtime.local_process(peer).map(find).transpose().inspect_err(log).ok()?;
            let imported = |owner| Imported { owner, regions: FxHashMap::default(), sweep_at: 0 };
            self.imports.insert(address, owner.map(imported));
        }
        self.imports.get_mut(&address)?.as_mut()?.region(handle.key).inspect_err(log).ok()?
    }

    /// A link has been made, which may name a process that its dial could not.
    pub(super) fn reconsider_import(&mut self, address: Address) {
        if let Some(None) = self.imports.get(&address) {
            self.imports.remove(&address);
        }
    }

    /// Whether a region's owner has carried out every access that it was asked to, so that a direct one may follow.
    pub fn has_caught_up(&mut self, address: Address, import: &Import) -> bool {
        let is_current = matches!(self.imports.get(&address), Some(Some(known)) if Arc::ptr_eq(&known.owner, &import.owner));
        let has_caught_up = is_current
            && import.owner.is_alive()
            && self.route(address).is_ok_and(|(runtime, peer)| !runtime.has_open_accesses(peer));
        import.owner.is_behind.store(!has_caught_up, Release);
        has_caught_up
    }

    /// Before asking a peer to carry out an access.
    #[inline]
    pub(super) fn fall_behind(&mut self, address: Address) {
        if !self.imports.is_empty()
            && let Some(Some(imported)) = self.imports.get(&address)
        {
            imported.owner.is_behind.store(true, Relaxed);
        }
    }
}
