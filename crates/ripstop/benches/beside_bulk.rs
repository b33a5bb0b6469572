//! How long calls take beside a transfer of 1 GiB between the same two endpoints, over TCP.
//!
//! It uses loopback, which docs/performance.md limits to the speed of a network.

use std::thread;
use std::time::Instant;

use ripstop::rpc::{Client, Method, Server};
use ripstop::{Access, Address, Endpoint, Transport, block_on};

const LEN: usize = 1 << 30;
const PING: Method<(), ()> = Method::new("ping");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bind = || Endpoint::builder().address(Address::LOOPBACK).only(Transport::Tcp).bind();
    let (here, there) = (bind()?, bind()?);
    let serving = Server::new(()).handle(PING, async |_, ()| ()).serve(&there);
    thread::spawn(|| block_on(serving));
    let (client, region) =
        (Client::new(&here, there.address()), there.expose(vec![1; LEN], Access::ReadWrite));
    block_on(client.call(PING, &()))?;

    let remote = here.remote(region.handle());
    for (name, is_write) in [("write", true), ("read", false)] {
        let (buffer, start, mut times) = (vec![2; LEN], Instant::now(), Vec::new());
        let transfer = if is_write { remote.write(0..LEN, buffer) } else { remote.read(0..LEN, buffer) };
        let transfer = thread::spawn(move || transfer.wait().map(|buffer| (start.elapsed(), buffer)));
        while !transfer.is_finished() {
            let start = Instant::now();
            block_on(client.call(PING, &()))?;
            times.push(start.elapsed());
        }
        let (time, _) = transfer.join().expect("it does not panic")?;
        times.sort();
        let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        let (calls, rate) = (times.len(), LEN as f64 / time.as_secs_f64() / 1e6);
        println!(
            "{name}: {rate:.0} MB/s, beside {calls} calls: median {median:.1?}, 99th percentile {tail:.1?}"
        );
    }
    Ok(())
}
