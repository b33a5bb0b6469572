//! The unit of the ring, the TCP stream and packets: a whole number of 64-byte lines.
//!
//! The first line holds a prefix word, a frame's header, and a payload of up to 24 bytes. A longer
//! payload, and any chunk, starts on the second line.

use ripstop_engine::limits::LONG_FRAME_MAX;

use crate::{Closed, Header};

/// The longest payload of a frame that every path takes.
pub const PAYLOAD_MAX: usize = 4096;

pub(crate) const LINE: usize = 64;
pub(crate) const HEADER_END: usize = 40;
/// The longest payload that fits a record's first line.
pub const SHORT_PAYLOAD_MAX: usize = LINE - HEADER_END;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Frame,
    Chunk,
    /// On a ring: the rest of this lap is empty.
    Wrap,
    /// On TCP: the link is being closed on purpose.
    Goodbye,
    /// In a packet: a word from one end of the link to the other, in place of a frame's header.
    Note,
    /// On a ring: a chunk, after which more of its stream is on offer in the sender's own memory.
    Offer,
}

/// A record's first word: `stamp`, `kind` (7 bits) and `pooled` (1), `lane`, `lead`, and `len` (32).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefix {
    pub kind: Kind,
    pub len: usize,
    pub lane: u8,
    /// On a ring: the payload is in the sender's pool.
    pub pooled: bool,
    /// On TCP: padding before a chunk's bytes.
    pub lead: u8,
}

/// The prefix and the header with which a record starts.
#[inline(always)]
pub(crate) fn head_words(head: [u8; HEADER_END]) -> [u64; HEADER_END / 8] {
    let words: [u64; HEADER_END / 8] = zerocopy::transmute!(head);
    words.map(u64::from_le)
}

impl Prefix {
    #[inline]
    pub(crate) fn new(kind: Kind, len: usize) -> Self {
        Prefix { kind, len, lane: 0, pooled: false, lead: 0 }
    }

    /// The lowest byte is left for the ring's stamp.
    #[inline]
    pub(crate) fn encode(self) -> u64 {
        (self.kind as u64) << 8
            | u64::from(self.pooled) << 15
            | u64::from(self.lane) << 16
            | u64::from(self.lead) << 24
            | (self.len as u64) << 32
    }

    #[inline]
    pub(crate) fn decode(word: u64) -> Result<Self, Closed> {
        let len = (word >> 32) as usize;
        let kind = match word >> 8 & 0x7f {
            0 if len <= LONG_FRAME_MAX => Kind::Frame,
            1 => Kind::Chunk,
            2 => Kind::Wrap,
            3 => Kind::Goodbye,
            4 => Kind::Note,
            5 => Kind::Offer,
            _ => return Err(Closed::Broken("a malformed record")),
        };
        Ok(Prefix {
            kind,
            len,
            pooled: word & 1 << 15 != 0,
            lane: (word >> 16) as u8,
            lead: (word >> 24) as u8,
        })
    }

    /// The bytes with which a record starts. A ring has them as atomic words instead.
    #[inline]
    pub(crate) fn head(self, &[a, b, c, d]: &Header) -> [u8; HEADER_END] {
        zerocopy::transmute!([self.encode(), a, b, c, d].map(u64::to_le))
    }

    #[inline]
    pub(crate) fn from_head(head: [u8; HEADER_END]) -> Result<(Self, Header), Closed> {
        let [word, header @ ..] = head_words(head);
        Ok((Prefix::decode(word)?, header))
    }

    /// The length of the payload, if the record is a frame that holds it and has this stamp.
    #[inline(always)]
    pub(crate) fn plain_frame_len(word: u64, stamp: u8) -> Option<usize> {
        (word as u32 == (Kind::Frame as u32) << 8 | u32::from(stamp)).then_some((word >> 32) as usize)
    }

    /// The same, for a frame of one line.
    #[inline(always)]
    pub(crate) fn short_frame_len(word: u64, stamp: u8) -> Option<usize> {
        Prefix::plain_frame_len(word, stamp).filter(|&len| len <= SHORT_PAYLOAD_MAX)
    }

    /// Where the payload starts, from the start of the record.
    #[inline]
    pub(crate) fn payload_offset(self) -> usize {
        if self.kind == Kind::Frame && self.len <= SHORT_PAYLOAD_MAX {
            HEADER_END
        } else {
            LINE + usize::from(self.lead)
        }
    }

    #[inline]
    pub(crate) fn size(self) -> usize {
        if self.pooled || self.payload_offset() == HEADER_END {
            LINE
        } else {
            (self.payload_offset() + self.len).next_multiple_of(LINE)
        }
    }
}
