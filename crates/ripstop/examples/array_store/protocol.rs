//! What clients and servers agree on.

use ripstop::group::{Collective, View};
use ripstop::rpc::{Bulk, Method};
use serde::{Deserialize, Serialize};

pub const BLOCK: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub array: u64,
    pub index: u64,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("a block is {BLOCK} bytes")]
    WrongLength,
    #[error("the block does not match its checksum")]
    Corrupt,
    #[error("the server has no such block")]
    Missing,
    #[error("the server's memory is full")]
    Full,
    #[error("the transfer failed: {0}")]
    Transfer(String),
}

/// Stores the lent block, if it has this CRC-32.
pub const WRITE: Method<(Key, Bulk, u32), Result<(), Refusal>> = Method::new("array_store.write");
/// Fills the lent block, and replies with its CRC-32.
pub const READ: Method<(Key, Bulk), Result<u32, Refusal>> = Method::new("array_store.read");
pub const VIEW: Method<(), View> = Method::new("array_store.view");
/// How many blocks the whole group holds.
pub const COUNT: Collective<(), usize> = Collective::new("array_store.count", |a, b| a + b);
