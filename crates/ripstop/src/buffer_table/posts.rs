//! Starting operations on lent buffers. A post that returns an error has lent nothing.

use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, TRANSFER_MAX};
use ripstop_engine::{AtomicRequest, Cause, Failure, Label, Options, PeerId, PostError, Remote, Selector};
use ripstop_memory::{Atomic, Gather, Scatter, Span, SpanMut};

use super::{BufferTable, Id, Runtime};
use crate::error::CLOSED;
use crate::layout::{NO_MEMORY_FOR_READ, WRONG_LENGTH};
use crate::{Address, Error, Layout, RegionHandle, Result, Tags};

/// The most contiguous pieces in one access, which leaves room in the engine's table for others.
const PIECES_MAX: usize = 1 << 16;

/// What an access to a region does with its buffer.
#[derive(Clone, Copy)]
pub(crate) enum Transfer {
    /// Fills it.
    Read,
    /// Copies it to the region.
    Write,
    /// Takes its operands from it.
    Update(Atomic),
    /// Takes one operand from it and perhaps a comparand, and puts the old value in place of the first.
    Fetch(Atomic),
}

impl Transfer {
    #[inline(always)]
    pub fn atomic(self) -> Option<Atomic> {
        match self {
            Transfer::Read | Transfer::Write => None,
            Transfer::Update(atomic) | Transfer::Fetch(atomic) => Some(atomic),
        }
    }
}

#[inline(always)]
fn options(id: Id) -> Options {
    Options { context: id as u64, ..Options::default() }
}

#[inline(always)]
fn label(tag: u64) -> Label {
    Label { tag: Some(tag), data: None }
}

impl<N: Default> BufferTable<N> {
    #[inline(always)]
    pub(super) fn route(&mut self, to: Address) -> Result<(&mut Runtime<N>, PeerId)> {
        let Some(runtime) = &mut self.runtime else { return Err(CLOSED) };
        if !runtime.reporter().addressee.is_identical(&to) {
            std::hint::cold_path();
            runtime.reporter().addressee = to;
            let last = std::mem::replace(&mut self.recent, runtime.hold_peer(to.into()));
            runtime.release_peer(last);
        }
        Ok((runtime, self.recent))
    }

    #[inline(always)]
    fn accepted(&mut self, id: Id, posted: Result<(), PostError>) -> Result<()> {
        posted.map_err(|refusal| {
            self.entry(id).loans = 0;
            Error::from_refusal(refusal)
        })
    }

    #[inline(always)]
    pub fn send(&mut self, id: Id, to: Address, tag: u64) -> Result<()> {
        self.send_as(id, to, tag, false)
    }

    /// See [`Options::urgent`].
    #[inline(always)]
    pub fn send_as(&mut self, id: Id, to: Address, tag: u64, urgent: bool) -> Result<()> {
        self.send_by(id, to, |runtime, peer, body| {
            runtime.send(peer, label(tag), body, Options { urgent, ..options(id) })
        })
    }

    /// Sends to the process that has been at this address, unless its departure has been reported.
    pub(super) fn send_to_same_process(&mut self, id: Id, to: Address, tag: u64) -> Result<()> {
        self.send_by(id, to, |runtime, peer, body| runtime.send_on_route(peer, label(tag), body, options(id)))
    }

