//! One link: its state, and the paths that come and go under it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::{Ending, Held, LinkId, Loan, NameSecret, PeerAddress};

use crate::backoff::backoff;
use crate::config::{Config, NETWORKS_MAX, TICK};
use crate::context::Context;
use crate::driver::{Closed, Driver, Fault, PathId};
use crate::handshake::{Keys, LinkName, Refusal, Secret};
use crate::inbound::Inbound;
use crate::outbound::Outbound;
use crate::probe::Probing;
use crate::routes::Address;
use crate::stripe::Gauge;

/// How long the other paths of a peer that has hung up on one are given to finish.
const DRAIN_MAX: Duration = Duration::from_secs(2);
/// Each network has this start on the next, so that the best one that works is taken.
const STAGGER: Duration = Duration::from_millis(200);
/// A path that broke sooner than this counts as a failed dial.
const SHORT_LIFE: Duration = Duration::from_secs(1);

pub(crate) struct Link {
    pub id: LinkId,
    pub peer: PeerAddress,
    /// The peer's, once it has answered.
    pub incarnation: u64,
    pub name: LinkName,
    pub secret: Secret,
    /// The secret in the acceptor's name, unless the first handshake has done without it.
    pub name_secret: Option<NameSecret>,
    /// The acceptor's own number for it.
    pub instance: u64,
    /// We made it. Either end may add a path, but only this end closes those that are not needed.
    pub dialled: bool,
    pub state: State,
    pub kind: Kind,
    /// The first takes all but the stripes.
    pub paths: Vec<Path>,
    pub addresses: Vec<Address>,
    /// How many dials we have made for it.
    pub dials: u64,
    /// The peer's host has taken a dial of ours, for this link or another.
    pub reached: bool,
    /// The peer has said that it takes none.
    pub is_firewalled: bool,
    pub probing: Option<Box<Probing>>,

    /// How much may be unacknowledged.
    pub window: u64,
    pub outbound: Outbound,
    pub inbound: Inbound,
    /// The numbers before which all must arrive, and before which there are messages that were reported as sent.
    pub owed: u64,
    pub reported: u64,
    /// Sends that wait until all before a number is acknowledged or copied.
    pub held: VecDeque<(Held, u64)>,
    /// Of the message that is being pushed.
    pub last_loan: Option<Loan>,
    /// A chunk has been pushed since held sends were last looked at.
    pub pushed: bool,
    /// When that look ended.
    pub copied_at: Option<Instant>,
    pub must_acknowledge: bool,
    /// A path that we have dropped, until the peer has been asked to send again. And one that the peer has.
    pub dropped: Option<u64>,
    pub dropped_by_peer: Option<u64>,

    /// It has sent or received since its paths were last found idle.
    pub busy: bool,
    /// When it next needs a look.
    pub due: Option<Instant>,
    /// The endpoint is closing, so a goodbye follows the last record.
    pub closing: bool,
    /// Our greetings tell the peer of a gap before this link.
    pub tells_of_gap: bool,
    pub accepted: Option<Accepted>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// On shared memory, or a connection. It has one path for life.
    Plain,
    /// It outlives its paths, and uses one at a time.
    Numbered,
    /// It uses every network at once.
    Striped,
}

/// How the peer's dial came.
#[derive(Clone, Copy)]
pub(crate) struct Accepted {
    /// Which of our addresses it was for.
    pub to: Option<SocketAddr>,
    /// If its first hello never came: the time since which we would have remembered that, unless it is for ever.
    pub remembered_since: Option<Instant>,
}

pub(crate) enum State {
    /// We have dialled, and the peer has not welcomed us.
    Dialling(Box<FirstDial>),
    /// It has a path on which the peer's host answers.
    Open,
    /// It has none, and dials. With `was_reset`, a reset of its last path is all that it has heard since.
    Resuming { silence: Silence, was_reset: bool },
    /// The peer has hung up on one path, and others may still deliver.
    Draining { deadline: Instant },
    /// It is over, and its engine is about to be told.
    Ended(Reason),
}

impl State {
    /// How long it has been without a path that works.
    pub(crate) fn silence(&mut self) -> Option<&mut Silence> {
        match self {
            State::Dialling(dial) => Some(&mut dial.silence),
            State::Resuming { silence, .. } => Some(silence),
            _ => None,
        }
    }
}

