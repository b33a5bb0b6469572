use bytes::Bytes;
use futures_util::future::join_all;
use ripstop::{Access, Denial, Error, Layout, Op, Outcome, RegionHandle, Transport};

use crate::support::{Child, MIB, MOMENT, endpoints, on_both_transports, pattern, play, say, until};

on_both_transports! {
    strided_accesses_agree_with_a_model,
    updates_from_many_peers_are_atomic,
    bad_accesses_are_errors_and_the_next_works,
    revoking_stops_a_write_half_way,
    an_access_of_many_pieces_fails_once,
    sends_that_leave_during_a_revocation_are_reported,
}

#[test]
#[ignore = "a child process of other tests"]
fn exposer() {
    play(async |endpoint| {
        let region = endpoint.expose(vec![7; 8 * MIB], Access::ReadWrite);
        say(region.handle().key);
        std::mem::forget(region);
    });
}

async fn strided_accesses_agree_with_a_model(transport: Transport) {
    let ([owner, other], mut rng) = (endpoints(transport), fastrand::Rng::with_seed(7));
    let mut model = pattern(0, MIB);
    let region = owner.expose(model.clone(), Access::ReadWrite);
    let remote = other.remote(region.handle());
    for round in 0..200 {
        let (start, block) = (rng.usize(..1000), rng.usize(..[3, 100, 20_000][round % 3]));
        let (stride, count) = (block + rng.usize(..2) * rng.usize(..50), rng.usize(..40));
        let (layout, data) =
            (Layout::strided(start, block, stride, count), pattern(round as u64, block * count));
        let places = (0..block * count).map(|at| start + at / block * stride + at % block);
        if rng.bool() {
            places.clone().zip(&data).for_each(|(place, &byte)| model[place] = byte);
            remote.write(layout, data).await.unwrap();
        } else {
            places.clone().zip(&data).for_each(|(place, &byte)| model[place] ^= byte);
            remote.accumulate(layout, Op::Xor, &data).await.unwrap();
        }
        assert!(remote.read(layout, vec![1]).await.unwrap().into_iter().eq(places.map(|place| model[place])));
    }
    assert!(region.revoke() == model);
}

async fn updates_from_many_peers_are_atomic(transport: Transport) {
    let [owner, others @ ..] = endpoints::<4>(transport);
    let region = owner.expose(vec![0; 24], Access::ReadWrite);
    let count = async |endpoint: &ripstop::Endpoint| {
        let (remote, mut tickets) = (endpoint.remote(region.handle()), Vec::new());
        for _ in 0..100 {
            tickets.push(remote.fetch_and_op(0, Op::Sum, 1u64).await.unwrap());
            remote.accumulate(8..16, Op::Sum, &[0.5f64]).await.unwrap();
            let mut seen = 0u32;
            while let old = remote.compare_and_swap(16, seen, seen + 1).await.unwrap()
                && old != seen
            {
                seen = old;
            }
        }
        tickets
    };
    let mut tickets = join_all(others.iter().map(count)).await.concat();
    tickets.sort();
    assert!(tickets.into_iter().eq(0..300));
    assert_eq!(region.revoke(), [300u64.to_le_bytes(), 150f64.to_le_bytes(), 300u64.to_le_bytes()].concat());
}

