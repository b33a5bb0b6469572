//! The greetings that open a link, the same on every transport, with no I/O.
//!
//! ```text
//! dialer                  acceptor
//!   Hello      ------->
//!              <-------   Challenge     only with a job key
//!   Proof      ------->                 only with a job key
//!              <-------   Welcome, or Refusal at any point
//! ```
//!
//! The dialer may send frames straight after its last greeting. The acceptor takes none before it has
//! sent `Welcome`, so after a `Refusal` they can be sent again on another path.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use hmac::{Hmac, Mac};
use ripstop_os::process::random;
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::record::LINE;

/// The size of a greeting with no enclosures. Any greeting is whole lines, so that records stay aligned.
pub const GREETING_LEN: usize = 128;

/// The longest note.
pub const NOTE_MAX: usize = 256;
const ENCLOSURE_MAX: usize = 512;

/// The versions of the frames, records and shared-memory layout that this build speaks.
pub const VERSIONS: RangeInclusive<u16> = 2..=2;

const MAGIC: [u8; 8] = *b"ripstop\0";

/// A greeting as it travels.
pub type Bytes = Vec<u8>;

/// What may follow the fixed part of a hello, a welcome or a refusal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Enclosures {
    /// Only on a connection: what one program has to say to the other.
    pub note: Option<Vec<u8>>,
    /// How to reach the sender by a carrier.
    pub offer: Option<Vec<u8>>,
}

impl Enclosures {
    /// Those of a whole greeting.
    pub fn of(bytes: &[u8]) -> Self {
        let Ok((greeting, mut rest)) = Greeting::read_from_prefix(bytes) else {
            return Enclosures::default();
        };
        let [note, offer] = greeting.enclosed_lens().map(|len| rest.split_off(..len?).map(Vec::from));
        Enclosures { note: note.filter(|note| note.len() <= NOTE_MAX), offer }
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
    /// Of the note and the offer: 0 if there is none, and otherwise one more than its length.
    enclosed: [U16; 2],
    reserved: [u8; 19],
    nonce: [u8; 32],
    proof: [u8; 32],
}

const HELLO: u8 = 1;
const CHALLENGE: u8 = 2;
const PROOF: u8 = 3;
const WELCOME: u8 = 4;
const REFUSAL: u8 = 5;

/// A secret that all processes of a job hold.
#[derive(Clone, PartialEq, Eq)]
pub struct JobKey(Box<[u8]>);

impl JobKey {
    /// A key of these bytes.
    pub fn new(secret: &[u8]) -> Self {
        JobKey(secret.into())
    }

    /// Signs both greetings and the signer's step, so that a proof serves no other link or direction.
    fn signer(&self, step: u8, hello: &[u8], challenge: &Greeting) -> Hmac<Sha256> {
        let signer = Hmac::<Sha256>::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        let unsigned = Greeting { proof: [0; 32], ..*challenge };
        signer.chain_update([step]).chain_update(hello).chain_update(unsigned.as_bytes())
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JobKey(..)")
    }
}

/// Who an endpoint is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// Where it listens.
    pub address: SocketAddr,
    /// Differs between endpoints that have the address in turn.
    pub incarnation: u64,
}

/// Why a handshake failed. The texts are worded to be true on both sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The other side is not ripstop, or broke the order of greetings.
    #[error("it does not speak ripstop's protocol; every process of a job must use ripstop")]
    Stranger,
    /// No version is common to both.
    #[error("the two builds of ripstop have no wire version in common")]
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
}

const REFUSALS: [Refusal; 7] = [
    Refusal::Stranger,
    Refusal::Version,
    Refusal::Key,
    Refusal::Expired,
    Refusal::Path,
    Refusal::Rejected,
    Refusal::Role,
];

impl Refusal {
    /// The greeting that tells the other side.
    pub fn to_bytes(self, enclosures: &Enclosures) -> Bytes {
        Greeting { refusal: self as u8, ..Greeting::new(REFUSAL) }.enclose(enclosures)
    }
}

