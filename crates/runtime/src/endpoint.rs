//! An address, an engine, and the links to its peers.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::{
    AtomicRequest, Cause, Engine, Label, Options, Peek, PeerId, PostError, Region, Remote, Reporter,
    Selector, Usage,
};
use ripstop_memory::{Gather, Scatter, Span, SpanMut};

use crate::network::{Express, Network};
use crate::shared::Share;
use crate::witness::{self, Use};
use crate::{Birth, Observer, Role, Settings, Waiter};

/// How often a closing endpoint looks at what it still owes.
const LINGER_STEP: Duration = Duration::from_micros(200);

/// Why an endpoint could not be opened.
#[derive(Debug, thiserror::Error)]
#[error("cannot open an endpoint at {address}: {source}")]
pub struct BindError {
    /// The address that was asked for.
    pub address: SocketAddr,
    /// What the system said.
    pub source: io::Error,
}

/// One endpoint. The posts mean what they do on [`Engine`], and completions go to its [`Reporter`].
///
/// Dropping it discards unfinished operations, then waits until whatever was reported as sent, and any
/// acknowledgement owed, is in the peer's ring or kernel. It gives up on a peer that is lost, or that
/// takes nothing for the peer timeout.
pub struct Endpoint<R: Reporter> {
    pub(crate) engine: Engine<R>,
    pub(crate) network: Network,
    /// Of a connected endpoint.
    pub(crate) partner: Option<PeerId>,
    pub(crate) share: Option<Share>,
    /// Who must be woken if anything changes.
    pub(crate) sleepers: Vec<Arc<Waiter>>,
    birth: Birth,
}

impl<R: Reporter> Endpoint<R> {
    /// Takes `address`, which names one interface unless the endpoint is passive. With port 0 it picks a port.
    pub fn bind(
        address: SocketAddr,
        role: Role,
        settings: &Settings,
        reporter: R,
    ) -> Result<Self, BindError> {
        let network =
            Network::bind(address, role, settings).map_err(|source| BindError { address, source })?;
        witness::report(Use::Opened);
        let engine = Engine::new(reporter, settings.receive_budget);
        Ok(Endpoint {
            engine,
            network,
            partner: None,
            share: None,
            sleepers: Vec::new(),
            birth: Birth::here(),
        })
    }

    /// Moves to another address, before it has any link. If that fails it stays where it was.
    pub fn rebind(&mut self, address: SocketAddr) -> Result<(), BindError> {
        self.network.rebind(address).map_err(|source| BindError { address, source })
    }

    /// Gives up its address, for another endpoint to take.
    pub fn unbind(&mut self) {
        self.network.stop_accepting();
    }

    /// Sets who is told of links.
    pub fn observe(&mut self, observer: Observer) {
        self.network.observer = Some(observer);
    }

    /// See [`Engine::send_datagrams`].
    pub fn send_datagrams(&mut self) {
        self.engine.send_datagrams();
    }

    /// Where peers reach it.
    pub fn address(&self) -> SocketAddr {
        self.network.address()
    }

    /// The reporter that it was made with.
    #[inline]
    pub fn reporter(&mut self) -> &mut R {
        self.engine.reporter()
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        self.engine.usage()
    }

