//! Every operation of a run, and the promises that its ending must keep.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ripstop_engine::{Cause, Completion, Denial, Failure, Gap, Kind};
use ripstop_link::{Fault, Reason};
use ripstop_memory::SpanMut;

use crate::arena::{Arena, FRESH, POISON, pattern};

/// Messages with this tag are urgent. Like messages must keep their order, so it goes by the tag.
pub const URGENT_TAG: u64 = 3;

/// How often each sort of operation ended each way, to show what the seeds reached.
pub type Tally = BTreeMap<String, u64>;

const CLEANLY_CANCELLED: Failure = Failure { cause: Cause::Cancelled, outcome_unknown: false };

/// A host, and which of its incarnations.
pub type Life = (usize, u32);

#[derive(Clone, Copy)]
pub struct Wish {
    pub source: Option<usize>,
    pub tag: Option<u64>,
    pub ignore: u64,
}

#[derive(Clone, Copy)]
pub enum Work {
    /// Its context is its number, which is also its data and its pattern.
    Send {
        to: usize,
        tag: Option<u64>,
    },
    Receive(Wish),
    /// A peek, and whether it drops the message.
    Peek(Wish, bool),
    /// To a part of a region that no other operation uses.
    Write {
        to: usize,
        target: SpanMut<'static>,
    },
    Read {
        to: usize,
        target: SpanMut<'static>,
    },
    /// Adds one to the host's counter.
    Add {
        to: usize,
    },
}

pub struct Record {
    pub life: Life,
    pub work: Work,
    pub buffer: SpanMut<'static>,
    /// When it began, and for a claim, when its peek was made.
    pub posted: u64,
    pub ending: Option<(u64, Option<Failure>)>,
    /// Its endpoint went away first.
    pub discarded: bool,
    pub cancelled: bool,
    /// Of a receive: it may end in the middle of a message, which it then gives back.
    pub gives_back: bool,
    /// Of a receive: a peer's address has been removed while it was open.
    pub disowned: bool,
    /// Of a receive: it is in the pool, so it belongs to whichever host ends it.
    pub pooled: bool,
    /// Of a send: an inject, whose caller takes it for sent unless it fails.
    pub owed: bool,
    /// Its region has been closed, or was never right for it.
    pub deniable: bool,
    /// Of a write: a later operation reached the peer first.
    pub was_passed: bool,
    /// Of a message: the operation that consumed it.
    pub taker: Option<usize>,
    pub taken: u64,
}

impl Record {
    pub fn is_open(&self) -> bool {
        self.ending.is_none() && !self.discarded
    }

    fn failure(&self) -> Option<Failure> {
        self.ending.and_then(|(_, failure)| failure)
    }

    fn succeeded(&self) -> bool {
        self.ending.is_some() && self.failure().is_none()
    }

    fn never_left(&self) -> bool {
        self.failure().is_some_and(|failure| !failure.outcome_unknown)
    }

    fn peer(&self) -> Option<usize> {
        match self.work {
            Work::Send { to, .. } | Work::Write { to, .. } | Work::Read { to, .. } | Work::Add { to } => {
                Some(to)
            }
            Work::Receive(wish) | Work::Peek(wish, _) => wish.source,
        }
    }

    fn would_take(&self, message: &Record) -> bool {
        let (Work::Receive(wish) | Work::Peek(wish, _)) = self.work else { return false };
        let Work::Send { to, tag } = message.work else { return false };
        let masked = |tag: Option<u64>| tag.map(|tag| tag & !wish.ignore);
        (to == self.life.0 || self.pooled)
            && masked(tag) == masked(wish.tag)
            && wish.source.is_none_or(|host| host == message.life.0)
    }
}

/// The first byte of an offloaded write is changed as soon as all have landed.
fn has_landed(number: usize, target: SpanMut<'_>) -> bool {
    let (bytes, wanted) = (target.as_span().to_vec(), pattern(number as u64, target.len()));
    bytes == wanted || (bytes[0] == POISON && bytes[1..] == wanted[1..])
}

#[derive(Default)]
pub struct Ledger {
    pub records: Vec<Record>,
    clock: u64,
    /// Hosts that have crashed, those that have closed, and those whose links have been given up.
    pub crashed: BTreeSet<usize>,
    pub closed: BTreeSet<usize>,
    cut_off: BTreeSet<usize>,
    /// Some connection has been reset, or some network cut.
    pub reset: bool,
    pub cut: bool,
    /// Who was told of a gap, with which peer, and when.
    gaps: Vec<(usize, usize, Gap, u64)>,
    reasons: Vec<String>,
    /// Messages may overtake each other when links cross.
    pub datagrams: bool,
    fetched: BTreeSet<(usize, u64)>,
}

