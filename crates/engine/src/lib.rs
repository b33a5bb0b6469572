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

mod answers;
mod arrival;
mod batch;
mod cancel;
mod chains;
mod closing;
mod completion;
mod credit;
mod engine;
mod expected;
mod faults;
mod fifo;
mod fitted;
mod handle;
mod inbox;
mod injects;
mod lifecycle;
pub mod limits;
mod link;
mod matching;
mod multi;
mod operations;
mod peek;
mod peers;
mod pool;
mod post;
mod receive;
mod regions;
mod rendezvous;
mod requests;
mod search;
mod stalls;
mod stash;
mod table;
mod target;
mod unexpected;
mod view;
mod wire;

pub use completion::{Cause, Completion, Denial, Failure, Kind, Reporter};
pub use engine::{Engine, Outlet, Sink, Unreadable, Usage, Violation};
pub use lifecycle::Ending;
pub use limits::{Limit, Limits};
pub use link::LinkId;
pub use matching::Selector;
pub use peek::Peek;
pub use peers::{PeerId, Peers};
pub use pool::Pool;
pub use post::{AtomicRequest, Level, Options, PostError};
pub use regions::{Region, RegionError, RegionTable, Remote, Users};
pub use view::{Failures, Item, Sequence};
pub use wire::{Header, Label, Lane};
