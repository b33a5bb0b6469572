//! The control frames of offloading, and their encoding.

use super::Contact;
use super::keys::RemoteKey;
use crate::engine::Violation;
use crate::wire::{Header, kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Open(Contact),
    /// With a `salt`, the target's keys may embed its adapter's.
    Opened {
        contact: Option<Contact>,
        salt: Option<u32>,
    },
    /// With `is_long`, a region is registered only if it has been asked for before.
    AskKey {
        key: u64,
        is_long: bool,
    },
    Key {
        key: u64,
        remote: RemoteKey,
    },
    /// With `is_final`, the answer holds until it is retracted.
    NoKey {
        key: u64,
        is_final: bool,
    },
    /// The region has been closed.
    Retract {
        key: u64,
    },
    Recall,
    Recalled {
        next_packet: Option<u32>,
    },
}

impl Signal {
    /// The first word has the frame's kind (8 bits), the signal's (8), a flag (1) and, in its upper half, a number.
    #[cold]
    pub(crate) fn encode(self) -> Header {
        let (which, flag, number, [a, b, c]) = match self {
            Signal::Open(contact) => (0, false, 0, contact),
            Signal::Opened { contact, salt } => {
                (1, salt.is_some(), salt.unwrap_or(0), contact.unwrap_or_default())
            }
            Signal::AskKey { key, is_long } => (2, is_long, 0, [key, 0, 0]),
            Signal::Key { key, remote } => (3, remote.only_long, remote.number, [key, remote.shift, 0]),
            Signal::NoKey { key, is_final } => (4, is_final, 0, [key, 0, 0]),
            Signal::Retract { key } => (5, false, 0, [key, 0, 0]),
            Signal::Recall => (6, false, 0, [0; 3]),
            Signal::Recalled { next_packet } => (7, next_packet.is_some(), next_packet.unwrap_or(0), [0; 3]),
        };
        [u64::from(kind::OFFLOAD) | which << 8 | u64::from(flag) << 16 | u64::from(number) << 32, a, b, c]
    }

    #[cold]
    pub(crate) fn decode(&[first, a, b, c]: &Header) -> Result<Self, Violation> {
        let (flag, number, contact) = (first & 1 << 16 != 0, (first >> 32) as u32, [a, b, c]);
        Ok(match (first >> 8) as u8 {
            0 => Signal::Open(contact),
            1 => Signal::Opened {
                contact: (contact != [0; 3]).then_some(contact),
                salt: flag.then_some(number),
            },
            2 => Signal::AskKey { key: a, is_long: flag },
            3 => Signal::Key { key: a, remote: RemoteKey { number, shift: b, only_long: flag } },
            4 => Signal::NoKey { key: a, is_final: flag },
            5 => Signal::Retract { key: a },
            6 => Signal::Recall,
            7 => Signal::Recalled { next_packet: flag.then_some(number) },
            _ => return Err(Violation("a frame of an unknown kind")),
        })
    }
}
