//! What the futures of one endpoint share: the buffer table behind a lock, their wakers, and their deadlines.
//!
//! Everything that can be awaited is a *slot*: an entry of that table and a [`Slot`] beside it. A slot
//! becomes ready once, and its future then reclaims it. Who makes the progress is up to [`lead`].

mod arguments;
mod calls;
mod deadlines;
mod lead;
mod locked;
mod mailbox;
mod receives;
mod slots;
mod thread;
mod turns;

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Instant;

use ripstop_runtime::view::{self, Shown};
use ripstop_runtime::{Waiter, random, spawn};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub(crate) use self::arguments::arguments_tags;
use self::deadlines::Deadlines;
use self::lead::Lead;
pub(crate) use self::lead::never_poll_on_this_thread;
use self::locked::Locked;
pub(crate) use self::mailbox::{Mail, Mailbox};
use self::turns::{Arrivals, Turns};
use crate::buffer::Memory;
use crate::buffer_table::{BufferTable, Id};
use crate::events::Backlog;
use crate::message::Channel;
use crate::{Address, Error, Message, PeerEvent, Result, Tags};

pub(crate) struct Reactor {
    state: Mutex<State>,
    arrivals: Arrivals,
    waiter: Arc<Waiter>,
    /// A future has polled since the thread last looked.
    attended: AtomicBool,
    pub address: Address,
    /// Two jobs would take each other's messages.
    pub has_job: AtomicBool,
}

pub(crate) struct State {
    pub buffers: BufferTable<Slot>,
    lead: Lead,
    turns: Turns,
    deadlines: Deadlines,
    /// The thread is asleep until the first deadline, and must be told of an earlier one.
    asleep: bool,
    /// An operation has been started since the thread last looked.
    posted: bool,
    closed: bool,
    mailboxes: Vec<mailbox::Contents>,
    /// Each stream of events: its slot, and what it has yet to yield.
    pub subscribers: Vec<(Id, Backlog)>,
    /// Messages that dropped receives had taken, by when they took them.
    returned: VecDeque<(u64, Message)>,
    /// Orders the posts and the endings of receives.
    clock: u64,
    /// Starts anywhere, so that a reply to an earlier process on this address finds no call.
    last_call: u64,
    /// How many of the operations that the last poll ended have yet to be taken by their futures.
    untaken: usize,
    /// A call has been given up, so a reply may come that nothing will receive.
    stray_replies: bool,
    /// The long arguments of calls, by the slot that waits for their server to ask.
    kept_arguments: FxHashMap<Id, arguments::Kept>,
    /// Waking and dropping run the program's code, so they wait until the lock is released.
    wakers: SmallVec<[Waker; 4]>,
    garbage: Vec<Memory>,
    rouse_thread: bool,
}

#[derive(Default)]
pub(crate) struct Slot {
    owner: Owner,
    ready: bool,
    waker: Option<Waker>,
    deadline: Option<Instant>,
    timed_out: bool,
    /// Its place among those that could take the lead.
    seat: Option<usize>,
    /// Of a receive whose message must not be lost: what it takes, and when it was posted or ended.
    wants: Option<(Option<Address>, Tags)>,
    order: u64,
    /// A returned message that it took instead of one from the engine.
    adopted: Option<Box<Message>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Owner {
    #[default]
    Future,
    /// It runs on, and is freed when it ends.
    Nobody,
    /// The mailbox with this slot.
    Mailbox(Id),
    /// A call, whose arguments leave when this receive ends.
    Arguments,
}

impl Reactor {
    pub fn start(buffers: BufferTable<Slot>) -> Result<Arc<Reactor>> {
        let cannot = |error| Error::setup(format_args!("cannot start the endpoint's thread: {error}"));
        let waiter = Arc::new(Waiter::new().map_err(cannot)?);
        buffers.attach(&waiter).map_err(cannot)?;
        let reactor = Arc::new(Reactor {
            address: buffers.address(),
            state: Mutex::new(State::new(buffers)),
            arrivals: Arrivals::default(),
            waiter,
            attended: AtomicBool::new(false),
            has_job: AtomicBool::new(false),
        });
        let own = reactor.clone();
        spawn("ripstop", move || own.run()).map_err(cannot)?;
        Ok(reactor)
    }

