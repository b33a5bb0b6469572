//! A call to every member, down a tree.
//!
//! A request lists the members that its receiver is to pass it on to, so the tree does not depend on their
//! views, and the caller need not be a member.

use std::fmt;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{Either, join, join_all, select};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Group, Member, View};
use crate::rpc::{self, Call, Client, Guarded, Metadata, Method, Server, bounded_by_caller, decode, encode};
use crate::timer::{Sleep, after};
use crate::{Endpoint, Outcome};

/// A member passes a call on to this many others.
const FAN_OUT: usize = 8;

/// A method for a whole group: each member takes an `A` and replies with an `R`, and the replies are reduced
/// to one on their way up.
///
/// ```
/// use ripstop::group::{Collective, Group};
/// use ripstop::rpc::Server;
/// use std::time::Duration;
///
/// const FREE_SPACE: Collective<(), u64> = Collective::new("free_space", |a, b| a + b);
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let endpoint = ripstop::Endpoint::bind(ripstop::Address::LOOPBACK)?;
/// let server = Server::new(()).handle_collective(FREE_SPACE, async |_call, ()| 4096);
/// tokio::spawn(server.serve(&endpoint));
///
/// let group = Group::named("store").create(&endpoint)?;
/// let gathered = group.call(FREE_SPACE, &(), Duration::from_secs(5)).await?;
/// assert_eq!((gathered.value, gathered.missing), (Some(4096), vec![]));
/// # Ok(()) }
/// ```
pub struct Collective<A, R> {
    name: &'static str,
    relay: Method<Relay, Gathered<R>>,
    reduce: fn(R, R) -> R,
    arguments: std::marker::PhantomData<fn(A)>,
}

/// What came of a collective call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gathered<R> {
    /// The replies reduced in order of rank, unless there were none.
    pub value: Option<R>,
    /// The ranks whose replies are not in it, in order. Each may or may not have run the handler. A member
    /// that stops or dies with the call in hand takes those below it in the tree along.
    pub missing: Vec<usize>,
}

/// What the calls to all branches have in common.
#[derive(Clone, Copy)]
struct Fanout<'a> {
    endpoint: &'a Endpoint,
    arguments: &'a Bytes,
    metadata: &'a Metadata,
    deadline: Instant,
}

#[derive(Serialize, Deserialize)]
struct Relay {
    /// The receiver, and then those that it answers for.
    members: Vec<Member>,
    arguments: Bytes,
}

impl<A, R> Collective<A, R> {
    /// `reduce` must be associative. The name must differ from those of the server's other methods.
    pub const fn new(name: &'static str, reduce: fn(R, R) -> R) -> Self {
        Collective { name, relay: Method::new(name), reduce, arguments: std::marker::PhantomData }
    }
}

impl<A, R: DeserializeOwned> Collective<A, R> {
    async fn scatter(self, members: &[Member], fanout: Fanout<'_>) -> Gathered<R> {
        let branches = members.chunks(members.len().div_ceil(FAN_OUT).max(1));
        let answers = join_all(branches.map(|branch| self.call_branch(branch, fanout))).await;
        answers.into_iter().fold(Gathered::without(&[]), |lower, higher| self.merge(lower, higher))
    }

    /// If the first member certainly never took the call, the next takes its place.
    async fn call_branch(self, branch: &[Member], fanout: Fanout<'_>) -> Gathered<R> {
        let Fanout { endpoint, arguments, metadata, deadline } = fanout;
        for (skipped, head) in branch.iter().enumerate() {
            let relay = Relay { members: branch[skipped..].to_vec(), arguments: arguments.clone() };
            let client =
                Client::new(endpoint, head.address).with_deadline(deadline).with_metadata(metadata.iter());
            match client.call(self.relay, &relay).await {
                Ok(answer) => return self.merge(Gathered::without(&branch[..skipped]), answer),
                Err(error) if error.outcome() == Outcome::NeverLeft && Instant::now() < deadline => {}
                Err(_) => break,
            }
        }
        Gathered::without(branch)
    }

    fn merge(self, mut lower: Gathered<R>, higher: Gathered<R>) -> Gathered<R> {
        lower.missing.extend(higher.missing);
        Gathered {
            value: lower.value.into_iter().chain(higher.value).reduce(self.reduce),
            missing: lower.missing,
        }
    }
}

