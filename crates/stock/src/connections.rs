//! The table of an endpoint's stock peers: the engine's way into them, the driver's, and their endings.

use std::net::SocketAddr;
use std::time::Instant;

use ripstop_engine::{Debt, Engine, Gap, Header, Lane, LinkId, Reporter, Unreadable};
use ripstop_link::{Fault, Handover, Links, Notice, PathId, Reason, Role, Stage, TICK};
use ripstop_memory::Span;
use rustc_hash::FxHashMap;

use crate::dial::Dial;
use crate::driver::Sockets;
use crate::inbound::Staging;
use crate::probe::Probe;
use crate::translator::{Cut, Stop, Translator};

/// A peer that goes on writing cannot keep us reading a connection that is about to be closed.
const DRAIN_TURNS_MAX: usize = 1024;
/// How many peers are remembered as having lost messages.
const LOSSES_MAX: usize = 1024;

/// What each call works on.
#[allow(missing_docs)]
pub struct Context<'a, R, D> {
    pub engine: &'a mut Engine<R>,
    pub links: &'a mut Links,
    pub driver: &'a mut D,
}

impl<R, D: Sockets> Context<'_, R, D> {
    pub(crate) fn me(&self) -> SocketAddr {
        self.links.config().me.address
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.links.config().role != Role::Unconnected
    }

    /// Stands for stock's pid, which containers give to one process after another. Stock takes 0 for none.
    pub(crate) fn process(&self) -> u32 {
        self.links.config().me.incarnation as u32 | 1
    }

    pub(crate) fn close(&mut self, path: PathId) {
        self.driver.close(path);
        self.links.release_path(path);
    }

    pub(crate) fn abort(&mut self, path: PathId) {
        self.driver.abort(path);
        self.links.release_path(path);
    }
}

/// An endpoint's stock peers. Its [`Sink`](ripstop_engine::Sink) passes here the calls for the links that it
/// [has](Connections::has).
#[derive(Default)]
pub struct Connections {
    /// The engine's. With none, stock peers are only told apart from other strangers, and turned away.
    receive_budget: Option<usize>,
    pub(crate) table: FxHashMap<LinkId, Box<Connection>>,
    pub(crate) owners: FxHashMap<PathId, LinkId>,
    pub(crate) probes: FxHashMap<PathId, Probe>,
    /// Those that were paused and may go on, and those that wait for a time.
    woken: Vec<LinkId>,
    pub(crate) timed: Vec<LinkId>,
    /// The processes that may have missed messages. If one comes back, it did not miss them by dying.
    losses: FxHashMap<SocketAddr, u32>,
    staging: Staging,
}

pub(crate) struct Connection {
    pub peer: SocketAddr,
    pub state: State,
    /// When it next needs a look.
    pub due: Option<Instant>,
}

#[allow(clippy::large_enum_variant, reason = "a dial soon becomes the larger one")]
pub(crate) enum State {
    Dialling(Dial),
    Open(Open),
}

pub(crate) struct Open {
    pub translator: Translator,
    /// See [`Card::process`](crate::greeting::Card::process).
    pub process: u32,
    /// If the driver has been told that it is paused: when it last delivered anything.
    pub paused_since: Option<Instant>,
    /// Messages have been reported as sent since the peer's host was last known to have everything.
    pub has_reported: bool,
    /// When that host was last known to answer.
    pub heard: Instant,
}

impl Open {
    /// Whether it is paused for want of a receive, and not only until the engine's next turn.
    pub(crate) fn is_stuck(&self, now: Instant) -> bool {
        self.paused_since.is_some_and(|since| now - since >= TICK) && !self.translator.is_woken()
    }
}

impl Connection {
    pub(crate) fn path(&self) -> Option<PathId> {
        match &self.state {
            State::Dialling(dial) => dial.path,
            State::Open(open) => Some(open.translator.path),
        }
    }
}

#[allow(missing_docs, reason = "they are those of `Sink`")]
impl Connections {
    pub fn send(
        &mut self,
        driver: &mut impl Sockets,
        id: LinkId,
        header: &Header,
        payload: Span<'_>,
    ) -> bool {
        self.write(driver, id, |translator, driver| translator.send(driver, header, payload)) == Some(true)
    }

    pub fn push(
        &mut self,
        driver: &mut impl Sockets,
        id: LinkId,
        lane: Lane,
        bytes: Span<'_>,
    ) -> Result<usize, Unreadable> {
        self.write(driver, id, |translator, driver| translator.push(driver, lane, bytes)).unwrap_or(Ok(0))
    }

    pub fn owe(&mut self, driver: &mut impl Sockets, id: LinkId, debt: Debt) {
        if let Some(open) = self.open(id) {
            open.has_reported |= debt == Debt::Message;
            driver.owe(open.translator.path);
        }
    }
}

