//! One-sided access across a job, in the manner of MPI.

mod epoch;
mod lock;

use std::fmt;
use std::marker::PhantomData;

use zerocopy::IntoBytes;

pub use self::epoch::Epoch;
pub use self::lock::{Lock, LockKind};
use crate::job::NO_SUCH_RANK;
use crate::{Access, Element, Job, Pages, Region, Remote, Result};

/// An array on each rank of a [`Job`], which every rank can read and update.
///
/// A window has no access methods of its own. They belong to an [`Epoch`], which a [`Fence`] or a [`Lock`]
/// opens and borrows the window for, so an access outside one does not compile.
///
/// Its memory is [`Pages`], so ranks on one host reach each other's arrays directly.
///
/// ```
/// use ripstop::{Op, Window};
///
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let job = ripstop::Job::launched_with(ripstop::Endpoint::bind(ripstop::Address::LOOPBACK)?)?;
/// let mut window = Window::new(&job, &[0u64; 4]).await?;
///
/// let mut epoch = window.fence().await?;
/// epoch.accumulate(0, 2..4, Op::Sum, &[1, 10]).await?;
/// epoch.fence().await?;
/// let sums = epoch.get(0, 2..4).await?;
/// epoch.close().await?;
///
/// assert_eq!(sums, [job.size() as u64, 10 * job.size() as u64]);
/// window.free().await?;
/// # Ok(()) }
/// ```
pub struct Window<T> {
    job: Job,
    memory: Region<Pages>,
    /// Who holds this rank's lock; see [`lock`].
    _locks: Region<Pages>,
    ranks: Vec<Target>,
    element: PhantomData<T>,
}

struct Target {
    memory: Remote,
    locks: Remote,
}

impl<T: Element> Window<T> {
    /// Makes a window in which this rank's array starts as a copy of `initial`. It is collective, and the
    /// ranks' arrays may differ in length.
    pub async fn new(job: &Job, initial: &[T]) -> Result<Window<T>> {
        let endpoint = job.endpoint();
        // The other ranks are waiting for this one.
        let allocate = |len| Pages::new(len).inspect_err(|_| _ = job.fail(job.rank()));
        let mut memory = allocate(size_of_val(initial))?;
        memory.copy_from_slice(initial.as_bytes());
        let memory = endpoint.expose(memory, Access::ReadWrite);
        let locks = endpoint.expose(allocate(lock::len(job.size()))?, Access::ReadWrite);
        let all = job.allgather((T::DATATYPE as u8, memory.handle(), locks.handle())).await?;
        if all.len() != job.size() || all.iter().any(|&(datatype, ..)| datatype != T::DATATYPE as u8) {
            return Err(crate::Error::Invalid("the ranks disagree on the type of a window's elements"));
        }
        let target =
            |(_, memory, locks)| Target { memory: endpoint.remote(memory), locks: endpoint.remote(locks) };
        let ranks = all.into_iter().map(target).collect();
        Ok(Window { job: job.clone(), memory, _locks: locks, ranks, element: PhantomData })
    }

    /// The number of elements on a rank.
    pub fn len(&self, rank: usize) -> Result<usize> {
        Ok(self.target(rank)?.memory.handle().len / size_of::<T>())
    }

    /// Opens an epoch in which every rank may access every other. It is collective.
    pub async fn fence(&mut self) -> Result<Fence<'_, T>> {
        self.job.barrier().await?;
        Ok(Fence(Epoch::new(self, 0..self.job.size())))
    }

    /// Waits for all ranks to finish with the window, and returns this rank's array. It is collective.
    ///
    /// Dropping a window frees it without waiting, and then the others' accesses to this rank fail.
    pub async fn free(self) -> Result<Vec<T>> {
        self.job.barrier().await?;
        let mut elements = vec![T::new_zeroed(); self.memory.handle().len / size_of::<T>()];
        self.memory.copy_out(0, elements.as_mut_bytes()).map(|()| elements)
    }

    #[inline]
    fn target(&self, rank: usize) -> Result<&Target> {
        match self.ranks.get(rank) {
            Some(target) => Ok(target),
            None => Err(NO_SUCH_RANK),
        }
    }
}

impl<T> fmt::Debug for Window<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("job", &self.job).finish_non_exhaustive()
    }
}

/// An [`Epoch`] that all ranks are in together, from [`Window::fence`].
///
/// Dropping it cancels the accesses since its last fence that have not ended.
#[derive(Debug)]
#[must_use = "dropping an epoch cancels its accesses"]
pub struct Fence<'w, T>(Epoch<'w, T>);

impl<T: Element> Fence<'_, T> {
    /// Returns once every rank's accesses so far have taken effect. It is collective.
    ///
    /// If a rank has died, it returns [`Error::RankLost`](crate::Error::RankLost) on every survivor.
    pub async fn fence(&mut self) -> Result<()> {
        let flushed = self.0.flush().await;
        // The others wait for this rank even if one of its own accesses was refused.
        self.0.window.job.barrier().await.and(flushed)
    }

    /// A last [fence](Fence::fence), which ends the epoch.
    pub async fn close(mut self) -> Result<()> {
        self.fence().await
    }
}

macro_rules! epochs {
    ($($guard:ident . $field:tt),*) => {$(
        impl<'w, T> std::ops::Deref for $guard<'w, T> {
            type Target = Epoch<'w, T>;

            fn deref(&self) -> &Epoch<'w, T> {
                &self.$field
            }
        }
    )*};
}
epochs!(Fence.0, Lock.epoch);
