//! Looking at sockets and the timer, which costs a system call and so is rationed.

use std::time::{Duration, Instant};

use ripstop_engine::{Engine, LinkId, Reporter};
use ripstop_os::poller::coarse_tick;
use slotmap::{Key, KeyData};

use super::accept::{Listener, PendingId};
use super::remote::Remotes;
use super::{Link, Network, Path};
use crate::pace;

/// With no TCP traffic, sockets are looked at once in this many polls, and whenever the coarse clock
/// has ticked, for programs that poll rarely.
const POLLS_PER_LOOK: u32 = 8192;
/// A thread that has been idle this long can spare the time to look at quiet TCP links at every turn,
/// and for new peers on one in this many.
const IDLE_ENOUGH: u32 = 1024;
const POLLS_PER_IDLE_LOOK: u32 = 256;
/// While shared memory has work, busy TCP links get one poll in this many. A program that polls briskly
/// has the clock read as often.
const TURN: u32 = 8;
/// While one link is read directly, other sockets get one poll in this many.
const POLLS_PER_OTHERS: u32 = 8;

/// Peers that are held back for this long are stalled, which is logged.
const STALL: Duration = Duration::from_secs(1);

/// What a descriptor in the poller is.
#[derive(Clone, Copy)]
pub(super) enum Token {
    Timer,
    Carrier,
    Listener(Listener),
    Link(usize),
    PendingAccept(PendingId),
}

// A slot map's key always has a version in its upper half.
impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        match token {
            Token::Timer => 0,
            Token::Listener(Listener::Shm) => 1,
            Token::Listener(Listener::Tcp) => 2,
            Token::Carrier => 3,
            Token::Link(index) => 4 + index as u64,
            Token::PendingAccept(pending) => pending.data().as_ffi(),
        }
    }
}

impl From<u64> for Token {
    fn from(number: u64) -> Token {
        match number {
            0 => Token::Timer,
            1 => Token::Listener(Listener::Shm),
            2 => Token::Listener(Listener::Tcp),
            3 => Token::Carrier,
            4..=0xffff_ffff => Token::Link(number as usize - 4),
            _ => Token::PendingAccept(KeyData::from_ffi(number).into()),
        }
    }
}

#[derive(Default)]
pub(super) struct Schedule {
    /// Since the poller was last asked.
    polls: u32,
    tick: u64,
    /// The clock had not ticked when it was last read.
    brisk: bool,
    /// When to look whether peers are still held back.
    stall_due: Option<Instant>,
    /// Kept to spare an allocation.
    pub events: Vec<u64>,
}

impl Schedule {
    /// Makes the next poll ask the poller.
    pub(super) fn hurry(&mut self) {
        self.polls = POLLS_PER_LOOK;
    }

    #[inline(always)]
    pub(super) fn is_due(&mut self, found_local: bool, remotes: &Remotes) -> bool {
        self.polls += 1;
        if self.polls >= POLLS_PER_LOOK {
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
    #[inline(never)]
    pub(super) fn poll_sockets<R: Reporter>(&mut self, engine: &mut Engine<R>, found_local: bool) -> bool {
        pace::spend(pace::SYSTEM_CALL);
        self.remotes.warmth = self.remotes.warmth.saturating_sub(1);
        if self.remotes.warmth == 0 {
            self.watch_hot_path();
        }
        let tick = coarse_tick();
        if std::mem::replace(&mut self.schedule.tick, tick) != tick {
            self.history.note_poll(engine.sequence());
            self.review_local();
        } else if let Some(id) = self.remotes.hot.direct()
            && self.schedule.polls < POLLS_PER_OTHERS
            && !found_local
        {
            return self.read_remote(engine, id);
        }
        self.schedule.polls = 0;

        let mut events = std::mem::take(&mut self.schedule.events);
        self.poller.ready(&mut events);
        for &event in &events {
            match event.into() {
                Token::Timer => self.tend(engine),
                Token::Carrier => self.packets.device.iter_mut().for_each(|device| device.on_ready()),
                Token::Listener(kind) => self.accept_from(engine, kind),
                Token::PendingAccept(pending) => self.hear_dialer(engine, pending),
                Token::Link(index) => {
                    if let Some(&mut Link { id, .. }) = self.links.at(index) {
                        self.on_socket(engine, id);
                    }
                }
            }
        }
        // A vendor's descriptor may stay readable with nothing to read, and its news has been polled for anyway.
        let mut found = events.iter().any(|&event| event != u64::from(Token::Carrier));
        self.schedule.events = events;
        if found {
            // One event is often the first of several: the rest of a handshake, or of a long list.
            self.schedule.polls = if self.remotes.warmth > 0 { 0 } else { POLLS_PER_LOOK };
        }
        if let Some(id) = self.remotes.hot.unwatched().filter(|&id| self.links.get(id).is_some()) {
            self.resume(id);
            found |= self.read_remote(engine, id);
        }
        let failed = self.report_failed_dials(engine);
        self.flush();
        found || failed
    }

    pub(super) fn on_socket<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) {
        self.resume(id);
        match self.links.live(id) {
            Link { dial: Some(_), .. } => self.hear_acceptor(engine, id),
            Link { path: Path::Shm(_), .. } => self.on_local_socket(engine, id),
            _ => drop(self.read_remote(engine, id)),
        }
    }

    /// Has [`Network::tend`] run no later than `time`.
    pub(super) fn wake_at(&mut self, time: Instant) {
        if self.alarm.is_none_or(|alarm| time < alarm) {
            self.alarm = Some(time);
            self.timer.set(Some(time.saturating_duration_since(Instant::now())));
        }
    }

    /// The engine is holding a peer back.
    #[cold]
    pub(super) fn watch_for_stall(&mut self) {
        let due = *self.schedule.stall_due.get_or_insert_with(|| Instant::now() + STALL);
        self.wake_at(due);
    }

    /// Everything that waits for a time. Each part sets the timer again if it still does.
    fn tend<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        self.alarm = None;
        self.timer.set(None);
        let now = Instant::now();
        self.take_second_looks(now);
        self.await_readers();
        self.probe_again();
        self.tend_dials(engine, now);
        self.tend_acceptor(engine, now);
        self.check_health(engine, now);
        if self.schedule.stall_due.take_if(|due| *due <= now).is_some() {
            engine.log_holding_back();
        }
        self.schedule.stall_due.into_iter().for_each(|due| self.wake_at(due));
    }
}
