//! The layout of a packet: a heading, and then records as on any other transport.

use ripstop_memory::{Span, SpanMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Token;
use crate::record::{Kind, Prefix};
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

fn read<T: FromBytes + IntoBytes>(bytes: Span<'_>) -> Option<T> {
    let mut value = T::new_zeroed();
    (SpanMut::from(value.as_mut_bytes()).copy_from(bytes) == size_of::<T>()).then_some(value)
}

impl Heading {
    pub fn of(packet: Span<'_>) -> Option<Heading> {
        read(packet)
    }
}

/// For a carrier that cannot tell who sent a packet.
pub fn token_of(packet: Span<'_>) -> Option<Token> {
    Heading::of(packet).map(|heading| heading.token)
}

pub fn write_record(place: SpanMut<'_>, prefix: Prefix, header: &Header, payload: Span<'_>) {
    place.copy_from(prefix.head(header).as_slice().into());
    place.skip(prefix.payload_offset()).copy_from(payload);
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
