//! The reasons for turning a dial away.

use super::greeting::{Bytes, Greeting, REFUSAL};
use super::terms::{Identity, Terms};

/// Why a handshake failed. The texts are worded to be true on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The other side is not ripstop, or broke the order of greetings.
    #[error("it does not speak ripstop's protocol")]
    Stranger,
    /// No version is common to both.
    #[error(
        "the two builds of ripstop have no wire version in common; upgrade all the processes of a job together"
    )]
    Version,
    /// One side has a job key that the other lacks.
    #[error("the two sides do not hold the same job key (RIPSTOP_KEY_FILE or auth_key)")]
    Key,
    /// The dialer took too long, and may dial again.
    #[error("the handshake took too long")]
    Expired,
    /// The acceptor cannot use this transport now, but may take another.
    #[error("the two sides have no path in common that works (see RIPSTOP_TRANSPORTS)")]
    Path,
    /// The passive endpoint's program said no.
    #[error("the connection was rejected")]
    Rejected,
    /// One side wants a connection and the other does not.
    #[error("a connected endpoint links only to a passive one, and an unconnected one to its like")]
    Role,
    /// A path was dialled for a link that is over.
    #[error("the link is no longer known")]
    Unknown,
    /// A peer's address on another network leads to somebody else.
    #[error("another endpoint has the address")]
    Elsewhere,
    /// The acceptor takes no new link.
    #[error("the endpoint is closing")]
    Closing,
    /// The dialer lacks the secret of a private endpoint's name, or has that of another endpoint.
    #[error(
        "a private endpoint is reached only by its own, whole name; RIPSTOP_PUBLIC=1 there lets in all who know its port"
    )]
    Name,
    /// Only one side encrypts.
    #[error("only one of the two sides encrypts (RIPSTOP_ENCRYPT)")]
    Encryption,
    /// The address that the dialer calls its own is somebody else's.
    #[error(
        "another process holds the address that the dialer gives as its own; behind a NAT, set RIPSTOP_ADVERTISE there or use a job key"
    )]
    Claim,
    /// The dialer has lately been cut off.
    #[error("the dialer has tried too many wrong region keys, and must wait")]
    Guessing,
    /// The dial is for a context that the endpoint lacks.
    #[error("the endpoint has no context with that index")]
    Context,
}

const REFUSALS: [Refusal; 15] = [
    Refusal::Stranger,
    Refusal::Version,
    Refusal::Key,
    Refusal::Expired,
    Refusal::Path,
    Refusal::Rejected,
    Refusal::Role,
    Refusal::Unknown,
    Refusal::Elsewhere,
    Refusal::Closing,
    Refusal::Name,
    Refusal::Encryption,
    Refusal::Claim,
    Refusal::Guessing,
    Refusal::Context,
];

impl Refusal {
    pub(super) fn from_code(code: u8) -> Self {
        REFUSALS.get(usize::from(code)).copied().unwrap_or(Refusal::Stranger)
    }

    pub(super) fn greeting(self, me: Identity, terms: &Terms) -> Greeting {
        let mut greeting = Greeting::new(REFUSAL, me, terms);
        greeting.head.refusal = self as u8;
        greeting
    }

    /// The greeting that tells the other side.
    pub fn to_bytes(self, me: Identity) -> Bytes {
        self.greeting(me, &Terms::default()).to_bytes()
    }

    /// Whether it shows that something has been set up wrongly, and so is logged unasked.
    pub(crate) fn is_a_mistake(self) -> bool {
        !matches!(self, Refusal::Expired | Refusal::Unknown | Refusal::Elsewhere | Refusal::Closing)
    }

    /// Whether it is what keeps intruders out, who must not be able to flood a job's output.
    pub(crate) fn stops_intruders(self) -> bool {
        matches!(self, Refusal::Name | Refusal::Encryption | Refusal::Claim | Refusal::Guessing)
    }
}
