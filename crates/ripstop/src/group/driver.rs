//! The membership protocol, driven by an endpoint and the clock.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ripstop_membership::Membership;
use ripstop_runtime::lock;

use crate::reactor::{Mail, Mailbox, never_poll_on_this_thread};
use crate::rpc::{decode, encode};
use crate::timer::Sleep;
use crate::{Address, Endpoint, Operation, Result};

/// A packet that has waited this many periods for a stopped member is no longer news.
const PACKET_PERIODS: u32 = 10;

/// So many are woken for nothing, which forgets those that no longer wait.
const WATCHERS_MAX: usize = 1024;

pub(super) struct Shared {
    pub endpoint: Endpoint,
    pub tag: u64,
    period: Duration,
    state: Mutex<State>,
}

pub(super) struct State {
    pub membership: Membership<Address>,
    /// The last that it had.
    pub rank: usize,
    /// It has left, or its endpoint has closed.
    pub over: bool,
    /// Who waits for the view, the rank or the isolation to change.
    pub watchers: Vec<Waker>,
}

impl State {
    /// Has this task woken at the next change.
    pub fn watch(&mut self, context: &Context<'_>) {
        if !self.watchers.iter().any(|watcher| watcher.will_wake(context.waker())) {
            self.watchers.push(context.waker().clone());
        }
    }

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
            state: Mutex::new(State { membership, rank, over: false, watchers: Vec::new() }),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Yields whether it has been given a rank, which is not so only if the endpoint has closed.
    pub fn welcomed(&self) -> impl Future<Output = bool> + Unpin {
        poll_fn(|context| {
            let mut state = self.lock();
            state.watch(context);
            if state.membership.rank().is_some() || state.over {
                Poll::Ready(!state.over)
            } else {
                Poll::Pending
            }
        })
    }

    /// The group's thread.
    pub fn run(&self, mailbox: Mailbox) {
        never_poll_on_this_thread();
        let next_tick = || Sleep::until(self.endpoint.reactor(), Instant::now() + self.period);
        let (mut tick, mut mail) = (next_tick(), Vec::new());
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
            let mut state = self.lock();
            state.watch(context);
            if state.over { Poll::Ready(()) } else { Poll::Pending }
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
        let watchers = if state.summary() == before && state.watchers.len() < WATCHERS_MAX {
            Vec::new()
        } else {
            std::mem::take(&mut state.watchers)
        };
        drop(state);
        let send = |(to, packet)| {
            let bytes = encode(&packet, Vec::new()).expect("records can be encoded");
            self.endpoint.send_own(to, self.tag, bytes).timeout(PACKET_PERIODS * self.period)
        };
        let sends = packets.into_iter().map(send).collect();
        watchers.into_iter().for_each(Waker::wake);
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
