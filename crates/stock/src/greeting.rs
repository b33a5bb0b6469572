//! What opens a connection: a request and its answer, each a header of 32 bytes and up to 256 of data.
//!
//! Between connected endpoints the data is the programs' own. Between reliable datagram endpoints it is a [`Card`].

use ripstop_link::handshake::{self, Bytes, NOTE_MAX};
use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, NativeEndian, U64};

const VERSION: u8 = 3;
const HEADER_LEN: usize = size_of::<Header>();

/// How long the data is in a request of `ofi_rxm`, which runs its own protocol over connected endpoints.
const RXM_REQUEST_LEN: usize = 24;
const RXM_ANSWER_LENS: [usize; 2] = [2, 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request = 0,
    Accept = 1,
    Reject = 6,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    version: u8,
    kind: u8,
    data_len: U16,
    unused: [u8; 4],
    /// Stock leaves it 0 and never reads it. Ripstop signs there, so that two of its kind do not settle for this wire.
    signature: [u8; 8],
    also_unused: [u8; 8],
    /// 1 in the sender's byte order, which is that of all its frames. A rejection has 0.
    one: U64<NativeEndian>,
}

pub(crate) struct Greeting<'a> {
    pub kind: Kind,
    pub data: &'a [u8],
}

/// Why bytes are not a greeting that can be taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Misfit {
    /// It comes from ripstop.
    Ours,
    OtherByteOrder,
    Unknown,
}

/// How long the greeting is that starts like this, as far as that shows. A stranger is not waited for.
pub(crate) fn length(start: &[u8]) -> usize {
    match Header::read_from_prefix(start) {
        _ if start.first().is_some_and(|&version| version != VERSION) => start.len(),
        Ok((header, _)) => HEADER_LEN + NOTE_MAX.min(header.data_len.get().into()),
        Err(_) => HEADER_LEN,
    }
}

impl<'a> Greeting<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Result<Self, Misfit> {
        if !handshake::is_foreign(bytes) {
            return Err(Misfit::Ours);
        }
        let (header, data) = Header::read_from_prefix(bytes).or(Err(Misfit::Unknown))?;
        let kind =
            [Kind::Request, Kind::Accept, Kind::Reject].into_iter().find(|&it| it as u8 == header.kind);
        let is_sound = header.version == VERSION && data.len() == header.data_len.get().into();
        match (kind.filter(|_| is_sound).ok_or(Misfit::Unknown)?, header.one.get()) {
            _ if header.signature == handshake::MAGIC => Err(Misfit::Ours),
            (kind @ Kind::Reject, _) | (kind, 1) => Ok(Greeting { kind, data }),
            (_, one) if one.swap_bytes() == 1 => Err(Misfit::OtherByteOrder),
            _ => Err(Misfit::Unknown),
        }
    }

    pub(crate) fn to_bytes(&self) -> Bytes {
        let (kind, data_len) = (self.kind as u8, (self.data.len() as u16).into());
        let header = Header {
            version: VERSION,
            kind,
            data_len,
            signature: handshake::MAGIC,
            one: 1.into(),
            ..Header::new_zeroed()
        };
        [header.as_bytes(), self.data].concat()
    }

    /// What its sender runs, if that is not a reliable datagram endpoint of the `tcp` provider.
    pub(crate) fn other_speaker(&self) -> &'static str {
        match (self.kind, self.data.len()) {
            (Kind::Request, RXM_REQUEST_LEN) => "stock libfabric's tcp;ofi_rxm",
            (Kind::Accept | Kind::Reject, len) if RXM_ANSWER_LENS.contains(&len) => {
                "stock libfabric's tcp;ofi_rxm"
            }
            _ => "stock libfabric's tcp for connected endpoints",
        }
    }
}

/// The answer that turns a request for a connection down.
pub fn rejection(note: &[u8]) -> Bytes {
    Greeting { kind: Kind::Reject, data: note }.to_bytes()
}

/// What reliable datagram endpoints tell each other. An answer repeats the request's port.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Card {
    version: u8,
    features: u8,
    /// Where the dialer listens.
    pub port: U16,
    /// Tells a restarted process from the one before it. Stock puts its pid here.
    pub process: U32,
}

impl Card {
    /// The version that added the rendezvous.
    const NEWEST: u8 = 1;
    /// In an answer: the version has been agreed on, and not only repeated.
    const AGREED: u8 = 1 << 7;
    const FIREWALLED: u8 = 1;

    pub(crate) fn request(port: u16, process: u32, is_firewalled: bool) -> Self {
        let features = if is_firewalled { Card::FIREWALLED } else { 0 };
        Card { version: Card::NEWEST, features, port: port.into(), process: process.into() }
    }

    pub(crate) fn answer(self, process: u32) -> Self {
        let version = if self.version == 0 { 0 } else { Card::NEWEST | Card::AGREED };
        Card { version, features: self.features & Card::FIREWALLED, process: process.into(), ..self }
    }

    /// Of a request.
    pub(crate) fn is_firewalled(self) -> bool {
        self.features & Card::FIREWALLED != 0
    }

    /// Of an answer.
    pub(crate) fn has_rendezvous(self) -> bool {
        self.version == Card::NEWEST | Card::AGREED
    }
}
