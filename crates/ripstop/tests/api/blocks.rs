//! Lists of blocks, their notices, and counters.

use futures_util::future::join_all;
use ripstop::{
    Access, BLOCKS_MAX, Blocks, Denial, Endpoint, Error, Notice, Op, Outcome, Pages, Region, RegionHandle,
    Transport,
};

use crate::support::{
    Child, MIB, MOMENT, builder, endpoints, listen, on_both_transports, pages_of, pattern, play, say, until,
};

on_both_transports! {
    lists_agree_with_a_model,
    a_write_waits_for_the_reads_before_it,
    a_million_blocks_are_one_operation,
    a_list_moves_although_nobody_polls_it,
    bad_lists_are_errors_and_give_no_notice,
    a_notice_follows_its_blocks,
    a_notice_never_reaches_a_successor,
    nor_does_one_whose_blocks_landed_just_before_a_restart,
    revoking_the_local_region_or_closing_cancels_a_list,
    lists_to_a_stopped_peer_leave_room_for_others,
    a_counter_wakes_each_waiter_in_turn,
}

/// Exposes 64 MiB of sevens, and says the tag of each message that it gets.
#[test]
#[ignore = "a child process of other tests"]
fn exposer() {
    play(async |endpoint| {
        let regions = (
            endpoint.expose(vec![7; 64 * MIB], Access::ReadWrite),
            endpoint.expose(pages_of(&vec![7; 64 * MIB]), Access::ReadWrite),
        );
        say(regions.0.handle().key);
        say(regions.1.handle().key);
        while let Ok(message) = endpoint.receive(ripstop::Tags::ANY).await {
            say(message.tag);
        }
    });
}

/// Its region of a vector, and that of pages.
fn handles_of(child: &mut Child) -> [RegionHandle; 2] {
    [(); 2].map(|()| RegionHandle {
        address: child.address,
        key: child.hear().parse().unwrap(),
        len: 64 * MIB,
    })
}

/// Blocks of 32 KiB that cover `len`, and of which none follows another.
fn backwards(len: usize) -> Blocks {
    Blocks::new((0..len).step_by(32 << 10).rev().map(|start| (start, start, 32 << 10))).unwrap()
}

fn contents<B: ripstop::Buffer>(region: &Region<B>) -> Vec<u8> {
    let mut bytes = vec![0; region.handle().len];
    region.copy_out(0, &mut bytes).unwrap();
    bytes
}

async fn lists_agree_with_a_model(transport: Transport) {
    const LEN: usize = 3 * MIB;
    let ([owner, other], mut rng) = (endpoints(transport), fastrand::Rng::with_seed(21));
    let (mut theirs, mut ours) = ([pattern(1, LEN), pattern(2, LEN)], pattern(3, LEN));
    let regions = (
        owner.expose(theirs[0].clone(), Access::ReadWrite),
        owner.expose(pages_of(&theirs[1]), Access::ReadWrite),
    );
    let remotes = [regions.0.handle(), regions.1.handle()].map(|handle| other.remote(handle));
    let local = other.expose(ours.clone(), Access::Read);
    for round in 0..40 {
        let longest = [0, 3, 5000, 70_000, LEN][round % 5];
        let mut list: Vec<(usize, usize, usize)> = Vec::new();
        for _ in 0..rng.usize(..(4 * LEN / (longest + 1)).min(2000) + 1) {
            let len = rng.usize(..=longest);
            let next = list.last().map(|&(local, remote, len)| (local + len, remote + len));
            let next = next.filter(|&(local, remote)| rng.bool() && local.max(remote) + len <= LEN);
            let (local, remote) = next.unwrap_or_else(|| (rng.usize(..=LEN - len), rng.usize(..=LEN - len)));
            list.push((local, remote, len));
        }
        // One list, used three times. The writes are not awaited, since lists keep their order.
        let (blocks, first) = (Blocks::new(list.clone()).unwrap(), rng.usize(..2));
        let writes = [first, 1 - first].map(|which| remotes[which].write_blocks(&local, &blocks));
        let back = other.expose(vec![0; LEN], Access::Read);
        remotes[first].read_blocks(&back, &blocks).await.unwrap();
        assert!(join_all(writes).await.iter().all(Result::is_ok));
        let mut expected = vec![0; LEN];
        for theirs in &mut theirs {
            list.iter().for_each(|&(local, remote, len)| {
                theirs[remote..][..len].copy_from_slice(&ours[local..][..len])
            });
        }
        list.iter().for_each(|&(local, remote, len)| {
            expected[local..][..len].copy_from_slice(&theirs[first][remote..][..len])
        });
        assert!(back.revoke() == expected, "round {round}");
        ours = pattern(100 + round as u64, LEN);
        local.copy_in(0, &ours).unwrap();
    }
    assert!(regions.0.revoke() == theirs[0] && *regions.1.revoke() == theirs[1]);
    assert_eq!(other.stats().bytes_direct > 0, transport == Transport::Shm);
}

