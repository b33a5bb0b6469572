//! A carrier on InfiniBand or RoCE v2, through libibverbs, which is loaded on first use.
//!
//! Packets go by one reliable connection for each link, into one shared receive queue. Long chunks are
//! not copied: see [`Bulk`].

mod adapter;
mod bulk;
#[allow(unsafe_code)]
mod device;
mod discovery;
#[allow(unsafe_code)]
mod queues;
mod uncommitted;

pub(crate) use adapter::Adapter;
pub use bulk::LENT_MIN;
pub(crate) use bulk::{Bulk, Verdict};
pub use discovery::{Choice, Port, choose, ports};
