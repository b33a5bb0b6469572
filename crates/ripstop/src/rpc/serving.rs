//! A server at work on one endpoint.
//!
//! Most calls end in their first poll, and their replies leave at once. Only the others become tasks, with
//! a timer, a way to be cancelled, and a place in the accounts.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Either, abortable, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashSet;

use super::admission::{Admission, Request, Ticket};
use super::handler::Site;
use super::wire::{Header, REQUEST_MAX, Refusal};
use super::{Call, Guarded, SIZE_MAX, Server};
use crate::message::Channel;
use crate::reactor::{Mail, Mailbox};
use crate::timer::{Sleep, after};
use crate::{Address, Endpoint, Message, RegionHandle, Result};

/// Yields the reply, if there is one still to send.
type Task = BoxFuture<'static, (Ticket, Option<Vec<u8>>)>;

pub(super) struct Serving<S> {
    server: Server<S>,
    site: Arc<Site<S>>,
    mailbox: Mailbox,
    admission: Admission,
    tasks: FuturesUnordered<Task>,
    stopping: bool,
    /// More of the batch is to come, so a reply can share a system call with the next.
    more: bool,
    /// Kept to spare an allocation.
    batch: Vec<Mail>,
}

impl<S: Send + Sync + 'static> Serving<S> {
    pub fn new(server: Server<S>, endpoint: &Endpoint) -> Result<Self> {
        let taken = "the endpoint has a server already; give that one all the methods";
        Ok(Serving {
            site: Arc::new(Site { endpoint: endpoint.clone(), state: server.state.clone() }),
            mailbox: Mailbox::open(endpoint.reactor(), Channel::Request.all(), REQUEST_MAX, taken)?,
            admission: Admission::new(server.limits),
            tasks: FuturesUnordered::new(),
            stopping: false,
            more: false,
            batch: Vec::new(),
            server,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let stop = self.server.stop.clone();
        let mut stopped = pin!(stop.wait());
        poll_fn(|context| {
            self.stopping = self.stopping || stopped.as_mut().poll(context).is_ready();
            if self.mailbox.poll_collect(context, &mut self.batch)?.is_ready() {
                self.take_batch();
                context.waker().wake_by_ref();
            }
            self.advance(context);
            if self.stopping && self.admission.is_idle() { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    fn take_batch(&mut self) {
        let (mut batch, now) = (std::mem::take(&mut self.batch), Instant::now());
        // After a stall, calls come together with their cancellations, and need not run at all.
        let cancelled: FxHashSet<_> = batch.iter().filter_map(cancellation).collect();
        for (left, mail) in (0..batch.len()).rev().zip(batch.drain(..)) {
            self.more = left > 0;
            match mail {
                Mail::Departure(client) => self.admission.cancel(client, None),
                Mail::Message(Message { source, tag, body }) if body.is_empty() => {
                    self.admission.cancel(source, Some(tag))
                }
                Mail::Message(message) if cancelled.contains(&(message.source, message.tag)) => {}
                Mail::Message(message) => {
                    parse(message, now).into_iter().for_each(|request| self.admit(request))
                }
            }
        }
        self.batch = batch;
    }

    fn admit(&mut self, request: Request) {
        let ticket = request.ticket;
        let refusal = match () {
            () if self.stopping => Refusal::ShuttingDown,
            () if self.admission.may_start(&ticket) => return self.start(request),
            () if self.admission.enqueue(request) => return,
            () => Refusal::Busy,
        };
        if self.admission.may_refuse(ticket.client) {
            self.reply(ticket, refusal.encode());
        }
    }

    /// Runs the tasks that have been woken, and starts what then has room.
    fn advance(&mut self, context: &mut Context<'_>) {
        loop {
            while let Some(request) = self.admission.dequeue() {
                if Instant::now() < request.ticket.deadline {
                    self.start(request);
                }
            }
            if self.tasks.is_empty() {
                return;
            }
            let Poll::Ready(Some((ticket, reply))) = self.tasks.poll_next_unpin(context) else { return };
            self.admission.release(&ticket);
            reply.into_iter().for_each(|reply| self.reply(ticket, reply));
        }
    }

    fn start(&mut self, request: Request) {
        let Request { ticket, header, body, start } = request;
        let Some(handler) = self.server.handlers.get(&u64::from_le_bytes(header.method)) else {
            return self.reply(ticket, Refusal::UnknownMethod.encode());
        };
        let call = Call { site: self.site.clone(), client: ticket.client, deadline: ticket.deadline };
        let work = match header.elsewhere {
            None => handler(call, body, start),
            Some((_, place)) if place.len() > SIZE_MAX => {
                return self.reply(ticket, Refusal::BadArguments.encode());
            }
            Some((key, place)) => {
                let region = RegionHandle { address: ticket.client, key, len: place.end };
                let (read, handler) =
                    (call.endpoint().remote(region).read(place, Vec::new()), handler.clone());
                Box::pin(async move {
                    let Ok(arguments) = read.await else { return Refusal::BadArguments.encode() };
                    handler(call, arguments, 0).await
                })
            }
        };
        let mut work = Guarded::new(work, ticket.deadline)
            .map(|reply| reply.unwrap_or_else(|| Refusal::Panicked.encode()));
        match Pin::new(&mut work).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(reply) => self.reply(ticket, reply),
            Poll::Pending => self.spawn(ticket, work.map(Some)),
        }
    }

    fn reply(&mut self, ticket: Ticket, reply: Vec<u8>) {
        let (bytes, tag) = (reply.len(), Channel::Reply.tag(ticket.number));
        if self.site.endpoint.reactor().lock().try_send(ticket.client, tag, &reply, self.more) {
            return;
        }
        let sent = self.site.endpoint.send_own(ticket.client, tag, reply);
        if !sent.ended_at_once() {
            self.spawn(Ticket { bytes, ..ticket }, sent.map(|_| None));
        }
    }

    fn spawn(
        &mut self,
        ticket: Ticket,
        work: impl Future<Output = Option<Vec<u8>>> + Send + Unpin + 'static,
    ) {
        let (work, abort) =
            abortable(select(work, Sleep::until(self.site.endpoint.reactor(), ticket.deadline)));
        self.admission.charge(&ticket, abort);
        self.tasks.push(Box::pin(work.map(move |ending| match ending {
            Ok(Either::Left((reply, _))) => (ticket, reply),
            _ => (ticket, None),
        })));
    }
}

fn cancellation(mail: &Mail) -> Option<(Address, u64)> {
    match mail {
        Mail::Message(message) if message.body.is_empty() => Some((message.source, message.tag)),
        _ => None,
    }
}

/// What is not even a header has no caller to tell.
fn parse(message: Message, now: Instant) -> Option<Request> {
    let (header, arguments) = postcard::take_from_bytes::<Header>(&message.body).ok()?;
    let len = header.elsewhere.as_ref().map_or(arguments.len(), |(_, place)| place.len());
    let ticket = Ticket {
        client: message.source,
        number: message.tag,
        deadline: after(now, Duration::from_millis(header.milliseconds)),
        bytes: len.saturating_add(header.lent),
    };
    Some(Request { ticket, header, start: message.body.len() - arguments.len(), body: message.body })
}
