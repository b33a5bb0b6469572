//! Looking at a link from time to time: for silent paths, overdue dials and its deadline.

use std::time::{Duration, Instant};

use crate::config::{LONG_SILENCE, TICK};
use crate::context::Context;
use crate::driver::{Driver, Fault, Health};
use crate::handshake::Refusal;
use crate::link::{Kind, Link, Reason, State};
use crate::routes::Address;

/// With another network to turn to, a path is given up after this much silence. TCP has tried thrice by then.
const SHORT_SILENCE: Duration = Duration::from_secs(2);
/// How often a link looks at a dial that only waits for the peer's program.
const SLOW_TICK: Duration = Duration::from_secs(4);
/// A look that is this late means that our program was away. It is also the time that the link then gets.
const AWAY: Duration = Duration::from_secs(2);
/// For how many looks a held dial waits to be asked about. Time alone would count our program's absences.
const UNASKED_LOOKS: u32 = 10;

impl Link {
    pub(crate) fn look(&mut self, cx: &mut Context<'_, impl Driver>, due: Instant, now: Instant) {
        // While our program was away, the peer's host was not even asked where no dial was under way.
        let unasked = || self.addresses.iter().filter(|address| address.attempt.is_none());
        let might_have_answered =
            unasked().count() == self.addresses.len() || unasked().any(|address| address.rejections == 0);
        if let Some(silence) = self.state.silence()
            && now - due > AWAY
            && might_have_answered
        {
            silence.since = now.min(silence.since + (now - due));
        }
        self.check_paths(cx, now);
        self.hear_probes(cx);
        self.review_attempts(cx, now);
        self.check_held(cx, now);
        match self.state {
            State::Dialling(_) | State::Resuming { .. } => self.check_silence(cx, now - due > AWAY, now),
            State::Draining { deadline } if deadline <= now => self.end(cx, Reason::Vanished),
            State::Draining { deadline } => self.look_at(cx, deadline),
            State::Open | State::Ended(_) => {}
        }
        self.dial_where_due(cx);
    }

    fn check_paths(&mut self, cx: &mut Context<'_, impl Driver>, now: Instant) {
        let patience = if self.addresses.len() > 1 { SHORT_SILENCE } else { LONG_SILENCE };
        let patience = patience.min(cx.common.config.timeout / 2);
        self.must_acknowledge |= self.kind != Kind::Plain && self.inbound.unacknowledged() > 0;
        self.busy = self.must_acknowledge && !self.paths.is_empty();
        for path in &mut self.paths {
            let health = cx.driver.health(path.id);
            let Health::Silent(quiet) = health else {
                (path.heard, path.silent) = (now, false);
                self.busy |= health == Health::Busy;
                continue;
            };
            // A path that was idle has been quiet for a long time without being silent.
            path.heard = now.checked_sub(quiet).map_or(path.heard, |heard| heard.max(path.heard));
            (path.silent, self.busy) = (now - path.heard >= patience, true);
        }
        match self.busy {
            true => self.look_at(cx, now + TICK),
            false => self.outbound.trim(),
        }
        let answers = self.paths.iter().any(|path| !path.silent);
        match self.state {
            State::Open if !answers => {
                let since = self.paths.iter().map(|path| path.heard).max().unwrap_or(now);
                // If our program was away, the other networks were not asked meanwhile.
                let unasked = now.checked_sub(patience + AWAY).filter(|_| self.addresses.len() > 1);
                let since = unasked.map_or(since, |unasked| since.max(unasked));
                self.start_resuming(cx, since, (self.paths[0].network, true), false);
            }
            State::Resuming { silence, .. } if answers => {
                self.note_resumed(cx, silence, self.paths[0].network)
            }
            _ => {}
        }
    }

    /// An inquiry that has reached our address, and that we never see, has gone to some other program.
    fn check_held(&mut self, cx: &mut Context<'_, impl Driver>, now: Instant) {
        if !matches!(&self.state, State::Dialling(dial) if !dial.is_confirmed) {
            return;
        }
        let mut held =
            self.addresses.iter_mut().filter_map(|address| address.attempt.as_mut()?.held.as_mut());
        let Some((since, looks)) = held.next() else { return };
        *looks += 1;
        match *looks > UNASKED_LOOKS && now - *since > UNASKED_LOOKS * TICK {
            true => self.fail_dial(cx, Reason::Refused(Refusal::Claim)),
            false => self.look_at(cx, now + TICK),
        }
    }

    fn check_silence(&mut self, cx: &mut Context<'_, impl Driver>, was_away: bool, now: Instant) {
        let (timeout, answered) = (cx.common.config.timeout, self.addresses.iter().any(Address::is_answered));
        let may_be_dead = self.may_be_dead();
        if may_be_dead && self.is_undiallable(cx, now) {
            return self.end(cx, Reason::Undiallable);
        }
        let first = self.addresses[0].attempt.as_ref();
        let is_ignored = first.is_some_and(|attempt| now - attempt.started >= TICK);
        let (silence, local, may_probe) = match &mut self.state {
            State::Dialling(dial) => (&mut dial.silence, dial.local, !dial.local),
            State::Resuming { silence, .. } => (silence, false, is_ignored),
            _ => return,
        };
        if answered {
            silence.since = now;
            return self.look_at(cx, now + SLOW_TICK.min(timeout / 2));
        }
        let quiet = now - silence.since;
        if quiet >= timeout && was_away && !silence.extended {
            (silence.since, silence.extended) = (now - timeout.saturating_sub(AWAY), true);
        } else if quiet >= timeout {
            return match self.is_established() {
                true => self.end(cx, Reason::Silent),
                false => self.give_up_dial(cx, if local { Fault::Shortage } else { Fault::Unreachable }),
            };
        }
        if quiet >= LONG_SILENCE && !local && !std::mem::replace(&mut silence.logged, true) {
            let (me, peer) = (cx.common.config.me.address, self.peer);
            log::log!(
                cx.common.alarm_level(now),
                "{me} has heard nothing from {peer} for {quiet:.0?}, and waits up to {timeout:?} (RIPSTOP_PEER_TIMEOUT)"
            );
        }
        // Between a silence being logged and the timeout, so that a busy peer still gets its line.
        let is_time = quiet >= (2 * LONG_SILENCE).min(timeout / 3);
        if may_probe && (is_time || may_be_dead) {
            self.probe(cx, now);
        }
        self.look_at(cx, now + TICK);
    }
}
