//! The greetings that open a path, the same on every transport, with no I/O.
//!
//! ```text
//! dialer                  acceptor
//!   Hello      ------->
//!              <-------   Challenge     only with a key
//!   Proof      ------->                 only with a key
//!              <-------   Welcome, or Refusal at any point
//! ```
//!
//! The dialer may send frames straight after its last greeting. The acceptor takes none before it has
//! sent `Welcome`, so after a `Refusal` they can be sent again on another path.
//!
//! A link's first hello gives it a secret. That is the key for each later path, so that neither end takes
//! another process for its peer, although hosts share addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

pub use crate::key::JobKey;
use crate::key::Key;
pub(crate) use crate::key::Secret;

/// The size of a greeting with no terms. Any greeting is whole cache lines, so that records stay aligned.
const GREETING_LEN: usize = 128;
const LINE: usize = 64;

/// The longest note.
pub const NOTE_MAX: usize = 256;
const TERMS_MAX: usize = 2048;

/// The versions of the frames, records and shared-memory layout that this build speaks.
pub const VERSIONS: RangeInclusive<u16> = 5..=5;

/// What every greeting starts with.
pub const MAGIC: [u8; 8] = *b"ripstop\0";

/// A greeting as it travels.
pub type Bytes = Vec<u8>;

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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LinkName {
    pub token: u128,
    /// How many links its dialer had made by then.
    pub serial: u64,
}

impl Introduction {
    /// That of a whole greeting, if it is one of this version.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let (greeting, rest) =
            Greeting::read_from_prefix(bytes).ok().filter(|(it, _)| it.is_our_version())?;
        let terms: Terms = postcard::from_bytes(rest).ok()?;
        let address = SocketAddr::new(Ipv6Addr::from(greeting.ip).to_canonical(), greeting.port.get());
        let identity = Identity { address, incarnation: greeting.incarnation.get() };
        let is_sound =
            identity.incarnation != 0 && terms.note.as_ref().is_none_or(|note| note.len() <= NOTE_MAX);
        is_sound.then_some(Introduction { identity, terms })
    }
}

/// The fields up to `refusal` keep their places in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Greeting {
    magic: [u8; 8],
    oldest: U16,
    newest: U16,
    step: u8,
    refusal: u8,
    /// The port and the address, IPv4 in its mapped form, that the sender listens on.
    port: U16,
    ip: [u8; 16],
    incarnation: U64,
    has_key: u8,
    terms_len: U16,
    reserved: [u8; 21],
    nonce: [u8; 32],
    /// In a hello, it names the keys that the dialer holds.
    proof: [u8; 32],
}

const HELLO: u8 = 1;
const CHALLENGE: u8 = 2;
const PROOF: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;

/// Signs both greetings and the signer's step, so that a proof serves no other link or direction.
fn signer(key: &Key, step: u8, hello: &[u8], challenge: &Greeting) -> Hmac<Sha256> {
    let unsigned = Greeting { proof: [0; 32], ..*challenge };
    key.signer(step).chain_update(hello).chain_update(unsigned.as_bytes())
}

/// Who an endpoint is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Where it listens.
    pub address: SocketAddr,
    /// Differs between endpoints that have the address in turn. It is never 0.
    pub incarnation: u64,
}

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
}

const REFUSALS: [Refusal; 10] = [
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
];

impl Refusal {
    /// The greeting that tells the other side.
    pub fn to_bytes(self, me: Identity, note: Option<Vec<u8>>) -> Bytes {
        let greeting = Greeting { refusal: self as u8, ..Greeting::introducing(REFUSAL, me, None) };
        greeting.enclose(&Terms { note, ..Terms::default() })
    }

    /// Whether it shows that something has been set up wrongly, and so is logged unasked.
    pub(crate) fn is_a_mistake(self) -> bool {
        !matches!(self, Refusal::Expired | Refusal::Unknown | Refusal::Elsewhere | Refusal::Closing)
    }
}

/// Whether no greeting of ours starts like this.
pub fn is_foreign(start: &[u8]) -> bool {
    start.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic)
}

/// How long the greeting is that starts like this, as far as that shows. A stranger is not waited for.
pub fn length(start: &[u8]) -> usize {
    if is_foreign(start) {
        return start.len();
    }
    let greeting = Greeting::read_from_prefix(start).ok().filter(|(greeting, _)| greeting.is_our_version());
    let terms = greeting.map_or(0, |(greeting, _)| TERMS_MAX.min(greeting.terms_len.get().into()));
    GREETING_LEN + terms.next_multiple_of(LINE)
}

impl Greeting {
    fn new(step: u8) -> Self {
        let (oldest, newest) = VERSIONS.into_inner();
        Greeting {
            magic: MAGIC,
            oldest: oldest.into(),
            newest: newest.into(),
            step,
            ..Greeting::new_zeroed()
        }
    }

    /// There is a nonce if there is a key.
    fn introducing(step: u8, me: Identity, nonce: Option<[u8; 32]>) -> Self {
        let ip = match me.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Greeting {
            port: me.address.port().into(),
            ip: ip.octets(),
            incarnation: me.incarnation.into(),
            has_key: nonce.is_some().into(),
            nonce: nonce.unwrap_or_default(),
            ..Greeting::new(step)
        }
    }

