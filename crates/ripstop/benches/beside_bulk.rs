//! How long calls take beside transfers of 1 GiB between the same two endpoints, over TCP.
//!
//! It uses loopback, which docs/performance.md limits to the speed of a network.

use std::thread;
use std::time::{Duration, Instant};

use ripstop::rpc::{Client, Method, Server};
use ripstop::{Access, Address, Endpoint, Transport, block_on};

const LEN: usize = 1 << 30;
/// A transfer is repeated for this long, so that the percentile rests on enough calls.
const TIME_MIN: Duration = Duration::from_secs(4);
const PING: Method<(), ()> = Method::new("ping");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bind = || Endpoint::builder().address(Address::LOOPBACK).only(Transport::Tcp).bind();
    let (here, there) = (bind()?, bind()?);
    let serving = Server::new(()).handle(PING, async |_, ()| ()).serve(&there);
    thread::spawn(|| block_on(serving));
    let (client, region) =
        (Client::new(&here, there.address()), there.expose(vec![1; LEN], Access::ReadWrite));
    block_on(client.call(PING, &()))?;

    for (name, is_write) in [("write", true), ("read", false)] {
        let (remote, mut buffer, mut times) = (here.remote(region.handle()), vec![2; LEN], Vec::new());
        let transfers = thread::spawn(move || {
            let (start, mut bytes) = (Instant::now(), 0);
            while start.elapsed() < TIME_MIN {
                buffer = if is_write { remote.write(0..LEN, buffer) } else { remote.read(0..LEN, buffer) }
                    .wait()?;
                bytes += LEN;
            }
            Ok::<_, ripstop::Error>((bytes as f64 / start.elapsed().as_secs_f64() / 1e6, buffer))
        });
        while !transfers.is_finished() {
            let start = Instant::now();
            block_on(client.call(PING, &()))?;
            times.push(start.elapsed());
        }
        let (rate, _) = transfers.join().expect("it does not panic")?;
        times.sort();
        let [median, tail] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        let (calls, worst) = (times.len(), times[times.len() - 1]);
        print!("{name}: {rate:.0} MB/s, beside {calls} calls: ");
        println!("median {median:.1?}, 99th percentile {tail:.1?}, worst {worst:.1?}");
    }
    Ok(())
}
