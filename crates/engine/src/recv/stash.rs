//! The buffers of messages that came before their receives.

use smallvec::SmallVec;

use crate::completion::Reporter;

pub(crate) type Bytes = SmallVec<[u8; INLINE_MAX]>;

const INLINE_MAX: usize = 32;

/// Shorter buffers are cheap to allocate.
const KEPT_MIN: usize = 1024;
/// The most that is kept, as a share of the receive budget.
const BUDGET_SHARE: usize = 8;

/// Buffers kept for later messages. An allocator gives long ones back to the system, and faulting them
/// in again takes ten times as long as filling them.
pub(crate) struct Spares {
    kept: Vec<Bytes>,
    room: usize,
}

impl Spares {
    pub(crate) fn new(receive_budget: usize) -> Self {
        Spares { kept: Vec::new(), room: receive_budget / BUDGET_SHARE }
    }

    /// A buffer of this length, holding anything, unless there is no memory.
    #[inline]
    pub(crate) fn take(&mut self, len: usize, reporter: &impl Reporter) -> Option<Bytes> {
        if len <= INLINE_MAX {
            return Some(Bytes::from_buf_and_len([0; INLINE_MAX], len));
        }
        let spare = if len < KEPT_MIN { None } else { self.kept.pop() };
        self.room += spare.as_ref().map_or(0, Bytes::capacity);
        // A message's credit must nearly cover its buffer.
        let mut bytes = spare.filter(|it| (len..len + len / 8).contains(&it.capacity())).unwrap_or_default();
        (len <= bytes.capacity() || reporter.has_memory()).then_some(())?;
        bytes.try_reserve_exact(len.saturating_sub(bytes.len())).ok()?;
        bytes.resize(len, 0);
        Some(bytes)
    }

    #[inline]
    pub(crate) fn give(&mut self, bytes: Bytes) {
        if (KEPT_MIN..=self.room).contains(&bytes.capacity()) {
            self.room -= bytes.capacity();
            self.kept.push(bytes);
        }
    }

    pub(crate) fn clear(&mut self) {
        self.room += std::mem::take(&mut self.kept).iter().map(Bytes::capacity).sum::<usize>();
    }
}
