//! The table of an endpoint's links: the engine's way into them, the driver's, and their endings.

use std::net::SocketAddr;
use std::time::Instant;

use ripstop_engine::limits::FRAME_PAYLOAD_MAX;
use ripstop_engine::{
    Cause, Debt, Destination, Ending, Engine, GUESSING, Gap, Header, Held, Lane, LinkId, Loan, PeerAddress,
    Reporter, Unreadable,
};
use ripstop_memory::Span;
use rustc_hash::FxHashMap;

use crate::accept::Acceptor;
use crate::claims::Claims;
use crate::config::{Config, Role};
use crate::context::{Common, Context};
use crate::driver::{Closed, Driver, Notice, PathId};
use crate::gaps::Loss;
use crate::link::{Kind, Link, Reason, Stage, State};
use crate::receive::Inlet;

/// A peer that goes on writing cannot keep us reading a path that is about to be closed.
const DRAIN_READS_MAX: usize = 16_384;

/// An endpoint's links. Its [`Sink`](ripstop_engine::Sink) passes each call to the method of that name.
pub struct Links {
    pub(crate) table: Table,
    /// By token, and by whether we dialled: an endpoint that dials itself has both ends.
    pub(crate) by_name: FxHashMap<(u128, bool), LinkId>,
    pub(crate) common: Common,
    pub(crate) acceptor: Acceptor,
    pub(crate) claims: Claims,
    /// Dials that have failed. Their engine is told once the driver has looked for links from the same peers.
    failed: Vec<LinkId>,
    dials: u64,
}

/// By [`LinkId::index`].
#[derive(Default)]
pub(crate) struct Table(Vec<Option<Box<Link>>>);

impl Table {
    /// For an id that may be stale.
    #[inline]
    pub(crate) fn get(&self, id: LinkId) -> Option<&Link> {
        self.0.get(id.index())?.as_deref().filter(|link| link.id == id)
    }

    pub(crate) fn get_mut(&mut self, id: LinkId) -> Option<&mut Link> {
        self.0.get_mut(id.index())?.as_deref_mut().filter(|link| link.id == id)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Link> {
        self.0.iter().filter_map(Option::as_deref)
    }
}

#[allow(missing_docs, reason = "they are those of `Sink`")]
impl Links {
    pub fn dial(&mut self, driver: &mut impl Driver, id: LinkId, to: Destination) {
        // Only ripstop's names have secrets, and only its endpoints contexts.
        self.start_dial(
            driver,
            id,
            to,
            self.common.sharing.dials && to.secret.is_none() && to.address.context == 0,
        );
    }

    #[inline]
    pub fn send(&mut self, driver: &mut impl Driver, id: LinkId, header: &Header, payload: Span<'_>) -> bool {
        self.send_then(driver, id, header, payload, |_| {})
    }

    /// The same, and for [`Sink::send_long`](ripstop_engine::Sink::send_long) too. `written` is called as soon as
    /// a path has the frame, which can thus leave before it is kept.
    #[inline]
    pub fn send_then<D: Driver>(
        &mut self,
        driver: &mut D,
        id: LinkId,
        header: &Header,
        payload: Span<'_>,
        written: impl FnOnce(&mut D),
    ) -> bool {
        let (link, mut cx) = self.with(driver, id);
        match payload.len() {
            ..=FRAME_PAYLOAD_MAX => link.send(&mut cx, header, payload, written),
            _ => link.send_long(&mut cx, header, payload, written),
        }
    }

    pub fn push(
        &mut self,
        driver: &mut impl Driver,
        id: LinkId,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable> {
        let (link, mut cx) = self.with(driver, id);
        link.push(&mut cx, lane, bytes, loan)
    }

    pub fn hold(&mut self, driver: &mut impl Driver, id: LinkId, send: Held) -> bool {
        let (link, mut cx) = self.with(driver, id);
        link.hold(&mut cx, send)
    }

    #[inline]
    pub fn owe(&mut self, driver: &mut impl Driver, id: LinkId, debt: Debt) {
        let (link, mut cx) = self.with(driver, id);
        link.owe(&mut cx, debt);
    }

    pub fn hang_up(&mut self, driver: &mut impl Driver, id: LinkId) {
        let (link, mut cx) = self.with(driver, id);
        // The peer has answered all that was asked of it here.
        link.owed = 0;
        link.say_goodbye(&mut cx);
        self.remove(driver, id, false);
    }
}

impl Links {
    /// A table with no link in it.
    pub fn new(config: Config, now: Instant) -> Self {
        let (table, by_name, failed, dials) = Default::default();
        Links {
            table,
            by_name,
            common: Common::new(config, now),
            acceptor: Acceptor::new(now),
            claims: Claims::default(),
            failed,
            dials,
        }
    }

