//! Moving lists of blocks, a little at each poll.
//!
//! A list is no protocol of its own. Its blocks are ordinary reads or writes, of which a window's worth is under way, or else
//! copies to or from a mapped region. Its entry has a loan for each of those, and one more for as long as it is queued.
//! So has the entry of its local region.

use std::collections::VecDeque;
use std::sync::Arc;

use ripstop_engine::{Cause, Failure, Options, PostError, Remote};
use ripstop_memory::{Atomic, Datatype, Operator, Span, SpanMut};

use super::{BufferTable, Id, Transfer};
use crate::blocks::{Block, Signal};
use crate::error::CLOSED;
use crate::mapped::Import;
use crate::message::check_tag;
use crate::{Address, Blocks, Denial, Error, Outcome, RegionHandle, Result};

/// How much of one peer's lists is under way: enough for 100 Gbit/s at a round trip of 600 µs.
const WINDOW: usize = 8 << 20;
/// The longest read or write, and what the shortest counts for. So at most 512 are under way.
const PIECE_MAX: usize = 1 << 20;
const PIECE_WEIGHT_MIN: usize = 16 << 10;
/// How much is copied in one poll, and what the shortest block counts for. That takes about 25 µs.
const STEP: usize = 256 << 10;
const STEP_WEIGHT_MIN: usize = 256;
/// A list this long would not stay in a core's cache, so its blocks go past that, unless they are too short to pay for the fence.
const UNCACHED_LIST_MIN: usize = 4 << 20;
const UNCACHED_BLOCK_MIN: usize = 4 << 10;

/// Each peer's lists, in the order that they were started.
pub(super) type Lists = VecDeque<(Address, VecDeque<List>)>;

/// What a list is to do.
pub(crate) struct Plan {
    pub blocks: Blocks,
    /// The entry of the local region, which must be writable unless the list `writes`.
    pub local: Id,
    pub region: RegionHandle,
    pub import: Option<Arc<Import>>,
    pub writes: bool,
    /// Its body is the entry's memory.
    pub notice: Option<Signal>,
}

pub(super) struct List {
    id: Id,
    /// It rises along a queue, and is the entry's tag too.
    number: u64,
    plan: Plan,
    /// Of the local region, whose revocation ends the list.
    memory: SpanMut<'static>,
    /// The next block, and how much of it has been taken.
    next: usize,
    taken: usize,
    /// What each of its pieces that are under way counts for in the window, oldest first, and their sum.
    weights: VecDeque<usize>,
    weight: usize,
}

impl List {
    /// What comes next, if anything.
    fn peek(&self, longest: usize) -> Option<Block> {
        let Block { local, remote, len } = *self.plan.blocks.prepared().blocks.get(self.next)?;
        Some(Block {
            local: local + self.taken,
            remote: remote + self.taken,
            len: longest.min(len - self.taken),
        })
    }

    fn advance(&mut self, len: usize) {
        self.taken += len;
        if self.taken == self.plan.blocks.prepared().blocks[self.next].len {
            (self.next, self.taken) = (self.next + 1, 0);
        }
    }

    /// Pieces end in order.
    fn keep_last_pieces(&mut self, count: usize) {
        self.weight -= self.weights.drain(..self.weights.len() - count).sum::<usize>();
    }

    fn copy_step(&mut self, import: &Import) -> Result<()> {
        let (mut step, mut weight, mut len) = (Vec::with_capacity(16), 0, 0);
        while weight < STEP
            && let Some(block) = self.peek(STEP)
        {
            self.advance(block.len);
            (weight, len) = (weight + block.len.max(STEP_WEIGHT_MIN), len + block.len);
            step.push((self.memory.skip(block.local).take(block.len), block.remote));
        }
        let is_long = self.plan.blocks.bytes() >= UNCACHED_LIST_MIN;
        let copy = |to: SpanMut<'_>, from: Span<'_>| match is_long
            && to.len().min(from.len()) >= UNCACHED_BLOCK_MIN
        {
            true => _ = to.copy_uncached_from(from),
            false => _ = to.copy_cold_from(from),
        };
        let step = step.into_iter();
        match self.plan.writes {
            true => {
                import.write(len, |theirs| step.for_each(|(ours, at)| copy(theirs.skip(at), ours.as_span())))
            }
            false => import.read(len, |theirs| step.for_each(|(ours, at)| copy(ours, theirs.skip(at)))),
        }
    }
}

