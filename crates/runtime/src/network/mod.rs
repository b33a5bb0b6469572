//! An endpoint's links: the table of them, and the engine's way into it.

mod accept;
mod connection;
mod dial;
mod hot_path;
mod local;
mod packets;
mod ports;
mod remote;
mod sockets;
mod view;
mod welcome;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::limits::BUFFERED_MAX;
use ripstop_engine::{Ending, Engine, Header, Lane, LinkId, Reporter, Sink, Unreadable};
use ripstop_memory::{Span, SpanMut};
use ripstop_os::poller::{Interest, Poller, Timer};
use ripstop_os::process::{random, with_stack};
use ripstop_transport::handshake::Identity;
use ripstop_transport::packet::PacketPath;
use ripstop_transport::{Closed, Count, Receiver, shm, tcp};

use self::accept::Acceptor;
pub(crate) use self::connection::Phase;
pub use self::connection::{Event, Observer, Request, Role};
use self::dial::{Dial, Dials};
pub(crate) use self::local::Express;
use self::local::{Found, Locals};
use self::packets::Packets;
pub use self::ports::Binding;
use self::remote::Remotes;
use self::sockets::{Schedule, Token};
use crate::Settings;
use crate::summary::Summary;
use crate::view::history::History;

/// An unexpected eager message costs an extra copy, and an announced one a round trip. This is about where
/// the two are equal on TCP. On other paths that is below what every path buffers.
const TCP_EAGER_MAX: usize = 1 << 20;
// A message that may be stashed must be copied.
const _: () = assert!(BUFFERED_MAX < ripstop_transport::verbs::LENT_MIN);

pub(crate) struct Network {
    me: Identity,
    role: Role,
    pub phase: Phase,
    /// Of a connection: for our hello or our welcome.
    note: Option<Vec<u8>>,
    pub observer: Option<Observer>,
    settings: Settings,
    links: Links,
    segment: Option<shm::LocalSegment>,
    locals: Locals,
    remotes: Remotes,
    packets: Packets,
    dials: Dials,
    acceptor: Acceptor,
    poller: Poller,
    timer: Timer,
    /// When the timer goes off.
    alarm: Option<Instant>,
    schedule: Schedule,
    summary: Arc<Summary>,
    pub history: History,
}

/// By [`LinkId::index`].
#[derive(Default)]
struct Links(Vec<Option<Box<Link>>>);

struct Link {
    id: LinkId,
    peer: SocketAddr,
    path: Path,
    /// TCP: its channel on the carrier, which takes its records once it has been welcomed.
    packet_path: Option<Box<PacketPath>>,
    /// With a packet path: how its control socket ended, while the carrier is being drained.
    control_ended: Option<Closed>,
    /// Until the peer has welcomed us.
    dial: Option<Box<Dial>>,
    incarnation: u64,
    /// The peer dialled it.
    accepted: bool,
    /// Shared memory: it has delivered something since the watched links were last reviewed.
    lively: bool,
    /// TCP: which of the lists in [`Remotes`] it is on, and whether its socket is full.
    unflushed: bool,
    monitored: bool,
    stalled: bool,
}

#[allow(clippy::large_enum_variant, reason = "the link is boxed, and a second pointer would cost a miss")]
enum Path {
    /// A dial that waits for its next attempt, or has failed.
    None,
    Shm(shm::Path),
    Tcp(tcp::Path),
}

impl Path {
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Path::None => None,
            Path::Shm(link) => Some(link.as_fd()),
            Path::Tcp(link) => Some(link.as_fd()),
        }
    }
}

impl Links {
    fn insert(&mut self, id: LinkId, peer: SocketAddr, path: Path) -> &mut Link {
        if self.0.len() <= id.index() {
            self.0.resize_with(id.index() + 1, || None);
        }
        let (accepted, lively, unflushed, monitored, stalled) = Default::default();
        let link = Link {
            id,
            peer,
            path,
            packet_path: None,
            control_ended: None,
            dial: None,
            incarnation: 0,
            accepted,
            lively,
            unflushed,
            monitored,
            stalled,
        };
        self.0[id.index()].insert(Box::new(link))
    }

