//! When an endpoint needs the standby thread, because its program has stopped calling.
//!
//! The thread listens to the endpoint's poller, which costs nothing while all is quiet. Work that no event would remind
//! it of starts a timer, which the program's polls keep putting off. So does traffic on sockets, and the thread then
//! stops listening, or every packet would wake it. The same goes for a program whose peers have woken it in vain.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ripstop_os::poller::{Interest, Poller, Timer};
use ripstop_os::process::{lock, with_stack};

/// How far ahead the timer is set. With a wake-up, a peer then waits for less than a millisecond.
const SHORT_DELAY: Duration = Duration::from_micros(800);
/// Putting off so near a timer reprograms the hardware, which in a virtual machine takes 3% of the time. A program
/// that has kept that up for `STEADY`, and has not needed the thread for `MEMORY`, gets this delay instead.
const LONG_DELAY: Duration = Duration::from_millis(4);
const STEADY: Duration = Duration::from_millis(4);
const MEMORY: Duration = Duration::from_secs(1);
/// The least delay: long enough for a program that is about to leave to have left.
const SOON: Duration = Duration::from_micros(20);
/// The timer runs on for this long after it was last needed, since each change costs system calls.
const HOLD: Duration = Duration::from_millis(10);
/// A program that is away for this long after posting a long transfer means to overlap it.
const OVERLAP_MIN: Duration = Duration::from_micros(100);
/// A program that shares its core has left if it runs for this long without a poll. The thread first checks that after `SECOND_VISIT`.
const AWAY_MIN: Duration = Duration::from_micros(75);
const SECOND_VISIT: Duration = Duration::from_micros(150);
/// For this long after it has come to a program that only waited for a core, the thread does not listen.
const DEAFNESS: Duration = Duration::from_millis(100);

/// What the standby thread sleeps on.
#[derive(Clone)]
pub struct Alarms(Arc<Poller>);

/// Why the thread woke.
#[derive(Clone, Copy)]
pub struct Alarm(u64);

impl Alarms {
    /// With no endpoint yet.
    pub fn new() -> io::Result<Self> {
        Ok(Alarms(Arc::new(Poller::new()?)))
    }

    /// Sleeps until there are any. `tokens` only spares an allocation.
    pub fn wait<'a>(&self, tokens: &'a mut Vec<u64>) -> impl Iterator<Item = Alarm> + 'a {
        self.0.sleep(None);
        self.0.ready(tokens);
        tokens.iter().copied().map(Alarm)
    }
}

impl Alarm {
    /// As given to [`Endpoint::watch_over`](crate::Endpoint::watch_over).
    pub fn endpoint(self) -> u64 {
        self.0 / 2
    }

    fn is_timer(self) -> bool {
        self.0 % 2 == 1
    }
}

/// The part that the thread uses without the endpoint's lock.
pub struct Watchdog {
    alarms: Alarms,
    endpoint: u64,
    timer: Timer,
    state: Mutex<State>,
}

struct State {
    /// The next event of the endpoint's poller wakes the thread, once.
    is_listening: bool,
    /// When the timer does.
    expiry: Option<Instant>,
    /// The program sleeps on the endpoint itself.
    is_asleep: bool,
    /// How long the thread waits when it next finds the program inside a call.
    backoff: Duration,
}

impl Watchdog {
    /// Returns whether the thread must now [serve](crate::Endpoint::serve) the endpoint or [`Watchdog::retry`].
    /// It need not if the program has polled since the alarm.
    pub fn acknowledge(&self, alarm: Alarm) -> bool {
        let state = &mut *lock(&self.state);
        let holds = if alarm.is_timer() {
            state
                .expiry
                .take_if(|expiry| *expiry <= Instant::now())
                .inspect(|_| self.timer.set(None))
                .is_some()
        } else {
            std::mem::take(&mut state.is_listening)
        };
        holds && !state.is_asleep
    }

    /// The program is inside a call, so the thread comes back unless that puts the timer off.
    pub fn retry(&self) {
        let state = &mut *lock(&self.state);
        if !state.is_asleep && state.expiry.is_none() {
            self.start_timer(state, Instant::now(), state.backoff);
            state.backoff = LONG_DELAY.min(2 * state.backoff);
        }
    }

    /// The thread will not answer any more, although an endpoint that has failed may keep its timer.
    pub fn retire(&self) {
        self.alarms.0.forget(&self.timer);
    }

    fn start_timer(&self, state: &mut State, now: Instant, delay: Duration) {
        self.timer.set(Some(delay));
        state.expiry = Some(now + delay);
    }

    /// Returns whether it listens, for which the kernel may have no memory.
    fn set_listening(&self, state: &mut State, poller: &Poller, wanted: bool) -> bool {
        match (state.is_listening, wanted) {
            (false, true) => {
                state.is_listening =
                    self.alarms.0.watch(poller, 2 * self.endpoint, Interest::ReadOnce).is_ok()
            }
            (true, false) => {
                self.alarms.0.forget(poller);
                state.is_listening = false;
            }
            _ => {}
        }
        state.is_listening
    }