/// The inverse of [`Error::from_failure`], for the errors that a list meets by itself.
fn failure_of(error: &Error) -> Failure {
    let cause = match error {
        Error::Denied(..) => Cause::Denied(ripstop_engine::Denial::UnknownKey),
        Error::Full => Cause::NoMemory,
        Error::Lost(..) => Cause::Reset,
        _ => Cause::Unreachable,
    };
    Failure { cause, outcome_unknown: error.outcome() == Outcome::Unknown }
}

impl<N: Default> BufferTable<N> {
    pub fn start_list(&mut self, id: Id, mut plan: Plan) -> Result<()> {
        let (list, address) = (plan.blocks.prepared(), plan.region.address);
        let local = self.entry(plan.local);
        local.key.ok_or(CLOSED)?;
        let local = if plan.writes { local.memory.span() } else { local.memory.span_mut().as_span() };
        // SAFETY: the memory stays until its region is revoked, which cancels the list, and only a writable one is read into.
        let memory = unsafe { SpanMut::from_raw(local.as_ptr().cast_mut(), local.len()) };
        match plan.notice {
            _ if self.runtime.is_none() => return Err(CLOSED),
            _ if list.local_end > memory.len() => {
                return Err(Error::Invalid("a block reaches past the end of the local region"));
            }
            _ if list.remote_end > plan.region.len => {
                return Err(Error::Denied(Denial::OutOfBounds, Outcome::NeverLeft));
            }
            Some(Signal::Message { tag }) => check_tag(tag)?,
            Some(Signal::Count(counter)) if counter.len != size_of::<u64>() => {
                return Err(Error::Invalid("the notice's handle is not a counter's"));
            }
            _ => {}
        }
        plan.import.take_if(|import| !import.owner.is_alive());
        plan.import.iter().try_for_each(|import| import.permits(list.remote_end, plan.writes))?;
        let position = self.lists.iter().position(|(peer, _)| *peer == address).unwrap_or_else(|| {
            self.lists.push_front((address, VecDeque::new()));
            0
        });
        let number = self.lists[position].1.back().map_or(0, |last| last.number + 1);
        self.entry(plan.local).loans += 1;
        let entry = self.unlent(id);
        (entry.loans, entry.peer, entry.tag) = (1, address, number);
        let list = List { id, number, plan, memory, next: 0, taken: 0, weights: VecDeque::new(), weight: 0 };
        self.lists[position].1.push_back(list);
        self.advance_lists();
        Ok(())
    }

    /// Gives each peer's lists a turn, until one has copied. Returns whether anything moved.
    #[inline(never)]
    pub(super) fn advance_lists(&mut self) -> bool {
        let mut moved = false;
        for _ in 0..self.lists.len() {
            let (peer, mut queue) = self.lists.pop_front().expect("it was counted");
            let copied = queue.front_mut().is_some_and(|first| self.copy(first));
            moved |= copied | self.fill_window(&mut queue);
            while let Some(list) = queue.pop_front_if(|first| self.conclude(first)) {
                self.entry(list.plan.local).loans -= 1;
                moved = true;
            }
            if !queue.is_empty() {
                self.lists.push_back((peer, queue));
            }
            if copied {
                break;
            }
        }
        moved || (self.has_lists() && self.has_news())
    }

    fn has_more(&mut self, list: &List) -> bool {
        list.peek(1).is_some() && self.entry(list.id).failure.is_none()
    }

    fn copy(&mut self, list: &mut List) -> bool {
        let Some(import) = list.plan.import.clone().filter(|_| self.has_more(list)) else { return false };
        let (outcome, entry) = (list.copy_step(&import), self.entry(list.id));
        entry.partial |= outcome.is_ok();
        entry.failure = outcome.as_ref().err().map(failure_of);
        true
    }

    /// Posts in batches, so that their requests share system calls. Returns whether anything happened.
    fn fill_window(&mut self, queue: &mut VecDeque<List>) -> bool {
        // The news may be of this peer's end, and then none of its lists should dial again.
        if self.has_news() {
            return false;
        }
        let (mut under_way, mut is_reading, mut moved) = (0, false, false);
        for list in queue {
            list.keep_last_pieces(self.entry(list.id).loans - 1);
            under_way += list.weight;
            // A write could change what a read has yet to take, or take what it has yet to bring.
            let must_wait = list.plan.import.is_some() || (list.plan.writes && is_reading);
            if self.has_more(list) && (must_wait || (!moved && under_way > WINDOW * 3 / 4)) {
                break;
            }
            while self.has_more(list) {
                match self.post_piece(list, WINDOW - under_way) {
                    Ok(weight) => under_way += weight,
                    // Some operation will end, and make room.
                    Err(PostError::Full) => return moved,
                    Err(refusal) => {
                        self.entry(list.id).failure = Some(failure_of(&Error::from_refusal(refusal)))
                    }
                }
                moved = true;
            }
            is_reading |= !list.plan.writes && list.weight > 0;
        }
        moved
    }

