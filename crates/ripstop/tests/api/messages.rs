use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use ripstop::{Address, Endpoint, Error, Outcome, PeerEvent, Pool, TAG_MAX, Tags, Transport};

use crate::support::{
    Child, LARGE, MIB, MOMENT, builder, command, endpoints, have, on_both_transports, pattern, play, run,
    until, vacant_address,
};

on_both_transports! {
    every_length_arrives_whether_or_not_it_is_expected,
    tags_and_sources_choose_the_message,
    every_kind_of_buffer_comes_back,
    a_dropped_receive_gives_its_message_to_the_next,
    a_receive_that_loses_a_select_loses_no_message,
    a_message_over_the_limit_is_an_error_and_the_next_arrives,
    a_dead_peer_ends_its_operations_and_can_return,
    a_closing_peer_ends_receives_after_its_last_message,
    a_sender_that_dies_half_way_does_not_fail_a_receive_from_anybody,
    a_stopped_peer_is_waited_for_and_can_be_cancelled_on,
    closing_gives_every_buffer_back,
    many_tasks_and_threads_share_an_endpoint,
    an_idle_endpoint_does_not_wake,
}

const ECHO: u64 = 1;
const OFFER: u64 = 2;

/// Echoes messages, and answers an offer by starting a long message and then echoing.
#[test]
#[ignore = "a child process of other tests"]
fn echo() {
    play(async |endpoint| {
        while let Ok(message) = endpoint.receive(Tags::masked(0, !3)).await {
            let peer = endpoint.peer(message.source);
            if message.tag == OFFER {
                tokio::spawn(peer.send(OFFER, vec![0; LARGE]));
            }
            let _ = peer.send(ECHO, message.body).await;
        }
    });
}

async fn round_trip(endpoint: &Endpoint, address: Address, tag: u64) {
    endpoint.peer(address).send(tag, "ping").await.unwrap();
    assert_eq!(endpoint.peer(address).receive(ECHO).await.unwrap().body, b"ping");
}

async fn every_length_arrives_whether_or_not_it_is_expected(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    for len in [0, 1, 24, 4096, 4097, 65_536, 65_537, 262_145, 5 * MIB] {
        let expected = bob.receive(1);
        let sends = [1, 2].map(|tag| alice.peer(bob.address()).send(tag, pattern(tag, len)));
        // Messages keep their order, so the second is waiting once this one has come.
        alice.peer(bob.address()).send(3, "").await.unwrap();
        bob.receive(3).await.unwrap();
        assert!(bob.receive_into(2, vec![9; 100]).await.unwrap().body == pattern(2, len));
        assert!(expected.await.unwrap().body == pattern(1, len));
        assert!(join_all(sends).await.into_iter().all(|sent| sent.unwrap().len() == len));
    }
}

async fn tags_and_sources_choose_the_message(transport: Transport) {
    let [alice, bob, carol] = endpoints(transport);
    for tag in [0x11, 0x21, TAG_MAX] {
        alice.peer(carol.address()).send(tag, "alice").await.unwrap();
    }
    bob.peer(carol.address()).send(0x21, "bob").await.unwrap();
    assert_eq!(carol.peer(bob.address()).receive(Tags::ANY).await.unwrap().body, b"bob");
    let masked = carol.receive(Tags::masked(0x2f, 0xf0)).await.unwrap();
    assert_eq!((masked.tag, masked.source), (0x21, alice.address()));
    assert_eq!(carol.receive(Tags::ANY).await.unwrap().tag, 0x11);
    assert_eq!(carol.receive(Tags::ANY).await.unwrap().tag, TAG_MAX);
    assert!(matches!(carol.receive(TAG_MAX + 1).await, Err(Error::Invalid(_))));
    assert!(matches!(
        bob.peer(carol.address()).send(u64::MAX, "").await.unwrap_err().error,
        Error::Invalid(_)
    ));
}