pub(crate) struct FirstDial {
    pub silence: Silence,
    pub started: Instant,
    /// How many dials to the address had failed just before.
    pub failures: u32,
    /// Shared memory has not been ruled out.
    pub local: bool,
    /// We can prove nothing, so the peer will check our address, and the link takes no frame until it is welcomed.
    pub is_stranger: bool,
    /// The peer has asked about it at our address.
    pub is_confirmed: bool,
    /// The peer may speak another protocol.
    pub may_be_foreign: bool,
    /// What its frames take of [`EARLY_MAX`](crate::EARLY_MAX).
    pub early_cost: usize,
    /// The start of a dial that had frames behind its hello, and ended with no answer. The peer may have them.
    pub exposed: Option<Instant>,
    pub resets: u32,
    /// When a greeting first came too late to show that the peer has not had them, and how many have.
    pub doubted: Option<(Instant, u32)>,
    /// The incarnation that an accepted link is telling of a gap. This one may get there first.
    pub untold: Option<u64>,
}

impl FirstDial {
    pub(crate) fn awaits_welcome(&self) -> bool {
        self.is_stranger || self.may_be_foreign
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Silence {
    pub since: Instant,
    pub logged: bool,
    /// The deadline has been put off once, since it passed while our program was away.
    pub extended: bool,
}

impl Silence {
    pub(crate) fn since(since: Instant) -> Self {
        Silence { since, logged: false, extended: false }
    }
}

/// Why a link ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Reason {
    #[error("it said goodbye")]
    Goodbye,
    #[error("it vanished")]
    Vanished,
    #[error("it sent {0}")]
    Broken(&'static str),
    #[error("its host has been silent for RIPSTOP_PEER_TIMEOUT")]
    Silent,
    #[error("it has given the link up")]
    Forgotten,
    #[error("the link was reset, and it can neither be dialled nor dials us")]
    Undiallable,
    #[error("the handshake was cut short, and it may or may not have the first frames")]
    Uncertain,
    #[error("it hung up on our hello, and may speak another protocol")]
    Foreign,
    #[error(transparent)]
    Failed(Fault),
    #[error(transparent)]
    Refused(Refusal),
    #[error("the connection was rejected")]
    Rejected(Vec<u8>),
}

impl Reason {
    /// What the engine is told.
    pub fn ending(&self) -> Ending {
        match self {
            Reason::Goodbye => Ending::Goodbye,
            Reason::Refused(_) | Reason::Rejected(_) | Reason::Failed(Fault::Refused) => Ending::Refused,
            Reason::Failed(Fault::Unreachable | Fault::Shortage) => Ending::Unreachable,
            _ => Ending::Lost,
        }
    }
}

/// How far a link has come, for those who look in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The peer has not answered.
    Dialling,
    /// It has a path that works.
    Open,
    /// It had one, and is looking for another.
    Resuming,
}

pub(crate) struct Path {
    pub id: PathId,
    /// Both ends know it by this.
    pub number: u64,
    /// The index of the peer's address.
    pub network: usize,
    /// The numbers of the next record that we write to it, and of the next that we read.
    pub sending: u64,
    pub arriving: u64,
    pub opened: Instant,
    /// When the peer's host was last known to answer on it, and whether that is too long ago.
    pub heard: Instant,
    pub silent: bool,
    pub said_goodbye: bool,
    pub gauge: Gauge,
}

impl Path {
    pub(crate) fn new(id: PathId, number: u64, network: usize, sending: u64, now: Instant) -> Self {
        let (arriving, silent, said_goodbye, gauge) = Default::default();
        Path { id, number, network, sending, arriving, opened: now, heard: now, silent, said_goodbye, gauge }
    }
}

impl Link {
    pub(crate) fn new(
        id: LinkId,
        peer: PeerAddress,
        (name, secret): (LinkName, Secret),
        state: State,
    ) -> Self {
        Link {
            id,
            peer,
            incarnation: 0,
            name,
            secret,
            name_secret: None,
            instance: 0,
            dialled: matches!(state, State::Dialling(_)),
            state,
            kind: Kind::Plain,
            paths: Vec::new(),
            addresses: Vec::new(),
            dials: 0,
            reached: false,
            is_firewalled: false,
            probing: None,
            window: 0,
            outbound: Outbound::default(),
            inbound: Inbound::default(),
            owed: 0,
            reported: 0,
            held: VecDeque::new(),
            last_loan: None,
            pushed: false,
            copied_at: None,
            must_acknowledge: false,
            dropped: None,
            dropped_by_peer: None,
            busy: false,
            due: None,
            closing: false,
            tells_of_gap: false,
            accepted: None,
        }
    }

