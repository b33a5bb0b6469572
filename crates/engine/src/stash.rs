//! The buffers of messages that came before their receives.

use smallvec::SmallVec;

pub(crate) type Bytes = SmallVec<[u8; 32]>;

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

    /// A buffer of this length, holding anything.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Bytes {
        let spare = if len < KEPT_MIN { None } else { self.kept.pop() };
        self.room += spare.as_ref().map_or(0, Bytes::capacity);
        match spare {
            // A message's credit must nearly cover its buffer.
            Some(mut bytes) if (len..len + len / 8).contains(&bytes.capacity()) => {
                bytes.resize(len, 0);
                bytes
            }
            _ => Bytes::from_elem(0, len),
        }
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
