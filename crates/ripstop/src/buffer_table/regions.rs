//! Lending an entry's memory to peers.

use ripstop_engine::Region;
use ripstop_memory::{Span, SpanMut};

use super::{BufferTable, Id};
use crate::buffer::Memory;
use crate::mapped::Directory;
use crate::{Access, Layout, RegionHandle, Result};

impl<N: Default> BufferTable<N> {
    /// Lets peers reach an entry's memory, which must be `Writable` if they may write.
    pub fn expose(&mut self, id: Id, access: Access) -> RegionHandle {
        let key = self.list(id, access).unwrap_or_else(|| u64::from_ne_bytes(ripstop_runtime::random()) >> 1);
        let entry = self.unlent(id);
        (entry.loans, entry.key) = (1, Some(key));
        let writable = access != Access::Read;
        let span = if writable { entry.memory.span_mut().as_span() } else { entry.memory.span() };
        // SAFETY: the loan is counted until `revoke`, and the engine writes only if the region allows that.
        let memory = unsafe { SpanMut::from_raw(span.as_ptr().cast_mut(), span.len()) };
        if let Some(runtime) = &mut self.runtime {
            runtime.expose(key, Region::new(memory, 0, access != Access::Write, writable));
        }
        RegionHandle { address: self.address, key, len: memory.len() }
    }

    /// Lets local peers map an entry's memory, if they can, and returns its key. No mapping could keep them from reading.
    fn list(&mut self, id: Id, access: Access) -> Option<u64> {
        let runtime =
            self.runtime.as_mut().filter(|runtime| runtime.shares_memory() && access != Access::Write)?;
        let log = |error: &_| {
            log::warn!("{:?} must serve a region that local peers could have mapped: {error}", self.address)
        };
        if self.directory.is_none() && matches!(runtime.reporter().entries[id].memory, Memory::Pages(_)) {
            let fingerprint = runtime.fingerprint(self.address.into(), self.address.secret());
            self.directory = Directory::new(fingerprint).inspect_err(log).ok();
        }
        let Memory::Pages(pages) = &mut runtime.reporter().entries[id].memory else { return None };
        let len = pages.span().len();
        self.directory.as_mut()?.list(pages.share()?, len, access == Access::ReadWrite).inspect_err(log).ok()
    }

    /// After this no peer reaches the entry's memory, once that has been [taken back](Memory::take_back).
    pub fn revoke(&mut self, id: Id) {
        let Some(key) = self.entry(id).key.take() else { return };
        self.directory.iter_mut().for_each(|directory| directory.unlist(key));
        if let Some(runtime) = &mut self.runtime {
            runtime.revoke(key);
        }
        self.cancel_lists_of(id);
        self.table().cancel_counts(key);
        self.entry(id).loans = 0;
    }

    /// Copies out of an exposed entry.
    pub fn copy_out(&mut self, id: Id, offset: usize, out: &mut [u8]) -> Result<()> {
        let memory = self.entry(id).memory.span();
        check_range(offset, out.len(), memory.len())?;
        SpanMut::from(out).copy_from(memory.skip(offset));
        Ok(())
    }

    /// The same, into one that is `Writable`.
    pub fn copy_in(&mut self, id: Id, offset: usize, bytes: &[u8]) -> Result<()> {
        let memory = self.entry(id).memory.span_mut();
        check_range(offset, bytes.len(), memory.len())?;
        memory.skip(offset).copy_from(Span::from(bytes));
        Ok(())
    }

    /// The first byte of one that is `Writable`.
    pub fn start_of(&mut self, id: Id) -> *mut u8 {
        self.entry(id).memory.span_mut().as_ptr()
    }
}

fn check_range(offset: usize, len: usize, region_len: usize) -> Result<()> {
    Layout::strided(offset, len, 0, 1).check(region_len)
}
