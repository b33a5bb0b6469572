//! The fence around lent memory: a runtime endpoint, and the buffers that it can reach.
//!
//! A buffer moves into an entry of the table, and the engine is given raw spans of it. The entry counts
//! those loans, and the buffer moves out only when none is left. No future or guard holds a lent buffer,
//! so dropping or forgetting one cannot free memory under a transfer.

mod counts;
mod entries;
mod imports;
mod lists;
mod news;
mod posts;
mod regions;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ripstop_engine::{PeerId, Selector};
use ripstop_runtime::{Binding, Role, Settings, Waiter};

pub(crate) use self::entries::Id;
use self::entries::{Entries, Entry};
use self::imports::Imports;
use self::lists::Lists;
pub(crate) use self::lists::Plan;
use self::news::News;
pub(crate) use self::posts::Transfer;
use crate::buffer::Memory;
use crate::mapped::Directory;
use crate::{Address, Error, Result, Stats, Tags};

/// It takes 4 ms to leave at 1 Gbit/s, where a socket would hold eight times as much ahead of a call.
const UNSENT_MAX: usize = 512 << 10;

type Runtime<N> = ripstop_runtime::Endpoint<Entries<N>>;

/// `N` is what the owner notes about each entry.
pub(crate) struct BufferTable<N> {
    /// It holds the entries. Once it is gone, `closed` does.
    runtime: Option<Runtime<N>>,
    closed: Entries<N>,
    address: Address,
    message_limit: usize,
    /// The peer of the entries' `addressee`, held, which spares the next post a lookup.
    recent: PeerId,
    news: News,
    lists: Lists,
    /// Made for the first region that local peers can map.
    directory: Option<Directory>,
    imports: Imports,
}

// SAFETY: every span in the runtime or a list is of a buffer in its entries, and no copy of one leaves the table, so they
// all move together.
unsafe impl<N: Send> Send for BufferTable<N> {}

/// An entry that has ended.
pub(crate) struct Ended {
    pub memory: Memory,
    pub result: Result<()>,
    pub peer: Address,
    pub tag: u64,
}

