//! The secrets that a handshake proves.

use std::fmt;
use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use ripstop_engine::NameSecret;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

/// What one side brings to a handshake.
#[derive(Clone, Debug, Default)]
pub struct Keys {
    /// The secret in its own name.
    pub own: Option<NameSecret>,
    /// It lets in only those who show that they were given its name, or whom it was given the name of.
    pub is_private: bool,
    /// The secret in the name that it knows the other side by.
    pub theirs: Option<NameSecret>,
    /// What both must hold.
    pub job: Option<JobKey>,
    /// The path's records are to be enciphered.
    pub encrypts: bool,
}

/// A secret that all processes of a job hold. While it is being changed, a process may hold the old one too.
#[derive(Clone, PartialEq, Eq)]
pub struct JobKey(Vec<Key>);

/// One of those, or the secret of a name.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Key(Box<[u8]>);

/// What only the two ends of a link know, and whoever has overheard its first hello.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Secret(pub [u8; 16]);

pub(super) type Nonce = [u8; 32];

/// How many keys a greeting can name, and in how many bytes each. A mark only picks the key that is then proved.
const KEYS_MAX: usize = 2;
const MARK_LEN: usize = 8;
pub(super) type Marks = [u8; KEYS_MAX * MARK_LEN];

/// The purposes of signatures, beside the steps of greetings.
const MARK: u8 = 0;
const FINGERPRINT: u8 = 0xfe;
const PRESHARED: u8 = 0xff;

impl JobKey {
    /// A key of these bytes.
    pub fn new(secret: &[u8]) -> Self {
        JobKey(vec![Key(secret.into())])
    }

    /// Also takes peers that hold only `old`.
    pub fn with_old(self, old: JobKey) -> Self {
        JobKey([self, old].into_iter().flat_map(|key| key.0.into_iter().take(1)).collect())
    }

    pub(super) fn keys(&self) -> &[Key] {
        &self.0
    }

    /// The newest of ours that a greeting names.
    pub(super) fn named_by(&self, marks: &Marks, nonce: &Nonce) -> Option<&Key> {
        self.0.iter().find(|key| key.is_named_by(marks, nonce))
    }
}

/// Names keys to those who hold them. The nonce keeps anybody else from telling that two hellos have one key.
pub(super) fn marks(keys: &[Key], nonce: &Nonce) -> Marks {
    let mut marks = Marks::default();
    for (mark, key) in marks.chunks_mut(MARK_LEN).zip(keys) {
        mark.copy_from_slice(&key.signer(MARK).chain_update(nonce).finalize().into_bytes()[..MARK_LEN]);
    }
    marks
}

impl From<NameSecret> for Key {
    fn from(secret: NameSecret) -> Self {
        Key(secret.0.into())
    }
}

impl Key {
    /// Each use has a `purpose` of its own, so that no signature serves another.
    pub(super) fn signer(&self, purpose: u8) -> Hmac<Sha256> {
        Hmac::<Sha256>::new_from_slice(&self.0)
            .expect("HMAC takes a key of any length")
            .chain_update([purpose])
    }

    pub(super) fn is_named_by(&self, marks: &Marks, nonce: &Nonce) -> bool {
        let marker = self.signer(MARK).chain_update(nonce);
        marks.chunks(MARK_LEN).any(|mark| marker.clone().verify_truncated_left(mark).is_ok())
    }
}

/// What Noise is keyed with. There is none if neither part is there, since anybody could then work it out.
pub(super) fn preshared(job: Option<&Key>, name: Option<NameSecret>) -> Option<[u8; 32]> {
    let signer = job.cloned().unwrap_or_default().signer(PRESHARED);
    let key = name.iter().fold(signer, |signer, name| signer.chain_update(name.0)).finalize().into_bytes();
    (job.is_some() || name.is_some()).then(|| key.into())
}

/// Stands for an endpoint. Only those whom it would let in can work it out, and it gives away neither secret.
pub fn fingerprint(address: SocketAddr, name: Option<NameSecret>, job: Option<&JobKey>) -> u64 {
    let signer = job.map(|job| job.0[0].clone()).unwrap_or_default().signer(FINGERPRINT);
    let signer =
        signer.chain_update(name.map(|name| name.0).unwrap_or_default()).chain_update(address.to_string());
    u64::from_le_bytes(*signer.finalize().into_bytes().first_chunk().expect("a signature has 32 bytes"))
}

impl Secret {
    /// The keys for a link's later paths. The secret has crossed the wire, so it replaces none that the first path took.
    pub(crate) fn keys(self, name: Option<NameSecret>, job: Option<&JobKey>, encrypts: bool) -> Keys {
        let name = name.map(|name| name.0).unwrap_or_default();
        let joined = |key: &Key| Key([&self.0[..], &name, &key.0].concat().into());
        let keys =
            job.map_or_else(|| vec![joined(&Key::default())], |job| job.0.iter().map(joined).collect());
        Keys { job: Some(JobKey(keys)), encrypts, ..Keys::default() }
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
