//! Somebody between a dialer and an acceptor, who alters, repeats and reflects their greetings.

use arbitrary::{Arbitrary, Unstructured};
use ripstop_link::handshake::{Acceptor, Bytes, Dialer, Introduction, JobKey, Next, Terms};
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

/// Nothing may panic, and a side with a key lets in only a true holder of it.
pub fn handshake(input: &[u8]) {
    let mut input = Unstructured::new(input);
    let holdings: [Option<(u8, Option<u8>)>; 2] = input.arbitrary().unwrap_or_default();
    let secrets = holdings.map(|it| it.map(|(new, old)| [new % 3, old.unwrap_or(new) % 3]));
    let key = |which: u8| JobKey::new(&[which; 32]);
    let keys = secrets
        .map(|it| it.map(|[new, old]| if new == old { key(new) } else { key(new).with_old(key(old)) }));
    let share_a_key =
        matches!(secrets, [Some(ours), Some(theirs)] if ours.iter().any(|it| theirs.contains(it)));
    let ([caller, callee], mut said) = ([1, 2].map(crate::identity), Terms::default());
    said.note = input.arbitrary::<Option<u8>>().unwrap_or_default().map(|len| vec![7; len.into()]);
    said.offer = input.arbitrary::<Option<u8>>().unwrap_or_default().map(|len| vec![8; len.into()]);
    let (mut dialer, mut acceptor) =
        (Dialer::new(caller, keys[0].clone(), [1; 32], &said), Acceptor::default());
    let mut seen = vec![Acceptor::welcome(callee, &said), dialer.hello()];

    for _ in 0..8 {
        let Ok(Delivery { to_acceptor, age, changes, split }) = input.arbitrary() else { return };
        let mut greeting = seen[seen.len() - 1 - usize::from(age) % seen.len()].clone();
        let len = greeting.len();
        for (place, bits) in changes.unwrap_or_default() {
            greeting[usize::from(place) % len] ^= bits;
        }
        let Some(greeting) = carry(&greeting, usize::from(split) % len) else { continue };
        let next = match to_acceptor {
            true => acceptor.receive(&greeting, callee, [2; 32], |_| Ok(keys[1].clone())),
            false => dialer.receive(&greeting),
        };
        match next {
            Ok(Next::Send(reply)) => seen.push(reply),
            Ok(Next::Open(Introduction { identity, terms: heard })) if to_acceptor && keys[1].is_some() => {
                assert!(
                    share_a_key && identity == caller && heard == said,
                    "the acceptor let an impostor in"
                );
            }
            Ok(Next::Open(..)) => {}
            Err(refusal) => seen.push(refusal.to_bytes(callee, said.note.clone())),
        }
        let trusts = keys[0].is_some() && dialer.may_send_frames();
        assert!(!trusts || share_a_key, "the dialer would send frames to an impostor");
    }
}
