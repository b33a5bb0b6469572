//! The way from an ending to the queue or counter that reports it, and the polling that drives it.

pub mod entries;
pub mod members;
pub mod progress;
pub mod redirections;
pub mod rotation;
pub mod router;
pub mod tally;
