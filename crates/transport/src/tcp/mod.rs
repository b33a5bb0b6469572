//! Paths over non-blocking TCP sockets.
//!
//! A system call costs as much as fifty short messages, so frames collect in an outbox and leave
//! together. Long chunks go straight between the caller's memory and the kernel.

mod bursts;
mod envelope;
mod exit;
mod flusher;
mod inbound;
mod owner;
mod path;
mod piggyback;
mod socket;
mod stream;
mod wire;

pub use inbound::Staging;
pub use owner::is_same_user;
pub use path::{Path, Relay};
pub use socket::{Patience, bind, connect, listen, local_address, share_port};