    pub(crate) fn is_ended(&self) -> bool {
        matches!(self.state, State::Ended(_))
    }

    /// Whether its first handshake is done.
    pub(crate) fn is_established(&self) -> bool {
        self.incarnation != 0
    }

    /// For the handshakes after its first.
    pub(crate) fn later_keys(&self, config: &Config) -> Keys {
        self.secret.keys(self.name_secret, config.key.as_ref(), config.encrypts)
    }

    pub(crate) fn stage(&self) -> Stage {
        match self.state {
            State::Resuming { .. } => Stage::Resuming,
            _ if self.is_established() => Stage::Open,
            _ => Stage::Dialling,
        }
    }

    /// See [`Links::may_move_ahead`](crate::Links::may_move_ahead).
    pub(crate) fn may_move_ahead(&self) -> bool {
        self.kind != Kind::Striped && self.paths.len() == 1
    }

    pub(crate) fn index_of(&self, path: PathId) -> Option<usize> {
        self.paths.iter().position(|it| it.id == path)
    }

    /// The first reason stands, unless a path that is read later shows the peer's goodbye.
    pub(crate) fn end(&mut self, cx: &mut Context<'_, impl Driver>, reason: Reason) {
        self.stop_probing(cx);
        if !self.is_ended() {
            cx.common.ended.push(self.id);
        } else if reason != Reason::Goodbye || matches!(self.state, State::Ended(Reason::Broken(_))) {
            return;
        }
        self.state = State::Ended(reason);
    }

    pub(crate) fn look_at(&mut self, cx: &mut Context<'_, impl Driver>, time: Instant) {
        if self.due.is_none() {
            cx.common.timed.push(self.id);
        }
        cx.driver.wake_at(*self.due.insert(self.due.map_or(time, |due| due.min(time))));
    }

    /// Something is about to be in flight, so the paths need watching.
    #[inline]
    pub(crate) fn mark_busy(&mut self, cx: &mut Context<'_, impl Driver>) {
        if !self.busy {
            std::hint::cold_path();
            let now = cx.driver.now();
            self.busy = true;
            self.paths.iter_mut().for_each(|path| path.heard = now);
            self.look_at(cx, now + TICK);
        }
    }

    /// Takes a path whose handshake is done.
    pub(crate) fn attach(&mut self, cx: &mut Context<'_, impl Driver>, path: Path) {
        cx.driver.start(path.id, self.id, self.peer.socket);
        cx.common.owners[path.id] = Some(self.id);
        if let Some(address) = self.addresses.get_mut(path.network) {
            address.rejections = 0;
        }
        if let State::Resuming { silence, .. } = self.state {
            self.note_resumed(cx, silence, path.network);
        }
        let worse = |other: &Path| self.kind != Kind::Striped || other.network >= path.network;
        let place = self.paths.iter().position(worse).unwrap_or(self.paths.len());
        // The first path has every record that is not striped, so that what it brings is never early.
        if place == 0 {
            let has_already = if self.paths.is_empty() { path.sending } else { 0 };
            self.outbound.next = self.outbound.acked.max(has_already);
        }
        self.paths.reserve_exact(1);
        self.paths.insert(place, path);
    }

    /// A network that has fallen silent while another works would otherwise go unnoticed.
    pub(crate) fn log_dropped(&self, cx: &mut Context<'_, impl Driver>, index: usize) {
        let path = &self.paths[index];
        let is_news =
            path.silent && self.paths.iter().any(|other| !other.silent && other.opened <= path.heard);
        if let Some(address) =
            self.addresses.get(path.network).filter(|_| is_news && self.kind == Kind::Striped)
        {
            let (me, peer, by) = (cx.common.config.me.address, self.peer, address.address.ip());
            let level = cx.common.alarm_level(cx.driver.now());
            log::log!(level, "{me} no longer reaches {peer} by way of {by}, and turns to its other networks");
        }
    }

