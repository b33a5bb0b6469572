//! The side that dialled.

use ripstop_engine::NameSecret;

use super::Next;
use super::cipher::Ciphers;
use super::greeting::{Bytes, CHALLENGE, ENCRYPTS, Greeting, HAS_KEY, HELLO, INSISTS, NAMED, PROOF, WELCOME};
use super::key::{Key, Keys, marks, preshared};
use super::noise::Exchange;
use super::refusal::Refusal;
use super::terms::{Identity, Introduction, Terms};

/// Its handshake.
pub struct Dialer {
    me: Identity,
    hello: Greeting,
    keys: Keys,
    stage: Stage,
    is_named: bool,
}

enum Stage {
    /// The handshake is not keyed.
    Signed,
    /// The note waits until it can be enciphered.
    Exchanging(Exchange, Option<Vec<u8>>),
    Proved(Ciphers),
    /// An exchange cannot be tried twice.
    Failed,
}

impl Dialer {
    /// Starts it.
    pub fn new(me: Identity, keys: Keys, random: [u8; 32], mut terms: Terms) -> Self {
        let is_keyed = keys.job.is_some() || keys.encrypts;
        let note = terms.note.take_if(|_| is_keyed);
        let mut hello = Greeting::new(HELLO, me, &terms);
        hello.flag(NAMED, keys.theirs.is_some());
        hello.flag(INSISTS, keys.theirs.is_some() && keys.is_private && !is_keyed);
        hello.flag(HAS_KEY, keys.job.is_some());
        hello.flag(ENCRYPTS, keys.encrypts);
        let stage = if is_keyed {
            let mut exchange = Exchange::new(&hello, true, random);
            exchange.write(&mut hello.head.evidence).expect("the first message needs only random bytes");
            Stage::Exchanging(exchange, note)
        } else {
            hello.head.evidence.nonce = random;
            Stage::Signed
        };
        let (nonce, own) =
            (hello.head.evidence.nonce, keys.own.filter(|_| hello.has(INSISTS)).map(Key::from));
        hello.head.evidence.marks = marks(keys.job.as_ref().map_or(own.as_slice(), |job| job.keys()), &nonce);
        if let Some(secret) = keys.theirs {
            hello.sign(secret, nonce);
        }
        Dialer { me, hello, keys, stage, is_named: false }
    }

    /// The first greeting.
    pub fn hello(&self) -> Bytes {
        self.hello.to_bytes()
    }

    /// Whether frames may follow what has been sent.
    pub fn may_send_frames(&self) -> bool {
        matches!(self.stage, Stage::Signed | Stage::Proved(_))
    }

    /// Once the proof has been sent: those for the records that follow it, if it encrypts.
    pub fn ciphers(&self) -> Option<Ciphers> {
        let Stage::Proved(ciphers) = &self.stage else { return None };
        let mut ciphers = self.keys.encrypts.then(|| ciphers.clone())?;
        // The welcome comes first.
        ciphers.inbound.advance();
        Some(ciphers)
    }

    /// The secret in the acceptor's name, if the acceptor has shown that it is its own.
    pub fn proved_name(&self) -> Option<NameSecret> {
        self.keys.theirs.filter(|_| self.is_named)
    }

    /// Takes the acceptor's next greeting. `is_same_user` is as [`Driver::is_same_user`](crate::Driver::is_same_user).
    pub fn receive(
        &mut self,
        bytes: &[u8],
        is_same_user: impl FnOnce() -> bool,
    ) -> Result<Next<Introduction>, Refusal> {
        let greeting = Greeting::parse(bytes)?;
        match (greeting.step()?, &self.stage) {
            (WELCOME, Stage::Signed) => self.check_signature(&greeting, is_same_user).map(Next::Open),
            (WELCOME, Stage::Proved(_)) => {
                self.decipher(greeting).ok_or(Refusal::Key)?.introduction().map(Next::Open)
            }
            (WELCOME, _) => Err(Refusal::Key),
            (CHALLENGE, Stage::Exchanging(..)) => self.prove(&greeting).map(Next::Send).ok_or(Refusal::Key),
            _ => Err(Refusal::Stranger),
        }
    }

    /// What a greeting that ended the handshake says of its sender. Anybody on the way could have made it up.
    pub fn refuser(&self, bytes: &[u8]) -> Option<Introduction> {
        let greeting = Greeting::parse(bytes).ok()?;
        self.decipher(greeting.clone()).unwrap_or(greeting).introduction().ok()
    }

    fn decipher(&self, greeting: Greeting) -> Option<Greeting> {
        let Stage::Proved(ciphers) = &self.stage else { return None };
        greeting.deciphered(&mut ciphers.inbound.clone())
    }

    fn check_signature(
        &mut self,
        welcome: &Greeting,
        is_same_user: impl FnOnce() -> bool,
    ) -> Result<Introduction, Refusal> {
        let (introduction, nonce) = (welcome.introduction()?, &self.hello.head.evidence.nonce);
        let is_signed = |secret: Option<NameSecret>| secret.is_some_and(|it| welcome.is_signed(it, nonce));
        self.is_named = welcome.has(NAMED) && is_signed(self.keys.theirs);
        // All of a job's endpoints know our name, and only the one at that address may stand in.
        let stands_in = || {
            let to = self.hello.introduction().ok().and_then(|hello| hello.terms.to);
            is_signed(self.keys.own) && to == Some(introduction.identity.address)
        };
        if self.is_named || !self.hello.has(INSISTS) || stands_in() || is_same_user() {
            Ok(introduction)
        } else {
            Err(Refusal::Name)
        }
    }

    fn prove(&mut self, challenge: &Greeting) -> Option<Bytes> {
        let Stage::Exchanging(mut exchange, note) = std::mem::replace(&mut self.stage, Stage::Failed) else {
            return None;
        };
        let evidence = &challenge.head.evidence;
        let job = match &self.keys.job {
            Some(job) => Some(job.named_by(&evidence.marks, &evidence.nonce)?),
            None => None,
        };
        exchange.set_key(preshared(job, self.keys.theirs.filter(|_| challenge.has(NAMED)))?);
        exchange.read(evidence)?;
        let (mut ciphers, mut proof) =
            (exchange.ciphers(), Greeting::new(PROOF, self.me, &Terms { note, ..Terms::default() }));
        proof.encipher(&mut ciphers.outbound);
        (self.stage, self.is_named) = (Stage::Proved(ciphers), challenge.has(NAMED));
        Some(proof.to_bytes())
    }
}
