//! A peer's memory, as we may reach it.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use ripstop_memory::Operator;
use zerocopy::IntoBytes;

use crate::buffer::Memory;
use crate::buffer_table::{Ended, Plan, Transfer};
use crate::direct::{Pause, is_native};
use crate::element::atomic;
use crate::mapped::Import;
use crate::operation::with_buffer;
use crate::{
    Blocks, Buffer, BufferMut, Element, Endpoint, Error, Failed, Layout, Notice, Op, Operation, Region,
    RegionHandle, Result, Writable,
};

/// A region that a peer has exposed, from [`Endpoint::remote`]. The peer's program takes no part.
///
/// Offsets and [`Layout`]s are in bytes, with at most 65,536 blocks in one access. An access ends when the
/// peer's memory has it, and those to one peer take effect in the order that they were started. A long read
/// may see what later writes do.
///
/// If the region is of [`Pages`](crate::Pages) on this host, the call that starts an access also carries it out, unless
/// the peer still has an earlier one to do. Only a [list of blocks](Remote::read_blocks) is then spread over polls.
///
/// **If an access is dropped**, or fails with an [unknown outcome](crate::Outcome), any part of it may have
/// taken effect or may yet. Later accesses to that peer still come after it.
///
/// ```
/// # use ripstop::{Access, Address, Endpoint, Layout, Op};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let (owner, endpoint) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// let region = owner.expose(vec![0; 64], Access::ReadWrite);
/// let remote = endpoint.remote(region.handle());
///
/// let every_other_word = Layout::strided(0, 8, 16, 4);
/// remote.accumulate(every_other_word, Op::Sum, &[1u64, 2, 3, 4]).await?;
/// assert_eq!(remote.fetch_and_op(16, Op::Sum, 40u64).await?, 2);
/// assert_eq!(remote.compare_and_swap(16, 42u64, 7).await?, 42);
/// assert_eq!(remote.read(16..24, Vec::new()).await?, 7u64.to_le_bytes());
/// # Ok(()) }
/// ```
pub struct Remote {
    endpoint: Endpoint,
    handle: RegionHandle,
    import: OnceLock<Arc<Import>>,
    /// How often that has been wanted and was not there.
    misses: AtomicU64,
}

/// An atomic, with a copy of its inputs.
pub(crate) struct Update {
    pub inputs: Vec<u8>,
    pub layout: Layout,
    pub transfer: Transfer,
}

impl Update {
    pub fn accumulate<T: Element>(layout: Layout, op: Op, operands: &[T]) -> Result<Update> {
        if !layout.has_whole(size_of::<T>()) {
            return Err(Error::Invalid("a block's length is not a whole number of elements"));
        }
        Ok(Update {
            inputs: operands.as_bytes().to_vec(),
            layout,
            transfer: Transfer::Update(atomic::<T>(op.into())?),
        })
    }

    pub fn fetch<T: Element>(offset: usize, operator: Operator, inputs: &[T]) -> Result<Update> {
        let layout = Layout::strided(offset, size_of::<T>(), 0, 1);
        Ok(Update {
            inputs: inputs.as_bytes().to_vec(),
            layout,
            transfer: Transfer::Fetch(atomic::<T>(operator)?),
        })
    }

    pub fn swap<T: Element>(offset: usize, expected: T, new: T) -> Result<Update> {
        Update::fetch(offset, Operator::SwapIfEqual, &[new, expected])
    }
}

impl Remote {
    pub(crate) fn new(endpoint: Endpoint, handle: RegionHandle) -> Remote {
        Remote { endpoint, handle, import: OnceLock::new(), misses: AtomicU64::new(0) }
    }

    /// What it was made from.
    #[inline]
    pub fn handle(&self) -> RegionHandle {
        self.handle
    }

    /// Reads in place of the buffer's contents. The buffer grows if it needs to.
    pub fn read<B: BufferMut>(
        &self,
        layout: impl Into<Layout>,
        buffer: B,
    ) -> Operation<Result<B, Failed<B>>> {
        self.start(buffer.lend(), layout.into(), Transfer::Read, with_buffer)
    }

