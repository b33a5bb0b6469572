//! Calls that work, and a server's limits.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use ripstop::rpc::{self, Bulk, Call, Client, Limits, Method, SIZE_MAX, Server};
use ripstop::{Access, Address, Denial, Endpoint, Error, Outcome, Transport};
use tokio::sync::Semaphore;

use crate::support::{LIMIT, MIB, MOMENT, endpoints, on_both_transports, pattern, until};

on_both_transports! {
    arguments_and_replies_may_have_any_size,
    a_bad_call_is_an_error_for_that_call_alone,
    a_loan_is_reached_in_any_part_and_ends_with_its_call,
    deadlines_and_cancellation_reach_down_a_chain_of_calls,
    calls_beyond_the_limits_wait_and_run_once,
    bytes_count_against_the_limits,
    one_client_at_its_limit_does_not_hold_up_another,
    shutting_down_answers_what_was_taken,
    calls_are_refused_after_shutting_down_until_another_server_comes,
    calls_that_expired_while_the_server_was_busy_do_not_run,
    an_overloaded_server_skips_the_calls_whose_deadlines_pass,
    a_large_loan_holds_up_no_light_call,
    calls_and_replies_pass_bulk_data,
    long_arguments_pass_the_bulk_data_of_both_sides,
    long_arguments_leave_although_their_call_is_not_polled,
    one_server_spreads_over_threads,
}

pub const ECHO: Method<Bytes, Bytes> = Method::new("echo");
/// Waits for a permit.
pub const HOLD: Method<Option<Bulk>, ()> = Method::new("hold");
/// Calls `HOLD` there, and never replies.
const FORWARD: Method<Address, ()> = Method::new("forward");
const TIME_LEFT: Method<Option<Address>, Duration> = Method::new("time_left");

/// What handlers have done.
pub struct Probe {
    pub started: AtomicUsize,
    pub running: AtomicUsize,
    most_running: AtomicUsize,
    pub permits: Semaphore,
}

struct Running<'a>(&'a Probe);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

async fn hold(call: Call<Probe>, _: Option<Bulk>) {
    let probe = call.state();
    probe.most_running.fetch_max(probe.running.fetch_add(1, SeqCst) + 1, SeqCst);
    probe.started.fetch_add(1, SeqCst);
    let _running = Running(probe);
    probe.permits.acquire().await.unwrap().forget();
}

pub fn server() -> Server<Probe> {
    let (started, running, most_running) = Default::default();
    Server::new(Probe { started, running, most_running, permits: Semaphore::new(0) })
        .handle(ECHO, async |_, bytes| bytes)
        .handle(HOLD, hold)
        .handle(FORWARD, async |call, next| drop(Client::new(call.endpoint(), next).call(HOLD, &None).await))
        .handle(TIME_LEFT, async |call, next| match next {
            Some(next) => Client::new(call.endpoint(), next)
                .with_timeout(10 * LIMIT)
                .call(TIME_LEFT, &None)
                .await
                .unwrap(),
            None => call.deadline() - Instant::now(),
        })
}

/// Serves on a new endpoint, and returns a client on another.
pub fn start<S: Send + Sync + 'static>(server: &Server<S>, transport: Transport) -> Client {
    let [here, there] = endpoints(transport);
    tokio::spawn(server.serve(&there));
    Client::new(&here, there.address()).with_timeout(LIMIT)
}

/// Calls are taken in order, so after this the server has seen all that the client has sent.
pub async fn round_trip(client: &Client) {
    assert_eq!(client.call(ECHO, &"ping".into()).await.unwrap(), "ping");
}

pub fn spawn_hold(client: &Client) -> tokio::task::JoinHandle<Result<(), rpc::Error>> {
    let client = client.clone();
    tokio::spawn(async move { client.call(HOLD, &None).await })
}

async fn arguments_and_replies_may_have_any_size(transport: Transport) {
    let client = start(&server(), transport);
    let calls = [0, 1, 70_000, 9 * MIB].into_iter().chain(4070..4100).map(async |len| {
        let bytes = Bytes::from(pattern(len as u64, len));
        assert!(client.call(ECHO, &bytes).await.unwrap() == bytes);
    });
    join_all(calls).await;
    assert!(matches!(client.call(ECHO, &vec![0; SIZE_MAX].into()).await, Err(rpc::Error::TooLarge(_))));
}

