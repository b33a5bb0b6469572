//! What an acceptor remembers in order to keep out those who try again.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

/// Of either kind.
const REMEMBERED_MAX: usize = 4096;
/// A peer that is cut off is refused for this long, which doubles each time. An honest one may merely have had many
/// keys of a process that has since restarted.
const BAN_MIN: Duration = Duration::from_millis(250);
const DOUBLINGS_MAX: u32 = 8;

#[derive(Default)]
pub(crate) struct Intruders {
    /// The starts of the nonces of the last signed hellos, as a set and in order.
    nonces: HashSet<u64, rustc_hash::FxBuildHasher>,
    order: VecDeque<u64>,
    /// By incarnation: how often it has been cut off, and until when.
    bans: FxHashMap<u64, (u32, Instant)>,
}

impl Intruders {
    /// Notes a hello's nonce, and returns whether somebody is repeating one that it has overheard.
    pub(crate) fn is_repeated(&mut self, nonce: [u8; 32]) -> bool {
        let nonce = u64::from_le_bytes(*nonce.first_chunk().expect("a nonce is longer"));
        if !self.nonces.insert(nonce) {
            return true;
        }
        if self.order.len() == REMEMBERED_MAX {
            self.order.pop_front().inspect(|oldest| _ = self.nonces.remove(oldest));
        }
        self.order.push_back(nonce);
        false
    }

    pub(crate) fn ban(&mut self, incarnation: u64, now: Instant) {
        if self.bans.len() == REMEMBERED_MAX {
            self.bans.clear();
        }
        let (count, until) = self.bans.entry(incarnation).or_insert((0, now));
        (*count, *until) = (*count + 1, now + BAN_MIN * (1 << DOUBLINGS_MAX.min(*count)));
    }

    pub(crate) fn is_banned(&self, incarnation: u64, now: Instant) -> bool {
        self.bans.get(&incarnation).is_some_and(|&(_, until)| now < until)
    }
}