impl<R> Gathered<R> {
    fn without(members: &[Member]) -> Self {
        Gathered { value: None, missing: members.iter().map(|member| member.rank).collect() }
    }
}

impl View {
    /// Calls every member of this view at most once, from any endpoint. It ends within `timeout`, and fails
    /// only if the arguments cannot be sent at all.
    pub async fn call<A: Serialize, R: DeserializeOwned>(
        &self,
        endpoint: &Endpoint,
        method: Collective<A, R>,
        arguments: &A,
        timeout: Duration,
    ) -> Result<Gathered<R>, rpc::Error> {
        self.gather(endpoint, method, arguments, &Metadata::default(), timeout).await
    }

    /// The same, with [metadata](Client::with_metadata) that every member gets. One whose middleware refuses the
    /// call is missing from the result.
    pub async fn call_with_metadata<A: Serialize, R: DeserializeOwned>(
        &self,
        endpoint: &Endpoint,
        method: Collective<A, R>,
        arguments: &A,
        metadata: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
        timeout: Duration,
    ) -> Result<Gathered<R>, rpc::Error> {
        let metadata = Metadata::default().with(metadata);
        self.gather(endpoint, method, arguments, &metadata, timeout).await
    }

    async fn gather<A: Serialize, R: DeserializeOwned>(
        &self,
        endpoint: &Endpoint,
        method: Collective<A, R>,
        arguments: &A,
        metadata: &Metadata,
        timeout: Duration,
    ) -> Result<Gathered<R>, rpc::Error> {
        metadata.check()?;
        let arguments =
            Bytes::from(encode(arguments, Vec::new()).ok_or(rpc::Error::BadArguments(method.name))?);
        if arguments.len() > rpc::SIZE_MAX {
            return Err(rpc::Error::TooLarge(arguments.len()));
        }
        let deadline = bounded_by_caller(after(Instant::now(), timeout));
        Ok(method
            .scatter(&self.members, Fanout { endpoint, arguments: &arguments, metadata, deadline })
            .await)
    }
}

impl Group {
    /// [`View::call`] on the current view, which includes this member.
    pub async fn call<A: Serialize, R: DeserializeOwned>(
        &self,
        method: Collective<A, R>,
        arguments: &A,
        timeout: Duration,
    ) -> Result<Gathered<R>, rpc::Error> {
        self.view().call(&self.shared.endpoint, method, arguments, timeout).await
    }
}

impl<S: Send + Sync + 'static> Server<S> {
    /// Adds a collective method, which the server also passes on down the tree.
    ///
    /// Each level keeps an eighth of the time that is left, so that it can still answer for the others when
    /// its own handler, or a member below it, is late.
    #[must_use]
    pub fn handle_collective<A, R, F>(
        self,
        method: Collective<A, R>,
        handler: impl Fn(Call<S>, A) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + Send + 'static,
        R: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = R> + Send + 'static,
    {
        self.handle(method.relay, move |call: Call<S>, Relay { members, arguments }| {
            let handler = handler.clone();
            async move {
                let (endpoint, (own, below)) =
                    (call.endpoint().clone(), members.split_at(members.len().min(1)));
                let deadline =
                    call.deadline() - call.deadline().saturating_duration_since(Instant::now()) / 8;
                let metadata = &call.metadata().clone();
                let fanout = Fanout { endpoint: &endpoint, arguments: &arguments, metadata, deadline };
                let (call, encoded) = (call.ending_at(deadline), arguments.clone());
                let work = Guarded::new(
                    Box::pin(async move { Some(handler(call, decode(&encoded)?).await) }),
                    deadline,
                );
                let work = select(work, Sleep::until(endpoint.reactor(), deadline));
                match join(method.scatter(below, fanout), work).await {
                    (below, Either::Left((Some(value @ Some(_)), _))) => {
                        method.merge(Gathered { value, missing: Vec::new() }, below)
                    }
                    (below, _) => method.merge(Gathered::without(own), below),
                }
            }
        })
    }
}

impl<A, R> Clone for Collective<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Collective<A, R> {}

impl<A, R> fmt::Debug for Collective<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Collective").field(&self.name).finish()
    }
}
