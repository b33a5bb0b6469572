//! The transport messages of Noise, enciphered in place.

use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

/// A key is changed after this many messages, which is at most 16 GiB and well within what AES-GCM allows.
pub(super) const MESSAGES_PER_KEY: u64 = 1 << 18;

/// What shows a message to be unaltered.
pub type Tag = [u8; 16];

/// Both directions of a path.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Ciphers {
    pub outbound: Cipher,
    pub inbound: Cipher,
}

/// One direction. Its messages are numbered, so one that is repeated, left out or moved does not open.
#[derive(Clone)]
pub struct Cipher {
    key: Box<LessSafeKey>,
    number: u64,
}

fn expand(key: [u8; 32]) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key).expect("the key has the right length"))
}

fn nonce(number: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(bytes)
}

impl Cipher {
    pub(super) fn new(key: [u8; 32]) -> Self {
        Cipher { key: Box::new(expand(key)), number: 0 }
    }

    /// Enciphers the next message, without allocating. The tag also covers `context`, which travels as it is.
    pub fn seal(&mut self, context: &[u8], message: &mut [u8]) -> Tag {
        let tag = self.seal_as(self.number, context, message);
        self.advance();
        tag
    }

    /// Deciphers the next message. If that fails, `message` holds nothing of use and the cipher has not moved on.
    #[must_use]
    pub fn open(&mut self, context: &[u8], message: &mut [u8], tag: Tag) -> bool {
        let (nonce, context) = (nonce(self.number), Aad::from(context));
        let is_sound = self.key.open_in_place_separate_tag(nonce, context, tag.into(), message, 0..).is_ok();
        if is_sound {
            self.advance();
        }
        is_sound
    }

    fn seal_as(&self, number: u64, context: &[u8], message: &mut [u8]) -> Tag {
        let tag = self.key.seal_in_place_separate_tag(nonce(number), Aad::from(context), message);
        *tag.expect("a message is short").as_ref().first_chunk().expect("a tag has 16 bytes")
    }

    pub(super) fn advance(&mut self) {
        self.number += 1;
        if self.number.is_multiple_of(MESSAGES_PER_KEY) {
            // This is Noise's `Rekey`.
            let mut key = [0; 32];
            self.seal_as(u64::MAX, &[], &mut key);
            *self.key = expand(key);
        }
    }
}
