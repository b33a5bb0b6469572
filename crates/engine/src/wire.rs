//! The frames of the protocol and their encoding.
//!
//! A header is four words. The first holds the frame's kind (8 bits), flags (4), an atomic's datatype
//! (4) and operator (8), and a length (40); the meaning of the other three depends on the kind.

use ripstop_memory::{Atomic, Datatype, Operator};

use crate::completion::Denial;
use crate::engine::Violation;
use crate::peer::credit::CreditKind;
use crate::rma::offload::Signal;
use crate::rma::regions::Remote;
use crate::rma::target::Verb;

/// An encoded frame, less its payload.
pub type Header = [u64; 4];

/// The three streams that one direction of a link may have open at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The body of an eager message or a write.
    Request,
    /// The bytes of a read.
    Answer,
    /// The body of an announced message.
    Pull,
}

impl TryFrom<u8> for Lane {
    type Error = Violation;

    #[inline]
    fn try_from(number: u8) -> Result<Self, Violation> {
        let lanes = [Lane::Request, Lane::Answer, Lane::Pull];
        lanes.get(usize::from(number)).copied().ok_or(Violation("a chunk in an unknown lane"))
    }
}

/// What a message says about itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// Tagged and untagged messages never match each other's receives.
    pub tag: Option<u64>,
    /// A word for the receiver's completion.
    pub data: Option<u64>,
}

/// A decoded header. `send` and `receive` are handles of operations, chosen by their owners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Frame {
    // Requests keep their posting order. A body that is not in the frame follows as a stream.
    Message {
        label: Label,
        len: usize,
        confirm: bool,
    },
    Announce {
        label: Label,
        len: usize,
        send: u64,
        /// If no receive takes it at once, the sender wants to hear `Unmatched`.
        deferred: bool,
    },
    /// The body of a deferred message follows, and is confirmed.
    Body {
        send: u64,
        len: usize,
    },
    Write {
        remote: Remote,
        len: usize,
        data: Option<u64>,
    },
    /// A write that nothing answers. It is only ever [translated](crate::translation), and never taken.
    Put {
        remote: Remote,
        len: usize,
        data: Option<u64>,
    },
    Read {
        remote: Remote,
        len: usize,
    },
    Atomic {
        remote: Remote,
        len: usize,
        atomic: Atomic,
        fetch: bool,
        data: Option<u64>,
    },
    /// Its payload says where the next `Listed` goes.
    Segments,
    /// A write, a read or an atomic of `len` bytes on those. It lacks `confirm` if it stands for a `Put`.
    Listed {
        verb: Verb,
        len: usize,
        confirm: bool,
    },
    /// Asks only for an answer, which proves that all before it has been taken.
    Sync,
    /// The stream in the request lane ends early.
    Cut,

    // Answers come in the order of their requests, so they name none. A long read's is its stream.
    Ack {
        count: usize,
    },
    Reply,
    Deny {
        denial: Denial,
    },

    // Control frames wait for nothing.
    /// The read that is the link's `ordinal`th answered request is no longer wanted.
    Abandon {
        ordinal: u64,
    },
    /// Asks for the first `len` bytes of an announced message; 0 takes an earlier pull back.
    Pull {
        send: u64,
        receive: u64,
        len: usize,
    },
    /// Opens the stream that a pull asked for, ending any stream before it in that lane.
    Begin {
        receive: u64,
        len: usize,
    },
    Done {
        send: u64,
    },
    Withdraw {
        send: u64,
    },
    Unmatched {
        send: u64,
    },
    /// An amount of 0 answers `Starved` when the budget has nothing to give. A real grant follows.
    Grant {
        kind: CreditKind,
        amount: usize,
    },
    Starved {
        kind: CreditKind,
        amount: usize,
    },
    /// The sender's program will receive nothing more.
    Closing,
    Offload(Signal),
}

pub(crate) mod kind {
    pub const MESSAGE: u8 = 1;
    pub const ANNOUNCE: u8 = 2;
    pub const WRITE: u8 = 3;
    pub const READ: u8 = 4;
    pub const ATOMIC: u8 = 5;
    pub const SYNC: u8 = 6;
    pub const CUT: u8 = 7;
    pub const ACK: u8 = 8;
    pub const REPLY: u8 = 9;
    pub const DENY: u8 = 10;
    pub const ABANDON: u8 = 11;
    pub const PULL: u8 = 12;
    pub const BEGIN: u8 = 13;
    pub const DONE: u8 = 14;
    pub const WITHDRAW: u8 = 15;
    pub const GRANT: u8 = 16;
    pub const STARVED: u8 = 17;
    pub const CLOSING: u8 = 18;
    pub const BODY: u8 = 19;
    pub const UNMATCHED: u8 = 20;
    pub const OFFLOAD: u8 = 21;
    pub const PUT: u8 = 22;
    pub const SEGMENTS: u8 = 23;
    pub const LISTED: u8 = 24;
}

