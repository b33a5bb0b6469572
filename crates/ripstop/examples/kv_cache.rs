//! Moving a paged KV cache from a prefill process to a decode process, as an inference server does.
//!
//! Decode asks prefill where a request's blocks lie, and reads them straight into free blocks of its own pool. A notice then
//! tells prefill that it may use its blocks again. Half-way through one transfer prefill is killed. That transfer fails, no
//! late byte can land in the blocks, and decode asks the next prefill.
//!
//!     cargo run --release -p ripstop --example kv_cache

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ripstop::{Access, Address, Blocks, Endpoint, Notice, Pages, Region, RegionHandle, Tags};
use serde::{Deserialize, Serialize};

const BLOCK: usize = 32 << 10;
const POOL_BLOCKS: usize = 8192;
const BLOCKS_EACH: usize = 2048;
const REQUESTS: u64 = 8;
/// The request during which prefill is killed.
const DOOMED: u64 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

/// The tags of decode's messages. Each holds a request's number, which is also the tag of prefill's answer.
const ASK: u64 = 1;
const RELEASE: u64 = 2;

/// Where a request's blocks lie in prefill's pool.
#[derive(Serialize, Deserialize)]
struct Placement {
    pool: RegionHandle,
    blocks: Vec<usize>,
}

/// A paged cache. Its free blocks are in no order, as they would be after some use.
struct Pool {
    region: Region<Pages>,
    free: Vec<usize>,
}

impl Pool {
    fn new(endpoint: &Endpoint) -> Result<Pool> {
        let mut free: Vec<_> = (0..POOL_BLOCKS).collect();
        fastrand::shuffle(&mut free);
        Ok(Pool { region: endpoint.expose(Pages::new(POOL_BLOCKS * BLOCK)?, Access::Read), free })
    }

    fn take(&mut self) -> Result<Vec<usize>> {
        let kept = self.free.len().checked_sub(BLOCKS_EACH).context("the pool is full")?;
        Ok(self.free.split_off(kept))
    }
}

/// Stands for the keys and values of some tokens.
fn contents(request: u64, index: usize) -> Vec<u8> {
    (request << 32 | index as u64).to_le_bytes().repeat(BLOCK / 8)
}

#[tokio::main]
async fn main() -> Result<()> {
    let endpoint = Endpoint::bind(Address::LOOPBACK)?;
    match std::env::args().nth(1).as_deref() {
        Some("prefill") => prefill(endpoint).await,
        _ => decode(endpoint).await,
    }
}

async fn prefill(endpoint: Endpoint) -> Result<()> {
    let (mut pool, mut lent) = (Pool::new(&endpoint)?, HashMap::new());
    println!("{}", endpoint.address());
    loop {
        let message = endpoint.receive(Tags::ANY).timeout(PATIENCE).await?;
        let request: u64 = postcard::from_bytes(&message.body)?;
        if message.tag == RELEASE {
            pool.free.extend(lent.remove(&request).context("a request that is not known")?);
            continue;
        }
        let placement = Placement { pool: pool.region.handle(), blocks: pool.take()? };
        for (index, block) in placement.blocks.iter().enumerate() {
            pool.region.copy_in(block * BLOCK, &contents(request, index))?;
        }
        endpoint.peer(message.source).send(request, postcard::to_allocvec(&placement)?).await?;
        lent.insert(request, placement.blocks);
    }
}

async fn decode(endpoint: Endpoint) -> Result<()> {
    let (mut pool, mut prefill) = (Pool::new(&endpoint)?, Prefill::start()?);
    let mut must_kill = true;
    for request in 0..REQUESTS {
        let blocks = pool.take()?;
        loop {
            let transfer = start_transfer(&endpoint, prefill.address, request, &pool, &blocks).await?;
            if request == DOOMED && std::mem::take(&mut must_kill) {
                prefill.kill();
            }
            let Err(error) = transfer.timeout(PATIENCE).await else { break };
            // However it failed, the blocks are ours again at once.
            println!("request {request} failed in mid-transfer: {error}");
            prefill = Prefill::start()?;
        }
        let mut found = vec![0; BLOCK];
        for (index, block) in blocks.iter().enumerate() {
            pool.region.copy_out(block * BLOCK, &mut found)?;
            ensure!(found == contents(request, index), "block {index} of request {request} is wrong");
        }
        pool.free.extend(blocks);
    }
    let stats = endpoint.stats();
    println!(
        "every block was right: {} MiB, {} of them in one copy",
        stats.bytes_received >> 20,
        stats.bytes_direct >> 20
    );
    Ok(())
}

async fn start_transfer(
    endpoint: &Endpoint,
    prefill: Address,
    request: u64,
    pool: &Pool,
    blocks: &[usize],
) -> Result<ripstop::Operation<ripstop::Result<()>>> {
    let (peer, number) = (endpoint.peer(prefill), postcard::to_allocvec(&request)?);
    peer.send(ASK, number.clone()).await?;
    let placement: Placement = postcard::from_bytes(&peer.receive(request).timeout(PATIENCE).await?.body)?;
    let list = Blocks::new(
        blocks.iter().zip(placement.blocks).map(|(ours, theirs)| (ours * BLOCK, theirs * BLOCK, BLOCK)),
    )?;
    Ok(endpoint.remote(placement.pool).read_blocks_then(
        &pool.region,
        &list,
        Notice::message(RELEASE, number),
    ))
}

/// A prefill process, which a scheduler would start in a real service.
struct Prefill {
    process: Child,
    address: Address,
}

impl Prefill {
    fn start() -> Result<Prefill> {
        let mut process =
            Command::new(std::env::current_exe()?).arg("prefill").stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(process.stdout.take().context("a pipe")?).lines().next();
        Ok(Prefill { address: line.context("prefill has ended")??.parse()?, process })
    }

    fn kill(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Drop for Prefill {
    fn drop(&mut self) {
        self.kill();
    }
}
