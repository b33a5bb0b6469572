//! The side that was dialled.

use ripstop_engine::NameSecret;

use super::Next;
use super::cipher::Ciphers;
use super::greeting::{Bytes, CHALLENGE, ENCRYPTS, Greeting, HAS_KEY, HELLO, INSISTS, NAMED, PROOF, WELCOME};
use super::key::{Key, Keys, Nonce, marks, preshared};
use super::noise::Exchange;
use super::refusal::Refusal;
use super::terms::{Identity, Introduction, Terms};

/// Its handshake, up to the welcome.
#[derive(Default)]
pub struct Acceptor {
    /// While the proof is awaited.
    challenged: Option<Box<Admission>>,
}

/// A dial that waits only for its welcome.
pub struct Admission {
    /// What the dialer has said.
    pub hello: Introduction,
    /// How it is answered.
    pub session: Session,
}

/// What a handshake has settled. The default is that of a dialer which had nothing to prove.
#[derive(Default)]
pub struct Session {
    /// The secret of our own name, if the dialer has shown that it knows it.
    name: Option<NameSecret>,
    signer: Signer,
    /// It dialled a private endpoint that we have replaced, and belongs by its own name, or its user and host.
    is_vouched_for: bool,
    encrypts: bool,
}

#[derive(Default)]
enum Signer {
    #[default]
    Nobody,
    /// With the hello's nonce.
    Name(NameSecret, Nonce),
    Keyed(Ciphers),
}

impl Acceptor {
    /// Takes the dialer's next greeting. `keys_for` says what a hello must prove, and `is_same_user` is as
    /// [`Driver::is_same_user`](crate::Driver::is_same_user).
    pub fn receive(
        &mut self,
        bytes: &[u8],
        me: Identity,
        random: [u8; 32],
        keys_for: impl FnOnce(&Introduction) -> Result<Keys, Refusal>,
        is_same_user: impl FnOnce() -> bool,
    ) -> Result<Next<Box<Admission>>, Refusal> {
        let greeting = Greeting::parse(bytes)?;
        match (greeting.step()?, self.challenged.take()) {
            (HELLO, None) => {
                let hello = greeting.introduction()?;
                let keys = keys_for(&hello)?;
                let mut admission =
                    Box::new(Admission { session: Session::new(&greeting, &keys, is_same_user)?, hello });
                if keys.job.is_none() && !keys.encrypts {
                    return Ok(Next::Open(admission));
                }
                let challenge =
                    admission.session.challenge(&greeting, &keys, me, random).ok_or(Refusal::Key)?;
                self.challenged = Some(admission);
                Ok(Next::Send(challenge))
            }
            (PROOF, Some(mut admission)) => {
                let Signer::Keyed(ciphers) = &mut admission.session.signer else {
                    unreachable!("it was challenged")
                };
                let proof = greeting.deciphered(&mut ciphers.inbound).ok_or(Refusal::Key)?;
                admission.hello.terms.note = proof.introduction()?.terms.note;
                Ok(Next::Open(admission))
            }
            _ => Err(Refusal::Stranger),
        }
    }
}

impl Session {
    fn new(hello: &Greeting, keys: &Keys, is_same_user: impl FnOnce() -> bool) -> Result<Self, Refusal> {
        let (nonce, marks) = (hello.head.evidence.nonce, &hello.head.evidence.marks);
        let name = keys.own.filter(|&own| hello.has(NAMED) && hello.is_signed(own, &nonce));
        // A public endpoint that has taken a private one's address shows that it belongs by the dialer's own name.
        let dialers =
            keys.theirs.filter(|&it| hello.has(INSISTS) && Key::from(it).is_named_by(marks, &nonce));
        // The name comes last, so that settings can be tried by somebody who lacks it.
        if keys.job.as_ref().map_or(hello.has(HAS_KEY), |job| job.named_by(marks, &nonce).is_none()) {
            Err(Refusal::Key)
        } else if hello.has(ENCRYPTS) != keys.encrypts {
            Err(Refusal::Encryption)
        } else if name.is_none()
            && (keys.is_private || (hello.has(INSISTS) && dialers.is_none() && !is_same_user()))
        {
            Err(Refusal::Name)
        } else {
            let signer = name.or(dialers).map_or(Signer::Nobody, |secret| Signer::Name(secret, nonce));
            Ok(Session { name, signer, is_vouched_for: hello.has(INSISTS), encrypts: keys.encrypts })
        }
    }

    fn challenge(&mut self, hello: &Greeting, keys: &Keys, me: Identity, random: [u8; 32]) -> Option<Bytes> {
        let theirs = &hello.head.evidence;
        let job = keys.job.as_ref().and_then(|job| job.named_by(&theirs.marks, &theirs.nonce));
        let (key, mut exchange) = (preshared(job, self.name)?, Exchange::new(hello, false, random));
        exchange.set_key(key);
        exchange.read(theirs)?;
        let mut challenge = Greeting::new(CHALLENGE, me, &Terms::default());
        challenge.flag(NAMED, self.name.is_some());
        let ours = &mut challenge.head.evidence;
        exchange.write(ours)?;
        ours.marks = marks(job.cloned().as_slice(), &ours.nonce);
        self.signer = Signer::Keyed(exchange.ciphers());
        Some(challenge.to_bytes())
    }

    /// The secret of our own name, if the dialer has shown that it knows it.
    pub fn proved_name(&self) -> Option<NameSecret> {
        self.name
    }

    /// Whether the dialer has shown anything that a stranger could not.
    pub(crate) fn is_proved(&self) -> bool {
        self.name.is_some() || self.is_vouched_for || matches!(self.signer, Signer::Keyed(_))
    }

    /// The hello's nonce, if repeating that hello would prove the same.
    pub(crate) fn repeatable(&self) -> Option<Nonce> {
        match self.signer {
            Signer::Name(_, nonce) if self.name.is_some() => Some(nonce),
            _ => None,
        }
    }

    /// The last greeting. Only one that this or [`Session::rejection`] makes may be sent, since all have one number.
    pub fn welcome(&self, me: Identity, terms: &Terms) -> Bytes {
        self.finish(Greeting::new(WELCOME, me, terms))
    }

    /// The last greeting, if a passive endpoint's program says no.
    pub fn rejection(&self, me: Identity, note: Vec<u8>) -> Bytes {
        self.finish(Refusal::Rejected.greeting(me, &Terms { note: Some(note), ..Terms::default() }))
    }

    fn finish(&self, mut greeting: Greeting) -> Bytes {
        greeting.flag(NAMED, self.name.is_some());
        match &self.signer {
            Signer::Nobody => {}
            Signer::Name(secret, nonce) => greeting.sign(*secret, *nonce),
            Signer::Keyed(ciphers) => greeting.encipher(&mut ciphers.outbound.clone()),
        }
        greeting.to_bytes()
    }

    /// Those for the records that follow the welcome, if it encrypts.
    pub fn ciphers(&self) -> Option<Ciphers> {
        let Signer::Keyed(ciphers) = &self.signer else { return None };
        let mut ciphers = self.encrypts.then(|| ciphers.clone())?;
        ciphers.outbound.advance();
        Some(ciphers)
    }
}
