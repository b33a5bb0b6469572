//! Moving frames in order between two endpoints, and reporting when the link dies.
//!
//! A link carries two things, and knows the meaning of neither:
//! - a **frame**: a four-word header and a short payload, delivered whole;
//! - a **chunk**: bytes in a numbered lane. This is the bulk move: the receiver lends the place where
//!   they belong, piece by piece, and the transport fills it by the shortest way that it has.
//!
//! No span is kept beyond the call that passed it, so memory can be taken back between any two calls.
//! The one exception is a loan to an adapter: see [`packet::PacketPath::push`].

mod bridge;
mod count;
pub mod greeter;
pub mod handshake;
pub mod packet;
mod record;
pub mod shm;
pub mod tcp;
pub mod verbs;

use ripstop_memory::{Span, SpanMut};

pub use count::Count;
pub use record::PAYLOAD_MAX;

/// A frame's header.
pub type Header = [u64; 4];

/// Takes what a link delivers.
pub trait Receiver {
    /// A whole frame. The payload may lie in memory that the peer can still write.
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed>;

    /// A run of frames, all of which must be taken unless one is refused.
    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        frames.try_for_each(|(header, payload)| self.frame(&header, payload))
    }

    /// Calls `fill` with the place for a lane's next bytes, which must not be empty. `fill` returns
    /// how many it put there.
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed>;

    /// The place that the last [`Receiver::chunk`] gave could not be written. Unless this ends the link, the
    /// next must give another.
    fn unwritable(&mut self, _lane: u8) -> Result<(), Closed> {
        Err(Closed::Lost)
    }
}

/// Why a link delivers nothing more. All that arrived before has been delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Closed {
    /// The peer closed it on purpose.
    #[error("it said goodbye")]
    Goodbye,
    /// The peer's process or host is gone.
    #[error("it vanished")]
    Lost,
    /// The peer sent something that no correct peer sends.
    #[error("it sent {0}")]
    Broken(&'static str),
}

/// Hands a chunk that is already in memory to a receiver.
#[inline]
fn deliver_chunk(receiver: &mut impl Receiver, lane: u8, mut bytes: Span<'_>) -> Result<(), Closed> {
    while !bytes.is_empty() {
        receiver.chunk(lane, |place| {
            let copied = place.copy_from(bytes);
            bytes = bytes.skip(copied);
            copied
        })?;
    }
    Ok(())
}
