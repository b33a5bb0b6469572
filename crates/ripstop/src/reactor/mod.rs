//! What the futures of one endpoint share: the lender behind a lock, their wakers, and their deadlines.
//!
//! Everything that can be awaited is a *slot*: an entry of the lender and a [`Slot`] beside it. A slot
//! becomes ready once, and its future then reclaims it. Who makes the progress is up to [`lead`].

mod calls;
mod lead;
mod mailbox;
mod receives;
mod thread;

use std::collections::VecDeque;
use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;
use std::time::{Duration, Instant};

use ripstop_runtime::{Waiter, lock, random, spawn};
use smallvec::SmallVec;

use self::lead::Lead;
pub(crate) use self::lead::never_poll_on_this_thread;
pub(crate) use self::mailbox::{Mail, Mailbox};
use crate::buffer::Memory;
use crate::events::Backlog;
use crate::lender::{Ended, Id, Lender};
use crate::message::Channel;
use crate::{Address, Error, Message, PeerEvent, Result, Tags};

/// Finding the overdue slots is a scan of them all, so it is done no more often than this.
const TIMER_STEP: Duration = Duration::from_millis(1);

pub(crate) struct Reactor {
    state: Mutex<State>,
    waiter: Arc<Waiter>,
    /// A future has polled since the thread last looked.
    attended: AtomicBool,
    pub address: Address,
    /// Two jobs would take each other's messages.
    pub has_job: AtomicBool,
}

pub(crate) struct State {
    pub lender: Lender<Slot>,
    lead: Lead,
    /// No slot's deadline is before this.
    alarm: Option<Instant>,
    /// The thread is asleep until `alarm`, and must be told of an earlier one.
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
}

impl Reactor {
    pub fn start(lender: Lender<Slot>) -> Result<Arc<Reactor>> {
        let cannot = |error| Error::setup(format_args!("cannot start the endpoint's thread: {error}"));
        let waiter = Arc::new(Waiter::new().map_err(cannot)?);
        lender.attach(&waiter).map_err(cannot)?;
        let reactor = Arc::new(Reactor {
            address: lender.address(),
            state: Mutex::new(State::new(lender)),
            waiter,
            attended: AtomicBool::new(false),
            has_job: AtomicBool::new(false),
        });
        let own = reactor.clone();
        spawn("ripstop", move || own.run()).map_err(cannot)?;
        Ok(reactor)
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { state: Some(lock(&self.state)), reactor: self }
    }

    /// Ends every slot, and then waits for what was reported as sent.
    pub fn close(&self) {
        let mut state = self.lock();
        state.closed = true;
        let links = state.lender.close();
        state.settle();
        for id in 0..state.lender.id_limit() {
            state.make_ready(id);
        }
        drop(state);
        self.attended.store(false, std::sync::atomic::Ordering::SeqCst);
        self.waiter.wake();
        drop(links);
    }
}