const HAS_TAG: u64 = 1 << 8;
const HAS_DATA: u64 = 1 << 9;
const CONFIRM: u64 = 1 << 10;
const DEFERRED: u64 = CONFIRM;
const FETCH: u64 = 1 << 11;
const DATATYPE_SHIFT: u32 = 12;
const OPERATOR_SHIFT: u32 = 16;
const LEN_SHIFT: u32 = 24;

impl Frame {
    /// The frame as it travels.
    #[inline(always)]
    pub fn encode(self) -> Header {
        let flag = |bit, set: bool| if set { bit } else { 0 };
        let word = |kind: u8, len: usize| u64::from(kind) | (len as u64) << LEN_SHIFT;
        let labelled = |first, Label { tag, data }, last| {
            let first = first | flag(HAS_TAG, tag.is_some()) | flag(HAS_DATA, data.is_some());
            [first, tag.unwrap_or(0), data.unwrap_or(0), last]
        };
        let aimed = |first, Remote { key, address }, data: Option<u64>| {
            [first | flag(HAS_DATA, data.is_some()), key, data.unwrap_or(0), address]
        };
        match self {
            Frame::Message { label, len, confirm } => {
                labelled(word(kind::MESSAGE, len) | flag(CONFIRM, confirm), label, 0)
            }
            Frame::Announce { label, len, send, deferred } => {
                labelled(word(kind::ANNOUNCE, len) | flag(DEFERRED, deferred), label, send)
            }
            Frame::Body { send, len } => [word(kind::BODY, len), send, 0, 0],
            Frame::Unmatched { send } => [word(kind::UNMATCHED, 0), send, 0, 0],
            Frame::Write { remote, len, data } => aimed(word(kind::WRITE, len), remote, data),
            Frame::Put { remote, len, data } => aimed(word(kind::PUT, len), remote, data),
            Frame::Read { remote, len } => aimed(word(kind::READ, len), remote, None),
            Frame::Atomic { remote, len, atomic, fetch, data } => {
                aimed(word(kind::ATOMIC, len) | encode_atomic(atomic) | flag(FETCH, fetch), remote, data)
            }
            Frame::Segments => [word(kind::SEGMENTS, 0), 0, 0, 0],
            Frame::Listed { verb, len, confirm } => {
                let (kind, bits, data) = match verb {
                    Verb::Write { data } => (kind::WRITE, 0, data),
                    Verb::Read => (kind::READ, 0, None),
                    Verb::Atomic { atomic, fetch, data } => {
                        (kind::ATOMIC, encode_atomic(atomic) | flag(FETCH, fetch), data)
                    }
                };
                let first = word(kind::LISTED, len) | bits | flag(CONFIRM, confirm);
                labelled(first, Label { tag: None, data }, kind.into())
            }
            Frame::Sync => [word(kind::SYNC, 0), 0, 0, 0],
            Frame::Closing => [word(kind::CLOSING, 0), 0, 0, 0],
            Frame::Offload(signal) => signal.encode(),
            Frame::Cut => [word(kind::CUT, 0), 0, 0, 0],
            Frame::Ack { count } => [word(kind::ACK, count), 0, 0, 0],
            Frame::Reply => [word(kind::REPLY, 0), 0, 0, 0],
            Frame::Deny { denial } => [word(kind::DENY, 0), denial as u64, 0, 0],
            Frame::Abandon { ordinal } => [word(kind::ABANDON, 0), ordinal, 0, 0],
            Frame::Pull { send, receive, len } => [word(kind::PULL, len), send, receive, 0],
            Frame::Begin { receive, len } => [word(kind::BEGIN, len), receive, 0, 0],
            Frame::Done { send } => [word(kind::DONE, 0), send, 0, 0],
            Frame::Withdraw { send } => [word(kind::WITHDRAW, 0), send, 0, 0],
            Frame::Grant { kind, amount } => [word(kind::GRANT, amount), kind as u64, 0, 0],
            Frame::Starved { kind, amount } => [word(kind::STARVED, amount), kind as u64, 0, 0],
        }
    }

    /// The same access, on the segments that were last sent.
    pub fn listed(self) -> Frame {
        let (verb, len) = match self {
            Frame::Write { len, data, .. } | Frame::Put { len, data, .. } => (Verb::Write { data }, len),
            Frame::Read { len, .. } => (Verb::Read, len),
            Frame::Atomic { len, atomic, fetch, data, .. } => (Verb::Atomic { atomic, fetch, data }, len),
            _ => unreachable!("only an access has segments"),
        };
        Frame::Listed { verb, len, confirm: !matches!(self, Frame::Put { .. }) }
    }