    #[inline]
    fn at(&mut self, index: usize) -> Option<&mut Link> {
        self.0.get_mut(index)?.as_deref_mut()
    }

    /// For an id that may be stale.
    fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.at(id.index()).filter(|link| link.id == id)
    }

    #[inline]
    fn live(&mut self, id: LinkId) -> &mut Link {
        self.at(id.index()).expect("the engine's links are in the table")
    }

    fn iter(&mut self) -> impl Iterator<Item = &mut Link> {
        self.0.iter_mut().filter_map(Option::as_deref_mut)
    }
}

/// Passes one link's frames to the engine.
struct Delivery<'a, R> {
    engine: &'a mut Engine<R>,
    link: LinkId,
    received: &'a Count,
}

/// Adds up the payloads that pass. `Iterator::inspect` would not be inlined.
struct Counted<'a, I> {
    frames: &'a mut I,
    bytes: usize,
}

impl<'a, I: Iterator<Item = (Header, Span<'a>)>> Iterator for Counted<'_, I> {
    type Item = I::Item;

    #[inline(always)]
    fn next(&mut self) -> Option<I::Item> {
        let (header, payload) = self.frames.next()?;
        self.bytes += payload.len();
        Some((header, payload))
    }
}

impl<R: Reporter> Receiver for Delivery<'_, R> {
    #[inline(always)]
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.received.add(payload.len());
        self.engine.handle_frame(self.link, header, payload).map_err(|violation| Closed::Broken(violation.0))
    }

    #[inline(always)]
    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        let mut counted = Counted { frames, bytes: 0 };
        let handled = self.engine.handle_frames(self.link, &mut counted);
        self.received.add(counted.bytes);
        handled.map_err(|violation| Closed::Broken(violation.0))
    }

    #[inline]
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        let counted = |place: SpanMut<'_>| {
            let filled = fill(place);
            self.received.add(filled);
            filled
        };
        let handled =
            Lane::try_from(lane).and_then(|lane| self.engine.handle_chunk(self.link, lane, counted));
        handled.map_err(|violation| Closed::Broken(violation.0))
    }

    #[cold]
    fn unwritable(&mut self, lane: u8) -> Result<(), Closed> {
        let lane = Lane::try_from(lane).map_err(|violation| Closed::Broken(violation.0))?;
        self.engine.handle_unwritable(self.link, lane);
        Ok(())
    }
}

