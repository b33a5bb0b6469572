//! A server at work on one endpoint.
//!
//! Most calls end in their first poll, and their replies leave at once. Only the others become tasks, with
//! a timer, a way to be cancelled, and a place in the accounts.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, Either, abortable, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashSet;

use super::admission::{Admission, Request, Ticket, Weight};
use super::handler::Site;
use super::wire::{Header, REQUEST_MAX, Refusal};
use super::{Call, Guarded, SIZE_MAX, Server};
use crate::message::Channel;
use crate::reactor::{Mail, Mailbox};
use crate::timer::{Sleep, after};
use crate::{Endpoint, Message, RegionHandle, Result};

/// How long handlers may run before the mailbox is looked at again.
const TURN: Duration = Duration::from_millis(1);
/// With this many calls waiting for their first look, more stay in the engine, whose credit holds their senders back.
const ARRIVED_MAX: usize = 16_384;
/// The most that are collected at a time, since cancellations count toward no other limit.
const BATCHES_MAX: usize = 256;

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
    /// Calls that have been collected and not yet looked at, when the last came, and whether some are from before.
    arrived: VecDeque<Request>,
    collected: Instant,
    is_behind: bool,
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
            arrived: VecDeque::new(),
            collected: Instant::now(),
            is_behind: false,
            batch: Vec::new(),
            server,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let stop = self.server.stop.clone();
        let mut stopped = pin!(stop.wait());
        poll_fn(|context| {
            self.stopping = self.stopping || stopped.as_mut().poll(context).is_ready();
            if self.collect(context)? {
                self.take_arrived();
                context.waker().wake_by_ref();
            }
            self.advance(context);
            let is_done = self.stopping && self.admission.is_idle() && self.arrived.is_empty();
            if is_done { Poll::Ready(Ok(())) } else { Poll::Pending }
        })
        .await
    }

    /// Takes all that has come before any of it runs, so that deadlines count from about the arrival, and a call whose
    /// cancellation is behind it never starts. Returns whether there is anything to do.
    fn collect(&mut self, context: &mut Context<'_>) -> Result<bool> {
        let (mut batch, mut cancelled, mut has_mail) =
            (std::mem::take(&mut self.batch), FxHashSet::default(), false);
        for _ in 0..BATCHES_MAX {
            if self.arrived.len() >= ARRIVED_MAX
                || self.mailbox.poll_collect(context, &mut batch)?.is_pending()
            {
                break;
            }
            let (now, was_full) = (Instant::now(), Mailbox::was_full(batch.len()));
            (self.collected, has_mail) = (now, true);
            for mail in batch.drain(..) {
                match mail {
                    Mail::Departure(client) => {
                        self.admission.cancel(client, None);
                        self.arrived.retain(|request| request.ticket.client != client);
                    }
                    Mail::Message(Message { source, tag, body }) if body.is_empty() => {
                        self.admission.cancel(source, Some(tag));
                        cancelled.insert((source, tag));
                    }
                    Mail::Message(message) => self.arrived.extend(parse(message, now)),
                }
            }
            if !was_full {
                break;
            }
        }
        if !cancelled.is_empty() {
            self.arrived
                .retain(|request| !cancelled.contains(&(request.ticket.client, request.ticket.number)));
        }
        self.batch = batch;
        Ok(has_mail || !self.arrived.is_empty())
    }

    fn take_arrived(&mut self) {
        // A lone call that has just come is spared the clock.
        let start = if self.is_behind { Instant::now() } else { self.collected };
        let mut now = start;
        while now - start < TURN
            && let Some(request) = self.arrived.pop_front()
        {
            self.more = !self.arrived.is_empty();
            if now < request.ticket.deadline {
                self.admit(request);
            }
            now = if self.more { Instant::now() } else { now };
        }
        (self.is_behind, self.more) = (!self.arrived.is_empty(), false);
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
            self.spawn(Ticket { bytes, weight: Weight::Reply, ..ticket }, sent.map(|_| None));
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

impl<S> Drop for Serving<S> {
    fn drop(&mut self) {
        // The endpoint may stay open long after, for peers to finish reading.
        if self.server.stop.is_initialized() {
            self.mailbox.refuse_calls(Refusal::ShuttingDown.encode());
        }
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
        weight: if header.elsewhere.is_none() && header.lent == 0 { Weight::Light } else { Weight::Heavy },
    };
    Some(Request { ticket, header, start: message.body.len() - arguments.len(), body: message.body })
}