    fn is_our_version(&self) -> bool {
        self.magic == MAGIC
            && self.oldest.get().max(*VERSIONS.start()) <= self.newest.get().min(*VERSIONS.end())
    }

    fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let (greeting, _) = Greeting::read_from_prefix(bytes).or(Err(Refusal::Stranger))?;
        if greeting.magic != MAGIC {
            Err(Refusal::Stranger)
        } else if !greeting.is_our_version() {
            Err(Refusal::Version)
        } else if greeting.step == REFUSAL {
            Err(REFUSALS.get(usize::from(greeting.refusal)).copied().unwrap_or(Refusal::Stranger))
        } else {
            Ok(greeting)
        }
    }

    fn enclose(self, terms: &Terms) -> Bytes {
        let terms = postcard::to_allocvec(terms).expect("terms are plain data");
        assert!(terms.len() <= TERMS_MAX);
        let mut bytes =
            [Greeting { terms_len: (terms.len() as u16).into(), ..self }.as_bytes(), &terms].concat();
        bytes.resize(bytes.len().next_multiple_of(LINE), 0);
        bytes
    }
}

/// What to do after a greeting.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "it is matched at once, and never kept")]
pub enum Next {
    /// Send this, and wait for another.
    Send(Bytes),
    /// The other side is who it says. An acceptor now sends its [`Acceptor::welcome`].
    Open(Introduction),
}

fn open(bytes: &[u8]) -> Result<Next, Refusal> {
    Introduction::of(bytes).map(Next::Open).ok_or(Refusal::Stranger)
}

/// The side that dialled.
pub struct Dialer {
    hello: Bytes,
    /// Until the acceptor has shown that it holds it.
    unproven: Option<JobKey>,
}

impl Dialer {
    /// Starts a handshake.
    pub fn new(me: Identity, key: Option<JobKey>, nonce: [u8; 32], terms: &Terms) -> Self {
        let proof = key.as_ref().map(|key| key.marks(&nonce)).unwrap_or_default();
        let hello = Greeting { proof, ..Greeting::introducing(HELLO, me, key.is_some().then_some(nonce)) };
        Dialer { hello: hello.enclose(terms), unproven: key }
    }

    /// The first greeting.
    pub fn hello(&self) -> Bytes {
        self.hello.clone()
    }

    /// Whether frames may follow what has been sent.
    pub fn may_send_frames(&self) -> bool {
        self.unproven.is_none()
    }

    /// Takes the acceptor's next greeting.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Next, Refusal> {
        let greeting = Greeting::parse(bytes)?;
        match (greeting.step, &self.unproven) {
            (WELCOME, None) => open(bytes),
            (WELCOME, Some(_)) => Err(Refusal::Key),
            (CHALLENGE, Some(key)) => {
                let has_signed = |key: &&Key| {
                    signer(key, CHALLENGE, &self.hello, &greeting).verify_slice(&greeting.proof).is_ok()
                };
                let key = key.keys().find(has_signed).ok_or(Refusal::Key)?;
                let proof = signer(key, PROOF, &self.hello, &greeting).finalize().into_bytes().into();
                self.unproven = None;
                Ok(Next::Send(Greeting { proof, ..Greeting::new(PROOF) }.as_bytes().into()))
            }
            _ => Err(Refusal::Stranger),
        }
    }
}

/// The side that was dialled.
#[derive(Default)]
pub struct Acceptor {
    /// The hello, our challenge and the key, while the proof is awaited.
    challenged: Option<Box<(Bytes, Greeting, Key)>>,
}

impl Acceptor {
    /// Takes the dialer's next greeting. `key_for` says which key a hello must prove, if any.
    pub fn receive(
        &mut self,
        bytes: &[u8],
        me: Identity,
        nonce: [u8; 32],
        key_for: impl FnOnce(&Terms) -> Result<Option<JobKey>, Refusal>,
    ) -> Result<Next, Refusal> {
        let greeting = Greeting::parse(bytes)?;
        match (greeting.step, self.challenged.as_deref()) {
            (HELLO, None) => {
                let hello = Introduction::of(bytes).ok_or(Refusal::Stranger)?;
                match (key_for(&hello.terms)?, greeting.has_key != 0) {
                    (None, false) => Ok(Next::Open(hello)),
                    (Some(key), true) => {
                        let key =
                            key.shared_with(&greeting.proof, &greeting.nonce).ok_or(Refusal::Key)?.clone();
                        let mut challenge = Greeting::introducing(CHALLENGE, me, Some(nonce));
                        challenge.proof =
                            signer(&key, CHALLENGE, bytes, &challenge).finalize().into_bytes().into();
                        self.challenged = Some(Box::new((bytes.into(), challenge, key)));
                        Ok(Next::Send(challenge.as_bytes().into()))
                    }
                    _ => Err(Refusal::Key),
                }
            }
            (PROOF, Some((hello, challenge, key))) => {
                signer(key, PROOF, hello, challenge).verify_slice(&greeting.proof).or(Err(Refusal::Key))?;
                open(hello)
            }
            _ => Err(Refusal::Stranger),
        }
    }

    /// The last greeting.
    pub fn welcome(me: Identity, terms: &Terms) -> Bytes {
        Greeting::introducing(WELCOME, me, None).enclose(terms)
    }
}
