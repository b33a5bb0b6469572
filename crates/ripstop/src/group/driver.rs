//! The membership protocol, driven by an endpoint and the clock.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener};
use ripstop_membership::Membership;
use ripstop_runtime::lock;

use crate::reactor::{Mail, Mailbox, never_poll_on_this_thread};
use crate::rpc::{decode, encode};
use crate::timer::Sleep;
use crate::{Address, Endpoint, Operation, Result};

/// A packet that has waited this many periods for a stopped member is no longer news.
const PACKET_PERIODS: u32 = 10;

pub(super) struct Shared {
    pub endpoint: Endpoint,
    pub tag: u64,
    period: Duration,
    state: Mutex<State>,
    /// The view, the rank or the isolation has changed, or the group is over.
    changed: Event,
}

pub(super) struct State {
    pub membership: Membership<Address>,
    /// The last that it had.
    pub rank: usize,
    /// It has left, or its endpoint has closed.
    pub over: bool,
}

impl State {
    fn summary(&self) -> impl PartialEq + use<> {
        (self.membership.digest(), self.membership.rank(), self.membership.is_isolated(), self.over)
    }
}

impl Shared {
    pub fn new(endpoint: Endpoint, tag: u64, period: Duration, membership: Membership<Address>) -> Shared {
        let rank = membership.rank().unwrap_or(0) as usize;
        Shared {
            endpoint,
            tag,
            period,
            state: Mutex::new(State { membership, rank, over: false }),
            changed: Event::new(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Polls for `test` to give something, trying it again after each change.
    pub fn poll_until<T>(
        &self,
        listener: &mut Option<EventListener>,
        context: &mut Context<'_>,
        mut test: impl FnMut(&State) -> Option<T>,
    ) -> Poll<T> {
        loop {
            let change = listener.get_or_insert_with(|| self.changed.listen());
            if let Some(found) = test(&self.lock()) {
                return Poll::Ready(found);
            }
            ready!(Pin::new(change).poll(context));
            *listener = None;
        }
    }

    /// Yields whether it has been given a rank, which is not so only if the endpoint has closed.
    pub fn welcomed(&self) -> impl Future<Output = bool> + Unpin {
        let mut listener = None;
        let answer = |state: &State| (state.membership.rank().is_some() || state.over).then_some(!state.over);
        poll_fn(move |context| self.poll_until(&mut listener, context, answer))
    }

    /// The group's thread.
    pub fn run(&self, mailbox: Mailbox) {
        never_poll_on_this_thread();
        let next_tick = || Sleep::until(self.endpoint.reactor(), Instant::now() + self.period);
        let (mut tick, mut mail, mut listener) = (next_tick(), Vec::new(), None);
        crate::block_on(poll_fn(|context| {
            let collected = mailbox.poll_collect(context, &mut mail);
            let ticked = Pin::new(&mut tick).poll(context).is_ready();
            let sends = self.update(|state| {
                state.over |= matches!(collected, Poll::Ready(Err(_)));
                mail.drain(..).for_each(|mail| deliver(&mut state.membership, mail));
                if ticked {
                    state.membership.tick();
                }
            });
            sends.into_iter().for_each(Operation::detach);
            if ticked {
                tick = next_tick();
            }
            if ticked || collected.is_ready() {
                context.waker().wake_by_ref();
            }
            self.poll_until(&mut listener, context, |state| state.over.then_some(()))
        }));
    }

    /// Returns the farewells that it has started to send.
    pub fn leave(&self) -> Vec<Operation<Result<()>>> {
        self.update(|state| {
            state.membership.leave();
            state.over = true;
        })
    }

    /// Makes a change, starts the sends that follow from it, and wakes whoever should know.
    fn update(&self, change: impl FnOnce(&mut State)) -> Vec<Operation<Result<()>>> {
        let mut state = self.lock();
        let before = state.summary();
        change(&mut state);
        state.rank = state.membership.rank().map_or(state.rank, |rank| rank as usize);
        let packets: Vec<_> = std::iter::from_fn(|| state.membership.next_packet()).collect();
        let has_changed = state.summary() != before;
        drop(state);
        let send = |(to, packet)| {
            let bytes = encode(&packet, Vec::new()).expect("records can be encoded");
            self.endpoint.send_own(to, self.tag, bytes).timeout(PACKET_PERIODS * self.period)
        };
        let sends = packets.into_iter().map(send).collect();
        if has_changed {
            self.changed.notify(usize::MAX);
        }
        sends
    }
}

fn deliver(membership: &mut Membership<Address>, mail: Mail) {
    match mail {
        Mail::Message(message) => {
            decode(&message.body).into_iter().for_each(|packet| membership.handle(packet))
        }
        Mail::Departure(peer) => membership.peer_lost(peer),
    }
}
