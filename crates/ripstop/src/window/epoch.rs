//! The accesses that an epoch allows.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicUsize, fence};
use std::sync::{Mutex, PoisonError};
use std::task::Poll;

use ripstop_memory::{Operator, SpanMut};
use ripstop_runtime::lock;
use zerocopy::IntoBytes;

use super::Window;
use crate::buffer::Memory;
use crate::buffer_table::Transfer;
use crate::direct::Pause;
use crate::element::atomic;
use crate::layout::WRONG_LENGTH;
use crate::mapped::Import;
use crate::remote::{Update, old_value};
use crate::{Element, Error, Layout, Op, Operation, Remote, Result};

/// A long access goes in parts of at most this many blocks and bytes.
const PART_BLOCKS: usize = 256;
const PART_BYTES: usize = 256 << 10;

/// With this many parts unfinished, the next waits: 65,536 engine operations, or 64 MiB of copies.
const PARTS_MAX: usize = 256;

/// After so many bytes, direct puts are confirmed without a flush, so that `ripstop top` sees them.
const STORED_MAX: usize = 64 << 10;

/// The right to access a [`Window`], which a [`Fence`](super::Fence) or a [`Lock`](super::Lock) gives.
///
/// Indices and [`Layout`]s count elements. [`put`](Epoch::put) and [`accumulate`](Epoch::accumulate) copy
/// their data and return; they have taken effect after the next fence, flush or unlock, which also reports
/// their errors. One rank's accesses to one target take effect in order. Dropping one of these futures
/// leaves any part of its access done.
pub struct Epoch<'w, T> {
    pub(super) window: &'w Window<T>,
    ranks: Range<usize>,
    unfinished: Mutex<Unfinished>,
    /// For each of those ranks: 0 unless it is among the `mapped`, and then one more than the bytes that have been stored there and
    /// not confirmed. Threads that race may lose each other's part of the count, which only the statistics would miss.
    stored: Box<[AtomicUsize]>,
}

#[derive(Default)]
struct Unfinished {
    parts: VecDeque<Operation<Result<()>>>,
    /// The first since the last flush.
    error: Option<Error>,
    /// The ranks whose arrays the epoch has written directly.
    mapped: Vec<usize>,
}

impl<'w, T: Element> Epoch<'w, T> {
    pub(super) fn new(window: &'w Window<T>, ranks: Range<usize>) -> Self {
        let stored = ranks.clone().map(|_| AtomicUsize::new(0)).collect();
        Epoch { window, ranks, unfinished: Mutex::default(), stored }
    }

    /// Starts to write `data` to a rank.
    #[inline]
    pub fn put(
        &self,
        rank: usize,
        layout: impl Into<Layout>,
        data: &[T],
    ) -> impl Future<Output = Result<()>> {
        let (layout, mut general) = (layout.into(), None);
        // An `async fn` would not be inlined, and handing its result back would double the time.
        std::future::poll_fn(
            #[inline(always)]
            move |context| match general.is_none() && self.try_store(rank, layout, data) {
                true => Poll::Ready(Ok(())),
                false => (general
                    .get_or_insert_with(|| Box::pin(self.start(rank, layout, Transfer::Write, data))))
                .as_mut()
                .poll(context),
            },
        )
    }

    /// The commonest put: one short block of a mapped array. Its fence would cost more than all the rest, and so is left to the flush.
    #[inline(always)]
    fn try_store(&self, rank: usize, layout: Layout, data: &[T]) -> bool {
        let (Some(index), Some(stored)) =
            (layout.single(), self.stored.get(rank.wrapping_sub(self.ranks.start)))
        else {
            return false;
        };
        let before = stored.load(Relaxed);
        if (1..STORED_MAX).contains(&before)
            && layout.len() == data.len()
            && self.window.job.check().is_ok()
            && let Some(import) = self.window.ranks[rank].memory.direct()
            && import.try_store(index.saturating_mul(size_of::<T>()), data.as_bytes().into())
        {
            stored.store(before + size_of_val(data), Relaxed);
            return true;
        }
        false
    }