impl Connections {
    /// A table that takes no peer yet, but names those that it turns away.
    pub fn new(links: &mut Links) -> Self {
        links.share_listeners();
        Connections::default()
    }

    /// From now on stock peers are dialled and accepted, unless the endpoint has a key, encrypts or has no TCP.
    pub fn enable(&mut self, links: &mut Links, receive_budget: usize) {
        if links.config().key.is_none() && !links.config().encrypts && links.config().remote {
            links.share_dials();
            self.receive_budget = Some(receive_budget);
        }
    }

    /// Whether they are.
    pub fn is_enabled(&self) -> bool {
        self.receive_budget.is_some()
    }

    /// Whether a link of the engine's is to a stock peer.
    #[inline]
    pub fn has(&self, id: LinkId) -> bool {
        !self.table.is_empty() && self.table.contains_key(&id)
    }

    /// Whether a path is one of these connections.
    #[inline]
    pub fn has_path(&self, path: PathId) -> bool {
        self.owners.contains_key(&path) || self.probes.contains_key(&path)
    }

    /// A link's connection, or the one that is being dialled for it.
    pub fn path(&self, id: LinkId) -> Option<PathId> {
        self.table.get(&id)?.path()
    }

    /// Each link, its peer, and how far it has come.
    pub fn list(&self) -> impl Iterator<Item = (LinkId, SocketAddr, Stage)> {
        let stage =
            |it: &Connection| if let State::Open(_) = it.state { Stage::Open } else { Stage::Dialling };
        self.table.iter().map(move |(&id, connection)| (id, connection.peer, stage(connection)))
    }

    pub(crate) fn link_to<R: Reporter, D>(&self, cx: &Context<'_, R, D>, peer: SocketAddr) -> Option<LinkId> {
        cx.engine.peers().links(peer).first().copied().filter(|&id| self.has(id))
    }

    pub(crate) fn open(&mut self, id: LinkId) -> Option<&mut Open> {
        if let State::Open(open) = &mut self.table.get_mut(&id)?.state { Some(open) } else { None }
    }

    /// Has an open link's translator write.
    fn write<D: Sockets, T>(
        &mut self,
        driver: &mut D,
        id: LinkId,
        work: impl FnOnce(&mut Translator, &mut D) -> T,
    ) -> Option<T> {
        let Connection { peer, state: State::Open(open), due } = &mut **self.table.get_mut(&id)? else {
            return None;
        };
        let (was_woken, was_cut) = (open.translator.is_woken(), open.translator.cut().is_some());
        let outcome = work(&mut open.translator, driver);
        if let Some(cut) = open.translator.cut().filter(|&cut| !was_cut && cut != Cut::Closing) {
            log::warn!("ending the connection to the stock peer {peer}: {cut}");
        }
        if (open.translator.is_woken() && !was_woken)
            || (open.paused_since.is_some() && !open.translator.is_paused())
        {
            self.woken.push(id);
        }
        if due.is_none() {
            self.watch(driver, id);
        }
        Some(outcome)
    }

    /// Whether [`Connections::work`] has anything to do.
    #[inline]
    pub fn has_work(&self, links: &Links) -> bool {
        !self.woken.is_empty() || links.has_handovers()
    }

