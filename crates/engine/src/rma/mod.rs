//! Serving peers' reads, writes and atomics, and the answers to ours.

pub(crate) mod answers;
pub(crate) mod guesses;
pub(crate) mod landing;
pub(crate) mod lists;
pub(crate) mod offload;
pub(crate) mod regions;
pub(crate) mod stride;
pub(crate) mod table;
pub(crate) mod target;
