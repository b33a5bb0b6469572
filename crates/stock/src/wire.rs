//! The frames of a connection.
//!
//! A frame is a base of 16 bytes, some words that depend on its operation, and a payload. Numbers are in the sender's
//! byte order. Frames never interleave, and acknowledgements and the bytes of reads come in the order of their requests.

pub use ripstop_engine::Segment;
use ripstop_engine::limits::TRANSFER_MAX;
use ripstop_engine::{Label, Remote, Violation};
use zerocopy::{FromBytes, Immutable, IntoBytes, NativeEndian, U16, U64};

const VERSION: u8 = 3;
const BASE_LEN: usize = size_of::<Base>();
const WORD: usize = 8;
/// The most parts of the target's memory that a read or a write may name.
pub const SEGMENTS_MAX: usize = 4;
const HEAD_MAX: usize = BASE_LEN + WORD + SEGMENTS_MAX * 3 * WORD;

mod op {
    pub const MESSAGE: u8 = 0;
    pub const TAGGED: u8 = 1;
    pub const READ: u8 = 2;
    pub const RESPONSE: u8 = 3;
    pub const WRITE: u8 = 4;
    pub const READY: u8 = 5;
    pub const CLEAR: u8 = 6;
    pub const DATA: u8 = 7;
}

/// In the `detail` of a message: it is none, but an acknowledgement.
const IS_ACK: u8 = 2;
const HAS_DATA: u16 = 1;
const ON_DELIVERY: u16 = 1 << 2;
const ON_COMMIT: u16 = 1 << 3;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Base {
    version: u8,
    op: u8,
    flags: U16<NativeEndian>,
    detail: u8,
    segments: u8,
    head_len: u8,
    /// Counts a direction's frames. Only stock's debug builds set or check it.
    serial: u8,
    /// Of the head and the payload.
    len: U64<NativeEndian>,
}

/// The parts that a read or a write names, in order.
pub type Segments = [Option<Segment>; SEGMENTS_MAX];

/// A frame, less its payload. With `confirm`, an `Ack` is due when the payload has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Head {
    Message {
        label: Label,
        len: usize,
        confirm: bool,
    },
    Write {
        segments: Segments,
        data: Option<u64>,
        confirm: bool,
    },
    Read {
        segments: Segments,
    },
    /// Announces a tagged message. `index` names it until its `Data` has left.
    Ready {
        label: Label,
        len: usize,
        index: u8,
        confirm: bool,
    },
    /// A receive has matched that message.
    Clear {
        index: u8,
    },
    Data {
        index: u8,
        len: usize,
    },
    Ack,
    /// The bytes of a read.
    Response {
        len: usize,
    },
}

/// How long they are together.
pub fn total(segments: &Segments) -> usize {
    segments.iter().flatten().map(|segment| segment.len).sum()
}

/// An encoded head.
pub struct Encoded {
    bytes: [u8; HEAD_MAX],
    len: usize,
}

impl AsRef<[u8]> for Encoded {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Encoded {
    fn add(&mut self, words: impl IntoIterator<Item = u64>) {
        for word in words {
            self.bytes[self.len..][..WORD].copy_from_slice(&word.to_ne_bytes());
            self.len += WORD;
        }
    }

    fn add_segments(&mut self, segments: &Segments) -> u8 {
        let words = |it: &Segment| [it.remote.address, it.len as u64, it.remote.key];
        self.add(segments.iter().flatten().flat_map(words));
        segments.iter().flatten().count() as u8
    }
}

/// The words of a head that follow its base.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn next(&mut self) -> Result<u64, Violation> {
        let (word, rest) = self.0.split_first_chunk().ok_or(Violation("a header that is too short"))?;
        self.0 = rest;
        Ok(u64::from_ne_bytes(*word))
    }

    fn next_if(&mut self, is_there: bool) -> Result<Option<u64>, Violation> {
        is_there.then(|| self.next()).transpose()
    }

    fn segments(&mut self, count: u8) -> Result<Segments, Violation> {
        let mut segments = [None; SEGMENTS_MAX];
        for segment in segments.get_mut(..count.into()).ok_or(Violation("too many segments"))? {
            let (address, len, key) = (self.next()?, length(self.next()?)?, self.next()?);
            *segment = Some(Segment { remote: Remote { key, address }, len });
        }
        Ok(segments)
    }
}

