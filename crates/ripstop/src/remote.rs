//! A peer's memory, as we may reach it.

use ripstop_memory::Operator;
use zerocopy::IntoBytes;

use crate::buffer::Memory;
use crate::buffer_table::{Ended, Transfer};
use crate::element::atomic;
use crate::operation::with_buffer;
use crate::{
    Buffer, BufferMut, Element, Endpoint, Error, Failed, Layout, Op, Operation, RegionHandle, Result,
};

/// A region that a peer has exposed, from [`Endpoint::remote`]. The peer's program takes no part.
///
/// Offsets and [`Layout`]s are in bytes, with at most 65,536 blocks in one access. An access ends when the
/// peer's memory has it, and those to one peer take effect in the order that they were started. A long read
/// may see what later writes do.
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
#[derive(Clone, Debug)]
pub struct Remote {
    endpoint: Endpoint,
    handle: RegionHandle,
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
        Remote { endpoint, handle }
    }

    /// What it was made from.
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

    pub(crate) fn start<T>(
        &self,
        memory: Memory,
        layout: Layout,
        transfer: Transfer,
        conclude: fn(Ended) -> T,
    ) -> Operation<T> {
        Operation::start(self.endpoint.reactor(), memory, conclude, |state, id| {
            state.buffers.transfer(id, &self.handle, layout, transfer)
        })
    }

    pub(crate) fn update<T>(&self, update: Result<Update>, conclude: fn(Ended) -> T) -> Operation<T> {
        match update {
            Ok(Update { inputs, layout, transfer }) => {
                self.start(Memory::Vec(inputs), layout, transfer, conclude)
            }
            Err(error) => {
                Operation::start(self.endpoint.reactor(), Memory::None, conclude, |_, _| Err(error))
            }
        }
    }
}

fn old_value<T: Element>(ended: Ended) -> Result<T> {
    ended.result.map(|()| T::read_from_prefix(ended.memory.bytes()).expect("the operand's place").0)
}
