//! Messages, remote memory, windows, RPC and groups for clusters, in safe async Rust.
//!
//! This is the runtime of ripstop's `libfabric.so.1` with no C in between, and it keeps the same promises:
//! **every operation ends exactly once**, and **one peer's failure stays that peer's**. An operation owns its
//! buffer until it ends, so freeing memory that a timed-out transfer can still reach does not compile.
//!
//! ```
//! use ripstop::{Access, Address, Endpoint};
//!
//! #[tokio::main]
//! async fn main() -> ripstop::Result<()> {
//!     let (alice, bob) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
//!
//!     alice.peer(bob.address()).send(1, "hello").await?;
//!     assert_eq!(bob.receive(1).await?.body, b"hello");
//!
//!     let region = bob.expose(b"remote memory".to_vec(), Access::Read);
//!     assert_eq!(alice.remote(region.handle()).read(0..6, Vec::new()).await?, b"remote");
//!     Ok(())
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Send and receive tagged messages | [`Endpoint`], [`Peer`] |
//! | Read, write and update a peer's memory | [`Region`], [`Remote`] |
//! | Move many blocks between regions, as for a KV cache | [`Blocks`], [`Pages`], [`Notice`], [`Counter`] |
//! | Run under `mpiexec` or `srun` | [`Job`], [`Window`] |
//! | Build a service | [`rpc`], [`group`] |
//! | Do without an executor | [`block_on`], [`Operation::wait`], [`polling`] |
//!
//! The futures run on any executor. While one waits, it polls the network and yields to other tasks; after
//! 150 µs of silence it sleeps, and the endpoint's own thread wakes it.

mod address;
mod blocking;
mod blocks;
mod buffer;
#[allow(unsafe_code)]
mod buffer_table;
mod builder;
mod counter;
mod direct;
mod element;
mod endpoint;
mod error;
mod events;
pub mod group;
mod job;
mod layout;
#[allow(unsafe_code)]
mod mapped;
mod message;
mod operation;
pub mod polling;
mod reactor;
mod region;
mod remote;
pub mod rpc;
mod stats;
mod timer;
mod window;

pub use address::Address;
pub use blocking::block_on;
pub use blocks::{BLOCKS_MAX, Block, Blocks, Notice};
pub use buffer::{Buffer, BufferMut, Pool, Pooled, Writable};
pub use builder::{Builder, Transport};
pub use counter::Counter;
pub use element::{Element, Op};
pub use endpoint::{Endpoint, Peer};
pub use error::{Denial, Error, Failed, Outcome, Result};
pub use events::{Events, PeerEvent};
pub use job::Job;
pub use layout::Layout;
pub use mapped::{Mapping, MappingMut, Pages};
pub use message::{Message, TAG_MAX, Tags};
pub use operation::Operation;
pub use region::{Access, Region, RegionHandle};
pub use remote::Remote;
pub use stats::Stats;
pub use window::{Epoch, Fence, Lock, LockKind, Window};

/// The guide pages, whose code runs as tests.
#[cfg(doctest)]
mod guides {
    #[doc = include_str!("../../../docs/rust.md")]
    struct Rust;
    #[doc = include_str!("../../../docs/rpc.md")]
    struct Rpc;
}
