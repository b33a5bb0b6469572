//! The frames at the head of a ring, for the engine to take in one loop.

use ripstop_memory::Span;

use super::pool::Pool;
use super::ring::{Consumer, Pair};
use crate::Header;
use crate::record::Kind;

/// Room is given back after each run, so a short one lets a sender that has none go on early.
const FRAMES_MAX: usize = 64;
/// This many bytes of payload count as one more frame.
const BYTES_PER_FRAME: usize = 256;

/// It ends before any record that is not a sound frame.
pub(super) struct Run<'a> {
    consumer: &'a mut Consumer,
    pair: &'a Pair,
    pool: &'a Pool,
    pub taken: usize,
    most: usize,
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn new(consumer: &'a mut Consumer, pair: &'a Pair, pool: &'a Pool) -> Self {
        Run { consumer, pair, pool, taken: 0, most: FRAMES_MAX }
    }
}

impl<'a> Iterator for Run<'a> {
    type Item = (Header, Span<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.taken >= self.most {
            return None;
        }
        if let short @ Some(_) = self.consumer.next_short(self.pair) {
            self.taken += 1;
            self.consumer.prefetch(self.pair);
            return short;
        }
        std::hint::cold_path();
        let record = self.consumer.peek_record(self.pair).ok()?.filter(|it| it.prefix.kind == Kind::Frame)?;
        let payload = if record.prefix.pooled {
            self.pool.prefetch_after(record.place, record.prefix.len);
            self.pool.payload(record.place, record.prefix.len).ok()?
        } else {
            self.pair.span(record.place, record.prefix.len)
        };
        self.consumer.pass_in_run(self.pair, &record);
        self.taken += 1;
        self.most = self.most.saturating_sub(payload.len() / BYTES_PER_FRAME);
        Some((record.header, payload))
    }
}
