//! What an endpoint keeps under its lock, and the steps that every post begins with.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use ripstop_abi::*;
use ripstop_engine::{Level, Limit, Options, PeerId, Reporter};
use ripstop_runtime::view::{self, Shown};
use ripstop_runtime::{InChild, Request, Waiter, at_fork};

use crate::call::{Error, Result, complain, invalid};
use crate::completion::router::{CompletionRouter, Side};
use crate::endpoint::peers::PeerCache;
use crate::endpoint::shared_receives::SharedReceives;
use crate::endpoint::{Endpoint, backlog};
use crate::guarded::{Guarded, Locking};
use crate::objects::av::Av;
use crate::objects::eq::Eq;
use crate::objects::{Object, Shared};

/// The default for `FI_OPT_MIN_MULTI_RECV`.
const MIN_MULTI_RECV: usize = 16 << 10;

/// Flags that ask for what is not offered, or that only the tables of `triggers` take. Others that mean nothing to a call are ignored.
const REFUSED_FLAGS: u64 = FI_TRIGGER | FI_MULTICAST | FI_COMMIT_COMPLETE;

/// The part of an endpoint that its queues, its domain and its address vector refer to. It is empty
/// once the endpoint has closed.
pub struct Core {
    state: Guarded<Option<Box<State>>>,
    /// The program has closed it, though a forked child cannot take the state.
    closed: AtomicBool,
}

/// The links stay the parent's, so a child's calls fail. Its copy is not even dropped: it may be half-changed.
impl InChild for Core {
    unsafe fn in_child(&self) {
        // SAFETY: the caller promises that there is no other thread.
        unsafe { self.state.abandon() }
    }
}

pub struct State {
    pub runtime: ripstop_runtime::Endpoint<CompletionRouter>,
    pub peers: PeerCache,
    /// By [`Side`].
    pub sides: [SideState; 2],
    pub directed: bool,
    /// The program has polled since the progress thread last looked.
    pub polled: bool,
    /// The thread that sends queued injects has it on its list.
    pub(crate) has_backlog: bool,
    enabled: bool,
    pub min_multi_recv: usize,
    pub av: Option<Shared<Av>>,
    pub eq: Option<Shared<Eq>>,
    pub shared_receives: Option<Shared<SharedReceives>>,
    /// Of the type `FI_EP_MSG`: posts go to its one peer, whatever address they give.
    pub connectable: bool,
    /// The program has had the whole of its name.
    pub has_given_secret: bool,
    /// What it was opened to accept.
    pub request: Option<Request>,
}

// SAFETY: the spans in the runtime are of memory that a C caller has lent until an ending, to whichever of its
// threads makes progress. The rest is `Send` by itself.
unsafe impl Send for State {}

pub struct SideState {
    /// `FI_COMPLETION`, unless completions are selective.
    pub implied: u64,
    /// The endpoint is enabled, and something would hear of an operation.
    open: bool,
}

/// Where a post's flags come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The endpoint's defaults, and these.
    Defaults(u64),
    Given(u64),
    /// An inject call, which has these and never a completion.
    Inject(u64),
}

/// A post's flags and context.
#[derive(Clone, Copy)]
pub struct Post {
    pub flags: u64,
    context: u64,
}

impl Post {
    #[inline(always)]
    pub fn new(flags: Flags, defaults: u64, implied: u64, context: Opaque) -> Self {
        let flags = match flags {
            Flags::Defaults(extra) => defaults | implied | extra,
            Flags::Given(given) => implied | given,
            Flags::Inject(extra) => FI_INJECT | extra,
        };
        Post { flags, context: context as u64 }
    }

    /// What they mean to the engine.
    #[inline(always)]
    pub fn options(self) -> Options {
        let has = |wanted| self.flags & wanted != 0;
        let level = match () {
            () if has(FI_MATCH_COMPLETE) => Level::Matched,
            () if has(FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE) => Level::Delivered,
            () => Level::Sent,
        };
        Options {
            context: self.context,
            silent: !has(FI_COMPLETION),
            inject: has(FI_INJECT),
            unqueued: false,
            urgent: false,
            level,
            fence: has(FI_FENCE),
            more: has(FI_MORE),
        }
    }

    #[inline(always)]
    pub fn data(self, data: u64) -> Option<u64> {
        (self.flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
    }
}

impl Core {
    pub(crate) fn new(state: State, locking: Locking) -> Arc<Self> {
        let core =
            Arc::new(Core { state: Guarded::new(Some(Box::new(state)), locking), closed: false.into() });
        at_fork(Arc::downgrade(&core) as _);
        core
    }

