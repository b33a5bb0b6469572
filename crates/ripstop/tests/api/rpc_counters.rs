//! What a server counts, and floods that must stay their sender's problem.

use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use ripstop::rpc::{Client, Counters, Limits, Method, Server};
use ripstop::{Endpoint, Transport};

use crate::rpc::{ECHO, HOLD, round_trip, server, spawn_hold, start};
use crate::support::{LIMIT, MOMENT, endpoints, on_both_transports, until};

on_both_transports! {
    every_call_is_counted_once_by_how_it_ends,
    calls_that_end_before_their_first_look_are_counted,
    counters_add_up_endpoints_and_outlive_them,
    a_client_that_floods_a_server_gets_no_other_refused,
}

/// The counters that are not 0, other than `received`, which must be their sum.
fn summary(counters: Counters) -> String {
    let mut counts = serde_json::to_value(counters).unwrap().as_object().unwrap().clone();
    counts.retain(|name, count| name != "received" && count != 0);
    assert_eq!(counts.values().map(|count| count.as_u64().unwrap()).sum::<u64>(), counters.received);
    counts.sort_keys();
    counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

/// Returns when all that has been sent from one to the other has arrived.
async fn flush(from: &Endpoint, to: &Endpoint) {
    from.peer(to.address()).send(0, "last").await.unwrap();
    to.receive(0).await.unwrap();
}

async fn every_call_is_counted_once_by_how_it_ends(transport: Transport) {
    const PANIC: Method<(), ()> = Method::new("panic");
    let server = server().handle(PANIC, async |_, ()| panic!("as this test intends"));
    let server = server.limits(Limits { calls: 1, ..Limits::default() });
    let (client, of) = (start(&server, transport), |method| server.counters_by_method()[method]);
    round_trip(&client).await;
    client.call(PANIC, &()).await.unwrap_err();
    client.call(Method::<u8, ()>::new("panic"), &1).await.unwrap_err();
    client.call(Method::<(), ()>::new("absent"), &()).await.unwrap_err();
    assert_eq!(summary(server.counters()), "1 answered, 1 failed, 2 refused");
    assert_eq!([of("panic"), of("hold")].map(summary), ["1 failed, 1 refused", ""]);

    client.with_timeout(10 * MOMENT).call(HOLD, &None).await.unwrap_err();
    until(|| of("hold").expired + of("hold").cancelled == 1).await;
    let held = [(); 3].map(|()| spawn_hold(&client));
    until(|| of("hold").received == 4).await;
    client.with_timeout(10 * MOMENT).call(HOLD, &None).await.unwrap_err();
    until(|| of("hold").expired + of("hold").cancelled == 2).await;
    assert_eq!(summary(of("hold")), "2 expired, 1 running, 2 waiting");
    held.iter().for_each(|call| call.abort());
    until(|| of("hold").cancelled == 3).await;
    round_trip(&client).await;
    assert_eq!(summary(server.counters()), "2 answered, 3 cancelled, 2 expired, 1 failed, 2 refused");
}

async fn calls_that_end_before_their_first_look_are_counted(transport: Transport) {
    let ([here, there], server) = (endpoints(transport), server());
    let (serving, client) = (server.serve(&there), Client::new(&here, there.address()));
    flush(&here, &there).await;
    client.with_timeout(10 * MOMENT).call(HOLD, &None).await.unwrap_err();
    assert!(poll_immediate(client.call(HOLD, &None)).await.is_none());
    flush(&here, &there).await;
    tokio::spawn(serving);
    round_trip(&client).await;
    assert_eq!(summary(server.counters()), "1 answered, 1 cancelled, 1 expired");
}

async fn counters_add_up_endpoints_and_outlive_them(transport: Transport) {
    let ([here, there], server) = (endpoints(transport), server());
    let (serving, other) = (tokio::spawn(server.clone().serve(&there)), start(&server, transport));
    let client = Client::new(&here, there.address());
    let _held = [&client, &other].map(spawn_hold);
    join_all([&client, &other].map(round_trip)).await;
    until(|| server.counters().running == 2).await;
    serving.abort();
    assert!(serving.await.unwrap_err().is_cancelled());
    assert_eq!(summary(server.counters()), "2 answered, 1 cancelled, 1 running");
}

/// More calls than a server collects, or lets wait, are there before it first looks. The other's come behind them.
async fn a_client_that_floods_a_server_gets_no_other_refused(transport: Transport) {
    const PAUSE: Method<(), ()> = Method::new("pause");
    const FLOOD: usize = 20 * 1024;
    let server: Server<_> =
        server().handle(PAUSE, async |_, ()| tokio::time::sleep(Duration::from_millis(1)).await);
    let [greedy, modest, there] = endpoints(transport);
    let (serving, client) =
        (server.serve(&there), |from| Client::new(from, there.address()).with_timeout(LIMIT));
    let hold = async |client: Client| client.call(HOLD, &None).await;
    let mut flood = Vec::from_iter((0..FLOOD).map(|_| Box::pin(hold(client(&greedy)))));
    for call in &mut flood {
        assert!(poll_immediate(call).await.is_none());
    }
    flush(&greedy, &there).await;

    // More than may run at once, so that some need the queue.
    let modest = client(&modest);
    let calls = join_all((0..600).map(|_| modest.call(PAUSE, &())));
    let (replies, ()) = tokio::join!(calls, async { drop(tokio::spawn(serving)) });
    assert!(replies.iter().all(Result::is_ok));
    assert_eq!(modest.call(ECHO, &"ping".into()).await.unwrap(), "ping");
    until(|| server.counters_by_method()["hold"].received == FLOOD as u64).await;
    assert_eq!(summary(server.counters_by_method()["pause"]), "600 answered");
    until(|| server.counters().deferred == FLOOD as u64 - 256 - 1024).await;
}