    /// Returns what the piece counts for, which is at most `room`.
    fn post_piece(&mut self, list: &mut List, room: usize) -> Result<usize, PostError> {
        let block = list.peek(PIECE_MAX).expect("it has more");
        let (runtime, peer) = self.route(list.plan.region.address).expect("closing cancels every list");
        let weight = block.len.max(PIECE_WEIGHT_MIN);
        if weight > room || runtime.room_for_transmits(peer) == 0 {
            return Err(PostError::Full);
        }
        let (before, piece) = ((list.next, list.taken), list.memory.skip(block.local).take(block.len));
        list.advance(block.len);
        let remote = Remote { key: list.plan.region.key, address: block.remote as u64 };
        let more = list.peek(PIECE_MAX).is_some_and(|next| next.len.max(PIECE_WEIGHT_MIN) <= room - weight);
        let options = Options { context: list.id as u64, more, ..Options::default() };
        runtime.reporter().entries[list.id].loans += 1;
        let posted = match list.plan.writes {
            true => runtime.write(peer, remote, &piece.as_span().into(), None, options),
            false => runtime.read(peer, remote, &piece.into(), options),
        };
        if posted.is_err() {
            runtime.reporter().entries[list.id].loans -= 1;
            (list.next, list.taken) = before;
        }
        posted?;
        list.weights.push_back(weight);
        list.weight += weight;
        Ok(weight)
    }

    /// Ends a list whose blocks have all ended, or leaves that to its notice. Returns whether it has done with the queue.
    fn conclude(&mut self, list: &List) -> bool {
        let id = list.id;
        if self.has_more(list) || self.entry(id).loans > 1 {
            return false;
        }
        let Some(notice) = list.plan.notice.filter(|_| self.entry(id).failure.is_none()) else {
            self.table().end_loans(id, 1, None);
            return true;
        };
        // The news may be of the owner's death, and the process that is there now does not have the blocks.
        if self.has_news() {
            return false;
        }
        self.entry(id).loans = 0;
        let posted = match notice {
            Signal::Message { tag } => self.send_to_same_process(id, list.plan.region.address, tag),
            Signal::Count(counter) => {
                let add = Atomic::new(Operator::Sum, Datatype::U64).expect("integers can be added");
                self.transfer(id, &counter, (0..counter.len).into(), Transfer::Update(add))
            }
        };
        let Err(error) = posted else { return true };
        self.entry(id).loans = 1;
        if error != Error::Full {
            self.table().end_loans(id, 1, Some(failure_of(&error)));
        }
        error != Error::Full
    }

    /// A peer has gone. Its lists that have no piece under way to tell them so must neither dial nor give their notices.
    pub(super) fn fail_lists(&mut self, peer: Address) {
        let queue = self.lists.iter().filter(|(other, _)| *other == peer).flat_map(|(_, queue)| queue);
        let unfinished = queue.filter(|list| list.plan.notice.is_some() || list.peek(1).is_some());
        for id in unfinished.map(|list| list.id).collect::<Vec<_>>() {
            let entry = self.entry(id);
            if entry.loans == 1 {
                entry.failure.get_or_insert(Failure { cause: Cause::Reset, outcome_unknown: false });
            }
        }
    }

    /// Does nothing unless the entry is a list that is queued.
    pub(super) fn cancel_list(&mut self, id: Id) {
        let (peer, number) = (self.entry(id).peer, self.entry(id).tag);
        let Some((_, queue)) = self.lists.iter_mut().find(|(other, _)| *other == peer) else { return };
        let found = queue.binary_search_by_key(&number, |list| list.number).ok();
        let Some(list) = found.filter(|&index| queue[index].id == id).and_then(|index| queue.remove(index))
        else {
            return;
        };
        self.abort(id);
        self.entry(list.plan.local).loans -= 1;
        self.table().end_loans(id, 1, Some(Failure { cause: Cause::Cancelled, outcome_unknown: false }));
    }

    pub(super) fn cancel_lists_of(&mut self, region: Id) {
        if self.entry(region).loans > 1 {
            let lists =
                self.lists.iter().flat_map(|(_, queue)| queue).filter(|list| list.plan.local == region);
            lists.map(|list| list.id).collect::<Vec<_>>().into_iter().for_each(|id| self.cancel_list(id));
        }
    }
}
