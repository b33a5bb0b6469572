//! Every rank adds into every other's window with strided accumulates, between fences, while windows are
//! made and freed: `mpiexec -n 6 target/release/examples/accumulate`.
//!
//! The sums must be exact. In each round a rank also tries accesses that must be refused.

use anyhow::{Result, ensure};
use ripstop::{Access, Denial, Error, Job, Layout, Op, RegionHandle, Window};

const ROUNDS: usize = 20;
const EPOCHS: usize = 5;
const LEN: usize = 4096;

#[tokio::main]
async fn main() -> Result<()> {
    let job = Job::from_launcher()?;
    for round in 0..ROUNDS {
        add_up(&job, round).await?;
        trespass(&job).await?;
    }
    if job.rank() == 0 {
        println!("ok: {} ranks, {ROUNDS} windows of {EPOCHS} epochs each, every sum exact", job.size());
    }
    Ok(())
}

/// What a rank adds in an epoch: the start, length, stride and number of its blocks, and the amount.
fn contribution(origin: usize, round: usize, epoch: usize) -> ([usize; 4], i64) {
    let block = 1 + (origin + round) % 4;
    let stride = block + 1 + (origin + epoch) % 7;
    ([origin % 16, block, stride, (LEN - 16) / stride], (1 + origin * 1000 + epoch) as i64)
}

async fn add_up(job: &Job, round: usize) -> Result<()> {
    let mut window = Window::new(job, &[0i64; LEN]).await?;
    let mut expected = vec![0; LEN];
    let mut fence = window.fence().await?;
    for epoch in 0..EPOCHS {
        let ([start, block, stride, count], amount) = contribution(job.rank(), round, epoch);
        let layout = Layout::strided(start, block, stride, count);
        for target in 0..job.size() {
            fence.accumulate(target, layout, Op::Sum, &vec![amount; layout.len()]).await?;
        }
        fence.fence().await?;

        for origin in 0..job.size() {
            let ([start, block, stride, count], amount) = contribution(origin, round, epoch);
            (0..count * block).for_each(|at| expected[start + at / block * stride + at % block] += amount);
        }
        ensure!(fence.get((job.rank() + 1) % job.size(), 0..LEN).await? == expected, "a sum is wrong");
        fence.fence().await?;
    }
    fence.close().await?;
    ensure!(window.free().await? == expected, "a sum is wrong");
    Ok(())
}

/// A closed, wrong, overrun or unpermitted region gives an error and no byte, and the next access works.
async fn trespass(job: &Job) -> Result<()> {
    let endpoint = job.endpoint();
    let secret = endpoint.expose(vec![0x5e; 64], Access::Write);
    let public = endpoint.expose(vec![job.rank() as u8; 64], Access::Read);
    let closed = endpoint.expose(vec![0x5e; 64], Access::Read).handle();
    let next = (job.rank() + 1) % job.size();
    let (secret, good, closed) = job.allgather((secret.handle(), public.handle(), closed)).await?[next];

    for (handle, denial) in [
        (closed, Denial::Revoked),
        (RegionHandle { key: good.key ^ 1, ..good }, Denial::Revoked),
        (RegionHandle { len: 65, ..good }, Denial::OutOfBounds),
        (secret, Denial::Forbidden),
    ] {
        let refused = endpoint.remote(handle).read(0..handle.len, Vec::new()).await.err();
        let as_expected = |error| matches!(error, Error::Denied(reason, _) if reason == denial);
        ensure!(
            refused.is_some_and(|failed| failed.buffer.is_empty() && as_expected(failed.error)),
            "not {denial:?}"
        );
        ensure!(endpoint.remote(good).read(0..64, Vec::new()).await? == [next as u8; 64], "a read is wrong");
    }
    Ok(job.barrier().await?)
}
