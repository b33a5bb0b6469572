use futures_util::future::join_all;
use ripstop::{Address, Denial, Endpoint, Error, Job, Layout, LockKind, Op, Transport, Window};

use crate::support::{Child, MIB, MOMENT, builder, listen, on_both_transports, pattern, play, say};

on_both_transports! {
    collectives_work_at_every_size,
    a_dropped_collective_fails_the_job_everywhere,
    long_and_strided_accesses_land,
    a_refused_access_leaves_the_epoch_usable,
    locks_exclude,
    a_death_fails_the_fence_on_every_survivor,
    a_dead_holder_does_not_keep_its_lock_waited_for,
}

/// Runs each rank of a job as a task.
async fn ranks<F: Future<Output = ()> + Send + 'static>(
    transport: Transport,
    size: usize,
    rank: impl Fn(Job) -> F,
) {
    let endpoints: Vec<_> = (0..size).map(|_| builder(transport).bind().unwrap()).collect();
    let addresses: Vec<_> = endpoints.iter().map(Endpoint::address).collect();
    let jobs =
        endpoints.iter().map(|endpoint| Job::from_addresses(endpoint.clone(), addresses.clone()).unwrap());
    futures_util::future::try_join_all(jobs.map(|job| tokio::spawn(rank(job)))).await.unwrap();
}

async fn collectives_work_at_every_size(transport: Transport) {
    for size in [1, 2, 3, 5, 8, 11] {
        ranks(transport, size, async |job| {
            let (rank, size) = (job.rank(), job.size());
            for root in 0..size {
                let long = pattern(rank as u64, 100_000);
                assert!(job.broadcast(root, long).await.unwrap() == pattern(root as u64, 100_000));
            }
            let in_order = job.allreduce(format!("{rank},"), |a, b| a + &b).await.unwrap();
            assert_eq!(in_order, (0..size).map(|rank| format!("{rank},")).collect::<String>());
            assert!(job.allgather(rank).await.unwrap().into_iter().eq(0..size));
            assert!(matches!(job.broadcast(size, 0).await, Err(Error::Invalid(_))));
            job.barrier().await.unwrap();
        })
        .await;
    }
}

async fn a_dropped_collective_fails_the_job_everywhere(transport: Transport) {
    let dropped = std::sync::Arc::new(tokio::sync::Barrier::new(7));
    ranks(transport, 7, |job| {
        let dropped = dropped.clone();
        async move {
            if job.rank() == 3 {
                tokio::time::timeout(MOMENT, job.barrier()).await.expect_err("nobody else has come");
            }
            dropped.wait().await;
            // Rank 3 did enter the first, which some may therefore leave.
            assert_eq!(job.barrier().await.and(job.barrier().await), Err(Error::RankLost(3)));
        }
    })
    .await;
}

async fn long_and_strided_accesses_land(transport: Transport) {
    ranks(transport, 2, async |job| {
        let (other, len) = (1 - job.rank(), MIB / 2);
        let mut window = Window::new(&job, &vec![1u32; len + job.rank()]).await.unwrap();
        assert_eq!(window.len(1), Ok(len + 1));
        let (evens, counting) = (Layout::strided(0, 1, 2, len / 2), (0..len as u32).collect::<Vec<_>>());
        let mut epoch = window.fence().await.unwrap();
        epoch.put(other, 0..len, &counting).await.unwrap();
        epoch.accumulate(other, evens, Op::Max, &vec![1000; len / 2]).await.unwrap();
        epoch.fence().await.unwrap();
        let expected = || counting.iter().map(|&index| if index % 2 == 0 { index.max(1000) } else { index });
        assert!(epoch.get(other, 0..len).await.unwrap().into_iter().eq(expected()));
        assert!(epoch.get(job.rank(), evens).await.unwrap().into_iter().eq(expected().step_by(2)));
        epoch.close().await.unwrap();
        assert!(window.free().await.unwrap().into_iter().take(len).eq(expected()));
    })
    .await;
}

async fn a_refused_access_leaves_the_epoch_usable(transport: Transport) {
    ranks(transport, 2, async |job| {
        let mut window = Window::new(&job, &[0i16; 4]).await.unwrap();
        let lock = window.lock(0, LockKind::Shared).await.unwrap();
        assert!(matches!(lock.put(0, 3..5, &[1, 2]).await, Err(Error::Denied(Denial::OutOfBounds, _))));
        assert!(matches!(lock.put(0, 0..2, &[1]).await, Err(Error::Invalid(_))));
        assert!(matches!(lock.get(1, 0..1).await, Err(Error::Invalid(_))));
        assert!(matches!(lock.get(2, 0..1).await, Err(Error::Invalid(_))));
        lock.fetch_and_op(0, 3, Op::Sum, 5).await.unwrap();
        lock.unlock().await.unwrap();
        let epoch = window.fence().await.unwrap();
        assert_eq!(epoch.compare_and_swap(0, 3, 0, 1).await, Ok(10));
        epoch.close().await.unwrap();
    })
    .await;
}

