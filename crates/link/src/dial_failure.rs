//! What a dial's fault or refusal means for its link: another try, another network, or the end.

use std::time::Duration;

use crate::backoff::{REDIAL, backoff};
use crate::config::{RETRY, Role, TICK};
use crate::context::Context;
use crate::driver::{Driver, Fault};
use crate::foreign::Handover;
use crate::handshake::{Introduction, Refusal};
use crate::link::{Link, Reason, State};
use crate::routes::REJOIN_AFTER;

/// A dial that fails sooner was turned away, by a firewall or for want of a route. A later failure is a silence.
const REJECTION_MAX: Duration = Duration::from_millis(500);
/// One rejection may be the end of a silence that another dial began.
const REJECTIONS_MAX: u32 = 2;
/// Programs that are not ripstop often answer a hello with a reset.
const RESETS_MAX: u32 = 6;
/// Descriptors that a stopped process has not taken count against our limit for as long as it likes. So when no
/// local link at all has been made for this long, a local peer gets TCP.
const LOCAL_PATIENCE: Duration = Duration::from_secs(3);

impl Link {
    pub(crate) fn retry_later(&mut self, cx: &mut Context<'_, impl Driver>, network: usize) {
        let (address, now) = (&mut self.addresses[network], cx.driver.now());
        address.failures += 1;
        address.next =
            now + if matches!(self.state, State::Open) { REJOIN_AFTER } else { backoff(address.failures) };
    }

    pub(crate) fn fail_dial(&mut self, cx: &mut Context<'_, impl Driver>, reason: Reason) {
        let (exposed, failures) = match &self.state {
            State::Dialling(dial) => (dial.exposed.is_some(), dial.failures),
            _ => (false, 0),
        };
        cx.common.backoffs.note(self.peer.socket, failures.saturating_add(1), cx.driver.now());
        let is_certain = !exposed || reason.ending() == ripstop_engine::Ending::Lost;
        self.end(cx, if is_certain { reason } else { Reason::Vanished });
    }

    /// The first dial has had no answer for the whole timeout.
    pub(crate) fn give_up_dial(&mut self, cx: &mut Context<'_, impl Driver>, fault: Fault) {
        if self.addresses[0].attempt.is_some() {
            self.abandon(cx, 0, false);
        }
        self.fail_dial(cx, Reason::Failed(fault));
    }

    pub(crate) fn on_fault(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        network: usize,
        fault: Fault,
        waited: Duration,
    ) {
        let now = cx.driver.now();
        self.retry_later(cx, network);
        let address = &mut self.addresses[network];
        let rejected = fault != Fault::Reset && fault != Fault::Shortage && waited < REJECTION_MAX;
        address.rejections = if rejected { address.rejections + 1 } else { 0 };
        if matches!(fault, Fault::Shortage | Fault::Busy) {
            address.next = address.next.max(now + RETRY);
        }
        // A reset is a sign of life, but a stranger that has taken the address might give them for ever.
        if let Some(silence) =
            self.state.silence().filter(|_| fault == Fault::Reset && address.failures < 8 * RESETS_MAX)
        {
            silence.since = now;
        }
        let is_gone = address.trusted && matches!(fault, Fault::Refused | Fault::HungUp);
        match &mut self.state {
            State::Dialling(dial) if dial.local => {
                let patient = now - dial.started.max(cx.common.last_local) < LOCAL_PATIENCE;
                dial.local =
                    matches!(fault, Fault::Shortage | Fault::Busy) && (patient || !cx.common.config.remote);
                if !dial.local {
                    (address.next, address.failures, address.rejections) = (now, 0, 0);
                }
                if !dial.local && fault == Fault::Shortage {
                    let (me, peer) = (cx.common.config.me.address, self.peer);
                    log::log!(cx.common.alarm_level(now), "{me} uses TCP for its local peer {peer}: {fault}");
                }
                if !dial.local || fault == Fault::Busy {
                    dial.silence.since = now;
                }
            }
            State::Dialling(dial)
                if dial.may_be_foreign && network == 0 && matches!(fault, Fault::Reset | Fault::HungUp) =>
            {
                self.end(cx, Reason::Foreign)
            }
            State::Dialling(dial)
                if is_gone
                    && fault == Fault::Refused
                    && dial.exposed.is_none()
                    && now - dial.started
                        < cx.common.backoffs.patience(dial.failures).min(cx.common.config.timeout) =>
            {
                // Whoever takes the address may be on this host.
                (dial.local, dial.silence.since) = (network == 0 && cx.common.config.local, now);
                (address.next, address.rejections) = (now + REDIAL, 0);
            }
            State::Dialling(dial) => {
                dial.resets += u32::from(fault == Fault::Reset && network == 0);
                // A second hello would be a second request to the passive endpoint's program.
                let resets_max = if cx.common.config.role == Role::Connected { 1 } else { RESETS_MAX };
                if is_gone || dial.resets >= resets_max {
                    let reason =
                        if fault == Fault::Reset && dial.exposed.is_none() { Fault::HungUp } else { fault };
                    self.give_up_dial(cx, reason);
                } else if self.addresses.iter().all(|address| address.rejections >= REJECTIONS_MAX) {
                    self.give_up_dial(cx, Fault::Unreachable);
                } else if network == 0 && fault == Fault::Unreachable {
                    self.addresses[1..].iter_mut().filter(|it| it.failures == 0).for_each(|it| it.next = now);
                }
            }
            State::Resuming { .. } if is_gone => self.end(cx, Reason::Vanished),
            State::Resuming { was_reset, .. } if fault == Fault::Reset => {
                *was_reset = false;
                if cx.common.sharing.dials
                    && self.peer.context == 0
                    && network == 0
                    && self.name_secret.is_none()
                {
                    cx.common.sharing.hand_over(Handover::Doubt(self.peer.socket));
                }
            }
            _ => {}
        }
        if !matches!(self.state, State::Open | State::Ended(_)) {
            self.look_at(cx, now + TICK);
        }
    }

    pub(crate) fn on_refusal(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        network: usize,
        refusal: Refusal,
        theirs: Option<Introduction>,
    ) {
        let now = cx.driver.now();
        self.retry_later(cx, network);
        let address = &mut self.addresses[network];
        let is_the_peer = theirs.as_ref().is_some_and(|it| it.identity.incarnation == self.incarnation);
        let has_its_name = theirs.as_ref().is_some_and(|it| it.identity.address == self.peer.socket);
        match (&mut self.state, refusal) {
            (state, Refusal::Expired) => state.silence().into_iter().for_each(|silence| silence.since = now),
            (State::Dialling(dial), Refusal::Path | Refusal::Stranger) if dial.local => {
                (dial.local, address.next) = (false, now)
            }
            (State::Dialling(_), _) if !address.trusted && !has_its_name => {
                address.rejections = REJECTIONS_MAX
            }
            (State::Dialling(_), _) => {
                let note = theirs.and_then(|it| it.terms.note).unwrap_or_default();
                let reason = if refusal == Refusal::Rejected {
                    Reason::Rejected(note)
                } else {
                    Reason::Refused(refusal)
                };
                if self.addresses[0].attempt.is_some() {
                    self.abandon(cx, 0, false);
                }
                self.fail_dial(cx, reason);
            }
            (State::Open | State::Resuming { .. }, Refusal::Unknown) if is_the_peer => {
                self.end(cx, Reason::Forgotten)
            }
            (State::Resuming { .. }, _) if address.trusted && !is_the_peer => self.end(cx, Reason::Vanished),
            _ => {}
        }
    }
}