    /// Has the timer go off within `delay`, and not in the first third of it.
    fn put_off(&self, state: &mut State, now: Instant, delay: Duration) {
        if !state.expiry.is_some_and(|expiry| (now + delay / 3..=now + delay).contains(&expiry)) {
            self.start_timer(state, now, delay);
        }
        (state.is_asleep, state.backoff) = (false, delay);
    }

    /// Leaves the endpoint to its poller's events. Returns `false` if the timer has to do instead.
    fn listen(&self, poller: &Poller) -> bool {
        let state = &mut *lock(&self.state);
        (state.is_asleep, state.backoff) = (false, SHORT_DELAY / 4);
        let listens = self.set_listening(state, poller, true);
        if !listens {
            self.put_off(state, Instant::now(), SHORT_DELAY);
        } else if state.expiry.take().is_some() {
            self.timer.set(None);
        }
        listens
    }
}

/// What a polling program has under way.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    /// Work that no event may remind us of.
    pub has_work: bool,
    /// Traffic that would wake a thread which listened.
    pub expects_packets: bool,
    /// Its thread, if that shares its core. Peers then often wait for it although it has not left.
    pub crowded_thread: Option<u32>,
}

/// The part that is under the endpoint's lock.
pub(crate) struct Attendance {
    watchdog: Arc<Watchdog>,
    /// Since when the thread has been sure to come unless the program puts it off.
    timing_since: Option<Instant>,
    /// A call has left work since the last poll.
    has_left_work: bool,
    /// Until when the timer runs for the sake of work that was left.
    timed_until: Instant,
    /// Until when it runs because the thread does not listen.
    deaf_until: Instant,
    /// Until when the timer's delay stays short.
    wary_until: Instant,
    /// When a long transfer was posted, if no poll has followed.
    long_post: Option<Instant>,
    /// The program went away after the last one.
    overlaps: bool,
    /// As of the last poll.
    crowded_thread: Option<u32>,
    /// When the standby thread first came since then, and how long that one had run.
    first_visit: Option<(Instant, Duration)>,
}

impl Attendance {
    pub(crate) fn new(alarms: &Alarms, endpoint: u64, poller: &Poller) -> io::Result<Self> {
        let state = State { is_listening: false, expiry: None, is_asleep: false, backoff: SHORT_DELAY };
        let (timer, state) = (Timer::new()?, Mutex::new(state));
        alarms.0.watch(&timer, 2 * endpoint + 1, Interest::Read)?;
        let now = Instant::now();
        let mut attendance = Attendance {
            watchdog: Arc::new(Watchdog { alarms: alarms.clone(), endpoint, timer, state }),
            timing_since: None,
            has_left_work: false,
            timed_until: now,
            deaf_until: now,
            wary_until: now,
            long_post: None,
            overlaps: false,
            crowded_thread: None,
            first_visit: None,
        };
        attendance.listen(poller);
        Ok(attendance)
    }

    pub(crate) fn watchdog(&self) -> Arc<Watchdog> {
        self.watchdog.clone()
    }

    pub(crate) fn is_timing(&self) -> bool {
        self.timing_since.is_some()
    }

    /// A call is leaving work that no event may remind us of.
    #[inline]
    pub(crate) fn left_work(&mut self) {
        self.has_left_work = true;
        if self.timing_since.is_none() {
            std::hint::cold_path();
            with_stack(|| self.call_after(SHORT_DELAY));
        }
    }

    /// The next poll must be reported.
    pub(crate) fn posted_long_transfer(&mut self) {
        self.long_post = Some(Instant::now());
        if self.overlaps {
            with_stack(|| self.call_after(SOON));
        }
    }

    fn call_after(&mut self, delay: Duration) {
        let now = Instant::now();
        self.timing_since = Some(now);
        self.watchdog.put_off(&mut lock(&self.watchdog.state), now, delay);
    }

    /// The program is inside a poll. One that may take long says so first, or it would seem to have been away meanwhile.
    #[inline]
    pub(crate) fn returned(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(posted) = self.long_post.take() {
            self.overlaps = now() - posted > OVERLAP_MIN;
        }
    }

    /// The program is polling.
    pub(crate) fn polled(&mut self, poller: &Poller, now: Instant, activity: Activity) {
        self.crowded_thread = activity.crowded_thread;
        if self.first_visit.take().is_some() {
            self.deaf_until = now + DEAFNESS;
        }
        self.returned(|| now);
        if activity.expects_packets {
            self.deaf_until = self.deaf_until.max(now + HOLD);
        }
        if std::mem::take(&mut self.has_left_work) || activity.has_work {
            self.timed_until = now + HOLD;
        }
        if now >= self.timed_until.max(self.deaf_until) {
            return self.listen(poller);
        }
        let is_steady = now - *self.timing_since.get_or_insert(now) > STEADY && now >= self.wary_until;
        let state = &mut *lock(&self.watchdog.state);
        self.watchdog.set_listening(state, poller, now >= self.deaf_until);
        self.watchdog.put_off(state, now, if is_steady { LONG_DELAY } else { SHORT_DELAY });
    }

