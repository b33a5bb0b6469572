//! The frames that the two ends of a numbered link exchange for themselves. They have no numbers.

use ripstop_engine::Header;

use crate::driver::Closed;

/// The first byte of their headers, which none of the engine's frames has.
const MARK: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Control {
    /// All before this number has arrived.
    Ack { received: u64 },
    /// The same, but what follows may have been lost with a path. The last to be dropped was `path`.
    Resend { received: u64, path: u64 },
    /// The next record on this path has this number.
    Seek { number: u64 },
    /// It stands for bytes of a lane whose memory has been given back, or cannot be read. Sent again in place of
    /// a chunk, it overtakes the engine's news that it is `closing`.
    Void { lane: u8, len: u64, unreadable: bool, closing: bool },
    /// Before a goodbye: all before this number must have arrived, by one path or another.
    Final { owed: u64 },
}

impl Control {
    #[inline]
    pub(crate) fn is_marked(header: &Header) -> bool {
        header[0] as u8 == MARK
    }

    #[inline]
    pub(crate) fn encode(self) -> Header {
        let (kind, first, second) = match self {
            Control::Ack { received } => (0, received, 0),
            Control::Resend { received, path } => (1, received, path),
            Control::Seek { number } => (2, number, 0),
            Control::Void { lane, len, unreadable, closing } => {
                (3, len, u64::from(closing) << 9 | u64::from(unreadable) << 8 | u64::from(lane))
            }
            Control::Final { owed } => (4, owed, 0),
        };
        [kind << 8 | u64::from(MARK), first, second, 0]
    }

    pub(crate) fn decode(&[kind, first, second, _]: &Header) -> Result<Self, Closed> {
        Ok(match kind >> 8 {
            0 => Control::Ack { received: first },
            1 => Control::Resend { received: first, path: second },
            2 => Control::Seek { number: first },
            3 => Control::Void {
                lane: second as u8,
                len: first,
                unreadable: second & 1 << 8 != 0,
                closing: second & 1 << 9 != 0,
            },
            4 => Control::Final { owed: first },
            _ => return Err(Closed::Broken("a frame of an unknown kind")),
        })
    }
}
