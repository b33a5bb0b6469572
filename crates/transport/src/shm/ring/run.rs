//! The frames at the head of a ring, for the engine to take in one loop.

use ripstop_memory::Span;

use super::{LINES, Lines, Position, SIMILAR_MAX};
use crate::Header;
use crate::record::Kind;
use crate::shm::mapping::CacheLine;
use crate::shm::pool::Pool;

/// Room is given back after each run, so a short one lets a sender that has none go on early.
const FRAMES_MAX: usize = 64;
/// This many bytes of payload count as one more frame.
const BYTES_PER_FRAME: usize = 256;
/// How many slots ahead it fetches, since a producer that is ahead has probably filled them.
const READ_AHEAD: usize = 10;

/// It ends with the lap, and before any record that is not a sound frame.
pub(super) struct Run<'a> {
    lines: Lines<'a>,
    pool: &'a Pool,
    pub at: Position,
    /// The line at which it ends.
    stop: u8,
    /// Of its frames so far: their payloads, and the slots after the first of each.
    pub bytes: usize,
    pub later_slots: usize,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn new(lines: Lines<'a>, at: Position, pool: &'a Pool) -> Self {
        Run { lines, pool, at, stop: LINES.min(at.line() + FRAMES_MAX) as u8, bytes: 0, later_slots: 0 }
    }

    #[inline(always)]
    fn next_long(&mut self) -> Option<(Header, Span<'a>)> {
        let record = self.lines.record(self.at).ok()?.filter(|it| it.prefix.kind == Kind::Frame)?;
        if record.prefix.pooled {
            self.pool.prefetch_after(record.place, record.prefix.len);
        }
        let payload = self.lines.payload(&record, self.pool).ok()?;
        self.at.line += record.slots as u8;
        self.lines.prefetch(self.at, READ_AHEAD, record.slots.min(SIMILAR_MAX), CacheLine::fetch);
        self.later_slots += record.slots - 1;
        let stop = usize::from(self.stop) + record.slots - 1;
        self.stop = LINES.min(stop.saturating_sub(payload.len() / BYTES_PER_FRAME)) as u8;
        self.bytes += payload.len();
        Some((record.header, payload))
    }
}

impl<'a> Iterator for Run<'a> {
    type Item = (Header, Span<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let Run { lines, at, .. } = *self;
        if at.line >= self.stop {
            return None;
        }
        let Some((header, payload)) = lines.short_frame(at) else {
            std::hint::cold_path();
            return self.next_long();
        };
        // At the end of the lap this fetches a few lines in vain, which costs less than wrapping round.
        lines.cache_line(at.line() + 1 + READ_AHEAD).fetch();
        self.at.line = at.line + 1;
        self.bytes += payload.len();
        Some((header, payload))
    }
}
