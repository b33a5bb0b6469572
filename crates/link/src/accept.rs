//! Letting in the paths that peers dial, as new links or for links that have lost theirs.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};

use crate::config::{RETRY, Role};
use crate::context::Context;
use crate::driver::{Driver, Fault, Notice, Origin, PathId};
use crate::foreign::Handover;
use crate::handshake::{self, Bytes, Introduction, Next, Purpose, Refusal, Secret, Terms};
use crate::link::{Accepted, Kind, Link, Path, Reason, State};
use crate::links::Links;
use crate::routes::Address;

/// A dialer that takes too long is told to dial again, so a stopped peer loses nothing by these limits.
const HANDSHAKE_MAX: Duration = Duration::from_secs(5);
const PENDING_MAX: usize = 256;
const ENDED_MAX: usize = 256;

pub(crate) struct Acceptor {
    pending: BTreeMap<PathId, Pending>,
    /// Dials that have proved themselves, and whose welcomes lacked descriptors or memory.
    unwelcomed: Vec<(PathId, Origin, Introduction)>,
    /// The endpoint is closing, and takes only paths for the links that it has.
    pub closed: bool,
    /// Since this time no link has ended whose dialer might not know that it was welcomed.
    remembers_since: Instant,
    /// The last links to have ended. A hello that went by another network may yet come for one.
    ended: VecDeque<u128>,
    instances: u64,
}

struct Pending {
    origin: Origin,
    handshake: handshake::Acceptor,
    arrived: Instant,
}

impl Acceptor {
    pub(crate) fn new(now: Instant) -> Self {
        let (pending, unwelcomed, closed, ended, instances) = Default::default();
        Acceptor { pending, unwelcomed, closed, remembers_since: now, ended, instances }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unwelcomed.is_empty()
    }

    /// A link that we accepted has ended, and must not be made again from a repeated hello.
    pub(crate) fn forget(&mut self, link: &Link, now: Instant) {
        if link.dialled || link.kind == Kind::Plain {
            return;
        }
        if link.outbound.acked == 0 {
            self.remembers_since = now;
        }
        // A dialer may have left its frames behind the hello on one network, and a bare hello on another.
        if link.inbound.received == 0 && matches!(link.state, State::Ended(Reason::Vanished)) {
            return;
        }
        if self.ended.len() == ENDED_MAX {
            self.ended.pop_front();
        }
        self.ended.push_back(link.name.token);
    }
}

impl Links {
    /// The name for a path that a listener has, or that comes with a request.
    pub fn new_path(&mut self) -> PathId {
        self.common.owners.insert(None)
    }

