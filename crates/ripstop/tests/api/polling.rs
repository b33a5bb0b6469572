use ripstop::polling::{Completion, Endpoint};
use ripstop::{Access, Error, Layout, Op, Outcome, PeerEvent, Transport};

use crate::support::{LARGE, MIB, builder, on_both_transports, pattern};

on_both_transports!(messages_keep_their_tokens_and_buffers, regions_are_reached_while_their_owner_polls);

fn pair(transport: Transport) -> [Endpoint; 2] {
    [(); 2].map(|()| builder(transport).bind_polling().unwrap())
}

/// The other endpoint must have nothing to report.
fn next(own: &mut Endpoint, other: &mut Endpoint) -> Completion {
    loop {
        assert!(other.poll().is_none());
        if let Some(completion) = own.poll() {
            return completion;
        }
    }
}

async fn messages_keep_their_tokens_and_buffers(transport: Transport) {
    let [mut alice, mut bob] = pair(transport);
    alice.try_send(bob.address(), 5, b"too long").unwrap();
    alice.try_send(bob.address(), 5, b"fits").unwrap();
    assert!(matches!(alice.try_send(bob.address(), 5, &[0; 4097]), Err(Error::Invalid(_))));
    bob.receive(1, None, 5, Vec::with_capacity(4)).unwrap();
    let first = next(&mut bob, &mut alice);
    assert_eq!((first.token, first.result), (1, Err(Error::TooLong { len: 8, limit: 4 })));
    bob.receive(2, Some(alice.address()), 5, first.buffer).unwrap();
    let Completion { token, result, buffer, peer, tag } = next(&mut bob, &mut alice);
    assert_eq!((token, result, &buffer[..], peer, tag), (2, Ok(()), &b"fits"[..], alice.address(), 5));

    alice.send(3, bob.address(), 6, vec![1; LARGE]).unwrap();
    alice.cancel(3);
    let cancelled = next(&mut alice, &mut bob);
    assert_eq!((cancelled.result, cancelled.buffer.len()), (Err(Error::Cancelled(Outcome::Unknown)), LARGE));

    let gone = alice.address();
    bob.receive(4, Some(gone), 7, Vec::new()).unwrap();
    drop(alice);
    let ended = std::iter::repeat_with(|| bob.poll()).flatten().next().unwrap();
    assert!(matches!(ended.result, Err(Error::Lost(..))));
    assert_eq!(bob.next_event(), Some(PeerEvent::Closed(gone)));
}

async fn regions_are_reached_while_their_owner_polls(transport: Transport) {
    let [mut alice, mut bob] = pair(transport);
    let region = bob.expose(vec![0; MIB], Access::ReadWrite);
    bob.copy_in(&region, 0, &5u64.to_le_bytes()).unwrap();
    alice.write(0, &region, 16..MIB, pattern(1, MIB - 16)).unwrap();
    alice.accumulate(1, &region, Layout::strided(0, 8, 8, 2), Op::Sum, &[1u64, 2]).unwrap();
    alice.fetch_and_op(2, &region, 0, Op::Product, 7u64).unwrap();
    alice.compare_and_swap(3, &region, 8, 2u64, 9).unwrap();
    alice.read(4, &region, 16..MIB, Vec::new()).unwrap();
    let ended = [(); 5].map(|()| next(&mut alice, &mut bob));
    assert!(
        ended
            .iter()
            .zip(0..)
            .all(|(completion, token)| completion.token == token && completion.result.is_ok())
    );
    assert!(
        ended[2].buffer.starts_with(&6u64.to_le_bytes()) && ended[3].buffer.starts_with(&2u64.to_le_bytes())
    );
    assert!(ended[4].buffer == pattern(1, MIB - 16));

    let mut words = [0; 16];
    bob.copy_out(&region, 0, &mut words).unwrap();
    assert_eq!(words, *[42u64.to_le_bytes(), 9u64.to_le_bytes()].as_flattened());
    assert_eq!(bob.revoke(&region).unwrap().len(), MIB);
    assert!(bob.revoke(&region).is_err());
}
