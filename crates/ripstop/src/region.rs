//! Our memory, as peers may reach it.

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::{Address, Buffer, BufferMut, Endpoint, Result};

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
    /// 63 random bits, or a C program's `fi_mr_key`. Offsets count from 0, as without `FI_MR_VIRT_ADDR`.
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

    /// Takes the memory back at once. Transfers that are under way fail at their initiators, and not one
    /// more byte of them lands.
    pub fn revoke(mut self) -> B {
        B::reclaim(self.take())
    }
}

impl<B: BufferMut> Region<B> {
    /// Fills `out` with the bytes from `offset` on. It sees each atomic update whole, but may see part of
    /// a long write.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.endpoint.reactor().lock().buffers.copy_out(self.id(), offset, out)
    }

    /// Copies `bytes` to `offset`.
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.endpoint.reactor().lock().buffers.copy_in(self.id(), offset, bytes)
    }

    fn id(&self) -> Id {
        self.id.expect("revoking consumes the region")
    }
}

impl<B> Region<B> {
    fn take(&mut self) -> Memory {
        self.id.take().map_or(Memory::None, |id| {
            let mut state = self.endpoint.reactor().lock();
            state.buffers.revoke(id);
            state.settle();
            state.finish(id).memory
        })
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