async fn a_bad_call_is_an_error_for_that_call_alone(transport: Transport) {
    const PANIC: Method<bool, ()> = Method::new("panic");
    const HUGE: Method<(), Bytes> = Method::new("huge");
    let server =
        server().handle(HUGE, async |_, ()| vec![0; SIZE_MAX].into()).handle(PANIC, async |_, later| {
            if later {
                tokio::task::yield_now().await;
            }
            panic!("as this test intends");
        });
    let client = start(&server, transport);
    let bystander = spawn_hold(&client);
    let errors = [
        client.call(Method::<(), ()>::new("absent"), &()).await.unwrap_err(),
        client.call(Method::<u8, ()>::new("panic"), &7).await.unwrap_err(),
        client.call(Method::<(bool, bool), ()>::new("panic"), &(true, true)).await.unwrap_err(),
        client.call(PANIC, &false).await.unwrap_err(),
        client.call(PANIC, &true).await.unwrap_err(),
        client.call(Method::<Bytes, ()>::new("echo"), &"x".into()).await.unwrap_err(),
        client.call(HUGE, &()).await.unwrap_err(),
    ];
    use rpc::Error::*;
    let [misfit, panicked] = [BadArguments("panic"), Panicked("panic")];
    let expected = [
        UnknownMethod("absent"),
        misfit.clone(),
        misfit,
        panicked.clone(),
        panicked,
        BadReply("echo"),
        BadReply("huge"),
    ];
    assert_eq!(errors, expected);
    assert_eq!(
        errors.map(|error| error.outcome() == Outcome::NeverLeft),
        [true, true, true, false, false, false, false]
    );
    server.state().permits.add_permits(1);
    assert_eq!(bystander.await.unwrap(), Ok(()));
}

async fn a_loan_is_reached_in_any_part_and_ends_with_its_call(transport: Transport) {
    /// Copies the second half over the first, and returns the handle.
    const FOLD: Method<Bulk, Option<Bulk>> = Method::new("fold");
    let server = Server::new(()).handle(FOLD, async |call: Call<()>, bulk| {
        let half = call.pull(&bulk, bulk.len() / 2..bulk.len(), Vec::new()).await;
        if half.as_ref().is_err_and(|failed| matches!(failed.error, Error::Denied(Denial::Revoked, _))) {
            return None;
        }
        Some(call.push(&bulk, 0..bulk.len() / 2, half.unwrap()).await.map(|_| bulk).unwrap())
    });
    let (client, half) = (start(&server, transport), pattern(1, MIB));
    let memory = [vec![0; MIB], half.clone()].concat();
    let (bulk, memory) = client.call_with(FOLD, memory, Access::ReadWrite, |bulk| bulk).await.unwrap();
    assert!(memory == half.repeat(2));
    assert_eq!(client.call(FOLD, &bulk.unwrap()).await, Ok(None));

    let failed = client.call_with_read_only(FOLD, "constant", |bulk| bulk).await.unwrap_err();
    assert_eq!((failed.error, failed.buffer), (rpc::Error::Panicked("fold"), "constant"));
}

async fn deadlines_and_cancellation_reach_down_a_chain_of_calls(transport: Transport) {
    let far = server();
    let (client, next) = (start(&server(), transport), start(&far, transport).server());
    assert!(client.call(TIME_LEFT, &Some(next)).await.unwrap() < 2 * LIMIT);

    let running = || far.state().running.load(SeqCst);
    tokio::select! {
        _ = client.call(FORWARD, &next) => unreachable!("it has no permit"),
        () = until(|| running() == 1) => {}
    }
    until(|| running() == 0).await;

    let late = client.with_timeout(MOMENT).call(HOLD, &None).await;
    assert_eq!(late, Err(Error::TimedOut(Outcome::Unknown).into()));
    let too_late = client.with_deadline(Instant::now()).call(HOLD, &None).await;
    assert_eq!(too_late, Err(Error::TimedOut(Outcome::NeverLeft).into()));
    round_trip(&client).await;
}

async fn calls_beyond_the_limits_wait_and_run_once(transport: Transport) {
    for (limits, most, count) in [
        (Limits { calls: 5, ..Limits::default() }, 5, 1500),
        (Limits { calls_per_client: 3, ..Limits::default() }, 6, 100),
        (Limits { calls: 4, queue: 2, ..Limits::default() }, 4, 100),
    ] {
        let server = server().limits(limits);
        let (first, [other], probe) = (start(&server, transport), endpoints(transport), server.state());
        let clients = [Client::new(&other, first.server()).with_timeout(LIMIT), first];
        let calls: Vec<_> =
            clients.iter().flat_map(|client| (0..count).map(|_| spawn_hold(client))).collect();
        until(|| probe.running.load(SeqCst) >= most).await;
        assert!(matches!(
            clients[0].with_timeout(MOMENT).call(HOLD, &None).await,
            Err(rpc::Error::Link(Error::TimedOut(_)))
        ));
        probe.permits.add_permits(2 * count + 1);
        assert!(join_all(calls).await.into_iter().all(|reply| reply.unwrap().is_ok()));
        // The call that timed out may have started before its cancellation came.
        assert!((2 * count..=2 * count + 1).contains(&probe.started.load(SeqCst)));
        assert_eq!(probe.most_running.load(SeqCst), most);
    }
}