/// A closed endpoint's links. Dropping them waits for what was reported as sent.
pub(crate) struct Links<N>(#[expect(dead_code, reason = "it is only dropped")] Runtime<N>);

// SAFETY: closing has ended every loan, so the runtime uses no span again.
unsafe impl<N: Send> Send for Links<N> {}

impl<N: Default> BufferTable<N> {
    pub fn bind(binding: Binding, settings: &Settings, message_limit: usize) -> Result<Self> {
        let settings = Settings { unsent_max: Some(UNSENT_MAX), ..settings.clone() };
        let mut runtime =
            Runtime::bind(binding, Role::Unconnected, &settings, Entries::default()).map_err(Error::setup)?;
        // `Region::copy_out` sees a short write whole.
        runtime.offload_regions(ripstop_engine::Offloading { only_long: true, embedding: None });
        let address = Address::from(runtime.address()).with_secret(runtime.secret());
        runtime.reporter().addressee = address;
        let recent = runtime.hold_peer(address.into());
        let news = News::new(runtime.reporter().inbox.clone());
        runtime.observe(news.observer());
        Ok(BufferTable {
            runtime: Some(runtime),
            closed: Entries::default(),
            address,
            message_limit,
            recent,
            news,
            lists: Lists::new(),
            directory: None,
            imports: Imports::default(),
        })
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn lend(&mut self, look: &mut dyn FnMut(&mut dyn ripstop_runtime::view::Subject)) {
        self.runtime.iter_mut().for_each(|runtime| look(runtime));
    }

    /// Tells those who look in whom else to ask.
    pub fn note_members(&mut self, members: &[Address]) {
        self.runtime.iter_mut().for_each(|runtime| runtime.reporter().members = members.into());
    }

    pub fn message_limit(&self) -> usize {
        self.message_limit
    }

    #[inline(always)]
    fn table(&mut self) -> &mut Entries<N> {
        self.runtime.as_mut().map_or(&mut self.closed, Runtime::reporter)
    }

    #[inline(always)]
    fn entry(&mut self, id: Id) -> &mut Entry<N> {
        &mut self.table().entries[id]
    }

    /// An entry that is about to be lent. With an earlier loan still open, its count would be lost.
    #[inline(always)]
    fn unlent(&mut self, id: Id) -> &mut Entry<N> {
        let entry = self.entry(id);
        assert_eq!(entry.loans, 0, "the buffer is still lent");
        entry
    }

    #[inline(always)]
    pub fn note(&mut self, id: Id) -> &mut N {
        &mut self.entry(id).note
    }

    /// Every id that has been used is below this.
    pub fn id_limit(&mut self) -> Id {
        self.table().entries.len()
    }

    /// Takes a buffer into a new entry. Its note is whatever the last occupant left.
    #[inline(always)]
    pub fn open(&mut self, memory: Memory) -> Id {
        // With nothing to drop on a panic, it need not go by way of the stack.
        let memory = ManuallyDrop::new(memory);
        let table = self.table();
        let id = table.free.pop().unwrap_or_else(|| table.grow());
        let entry = &mut table.entries[id];
        // The last occupant left `Memory::None`, which needs no dropping.
        std::mem::forget(std::mem::replace(&mut entry.memory, ManuallyDrop::into_inner(memory)));
        (entry.filled, entry.failure) = (None, None);
        (entry.matched, entry.partial, entry.undirected) = (false, false, false);
        id
    }

    /// Frees an entry that the engine cannot reach any more, and gives its buffer back.
    #[inline(always)]
    pub fn reclaim(&mut self, id: Id) -> Ended {
        let (entry, filled) = self.vacate(id);
        if let Some(len) = filled {
            // SAFETY: the engine reported that it wrote these bytes of the capacity that it was lent.
            unsafe { entry.memory.vec().set_len(len) };
        }
        let result = entry.failure.map_or(Ok(()), |failure| Err(entry.error(failure)));
        Ended { memory: std::mem::take(&mut entry.memory), result, peer: entry.peer, tag: entry.tag }
    }

    /// Of an entry that has ended.
    #[inline(always)]
    pub fn has_failed(&mut self, id: Id) -> bool {
        self.entry(id).failure.is_some()
    }

    /// [`BufferTable::reclaim`] for a vector, without the result: it, the peer and the tag. They stay in
    /// registers, where an [`Ended`] is stored in small pieces and stalls the wide loads that move it.
    #[inline(always)]
    pub fn reclaim_vec(&mut self, id: Id) -> (Vec<u8>, Address, u64) {
        let (entry, filled) = self.vacate(id);
        let Memory::Vec(bytes) = &mut entry.memory else { unreachable!("a buffer comes back as it went") };
        let (start, len, capacity) = (bytes.as_mut_ptr(), filled.unwrap_or(bytes.len()), bytes.capacity());
        std::mem::forget(std::mem::take(&mut entry.memory));
        // SAFETY: the parts are those of the vector just forgotten, with the length that the engine wrote.
        (unsafe { Vec::from_raw_parts(start, len, capacity) }, entry.peer, entry.tag)
    }

    /// Frees an entry, whose buffer the caller must take. Also returns how much of that was filled.
    #[inline(always)]
    fn vacate(&mut self, id: Id) -> (&mut Entry<N>, Option<usize>) {
        let entry = self.unlent(id);
        if let (Some(peer), Some(runtime)) = (entry.held.take(), &mut self.runtime) {
            runtime.release_peer(peer);
        }
        let table = self.table();
        table.free.push(id);
        let entry = &mut table.entries[id];
        let filled = entry.filled.filter(|_| entry.failure.is_none());
        (entry, filled)
    }

    /// The next entry whose last engine operation has ended.
    #[inline(always)]
    pub fn next_ended(&mut self) -> Option<Id> {
        loop {
            let table = self.table();
            let id = table.ended.pop_front()?;
            if table.entries[id].failure.is_none() || !self.receive_again(id) {
                return Some(id);
            }
        }
    }

    pub fn is_lent(&mut self, id: Id) -> bool {
        self.entry(id).loans > 0
    }

    /// Whether a receive has found a message, which may not have arrived yet.
    pub fn has_matched(&mut self, id: Id) -> bool {
        self.entry(id).matched
    }

    /// Ends what remains of an entry's operation, at once. A receive gives back a message that it has begun to
    /// take: that is only in its vector's spare capacity, where the caller never sees it.
    pub fn cancel(&mut self, id: Id) {
        if self.has_lists() {
            self.cancel_list(id);
        }
        if !self.table().counts.is_empty() {
            self.table().cancel_count(id);
        }
        self.abort(id);
    }

    /// Ends an entry's engine operations.
    fn abort(&mut self, id: Id) {
        if let Some(runtime) = &mut self.runtime {
            while runtime.abort(id as u64) {}
        }
    }

    /// Drops the waiting messages with these tags.
    pub fn discard(&mut self, tags: Tags) {
        if let Some(runtime) = &mut self.runtime {
            runtime.discard_waiting(Selector { source: None, tag: Some(tags.tag), ignore: tags.ignore });
        }
    }

    /// Takes what has arrived and writes what is waiting. Returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, reader: Option<&Waiter>) -> bool {
        let moved = self.runtime.as_mut().is_some_and(|runtime| runtime.progress(reader));
        (self.has_lists() && self.advance_lists()) || moved
    }

    /// The same on every path, so that each link that has ended is found.
    pub fn look_for_departures(&mut self) {
        self.runtime.iter_mut().for_each(|runtime| _ = runtime.progress_fully());
    }

    #[inline(always)]
    pub fn has_lists(&self) -> bool {
        !self.lists.is_empty()
    }

    pub fn stats(&self) -> Stats {
        let Some(runtime) = &self.runtime else { return Stats::default() };
        let (totals, usage, direct) = (runtime.totals(), runtime.usage(), runtime.direct_bytes());
        Stats {
            bytes_sent: totals.sent,
            bytes_received: totals.received,
            bytes_direct: direct.read.load(Relaxed) + direct.written.load(Relaxed),
            links: usage.links,
            links_failed: totals.failed_links,
            resumptions: totals.resumptions,
            operations: usage.operations,
            operations_failed: totals.failed_operations,
            messages_waiting: usage.messages,
        }
    }

    pub fn attach(&self, waiter: &Waiter) -> std::io::Result<()> {
        self.runtime.as_ref().map_or(Ok(()), |runtime| waiter.attach(runtime))
    }

    /// Makes an attached waiter readable when there is work. Returns `false` if there is some already.
    pub fn arm(&mut self, waiter: &Arc<Waiter>) -> bool {
        !self.advance_lists() && self.runtime.as_mut().is_some_and(|runtime| runtime.arm(waiter))
    }

    /// Ends every loan. The entries stay, for their owners to reclaim.
    pub fn close(&mut self) -> Option<Links<N>> {
        for id in 0..self.id_limit() {
            self.revoke(id);
            if self.is_lent(id) {
                self.cancel(id);
            }
            self.entry(id).memory.take_back();
        }
        (self.directory, self.imports) = Default::default();
        let mut runtime = self.runtime.take()?;
        self.closed = std::mem::take(runtime.reporter());
        assert!(self.closed.entries.iter().all(|entry| entry.loans == 0), "a loan outlived its endpoint");
        Some(Links(runtime))
    }
}
