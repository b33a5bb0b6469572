//! Messages on their way in, and the receives that take them.

pub(crate) mod arrival;
pub(crate) mod expected;
pub(crate) mod fitted;
pub(crate) mod inbox;
pub(crate) mod matching;
pub(crate) mod multi;
pub(crate) mod peek;
pub(crate) mod pool;
pub(crate) mod queue;
pub(crate) mod receive;
mod recent;
pub(crate) mod stash;
pub(crate) mod unexpected;
