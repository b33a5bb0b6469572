//! For how long nothing has moved on an endpoint, and what its program does meanwhile. Housekeeping notes it.

use ripstop_engine::{Selector, Sequence};
use ripstop_os::sys::user_time;
use rustix::thread::{Pid, gettid};

/// How often a program is sampled once nothing moves, and how long its last peek counts as under way.
const PERIOD: u64 = 500_000_000;
/// A program that runs for this many microseconds for each poll is not merely waiting, even in a slow MPI.
const WORK_PER_POLL: u64 = 5;
/// It is judged over at least this many.
const EVIDENCE: u64 = 10_000;

pub(super) struct Stillness {
    /// The posts, the arrivals and the payload bytes, and when they were first seen so.
    moved: ((Sequence, u64), u64),
    /// The last peek that found nothing, and when that was noted.
    peek: Option<(Selector, u64)>,
    /// How many the program has made.
    pub polls: u64,
    sample: Option<Sample>,
    is_working: bool,
}

#[derive(Clone, Copy)]
struct Sample {
    tick: u64,
    thread: Pid,
    user_time: u64,
    polls: u64,
}

impl Stillness {
    pub(super) fn new(tick: u64) -> Self {
        Stillness { moved: (Default::default(), tick), peek: None, polls: 0, sample: None, is_working: false }
    }

    pub(super) fn mark(&mut self, tick: u64, counts: (Sequence, u64)) {
        if counts != self.moved.0 {
            (self.moved, self.sample, self.is_working) = ((counts, tick), None, false);
        }
    }

    /// On the program's own thread.
    pub(super) fn note_poll(&mut self, tick: u64, peek: Option<Selector>) {
        self.peek = peek.map(|selector| (selector, tick)).or(self.peek);
        if tick - self.sample.map_or(self.moved.1, |sample| sample.tick) < PERIOD {
            return;
        }
        let now = Sample { tick, thread: gettid(), user_time: user_time(), polls: self.polls };
        let then = self.sample.filter(|then| then.thread == now.thread).unwrap_or(now);
        let ran = now.user_time.saturating_sub(then.user_time);
        if ran >= EVIDENCE {
            self.is_working = ran > WORK_PER_POLL * (now.polls - then.polls);
        }
        self.sample = Some(if ran >= EVIDENCE { now } else { Sample { tick, ..then } });
    }

    pub(super) fn is_on_another_thread(&self) -> bool {
        self.sample.is_some_and(|sample| sample.thread != rustix::process::getpid())
    }

    pub(super) fn since(&self) -> u64 {
        self.moved.1
    }

    pub(super) fn is_working(&self) -> bool {
        self.is_working
    }

    /// What the program was still peeking for when it last polled.
    pub(super) fn peek(&self, polled: u64) -> Option<Selector> {
        self.peek.filter(|&(_, tick)| polled.saturating_sub(tick) < PERIOD).map(|(selector, _)| selector)
    }
}
