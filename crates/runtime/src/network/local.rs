//! Polling shared-memory links: a few busy ones directly, and all the others through the doorbell.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Header, LinkId, Reporter};
use ripstop_link::{Closed, Driver, PathId, Receiver};
use ripstop_memory::Span;
use ripstop_os::process::peer::PeerProcess;
use ripstop_os::process::with_stack;
use ripstop_transport::shm::{self, LocalSegment, NextSlots, Take};
use rustix::io::Errno;

use super::Network;
use super::delivery::Direct;
use super::paths::{Channel, Paths};
use crate::Settings;

/// Each costs an empty poll about a nanosecond; the doorbell costs a message two more cache misses.
const WATCHED_MAX: usize = 16;

/// How long after looking away from a loosely watched link it is looked at again. A store leaves its
/// core in well under a microsecond, and at any interrupt.
const SECOND_LOOK: Duration = Duration::from_millis(2);

/// An established path on shared memory. It is its link's only one, so the engine uses it directly.
pub(super) struct Local {
    pub path: shm::Path,
    pub id: PathId,
    link: LinkId,
    /// It has delivered something since the watched links were last reviewed.
    lively: bool,
}

#[derive(Default)]
pub(super) struct Locals {
    /// By [`LinkId::index`].
    table: Vec<Option<Box<Local>>>,
    /// The links that are polled without being rung for, by index.
    watched: Vec<usize>,
    /// The endpoint has slept. From then on it watches no link loosely, so waking never needs a timer.
    pub sleeps: bool,
    second_looks: VecDeque<(Instant, usize)>,
    /// The next slots of the link that was last written to.
    next_slots: NextSlots,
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
    match settings.transports.shm.then(|| LocalSegment::new(settings.single_copy)).transpose() {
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

impl Locals {
    pub(super) fn insert(&mut self, link: LinkId, id: PathId, path: shm::Path) {
        if self.table.len() <= link.index() {
            self.table.resize_with(link.index() + 1, || None);
        }
        self.table[link.index()] = Some(Box::new(Local { path, id, link, lively: false }));
    }

    pub(super) fn remove(&mut self, index: usize) -> shm::Path {
        self.watched.retain(|&other| other != index);
        self.table[index].take().expect("a local path is removed once").path
    }

    #[inline(always)]
    pub(super) fn at(&mut self, index: usize) -> Option<&mut Local> {
        self.table.get_mut(index)?.as_deref_mut()
    }

    pub(super) fn get(&self, index: usize) -> Option<&Local> {
        self.table.get(index)?.as_deref()
    }

    /// At least how many there are.
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    /// The paths of the links that the engine is waiting on.
    pub(super) fn awaited<R: Reporter>(
        &mut self,
        engine: &Engine<R>,
    ) -> impl Iterator<Item = &mut shm::Path> {
        self.table.iter_mut().flatten().filter(|local| engine.awaits(local.link)).map(|local| &mut local.path)
    }
}

impl Network {
    /// Before a post. It is probably for the same peer as the last, whose poll has the slot's cache line;
    /// taking that back then overlaps with the work of posting.
    #[inline(always)]
    pub(crate) fn anticipate(&mut self) {
        self.paths.locals.posted = true;
        self.paths.locals.next_slots.claim();
    }

    #[inline(always)]
    pub(super) fn poll_local<R: Reporter>(&mut self, engine: &mut Engine<R>) -> Found {
        let mut found = Found::Nothing;
        let (mut position, after_post) = (0, std::mem::take(&mut self.paths.locals.posted));
        while let Some(&index) = self.paths.locals.watched.get(position) {
            position += 1;
            let Paths { locals: Locals { table, watched, .. }, summary, schedule, attendance, .. } =
                &mut self.paths;
            let Some(Some(local)) = table.get_mut(index) else { continue };
            if local.path.skips_look(|| !after_post && !schedule.is_hurried()) {
                continue;
            }
            if !local.path.look() {
                local.path.idle();
                continue;
            }
            let awaited = local.path.expects_just_one(after_post);
            local.lively = true;
            found = if awaited && watched.len() == 1 { Found::Awaited } else { Found::Backlog };
            if !awaited && let Some(attendance) = attendance {
                attendance.returned(Instant::now);
            }
            let receiver = &mut Direct { engine, link: local.link };
            let take = if awaited { Take::One } else { Take::UpToOffer };
            if let Err(closed) = local.path.poll(receiver, take, &summary.shm.received) {
                self.end_local(engine, index, closed);
            }
        }
        if found == Found::Awaited {
            // A reply is likely.
            self.paths.locals.next_slots.claim();
        } else if self.paths.segment.as_ref().is_some_and(LocalSegment::has_rung) {
            std::hint::cold_path();
            self.answer_doorbell(engine);
            found = Found::Backlog;
        }
        found
    }

    pub(crate) fn local_process(&self, link: LinkId) -> Option<u32> {
        let channel = &self.paths.table.get(self.links.first_path(link)?)?.channel;
        let is_local = matches!(channel, Channel::Shm(_) | Channel::Local(_));
        is_local.then(|| PeerProcess::behind(channel.socket(&self.paths.locals)))?.map(PeerProcess::id)
    }

    #[cold]
    fn end_local<R: Reporter>(&mut self, engine: &mut Engine<R>, index: usize, closed: Closed) {
        let Some(&Local { id, .. }) = self.paths.locals.get(index) else { return };
        with_stack(|| self.links.receive(engine, &mut self.paths, id, |_, _| Err(closed)));
    }

    #[inline(never)]
    fn answer_doorbell<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        let mut bits = std::mem::take(&mut self.paths.schedule.events);
        bits.clear();
        if let Some(segment) = &self.paths.segment {
            segment.take_rings(|bit| bits.push(bit as u64));
        }
        for &bit in &bits {
            for index in (bit as usize..self.paths.locals.table.len()).step_by(LocalSegment::BELL_BITS) {
                if let Some(&Local { link, .. }) = self.paths.locals.get(index)
                    && let Err(closed) = self.paths.visit(index, &mut Direct { engine, link })
                {
                    self.end_local(engine, index, closed);
                }
            }
        }
        self.paths.schedule.events = bits;
    }
}

impl Paths {
    /// Gives `None` if the link with this index is not on shared memory. `SHORT` is as for [`Express`](super::Express).
    #[inline(always)]
    pub(super) fn send_local<const SHORT: bool>(
        &mut self,
        index: usize,
        header: &Header,
        payload: Span<'_>,
    ) -> Option<bool> {
        let path = &mut self.locals.table.get_mut(index)?.as_deref_mut()?.path;
        let next = if SHORT { path.send_short(header, payload) } else { path.send(header, payload) };
        let Some(next) = next else { return Some(false) };
        self.locals.next_slots = next;
        self.summary.shm.sent.add(payload.len());
        Some(path.notify())
    }

