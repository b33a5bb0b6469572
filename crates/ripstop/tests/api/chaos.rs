//! Futures are dropped, cancelled, timed out and forgotten at random points under real traffic.

use std::cell::Cell;
use std::collections::HashSet;
use std::pin::Pin;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::poll_immediate;
use ripstop::{Access, Endpoint, Failed, Operation, Outcome, Pool, Pooled, Transport};

use crate::support::{endpoints, on_both_transports, pattern};

on_both_transports!(no_buffer_is_lost_and_no_byte_is_wrong);

const LENGTHS: [usize; 5] = [1, 4096, 5000, 70_000, 300_000];
const LONGEST: usize = 300_000;
const BUFFERS: usize = 400;
const STEPS: u64 = 300;

/// What became of an operation.
enum Fate<T> {
    Ended(T),
    Dropped,
    Forgotten,
}

async fn torment<T>(rng: &mut Rng, mut operation: Operation<T>, forgotten: Option<&Cell<usize>>) -> Fate<T> {
    for _ in 0..rng.usize(..1 << rng.clone().u32(..8)) {
        if let Some(output) = poll_immediate(Pin::new(&mut operation)).await {
            return Fate::Ended(output);
        }
        tokio::task::yield_now().await;
    }
    match rng.u32(..4) {
        0 => Fate::Ended(operation.cancel()),
        1 => Fate::Ended(operation.timeout(Duration::from_micros(rng.u64(..2000))).await),
        2 if let Some(forgotten) = forgotten => {
            forgotten.update(|count| count + 1);
            std::mem::forget(operation);
            Fate::Forgotten
        }
        _ => Fate::Dropped,
    }
}

fn body(number: u64) -> Vec<u8> {
    pattern(number, LENGTHS[number as usize % LENGTHS.len()])
}

/// A buffer is overwritten as soon as it is reused, so a transfer that outlived its loan would show.
fn filled(pool: &Pool, bytes: &[u8]) -> Pooled {
    let mut buffer = pool.get();
    buffer.extend_from_slice(bytes);
    buffer
}

/// Returns the messages that must arrive, and those that must not.
async fn send(
    from: &Endpoint,
    to: &Endpoint,
    pool: &Pool,
    forgotten: &Cell<usize>,
    mut rng: Rng,
) -> [Vec<u64>; 2] {
    let (peer, mut sent, mut unsent) = (from.peer(to.address()), Vec::new(), Vec::new());
    for number in 0..STEPS {
        match torment(&mut rng, peer.send(number, filled(pool, &body(number))), Some(forgotten)).await {
            Fate::Ended(Ok(_)) | Fate::Forgotten => sent.push(number),
            Fate::Ended(Err(Failed { error, buffer })) => {
                assert!(*buffer == body(number));
                unsent.extend((error.outcome() == Outcome::NeverLeft).then_some(number));
            }
            Fate::Dropped => {}
        }
    }
    peer.send(STEPS, body(STEPS)).await.unwrap();
    [sent, unsent]
}

async fn receive(endpoint: &Endpoint, pool: &Pool, mut rng: Rng) -> HashSet<u64> {
    let mut received = Vec::new();
    while received.last() != Some(&STEPS) {
        let operation = endpoint.receive_into(ripstop::Tags::ANY, filled(pool, &[0xee; 100]));
        if let Fate::Ended(Ok(message)) = torment(&mut rng, operation, None).await {
            assert!(*message.body == body(message.tag), "message {} is wrong", message.tag);
            received.push(message.tag);
        }
    }
    assert!(received.is_sorted_by(|a, b| a < b), "out of order, or twice: {received:?}");
    received.into_iter().collect()
}

/// Every write stores the bytes that are there already, so any other byte came from a reused buffer.
async fn access(from: &Endpoint, owner: &Endpoint, pool: &Pool, forgotten: &Cell<usize>, mut rng: Rng) {
    let truth = pattern(99, LONGEST);
    let region = owner.expose(filled(pool, &truth), Access::ReadWrite);
    let remote = from.remote(region.handle());
    for _ in 0..STEPS {
        let len = LENGTHS[rng.usize(..LENGTHS.len())];
        let start = rng.usize(..=LONGEST - len);
        let operation = match rng.bool() {
            true => remote.read(start..start + len, filled(pool, &[0xee; 100])),
            false => remote.write(start..start + len, filled(pool, &truth[start..][..len])),
        };
        if let Fate::Ended(Ok(buffer)) = torment(&mut rng, operation, Some(forgotten)).await {
            assert!(**buffer == truth[start..][..len]);
        }
    }
    assert!(remote.read(0..LONGEST, Vec::new()).await.unwrap() == truth);
    std::mem::forget(owner.receive_into(0, pool.get()));
    forgotten.update(|count| count + 1);
    assert!(*region.revoke() == truth);
}

async fn no_buffer_is_lost_and_no_byte_is_wrong(transport: Transport) {
    for seed in 0..6 {
        println!("seed {seed}");
        let (mut rng, pool) = (Rng::with_seed(seed), Pool::new(LONGEST, 2 * BUFFERS));
        drop((0..BUFFERS).map(|_| pool.get()).collect::<Vec<_>>());
        let ([alice, bob], forgotten) = (endpoints(transport), Cell::new(0));
        let ([sent, unsent], received, ()) = tokio::join!(
            send(&alice, &bob, &pool, &forgotten, rng.fork()),
            receive(&bob, &pool, rng.fork()),
            access(&bob, &alice, &pool, &forgotten, rng.fork()),
        );
        assert!(
            !sent.is_empty() && sent.iter().all(|number| received.contains(number)),
            "a message was lost"
        );
        assert!(!unsent.iter().any(|number| received.contains(number)), "a message that never left arrived");
        assert_eq!(pool.idle() + forgotten.get(), BUFFERS, "only a forgotten future may keep its buffer");
    }
}