    /// Starts to combine a rank's elements with `data`. Each element changes atomically.
    #[inline]
    pub async fn accumulate(&self, rank: usize, layout: impl Into<Layout>, op: Op, data: &[T]) -> Result<()> {
        self.start(rank, layout.into(), Transfer::Update(atomic::<T>(op.into())?), data).await
    }

    /// Reads from a rank. Join several to overlap them.
    pub async fn get(&self, rank: usize, layout: impl Into<Layout>) -> Result<Vec<T>> {
        let (remote, layout) = self.reach(rank, layout.into())?;
        let mut elements = vec![T::new_zeroed(); layout.len() / size_of::<T>()];
        if let Some(import) = remote.direct() {
            // Other ranks must see our earlier puts before this sees anything.
            fence(SeqCst);
            let (bytes, mut done) = (elements.as_mut_bytes(), 0);
            self.checked(
                import.get(layout, |piece| done += SpanMut::from(&mut bytes[done..]).copy_from(piece)),
            )?;
            Pause::in_turn().await;
            return Ok(elements);
        }
        let (mut parts, mut reads, mut done) = (layout.split(PART_BLOCKS, PART_BYTES), VecDeque::new(), 0);
        loop {
            reads.extend(parts.by_ref().take(16 - reads.len()).map(|part| remote.read(part, Vec::new())));
            let Some(read) = reads.pop_front() else { return Ok(elements) };
            let bytes = self.window.job.guard(async { Ok(read.await?) }).await?;
            elements.as_mut_bytes()[done..][..bytes.len()].copy_from_slice(&bytes);
            done += bytes.len();
        }
    }

    /// Combines one of a rank's elements with `operand`, and returns its old value.
    #[inline]
    pub async fn fetch_and_op(&self, rank: usize, index: usize, op: Op, operand: T) -> Result<T> {
        self.fetch(rank, index, op.into(), [operand]).await
    }

    /// Replaces one of a rank's elements with `new` if it equals `expected`, and returns its old value.
    #[inline]
    pub async fn compare_and_swap(&self, rank: usize, index: usize, expected: T, new: T) -> Result<T> {
        self.fetch(rank, index, Operator::SwapIfEqual, [new, expected]).await
    }

    #[inline(always)]
    async fn fetch<const N: usize>(
        &self,
        rank: usize,
        index: usize,
        operator: Operator,
        inputs: [T; N],
    ) -> Result<T> {
        let (remote, offset) = (self.remote(rank)?, index.saturating_mul(size_of::<T>()));
        let Some(import) = remote.direct().filter(|_| size_of::<T>() <= size_of::<u64>()) else {
            return self
                .window
                .job
                .guard(remote.update(Update::fetch(offset, operator, &inputs), old_value))
                .await;
        };
        let old = self.checked(import.fetch(offset, atomic::<T>(operator)?, inputs.as_bytes()))?;
        Pause::in_turn().await;
        Ok(T::read_from_prefix(&old.to_le_bytes()).expect("it is no longer than that").0)
    }

    /// The outcome of a direct access. Losing a rank fails the job.
    #[inline(always)]
    fn checked<V>(&self, outcome: Result<V>) -> Result<V> {
        outcome.map_err(|error| self.window.job.blame(error))
    }

    /// Fills `out` from this rank's own array, by a plain copy that does not wait for unfinished accesses.
    pub fn read_local(&self, index: usize, out: &mut [T]) -> Result<()> {
        self.remote(self.window.job.rank())?;
        self.window.memory.copy_out(index.saturating_mul(size_of::<T>()), out.as_mut_bytes())
    }

    /// Copies `data` into this rank's own array, in the same way.
    pub fn write_local(&self, index: usize, data: &[T]) -> Result<()> {
        self.remote(self.window.job.rank())?;
        self.window.memory.copy_in(index.saturating_mul(size_of::<T>()), data.as_bytes())
    }

