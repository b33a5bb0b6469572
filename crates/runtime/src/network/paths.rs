//! The table of an endpoint's paths, which is the driver of its links.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use ripstop_engine::{Header, LinkId, Position, Rdma, Unreadable};
use ripstop_link::handshake::{Bytes, Ciphers, Identity, Introduction};
use ripstop_link::{Closed, Driver, Fault, Health, Notice, Origin, PathId, Receiver, Role, Route};
use ripstop_memory::Span;
use ripstop_os::poller::{Interest, Poller, Timer, has_hung_up};
use ripstop_os::process::{Fd, random};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::packet::PacketPath;
use ripstop_transport::{shm, tcp};

use super::connection::{Observer, Phase};
use super::local::Locals;
use super::networks::Networks;
use super::packets::Packets;
use super::remote::{Remote, Remotes};
use super::sockets::{Schedule, Token};
use crate::Settings;
use crate::summary::Summary;
use crate::view::history::History;
use crate::watchdog::Attendance;

pub(crate) struct Paths {
    pub(super) me: Identity,
    pub(super) role: Role,
    pub phase: Phase,
    pub observer: Option<Observer>,
    /// Each undecided request holds a count of this.
    pub(super) requests: Arc<()>,
    pub settings: Settings,
    pub networks: Networks,
    pub(super) table: Table,
    /// Those whose greetings wait for descriptors. They are out of the poller until the timer runs.
    pub(super) paused: Vec<PathId>,
    pub(super) last_shortage: Option<Instant>,
    pub(super) segment: Option<shm::LocalSegment>,
    pub(super) locals: Locals,
    /// The local links that may have an offer open, by index.
    pub(super) offering: Vec<usize>,
    pub(super) remotes: Remotes,
    pub(super) packets: Packets,
    pub(super) poller: Poller,
    pub(super) timer: Timer,
    pub(super) schedule: Schedule,
    /// If a standby thread watches over the endpoint.
    pub attendance: Option<Attendance>,
    pub summary: Arc<Summary>,
    pub history: History,
}

/// By [`PathId::index`].
#[derive(Default)]
pub(super) struct Table(Vec<Option<Box<Entry>>>);

pub(super) struct Entry {
    pub id: PathId,
    pub channel: Channel,
    pub greeter: Greeter,
}

pub(super) enum Channel {
    /// A socket that a listener gave, until its dialer has proved itself.
    Arrived(Fd, Origin),
    /// Shared memory during its handshake, and then its index among the [`Locals`].
    Shm(Box<shm::Path>),
    Local(usize),
    Remote(Remote),
}

impl Table {
    pub(super) fn insert(&mut self, entry: Entry) {
        let index = entry.id.index();
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index] = Some(Box::new(entry));
    }

    pub(super) fn id_at(&self, index: usize) -> Option<PathId> {
        Some(self.0.get(index)?.as_ref()?.id)
    }

    /// For an id that may be stale.
    #[inline]
    pub(super) fn get(&self, id: PathId) -> Option<&Entry> {
        self.0.get(id.index())?.as_deref().filter(|entry| entry.id == id)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: PathId) -> Option<&mut Entry> {
        self.0.get_mut(id.index())?.as_deref_mut().filter(|entry| entry.id == id)
    }

    #[inline]
    pub(super) fn live(&mut self, id: PathId) -> &mut Entry {
        self.0[id.index()].as_deref_mut().expect("the links' paths are in the table")
    }

    #[inline]
    pub(super) fn get_remote(&self, id: PathId) -> Option<&Remote> {
        if let Channel::Remote(remote) = &self.get(id)?.channel { Some(remote) } else { None }
    }

    #[inline]
    pub(super) fn remote(&mut self, id: PathId) -> Option<&mut Remote> {
        if let Channel::Remote(remote) = &mut self.get_mut(id)?.channel { Some(remote) } else { None }
    }

    pub(super) fn ids(&self) -> Vec<PathId> {
        self.0.iter().flatten().map(|entry| entry.id).collect()
    }
}

impl Channel {
    pub(super) fn socket<'a>(&'a self, locals: &'a Locals) -> BorrowedFd<'a> {
        match self {
            Channel::Arrived(socket, _) => socket.as_fd(),
            Channel::Shm(path) => path.as_fd(),
            Channel::Local(index) => locals.get(*index).expect("a local path is in both tables").path.as_fd(),
            Channel::Remote(remote) => remote.tcp.as_fd(),
        }
    }
}

