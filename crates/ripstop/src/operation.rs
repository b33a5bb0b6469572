//! The future of every operation.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::buffer::Memory;
use crate::buffer_table::{Ended, Id};
use crate::direct::Pause;
use crate::reactor::{Reactor, State};
use crate::timer::after;
use crate::{Buffer, Failed, Message, Result};

/// An operation that is under way, and the future of its result.
///
/// It started when the method that made it was called, so operations leave in the order of those calls,
/// and go on whether or not they are polled. It borrows nothing, and runs on any executor.
///
/// **Dropping it cancels the operation**, at once and without the peer's help, and frees the buffer. Each
/// method says what the peer may then have seen. [`Operation::cancel`] does the same and returns the buffer.
/// Forgetting it is safe too: the operation runs to its end, and the buffer is leaked.
///
/// ```
/// # use ripstop::{Address, Endpoint, Error};
/// # use std::time::Duration;
/// let endpoint = Endpoint::bind(Address::LOOPBACK)?;
/// let receive = endpoint.receive_into(7, Vec::with_capacity(4096)).timeout(Duration::from_millis(10));
/// let failed = receive.wait().unwrap_err();
/// assert!(matches!(failed.error, Error::TimedOut(_)));
/// assert_eq!(failed.buffer.capacity(), 4096);
/// # Ok::<(), Error>(())
/// ```
#[must_use = "dropping an operation cancels it"]
pub struct Operation<T> {
    stage: Stage,
    conclude: fn(Ended) -> T,
}

enum Stage {
    Running(Arc<Reactor>, Id),
    /// It ended in the call that started it.
    Ended(Ended, Pause),
    Taken,
}

impl<T> Operation<T> {
    #[inline]
    pub(crate) fn start(
        reactor: &Arc<Reactor>,
        memory: Memory,
        conclude: fn(Ended) -> T,
        post: impl FnOnce(&mut State, Id) -> Result<()>,
    ) -> Self {
        let mut state = reactor.lock();
        let stage = match state.start(memory, post) {
            Ok(id) if state.has_nothing_to_give_back(id) => Stage::Ended(state.finish(id), Pause::default()),
            Ok(id) => Stage::Running(reactor.clone(), id),
            Err(ended) => Stage::Ended(ended, Pause::default()),
        };
        Operation { stage, conclude }
    }

    /// An access that its caller has carried out by itself.
    pub(crate) fn ended(ended: Ended, conclude: fn(Ended) -> T) -> Self {
        Operation { stage: Stage::Ended(ended, Pause::default()), conclude }
    }

    /// If it has ended at once, its result comes after this.
    pub(crate) fn after(mut self, pause: Pause) -> Self {
        if let Stage::Ended(_, own) = &mut self.stage {
            *own = pause;
        }
        self
    }

    /// Ends it with [`Error::TimedOut`](crate::Error::TimedOut) if it is unfinished by then.
    pub fn deadline(self, deadline: Instant) -> Self {
        if let Stage::Running(reactor, id) = &self.stage {
            reactor.lock().set_deadline(*id, deadline);
        }
        self
    }

    /// A [deadline](Operation::deadline) this long from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(after(Instant::now(), timeout))
    }

    /// Blocks the thread until it ends.
    pub fn wait(self) -> T {
        crate::block_on(self)
    }

    /// Ends it now: with [`Error::Cancelled`](crate::Error::Cancelled) and the buffer, or with its result if
    /// it had already ended.
    ///
    /// # Panics
    /// If it has already been awaited to its end, as polling it would.
    pub fn cancel(self) -> T {
        if let Stage::Running(reactor, id) = &self.stage {
            reactor.lock().cancel(*id);
        }
        match Pin::new(&mut self.after(Pause::default()))
            .poll(&mut Context::from_waker(std::task::Waker::noop()))
        {
            Poll::Ready(output) => output,
            Poll::Pending => unreachable!("a cancelled slot is ready"),
        }
    }

    /// Lets it run on, with nobody to hear the result.
    pub(crate) fn detach(mut self) {
        if let Stage::Running(reactor, id) = std::mem::replace(&mut self.stage, Stage::Taken) {
            reactor.lock().detach(id);
        }
    }

    /// Whether it ended in the call that started it.
    pub(crate) fn ended_at_once(&self) -> bool {
        matches!(self.stage, Stage::Ended(..))
    }
}

impl<T> Future for Operation<T> {
    type Output = T;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        if let Stage::Running(reactor, id) = &self.stage {
            let ended = ready!(reactor.poll(*id, true, context)).finish(*id);
            self.stage = Stage::Taken;
            return Poll::Ready((self.conclude)(ended));
        }
        if let Stage::Ended(_, pause) = &mut self.stage {
            ready!(Pin::new(pause).poll(context));
        }
        match std::mem::replace(&mut self.stage, Stage::Taken) {
            Stage::Ended(ended, _) => Poll::Ready((self.conclude)(ended)),
            _ => panic!("an operation was polled after it had ended"),
        }
    }
}

impl<T> Drop for Operation<T> {
    #[inline]
    fn drop(&mut self) {
        if let Stage::Running(reactor, id) = &self.stage {
            reactor.lock().abandon(*id);
        }
    }
}

impl<T> fmt::Debug for Operation<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

/// For a send, a read or a write.
pub(crate) fn with_buffer<B: Buffer>(ended: Ended) -> Result<B, Failed<B>> {
    let buffer = B::reclaim(ended.memory);
    match ended.result {
        Ok(()) => Ok(buffer),
        Err(error) => Err(Failed { error, buffer }),
    }
}

pub(crate) fn with_message<B: Buffer>(ended: Ended) -> Result<Message<B>, Failed<B>> {
    let (source, tag) = (ended.peer, ended.tag);
    with_buffer(ended).map(|body| Message { source, tag, body })
}