    /// Takes what the links have handed over, and goes on with the connections that waited for the engine.
    pub fn work<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>) {
        while let Some(handover) = cx.links.next_handover() {
            match handover {
                Handover::Dial { id, peer } => self.dial(cx, id, peer),
                Handover::Arrival { path, ip, start } => self.on_arrival(cx, path, ip, start),
                Handover::Superseded(peer) => self.give_way(cx, peer),
                Handover::Doubt(peer) => self.probe(cx, peer),
            }
        }
        for id in std::mem::take(&mut self.woken) {
            self.receive(cx, id);
        }
    }

    /// A path has something to read, has ended, or has room again. Returns whether anything had arrived.
    pub fn on_ready<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, path: PathId) -> bool {
        let Some(&id) = self.owners.get(&path) else { return self.hear_probe(cx, path) };
        let was_dialling = self.open(id).is_none();
        if was_dialling {
            self.hear_acceptor(cx, id);
        }
        self.receive(cx, id) || was_dialling
    }

    fn receive<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId) -> bool {
        let Some(State::Open(open)) = self.table.get_mut(&id).map(|it| &mut it.state) else { return false };
        let outcome = open.translator.receive(cx.engine, cx.driver, &mut self.staging);
        let reason = match outcome {
            Ok(moved) => {
                let is_paused = open.translator.is_paused();
                let since = is_paused
                    .then(|| open.paused_since.filter(|_| !moved).unwrap_or_else(|| cx.driver.now()));
                if std::mem::replace(&mut open.paused_since, since).is_some() != is_paused {
                    cx.driver.set_paused(open.translator.path, is_paused);
                    self.watch(cx.driver, id);
                }
                return moved;
            }
            // Reliable datagram peers that leave must be taken for dead, or receives would wait for the dead too.
            Err(Stop::Closed) if cx.is_connected() => Reason::Goodbye,
            Err(Stop::Failed(Fault::Unreachable)) => Reason::Silent,
            Err(Stop::Closed | Stop::Failed(_)) => Reason::Vanished,
            Err(Stop::Broken(what)) => Reason::Broken(what),
        };
        self.end(cx, id, reason);
        true
    }

    /// Ends a connection that a newer dial has shown to be over, after delivering all that it has brought. Returns
    /// `false` if that is still going on.
    pub(crate) fn retire<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId) -> bool {
        (0..DRAIN_TURNS_MAX).take_while(|_| self.receive(cx, id)).for_each(drop);
        let Some(open) = self.open(id) else { return true };
        let is_done = open.paused_since.is_none() || open.is_stuck(cx.driver.now());
        if is_done {
            self.end(cx, id, Reason::Vanished);
        }
        is_done
    }

    /// The handshake is done.
    pub(crate) fn establish<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        (id, path, peer): (LinkId, PathId, SocketAddr),
        (process, has_rendezvous): (u32, bool),
        note: Vec<u8>,
    ) {
        let receive_budget = self.receive_budget.expect("only an endpoint that takes stock peers has any");
        let translator = Translator::new(id, path, receive_budget);
        let open =
            Open { translator, process, paused_since: None, has_reported: false, heard: cx.driver.now() };
        self.table.insert(id, Box::new(Connection { peer, state: State::Open(open), due: None }));
        self.owners.insert(path, id);
        cx.engine.translate(id, has_rendezvous);
        cx.driver.begin(path, peer);
        if self.losses.remove(&peer) == Some(process) {
            report_loss(cx, peer);
        }
        cx.driver.notify(Notice::Linked { peer, note });
    }

    /// Takes a link out of the table, and resets its connection.
    pub(crate) fn remove<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        id: LinkId,
    ) -> SocketAddr {
        let connection = self.table.remove(&id).expect("a link is removed once");
        if let Some(path) = connection.path() {
            self.owners.remove(&path);
            cx.abort(path);
        }
        connection.peer
    }

    pub(crate) fn end<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        id: LinkId,
        reason: Reason,
    ) {
        let peer = self.table[&id].peer;
        if let Some(open) = self.open(id).filter(|_| !cx.is_connected()) {
            let (process, is_unread) = (open.process, open.translator.is_paused());
            if open.has_reported && cx.driver.debt(open.translator.path) > 0 {
                self.note_loss(cx, peer, process, &reason);
            }
            if is_unread {
                log::error!(
                    "{} has missed messages from {peer}, which left while they waited for a receive",
                    cx.me()
                );
                cx.engine.reporter().gap(peer, Gap::Received);
            }
        }
        self.remove(cx, id);
        cx.links.log_ending(peer, &reason);
        cx.links.report_ending(cx.engine, cx.driver, (id, peer), reason);
    }

    fn note_loss<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, R, impl Sockets>,
        peer: SocketAddr,
        process: u32,
        reason: &Reason,
    ) {
        if *reason == Reason::Silent {
            return report_loss(cx, peer);
        }
        if self.losses.len() == LOSSES_MAX {
            self.losses.clear();
        }
        self.losses.insert(peer, process);
    }

    /// Ripstop has taken the address. A dial goes back to it, and a connection is over.
    fn give_way<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, peer: SocketAddr) {
        let Some(id) = self.link_to(cx, peer) else { return };
        if self.open(id).is_none() {
            self.remove(cx, id);
            cx.links.take_back(cx.driver, id, peer);
        } else {
            self.retire(cx, id);
        }
    }

    /// After [`Engine::close`].
    pub fn close(&mut self, driver: &mut impl Sockets) {
        for id in self.table.keys().copied().collect::<Vec<_>>() {
            self.write(driver, id, Translator::close);
        }
    }

    /// About how many owed bytes the peers' hosts have still to take.
    pub fn debt(&self, driver: &mut impl Sockets) -> u64 {
        self.owners.keys().map(|&path| driver.debt(path)).sum()
    }

    /// Ends our direction of every connection, and leaves it to the peers to hang up. A dial just ends.
    pub fn shut_down<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>) {
        for id in self.table.keys().copied().collect::<Vec<_>>() {
            match self.open(id) {
                Some(open) => open.translator.end_stream(cx.driver, Cut::Closing),
                None => self.end(cx, id, Reason::Goodbye),
            }
        }
    }
}

fn report_loss<R: Reporter>(cx: &mut Context<'_, R, impl Sockets>, peer: SocketAddr) {
    log::error!("{} may have lost messages to {peer} that it had reported as sent", cx.me());
    cx.engine.reporter().gap(peer, Gap::Sent);
}
