//! Checking the address that a stranger gives as its own, by asking whoever holds it.
//!
//! A public endpoint takes anybody's dial, and its program's messages for an address would then go to the dialer. So the
//! dial is held, unread, while an inquiry goes to that address:
//!
//! | The holder | The dial |
//! |---|---|
//! | Confirms it | Is welcomed |
//! | Denies it | Is refused |
//! | Does not exist, is behind a firewall, or could take no message of ours | Is welcomed once the address has no other link |
//! | Makes no progress | Is welcomed and read, but is sent nothing until the holder answers. It is false if its dialer does make progress |
//!
//! A dialer that has hung up is read at once, since it may have left messages, and can take none.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};

use crate::backoff::backoff;
use crate::config::{RETRY, TICK};
use crate::context::Context;
use crate::driver::{Driver, Fault, Health, Origin, PathId, Route};
use crate::handshake::{Admission, Bytes, Introduction, Refusal, inquiry, is_foreign};
use crate::link::{Kind, Link, Reason, State};
use crate::links::Links;

/// How long the holder's host has to take an inquiry, and its program to answer.
const PATIENCE: Duration = Duration::from_millis(250);
/// An inquiry that is cut off this often has met a program that is not ripstop.
const FAILURES_MAX: u32 = 12;
/// For how many ticks a denied dial is kept. Its dialer may have closed, and been replaced before its hang-up came.
const DENIED_TICKS: u32 = 2;
/// For how many a link must go on working to show that its peer still holds the address.
const RIVAL_TICKS: u32 = 30;
/// How many inquiries may go unanswered while their dialer answers. One alone may have met an outage.
const SILENCES_MAX: u32 = 20;

#[derive(Default)]
pub(crate) struct Claims {
    /// In the order in which they came.
    by_address: BTreeMap<SocketAddr, Vec<Claim>>,
    inquiries: BTreeMap<PathId, SocketAddr>,
}

struct Claim {
    /// Gone only while it is being settled.
    subject: Option<Subject>,
    question: Bytes,
    inquiry: Option<PathId>,
    failures: u32,
    silences: u32,
    /// What it means if the holder keeps hanging up, as stock libfabric does.
    if_foreign: Verdict,
    verdict: Option<Verdict>,
    came: Instant,
    /// When it is next looked at, and how often it has been since anything changed.
    due: Option<Instant>,
    ticks: u32,
}

enum Subject {
    Held(PathId, Origin, Box<Admission>),
    /// A link that takes no frame to send.
    Muted(LinkId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Confirmed,
    Denied,
    Vacant,
}

impl Verdict {
    /// There is none if the question should be asked again.
    fn of(answer: &[u8]) -> Option<Self> {
        match inquiry::confirmation(answer) {
            Ok(()) => Some(Verdict::Confirmed),
            Err(Refusal::Expired) => None,
            Err(_) if is_foreign(answer) => Some(Verdict::Vacant),
            Err(_) => Some(Verdict::Denied),
        }
    }
}

impl Claims {
    pub(crate) fn is_empty(&self) -> bool {
        self.by_address.is_empty()
    }

    pub(crate) fn has(&self, address: SocketAddr) -> bool {
        self.by_address.contains_key(&address)
    }
}

impl Claim {
    fn on_fault(&mut self, fault: Fault, now: Instant) {
        (self.failures, self.ticks) = (self.failures + 1, 0);
        self.verdict = match fault {
            Fault::Refused | Fault::Unreachable => Some(Verdict::Vacant),
            _ if self.failures < FAILURES_MAX => None,
            Fault::Reset | Fault::HungUp => Some(self.if_foreign),
            Fault::Busy | Fault::Shortage | Fault::Unusable => Some(Verdict::Vacant),
        };
        self.due = Some(if self.verdict.is_some() { now } else { now + RETRY.max(backoff(self.failures)) });
    }
}

impl Links {
    /// Holds a stranger's first dial, and asks about it.
    pub(crate) fn check_claim<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        (path, origin): (PathId, Origin),
        admission: Box<Admission>,
    ) {
        driver.set_aside(path);
        let (peer, now) = (admission.hello.identity.address, driver.now());
        let question = inquiry::ask(self.common.config.me, &admission.hello.terms);
        let (subject, (inquiry, failures, silences, verdict, ticks)) =
            (Some(Subject::Held(path, origin, admission)), Default::default());
        let if_foreign = if self.common.sharing.dials { Verdict::Denied } else { Verdict::Vacant };
        let claim = Claim {
            subject,
            question,
            inquiry,
            failures,
            silences,
            if_foreign,
            verdict,
            came: now,
            due: Some(now),
            ticks,
        };
        self.claims.by_address.entry(peer).or_default().push(claim);
        self.settle_claims(engine, driver, peer, false);
    }

