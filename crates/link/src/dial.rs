//! Dialling a link's paths: its first, those that replace one, and those on other networks.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ripstop_engine::{Destination, Engine, Gap, LinkId, Reporter};

use crate::backoff::backoff;
use crate::config::{NETWORKS_MAX, RETRY, Role, TICK};
use crate::context::Context;
use crate::driver::{Driver, Fault, Health, Notice, PathId, Route};
use crate::handshake::{Dialer, Introduction, LinkName, Next, Purpose, Secret, Terms, inquiry, is_refusal};
use crate::link::{FirstDial, Kind, Link, Path, Reason, Silence, State};
use crate::routes::{Address, Attempt, REJOIN_AFTER};

/// How long the address in a peer's name has to answer before its other one is dialled too.
const FALLBACK_AFTER: Duration = Duration::from_millis(1500);
/// An unanswered dial is then begun afresh, since the kernel's own retries grow minutes apart. A host that is known
/// to be slow gets longer.
const ATTEMPT_MAX: Duration = Duration::from_secs(4);
/// How many greetings must leave a doubt before the peer timeout ends it. Time alone would count our program's absences.
const DOUBTS_MIN: u32 = 6;

impl Link {
    pub(crate) fn dial(
        cx: &mut Context<'_, impl Driver>,
        id: LinkId,
        Destination { address: peer, fallback, secret: name_secret }: Destination,
        (serial, may_be_foreign): (u64, bool),
    ) -> Self {
        let (now, random) = (cx.driver.now(), cx.driver.random());
        let [token, secret] =
            [&random[..16], &random[16..]].map(|half| half.try_into().expect("half of 32 bytes"));
        let (is_confirmed, early_cost, exposed, resets, doubted, untold) = Default::default();
        let (silence, local) = (Silence::since(now), cx.common.config.local);
        let dial = FirstDial {
            silence,
            started: now,
            failures: cx.common.backoffs.failures(peer.socket, now),
            local,
            is_stranger: cx.common.config.is_stranger_to(name_secret),
            is_confirmed,
            may_be_foreign,
            early_cost,
            exposed,
            resets,
            doubted,
            untold,
        };
        let name = LinkName { token: u128::from_le_bytes(token), serial };
        let mut link = Link::new(id, peer, (name, Secret(secret)), State::Dialling(Box::new(dial)));
        (link.addresses, link.name_secret) = (vec![Address::new(peer.socket, now, true)], name_secret);
        link.learn_addresses(cx, fallback, now + FALLBACK_AFTER);
        link.dial_where_due(cx);
        link
    }

    fn learn_addresses(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        ips: impl IntoIterator<Item = IpAddr>,
        next: Instant,
    ) {
        for address in ips.into_iter().map(|ip| SocketAddr::new(ip, self.peer.socket.port())) {
            let is_new = self.addresses.iter().all(|known| known.address != address);
            if is_new && self.addresses.len() < NETWORKS_MAX && cx.driver.may_dial(address.ip()) {
                self.addresses.push(Address::new(address, next, false));
            }
        }
    }

    /// What any greeting of this link says.
    pub(crate) fn terms(&self, cx: &Context<'_, impl Driver>) -> Terms {
        let lost = match &self.state {
            State::Dialling(dial) => cx.common.gaps.untold(self.peer).or(dial.untold),
            _ => self.tells_of_gap.then_some(self.incarnation),
        };
        let remembered_since = self.accepted.and_then(|accepted| accepted.remembered_since);
        Terms {
            lost,
            instance: self.instance,
            remembers: remembered_since.map(|since| cx.driver.now() - since),
            ..cx.common.config.terms()
        }
    }

    fn wants(&self, network: usize, bulk: bool) -> bool {
        let better_answered = self.addresses[..network].iter().any(Address::is_answered);
        match &self.state {
            State::Dialling(dial) => network == 0 || !(dial.local || better_answered),
            State::Resuming { .. } => !better_answered,
            State::Open if !self.dialled || !self.busy || self.closing => false,
            State::Open if self.kind == Kind::Striped && bulk => {
                self.paths.iter().all(|path| path.network != network)
            }
            State::Open => network < self.paths[0].network,
            State::Draining { .. } | State::Ended(_) => false,
        }
    }

    /// Whether it has moved enough to be worth a path on every network.
    pub(crate) fn is_bulky(&self, cx: &Context<'_, impl Driver>) -> bool {
        self.outbound.end + self.inbound.received >= 2 * cx.common.config.sizes.stripe as u64
    }