async fn a_write_waits_for_the_reads_before_it(transport: Transport) {
    let [owner, other] = endpoints(transport);
    let block = |local, remote| Blocks::new([(local * MIB, remote * MIB, MIB)]).unwrap();
    for round in 0..10 {
        let [old, new] = [0, 1].map(|which| pattern(2 * round + which, MIB));
        let theirs = owner.expose([&old[..], &[0; MIB]].concat(), Access::ReadWrite);
        let (ours, remote) =
            (other.expose([&[0; MIB], &new[..]].concat(), Access::Read), other.remote(theirs.handle()));
        // Their first block is fetched, replaced, and put back as their second.
        let lists = [
            remote.read_blocks(&ours, &block(0, 0)),
            remote.write_blocks(&ours, &block(1, 0)),
            remote.write_blocks(&ours, &block(0, 1)),
        ];
        assert!(join_all(lists).await.iter().all(Result::is_ok));
        assert!(theirs.revoke() == [new, old].concat());
    }
}

async fn a_million_blocks_are_one_operation(transport: Transport) {
    let ([owner, other], bytes) = (endpoints(transport), pattern(0, BLOCKS_MAX));
    let reversing = (0..BLOCKS_MAX).map(|index| (index, BLOCKS_MAX - 1 - index, 1));
    assert!(matches!(Blocks::new(reversing.clone().chain([(0, 0, 1)])), Err(Error::Invalid(_))));
    let (theirs, ours) =
        (owner.expose_read_only(bytes.clone()), other.expose(vec![0; BLOCKS_MAX], Access::Read));
    other.remote(theirs.handle()).read_blocks(&ours, &Blocks::new(reversing).unwrap()).await.unwrap();
    assert!(ours.revoke().iter().eq(bytes.iter().rev()));
}

async fn a_list_moves_although_nobody_polls_it(transport: Transport) {
    let [owner, other] = endpoints(transport);
    let theirs = owner.expose(Pages::new(32 * MIB).unwrap(), Access::ReadWrite);
    let (ours, remote) = (other.expose(vec![1; 32 * MIB], Access::Read), other.remote(theirs.handle()));
    for tag in 0..3 {
        // The endpoint's thread has fallen asleep by then.
        tokio::time::sleep(MOMENT).await;
        let _unpolled = remote.write_blocks_then(&ours, &backwards(32 * MIB), Notice::message(tag, ""));
        owner.receive(tag).await.unwrap();
    }
}

async fn bad_lists_are_errors_and_give_no_notice(transport: Transport) {
    let [owner, other] = endpoints(transport);
    assert!(matches!(Blocks::new([(usize::MAX, 0, 1)]), Err(Error::Invalid(_))));
    let (ours, counter) = (other.expose(vec![1; 100], Access::Read), owner.counter());
    let regions = (
        owner.expose(vec![0; 50], Access::ReadWrite),
        owner.expose(Pages::new(50).unwrap(), Access::ReadWrite),
    );
    let constants = (owner.expose_read_only("constant"), owner.expose_read_only(Pages::new(8).unwrap()));
    let write = async |handle, local: &Region, block: (usize, usize, usize), notice| {
        let blocks = Blocks::new([(0, 0, 1), block]).unwrap();
        other.remote(handle).write_blocks_then(local, &blocks, notice).await.unwrap_err()
    };
    let message = || Notice::message(1, "wrong");
    for (region, constant) in
        [(regions.0.handle(), constants.0.handle()), (regions.1.handle(), constants.1.handle())]
    {
        let out_of_bounds = Error::Denied(Denial::OutOfBounds, Outcome::NeverLeft);
        assert_eq!(write(region, &ours, (0, 49, 2), message()).await, out_of_bounds);
        let overstated = RegionHandle { len: 100, ..region };
        assert!(matches!(
            write(overstated, &ours, (0, 49, 2), message()).await,
            Error::Denied(Denial::OutOfBounds, _)
        ));
        let count = Notice::count(counter.handle());
        assert!(matches!(
            write(constant, &ours, (4, 2, 2), count).await,
            Error::Denied(Denial::Forbidden, _)
        ));
        for invalid in [
            write(region, &ours, (99, 0, 2), message()).await,
            write(region, &regions.0, (0, 0, 1), message()).await,
            write(region, &ours, (0, 0, 1), Notice::message(u64::MAX, "")).await,
            write(region, &ours, (0, 0, 1), Notice::count(region)).await,
        ] {
            assert!(matches!(invalid, Error::Invalid(_)), "{invalid}");
        }
    }
    let handles = [regions.0.handle(), regions.1.handle()];
    drop(regions);
    for handle in handles {
        assert!(matches!(
            write(handle, &ours, (4, 2, 2), message()).await,
            Error::Denied(Denial::Revoked, _)
        ));
    }
    other.peer(owner.address()).send(1, "right").await.unwrap();
    assert_eq!((&owner.receive(1).await.unwrap().body[..], counter.value()), (&b"right"[..], 0));
}

