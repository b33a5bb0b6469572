//! An address, an engine, and the links to its peers.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Offloading, PeerId, Region, RegionTable, Reporter, Usage};

use crate::network::Network;
use crate::shared::Share;
use crate::usage::{self, Use};
use crate::wait::Sleeper;
use crate::{Binding, Birth, NameSecret, Observer, Role, Settings, Waiter};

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
    pub(crate) sleepers: Vec<Sleeper>,
    /// See [`View::capabilities`](crate::view::View::capabilities).
    pub capabilities: u64,
    birth: Birth,
}

impl<R: Reporter> Endpoint<R> {
    /// Takes an address, which names one interface unless the endpoint is passive.
    pub fn bind(
        binding: impl Into<Binding>,
        role: Role,
        settings: &Settings,
        reporter: R,
    ) -> Result<Self, BindError> {
        let binding @ Binding { address, .. } = binding.into();
        let network =
            Network::bind(binding, role, settings).map_err(|source| BindError { address, source })?;
        usage::report(Use::Opened);
        crate::hang_watcher::start(settings);
        Ok(Endpoint::new(network, reporter))
    }

    pub(crate) fn new(network: Network, reporter: R) -> Self {
        Endpoint {
            engine: Engine::new(reporter, network.paths.settings.receive_budget),
            network,
            partner: None,
            share: None,
            sleepers: Vec::new(),
            capabilities: 0,
            birth: Birth::here(),
        }
    }

    /// Moves to another address, before it has any link. If that fails it stays where it was.
    pub fn rebind(&mut self, address: SocketAddr) -> Result<(), BindError> {
        self.network.rebind(address).map_err(|source| BindError { address, source })
    }

    /// Gives up its address, for another endpoint to take.
    pub fn unbind(&mut self) {
        self.network.close_listeners();
    }

    /// Sets who is told of links.
    pub fn observe(&mut self, observer: Observer) {
        self.network.paths.observer = Some(observer);
    }

    /// See [`Engine::send_datagrams`].
    pub fn send_datagrams(&mut self) {
        self.engine.send_datagrams();
        self.network.links.config_mut().datagrams = true;
    }

    /// Before it has any link: takes peers that run stock libfabric's `tcp` provider too, unless it has a key or
    /// encrypts. While it is private it only dials them.
    pub fn take_stock_peers(&mut self) {
        self.network.take_stock_peers();
    }

    /// See [`Links::pace_refusals`](ripstop_link::Links::pace_refusals).
    pub fn pace_refusals(&mut self) {
        self.network.links.pace_refusals(true);
    }

    /// Where peers reach it.
    pub fn address(&self) -> SocketAddr {
        self.network.address()
    }

    /// The secret in its name, if it is private.
    pub fn secret(&self) -> Option<NameSecret> {
        self.network.links.config().secret.filter(|_| self.network.links.config().is_private)
    }

    /// Gives its name this secret, or with none makes it public.
    pub fn set_secret(&mut self, secret: Option<NameSecret>) -> Result<(), BindError> {
        self.network.set_secret(secret).map_err(|source| BindError { address: self.address(), source })
    }

    /// The address that it has bound, which differs if it has been told another to advertise.
    pub fn local_address(&self) -> SocketAddr {
        self.network.paths.networks.address
    }

    /// Its address on its next best network, for peers that cannot reach the first. There is none if it takes stock
    /// peers, which compare names whole.
    pub fn fallback(&self) -> Option<IpAddr> {
        self.network.links.config().others.first().copied().filter(|_| !self.network.takes_stock_peers())
    }

    /// Whether it tells its peers that it cannot be dialled.
    pub fn is_firewalled(&self) -> bool {
        self.network.links.config().firewalled
    }

    /// See [`Engine::note_firewall`].
    pub fn note_firewall(&mut self, address: SocketAddr) {
        self.engine.note_firewall(address);
    }