impl Paths {
    pub(super) fn new(
        me: Identity,
        role: Role,
        settings: Settings,
        segment: Option<shm::LocalSegment>,
    ) -> io::Result<Self> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
        poller.watch(&timer, Token::Timer.into(), Interest::Read)?;
        Ok(Paths {
            me,
            role,
            phase: Phase::Unused,
            observer: None,
            requests: Arc::default(),
            summary: Summary::new(&settings),
            settings,
            networks: Networks::at(me.address),
            table: Table::default(),
            paused: Vec::new(),
            last_shortage: None,
            segment,
            locals: Locals::default(),
            offering: Vec::new(),
            remotes: Remotes::default(),
            packets: Packets::default(),
            poller,
            timer,
            schedule: Schedule::default(),
            attendance: None,
            history: History::new(),
        })
    }

    /// Takes a path out of the table and the poller.
    pub(super) fn take(&mut self, id: PathId) -> Box<Entry> {
        self.drop_packet_path(id);
        let entry = self.table.0[id.index()].take().expect("a path is closed once");
        self.poller.forget(entry.channel.socket(&self.locals));
        self.remotes.count -=
            usize::from(matches!(entry.channel, Channel::Remote(Remote { started: true, .. })));
        entry
    }

    fn shm(&mut self, id: PathId) -> Option<&mut shm::Path> {
        match &mut self.table.live(id).channel {
            Channel::Shm(path) => Some(path),
            Channel::Local(index) => Some(&mut self.locals.at(*index)?.path),
            _ => None,
        }
    }

    /// Says goodbye now. The path ends when the peer hangs up.
    pub(super) fn shut_down(&mut self, id: PathId) {
        self.with_packet_path(id, PacketPath::relay_owed);
        self.shm(id).into_iter().for_each(|path| path.shut_down());
        self.table.remote(id).into_iter().for_each(|remote| remote.tcp.shut_down());
    }
}

impl Driver for Paths {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wake_at(&mut self, time: Instant) {
        if self.schedule.alarm.is_none_or(|alarm| time < alarm) {
            self.schedule.alarm = Some(time);
            self.timer.set(Some(time.saturating_duration_since(Instant::now())));
        }
    }

    fn random(&mut self) -> [u8; 32] {
        random()
    }

    fn notify(&mut self, notice: Notice) {
        self.take_notice(notice);
    }

    fn may_dial(&mut self, address: IpAddr) -> bool {
        self.networks.may_dial(address)
    }

    fn open(
        &mut self,
        id: PathId,
        route: Route,
        hello: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        self.schedule.hurry();
        self.dial(id, route, hello).map_err(|error| self.fault_of(&error))
    }

    fn greeting(&mut self, id: PathId) -> Result<Option<Bytes>, Fault> {
        self.read_greeting(id)
    }

    fn greet(&mut self, id: PathId, greeting: &[u8]) {
        match &mut self.table.live(id).channel {
            Channel::Remote(remote) => {
                remote.tcp.greet(greeting);
                self.remotes.wrote(id, remote);
            }
            channel => drop(greeter::send(channel.socket(&self.locals), greeting, &[])),
        }
    }

    fn is_same_user(&mut self, id: PathId) -> bool {
        match &self.table.live(id).channel {
            Channel::Arrived(socket, Origin::Remote(_)) => tcp::is_same_user(socket),
            Channel::Remote(remote) => tcp::is_same_user(&remote.tcp),
            // No other user's Unix socket gets this far.
            Channel::Arrived(_, Origin::Local) | Channel::Shm(_) | Channel::Local(_) => true,
        }
    }

    fn set_aside(&mut self, id: PathId) {
        self.poller.forget(self.table.live(id).channel.socket(&self.locals));
    }

    fn encrypt(&mut self, id: PathId, ciphers: Ciphers) {
        self.table.remote(id).expect("only TCP is encrypted").tcp.encrypt(ciphers);
    }

    fn accept(
        &mut self,
        id: PathId,
        hello: &Introduction,
        welcome: impl FnOnce(Option<Bytes>) -> Bytes,
    ) -> Result<(), Fault> {
        match self.table.live(id).channel {
            Channel::Arrived(_, Origin::Remote(_)) => self.accept_remote(id, hello, welcome),
            _ => self.accept_local(id, hello.identity.address, &welcome(None)),
        }
    }

    fn welcomed(&mut self, id: PathId, welcome: &Introduction) -> Result<(), Fault> {
        if !self.may_link(id) {
            return Err(Fault::Unusable);
        }
        let Entry { channel, greeter, .. } = self.table.live(id);
        if let Channel::Shm(path) = channel {
            path.welcomed(&greeter.descriptors);
        }
        self.hear_answer(id, welcome.identity.address, welcome.terms.offer.as_deref())
    }

