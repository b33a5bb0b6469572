//! The socket beside a packet path, and the packets that are kept in case they must go that way.

use std::collections::VecDeque;
use std::sync::Mutex;

use ripstop_memory::Span;
use ripstop_os::process::{AtExit, lock, lock_or_give_up};

use super::Buffer;

/// The lane of the control socket that relayed packets are in.
pub(super) const RELAY_LANE: u8 = u8::MAX;

/// Writes chunks to a path's TCP socket from any thread. It always has room, so its owner must bound what it writes.
pub trait ControlSocket: Send + Sync {
    /// `owed` bytes must arrive even if the endpoint closes. If the socket has failed, they count as its debt for good.
    fn send(&self, lane: u8, bytes: Span<'_>, owed: bool);

    /// The same for owed bytes, from the exit handler.
    fn send_at_exit(&self, lane: u8, bytes: Span<'_>);

    /// The bytes that the kernel has yet to take.
    fn backlog(&self) -> usize;

    /// Whether the other end has closed.
    fn has_hung_up(&self) -> bool;
}

/// The packets that the peer has not acknowledged, where the exit handler can reach them.
pub(super) struct Kept {
    pub relay: Box<dyn ControlSocket>,
    pub packets: Mutex<Unacknowledged>,
}

#[derive(Default)]
pub(super) struct Unacknowledged {
    pub packets: VecDeque<(u64, Buffer, usize)>,
    pub owed: u64,
}

impl Unacknowledged {
    fn take_owed(&mut self) -> impl Iterator<Item = Span<'_>> {
        let owed = std::mem::take(&mut self.owed);
        let packets = self.packets.iter().take_while(move |(number, ..)| *number < owed);
        packets.map(|(_, buffer, len)| buffer.span().as_span().take(*len))
    }
}

impl Kept {
    pub fn relay_owed(&self) {
        lock(&self.packets).take_owed().for_each(|packet| self.relay.send(RELAY_LANE, packet, true));
    }
}

/// The TCP link's own hook is older, so it runs after this one and waits for the peer to take the packets.
impl AtExit for Kept {
    fn at_exit(&self) {
        if let Some(mut packets) = lock_or_give_up(&self.packets) {
            packets.take_owed().for_each(|packet| self.relay.send_at_exit(RELAY_LANE, packet));
        }
    }
}