    /// Writes `data`, which is as long as the layout.
    pub fn write<B: Buffer>(&self, layout: impl Into<Layout>, data: B) -> Operation<Result<B, Failed<B>>> {
        self.start(data.lend(), layout.into(), Transfer::Write, with_buffer)
    }

    /// Combines each element in the layout with its operand. The operands are copied.
    pub fn accumulate<T: Element>(
        &self,
        layout: impl Into<Layout>,
        op: Op,
        operands: &[T],
    ) -> Operation<Result<()>> {
        self.update(Update::accumulate(layout.into(), op, operands), |ended| ended.result)
    }

    /// Combines one element with `operand`, and returns its old value.
    pub fn fetch_and_op<T: Element>(&self, offset: usize, op: Op, operand: T) -> Operation<Result<T>> {
        self.update(Update::fetch(offset, op.into(), &[operand]), old_value)
    }

    /// Replaces one element with `new` if it equals `expected`, and returns its old value.
    pub fn compare_and_swap<T: Element>(&self, offset: usize, expected: T, new: T) -> Operation<Result<T>> {
        self.update(Update::swap(offset, expected, new), old_value)
    }

    /// Reads each block into `local`, which is a region of this endpoint's, with no buffer in between. It ends once, when all
    /// have landed or after the first error. Its peers need no access to `local`.
    ///
    /// Lists to one peer are moved in the order that they were started, a little at each poll. They keep no order with
    /// other accesses or with messages, so await one before you rely on it.
    ///
    /// **If it is dropped or fails**, the blocks in `local` may hold anything, and not one more byte lands there. Revoking
    /// `local` cancels it.
    ///
    /// ```
    /// # use ripstop::{Access, Address, Blocks, Endpoint};
    /// # #[tokio::main] async fn main() -> ripstop::Result<()> {
    /// # let (owner, endpoint) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
    /// let theirs = owner.expose_read_only("stop....rip");
    /// let ours = endpoint.expose(vec![0; 7], Access::Read);
    /// let blocks = Blocks::new([(0, 8, 3), (3, 0, 4)])?;
    /// endpoint.remote(theirs.handle()).read_blocks(&ours, &blocks).await?;
    /// assert_eq!(ours.revoke(), b"ripstop");
    /// # Ok(()) }
    /// ```
    pub fn read_blocks<B: Writable>(&self, local: &Region<B>, blocks: &Blocks) -> Operation<Result<()>> {
        self.move_blocks(local, blocks, false, None)
    }

    /// The same, and then gives a notice, such as that the owner may use those blocks for something else.
    pub fn read_blocks_then<B: Writable>(
        &self,
        local: &Region<B>,
        blocks: &Blocks,
        notice: Notice,
    ) -> Operation<Result<()>> {
        self.move_blocks(local, blocks, false, Some(notice))
    }

    /// Writes each block from `local`, and is otherwise as [`Remote::read_blocks`].
    ///
    /// **If it is dropped or fails**, `local` is not read again. What has left may still land, 8 MiB at most, until the owner
    /// revokes its region. In [`Pages`](crate::Pages) that this endpoint has mapped, nothing more lands.
    pub fn write_blocks<B: Buffer>(&self, local: &Region<B>, blocks: &Blocks) -> Operation<Result<()>> {
        self.move_blocks(local, blocks, true, None)
    }

    /// The same, and gives the notice once every block is in the peer's memory. If any fails, or the list is cancelled
    /// first, there is no notice. A list that is cancelled while its notice is on the way has an unknown outcome, and the notice may
    /// arrive. None reaches a process that has taken the owner's address since.
    pub fn write_blocks_then<B: Buffer>(
        &self,
        local: &Region<B>,
        blocks: &Blocks,
        notice: Notice,
    ) -> Operation<Result<()>> {
        self.move_blocks(local, blocks, true, Some(notice))
    }