async fn a_notice_follows_its_blocks(transport: Transport) {
    const LEN: usize = 12 * MIB;
    let ([owner, other], blocks) = (endpoints(transport), backwards(LEN));
    let (theirs, counter) = (owner.expose(Pages::new(LEN).unwrap(), Access::ReadWrite), owner.counter());
    let remote = other.remote(theirs.handle());
    for round in 1..=3 {
        let ours = other.expose_read_only(vec![round as u8; LEN]);
        let _write = remote.write_blocks_then(&ours, &blocks, Notice::message(round, "landed"));
        assert_eq!(owner.receive(round).await.unwrap().body, b"landed");
        assert!(contents(&theirs) == vec![round as u8; LEN]);

        // Once told, the owner may overwrite what was read.
        let ours = other.expose(vec![0; LEN], Access::Read);
        let read = remote.read_blocks_then(&ours, &blocks, Notice::count(counter.handle()));
        assert_eq!(counter.reaches(round).await, Ok(round));
        theirs.copy_in(0, &vec![0xee; LEN]).unwrap();
        read.await.unwrap();
        assert!(ours.revoke() == vec![round as u8; LEN]);
    }
}

async fn a_notice_never_reaches_a_successor(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("blocks::exposer", transport));
    let ours = endpoint.expose(vec![1; 64 * MIB], Access::Read);
    let remotes = handles_of(&mut child).map(|handle| endpoint.remote(handle));
    for remote in &remotes {
        remote.read(0..1, Vec::new()).await.unwrap();
    }
    child.stop();
    let notice = || Notice::message(1, "");
    let writes =
        remotes.each_ref().map(|remote| remote.write_blocks_then(&ours, &backwards(64 * MIB), notice()));
    child.kill();
    let mut successor = Child::start_at("blocks::exposer", transport, child.address);
    handles_of(&mut successor);
    assert!(join_all(writes).await.iter().all(Result::is_err));
    for remote in &remotes {
        for blocks in [backwards(MIB), backwards(0)] {
            let late = remote.write_blocks_then(&ours, &blocks, notice()).await;
            assert!(matches!(late, Err(Error::Denied(Denial::Revoked, _))), "{late:?}");
        }
    }
    endpoint.peer(successor.address).send(2, "").await.unwrap();
    assert_eq!(successor.hear(), "2");
}

#[test]
#[ignore = "a child process of other tests"]
fn writer() {
    play(async |endpoint| {
        let (ours, handle) = (endpoint.expose_read_only("block"), serde_json::from_str(&listen()).unwrap());
        let remote = endpoint.remote(handle);
        remote.write(0..1, "?").await.unwrap();
        listen();
        let list =
            remote.write_blocks_then(&ours, &Blocks::new([(0, 0, 5)]).unwrap(), Notice::message(1, ""));
        say("posted");
        let _ = list.await;
        endpoint.peer(handle.address).send(2, "").await.unwrap();
    });
}

async fn nor_does_one_whose_blocks_landed_just_before_a_restart(transport: Transport) {
    let (mut owner, mut child) =
        (builder(transport).bind_polling().unwrap(), Child::start("blocks::writer", transport));
    let handle = owner.expose(vec![0; 5], Access::Write);
    let mut serve_until = |expected: &[u8; 5]| {
        let mut found = [0; 5];
        while found != *expected {
            owner.poll();
            owner.copy_out(&handle, 0, &mut found).unwrap();
        }
    };
    child.tell(serde_json::to_string(&handle).unwrap());
    serve_until(b"?\0\0\0\0");
    child.tell("go");
    assert_eq!(child.hear(), "posted");
    child.stop();
    serve_until(b"block");
    drop(owner);
    let successor = builder(transport).address(handle.address).bind().unwrap();
    child.resume();
    assert_eq!(successor.receive(ripstop::Tags::ANY).await.unwrap().tag, 2);
}

