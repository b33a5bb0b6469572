//! Two ranks bounce a counter: `mpiexec -n 2 target/release/examples/ping_pong`.

const ROUNDS: u32 = 10_000;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let job = ripstop::Job::from_launcher()?;
    anyhow::ensure!(job.size() == 2, "start two ranks, with mpiexec -n 2");
    let peer = job.peer(1 - job.rank())?;
    job.barrier().await?;
    let start = std::time::Instant::now();
    for count in 0..2 * ROUNDS {
        if count as usize % 2 == job.rank() {
            peer.send(0, count.to_le_bytes().to_vec()).await?;
        } else {
            assert_eq!(peer.receive(0).await?.body, count.to_le_bytes());
        }
    }
    println!("rank {}: ok, {:.2?} a round trip", job.rank(), start.elapsed() / ROUNDS);
    Ok(())
}
