//! Where an endpoint's completions go.
//!
//! Entries wait in the endpoint, under its own lock, until their queue is read. So endpoints that share
//! a queue share no lock while they post, and a queue cannot overflow.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use ripstop_abi::*;
use ripstop_engine::{Cause, Completion, Denial, Failure, Gap, Kind, NameSecret, PeerId, Peers, Reporter};

use crate::completion::entries::{Entries, Entry};
use crate::completion::redirections::Redirections;
use crate::diagnostics::strerror::{NEVER_LEFT, OUTCOME_UNKNOWN};
use crate::heap;
use crate::objects::Shared;
use crate::objects::av::Av;
use crate::objects::counter::Counter;
use crate::objects::cq::Cq;
use crate::objects::exposure::RegionCounters;

/// With this many entries unread in a queue, posts get `FI_EAGAIN` and peers' writes with data are turned down.
pub const UNREAD_MAX: usize = 1 << 20;

/// The events that a counter can be bound to, in the order of [`CompletionRouter::counters`].
pub const COUNTED: [u64; 6] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Transmit,
    Receive,
}

impl Side {
    pub const ALL: [Side; 2] = [Side::Transmit, Side::Receive];

    /// Those of [`COUNTED`] that happen on it.
    pub fn events(self) -> u64 {
        match self {
            Side::Transmit => FI_SEND | FI_READ | FI_WRITE,
            Side::Receive => FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE,
        }
    }
}

/// What becomes of one kind of completion. An index beyond its array means none.
#[derive(Clone, Copy, Default)]
struct Route {
    flags: u64,
    counter: u8,
    entries: u8,
    /// There is a counter to add to, a source to name, or deferred work to recognise.
    has_extras: bool,
}

/// As much of a completion as its extras need.
#[derive(Clone, Copy)]
struct Ended {
    context: u64,
    kind: Kind,
    succeeded: bool,
    has_entry: bool,
}

#[derive(Default)]
pub struct CompletionRouter {
    /// By [`Side`].
    cqs: [Option<Shared<Cq>>; 2],
    /// The address of the first of those, by which a read finds its entries.
    first_cq: usize,
    /// The entries for each of `cqs`. If those are one queue, the first has them all, in order.
    entries: [Entries; 2],
    /// By [`Kind`].
    routes: [Route; Kind::ALL.len()],
    pub counters: [Option<Shared<Counter>>; 6],
    /// Has the secrets of peers' names.
    pub names: Option<Shared<Av>>,
    /// Under `FI_SOURCE`: names the senders.
    pub sources: Option<Shared<Av>>,
    /// Under `FI_SOURCE_ERR`: a sender that has no name is an error.
    pub reports_strangers: bool,
    /// The domain's, once one of its regions has had a counter.
    pub region_counters: Option<Arc<RegionCounters>>,
    /// Under `FI_TRIGGER`.
    pub takes_deferred_work: bool,
    pub deferred: Redirections,
    /// How many operations the engine has last asked room for.
    reserved: usize,
}

impl CompletionRouter {
    /// By [`Side`].
    pub fn cqs(&self) -> &[Option<Shared<Cq>>; 2] {
        &self.cqs
    }

    /// [`CompletionRouter::route`] must follow.
    pub fn bind(&mut self, side: Side, cq: Option<Shared<Cq>>) {
        let was_shared = self.has_one_queue();
        self.cqs[side as usize] = cq;
        self.first_cq = self.cqs[0].as_ref().map_or(0, |cq| ptr::from_ref::<Cq>(cq).addr());
        // The receive queue's entries are the first while it is the transmit queue too.
        if side == Side::Transmit && was_shared != self.has_one_queue() {
            self.entries.swap(0, 1);
        }
    }

