//! Epochs that the target takes no part in.
//!
//! A rank's lock is a word that names its exclusive holder, and a flag for each shared holder. Each side
//! sets its own mark and then reads the other's. A count of readers would be smaller, but a waiter must
//! know whom it waits for, to notice if that rank dies.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Epoch, Window};
use crate::{Element, Op, Operation, Remote, Result};

/// The holder's rank plus one, or 0. The flags follow.
const WORD: usize = 0;
const FLAGS: usize = size_of::<u64>();

/// A waiter tries at least this often, and this long, without a pause. Then it pauses before each try.
const EAGER_TRIES: u32 = 32;
const EAGER_TIME: Duration = Duration::from_micros(50);
const PAUSE: Duration = Duration::from_micros(200);

/// The length of a lock. Zeros are one that nobody holds.
pub(super) fn len(ranks: usize) -> usize {
    FLAGS + ranks
}

/// Who else may hold a [`Lock`] on the same rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    /// Other shared holders. A rank that waits for an exclusive lock goes before later shared ones.
    Shared,
    /// Nobody.
    Exclusive,
}

/// An [`Epoch`] on the ranks that are locked, from [`Window::lock`] or [`Window::lock_all`].
///
/// Dropping it cancels the accesses that have not ended, and unlocks.
///
/// ```
/// # use ripstop::{LockKind, Window};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let job = ripstop::Job::launched_with(ripstop::Endpoint::bind(ripstop::Address::LOOPBACK)?)?;
/// let mut window = Window::new(&job, &[1.0f64]).await?;
/// let lock = window.lock(0, LockKind::Exclusive).await?;
/// let old = lock.get(0, 0..1).await?[0];
/// lock.put(0, 0..1, &[old / 2.0]).await?;
/// lock.unlock().await?;
/// # assert_eq!(window.free().await?, [0.5]);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "dropping a lock cancels its accesses"]
pub struct Lock<'w, T> {
    pub(super) epoch: Epoch<'w, T>,
    kind: LockKind,
    /// The ranks that may bear our mark.
    marked: Range<usize>,
}

impl<T: Element> Window<T> {
    /// Waits for the lock on one rank's array, which may be our own. If a holder dies, it returns
    /// [`Error::RankLost`](crate::Error::RankLost).
    pub async fn lock(&mut self, rank: usize, kind: LockKind) -> Result<Lock<'_, T>> {
        self.target(rank)?;
        self.lock_ranks(rank..rank + 1, kind).await
    }

    /// Waits for a shared lock on every rank. It is not collective.
    pub async fn lock_all(&mut self) -> Result<Lock<'_, T>> {
        self.lock_ranks(0..self.job.size(), LockKind::Shared).await
    }

    async fn lock_ranks(&self, ranks: Range<usize>, kind: LockKind) -> Result<Lock<'_, T>> {
        self.job.check()?;
        let mut lock =
            Lock { epoch: Epoch::new(self, ranks.clone()), kind, marked: ranks.start..ranks.start };
        for rank in ranks {
            lock.marked.end += 1;
            let (mut tries, mut since) = (0, None);
            while let Some(holder) = self.try_lock(&self.ranks[rank].locks, kind).await? {
                tries += 1;
                if tries > EAGER_TRIES && since.get_or_insert_with(Instant::now).elapsed() > EAGER_TIME {
                    self.job.watch(holder, PAUSE).await?;
                }
            }
        }
        Ok(lock)
    }

    /// Returns a rank that is in the way. An exclusive waiter keeps the word while the flags drain.
    async fn try_lock(&self, locks: &Remote, kind: LockKind) -> Result<Option<usize>> {
        let (job, own) = (&self.job, self.job.rank() as u64 + 1);
        let holder = |word: u64| word.checked_sub(1).filter(|_| word != own).map(|rank| rank as usize);
        if kind == LockKind::Exclusive {
            let (word, flags) =
                (locks.compare_and_swap(WORD, 0, own), locks.read(FLAGS..FLAGS + job.size(), Vec::new()));
            let (word, flags) = job.guard(async { Ok((word.await?, flags.await?)) }).await?;
            return Ok(holder(word).or_else(|| flags.iter().position(|&flag| flag != 0)));
        }
        let (flag, word) = (set_flag(locks, job.rank(), 1), locks.fetch_and_op(WORD, Op::Or, 0u64));
        let holder = holder(job.guard(async { flag.await.and(word.await) }).await?);
        if holder.is_some() {
            job.guard(set_flag(locks, job.rank(), 0)).await?;
        }
        Ok(holder)
    }
}

fn set_flag(locks: &Remote, rank: usize, value: u8) -> Operation<Result<()>> {
    locks.accumulate(FLAGS + rank..FLAGS + rank + 1, Op::Replace, &[value])
}

impl<T: Element> Lock<'_, T> {
    /// Returns once the accesses so far have taken effect.
    #[inline]
    pub async fn flush(&mut self) -> Result<()> {
        self.epoch.flush().await
    }

    /// Flushes, and unlocks.
    pub async fn unlock(mut self) -> Result<()> {
        self.flush().await?;
        while let Some(rank) = self.marked.clone().next() {
            self.epoch.window.job.guard(self.release(rank)).await?;
            self.marked.start += 1;
        }
        Ok(())
    }
}

impl<T> Lock<'_, T> {
    /// Takes our mark off, if it is there.
    fn release(&self, rank: usize) -> Operation<Result<()>> {
        let (locks, own) = (&self.epoch.window.ranks[rank].locks, self.epoch.window.job.rank());
        match self.kind {
            LockKind::Shared => set_flag(locks, own, 0),
            LockKind::Exclusive => {
                locks.update(crate::remote::Update::swap(WORD, own as u64 + 1, 0), |ended| ended.result)
            }
        }
    }
}

impl<T> Drop for Lock<'_, T> {
    fn drop(&mut self) {
        self.epoch.cancel();
        self.marked.clone().for_each(|rank| self.release(rank).detach());
    }
}
