//! Measuring a path's speed, so that each piece of a transfer can go where it will arrive first.

use std::time::{Duration, Instant};

/// Older measurements count half after this much busy time.
const MEMORY: Duration = Duration::from_millis(400);
/// Less busy time than this says more about a network's bursts than about its speed.
const EVIDENCE_MIN: Duration = Duration::from_millis(2);
/// With less than this left, a path may be waiting for a delayed acknowledgement rather than sending.
const BUSY_MIN: u64 = 16 << 10;
/// A path that has been passed over for this long is tried again, since it may have been slow only for a while.
const PASSED_OVER_MAX: u32 = 1024;

#[derive(Default)]
pub(crate) struct Gauge {
    /// The time of the last look, and what the path has had to send since.
    last: Option<Instant>,
    backlog: u64,
    /// What it has sent while it was busy, and in how long.
    bytes: u64,
    time: Duration,
    /// In pieces.
    passed_over: u32,
}

impl Gauge {
    pub(crate) fn measure(&mut self, now: Instant, backlog: u64) {
        let elapsed = self.last.replace(now).map_or(Duration::ZERO, |last| now - last);
        let sent = std::mem::replace(&mut self.backlog, backlog).saturating_sub(backlog);
        // A path that ran dry was at least as fast as it seemed.
        let faster = || self.speed().is_some_and(|speed| sent as f64 > speed * elapsed.as_secs_f64());
        if backlog >= BUSY_MIN || faster() {
            (self.bytes, self.time) = (self.bytes + sent, self.time + elapsed);
        }
        while self.time > MEMORY {
            (self.bytes, self.time) = (self.bytes / 2, self.time / 2);
        }
    }

    pub(crate) fn is_new(&self) -> bool {
        self.last.is_none()
    }

    /// In bytes a second.
    pub(crate) fn speed(&self) -> Option<f64> {
        (self.time >= EVIDENCE_MIN).then(|| (self.bytes + 1) as f64 / self.time.as_secs_f64())
    }

    /// The seconds until `len` more bytes would have been sent. `guess` is for a path whose speed is not known.
    pub(crate) fn finish(&self, len: usize, guess: f64) -> f64 {
        (self.backlog + len as u64) as f64 / self.speed().unwrap_or(guess)
    }

    /// After a piece has been given out, of which this path got `len` bytes.
    pub(crate) fn given(&mut self, len: usize) {
        self.backlog += len as u64;
        self.passed_over = if len > 0 { 0 } else { self.passed_over + 1 };
        if self.passed_over == PASSED_OVER_MAX {
            *self = Gauge::default();
        }
    }
}
