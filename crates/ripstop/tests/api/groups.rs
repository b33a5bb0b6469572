use std::time::Duration;

use futures_util::future::join_all;
use ripstop::group::{Builder, Change, Changes, Collective, Group};
use ripstop::rpc::Server;
use ripstop::{Endpoint, Error, Job, Transport};

use crate::support::{
    Child, LIMIT, builder, endpoints, listen, on_both_transports, play, say, until, vacant_address,
};

on_both_transports! {
    members_join_through_any_seed_and_leave,
    a_job_forms_a_group,
    a_killed_member_fails_and_its_restart_gets_its_rank,
    a_stopped_member_is_evicted_and_comes_back,
    a_member_that_hears_nobody_suspects_itself,
    a_collective_call_reduces_in_order_and_names_the_silent,
}

fn named() -> Builder {
    Group::named("test").period(Duration::from_millis(50))
}

#[test]
#[ignore = "a child process of other tests"]
fn member() {
    play(async |endpoint| {
        let group = named().join(&endpoint, listen().parse().unwrap()).await.unwrap();
        say(group.rank());
        std::mem::forget(group);
    });
}

fn admit(mut child: Child, seed: &Endpoint, rank: usize) -> Child {
    child.tell(seed.address());
    assert_eq!(child.hear(), rank.to_string());
    child
}

async fn agree(groups: &[Group], ranks: impl IntoIterator<Item = usize> + Clone) {
    let is_right = |group: &Group| group.view().members.iter().map(|member| member.rank).eq(ranks.clone());
    until(|| groups.iter().all(|group| is_right(group) && group.view() == groups[0].view())).await;
}

/// On a starved machine other things may happen first.
async fn await_change(changes: &mut Changes, wanted: impl Fn(Change) -> bool) {
    while !wanted(changes.next().await.unwrap()) {}
}

/// Each joins through the one before it.
async fn chain(endpoints: &[Endpoint], builder: &Builder) -> Vec<Group> {
    let mut groups = vec![builder.create(&endpoints[0]).unwrap()];
    for pair in endpoints.windows(2) {
        groups.push(builder.join(&pair[1], pair[0].address()).await.unwrap());
    }
    assert!(groups.iter().map(Group::rank).eq(0..endpoints.len()));
    agree(&groups, 0..endpoints.len()).await;
    groups
}

async fn members_join_through_any_seed_and_leave(transport: Transport) {
    let (endpoints, (nobody, _vacant)) = (endpoints::<5>(transport), vacant_address());
    let mut groups = chain(&endpoints, &named()).await;
    let (mut changes, before) = (groups[0].changes(), groups[0].view());
    let mut own_changes = groups[2].changes();
    groups.remove(2).leave().await;
    await_change(&mut changes, |change| matches!(change, Change::Left(member) if member.rank == 2)).await;
    agree(&groups, [0, 1, 3, 4]).await;
    assert!(groups[0].view().version > before.version && own_changes.next().await.is_none());

    assert!(matches!(named().create(&endpoints[0]), Err(Error::Invalid(_))));
    assert_eq!(named().join(&endpoints[2], nobody).await.unwrap_err(), Error::Unreachable(nobody));
    let misnamed = Group::named("tset").period(Duration::from_millis(10));
    let error = misnamed.join(&endpoints[2], endpoints[0].address()).await.unwrap_err();
    assert!(error.to_string().contains("\"tset\""), "{error}");
}

async fn a_job_forms_a_group(transport: Transport) {
    let endpoints = endpoints::<4>(transport);
    let addresses = endpoints.each_ref().map(Endpoint::address);
    let jobs = endpoints.map(|endpoint| Job::from_addresses(endpoint, addresses.into()).unwrap());
    let mut groups = join_all(jobs.iter().map(async |job| named().form(job).await.unwrap())).await;
    assert!(
        groups.iter().map(Group::rank).eq(0..4)
            && groups[3].view().members.iter().map(|it| it.address).eq(addresses)
    );
    jobs[0].endpoint().close();
    groups.remove(0);
    agree(&groups, 1..4).await;
}

