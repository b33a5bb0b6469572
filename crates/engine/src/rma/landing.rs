//! A peer's write whose body is arriving.

use ripstop_memory::SpanMut;

use crate::completion::{Denial, Kind, Reporter};
use crate::engine::Engine;
use crate::peer::link::{Inflow, LinkId};
use crate::rma::regions::Cursor;
use crate::rma::stride::Stride;

#[derive(Clone, Copy)]
pub(crate) struct Landing {
    /// The rest of the segment that is being filled. Once denied, the rest of the body is dropped.
    pub place: Result<Cursor, Denial>,
    /// Where the next segment is among the link's cursors.
    next: usize,
    stride: Stride,
    len: usize,
    left: usize,
    data: Option<u64>,
}

impl Landing {
    /// `first` is the first of the link's cursors, or why there are none.
    pub(crate) fn new(first: Result<Cursor, Denial>, len: usize, data: Option<u64>) -> Self {
        Landing { place: first, next: 1, stride: Stride::default(), len, left: len, data }
    }
}

impl<R: Reporter> Engine<R> {
    pub(crate) fn on_write_chunk(
        &mut self,
        id: LinkId,
        mut landing: Landing,
        fill: impl FnOnce(SpanMut<'_>) -> usize,
    ) {
        while landing.place.is_ok_and(|cursor| cursor.left == 0) {
            landing.place = Ok(self.links[id].cursors[landing.next]);
            landing.next += 1;
        }
        let memory = landing.place.and_then(|cursor| self.regions.reach(&cursor, true, landing.stride));
        let landed = match memory {
            Ok(memory) => fill(memory),
            Err(_) => self.swallow(landing.left, fill),
        };
        landing.left -= landed;
        landing.stride.note_taken(landed);
        landing.place = memory.and(landing.place).map(|mut cursor| {
            cursor.advance(landed);
            cursor
        });
        self.links[id].inflow = (landing.left > 0).then_some(Inflow::Write(landing));
        if landing.left == 0 {
            if landing.place.is_ok() {
                self.report_regions(id);
                self.report_access(id, Kind::RemoteWrite, landing.len, landing.data);
            }
            self.conclude(id, landing.place.map(drop));
        }
    }
}