    /// Drops a side's counters and its queue, which gets the entries that it has not read.
    pub fn unbind(&mut self, side: Side) {
        if let Some(cq) = self.cqs[side as usize].clone().filter(|_| !self.has_one_queue()) {
            cq.adopt(self.entries_for(&cq));
        }
        self.bind(side, None);
        self.deferred.forget(side);
        let own = self.counters.iter_mut().zip(COUNTED).filter(|(_, event)| event & side.events() != 0);
        own.for_each(|(counter, _)| *counter = None);
    }

    /// Before a queue is bound, since operations that are under way may come to report to it.
    pub fn reserve_every_queue(&mut self) -> bool {
        self.entries.iter_mut().all(|entries| entries.reserve(self.reserved))
    }

    fn has_one_queue(&self) -> bool {
        matches!(&self.cqs, [Some(a), Some(b)] if Shared::ptr_eq(a, b))
    }

    /// Works out the routes from the bindings.
    pub fn route(&mut self) {
        let shared = self.has_one_queue();
        self.routes = Kind::ALL.map(|kind| {
            let (flags, event) = classify(kind);
            let side = usize::from(flags & Side::Transmit.events() == 0);
            let counter = COUNTED
                .iter()
                .zip(&self.counters)
                .position(|(counted, bound)| *counted == event && bound.is_some());
            let entries = self.cqs[side].as_ref().map(|_| if shared { 0 } else { side });
            let [counter, entries] =
                [counter, entries].map(|index| index.map_or(u8::MAX, |index| index as u8));
            let has_extras = counter != u8::MAX || self.sources.is_some() || self.takes_deferred_work;
            Route { flags, counter, entries, has_extras }
        });
    }

    /// The entries for one of this endpoint's queues.
    #[inline(always)]
    pub fn entries_for(&mut self, cq: &Cq) -> &mut Entries {
        &mut self.entries[usize::from(self.first_cq != ptr::from_ref(cq).addr())]
    }

    /// Returns whether the completion is to have an entry.
    #[inline(always)]
    fn push_entry(&mut self, completion: &Completion) -> bool {
        let &Route { flags, entries, .. } = &self.routes[completion.kind as usize];
        let has_entry = !(completion.silent && completion.failure.is_none());
        if has_entry && let Some(entries) = self.entries.get_mut(usize::from(entries)) {
            entries.push(
                #[inline(always)]
                |entry| describe(entry, completion, flags),
            );
        }
        has_entry
    }

    #[cold]
    fn report_with_extras(&mut self, completion: &Completion, peers: &Peers) {
        let &Completion { context, kind, source, failure, .. } = completion;
        let has_entry = self.push_entry(completion);
        self.report_extras(Ended { context, kind, succeeded: failure.is_none(), has_entry }, source, peers);
    }

    #[inline(always)]
    fn report_extras(&mut self, ended: Ended, source: Option<PeerId>, peers: &Peers) {
        let Route { counter, entries, .. } = self.routes[ended.kind as usize];
        let mut entries = self.entries.get_mut(usize::from(entries)).filter(|_| ended.has_entry);
        let mut counter = self.counters.get(usize::from(counter)).and_then(|it| Some(&it.as_ref()?.tally));
        let redirection = self.deferred.take(ended.context);
        if let Some(redirection) = &redirection {
            if let Some(entries) = entries.take_if(|_| ended.succeeded && !redirection.is_reported) {
                entries.drop_newest();
            }
            entries.iter_mut().for_each(|entries| entries.newest().context = redirection.context);
            let is_same = |own| redirection.counter.as_ref().is_some_and(|other| Arc::ptr_eq(own, other));
            counter = counter.filter(|own| redirection.is_reported && !is_same(own));
        }
        if let (Some(av), Some(source), Some(entries)) = (&self.sources, source, entries) {
            name_source(entries, av, peers.address(source), self.reports_strangers);
        }
        let counters = counter.into_iter().chain(redirection.iter().flat_map(|it| &it.counter));
        counters.for_each(|counter| counter.count(ended.succeeded));
    }

