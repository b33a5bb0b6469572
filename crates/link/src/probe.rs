//! Finding out why dials go unanswered, by a dial to a port that nothing listens on.
//!
//! | The peer's host | Means |
//! |---|---|
//! | Refuses the probe at once | It drops dials to the peer's port: the listen queue is full, or a firewall guards it |
//! | Refuses it late | It is slow, and dials need longer |
//! | Says nothing | It is slower still, cut off, or behind a firewall that drops everything. Or our own host is slow |

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use ripstop_engine::LinkId;

use crate::config::TICK;
use crate::context::Context;
use crate::driver::{Driver, Fault, PathId, Route};
use crate::link::{Link, State};
use crate::routes::Address;

/// An unanswered probe is then begun afresh, since the kernel's own retries grow far apart.
const PROBE_MAX: Duration = Duration::from_secs(30);
/// A firewall that drops only the peer's port looks like a full queue, and must not be waited for for ever.
const BUSY_MAX: Duration = Duration::from_secs(3600);
/// After a reset, a peer that is known to be out of our reach would have dialled us by then, had it lived.
const DIAL_BACK_MAX: Duration = Duration::from_secs(3);
/// A host that has just sent a reset, and then answers nothing for this long, is taken to be behind a firewall.
const LAG_MAX: Duration = Duration::from_secs(30);

/// What a link has learned since it last had a path.
pub(crate) struct Probing {
    began: Instant,
    /// To the peer's host, and to ours.
    theirs: Probe,
    ours: Probe,
    /// How long the peer's host took to refuse one, the last time that it did.
    lag: Option<Duration>,
    /// For how long no dial has been taken, and for how much of that they were plainly being turned away. The peer's
    /// own dial is heard only while our program polls, so no look adds more than a tick.
    unanswered: Duration,
    barred: Duration,
    looked: Instant,
}

/// While one is under way: its path, and when it began.
#[derive(Default)]
struct Probe(Option<(PathId, Instant)>);

impl Probe {
    /// Does nothing while the last has still time to be answered.
    fn start(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        (link, to): (LinkId, SocketAddr),
        now: Instant,
    ) -> Result<(), Fault> {
        if self.0.is_some() && !self.is_older_than(PROBE_MAX.min(cx.common.config.timeout / 2), now) {
            return Ok(());
        }
        self.stop(cx);
        let path = cx.common.owners.insert(Some(link));
        let opened = cx.driver.open(path, Route::Probe(to), |_| Vec::new());
        match opened {
            Ok(()) => self.0 = Some((path, now)),
            Err(_) => _ = cx.common.owners.remove(path),
        }
        opened
    }

    fn is_older_than(&self, age: Duration, now: Instant) -> bool {
        self.0.is_some_and(|(_, began)| now - began >= age)
    }

    /// Once it has ended: how, and when it began.
    fn hear(&mut self, cx: &mut Context<'_, impl Driver>) -> Option<(Fault, Instant)> {
        let (path, began) = self.0?;
        let fault = cx.driver.greeting(path).err()?;
        self.stop(cx);
        Some((fault, began))
    }

    fn stop(&mut self, cx: &mut Context<'_, impl Driver>) {
        self.0.take().into_iter().for_each(|(path, _)| _ = cx.abort(path));
    }
}

impl Probing {
    fn new(now: Instant) -> Box<Self> {
        let (theirs, ours, lag, unanswered, barred) = Default::default();
        Box::new(Probing { began: now, theirs, ours, lag, unanswered, barred, looked: now })
    }
}

impl Link {
    /// How long the peer's host has been seen to take over an answer.
    pub(crate) fn lag(&self) -> Duration {
        self.probing.as_ref().and_then(|probing| probing.lag).unwrap_or_default()
    }

    pub(crate) fn probe(&mut self, cx: &mut Context<'_, impl Driver>, now: Instant) {
        let probing = self.probing.get_or_insert_with(|| Probing::new(now));
        if let Err(fault) = probing.theirs.start(cx, (self.id, self.peer.socket), now) {
            self.on_probe(cx, fault, now);
        }
    }

    pub(crate) fn is_probe(&self, path: PathId) -> bool {
        let mut probes = self.probing.iter().flat_map(|probing| [probing.theirs.0, probing.ours.0]).flatten();
        probes.any(|(probe, _)| probe == path)
    }

    pub(crate) fn hear_probes(&mut self, cx: &mut Context<'_, impl Driver>) {
        let Some(probing) = &mut self.probing else { return };
        probing.ours.hear(cx);
        if let Some((fault, began)) = probing.theirs.hear(cx) {
            self.on_probe(cx, fault, began);
        }
    }

    fn on_probe(&mut self, cx: &mut Context<'_, impl Driver>, fault: Fault, began: Instant) {
        let (Some(probing), Fault::Refused) = (&mut self.probing, fault) else { return };
        let now = cx.driver.now();
        probing.lag = Some(PROBE_MAX.min(now - began));
        let may_be_busy = (self.dialled || self.reached) && now - probing.began < BUSY_MAX;
        self.state.silence().filter(|_| may_be_busy).into_iter().for_each(|silence| silence.since = now);
    }

    pub(crate) fn stop_probing(&mut self, cx: &mut Context<'_, impl Driver>) {
        if let Some(mut probing) = self.probing.take() {
            probing.theirs.stop(cx);
            probing.ours.stop(cx);
        }
    }

    /// Whether a reset may have been the peer's death, with a firewall to keep us from finding out.
    pub(crate) fn may_be_dead(&self) -> bool {
        matches!(self.state, State::Resuming { was_reset: true, .. }) && !self.reached
    }

    /// For each look at a link that [may be dead](Link::may_be_dead): whether it is now taken to be.
    pub(crate) fn is_undiallable(&mut self, cx: &mut Context<'_, impl Driver>, now: Instant) -> bool {
        let probing = self.probing.get_or_insert_with(|| Probing::new(now));
        let step = TICK.min(now - std::mem::replace(&mut probing.looked, now));
        let is_rejected = |address: &Address| address.rejections > 0;
        if !self.addresses.iter().all(|address| is_rejected(address) || address.attempt.is_some()) {
            return false;
        }
        // A silence says nothing of the peer while our own kernel is slow to pass packets.
        let is_our_fault = probing.ours.is_older_than(TICK, now);
        probing.unanswered = if is_our_fault { Duration::ZERO } else { probing.unanswered + step };
        let is_mute = probing.lag.is_none() && probing.unanswered >= LAG_MAX;
        if is_mute || is_our_fault {
            let ip: IpAddr = if self.peer.socket.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            };
            // A failure at once is no sign of slowness.
            let _ = probing.ours.start(cx, (self.id, (ip, 0).into()), now);
        }
        let is_prompt = probing.lag.is_some() && !probing.theirs.is_older_than(TICK, now);
        let is_barred = self.is_firewalled || is_prompt || is_mute || self.addresses.iter().all(is_rejected);
        probing.barred = if is_barred { probing.barred + step } else { Duration::ZERO };
        probing.barred >= DIAL_BACK_MAX
    }
}