    #[inline(always)]
    fn remote(&self, rank: usize) -> Result<&'w Remote> {
        self.window.job.check()?;
        let target = self.window.target(rank)?;
        if self.ranks.contains(&rank) {
            Ok(&target.memory)
        } else {
            Err(Error::Invalid("the lock is on another rank"))
        }
    }

    /// The layout comes back in bytes, and checked as a whole, so that no part of a bad access is done.
    #[inline(always)]
    fn reach(&self, rank: usize, layout: Layout) -> Result<(&'w Remote, Layout)> {
        let (remote, layout) = (self.remote(rank)?, layout.scaled(size_of::<T>()));
        layout.check(remote.handle().len).map(|()| (remote, layout))
    }

    #[inline(always)]
    async fn start(&self, rank: usize, layout: Layout, transfer: Transfer, data: &[T]) -> Result<()> {
        let ((remote, layout), data) = (self.reach(rank, layout)?, data.as_bytes());
        if data.len() != layout.len() {
            return Err(WRONG_LENGTH);
        }
        let atomic = transfer.atomic();
        let Some(import) = remote.direct().filter(|_| atomic.is_none() || size_of::<T>() <= size_of::<u64>())
        else {
            return self.post(remote, layout, transfer, data).await;
        };
        let outcome = import.put(layout, atomic, data.into());
        if let Err(error) =
            if atomic.is_none() { outcome.and(self.begin_storing(rank, import)) } else { outcome }
        {
            self.keep_error(error)?;
        }
        Pause::in_turn().await;
        Ok(())
    }

    /// Lets [`Epoch::try_store`] take a rank, for the first time or again.
    fn begin_storing(&self, rank: usize, import: &Import) -> Result<()> {
        match self.stored[rank - self.ranks.start].swap(1, Relaxed) {
            0 => {
                lock(&self.unfinished).mapped.push(rank);
                Ok(())
            }
            stored => import.confirm(stored - 1),
        }
    }

    /// The next flush reports it, unless it is the loss of a rank.
    #[cold]
    fn keep_error(&self, error: Error) -> Result<()> {
        match self.window.job.blame(error) {
            lost @ Error::RankLost(_) => return Err(lost),
            error => lock(&self.unfinished).error.get_or_insert(error),
        };
        Ok(())
    }

    async fn post(&self, remote: &Remote, layout: Layout, transfer: Transfer, mut rest: &[u8]) -> Result<()> {
        for part in layout.split(PART_BLOCKS, PART_BYTES) {
            self.wait_until_at_most(PARTS_MAX - 1).await?;
            let bytes = rest.split_off(..part.len()).expect("the parts add up to the layout");
            let started = remote.start(Memory::Vec(bytes.to_vec()), part, transfer, |ended| ended.result);
            lock(&self.unfinished).parts.push_back(started);
        }
        Ok(())
    }

    /// A part stays in the queue while it is awaited, so that dropping this future cancels nothing.
    async fn wait_until_at_most(&self, count: usize) -> Result<()> {
        let wait = std::future::poll_fn(|context| {
            let mut unfinished = lock(&self.unfinished);
            while unfinished.parts.len() > count {
                let result = std::task::ready!(std::pin::Pin::new(&mut unfinished.parts[0]).poll(context));
                unfinished.parts.pop_front();
                match result {
                    Err(lost @ (Error::Lost(..) | Error::Unreachable(_))) => return Err(lost).into(),
                    result => unfinished.error = unfinished.error.take().or(result.err()),
                }
            }
            Ok(()).into()
        });
        self.window.job.guard(wait).await
    }

    #[inline(always)]
    pub(super) async fn flush(&mut self) -> Result<()> {
        self.window.job.check()?;
        for index in 0..self.unfinished().mapped.len() {
            let rank = self.unfinished().mapped[index];
            if let stored @ 2.. = std::mem::replace(self.stored[rank - self.ranks.start].get_mut(), 1)
                && let Some(Err(error)) =
                    self.window.ranks[rank].memory.import().map(|import| import.confirm(stored - 1))
            {
                self.keep_error(error)?;
            }
        }
        if !self.unfinished().parts.is_empty() {
            self.wait_until_at_most(0).await?;
        }
        self.unfinished().error.take().map_or(Ok(()), Err)
    }
}

impl<T> Epoch<'_, T> {
    pub(super) fn cancel(&mut self) {
        self.unfinished().parts.clear();
    }

    #[inline(always)]
    fn unfinished(&mut self) -> &mut Unfinished {
        self.unfinished.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> fmt::Debug for Epoch<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch").field("ranks", &self.ranks).finish_non_exhaustive()
    }
}
