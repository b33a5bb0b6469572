//! The copies that are kept of injects, and of atomics' inputs, until they can leave.

use ripstop_memory::Gather;
use smallvec::SmallVec;

use crate::completion::Reporter;
use crate::engine::Engine;
use crate::limits::{FRAME_PAYLOAD_MAX, INJECT_MAX, Limit};
use crate::operations::{Body, Stage, TransmitId};
use crate::peer::link::{Link, LinkId, Standing};
use crate::send::post::PostError;
use crate::sink::Sink;

/// The copies of one link, or of all.
#[derive(Clone, Copy, Default)]
pub(crate) struct Copies {
    pub bytes: usize,
    /// How many of them their callers take for sent.
    pub owed: usize,
}

impl<R: Reporter> Engine<R> {
    /// From now on an inject may be this long, up to [`INJECT_MAX`]. One that does not fit a frame is always copied.
    pub fn allow_injects(&mut self, len: usize) {
        self.inject_max = len.clamp(FRAME_PAYLOAD_MAX, INJECT_MAX);
    }

    /// The longest inject that it takes.
    pub fn inject_max(&self) -> usize {
        self.inject_max
    }

    /// How many more bytes of copies a link may hold.
    pub(crate) fn inject_room(&self, link: &Link) -> usize {
        self.limits.inject_bytes.room(link.copies.bytes, self.operations.copies.bytes)
    }

    /// An inject that could not leave would be lost to an `_exit`, so it is posted again once its link can take it.
    /// After a dial that failed it is accepted, or the caller would never hear of the failure.
    pub(crate) fn puts_inject_off(&mut self, sink: &impl Sink, id: LinkId) -> bool {
        let link = &mut self.links[id];
        let puts_off = link.standing == Standing::Unheard && !link.follows_failure && sink.is_negotiating(id);
        link.has_put_off |= puts_off;
        puts_off
    }

    /// Copies buffers, one after the other, and counts the copy against a link.
    pub(crate) fn keep_copy(
        &mut self,
        id: LinkId,
        parts: [&Gather; 2],
        owed: bool,
    ) -> Result<Body, PostError> {
        let len = parts[0].len() + parts[1].len();
        if len > self.inject_room(&self.links[id]) {
            return Err(self.reach(Limit::Injects));
        }
        let mut bytes = SmallVec::new();
        bytes.try_reserve_exact(len).map_err(|_| self.reach(Limit::Memory))?;
        bytes.resize(len, 0);
        let (head, tail) = bytes.split_at_mut(parts[0].len());
        parts[0].copy_to(head);
        parts[1].copy_to(tail);
        for copies in [&mut self.links[id].copies, &mut self.operations.copies] {
            *copies = Copies { bytes: copies.bytes + len, owed: copies.owed + usize::from(owed) };
        }
        Ok(Body::Copied { bytes, owed })
    }

    /// Moves an operation to an adapter, or back.
    pub(crate) fn set_stage(&mut self, op: TransmitId, stage: Stage) {
        let transmit = &mut self.operations.transmits[op];
        let counts = |stage| usize::from(stage == Stage::Offloaded && transmit.is_owed());
        self.operations.offloaded_injects =
            self.operations.offloaded_injects + counts(stage) - counts(transmit.stage);
        transmit.stage = stage;
    }

    /// Frees an operation's copy, if it has one. A free slot keeps its value, so ending would not.
    #[inline]
    pub(crate) fn release_copy(&mut self, op: TransmitId) {
        let transmit = &mut self.operations.transmits[op];
        let Body::Copied { ref bytes, owed } = transmit.body else { return };
        let (len, id) = (bytes.len(), transmit.link);
        transmit.body = Body::Released(len);
        self.operations.offloaded_injects -= usize::from(owed && transmit.stage == Stage::Offloaded);
        for copies in [&mut self.links[id].copies, &mut self.operations.copies] {
            *copies = Copies { bytes: copies.bytes - len, owed: copies.owed - usize::from(owed) };
        }
    }
}
