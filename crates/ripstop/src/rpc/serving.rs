//! A server at work on one endpoint.
//!
//! Most calls end in their first poll, and their replies leave at once. Only the others become tasks, with
//! a timer, a way to be cancelled, and a place in the accounts.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rustc_hash::FxHashMap;

use super::admission::{Admission, Request, Ticket, Weight};
use super::arguments::Arguments;
use super::counters::{Stage, Tally};
use super::handler::Site;
use super::task::{Done, Interruption, Task, Work};
use super::wire::{Extras, Header, REQUEST_MAX, Refusal, ending_of, parse_cancellation};
use super::{Call, Ending, Guarded, Metadata, Next, Reply, SIZE_MAX, Server};
use crate::message::Channel;
use crate::reactor::{Mail, Mailbox};
use crate::timer::{Sleep, after};
use crate::{Address, Endpoint, Message, Result};

/// How long handlers may run before the mailbox is looked at again.
const TURN: Duration = Duration::from_millis(1);
/// With this many calls waiting for their first look, more stay in the engine, whose credit holds their senders back.
const ARRIVED_MAX: usize = 16_384;
/// The most that are collected at a time, since cancellations count toward no other limit.
const BATCHES_MAX: usize = 256;

pub(super) struct Serving<S> {
    server: Server<S>,
    site: Arc<Site<S>>,
    mailbox: Mailbox,
    admission: Admission,
    tasks: FuturesUnordered<Task>,
    tally: Tally,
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
            tally: Tally::new(&server.totals, server.methods.iter().map(|&(name, _)| name)),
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
        let mut listener = Waker::noop().clone();
        poll_fn(|context| {
            // Polling that takes a lock, so it is done only to give it another waker.
            if !self.stopping && !listener.will_wake(context.waker()) {
                listener = context.waker().clone();
                self.stopping = stopped.as_mut().poll(context).is_ready();
            }
            self.stopping |= stop.is_initialized();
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
            (std::mem::take(&mut self.batch), FxHashMap::default(), false);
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
                        self.cancel(client, None, Ending::Cancelled);
                        self.skip_arrived(|ticket| (ticket.client == client).then_some(Ending::Cancelled));
                    }
                    Mail::Message(message) => match parse_cancellation(&message.body) {
                        Some(ending) => {
                            self.cancel(message.source, Some(message.tag), ending);
                            cancelled.insert((message.source, message.tag), ending);
                        }
                        None => {
                            let Some(request) = self.parse(message, now) else { continue };
                            self.tally.receive(request.ticket.method);
                            self.arrived.push_back(request);
                        }
                    },
                }
            }
            if !was_full {
                break;
            }
        }
        if !cancelled.is_empty() {
            self.skip_arrived(|ticket| cancelled.get(&(ticket.client, ticket.number)).copied());
        }
        self.batch = batch;
        Ok(has_mail || !self.arrived.is_empty())
    }

    /// What is not even a header has no caller to tell.
    #[inline]
    fn parse(&self, message: Message, now: Instant) -> Option<Request> {
        let Message { source: client, tag: number, body } = message;
        let (Header { method, milliseconds, lent, extras }, rest) = postcard::take_from_bytes(&body).ok()?;
        let (metadata, elsewhere) = match extras {
            Some(Extras { metadata, elsewhere }) => (Metadata::from_bytes(metadata)?, elsewhere),
            None => (Metadata::default(), None),
        };
        let weight = if elsewhere.is_none() && lent == 0 { Weight::Light } else { Weight::Heavy };
        let (len, arguments) = match elsewhere {
            None => (rest.len(), Arguments::InRequest { start: body.len() - rest.len(), request: body }),
            Some(place) if place.start > REQUEST_MAX || place.is_empty() || place.len() > SIZE_MAX => {
                return None;
            }
            Some(place) => (place.len(), Arguments::WithClient { number, place }),
        };
        let ticket = Ticket {
            client,
            number,
            method: self
                .server
                .places
                .get(&u64::from_le_bytes(method))
                .map_or(self.server.methods.len(), |&place| place),
            deadline: after(now, Duration::from_millis(milliseconds)),
            bytes: len.saturating_add(lent),
            weight,
        };
        Some(Request { ticket, metadata, arguments })
    }

    fn cancel(&mut self, client: Address, number: Option<u64>, ending: Ending) {
        self.admission.cancel(client, number, ending, |ticket| self.tally.skip(ticket.method, ending));
    }

    /// Drops the arrived calls that are given an ending.
    fn skip_arrived(&mut self, ending: impl Fn(&Ticket) -> Option<Ending>) {
        self.arrived.retain(|Request { ticket, .. }| {
            ending(ticket).inspect(|&ending| self.tally.skip(ticket.method, ending)).is_none()
        });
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
            } else {
                self.tally.skip(request.ticket.method, Ending::Expired);
            }
            now = if self.more { Instant::now() } else { now };
        }
        (self.is_behind, self.more) = (!self.arrived.is_empty(), false);
    }

    fn admit(&mut self, request: Request) {
        let ticket = request.ticket;
        let (refusal, stage) = match () {
            () if self.stopping => (Refusal::ShuttingDown, Stage::Ended(Ending::Refused)),
            () if self.admission.may_start(&ticket) => return self.start(request),
            () if self.admission.enqueue(request) => return,
            () => (Refusal::Busy, Stage::Deferred),
        };
        self.tally.shift(ticket.method, Stage::Waiting, stage);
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
                } else {
                    self.tally.skip(request.ticket.method, Ending::Expired);
                }
            }
            if self.tasks.is_empty() {
                return;
            }
            let Poll::Ready(Some((ticket, done))) = self.tasks.poll_next_unpin(context) else { return };
            self.admission.release(&ticket);
            self.finish(ticket, done);
        }
    }

    fn start(&mut self, request: Request) {
        let Request { ticket, metadata, arguments } = request;
        let Some(&(method, ref handler)) = self.server.methods.get(ticket.method) else {
            self.tally.skip(ticket.method, Ending::Refused);
            return self.reply(ticket, Refusal::UnknownMethod.encode());
        };
        self.tally.shift(ticket.method, Stage::Waiting, Stage::Running);
        let Ticket { client, deadline, .. } = ticket;
        let call = Call { site: self.site.clone(), client, deadline, method, metadata };
        let (mut work, interruption) = if self.server.middleware.is_empty() {
            (Work::Handler(Guarded::new(arguments.pass_to(handler, call), deadline)), None)
        } else {
            let (chain, handler, shared) = (self.server.middleware.clone(), handler.clone(), Arc::default());
            let next = Next { call, chain, depth: 0, handler, arguments, interruption: Arc::clone(&shared) };
            (Work::Chain(Guarded::new(Box::pin(next.enter().map(Reply::into_bytes)), deadline)), Some(shared))
        };
        match work.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(done) => self.finish(ticket, done),
            Poll::Pending => self.spawn(ticket, work, interruption.unwrap_or_default()),
        }
    }

    /// A call is counted before its reply leaves, so that a client which has the reply finds it counted.
    #[inline]
    fn finish(&mut self, ticket: Ticket, done: Done) {
        match done {
            Done::Returned(reply) => {
                self.tally.shift(ticket.method, Stage::Running, Stage::Ended(ending_of(&reply)));
                if !reply.is_empty() {
                    self.reply(ticket, reply);
                }
            }
            Done::Interrupted(ending) => {
                self.tally.shift(ticket.method, Stage::Running, Stage::Ended(ending))
            }
            Done::Sending => {}
        }
    }

    fn reply(&mut self, ticket: Ticket, reply: Vec<u8>) {
        let (bytes, tag) = (reply.len(), Channel::Reply.tag(ticket.number));
        if self.site.endpoint.reactor().lock().try_send(ticket.client, tag, &reply, self.more) {
            return;
        }
        let sent = self.site.endpoint.send_own(ticket.client, tag, reply);
        if !sent.ended_at_once() {
            self.spawn(
                Ticket { bytes, weight: Weight::Reply, ..ticket },
                Work::Sending(sent),
                Arc::default(),
            );
        }
    }

    fn spawn(&mut self, ticket: Ticket, work: Work, interruption: Arc<Interruption>) {
        let timer = Sleep::until(self.site.endpoint.reactor(), ticket.deadline);
        self.admission.charge(&ticket, interruption.clone());
        self.tasks.push(Task { ticket, work, interruption, timer });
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