    /// Begins the handshake on a path that a listener has.
    pub fn on_arrival<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
        origin: Origin,
    ) {
        if self.acceptor.pending.len() >= PENDING_MAX {
            self.expire_oldest(driver, Duration::ZERO);
        }
        let arrived = driver.now();
        self.acceptor.pending.insert(path, Pending { origin, handshake: Default::default(), arrived });
        self.on_ready(engine, driver, path);
        if self.acceptor.pending.contains_key(&path) {
            driver.wake_at(arrived + HANDSHAKE_MAX);
        }
    }

    /// Turns away the oldest unfinished handshake, if it is this old, so that its descriptor can serve another.
    pub fn expire_oldest(&mut self, driver: &mut impl Driver, age: Duration) {
        let oldest = self.acceptor.pending.iter().min_by_key(|(_, pending)| pending.arrived);
        if let Some((&path, pending)) = oldest.filter(|(_, pending)| driver.now() - pending.arrived >= age) {
            self.refuse(driver, path, pending.origin, Refusal::Expired);
        }
    }

    /// Turns a dial away, and logs why.
    pub fn refuse(&mut self, driver: &mut impl Driver, path: PathId, origin: Origin, refusal: Refusal) {
        let me = self.common.config.me;
        let level = if refusal.is_a_mistake() { log::Level::Error } else { log::Level::Warn };
        match origin {
            Origin::Local => log::log!(level, "{} refused a local process: {refusal}", me.address),
            Origin::Remote(ip) => log::log!(level, "{} refused {ip}: {refusal}", me.address),
        }
        self.acceptor.pending.remove(&path);
        driver.greet(path, &refusal.to_bytes(me, None));
        Context { common: &mut self.common, driver }.close(path);
    }

    /// The link that a hello is for, if we have it.
    fn named(&self, terms: &Terms) -> Option<&Link> {
        let ours = terms.purpose == Purpose::Join { from_dialer: false };
        self.table.get(*self.by_name.get(&(terms.link.token, ours))?).filter(|link| !link.is_ended())
    }

    /// Takes a dialer's greetings as far as they have come.
    pub(crate) fn hear_dialer<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) {
        let Some(mut pending) = self.acceptor.pending.remove(&path) else { return };
        let (config, origin) = (&self.common.config, pending.origin);
        let key_for = |terms: &Terms| match terms.purpose {
            _ if terms.by_other_network && terms.to != Some(config.me.address) => Err(Refusal::Elsewhere),
            Purpose::Open { .. } => Ok(config.key.clone()),
            Purpose::Join { .. } => {
                Ok(Some(self.named(terms).ok_or(Refusal::Unknown)?.secret.key(config.key.as_ref())))
            }
            Purpose::Answer => Err(Refusal::Stranger),
        };
        let next = match driver.greeting(path) {
            Ok(None) => None,
            Ok(Some(greeting))
                if let Origin::Remote(ip) = origin
                    && self.common.sharing.listeners
                    && handshake::is_foreign(&greeting) =>
            {
                return self.common.sharing.hand_over(Handover::Arrival { path, ip, start: greeting });
            }
            Ok(Some(greeting)) => {
                Some(pending.handshake.receive(&greeting, config.me, driver.random(), key_for))
            }
            Err(_) => {
                Context { common: &mut self.common, driver }.abort(path);
                return;
            }
        };
        match next {
            Some(Err(refusal)) => return self.refuse(driver, path, origin, refusal),
            Some(Ok(Next::Open(hello))) if hello.terms.note.is_some() != (config.role == Role::Passive) => {
                return self.refuse(driver, path, origin, Refusal::Role);
            }
            Some(Ok(Next::Open(hello))) if config.role == Role::Passive => {
                driver.notify(Notice::Request { path, hello: Box::new(hello) });
                self.common.owners.remove(path);
                return;
            }
            Some(Ok(Next::Open(hello))) => return self.admit(engine, driver, path, origin, hello),
            Some(Ok(Next::Send(challenge))) => driver.greet(path, &challenge),
            None => {}
        }
        self.acceptor.pending.insert(path, pending);
    }

    /// Welcomes a dial that has proved itself, here or at a passive endpoint.
    pub fn admit<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
        origin: Origin,
        hello: Introduction,
    ) {
        // Joining would drop our own dials, and a peer that has closed since counts on our reading what they have.
        let dialling = self.named(&hello.terms).filter(|link| !link.is_established());
        let attempts =
            dialling.into_iter().flat_map(|link| &link.addresses).filter_map(|it| it.attempt.as_ref());
        for own in attempts.map(|attempt| attempt.path).collect::<Vec<_>>() {
            self.on_ready(engine, driver, own);
        }
        let outcome = match (self.named(&hello.terms), hello.terms.purpose) {
            (Some(link), purpose) => {
                let is_the_peer = match purpose {
                    Purpose::Open { secret, .. } => secret == link.secret,
                    _ => !link.is_established() || link.is_own(&hello),
                };
                let takes_paths =
                    origin != Origin::Local && (link.kind != Kind::Plain || !link.is_established());
                if is_the_peer && takes_paths {
                    self.join(engine, driver, (path, origin), &hello, link.id)
                } else {
                    Err(Refusal::Unknown)
                }
            }
            (None, _) if self.acceptor.ended.contains(&hello.terms.link.token) => Err(Refusal::Unknown),
            (None, Purpose::Open { .. }) if self.acceptor.closed => Err(Refusal::Closing),
            (None, Purpose::Open { .. }) if self.has_foreign_link(engine, hello.identity.address) => {
                self.common.sharing.hand_over(Handover::Superseded(hello.identity.address));
                Ok(false)
            }
            (None, Purpose::Open { secret, first }) => {
                self.create(engine, driver, (path, origin), &hello, (secret, first))
            }
            (None, _) => Err(Refusal::Unknown),
        };
        match outcome {
            Ok(true) => _ = self.on_ready(engine, driver, path),
            Ok(false) => {
                self.acceptor.unwelcomed.push((path, origin, hello));
                driver.wake_at(driver.now() + RETRY);
            }
            Err(refusal) => self.refuse(driver, path, origin, refusal),
        }
    }

    fn join<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        (path, origin): (PathId, Origin),
        hello: &Introduction,
        id: LinkId,
    ) -> Result<bool, Refusal> {
        let (link, mut cx) = self.with(driver, id);
        // A link that is still being dialled learns of its welcome from the peer's own dial.
        if link.doubts(&mut cx, &hello.terms) {
            return Err(Refusal::Expired);
        } else if !link.is_established() {
            link.withdraw_early_frames(&mut cx, None);
            link.establish(&mut cx, engine, hello, false);
        }
        let terms = link.terms(&cx);
        let welcomed = welcome(&mut cx, path, hello, terms);
        if welcomed == Ok(true) {
            link.adopt(&mut cx, (path, origin), hello);
        } else if link.paths.is_empty() && matches!(link.state, State::Open) {
            let now = cx.driver.now();
            link.start_resuming(&mut cx, now, (0, false), false);
        }
        welcomed
    }

    fn create<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        (path, origin): (PathId, Origin),
        hello: &Introduction,
        (secret, first): (Secret, bool),
    ) -> Result<bool, Refusal> {
        let (me, peer, now) = (self.common.config.me, hello.identity.address, driver.now());
        let remembered_since = (!first).then_some(self.acceptor.remembers_since);
        let accepted = Accepted { to: hello.terms.to.unwrap_or(me.address), remembered_since };
        // The word of a dialer that has already gone is old news, and displaces nothing.
        let current = peer != me.address && !driver.has_hung_up(path);
        self.supersede(engine, driver, hello, accepted, current)?;

        self.acceptor.instances += 1;
        let (instance, mut cx) = (self.acceptor.instances, Context { common: &mut self.common, driver });
        let remembers = remembered_since.map(|since| now - since);
        let terms =
            Terms { lost: cx.common.gaps.untold(peer), remembers, instance, ..cx.common.config.terms() };
        if !welcome(&mut cx, path, hello, terms)? {
            return Ok(false);
        }
        // When both sides dial at once, the link from the lower address is the one to keep.
        let id = engine.accept(peer, current && peer < me.address);
        let mut link = Link::new(id, peer, (hello.terms.link, secret), State::Open);
        (link.accepted, link.addresses) = (Some(accepted), vec![Address::new(peer, now, true)]);
        link.instance = instance;
        link.establish(&mut cx, engine, hello, origin == Origin::Local);
        link.adopt(&mut cx, (path, origin), hello);
        let untold = link.tells_of_gap.then_some(link.incarnation);
        self.insert(link);
        for &other in engine.peers().links(peer) {
            if let State::Dialling(dial) = &mut self.with(driver, other).0.state {
                dial.untold = untold.or(dial.untold);
            }
        }
        Ok(true)
    }

    /// A new link proves the end of any to an earlier holder of the address, and of one that this holder dialled
    /// before, even if that end has not reached us.
    fn supersede<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        hello: &Introduction,
        accepted: Accepted,
        current: bool,
    ) -> Result<(), Refusal> {
        for id in engine.peers().links(hello.identity.address).to_vec() {
            let (link, mut cx) = self.with(driver, id);
            let same_holder = link.incarnation == hello.identity.incarnation;
            let same_dial = same_holder && link.accepted.is_some_and(|other| other.to == accepted.to);
            if same_dial && link.name.serial > hello.terms.link.serial && link.kind != Kind::Plain {
                return Err(Refusal::Unknown);
            } else if current && same_dial {
                link.end(&mut cx, Reason::Forgotten);
            } else if current && link.is_established() && !same_holder {
                link.end(&mut cx, Reason::Vanished);
            }
        }
        self.conclude_ended(engine, driver);
        Ok(())
    }

    pub(crate) fn tend_acceptor<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        now: Instant,
    ) {
        for (path, origin, hello) in std::mem::take(&mut self.acceptor.unwelcomed) {
            self.admit(engine, driver, path, origin, hello);
        }
        let overdue = |pending: &Pending| pending.arrived + HANDSHAKE_MAX <= now;
        let paths: Vec<_> =
            self.acceptor.pending.iter().filter(|(_, it)| overdue(it)).map(|(&path, _)| path).collect();
        for path in paths {
            // We may be the one that was stopped, so an overdue socket is read before it is refused.
            self.hear_dialer(engine, driver, path);
            if let Some(pending) = self.acceptor.pending.get(&path) {
                self.refuse(driver, path, pending.origin, Refusal::Expired);
            }
        }
        if let Some(oldest) = self.acceptor.pending.values().map(|pending| pending.arrived).min() {
            driver.wake_at(oldest + HANDSHAKE_MAX);
        }
    }
}

/// Returns `false` if the welcome has to wait.
fn welcome(
    cx: &mut Context<'_, impl Driver>,
    path: PathId,
    hello: &Introduction,
    terms: Terms,
) -> Result<bool, Refusal> {
    let me = cx.common.config.me;
    let greeting = |offer: Option<Bytes>| handshake::Acceptor::welcome(me, &Terms { offer, ..terms });
    match cx.driver.accept(path, hello, greeting) {
        Ok(()) => Ok(true),
        Err(Fault::Shortage) => Ok(false),
        Err(_) => Err(Refusal::Path),
    }
}

impl Link {
    /// Takes a path that the peer has dialled and we have welcomed.
    fn adopt(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        (path, origin): (PathId, Origin),
        hello: &Introduction,
    ) {
        let network = self.addresses.iter().position(|it| Origin::Remote(it.address.ip()) == origin);
        if let Some(network) = network {
            self.addresses[network].trusted = true;
        }
        let now = cx.driver.now();
        self.attach(cx, Path::new(path, hello.terms.path, network.unwrap_or(0), 0, now));
        // The welcome is in flight, and may be what finds the network silent.
        if origin != Origin::Local {
            self.mark_busy(cx);
        }
    }
}
