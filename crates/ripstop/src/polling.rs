//! The busy-polling form: an endpoint that one thread owns, with no lock, executor or thread behind it.
//!
//! Each post names a token of the caller's choice, and [`Endpoint::poll`] hands the token back with the
//! buffer and the result. Nothing moves between polls, peers' accesses to regions included.
//!
//! ```
//! use ripstop::{Address, Endpoint};
//!
//! let builder = Endpoint::builder().address(Address::LOOPBACK);
//! let (mut alice, mut bob) = (builder.bind_polling()?, builder.bind_polling()?);
//! bob.receive(1, None, 7, Vec::with_capacity(64))?;
//! alice.send(2, bob.address(), 7, b"hello".to_vec())?;
//! let received = loop {
//!     alice.poll();
//!     if let Some(completion) = bob.poll() {
//!         break completion;
//!     }
//! };
//! received.result?;
//! assert_eq!((received.token, &received.buffer[..]), (1, &b"hello"[..]));
//! # Ok::<(), ripstop::Error>(())
//! ```

use ripstop_runtime::pace;
use rustc_hash::FxHashMap;

use crate::buffer::{Lend, Memory};
use crate::buffer_table::{BufferTable, Ended, Id, Transfer};
use crate::events::Backlog;
use crate::message::check_tag;
use crate::remote::Update;
use crate::{Access, Address, Element, Error, Failed, Layout, Op, PeerEvent, RegionHandle, Result, Tags};

/// What a post returns. After an error there will be no completion.
pub type Posted = Result<(), Failed<Vec<u8>>>;

/// An endpoint from [`Builder::bind_polling`](crate::Builder::bind_polling). Its operations mean what they
/// do on the [async endpoint](crate::Endpoint), and it talks to those and to C programs alike.
///
/// Dropping it frees the buffers of unfinished operations, and waits for what was reported as sent.
pub struct Endpoint {
    buffers: BufferTable<u64>,
    regions: FxHashMap<RegionHandle, Id>,
    events: Backlog,
}

/// The ending of an operation.
#[derive(Debug)]
pub struct Completion {
    /// What it was posted with.
    pub token: u64,
    /// Whether it worked.
    pub result: Result<()>,
    /// The buffer, which holds what was received, read or fetched.
    pub buffer: Vec<u8>,
    /// Who sent the message, or whom the operation was for.
    pub peer: Address,
    /// The tag of a received message.
    pub tag: u64,
}

impl Endpoint {
    pub(crate) fn new(buffers: BufferTable<u64>) -> Self {
        Endpoint { buffers, regions: FxHashMap::default(), events: Backlog::default() }
    }

    /// Where peers reach it.
    pub fn address(&self) -> Address {
        self.buffers.address()
    }

