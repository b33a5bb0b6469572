//! Flow control for packets. A packet is sent only when a buffer waits for it, so no adapter ever retries
//! for want of one.

/// Every link has this many of the endpoint's receive buffers.
pub const WINDOW_MIN: u64 = 4;
/// And one more, for the peer's probe.
pub const PROBE_ROOM: u64 = 1;
pub const WINDOW_MAX: u64 = 64;
/// A link's first packets may be relayed if they find no room, so that a young window holds nobody up.
const OPENING: u64 = WINDOW_MAX;
/// The furthest that an honest peer's packet can be ahead: those, a window, and packets that give room back.
const AHEAD_MAX: u64 = 4 * WINDOW_MAX;

pub struct Window {
    /// The number of our next packet, and of the first that the peer has no room for.
    pub next: u64,
    limit: u64,
    /// How many of ours the peer has taken.
    pub acknowledged: u64,
    /// How many of the peer's packets we have taken.
    pub taken: u64,
    /// How many more we have room for, and the limit that we last told it.
    pub size: u64,
    told: u64,
}

impl Window {
    pub fn new() -> Self {
        Window { next: 0, limit: WINDOW_MIN, acknowledged: 0, taken: 0, size: WINDOW_MIN, told: WINDOW_MIN }
    }

    /// The last place is kept for a packet that gives room back.
    pub fn may_send_records(&self) -> bool {
        self.next + 1 < self.limit || self.next < OPENING
    }

    /// Whether a buffer waits for this packet. If not, it can only be relayed.
    pub fn has_room_for(&self, number: u64) -> bool {
        number < self.limit
    }

    /// Whether a packet should go just to give room back. One such packet is too little to call for another.
    pub fn must_tell(&self) -> bool {
        self.untold() >= self.size / 2
    }

    /// How many of ours the peer may take before it [must tell](Window::must_tell) us.
    pub fn may_go_untold(&self) -> u64 {
        self.limit.saturating_sub(self.acknowledged) / 2
    }

    /// The room that the peer has not heard of, by which the window can shrink.
    pub fn untold(&self) -> u64 {
        self.taken + self.size - self.told
    }

    /// Numbers a packet, which tells the peer of our room.
    pub fn tell(&mut self) -> u64 {
        self.told = self.taken + self.size;
        self.next += 1;
        self.next - 1
    }

    pub fn hear(&mut self, taken: u64, size: u32) {
        self.acknowledged = self.acknowledged.max(taken);
        self.limit = self.limit.max(taken.min(self.next) + u64::from(size).min(WINDOW_MAX));
    }

    pub fn admits(&self, number: u64) -> bool {
        number < self.taken + AHEAD_MAX
    }
}
