//! Tables, queues and indexes that are shaped for the fast path.

pub(crate) mod batch;
pub(crate) mod chains;
pub(crate) mod fifo;
pub(crate) mod handle;
pub(crate) mod search;
pub(crate) mod table;