impl Ledger {
    pub fn add(&mut self, life: Life, work: Work, buffer: SpanMut<'static>) {
        self.clock += 1;
        let (ending, discarded, cancelled, deniable, taker) = Default::default();
        let (gives_back, disowned, pooled, owed, was_passed) = Default::default();
        self.records.push(Record {
            life,
            work,
            buffer,
            posted: self.clock,
            ending,
            discarded,
            cancelled,
            gives_back,
            disowned,
            pooled,
            owed,
            deniable,
            was_passed,
            taker,
            taken: 0,
        });
    }

    pub fn discard(&mut self, life: Life, owed_too: bool, arena: &mut Arena) {
        let open = self.records.iter_mut().filter(|record| record.life == life && record.is_open());
        for record in open.filter(|record| owed_too || !record.owed) {
            record.discarded = true;
            arena.retire(record.buffer);
        }
    }

    fn is_troubled(&self, host: usize) -> bool {
        [&self.crashed, &self.closed, &self.cut_off].iter().any(|hosts| hosts.contains(&host))
    }

    /// Resets and outages excuse no failure, unless a link is given up for a reason that they can bring about.
    pub fn note_ending(&mut self, hosts: [usize; 2], reason: &Reason, outage: Duration, timeout: Duration) {
        let has_left = hosts.iter().any(|host| self.crashed.contains(host) || self.closed.contains(host));
        let excused = match reason {
            Reason::Silent | Reason::Failed(Fault::Unreachable) => outage >= timeout / 2,
            Reason::Undiallable => self.cut || !outage.is_zero(),
            Reason::Uncertain | Reason::Failed(Fault::Reset | Fault::HungUp) => self.cut || self.reset,
            // The ending of a first dial that may have been heard.
            Reason::Vanished if outage >= timeout / 2 => true,
            _ => return,
        };
        assert!(excused || has_left, "a link was given up for no reason: {reason:?}");
        self.cut_off.extend(hosts);
        self.reasons.push(format!("link {reason:?}"));
    }

    pub fn note_gap(&mut self, host: usize, peer: usize, gap: Gap) {
        assert!(self.is_troubled(host) || self.is_troubled(peer), "a gap for no reason");
        self.clock += 1;
        self.gaps.push((host, peer, gap, self.clock));
    }

    /// Between two programs that both live, a message is lost only if both are told, and before any later one arrives.
    fn check_gap(&self, index: usize, to: usize) {
        let lost = &self.records[index];
        let told = |host: usize, peer: usize, wanted: Gap| {
            let is_it = |gap: &&(usize, usize, Gap, u64)| {
                (gap.0, gap.1, gap.2) == (host, peer, wanted) && gap.3 > lost.posted
            };
            self.gaps.iter().find(is_it).map(|gap| gap.3)
        };
        let (sender, receiver) = (told(lost.life.0, to, Gap::Sent), told(to, lost.life.0, Gap::Received));
        let (Some(_), Some(told)) = (sender, receiver) else {
            panic!("message {index} from {:?} to {to} was lost", lost.life)
        };
        let is_later = |later: &&Record| {
            later.life == lost.life && matches!(later.work, Work::Send { to: same, .. } if same == to)
        };
        let mut later = self.records[index..].iter().filter(is_later).filter(|later| later.taker.is_some());
        // An urgent message leaves before those that are still queued, so nothing was missing yet when it came.
        let is_urgent = |record: &Record| matches!(record.work, Work::Send { tag: Some(URGENT_TAG), .. });
        let was_queued = |at: u64| lost.ending.is_none_or(|(left, _)| at < left);
        let passed = |later: &Record| is_urgent(later) && !is_urgent(lost) && was_queued(later.posted);
        assert!(
            later.all(|later| later.taken > told || passed(later)),
            "a message after the lost {index} came with no warning"
        );
    }

