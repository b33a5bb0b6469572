//! The processes that a launcher started together.

mod collectives;
mod launcher;
#[allow(unsafe_code)]
mod pmi;
#[allow(unsafe_code)]
mod pmix;

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use crate::{Address, Endpoint, Error, Peer, Result};

/// A fixed set of processes, numbered from 0, that all know each other's addresses. Clones are the same job.
///
/// Every rank makes the same *collective* calls, a [`Window`](crate::Window)'s included, in the same order.
/// If a rank dies, closes or drops such a call half-way, the job has failed: a call that needs that rank
/// returns [`Error::RankLost`] on every survivor, and so do all later ones.
///
/// ```
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let job = ripstop::Job::launched_with(ripstop::Endpoint::bind(ripstop::Address::LOOPBACK)?)?;
/// # /*
/// let job = ripstop::Job::from_launcher()?;
/// # */
/// let seed = job.broadcast(0, 1234u64).await?;
/// let ranks = job.allreduce(1usize, |a, b| a + b).await?;
/// assert_eq!((seed, ranks), (1234, job.size()));
/// job.barrier().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Job(Arc<Shared>);

struct Shared {
    endpoint: Endpoint,
    rank: usize,
    addresses: Vec<Address>,
    /// Numbers the collective calls.
    calls: AtomicU64,
    /// The rank that the job failed for.
    culprit: OnceLock<usize>,
}

impl Job {
    /// Joins the job that `mpiexec` or `srun` started, on a new endpoint. With no launcher, it is a job of one.
    ///
    /// It blocks until every rank has called it, and can be called once in a process, in place of `MPI_Init`.
    /// It speaks PMI-1 (MPICH's launcher, `srun --mpi=pmi2`), or loads `libpmix` (Open MPI's,
    /// `srun --mpi=pmix`).
    pub fn from_launcher() -> Result<Job> {
        Job::launched_with(Endpoint::builder().bind()?)
    }

    /// The same, on an endpoint of the caller's.
    pub fn launched_with(endpoint: Endpoint) -> Result<Job> {
        let addresses = launcher::exchange(endpoint.address())?;
        Job::from_addresses(endpoint, addresses)
    }

    /// A job with no launcher. Every rank passes the same list, of endpoints that are already open, and its
    /// rank is its endpoint's place there. An endpoint can be in one job in its life.
    pub fn from_addresses(endpoint: Endpoint, addresses: Vec<Address>) -> Result<Job> {
        let rank = addresses.iter().position(|&address| address == endpoint.address());
        let rank = rank.ok_or(Error::Invalid("the endpoint's address is not among the job's"))?;
        if addresses.iter().collect::<rustc_hash::FxHashSet<_>>().len() != addresses.len() {
            return Err(Error::Invalid(
                "two ranks have one address; across hosts, set FI_TCP_IFACE to a shared network",
            ));
        }
        if endpoint.reactor().has_job.swap(true, Relaxed) {
            return Err(Error::Invalid("the endpoint has been in a job already"));
        }
        endpoint.reactor().note_members(&addresses);
        Ok(Job(Arc::new(Shared {
            endpoint,
            rank,
            addresses,
            calls: AtomicU64::new(1),
            culprit: OnceLock::new(),
        })))
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.0.addresses.len()
    }

    /// Everybody's address, by rank.
    pub fn addresses(&self) -> &[Address] {
        &self.0.addresses
    }

    /// This rank's endpoint, which the program may use for anything else too.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// The peer with this rank.
    pub fn peer(&self, rank: usize) -> Result<Peer> {
        Ok(self.endpoint().peer(*self.addresses().get(rank).ok_or(NO_SUCH_RANK)?))
    }
}

pub(crate) const NO_SUCH_RANK: Error = Error::Invalid("the job has no such rank");

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
