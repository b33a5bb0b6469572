//! A client: it stripes one array over the servers until the stonewall, and then reads it back.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use ripstop::group::Member;
use ripstop::rpc::{self, Client};
use ripstop::{Access, Address, Endpoint, Error};

use crate::protocol::{BLOCK, Key, READ, VIEW, WRITE};

/// Blocks in flight.
const DEPTH: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// Any running server
    seed: Address,
    /// The array to write
    #[arg(long, default_value_t = 0)]
    array: u64,
    /// Its length, in blocks of 256 KiB
    #[arg(long, default_value_t = 1024)]
    blocks: u64,
    /// Start no write after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    stonewall: u32,
    /// Say "ready", wait for a line of input, and then print each block's rank as it is stored
    #[arg(long)]
    drilled: bool,
}

pub async fn run(options: Options) -> Result<()> {
    // An endpoint on loopback reaches only this host, and any other takes the best interface.
    let local = std::net::SocketAddr::from(options.seed).ip().is_loopback();
    let endpoint = if local { Endpoint::bind(Address::LOOPBACK) } else { Endpoint::builder().bind() }?;
    let servers = RefCell::new(Client::new(&endpoint, options.seed).call(VIEW, &()).await?.members);
    if options.drilled {
        println!("ready");
        std::io::stdin().read_line(&mut String::new())?;
    }

    let start = Instant::now();
    let in_time = |_: &u64| start.elapsed() < Duration::from_secs(options.stonewall.into());
    let writes = stream::iter((0..options.blocks).take_while(in_time)).map(async |index| {
        let key = Key { array: options.array, index };
        let server = write(&endpoint, &servers, key).await?;
        if options.drilled {
            println!("stored {index} {}", server.rank);
        }
        anyhow::Ok((key, server))
    });
    let stored: Vec<_> = writes.buffer_unordered(DEPTH).try_collect().await?;
    report("wrote", stored.len(), start);

    let start = Instant::now();
    let read = read_back(&endpoint, &stored).await?;
    report("read", read, start);
    if read < stored.len() {
        println!("lost {} blocks with their servers", stored.len() - read);
    }
    Ok(())
}

fn report(verb: &str, blocks: usize, start: Instant) {
    let mebibytes = (blocks * BLOCK) as f64 / f64::from(1 << 20);
    println!("{verb} {mebibytes} MiB at {:.0} MiB/s", mebibytes / start.elapsed().as_secs_f64());
}

fn contents(key: Key) -> Vec<u8> {
    let mut block = vec![0; BLOCK];
    fastrand::Rng::with_seed(key.array << 32 ^ key.index).fill(&mut block);
    block
}

fn is_gone(error: &rpc::Error) -> bool {
    matches!(error, rpc::Error::Link(Error::Lost(..) | Error::Unreachable(_)))
}

/// Writing a block twice does no harm, so one whose server is lost goes to another, whatever the outcome was.
async fn write(endpoint: &Endpoint, servers: &RefCell<Vec<Member>>, key: Key) -> Result<Member> {
    let mut block = contents(key);
    let checksum = crc32fast::hash(&block);
    loop {
        let stripe = (key.array.wrapping_add(key.index) as usize).checked_rem(servers.borrow().len());
        let server = servers.borrow()[stripe.context("every server is gone")?];
        match Client::new(endpoint, server.address)
            .call_with_read_only(WRITE, block, |bulk| (key, bulk, checksum))
            .await
        {
            Ok((stored, _)) => return Ok(stored.map(|()| server)?),
            Err(failed) if is_gone(&failed.error) => block = failed.buffer,
            Err(failed) => return Err(failed.into()),
        }
        servers.borrow_mut().retain(|other| *other != server);
    }
}

/// Checks every block, and returns how many there were on servers that are still there.
pub async fn read_back(endpoint: &Endpoint, stored: &[(Key, Member)]) -> Result<usize> {
    let reads = stream::iter(stored).map(async |&(key, server)| {
        let client = Client::new(endpoint, server.address);
        let (checksum, block) =
            match client.call_with(READ, vec![0; BLOCK], Access::Write, |bulk| (key, bulk)).await {
                Err(failed) if is_gone(&failed.error) => return Ok(0),
                reply => reply?,
            };
        ensure!(checksum? == crc32fast::hash(&block) && block == contents(key), "{key:?} read back wrong");
        Ok(1)
    });
    reads.buffer_unordered(DEPTH).try_fold(0, async |sum, one| Ok(sum + one)).await
}
