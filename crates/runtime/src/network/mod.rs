//! An endpoint's links and the real paths under them, and the engine's way into both.

mod absence;
mod connection;
mod contexts;
mod delivery;
mod devices;
mod hot_path;
mod listeners;
mod local;
mod networks;
mod offers;
mod opening;
mod packets;
mod paths;
mod ports;
mod remote;
mod shared_port;
mod sockets;
#[cfg_attr(not(feature = "stock"), path = "no_stock.rs")]
mod stock;
#[cfg(feature = "stock")]
mod streams;
mod transmit;
mod view;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ripstop_engine::{
    Debt, Destination, Engine, FrameWriter, Header, Held, Lane, LinkId, Loan, Rdma, Reporter, Sink,
    Unreadable,
};
use ripstop_link::handshake::Identity;
use ripstop_link::{Config, Driver, Links, PathId, Role, Sizes};
use ripstop_memory::Span;
use ripstop_os::process::{random, with_stack};
use ripstop_transport::shm::LocalSegment;

pub(crate) use self::connection::Phase;
pub use self::connection::{Event, Observer, Request};
pub use self::devices::open_registrar;
use self::listeners::Listening;
use self::local::Found;
use self::paths::Paths;
use self::ports::Listeners;
pub use self::ports::{Binding, OtherNetworks};
use self::remote::Remote;
use self::stock::Stock;
use crate::settings::Transports;
use crate::{NameSecret, Settings};

/// An unexpected eager message costs an extra copy, and an announced one a round trip. This is about where
/// the two are equal on TCP. On other paths that is below what every path buffers.
const TCP_EAGER_MAX: usize = 1 << 20;

pub(crate) struct Network {
    pub links: Links,
    pub paths: Paths,
    stock: Stock,
    listening: Listening,
    /// In the name that a connection is asked for by.
    partner_secret: Option<NameSecret>,
}

impl Network {
    pub(crate) fn bind(binding: Binding, role: Role, settings: &Settings) -> io::Result<Self> {
        let mut settings = settings.clone();
        let segment = local::open_segment(&mut settings)?;
        if settings.stays_local && settings.transports.shm {
            settings.transports = Transports { shm: true, ..Transports::default() };
        }
        if settings.encrypt {
            (settings.transports.verbs, settings.transports.bridge) = (false, false);
            if !settings.transports.shm && !settings.transports.tcp {
                return Err(io::Error::new(
                    ErrorKind::InvalidInput,
                    "only TCP is encrypted, and RIPSTOP_TRANSPORTS leaves it out",
                ));
            }
        }
        let listeners = ports::bind(binding, role, &settings)?;
        Network::new((listeners, binding, 0), role, settings, segment)
    }

    /// One context of an address that has been bound.
    fn new(
        (listeners, binding, context): (Listeners, Binding, u16),
        role: Role,
        settings: Settings,
        segment: Option<LocalSegment>,
    ) -> io::Result<Self> {
        let me =
            Identity { address: listeners.name, context, incarnation: u64::from_ne_bytes(random()).max(1) };
        let config = Config {
            me,
            others: Vec::new(),
            stripes: false,
            role,
            note: None,
            key: settings.key.clone(),
            secret: None,
            is_private: false,
            encrypts: settings.encrypt,
            timeout: settings.peer_timeout,
            local: settings.transports.shm,
            remote: settings.transports.tcp,
            firewalled: settings.firewalled,
            // Whose a TCP socket is can be found out only while it is open.
            sends_early: !settings.stays_local || settings.transports.shm,
            datagrams: false,
            sizes: Sizes::default(),
        };
        let paths = Paths::new(me, role, settings, segment)?;
        let mut links = Links::new(config, Instant::now());
        let stock = Stock::new(&mut links);
        let mut network =
            Network { links, paths, stock, listening: Listening::default(), partner_secret: None };
        network.set_secret(binding.secret)?;
        network.take_listeners(listeners, binding)?;
        // With no other path, a carrier that does not work is an error now rather than at every post.
        let transports = network.paths.settings.transports;
        if !transports.shm && !transports.tcp && role != Role::Passive {
            network.paths.open_device()?;
        }
        Ok(network)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.paths.me.address
    }