async fn revoking_the_local_region_or_closing_cancels_a_list(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("blocks::exposer", transport));
    let (remote, blocks) = (endpoint.remote(handles_of(&mut child)[0]), backwards(64 * MIB));
    remote.read(0..1, Vec::new()).await.unwrap();
    child.stop();
    let [first, second] = [(); 2].map(|()| endpoint.expose(vec![0; 64 * MIB], Access::Read));
    let [begun, queued, last] = [&first, &first, &second].map(|local| remote.read_blocks(local, &blocks));
    assert_eq!(queued.cancel(), Err(Error::Cancelled(Outcome::NeverLeft)));
    let memory = first.revoke();
    assert_eq!(begun.await, Err(Error::Cancelled(Outcome::Unknown)));
    child.resume();
    last.await.unwrap();
    assert!(memory.iter().all(|&byte| byte == 0) && contents(&second).iter().all(|&byte| byte == 7));

    child.stop();
    let doomed = remote.read_blocks(&second, &blocks);
    child.kill();
    endpoint.close_async().await;
    assert!(doomed.await.is_err());
    assert_eq!(remote.read_blocks(&second, &blocks).await, Err(Error::Cancelled(Outcome::NeverLeft)));
}

async fn lists_to_a_stopped_peer_leave_room_for_others(transport: Transport) {
    let ([endpoint, owner], mut child) = (endpoints(transport), Child::start("blocks::exposer", transport));
    let (stopped, ours) =
        (endpoint.remote(handles_of(&mut child)[0]), endpoint.expose(vec![0; MIB], Access::Read));
    stopped.read(0..1, Vec::new()).await.unwrap();
    child.stop();
    let bytes = Blocks::new((0..MIB / 2).map(|index| (index, 2 * index, 1))).unwrap();
    let waiting: Vec<_> = (0..100).map(|_| stopped.write_blocks(&ours, &bytes)).collect();
    assert_eq!(endpoint.stats().operations, 512);
    let theirs = owner.expose_read_only(vec![1; MIB]);
    endpoint.remote(theirs.handle()).read_blocks(&ours, &backwards(MIB)).await.unwrap();
    waiting.into_iter().rev().for_each(drop);
    assert_eq!(endpoint.stats().operations, 0);

    // The window holds 8 MiB, whatever the rest of a list is like. When the peer dies, the lists behind it do not dial again.
    let mixed =
        (0..20).map(|index| (0, 2 * index * MIB, MIB)).chain((0..20_000).map(|index| (0, 2 * index, 1)));
    let mixed = Blocks::new(mixed).unwrap();
    let waiting: Vec<_> = (0..10).map(|_| stopped.write_blocks(&ours, &mixed)).collect();
    assert_eq!(endpoint.stats().operations, 8);
    child.kill();
    assert!(join_all(waiting).await.iter().all(|outcome| matches!(outcome, Err(Error::Lost(..)))));
    assert_eq!(endpoint.stats().links_failed, 1);
}

/// If each of them cost a look at all the others, it would hang.
#[test]
fn half_a_million_waits_on_a_counter_are_cancelled_one_by_one() {
    crate::support::run(async {
        let [owner, other] = endpoints(Transport::Shm);
        let (counter, mut waits) = (owner.counter(), Vec::new());
        for number in 0..500_000 {
            waits.push(counter.reaches(1 + number % 3));
            tokio::task::consume_budget().await;
        }
        let kept: Vec<_> = waits.drain(..3).collect();
        for wait in waits {
            assert_eq!(wait.cancel(), Err(Error::Cancelled(Outcome::NeverLeft)));
            tokio::task::consume_budget().await;
        }
        other.remote(counter.handle()).accumulate(0..8, Op::Sum, &[3u64]).await.unwrap();
        assert_eq!(join_all(kept).await, [Ok(3), Ok(3), Ok(3)]);
    });
}

async fn a_counter_wakes_each_waiter_in_turn(transport: Transport) {
    let [owner, other]: [Endpoint; 2] = endpoints(transport);
    let (counter, bystander) = (owner.counter(), owner.counter());
    let [five, two, never] = [5, 2, 100].map(|least| counter.reaches(least));
    let (remote, unmoved) = (other.remote(counter.handle()), bystander.reaches(1));
    assert_eq!(counter.reaches(0).await, Ok(0));
    remote.accumulate(0..8, Op::Sum, &[3u64]).await.unwrap();
    assert_eq!(two.await, Ok(3));
    assert_eq!(counter.reaches(4).timeout(MOMENT).await, Err(Error::TimedOut(Outcome::NeverLeft)));
    let _add = remote.accumulate(0..8, Op::Sum, &[2u64]);
    assert_eq!(five.await, Ok(5));
    until(|| counter.value() == 5).await;
    drop(counter);
    assert_eq!(never.await, Err(Error::Cancelled(Outcome::NeverLeft)));
    owner.close();
    assert!(matches!(
        (unmoved.await, bystander.reaches(1).await),
        (Err(Error::Cancelled(_)), Err(Error::Cancelled(_)))
    ));
}