    #[inline(always)]
    pub fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.state.with(
            #[inline(always)]
            |state| work(state.as_mut().ok_or(Error(FI_EOPBADSTATE))?),
        )
    }

    /// Gives `None` unless the endpoint is open and needs no lock.
    #[inline(always)]
    pub fn if_unlocked<T>(&self, work: impl FnOnce(&mut State) -> Option<T>) -> Option<T> {
        self.state.if_unlocked(
            #[inline(always)]
            |state| work(state.as_mut()?),
        )
    }

    /// Does nothing if the endpoint has closed.
    #[inline(always)]
    pub fn if_open(&self, work: impl FnOnce(&mut State)) -> Result {
        self.state
            .with(
                #[inline(always)]
                |state| {
                    if let Some(state) = state {
                        work(state);
                    }
                    Ok(())
                },
            )
            .or_else(|error| self.unless_closed(error))
    }

    #[cold]
    fn unless_closed(&self, error: Error) -> Result {
        if self.is_closed() { Ok(()) } else { Err(error) }
    }

    /// Nor if it has failed, after which it touches no memory either.
    pub fn visit(&self, work: impl FnOnce(&mut State)) {
        if !self.state.is_abandoned() {
            let _ = self.if_open(work);
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// To `ripstop top`.
    pub(crate) fn show(self: Arc<Self>) -> Option<Shown> {
        view::show(move |deadline, look| {
            _ = self.borrow_until(deadline, |state| state.map(|it| look(&mut it.runtime)))
        })
    }

    /// As [`Guarded::borrow_until`]. There is no state once the endpoint has closed.
    pub(crate) fn borrow_until<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(Option<&mut State>) -> T,
    ) -> Option<T> {
        self.state.borrow_until(deadline, |state| work(state.as_deref_mut()))
    }

    /// The same, as [`Guarded::use_until`].
    pub(crate) fn use_until<T>(
        &self,
        deadline: Instant,
        work: impl FnOnce(Option<&mut State>) -> T,
    ) -> Option<T> {
        self.state.use_until(deadline, |state| work(state.as_deref_mut()))
    }

    /// For what can be asked of the lock without taking it.
    pub(crate) fn guard(&self) -> &Guarded<Option<Box<State>>> {
        &self.state
    }

    pub(crate) fn take(&self) -> Option<Box<State>> {
        let state = self.state.salvage();
        self.mark_closed();
        state
    }

    pub(crate) fn mark_closed(&self) {
        self.closed.store(true, Relaxed);
    }
}

impl State {
    pub(crate) fn new(runtime: ripstop_runtime::Endpoint<CompletionRouter>, caps: u64) -> Self {
        State {
            runtime,
            peers: PeerCache::default(),
            sides: Side::ALL.map(|_| SideState { implied: FI_COMPLETION, open: false }),
            directed: caps & FI_DIRECTED_RECV != 0,
            polled: false,
            has_backlog: false,
            enabled: false,
            min_multi_recv: MIN_MULTI_RECV,
            av: None,
            eq: None,
            shared_receives: None,
            connectable: false,
            has_given_secret: false,
            request: None,
        }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled
    }

    pub(crate) fn enable(&mut self) {
        self.enabled = true;
        self.route();
        if let Some(pool) = self.shared_receives.as_ref().map(|shared| shared.pool.clone()) {
            self.runtime.join_pool(pool, self.implied_for_receives() != 0);
        }
    }

    /// After its bindings have changed.
    pub(crate) fn route(&mut self) {
        self.runtime.reporter().route();
        for side in Side::ALL {
            let is_own = side == Side::Transmit || self.shared_receives.is_none();
            self.sides[side as usize].open = self.enabled && is_own && self.runtime.reporter().hears(side);
        }
    }

    pub(crate) fn implied_for_receives(&self) -> u64 {
        self.sides[Side::Receive as usize].implied
    }

    /// Progress that the program asked for.
    #[inline(always)]
    pub fn poll(&mut self, reader: Option<&Waiter>) -> bool {
        self.polled = true;
        self.runtime.progress(reader)
    }

    /// The peer that a post to an address goes to.
    #[inline(always)]
    pub fn peer(&mut self, address: fi_addr_t) -> Result<PeerId> {
        match self.known_peer(address) {
            Some(peer) => Ok(peer),
            None => self.look_up(address),
        }
    }

    #[inline(always)]
    pub fn known_peer(&self, address: fi_addr_t) -> Option<PeerId> {
        self.peers.target(address)
    }