/// How long the greeting is that starts like this, as far as that shows. A stranger is not waited for.
pub fn length(start: &[u8]) -> usize {
    if start.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic) {
        return start.len();
    }
    let lens = Greeting::read_from_prefix(start).map_or([None; 2], |(greeting, _)| greeting.enclosed_lens());
    GREETING_LEN + lens.into_iter().flatten().sum::<usize>().next_multiple_of(LINE)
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

    fn introducing(step: u8, me: Identity, key: Option<&JobKey>) -> Self {
        let ip = match me.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Greeting {
            port: me.address.port().into(),
            ip: ip.octets(),
            incarnation: me.incarnation.into(),
            has_key: key.is_some().into(),
            nonce: if key.is_some() { random() } else { [0; 32] },
            ..Greeting::new(step)
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let (greeting, _) = Greeting::read_from_prefix(bytes).or(Err(Refusal::Stranger))?;
        if greeting.magic != MAGIC {
            Err(Refusal::Stranger)
        } else if greeting.step == REFUSAL {
            Err(REFUSALS.get(usize::from(greeting.refusal)).copied().unwrap_or(Refusal::Stranger))
        } else if greeting.oldest.get().max(*VERSIONS.start()) > greeting.newest.get().min(*VERSIONS.end()) {
            Err(Refusal::Version)
        } else {
            Ok(greeting)
        }
    }

    fn enclosed_lens(&self) -> [Option<usize>; 2] {
        self.enclosed.map(|len| Some(ENCLOSURE_MAX.min(usize::from(len.get()).checked_sub(1)?)))
    }

    fn enclose(self, Enclosures { note, offer }: &Enclosures) -> Bytes {
        let [note_bytes, offer_bytes] = [note, offer].map(|bytes| bytes.as_deref().unwrap_or_default());
        assert!(note_bytes.len() <= NOTE_MAX && offer_bytes.len() <= ENCLOSURE_MAX);
        let enclosed =
            [note, offer].map(|bytes| bytes.as_ref().map_or(0, |bytes| bytes.len() as u16 + 1).into());
        let mut bytes = [Greeting { enclosed, ..self }.as_bytes(), note_bytes, offer_bytes].concat();
        bytes.resize(bytes.len().next_multiple_of(LINE), 0);
        bytes
    }

    fn identity(&self) -> Identity {
        let address = SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port.get());
        Identity { address, incarnation: self.incarnation.get() }
    }
}

/// What to do after a greeting.
#[derive(Debug)]
pub enum Next {
    /// Send this, and wait for another.
    Send(Bytes),
    /// The other side is who it says. An acceptor now sends its [`Acceptor::welcome`].
    Open(Identity, Enclosures),
}

/// The side that dialled.
pub struct Dialer {
    hello: Bytes,
    /// Until the acceptor has shown that it holds it.
    unproven: Option<JobKey>,
}

impl Dialer {
    /// Starts a handshake.
    pub fn new(me: Identity, key: Option<&JobKey>, enclosures: &Enclosures) -> Self {
        Dialer { hello: Greeting::introducing(HELLO, me, key).enclose(enclosures), unproven: key.cloned() }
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
            (WELCOME, None) => Ok(Next::Open(greeting.identity(), Enclosures::of(bytes))),
            (WELCOME, Some(_)) => Err(Refusal::Key),
            (CHALLENGE, Some(key)) => {
                key.signer(CHALLENGE, &self.hello, &greeting)
                    .verify_slice(&greeting.proof)
                    .or(Err(Refusal::Key))?;
                let proof = key.signer(PROOF, &self.hello, &greeting).finalize().into_bytes().into();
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
    /// The hello and our challenge, while the proof is awaited.
    challenged: Option<Box<(Bytes, Greeting)>>,
}

impl Acceptor {
    /// Takes the dialer's next greeting.
    pub fn receive(&mut self, bytes: &[u8], me: Identity, key: Option<&JobKey>) -> Result<Next, Refusal> {
        let greeting = Greeting::parse(bytes)?;
        match (greeting.step, key, self.challenged.as_deref()) {
            (HELLO, _, None) if (greeting.has_key != 0) != key.is_some() => Err(Refusal::Key),
            (HELLO, None, None) => Ok(Next::Open(greeting.identity(), Enclosures::of(bytes))),
            (HELLO, Some(key), None) => {
                let mut challenge = Greeting::introducing(CHALLENGE, me, Some(key));
                challenge.proof = key.signer(CHALLENGE, bytes, &challenge).finalize().into_bytes().into();
                self.challenged = Some(Box::new((bytes.into(), challenge)));
                Ok(Next::Send(challenge.as_bytes().into()))
            }
            (PROOF, Some(key), Some((hello, challenge))) => {
                key.signer(PROOF, hello, challenge).verify_slice(&greeting.proof).or(Err(Refusal::Key))?;
                Ok(Next::Open(Greeting::parse(hello)?.identity(), Enclosures::of(hello)))
            }
            _ => Err(Refusal::Stranger),
        }
    }

    /// The last greeting.
    pub fn welcome(me: Identity, enclosures: &Enclosures) -> Bytes {
        Greeting::introducing(WELCOME, me, None).enclose(enclosures)
    }
}