    /// Ends an operation that has been accepted, and that the engine has never seen.
    pub fn fail(&mut self, kind: Kind, context: u64, error: c_int) {
        let Route { flags, entries, .. } = self.routes[kind as usize];
        if let Some(entries) = self.entries.get_mut(usize::from(entries)) {
            let (source, prov_errno) = (FI_ADDR_NOTAVAIL, NEVER_LEFT);
            entries.push(|entry| {
                *entry = Entry { context, flags, source, error, prov_errno, ..Entry::default() }
            });
        }
        self.report_extras(
            Ended { kind, context, succeeded: false, has_entry: true },
            None,
            &Peers::default(),
        );
    }

    /// See [`Entries::mark_cancelled`].
    pub fn mark_cancelled(&mut self, context: u64) {
        self.entries.iter_mut().for_each(|entries| entries.mark_cancelled(context));
    }

    /// Whether anything would hear of an operation on this side.
    pub fn hears(&self, side: Side) -> bool {
        let counters = side.events() & !(FI_REMOTE_READ | FI_REMOTE_WRITE);
        let counted = COUNTED
            .iter()
            .zip(&self.counters)
            .any(|(event, counter)| event & counters != 0 && counter.is_some());
        // Deferred work brings a counter of its own.
        counted || self.cqs[side as usize].is_some() || self.takes_deferred_work
    }
}

/// An entry's flags, and the event that it counts as.
fn classify(kind: Kind) -> (u64, u64) {
    let (class, event) = match kind {
        Kind::Send => (FI_MSG, FI_SEND),
        Kind::TaggedSend => (FI_TAGGED, FI_SEND),
        Kind::Receive | Kind::Part => (FI_MSG, FI_RECV),
        Kind::TaggedReceive => (FI_TAGGED, FI_RECV),
        Kind::Peek => (FI_MSG | FI_RECV, 0),
        Kind::TaggedPeek => (FI_TAGGED | FI_RECV, 0),
        Kind::MultiReceive => (FI_MULTI_RECV, 0),
        Kind::Read => (FI_RMA, FI_READ),
        Kind::Write => (FI_RMA, FI_WRITE),
        Kind::Atomic => (FI_ATOMIC, FI_WRITE),
        Kind::FetchAtomic => (FI_ATOMIC, FI_READ),
        Kind::RemoteRead => (FI_RMA, FI_REMOTE_READ),
        Kind::RemoteWrite => (FI_RMA, FI_REMOTE_WRITE),
        Kind::RemoteAtomic => (FI_ATOMIC, FI_REMOTE_WRITE),
        Kind::RemoteFetchAtomic => (FI_ATOMIC, FI_REMOTE_READ),
    };
    (class | event, event)
}

#[cold]
fn error_numbers(failure: Failure) -> (c_int, c_int) {
    let error = match failure.cause {
        Cause::Truncated => return (FI_ETRUNC, 0),
        Cause::NoMessage => return (FI_ENOMSG, 0),
        Cause::Refused => FI_ECONNREFUSED,
        Cause::Unreachable => FI_EHOSTUNREACH,
        Cause::Reset => FI_ECONNRESET,
        Cause::Removed => FI_ECONNABORTED,
        Cause::NoMemory | Cause::Denied(Denial::NoMemory) => FI_ENOMEM,
        Cause::BadBuffer | Cause::Denied(Denial::BadMemory) => FI_EFAULT,
        Cause::Cancelled => FI_ECANCELED,
        Cause::Unsupported => FI_EOPNOTSUPP,
        Cause::Denied(Denial::UnknownKey | Denial::Interrupted) => FI_EKEYREJECTED,
        Cause::Denied(Denial::OutOfBounds | Denial::Forbidden) => FI_EACCES,
        Cause::Denied(Denial::NoRoom) => FI_EOVERRUN,
        Cause::Denied(Denial::SplitElement) => FI_EINVAL,
    };
    log::info!("an operation failed: {}", failure.cause);
    (error, if failure.outcome_unknown { OUTCOME_UNKNOWN } else { NEVER_LEFT })
}