    /// To `ripstop top`, whose thread must touch none of our descriptors, and so wakes nobody.
    pub fn show(self: Arc<Self>) -> Option<Shown> {
        view::show(move |deadline, look| {
            while Instant::now() < deadline {
                match self.state.try_lock() {
                    Ok(mut state) => return state.buffers.lend(look),
                    Err(_) => std::thread::yield_now(),
                }
            }
        })
    }

    /// Of the job that the endpoint is in.
    pub fn note_members(&self, members: &[crate::Address]) {
        self.lock().buffers.note_members(members);
    }

    /// Ends every slot, and then waits for what was reported as sent.
    pub fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        let links = state.buffers.close();
        state.settle();
        for id in 0..state.buffers.id_limit() {
            state.make_ready(id);
        }
        drop(state);
        self.attended.store(false, std::sync::atomic::Ordering::SeqCst);
        self.waiter.wake();
        drop(links);
    }
}

impl State {
    fn new(buffers: BufferTable<Slot>) -> State {
        State {
            buffers,
            lead: Lead::default(),
            turns: Turns::default(),
            deadlines: Deadlines::default(),
            asleep: false,
            posted: false,
            closed: false,
            mailboxes: Vec::new(),
            subscribers: Vec::new(),
            returned: VecDeque::new(),
            clock: 0,
            last_call: u64::from_ne_bytes(random()),
            untaken: 0,
            stray_replies: false,
            kept_arguments: FxHashMap::default(),
            wakers: SmallVec::new(),
            garbage: Vec::new(),
            rouse_thread: false,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    #[inline]
    fn progress(&mut self, reader: Option<&Waiter>) -> bool {
        let moved = self.buffers.progress(reader);
        if moved {
            self.untaken = 0;
            // A call posts its receive before the next poll, so a reply that waits has lost its call.
            if self.stray_replies {
                self.buffers.discard(Channel::Reply.all());
            }
            self.settle();
        }
        moved
    }

    /// Acts on all that the engine has reported. It follows every call into the engine.
    #[inline]
    pub fn settle(&mut self) {
        match self.buffers.next_event() {
            None => self.settle_operations(),
            Some(first) => self.settle_with_events(first),
        }
    }

    #[inline]
    fn settle_operations(&mut self) {
        loop {
            while let Some(id) = self.buffers.next_ended() {
                self.on_ended(id);
            }
            if !self.restock_mailboxes(mailbox::SHORTFALL_MIN) {
                return;
            }
        }
    }

    /// A peer's departure follows its messages, unless those may be from a new process on its address.
    #[cold]
    fn settle_with_events(&mut self, first: PeerEvent) {
        let events: Vec<_> = std::iter::successors(Some(first), |_| self.buffers.next_event()).collect();
        let (replaced, gone): (Vec<_>, Vec<_>) = (0..events.len())
            .filter_map(|index| match events[index] {
                PeerEvent::Lost(peer) | PeerEvent::Closed(peer) => Some((index, peer)),
                _ => None,
            })
            .partition(|&(index, peer)| events[index..].contains(&PeerEvent::Returned(peer)));
        replaced.into_iter().for_each(|(_, peer)| self.announce_departure(peer));
        self.settle_operations();
        gone.into_iter().for_each(|(_, peer)| self.announce_departure(peer));
        for index in 0..self.subscribers.len() {
            events.iter().for_each(|&event| self.subscribers[index].1.push(event));
            self.make_ready(self.subscribers[index].0);
        }
    }

    #[inline(always)]
    fn on_ended(&mut self, id: Id) {
        self.clock += 1;
        self.slot(id).order = self.clock;
        self.make_ready(id);
        match self.slot(id).owner {
            Owner::Future => self.untaken += 1,
            Owner::Nobody => self.detach(id),
            Owner::Mailbox(mailbox) => self.deliver(mailbox, id),
            Owner::Arguments => self.send_arguments(id),
        }
    }
}
