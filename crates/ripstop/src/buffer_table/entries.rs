//! The table that owns every lent buffer, and that the engine reports to.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;

use ripstop_engine::{
    Cause, Completion, Destination, Failure, Gap, Kind, NameSecret, PeerId, Peers, Reporter,
};
use ripstop_memory::{Scatter, SpanMut};
use rustc_hash::FxHashMap;

use super::counts::Waits;
use super::news::{Change, Inbox};
use crate::buffer::Memory;
use crate::{Address, Error};

/// An entry's index, which is also the context of its engine operations.
pub(crate) type Id = usize;

pub(super) struct Entries<N> {
    pub entries: Vec<Entry<N>>,
    pub free: Vec<Id>,
    /// Entries whose last engine operation has ended, in that order.
    pub ended: VecDeque<Id>,
    pub inbox: Arc<Inbox>,
    /// The address that the last post gave. Only a post dials.
    pub addressee: Address,
    /// The endpoint's job, if it is in one.
    pub members: Vec<Address>,
    /// By the key of a counter's region. None is empty.
    pub counts: FxHashMap<u64, Waits>,
}

pub(super) struct Entry<N> {
    pub memory: Memory,
    /// How many engine operations, or regions, can reach the memory. Until it is 0 the memory stays put.
    pub loans: usize,
    /// How much of the memory's capacity is initialised once every loan has ended in success.
    pub filled: Option<usize>,
    /// The longest message that a receive will take.
    pub limit: usize,
    pub matched: bool,
    /// A piece has succeeded, so a failure of another does not mean that nothing happened.
    pub partial: bool,
    pub failure: Option<Failure>,
    /// The target, or the source: the one asked for, and then the one found.
    pub peer: Address,
    pub tag: u64,
    /// Of a receive: the tag bits that need not agree, and whether its buffer may grow.
    pub ignore: u64,
    pub fitted: bool,
    /// It is a receive from anybody.
    pub undirected: bool,
    /// Keeps a directed receive's source known to the engine.
    pub held: Option<PeerId>,
    /// The key under which the memory is exposed.
    pub key: Option<u64>,
    pub note: N,
}

impl<N> Default for Entries<N> {
    fn default() -> Self {
        Entries {
            entries: Vec::new(),
            free: Vec::new(),
            ended: VecDeque::new(),
            inbox: Arc::default(),
            addressee: Address::LOOPBACK,
            members: Vec::new(),
            counts: FxHashMap::default(),
        }
    }
}

impl<N: Default> Entries<N> {
    #[cold]
    pub(super) fn grow(&mut self) -> Id {
        self.entries.push(Entry {
            memory: Memory::None,
            loans: 0,
            filled: None,
            limit: 0,
            matched: false,
            partial: false,
            failure: None,
            peer: Address::LOOPBACK,
            tag: 0,
            ignore: 0,
            fitted: false,
            undirected: false,
            held: None,
            key: None,
            note: N::default(),
        });
        self.entries.len() - 1
    }
}

impl<N> Entries<N> {
    /// Ends loans that the engine does not have.
    pub(super) fn end_loans(&mut self, id: Id, count: usize, failure: Option<Failure>) {
        let entry = &mut self.entries[id];
        entry.failure = entry.failure.or(failure);
        entry.loans -= count;
        if entry.loans == 0 {
            self.ended.push_back(id);
        }
    }
}

impl<N> Entry<N> {
    #[cold]
    pub(super) fn error(&self, failure: Failure) -> Error {
        match failure.cause {
            Cause::Truncated => Error::TooLong { len: self.filled.unwrap_or(0), limit: self.limit },
            _ => {
                let outcome_unknown = failure.outcome_unknown || self.partial;
                Error::from_failure(Failure { outcome_unknown, ..failure }, self.peer)
            }
        }
    }

    /// Empties the buffer, and lends the first `len` bytes of its capacity, or all if there are fewer.
    ///
    /// # Safety
    /// No other loan of the memory may still be used, and this one must be counted in `loans`.
    #[inline]
    pub(super) unsafe fn room(&mut self, len: usize) -> SpanMut<'static> {
        let bytes = self.memory.vec();
        bytes.clear();
        // SAFETY: the capacity is writable, and stays where it is while the loan is counted.
        unsafe { SpanMut::from_raw(bytes.as_mut_ptr(), len.min(bytes.capacity())) }
    }
}

impl<N> Reporter for Entries<N> {
    #[inline(always)]
    fn report(&mut self, completion: &Completion, peers: &Peers) {
        // What peers do to our regions is silent, unless a C peer attached a word that nobody here reads.
        if completion.silent || completion.kind.is_remote() {
            return;
        }
        let id = completion.context as Id;
        let entry = &mut self.entries[id];
        if completion.kind == Kind::TaggedReceive {
            (entry.filled, entry.tag) = (Some(completion.len + completion.overflow), completion.tag);
            if entry.undirected
                && let Some(source) = completion.source.and_then(|source| peers.address(source))
            {
                entry.peer = source.into();
            }
        }
        match completion.failure {
            None => entry.partial = true,
            Some(failure) => {
                std::hint::cold_path();
                entry.failure.get_or_insert(failure).outcome_unknown |= failure.outcome_unknown;
            }
        }
        entry.loans -= 1;
        if entry.loans == 0 {
            self.ended.push_back(id);
        }
    }

    #[inline(always)]
    fn region_written(&mut self, key: u64) {
        if !self.counts.is_empty() {
            self.review_counts(key);
        }
    }

    fn gap(&mut self, peer: SocketAddr, _: Gap) {
        self.inbox.push(peer.into(), Change::Gap);
    }

    fn secret_of(&self, peer: SocketAddr) -> Option<NameSecret> {
        self.addressee.secret().filter(|_| self.addressee == peer.into())
    }

    fn names(&self) -> Vec<Destination> {
        let name =
            |&member: &Address| Destination { secret: member.secret(), ..SocketAddr::from(member).into() };
        self.members.iter().map(name).collect()
    }

    fn room_for(&mut self, context: u64, len: usize) -> Scatter {
        let entry = &mut self.entries[context as Id];
        entry.matched = true;
        if len > entry.limit {
            return Scatter::EMPTY;
        }
        let bytes = entry.memory.vec();
        bytes.clear();
        if bytes.try_reserve_exact(len).is_err() {
            entry.limit = bytes.capacity();
            return Scatter::EMPTY;
        }
        // SAFETY: the receive is the one loan, and the engine replaces any earlier span with this one.
        unsafe { entry.room(len) }.into()
    }
}