    /// What it was made with.
    pub fn config(&self) -> &Config {
        &self.common.config
    }

    /// The same, to change before there is any link.
    pub fn config_mut(&mut self) -> &mut Config {
        &mut self.common.config
    }

    #[inline]
    pub(crate) fn with<'a, D>(&'a mut self, driver: &'a mut D, id: LinkId) -> (&'a mut Link, Context<'a, D>) {
        let link = self.table.0[id.index()].as_deref_mut().expect("the engine's links are in the table");
        (link, Context { common: &mut self.common, driver })
    }

    pub(crate) fn start_dial(
        &mut self,
        driver: &mut impl Driver,
        id: LinkId,
        to: Destination,
        may_be_foreign: bool,
    ) {
        self.dials += 1;
        let link = Link::dial(
            &mut Context { common: &mut self.common, driver },
            id,
            to,
            (self.dials, may_be_foreign),
        );
        self.insert(link);
    }

    pub(crate) fn insert(&mut self, link: Link) {
        let index = link.id.index();
        if self.table.0.len() <= index {
            self.table.0.resize_with(index + 1, || None);
        }
        self.by_name.insert((link.name.token, link.dialled), link.id);
        self.table.0[index] = Some(Box::new(link));
    }

    pub(crate) fn remove(&mut self, driver: &mut impl Driver, id: LinkId, abort: bool) -> Box<Link> {
        let mut link = self.table.0[id.index()].take().expect("a link is removed once");
        self.by_name.remove(&(link.name.token, link.dialled));
        self.acceptor.forget(&link, driver.now());
        if self.claims.has(link.peer) {
            driver.wake_at(driver.now());
        }
        let mut cx = Context { common: &mut self.common, driver };
        link.stop_probing(&mut cx);
        link.addresses.iter_mut().filter_map(|it| it.attempt.take()).for_each(|it| _ = cx.abort(it.path));
        for path in link.paths.drain(..) {
            if abort { _ = cx.abort(path.id) } else { cx.close(path.id) }
        }
        link
    }

    /// The path that takes a link's frames, or is being dialled for that.
    #[inline]
    pub fn first_path(&self, id: LinkId) -> Option<PathId> {
        let link = self.table.get(id)?;
        let dialled = || link.addresses.iter().find_map(|address| Some(address.attempt.as_ref()?.path));
        link.paths.first().map(|path| path.id).or_else(dialled)
    }

    /// Whether a link's path may move streams ahead of their turn. With a second path, what it wrote late could
    /// spoil what the other had brought.
    pub fn may_move_ahead(&self, id: LinkId) -> bool {
        self.table.get(id).is_some_and(Link::may_move_ahead)
    }

    /// Each link, its peer, and how far it has come.
    pub fn list(&self) -> impl Iterator<Item = (LinkId, SocketAddr, Stage)> {
        self.table.iter().map(|link| (link.id, link.peer.socket, link.stage()))
    }

    /// How many times a link that had lost all its paths has got one back.
    pub fn resumptions(&self) -> u64 {
        self.common.resumptions
    }

    /// Whether there is no link, nor a dial that is about to become one.
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty() && self.acceptor.is_idle() && self.claims.is_empty()
    }

