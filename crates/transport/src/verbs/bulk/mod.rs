//! Long streams, which the sender's adapter writes straight into their place, ahead of their turn.
//!
//! ```text
//! writer                      lander
//!   Open, Opened    <------>              once: a queue pair for this direction
//!   Ask              ------>              for a piece of a stream
//!                   <------   Place       behind a key for that piece alone
//!   RDMA write       ------>
//!   Commit           ------>              in the stream's turn: the key ends, and only now do the bytes count
//! ```
//!
//! Several pieces, of several streams, are at each step at once, and no call waits for the network. Either end can
//! take its memory back without the other's help: the lander ends the key, and the writer destroys its queue pair.
//! Both break that queue pair, which is why packets have another. A piece that fails for any reason is copied instead.

mod lander;
mod registrations;
mod writer;

use std::collections::VecDeque;
use std::sync::Arc;

use ripstop_engine::Lane;
use ripstop_memory::Span;
use rustc_hash::FxHashMap;

pub(super) use self::lander::Lander;
use self::registrations::Registrations;
pub(super) use self::writer::Writer;
use super::hca::{Access, Hca, Location};
use crate::packet::{Note, Work};

/// The most pieces that a lane has under way: enough to keep both ends registering while the wire is busy.
const PIECES_MAX: usize = 8;
/// The same for a link's three lanes.
pub(super) const WRITES_MAX: usize = 3 * PIECES_MAX;
/// In a work request's id: it is an RDMA write.
pub(super) const WRITE: u64 = 1 << 62;

/// How streams are cut up.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Fewer bytes than this are copied, which takes less time than a round trip and two registrations.
    pub least: usize,
    /// The same for a message between buffers that are used again and again, and so registered already.
    pub least_reused: usize,
    /// The usual piece. Registering one overlaps with writing the last.
    pub piece: usize,
}

impl Sizes {
    fn least_in(self, lane: Lane) -> usize {
        if lane == Lane::Pull { self.least_reused } else { self.least }
    }
}

impl Default for Sizes {
    fn default() -> Self {
        Sizes { least: 128 << 10, least_reused: 48 << 10, piece: 1 << 20 }
    }
}

/// What an endpoint's links have in common.
pub(super) struct Shared<H: Hca> {
    sizes: Sizes,
    pub registrations: Registrations<H>,
    /// For the binding of windows, which is waited for.
    binds: Option<H::Cq>,
    /// The writes that have been posted, by id, and whether each has succeeded once that is known.
    writes: FxHashMap<u64, Option<bool>>,
    last_write: u64,
    /// Each end of a link registers once for each of these, so that it hears from the other in between.
    pub polls: u64,
    work: Arc<Work>,
}

impl<H: Hca> Shared<H> {
    pub fn new(hca: &H, sizes: Sizes, work: Arc<Work>) -> Self {
        // A last piece takes in a rest that is too short to be one.
        let most = hca.features().message_max / 2;
        let sizes = Sizes { least: sizes.least.min(most), piece: sizes.piece.min(most), ..sizes };
        let registrations = Registrations::new(work.clone());
        Shared {
            sizes,
            registrations,
            binds: None,
            writes: FxHashMap::default(),
            last_write: WRITE,
            polls: 1,
            work,
        }
    }

    #[inline(never)]
    pub fn on_write(&mut self, hca: &H, id: u64, outcome: Result<usize, i32>) {
        if let Err(status) = outcome {
            log::info!("an RDMA write failed, so its bytes are copied: {}", hca.describe(status));
        }
        self.writes.entry(id).and_modify(|known| *known = Some(outcome.is_ok()));
    }
}

/// All that one link's writer or lander works with.
pub(super) struct Context<'a, H: Hca> {
    pub hca: &'a mut H,
    pub shared: &'a mut Shared<H>,
    pub cq: &'a H::Cq,
    pub peer: Location,
    /// Those that have yet to leave. They go before any later record.
    pub notes: &'a mut VecDeque<Note>,
}

impl<H: Hca> Context<'_, H> {
    /// `None` means that the bytes must be copied.
    fn register(&mut self, bytes: Span<'_>, access: Access) -> Option<Arc<H::Mr>> {
        let only_if_reused = bytes.len() < self.shared.sizes.least;
        self.shared.registrations.get(self.hca, bytes, access, only_if_reused)
    }
}
