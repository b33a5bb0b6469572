//! Calls whose client or server dies, stops, closes or gives up.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use ripstop::rpc::{self, Bulk, Call, Client, Limits, Method, Server};
use ripstop::{Access, Error, Outcome, Transport};

use crate::rpc::{ECHO, HOLD, round_trip, server, spawn_hold, start};
use crate::support::{
    Child, LIMIT, MIB, MOMENT, builder, endpoints, listen, on_both_transports, pattern, play, until,
    vacant_address,
};

on_both_transports! {
    the_server_of_a_loop_is_killed,
    a_closing_server_ends_its_calls,
    a_closing_client_ends_its_handlers,
    a_client_dies_under_many_open_reads,
    a_stopped_server_touches_no_loan_after_its_call,
    large_replies_to_cancelled_calls_are_freed,
    what_is_held_for_a_stopped_client_expires,
    transfers_to_a_stopped_client_leave_room_for_others,
    long_arguments_of_cancelled_calls_are_freed,
    a_storm_of_clients_a_third_of_which_die,
    visitors_leave_nothing_behind,
}

/// Pulls the whole loan, a mebibyte at a time and all at once, and replies with the sum of its bytes.
const SUM: Method<Bulk, Option<u64>> = Method::new("sum");
const SCRIBBLE: Method<Bulk, bool> = Method::new("scribble");
const LARGE: Method<(), Bytes> = Method::new("large");

async fn sum<S>(call: Call<S>, bulk: Bulk) -> Option<u64> {
    let pulls = (0..bulk.len())
        .step_by(MIB)
        .map(|start| call.pull(&bulk, start..bulk.len().min(start + MIB), Vec::new()));
    join_all(pulls)
        .await
        .into_iter()
        .map(|part| Some(part.ok()?.iter().map(|&byte| u64::from(byte)).sum::<u64>()))
        .sum()
}

#[test]
#[ignore = "a child process of other tests"]
fn serving() {
    play(async |endpoint| {
        let scribble = async |call: Call<_>, bulk: Bulk| {
            call.push(&bulk, 0..bulk.len(), vec![0xbb; bulk.len()]).await.is_ok()
        };
        server().handle(SUM, sum).handle(SCRIBBLE, scribble).serve(&endpoint).await.unwrap();
    });
}

/// Is told a server and a method, and calls that for ever.
#[test]
#[ignore = "a child process of other tests"]
fn calling() {
    play(async |endpoint| {
        let order = listen();
        let (server, method) = order.split_once(' ').unwrap();
        let client = Client::new(&endpoint, server.parse().unwrap()).with_timeout(LIMIT);
        let callers = (0..4).map(async |_| {
            loop {
                match method {
                    "sum" => drop(client.call_with(SUM, vec![1; 8 * MIB], Access::Read, |bulk| bulk).await),
                    "scribble" => {
                        drop(client.call_with(SCRIBBLE, vec![0; 8], Access::Write, |bulk| bulk).await)
                    }
                    _ => drop(client.with_timeout(30 * MOMENT).call(LARGE, &()).await),
                }
            }
        });
        join_all(callers).await;
    });
}

/// Counts the handlers, or the replies, that exist.
#[derive(Default)]
struct Census {
    born: AtomicUsize,
    alive: AtomicUsize,
}

struct Counted(std::sync::Arc<Census>);