    fn start(&mut self, id: PathId, link: LinkId, peer: SocketAddr) {
        self.give_way(link);
        let entry = self.table.live(id);
        entry.greeter = Greeter::default();
        let (tally, name) = if let Channel::Remote(remote) = &mut entry.channel {
            remote.started = true;
            self.remotes.count += 1;
            self.settings.unsent_max.into_iter().for_each(|most| self.limit_unsent(id, most));
            if self.start_packet_path(id, link) {
                (&self.summary.carried, "a carrier")
            } else {
                (&self.summary.tcp, "tcp")
            }
        } else {
            let Channel::Shm(path) = std::mem::replace(&mut entry.channel, Channel::Local(link.index()))
            else {
                unreachable!("a path starts once, after its welcome")
            };
            self.locals.insert(link, id, *path);
            (&self.summary.shm, "shm")
        };
        log::debug!("{} has a link to {peer} over {name}", self.me.address);
        self.summary.note_peer(tally, peer);
    }

    #[inline(always)]
    fn send(&mut self, id: PathId, header: &Header, payload: Span<'_>) -> bool {
        if let Some(sent) = self.send_remote(id, header, payload) {
            return sent;
        }
        std::hint::cold_path();
        let sent = self.shm(id).is_some_and(|path| path.send(header, payload).is_some() && path.notify());
        self.summary.shm.sent.add(if sent { payload.len() } else { 0 });
        sent
    }

    fn takes_long_frames(&self, id: PathId) -> bool {
        matches!(self.table.get_remote(id), Some(Remote { packet: None, .. }))
    }

    fn push(
        &mut self,
        id: PathId,
        lane: u8,
        bytes: Span<'_>,
        position: Option<Position>,
    ) -> Result<usize, Unreadable> {
        self.push_remote(id, lane, bytes, position)
    }

    fn is_readable(&self, bytes: Span<'_>) -> bool {
        ripstop_os::sys::is_readable(bytes)
    }

    #[inline]
    fn owe(&mut self, id: PathId) {
        match self.table.remote(id) {
            Some(Remote { packet: Some(packet), started: true, .. }) => packet.owe(),
            Some(remote) => remote.tcp.owe(),
            None => {}
        }
    }

    fn debt(&mut self, id: PathId) -> u64 {
        self.with_packet_path(id, PacketPath::relay_owed);
        self.table.remote(id).map_or(0, |remote| remote.tcp.debt())
    }

    fn backlog(&mut self, id: PathId) -> u64 {
        let carried = self.with_packet_path(id, |packet, _| packet.backlog()).unwrap_or(0);
        carried + self.table.remote(id).map_or(0, |remote| remote.tcp.backlog())
    }

    fn limit_unsent(&mut self, id: PathId, bytes: usize) {
        // Without it the stripes are only less even.
        let _ = ripstop_os::sys::limit_unsent(self.table.live(id).channel.socket(&self.locals), bytes);
    }

    #[inline(always)]
    fn read(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        match self.table.live(id).channel {
            Channel::Local(index) => self.read_local(index, receiver),
            _ => self.read_remote(id, receiver),
        }
    }

    fn health(&mut self, id: PathId) -> Health {
        self.table.remote(id).map_or(Health::Idle, |remote| remote.tcp.health())
    }

    fn has_hung_up(&mut self, id: PathId) -> bool {
        has_hung_up(self.table.live(id).channel.socket(&self.locals))
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.packets.devices.first_mut()?.rdma()
    }

    fn say_goodbye(&mut self, id: PathId) {
        self.with_packet_path(id, PacketPath::relay_owed);
        self.shm(id).into_iter().for_each(|path| path.say_goodbye());
        self.table.remote(id).into_iter().for_each(|remote| remote.tcp.say_goodbye());
    }

    fn close(&mut self, id: PathId) {
        self.with_packet_path(id, PacketPath::flush);
        match self.take(id).channel {
            Channel::Local(index) => drop(self.locals.remove(index)),
            Channel::Remote(mut remote) => drop(remote.tcp.flush()),
            Channel::Arrived(..) | Channel::Shm(_) => {}
        }
    }

    fn abort(&mut self, id: PathId) -> bool {
        match self.take(id).channel {
            Channel::Remote(remote) => return remote.tcp.abort(),
            Channel::Local(index) => drop(self.locals.remove(index)),
            Channel::Arrived(..) | Channel::Shm(_) => {}
        }
        true
    }
}
