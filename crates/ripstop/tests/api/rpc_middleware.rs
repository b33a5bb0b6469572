//! Metadata on calls, and middleware around handlers.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use bytes::Bytes;
use ripstop::group::{Collective, Group};
use ripstop::rpc::{self, Call, Client, METADATA_MAX, Method, Next, Reply, Server};
use ripstop::{Address, Outcome, Transport};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::rpc::{ECHO, HOLD, Probe, round_trip, server, spawn_hold, start};
use crate::support::{LIMIT, MIB, MOMENT, endpoints, on_both_transports, pattern, until};

on_both_transports! {
    metadata_reaches_a_handler_and_goes_no_further,
    metadata_up_to_the_limit_goes_with_arguments_of_any_size,
    middleware_nests_and_sees_every_ending,
    a_refused_call_does_not_run,
    middleware_that_panics_or_hangs_fails_one_call,
    a_call_that_middleware_runs_in_a_task_of_its_own_is_still_dropped,
    a_client_that_leaves_before_its_arguments_are_fetched_has_cancelled,
    a_collective_carries_its_metadata_down_the_tree,
}

/// Replies with the metadata that it got, or that the server at this address gets from it.
const PAIRS: Method<(Option<Address>, Bytes), String> = Method::new("pairs");

async fn pairs(call: Call<()>, (next, _): (Option<Address>, Bytes)) -> String {
    match next {
        Some(next) => Client::new(call.endpoint(), next).call(PAIRS, &(None, Bytes::new())).await.unwrap(),
        None => call.metadata().iter().map(|(key, value)| format!("{key}={value};")).collect(),
    }
}

async fn check_token<S: Send + Sync + 'static>(call: Call<S>, next: Next<S>) -> Reply {
    match call.metadata().get("token") {
        Some("right") => next.run().await,
        Some(other) => next.refuse(other),
        None => next.refuse("no token"),
    }
}

async fn metadata_reaches_a_handler_and_goes_no_further(transport: Transport) {
    let plain = start(&Server::new(()).handle(PAIRS, pairs), transport);
    let first = plain.with_metadata([("b", "1"), ("é", "")]);
    let second = first.with_metadata([("b", "2"), ("a", "3")]).with_timeout(LIMIT);
    for (client, expected) in [(&first, "b=1;é=;"), (&second, "a=3;b=2;é=;"), (&plain, "")] {
        assert_eq!(client.call(PAIRS, &(None, Bytes::new())).await.unwrap(), expected);
    }
    assert_eq!(first.call(PAIRS, &(Some(first.server()), Bytes::new())).await.unwrap(), "");
    assert!(!format!("{:?}", plain.with_metadata([("token", "hidden")])).contains("hidden"));
}

async fn metadata_up_to_the_limit_goes_with_arguments_of_any_size(transport: Transport) {
    let (client, value) =
        (start(&Server::new(()).handle(PAIRS, pairs), transport), "v".repeat(METADATA_MAX - 4));
    for len in (2020..2040).chain([0, MIB]) {
        let reply = client.with_metadata([("k", &value)]).call(PAIRS, &(None, pattern(0, len).into())).await;
        assert_eq!(reply.unwrap(), format!("k={value};"));
    }
    let error = client.with_metadata([("kk", &value)]).call(PAIRS, &(None, Bytes::new())).await.unwrap_err();
    assert_eq!(
        (error.outcome(), error),
        (Outcome::NeverLeft, rpc::Error::MetadataTooLarge(METADATA_MAX + 1))
    );
}

/// Two middlewares that report each ending, and how many handlers are still running by then.
fn reporting(mut server: Server<Probe>) -> (Server<Probe>, UnboundedReceiver<String>) {
    let (report, reports) = unbounded_channel();
    for name in ["outer", "inner"] {
        let report = report.clone();
        server = server.middleware(move |call, next| {
            let report = report.clone();
            async move {
                assert!(
                    call.client() != call.endpoint().address()
                        && call.deadline() < Instant::now() + 2 * LIMIT
                );
                let (reply, running) = (next.run().await, call.state().running.load(SeqCst));
                report.send(format!("{name}: {} {:?} {running}", call.method(), reply.ending())).unwrap();
                reply
            }
        });
    }
    (server, reports)
}

async fn middleware_nests_and_sees_every_ending(transport: Transport) {
    const PANIC: Method<(), ()> = Method::new("panic");
    let (server, mut reports) = reporting(server());
    let server = server.handle(PANIC, async |_, ()| panic!("as this test intends"));
    let client = start(&server, transport);
    let mut expect = async |report: &str| {
        for name in ["inner", "outer"] {
            assert_eq!(reports.recv().await.unwrap(), format!("{name}: {report} 0"));
        }
    };
    round_trip(&client).await;
    expect("echo Answered").await;
    assert_eq!(client.call(PANIC, &()).await, Err(rpc::Error::Panicked("panic")));
    expect("panic Failed").await;
    assert_eq!(client.call(Method::<u8, ()>::new("panic"), &1).await, Err(rpc::Error::BadArguments("panic")));
    expect("panic Refused").await;

    let held = spawn_hold(&client);
    until(|| server.state().running.load(SeqCst) == 1).await;
    held.abort();
    expect("hold Cancelled").await;
    // On a slow machine a call may expire before it starts.
    while server.state().started.load(SeqCst) < 2 {
        client.with_timeout(10 * MOMENT).call(HOLD, &None).await.unwrap_err();
    }
    expect("hold Expired").await;
}