    /// The program is about to sleep on the poller, whose events must then wake it alone. Its next poll must be
    /// reported.
    pub(crate) fn fall_asleep(&mut self, poller: &Poller) {
        // Listening between two sleeps would cost two system calls for each.
        (self.timing_since, self.deaf_until) = (None, Instant::now() + HOLD);
        let state = &mut *lock(&self.watchdog.state);
        self.watchdog.set_listening(state, poller, false);
        state.is_asleep = true;
    }

    /// Has the thread come back later if the program may only be waiting for a core, which serving it would take from the
    /// other ranks. It has left if it sleeps, or runs without polling.
    pub(crate) fn postpones(
        &mut self,
        now: Instant,
        time_if_runnable: impl FnOnce(u32) -> Option<Duration>,
    ) -> bool {
        let Some(ran) = self.crowded_thread.and_then(time_if_runnable) else { return false };
        let &mut (since, before) = self.first_visit.get_or_insert((now, ran));
        let is_waiting = ran.saturating_sub(before) < AWAY_MIN && now - since < LONG_DELAY;
        if is_waiting {
            self.call_after(SECOND_VISIT.max(now - since).min(SHORT_DELAY));
        }
        is_waiting
    }

    /// The thread has done work that the program left.
    pub(crate) fn served(&mut self, now: Instant) {
        self.wary_until = now + MEMORY;
    }

    /// Nothing more can be done before the poller has an event.
    pub(crate) fn listen(&mut self, poller: &Poller) {
        self.timing_since = (!self.watchdog.listen(poller)).then(Instant::now);
    }

    /// The thread stops with work left: to let the program in, or else to give other endpoints a turn.
    pub(crate) fn interrupted(&mut self, by_program: bool) {
        self.call_after(if by_program { SHORT_DELAY } else { SOON });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKING: Activity = Activity { has_work: true, expects_packets: false, crowded_thread: None };
    const CROWDED: Activity = Activity { crowded_thread: Some(1), ..WORKING };

    fn attendance() -> (Attendance, Poller) {
        let poller = Poller::new().unwrap();
        (Attendance::new(&Alarms::new().unwrap(), 0, &poller).unwrap(), poller)
    }

    #[test]
    fn a_program_that_polls_steadily_gets_the_long_delay() {
        let ((mut attendance, poller), first) = (attendance(), Instant::now());
        let last = first + 2 * STEADY;
        attendance.polled(&poller, first, WORKING);
        attendance.polled(&poller, last, WORKING);
        let state = lock(&attendance.watchdog.state);
        assert_eq!((state.is_listening, state.expiry), (true, Some(last + LONG_DELAY)));
    }

    #[test]
    fn on_a_shared_core_the_timer_stands_in_for_wake_ups_only_after_a_needless_one() {
        let ((mut attendance, poller), start) = (attendance(), Instant::now());
        let poll = |attendance: &mut Attendance, time| {
            attendance.polled(&poller, start + time, Activity { has_work: false, ..CROWDED });
            let state = lock(&attendance.watchdog.state);
            (state.is_listening, state.expiry.is_some())
        };
        assert_eq!(poll(&mut attendance, HOLD), (true, false));
        assert!(attendance.postpones(start + HOLD, |_| Some(Duration::ZERO)));
        assert_eq!(poll(&mut attendance, 2 * HOLD), (false, true));
        assert_eq!(poll(&mut attendance, DEAFNESS), (false, true));
        assert_eq!(poll(&mut attendance, 2 * DEAFNESS), (true, false));
    }

    #[test]
    fn a_long_poll_is_not_taken_for_an_overlap() {
        let (mut attendance, poller) = attendance();
        for (away, overlaps) in [(2 * OVERLAP_MIN, true), (Duration::ZERO, false)] {
            attendance.posted_long_transfer();
            let posted = attendance.long_post.unwrap();
            attendance.returned(|| posted + away);
            attendance.polled(&poller, posted + 3 * OVERLAP_MIN, WORKING);
            assert_eq!(attendance.overlaps, overlaps);
        }
    }

    #[test]
    fn a_turn_is_postponed_only_while_the_program_waits_for_a_core() {
        let ((mut attendance, poller), now, ran) = (attendance(), Instant::now(), Duration::from_secs(1));
        let mut second_visit = |activity, later, time| {
            attendance.polled(&poller, now, activity);
            attendance.postpones(now, |_| Some(ran)) && attendance.postpones(now + later, |_| time)
        };
        assert!(second_visit(CROWDED, SECOND_VISIT, Some(ran)));
        assert!(!second_visit(CROWDED, SECOND_VISIT, Some(ran + AWAY_MIN)), "it computes");
        assert!(!second_visit(CROWDED, SECOND_VISIT, None), "it sleeps");
        assert!(!second_visit(CROWDED, LONG_DELAY, Some(ran)), "it is starved");
        assert!(!second_visit(WORKING, SECOND_VISIT, Some(ran)), "it has a core of its own");
    }
}
