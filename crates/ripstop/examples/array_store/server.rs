//! A server: a map of blocks, behind four methods.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;
use bytes::Bytes;
use ripstop::group::Group;
use ripstop::rpc::{Bulk, Call, Limits, Server};
use ripstop::{Address, Endpoint};

use crate::protocol::{BLOCK, COUNT, Key, READ, Refusal, VIEW, WRITE};

#[derive(clap::Args)]
pub struct Options {
    /// Any running server; without it, this one starts a new store
    #[arg(long, value_name = "IP:PORT")]
    join: Option<Address>,
    /// Where to listen
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:0")]
    listen: Address,
    /// How much to hold
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    capacity: u32,
}

struct Store {
    group: Group,
    capacity: usize,
    /// Each with its checksum.
    blocks: Mutex<HashMap<Key, (Bytes, u32)>>,
}

pub async fn run(options: Options) -> Result<()> {
    let (endpoint, named) = (Endpoint::bind(options.listen)?, Group::named("array_store"));
    let group = match options.join {
        Some(seed) => named.join(&endpoint, seed).await?,
        None => named.create(&endpoint)?,
    };
    println!("listening at {} as rank {}, with data in memory only", endpoint.address(), group.rank());

    let mut changes = group.changes();
    let report = async {
        loop {
            let ranks: Vec<_> = changes.view().members.iter().map(|member| member.rank).collect();
            println!("view {} of ranks {ranks:?}", changes.view().version);
            let Some(_) = changes.next().await else { break };
        }
    };
    let capacity = ((options.capacity as usize) << 20) / BLOCK;
    let server = Server::new(Store { group, capacity, blocks: Mutex::default() })
        .limits(Limits { bytes: 64 * BLOCK, bytes_per_client: 4 * BLOCK, ..Limits::default() })
        .handle(WRITE, write)
        .handle(READ, read)
        .handle(VIEW, async |call, ()| call.state().group.view())
        .handle_collective(COUNT, async |call, ()| call.state().blocks.lock().unwrap().len());
    Ok(futures_util::future::join(server.serve(&endpoint), report).await.0?)
}

/// If the client dies, the handler is dropped at its one await, and nothing has been stored.
async fn write(call: Call<Store>, (key, bulk, checksum): (Key, Bulk, u32)) -> Result<(), Refusal> {
    if bulk.len() != BLOCK {
        return Err(Refusal::WrongLength);
    }
    let block = call
        .pull(&bulk, 0..BLOCK, Vec::new())
        .await
        .map_err(|failed| Refusal::Transfer(failed.to_string()))?;
    if crc32fast::hash(&block) != checksum {
        return Err(Refusal::Corrupt);
    }
    let mut blocks = call.state().blocks.lock().unwrap();
    if blocks.len() >= call.state().capacity && !blocks.contains_key(&key) {
        return Err(Refusal::Full);
    }
    blocks.insert(key, (block.into(), checksum));
    Ok(())
}

async fn read(call: Call<Store>, (key, bulk): (Key, Bulk)) -> Result<u32, Refusal> {
    let (block, checksum) = call.state().blocks.lock().unwrap().get(&key).cloned().ok_or(Refusal::Missing)?;
    call.push(&bulk, 0..BLOCK, block).await.map_err(|failed| Refusal::Transfer(failed.to_string()))?;
    Ok(checksum)
}
