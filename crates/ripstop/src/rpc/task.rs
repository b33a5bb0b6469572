//! A call that could not be finished at once: its handler waits, or its reply does.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;
use ripstop_runtime::lock;

use super::admission::Ticket;
use super::wire::Refusal;
use super::{Ending, Guarded};
use crate::timer::Sleep;
use crate::{Operation, Result};

/// Ends a task early, and tells its middleware why.
#[derive(Default)]
pub(super) struct Interruption {
    ending: OnceLock<Ending>,
    task: AtomicWaker,
    /// Whoever runs each depth of the middleware, which may be a task of the program's own.
    runners: Mutex<Vec<Waker>>,
}

impl Interruption {
    /// The first reason counts.
    pub fn raise(&self, ending: Ending) {
        self.settle(ending);
        self.task.wake();
    }

    /// The same from the task itself. Returns the reason that counts.
    fn settle(&self, ending: Ending) -> Ending {
        let ending = *self.ending.get_or_init(|| ending);
        let runners = std::mem::take(&mut *lock(&self.runners));
        runners.into_iter().for_each(Waker::wake);
        ending
    }

    /// Has the runner of a depth woken when it is raised, or at once if it has been.
    pub fn watch(&self, depth: usize, waker: &Waker) {
        let mut runners = lock(&self.runners);
        if runners.len() <= depth {
            runners.resize(depth + 1, Waker::noop().clone());
        }
        runners[depth].clone_from(waker);
        drop(runners);
        if self.ending().is_some() {
            waker.wake_by_ref();
        }
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending.get().copied()
    }
}

pub(super) enum Work {
    Handler(Guarded<Vec<u8>>),
    /// A handler inside middleware, which is polled once more after an interruption.
    Chain(Guarded<Vec<u8>>),
    Sending(Operation<Result<()>>),
}

pub(super) enum Done {
    /// The reply is still to be sent.
    Returned(Vec<u8>),
    Interrupted(Ending),
    /// The reply has left, or never will.
    Sending,
}

pub(super) struct Task {
    pub ticket: Ticket,
    pub work: Work,
    pub interruption: Arc<Interruption>,
    pub timer: Sleep,
}

impl Work {
    #[inline]
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Done> {
        match self {
            Work::Handler(handler) | Work::Chain(handler) => handler
                .poll_unpin(context)
                .map(|reply| Done::Returned(reply.unwrap_or_else(|| Refusal::Panicked.encode()))),
            Work::Sending(send) => send.poll_unpin(context).map(|_| Done::Sending),
        }
    }
}

/// Middleware may have given the handler to another task, which dropping this one would not end.
impl Drop for Task {
    fn drop(&mut self) {
        if let Work::Chain(_) = self.work {
            self.interruption.settle(Ending::Cancelled);
        }
    }
}

impl Future for Task {
    type Output = (Ticket, Done);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<(Ticket, Done)> {
        let Task { ticket, work, interruption, timer } = &mut *self;
        interruption.task.register(context.waker());
        if interruption.ending().is_none() {
            if let Poll::Ready(done) = work.poll(context) {
                return Poll::Ready((*ticket, done));
            }
            std::task::ready!(timer.poll_unpin(context));
        }
        // A timer also ends when its endpoint closes.
        let by_timer = if Instant::now() < ticket.deadline { Ending::Cancelled } else { Ending::Expired };
        let ending = interruption.settle(by_timer);
        if let Work::Chain(_) = work {
            let _ = work.poll(context);
        }
        Poll::Ready((
            *ticket,
            if let Work::Sending(_) = work { Done::Sending } else { Done::Interrupted(ending) },
        ))
    }
}
