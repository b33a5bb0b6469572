//! A call that could not be finished at once: its handler waits, or its reply does.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::task::AtomicWaker;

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
}

impl Interruption {
    /// The first reason counts.
    pub fn raise(&self, ending: Ending) {
        self.ending.get_or_init(|| ending);
        self.task.wake();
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
        let by_timer = || if Instant::now() < ticket.deadline { Ending::Cancelled } else { Ending::Expired };
        let ending = *interruption.ending.get_or_init(by_timer);
        if let Work::Chain(_) = work {
            let _ = work.poll(context);
        }
        Poll::Ready((
            *ticket,
            if let Work::Sending(_) = work { Done::Sending } else { Done::Interrupted(ending) },
        ))
    }
}
