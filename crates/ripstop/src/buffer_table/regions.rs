//! Lending an entry's memory to peers.

use ripstop_engine::Region;
use ripstop_memory::{Span, SpanMut};

use super::{BufferTable, Id};
use crate::{Access, Denial, Error, Outcome, RegionHandle, Result};

impl<N: Default> BufferTable<N> {
    /// Lets peers reach an entry's memory, which must be a `BufferMut` if they may write.
    pub fn expose(&mut self, id: Id, access: Access) -> RegionHandle {
        let key = u64::from_ne_bytes(ripstop_runtime::random()) >> 1;
        let entry = self.unlent(id);
        let len = entry.memory.bytes().len();
        let writable = access != Access::Read;
        let start =
            if writable { entry.memory.vec().as_mut_ptr() } else { entry.memory.bytes().as_ptr().cast_mut() };
        (entry.loans, entry.key) = (1, Some(key));
        // SAFETY: the loan is counted until `revoke`, and the engine writes only if the region allows that.
        let memory = unsafe { SpanMut::from_raw(start, len) };
        if let Some(runtime) = &mut self.runtime {
            runtime.expose(key, Region::new(memory, 0, access != Access::Write, writable));
        }
        RegionHandle { address: self.address, key, len }
    }

    /// After this no peer reaches the entry's memory.
    pub fn revoke(&mut self, id: Id) {
        let Some(key) = self.entry(id).key.take() else { return };
        if let Some(runtime) = &mut self.runtime {
            runtime.revoke(key);
        }
        self.entry(id).loans = 0;
    }

    /// Copies out of an exposed `BufferMut`, without making a reference to its bytes.
    pub fn copy_out(&mut self, id: Id, offset: usize, out: &mut [u8]) -> Result<()> {
        let memory = self.exposed(id, offset, out.len())?;
        SpanMut::from(out).copy_from(memory.as_span());
        Ok(())
    }

    /// The same, inwards.
    pub fn copy_in(&mut self, id: Id, offset: usize, bytes: &[u8]) -> Result<()> {
        self.exposed(id, offset, bytes.len())?.copy_from(Span::from(bytes));
        Ok(())
    }

    fn exposed(&mut self, id: Id, offset: usize, len: usize) -> Result<SpanMut<'_>> {
        let bytes = self.entry(id).memory.vec();
        if offset.checked_add(len).is_none_or(|end| end > bytes.len()) {
            return Err(Error::Denied(Denial::OutOfBounds, Outcome::NeverLeft));
        }
        // SAFETY: the range is within the vector, which is borrowed for as long as the span.
        Ok(unsafe { SpanMut::from_raw(bytes.as_mut_ptr().add(offset), len) })
    }
}
