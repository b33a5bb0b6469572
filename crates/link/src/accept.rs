//! Letting in the paths that peers dial, as new links or for links that have lost theirs.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};

use crate::config::{RETRY, Role};
use crate::context::Context;
use crate::driver::{Driver, Fault, Notice, Origin, PathId};
use crate::foreign::Handover;
use crate::handshake::{
    self, Admission, Bytes, Introduction, Keys, Next, Purpose, Refusal, Secret, Terms, inquiry,
};
use crate::inspection;
use crate::intruders::Intruders;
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
    unwelcomed: Vec<(PathId, Origin, Box<Admission>)>,
    /// The endpoint is closing, and takes only paths for the links that it has.
    pub closed: bool,
    started: Instant,
    /// See [`Links::set_first_holder`].
    is_first_holder: bool,
    /// The last links to have ended, since a hello may yet come for one. Each has the time, if its dialer might not
    /// know that it was welcomed.
    ended: VecDeque<(u128, Option<Instant>)>,
    /// The latest such time that has dropped out of that list.
    forgotten: Option<Instant>,
    instances: u64,
    pub intruders: Intruders,
}

struct Pending {
    origin: Origin,
    handshake: handshake::Acceptor,
    arrived: Instant,
}

impl Acceptor {
    pub(crate) fn new(now: Instant) -> Self {
        let (pending, unwelcomed, closed, is_first_holder, ended, forgotten, instances, intruders) =
            Default::default();
        Acceptor {
            pending,
            unwelcomed,
            closed,
            started: now,
            is_first_holder,
            ended,
            forgotten,
            instances,
            intruders,
        }
    }

    /// Since when we would know it if a dialer's first hello had reached our address, unless that is for ever. One
    /// that `has_our_name` cannot have dialled before that name was made.
    fn remembers_since(&self, has_our_name: bool) -> Option<Instant> {
        self.forgotten.or((!(has_our_name && self.is_first_holder)).then_some(self.started))
    }

    fn has_ended(&self, token: u128) -> bool {
        self.ended.iter().any(|&(ended, _)| ended == token)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unwelcomed.is_empty()
    }

    /// A link that we accepted has ended, and must not be made again from a repeated hello.
    pub(crate) fn forget(&mut self, link: &Link, now: Instant) {
        if link.dialled || link.kind == Kind::Plain {
            return;
        }
        // A dialer may have left its frames behind the hello on one network, and a bare hello on another.
        if link.inbound.received == 0 && matches!(link.state, State::Ended(Reason::Vanished)) {
            return;
        }
        if self.ended.len() == ENDED_MAX {
            self.forgotten = self.ended.pop_front().and_then(|(_, time)| time).or(self.forgotten);
        }
        self.ended.push_back((link.name.token, (link.outbound.acked == 0).then_some(now)));
    }
}