    /// Returns whether the path is an inquiry's.
    pub(crate) fn hear_inquiry<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) -> bool {
        let Some(&peer) = self.claims.inquiries.get(&path) else { return false };
        self.settle_claims(engine, driver, peer, false);
        true
    }

    /// Whether we have dialled the link that an inquiry names, and to the one who asks.
    pub(crate) fn confirms(&self, question: &Introduction) -> bool {
        let link = self.by_name.get(&(question.terms.link.token, true)).and_then(|&id| self.table.get(id));
        link.is_some_and(|link| {
            question.terms.to == Some(SocketAddr::new(link.peer.ip(), link.peer.port()))
                && (!link.is_established() || link.incarnation == question.identity.incarnation)
        })
    }

    pub(crate) fn tend_claims<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        for peer in self.claims.by_address.keys().copied().collect::<Vec<_>>() {
            self.settle_claims(engine, driver, peer, false);
        }
    }

    /// Takes the claims to an address as far as they can go. With `at_once`, its holder is given no time to answer.
    pub(crate) fn settle_claims<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        peer: SocketAddr,
        at_once: bool,
    ) {
        let Some(mut claims) = self.claims.by_address.remove(&peer) else { return };
        claims.retain_mut(|claim| {
            self.inquire(driver, peer, claim);
            claim.subject = match claim.subject.take() {
                Some(Subject::Held(path, origin, admission)) => {
                    self.settle_held(engine, driver, claim, (path, origin, admission), at_once)
                }
                Some(Subject::Muted(id)) => self.settle_muted(engine, driver, claim, id),
                None => unreachable!("a claim that is settled is dropped"),
            };
            match claim.subject {
                Some(_) => claim.due.into_iter().for_each(|due| driver.wake_at(due)),
                None => self.end_inquiry(driver, claim),
            }
            claim.subject.is_some()
        });
        if !claims.is_empty() {
            self.claims.by_address.insert(peer, claims);
        }
    }

    fn end_inquiry(&mut self, driver: &mut impl Driver, claim: &mut Claim) {
        if let Some(path) = claim.inquiry.take() {
            self.claims.inquiries.remove(&path);
            Context { common: &mut self.common, driver }.abort(path);
        }
    }

    /// Reads the answer, or does what has fallen due without one.
    fn inquire(&mut self, driver: &mut impl Driver, peer: SocketAddr, claim: &mut Claim) {
        let now = driver.now();
        if let Some(answer) = claim.inquiry.and_then(|path| driver.greeting(path).transpose()) {
            self.end_inquiry(driver, claim);
            match answer.and_then(|answer| Verdict::of(&answer).ok_or(Fault::Busy)) {
                Ok(verdict) => (claim.verdict, claim.due, claim.ticks) = (Some(verdict), Some(now), 0),
                Err(fault) => claim.on_fault(fault, now),
            }
        }
        while claim.due.take_if(|due| *due <= now).is_some() {
            match (claim.verdict, claim.inquiry.map(|path| driver.health(path))) {
                (Some(_), _) | (None, Some(Health::Idle | Health::Busy)) => {
                    (claim.ticks, claim.due) = (claim.ticks + 1, Some(now + TICK))
                }
                (None, None) => self.ask(driver, peer, claim),
                (None, Some(health)) => {
                    self.end_inquiry(driver, claim);
                    claim.on_fault(
                        if health == Health::Connecting { Fault::Unreachable } else { Fault::Busy },
                        now,
                    );
                }
            }
        }
    }

    fn ask(&mut self, driver: &mut impl Driver, peer: SocketAddr, claim: &mut Claim) {
        let path = self.new_path();
        match driver.open(path, Route::Inquiry(peer), |_| claim.question.clone()) {
            Ok(()) => {
                self.claims.inquiries.insert(path, peer);
                (claim.inquiry, claim.due) = (Some(path), Some(driver.now() + PATIENCE));
            }
            Err(fault) => {
                self.release_path(path);
                claim.on_fault(fault, driver.now());
            }
        }
    }

    /// Returns what is left to settle.
    fn settle_held<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        claim: &mut Claim,
        (path, origin, admission): (PathId, Origin, Box<Admission>),
        at_once: bool,
    ) -> Option<Subject> {
        let (hello, peer) = (&admission.hello, admission.hello.identity.address);
        let (token, has_foreign) = (hello.terms.link.token, self.has_foreign_link(engine, peer));
        let links = engine.peers().links(peer).iter().filter_map(|&id| self.table.get(id));
        let rivals: Vec<&Link> = links.filter(|link| link.is_displaced_by(hello)).collect();
        let is_free = rivals.is_empty() && !has_foreign;
        let is_taken = has_foreign || rivals.iter().any(|link| matches!(link.state, State::Open));
        let is_known = self.by_name.contains_key(&(token, false));

        let may_send = is_known || claim.verdict == Some(Verdict::Confirmed);
        let may_send = may_send || (claim.verdict == Some(Verdict::Vacant) && is_free);
        let is_overdue = claim.verdict.is_none() && (at_once || driver.now() - claim.came >= PATIENCE);
        if may_send || (is_overdue && is_free) || (!has_foreign && driver.has_hung_up(path)) {
            self.admit(engine, driver, path, origin, admission);
            let id = *self.by_name.get(&(token, false)).filter(|_| !may_send)?;
            self.with(driver, id).0.window = 0;
            return self.settle_muted(engine, driver, claim, id);
        }
        let is_false = match claim.verdict {
            Some(Verdict::Denied) => claim.ticks > DENIED_TICKS,
            _ => claim.ticks > RIVAL_TICKS && is_taken,
        };
        if is_false {
            log::warn!("{} was dialled in the name of {peer}", self.common.config.me.address);
            self.refuse(driver, path, origin, Refusal::Claim);
            return None;
        } else if claim.verdict != Some(Verdict::Denied) && claim.ticks == 1 {
            self.holds_address(engine, driver, peer);
        }
        Some(Subject::Held(path, origin, admission))
    }

    fn settle_muted<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        claim: &mut Claim,
        id: LinkId,
    ) -> Option<Subject> {
        self.table.get(id)?;
        if claim.verdict.is_none() && claim.ticks > 0 {
            self.time_silence(driver, claim, id);
        }
        let (link, mut cx) = self.with(driver, id);
        match claim.verdict {
            None if claim.silences < SILENCES_MAX => return Some(Subject::Muted(id)),
            Some(Verdict::Confirmed | Verdict::Vacant) => link.window = cx.common.config.sizes.window,
            Some(Verdict::Denied) | None => {
                if link.paths.first().is_some_and(|path| !cx.driver.has_hung_up(path.id)) {
                    let (me, level) = (cx.common.config.me.address, cx.common.alarm_level(cx.driver.now()));
                    log::log!(level, "{me} dropped a link from {}: {}", link.peer, Refusal::Claim);
                }
                link.end(&mut cx, Reason::Vanished);
                self.conclude_ended(engine, driver);
            }
        }
        None
    }

    /// The holder has not answered. Each time that the dialer shows that it runs, both are asked again.
    fn time_silence(&mut self, driver: &mut impl Driver, claim: &mut Claim, id: LinkId) {
        let (link, mut cx) = self.with(driver, id);
        let has_answered = std::mem::take(&mut link.has_acknowledged);
        if has_answered || claim.silences == 0 {
            // A request to send again is always acknowledged, and no path has the number 0.
            link.dropped.get_or_insert(0);
            link.acknowledge(&mut cx);
            claim.silences += 1;
        }
        if has_answered {
            self.end_inquiry(driver, claim);
            (claim.ticks, claim.due) = (0, Some(driver.now()));
        }
    }

    /// The engine has closed, and has no more messages that a false claim could take. What else it owes must not wait.
    pub fn stop_muting(&mut self, driver: &mut impl Driver) {
        let subjects = self.claims.by_address.values().flatten().filter_map(|claim| claim.subject.as_ref());
        let muted =
            subjects.filter_map(|it| if let Subject::Muted(id) = it { self.table.get(*id) } else { None });
        for id in muted.map(|link| link.id).collect::<Vec<_>>() {
            let (link, cx) = self.with(driver, id);
            link.window = cx.common.config.sizes.window;
        }
    }

    /// Whether the peer of a link still seems to hold this address. It is sent something, so that a link whose peer has
    /// gone unnoticed soon ends.
    pub fn holds_address<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        peer: SocketAddr,
    ) -> bool {
        let ours = engine.peers().links(peer).iter().copied().filter(|&id| self.table.get(id).is_some());
        ours.collect::<Vec<_>>().into_iter().fold(false, |holds, id| {
            let (link, mut cx) = self.with(driver, id);
            let is_open = matches!(link.state, State::Open) && !cx.driver.has_hung_up(link.paths[0].id);
            if is_open && link.kind != Kind::Plain {
                link.acknowledge(&mut cx);
            }
            holds || is_open
        })
    }
}
