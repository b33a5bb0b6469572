//! What members say to each other.

use serde::{Deserialize, Serialize};

use crate::Record;

/// A message between members, for the driver to serialise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packet<A>(pub(crate) Body<A>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body<A> {
    /// It is forwarded at most once, to the member that hands out ranks.
    Join {
        address: A,
        forwarded: bool,
    },
    Member {
        from: Record<A>,
        kind: Kind<A>,
        news: Vec<Record<A>>,
    },
}

/// `origin` is the member that a probe is relayed for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Kind<A> {
    Ping {
        probe: u64,
        rank: u32,
        origin: Option<A>,
        digest: u64,
    },
    Ack {
        probe: u64,
        origin: Option<A>,
    },
    /// Asks the receiver to probe a member that has not answered the sender.
    Relay {
        probe: u64,
        rank: u32,
    },
    Gossip,
    /// The sender's whole table, which also welcomes a joiner.
    Table {
        records: Vec<Record<A>>,
        wants_answer: bool,
    },
}
