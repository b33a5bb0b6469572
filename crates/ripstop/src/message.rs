//! Messages, and the tags that choose among them.

use crate::{Address, Error, Result};

/// The highest tag. The bit above it belongs to jobs, RPC and groups, which so share an endpoint with the
/// program's own messages.
pub const TAG_MAX: u64 = u64::MAX >> 1;

/// The tags that a receive takes. A plain `u64` converts to it, and takes that tag alone.
///
/// ```
/// # use ripstop::Tags;
/// let channel_seven = Tags::masked(7 << 32, 0xffff << 32);
/// assert!(channel_seven.contains(7 << 32 | 123) && !channel_seven.contains(8 << 32));
/// assert!(Tags::ANY.contains(42));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags {
    pub(crate) tag: u64,
    pub(crate) ignore: u64,
}

impl Tags {
    /// Every tag.
    pub const ANY: Tags = Tags::masked(0, 0);

    /// The tags that agree with `tag` in the bits that are set in `mask`.
    pub const fn masked(tag: u64, mask: u64) -> Tags {
        Tags { tag: tag & mask, ignore: !mask & TAG_MAX }
    }

    /// Whether a receive for these would take a message with this tag.
    pub const fn contains(self, tag: u64) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
    }
}

impl From<u64> for Tags {
    #[inline]
    fn from(tag: u64) -> Tags {
        Tags { tag, ignore: 0 }
    }
}

#[inline]
pub(crate) fn check_tag(tag: u64) -> Result<()> {
    if tag <= TAG_MAX { Ok(()) } else { Err(Error::Invalid("a tag must be at most TAG_MAX: it has 63 bits")) }
}

/// A message that has been received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message<B = Vec<u8>> {
    /// Who sent it.
    pub source: Address,
    /// Its tag.
    pub tag: u64,
    /// Its bytes.
    pub body: B,
}

/// The crate's own protocols. Each has 60 bits of tag to itself.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Job,
    Request,
    Reply,
    Group,
}

impl Channel {
    const OWN_BITS: u64 = u64::MAX >> 4;

    pub(crate) const fn tag(self, number: u64) -> u64 {
        !TAG_MAX | (self as u64) << 60 | number & Channel::OWN_BITS
    }

    pub(crate) const fn has(self, tag: u64) -> bool {
        tag & !Channel::OWN_BITS == self.tag(0)
    }

    pub(crate) const fn all(self) -> Tags {
        Tags { tag: self.tag(0), ignore: Channel::OWN_BITS }
    }
}

/// FNV-1a, which names a method or a group on the wire, and so must never change.
pub(crate) const fn name_hash(name: &str) -> u64 {
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325, 0);
    while index < name.len() {
        hash = (hash ^ name.as_bytes()[index] as u64).wrapping_mul(0x100_0000_01b3);
        index += 1;
    }
    hash
}
