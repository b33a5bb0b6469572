//! How a region's key leads to the adapter's.
//!
//! An adapter's keys are short and soon used again. So it is given each region at a random address, out of 2^61. A
//! stale or guessed key then finds nothing there, and is refused.

use std::any::Any;
use std::sync::Arc;

use ripstop_memory::SpanMut;
use rustc_hash::FxHashMap;

use super::{ASKS_MAX, Target};
use crate::engine::Violation;
use crate::rma::regions::Remote;

/// In a key of the library's choosing: its low half is the adapter's key, and the bits between give its shift.
pub(crate) const EMBEDS: u64 = 1 << 62;
/// The bits that a shift may have. Whole huge pages keep an adapter's own page tables small.
pub const SHIFT_BITS: u64 = (1 << 61) - (1 << 21);
/// The most keys that a link remembers.
const KNOWN_MAX: usize = 1024;

/// Makes memory reachable by the peers of one device. Any thread may use it.
pub trait Registrar: Send + Sync {
    /// Tells that device from the process's others.
    fn device(&self) -> u64;

    /// Lets peers read it, write it, or both. They reach it at `address`, or else at a random one.
    fn register(&self, memory: SpanMut<'_>, permits: [bool; 2], address: Option<u64>) -> Option<Pinned>;
}

/// Memory that an adapter holds. Once this is dropped, no peer touches it.
#[allow(missing_docs)]
pub struct Pinned {
    pub start: Target,
    pub hold: Box<dyn Any + Send + Sync>,
}

/// Lets adapters reach a table's regions, whose pages must stay as they are for as long as they are in it.
#[derive(Clone, Default)]
pub struct Offloading {
    /// An access that fits a frame is left to the engine, so that whoever holds its lock sees that whole.
    pub only_long: bool,
    /// Registers the regions whose keys the table chooses, so that the keys can embed the adapter's. The random
    /// number keeps them from working through another table's endpoints.
    pub embedding: Option<(Arc<dyn Registrar>, u32)>,
}

/// An adapter's key to a region, and what to add to the addresses in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    pub number: u32,
    pub shift: u64,
    pub only_long: bool,
}

/// Spreads the upper half of a key over a shift, with the last step of SplitMix64.
pub(crate) fn embedded_shift(key: u64, salt: u32) -> u64 {
    let mix = |word: u64, factor: u64| (word ^ word >> 29).wrapping_mul(factor);
    let word = mix(mix(key >> 32 << 32 | u64::from(salt), 0xbf58_476d_1ce4_e5b9), 0x94d0_49bb_1331_11eb);
    (word ^ word >> 32) & SHIFT_BITS
}

/// What a link knows of its peer's keys.
#[derive(Default)]
pub(crate) struct Keys {
    known: FxHashMap<u64, Known>,
    asked: usize,
    pub salt: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Known {
    Asked,
    Key(RemoteKey),
    /// Only the peer's engine can serve it.
    NoKey,
    /// The adapter has refused an access with it, so what it seems to embed is not believed.
    Doubted,
}

impl Keys {
    pub(super) fn find(&self, Remote { key, address }: Remote, is_long: bool) -> Option<Target> {
        let (number, shift) = match (self.known.get(&key), self.salt) {
            (Some(Known::Key(remote)), _) if is_long || !remote.only_long => (remote.number, remote.shift),
            (None, Some(salt)) if key >> 62 == EMBEDS >> 62 => (key as u32, embedded_shift(key, salt)),
            _ => return None,
        };
        Some(Target { address: address.wrapping_add(shift), key: number })
    }

    /// Returns whether to ask for it now.
    pub(super) fn ask(&mut self, key: u64) -> bool {
        let may = self.asked < ASKS_MAX && matches!(self.known.get(&key), None | Some(Known::Doubted));
        if may {
            self.asked += 1;
            self.remember(key, Known::Asked);
        }
        may
    }

    fn remember(&mut self, key: u64, known: Known) {
        if self.known.len() >= KNOWN_MAX {
            self.known.retain(|_, known| *known == Known::Asked);
        }
        self.known.insert(key, known);
    }

    /// An error says whether it is final.
    pub(super) fn on_answer(&mut self, key: u64, answer: Result<RemoteKey, bool>) -> Result<(), Violation> {
        if self.known.remove(&key) != Some(Known::Asked) {
            return Err(Violation("a key that was not asked for"));
        }
        self.asked -= 1;
        match answer {
            Ok(remote) => self.remember(key, Known::Key(remote)),
            Err(true) => self.remember(key, Known::NoKey),
            Err(false) if self.salt.is_some() && key & EMBEDS != 0 => self.remember(key, Known::Doubted),
            Err(false) => {}
        }
        Ok(())
    }

    pub(super) fn retract(&mut self, key: u64) {
        if self.known.get(&key) != Some(&Known::Asked) {
            self.known.remove(&key);
        }
    }

    pub(super) fn doubt(&mut self, key: u64) {
        if self.known.get(&key) != Some(&Known::Asked) {
            self.remember(key, Known::Doubted);
        }
    }
}