    /// A path has something to read, has ended, or has room again. Returns whether anything had arrived.
    pub fn on_ready<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) -> bool {
        match self.common.owners.get(path) {
            None => false,
            Some(None) => self.hear_inquiry(engine, driver, path) || self.hear_dialer(engine, driver, path),
            Some(&Some(id)) => {
                let (link, mut cx) = self.with(driver, id);
                if link.index_of(path).is_none() {
                    link.hear_acceptor(&mut cx, engine, path);
                    self.share_reach(engine, id);
                }
                let is_established = self.with(driver, id).0.index_of(path).is_some();
                if is_established && self.poll(engine, driver, path) {
                    return true;
                }
                self.settle(engine, driver, id);
                !is_established
            }
        }
    }

    /// What one link has found of whether its peer can be dialled holds for the others, which may outlive it.
    pub(crate) fn share_reach<R: Reporter>(&mut self, engine: &Engine<R>, id: LinkId) {
        let ids = self.table.get(id).map_or(&[][..], |link| engine.peers().links(link.peer));
        if ids.iter().filter_map(|&id| self.table.get(id)).any(|link| link.reached) {
            ids.iter()
                .for_each(|&id| self.table.get_mut(id).into_iter().for_each(|link| link.reached = true));
        }
    }

    /// Reads a path that has given no sign, and so needs nothing else done if it has nothing.
    #[inline(always)]
    pub fn poll<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) -> bool {
        self.receive(
            engine,
            driver,
            path,
            #[inline(always)]
            |driver, inlet| driver.read(path, inlet),
        )
    }

    /// Has `read` deliver what an established path has, and returns whether it had anything.
    #[inline(always)]
    pub fn receive<R: Reporter, D: Driver>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut D,
        path: PathId,
        read: impl FnOnce(&mut D, &mut Inlet<'_, R>) -> Result<bool, Closed>,
    ) -> bool {
        let Some(&Some(id)) = self.common.owners.get(path) else { return false };
        let (link, mut cx) = self.with(driver, id);
        let Some(index) = link.index_of(path) else { return false };
        let outcome = read(cx.driver, &mut Inlet { engine, common: cx.common, link, path: index });
        match outcome {
            Ok(true) if link.kind != Kind::Plain && link.inbound.unacknowledged() > 0 => {
                link.mark_busy(&mut cx)
            }
            Ok(true) if !link.busy => link.outbound.trim(),
            Ok(true) => {}
            Ok(false) => return false,
            Err(closed) => link.detach(&mut cx, index, closed),
        }
        if link.kind == Kind::Striped && link.paths.len() < link.addresses.len() {
            link.dial_where_due(&mut cx);
        }
        self.settle(engine, driver, id);
        true
    }

    /// Reads all that a path has. Returns how it ended, if it did.
    fn drain<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        id: LinkId,
        index: usize,
    ) -> Option<Closed> {
        let (link, cx) = self.with(driver, id);
        let path = link.paths[index].id;
        let mut inlet = Inlet { engine, common: cx.common, link, path: index };
        (0..DRAIN_READS_MAX).map(|_| cx.driver.read(path, &mut inlet)).find(|read| *read != Ok(true))?.err()
    }

    /// After anything has happened to a link.
    fn settle<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver, id: LinkId) {
        loop {
            let (link, mut cx) = self.with(driver, id);
            let may_have_needless =
                (link.paths.len() > 1 || link.dropped_by_peer.is_some()) && !link.is_ended();
            let Some(index) = may_have_needless.then(|| link.needless_path()).flatten() else {
                break link.flush(&mut cx, engine);
            };
            // A peer that is closing counts on our reading what our host has taken.
            let closed = self.drain(engine, driver, id, index).unwrap_or(Closed::Failed);
            let (link, mut cx) = self.with(driver, id);
            link.log_dropped(&mut cx, index);
            link.detach(&mut cx, index, closed);
        }
        if !self.common.ended.is_empty() {
            self.conclude_ended(engine, driver);
        }
    }

    /// Does all that waited for a time.
    pub fn on_timer<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        let now = driver.now();
        // In a shortage, welcomes come before new dials.
        self.tend_acceptor(engine, driver, now);
        self.tend_claims(engine, driver);
        for id in std::mem::take(&mut self.common.timed) {
            if self.table.get(id).is_none() {
                continue;
            }
            let (link, mut cx) = self.with(driver, id);
            match link.due.take() {
                Some(due) if due > now => link.look_at(&mut cx, due),
                Some(due) => {
                    link.look(&mut cx, due, now);
                    self.settle(engine, driver, id);
                }
                None => {}
            }
        }
        if self.common.timed.is_empty() {
            self.common.spares = Default::default();
        }
    }

    /// Whether [`Links::release_held`] has anything to do.
    #[inline]
    pub fn is_holding(&self) -> bool {
        !self.common.holding.is_empty()
    }

    /// For each poll: ends sends that are waiting only for an acknowledgement, by copying them.
    pub fn release_held<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        let mut holding = std::mem::take(&mut self.common.holding);
        holding.retain(|&id| {
            self.table.get(id).is_some() && {
                let (link, mut cx) = self.with(driver, id);
                link.copy_held(&mut cx, engine) && !link.held.is_empty()
            }
        });
        self.common.holding = holding;
    }

    /// Whether any dial has failed, which the engine may have been in no state to hear of.
    #[inline]
    pub fn has_failures(&self) -> bool {
        !self.failed.is_empty() || !self.common.ended.is_empty()
    }

    /// Tells the engine of failed dials. Their peers may have dialled us, sent something and closed, and receives
    /// must get that first. So the driver looks at its listeners before it calls this.
    pub fn report_failures<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        self.conclude_ended(engine, driver);
        for id in std::mem::take(&mut self.failed) {
            self.conclude(engine, driver, id);
        }
    }

    pub(crate) fn conclude_ended<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        while let Some(id) = self.common.ended.pop() {
            match self.table.get(id).map(Link::is_established) {
                Some(true) => self.conclude(engine, driver, id),
                Some(false) => self.failed.push(id),
                None => {}
            }
        }
    }

    /// Delivers all that has arrived for a link, by any path or dial.
    fn drain_link<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver, id: LinkId) {
        let (link, mut cx) = self.with(driver, id);
        if matches!(link.state, State::Ended(Reason::Broken(_))) || !link.is_established() {
            return;
        }
        let dials: Vec<_> = link.addresses.iter().filter_map(|it| Some(it.attempt.as_ref()?.path)).collect();
        dials.into_iter().for_each(|path| link.hear_acceptor(&mut cx, engine, path));
        for index in 0..link.paths.len() {
            let closed = self.drain(engine, driver, id, index);
            let (link, mut cx) = self.with(driver, id);
            match closed {
                Some(Closed::Goodbye) => link.end(&mut cx, Reason::Goodbye),
                Some(Closed::Broken(_)) => return,
                _ => {}
            }
        }
    }

    #[cold]
    fn conclude<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver, id: LinkId) {
        if self.table.get(id).is_none() {
            return;
        }
        self.drain_link(engine, driver, id);
        let (link, mut cx) = self.with(driver, id);
        let State::Ended(reason) = &link.state else {
            unreachable!("only a link that has ended is concluded")
        };
        let reason = reason.clone();
        if reason == Reason::Foreign {
            return self.hand_over_dial(engine, driver, id);
        }
        // A peer that is closing need then wait no longer.
        if reason == Reason::Goodbye && link.kind != Kind::Plain && link.inbound.unacknowledged() > 0 {
            link.acknowledge(&mut cx);
        }
        let mut link = self.remove(driver, id, matches!(reason, Reason::Silent | Reason::Undiallable));
        link.held.drain(..).for_each(|(send, _)| engine.release(id, send));
        self.log_ending(link.peer, &reason);
        if reason == Reason::Broken(GUESSING.0) {
            self.acceptor.intruders.ban(link.incarnation, driver.now());
        }
        let has_gap = self.note_gap(engine, &link, &reason);

        // The peer may have closed because it saw a write land, which must then not fail.
        if let Some(rdma) = driver.rdma() {
            rdma.poll();
            engine.poll_offloads(rdma);
        }
        self.report_ending(engine, driver, (id, link.peer), reason);
        let others = engine.peers().links(link.peer).to_vec();
        // Only a new link's handshake tells of a gap, so no older one may carry later messages.
        for other in others.into_iter().filter(|_| has_gap) {
            let (other, mut cx) = self.with(driver, other);
            if other.incarnation == link.incarnation {
                other.end(&mut cx, Reason::Forgotten);
            }
        }
    }

    /// Tells the engine and the endpoint's owner that a link is over.
    pub fn report_ending<R: Reporter>(
        &self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        (id, peer): (LinkId, impl Into<PeerAddress>),
        reason: Reason,
    ) {
        let peer = peer.into();
        let ending = reason.ending();
        engine.handle_ending(id, ending);
        if self.common.config.role == Role::Connected {
            engine.fail_receives(if ending == Ending::Goodbye { Cause::Cancelled } else { ending.cause() });
        }
        driver.notify(Notice::Ended {
            peer: peer.socket,
            reason,
            last: engine.peers().links(peer).is_empty(),
        });
    }

    /// Logs why a link has ended, at the level that this deserves.
    pub fn log_ending(&self, peer: impl Into<PeerAddress>, reason: &Reason) {
        let (me, peer) = (self.common.config.me.as_peer(), peer.into());
        match reason {
            Reason::Goodbye | Reason::Rejected(_) => log::debug!("{me} closed its link to {peer}: {reason}"),
            Reason::Broken(_) | Reason::Silent => log::error!("{me} dropped its link to {peer}: {reason}"),
            Reason::Refused(refusal) if refusal.is_a_mistake() => {
                log::error!("{me} cannot link to {peer}: {reason}")
            }
            Reason::Refused(_) | Reason::Failed(_) => log::warn!("{me} cannot reach {peer}: {reason}"),
            _ => log::warn!("{me} lost its link to {peer}: {reason}"),
        }
    }

    /// Returns whether the peer, if it lives, has to be told of a gap.
    fn note_gap<R: Reporter>(&mut self, engine: &mut Engine<R>, link: &Link, reason: &Reason) -> bool {
        let (config, peer) = (&self.common.config, link.peer);
        if config.datagrams || config.role == Role::Connected || !link.is_established() {
            return false;
        }
        if link.inbound.received < link.inbound.owed {
            log::error!("{} has missed messages from {peer}, which has closed", config.me.address);
            engine.reporter().gap(peer.socket, Gap::Received);
        }
        let may_have_lost = match link.kind {
            Kind::Plain => {
                engine.peers().find(peer).and_then(|peer| engine.peers().route(peer)) == Some(link.id)
            }
            _ => link.reported > link.outbound.acked,
        };
        let untold = link.tells_of_gap && link.outbound.acked == 0;
        if *reason == Reason::Goodbye || !(may_have_lost || untold) {
            return false;
        }
        let given_up = matches!(reason, Reason::Silent | Reason::Forgotten);
        if may_have_lost && given_up {
            log::error!(
                "{} may have lost messages to {peer} that it had reported as sent",
                config.me.address
            );
            engine.reporter().gap(peer.socket, Gap::Sent);
        }
        self.common
            .gaps
            .add(peer, Loss { incarnation: link.incarnation, reported: given_up || !may_have_lost });
        true
    }

    /// Whether a dial that follows a run of refusals waits for the address to come back, longer each time. A program
    /// that retries at once would otherwise spin.
    pub fn pace_refusals(&mut self, is_paced: bool) {
        self.common.backoffs.is_paced = is_paced;
    }

    /// From now on no new link is accepted, and no address that refuses is waited for.
    pub fn stop_accepting(&mut self) {
        (self.acceptor.closed, self.common.backoffs.is_paced) = (true, false);
    }

    /// A quick test, which stays true until [`Links::withholding`] finds none.
    #[inline(always)]
    pub fn may_withhold(&self) -> bool {
        self.common.may_withhold
    }

    /// How many links have owed records that no path has.
    pub fn withholding(&mut self) -> usize {
        let count = self.table.iter().filter(|link| link.is_withholding()).count();
        self.common.may_withhold = count > 0;
        count
    }

    /// Says goodbye wherever that is due, and returns about how many owed bytes peers' hosts have still to take.
    /// A closing endpoint calls it until that is 0.
    pub fn say_goodbye(&mut self, driver: &mut impl Driver) -> u64 {
        let mut cx = Context { common: &mut self.common, driver };
        let links = self.table.0.iter_mut().flatten().filter(|link| !link.is_ended());
        links.map(|link| (link.say_goodbye(&mut cx), link.debt(cx.driver)).1).sum()
    }

    /// Ends a link at once, as if its peer had said goodbye.
    pub fn cancel<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver, id: LinkId) {
        let (link, mut cx) = self.with(driver, id);
        link.end(&mut cx, Reason::Goodbye);
        self.report_failures(engine, driver);
    }
}