impl Counted {
    fn new(census: &std::sync::Arc<Census>) -> Counted {
        census.alive.fetch_add(1, SeqCst);
        census.born.fetch_add(1, SeqCst);
        Counted(census.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.alive.fetch_sub(1, SeqCst);
    }
}

fn counting_server() -> Server<std::sync::Arc<Census>> {
    Server::new(std::sync::Arc::<Census>::default())
        .handle(ECHO, async |_, bytes| bytes)
        .handle(SUM, async |call, bulk| {
            let _counted = Counted::new(call.state());
            sum(call, bulk).await
        })
        .handle(LARGE, async |call, ()| {
            let _counted = Counted::new(call.state());
            Bytes::from(vec![0; 4 * MIB])
        })
}

async fn the_server_of_a_loop_is_killed(transport: Transport) {
    let ([endpoint], mut child) = (endpoints(transport), Child::start("rpc_faults::serving", transport));
    let (client, replies) =
        (Client::new(&endpoint, child.address).with_timeout(10 * LIMIT), AtomicUsize::new(0));
    let calls = async {
        loop {
            client.call(ECHO, &"again".into()).await?;
            replies.fetch_add(1, SeqCst);
        }
    };
    let held = spawn_hold(&client);
    let (ended, ()): (Result<(), _>, _) = tokio::join!(calls, async {
        until(|| replies.load(SeqCst) > 1000).await;
        child.kill();
    });
    assert!(matches!(ended, Err(rpc::Error::Link(Error::Lost(..) | Error::Unreachable(_)))), "{ended:?}");
    assert_eq!(held.await.unwrap(), Err(Error::Lost(child.address, Outcome::Unknown).into()));

    let _child = Child::start_at("rpc_faults::serving", transport, child.address);
    round_trip(&client).await;
    let (nobody, _vacant) = vacant_address();
    assert_eq!(
        Client::new(&endpoint, nobody).call(HOLD, &None).await,
        Err(Error::Unreachable(nobody).into())
    );
}

async fn a_closing_server_ends_its_calls(transport: Transport) {
    let ([here, there], server) = (endpoints(transport), server());
    let serving = tokio::spawn(server.serve(&there));
    let held = spawn_hold(&Client::new(&here, there.address()).with_timeout(10 * LIMIT));
    until(|| server.state().running.load(SeqCst) == 1).await;
    there.close();
    assert_eq!(held.await.unwrap(), Err(Error::Lost(there.address(), Outcome::Unknown).into()));
    assert!(matches!(serving.await.unwrap(), Err(Error::Cancelled(_))));
}

async fn a_closing_client_ends_its_handlers(transport: Transport) {
    let ([leaver], server) =
        (endpoints(transport), server().limits(Limits { calls: 2, ..Limits::default() }));
    let stayer = start(&server, transport);
    let held = [(); 5].map(|()| spawn_hold(&Client::new(&leaver, stayer.server()).with_timeout(10 * LIMIT)));
    until(|| server.state().running.load(SeqCst) == 2).await;
    leaver.close();
    assert!(
        join_all(held)
            .await
            .into_iter()
            .all(|call| matches!(call.unwrap(), Err(rpc::Error::Link(Error::Cancelled(_)))))
    );
    round_trip(&stayer).await;
    until(|| server.state().running.load(SeqCst) == 0).await;
}

async fn a_client_dies_under_many_open_reads(transport: Transport) {
    let (server, mut rng) = (counting_server(), fastrand::Rng::with_seed(3));
    let (bystander, census) = (start(&server, transport), server.state());
    for _ in 0..5 {
        let (mut child, born) = (Child::start("rpc_faults::calling", transport), census.born.load(SeqCst));
        child.tell(format_args!("{} sum", bystander.server()));
        let moment = born + rng.usize(1..10);
        until(|| census.born.load(SeqCst) >= moment).await;
        let call = bystander.call_with(SUM, vec![2; 3 * MIB], Access::Read, |bulk| bulk);
        assert_eq!(tokio::join!(call, async { child.kill() }).0.unwrap().0, Some(6 * MIB as u64));
        until(|| census.alive.load(SeqCst) == 0).await;
    }
}

async fn a_stopped_server_touches_no_loan_after_its_call(transport: Transport) {
    let ([endpoint], child) = (endpoints(transport), Child::start("rpc_faults::serving", transport));
    let client = Client::new(&endpoint, child.address).with_timeout(LIMIT);
    for pause in 0..8 {
        round_trip(&client).await;
        let hasty = client.with_timeout(MOMENT);
        let (ended, ()) =
            tokio::join!(hasty.call_with(SCRIBBLE, vec![0; 16 * MIB], Access::Write, |bulk| bulk), async {
                tokio::time::sleep(MOMENT * pause / 8).await;
                child.stop();
            });
        let mut memory = ended.map_or_else(|failed| failed.buffer, |(_, memory)| memory);
        memory.fill(0xdd);
        child.resume();
        let (total, _) = client.call_with(SUM, vec![3; MIB], Access::Read, |bulk| bulk).await.unwrap();
        assert!(total == Some(3 * MIB as u64) && memory.iter().all(|&byte| byte == 0xdd));
    }
}

/// A reply that was never freed would keep its place in the server's limits, or in the client's budget.
async fn large_replies_to_cancelled_calls_are_freed(transport: Transport) {
    let server = server().handle(LARGE, async |_, ()| vec![0; 4 * MIB].into());
    let server = server.limits(Limits { calls: 1, ..Limits::default() });
    let endpoint = builder(transport).receive_budget(16 << 10).bind().unwrap();
    let [there] = endpoints(transport);
    tokio::spawn(server.serve(&there));
    let client = Client::new(&endpoint, there.address()).with_timeout(10 * LIMIT);
    let (mut rng, short) = (fastrand::Rng::with_seed(5), Bytes::from(pattern(0, 3000)));
    for round in 0..200 {
        let call = async {
            if round % 2 == 0 { client.call(LARGE, &()).await } else { client.call(ECHO, &short).await }
        };
        let mut call = std::pin::pin!(call);
        let _ = futures_util::future::poll_immediate(&mut call).await;
        std::thread::sleep(std::time::Duration::from_micros(rng.u64(..1000)));
    }
    round_trip(&client).await;
    // This leaves at once only if the client has room for it, and otherwise waits for a receive.
    there.peer(endpoint.address()).send(1, short).await.unwrap();
}

async fn what_is_held_for_a_stopped_client_expires(transport: Transport) {
    let server = counting_server().limits(Limits { calls: 2, ..Limits::default() });
    let (bystander, mut child) = (start(&server, transport), Child::start("rpc_faults::calling", transport));
    child.tell(format_args!("{} large", bystander.server()));
    until(|| server.state().born.load(SeqCst) > 8).await;
    child.stop();
    // Its unsent replies fill the server's limit, until their deadlines.
    round_trip(&bystander).await;
    round_trip(&bystander).await;
}

async fn transfers_to_a_stopped_client_leave_room_for_others(transport: Transport) {
    let ([here, there], (lend, mut loans)) = (endpoints(transport), tokio::sync::mpsc::unbounded_channel());
    let server = Server::new(()).handle(ECHO, async |_, bytes| bytes).handle(SCRIBBLE, move |call, bulk| {
        lend.send((call, bulk)).unwrap();
        std::future::pending()
    });
    tokio::spawn(server.serve(&there));
    let mut child = Child::start("rpc_faults::calling", transport);
    child.tell(format_args!("{} scribble", there.address()));
    let (call, bulk) = loans.recv().await.unwrap();
    child.stop();

    // As many as the endpoint will take for one peer.
    let mut pushes = Vec::new();
    let refused = loop {
        let mut push = call.push(&bulk, 0..1, "x");
        match (&mut push).now_or_never() {
            None => pushes.push(push),
            Some(ended) => break ended.unwrap_err().error,
        }
    };
    assert!(refused == Error::Full && pushes.len() > 1 << 18);

    let (long, region) = (Bytes::from(pattern(0, 10_000)), here.expose_read_only("readable"));
    assert_eq!(Client::new(&here, there.address()).call(ECHO, &long).await.unwrap(), long);
    assert_eq!(there.remote(region.handle()).read(0..8, Vec::new()).await.unwrap(), b"readable");
    there.close();
}

/// Arguments that nothing received would stay in the server's budget.
async fn long_arguments_of_cancelled_calls_are_freed(transport: Transport) {
    let ([here], there) = (endpoints(transport), builder(transport).receive_budget(16 << 10).bind().unwrap());
    // It gives up after the server has asked for the arguments, and before they can have come.
    let server = server().middleware(async |call, next| {
        if call.metadata().is_empty() {
            return next.run().await;
        }
        next.run().now_or_never().expect("as this test intends")
    });
    tokio::spawn(server.serve(&there));
    let (client, long) =
        (Client::new(&here, there.address()).with_timeout(LIMIT), Bytes::from(pattern(0, 8000)));
    round_trip(&client).await;
    for _ in 0..100 {
        let _ = client.with_metadata([("give up", "")]).call(ECHO, &long).await;
    }
    round_trip(&client).await;
    // This leaves at once only if the server has room for it, and otherwise waits for a receive.
    here.peer(there.address()).send(1, long).await.unwrap();
}

#[test]
#[ignore = "a child process of other tests"]
fn storming() {
    play(async |endpoint| {
        let (server, transport) =
            (listen().parse().unwrap(), if listen() == "Shm" { Transport::Shm } else { Transport::Tcp });
        drop(endpoint);
        let clients =
            endpoints::<25>(transport).map(|endpoint| Client::new(&endpoint, server).with_timeout(LIMIT));
        crate::support::say("dialling");
        let calls =
            clients.iter().map(|client| client.call_with(SUM, vec![1; MIB], Access::Read, |bulk| bulk));
        assert!(join_all(calls).await.into_iter().all(|reply| reply.unwrap().0 == Some(MIB as u64)));
        crate::support::say("served");
    });
}

/// A link is a socket on either transport. Other descriptors are opened once, on first need.
fn sockets(child: &Child) -> usize {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", child.id())).unwrap();
    let targets = descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

async fn a_storm_of_clients_a_third_of_which_die(transport: Transport) {
    let ([endpoint], server) = (endpoints(transport), Child::start("rpc_faults::serving", transport));
    let client = Client::new(&endpoint, server.address).with_timeout(LIMIT);
    client.call_with(SUM, vec![1; MIB], Access::Read, |bulk| bulk).await.unwrap();
    let before = sockets(&server);
    let mut children: Vec<_> = (0..9).map(|_| Child::start("rpc_faults::storming", transport)).collect();
    children.iter_mut().for_each(|child| child.tell(format_args!("{}\n{transport:?}", server.address)));
    children.drain(..3).for_each(|mut doomed| assert_eq!(doomed.hear(), "dialling"));
    children
        .into_iter()
        .for_each(|mut child| assert_eq!([child.hear(), child.hear()], ["dialling", "served"]));
    until(|| sockets(&server) <= before).await;
    round_trip(&client).await;
}

fn private_kib(child: &Child) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

async fn visitors_leave_nothing_behind(transport: Transport) {
    let server = Child::start("rpc_faults::serving", transport);
    let visit = async |count| {
        for _ in 0..count {
            let [endpoint] = endpoints(transport);
            let client = Client::new(&endpoint, server.address).with_timeout(LIMIT);
            let _ = futures_util::future::poll_immediate(client.call(HOLD, &None)).await;
            round_trip(&client).await;
        }
    };
    visit(1).await;
    let before = sockets(&server);
    visit(1000).await;
    until(|| sockets(&server) <= before).await;
    let level = private_kib(&server);
    visit(9000).await;
    until(|| sockets(&server) <= before).await;
    // The latest departures are remembered, in a few hundred KiB.
    let growth = private_kib(&server).saturating_sub(level);
    println!("the server grew by {growth} KiB");
    assert!(growth < 9000 * 128 / 1024);
}
