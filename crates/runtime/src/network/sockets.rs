//! Looking at sockets and the timer, which costs a system call and so is rationed.

use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Reporter};
use ripstop_link::{Driver, PathId};
use ripstop_os::poller::coarse_tick;

use super::Network;
use super::remote::Remotes;
use crate::pace;

/// With no TCP traffic, sockets are looked at once in this many polls, and whenever the coarse clock
/// has ticked, for programs that poll rarely.
const POLLS_PER_LOOK: u32 = 8192;
const POLLS_PER_LOOK_MIN: u32 = 64;
/// A thread that has been idle this long can spare the time to look at quiet TCP paths at every turn,
/// and for new peers on one in this many.
const IDLE_ENOUGH: u32 = 1024;
const POLLS_PER_IDLE_LOOK: u32 = 256;
/// While shared memory has work, busy TCP paths get one poll in this many. A program that polls briskly
/// has the clock read as often.
const TURN: u32 = 8;
/// While one path is read directly, other sockets get one poll in this many.
const POLLS_PER_OTHERS: u32 = 8;
/// An empty poll takes about as long as copying this much.
const BYTES_PER_POLL: usize = 128;
const BYTES_PER_REVIEW: u64 = 128 << 10;

/// Peers that are held back for this long are stalled, which is logged.
const STALL: Duration = Duration::from_secs(1);

/// What a descriptor in the poller is.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Timer,
    Carrier,
    /// Any of them.
    Listeners,
    Path(usize),
}

impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        match token {
            Token::Timer => 0,
            Token::Carrier => 1,
            Token::Listeners => 2,
            Token::Path(index) => 3 + index as u64,
        }
    }
}

impl From<u64> for Token {
    fn from(number: u64) -> Token {
        match number {
            0 => Token::Timer,
            1 => Token::Carrier,
            2 => Token::Listeners,
            _ => Token::Path(number as usize - 3),
        }
    }
}

/// How many polls pass between two looks.
#[derive(Clone, Copy)]
pub(super) struct Interval(u32);

impl Default for Interval {
    fn default() -> Self {
        Interval(POLLS_PER_LOOK)
    }
}

impl Interval {
    /// Changes the count so that polls at the rate of the last interval, which `took` this long, fill the time `wanted`.
    pub(super) fn scale(&mut self, took: Duration, wanted: Duration) {
        self.0 = ((self.0 as f32 * wanted.div_duration_f32(took)) as u32)
            .clamp(POLLS_PER_LOOK_MIN, POLLS_PER_LOOK);
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Since the poller was last asked.
    polls: u32,
    pub interval: Interval,
    tick: u64,
    /// The clock had not ticked when it was last read.
    brisk: bool,
    /// When the timer goes off.
    pub alarm: Option<Instant>,
    /// When to look whether peers are still held back.
    stall_due: Option<Instant>,
    /// When the watchdog is next told of a poll, and when absent peers are next looked for.
    pub review_due: Option<Instant>,
    pub nudge_due: Option<Instant>,
    /// How much TCP had carried at the last of those.
    reviewed_bytes: u64,
    /// Kept to spare an allocation.
    pub events: Vec<u64>,
}

impl Schedule {
    /// Makes the next poll ask the poller.
    pub(super) fn hurry(&mut self) {
        self.polls = POLLS_PER_LOOK;
    }

    #[inline(always)]
    pub(super) fn is_hurried(&self) -> bool {
        self.polls >= self.interval.0
    }

    /// Hurries the next poll, and has it tell the watchdog.
    pub(super) fn review_next_poll(&mut self) {
        self.hurry();
        self.review_due = None;
    }

    /// Counts a copy as the polls that would take as long, so that a stream does not seem to be an absence.
    pub(super) fn copied(&mut self, bytes: usize) {
        self.polls = POLLS_PER_LOOK.min(self.polls + (bytes / BYTES_PER_POLL) as u32);
    }

