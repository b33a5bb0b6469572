//! Keys and values that travel beside a call's arguments.

use std::fmt;
use std::sync::Arc;

use super::Error;
use super::wire::encode;

/// The most bytes of [`Metadata`] on a call. Each key and each value counts a byte more than its length, or
/// two from 128 bytes on.
pub const METADATA_MAX: usize = 2048;

/// Text keys and values that a client has [attached](super::Client::with_metadata) to a call, such as a trace
/// context or a token. Keys are compared exactly. Clones are cheap.
#[derive(Clone, Default)]
pub struct Metadata(
    /// The pairs as they travel, so that what a client sends costs a server no more than its length.
    Option<Arc<[u8]>>,
);

impl Metadata {
    /// The value of a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(other, value)| (other == key).then_some(value))
    }

    /// Every key and its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut rest = self.as_bytes();
        std::iter::from_fn(move || take_pair(&mut rest))
    }

    /// Whether it has no keys.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// A copy with more pairs. A later value replaces an earlier one of the same key.
    pub(crate) fn with(
        &self,
        pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    ) -> Metadata {
        let added: Vec<_> = pairs.into_iter().collect();
        let added = added.iter().map(|(key, value)| (key.as_ref(), value.as_ref()));
        let all: std::collections::BTreeMap<_, _> = self.iter().chain(added).collect();
        let bytes =
            all.iter().fold(Vec::new(), |bytes, pair| encode(&pair, bytes).expect("text can be encoded"));
        Metadata((!bytes.is_empty()).then(|| bytes.into()))
    }

    /// Before it is sent.
    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        let len = self.as_bytes().len();
        if len <= METADATA_MAX { Ok(()) } else { Err(Error::MetadataTooLarge(len)) }
    }

    #[inline]
    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }

    /// Checks what a client has sent. Keys must rise, since with one twice the value that a middleware checks need not be the
    /// one that a handler passes on.
    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Metadata> {
        let mut rest = bytes;
        let keys = std::iter::from_fn(|| Some(take_pair(&mut rest)?.0));
        (keys.is_sorted_by(|earlier, later| earlier < later)
            && rest.is_empty()
            && bytes.len() <= METADATA_MAX)
            .then(|| Metadata((!bytes.is_empty()).then(|| bytes.into())))
    }
}

fn take_pair<'a>(bytes: &mut &'a [u8]) -> Option<(&'a str, &'a str)> {
    let (pair, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(pair)
}

/// Values are left out, since they may be secrets.
impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(key, _)| key)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_takes_only_whole_pairs_of_text_within_the_limit() {
        let of_len = |len: usize| Metadata::default().with([("k", "v".repeat(len - 4))]);
        assert_eq!(Metadata::from_bytes(b"\x01k\x01v").unwrap().get("k"), Some("v"));
        assert!(Metadata::from_bytes(of_len(METADATA_MAX).as_bytes()).is_some());
        for bytes in [b"\x01k", &b"\x01k\x02v"[..], b"\x01k\x01\xff", of_len(METADATA_MAX + 1).as_bytes()] {
            assert!(Metadata::from_bytes(bytes).is_none());
        }
    }

    #[test]
    fn a_key_cannot_have_two_values() {
        assert!(
            Metadata::from_bytes(Metadata::default().with([("b", ""), ("", ""), ("a", "")]).as_bytes())
                .is_some()
        );
        for bytes in [&b"\x01k\x01v\x01k\x01w"[..], b"\x01k\x01v\x01j\x00\x01k\x01w"] {
            assert!(Metadata::from_bytes(bytes).is_none());
        }
    }
}