fn length(word: u64) -> Result<usize, Violation> {
    usize::try_from(word)
        .ok()
        .filter(|&len| len <= TRANSFER_MAX)
        .ok_or(Violation("a transfer of over a terabyte"))
}

impl Head {
    /// The length of the payload that follows.
    pub fn payload_len(&self) -> usize {
        match self {
            Head::Message { len, .. } | Head::Data { len, .. } | Head::Response { len } => *len,
            Head::Write { segments, .. } => total(segments),
            Head::Read { .. } | Head::Ready { .. } | Head::Clear { .. } | Head::Ack => 0,
        }
    }

    /// As it travels, if it is the `serial`th frame in its direction.
    pub fn encode(&self, serial: u8) -> Encoded {
        let mut out = Encoded { bytes: [0; HEAD_MAX], len: BASE_LEN };
        let flags = |data: Option<u64>, confirm: bool| {
            (if data.is_some() { HAS_DATA } else { 0 }) | if confirm { ON_DELIVERY } else { 0 }
        };
        let (op, flags, detail, segments) = match *self {
            Head::Message { label: Label { tag, data }, confirm, .. } => {
                out.add(data.into_iter().chain(tag));
                (if tag.is_some() { op::TAGGED } else { op::MESSAGE }, flags(data, confirm), 0, 0)
            }
            Head::Write { ref segments, data, confirm } => {
                out.add(data);
                (op::WRITE, flags(data, confirm), 0, out.add_segments(segments))
            }
            Head::Read { ref segments } => (op::READ, 0, 0, out.add_segments(segments)),
            Head::Ready { label: Label { tag, data }, len, index, confirm } => {
                out.add(
                    data.into_iter().chain([tag.expect("only tagged messages are announced"), len as u64]),
                );
                (op::READY, flags(data, confirm), index, 0)
            }
            Head::Clear { index } => (op::CLEAR, 0, index, 0),
            Head::Data { index, .. } => (op::DATA, 0, index, 0),
            Head::Ack => (op::MESSAGE, 0, IS_ACK, 0),
            Head::Response { .. } => (op::RESPONSE, 0, 0, 0),
        };
        let (head_len, len) = (out.len as u8, ((out.len + self.payload_len()) as u64).into());
        let base =
            Base { version: VERSION, op, flags: flags.into(), detail, segments, head_len, serial, len };
        out.bytes[..BASE_LEN].copy_from_slice(base.as_bytes());
        out
    }

    /// Takes a head off the front of `bytes`, if they hold a whole one. Stock leaves the fields that an operation does
    /// not use as they were, so those are not checked.
    pub fn take(bytes: &mut &[u8]) -> Result<Option<Head>, Violation> {
        let Ok((base, _)) = Base::read_from_prefix(bytes) else { return Ok(None) };
        let head_len = usize::from(base.head_len);
        let payload_len = base.len.get().checked_sub(head_len as u64);
        let is_sound = base.version == VERSION && (BASE_LEN..=HEAD_MAX).contains(&head_len);
        let len = length(payload_len.filter(|_| is_sound).ok_or(Violation("a malformed header"))?)?;
        let Some(head) = bytes.split_off(..head_len) else { return Ok(None) };

        let (mut words, flags, index) = (Words(&head[BASE_LEN..]), base.flags.get(), base.detail);
        let (has_data, confirm) = (flags & HAS_DATA != 0, flags & (ON_DELIVERY | ON_COMMIT) != 0);
        let head = match base.op {
            op::MESSAGE if base.detail == IS_ACK => Head::Ack,
            op::MESSAGE | op::TAGGED | op::READY => {
                let label =
                    Label { data: words.next_if(has_data)?, tag: words.next_if(base.op != op::MESSAGE)? };
                match base.op {
                    op::READY => Head::Ready { label, len: length(words.next()?)?, index, confirm },
                    _ => Head::Message { label, len, confirm },
                }
            }
            op::WRITE => Head::Write {
                data: words.next_if(has_data)?,
                segments: words.segments(base.segments)?,
                confirm,
            },
            op::READ => Head::Read { segments: words.segments(base.segments)? },
            op::CLEAR => Head::Clear { index },
            op::DATA => Head::Data { index, len },
            op::RESPONSE => Head::Response { len },
            _ => return Err(Violation("a frame of an unknown kind")),
        };
        if head.payload_len() != len {
            return Err(Violation("a payload of the wrong length"));
        }
        Ok(Some(head))
    }
}