    #[inline(always)]
    pub(super) fn is_due(&mut self, found_local: bool, remotes: &Remotes) -> bool {
        self.polls += 1;
        if self.is_hurried() {
            return true;
        }
        let turn = self.polls.is_multiple_of(TURN);
        if remotes.warmth > 0 {
            return turn || !found_local;
        }
        if !turn && self.brisk {
            return false;
        }
        self.brisk = coarse_tick() == self.tick;
        let worth_a_look = !found_local && (remotes.count > 0 || self.polls >= POLLS_PER_IDLE_LOOK);
        !self.brisk || (worth_a_look && pace::idleness() > IDLE_ENOUGH)
    }
}

impl Network {
    #[inline(always)]
    pub(super) fn poll_sockets<R: Reporter>(&mut self, engine: &mut Engine<R>, found_local: bool) -> bool {
        pace::spend(pace::SYSTEM_CALL);
        let paths = &mut self.paths;
        paths.remotes.warmth = paths.remotes.warmth.saturating_sub(1);
        if paths.remotes.warmth == 0 {
            paths.watch_hot_path();
        }
        let tick = coarse_tick();
        let same_tick = std::mem::replace(&mut paths.schedule.tick, tick) == tick;
        if !same_tick {
            paths.note_poll(engine);
            paths.review_local();
        }
        let may_skip_poller = same_tick && paths.schedule.polls < POLLS_PER_OTHERS && !found_local;
        let (found, has_asked) = match paths.remotes.hot.direct() {
            Some(id) if may_skip_poller && self.stock.has_path(id) => {
                (self.on_stock_socket(engine, id), false)
            }
            Some(id) if may_skip_poller => (self.links.poll(engine, paths, id), false),
            _ => (self.ask_poller(engine), true),
        };
        let is_holding = self.links.is_holding();
        if is_holding {
            self.links.release_held(engine, &mut self.paths);
            self.paths.remotes.keep_warm();
        }
        let found = self.advance_streams(engine) || found;
        // The engine's answers can share a packet with the links' own.
        if engine.backlog().is_empty() {
            self.flush();
        }
        // It reads the clock, which a poll that has only read the hot path does without, unless much has moved.
        let (tally, schedule) = (&self.paths.summary.tcp, &mut self.paths.schedule);
        let moved = tally.sent.get() + tally.received.get();
        if has_asked || moved - schedule.reviewed_bytes > BYTES_PER_REVIEW {
            schedule.reviewed_bytes = moved;
            self.review_absence(engine);
        }
        found || is_holding
    }

    fn ask_poller<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let polls = std::mem::take(&mut self.paths.schedule.polls);
        // Only a count that was raised to hurry this look passes the limit.
        self.paths.history.count_polls(if polls > POLLS_PER_LOOK { 1 } else { polls });
        let mut events = std::mem::take(&mut self.paths.schedule.events);
        self.paths.poller.ready(&mut events);
        for &event in &events {
            match event.into() {
                Token::Timer => self.tend(engine),
                Token::Carrier => self.paths.packets.devices.iter_mut().for_each(|device| device.on_ready()),
                Token::Listeners => self.accept(engine),
                Token::Path(index) => {
                    self.paths.table.id_at(index).into_iter().for_each(|id| _ = self.on_socket(engine, id))
                }
            }
        }
        // A vendor's descriptor may stay readable with nothing to read, and its news has been polled for anyway.
        let mut found = events.iter().any(|&event| event != u64::from(Token::Carrier));
        self.paths.schedule.events = events;
        if found {
            // One event is often the first of several: the rest of a handshake, or of a long list.
            self.paths.schedule.polls = if self.paths.remotes.warmth > 0 { 0 } else { POLLS_PER_LOOK };
        }
        if let Some(id) = self.paths.remotes.hot.unwatched() {
            found |= self.on_socket(engine, id);
        }
        if self.links.has_failures() {
            self.accept(engine);
            self.links.report_failures(engine, &mut self.paths);
            found = true;
        }
        if self.stock.has_work(&self.links) {
            self.work_for_stock(engine);
            found = true;
        }
        found
    }

    fn on_socket<R: Reporter>(&mut self, engine: &mut Engine<R>, id: PathId) -> bool {
        self.paths.resume(id);
        match self.stock.has_path(id) {
            true => self.on_stock_socket(engine, id),
            false => self.links.on_ready(engine, &mut self.paths, id),
        }
    }

    /// The engine is holding a peer back.
    #[cold]
    pub(super) fn watch_for_stall(&mut self) {
        let due = *self.paths.schedule.stall_due.get_or_insert_with(|| Instant::now() + STALL);
        self.paths.wake_at(due);
    }

    /// Everything that waits for a time. Each part sets the timer again if it still does.
    fn tend<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        let (paths, now) = (&mut self.paths, Instant::now());
        paths.schedule.alarm = None;
        paths.timer.set(None);
        paths.take_second_looks(now);
        paths.probe_again();
        for id in std::mem::take(&mut paths.paused) {
            paths.watch(id);
        }
        if paths.schedule.stall_due.take_if(|due| *due <= now).is_some() {
            engine.log_holding_back();
        }
        paths.schedule.stall_due.into_iter().for_each(|due| paths.wake_at(due));
        self.resume_listeners();
        self.links.on_timer(engine, &mut self.paths);
        self.time_stock(engine);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_keep_their_period_when_polls_slow_down_and_speed_up() {
        let (mut schedule, wanted) = (Schedule::default(), Duration::from_micros(200));
        let mut polls_per_look = |poll: Duration| {
            schedule.interval.scale(poll * schedule.interval.0, wanted);
            schedule.polls = 0;
            while !schedule.is_hurried() {
                schedule.polls += 1;
            }
            schedule.polls
        };
        assert!((199..=200).contains(&polls_per_look(Duration::from_micros(1))));
        assert_eq!(polls_per_look(Duration::from_millis(1)), POLLS_PER_LOOK_MIN);
        assert_eq!(polls_per_look(Duration::from_nanos(10)), POLLS_PER_LOOK);
    }
}