    /// The peer that a receive from an address names.
    #[inline(always)]
    pub fn source(&mut self, address: fi_addr_t) -> Result<PeerId> {
        match self.peers.source(address) {
            Some(peer) => Ok(peer),
            None => self.look_up(self.peers.split(address).0),
        }
    }

    #[cold]
    fn look_up(&mut self, address: fi_addr_t) -> Result<PeerId> {
        if self.connectable {
            return self.runtime.partner().ok_or(Error(FI_ENOTCONN));
        }
        let (index, context) = self.peers.split(address);
        let name = self.av.as_ref().ok_or(Error(FI_ENOAV))?.name(index)?;
        let context =
            context.try_into().map_err(|_| invalid("the address names a context that no endpoint has"))?;
        let slot = self.peers.slot(address)?;
        let peer = *slot.insert(self.runtime.hold_context(name.address, context));
        self.runtime.set_fallback(peer, name.fallback.map(Into::into));
        if name.is_firewalled {
            self.runtime.note_firewall(name.address);
        }
        Ok(peer)
    }

    /// Returns whether the operation had yet to end.
    pub fn cancel(&mut self, context: u64) -> bool {
        let deferred = self.runtime.reporter().deferred.token_of(context);
        let found = self.runtime.cancel(deferred.unwrap_or(context));
        if !found {
            self.runtime.reporter().mark_cancelled(context);
        }
        found
    }

    /// The address has left the address vector.
    pub fn forget(&mut self, index: fi_addr_t, address: SocketAddr) {
        self.runtime.disown(address);
        self.peers.remove(index).for_each(|peer| self.runtime.release_peer(peer));
    }

    #[cold]
    fn refuse(&self, side: Side, flags: u64) -> Error {
        match self.enabled {
            false => complain(FI_EOPBADSTATE, "the endpoint is not enabled"),
            true if flags & REFUSED_FLAGS != 0 => {
                complain(FI_EBADFLAGS, "multicast and commit are not offered, and triggers need FI_TRIGGER")
            }
            true if matches!(side, Side::Receive) && self.shared_receives.is_some() => {
                complain(FI_EOPBADSTATE, "the endpoint's receives are posted to its shared receive context")
            }
            true => complain(FI_ENOCQ, "the endpoint has no queue or counter for this direction"),
        }
    }
}

/// Tries a post's commonest case, which is quick because it need not report errors. It is
/// for posts with none of the `unusual` flags. If `work` does not give `true`, nothing has happened.
///
/// # Safety
/// `ep` is an open endpoint.
#[inline(always)]
pub unsafe fn try_post(
    ep: Ep,
    (side, unusual): (Side, u64),
    flags: Flags,
    context: Opaque,
    work: impl FnOnce(&mut State, Post) -> Option<bool>,
) -> bool {
    // SAFETY: our caller promises that `ep` is an open endpoint.
    let endpoint = unsafe { Object::<Endpoint>::of(ep) };
    let posted = endpoint.core.if_unlocked(
        #[inline(always)]
        |state| {
            let own = &state.sides[side as usize];
            let post = Post::new(flags, endpoint.defaults(side), own.implied, context);
            let usual = own.open && post.flags & (REFUSED_FLAGS | unusual) == 0;
            if usual && state.runtime.reporter().has_room() { work(state, post) } else { None }
        },
    );
    posted == Some(true)
}

/// Runs one post: checks the endpoint's state and the flags, and then has `work` convert and call.
///
/// # Safety
/// `ep` is an open endpoint.
#[inline(always)]
pub unsafe fn post(
    ep: Ep,
    side: Side,
    flags: Flags,
    context: Opaque,
    work: impl FnOnce(&mut State, Post) -> Result,
) -> Result {
    // SAFETY: our caller promises that `ep` is an open endpoint.
    let endpoint = unsafe { Object::<Endpoint>::of(ep) };
    endpoint.core.with(
        #[inline(always)]
        |state| {
            let own = &state.sides[side as usize];
            let post @ Post { flags, .. } = Post::new(flags, endpoint.defaults(side), own.implied, context);
            if !own.open || flags & REFUSED_FLAGS != 0 {
                return Err(state.refuse(side, flags));
            }
            if !state.runtime.reporter().has_room() {
                return Err(state.runtime.reach(Limit::Completions).into());
            }
            let posted = work(state, post);
            if state.runtime.may_have_queued_injects() {
                backlog::note(&endpoint.core, state);
            }
            posted
        },
    )
}