    /// Starts the dials that are wanted and due, and arranges to come back for the rest.
    pub(crate) fn dial_where_due(&mut self, cx: &mut Context<'_, impl Driver>) {
        let (now, bulk) = (cx.driver.now(), self.is_bulky(cx));
        for network in 0..self.addresses.len() {
            let is_free =
                |link: &Link| link.addresses[network].attempt.is_none() && link.wants(network, bulk);
            while is_free(self) && self.addresses[network].next <= now {
                self.start_attempt(cx, network, now);
            }
            if is_free(self) {
                self.look_at(cx, self.addresses[network].next);
            } else if self.addresses[network].attempt.as_ref().is_some_and(|attempt| !attempt.answered) {
                self.look_at(cx, now + TICK);
            }
        }
    }

    fn start_attempt(&mut self, cx: &mut Context<'_, impl Driver>, network: usize, now: Instant) {
        let address = self.addresses[network].address;
        let (local, first) = match &self.state {
            State::Dialling(dial) => (dial.local, network == 0 && dial.exposed.is_none()),
            _ => (false, false),
        };
        let wait = if local {
            Some(cx.common.shortage.1)
        } else {
            cx.common.backoffs.end(address).filter(|_| first)
        };
        if let Some(end) = wait.filter(|&end| end > now) {
            self.addresses[network].next = end;
            return;
        }
        self.dials += 1;
        let (number, config) = (2 * self.dials + u64::from(self.dialled), &cx.common.config);
        let (purpose, keys) = match self.is_established() {
            false => (Purpose::Open { secret: self.secret, first }, config.keys(self.name_secret, local)),
            true => (Purpose::Join { from_dialer: self.dialled }, self.later_keys(config)),
        };
        let hello = Terms {
            purpose,
            link: self.name,
            path: number,
            to: Some(self.peer.socket),
            context: self.peer.context,
            by_other_network: network > 0,
            ..self.terms(cx)
        };
        let (me, random, mut dialer) = (cx.common.config.me, cx.driver.random(), None);
        let path = cx.common.owners.insert(Some(self.id));
        let route =
            if local { Route::Local(address, self.peer.context) } else { Route::Remote { address, network } };
        let opened = cx.driver.open(path, route, |offer| {
            dialer.insert(Dialer::new(me, keys, random, Terms { offer, ..hello })).hello()
        });
        if local {
            let failures = if opened == Err(Fault::Shortage) { cx.common.shortage.0 + 1 } else { 0 };
            cx.common.shortage =
                (failures, if failures > 0 { now + RETRY.max(backoff(failures)) } else { now });
        }
        match (opened, dialer) {
            (Ok(()), Some(dialer)) => {
                let config = &cx.common.config;
                let is_read_at_once = local || !config.is_stranger_to(self.name_secret);
                let early = (first && config.sends_early && is_read_at_once).then_some(0);
                let attempt =
                    Attempt { path, number, dialer, started: now, local, early, answered: local, held: None };
                self.addresses[network].attempt = Some(Box::new(attempt));
                if let State::Dialling(dial) = &mut self.state {
                    dial.is_stranger &= !local;
                    dial.may_be_foreign &= !local;
                }
                self.write_early(cx);
            }
            (opened, _) => {
                cx.common.owners.remove(path);
                self.on_fault(cx, network, opened.err().unwrap_or(Fault::Unusable), Duration::ZERO);
            }
        }
    }

    /// Gives a dial up. Unless it was `refused`, the peer may have taken it, and have read or written there.
    pub(crate) fn abandon(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        network: usize,
        refused: bool,
    ) -> Duration {
        let attempt = self.addresses[network].attempt.take().expect("a dial is under way");
        if cx.abort(attempt.path) && !refused && !attempt.local {
            self.note_dropped(cx, attempt.number);
            if let (State::Dialling(dial), Some(1..)) = (&mut self.state, attempt.early) {
                dial.exposed = Some(attempt.started);
            }
        }
        cx.common.may_withhold |= self.is_withholding();
        cx.driver.now() - attempt.started
    }