    /// With none it is public. It still knows the names that it has given out for its own.
    pub(crate) fn set_secret(&mut self, secret: Option<NameSecret>) -> io::Result<()> {
        let (config, settings) = (self.links.config_mut(), &self.paths.settings);
        let listens = config.role != Role::Connected;
        let secret = secret.filter(|_| listens && !settings.public);
        if listens && config.encrypts && config.remote && secret.is_none() && config.key.is_none() {
            let problem = "encryption needs a job key (RIPSTOP_KEY_FILE) here, since a port, an address format or a setting makes the endpoint public";
            return Err(io::Error::new(ErrorKind::InvalidInput, problem));
        }
        (config.secret, config.is_private) = (secret.or(config.secret), secret.is_some());
        Ok(())
    }

    fn rename(&mut self, address: SocketAddr) {
        (self.paths.me.address, self.links.config_mut().me.address) = (address, address);
    }

    /// Delivers what has arrived. Sockets are looked at only as often as they are likely to matter.
    #[inline(always)]
    pub(crate) fn poll<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        self.flush();
        let mut found = match self.poll_local(engine) {
            Found::Awaited => return true,
            found => found == Found::Backlog,
        };
        if !self.paths.packets.devices.is_empty() {
            std::hint::cold_path();
            found |= with_stack(
                #[inline(always)]
                || self.poll_carriers(engine),
            );
        }
        if self.paths.schedule.is_due(found, &self.paths.remotes) {
            std::hint::cold_path();

            with_stack(
                #[inline(always)]
                move || self.poll_sockets(engine, found),
            ) | found
        } else {
            found
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        self.paths.flush();
    }

    /// After a post, which may be one of a burst.
    #[inline(always)]
    pub(crate) fn posted(&mut self, more_follow: bool) {
        self.paths.posted(more_follow);
    }

    /// Has the next poll look at the sockets too.
    pub(crate) fn hurry(&mut self) {
        self.paths.schedule.hurry();
    }

    pub(crate) fn poll_all<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        self.hurry();
        self.poll(engine)
    }

    /// Whether a link's peer has hung up, although no poll has found that yet.
    #[inline(always)]
    pub(crate) fn has_ended(&mut self, id: LinkId) -> bool {
        match self.paths.locals.get(id.index()) {
            Some(local) => local.path.has_closed(),
            None => self.has_remote_ended(id),
        }
    }

    #[inline(never)]
    fn has_remote_ended(&mut self, id: LinkId) -> bool {
        let remote = self.path_of(id).and_then(|path| self.paths.table.remote(path));
        remote.is_some_and(|remote| remote.started && remote.tcp.has_ended())
    }

    #[inline]
    fn path_of(&self, id: LinkId) -> Option<PathId> {
        self.links.first_path(id).or_else(|| self.stock.path(id))
    }

    /// Arranges for the poller to become readable on any news, including room on the links that have a backlog.
    /// Returns `false` if there is some already.
    pub(crate) fn fall_asleep<R: Reporter>(&mut self, engine: &Engine<R>) -> bool {
        self.wake_awaited_peers(engine);
        let quiet = self.arm_sockets() && self.paths.arm_rings(engine.backlog());
        self.paths.locals.sleeps |= quiet;
        quiet
    }

    /// The same, for all but shared memory.
    fn arm_sockets(&mut self) -> bool {
        let paths = &mut self.paths;
        paths.schedule.review_next_poll();
        paths.flush_every_path();
        !self.links.has_failures()
            && !self.links.is_holding()
            && !self.stock.has_work(&self.links)
            && paths.watch_hot_path()
            && paths.arm_carrier()
    }

    /// See [`Links::say_goodbye`].
    pub(crate) fn say_goodbye(&mut self) -> u64 {
        self.links.say_goodbye(&mut self.paths) + self.stock.debt(&mut self.paths)
    }

    /// See [`Engine::close`].
    pub(crate) fn close_engine<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        engine.close();
        self.stock.close(&mut self.paths);
    }

    #[inline(never)]
    fn send_by_link(&mut self, id: LinkId, header: Header, payload: Span<'_>) -> bool {
        match self.stock.has(id) {
            true => self.send_stock(id, &header, payload),
            false => self.links.send(&mut self.paths, id, &header, payload),
        }
    }

    /// A whole post, if its link is to another host.
    #[inline(never)]
    fn post_remote(&mut self, id: LinkId, header: Header, payload: Span<'_>, owed: bool, more: bool) -> bool {
        let Some(path) = self.links.first_path(id) else { return false };
        let Some(Remote { tcp, started: true, .. }) = self.paths.table.remote(path) else { return false };
        let written = |paths: &mut Paths| paths.posted_on(path, owed, more);
        let taken = !tcp.has_ended() && self.links.send_then(&mut self.paths, id, &header, payload, written);
        if taken && owed {
            self.links.owe(&mut self.paths, id, Debt::Message);
        }
        taken
    }

    #[inline(never)]
    fn owe_by_link(&mut self, id: LinkId, debt: Debt) {
        match self.stock.has(id) {
            true => self.stock.owe(&mut self.paths, id, debt),
            false => self.links.owe(&mut self.paths, id, debt),
        }
    }
}

