//! What a handler is given, and what it is wrapped in.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;

use super::{Bulk, Metadata};
use crate::{Address, Buffer, BufferMut, Endpoint, Failed, Layout, Operation, Result};

/// What the handlers on one endpoint share.
pub(super) struct Site<S> {
    pub endpoint: Endpoint,
    pub state: Arc<S>,
}

/// The call that a handler is answering, on a server whose state is an `S`.
///
/// A handler replies by returning, and so exactly once. It is **dropped** where it waits if the client
/// cancels, dies or closes, or the deadline passes; that cancels its transfers and its own calls too. Work
/// that must not stop half-way belongs between two awaits, or in a task of its own.
pub struct Call<S> {
    pub(super) site: Arc<Site<S>>,
    pub(super) client: Address,
    pub(super) deadline: Instant,
    pub(super) method: &'static str,
    pub(super) metadata: Metadata,
}

impl<S> Call<S> {
    /// What the server was made with.
    pub fn state(&self) -> &S {
        &self.site.state
    }

    /// The endpoint that the call came to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.site.endpoint
    }

    /// Who called.
    pub fn client(&self) -> Address {
        self.client
    }

    /// The name of the method that was called.
    pub fn method(&self) -> &'static str {
        self.method
    }

    /// What the client [attached](super::Client::with_metadata). Calls that the handler makes do not inherit it.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// When the client stops waiting. Calls that the handler makes end by then without being told; those of
    /// a task that it spawns need [`Client::with_deadline`](super::Client::with_deadline).
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(crate) fn ending_at(self, deadline: Instant) -> Self {
        Call { deadline, ..self }
    }

    /// Reads part of the client's memory, in place of the buffer's contents.
    pub fn pull<B: BufferMut>(
        &self,
        bulk: &Bulk,
        part: impl Into<Layout>,
        buffer: B,
    ) -> Operation<Result<B, Failed<B>>> {
        self.endpoint().remote(bulk.0).read(part, buffer)
    }

    /// Writes part of the client's memory.
    pub fn push<B: Buffer>(
        &self,
        bulk: &Bulk,
        part: impl Into<Layout>,
        data: B,
    ) -> Operation<Result<B, Failed<B>>> {
        self.endpoint().remote(bulk.0).write(part, data)
    }
}

impl<S> Clone for Call<S> {
    fn clone(&self) -> Self {
        Call { site: self.site.clone(), metadata: self.metadata.clone(), ..*self }
    }
}

impl<S> fmt::Debug for Call<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("method", &self.method)
            .field("client", &self.client)
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

thread_local! {
    /// Of the handler that this thread is polling.
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The deadline for a call, which a handler may be making.
pub(crate) fn bounded_by_caller(deadline: Instant) -> Instant {
    DEADLINE.get().map_or(deadline, |inherited| inherited.min(deadline))
}

/// A program's future, which passes its deadline on, and yields `None` instead of panicking.
pub(crate) struct Guarded<T> {
    future: Option<BoxFuture<'static, T>>,
    deadline: Instant,
}

impl<T> Guarded<T> {
    pub fn new(future: BoxFuture<'static, T>, deadline: Instant) -> Self {
        Guarded { future: Some(future), deadline }
    }
}

impl<T> Future for Guarded<T> {
    type Output = Option<T>;

    fn poll(mut self: std::pin::Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<T>> {
        let outer = DEADLINE.replace(Some(self.deadline));
        let future = self.future.as_mut().expect("it is taken only to be dropped");
        let polled = catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context)));
        DEADLINE.set(outer);
        polled.map_or(Poll::Ready(None), |polled| polled.map(Some))
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = catch_unwind(AssertUnwindSafe(|| self.future = None));
    }
}
