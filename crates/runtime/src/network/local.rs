//! Polling shared-memory links: a few busy ones directly, and all the others through the doorbell.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, FrameWriter, Header, LinkId, Reporter};
use ripstop_memory::Span;
use ripstop_transport::shm::{LocalSegment, NextSlots};
use rustix::io::Errno;

use super::{Delivery, Link, Network, Path};
use crate::Settings;

/// Each costs an empty poll about a nanosecond; the doorbell costs a message two more cache misses.
const WATCHED_MAX: usize = 16;

/// How long after looking away from a loosely watched link it is looked at again. A store leaves its
/// core in well under a microsecond, and at any interrupt.
const SECOND_LOOK: Duration = Duration::from_millis(2);

/// How often to look whether the peer of a closed link has let go of our pool.
const READERS_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Locals {
    /// The links that are polled without being rung for, by index.
    pub watched: Vec<usize>,
    /// The endpoint has slept. From then on it watches no link loosely, so waking never needs a timer.
    sleeps: bool,
    second_looks: VecDeque<(Instant, usize)>,
    /// The next slots of the link that was last written to.
    pub next_slots: NextSlots,
    /// The caller has posted since the last poll.
    posted: bool,
}

/// What a poll of shared memory came upon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Nothing,
    /// A record that was expected on the only watched ring. All else can wait, since only a few
    /// polls in a row find that.
    Awaited,
    Backlog,
}

/// Makes an endpoint's shared memory. Where the system allows none and TCP will do, it is left out of `settings`.
pub(super) fn open_segment(settings: &mut Settings) -> io::Result<Option<LocalSegment>> {
    static LOGGED: AtomicBool = AtomicBool::new(false);
    let lacks_descriptors =
        |error: &io::Error| matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE));
    match settings.transports.shm.then(LocalSegment::new).transpose() {
        Err(error) if settings.transports.tcp && !lacks_descriptors(&error) => {
            if !LOGGED.swap(true, Relaxed) {
                log::error!("cannot make shared memory (memfd_create), so local peers will use TCP: {error}");
            }
            settings.transports.shm = false;
            Ok(None)
        }
        segment => segment,
    }
}

/// Takes only the frames for an established link on shared memory.
pub(crate) struct Express<'a>(pub &'a mut Network);

impl FrameWriter for Express<'_> {
    #[inline(always)]
    fn take(&mut self, id: LinkId, header: &Header, payload: Span<'_>, _owed: bool) -> bool {
        let network = &mut *self.0;
        let Some(Link { path: Path::Shm(path), dial: None, .. }) = network.links.at(id.index()) else {
            return false;
        };
        let sent = network.segment.as_mut().is_some_and(
            #[inline(always)]
            |segment| path.send(segment, header, payload),
        );
        if sent {
            network.locals.next_slots = path.next_slots();
            network.summary.shm.sent.add(payload.len());
            path.notify();
        }
        sent
    }
}

impl Network {
    /// Before a post. It is probably for the same peer as the last, whose poll has the slot's cache line;
    /// taking that back then overlaps with the work of posting.
    #[inline(always)]
    pub(crate) fn anticipate(&mut self) {
        self.locals.posted = true;
        self.locals.next_slots.claim();
    }

    #[inline(always)]
    pub(super) fn poll_local<R: Reporter>(&mut self, engine: &mut Engine<R>) -> Found {
        let mut found = Found::Nothing;
        let (mut position, after_post) = (0, std::mem::take(&mut self.locals.posted));
        while let Some(&index) = self.locals.watched.get(position) {
            position += 1;
            let Some(Link { path: Path::Shm(path), id, lively, .. }) = self.links.at(index) else {
                continue;
            };
            if !path.look() {
                path.idle(self.segment.as_ref());
                continue;
            }
            let (id, awaited) = (*id, path.expects_just_one(after_post));
            *lively = true;
            found = if awaited && self.locals.watched.len() == 1 { Found::Awaited } else { Found::Backlog };
            if let Err(closed) =
                path.poll(&mut Delivery { engine, link: id, received: &self.summary.shm.received }, awaited)
            {
                self.end(engine, id, closed);
            }
        }
        if found == Found::Awaited {
            // A reply is likely.
            self.locals.next_slots.claim();
        } else if self.segment.as_ref().is_some_and(LocalSegment::has_rung) {
            std::hint::cold_path();
            self.answer_doorbell(engine);
            found = Found::Backlog;
        }
        found
    }