async fn every_kind_of_buffer_comes_back(transport: Transport) {
    let ([alice, bob], (nobody, _vacant)) = (endpoints(transport), vacant_address());
    let (pool, shared) = (Pool::new(64, 4), Bytes::from(vec![1; LARGE]));
    let failed = alice.peer(nobody).send(1, shared.clone()).await.unwrap_err();
    assert_eq!((failed.error, failed.buffer.as_ptr()), (Error::Unreachable(nobody), shared.as_ptr()));
    assert_eq!(alice.peer(nobody).receive(1).await, Err(Error::Unreachable(nobody)));

    let mut pooled = pool.get();
    pooled.extend_from_slice(b"pooled");
    let place = pooled.as_ptr();
    let pooled = alice.peer(bob.address()).send(1, pooled).await.unwrap();
    let message = bob.receive_into(1, pooled).await.unwrap();
    assert_eq!((&message.body[..], message.body.as_ptr()), (&b"pooled"[..], place));
    drop(bob.receive_into(1, message.body));
    assert_eq!(pool.idle(), 1);
}

async fn a_dropped_receive_gives_its_message_to_the_next(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    let deliver = async |bodies: &[&'static str]| {
        for &body in bodies {
            alice.peer(bob.address()).send(1, body).await.unwrap();
        }
        alice.peer(bob.address()).send(2, "").await.unwrap();
        bob.receive(2).await.unwrap();
    };
    let (first, second) = (bob.receive(1), bob.receive(1));
    deliver(&["one", "two", "three"]).await;
    drop((second, first));
    for expected in ["one", "two", "three"] {
        assert_eq!(bob.receive(1).await.unwrap().body, expected.as_bytes());
    }

    let (first, other_tag, waiting) = (bob.receive(1), bob.receive(9), bob.peer(alice.address()).receive(1));
    deliver(&["four"]).await;
    drop(first);
    assert_eq!(waiting.await.unwrap().body, b"four");
    assert_eq!(other_tag.cancel(), Err(Error::Cancelled(Outcome::NeverLeft)));
}

async fn a_receive_that_loses_a_select_loses_no_message(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    let len = |index: u64| [8, 5000, 300_000][index as usize % 3];
    let peer = alice.peer(bob.address());
    let sender = tokio::spawn(async move {
        for index in 0..300 {
            peer.send(1, pattern(index, len(index))).await.unwrap();
        }
    });
    let (mut index, mut losses, mut rng) = (0, 0, fastrand::Rng::with_seed(1));
    while index < 300 {
        let polls = if rng.bool() { 0 } else { 1 << rng.u32(..12) };
        tokio::select! {
            biased;
            () = async { for _ in 0..polls { tokio::task::yield_now().await } } => losses += 1,
            message = bob.receive(1) => {
                assert!(message.unwrap().body == pattern(index, len(index)), "message {index}");
                index += 1;
            }
        }
    }
    sender.await.unwrap();
    assert!(losses > 100);
}

async fn a_message_over_the_limit_is_an_error_and_the_next_arrives(transport: Transport) {
    let ([alice], bob) = (endpoints(transport), builder(transport).message_limit(4).bind().unwrap());
    for len in [8, 20_000, LARGE] {
        let sends = [len, 4].map(|len| alice.peer(bob.address()).send(1, vec![7; len]));
        assert_eq!(bob.receive(1).await, Err(Error::TooLong { len, limit: 4 }));
        assert_eq!(bob.receive(1).await.unwrap().body, [7; 4]);
        assert!(join_all(sends).await.iter().all(Result::is_ok));
    }
}

async fn a_dead_peer_ends_its_operations_and_can_return(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("messages::echo", transport));
    let (mut events, peer) = (endpoint.events(), endpoint.peer(child.address));
    round_trip(&endpoint, child.address, ECHO).await;
    let (send, receive) = (peer.send(9, vec![1; LARGE]), peer.receive(9));
    child.kill();
    let failed = send.await.unwrap_err();
    assert_eq!((failed.error, failed.buffer.len()), (Error::Lost(child.address, Outcome::Unknown), LARGE));
    assert!(matches!(receive.await, Err(Error::Lost(address, _)) if address == child.address));
    assert_eq!(events.next().await, Some(PeerEvent::Lost(child.address)));

    let child = Child::start_at("messages::echo", transport, child.address);
    round_trip(&endpoint, child.address, ECHO).await;
    assert_eq!(events.next().await, Some(PeerEvent::Returned(child.address)));
    endpoint.close();
    assert_eq!(events.next().await, None);
}

