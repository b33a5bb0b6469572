//! What the two ends of a path tell each other of themselves.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ripstop_engine::PeerAddress;
use serde::{Deserialize, Serialize};

use super::key::Secret;

/// The longest note.
pub const NOTE_MAX: usize = 256;

/// Who an endpoint is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Where it listens.
    pub address: SocketAddr,
    /// Which of the contexts there it is.
    pub context: u16,
    /// Differs between endpoints that have the address in turn. It is never 0.
    pub incarnation: u64,
}

impl Identity {
    /// What its peers' engines know it by.
    pub fn as_peer(self) -> PeerAddress {
        PeerAddress { socket: self.address, context: self.context }
    }
}

/// What a hello, a welcome or a refusal says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Introduction {
    /// Who sent it.
    pub identity: Identity,
    /// The rest.
    pub terms: Terms,
}

/// What follows the fixed part of a greeting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    /// Only on a connection: what one program has to say to the other.
    pub note: Option<Vec<u8>>,
    /// How to reach the sender by verbs or the bridge.
    pub offer: Option<Vec<u8>>,
    /// The sender's addresses on other networks, and whether it would use them all at once.
    pub(crate) others: Vec<IpAddr>,
    pub(crate) stripes: bool,
    /// The sender takes no dials.
    pub(crate) firewalled: bool,
    /// The incarnation that may have missed messages of the sender's on an earlier link.
    pub(crate) lost: Option<u64>,
    /// If the link's first hello never came: for how long back the acceptor can be sure of that.
    pub(crate) remembers: Option<Duration>,
    /// Tells the acceptor's end of the link from one that a late hello has made again.
    pub(crate) instance: u64,

    // Only of a hello.
    pub(crate) purpose: Purpose,
    pub(crate) link: LinkName,
    /// The number that both ends will know the path by.
    pub(crate) path: u64,
    /// The name that the dialer knows the acceptor by.
    pub(crate) to: Option<SocketAddr>,
    /// The context there that it is for.
    pub(crate) context: u16,
    /// It was not that address that was dialled, so only the endpoint with that name may answer.
    pub(crate) by_other_network: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    #[default]
    Answer,
    /// A new link, unless an earlier hello has made it. Only the `first` has frames behind it.
    Open { secret: Secret, first: bool },
    /// Another path for a link, from one end of it or the other.
    Join { from_dialer: bool },
    /// No link, but a look at the acceptor. The name that is proved may be the dialer's own, if the acceptor has that.
    Inspect { by_own_name: bool },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LinkName {
    pub token: u128,
    /// How many links its dialer had made by then.
    pub serial: u64,
}