    /// Finds out which dials have been answered, and gives up those that have waited too long or are not needed.
    pub(crate) fn review_attempts(&mut self, cx: &mut Context<'_, impl Driver>, now: Instant) {
        // The connection and the hello take a round trip each, and one more is spare.
        let (bulk, patience) = (self.is_bulky(cx), ATTEMPT_MAX + 3 * self.lag());
        for network in 0..self.addresses.len() {
            let wanted = self.wants(network, bulk);
            let Some(attempt) = self.addresses[network].attempt.as_mut().filter(|it| !it.local) else {
                continue;
            };
            let health = cx.driver.health(attempt.path);
            attempt.answered = matches!(health, Health::Idle | Health::Busy);
            self.reached |= health != Health::Connecting;
            if let (Health::Silent(quiet), Some(silence)) = (health, self.state.silence()) {
                silence.since =
                    now.checked_sub(quiet).map_or(silence.since, |heard| heard.max(silence.since));
            }
            let overdue = now - attempt.started >= patience;
            let give_up = match health {
                Health::Connecting => overdue || !wanted,
                // The kernel goes on delivering early frames, even if the program never calls again.
                Health::Silent(_) => overdue && (attempt.early.is_none() || self.incarnation != 0),
                Health::Idle | Health::Busy => false,
            };
            if give_up {
                self.abandon(cx, network, false);
                let (address, is_open) = (&mut self.addresses[network], matches!(self.state, State::Open));
                (address.next, address.rejections) = (if is_open { now + REJOIN_AFTER } else { now }, 0);
            }
        }
    }

