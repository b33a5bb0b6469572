//! Requests and replies as messages.
//!
//! A call has a number, which is in the tag of its request, of its reply, and of the message that
//! cancels it. A request is a [`Header`] and then the arguments, and a reply is a `Result<R, Refusal>`. Long
//! arguments [follow](crate::reactor::arguments_tags) when the server asks.

use std::ops::Range;

use ripstop_engine::limits::FRAME_PAYLOAD_MAX;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Ending;

/// A request is one frame, so a server can hold many without a budget for their bytes.
pub(super) const REQUEST_MAX: usize = FRAME_PAYLOAD_MAX;

/// A client has at most this many calls at its server, and the server lets this many of them wait.
pub(super) const WINDOW: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Header<'a> {
    pub method: [u8; 8],
    /// What is left of the deadline, since hosts' clocks differ.
    pub milliseconds: u64,
    /// The bytes of bulk data that the call lends.
    pub lent: usize,
    #[serde(borrow)]
    pub extras: Option<Extras<'a>>,
}

/// What most calls do without, at the cost of one byte.
#[derive(Serialize, Deserialize)]
pub(super) struct Extras<'a> {
    pub metadata: &'a [u8],
    /// If the arguments did not fit: where they are in the message that will bring them.
    pub elsewhere: Option<Range<usize>>,
}

/// The message that cancels a call, which is shorter than any request. It says why, since the server's deadline is a
/// little later than the client's.
pub(super) fn cancellation(has_expired: bool) -> &'static [u8] {
    if has_expired { &[0] } else { &[] }
}

/// Why a message cancels its call, if it does.
#[inline]
pub(crate) fn parse_cancellation(message: &[u8]) -> Option<Ending> {
    match message {
        [] => Some(Ending::Cancelled),
        [_] => Some(Ending::Expired),
        _ => None,
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// The server's queue is full, and the client is to ask again.
    Busy,
    ShuttingDown,
    UnknownMethod,
    BadArguments,
    Panicked,
    BadReply,
    ByMiddleware(String),
}

impl Refusal {
    pub(super) fn encode(self) -> Vec<u8> {
        encode(&Err::<(), _>(self), Vec::new()).expect("an enum can be encoded")
    }
}

/// Of a reply that this server has encoded. An empty one has nobody to go to.
#[inline]
pub(super) fn ending_of(reply: &[u8]) -> Ending {
    match postcard::from_bytes::<Result<(), Refusal>>(reply) {
        Ok(Ok(())) => Ending::Answered,
        Ok(Err(Refusal::Panicked | Refusal::BadReply)) => Ending::Failed,
        _ if reply.is_empty() => Ending::Cancelled,
        _ => Ending::Refused,
    }
}

/// Appends to `bytes`.
pub(crate) fn encode(value: &impl Serialize, bytes: Vec<u8>) -> Option<Vec<u8>> {
    postcard::to_extend(value, bytes).ok()
}

/// Bytes that are left over mean that the two sides' types differ.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}
