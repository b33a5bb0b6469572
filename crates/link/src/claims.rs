//! Checking the address that a stranger gives as its own, by asking whoever holds it.
//!
//! A public endpoint takes anybody's dial, and its program's messages for an address would then go to the dialer. So the
//! dial is held, unread, while an inquiry goes to that address. A stranger sends no frame before its welcome, so
//! holding or refusing its dial loses nothing.
//!
//! | The holder | The dial |
//! |---|---|
//! | Confirms it | Is welcomed |
//! | Denies it | Is refused |
//! | Does not exist, is behind a firewall, or could take no message of ours | Is welcomed once the address has no other link |
//! | Makes no progress | Waits, and is told why. A dialer that runs and is never asked gives up by itself |

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, PeerAddress, Reporter};

use crate::backoff::backoff;
use crate::config::{RETRY, TICK};
use crate::context::Context;
use crate::driver::{Driver, Fault, Health, Origin, PathId, Route};
use crate::handshake::{Admission, Introduction, Refusal, inquiry, is_foreign};
use crate::link::{Kind, Link, State};
use crate::links::Links;

/// How long the holder's host has to take an inquiry.
const PATIENCE: Duration = Duration::from_millis(250);
/// An inquiry that is cut off this often has met a program that is not ripstop.
const FAILURES_MAX: u32 = 12;
/// For how many ticks a link must go on working to show that its peer still holds the address.
const RIVAL_TICKS: u32 = 30;
/// Each takes two descriptors.
const CLAIMS_MAX: usize = 256;

#[derive(Default)]
pub(crate) struct Claims {
    /// By the path that is held.
    held: BTreeMap<PathId, Claim>,
    /// The held path that each inquiry is about.
    inquiries: BTreeMap<PathId, PathId>,
}

struct Claim {
    origin: Origin,
    admission: Box<Admission>,
    came: Instant,
    inquiry: Option<PathId>,
    failures: u32,
    /// The dialer has been told that the holder has the inquiry.
    is_told: bool,
    verdict: Option<Verdict>,
    /// The links that keep it from a vacant address have been sent something.
    has_tried_rivals: bool,
    /// When it is next looked at, and how often it has been since its verdict.
    due: Instant,
    ticks: u32,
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
        self.held.is_empty()
    }

    pub(crate) fn has(&self, address: PeerAddress) -> bool {
        self.held.values().any(|claim| claim.address() == address)
    }

    /// The oldest of the host that has the most, so that a flood costs only its own dials.
    fn least_deserving(&self) -> Option<(PathId, Instant)> {
        let mut shares = BTreeMap::new();
        self.held.values().for_each(|claim| *shares.entry(claim.origin).or_insert(0) += 1);
        let key = |claim: &Claim| (std::cmp::Reverse(shares[&claim.origin]), claim.came);
        self.held.iter().min_by_key(|(_, claim)| key(claim)).map(|(&path, claim)| (path, claim.came))
    }
}

impl Claim {
    fn address(&self) -> PeerAddress {
        self.admission.hello.identity.as_peer()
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
        if self.claims.held.len() >= CLAIMS_MAX {
            self.expire_claim(driver, Duration::ZERO);
        }
        driver.set_aside(path);
        let (now, (inquiry, failures, is_told, verdict, has_tried_rivals, ticks)) =
            (driver.now(), Default::default());
        let claim = Claim {
            origin,
            admission,
            came: now,
            inquiry,
            failures,
            is_told,
            verdict,
            has_tried_rivals,
            due: now,
            ticks,
        };
        self.claims.held.insert(path, claim);
        self.settle_claim(engine, driver, path);
    }

    /// Tells one dial that has been held this long to come again, so that its descriptors can serve another.
    pub(crate) fn expire_claim(&mut self, driver: &mut impl Driver, age: Duration) {
        if let Some((path, _)) = self.claims.least_deserving().filter(|&(_, came)| driver.now() - came >= age)
        {
            let mut claim = self.claims.held.remove(&path).expect("it has just been found");
            self.end_inquiry(driver, &mut claim);
            self.refuse(driver, path, claim.origin, Refusal::Expired);
        }
    }