fn name_source(entries: &mut Entries, av: &Av, source: Option<SocketAddr>, report_stranger: bool) {
    let (entry, Some(source)) = (entries.newest(), source) else { return };
    let known = av.source(source);
    entry.source = known.unwrap_or(FI_ADDR_NOTAVAIL);
    if report_stranger && known.is_none() && entry.error == 0 {
        (entry.error, entry.prov_errno, entry.overflow) = (FI_EADDRNOTAVAIL, 0, 0);
        entries.strangers.push_back(source);
    }
}

#[inline(always)]
fn describe(entry: &mut Entry, completion: &Completion, flags: u64) {
    entry.context = completion.context;
    entry.flags = flags | if completion.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 };
    (entry.len, entry.place) = (completion.len, completion.place);
    (entry.data, entry.tag) = (completion.data.unwrap_or(0), completion.tag);
    (entry.source, entry.error) = (FI_ADDR_NOTAVAIL, 0);
    if let Some(failure) = completion.failure {
        (entry.error, entry.prov_errno) = error_numbers(failure);
        entry.overflow = completion.overflow;
        entry.flags |= if flags == FI_MULTI_RECV { FI_MSG | FI_RECV } else { 0 };
    }
}

impl Reporter for CompletionRouter {
    #[inline(always)]
    fn report(&mut self, completion: &Completion, peers: &Peers) {
        if self.routes[completion.kind as usize].has_extras {
            // A copy, or the completion would have to be in memory on the short path too.
            return self.report_with_extras(&{ *completion }, peers);
        }
        self.push_entry(completion);
    }

    /// No operation is left to fail, so the entry has no context, like that of an inject which fails.
    fn gap(&mut self, peer: SocketAddr, gap: Gap) {
        let kind = if gap == Gap::Sent { Kind::Send } else { Kind::Receive };
        let Route { flags, counter, entries, .. } = self.routes[kind as usize];
        if let Some(entries) = self.entries.get_mut(usize::from(entries)) {
            let source = self.sources.as_ref().and_then(|av| av.source(peer)).unwrap_or(FI_ADDR_NOTAVAIL);
            let (error, prov_errno) = (FI_ECONNRESET, OUTCOME_UNKNOWN);
            entries.push(|entry| *entry = Entry { flags, source, error, prov_errno, ..Entry::default() });
        }
        if let Some(Some(counter)) = self.counters.get(usize::from(counter)) {
            counter.count(false);
        }
    }

    fn secret_of(&self, peer: SocketAddr) -> Option<NameSecret> {
        self.names.as_ref()?.secret_of(peer)
    }

    fn names(&self) -> Vec<ripstop_engine::Destination> {
        self.names.as_ref().map(|av| av.names()).unwrap_or_default()
    }

    fn counts_reads(&self) -> bool {
        self.routes[Kind::RemoteRead as usize].counter != u8::MAX
    }

    fn counts_writes(&self) -> bool {
        self.routes[Kind::RemoteWrite as usize].counter != u8::MAX
    }

    #[inline(always)]
    fn region_written(&mut self, key: u64) {
        if let Some(counters) = &self.region_counters {
            counters.count_write(key);
        }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        let [first, second] = &self.entries;
        first.surely_has_room() & second.surely_has_room() || {
            std::hint::cold_path();
            first.has_room() && second.has_room()
        }
    }

    fn unread(&self) -> usize {
        self.entries.iter().map(Entries::len).sum()
    }

    fn has_memory(&self) -> bool {
        heap::has_reserve()
    }

    fn reserve(&mut self, operations: usize) -> bool {
        self.reserved = operations;
        let routes = &self.routes;
        let is_used = |index: usize| routes.iter().any(|route| usize::from(route.entries) == index);
        heap::has_reserve()
            && self
                .entries
                .iter_mut()
                .enumerate()
                .all(|(index, it)| !is_used(index) || it.reserve(operations))
    }
}
