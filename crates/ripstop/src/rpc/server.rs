//! Putting a server together.

use std::fmt;
use std::sync::Arc;

use async_lock::OnceCell;
use futures_util::future::BoxFuture;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::serving::Serving;
use super::wire::{Refusal, decode, encode};
use super::{Call, Limits, Method, SIZE_MAX};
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
    pub(super) handlers: FxHashMap<u64, Handler<S>>,
    pub(super) limits: Limits,
    pub(super) stop: Arc<OnceCell<()>>,
    /// A method that was given two handlers.
    duplicate: Option<&'static str>,
}

impl<S: Send + Sync + 'static> Server<S> {
    /// A server with no methods.
    pub fn new(state: S) -> Self {
        let (handlers, limits, stop) = Default::default();
        Server { state: Arc::new(state), handlers, limits, stop, duplicate: None }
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
        if self.handlers.insert(method.id, Arc::new(erased)).is_some() {
            self.duplicate = Some(method.name);
        }
        self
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
            handlers: self.handlers.clone(),
            stop: self.stop.clone(),
            ..*self
        }
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("methods", &self.handlers.len())
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}
