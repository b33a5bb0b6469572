//! The layout of a packet: a heading, and then records as on any other transport.

use ripstop_memory::{Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Token;
use crate::record::{HEADER_END, Kind, LINE, Prefix};
use crate::{Closed, Header};

pub const HEADING_LEN: usize = size_of::<Heading>();

/// The number of a packet that only shows that the carrier works.
pub const PROBE: u64 = u64::MAX;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Heading {
    /// The receiver's.
    pub token: Token,
    pub number: u64,
    /// How many packets the sender has taken, and how many more it has room for.
    pub taken: u64,
    pub window: u32,
    /// With the heading.
    pub len: u32,
}

#[inline(always)]
fn read<T: FromBytes + IntoBytes>(bytes: Span<'_>) -> Option<T> {
    let mut value = T::new_zeroed();
    (bytes.len() >= size_of::<T>()).then(|| SpanMut::from(value.as_mut_bytes()).copy_from(bytes))?;
    Some(value)
}

impl Heading {
    #[inline(always)]
    pub fn of(packet: Span<'_>) -> Option<Heading> {
        read(packet)
    }
}

/// For a carrier that cannot tell who sent a packet.
pub fn token_of(packet: Span<'_>) -> Option<Token> {
    Heading::of(packet).map(|heading| heading.token)
}

#[inline(always)]
pub fn write_record(place: SpanMut<'_>, prefix: Prefix, header: &Header, payload: Span<'_>) {
    assert!(place.len() >= LINE);
    let head = prefix.head(header);
    // In two, since a longer copy would be a call.
    let (first, rest) = head.split_at(size_of::<u64>());
    place.copy_from(first.into());
    place.skip(first.len()).copy_from(rest.into());
    place.skip(prefix.payload_offset()).copy_from(payload);
}

/// The frame, if these records are just one of one line.
#[inline(always)]
pub fn only_short_frame(records: Span<'_>) -> Option<(Header, Span<'_>)> {
    let word = read::<u64>(records).filter(|_| records.len() == LINE)?;
    let len = Prefix::short_frame_len(u64::from_le(word), 0)?;
    let header: Header = read(records.skip(size_of::<u64>()))?;
    Some((header.map(u64::from_le), records.skip(HEADER_END).take(len)))
}

/// Splits off the first record.
pub fn read_record<'a>(records: &mut Span<'a>) -> Result<(Prefix, Header, Span<'a>), Closed> {
    const MALFORMED: Closed = Closed::Broken("a malformed record");
    let (prefix, header) = Prefix::from_head(read(*records).ok_or(MALFORMED)?)?;
    if prefix.pooled || prefix.size() > records.len() || matches!(prefix.kind, Kind::Wrap | Kind::Goodbye) {
        return Err(MALFORMED);
    }
    let payload = records.skip(prefix.payload_offset()).take(prefix.len);
    *records = records.skip(prefix.size());
    Ok((prefix, header, payload))
}