    /// A dial's socket has something to say.
    pub(crate) fn hear_acceptor<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
        path: PathId,
    ) {
        if self.is_probe(path) {
            return self.hear_probes(cx);
        }
        if self.is_ended() && !self.is_established() {
            return;
        }
        let is_it = |address: &Address| address.attempt.as_ref().is_some_and(|attempt| attempt.path == path);
        let Some(network) = self.addresses.iter().position(is_it) else { return };
        let attempt = self.addresses[network].attempt.as_mut().expect("it has just been found");
        let greeting = match cx.driver.greeting(path) {
            Ok(None) => return,
            Ok(Some(greeting)) => greeting,
            Err(fault) => {
                let waited = self.abandon(cx, network, false);
                self.on_fault(cx, network, fault, waited);
                return self.dial_where_due(cx);
            }
        };
        if inquiry::is_notice(&greeting) && attempt.held.is_none() {
            let now = cx.driver.now();
            attempt.held = Some((now, 0));
            self.look_at(cx, now + TICK);
            return self.hear_acceptor(cx, engine, path);
        }
        match attempt.dialer.receive(&greeting, || cx.driver.is_same_user(path)) {
            Ok(Next::Send(proof)) => {
                cx.driver.greet(path, &proof);
                if let Some(ciphers) = attempt.dialer.ciphers() {
                    cx.driver.encrypt(path, ciphers);
                }
                self.write_early(cx);
                if self.closing {
                    self.say_goodbye(cx);
                }
            }
            Ok(Next::Open(welcome)) => self.on_welcome(cx, engine, network, &welcome),
            Err(refusal) => {
                let refuser = attempt.dialer.refuser(&greeting);
                self.abandon(cx, network, is_refusal(&greeting));
                self.on_refusal(cx, network, refusal, refuser);
            }
        }
        self.dial_where_due(cx);
    }

    fn on_welcome<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
        network: usize,
        welcome: &Introduction,
    ) {
        let attempt = self.addresses[network].attempt.as_ref().expect("a dial is under way");
        let (path, number, local, early) = (attempt.path, attempt.number, attempt.local, attempt.early);
        let (proved_name, asked) = (attempt.dialer.proved_name(), attempt.started);
        let is_the_peer = match self.is_established() {
            true => self.is_own(welcome) && self.kind != Kind::Plain,
            false => network == 0 || welcome.identity.as_peer() == self.peer,
        };
        if !is_the_peer {
            self.abandon(cx, network, true);
            return self.retry_later(cx, network);
        }
        if let Err(fault) = cx.driver.welcomed(path, welcome) {
            self.abandon(cx, network, false);
            return if self.is_established() {
                self.retry_later(cx, network)
            } else {
                self.fail_dial(cx, Reason::Failed(fault))
            };
        }
        if early.is_none() && self.doubts(cx, &welcome.terms, Some(asked)) {
            self.abandon(cx, network, false);
            return self.retry_later(cx, network);
        }
        if !self.is_established() {
            self.withdraw_early_frames(cx, Some(path));
            self.name_secret = proved_name;
            self.establish(cx, engine, welcome, local);
            self.log_fallback(cx, network);
        }
        if let Some(address) = self.addresses.get_mut(network) {
            (address.attempt, address.trusted, self.reached) = (None, true, true);
        }
        let now = cx.driver.now();
        self.attach(cx, Path::new(path, number, network, early.unwrap_or(0), now));
    }

    /// The first handshake is done on a path other than the one that has frames behind its hello. If that dial got
    /// through late, and to the peer's successor, both would have those frames.
    pub(crate) fn withdraw_early_frames(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        welcomed: Option<PathId>,
    ) {
        let attempt = self.addresses[0].attempt.as_ref();
        if attempt.is_some_and(|it| it.early > Some(0) && Some(it.path) != welcomed) {
            self.abandon(cx, 0, false);
        }
    }

    /// A job would otherwise run on a slower network unnoticed.
    fn log_fallback(&self, cx: &mut Context<'_, impl Driver>, network: usize) {
        if let Some(address) = self.addresses.get(network).filter(|_| network > 0) {
            let (me, peer, by) = (cx.common.config.me.address, self.peer, address.address.ip());
            let level = cx.common.alarm_level(cx.driver.now());
            log::log!(level, "{me} has no answer from {peer} at that address, and reaches it by way of {by}");
        }
    }

    /// Whether a greeting is from the other end of this very link.
    pub(crate) fn is_own(&self, theirs: &Introduction) -> bool {
        (theirs.identity.incarnation, theirs.terms.instance) == (self.incarnation, self.instance)
    }

    /// Whether the peer, or an earlier holder of its address, may have had our first frames and forgotten them.
    ///
    /// The peer says how far back it remembers, at some time between our dial, if we have `asked`, and now. Where the
    /// answer depends on just when, the greeting was only too slow, and another is waited for.
    pub(crate) fn doubts(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        theirs: &Terms,
        asked: Option<Instant>,
    ) -> bool {
        let State::Dialling(dial) = &mut self.state else { return !self.is_established() };
        let Some(remembers) = theirs.remembers else { return false };
        let pending = self.addresses[0].attempt.as_ref().filter(|attempt| attempt.early > Some(0));
        let (now, exposed) = (cx.driver.now(), dial.exposed.or(pending.map(|attempt| attempt.started)));
        if exposed.is_none_or(|since| now - since <= remembers) {
            return false;
        }
        // It is an answer all the same.
        dial.silence.since = now;
        let (since, count) = dial.doubted.get_or_insert((now, 0));
        *count += 1;
        let is_hopeless = dial.exposed.zip(asked).is_some_and(|(exposed, asked)| asked - exposed > remembers);
        if is_hopeless || (*count >= DOUBTS_MIN && now - *since >= cx.common.config.timeout) {
            self.end(cx, Reason::Uncertain);
        }
        true
    }

    /// The first handshake is done, on whichever path.
    pub(crate) fn establish<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
        theirs: &Introduction,
        local: bool,
    ) {
        let (now, Introduction { identity, terms }) = (cx.driver.now(), theirs);
        if let State::Dialling(_) = self.state {
            self.stop_probing(cx);
            self.state = State::Open;
        }
        let config = &cx.common.config;
        (self.incarnation, self.window) = (identity.incarnation, config.sizes.window);
        if !local && config.key.is_none() && self.name_secret.is_none() {
            engine.distrust(self.id);
        }
        if self.dialled {
            self.instance = terms.instance;
        }
        self.kind = match () {
            () if local || config.role == Role::Connected => Kind::Plain,
            () if config.stripes && terms.stripes => Kind::Striped,
            () => Kind::Numbered,
        };
        if self.kind == Kind::Plain {
            (self.addresses, self.dropped) = (Vec::new(), None);
        } else if !terms.others.is_empty() && identity.address.port() == self.peer.socket.port() {
            self.learn_addresses(
                cx,
                [identity.address.ip()].into_iter().chain(terms.others.iter().copied()),
                now,
            );
        }
        // The address in the peer's name has had its start.
        self.addresses.iter_mut().filter(|it| it.failures == 0).for_each(|it| it.next = it.next.min(now));
        if local {
            cx.common.last_local = now;
        }
        cx.common.backoffs.forgive(self.peer.socket);
        self.is_firewalled = terms.firewalled;
        if terms.firewalled {
            engine.note_firewall(self.peer.socket);
        }
        self.report_gaps(cx, engine, terms.lost);
        // An acceptor's owner has had the dialer's note with the request.
        let note = terms.note.clone().filter(|_| self.dialled).unwrap_or_default();
        cx.driver.notify(Notice::Linked { peer: self.peer.socket, note });
    }

    /// Before anything is delivered on a new link, both programs hear of what the last one may have lost.
    fn report_gaps<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
        lost: Option<u64>,
    ) {
        let (me, peer) = (cx.common.config.me, self.peer);
        let loss = cx.common.gaps.take(peer, self.incarnation);
        self.tells_of_gap = loss.is_some() && !self.dialled;
        if loss.is_some_and(|loss| !loss.reported) {
            log::error!(
                "{} may have lost messages to {peer}, whose last link ended although it lives",
                me.address
            );
            engine.reporter().gap(peer.socket, Gap::Sent);
        }
        if lost == Some(me.incarnation) {
            log::error!("{} may have missed messages from {peer}, which gave its last link up", me.address);
            engine.reporter().gap(peer.socket, Gap::Received);
        }
    }
}
