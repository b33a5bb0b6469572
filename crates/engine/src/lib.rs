//! The ripstop protocol, written once for every transport.
//!
//! An [`Engine`] is the state of one endpoint. It does no I/O and reads no clock: posts and frames go
//! in, frames come out through a [`Sink`], and endings come out through a [`Reporter`].
//!
//! Its driver calls, in any order:
//! - the posts ([`Engine::send`], [`Engine::receive`], [`Engine::write`] and so on);
//! - `handle_*` with what its transports deliver;
//! - [`Engine::transmit`] after either, so that no acknowledgement waits for a later call.
//!
//! # Lanes
//! A link carries frames in order. A transfer too long for one frame is a *stream* of chunks, and each
//! direction of a link has three [`Lane`]s with at most one stream each, so a chunk names only its
//! lane. Frames of other lanes pass between the chunks, and the memory at both ends is looked up anew
//! for every chunk. That is why an operation can end at any moment without the peer's help.

#![forbid(unsafe_code)]

mod cancel;
mod collections;
mod completion;
mod deferred;
mod engine;
mod faults;
pub mod limits;
mod loans;
mod operations;
mod peer;
mod recv;
mod rendezvous;
mod rma;
mod send;
mod sink;
mod stalls;
mod streams;
pub mod translation;
mod view;
mod wire;

pub use completion::{Cause, Completion, Denial, Failure, Gap, Kind, Reporter};
pub use engine::{Engine, Usage, Violation};
pub use limits::{Limit, Limits};
pub use loans::{Held, Loan};
pub use peer::destination::{Destination, NameSecret, PeerAddress};
pub use peer::lifecycle::Ending;
pub use peer::link::LinkId;
pub use peer::peers::{PeerId, Peers};
pub use recv::matching::Selector;
pub use recv::peek::Peek;
pub use recv::pool::Pool;
pub use rma::guesses::GUESSING;
pub use rma::offload::keys::{Offloading, Pinned, Registrar, SHIFT_BITS};
pub use rma::offload::{Contact, PACKET_NUMBERS, Rdma, RdmaEvent, Start, Target, Transfer};
pub use rma::regions::{Region, Remote, Segment};
pub use rma::table::{RegionError, RegionTable, Users};
pub use send::post::{AtomicRequest, Level, Options, PostError};
pub use sink::{Debt, FrameWriter, Sink, Unreadable};
pub use streams::{Position, Stream};
pub use view::{Awaited, Failures, Item, ItemKind, Sequence};
pub use wire::{Header, Label, Lane};
