//! A number that peers raise, and that its owner can wait for.

use std::fmt;

use crate::buffer::Memory;
use crate::{Access, Endpoint, Operation, Region, RegionHandle, Result};

/// A `u64` that starts at 0, from [`Endpoint::counter`]. Peers add to it with [`Notice::count`](crate::Notice::count), or
/// with [`Remote::accumulate`](crate::Remote::accumulate) on bytes `0..8` of its handle. Dropping it revokes it.
///
/// ```
/// # use ripstop::{Access, Address, Blocks, Endpoint, Notice};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let (target, sender) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// let (cache, layers) = (target.expose(vec![0; 8], Access::Write), target.counter());
///
/// let (remote, source) = (sender.remote(cache.handle()), sender.expose_read_only("abcdefgh"));
/// for start in [0, 4] {
///     let blocks = Blocks::new([(start, start, 4)])?;
///     remote.write_blocks_then(&source, &blocks, Notice::count(layers.handle())).await?;
/// }
///
/// assert_eq!(layers.reaches(2).await?, 2);
/// assert_eq!(cache.revoke(), b"abcdefgh");
/// # Ok(()) }
/// ```
#[must_use = "dropping a counter revokes it"]
pub struct Counter(Region);

impl Counter {
    pub(crate) fn new(endpoint: &Endpoint) -> Counter {
        Counter(endpoint.expose(vec![0; size_of::<u64>()], Access::Write))
    }

    /// What a peer needs in order to add to it.
    pub fn handle(&self) -> RegionHandle {
        self.0.handle()
    }

    /// What it is now.
    pub fn value(&self) -> u64 {
        let mut bytes = [0; size_of::<u64>()];
        self.0.copy_out(0, &mut bytes).expect("that is the region's length");
        u64::from_le_bytes(bytes)
    }

    /// Waits until it is at least `least`, and returns what it then was. Dropping the counter cancels the wait.
    ///
    /// Anybody might yet add to it, so no peer's death ends the wait. Give it a timeout, or watch [`Endpoint::events`].
    pub fn reaches(&self, least: u64) -> Operation<Result<u64>> {
        Operation::start(
            self.0.endpoint().reactor(),
            Memory::None,
            |ended| ended.result.map(|()| ended.tag),
            |state, id| state.buffers.await_count(id, self.0.id(), least),
        )
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Counter").field(&self.value()).finish()
    }
}
