//! Offers: the receiver reads an announced message straight from the sender's buffer, with `process_vm_readv`.
//!
//! That beats two copies only if the reader's cache has the bytes already, as when a buffer is sent again with few
//! changes, or if both cores are busy. So the sender times both ways, and goes on offering only while offers win.
//!
//! A buffer must not be read once its operation has ended. So the list of segments that the kernel is given lies in
//! shared memory, where the sender can empty it. After that only a call that is under way can touch the buffer, and
//! the sender waits for the kernel to finish it, but never for the peer's program.

mod offers;
mod reader;
mod trial;

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use ripstop_memory::Span;

pub(super) use self::offers::Offers;
pub(super) use self::reader::Reader;
use super::mapping::{AtomicU64, bytes_of, fence};

/// A shorter message is copied by the time that its post returns, and some programs rely on that.
const LEN_MIN: usize = ripstop_engine::limits::BUFFERED_MAX;
/// Longer buffers stay in no cache.
const MESSAGE_MAX: usize = 16 << 20;
/// A message is offered in pieces of this length, which is the longest copy that a sender may have to wait for.
const LEN_MAX: usize = 1 << 20;

// The first four words are two `iovec`s: one for the sender's own view of `PROOF`, and one for the chunk.
const PROOF_ADDRESS: usize = 0;
const PROOF_LEN: usize = 1;
const ADDRESS: usize = 2;
const LEN: usize = 3;
/// A random word. If the reader does not get it, the sender has called `exec`, or its pid is another's now.
const PROOF: usize = 4;
const STATE: usize = 5;

/// The line of shared memory that describes one direction's offer.
#[derive(Clone, Copy)]
pub(super) struct OfferLine<'a>(pub &'a [AtomicU64; 8]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Withdrawn,
    Open,
    /// This thread is about to read, is reading, or has just read.
    Claimed {
        thread: u32,
    },
    /// So many bytes were read.
    Read {
        len: u32,
    },
    /// The peer cannot read our memory.
    Refused,
}

impl State {
    fn encode(self) -> u64 {
        match self {
            State::Withdrawn => 0,
            State::Open => 1,
            State::Claimed { thread } => 2 | u64::from(thread) << 32,
            State::Read { len } => 3 | u64::from(len) << 32,
            State::Refused => 4,
        }
    }

    fn decode(word: u64) -> State {
        match (word as u32, (word >> 32) as u32) {
            (0, 0) => State::Withdrawn,
            (1, 0) => State::Open,
            (2, thread) => State::Claimed { thread },
            (3, len) => State::Read { len },
            _ => State::Refused,
        }
    }
}

impl<'a> OfferLine<'a> {
    pub(super) fn state(self) -> State {
        // Acquire: pairs with the release in `change`, after which the peer has finished with the buffer.
        State::decode(self.0[STATE].load(Acquire))
    }

    /// Returns `false` if the other side has changed it first.
    pub(super) fn change(self, from: State, to: State) -> bool {
        self.0[STATE].compare_exchange(from.encode(), to.encode(), AcqRel, Acquire).is_ok()
    }

    pub(super) fn open(self, bytes: Span<'_>, proof: u64) {
        let words = [
            (PROOF_ADDRESS, std::ptr::from_ref(&self.0[PROOF]).addr() as u64),
            (PROOF_LEN, size_of_val(&proof) as u64),
            (ADDRESS, bytes.as_ptr().addr() as u64),
            (LEN, bytes.len() as u64),
            (PROOF, proof),
        ];
        words.into_iter().for_each(|(word, value)| self.0[word].store(value, Relaxed));
        self.0[STATE].store(State::Open.encode(), Release);
    }

    /// A call that begins after this reads nothing of the chunk.
    pub(super) fn empty(self) {
        self.0[LEN].store(0, Relaxed);
        fence(SeqCst);
    }

    pub(super) fn len(self) -> usize {
        LEN_MAX.min(self.0[LEN].load(Relaxed) as usize)
    }

    pub(super) fn proof(self) -> u64 {
        self.0[PROOF].load(Relaxed)
    }

    fn segments(self) -> Span<'a> {
        bytes_of(&self.0[..PROOF]).as_span()
    }
}
