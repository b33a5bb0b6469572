//! The greetings that open a path, the same on every transport, with no I/O.
//!
//! ```text
//! dialer                  acceptor
//!   Hello      ------->
//!              <-------   Challenge     only if keyed
//!   Proof      ------->                 only if keyed
//!              <-------   Welcome, or Refusal at any point
//! ```
//!
//! The dialer may send frames straight after its last greeting. The acceptor takes none before it has
//! sent `Welcome`, so after a `Refusal` they can be sent again on another path.
//!
//! A hello to a private endpoint is signed with the secret in that endpoint's name, and so is the welcome. That takes no
//! round trip. With a job key or encryption the handshake is *keyed*: its first two greetings are those of Noise, and
//! the rest are enciphered.
//!
//! A link's first hello gives it a secret. That is part of the key for each later path, so that neither end takes
//! another process for its peer, although hosts share addresses.

mod acceptor;
mod cipher;
mod dialer;
mod greeting;
pub(crate) mod inquiry;
mod key;
mod noise;
mod refusal;
mod terms;

pub use acceptor::{Acceptor, Admission, Session};
pub use cipher::{Cipher, Ciphers, Tag};
pub use dialer::Dialer;
pub(crate) use greeting::is_refusal;
pub use greeting::{Bytes, MAGIC, VERSIONS, addressee, is_foreign, length};
pub(crate) use key::Secret;
pub use key::{JobKey, Keys, fingerprint};
pub use refusal::Refusal;
pub use terms::{Identity, Introduction, NOTE_MAX, Terms};
pub(crate) use terms::{LinkName, Purpose};

/// What to do after a greeting.
pub enum Next<T> {
    /// Send this, and wait for another.
    Send(Bytes),
    /// The other side has proved all that it was asked to.
    Open(T),
}