async fn bytes_count_against_the_limits(transport: Transport) {
    let three = 3 * MIB + 1000;
    for limits in [
        Limits { bytes: three, ..Limits::default() },
        Limits { bytes_per_client: three, ..Limits::default() },
    ] {
        let server = server().limits(limits);
        let (client, probe) = (start(&server, transport), server.state());
        let calls = [1, 1, 1, 1, 8, 1]
            .map(|mebibytes| client.call_with(HOLD, vec![0; mebibytes * MIB], Access::Read, Some));
        let release = async {
            // Three fit, and the large one runs alone.
            for (started, permits) in [(3, 3), (4, 1), (5, 1), (6, 1)] {
                until(|| probe.started.load(SeqCst) >= started).await;
                tokio::time::sleep(MOMENT).await;
                assert_eq!(probe.started.load(SeqCst), started);
                probe.permits.add_permits(permits);
            }
        };
        assert!(tokio::join!(join_all(calls), release).0.iter().all(Result::is_ok));
    }
}

async fn one_client_at_its_limit_does_not_hold_up_another(transport: Transport) {
    let server = server().limits(Limits { calls_per_client: 2, ..Limits::default() });
    let (greedy, [other]) = (start(&server, transport), endpoints(transport));
    let _calls = [(); 50].map(|()| spawn_hold(&greedy));
    until(|| server.state().running.load(SeqCst) == 2).await;
    round_trip(&Client::new(&other, greedy.server())).await;
}

async fn shutting_down_answers_what_was_taken(transport: Transport) {
    let ([here, there], server) = (endpoints(transport), server());
    let (serving, client) = (tokio::spawn(server.serve(&there)), Client::new(&here, there.address()));
    assert!(matches!(server.serve(&there).await, Err(Error::Invalid(_))));
    drop(there);
    let taken = spawn_hold(&client);
    until(|| server.state().running.load(SeqCst) == 1).await;
    server.shut_down();
    assert_eq!(client.call(HOLD, &None).await, Err(rpc::Error::ShuttingDown));
    assert!(!serving.is_finished());
    server.state().permits.add_permits(1);
    assert_eq!((taken.await.unwrap(), serving.await.unwrap()), (Ok(()), Ok(())));
}

async fn calls_are_refused_after_shutting_down_until_another_server_comes(transport: Transport) {
    let ([here, there], first) = (endpoints(transport), server());
    let (serving, client) = (tokio::spawn(first.serve(&there)), Client::new(&here, there.address()));
    round_trip(&client).await;
    first.shut_down();
    serving.await.unwrap().unwrap();
    let refused = join_all((0..2000).map(|_| client.call(HOLD, &None))).await;
    assert!(refused.iter().all(|it| *it == Err(rpc::Error::ShuttingDown)));
    tokio::spawn(server().serve(&there));
    round_trip(&client).await;
}

async fn calls_that_expired_while_the_server_was_busy_do_not_run(transport: Transport) {
    let ([here, there], server) = (endpoints(transport), server());
    let (serving, client) = (server.serve(&there), Client::new(&here, there.address()));
    let hasty = client.with_timeout(10 * MOMENT);
    assert!(join_all((0..1000).map(|_| hasty.call(HOLD, &None))).await.iter().all(Result::is_err));
    // It follows the cancellations.
    here.peer(there.address()).send(0, "last").await.unwrap();
    there.receive(0).await.unwrap();
    tokio::spawn(serving);
    round_trip(&client).await;
    assert_eq!(server.state().started.load(SeqCst), 0);
}

async fn an_overloaded_server_skips_the_calls_whose_deadlines_pass(transport: Transport) {
    const WORK: Method<(), ()> = Method::new("work");
    let server = Server::new(AtomicUsize::new(0)).handle(ECHO, async |_, bytes| bytes).handle(
        WORK,
        async |call, ()| {
            call.state().fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(10));
        },
    );
    let client = start(&server, transport);
    round_trip(&client).await;
    let hasty = client.with_deadline(Instant::now() + Duration::from_millis(200));
    join_all((0..1000).map(|_| hasty.call(WORK, &()))).await;
    round_trip(&client).await;
    // Twenty fit in the time, and a few more if the calls were slow to arrive.
    assert!(server.state().load(SeqCst) <= 200, "{:?} ran", server.state());
}