async fn bad_accesses_are_errors_and_the_next_works(transport: Transport) {
    let [owner, other] = endpoints(transport);
    let region = owner.expose_read_only(Bytes::from_static(b"constant"));
    let remote = other.remote(region.handle());
    let denial = |error| if let Error::Denied(denial, _) = error { denial } else { panic!("{error}") };
    assert_eq!(denial(remote.write(0..1, "x").await.unwrap_err().error), Denial::Forbidden);
    assert_eq!(denial(remote.fetch_and_op(0, Op::Sum, 1u8).await.unwrap_err()), Denial::Forbidden);
    let huge = usize::MAX;
    for layout in [
        (4..9).into(),
        (huge - 1..huge).into(),
        Layout::strided(0, 1, huge, 3),
        Layout::strided(0, huge, huge, huge),
    ] {
        assert_eq!(denial(remote.read(layout, Vec::new()).await.unwrap_err().error), Denial::OutOfBounds);
    }
    for invalid in [
        remote.write(0..2, "x").await.unwrap_err().error,
        remote.read(Layout::strided(0, 2, 1, 2), Vec::new()).await.unwrap_err().error,
        remote.accumulate(0..4, Op::Xor, &[1f32]).await.unwrap_err(),
        remote.accumulate(Layout::strided(0, 2, 4, 2), Op::Sum, &[1u32]).await.unwrap_err(),
    ] {
        assert!(matches!(invalid, Error::Invalid(_)), "{invalid}");
    }
    assert_eq!(remote.read(0..8, Vec::new()).await.unwrap(), b"constant");
    assert_eq!(region.revoke(), "constant");
    assert_eq!(denial(remote.read(0..8, Vec::new()).await.unwrap_err().error), Denial::Revoked);

    let region = owner.expose(vec![0; 8], Access::Read);
    assert!(region.copy_in(7, b"xx").is_err() && region.copy_out(huge, &mut [0; 2]).is_err());
}

async fn revoking_stops_a_write_half_way(transport: Transport) {
    let [owner, other] = endpoints(transport);
    let region = owner.expose(vec![0; 64 * MIB], Access::Write);
    let write = other.remote(region.handle()).write(0..64 * MIB, vec![1; 64 * MIB]);
    let mut first = [0];
    until(|| region.copy_out(0, &mut first).is_ok() && first == [1]).await;
    let memory = region.revoke();
    let landed = memory.partition_point(|&byte| byte == 1);
    let result = write.await.map(drop).map_err(|failed| failed.error);
    assert_eq!(memory.partition_point(|&byte| byte == 1), landed);
    assert_eq!(
        result,
        if landed == memory.len() { Ok(()) } else { Err(Error::Denied(Denial::Revoked, Outcome::Unknown)) }
    );
}

async fn an_access_of_many_pieces_fails_once(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("memory::exposer", transport));
    let handle = RegionHandle { address: child.address, key: child.hear().parse().unwrap(), len: 16 * MIB };
    let (remote, within) = (endpoint.remote(handle), Layout::strided(0, 5000, 8192, 1000));

    let failed = remote.write(Layout::strided(0, 1, MIB, 16), vec![7; 16]).await.unwrap_err();
    assert_eq!(failed.error, Error::Denied(Denial::OutOfBounds, Outcome::Unknown));

    child.stop();
    let failed = remote.read(within, Vec::new()).timeout(MOMENT).await.unwrap_err();
    assert_eq!((failed.error, failed.buffer.len()), (Error::TimedOut(Outcome::Unknown), 0));
    let mut poisoned = failed.buffer;
    poisoned.resize(within.len(), 0xdd);
    child.resume();
    assert!(remote.read(within, Vec::new()).await.unwrap() == vec![7; within.len()]);
    assert!(poisoned.iter().all(|&byte| byte == 0xdd));

    child.stop();
    let doomed = remote.read(within, poisoned);
    child.kill();
    assert!(matches!(doomed.await.unwrap_err().error, Error::Lost(..)));
}

async fn sends_that_leave_during_a_revocation_are_reported(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    for _ in 0..50 {
        let receives: Vec<_> = (0..400).map(|_| bob.receive(1)).collect();
        let sends: Vec<_> = (0..400).map(|_| alice.peer(bob.address()).send(1, vec![1; 500])).collect();
        (0..1000).for_each(|_| drop(alice.expose(vec![0; 8], Access::Read)));
        assert!(join_all(sends).await.iter().all(Result::is_ok));
        assert!(join_all(receives).await.iter().all(Result::is_ok));
    }
}
