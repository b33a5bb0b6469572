//! Somebody between a dialer and an acceptor, who alters, repeats and reflects their greetings.

use arbitrary::{Arbitrary, Unstructured};
use ripstop_engine::NameSecret;
use ripstop_link::handshake::{Acceptor, Bytes, Dialer, Introduction, JobKey, Keys, Next, Session, Terms};
use ripstop_transport::greeter::Greeter;

#[derive(Arbitrary)]
struct Delivery {
    to_acceptor: bool,
    /// Which greeting, counting back from the newest.
    age: u8,
    /// Places and the bits to flip there.
    changes: Option<Vec<(u16, u8)>>,
    /// It is written in two pieces, of which this is the first.
    split: u8,
}

/// The greeting as a [`Greeter`] collects it from a socket, unless it waits for more.
fn carry(greeting: &[u8], split: usize) -> Option<Bytes> {
    let ((ours, theirs), mut greeter) = (crate::socket_pair(), Greeter::default());
    let pieces = <[&[u8]; 2]>::from(greeting.split_at(split));
    pieces.into_iter().find_map(|piece| {
        rustix::io::write(&ours, piece).expect("a new socket has room");
        greeter.receive(&theirs).expect("the socket is open")
    })
}

#[derive(Arbitrary, Default)]
struct Holding {
    /// The new and the old.
    job: Option<(u8, Option<u8>)>,
    is_private: bool,
    /// It has a name for the other side, and whether that is the true one.
    knows: Option<bool>,
    encrypts: bool,
}

impl Holding {
    fn job(&self) -> Vec<u8> {
        self.job.iter().flat_map(|&(new, old)| [new % 3, old.unwrap_or(new) % 3]).collect()
    }

    fn keys(&self, own: u8, other: u8) -> Keys {
        let job = self.job().into_iter().map(|which| JobKey::new(&[which; 32])).reduce(JobKey::with_old);
        Keys {
            own: self.is_private.then_some(NameSecret([own; 16])),
            is_private: self.is_private,
            theirs: self.knows.map(|is_true| NameSecret([if is_true { other } else { 9 }; 16])),
            job,
            encrypts: self.encrypts,
        }
    }
}

/// Nothing may panic. A side that asks for a proof opens only to the side that holds it, and hears only what that said.
pub fn handshake(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let [dialers, acceptors]: [Holding; 2] = input.arbitrary().unwrap_or_default();
    let shares_job = dialers.job().iter().any(|key| acceptors.job().contains(key));
    let has_name = acceptors.is_private && dialers.knows == Some(true);
    let agree =
        (shares_job || dialers.job.or(acceptors.job).is_none()) && dialers.encrypts == acceptors.encrypts;
    let is_keyed = |side: &Holding| side.job.is_some() || side.encrypts;
    let acceptor_checks = acceptors.is_private || is_keyed(&acceptors);
    let dialer_checks = is_keyed(&dialers) || (dialers.is_private && dialers.knows.is_some());

    let ([caller, callee], mut said) = ([1, 2].map(crate::identity), Terms::default());
    said.note = input.arbitrary::<Option<u8>>().unwrap_or_default().map(|len| vec![7; len.into()]);
    said.offer = input.arbitrary::<Option<u8>>().unwrap_or_default().map(|len| vec![8; len.into()]);
    let (mut dialer, mut acceptor) =
        (Dialer::new(caller, dialers.keys(1, 2), [1; 32], said.clone()), Acceptor::default());
    let mut seen = vec![Session::default().welcome(crate::identity(3), &said), dialer.hello()];

    for turn in 2..10 {
        let Ok(Delivery { to_acceptor, age, changes, split }) = input.arbitrary() else { return };
        let mut greeting = seen[seen.len() - 1 - usize::from(age) % seen.len()].clone();
        let len = greeting.len();
        for (place, bits) in changes.unwrap_or_default() {
            greeting[usize::from(place) % len] ^= bits;
        }
        let Some(greeting) = carry(&greeting, usize::from(split) % len) else { continue };
        let reply = if to_acceptor {
            match acceptor.receive(&greeting, callee, [turn; 32], |_| Ok(acceptors.keys(2, 1)), || false) {
                Ok(Next::Open(admission)) => {
                    let may_enter = agree && (has_name || (shares_job && !acceptors.is_private));
                    let is_true = admission.hello == Introduction { identity: caller, terms: said.clone() };
                    assert!(!acceptor_checks || (may_enter && is_true), "the acceptor let an impostor in");
                    admission.session.welcome(callee, &said)
                }
                Ok(Next::Send(challenge)) => challenge,
                Err(refusal) => refusal.to_bytes(callee),
            }
        } else {
            match dialer.receive(&greeting, || false) {
                Ok(Next::Open(welcome)) => {
                    let is_true = welcome == Introduction { identity: callee, terms: said.clone() };
                    assert!(!dialer_checks || (agree && is_true), "the dialer took an impostor's welcome");
                    continue;
                }
                Ok(Next::Send(proof)) => proof,
                Err(_) => {
                    dialer.refuser(&greeting);
                    continue;
                }
            }
        };
        let trusts = is_keyed(&dialers) && dialer.may_send_frames();
        assert!(
            !trusts || (agree && (has_name || shares_job)),
            "the dialer would send frames to an impostor"
        );
        seen.push(reply);
    }
}
