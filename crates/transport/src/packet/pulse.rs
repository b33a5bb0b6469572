//! Telling that a peer is answering at this moment, for carriers that cannot bear to call one that is not.

use std::time::{Duration, Instant};

use super::window::Window;

/// A link that has had fewer packets may be about to end, and gains little from a carrier.
const PACKETS_MIN: u64 = 64;
const RECENT: Duration = Duration::from_millis(100);

/// The number that our next packet had at a recent time.
#[derive(Default)]
pub(super) struct Pulse(Option<(u64, Instant)>);

impl Pulse {
    /// Whether the link is well used, and the peer has taken a packet that we sent only just now.
    pub(super) fn beats(&mut self, window: &Window) -> bool {
        if window.acknowledged + window.taken < PACKETS_MIN {
            return false;
        }
        self.0 = self.0.filter(|(_, time)| time.elapsed() < RECENT);
        let (number, _) = *self.0.get_or_insert_with(|| (window.next, Instant::now()));
        window.acknowledged > number
    }
}
