//! Serving an endpoint whose program is away.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::Reporter;

use crate::Endpoint;
use crate::watchdog::{Alarms, Attendance, Watchdog};

/// How long the thread waits for more from a peer that it is exchanging frames with: about what a wake-up costs.
const SPIN: Duration = Duration::from_micros(50);
/// After this long, other endpoints get a turn.
const TURN: Duration = Duration::from_micros(500);

impl<R: Reporter> Endpoint<R> {
    /// From now on `alarms` tells, by this `number`, when the endpoint has work that its program is not doing.
    pub fn watch_over(&mut self, alarms: &Alarms, number: u64) -> io::Result<Arc<Watchdog>> {
        let attendance = Attendance::new(alarms, number, self.network.poller())?;
        Ok(self.network.paths.attendance.insert(attendance).watchdog())
    }

    /// Answers an alarm: makes progress until there is no more to make, or the program `wants_in`.
    pub fn serve(&mut self, wants_in: impl Fn() -> bool) {
        // These polls are not the program's, and must not count as such.
        let Some(mut attendance) = self.network.paths.attendance.take() else { return };
        self.network.paths.history.is_standby = true;
        let start = Instant::now();
        let (mut is_exchanging, mut last_moved) = (false, start);
        loop {
            self.network.hurry();
            let arrived = self.network.poll(&mut self.engine);
            let (wrote, now) = (self.transmit(), Instant::now());
            is_exchanging |= wrote;
            if arrived || wrote {
                self.after_moving(None);
                last_moved = now;
            } else if (!is_exchanging || now - last_moved > SPIN) && self.network.await_events(&self.engine) {
                break attendance.listen(self.network.poller());
            }
            if wants_in() || now - start > TURN {
                break attendance.interrupted(wants_in());
            }
        }
        if is_exchanging {
            attendance.served(last_moved);
        }
        (self.network.paths.attendance, self.network.paths.history.is_standby) = (Some(attendance), false);
    }
}