async fn a_closing_peer_ends_receives_after_its_last_message(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    let from_alice = bob.peer(alice.address());
    alice.peer(bob.address()).send(1, "last words").await.unwrap();
    let never = from_alice.receive(2);
    drop(alice);
    assert!(matches!(never.await, Err(Error::Lost(..))));
    assert_eq!(from_alice.receive(1).await.unwrap().body, b"last words");
}

async fn a_sender_that_dies_half_way_does_not_fail_a_receive_from_anybody(transport: Transport) {
    let ([endpoint, other], mut child) = (endpoints(transport), Child::start("messages::echo", transport));
    let mut events = endpoint.events();
    round_trip(&endpoint, child.address, OFFER).await;
    child.stop();
    let receive = endpoint.receive(OFFER);
    child.kill();
    events.next().await;
    other.peer(endpoint.address()).send(OFFER, "whole").await.unwrap();
    assert_eq!(receive.await.unwrap().body, b"whole");
}

async fn a_stopped_peer_is_waited_for_and_can_be_cancelled_on(transport: Transport) {
    let ([endpoint], child) = (endpoints(transport), Child::start("messages::echo", transport));
    let peer = endpoint.peer(child.address);
    round_trip(&endpoint, child.address, ECHO).await;
    child.stop();
    let mut failed = peer.send(ECHO, vec![1; LARGE]).timeout(MOMENT).await.unwrap_err();
    assert_eq!(failed.error, Error::TimedOut(Outcome::Unknown));
    failed.buffer.fill(2);
    let patient = peer.send(ECHO, failed.buffer);
    child.resume();
    patient.await.unwrap();
    assert!(peer.receive(ECHO).await.unwrap().body == vec![2; LARGE]);
}

async fn closing_gives_every_buffer_back(transport: Transport) {
    let ([alice, bob], pool) = (endpoints(transport), Pool::new(64, 4));
    let (send, receive) =
        (alice.peer(bob.address()).send(1, vec![1; LARGE]), alice.receive_into(1, pool.get()));
    let waiting = tokio::spawn(alice.receive(2));
    alice.close();
    assert_eq!(send.await.unwrap_err().buffer.len(), LARGE);
    assert!(matches!(receive.await.unwrap_err().error, Error::Cancelled(_)));
    assert!(matches!(waiting.await.unwrap(), Err(Error::Cancelled(_))));
    assert_eq!(
        alice.peer(bob.address()).send(1, "").await.unwrap_err().error,
        Error::Cancelled(Outcome::NeverLeft)
    );
    assert_eq!(pool.idle(), 1);
}

async fn many_tasks_and_threads_share_an_endpoint(transport: Transport) {
    let [alice, bob] = endpoints(transport);
    let converse = |own: &Endpoint, other: &Endpoint, tag: u64| {
        let peer = own.peer(other.address());
        async move {
            for round in 0..200 {
                peer.send(tag, pattern(round, 40)).await.unwrap();
                assert_eq!(peer.receive(tag).await.unwrap().body, pattern(round, 40));
            }
        }
    };
    let tasks = (0..16).flat_map(|tag| {
        let (asynchronous, blocking) = (converse(&alice, &bob, tag), converse(&bob, &alice, tag));
        [tokio::spawn(asynchronous), tokio::task::spawn_blocking(|| ripstop::block_on(blocking))]
    });
    assert!(join_all(tasks).await.iter().all(Result::is_ok));
}

async fn an_idle_endpoint_does_not_wake(transport: Transport) {
    let ([endpoint], child) = (endpoints(transport), Child::start("messages::echo", transport));
    round_trip(&endpoint, child.address, ECHO).await;
    // The child's processor time and context switches must stand still for a whole second.
    let activity = || -> Vec<String> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", child.id()))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let files = threads.flat_map(|thread| {
            ["status", "stat"].map(|name| std::fs::read_to_string(thread.join(name)).unwrap())
        });
        let counters = |text: String| match text.find("voluntary") {
            Some(switches) => text[switches..].lines().take(2).collect(),
            None => text.rsplit(')').next().unwrap().split(' ').skip(12).take(2).collect(),
        };
        files.map(counters).collect()
    };
    let mut last = (activity(), std::time::Instant::now());
    until(|| {
        if activity() != last.0 {
            last = (activity(), std::time::Instant::now());
        }
        last.1.elapsed() > Duration::from_secs(1)
    })
    .await;
    round_trip(&endpoint, child.address, ECHO).await;
}

