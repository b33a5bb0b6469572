//! Putting a server together.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use async_lock::OnceCell;
use futures_util::future::BoxFuture;
use ripstop_runtime::lock;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::counters::Totals;
use super::middleware::Middleware;
use super::serving::Serving;
use super::wire::{Refusal, decode, encode};
use super::{Call, Counters, Limits, Method, Next, Reply, SIZE_MAX};
use crate::{Endpoint, Error, Result};

/// Takes a call and the bytes that end with its arguments, from an offset on. It yields the encoded reply.
pub(super) type Handler<S> =
    Arc<dyn Fn(Call<S>, Vec<u8>, usize) -> BoxFuture<'static, Vec<u8>> + Send + Sync>;

/// Methods, their handlers, and a state `S` that those share. Clones are the same server.
///
/// Handlers run concurrently inside the future of [`Server::serve`], on whichever executor polls that, so
/// they may use its timers and files, and should not block it.
pub struct Server<S> {
    pub(super) state: Arc<S>,
    pub(super) methods: Vec<(&'static str, Handler<S>)>,
    /// The place of each method, by its id.
    pub(super) places: FxHashMap<u64, usize>,
    pub(super) middleware: Arc<[Middleware<S>]>,
    pub(super) totals: Arc<Mutex<Totals>>,
    pub(super) limits: Limits,
    pub(super) stop: Arc<OnceCell<()>>,
    /// A method that was given two handlers.
    duplicate: Option<&'static str>,
}

impl<S: Send + Sync + 'static> Server<S> {
    /// A server with no methods.
    pub fn new(state: S) -> Self {
        let (methods, places, middleware, totals, limits, stop) = Default::default();
        Server { state: Arc::new(state), methods, places, middleware, totals, limits, stop, duplicate: None }
    }

    /// Adds a method. The handler is an `async fn(Call<S>, A) -> R`, or a closure like one.
    #[must_use]
    pub fn handle<A, R, F>(
        mut self,
        method: Method<A, R>,
        handler: impl Fn(Call<S>, A) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + Send + 'static,
        R: Serialize + 'static,
        F: Future<Output = R> + Send + 'static,
    {
        let erased = move |call, bytes: Vec<u8>, start: usize| -> BoxFuture<'static, Vec<u8>> {
            let handler = handler.clone();
            Box::pin(async move {
                let Some(arguments) = decode(&bytes[start..]) else { return Refusal::BadArguments.encode() };
                drop(bytes);
                let reply = encode(&Ok::<R, Refusal>(handler(call, arguments).await), Vec::with_capacity(24));
                reply
                    .filter(|reply| reply.len() - 1 <= SIZE_MAX)
                    .unwrap_or_else(|| Refusal::BadReply.encode())
            })
        };
        if self.places.insert(method.id, self.methods.len()).is_some() {
            self.duplicate = Some(method.name);
        }
        self.methods.push((method.name, Arc::new(erased)));
        self
    }

    /// Puts an `async fn(Call<S>, Next<S>) -> Reply` around the handlers of all methods, those added later
    /// included. The first middleware to be added is the outermost.
    ///
    /// It runs when a call starts, before long arguments are fetched. It does not see a call that ends before
    /// that, or whose method is unknown.
    ///
    /// ```
    /// # use ripstop::rpc::Server;
    /// let server = Server::new(()).middleware(async |call, next| {
    ///     if call.metadata().get("tenant").is_none() {
    ///         return next.refuse("name a tenant");
    ///     }
    ///     let reply = next.run().await;
    ///     println!("{} from {:?}: {:?}", call.method(), call.client(), reply.ending());
    ///     reply
    /// });
    /// ```
    #[must_use]
    pub fn middleware<F>(self, middleware: impl Fn(Call<S>, Next<S>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        let erased: Middleware<S> = Arc::new(move |call, next| Box::pin(middleware(call, next)));
        Server { middleware: self.middleware.iter().cloned().chain([erased]).collect(), ..self }
    }

    /// Sets how much each endpoint that it serves takes on at once.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Server { limits, ..self }
    }

    /// What it was made with.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// What has become of its calls, on all the endpoints that it serves or has served.
    pub fn counters(&self) -> Counters {
        lock(&self.totals).sum()
    }

    /// The same for each method, by name. Calls of unknown methods are only in [`Server::counters`].
    pub fn counters_by_method(&self) -> BTreeMap<&'static str, Counters> {
        let idle = self.methods.iter().map(|&(name, _)| (name, Counters::default()));
        let served = lock(&self.totals).by_method();
        idle.chain(served.into_iter().filter_map(|(name, counters)| Some((name?, counters)))).collect()
    }

    /// Answers the calls that come to an endpoint, until the server has [shut down](Server::shut_down). It
    /// fails if the endpoint closes, or already has a server.
    ///
    /// Dropping the future drops the handlers. Their clients wait until the endpoint closes, or time out.
    pub fn serve(&self, endpoint: &Endpoint) -> impl Future<Output = Result<()>> + Send + use<S> {
        let serving = match self.duplicate {
            Some(name) => Err(Error::setup(format_args!("the method \"{name}\" has two handlers"))),
            None => self.limits.check().and_then(|()| Serving::new(self.clone(), endpoint)),
        };
        async move { serving?.run().await }
    }

    /// Serves each endpoint on a thread of its own, with no executor, and blocks until all have ended. With
    /// an endpoint for each core, the threads share nothing but the state.
    pub fn serve_on_threads(&self, endpoints: &[Endpoint]) -> Result<()> {
        let futures: Vec<_> = endpoints.iter().map(|endpoint| self.serve(endpoint)).collect();
        std::thread::scope(|scope| {
            let threads = futures
                .into_iter()
                .map(|future| scope.spawn(|| crate::block_on(future).inspect_err(|_| self.shut_down())));
            let threads: Vec<_> = threads.collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    /// Turns new calls away with [`ShuttingDown`](super::Error::ShuttingDown), and lets serving end once
    /// those that were taken have been answered.
    pub fn shut_down(&self) {
        let _ = self.stop.set_blocking(());
    }
}

impl<S> Clone for Server<S> {
    fn clone(&self) -> Self {
        Server {
            state: self.state.clone(),
            methods: self.methods.clone(),
            places: self.places.clone(),
            middleware: self.middleware.clone(),
            totals: self.totals.clone(),
            stop: self.stop.clone(),
            ..*self
        }
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("methods", &self.methods.len())
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