    pub fn complete(
        &mut self,
        life: Life,
        completion: &Completion,
        source: Option<usize>,
        arena: &mut Arena,
    ) {
        let (index, failure) = (completion.context as usize, completion.failure);
        if self.records[index].pooled {
            self.records[index].life = life;
        }
        let record = &self.records[index];
        assert!(record.life == life && record.is_open(), "operation {index} ended twice: {completion:?}");
        let excused = match failure.map(|failure| failure.cause) {
            None | Some(Cause::Truncated) => true,
            Some(Cause::Cancelled) => record.cancelled,
            Some(Cause::NoMessage) => matches!(record.work, Work::Peek(..) | Work::Receive(_)),
            Some(Cause::BadBuffer) => arena.has_hole(record.buffer.as_span()),
            Some(Cause::Denied(Denial::BadMemory)) => match record.work {
                Work::Write { target, .. } | Work::Read { target, .. } => arena.has_hole(target.as_span()),
                _ => false,
            },
            Some(Cause::Denied(denial)) => {
                record.deniable && !matches!(denial, Denial::NoRoom | Denial::NoMemory)
            }
            Some(Cause::Removed) => record.disowned,
            Some(Cause::NoMemory | Cause::Unsupported) => false,
            // One peer's failure stays that peer's.
            Some(Cause::Reset | Cause::Refused | Cause::Unreachable) => match record.peer() {
                Some(peer) => self.is_troubled(peer) || self.is_troubled(life.0),
                None => !self.crashed.is_empty() || !self.closed.is_empty() || !self.cut_off.is_empty(),
            },
        };
        assert!(excused, "operation {index} failed for no reason: {completion:?}");

        let bytes = record.buffer.as_span().to_vec();
        match record.work {
            Work::Receive(_) | Work::Peek(..) if completion.data.is_some() => {
                self.check_message(completion, source, &bytes)
            }
            Work::Receive(_) if failure == Some(CLEANLY_CANCELLED) && !record.gives_back => {
                assert!(bytes.iter().all(|&byte| byte == FRESH), "a cancelled receive has been written to")
            }
            Work::Receive(_) => assert!(failure.is_some() || completion.kind == Kind::MultiReceive),
            Work::Read { .. } if failure.is_none() => {
                assert!(bytes == pattern(index as u64, bytes.len()), "a wrong read")
            }
            Work::Write { target, .. } if failure.is_none() && !record.deniable => {
                assert!(has_landed(index, target), "a write that had not landed");
                assert!(!record.was_passed, "write {index} was passed by a later operation");
            }
            Work::Add { to } if failure.is_none() && !self.is_troubled(to) => {
                let before = u64::from_ne_bytes(bytes.try_into().expect("one word"));
                assert!(self.fetched.insert((to, before)), "two atomics saw one value");
            }
            _ => {}
        }
        if failure.is_none() && matches!(completion.kind, Kind::Read | Kind::Write | Kind::FetchAtomic) {
            self.note_effect(index);
        }
        if completion.kind != Kind::Part {
            self.clock += 1;
            self.records[index].ending = Some((self.clock, failure));
            arena.retire(self.records[index].buffer);
        }
    }

    /// An operation has reached its peer. An earlier write that has not may now only fail.
    fn note_effect(&mut self, index: usize) {
        if matches!(self.records[index].work, Work::Send { tag: Some(URGENT_TAG), .. }) {
            return;
        }
        let (life, peer) = (self.records[index].life, self.records[index].peer());
        for (number, earlier) in self.records[..index].iter_mut().enumerate() {
            if let Work::Write { to, target } = earlier.work
                && (earlier.life, Some(to)) == (life, peer)
                && earlier.is_open()
            {
                earlier.was_passed |= !self.datagrams && !has_landed(number, target);
            }
        }
    }

    fn check_message(&mut self, completion: &Completion, source: Option<usize>, bytes: &[u8]) {
        let (index, number) =
            (completion.context as usize, completion.data.expect("a message has its number"));
        let (record, message) = (&self.records[index], &self.records[number as usize]);
        assert!(
            record.would_take(message) && source == Some(message.life.0),
            "a receive took a stranger's message"
        );
        assert_eq!(completion.len + completion.overflow, message.buffer.len());
        assert_eq!(completion.overflow > 0, completion.failure.is_some());
        if let Work::Receive(_) = record.work {
            let start = if completion.kind == Kind::Part {
                completion.place - record.buffer.as_ptr().addr()
            } else {
                0
            };
            assert!(
                bytes[start..][..completion.len] == *pattern(number, completion.len),
                "a message was altered"
            );
        }
        if !matches!(record.work, Work::Peek(_, false)) {
            self.note_effect(number as usize);
            assert!(self.records[number as usize].taker.replace(index).is_none(), "a message arrived twice");
            self.clock += 1;
            self.records[number as usize].taken = self.clock;
        }
    }