/// Writers keep two cells equal, with a flush between them, and readers must never see them differ.
async fn locks_exclude(transport: Transport) {
    ranks(transport, 4, async |job| {
        let mut window = Window::new(&job, &[0u64; 2]).await.unwrap();
        for round in 0..50 {
            let mut lock = window.lock(1, LockKind::Exclusive).await.unwrap();
            let next = lock.get(1, 0..1).await.unwrap()[0] + 1;
            for cell in 0..2 {
                lock.put(1, cell..cell + 1, &[next]).await.unwrap();
                lock.flush().await.unwrap();
            }
            if round % 2 == 0 {
                drop(lock)
            } else {
                lock.unlock().await.unwrap()
            }

            let lock = window.lock_all().await.unwrap();
            assert_eq!(lock.get(1, 0..1).await.unwrap(), lock.get(1, 1..2).await.unwrap());
            lock.unlock().await.unwrap();
        }
        assert_eq!(window.free().await.unwrap(), if job.rank() == 1 { [200; 2] } else { [0; 2] });
    })
    .await;
}

fn told_job(endpoint: Endpoint) -> Job {
    Job::from_addresses(endpoint, listen().split(' ').map(|address| address.parse().unwrap()).collect())
        .unwrap()
}

fn start_ranks(
    test: &str,
    transport: Transport,
    count: usize,
    others: &[Address],
) -> (Vec<Child>, Vec<Address>) {
    let mut children: Vec<_> = (0..count).map(|_| Child::start(test, transport)).collect();
    let addresses: Vec<_> =
        children.iter().map(|child| child.address).chain(others.iter().copied()).collect();
    let line = addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(" ");
    children.iter_mut().for_each(|child| child.tell(&line));
    (children, addresses)
}

#[test]
#[ignore = "a child process of other tests"]
fn fencer() {
    play(async |endpoint| {
        let job = told_job(endpoint);
        let mut window = Window::new(&job, &[0u64; 8]).await.unwrap();
        let mut epoch = window.fence().await.unwrap();
        say("fencing");
        let error = loop {
            let put = epoch.accumulate((job.rank() + 1) % job.size(), 0..1, Op::Sum, &[1]).await;
            if let Err(error) = put.and(epoch.fence().await) {
                break error;
            }
        };
        say(format_args!("{error:?} {:?}", job.barrier().await));
    });
}

/// The survivors stay alive after their error, so none of them ends another's wait by exiting.
async fn a_death_fails_the_fence_on_every_survivor(transport: Transport) {
    let (mut children, _) = start_ranks("jobs::fencer", transport, 9, &[]);
    children.iter_mut().for_each(|child| assert_eq!(child.hear(), "fencing"));
    children.remove(4);
    children.iter_mut().for_each(|child| assert_eq!(child.hear(), "RankLost(4) Err(RankLost(4))"));
}

#[test]
#[ignore = "a child process of other tests"]
fn holder() {
    play(async |endpoint| {
        let job = told_job(endpoint);
        let mut window = Window::new(&job, &[0u8]).await.unwrap();
        std::mem::forget(window.lock(1, LockKind::Shared).await.unwrap());
        job.barrier().await.unwrap();
    });
}

async fn a_dead_holder_does_not_keep_its_lock_waited_for(transport: Transport) {
    let endpoints = crate::support::endpoints::<2>(transport);
    let (holder, addresses) =
        start_ranks("jobs::holder", transport, 1, &endpoints.each_ref().map(Endpoint::address));
    let mut windows = join_all(endpoints.map(async |endpoint| {
        let job = Job::from_addresses(endpoint, addresses.clone()).unwrap();
        let window = Window::new(&job, &[0u8]).await.unwrap();
        job.barrier().await.unwrap();
        window
    }))
    .await;
    let mut waiting = std::pin::pin!(windows[1].lock(1, LockKind::Exclusive));
    tokio::time::timeout(MOMENT, &mut waiting).await.expect_err("the lock is held");
    drop(holder);
    assert_eq!(waiting.await.unwrap_err(), Error::RankLost(0));
}