impl Network {
    pub(crate) fn bind(binding: Binding, role: Role, settings: &Settings) -> io::Result<Self> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
        poller.watch(&timer, Token::Timer.into(), Interest::Read)?;
        let mut settings = settings.clone();
        let segment = local::open_segment(&mut settings)?;
        let settings = &settings;
        let listeners = ports::bind(binding, role, settings)?;
        let mut network = Network {
            me: Identity { address: listeners.address, incarnation: u64::from_ne_bytes(random()) },
            role,
            phase: Phase::Unused,
            note: None,
            observer: None,
            settings: settings.clone(),
            links: Links::default(),
            segment,
            locals: Locals::default(),
            remotes: Remotes::default(),
            packets: Packets::default(),
            dials: Dials::default(),
            acceptor: Acceptor::new(listeners),
            poller,
            timer,
            alarm: None,
            schedule: Schedule::default(),
            summary: Summary::new(settings),
            history: History::new(),
        };
        // With no other path, a carrier that does not work is an error now rather than at every post.
        if !settings.transports.shm && !settings.transports.tcp && role != Role::Passive {
            network.open_device()?;
        }
        network.watch_listeners()?;
        Ok(network)
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.me.address
    }

    pub(crate) fn peer_timeout(&self) -> Duration {
        self.settings.peer_timeout
    }

    /// Delivers what has arrived. Sockets are looked at only as often as they are likely to matter.
    #[inline(always)]
    pub(crate) fn poll<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        self.flush();
        let mut found = match self.poll_local(engine) {
            Found::Awaited => return true,
            found => found == Found::Backlog,
        };
        if self.packets.device.is_some() {
            std::hint::cold_path();
            found |= with_stack(|| self.poll_carrier(engine));
        }
        if self.schedule.is_due(found, &self.remotes) {
            std::hint::cold_path();

            with_stack(|| self.poll_sockets(engine, found)) | found
        } else {
            found
        }
    }

    /// Has the next poll look at the sockets too.
    pub(crate) fn hurry(&mut self) {
        self.schedule.hurry();
    }

    pub(crate) fn poll_all<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        self.schedule.hurry();
        self.poll(engine)
    }

    /// Arranges for the poller to become readable on any news, including room on the `backlog` links.
    /// Returns `false` if there is some already.
    pub(crate) fn fall_asleep(&mut self, backlog: &[LinkId]) -> bool {
        self.schedule.hurry();
        self.flush_every_link();
        let mut quiet = self.watch_hot_path()
            && self.look_away_from_all()
            && !self.dials.has_failures()
            && self.arm_carrier();
        for &id in backlog {
            match self.links.get(id) {
                Some(Link { dial: None, path: Path::Shm(link), .. }) => quiet &= link.want_room(),
                Some(Link { dial: None, packet_path: None, path: Path::Tcp(_), .. }) => {
                    self.set_stalled(id, true)
                }
                _ => {}
            }
        }
        quiet
    }

    /// How many dials hold owed frames that no path has yet.
    pub(crate) fn withholding(&mut self) -> usize {
        let withholds =
            |link: &&mut Link| link.dial.as_ref().is_some_and(|dial| dial.is_withholding(&link.path));
        let count = self.links.iter().filter(withholds).count();
        self.dials.may_withhold = count > 0;
        count
    }

    /// A quick test, which stays true until [`Network::withholding`] finds none.
    #[inline(always)]
    pub(crate) fn may_withhold(&self) -> bool {
        self.dials.may_withhold
    }

    /// The owed bytes that peers' kernels have still to take.
    pub(crate) fn debt(&mut self) -> u64 {
        self.links.iter().map(|link| if let Path::Tcp(path) = &link.path { path.debt() } else { 0 }).sum()
    }

    /// Has what carriers still owe go by TCP, which needs no more polling.
    pub(crate) fn relay_owed(&mut self) {
        for id in self.links.iter().map(|link| link.id).collect::<Vec<_>>() {
            self.with_packet_path(id, PacketPath::relay_owed);
        }
    }

    pub(crate) fn say_goodbye(&mut self) {
        for id in self.links.iter().map(|link| link.id).collect::<Vec<_>>() {
            self.say_goodbye_on(id);
        }
        self.summary.print();
    }

    fn say_goodbye_on(&mut self, id: LinkId) {
        self.with_packet_path(id, PacketPath::relay_owed);
        let link = self.links.live(id);
        match &mut link.path {
            Path::None => {}
            Path::Shm(path) => path.say_goodbye(),
            Path::Tcp(_) if link.dial.as_ref().is_some_and(|dial| !dial.may_send_frames()) => {}
            Path::Tcp(path) => path.say_goodbye(),
        }
    }

    /// Notes a link that has finished its handshake.
    fn established(&mut self, id: LinkId, note: Option<Vec<u8>>) {
        let link = self.links.live(id);
        let (tally, name) = match link.path {
            Path::Shm(_) => (&self.summary.shm, "shm"),
            _ if link.packet_path.is_some() => (&self.summary.carried, "a carrier"),
            _ => (&self.summary.tcp, "tcp"),
        };
        log::debug!("{} has a link to {} over {name}", self.me.address, link.peer);
        self.summary.note_peer(tally, link.peer);
        self.dials.forgive(link.peer);
        self.remotes.count += usize::from(matches!(link.path, Path::Tcp(_)));
        let peer = link.peer;
        if self.phase == Phase::Pending {
            self.phase = Phase::Open;
        }
        self.tell(Event::Linked { peer, note: note.unwrap_or_default() });
    }

    #[cold]
    fn end<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId, closed: Closed) {
        let (me, peer) = (self.me.address, self.links.live(id).peer);
        match closed {
            Closed::Goodbye => log::debug!("{me} closed its link to {peer}: {closed}"),
            Closed::Lost => log::warn!("{me} lost its link to {peer}: {closed}"),
            Closed::Broken(_) => log::error!("{me} dropped its link to {peer}: {closed}"),
        }
        let ending = if closed == Closed::Goodbye { Ending::Goodbye } else { Ending::Lost };
        with_stack(|| self.conclude(engine, id, ending, Vec::new()));
    }

    fn remove(&mut self, id: LinkId) {
        let link = self.links.live(id);
        self.remotes.count -= usize::from(link.dial.is_none() && matches!(link.path, Path::Tcp(_)));
        self.drop_path(id);
        self.locals.watched.retain(|&index| index != id.index());
        self.links.0[id.index()] = None;
    }

    fn drop_path(&mut self, id: LinkId) {
        self.drop_packet_path(id);
        let link = self.links.live(id);
        link.stalled = false;
        let path = std::mem::replace(&mut link.path, Path::None);
        if let Some(socket) = path.socket() {
            self.poller.forget(socket);
        }
        if let (Path::Shm(link), Some(segment)) = (path, &mut self.segment) {
            link.close(segment);
            self.await_readers();
        }
    }

    /// Writes a frame to whatever path the link has.
    #[inline(always)]
    fn write(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        let link = self.links.live(id);
        match (&mut link.path, &mut self.segment) {
            (Path::Shm(path), Some(segment)) => {
                let sent = path.send(segment, header, payload);
                if sent {
                    path.notify();
                    self.locals.next_slots = path.next_slots();
                    self.summary.shm.sent.add(payload.len());
                }
                sent
            }
            _ => {
                std::hint::cold_path();
                self.write_remote(id, *header, payload)
            }
        }
    }
}