    /// Once all is quiet, and every host has received all that there was.
    pub fn audit(&self, counters: &[u64], tally: &mut Tally) {
        self.reasons.iter().for_each(|reason| *tally.entry(reason.clone()).or_default() += 1);
        for (index, record) in self.records.iter().enumerate() {
            assert!(!record.is_open(), "operation {index} never ended");
            let name = match record.work {
                Work::Send { to, .. } => {
                    assert!(
                        !record.never_left() || record.taker.is_none(),
                        "a message that never left arrived"
                    );
                    // Its sender may have closed: that loses nothing, unless the link was given up meanwhile.
                    let (from, gave_up) = (record.life.0, self.cut_off.contains(&record.life.0));
                    let excused = [to, from].iter().any(|host| self.crashed.contains(host))
                        || self.closed.contains(&to)
                        || (gave_up && (self.datagrams || self.closed.contains(&from)));
                    let sent = record.succeeded() || (record.owed && record.discarded);
                    if sent && record.taker.is_none() && !excused {
                        self.check_gap(index, to);
                        *tally.entry("message lost, with both ends told".into()).or_default() += 1;
                    }
                    self.check_order(index);
                    if record.owed { "inject" } else { "send" }
                }
                Work::Write { target, .. } => {
                    let touched = target.as_span().to_vec().iter().any(|&byte| byte != FRESH);
                    assert!(
                        !record.never_left() || record.deniable || !touched,
                        "a write that never left landed"
                    );
                    "write"
                }
                Work::Receive(_) if record.pooled => "shared receive",
                Work::Receive(_) => "receive",
                Work::Peek(..) => "peek",
                Work::Read { .. } => "read",
                Work::Add { .. } => "atomic",
            };
            let outcome = match record.ending {
                None => "discarded".into(),
                Some((_, None)) if record.cancelled => "succeeded after a late cancel".into(),
                Some((_, failure)) => {
                    failure.map_or("succeeded".into(), |failure| format!("{:?}", failure.cause))
                }
            };
            *tally.entry(format!("{name} {outcome}")).or_default() += 1;
        }
        for (host, &counter) in counters.iter().enumerate().filter(|&(host, _)| !self.is_troubled(host)) {
            let adds =
                || self.records.iter().filter(|record| matches!(record.work, Work::Add { to } if to == host));
            let (least, most) = (
                adds().filter(|add| add.succeeded()).count(),
                adds().filter(|add| !add.never_left()).count(),
            );
            assert!(
                (least..=most).contains(&(counter as usize)),
                "a counter is {counter}, not {least} to {most}"
            );
        }
    }

    /// A message goes to a receive no newer than the one that took any later message like it.
    fn check_order(&self, index: usize) {
        let earlier = &self.records[index];
        let (Some(taker), Work::Send { to, tag }) = (earlier.taker, earlier.work) else { return };
        if self.datagrams || self.is_troubled(to) || self.is_troubled(earlier.life.0) {
            return;
        }
        let alike = |later: &&Record| {
            later.life == earlier.life
                && matches!(later.work, Work::Send { to: other, tag: same } if (other, same) == (to, tag))
        };
        for overtaker in self.records[index + 1..].iter().filter(alike).filter_map(|later| later.taker) {
            let overtaker = &self.records[overtaker];
            // Another receive may have been holding the earlier message, and have given it back later.
            let held = |other: &Record| {
                let gave_back =
                    other.ending.is_some_and(|(at, failure)| failure.is_some() && at > overtaker.posted);
                gave_back && other.gives_back && other.would_take(earlier)
            };
            // Or the overtaker may have been holding a message that was then taken back.
            let withdrawn = |other: &Record| {
                let unreadable = other.failure().is_some_and(|failure| failure.cause == Cause::BadBuffer);
                (other.cancelled || unreadable) && other.taker.is_none() && overtaker.would_take(other)
            };
            let in_order = self.records[taker].posted <= overtaker.posted;
            assert!(
                in_order || self.records.iter().any(|other| held(other) || withdrawn(other)),
                "message {index} was overtaken"
            );
        }
    }
}
