//! Our memory, as peers may reach it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::buffer::Memory;
use crate::buffer_table::{BufferTable, Id};
use crate::reactor::Slot;
use crate::{Address, Buffer, Endpoint, Layout, Result, Writable};

const COPY_STEP: usize = 1 << 20;

/// What peers may do with a region. An update needs to write, and to read too if it fetches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it.
    Read,
    /// Write it, and learn nothing of what it holds.
    Write,
    /// Both.
    ReadWrite,
}

/// Names a region to peers. Whoever has it, and can reach the endpoint, has the region's [`Access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RegionHandle {
    /// The endpoint that exposes it.
    pub address: Address,
    /// A random number, or a C program's `fi_mr_key`. Offsets count from 0, as without `FI_MR_VIRT_ADDR`.
    pub key: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// Memory that peers can reach, from [`Endpoint::expose`].
///
/// A peer may be changing it at any moment, so there is no way to get a reference to its bytes: copy them
/// in or out, or revoke the region. Dropping it revokes it and frees the memory.
///
/// ```
/// # use ripstop::{Access, Address, Endpoint};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// let (owner, other) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// let region = owner.expose(vec![0; 8], Access::ReadWrite);
///
/// other.remote(region.handle()).write(2..5, "abc").await?;
///
/// let mut first = [0; 3];
/// region.copy_out(0, &mut first)?;
/// assert_eq!(&first, b"\0\0a");
/// assert_eq!(region.revoke(), b"\0\0abc\0\0\0");
/// # Ok(()) }
/// ```
#[must_use = "dropping a region revokes it"]
pub struct Region<B = Vec<u8>> {
    endpoint: Endpoint,
    /// Gone once it is revoked.
    id: Option<Id>,
    handle: RegionHandle,
    buffer: PhantomData<fn() -> B>,
}

impl<B: Buffer> Region<B> {
    pub(crate) fn new(endpoint: &Endpoint, memory: B, access: Access) -> Self {
        let mut state = endpoint.reactor().lock();
        let id = state.open(memory.lend());
        let handle = state.buffers.expose(id, access);
        Region { endpoint: endpoint.clone(), id: Some(id), handle, buffer: PhantomData }
    }

    /// What a peer needs for [`Endpoint::remote`].
    pub fn handle(&self) -> RegionHandle {
        self.handle
    }

    /// Takes the memory back, without any peer's help. Transfers that are under way fail at their initiators, and not
    /// one more byte of them lands. Our own lists of blocks to or from it are cancelled.
    ///
    /// It returns at once, unless it is of [`Pages`](crate::Pages) that a live peer has mapped: all that has been written
    /// is then copied to fresh pages at the same address. Dropping it copies nothing. If the kernel refuses
    /// even that, they come back with a length of 0, and a line in the log says why.
    pub fn revoke(mut self) -> B {
        let mut memory = self.take();
        memory.take_back();
        B::reclaim(memory)
    }

    /// Fills `out` with the bytes from `offset` on. It sees each aligned atomic update whole, but may see part of a
    /// write that is long, or made by a peer that has mapped the region.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.in_steps(offset, out.len(), |buffers, step| {
            buffers.copy_out(self.id(), offset + step.start, &mut out[step])
        })
    }
}

impl<B: Writable> Region<B> {
    /// Copies `bytes` to `offset`.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.in_steps(offset, bytes.len(), |buffers, step| {
            buffers.copy_in(self.id(), offset + step.start, &bytes[step])
        })
    }

    /// Its first byte, for code that computes in place. It is for the program to keep that apart from transfers to the same
    /// bytes, and from revoking the region or closing its endpoint.
    pub fn as_ptr(&self) -> *mut u8 {
        self.endpoint.reactor().lock().buffers.start_of(self.id())
    }
}

impl<B> Region<B> {
    pub(crate) fn id(&self) -> Id {
        self.id.expect("revoking consumes the region")
    }

    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Gives the endpoint to others between the steps of a long copy. Each is a range of the copy.
    fn in_steps(
        &self,
        offset: usize,
        len: usize,
        mut copy: impl FnMut(&mut BufferTable<Slot>, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        Layout::strided(offset, len, 0, 1).check(self.handle.len)?;
        let mut start = 0;
        while start < len {
            // Steps end at round offsets, where no aligned element is cut.
            let end =
                if len - start <= COPY_STEP { len } else { start + COPY_STEP - (offset + start) % COPY_STEP };
            copy(&mut self.endpoint.reactor().lock().buffers, start..end)?;
            start = end;
        }
        Ok(())
    }

    fn take(&mut self) -> Memory {
        self.id.take().map_or(Memory::None, |id| self.endpoint.reactor().lock().revoke(id))
    }
}

impl<B> Drop for Region<B> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<B> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.handle.len).finish_non_exhaustive()
    }
}