    /// See [`Engine::set_fallback`].
    pub fn set_fallback(&mut self, peer: PeerId, fallback: Option<IpAddr>) {
        self.engine.set_fallback(peer, fallback);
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
        self.hold_context(address, 0)
    }

    /// See [`Engine::release_peer`].
    pub fn release_peer(&mut self, peer: PeerId) {
        self.engine.release_peer(peer);
    }

    /// See [`Engine::share_regions`].
    pub fn share_regions(&mut self, table: Arc<RegionTable>, name: u64) {
        self.engine.share_regions(table, name);
    }

    /// See [`Engine::offload_regions`].
    pub fn offload_regions(&mut self, offloading: Offloading) {
        self.engine.offload_regions(offloading);
    }

    /// See [`Engine::is_reached_by_adapters`].
    pub fn is_reached_by_adapters(&self) -> bool {
        self.engine.is_reached_by_adapters()
    }

    /// See [`Engine::expose`].
    pub fn expose(&mut self, key: u64, region: Region) {
        self.engine.expose(key, region);
        self.network.review_streams(&mut self.engine);
    }

    /// See [`Engine::revoke`].
    pub fn revoke(&mut self, key: u64) {
        self.engine.revoke(key);
        self.network.review_streams(&mut self.engine);
        self.after_receive(());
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
            self.after_moving(reader);
        }
        moved
    }

    #[inline(always)]
    pub(crate) fn after_moving(&mut self, reader: Option<&Waiter>) {
        if self.share.is_some() {
            self.draw();
        }
        self.wake_sleepers(reader);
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
        let quiet = self.arm_for(Sleeper::Waiter(waiter.clone()), Some(waiter));
        if quiet {
            self.network.leave_to_sleeper();
        }
        quiet
    }

    pub(crate) fn arm_for(&mut self, sleeper: Sleeper, reader: Option<&Waiter>) -> bool {
        if self.transmit() {
            self.wake_sleepers(reader);
            return false;
        }
        if !self.sleepers.iter().any(|other| other.is(&sleeper)) {
            self.sleepers.push(sleeper);
        }
        self.network.paths.note_poll(&mut self.engine);
        self.network.fall_asleep(&self.engine)
    }

    /// Keeps going until `debt` is 0, or has not fallen for the peer timeout. Returns whether it is 0.
    pub(crate) fn linger(&mut self, debt: impl Fn(&mut Self) -> u64) -> bool {
        let (mut least, mut since) = (u64::MAX, Instant::now());
        let mut heard = since;
        loop {
            self.transmit();
            let debt = debt(self);
            if debt == 0 {
                return true;
            } else if debt < least {
                (least, since) = (debt, Instant::now());
            } else if self.gives_up(since) {
                return false;
            }
            // A peer that asks for its messages one by one must not wait out a sleep for each.
            if self.network.poll_all(&mut self.engine) {
                heard = Instant::now();
            } else if heard.elapsed() < LINGER_STEP {
                std::thread::yield_now();
            } else {
                std::thread::sleep(LINGER_STEP);
            }
        }
    }
}

#[cold]
fn wake(sleepers: &mut Vec<Sleeper>, reader: Option<&Waiter>) {
    sleepers.drain(..).for_each(|sleeper| sleeper.wake(reader));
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
        (self.network.paths.observer, self.network.paths.attendance) = (None, None);
        self.network.stop_accepting();
        self.network.paths.recall_offers();
        // Each wait begins only if the last has not given up, so that all share one deadline.
        let delivered = self.deliver_injects();
        self.network.close_engine(&mut self.engine);
        let written = delivered && self.linger(|this| this.engine.backlog().len() as u64);
        // The goodbye does not wait for the kernel: a peer that reads it hangs up, and so ends the wait at once.
        if written {
            self.linger(|this| this.network.say_goodbye());
        } else {
            self.transmit();
            self.network.say_goodbye();
        }
        self.network.paths.summary.print();
    }
}
