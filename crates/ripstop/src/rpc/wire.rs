//! Requests and replies as messages.
//!
//! A call has a number, which is in the tag of its request, of its reply, and of the empty message that
//! cancels it. A request is a [`Header`] and then the arguments, and a reply is a `Result<R, Refusal>`.

use std::ops::Range;

use ripstop_engine::limits::FRAME_PAYLOAD_MAX;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A request is one frame, so a server can hold many without a budget for their bytes.
pub(super) const REQUEST_MAX: usize = FRAME_PAYLOAD_MAX;

/// A client has at most this many calls at its server, and the server lets this many of them wait.
pub(super) const WINDOW: usize = 1024;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub method: [u8; 8],
    /// What is left of the deadline, since hosts' clocks differ.
    pub milliseconds: u64,
    /// The bytes of bulk data that the call lends.
    pub lent: usize,
    /// The key of the client's region that holds the arguments, and where, if they did not fit.
    pub elsewhere: Option<(u64, Range<usize>)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// The server's queue is full, and the client is to ask again.
    Busy,
    ShuttingDown,
    UnknownMethod,
    BadArguments,
    Panicked,
    BadReply,
}

impl Refusal {
    pub(super) fn encode(self) -> Vec<u8> {
        encode(&Err::<(), _>(self), Vec::new()).expect("an enum can be encoded")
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