    #[inline(always)]
    fn len(header: &Header) -> usize {
        (header[0] >> LEN_SHIFT) as usize
    }

    /// The word for a message's tag. Our own frames have 0 there if there is none.
    #[inline(always)]
    pub(crate) fn tag(header: &Header) -> u64 {
        header[1]
    }

    /// The label of the commonest frame: a message of `len` bytes that wants no answer.
    #[inline(always)]
    pub(crate) fn decode_whole_message(header: &Header, len: usize) -> Option<Label> {
        let plain = u64::from(kind::MESSAGE) | (len as u64) << LEN_SHIFT;
        (header[0] & !(HAS_TAG | HAS_DATA) == plain).then(|| Frame::label(header))
    }

    #[inline(always)]
    fn label(&[first, tag, data, _]: &Header) -> Label {
        Label { tag: (first & HAS_TAG != 0).then_some(tag), data: (first & HAS_DATA != 0).then_some(data) }
    }

    /// Checks only that the header is of a known kind, with known numbers in it.
    #[inline(always)]
    pub fn decode(header @ &[first, a, b, c]: &Header) -> Result<Frame, Violation> {
        let has = |bit| first & bit != 0;
        let (len, label @ Label { data, .. }) = (Frame::len(header), Frame::label(header));
        let remote = Remote { key: a, address: c };
        Ok(match first as u8 {
            kind::MESSAGE => Frame::Message { label, len, confirm: has(CONFIRM) },
            kind::ANNOUNCE => Frame::Announce { label, len, send: c, deferred: has(DEFERRED) },
            kind::BODY => Frame::Body { send: a, len },
            kind::UNMATCHED => Frame::Unmatched { send: a },
            kind::WRITE => Frame::Write { remote, len, data },
            kind::PUT => Frame::Put { remote, len, data },
            kind::READ => Frame::Read { remote, len },
            kind::ATOMIC => {
                Frame::Atomic { remote, len, atomic: decode_atomic(first)?, fetch: has(FETCH), data }
            }
            kind::SEGMENTS => Frame::Segments,
            kind::LISTED => {
                let verb = match c as u8 {
                    kind::WRITE => Verb::Write { data },
                    kind::READ => Verb::Read,
                    kind::ATOMIC => Verb::Atomic { atomic: decode_atomic(first)?, fetch: has(FETCH), data },
                    _ => return Err(Violation("an access of an unknown kind")),
                };
                Frame::Listed { verb, len, confirm: has(CONFIRM) }
            }
            kind::SYNC => Frame::Sync,
            kind::CUT => Frame::Cut,
            kind::ACK => Frame::Ack { count: len },
            kind::REPLY => Frame::Reply,
            kind::DENY => Frame::Deny { denial: pick(Denial::ALL, a)? },
            kind::ABANDON => Frame::Abandon { ordinal: a },
            kind::PULL => Frame::Pull { send: a, receive: b, len },
            kind::BEGIN => Frame::Begin { receive: a, len },
            kind::DONE => Frame::Done { send: a },
            kind::WITHDRAW => Frame::Withdraw { send: a },
            kind::GRANT => Frame::Grant { kind: pick(&CreditKind::ALL, a)?, amount: len },
            kind::STARVED => Frame::Starved { kind: pick(&CreditKind::ALL, a)?, amount: len },
            kind::CLOSING => Frame::Closing,
            kind::OFFLOAD => Frame::Offload(Signal::decode(header)?),
            _ => return Err(Violation("a frame of an unknown kind")),
        })
    }
}

#[inline(always)]
fn encode_atomic(atomic: Atomic) -> u64 {
    (atomic.datatype() as u64) << DATATYPE_SHIFT | (atomic.operator() as u64) << OPERATOR_SHIFT
}

#[inline(always)]
fn decode_atomic(first: u64) -> Result<Atomic, Violation> {
    let datatype = pick(Datatype::ALL, first >> DATATYPE_SHIFT & 0xf)?;
    let operator = pick(Operator::ALL, first >> OPERATOR_SHIFT & 0xff)?;
    Atomic::new(operator, datatype).ok_or(Violation("an undefined atomic"))
}

fn pick<T: Copy>(values: &[T], number: u64) -> Result<T, Violation> {
    values.get(number as usize).copied().ok_or(Violation("an unknown number in a header"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::collections::chains::tests::seeded(4096))]

        #[test]
        fn whatever_decodes_survives_a_round_trip(kind in 0..26u64, first: u64, a in 0..8u64, b: u64, c: u64) {
            let c = if kind == kind::LISTED.into() { c % 8 } else { c };
            if let Ok(frame) = Frame::decode(&[first & !0xe000ff | kind, a, b, c]) {
                prop_assert_eq!(Frame::decode(&frame.encode()), Ok(frame));
            }
        }
    }
}
