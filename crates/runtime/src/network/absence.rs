//! Noticing that a program has stopped calling: a peer's, which is then woken, or our own.

use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Reporter};
use ripstop_os::poller::Poller;
use ripstop_os::process::peer::thread_id;

use super::Network;
use super::sockets::Interval;
use crate::pace;
use crate::watchdog::Activity;

/// How often a polling endpoint tells its watchdog so, and looks for peers that keep it waiting.
const REVIEW: Duration = Duration::from_micros(100);
/// The second of those is rarer by this much for each local peer, which is many times what it costs.
const REVIEW_PER_PEER: Duration = Duration::from_nanos(500);
/// A thread that has polled in vain for this long is waiting, rather than looking in between its own work.
const IDLE_ENOUGH: u32 = 256;

impl Network {
    pub(crate) fn poller(&self) -> &Poller {
        &self.paths.poller
    }

    /// A call is leaving something for later.
    #[inline]
    pub(crate) fn left_work(&mut self) {
        if let Some(attendance) = &mut self.paths.attendance {
            attendance.left_work();
        }
    }

    #[cold]
    pub(crate) fn posted_long_transfer(&mut self) {
        if let Some(attendance) = &mut self.paths.attendance {
            attendance.posted_long_transfer();
            self.paths.schedule.review_next_poll();
        }
    }

    pub(crate) fn review_next_poll(&mut self) {
        self.paths.schedule.review_next_poll();
    }

    /// The program will sleep on the poller, and so needs no other thread to.
    pub(crate) fn leave_to_sleeper(&mut self) {
        if let Some(attendance) = &mut self.paths.attendance {
            attendance.fall_asleep(&self.paths.poller);
        }
    }

    /// After each look at sockets.
    #[inline]
    pub(super) fn review_absence<R: Reporter>(&mut self, engine: &Engine<R>) {
        let (paths, now) = (&mut self.paths, Instant::now());
        if paths.schedule.review_due.is_some_and(|due| now < due) {
            return;
        }
        let last_due = paths.schedule.review_due.replace(now + REVIEW);
        if let Some(attendance) = &mut paths.attendance {
            let expects_packets =
                paths.remotes.count > 0 && (paths.remotes.warmth > 0 || pace::idleness() > IDLE_ENOUGH);
            let has_work = engine.has_open_transmits() || !engine.backlog().is_empty();
            let crowded_thread =
                (paths.locals.len() + paths.remotes.count > 0 && pace::is_crowded(now)).then(thread_id);
            let activity = Activity { has_work, expects_packets, crowded_thread };
            attendance.polled(&paths.poller, now, activity);
            // On a shared core polls come so seldom that the watchdog's timer would run out between two reviews.
            if crowded_thread.is_none() || !attendance.is_timing() {
                paths.schedule.interval = Interval::default();
            } else if let Some(due) = last_due {
                paths.schedule.interval.scale(now - due + REVIEW, 2 * REVIEW);
            }
        }
        if engine.may_await_peers() && paths.schedule.nudge_due.is_none_or(|due| now >= due) {
            paths.schedule.nudge_due = Some(now + REVIEW.max(REVIEW_PER_PEER * paths.locals.len() as u32));
            paths.locals.awaited(engine).for_each(|path| path.wake_if_stuck());
        }
    }

    /// Before this end stops polling: wakes the local peers that it waits for, and returns whether there are any.
    pub(super) fn wake_awaited_peers<R: Reporter>(&mut self, engine: &Engine<R>) -> bool {
        engine.may_await_peers()
            && self.paths.locals.awaited(engine).map(|path| path.wake_if_behind()).count() > 0
    }

    /// As [`Network::fall_asleep`], for the standby thread. Unless we wait for a local peer, rings stay as they are, so
    /// that a message which can wait costs its sender no system call.
    pub(crate) fn await_events<R: Reporter>(&mut self, engine: &Engine<R>) -> bool {
        self.paths.remotes.warmth = 0;
        let rings_are_quiet = !self.wake_awaited_peers(engine) || self.paths.arm_rings(engine.backlog());
        self.arm_sockets() && rings_are_quiet
    }
}
