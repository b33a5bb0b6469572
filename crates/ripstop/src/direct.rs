//! Accesses to a mapped region, which the caller's own thread carries out, with no lock.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll};

use ripstop_memory::{Atomic, Span, SpanMut};

use crate::buffer::Memory;
use crate::buffer_table::Transfer;
use crate::layout::{NO_MEMORY_FOR_READ, WRONG_LENGTH};
use crate::mapped::Import;
use crate::{Error, Layout, Outcome, Result};

/// A long access looks for a revocation after each part of at most this many blocks and bytes.
const PART_BLOCKS: usize = 1024;
const PART_BYTES: usize = 1 << 20;

/// Now and then lets the thread's other tasks run. A direct access ends at once, so a task that waits for another by repeating one
/// would keep its thread for ever. The default is ready at once.
#[derive(Default)]
#[must_use]
pub(crate) struct Pause(bool);

impl Pause {
    /// Counts an access.
    #[inline(always)]
    pub fn in_turn() -> Pause {
        const ACCESSES_PER_PAUSE: u32 = 512;
        thread_local!(static ACCESSES: Cell<u32> = const { Cell::new(0) });
        Pause(ACCESSES.replace(ACCESSES.get().wrapping_add(1)) % ACCESSES_PER_PAUSE == ACCESSES_PER_PAUSE - 1)
    }
}

impl Future for Pause {
    type Output = ();

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        if !std::mem::take(&mut self.0) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

/// Whether the processor updates each element in one step. For others the owner takes a lock of its own.
#[inline(always)]
pub(crate) fn is_native(layout: Layout, atomic: Atomic) -> bool {
    let size = atomic.datatype().size();
    size <= size_of::<u64>() && layout.is_aligned(size)
}

impl Import {
    /// Does to a buffer what the engine would. An atomic must be [native](is_native).
    pub(crate) fn transfer(
        &self,
        memory: &mut Memory,
        layout: Layout,
        region_len: usize,
        transfer: Transfer,
    ) -> Result<()> {
        if let Transfer::Read = transfer {
            memory.vec().clear();
        }
        layout.check(region_len)?;
        match transfer {
            Transfer::Read => {
                let bytes = memory.vec();
                bytes.try_reserve_exact(layout.len()).or(Err(NO_MEMORY_FOR_READ))?;
                self.get(layout, |piece| piece.append_to(bytes)).inspect_err(|_| bytes.clear())
            }
            Transfer::Fetch(atomic) => {
                let (offset, inputs) = (layout.single().expect("it fetches one element"), memory.vec());
                let old = self.fetch(offset, atomic, inputs)?.to_le_bytes();
                inputs[..layout.len()].copy_from_slice(&old[..layout.len()]);
                Ok(())
            }
            _ if memory.span().len() != layout.len() => Err(WRONG_LENGTH),
            _ => self.put(layout, transfer.atomic(), memory.span()),
        }
    }

    /// Gives `sink` each contiguous piece of a checked layout, in order. After an error they may hold anything.
    pub(crate) fn get(&self, layout: Layout, mut sink: impl FnMut(Span<'_>)) -> Result<()> {
        self.permits(layout.end(), false)?;
        in_parts(layout, |part| {
            self.read(part.len(), |memory| {
                part.pieces(usize::MAX)
                    .for_each(|(offset, packed)| sink(memory.skip(offset).take(packed.len())));
            })
        })
    }

    /// Copies `data`, which is as long as the checked layout, or with an `atomic` combines it with what is there.
    #[inline(always)]
    pub(crate) fn put(&self, layout: Layout, atomic: Option<Atomic>, data: Span<'_>) -> Result<()> {
        self.permits(layout.end(), true)?;
        match layout.single().filter(|_| data.len() <= PART_BYTES) {
            Some(offset) => self.write(data.len(), |memory| store(memory.skip(offset), atomic, data)),
            None => self.put_parts(layout, atomic, data),
        }
    }

    #[inline(never)]
    fn put_parts(&self, layout: Layout, atomic: Option<Atomic>, mut data: Span<'_>) -> Result<()> {
        in_parts(layout, |part| {
            self.write(part.len(), |memory| {
                for (offset, packed) in part.pieces(usize::MAX) {
                    store(memory.skip(offset), atomic, data.take(packed.len()));
                    data = data.skip(packed.len());
                }
            })
        })
    }

    /// Updates one [native](is_native) element, and returns the bits that it had. `inputs` is as for [`Atomic::apply`].
    #[inline(always)]
    pub(crate) fn fetch(&self, offset: usize, atomic: Atomic, inputs: &[u8]) -> Result<u64> {
        let size = atomic.datatype().size();
        self.permits(offset.saturating_add(size), true)?;
        self.write(size, |memory| atomic.apply_to_one(memory.skip(offset).take(size), inputs.into()))
    }
}

#[inline(always)]
fn store(place: SpanMut<'_>, atomic: Option<Atomic>, data: Span<'_>) {
    match atomic {
        None => _ = place.copy_from(data),
        Some(atomic) if data.len() == atomic.datatype().size() => {
            _ = atomic.apply_to_one(place.take(data.len()), data)
        }
        Some(atomic) => atomic.apply(place.take(data.len()), data, SpanMut::EMPTY),
    }
}

fn in_parts(layout: Layout, mut access: impl FnMut(Layout) -> Result<()>) -> Result<()> {
    layout.split(PART_BLOCKS, PART_BYTES).enumerate().try_for_each(|(index, part)| {
        access(part).map_err(|error| match error {
            Error::Denied(denial, _) if index > 0 => Error::Denied(denial, Outcome::Unknown),
            Error::Lost(peer, _) if index > 0 => Error::Lost(peer, Outcome::Unknown),
            error => error,
        })
    })
}
