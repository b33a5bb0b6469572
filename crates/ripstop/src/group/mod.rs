//! Named groups of processes that notice each other's failures, and calls to all of them at once.
//!
//! Members probe each other by the SWIM protocol, on a thread of the group's own, so a busy program is not
//! taken for a dead one. With the default period a process that dies is out of every [`View`] in about a
//! second, and one that is stopped or cut off in 4 s or so; it comes back by itself when it can.
//!
//! Views converge once the faults stop, but this is **not consensus**: each side of a partition goes on with
//! a view of its own.
//!
//! ```
//! use ripstop::group::{Change, Group};
//! use ripstop::{Address, Endpoint};
//!
//! # #[tokio::main] async fn main() -> ripstop::Result<()> {
//! let (first, second) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
//! let founder = Group::named("store").create(&first)?;
//! let mut changes = founder.changes();
//!
//! let joiner = Group::named("store").join(&second, first.address()).await?;
//! assert!(matches!(changes.next().await, Some(Change::Joined(member)) if member.rank == 1));
//! assert_eq!(founder.view(), joiner.view());
//! # Ok(()) }
//! ```

mod collective;
mod driver;
mod view;

use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use futures_util::future::{Either, join_all, select};
use ripstop_membership::{Membership, RANKS_MAX};
use ripstop_runtime::{random, spawn};

pub use self::collective::{Collective, Gathered};
use self::driver::Shared;
pub use self::view::{Change, Changes, Member, View};
use crate::message::{Channel, name_hash};
use crate::reactor::Mailbox;
use crate::timer::{Sleep, after};
use crate::{Address, Endpoint, Error, Job, Outcome, Result};

/// A whole table of the largest group, with IPv6 addresses.
const PACKET_MAX: usize = 64 * RANKS_MAX;

/// How many periods a joiner waits: long enough for a dead member that hands out ranks to be evicted.
const JOIN_PERIODS: u32 = 100;

/// How to enter a group, from [`Group::named`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    name: String,
    period: Duration,
}

impl Builder {
    /// The time between a member's probes, which all the others scale with: from 1 ms to a minute, and
    /// 200 ms by default. All members should use the same.
    pub fn period(self, period: Duration) -> Self {
        Builder { period, ..self }
    }

    /// Starts a group whose only member, and so its first seed, is this endpoint.
    pub fn create(&self, endpoint: &Endpoint) -> Result<Group> {
        self.start(endpoint, Membership::found(&[endpoint.address()], 0, seed()))
    }

    /// Makes a group of a job's processes, with the same ranks. It is collective. Others may join later,
    /// and the group outlives the failures that end the job.
    pub async fn form(&self, job: &Job) -> Result<Group> {
        if job.size() > RANKS_MAX {
            return Err(Error::Invalid("a group has at most 65,536 members"));
        }
        job.barrier().await?;
        self.start(job.endpoint(), Membership::found(job.addresses(), job.rank() as u32, seed()))
    }

    /// Joins through any member. An address that has been a member before gets its old rank.
    ///
    /// It fails at once if nothing is at `seed`, and times out after 100 periods if no group of this name is.
    pub async fn join(&self, endpoint: &Endpoint, seed: Address) -> Result<Group> {
        let group = self.start(endpoint, Membership::join(endpoint.address(), seed, self::seed()))?;
        let deadline = after(Instant::now(), JOIN_PERIODS * self.period);
        // The members ignore an empty packet.
        endpoint.send_own(seed, group.shared.tag, "").deadline(deadline).await?;
        let outcome = match select(group.shared.welcomed(), Sleep::until(endpoint.reactor(), deadline)).await
        {
            Either::Left((true, _)) => Ok(()),
            _ if Instant::now() < deadline => Err(Error::Cancelled(Outcome::Unknown)),
            _ => Err(Error::setup(format_args!(
                "{seed:?} has not let us in; is it in a group named \"{}\"?",
                self.name
            ))),
        };
        outcome.map(|()| group)
    }

    fn start(&self, endpoint: &Endpoint, membership: Membership<Address>) -> Result<Group> {
        if !(Duration::from_millis(1)..=Duration::from_secs(60)).contains(&self.period) {
            return Err(Error::Invalid("a group's period must be from 1 ms to a minute"));
        }
        let tag = Channel::Group.tag(name_hash(&self.name));
        let mailbox = Mailbox::open(
            endpoint.reactor(),
            tag.into(),
            PACKET_MAX,
            "the endpoint is in a group of that name already",
        )?;
        let shared = Arc::new(Shared::new(endpoint.clone(), tag, self.period, membership));
        let own = shared.clone();
        let thread = spawn("ripstop-group", move || own.run(mailbox)).map_err(Error::setup)?;
        Ok(Group { shared, name: self.name.clone(), thread: Some(thread) })
    }
}

fn seed() -> u64 {
    u64::from_ne_bytes(random())
}

/// This process's membership of a group. Dropping it leaves the group, without waiting to be heard.
pub struct Group {
    shared: Arc<Shared>,
    name: String,
    thread: Option<JoinHandle<()>>,
}

impl Group {
    /// The way into the group with this name. An endpoint can be in several groups.
    pub fn named(name: &str) -> Builder {
        Builder { name: name.into(), period: Duration::from_millis(200) }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This member's rank, which it keeps through evictions. It changes only if both sides of a partition
    /// gave it to a newcomer: one of the two then gets another.
    pub fn rank(&self) -> usize {
        self.shared.lock().rank
    }

    /// The members, as far as this one knows.
    pub fn view(&self) -> View {
        View::of(&self.shared.lock().membership)
    }

    /// How the view changes from now on.
    pub fn changes(&self) -> Changes {
        Changes::new(self.shared.clone())
    }

    /// Tells a few members that this one is going, so that the others see it as [`Change::Left`].
    pub async fn leave(self) {
        join_all(self.shared.leave()).await;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.shared.leave().into_iter().for_each(crate::Operation::detach);
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("name", &self.name).field("rank", &self.rank()).finish()
    }
}
