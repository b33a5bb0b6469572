//! Serving an endpoint whose program is away.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::Reporter;
use ripstop_os::process::scheduling::time_if_runnable;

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
        self.without_program(|this, attendance| {
            attendance.into_iter().for_each(|attendance| this.take_turn(attendance, &wants_in))
        });
    }

    /// [`Endpoint::progress_fully`], for another thread of the library's.
    pub fn progress_for_program(&mut self) -> bool {
        let moved = self.without_program(|this, _| this.progress_fully());
        if moved {
            // Its polls may have left paths unwatched.
            self.network.left_work();
        }
        moved
    }

    /// Runs `work`, whose polls must not count as the program's.
    fn without_program<T>(&mut self, work: impl FnOnce(&mut Self, Option<&mut Attendance>) -> T) -> T {
        let mut attendance = self.network.paths.attendance.take();
        self.network.paths.history.is_standby = true;
        let outcome = work(self, attendance.as_mut());
        (self.network.paths.attendance, self.network.paths.history.is_standby) = (attendance, false);
        self.network.review_next_poll();
        outcome
    }

    fn take_turn(&mut self, attendance: &mut Attendance, wants_in: impl Fn() -> bool) {
        let start = Instant::now();
        if attendance.postpones(start, time_if_runnable) {
            return;
        }
        let mut is_exchanging = false;
        let mut last_moved = start;
        loop {
            self.network.hurry();
            let arrived = self.network.poll(&mut self.engine);
            // With no credit and no answers a flood waits, short of any limit. What it has sent is still taken,
            // since its sender may be closing.
            let is_withholding = self.engine.is_ahead_of_program();
            if is_withholding {
                self.network.paths.recall_offers();
                self.network.review_streams(&mut self.engine);
            }
            let wrote = !is_withholding && self.transmit();
            let now = Instant::now();
            if wrote {
                is_exchanging = true;
                attendance.served(now);
            }
            if arrived || wrote {
                self.after_moving(None);
                last_moved = now;
            } else if (!is_exchanging || now - last_moved > SPIN) && self.network.await_events(&self.engine) {
                return attendance.listen(self.network.poller());
            }
            if wants_in() || now - start > TURN {
                return attendance.interrupted(wants_in());
            }
        }
    }
}