    fn move_blocks<B>(
        &self,
        local: &Region<B>,
        blocks: &Blocks,
        writes: bool,
        notice: Option<Notice>,
    ) -> Operation<Result<()>> {
        let (notice, body) = notice.map_or((None, Memory::None), |notice| (Some(notice.signal), notice.body));
        let import = self.import().cloned();
        let plan =
            Plan { blocks: blocks.clone(), local: local.id(), region: self.handle, import, writes, notice };
        let is_ours = Arc::ptr_eq(local.endpoint().reactor(), self.endpoint.reactor());
        Operation::start(
            self.endpoint.reactor(),
            body,
            |ended| ended.result,
            |state, id| match is_ours {
                true => state.start_list(id, plan),
                false => Err(Error::Invalid("the local region is another endpoint's")),
            },
        )
        .after(Pause::in_turn())
    }

    #[inline(always)]
    pub(crate) fn import(&self) -> Option<&Arc<Import>> {
        if !Import::may_be_listed(self.handle.key) {
            return None;
        }
        self.import.get().or_else(|| self.try_to_import())
    }

    /// At the first access, and then ever more rarely, since what keeps a region from being mapped may pass.
    #[inline(never)]
    fn try_to_import(&self) -> Option<&Arc<Import>> {
        // It is counted afterwards, so that of threads which begin together none has to be served.
        let is_due = (self.misses.load(Relaxed) + 1).is_power_of_two();
        let Some(import) = is_due.then(|| self.endpoint.reactor().lock().import(&self.handle)).flatten()
        else {
            self.misses.fetch_add(1, Relaxed);
            return None;
        };
        Some(self.import.get_or_init(|| import))
    }

    /// The region as mapped here, if an access may be carried out now. What is asked of a dead owner takes the usual way, and so
    /// meets the usual error.
    #[inline(always)]
    pub(crate) fn direct(&self) -> Option<&Import> {
        let import = self.import()?;
        let is_clear = !import.owner.is_behind.load(Relaxed) && import.owner.is_alive();
        (is_clear || self.has_caught_up(import)).then_some(import)
    }

    #[cold]
    fn has_caught_up(&self, import: &Import) -> bool {
        self.endpoint.reactor().lock().buffers.has_caught_up(self.handle.address, import)
    }

    pub(crate) fn start<T>(
        &self,
        mut memory: Memory,
        layout: Layout,
        transfer: Transfer,
        conclude: fn(Ended) -> T,
    ) -> Operation<T> {
        if let Some(import) =
            self.direct().filter(|_| transfer.atomic().is_none_or(|atomic| is_native(layout, atomic)))
        {
            let result = import.transfer(&mut memory, layout, self.handle.len, transfer);
            return self.ended(memory, result, conclude);
        }
        Operation::start(self.endpoint.reactor(), memory, conclude, |state, id| {
            state.buffers.transfer(id, &self.handle, layout, transfer)
        })
    }

    /// An access that has been carried out directly.
    pub(crate) fn ended<T>(
        &self,
        memory: Memory,
        result: Result<()>,
        conclude: fn(Ended) -> T,
    ) -> Operation<T> {
        Operation::ended(Ended { memory, result, peer: self.handle.address, tag: 0 }, conclude)
            .after(Pause::in_turn())
    }

    pub(crate) fn update<T>(&self, update: Result<Update>, conclude: fn(Ended) -> T) -> Operation<T> {
        match update {
            Ok(Update { inputs, layout, transfer }) => {
                self.start(Memory::Vec(inputs), layout, transfer, conclude)
            }
            Err(error) => self.ended(Memory::None, Err(error), conclude),
        }
    }
}

impl Clone for Remote {
    fn clone(&self) -> Self {
        let (endpoint, import) = (self.endpoint.clone(), self.import.clone());
        Remote { endpoint, handle: self.handle, import, misses: self.misses.load(Relaxed).into() }
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("endpoint", &self.endpoint).field("handle", &self.handle).finish()
    }
}

pub(crate) fn old_value<T: Element>(mut ended: Ended) -> Result<T> {
    ended.result.map(|()| T::read_from_prefix(ended.memory.vec()).expect("the operand's place").0)
}
