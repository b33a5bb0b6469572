//! The secrets that a handshake proves.

use std::fmt;

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

/// A secret that all processes of a job hold. While it is being changed, a process may hold the old one too.
#[derive(Clone, PartialEq, Eq)]
pub struct JobKey(Vec<Key>);

/// One of those.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Key(Box<[u8]>);

/// What only the two ends of a link know.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 16]);

/// How many keys a hello can name, and in how many bytes each.
const KEYS_MAX: usize = 2;
const MARK_LEN: usize = 16;
type Marks = [u8; KEYS_MAX * MARK_LEN];

impl JobKey {
    /// A key of these bytes.
    pub fn new(secret: &[u8]) -> Self {
        JobKey(vec![Key(secret.into())])
    }

    /// Also takes peers that hold only `old`.
    pub fn with_old(self, old: JobKey) -> Self {
        JobKey([self, old].into_iter().flat_map(|key| key.0.into_iter().take(1)).collect())
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.iter()
    }

    /// Names the keys to those who hold them. The nonce keeps anybody else from telling that two hellos have one key.
    pub(crate) fn marks(&self, nonce: &[u8; 32]) -> Marks {
        let mut marks = Marks::default();
        for (mark, key) in marks.chunks_mut(MARK_LEN).zip(self.keys()) {
            mark.copy_from_slice(&key.marker(nonce).finalize().into_bytes()[..MARK_LEN]);
        }
        marks
    }

    /// The newest of ours that a hello names.
    pub(crate) fn shared_with(&self, marks: &Marks, nonce: &[u8; 32]) -> Option<&Key> {
        self.keys().find(|key| {
            marks.chunks(MARK_LEN).any(|mark| key.marker(nonce).verify_truncated_left(mark).is_ok())
        })
    }
}

impl Key {
    /// Each use has a `purpose` of its own, so that no signature serves another.
    pub(crate) fn signer(&self, purpose: u8) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0)
            .expect("HMAC takes a key of any length")
            .chain_update([purpose])
    }

    fn marker(&self, nonce: &[u8; 32]) -> Hmac<Sha256> {
        self.signer(0).chain_update(nonce)
    }
}

impl Secret {
    /// The key for a link's later paths. The secret has crossed the wire, so it does not replace a job key.
    pub(crate) fn key(self, job: Option<&JobKey>) -> JobKey {
        let joined = |key: &Key| Key([&self.0[..], &key.0].concat().into());
        job.map_or_else(|| JobKey::new(&self.0), |job| JobKey(job.keys().map(joined).collect()))
    }
}

impl fmt::Debug for JobKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JobKey(..)")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("Secret(..)")
    }
}