    /// See [`Engine::hold_peer`].
    pub fn hold_peer(&mut self, address: SocketAddr) -> PeerId {
        self.engine.hold_peer(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// See [`Engine::release_peer`].
    pub fn release_peer(&mut self, peer: PeerId) {
        self.engine.release_peer(peer);
    }

    /// See [`Engine::expose`].
    pub fn expose(&mut self, key: u64, region: Region) {
        self.engine.expose(key, region);
    }

    /// See [`Engine::revoke`].
    pub fn revoke(&mut self, key: u64) {
        self.engine.revoke(key);
        self.after_receive(());
    }

    /// See [`Engine::send`].
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: PeerId,
        label: Label,
        body: &Gather,
        options: Options,
    ) -> Result<(), PostError> {
        self.network.anticipate();
        let posted = self.engine.send(&mut self.network, peer, label, body, options);
        self.after_transmit(posted, options)
    }

    /// See [`Engine::try_send`]. The `try_` posts do only the commonest case, which keeps them short.
    #[inline(always)]
    pub fn try_send(&mut self, peer: PeerId, label: Label, payload: Span<'_>, options: Options) -> bool {
        self.network.anticipate();
        self.sleepers.is_empty()
            && self.engine.try_send(&mut Express(&mut self.network), peer, label, payload, options)
    }

    /// See [`Engine::try_write`].
    #[inline(always)]
    pub fn try_write(
        &mut self,
        peer: PeerId,
        remote: Remote,
        payload: Span<'_>,
        data: Option<u64>,
        options: Options,
    ) -> bool {
        self.network.anticipate();
        self.sleepers.is_empty()
            && self.engine.try_write(&mut Express(&mut self.network), peer, remote, payload, data, options)
    }

    /// See [`Engine::try_receive`].
    #[inline(always)]
    pub fn try_receive(&mut self, selector: Selector, buffer: SpanMut<'static>, options: Options) -> bool {
        self.sleepers.is_empty()
            && self.engine.backlog().is_empty()
            && self.engine.try_receive(selector, buffer, options)
    }

    /// See [`Engine::write`].
    #[inline(always)]
    pub fn write(
        &mut self,
        peer: PeerId,
        remote: Remote,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        self.network.anticipate();
        let posted = self.engine.write(&mut self.network, peer, remote, body, data, options);
        self.after_transmit(posted, options)
    }

    /// See [`Engine::read`].
    #[inline(always)]
    pub fn read(
        &mut self,
        peer: PeerId,
        remote: Remote,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        self.network.anticipate();
        let posted = self.engine.read(&mut self.network, peer, remote, result, options);
        self.after_transmit(posted, options)
    }

    /// See [`Engine::atomic`].
    #[inline(always)]
    pub fn atomic(
        &mut self,
        peer: PeerId,
        remote: Remote,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        self.network.anticipate();
        let posted = self.engine.atomic(&mut self.network, peer, remote, request, options);
        self.after_transmit(posted, options)
    }

    /// See [`Engine::receive`].
    #[inline(always)]
    pub fn receive(
        &mut self,
        selector: Selector,
        buffer: Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let posted = self.engine.receive(selector, buffer, options);
        self.after_receive(posted)
    }

    /// See [`Engine::receive_many`].
    pub fn receive_many(
        &mut self,
        source: Option<PeerId>,
        buffer: SpanMut<'static>,
        min_free: usize,
        options: Options,
    ) -> Result<(), PostError> {
        let posted = self.engine.receive_many(source, buffer, min_free, options);
        self.after_receive(posted)
    }

    /// See [`Engine::peek`]. It makes progress first, so that it sees what has arrived.
    pub fn peek(&mut self, selector: Selector, action: Peek, options: Options) -> Result<(), PostError> {
        self.catch_up();
        let posted = self.engine.peek(selector, action, options);
        self.after_receive(posted)
    }

    /// See [`Engine::receive_claimed`].
    pub fn receive_claimed(&mut self, buffer: Scatter, options: Options) -> Result<(), PostError> {
        let posted = self.engine.receive_claimed(buffer, options);
        self.after_receive(posted)
    }

    /// See [`Engine::discard_claimed`].
    pub fn discard_claimed(&mut self, options: Options) -> Result<(), PostError> {
        let posted = self.engine.discard_claimed(options);
        self.after_receive(posted)
    }

    /// See [`Engine::cancel`].
    pub fn cancel(&mut self, context: u64) -> bool {
        let found = self.engine.cancel(context);
        self.draw();
        self.after_receive(found)
    }

    /// Cancels every receive that has begun to take a message, or waits for one.
    pub fn cancel_receives(&mut self) {
        self.engine.desert(Cause::Cancelled);
    }

    /// See [`Engine::has_waiting`]. It makes progress first.
    pub fn has_waiting(&mut self, selector: Selector) -> bool {
        self.catch_up();
        self.engine.has_waiting(selector)
    }

    /// See [`Engine::has_claim`].
    pub fn has_claim(&self, context: u64) -> bool {
        self.engine.has_claim(context)
    }

    fn catch_up(&mut self) {
        // One poll may stop at the first record that it finds.
        if self.progress(None) {
            self.progress(None);
        }
    }

    #[inline(always)]
    fn after_transmit(&mut self, posted: Result<(), PostError>, options: Options) -> Result<(), PostError> {
        self.network.posted(options.more);
        self.wake_sleepers(None);
        // A caller that only retries must still get there.
        if posted == Err(PostError::Full) {
            self.make_room();
        }
        posted
    }

    #[cold]
    fn make_room(&mut self) {
        self.progress(None);
    }

    /// A match may have made an acknowledgement, which must not wait for another call.
    #[inline(always)]
    pub(crate) fn after_receive<T>(&mut self, outcome: T) -> T {
        if !self.engine.backlog().is_empty() {
            std::hint::cold_path();

            self.transmit();
        }
        self.wake_sleepers(None);
        outcome
    }

    #[inline(never)]
    pub(crate) fn transmit(&mut self) -> bool {
        self.network.transmit(&mut self.engine)
    }

    /// Takes what has arrived and writes what is waiting, without blocking. Returns whether anything moved.
    ///
    /// `reader` is the waiter of the queue that the caller is about to read, and so need not wake for.
    #[inline(always)]
    pub fn progress(&mut self, reader: Option<&Waiter>) -> bool {
        let mut moved = self.network.poll(&mut self.engine);
        if !self.engine.backlog().is_empty() {
            std::hint::cold_path();

            moved |= self.transmit();
        }
        if moved {
            if self.share.is_some() {
                self.draw();
            }
            self.wake_sleepers(reader);
        }
        moved
    }

    #[inline(always)]
    pub(crate) fn wake_sleepers(&mut self, reader: Option<&Waiter>) {
        if !self.sleepers.is_empty() {
            wake(&mut self.sleepers, reader);
        }
    }

    /// Makes an attached waiter readable as soon as there is work, or another thread changes anything.
    /// Returns `false` if there is work already.
    pub fn arm(&mut self, waiter: &Arc<Waiter>) -> bool {
        if self.transmit() {
            self.wake_sleepers(Some(waiter));
            return false;
        }
        if !self.sleepers.iter().any(|sleeper| Arc::ptr_eq(sleeper, waiter)) {
            self.sleepers.push(waiter.clone());
        }
        self.network.history.note_poll(self.engine.sequence());
        self.network.fall_asleep(self.engine.backlog())
    }

    /// Keeps going until `debt` is 0, or has not fallen for the peer timeout. Returns whether it is 0.
    pub(crate) fn linger(&mut self, debt: impl Fn(&mut Self) -> u64) -> bool {
        let (mut least, mut since) = (u64::MAX, Instant::now());
        loop {
            self.transmit();
            let debt = debt(self);
            if debt == 0 {
                return true;
            } else if debt < least {
                (least, since) = (debt, Instant::now());
            } else if since.elapsed() > self.network.peer_timeout() {
                log::error!(
                    "closing {} with data undelivered: a peer has taken nothing for {:?} (RIPSTOP_PEER_TIMEOUT)",
                    self.address(),
                    self.network.peer_timeout()
                );
                return false;
            }
            if !self.network.poll_all(&mut self.engine) {
                std::thread::sleep(LINGER_STEP);
            }
        }
    }
}

#[cold]
fn wake(sleepers: &mut Vec<Arc<Waiter>>, reader: Option<&Waiter>) {
    for sleeper in sleepers.drain(..) {
        match reader {
            Some(reader) if std::ptr::eq(reader, &*sleeper) => sleeper.wake_other_thread(),
            _ => sleeper.wake(),
        }
    }
}

/// For [`Waiter::attach`].
impl<R: Reporter> AsFd for Endpoint<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.network.as_fd()
    }
}

impl<R: Reporter> Drop for Endpoint<R> {
    fn drop(&mut self) {
        // A forked child's copy must not speak on its parent's links.
        if self.birth.is_inherited() {
            return;
        }
        self.network.observer = None;
        self.engine.close();
        self.network.stop_accepting();
        let written = self.linger(|this| (this.engine.backlog().len() + this.network.withholding()) as u64);
        // Before waiting for the kernel: a peer that reads it hangs up, and so ends the wait at once.
        self.network.say_goodbye();
        if written {
            self.linger(|this| this.network.debt());
        }
    }
}