impl Links {
    /// Says whether it is certain that no endpoint has had our name, secret and all, before us.
    pub fn set_first_holder(&mut self, is_first: bool) {
        self.acceptor.is_first_holder = is_first;
    }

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
            self.expire_pending(driver, Duration::ZERO);
        }
        let arrived = driver.now();
        self.acceptor.pending.insert(path, Pending { origin, handshake: Default::default(), arrived });
        self.on_ready(engine, driver, path);
        if self.acceptor.pending.contains_key(&path) {
            driver.wake_at(arrived + HANDSHAKE_MAX);
        }
    }

    /// Turns away an unfinished handshake and a held dial, if they are this old, so that their descriptors can serve others.
    pub fn expire_oldest(&mut self, driver: &mut impl Driver, age: Duration) {
        self.expire_pending(driver, age);
        self.expire_claim(driver, age);
    }

    fn expire_pending(&mut self, driver: &mut impl Driver, age: Duration) {
        let oldest = self.acceptor.pending.iter().min_by_key(|(_, pending)| pending.arrived);
        if let Some((&path, pending)) = oldest.filter(|(_, pending)| driver.now() - pending.arrived >= age) {
            self.refuse(driver, path, pending.origin, Refusal::Expired);
        }
    }

    /// Turns a dial away, and logs why.
    pub fn refuse(&mut self, driver: &mut impl Driver, path: PathId, origin: Origin, refusal: Refusal) {
        let level = match () {
            () if refusal.stops_intruders() => self.common.alarm_level(driver.now()),
            () if refusal.is_a_mistake() => log::Level::Error,
            () => log::Level::Warn,
        };
        self.turn_away(driver, (path, origin), refusal, level);
    }

    fn turn_away(
        &mut self,
        driver: &mut impl Driver,
        (path, origin): (PathId, Origin),
        refusal: Refusal,
        level: log::Level,
    ) {
        let me = self.common.config.me;
        match origin {
            Origin::Local => log::log!(level, "{} refused a local process: {refusal}", me.address),
            // Like lines are counted by the place that logs them.
            Origin::Remote(ip) if refusal.stops_intruders() => {
                log::log!(level, "{} refused {ip}: {refusal}", me.address)
            }
            Origin::Remote(ip) => log::log!(level, "{} refused {ip}: {refusal}", me.address),
        }
        self.acceptor.pending.remove(&path);
        driver.greet(path, &refusal.to_bytes(me));
        Context { common: &mut self.common, driver }.close(path);
    }

    /// The link that a hello is for, if we have it.
    fn named(&self, terms: &Terms) -> Option<&Link> {
        let ours = terms.purpose == Purpose::Join { from_dialer: false };
        self.table.get(*self.by_name.get(&(terms.link.token, ours))?).filter(|link| !link.is_ended())
    }

    /// What a hello must prove.
    fn keys_for(&self, hello: &Introduction, origin: Origin, names: &impl Reporter) -> Result<Keys, Refusal> {
        let (config, terms) = (&self.common.config, &hello.terms);
        let is_for_us = terms.to == Some(config.me.address);
        match terms.purpose {
            _ if terms.by_other_network && !is_for_us => Err(Refusal::Elsewhere),
            _ if terms.context != config.me.context => Err(Refusal::Context),
            Purpose::Open { .. } => {
                let theirs =
                    (is_for_us && !config.is_private).then(|| names.secret_of(hello.identity.address));
                Ok(config.keys(theirs.flatten(), origin == Origin::Local))
            }
            Purpose::Join { .. } => Ok(self.named(terms).ok_or(Refusal::Unknown)?.later_keys(config)),
            Purpose::Inspect { .. } => {
                Ok(inspection::keys(config, hello, names.secret_of(hello.identity.address)))
            }
            Purpose::Answer => Err(Refusal::Stranger),
        }
    }

    /// Takes a dialer's greetings as far as they have come. Returns whether any was awaited on the path.
    pub(crate) fn hear_dialer<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) -> bool {
        let Some(mut pending) = self.acceptor.pending.remove(&path) else { return false };
        let (me, origin) = (self.common.config.me, pending.origin);
        match driver.greeting(path) {
            Ok(None) => _ = self.acceptor.pending.insert(path, pending),
            Ok(Some(start))
                if let Origin::Remote(ip) = origin
                    && self.common.sharing.listeners
                    && handshake::is_foreign(&start) =>
            {
                self.common.sharing.hand_over(Handover::Arrival { path, ip, start })
            }
            Ok(Some(greeting)) if let Some(question) = inquiry::question(&greeting) => {
                let is_ours = self.confirms(driver, &question);
                driver.greet(path, &inquiry::answer(me, is_ours));
                Context { common: &mut self.common, driver }.close(path);
            }
            Ok(Some(greeting)) => {
                let mut only_looks = false;
                let keys_for = |hello: &Introduction| {
                    only_looks = matches!(hello.terms.purpose, Purpose::Inspect { .. });
                    self.keys_for(hello, origin, engine.reporter())
                };
                match pending
                    .handshake
                    .receive(&greeting, me, driver.random(), keys_for, || driver.is_same_user(path))
                {
                    Ok(Next::Send(challenge)) => {
                        driver.greet(path, &challenge);
                        self.acceptor.pending.insert(path, pending);
                    }
                    Ok(Next::Open(admission)) => self.screen(engine, driver, (path, origin), admission),
                    // Another job's survey may try an address that has changed hands, which is nobody's mistake.
                    Err(refusal) if only_looks => {
                        self.turn_away(driver, (path, origin), refusal, log::Level::Warn)
                    }
                    Err(refusal) => self.refuse(driver, path, origin, refusal),
                }
            }
            Err(_) => _ = Context { common: &mut self.common, driver }.abort(path),
        }
        true
    }

    /// Decides on a dial whose handshake has gone through.
    fn screen<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        (path, origin): (PathId, Origin),
        admission: Box<Admission>,
    ) {
        let (Admission { hello, session }, intruders) = (&*admission, &mut self.acceptor.intruders);
        let (is_passive, is_remote) = (self.common.config.role == Role::Passive, origin != Origin::Local);
        let is_stranger = is_remote && !session.is_proved();
        if let Purpose::Inspect { .. } = hello.terms.purpose {
            driver.notify(Notice::Inspection { path, admission });
            self.common.owners.remove(path);
        } else if is_remote && session.repeatable().is_some_and(|nonce| intruders.is_repeated(nonce)) {
            self.refuse(driver, path, origin, Refusal::Name);
        } else if is_stranger && intruders.is_banned(hello.identity.incarnation, driver.now()) {
            self.refuse(driver, path, origin, Refusal::Guessing);
        } else if hello.terms.note.is_some() != is_passive {
            self.refuse(driver, path, origin, Refusal::Role);
        } else if is_passive {
            driver.notify(Notice::Request { path, admission });
            self.common.owners.remove(path);
        } else if is_stranger && !self.acceptor.closed && self.named(&hello.terms).is_none() {
            self.check_claim(engine, driver, (path, origin), admission);
        } else {
            self.admit(engine, driver, path, origin, admission);
        }
    }

    /// Welcomes a dial that has proved itself, here or at a passive endpoint.
    pub fn admit<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
        origin: Origin,
        admission: Box<Admission>,
    ) {
        let hello = &admission.hello;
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
                    _ => !link.is_established() || link.is_own(hello),
                };
                let takes_paths =
                    origin != Origin::Local && (link.kind != Kind::Plain || !link.is_established());
                if is_the_peer && takes_paths {
                    self.join(engine, driver, (path, origin), &admission, link.id)
                } else {
                    Err(Refusal::Unknown)
                }
            }
            (None, _) if self.acceptor.has_ended(hello.terms.link.token) => Err(Refusal::Unknown),
            (None, Purpose::Open { .. }) if self.acceptor.closed => Err(Refusal::Closing),
            (None, Purpose::Open { .. }) if self.has_foreign_link(engine, hello.identity.as_peer()) => {
                self.common.sharing.hand_over(Handover::Superseded(hello.identity.address));
                Ok(false)
            }
            (None, Purpose::Open { secret, first }) => {
                self.create(engine, driver, (path, origin), &admission, (secret, first))
            }
            (None, _) => Err(Refusal::Unknown),
        };
        match outcome {
            Ok(true) => _ = self.on_ready(engine, driver, path),
            Ok(false) => {
                self.acceptor.unwelcomed.push((path, origin, admission));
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
        admission @ Admission { hello, .. }: &Admission,
        id: LinkId,
    ) -> Result<bool, Refusal> {
        let (link, mut cx) = self.with(driver, id);
        // A link that is still being dialled learns of its welcome from the peer's own dial.
        if link.doubts(&mut cx, &hello.terms, None) {
            return Err(Refusal::Expired);
        } else if !link.is_established() {
            link.withdraw_early_frames(&mut cx, None);
            link.establish(&mut cx, engine, hello, false);
        }
        let terms = link.terms(&cx);
        let welcomed = welcome(&mut cx, path, admission, terms);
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
        admission @ Admission { hello, session }: &Admission,
        (secret, first): (Secret, bool),
    ) -> Result<bool, Refusal> {
        let (me, peer, now) = (self.common.config.me.as_peer(), hello.identity.as_peer(), driver.now());
        let remembered_since =
            self.acceptor.remembers_since(session.proved_name().is_some()).filter(|_| !first);
        let accepted = Accepted { to: hello.terms.to, remembered_since };
        // The word of a dialer that has already gone is old news, and displaces nothing.
        let current = peer != me && !driver.has_hung_up(path);
        self.supersede(engine, driver, hello, current)?;

        self.acceptor.instances += 1;
        let (instance, mut cx) = (self.acceptor.instances, Context { common: &mut self.common, driver });
        let remembers = remembered_since.map(|since| now - since);
        let terms =
            Terms { lost: cx.common.gaps.untold(peer), remembers, instance, ..cx.common.config.terms() };
        if !welcome(&mut cx, path, admission, terms)? {
            return Ok(false);
        }
        // When both sides dial at once, the link from the lower address is the one to keep.
        let id = engine.accept(peer, current && peer < me);
        let mut link = Link::new(id, peer, (hello.terms.link, secret), State::Open);
        (link.accepted, link.addresses) = (Some(accepted), vec![Address::new(peer.socket, now, true)]);
        (link.instance, link.name_secret) = (instance, session.proved_name());
        link.establish(&mut cx, engine, hello, origin == Origin::Local);
        link.adopt(&mut cx, (path, origin), hello);
        let untold = link.tells_of_gap.then_some(link.incarnation);
        self.insert(link);
        self.share_reach(engine, id);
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
        current: bool,
    ) -> Result<(), Refusal> {
        for id in engine.peers().links(hello.identity.as_peer()).to_vec() {
            let (link, mut cx) = self.with(driver, id);
            let same_dial = link.has_dialer_of(hello);
            if same_dial && link.name.serial > hello.terms.link.serial && link.kind != Kind::Plain {
                return Err(Refusal::Unknown);
            } else if current && link.is_displaced_by(hello) {
                link.end(&mut cx, if same_dial { Reason::Forgotten } else { Reason::Vanished });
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
        for (path, origin, admission) in std::mem::take(&mut self.acceptor.unwelcomed) {
            self.admit(engine, driver, path, origin, admission);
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
    Admission { hello, session }: &Admission,
    terms: Terms,
) -> Result<bool, Refusal> {
    let me = cx.common.config.me;
    let greeting = |offer: Option<Bytes>| session.welcome(me, &Terms { offer, ..terms });
    match cx.driver.accept(path, hello, greeting) {
        Ok(()) => {
            session.ciphers().into_iter().for_each(|ciphers| cx.driver.encrypt(path, ciphers));
            Ok(true)
        }
        Err(Fault::Shortage) => Ok(false),
        Err(_) => Err(Refusal::Path),
    }
}

impl Link {
    /// Whether the sender of a hello has dialled this link too, and to the same address of ours.
    fn has_dialer_of(&self, hello: &Introduction) -> bool {
        self.incarnation == hello.identity.incarnation
            && self.accepted.is_some_and(|it| it.to == hello.terms.to)
    }

    /// Whether a new link with this hello, from the peer's address, would end this one.
    pub(crate) fn is_displaced_by(&self, hello: &Introduction) -> bool {
        self.has_dialer_of(hello) || (self.is_established() && self.incarnation != hello.identity.incarnation)
    }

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
