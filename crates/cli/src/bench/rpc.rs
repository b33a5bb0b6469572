//! The RPC cases. They use the `ripstop` crate rather than a libfabric, and every payload is checked.

use std::cell::Cell;
use std::io::{self, BufRead};
use std::net::{IpAddr, SocketAddr};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use ripstop::rpc::{Bulk, Call, Client, Method, Server};
use ripstop::{Access, Endpoint, block_on};
use ripstop_runtime::lock;

use super::cases::{Case, Task, Timing, quantile};

const ECHO: Method<Bytes, Bytes> = Method::new("echo");
/// Each is given a stamp, and replies whether the transfer went right.
const PULL: Method<(Bulk, u8), bool> = Method::new("pull");
const PUSH: Method<(Bulk, u8), bool> = Method::new("push");

impl Case {
    /// How many calls are in flight, if it is an RPC case.
    pub fn calls(self) -> Option<usize> {
        match self {
            Case::Call => Some(1),
            Case::Calls => Some(32),
            Case::CallPull | Case::CallPush => Some(4),
            _ => None,
        }
    }
}

/// A worker's life, in which the leader is the client.
pub fn work(address: IpAddr, leader: bool) -> Result<()> {
    let endpoint = Endpoint::bind(SocketAddr::new(address, 0))?;
    if !leader {
        let server = Server::new(Spares::default())
            .handle(ECHO, async |_, bytes| bytes)
            .handle(PULL, pull)
            .handle(PUSH, push);
        let serving = server.serve(&endpoint);
        std::thread::spawn(|| block_on(serving));
    }
    println!("{}", endpoint.address());
    let mut lines = io::stdin().lock().lines();
    let client = Client::new(&endpoint, lines.next().context("no card came")??.parse()?);
    for line in lines {
        let task = serde_json::from_str(&line?)?;
        println!("{}", serde_json::to_string(&leader.then(|| measure(&client, &task)).transpose()?)?);
    }
    endpoint.close();
    Ok(())
}

fn marked(len: usize) -> [usize; 3] {
    [0, len / 2, len - 1]
}

fn mark(bytes: &mut [u8], stamp: u8) {
    marked(bytes.len()).into_iter().for_each(|offset| bytes[offset] = stamp);
}

fn is_marked(bytes: &[u8], stamp: u8) -> bool {
    marked(bytes.len()).into_iter().all(|offset| bytes[offset] == stamp)
}

/// The server's buffers. Unlike a pool's they keep their contents, so a push need not fill one each time.
#[derive(Default)]
struct Spares(Mutex<Vec<Vec<u8>>>);

impl Spares {
    fn take(&self) -> Vec<u8> {
        lock(&self.0).pop().unwrap_or_default()
    }

    fn keep(&self, bytes: Vec<u8>) {
        lock(&self.0).push(bytes);
    }
}

async fn pull(call: Call<Spares>, (bulk, stamp): (Bulk, u8)) -> bool {
    let Ok(bytes) = call.pull(&bulk, 0..bulk.len(), call.state().take()).await else { return false };
    let right = is_marked(&bytes, stamp);
    call.state().keep(bytes);
    right
}

async fn push(call: Call<Spares>, (bulk, stamp): (Bulk, u8)) -> bool {
    let mut bytes = call.state().take();
    bytes.resize(bulk.len(), 0xee);
    mark(&mut bytes, stamp);
    call.push(&bulk, 0..bulk.len(), bytes).await.map(|bytes| call.state().keep(bytes)).is_ok()
}

fn measure(client: &Client, task: &Task) -> Result<Timing> {
    const BATCHES: u32 = 5;
    let time = task.time / (BATCHES + 2);
    let each = Cell::new(Vec::new());
    let mut buffers = vec![vec![0xee; task.size]; task.case.calls().unwrap_or(1)];
    let mut batch = |each| block_on(run(client, task.case, &mut buffers, time, each));
    batch(None)?;
    let mut batches = (0..BATCHES).map(|_| batch(None)).collect::<Result<Vec<_>>>()?;
    batch(Some(&each))?;
    let mut each = each.take();
    let [p99, p999] = [0.99, 0.999].map(|share| quantile(&mut each, share));
    Ok(Timing { median: quantile(&mut batches, 0.5), p99, p999 })
}

/// Keeps a call in flight on each buffer for about `time`, and returns the nanoseconds for each.
async fn run(
    client: &Client,
    case: Case,
    buffers: &mut [Vec<u8>],
    time: Duration,
    each: Option<&Cell<Vec<f64>>>,
) -> Result<f64> {
    let (start, calls, over) = (Instant::now(), Cell::new(0u64), Cell::new(false));
    let callers = buffers.iter_mut().map(async |memory| {
        while !over.get() {
            calls.update(|calls| calls + 1);
            let (number, began) = (calls.get(), each.map(|_| Instant::now()));
            *memory = call(client, case, std::mem::take(memory), number as u8).await?;
            if let Some((each, began)) = each.zip(began) {
                let mut times = each.take();
                times.push(began.elapsed().as_nanos() as f64);
                each.set(times);
            }
            over.set(over.get() || (number.is_multiple_of(16) && start.elapsed() > time));
        }
        anyhow::Ok(())
    });
    try_join_all(callers).await?;
    Ok(start.elapsed().as_nanos() as f64 / calls.get() as f64)
}

async fn call(client: &Client, case: Case, mut memory: Vec<u8>, stamp: u8) -> Result<Vec<u8>> {
    mark(&mut memory, if case == Case::CallPush { !stamp } else { stamp });
    let (right, memory) = match case {
        Case::CallPull => client.call_with(PULL, memory, Access::Read, |bulk| (bulk, stamp)).await?,
        Case::CallPush => client.call_with(PUSH, memory, Access::Write, |bulk| (bulk, stamp)).await?,
        _ => (true, client.call(ECHO, &memory.into()).await?.into()),
    };
    ensure!(right && is_marked(&memory, stamp), "a payload of {} bytes arrived wrong", memory.len());
    Ok(memory)
}
