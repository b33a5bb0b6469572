//! Peers that run stock libfabric's `tcp` provider.
//!
//! To the engine such a peer is an ordinary link, so matching, regions and completions are shared. A [`Translator`]
//! stands in for the peer's engine, and turns frames into that provider's and back. [`Connections`] dials and accepts,
//! once the endpoint's own links have found that a peer is not ripstop.
//!
//! Nothing here does I/O or reads a clock: bytes go through [`Streams`], and the rest through [`Sockets`].

#![forbid(unsafe_code)]

mod accept;
mod connections;
mod dial;
mod driver;
mod greeting;
mod inbound;
mod lists;
mod outbound;
mod probe;
mod translator;
mod watch;
pub mod wire;

pub use connections::{Connections, Context};
pub use driver::{Sockets, Streams, Unread};
pub use greeting::rejection;
pub use inbound::Staging;
pub use translator::{Cut, Stop, Translator};