    #[inline(never)]
    fn answer_doorbell<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        let mut bits = std::mem::take(&mut self.schedule.events);
        bits.clear();
        if let Some(segment) = &self.segment {
            segment.take_rings(|bit| bits.push(bit as u64));
        }
        for &bit in &bits {
            for index in (bit as usize..self.links.0.len()).step_by(LocalSegment::BELL_BITS) {
                if let Some(&mut Link { id, dial: None, path: Path::Shm(_), .. }) = self.links.at(index) {
                    self.visit(engine, id);
                }
            }
        }
        self.schedule.events = bits;
    }

    /// Polls a link that has called for attention, and watches it from now on if there is room.
    #[inline(never)]
    pub(super) fn visit<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) {
        let Link { path: Path::Shm(path), lively, .. } = self.links.live(id) else { return };
        *lively = true;
        if self.locals.watched.len() < WATCHED_MAX && !self.locals.watched.contains(&id.index()) {
            path.watch(!self.locals.sleeps);
            self.locals.watched.push(id.index());
        }
        if let Err(closed) =
            path.poll(&mut Delivery { engine, link: id, received: &self.summary.shm.received }, false)
        {
            self.end(engine, id, closed);
        } else if !self.locals.watched.contains(&id.index()) {
            self.look_away(id.index());
        }
    }

    /// The socket is readable: a wake-up, or the end.
    pub(super) fn on_local_socket<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) {
        let Link { path: Path::Shm(path), .. } = self.links.live(id) else { return };
        // Checked first: once the peer is gone, one poll takes all that it wrote.
        let alive = path.check_socket();
        self.visit(engine, id);
        if let (Err(closed), Some(_)) = (alive, self.links.get(id)) {
            self.end(engine, id, closed);
        }
    }

    /// Leaves a link to the doorbell, ringing for it ourselves if it has records already.
    fn look_away(&mut self, index: usize) {
        if let (Some(Link { path: Path::Shm(path), .. }), Some(segment)) =
            (self.links.at(index), &self.segment)
            && !path.look_away(index % LocalSegment::BELL_BITS)
        {
            segment.remind(index % LocalSegment::BELL_BITS);
        }
    }

    fn stop_watching(&mut self, index: usize) {
        self.look_away(index);
        if !self.locals.sleeps {
            let time = Instant::now() + SECOND_LOOK;
            self.locals.second_looks.push_back((time, index));
            self.wake_at(time);
        }
    }

    pub(super) fn take_second_looks(&mut self, now: Instant) {
        while let Some((_, index)) = self.locals.second_looks.pop_front_if(|(time, _)| *time <= now) {
            if !self.locals.watched.contains(&index)
                && self.links.at(index).is_some_and(|link| link.dial.is_none())
            {
                self.look_away(index);
            }
        }
        if let Some(&(time, _)) = self.locals.second_looks.front() {
            self.wake_at(time);
        }
    }

    pub(super) fn await_readers(&mut self) {
        if self.segment.as_mut().is_some_and(LocalSegment::awaits_readers) {
            self.wake_at(Instant::now() + READERS_INTERVAL);
        }
    }

    /// Returns `false` if a link has news.
    pub(super) fn look_away_from_all(&mut self) -> bool {
        while let Some(index) = self.locals.watched.pop() {
            self.stop_watching(index);
        }
        self.locals.sleeps = true;
        self.segment.as_ref().is_none_or(LocalSegment::fall_asleep)
    }

    /// Every few milliseconds of polling: makes room among the watched links, and in the pool.
    pub(super) fn review_local(&mut self) {
        // A lone link costs an empty poll nothing to speak of, and its next message comes sooner.
        let crowded = self.locals.watched.len() > 1;
        for position in (0..self.locals.watched.len()).rev() {
            let index = self.locals.watched[position];
            if self.links.at(index).is_some_and(|link| !std::mem::take(&mut link.lively)) && crowded {
                self.locals.watched.swap_remove(position);
                self.stop_watching(index);
            }
        }
        if let Some(segment) = self.segment.as_mut().filter(|segment| segment.is_low()) {
            for link in self.links.iter() {
                if let Path::Shm(path) = &mut link.path {
                    path.reclaim(segment);
                }
            }
        }
    }
}
