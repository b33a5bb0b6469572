//! How far a link has received, and the records that have overtaken others on another network.

use std::collections::BTreeMap;

use ripstop_engine::Header;

use crate::config::Sizes;
use crate::driver::Closed;

/// About what a record costs in the map.
const OVERHEAD: u64 = 96;
/// In a dialogue an acknowledgement waits for this many times as much, so that the reply to even the longest eager
/// message takes it along.
const DIALOGUE_FACTOR: u64 = 3;

#[derive(Default)]
pub(crate) struct Inbound {
    /// All before this number has gone to the engine, and the peer has been told of all before `acked`.
    pub received: u64,
    pub acked: u64,
    /// We have sent a frame since the last acknowledgement that went by itself.
    pub in_dialogue: bool,
    /// What the peer said with its goodbye.
    pub owed: u64,
    early: BTreeMap<u64, Early>,
    early_cost: u64,
}

pub(crate) struct Early {
    /// A frame's header, or a chunk's lane.
    pub head: Result<Header, u8>,
    pub bytes: Vec<u8>,
    /// How many of the bytes count.
    pub len: usize,
}

impl Early {
    fn cost(&self) -> u64 {
        OVERHEAD + self.bytes.capacity() as u64
    }
}

impl Inbound {
    #[inline]
    pub(crate) fn unacknowledged(&self) -> u64 {
        self.received - self.acked
    }

    /// Whether so much is unacknowledged that saying so cannot wait for a frame.
    #[inline]
    pub(crate) fn is_acknowledgement_due(&self, sizes: &Sizes) -> bool {
        self.unacknowledged() >= sizes.acknowledge * if self.in_dialogue { DIALOGUE_FACTOR } else { 1 }
    }

    #[inline]
    pub(crate) fn has_early(&self) -> bool {
        !self.early.is_empty()
    }

    /// Beyond what a window's records can cost, the path is given up, and so they come again in order.
    pub(crate) fn keep(&mut self, number: u64, record: Early, window: u64) -> Result<(), Closed> {
        self.early_cost += record.cost();
        self.early_cost -= self.early.insert(number, record).map_or(0, |replaced| replaced.cost());
        if self.early_cost > 4 * window {
            (self.early, self.early_cost) = Default::default();
            return Err(Closed::Failed);
        }
        Ok(())
    }

    /// The first early record and its number, if nothing before it is missing.
    pub(crate) fn pop_due(&mut self) -> Option<(u64, Early)> {
        let (number, record) =
            self.early.first_entry().filter(|it| *it.key() <= self.received)?.remove_entry();
        self.early_cost -= record.cost();
        Some((number, record))
    }
}