    /// Returns whether the path is an inquiry's.
    pub(crate) fn hear_inquiry<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        path: PathId,
    ) -> bool {
        let Some(&held) = self.claims.inquiries.get(&path) else { return false };
        self.settle_claim(engine, driver, held);
        true
    }

    /// Whether we have dialled the link that an inquiry names, and to the one who asks.
    pub(crate) fn confirms(&mut self, driver: &mut impl Driver, question: &Introduction) -> bool {
        let Some(&id) = self.by_name.get(&(question.terms.link.token, true)) else { return false };
        let (link, _) = self.with(driver, id);
        let is_ours = question.terms.to
            == Some(SocketAddr::new(link.peer.socket.ip(), link.peer.socket.port()))
            && (!link.is_established() || link.incarnation == question.identity.incarnation);
        if let State::Dialling(dial) = &mut link.state {
            dial.is_confirmed |= is_ours;
        }
        is_ours
    }

    pub(crate) fn tend_claims<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver) {
        for path in self.claims.held.keys().copied().collect::<Vec<_>>() {
            self.settle_claim(engine, driver, path);
        }
    }

    /// Takes a claim as far as it can go.
    fn settle_claim<R: Reporter>(&mut self, engine: &mut Engine<R>, driver: &mut impl Driver, path: PathId) {
        let Some(mut claim) = self.claims.held.remove(&path) else { return };
        let is_due = claim.due <= driver.now();
        self.inquire(driver, path, &mut claim);
        let (hello, peer) = (&claim.admission.hello, claim.address());
        let has_foreign = self.has_foreign_link(engine, peer);
        let links = engine.peers().links(peer).iter().filter_map(|&id| self.table.get(id));
        let rivals: Vec<&Link> = links.filter(|link| link.is_displaced_by(hello)).collect();
        let is_free = rivals.is_empty() && !has_foreign;
        let is_taken = has_foreign || rivals.iter().any(|link| matches!(link.state, State::Open));
        // Its dial on another network has been welcomed meanwhile.
        let is_known = self.by_name.contains_key(&(hello.terms.link.token, false));

        let verdict = match claim.verdict {
            _ if is_known => Some(Verdict::Confirmed),
            Some(Verdict::Vacant) if is_free => Some(Verdict::Confirmed),
            Some(Verdict::Vacant) => (is_taken && claim.ticks > RIVAL_TICKS).then_some(Verdict::Denied),
            verdict => verdict,
        };
        let has_left = (is_due || verdict.is_some()) && driver.has_hung_up(path);
        if verdict.is_none() && !has_left {
            if claim.verdict.is_some() && !std::mem::replace(&mut claim.has_tried_rivals, true) {
                self.holds_address(engine, driver, peer);
            }
            driver.wake_at(claim.due);
            self.claims.held.insert(path, claim);
            return;
        }
        self.end_inquiry(driver, &mut claim);
        if has_left {
            Context { common: &mut self.common, driver }.abort(path);
        } else if verdict == Some(Verdict::Confirmed) {
            let name = (claim.admission.hello.terms.link.token, false);
            self.admit(engine, driver, path, claim.origin, claim.admission);
            if let Some(link) = self.by_name.get(&name).and_then(|&id| self.table.get_mut(id)) {
                link.reached |= claim.verdict == Some(Verdict::Confirmed);
            }
        } else {
            log::warn!("{} was dialled in the name of {peer}", self.common.config.me.address);
            self.refuse(driver, path, claim.origin, Refusal::Claim);
        }
    }

    fn end_inquiry(&mut self, driver: &mut impl Driver, claim: &mut Claim) {
        if let Some(path) = claim.inquiry.take() {
            self.claims.inquiries.remove(&path);
            Context { common: &mut self.common, driver }.abort(path);
        }
    }

    /// Reads the answer, or does what has fallen due without one.
    fn inquire(&mut self, driver: &mut impl Driver, held: PathId, claim: &mut Claim) {
        let now = driver.now();
        if let Some(answer) = claim.inquiry.and_then(|path| driver.greeting(path).transpose()) {
            match answer.and_then(|answer| Verdict::of(&answer).ok_or(Fault::Busy)) {
                Ok(verdict) => (claim.verdict, claim.due) = (Some(verdict), now),
                Err(fault) => self.fail_inquiry(driver, claim, fault),
            }
            self.end_inquiry(driver, claim);
        }
        while claim.due <= now {
            claim.due = now + TICK;
            match (claim.verdict, claim.inquiry.map(|path| driver.health(path))) {
                (Some(_), _) => claim.ticks += 1,
                (None, None) => self.ask(driver, held, claim),
                (None, Some(Health::Idle)) if !std::mem::replace(&mut claim.is_told, true) => {
                    driver.greet(held, &inquiry::notice(self.common.config.me))
                }
                (None, Some(Health::Idle | Health::Busy)) => {}
                (None, Some(Health::Connecting)) => self.fail_inquiry(driver, claim, Fault::Unreachable),
                (None, Some(Health::Silent(_))) => self.fail_inquiry(driver, claim, Fault::Busy),
            }
        }
    }

    fn ask(&mut self, driver: &mut impl Driver, held: PathId, claim: &mut Claim) {
        let (path, me) = (self.new_path(), self.common.config.me);
        let question = |_| inquiry::ask(me, &claim.admission.hello);
        match driver.open(path, Route::Inquiry(claim.address().socket), question) {
            Ok(()) => {
                self.claims.inquiries.insert(path, held);
                (claim.inquiry, claim.due) = (Some(path), driver.now() + PATIENCE);
            }
            Err(fault) => {
                self.release_path(path);
                self.fail_inquiry(driver, claim, fault);
            }
        }
    }

    fn fail_inquiry(&mut self, driver: &mut impl Driver, claim: &mut Claim, fault: Fault) {
        self.end_inquiry(driver, claim);
        claim.failures += 1;
        claim.verdict = match fault {
            Fault::Refused | Fault::Unreachable => Some(Verdict::Vacant),
            _ if claim.failures < FAILURES_MAX => None,
            // Stock libfabric keeps hanging up, and holds its address against others if we would talk to it.
            Fault::Reset | Fault::HungUp if self.common.sharing.dials => Some(Verdict::Denied),
            _ => Some(Verdict::Vacant),
        };
        let pause = if claim.verdict.is_some() { Duration::ZERO } else { RETRY.max(backoff(claim.failures)) };
        claim.due = driver.now() + pause;
    }

    /// Whether the peer of a link still seems to hold this address. It is sent something, so that a link whose peer has
    /// gone unnoticed soon ends.
    pub fn holds_address<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        driver: &mut impl Driver,
        peer: impl Into<PeerAddress>,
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
