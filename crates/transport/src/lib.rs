//! Moving frames in order between two endpoints, and reporting when the path ends.
//!
//! A path carries two things, and knows the meaning of neither:
//! - a **frame**: a four-word header and a short payload, delivered whole;
//! - a **chunk**: bytes in a numbered lane. This is the bulk move: the receiver lends the place where
//!   they belong, piece by piece, and the transport fills it by the shortest way that it has.
//!
//! No span is kept beyond the call that passed it, so memory can be taken back between any two calls.
//! The one exception is a stream that an adapter moves ahead of its turn: see [`packet::PacketPath::review`].

mod bridge;
mod count;
pub mod greeter;
pub mod packet;
mod record;
pub mod shm;
pub mod tcp;
pub mod verbs;

use ripstop_engine::Header;
use ripstop_link::{Closed, Receiver, deliver_chunk};

pub use count::Count;
pub use record::{PAYLOAD_MAX, SHORT_PAYLOAD_MAX};