    /// Makes progress, and returns an operation that has ended, if any has. A thread that polls in vain
    /// for long yields its core now and then.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        let id = self.buffers.next_ended().or_else(|| self.advance())?;
        let token = *self.buffers.note(id);
        if self.buffers.has_failed(id) {
            std::hint::cold_path();
            let Ended { memory, result, peer, tag } = self.buffers.reclaim(id);
            return Some(Completion { token, result, buffer: Vec::reclaim(memory), peer, tag });
        }
        let (buffer, peer, tag) = self.buffers.reclaim_vec(id);
        Some(Completion { token, result: Ok(()), buffer, peer, tag })
    }

    #[inline]
    fn advance(&mut self) -> Option<Id> {
        pace::polled(self.buffers.progress(None));
        while let Some(event) = self.buffers.next_event() {
            self.events.push(event);
        }
        self.buffers.next_ended()
    }

    /// The oldest news of a peer that polling has found.
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.events.pop()
    }

    #[inline(always)]
    fn post(
        &mut self,
        token: u64,
        buffer: Vec<u8>,
        post: impl FnOnce(&mut BufferTable<u64>, Id) -> Result<()>,
    ) -> Posted {
        let id = self.buffers.open(Memory::Vec(buffer));
        *self.buffers.note(id) = token;
        post(&mut self.buffers, id).map_err(|error| self.give_back(id, error))
    }

    #[cold]
    fn give_back(&mut self, id: Id, error: Error) -> Failed<Vec<u8>> {
        Failed { error, buffer: Vec::reclaim(self.buffers.reclaim(id).memory) }
    }

    /// Sends a message of any length.
    #[inline]
    pub fn send(&mut self, token: u64, to: Address, tag: u64, body: Vec<u8>) -> Posted {
        self.post(token, body, |buffers, id| check_tag(tag).and_then(|()| buffers.send(id, to, tag)))
    }

    /// Copies a message of up to 4 KiB to the link now, or returns [`Error::Full`]. It has no completion:
    /// if the link then fails, [`Endpoint::next_event`] tells.
    #[inline]
    pub fn try_send(&mut self, to: Address, tag: u64, body: &[u8]) -> Result<()> {
        check_tag(tag)?;
        self.buffers.inject(to, tag, body, false)
    }

    /// Receives from one peer or from any. The buffer never grows: a message longer than its capacity ends
    /// the receive with [`Error::TooLong`].
    #[inline]
    pub fn receive(
        &mut self,
        token: u64,
        from: Option<Address>,
        tags: impl Into<Tags>,
        buffer: Vec<u8>,
    ) -> Posted {
        let tags = tags.into();
        self.post(token, buffer, |buffers, id| {
            check_tag(tags.tag).and_then(|()| buffers.receive(id, from, tags, None))
        })
    }

    /// Reads part of a region, in place of the buffer's contents.
    pub fn read(
        &mut self,
        token: u64,
        from: &RegionHandle,
        layout: impl Into<Layout>,
        buffer: Vec<u8>,
    ) -> Posted {
        self.post(token, buffer, |buffers, id| buffers.transfer(id, from, layout.into(), Transfer::Read))
    }

    /// Writes part of a region.
    pub fn write(
        &mut self,
        token: u64,
        to: &RegionHandle,
        layout: impl Into<Layout>,
        data: Vec<u8>,
    ) -> Posted {
        self.post(token, data, |buffers, id| buffers.transfer(id, to, layout.into(), Transfer::Write))
    }

    /// See [`Remote::accumulate`](crate::Remote::accumulate).
    pub fn accumulate<T: Element>(
        &mut self,
        token: u64,
        to: &RegionHandle,
        layout: impl Into<Layout>,
        op: Op,
        operands: &[T],
    ) -> Result<()> {
        self.update(token, to, Update::accumulate(layout.into(), op, operands)?)
    }

    /// See [`Remote::fetch_and_op`](crate::Remote::fetch_and_op). The buffer starts with the old value.
    pub fn fetch_and_op<T: Element>(
        &mut self,
        token: u64,
        to: &RegionHandle,
        offset: usize,
        op: Op,
        operand: T,
    ) -> Result<()> {
        self.update(token, to, Update::fetch(offset, op.into(), &[operand])?)
    }

    /// See [`Remote::compare_and_swap`](crate::Remote::compare_and_swap). The buffer starts with the old value.
    pub fn compare_and_swap<T: Element>(
        &mut self,
        token: u64,
        to: &RegionHandle,
        offset: usize,
        expected: T,
        new: T,
    ) -> Result<()> {
        self.update(token, to, Update::swap(offset, expected, new)?)
    }

    fn update(&mut self, token: u64, to: &RegionHandle, update: Update) -> Result<()> {
        let Update { inputs, layout, transfer } = update;
        Ok(self.post(token, inputs, |buffers, id| buffers.transfer(id, to, layout, transfer))?)
    }

    /// Ends every unfinished operation with this token at once. Each still has its completion.
    pub fn cancel(&mut self, token: u64) {
        for id in 0..self.buffers.id_limit() {
            if *self.buffers.note(id) == token && self.buffers.is_lent(id) {
                self.buffers.cancel(id);
            }
        }
    }

    /// Lets whoever has the handle reach `memory`, until it is revoked.
    pub fn expose(&mut self, memory: Vec<u8>, access: Access) -> RegionHandle {
        let id = self.buffers.open(Memory::Vec(memory));
        let handle = self.buffers.expose(id, access);
        self.regions.insert(handle, id);
        handle
    }

    /// Takes a region back from its peers, even in the middle of their transfers.
    pub fn revoke(&mut self, region: &RegionHandle) -> Result<Vec<u8>> {
        let id = self.regions.remove(region).ok_or(NOT_EXPOSED)?;
        self.buffers.revoke(id);
        Ok(Vec::reclaim(self.buffers.reclaim(id).memory))
    }

    /// Fills `out` from one of this endpoint's regions.
    pub fn copy_out(&mut self, region: &RegionHandle, offset: usize, out: &mut [u8]) -> Result<()> {
        self.buffers.copy_out(*self.regions.get(region).ok_or(NOT_EXPOSED)?, offset, out)
    }

    /// Copies `bytes` into one of this endpoint's regions.
    pub fn copy_in(&mut self, region: &RegionHandle, offset: usize, bytes: &[u8]) -> Result<()> {
        self.buffers.copy_in(*self.regions.get(region).ok_or(NOT_EXPOSED)?, offset, bytes)
    }
}

const NOT_EXPOSED: Error = Error::Invalid("this endpoint does not expose that region");

impl std::fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("polling::Endpoint").field(&self.address()).finish()
    }
}