#[test]
fn bad_settings_say_what_to_fix() {
    let taken = Endpoint::bind(Address::LOOPBACK).unwrap();
    let base = || Endpoint::builder().address(Address::LOOPBACK);
    for (builder, hint) in [
        (base().address(taken.address()), "in use"),
        (base().key(b"short"), "16 to 4,096 bytes"),
        (base().key(&[1; 16]).old_key(b"short"), "16 to 4,096 bytes"),
        (base().old_key(&[1; 16]), "needs a new one"),
        (base().receive_budget(1), "16 KiB"),
        (base().peer_timeout(Duration::ZERO), "a second"),
    ] {
        let error = builder.bind().unwrap_err().to_string();
        assert!(error.contains(hint), "{error}");
    }
}

#[test]
fn only_peers_with_the_key_get_in() {
    let keyed = |key: &[u8; 16]| builder(Transport::Tcp).key(key).bind().unwrap();
    let (server, friend, stranger) = (keyed(&[1; 16]), keyed(&[1; 16]), keyed(&[2; 16]));
    assert!(stranger.peer(server.address()).send(1, "stranger").wait().is_err());
    friend.peer(server.address()).send(1, "friend").wait().unwrap();
    assert_eq!(server.receive(1).wait().unwrap().body, b"friend");
}

#[test]
fn peers_link_if_they_have_any_key_in_common() {
    let holdings: [&[u8]; 5] = [&[1], &[2], &[2, 1], &[3, 2], &[4, 3]];
    for transport in [Transport::Shm, Transport::Tcp] {
        let holder = |keys: &[u8]| {
            let new = builder(transport).key(&[keys[0]; 16]);
            keys[1..].iter().fold(new, |builder, &old| builder.old_key(&[old; 16])).bind().unwrap()
        };
        for (ours, theirs) in holdings.iter().flat_map(|ours| holdings.map(|theirs| (ours, theirs))) {
            let (dialer, acceptor) = (holder(ours), holder(theirs));
            let is_linked = dialer.peer(acceptor.address()).send(1, "hello").wait().is_ok();
            assert_eq!(is_linked, ours.iter().any(|key| theirs.contains(key)), "{ours:?} dials {theirs:?}");
        }
    }
}

#[test]
fn an_address_has_one_spelling() {
    let (mapped, plain): (Address, Address) =
        ("[::ffff:127.0.0.1]:9".parse().unwrap(), "127.0.0.1:9".parse().unwrap());
    assert_eq!(mapped, plain);
    assert_eq!(postcard::from_bytes::<Address>(&postcard::to_allocvec(&plain).unwrap()), Ok(plain));
    assert!("127.0.0.1".parse::<Address>().is_err());
}

#[test]
fn both_ends_hear_of_a_gap() {
    if ["unshare", "ip", "nft"].into_iter().all(have) {
        let mut apart = command("unshare");
        apart
            .args(["--map-root-user", "--net"])
            .arg(std::env::current_exe().unwrap())
            .env("RIPSTOP_TEST_APART", "1");
        let output = apart.args(["--ignored", "--exact", "messages::lose_a_message"]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
}

#[test]
#[ignore = "it runs in a network namespace that `both_ends_hear_of_a_gap` makes"]
fn lose_a_message() {
    if std::env::var_os("RIPSTOP_TEST_APART").is_none() {
        return;
    }
    let shell = |line| assert!(command("sh").args(["-c", line]).status().unwrap().success());
    shell("ip link set lo up");
    run(async {
        let [sender, receiver] = [2, 600].map(|seconds| {
            builder(Transport::Tcp).peer_timeout(Duration::from_secs(seconds)).bind().unwrap()
        });
        let (peer, [mut ours, mut theirs]) =
            (sender.peer(receiver.address()), [sender.events(), receiver.events()]);
        peer.send(1, "first").await.unwrap();
        shell(
            "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; policy drop; }'",
        );
        peer.send(2, "lost").await.unwrap();
        while ours.next().await != Some(PeerEvent::Gap(receiver.address())) {}
        shell("nft delete table inet cut");
        peer.send(2, "later").await.unwrap();
        while theirs.next().await != Some(PeerEvent::Gap(sender.address())) {}
        assert_eq!(receiver.receive(2).await.unwrap().body, b"later");
    });
}
