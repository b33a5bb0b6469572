//! The memory that is lent to engines. No byte is used twice in a run, so a late touch has nowhere to hide.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::LazyLock;

use ripstop_memory::{Span, SpanMut};

const ARENA_LEN: usize = 256 << 20;
const PERIOD: usize = 65521;
pub const PATTERN_MAX: usize = 1 << 20;

/// What fresh memory holds, and what memory holds once it has been given back. No pattern has either.
pub const FRESH: u8 = 0;
pub const POISON: u8 = 0xff;

/// The bytes of the message or region with this number.
pub fn pattern(number: u64, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = fastrand::Rng::with_seed(0);
        (0..PERIOD + PATTERN_MAX).map(|_| random.u8(FRESH + 1..POISON)).collect()
    });
    &BYTES[(number.wrapping_mul(7919) % PERIOD as u64) as usize..][..len]
}

pub struct Arena {
    whole: SpanMut<'static>,
    used: usize,
    /// By address.
    retired: BTreeMap<usize, SpanMut<'static>>,
    /// The addresses of bytes that no chunk can be read from or written to.
    holes: BTreeSet<usize>,
}

impl Arena {
    pub fn new() -> Self {
        Arena {
            whole: vec![FRESH; ARENA_LEN].leak().into(),
            used: 0,
            retired: BTreeMap::new(),
            holes: BTreeSet::new(),
        }
    }

    pub fn reset(&mut self) {
        self.used = 0;
        self.retired.clear();
        self.holes.clear();
    }

    pub fn holding(&mut self, bytes: &[u8]) -> SpanMut<'static> {
        let span = self.whole.skip(self.used).take(bytes.len());
        assert_eq!(span.copy_from(bytes.into()), bytes.len(), "the arena is too small for this workload");
        self.used += bytes.len();
        span
    }

    pub fn fresh(&mut self, len: usize) -> SpanMut<'static> {
        self.holding(&vec![FRESH; len])
    }

    /// From now on no engine may touch it.
    pub fn retire(&mut self, span: SpanMut<'static>) {
        if span.copy_from(vec![POISON; span.len()].as_slice().into()) > 0 {
            self.retired.insert(span.as_ptr().addr(), span);
        }
    }

    /// Spoils the first byte of a span.
    pub fn make_hole(&mut self, span: SpanMut<'static>) {
        self.holes.extend((!span.is_empty()).then_some(span.as_ptr().addr()));
    }

    pub fn has_hole(&self, span: Span<'_>) -> bool {
        self.holes.range(span.as_ptr().addr()..span.as_ptr().addr() + span.len()).next().is_some()
    }

    pub fn check_live(&self, span: Span<'_>) {
        let start = span.as_ptr().addr();
        let before = self.retired.range(..start + span.len()).next_back().filter(|_| !span.is_empty());
        assert!(
            before.is_none_or(|(address, dead)| address + dead.len() <= start),
            "memory was used after its ending"
        );
    }

    pub fn has(&self, address: usize) -> bool {
        address.wrapping_sub(self.whole.as_ptr().addr()) < ARENA_LEN
    }

    /// The memory at these addresses, which must not have been given back.
    pub fn live(&self, range: Range<usize>) -> SpanMut<'static> {
        assert!(self.has(range.start), "an adapter was given memory that is not the caller's");
        let span = self.whole.skip(range.start - self.whole.as_ptr().addr()).take(range.len());
        self.check_live(span.as_span());
        span
    }

    pub fn byte(&self, address: usize) -> u8 {
        let mut byte = [0];
        SpanMut::from(&mut byte[..])
            .copy_from(self.whole.skip(address - self.whole.as_ptr().addr()).as_span());
        byte[0]
    }

    pub fn check_retired(&self) {
        let untouched = |span: &SpanMut<'_>| span.as_span().to_vec() == vec![POISON; span.len()];
        assert!(self.retired.values().all(untouched), "memory was written after its ending");
    }
}
