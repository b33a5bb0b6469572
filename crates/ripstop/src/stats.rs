//! What an endpoint has done, and what it holds.

/// An endpoint's counters, from [`Endpoint::stats`](crate::Endpoint::stats). They are all 0 once it has closed.
///
/// ```
/// # use ripstop::{Address, Endpoint};
/// # #[tokio::main] async fn main() -> ripstop::Result<()> {
/// # let (alice, bob) = (Endpoint::bind(Address::LOOPBACK)?, Endpoint::bind(Address::LOOPBACK)?);
/// alice.peer(bob.address()).send(1, "hello").await?;
/// bob.receive(1).await?;
/// assert_eq!((alice.stats().bytes_sent, bob.stats().bytes_received), (5, 5));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// The payload that has left, on all paths.
    pub bytes_sent: u64,
    /// The payload that has arrived. What local peers do to [`Pages`](crate::Pages) counts only at their end.
    pub bytes_received: u64,
    /// Of those two, the bytes that it has copied to and from local peers' [`Pages`](crate::Pages) by itself.
    pub bytes_direct: u64,
    /// The links that it has now, dials included.
    pub links: usize,
    /// Links that have died, and dials that have failed.
    pub links_failed: u64,
    /// How often a link has got a path back after losing all.
    pub resumptions: u64,
    /// Its unfinished sends, receives and accesses now. A list of blocks counts for those that are under way.
    pub operations: usize,
    /// Those that have failed because of a peer or the network.
    pub operations_failed: u64,
    /// The messages that have come, and that no receive has yet taken whole.
    pub messages_waiting: usize,
}
