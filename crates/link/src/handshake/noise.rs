//! The key exchange of a keyed handshake, which is `snow`'s.

use snow::params::{CipherChoice, DHChoice, HashChoice};
use snow::resolvers::{CryptoResolver, DefaultResolver, RingResolver};
use snow::{Builder, HandshakeState, types};

use super::cipher::{Cipher, Ciphers, Tag};
use super::greeting::{Evidence, Greeting};
use super::key::Nonce;

/// The shared key comes in with the second message, since the acceptor chooses which of several it is.
const PROTOCOL: &str = "Noise_NNpsk2_25519_AESGCM_SHA256";
const PRESHARED_AT: usize = 2;

/// The primitives, with the random bytes of one ephemeral key. Those come from the driver, so a simulation replays.
struct Primitives(Option<[u8; 32]>);

impl types::Random for Primitives {
    fn try_fill_bytes(&mut self, place: &mut [u8]) -> Result<(), snow::Error> {
        let random = self.0.take().filter(|random| random.len() == place.len()).ok_or(snow::Error::Rng)?;
        place.copy_from_slice(&random);
        Ok(())
    }
}

impl CryptoResolver for Primitives {
    fn resolve_rng(&self) -> Option<Box<dyn types::Random>> {
        Some(Box::new(Primitives(self.0)))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn types::Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn types::Hash>> {
        RingResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn types::Cipher>> {
        RingResolver.resolve_cipher(choice)
    }
}

/// One side of it. It fails unless both sides have seen the same hello.
pub(super) struct Exchange(Box<HandshakeState>);

impl Exchange {
    pub(super) fn new(hello: &Greeting, is_dialer: bool, random: [u8; 32]) -> Self {
        let (protocol, prologue) = (PROTOCOL.parse().expect("it names a protocol"), hello.prologue());
        let builder =
            Builder::with_resolver(protocol, Box::new(Primitives(Some(random)))).prologue(&prologue);
        let state =
            builder.and_then(if is_dialer { Builder::build_initiator } else { Builder::build_responder });
        Exchange(Box::new(state.expect("the primitives are there")))
    }

    pub(super) fn set_key(&mut self, preshared: [u8; 32]) {
        self.0.set_psk(PRESHARED_AT, &preshared).expect("the key has the right length");
    }

    /// Puts our message in a greeting.
    pub(super) fn write(&mut self, evidence: &mut Evidence) -> Option<()> {
        let mut message = [0; size_of::<Nonce>() + size_of::<Tag>()];
        self.0.write_message(&[], &mut message).ok()?;
        (evidence.nonce, evidence.tag) = (*message.first_chunk()?, *message.last_chunk()?);
        Some(())
    }

    pub(super) fn read(&mut self, evidence: &Evidence) -> Option<()> {
        self.0.read_message(&[&evidence.nonce[..], &evidence.tag].concat(), &mut []).ok().map(drop)
    }

    /// After both messages. `snow`'s own transport would copy every record, where a [`Cipher`] works in place.
    pub(super) fn ciphers(&mut self) -> Ciphers {
        assert!(self.0.is_handshake_finished());
        let (dialers, acceptors) = self.0.dangerously_get_raw_split();
        let keys = if self.0.is_initiator() { [dialers, acceptors] } else { [acceptors, dialers] };
        let [outbound, inbound] = keys.map(Cipher::new);
        Ciphers { outbound, inbound }
    }
}

#[cfg(test)]
mod tests {
    use super::super::cipher::MESSAGES_PER_KEY;
    use super::super::greeting::HELLO;
    use super::super::{Identity, Terms};
    use super::*;

    #[test]
    fn what_a_cipher_seals_is_a_transport_message_of_noise_before_and_after_it_changes_its_key() {
        let me = Identity { address: ([127, 0, 0, 1], 1).into(), context: 0, incarnation: 1 };
        let hello = Greeting::new(HELLO, me, &Terms::default());
        let [mut dialer, mut acceptor] = [1, 2].map(|side| Exchange::new(&hello, side == 1, [side; 32]));
        let mut evidence = hello.head.evidence;
        [&mut dialer, &mut acceptor].into_iter().for_each(|side| side.set_key([3; 32]));
        dialer.write(&mut evidence).and_then(|()| acceptor.read(&evidence)).unwrap();
        acceptor.write(&mut evidence).and_then(|()| dialer.read(&evidence)).unwrap();

        let (mut ours, mut theirs) =
            (dialer.ciphers().outbound, acceptor.0.into_stateless_transport_mode().unwrap());
        for number in 0..=MESSAGES_PER_KEY {
            let (mut text, mut read) = (*b"a record", [0; 8]);
            let tag = ours.seal(&[], &mut text);
            if number == MESSAGES_PER_KEY {
                theirs.rekey_incoming();
            }
            if number < 2 || number + 1 >= MESSAGES_PER_KEY {
                theirs.read_message(number, &[&text[..], &tag].concat(), &mut read).unwrap();
                assert_eq!(&read, b"a record");
            }
        }
    }
}
