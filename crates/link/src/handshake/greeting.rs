//! A greeting as it travels: a head of fixed size, and a body that holds its terms.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use hmac::{Hmac, Mac};
use ripstop_engine::NameSecret;
use sha2::Sha256;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::cipher::{Cipher, Tag};
use super::key::{Key, Marks, Nonce};
use super::refusal::Refusal;
use super::terms::{Identity, Introduction, NOTE_MAX, Terms};

/// Any greeting is whole cache lines, so that records stay aligned.
const LINE: usize = 64;
const _: () = assert!(size_of::<Head>() == 2 * LINE);
const BODY_MAX: usize = 2048;

/// The versions of the frames, records and shared-memory layout that this build speaks.
pub const VERSIONS: RangeInclusive<u16> = 8..=8;

/// What every greeting starts with.
pub const MAGIC: [u8; 8] = *b"ripstop\0";

/// A greeting as it travels.
pub type Bytes = Vec<u8>;

pub(super) const HELLO: u8 = 1;
pub(super) const CHALLENGE: u8 = 2;
pub(super) const PROOF: u8 = 3;
pub(super) const WELCOME: u8 = 4;
pub(super) const REFUSAL: u8 = 5;
pub(super) const INQUIRY: u8 = 6;
pub(super) const CONFIRMATION: u8 = 7;
pub(super) const NOTICE: u8 = 8;

/// The secret of the acceptor's name has been used.
pub(super) const NAMED: u8 = 1;
/// Of a hello: a public endpoint may stand in for the named one only if it has the dialer's name, or its user and host.
pub(super) const INSISTS: u8 = 2;
/// Of a hello: the dialer has a key.
pub(super) const HAS_KEY: u8 = 4;
/// Of a hello: records are to be enciphered.
pub(super) const ENCRYPTS: u8 = 8;
/// The body is.
const ENCIPHERED: u8 = 16;

/// The fields up to `refusal` keep their places in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Head {
    magic: [u8; 8],
    oldest: U16,
    newest: U16,
    pub step: u8,
    pub refusal: u8,
    /// The port and the address, IPv4 in its mapped form, that the sender listens on.
    port: U16,
    ip: [u8; 16],
    incarnation: U64,
    pub flags: u8,
    body_len: U16,
    context: U16,
    reserved: [u8; 3],
    pub evidence: Evidence,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Evidence {
    /// Random. In a keyed handshake it is the sender's ephemeral key, and with `tag` makes a message of Noise.
    pub nonce: Nonce,
    pub tag: Tag,
    /// They name the sender's keys, or in a hello that insists, the secret of its own name.
    pub marks: Marks,
    signature: [u8; 16],
}

#[derive(Clone)]
pub(super) struct Greeting {
    pub head: Head,
    body: Vec<u8>,
}

/// Whether no greeting of ours starts like this.
pub fn is_foreign(start: &[u8]) -> bool {
    start.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic)
}

/// Whether a whole greeting says that its sender has taken no frame.
pub(crate) fn is_refusal(bytes: &[u8]) -> bool {
    !Greeting::parse(bytes).is_ok_and(|greeting| greeting.head.step == WELCOME)
}

/// The context that a dial's first greeting is for. The first context answers any that cannot be read.
pub fn addressee(bytes: &[u8]) -> u16 {
    Greeting::parse(bytes).and_then(|greeting| greeting.introduction()).map_or(0, |hello| hello.terms.context)
}

/// How long the greeting is that starts like this, as far as that shows. A stranger is not waited for.
pub fn length(start: &[u8]) -> usize {
    if is_foreign(start) {
        return start.len();
    }
    let head = Head::read_from_prefix(start).ok().filter(|(head, _)| head.is_our_version());
    let body = head.map_or(0, |(head, _)| BODY_MAX.min(head.body_len.get().into()));
    size_of::<Head>() + body.next_multiple_of(LINE)
}

impl Head {
    fn is_our_version(&self) -> bool {
        self.oldest.get().max(*VERSIONS.start()) <= self.newest.get().min(*VERSIONS.end())
    }
}