    pub(crate) fn note_resumed(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        silence: Silence,
        network: usize,
    ) {
        self.state = State::Open;
        self.stop_probing(cx);
        let (me, peer, now) = (cx.common.config.me.address, self.peer, cx.driver.now());
        cx.common.resumptions += 1;
        let by = self.addresses.get(network).map_or(peer.socket, |it| it.address).ip();
        let notable = silence.logged || by != peer.socket.ip();
        let level = if notable { cx.common.alarm_level(now) } else { log::Level::Warn };
        log::log!(
            level,
            "{me} has its link to {peer} back, by way of {by}, after {:.1?}",
            now - silence.since
        );
    }

    /// The index of a path that should be dropped: one that the peer has dropped, one that is silent while
    /// another is not, or one that a newer has replaced.
    pub(crate) fn needless_path(&mut self) -> Option<usize> {
        let dropped = self.dropped_by_peer.take();
        let any_answers = self.paths.iter().any(|path| !path.silent);
        let is_replaced = |index: usize| {
            let same_network = || self.paths[index - 1].network == self.paths[index].network;
            index >= 2 * NETWORKS_MAX
                || (self.dialled && index > 0 && (self.kind != Kind::Striped || same_network()))
        };
        let position = |test: &dyn Fn(&Path) -> bool| self.paths.iter().position(test);
        position(&|path| Some(path.number) == dropped)
            .or_else(|| position(&|path| path.silent && any_answers))
            .or_else(|| (0..self.paths.len()).find(|&index| is_replaced(index)))
    }

    /// Lets go of a path that has ended, or is not needed.
    pub(crate) fn detach(&mut self, cx: &mut Context<'_, impl Driver>, index: usize, closed: Closed) {
        let now = cx.driver.now();
        match closed {
            // The peer may be waiting to hear that all has arrived, so the path stays until the link is concluded.
            Closed::Goodbye => return self.end(cx, Reason::Goodbye),
            Closed::Broken(what) => return self.end(cx, Reason::Broken(what)),
            _ if self.kind == Kind::Plain => return self.end(cx, Reason::Vanished),
            Closed::Lost if matches!(self.state, State::Open | State::Resuming { .. }) => {
                self.state = State::Draining { deadline: now + DRAIN_MAX };
                self.look_at(cx, now + DRAIN_MAX);
            }
            _ => {}
        }
        let path = self.paths.remove(index);
        if closed == Closed::Lost {
            cx.close(path.id);
        } else {
            cx.abort(path.id);
        }
        self.note_dropped(cx, path.number);
        if let Some(address) = self.addresses.get_mut(path.network) {
            address.failures = if now - path.opened < SHORT_LIFE { address.failures + 1 } else { 0 };
            address.next = if address.failures > 1 { now + backoff(address.failures) } else { now };
            let mut working = self.paths.iter().filter(|other| !other.silent).peekable();
            if working.peek().is_some() && working.all(|other| other.network != path.network) {
                address.leave(path.opened, now);
            }
        }
        match self.state {
            State::Draining { .. } if self.paths.is_empty() => self.end(cx, Reason::Vanished),
            State::Open if self.paths.iter().all(|path| path.silent) => {
                let since = match closed {
                    _ if path.silent => path.heard,
                    Closed::TimedOut => now.checked_sub(cx.common.config.timeout / 2).unwrap_or(now),
                    _ => now,
                };
                let last = (path.network, closed == Closed::TimedOut);
                self.start_resuming(cx, since, last, closed == Closed::Reset);
            }
            _ => {}
        }
    }

    /// Whatever was on that path, in either direction, has to be sent again.
    pub(crate) fn note_dropped(&mut self, cx: &mut Context<'_, impl Driver>, number: u64) {
        self.dropped = Some(number);
        self.rewind(cx);
    }

    pub(crate) fn rewind(&mut self, cx: &mut Context<'_, impl Driver>) {
        self.outbound.next = self.outbound.acked;
        cx.common.may_withhold |= self.owed > self.outbound.acked;
    }

    /// `last` is the network that was in use, and whether it fell silent. If so the others are dialled first.
    pub(crate) fn start_resuming(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        since: Instant,
        last: (usize, bool),
        was_reset: bool,
    ) {
        let now = cx.driver.now();
        self.state = State::Resuming { silence: Silence::since(since), was_reset };
        let mut order: Vec<usize> = (0..self.addresses.len()).collect();
        order.sort_by_key(|&network| (network == last.0) == last.1);
        for (rank, network) in (0..).zip(order) {
            let address = &mut self.addresses[network];
            address.next = address.next.min(now + backoff(address.failures)).max(now + STAGGER * rank);
        }
        self.dial_where_due(cx);
    }
}
