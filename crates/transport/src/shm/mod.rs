//! Paths between one user's processes on one host.
//!
//! An endpoint listens on an abstract Unix socket named after its address. The greetings on that socket
//! pass two kinds of sealed memory file: the **pair**, with a small ring and a pool for each direction, and
//! each side's **segment**, with its doorbell. After that the socket only wakes a sleeper and, by hanging up,
//! tells of death. Nothing has a name in a file system, so nothing is left behind.

mod bell;
mod copier;
#[allow(unsafe_code)]
#[cfg_attr(loom, path = "mapping_model.rs")]
mod mapping;
#[cfg(all(test, loom))]
mod models;
mod path;
mod pool;
mod predictor;
mod repeats;
mod ring;
mod segment;
mod single_copy;
mod socket;

pub use path::{EARLY_MAX, Path, Take};
pub use ring::{MAY_WATCH_LOOSELY, NextSlots};
pub use segment::LocalSegment;
pub use socket::{connect, listen};
