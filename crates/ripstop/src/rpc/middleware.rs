//! The program's code around every handler.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::arguments::Arguments;
use super::server::Handler;
use super::task::Interruption;
use super::wire::{Refusal, ending_of};
use super::{Call, Ending, Guarded};

/// A longer reason for a refusal is cut short, so that the reply fits one frame.
const REASON_MAX: usize = 1024;

pub(super) type Middleware<S> = Arc<dyn Fn(Call<S>, Next<S>) -> BoxFuture<'static, Reply> + Send + Sync>;

/// The rest of a call, as a [middleware](super::Server::middleware) sees it: any later middleware, and the handler.
#[must_use = "a middleware must run the call or refuse it"]
pub struct Next<S> {
    pub(super) call: Call<S>,
    pub(super) chain: Arc<[Middleware<S>]>,
    /// How many of the chain the call has entered.
    pub(super) depth: usize,
    pub(super) handler: Handler<S>,
    pub(super) arguments: Arguments,
    pub(super) interruption: Arc<Interruption>,
}

/// What a middleware returns. Only [`Next`] makes one, so a call that is refused has not run.
#[must_use = "a middleware must return it"]
pub struct Reply {
    /// Empty if nobody waits for it any more.
    bytes: Vec<u8>,
    ending: Ending,
}

impl<S: Send + Sync + 'static> Next<S> {
    /// Runs the call.
    ///
    /// If it expires or is cancelled meanwhile, the handler is dropped and this returns all the same. The
    /// middleware then runs up to its next wait, and is dropped there.
    pub async fn run(self) -> Reply {
        let (interruption, deadline) = (self.interruption.clone(), self.call.deadline);
        let (depth, is_handler) = (self.depth, self.depth == self.chain.len());
        let mut inner = Guarded::new(Box::pin(self.enter()), deadline);
        poll_fn(|context| {
            let interrupted = interruption.ending();
            // A later middleware has its last look before this one does, but a handler goes no further.
            if !(is_handler && interrupted.is_some())
                && let Poll::Ready(reply) = inner.poll_unpin(context)
            {
                return Poll::Ready(reply.unwrap_or_else(|| Reply::of(Refusal::Panicked.encode())));
            }
            let Some(ending) = interrupted else {
                interruption.watch(depth, context.waker());
                return Poll::Pending;
            };
            Poll::Ready(Reply { bytes: Vec::new(), ending })
        })
        .await
    }

    /// Ends the call with [`Error::Refused`](super::Error::Refused), which has the first 1,024 bytes of the reason.
    pub fn refuse(self, reason: impl Into<String>) -> Reply {
        let mut reason = reason.into();
        reason.truncate(reason.floor_char_boundary(REASON_MAX));
        Reply::of(Refusal::ByMiddleware(reason).encode())
    }

    pub(super) async fn enter(self) -> Reply {
        match self.chain.get(self.depth).cloned() {
            Some(middleware) => middleware(self.call.clone(), Next { depth: self.depth + 1, ..self }).await,
            None => Reply::of(self.arguments.pass_to(&self.handler, self.call).await),
        }
    }
}

impl Reply {
    fn of(bytes: Vec<u8>) -> Reply {
        Reply { ending: ending_of(&bytes), bytes }
    }

    /// How the call ended.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

impl<S> fmt::Debug for Next<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Next").field("call", &self.call).finish_non_exhaustive()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("ending", &self.ending).finish_non_exhaustive()
    }
}
