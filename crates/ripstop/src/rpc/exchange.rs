//! One request and its reply. Usually that takes the endpoint's lock twice, and one slot.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::wire::cancellation;
use crate::Error::{Cancelled, Lost, TimedOut, Unreachable};
use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::message::Channel;
use crate::reactor::{Reactor, State};
use crate::{Address, Error, Outcome, Result};

/// The server has the deadline too, so a cancellation need not wait for ever for one that is stopped.
const CANCEL_PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Outgoing {
    pub request: Vec<u8>,
    /// If they did not fit: the message to send when the server asks.
    pub arguments: Option<Vec<u8>>,
}

/// Dropping it cancels the call at the server.
pub(super) struct Exchange<'a> {
    reactor: &'a Arc<Reactor>,
    server: Address,
    /// The server answered the last call, so there is probably a link, and a request needs no slot.
    warm: &'a AtomicBool,
    deadline: Instant,
    /// Until it has been posted.
    request: Option<Outgoing>,
    number: u64,
    /// The slots of a request that could not leave at once, and of the reply, until they have been taken.
    send: Option<Id>,
    reply: Option<Id>,
    /// The slot that waits for the server to ask for long arguments.
    prompt: Option<Id>,
    /// The request is known to have been taken by a link that was not refused.
    delivered: bool,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub fn new(
        reactor: &'a Arc<Reactor>,
        server: Address,
        warm: &'a AtomicBool,
        request: Outgoing,
        deadline: Instant,
    ) -> Self {
        Exchange {
            reactor,
            server,
            warm,
            deadline,
            request: Some(request),
            number: 0,
            send: None,
            reply: None,
            prompt: None,
            delivered: false,
        }
    }

    #[inline]
    fn post(&mut self, state: &mut State, Outgoing { request, arguments }: Outgoing) -> Result<()> {
        self.number = state.number_call();
        let (tag, more) = (Channel::Request.tag(self.number), state.has_company());
        // The reply's receive is then posted while the request travels.
        let has_left = arguments.is_none()
            && self.warm.load(Relaxed)
            && state.try_send(self.server, tag, &request, more);
        let reply = state.expect_reply(self.server, self.number, self.deadline);
        let reply = *self
            .reply
            .insert(reply.map_err(|error| if has_left { Cancelled(Outcome::Unknown) } else { error })?);
        if has_left {
            return Ok(());
        }
        if let Some(arguments) = arguments {
            self.prompt = Some(state.keep_arguments(self.server, (self.number, reply), arguments)?);
        }
        match state.start(Memory::Vec(request), |state, id| state.send_own(id, self.server, tag)) {
            Ok(send) => {
                state.set_deadline(send, self.deadline);
                self.send = Some(send);
                Ok(())
            }
            Err(refused) => refused.result,
        }
    }

    /// Frees the slots, and tells the server if it may be at work on the call.
    #[cold]
    fn give_up(&mut self, state: &mut State, tell_server: bool) {
        self.prompt.take().into_iter().for_each(|prompt| state.drop_arguments(prompt));
        [self.send.take(), self.reply.take()].into_iter().flatten().for_each(|slot| state.abandon(slot));
        if !tell_server {
            return;
        }
        state.expect_stray_replies();
        let (now, tag) = (Instant::now(), Channel::Request.tag(self.number));
        let body = Memory::Slice(cancellation(now >= self.deadline));
        if let Ok(cancel) = state.start(body, |state, id| state.send_own(id, self.server, tag)) {
            state.set_deadline(cancel, now + CANCEL_PATIENCE);
            state.detach(cancel);
        }
    }

    #[cold]
    fn fail(&mut self, state: &mut State, error: Error) -> Poll<Result<Vec<u8>>> {
        self.warm.store(false, Relaxed);
        self.give_up(state, matches!(error, TimedOut(Outcome::Unknown) | Cancelled(Outcome::Unknown)));
        Poll::Ready(Err(error))
    }

    /// The receive for the reply never left, but the request did, unless its dial was refused.
    fn reinterpret(&self, error: Error) -> Error {
        match error {
            TimedOut(_) => TimedOut(Outcome::Unknown),
            Cancelled(_) => Cancelled(Outcome::Unknown),
            Unreachable(_) if !self.delivered => error,
            Unreachable(_) | Lost(..) => Lost(self.server, Outcome::Unknown),
            error => error,
        }
    }
}

impl Future for Exchange<'_> {
    type Output = Result<Vec<u8>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Vec<u8>>> {
        let reactor = self.reactor;
        let mut state = reactor.lock();
        if let Some(request) = self.request.take()
            && let Err(error) = self.post(&mut state, request)
        {
            return self.fail(&mut state, error);
        }
        if let Some(send) = self.send {
            state = ready!(reactor.poll_locked(state, send, true, context));
            (self.send, self.delivered) = (None, true);
            if let Err(error) = state.finish(send).result {
                return self.fail(&mut state, error);
            }
        }
        let reply = self.reply.expect("it is not polled after its end");
        state = ready!(reactor.poll_locked(state, reply, true, context));
        self.reply = None;
        self.prompt.take().into_iter().for_each(|prompt| state.drop_arguments(prompt));
        match state.take_reply(reply) {
            Ok(bytes) => {
                self.warm.store(true, Relaxed);
                Poll::Ready(Ok(bytes))
            }
            Err(error) => {
                let error = self.reinterpret(error);
                self.fail(&mut state, error)
            }
        }
    }
}

impl Drop for Exchange<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.reply.is_some() {
            self.give_up(&mut self.reactor.lock(), true);
        }
    }
}
