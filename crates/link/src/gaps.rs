//! The peers that may have missed messages which were reported as sent, until they have been told.

use std::collections::VecDeque;

use ripstop_engine::PeerAddress;
use rustc_hash::FxHashMap;

/// Nearly every peer that vanishes has died, so only the last few are kept in case they return.
const VANISHED_MAX: usize = 64;
const PEERS_MAX: usize = 1 << 16;

#[derive(Clone, Copy)]
pub(crate) struct Loss {
    pub incarnation: u64,
    /// Our own program has had its error. For a peer that vanished, that waits until it proves to be alive.
    pub reported: bool,
}

#[derive(Default)]
pub(crate) struct Gaps {
    losses: FxHashMap<PeerAddress, Loss>,
    vanished: VecDeque<PeerAddress>,
}

impl Gaps {
    pub(crate) fn add(&mut self, peer: PeerAddress, loss: Loss) {
        if !loss.reported {
            self.vanished.push_back(peer);
        }
        if self.vanished.len() > VANISHED_MAX
            && let Some(oldest) = self.vanished.pop_front()
            && self.losses.get(&oldest).is_some_and(|loss| !loss.reported)
        {
            self.losses.remove(&oldest);
        }
        if self.losses.len() < PEERS_MAX {
            self.losses.insert(peer, loss);
        }
    }

    /// The incarnation at this address that has to be told.
    pub(crate) fn untold(&self, peer: PeerAddress) -> Option<u64> {
        self.losses.get(&peer).map(|loss| loss.incarnation)
    }

    /// A new link has been made. If it is to another incarnation, there is nobody left to tell.
    pub(crate) fn take(&mut self, peer: PeerAddress, incarnation: u64) -> Option<Loss> {
        self.losses.remove(&peer).filter(|loss| loss.incarnation == incarnation)
    }
}