    /// Polls a path that has called for attention, and watches it from now on if there is room.
    #[inline(never)]
    fn visit(&mut self, index: usize, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let Locals { table, watched, sleeps, .. } = &mut self.locals;
        let Some(local) = &mut table[index] else { return Ok(false) };
        local.lively = true;
        if watched.len() < WATCHED_MAX && !watched.contains(&index) {
            local.path.watch(!*sleeps);
            watched.push(index);
        }
        let found = local.path.is_ready();
        local.path.poll(receiver, Take::All, &self.summary.shm.received)?;
        if !watched.contains(&index) {
            self.look_away(index);
        }
        Ok(found)
    }

    /// The socket is readable: a wake-up, or the end.
    pub(super) fn read_local(&mut self, index: usize, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        // Checked first: once the peer is gone, one poll takes all that it wrote.
        let alive = self.locals.get(index).map_or(Ok(()), |local| local.path.check_socket());
        let found = self.visit(index, receiver)?;
        alive.map(|()| found)
    }

    /// Leaves a link to the doorbell, ringing for it ourselves if it has records already.
    fn look_away(&mut self, index: usize) {
        if let (Some(local), Some(segment)) = (self.locals.get(index), &self.segment)
            && !local.path.look_away(index % LocalSegment::BELL_BITS)
        {
            segment.remind(index % LocalSegment::BELL_BITS);
        }
    }

    fn stop_watching(&mut self, index: usize) {
        self.look_away(index);
        if shm::MAY_WATCH_LOOSELY && !self.locals.sleeps {
            let time = Instant::now() + SECOND_LOOK;
            self.locals.second_looks.push_back((time, index));
            self.wake_at(time);
        }
    }

    pub(super) fn take_second_looks(&mut self, now: Instant) {
        while let Some((_, index)) = self.locals.second_looks.pop_front_if(|(time, _)| *time <= now) {
            if !self.locals.watched.contains(&index) {
                self.look_away(index);
            }
        }
        if let Some(&(time, _)) = self.locals.second_looks.front() {
            self.wake_at(time);
        }
    }

    /// Has peers wake us for any record, and for room on the `backlog` links. Returns `false` if there is news.
    pub(super) fn arm_rings(&mut self, backlog: &[LinkId]) -> bool {
        while let Some(index) = self.locals.watched.pop() {
            self.stop_watching(index);
        }
        let mut quiet = self.segment.as_ref().is_none_or(LocalSegment::fall_asleep);
        for id in backlog {
            quiet &= self.locals.at(id.index()).is_none_or(|local| local.path.want_room());
        }
        quiet
    }

    /// Every few milliseconds of polling: makes room among the watched links.
    pub(super) fn review_local(&mut self) {
        // A lone link costs an empty poll nothing to speak of, and its next message comes sooner.
        let crowded = self.locals.watched.len() > 1;
        for position in (0..self.locals.watched.len()).rev() {
            let index = self.locals.watched[position];
            if self.locals.at(index).is_some_and(|local| !std::mem::take(&mut local.lively)) && crowded {
                self.locals.watched.swap_remove(position);
                self.stop_watching(index);
            }
        }
    }
}