async fn a_killed_member_fails_and_its_restart_gets_its_rank(transport: Transport) {
    let endpoints = endpoints::<2>(transport);
    let groups = chain(&endpoints, &named()).await;
    let mut child = admit(Child::start("groups::member", transport), &endpoints[1], 2);
    agree(&groups, 0..3).await;
    let mut changes = groups[1].changes();
    child.kill();
    await_change(
        &mut changes,
        |change| matches!(change, Change::Failed(member) if member.address == child.address),
    )
    .await;
    agree(&groups, 0..2).await;

    let _child = admit(Child::start_at("groups::member", transport, child.address), &endpoints[0], 2);
    await_change(
        &mut changes,
        |change| matches!(change, Change::Joined(member) if member.rank == 2 && member.joins > 1),
    )
    .await;
}

async fn a_stopped_member_is_evicted_and_comes_back(transport: Transport) {
    let endpoints = endpoints::<2>(transport);
    let groups = chain(&endpoints, &named()).await;
    let child = admit(Child::start("groups::member", transport), &endpoints[0], 2);
    agree(&groups, 0..3).await;
    child.stop();
    agree(&groups, 0..2).await;
    child.resume();
    agree(&groups, 0..3).await;
}

async fn a_member_that_hears_nobody_suspects_itself(transport: Transport) {
    let [endpoint] = endpoints(transport);
    let group = [named().create(&endpoint).unwrap()];
    let others = [1, 2].map(|rank| admit(Child::start("groups::member", transport), &endpoint, rank));
    agree(&group, 0..3).await;
    let mut changes = group[0].changes();
    others.iter().for_each(Child::stop);
    // Others that had stalled before they were stopped leave their last words to be heard in isolation.
    let mut last_words = Some(Change::Reconnected);
    await_change(&mut changes, |change| change == Change::Isolated).await;
    // Twice as long as an eviction would take.
    while let Ok(change) = tokio::time::timeout(Duration::from_secs(2), changes.next()).await {
        assert_eq!(change, last_words.take(), "nothing else may change");
        assert_eq!(changes.next().await, Some(Change::Isolated));
    }
    others.iter().for_each(Child::resume);
    assert_eq!(changes.next().await, Some(Change::Reconnected));
}

async fn a_collective_call_reduces_in_order_and_names_the_silent(transport: Transport) {
    /// The first of these ranks panics, and the second never answers.
    const RANKS: Collective<Option<(usize, usize)>, Vec<usize>> =
        Collective::new("ranks", |a, b| [a, b].concat());
    let endpoints: Vec<_> = (0..30).map(|_| builder(transport).bind().unwrap()).collect();
    let groups = chain(&endpoints, &Group::named("test")).await;
    for (rank, endpoint) in endpoints.iter().enumerate() {
        let server = Server::new(rank).handle_collective(RANKS, async |call, faulty| match faulty {
            Some((panics, _)) if panics == *call.state() => panic!("as this test intends"),
            Some((_, hangs)) if hangs == *call.state() => std::future::pending().await,
            _ => vec![*call.state()],
        });
        tokio::spawn(server.serve(endpoint));
    }
    let all = groups[7].call(RANKS, &None, LIMIT).await.unwrap();
    assert_eq!((all.value, all.missing), (Some((0..30).collect()), vec![]));

    // Ranks 4, 8 and 12 head branches of the tree, and 13 is next in line.
    let (view, [outsider]) = (groups[0].view(), crate::support::endpoints(transport));
    [12, 13].into_iter().for_each(|rank| endpoints[rank].close());
    let some = view.call(&outsider, RANKS, &Some((4, 8)), Duration::from_secs(8)).await.unwrap();
    assert_eq!(some.missing, [4, 8, 12, 13]);
    assert_eq!(some.value, Some((0..30).filter(|rank| !some.missing.contains(rank)).collect()));
}
