//! An endpoint's tables of calls. Each call checks its arguments, converts them and posts.

pub mod atomic;
pub mod buffers;
pub mod cm;
pub mod message;
pub mod options;
pub mod rma;
pub mod table;