/// Takes only the frames that need nothing else of their post. If `SHORT`, only those
/// that fill one slot of a ring, which takes no call.
pub(crate) struct Express<'a, const SHORT: bool> {
    pub network: &'a mut Network,
    /// See [`Options::more`](ripstop_engine::Options::more).
    pub more: bool,
}

impl<const SHORT: bool> FrameWriter for Express<'_, SHORT> {
    #[inline(always)]
    fn take(&mut self, id: LinkId, header: &Header, payload: Span<'_>, owed: bool) -> bool {
        self.network.paths.send_local::<SHORT>(id.index(), header, payload).unwrap_or_else(|| {
            std::hint::cold_path();
            !SHORT && self.network.post_remote(id, *header, payload, owed, self.more)
        })
    }
}

impl Sink for Network {
    fn dial(&mut self, id: LinkId, to: Destination) {
        let to = Destination { secret: to.secret.or(self.partner_secret), ..to };
        with_stack(|| self.links.dial(&mut self.paths, id, to));
    }

    fn is_negotiating(&self, id: LinkId) -> bool {
        self.links.is_negotiating(id)
    }

    #[inline(always)]
    fn send(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        match self.paths.send_local::<false>(id.index(), header, payload) {
            Some(sent) => sent,
            None => self.send_by_link(id, *header, payload),
        }
    }

    fn send_long(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        !self.stock.has(id) && self.send(id, header, payload)
    }

    fn push(
        &mut self,
        id: LinkId,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable> {
        match self.paths.push_local(id.index(), lane as u8, bytes) {
            Some(taken) => Ok(taken),
            None if self.stock.has(id) => self.push_stock(id, lane, bytes),
            None => with_stack(|| self.links.push(&mut self.paths, id, lane, bytes, loan)),
        }
    }

    fn hold(&mut self, id: LinkId, send: Held) -> bool {
        let is_held = !self.stock.has(id) && self.links.hold(&mut self.paths, id, send);
        if is_held {
            self.paths.remotes.keep_warm();
        }
        is_held
    }

    fn cut(&mut self, id: LinkId, lane: Lane) {
        if let Some(local) = self.paths.locals.at(id.index()) {
            local.path.cut(lane as u8, &self.paths.summary.shm.sent);
        }
    }

    #[inline(always)]
    fn owe(&mut self, id: LinkId, debt: Debt) {
        if self.paths.locals.get(id.index()).is_none() {
            self.owe_by_link(id, debt);
        }
    }

    fn eager_max(&self, id: LinkId) -> usize {
        match self.links.first_path(id).and_then(|path| self.paths.table.get_remote(path)) {
            Some(Remote { started: true, packet: None, .. }) => TCP_EAGER_MAX,
            None if self.stock.has(id) => self.paths.settings.stock_eager_max,
            _ => 0,
        }
    }

    fn moves_ahead(&mut self, id: LinkId, len: usize) -> bool {
        let path = self.links.first_path(id).filter(|_| self.links.may_move_ahead(id));
        path.and_then(|path| {
            self.paths.with_packet_path(path, |packet, device| packet.moves_ahead(device, len))
        }) == Some(true)
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.paths.rdma()
    }

    fn hang_up(&mut self, id: LinkId) {
        with_stack(|| self.links.hang_up(&mut self.paths, id));
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.paths.poller.as_fd()
    }
}