async fn a_refused_call_does_not_run(transport: Transport) {
    let server = server().middleware(check_token);
    let client = start(&server, transport);
    let error = client.call(HOLD, &None).await.unwrap_err();
    assert_eq!((error.outcome(), error), (Outcome::NeverLeft, rpc::Error::Refused("no token".into())));
    let (wordy, long) = (client.with_metadata([("token", "€".repeat(500))]), Bytes::from(pattern(0, MIB)));
    assert_eq!(wordy.call(ECHO, &long).await, Err(rpc::Error::Refused("€".repeat(341))));
    assert!(client.with_metadata([("token", "right")]).call(ECHO, &long).await.unwrap() == long);
    assert_eq!((server.state().started.load(SeqCst), server.counters().refused), (0, 2));
}

async fn middleware_that_panics_or_hangs_fails_one_call(transport: Transport) {
    let server = server().middleware(async |call, next| match call.metadata().get("fault") {
        Some("panic") => panic!("as this test intends"),
        Some(_) => std::future::pending().await,
        None => next.run().await,
    });
    let client = start(&server, transport);
    let faulty = |fault| client.with_metadata([("fault", fault)]);
    assert_eq!(faulty("panic").call(HOLD, &None).await, Err(rpc::Error::Panicked("hold")));
    let hung = spawn_hold(&faulty("hang"));
    until(|| server.counters().running == 1).await;
    round_trip(&client).await;
    hung.abort();
    until(|| server.counters().cancelled == 1).await;
}

async fn a_call_that_middleware_runs_in_a_task_of_its_own_is_still_dropped(transport: Transport) {
    let (server, mut reports) =
        reporting(server().middleware(async |_, next| tokio::spawn(next.run()).await.unwrap()));
    let [here, there] = endpoints(transport);
    let (serving, client) = (tokio::spawn(server.serve(&there)), Client::new(&here, there.address()));
    let mut expect = async |ending: &str| {
        for name in ["inner", "outer"] {
            assert_eq!(reports.recv().await.unwrap(), format!("{name}: hold {ending} 0"));
        }
    };
    let held = spawn_hold(&client);
    until(|| server.state().running.load(SeqCst) == 1).await;
    held.abort();
    expect("Cancelled").await;

    let _held = spawn_hold(&client);
    until(|| server.state().running.load(SeqCst) == 1).await;
    serving.abort();
    expect("Cancelled").await;
}

async fn a_client_that_leaves_before_its_arguments_are_fetched_has_cancelled(transport: Transport) {
    let [here, there] = endpoints(transport);
    let leaving = here.clone();
    // Blocking keeps the server from hearing of the departure until the fetch has failed.
    let server = server().middleware(move |_, next| {
        leaving.close();
        std::future::ready(ripstop::block_on(next.run()))
    });
    tokio::spawn(server.serve(&there));
    Client::new(&here, there.address()).call(ECHO, &pattern(0, MIB).into()).await.unwrap_err();
    until(|| server.counters().running == 0).await;
    assert_eq!((server.counters().cancelled, server.counters().refused), (1, 0));
}

async fn a_collective_carries_its_metadata_down_the_tree(transport: Transport) {
    const COUNT: Collective<(), usize> = Collective::new("count", |a, b| a + b);
    // More than one member calls directly.
    let members = endpoints::<10>(transport);
    let server = Server::new(()).handle_collective(COUNT, async |_, ()| 1).middleware(check_token);
    members.iter().for_each(|member| drop(tokio::spawn(server.serve(member))));
    let named = || Group::named("guarded");
    let mut groups = vec![named().create(&members[0]).unwrap()];
    for member in &members[1..] {
        groups.push(named().join(member, members[0].address()).await.unwrap());
    }
    until(|| groups[0].view().members.len() == 10).await;
    let view = groups[0].view();
    let with =
        async |token: &str| view.call_with_metadata(&members[0], COUNT, &(), [("token", token)], LIMIT).await;
    assert_eq!(with("right").await.unwrap().value, Some(10));
    assert_eq!(with("wrong").await.unwrap().missing.len(), 10);
    assert!(matches!(with(&"x".repeat(METADATA_MAX)).await, Err(rpc::Error::MetadataTooLarge(_))));

    // Both kinds of call can move to another thread.
    let endpoint = members[0].clone();
    let spawned = tokio::spawn(async move {
        let plain = view.call(&endpoint, COUNT, &(), LIMIT).await.unwrap();
        (
            plain.value,
            view.call_with_metadata(&endpoint, COUNT, &(), [("token", "right")], LIMIT).await.unwrap().value,
        )
    });
    assert_eq!(spawned.await.unwrap(), (None, Some(10)));
}