    #[inline(always)]
    fn send_by(
        &mut self,
        id: Id,
        to: Address,
        post: impl FnOnce(&mut Runtime<N>, PeerId, &Gather) -> Result<(), PostError>,
    ) -> Result<()> {
        self.unlent(id);
        let (runtime, peer) = self.route(to)?;
        let entry = &mut runtime.reporter().entries[id];
        (entry.loans, entry.peer) = (1, to);
        let bytes = entry.memory.span();
        // SAFETY: the loan is counted until the engine reports it.
        let body = unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) };
        let posted = post(runtime, peer, &body.into());
        self.accepted(id, posted)
    }

    /// Sends a short message at once or not at all. Nothing is reported. With `more`, it may wait
    /// for the next poll, to share a system call with others.
    #[inline(always)]
    pub fn inject(&mut self, to: Address, tag: u64, bytes: &[u8], more: bool) -> Result<()> {
        let (runtime, peer) = self.route(to)?;
        // SAFETY: the engine keeps no span of an inject beyond the post.
        let body = unsafe { Span::from_raw(bytes.as_ptr(), bytes.len()) };
        let options = Options { context: u64::MAX, inject: true, silent: true, more, ..Options::default() };
        if runtime.try_send::<false>(peer, label(tag), body, options) {
            return Ok(());
        }
        let options = Options { unqueued: true, ..options };
        runtime.send(peer, label(tag), &body.into(), options).map_err(Error::from_refusal)
    }

    /// With a `limit` the buffer grows to fit the message, and without one its capacity is the limit.
    #[inline(always)]
    pub fn receive(
        &mut self,
        id: Id,
        source: Option<Address>,
        tags: Tags,
        limit: Option<usize>,
    ) -> Result<()> {
        self.unlent(id).memory.vec().clear();
        let held = source.map(|source| self.route(source).map(|(_, peer)| peer)).transpose()?;
        let Some(runtime) = &mut self.runtime else { return Err(CLOSED) };
        held.into_iter().for_each(|peer| runtime.hold_again(peer));
        let selector = Selector { source: held, tag: Some(tags.tag), ignore: tags.ignore };
        let entry = &mut runtime.reporter().entries[id];
        (entry.loans, entry.held, entry.peer) = (1, held, source.unwrap_or(self.address));
        (entry.ignore, entry.fitted, entry.undirected) = (tags.ignore, limit.is_some(), held.is_none());
        let posted = match limit {
            Some(limit) => {
                entry.limit = limit;
                runtime.receive_fitted(selector, options(id))
            }
            None => {
                // SAFETY: the entry has no other loan, and the loan is counted until the engine reports it.
                let room = unsafe { entry.room(usize::MAX) };
                entry.limit = room.len();
                match runtime.try_receive(selector, room, options(id)) {
                    true => Ok(()),
                    false => runtime.receive(selector, room.into(), options(id)),
                }
            }
        };
        if let Some(peer) = held.filter(|_| posted.is_ok() && runtime.reporter().entries[id].loans > 0) {
            runtime.watch(peer);
        }
        self.accepted(id, posted)
    }

    /// A receive from anybody should not fail because one sender died half-way through a message, so it
    /// waits for another. Returns whether the failed entry was such a receive.
    #[cold]
    pub(super) fn receive_again(&mut self, id: Id) -> bool {
        let entry = self.entry(id);
        let lost = entry.failure.is_some_and(|failure| failure.cause == Cause::Reset);
        if !lost || !entry.undirected {
            return false;
        }
        let (tags, limit) =
            (Tags { tag: entry.tag, ignore: entry.ignore }, entry.fitted.then_some(entry.limit));
        let failure = entry.failure.take();
        let posted = self.receive(id, None, tags, limit).is_ok();
        if !posted {
            self.entry(id).failure = failure;
        }
        posted
    }

    /// Posts an engine operation for each contiguous piece. The entry ends when they all have.
    pub fn transfer(
        &mut self,
        id: Id,
        region: &RegionHandle,
        layout: Layout,
        transfer: Transfer,
    ) -> Result<()> {
        let longest = if matches!(transfer, Transfer::Update(_)) { FRAME_PAYLOAD_MAX } else { TRANSFER_MAX };
        let memory = self.prepare(id, region, layout, transfer)?;
        let pieces = layout.piece_count(longest);
        if pieces > PIECES_MAX {
            return Err(Error::Invalid(
                "an access has at most 65,536 blocks, or 256 MiB of operands; split it",
            ));
        }
        self.fall_behind(region.address);
        let (runtime, peer) = self.route(region.address)?;
        if pieces > 1 && runtime.room_for_transmits(peer) < pieces {
            return Err(Error::Full);
        }
        let table = runtime.reporter();
        let entry = &mut table.entries[id];
        (entry.loans, entry.peer) = (pieces, region.address);
        if pieces == 0 {
            table.ended.push_back(id);
        }
        for (index, (offset, packed)) in layout.pieces(longest).enumerate() {
            let remote = Remote { key: region.key, address: offset as u64 };
            let piece = memory.skip(packed.start).take(packed.len());
            let (body, options) =
                (Gather::from(piece.as_span()), Options { more: index + 1 < pieces, ..options(id) });
            let request = |atomic, comparands, result| AtomicRequest {
                atomic,
                operands: body.clone(),
                comparands,
                result,
                data: None,
            };
            let posted = match transfer {
                Transfer::Read => runtime.read(peer, remote, &piece.into(), options),
                Transfer::Write => runtime.write(peer, remote, &body, None, options),
                Transfer::Update(atomic) => {
                    runtime.atomic(peer, remote, &request(atomic, Gather::EMPTY, None), options)
                }
                Transfer::Fetch(atomic) => {
                    let comparand = memory.skip(piece.len()).as_span().into();
                    runtime.atomic(
                        peer,
                        remote,
                        &request(atomic, comparand, Some(Scatter::from(piece))),
                        options,
                    )
                }
            };
            match posted {
                Ok(()) => {}
                Err(_) if index == 0 => return self.accepted(id, posted),
                // There was room for every piece, but memory has run out.
                Err(_) => {
                    let failure = Failure { cause: Cause::NoMemory, outcome_unknown: true };
                    runtime.reporter().end_loans(id, pieces - index, Some(failure));
                    break;
                }
            }
        }
        if let Transfer::Read = transfer {
            self.entry(id).filled = Some(layout.len());
        }
        Ok(())
    }

    /// Checks an access, and gives the span that its pieces are cut from. The caller counts their loans.
    fn prepare(
        &mut self,
        id: Id,
        region: &RegionHandle,
        layout: Layout,
        transfer: Transfer,
    ) -> Result<SpanMut<'static>> {
        let entry = self.unlent(id);
        if let Transfer::Read = transfer {
            entry.memory.vec().clear();
        }
        layout.check(region.len)?;
        let len = layout.len();
        // SAFETY: the entry has no other loan, its memory stays until the loans end, and only a `BufferMut` is written.
        unsafe {
            match transfer {
                Transfer::Read => match entry.memory.vec().try_reserve_exact(len) {
                    Ok(()) => Ok(entry.room(len)),
                    Err(_) => Err(NO_MEMORY_FOR_READ),
                },
                Transfer::Fetch(_) => {
                    let inputs = entry.memory.vec();
                    Ok(SpanMut::from_raw(inputs.as_mut_ptr(), inputs.len()))
                }
                _ if entry.memory.span().len() == len => {
                    Ok(SpanMut::from_raw(entry.memory.span().as_ptr().cast_mut(), len))
                }
                _ => Err(WRONG_LENGTH),
            }
        }
    }
}