async fn a_large_loan_holds_up_no_light_call(transport: Transport) {
    let server = server().limits(Limits { bytes: MIB, bytes_per_client: MIB, ..Limits::default() });
    let (client, [other]) = (start(&server, transport), endpoints(transport));
    let loans = [(); 2].map(|()| client.call_with(HOLD, vec![0; 2 * MIB], Access::Read, Some));
    let pings = async {
        until(|| server.state().running.load(SeqCst) == 1).await;
        round_trip(&client).await;
        round_trip(&Client::new(&other, client.server())).await;
        assert_eq!(server.state().started.load(SeqCst), 1);
        server.state().permits.add_permits(2);
    };
    assert!(tokio::join!(join_all(loans), pings).0.iter().all(Result::is_ok));
}

async fn calls_and_replies_pass_bulk_data(transport: Transport) {
    const LEN: usize = 32 * MIB;
    const TEXT: Method<usize, Bytes> = Method::new("text");
    let ([here, there], data) = (endpoints(transport), Bytes::from(vec![1; LEN]));
    let regions = [&here, &there].map(|endpoint| endpoint.expose(vec![0; LEN], Access::Write));
    tokio::spawn(Server::new(()).handle(TEXT, async |_, len| pattern(1, len).into()).serve(&there));
    let client = Client::new(&here, there.address());
    client.call(TEXT, &0).await.unwrap();

    // Far more than could be written in the time of a few calls, both ways.
    let remotes = [here.remote(regions[1].handle()), there.remote(regions[0].handle())];
    let writes = remotes.map(|remote| Vec::from_iter((0..1000).map(|_| remote.write(0..LEN, data.clone()))));
    for len in [0, 3000, 100_000, 2 * MIB] {
        assert_eq!(client.call(TEXT, &len).await.unwrap(), pattern(1, len));
    }
    assert!(writes.map(|mut writes| writes.pop().unwrap().cancel()).iter().all(Result::is_err));
}

async fn long_arguments_pass_the_bulk_data_of_both_sides(transport: Transport) {
    const LEN: usize = 32 * MIB;
    let ([here, there], data) = (endpoints(transport), Bytes::from(vec![1; LEN]));
    let regions = [&here, &there].map(|endpoint| endpoint.expose(vec![0; LEN], Access::Write));
    tokio::spawn(server().serve(&there));
    let client = Client::new(&here, there.address()).with_timeout(LIMIT);
    round_trip(&client).await;

    let remotes = [here.remote(regions[1].handle()), there.remote(regions[0].handle())];
    let writes = remotes.map(|remote| Vec::from_iter((0..1000).map(|_| remote.write(0..LEN, data.clone()))));
    for len in [5000, 100_000, 2 * MIB] {
        let bytes = Bytes::from(pattern(1, len));
        assert!(client.call(ECHO, &bytes).await.unwrap() == bytes);
    }
    assert!(writes.map(|mut writes| writes.pop().unwrap().cancel()).iter().all(Result::is_err));
}

async fn long_arguments_leave_although_their_call_is_not_polled(transport: Transport) {
    let ([endpoint, other], server) = (endpoints(transport), server());
    let bytes = Bytes::from(pattern(2, 2 * MIB));
    let servings = [&endpoint, &other].map(|endpoint| server.serve(endpoint));
    // An endpoint may call itself, and then has both ends' tags to keep apart.
    let clients = [&other, &endpoint].map(|it| Client::new(&endpoint, it.address()).with_timeout(LIMIT));
    let mut calls = [0, 0, 1, 1].map(|index| Box::pin(clients[index].call(ECHO, &bytes)));
    assert!(calls.iter_mut().all(|call| call.now_or_never().is_none()));
    let _servings = servings.map(tokio::spawn);
    until(|| server.counters().answered == 4).await;
    assert!(join_all(calls).await.into_iter().all(|reply| reply.unwrap() == bytes));
}

async fn one_server_spreads_over_threads(transport: Transport) {
    const THREAD: Method<(), String> = Method::new("thread");
    let server = Server::new(()).handle(THREAD, async |_, ()| format!("{:?}", std::thread::current().id()));
    let ([here], there): (_, Arc<[Endpoint; 3]>) = (endpoints(transport), endpoints(transport).into());
    let serving = tokio::task::spawn_blocking({
        let (server, there) = (server.clone(), there.clone());
        move || server.serve_on_threads(&*there)
    });
    let threads = join_all(
        there.iter().map(async |it| Client::new(&here, it.address()).call(THREAD, &()).await.unwrap()),
    )
    .await;
    assert_eq!(threads.iter().collect::<std::collections::HashSet<_>>().len(), 3);
    server.shut_down();
    assert_eq!(serving.await.unwrap(), Ok(()));
}

#[test]
fn a_method_with_two_handlers_is_refused() {
    let [endpoint] = endpoints(Transport::Shm);
    let refused = ripstop::block_on(server().handle(ECHO, async |_, bytes| bytes).serve(&endpoint));
    assert!(refused.unwrap_err().to_string().contains("\"echo\" has two handlers"));
}