impl State {
    fn new(lender: Lender<Slot>) -> State {
        State {
            lender,
            lead: Lead::default(),
            alarm: None,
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
            wakers: SmallVec::new(),
            garbage: Vec::new(),
            rouse_thread: false,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    #[inline]
    fn slot(&mut self, id: Id) -> &mut Slot {
        self.lender.note(id)
    }

    /// A slot with no operation, which is made ready by hand or by its deadline.
    #[inline(always)]
    pub fn open(&mut self, memory: Memory) -> Id {
        let id = self.lender.open(memory);
        *self.slot(id) = Slot { ready: self.closed, ..Slot::default() };
        id
    }

    /// Starts an operation. If that fails, the buffer comes back at once.
    #[inline]
    pub fn start(
        &mut self,
        memory: Memory,
        post: impl FnOnce(&mut State, Id) -> Result<()>,
    ) -> Result<Id, Ended> {
        let id = self.open(memory);
        self.posted = true;
        let posted = post(self, id);
        self.settle();
        posted.map(|()| id).map_err(|error| Ended { result: Err(error), ..self.lender.reclaim(id) })
    }

    #[inline]
    pub fn is_ready(&mut self, id: Id) -> bool {
        self.slot(id).ready
    }

    #[inline(always)]
    pub fn make_ready(&mut self, id: Id) {
        self.unseat(id);
        let slot = self.lender.note(id);
        (slot.ready, slot.deadline) = (true, None);
        if let Some(waker) = slot.waker.take() {
            self.wakers.push(waker);
        }
    }

    /// For a slot that is rung again and again.
    pub fn make_unready(&mut self, id: Id) {
        self.slot(id).ready = self.closed;
    }

    /// Frees a ready slot.
    #[inline(always)]
    pub fn finish(&mut self, id: Id) -> Ended {
        let slot = self.slot(id);
        let (timed_out, adopted) = (slot.timed_out, slot.adopted.take());
        slot.wants = None;
        self.untaken = self.untaken.saturating_sub(1);
        let mut ended = self.lender.reclaim(id);
        if let Some(message) = adopted {
            receives::adopt(&mut ended, *message);
        } else if timed_out && let Err(Error::Cancelled(outcome)) = ended.result {
            ended.result = Err(Error::TimedOut(outcome));
        }
        ended
    }

    /// Makes a slot ready now, by cancelling its operation if it has one.
    pub fn cancel(&mut self, id: Id) {
        if self.lender.is_lent(id) {
            self.lender.cancel(id);
            self.settle();
        } else {
            self.make_ready(id);
        }
    }

    /// Frees the slot of a future that has been dropped.
    pub fn abandon(&mut self, id: Id) {
        self.cancel(id);
        let Slot { wants, order, .. } = *self.slot(id);
        let mut ended = self.finish(id);
        if wants.is_some() && ended.result.is_ok() {
            self.give_back(order, &mut ended);
        }
        self.discard(ended.memory);
        self.pass_lead();
    }

    /// Frees a slot that has no operation.
    pub fn free(&mut self, id: Id) {
        self.make_ready(id);
        self.finish(id);
    }

    /// Lets an operation run on without its future.
    pub fn detach(&mut self, id: Id) {
        if self.is_ready(id) {
            let memory = self.finish(id).memory;
            self.discard(memory);
        } else {
            self.unseat(id);
            self.slot(id).owner = Owner::Nobody;
        }
    }

    fn discard(&mut self, memory: Memory) {
        if let Memory::Bytes(_) = memory {
            self.garbage.push(memory);
        }
    }

    #[inline]
    pub fn set_deadline(&mut self, id: Id, deadline: Instant) {
        if self.is_ready(id) {
            return;
        }
        self.slot(id).deadline = Some(deadline);
        if self.alarm.is_none_or(|alarm| deadline < alarm) {
            self.alarm = Some(deadline);
            self.rouse_thread |= self.asleep;
        }
    }

    #[inline]
    fn expire(&mut self, now: Instant) {
        if self.alarm.is_some_and(|alarm| alarm <= now) {
            self.end_overdue(now);
        }
    }

    #[cold]
    fn end_overdue(&mut self, now: Instant) {
        self.alarm = None;
        for id in 0..self.lender.id_limit() {
            match self.slot(id).deadline {
                Some(deadline) if deadline <= now => {
                    self.slot(id).timed_out = true;
                    self.cancel(id);
                }
                Some(deadline) => {
                    let due = deadline.max(now + TIMER_STEP);
                    self.alarm = Some(self.alarm.map_or(due, |alarm| alarm.min(due)));
                }
                None => {}
            }
        }
    }

    #[inline]
    fn progress(&mut self, reader: Option<&Waiter>) -> bool {
        let moved = self.lender.progress(reader);
        if moved {
            self.untaken = 0;
            // A call posts its receive before it leaves, so a reply that waits has lost its call.
            if self.stray_replies {
                self.lender.discard(Channel::Reply.all());
            }
            self.settle();
        }
        moved
    }

    /// Acts on all that the engine has reported. It follows every call into the engine.
    #[inline]
    fn settle(&mut self) {
        match self.lender.next_event() {
            None => self.settle_operations(),
            Some(first) => self.settle_with_events(first),
        }
    }

    #[inline]
    fn settle_operations(&mut self) {
        loop {
            while let Some(id) = self.lender.next_ended() {
                self.on_ended(id);
            }
            if !self.restock_mailboxes() {
                return;
            }
        }
    }

    /// A peer's departure follows its messages, unless those may be from a new process on its address.
    #[cold]
    fn settle_with_events(&mut self, first: PeerEvent) {
        let events: Vec<_> = std::iter::successors(Some(first), |_| self.lender.next_event()).collect();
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
        }
    }
}

/// The state, until this is dropped. Then whoever became ready meanwhile is woken.
pub(crate) struct Locked<'a> {
    state: Option<MutexGuard<'a, State>>,
    reactor: &'a Reactor,
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("held until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.wakers.is_empty() || !self.garbage.is_empty() || self.rouse_thread {
            self.release();
        }
    }
}

impl Locked<'_> {
    fn release(&mut self) {
        let (wakers, _garbage) = (mem::take(&mut self.wakers), mem::take(&mut self.garbage));
        let rouse_thread = mem::take(&mut self.rouse_thread);
        self.state = None;
        if rouse_thread {
            self.reactor.waiter.wake();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}