impl Sink for Network {
    fn dial(&mut self, id: LinkId, address: SocketAddr) {
        with_stack(|| self.start_dial(id, address));
    }

    #[inline(always)]
    fn send(&mut self, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        match self.links.live(id).dial {
            None => self.write(id, header, payload),
            Some(_) => self.send_early(id, *header, payload),
        }
    }

    fn push(&mut self, id: LinkId, lane: Lane, bytes: Span<'_>) -> Result<usize, Unreadable> {
        let link = self.links.live(id);
        match (&mut link.path, &mut self.segment) {
            // Only frames are kept for another attempt, so streams wait for the welcome.
            _ if link.dial.is_some() => Ok(0),
            (Path::Shm(path), Some(segment)) => {
                let taken = path.push(segment, lane as u8, bytes);
                if taken > 0 {
                    path.notify();
                    self.summary.shm.sent.add(taken);
                }
                Ok(taken)
            }
            _ => self.push_remote(id, lane, bytes),
        }
    }

    fn cut(&mut self, id: LinkId, lane: Lane) {
        self.with_packet_path(id, |packet_path, _| packet_path.cut(lane as u8));
    }

    #[inline(always)]
    fn owe(&mut self, id: LinkId) {
        let link = self.links.live(id);
        if let Path::Tcp(path) = &link.path {
            match (&mut link.packet_path, &link.dial) {
                (Some(packet_path), None) => packet_path.owe(),
                _ => path.owe(),
            }
        }
        if let Some(dial) = &mut link.dial {
            dial.owed = true;
            self.dials.may_withhold |= dial.is_withholding(&link.path);
        }
    }

    fn eager_max(&self, id: LinkId) -> usize {
        match self.links.0[id.index()].as_deref() {
            Some(Link { dial: None, packet_path: None, path: Path::Tcp(_), .. }) => TCP_EAGER_MAX,
            _ => 0,
        }
    }

    fn hang_up(&mut self, id: LinkId) {
        with_stack(|| {
            self.say_goodbye_on(id);
            self.remove(id);
        });
    }
}

impl AsFd for Network {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
