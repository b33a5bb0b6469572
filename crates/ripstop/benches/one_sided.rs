//! Our side of `bench/one-sided`, which says what is measured. Each figure is a line, in nanoseconds.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use ripstop::{Access, Address, Blocks, Endpoint, Job, LockKind, Op, Pages, RegionHandle, Window, Writable};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const BLOCK: usize = 32 << 10;
const POOL_BLOCKS: usize = 100_000;
const WINDOW_ROUNDS: u64 = 1_000_000;
const BATCHES: usize = 7;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (case, leader) = match &arguments[..] {
        [case] => (case.as_str(), None),
        [case, leader] => (case.as_str(), Some(leader.parse::<Address>()?)),
        _ => {
            println!("bench/one-sided runs this");
            return Ok(());
        }
    };
    let cores = sched_getaffinity(None)?;
    pin(&cores, leader.is_some().into())?;
    let endpoint = Endpoint::bind(Address::LOOPBACK)?;
    let (addresses, mut follower) = match leader {
        Some(leader) => {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            println!("{}", endpoint.address());
            (vec![leader, endpoint.address()], None)
        }
        None => {
            sched_setaffinity(None, &cores)?;
            let mut command = Command::new(std::env::current_exe()?);
            let mut follower =
                command.arg(case).arg(endpoint.address().to_string()).stdout(Stdio::piped()).spawn()?;
            pin(&cores, 0)?;
            let line = BufReader::new(follower.stdout.take().context("a pipe")?).lines().next();
            (vec![endpoint.address(), line.context("the follower has ended")??.parse()?], Some(follower))
        }
    };
    let job = Job::from_addresses(endpoint, addresses)?;
    tokio::runtime::Builder::new_current_thread().build()?.block_on(async {
        match case {
            "pages" => blocks(&job, Pages::new(POOL_BLOCKS * BLOCK)?).await,
            "vec" => blocks(&job, vec![0; POOL_BLOCKS * BLOCK]).await,
            "window" => window(&job).await,
            _ => bail!("no case is named {case}"),
        }
    })?;
    if let Some(follower) = &mut follower {
        ensure!(follower.wait()?.success(), "the follower failed");
    }
    Ok(())
}

fn pin(cores: &CpuSet, index: usize) -> Result<()> {
    let mut one = CpuSet::new();
    one.set(
        (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core)).nth(index).context("it takes two cores")?,
    );
    Ok(sched_setaffinity(None, &one)?)
}

/// The first batch is not counted.
async fn median(batches: usize, mut batch: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..=batches {
        let start = Instant::now();
        batch().await?;
        times.push(start.elapsed().as_secs_f64() * 1e9);
    }
    times[1..].sort_by(f64::total_cmp);
    Ok(times[1 + batches / 2])
}

async fn blocks<B: Writable + std::ops::DerefMut<Target = [u8]>>(job: &Job, mut pool: B) -> Result<()> {
    // Each of the follower's blocks is full of its number.
    for (number, block) in pool.chunks_mut(BLOCK).enumerate() {
        block.as_chunks_mut().0.fill((number * job.rank()).to_le_bytes());
    }
    let region = job.endpoint().expose(pool, Access::Read);
    let theirs: RegionHandle = job.broadcast(1, region.handle()).await?;
    let remote = job.endpoint().remote(theirs);
    for (count, batches) in [(1000, 41), (100_000, 3)].into_iter().filter(|_| job.rank() == 0) {
        let pairs = (0..count).map(|index| (index * 7919 % POOL_BLOCKS, index * 104_729 % POOL_BLOCKS));
        let list = Blocks::new(pairs.clone().map(|(ours, theirs)| (ours * BLOCK, theirs * BLOCK, BLOCK)))?;
        println!(
            "read-{count} {:.0}",
            median(batches, async || Ok(remote.read_blocks(&region, &list).await?)).await?
        );
        for (ours, theirs) in pairs {
            let mut last = [0; 8];
            region.copy_out((ours + 1) * BLOCK - last.len(), &mut last)?;
            ensure!(last == theirs.to_le_bytes(), "a wrong block");
        }
    }
    Ok(job.barrier().await?)
}

async fn window(job: &Job) -> Result<()> {
    let mut window = Window::new(job, &[0u64; 2]).await?;
    if job.rank() == 0 {
        let (mut lock, mut sum) = (window.lock(1, LockKind::Shared).await?, 0);
        let put = async || {
            for round in 0..WINDOW_ROUNDS {
                lock.put(1, 0..1, &[round]).await?;
                lock.flush().await?;
            }
            Ok(())
        };
        println!("put {:.1}", median(BATCHES, put).await? / WINDOW_ROUNDS as f64);
        let put = async || {
            for round in 0..WINDOW_ROUNDS {
                lock.put(1, 0..1, &[round]).await?;
            }
            Ok(lock.flush().await?)
        };
        println!("put-unflushed {:.1}", median(BATCHES, put).await? / WINDOW_ROUNDS as f64);
        let add = async || {
            for _ in 0..WINDOW_ROUNDS {
                ensure!(lock.fetch_and_op(1, 1, Op::Sum, 1).await? == sum, "a wrong sum");
                sum += 1;
            }
            Ok(())
        };
        println!("fetch-add {:.1}", median(BATCHES, add).await? / WINDOW_ROUNDS as f64);
        lock.unlock().await?;
    }
    let own = window.free().await?;
    ensure!(
        job.rank() == 0 || own == [WINDOW_ROUNDS - 1, (BATCHES as u64 + 1) * WINDOW_ROUNDS],
        "wrong values"
    );
    Ok(())
}