impl Greeting {
    pub(super) fn new(step: u8, me: Identity, terms: &Terms) -> Self {
        let body = postcard::to_allocvec(terms).expect("terms are plain data");
        assert!(body.len() <= BODY_MAX);
        let ip = match me.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let head = Head {
            magic: MAGIC,
            oldest: (*VERSIONS.start()).into(),
            newest: (*VERSIONS.end()).into(),
            step,
            port: me.address.port().into(),
            ip: ip.octets(),
            context: me.context.into(),
            incarnation: me.incarnation.into(),
            body_len: (body.len() as u16).into(),
            ..Head::new_zeroed()
        };
        Greeting { head, body }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let (head, rest) = Head::read_from_prefix(bytes).or(Err(Refusal::Stranger))?;
        if head.magic == MAGIC && !head.is_our_version() {
            return Err(Refusal::Version);
        }
        let body = rest.get(..head.body_len.get().into()).filter(|_| head.magic == MAGIC);
        Ok(Greeting { head, body: body.ok_or(Refusal::Stranger)?.into() })
    }

    pub(super) fn to_bytes(&self) -> Bytes {
        let mut bytes = [self.head.as_bytes(), &self.body].concat();
        bytes.resize(bytes.len().next_multiple_of(LINE), 0);
        bytes
    }

    pub(super) fn has(&self, flag: u8) -> bool {
        self.head.flags & flag != 0
    }

    pub(super) fn flag(&mut self, flag: u8, is_set: bool) {
        self.head.flags |= if is_set { flag } else { 0 };
    }

    /// Unless it is a refusal.
    pub(super) fn step(&self) -> Result<u8, Refusal> {
        match self.head.step {
            REFUSAL => Err(Refusal::from_code(self.head.refusal)),
            step => Ok(step),
        }
    }

    pub(super) fn introduction(&self) -> Result<Introduction, Refusal> {
        let terms: Terms = postcard::from_bytes(&self.body).or(Err(Refusal::Stranger))?;
        let address = SocketAddr::new(Ipv6Addr::from(self.head.ip).to_canonical(), self.head.port.get());
        let identity =
            Identity { address, context: self.head.context.get(), incarnation: self.head.incarnation.get() };
        let is_sound = identity.incarnation != 0
            && !self.has(ENCIPHERED)
            && terms.note.as_ref().is_none_or(|note| note.len() <= NOTE_MAX);
        is_sound.then_some(Introduction { identity, terms }).ok_or(Refusal::Stranger)
    }

    /// All of it but the evidence, for a keyed handshake to vouch for.
    pub(super) fn prologue(&self) -> Vec<u8> {
        [Head { evidence: Evidence::new_zeroed(), ..self.head }.as_bytes(), &self.body].concat()
    }

    /// It covers the hello's nonce, so that a signature serves no other path.
    fn signer(&self, secret: NameSecret, hello: &Nonce) -> Hmac<Sha256> {
        let unsigned = Head { evidence: Evidence { signature: [0; 16], ..self.head.evidence }, ..self.head };
        let signer = Key::from(secret).signer(self.head.step);
        signer.chain_update(hello).chain_update(unsigned.as_bytes()).chain_update(&self.body)
    }

    pub(super) fn sign(&mut self, secret: NameSecret, hello: Nonce) {
        let signature = self.signer(secret, &hello).finalize().into_bytes();
        self.head.evidence.signature.copy_from_slice(&signature[..16]);
    }

    pub(super) fn is_signed(&self, secret: NameSecret, hello: &Nonce) -> bool {
        self.signer(secret, hello).verify_truncated_left(&self.head.evidence.signature).is_ok()
    }

    pub(super) fn encipher(&mut self, cipher: &mut Cipher) {
        self.head.flags |= ENCIPHERED;
        self.head.evidence.tag = cipher.seal(self.head.as_bytes(), &mut self.body);
    }

    /// Gives `None` unless it was enciphered as the cipher's next message.
    pub(super) fn deciphered(mut self, cipher: &mut Cipher) -> Option<Self> {
        let tag = std::mem::take(&mut self.head.evidence.tag);
        let is_sound = cipher.open(self.head.as_bytes(), &mut self.body, tag);
        self.head.flags &= !ENCIPHERED;
        is_sound.then_some(self)
    }
}
