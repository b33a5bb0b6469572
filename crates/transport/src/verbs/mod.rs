//! A carrier on InfiniBand or RoCE v2.
//!
//! Packets go by one reliable connection for each link. Long streams are not copied: see `bulk`. Regions are
//! reached without their owner's help: see `offload`. All of it is written against [`Hca`], which is libibverbs in `ibv`.

mod adapter;
mod bulk;
mod discovery;
mod hca;
#[allow(unsafe_code)]
mod ibv;
mod offload;
mod queues;

pub(crate) use adapter::Adapter;
pub use bulk::Sizes;
pub use discovery::{Choice, Port, Unusable, choose, ports};
pub use hca::{Access, Completion, Features, Hca, Local, Location, Opcode, Purpose};
pub use ibv::{Ibv, Quality, open_registrar};
