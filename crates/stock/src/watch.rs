//! Looking at a connection from time to time: for a silent host, a dial that is due, and an end that reading cannot see.

use std::time::Instant;

use ripstop_engine::{LinkId, Reporter};
use ripstop_link::{Driver, Fault, Health, Reason, TICK};

use crate::connections::{Connections, Context, State};
use crate::driver::Sockets;

impl Connections {
    pub(crate) fn look_at(&mut self, driver: &mut impl Driver, id: LinkId, time: Instant) {
        let due = &mut self.table.get_mut(&id).expect("a live link").due;
        if due.is_none() {
            self.timed.push(id);
        }
        driver.wake_at(*due.insert(due.map_or(time, |due| due.min(time))));
    }

    /// Something is about to be in flight, or the connection is not being read.
    pub(crate) fn watch(&mut self, driver: &mut impl Driver, id: LinkId) {
        if self.table[&id].due.is_none() {
            let now = driver.now();
            self.open(id).into_iter().for_each(|open| open.heard = now);
            self.look_at(driver, id, now + TICK);
        }
    }

    /// Does all that waited for a time.
    pub fn on_timer<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>) {
        let now = cx.driver.now();
        self.expire_probes(cx, now);
        for id in std::mem::take(&mut self.timed) {
            match self.table.get_mut(&id).and_then(|connection| connection.due.take()) {
                Some(due) if due > now => self.look_at(cx.driver, id, due),
                Some(_) => self.look(cx, id, now),
                None => {}
            }
        }
    }

    fn look<R: Reporter>(&mut self, cx: &mut Context<'_, R, impl Sockets>, id: LinkId, now: Instant) {
        let connection = self.table.get_mut(&id).expect("a live link");
        let Some(path) = connection.path() else { return self.attempt(cx, id) };
        let (health, timeout) = (cx.driver.health(path), cx.links.config().timeout);
        match (&mut connection.state, health) {
            // The peer's program has yet to look, and keepalive watches its host.
            (State::Dialling(dial), Health::Idle) if !dial.was_rejected() => dial.since = now,
            (State::Dialling(dial), Health::Connecting | Health::Silent(_))
                if now - dial.since >= timeout =>
            {
                return self.end(cx, id, Reason::Failed(Fault::Unreachable));
            }
            (State::Dialling(_), _) => {}
            // What such a peer has sent stays for its receives, unless something of ours waits for that peer.
            (State::Open(open), _)
                if open.is_stuck(now) && cx.engine.has_transmits(id) && cx.driver.has_hung_up(path) =>
            {
                return self.end(cx, id, Reason::Vanished);
            }
            (State::Open(open), Health::Silent(quiet)) => {
                open.heard = now.checked_sub(quiet).map_or(open.heard, |heard| heard.max(open.heard));
                if now - open.heard >= timeout {
                    return self.end(cx, id, Reason::Silent);
                }
            }
            (State::Open(open), Health::Idle) if open.paused_since.is_none() => {
                open.has_reported = false;
                return open.translator.trim();
            }
            (State::Open(open), _) => open.heard = now,
        }
        self.look_at(cx.driver, id, now + TICK);
    }
}
