//! Each form of the Rust API beside the C API and tokio's own sockets: `cargo bench -p ripstop`.
//!
//! Two processes, each pinned to a core, run every contender in turns with 8-byte messages, and check every
//! payload. A figure is the median of its turns, and a ratio the median of the turns' ratios.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use ripstop::{Address, Endpoint, Peer, polling};
use ripstop_driver::Buffer::{Incoming, Outgoing};
use ripstop_driver::{Library, Link, Wishes};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

const TURNS: usize = 21;
/// A stream is acknowledged after this many messages.
const WINDOW: usize = 64;
const TAG: u64 = 1;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let [library, directory, role] = &arguments[..] {
        return work(library.as_ref(), directory.as_ref(), role == "leader");
    }
    let own = std::env::current_exe()?;
    let built = own.ancestors().nth(2).context("cargo's directory")?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--quiet", "--release", "--package", "ripstop-ofi", "--target-dir"])
        .arg(built.join(".."));
    ensure!(cargo.status()?.success(), "cannot build the C library");
    for transport in ["shm", "tcp"] {
        println!("{transport}");
        let directory = tempfile::tempdir()?;
        let worker = |role| {
            let mut command = Command::new(&own);
            command.arg(built.join("libfabric.so")).arg(directory.path()).arg(role);
            command.env("RIPSTOP_TRANSPORTS", transport).stdin(Stdio::null()).spawn()
        };
        for mut worker in [worker("leader")?, worker("follower")?] {
            ensure!(worker.wait()?.success(), "a worker failed");
        }
    }
    Ok(())
}

fn work(library: &Path, directory: &Path, leader: bool) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    pin(leader.into())?;
    let mut partner = Partner::meet(directory, leader)?;
    let wishes = Wishes { provider: "ripstop", node: Some("127.0.0.1"), atomics: false, thread_safe: false };
    let mut link = Link::open(Library::open(library)?, wishes, 8 * (WINDOW + 1))?;
    link.connect(&partner.trade(link.card()?)?)?;
    let builder = Endpoint::builder().address(Address::LOOPBACK);
    let (polled, endpoint) = (builder.bind_polling()?, builder.bind()?);
    let mut polled = Polled { to: partner.trade(polled.address())?, endpoint: polled, spare: Vec::new() };
    let peer = endpoint.peer(partner.trade(endpoint.address())?);
    let tokio = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut tcp, mut unix) = tokio.block_on(sockets(&mut partner, directory, leader))?;

    let fast = if std::env::var("RIPSTOP_TRANSPORTS")? == "shm" { 40_000 } else { 1_500 };
    let (windows, slow) = (fast / 8, 1_000);
    // A name, the row to compare with, and the operations in a turn.
    let rows = [
        ("round trip, C", 0, fast),
        ("round trip, polling", 0, fast),
        ("round trip, blocking", 0, fast),
        ("round trip, tokio", 0, fast),
        ("round trip, tokio's TcpStream", 3, slow),
        ("round trip, tokio's UnixStream", 3, slow),
        ("streamed message, C", 6, windows * WINDOW),
        ("streamed message, polling", 6, windows * WINDOW),
    ];
    let mut times = vec![Vec::new(); rows.len()];
    for _ in 0..TURNS {
        for (row, &(_, _, operations)) in rows.iter().enumerate() {
            partner.trade(())?;
            let start = Instant::now();
            match row {
                0 => ping_pong(&mut link, leader, fast),
                1 => ping_pong(&mut polled, leader, fast),
                2 => ripstop::block_on(ping_pong_async(&peer, leader, fast)),
                3 => tokio.block_on(tokio.spawn({
                    let peer = peer.clone();
                    async move { ping_pong_async(&peer, leader, fast).await }
                }))?,
                4 => tokio.block_on(ping_pong_socket(&mut tcp, leader, slow)),
                5 => tokio.block_on(ping_pong_socket(&mut unix, leader, slow)),
                6 => stream(&mut link, leader, windows),
                _ => stream(&mut polled, leader, windows),
            }?;
            times[row].push(start.elapsed().as_secs_f64() * 1e9 / operations as f64);
        }
    }
    partner.trade(())?;
    for (own, &(name, base, _)) in times.iter().zip(&rows).filter(|_| leader) {
        let ratio = median(own.iter().zip(&times[base]).map(|(own, base)| own / base).collect());
        println!("  {name:32}{:9.0} ns{ratio:7.2} x {}", median(own.clone()), rows[base].0);
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// What the C API and the polling form have in common.
trait Side {
    fn send(&mut self, word: u64) -> Result<()>;
    fn expect(&mut self, count: usize) -> Result<()>;
    /// Waits for the messages that are expected, which must all hold this word.
    fn collect(&mut self, count: usize, word: u64) -> Result<()>;
}

impl Side for Link {
    fn send(&mut self, word: u64) -> Result<()> {
        self.store(Outgoing, 0, word.to_le_bytes());
        Ok(Link::send(self, 0..8, TAG)?)
    }

    fn expect(&mut self, count: usize) -> Result<()> {
        Ok((0..count).try_for_each(|index| self.receive(8 * index..8 * index + 8, TAG))?)
    }

    fn collect(&mut self, count: usize, word: u64) -> Result<()> {
        self.wait()?;
        ensure!(
            (0..count).all(|index| self.load(Incoming, 8 * index) == word.to_le_bytes()),
            "a wrong payload"
        );
        Ok(())
    }
}

struct Polled {
    endpoint: polling::Endpoint,
    to: Address,
    spare: Vec<Vec<u8>>,
}

impl Side for Polled {
    fn send(&mut self, word: u64) -> Result<()> {
        loop {
            match self.endpoint.try_send(self.to, TAG, &word.to_le_bytes()) {
                Err(ripstop::Error::Full) => {}
                sent => return Ok(sent?),
            }
        }
    }

    fn expect(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            self.endpoint.receive(0, None, TAG, self.spare.pop().unwrap_or_else(|| Vec::with_capacity(8)))?;
        }
        Ok(())
    }

    fn collect(&mut self, mut count: usize, word: u64) -> Result<()> {
        while count > 0 {
            let Some(completion) = self.endpoint.poll() else { continue };
            completion.result?;
            ensure!(completion.buffer == word.to_le_bytes(), "a wrong payload");
            self.spare.push(completion.buffer);
            count -= 1;
        }
        Ok(())
    }
}

fn ping_pong(side: &mut impl Side, leader: bool, rounds: usize) -> Result<()> {
    volleys(side, leader, rounds, 1)
}

fn stream(side: &mut impl Side, leader: bool, rounds: usize) -> Result<()> {
    volleys(side, leader, rounds, WINDOW)
}

/// The leader sends `count` messages, and the other side answers with one.
fn volleys(side: &mut impl Side, leader: bool, rounds: usize, count: usize) -> Result<()> {
    for round in 0..rounds as u64 {
        if leader {
            side.expect(1)?;
            (0..count).try_for_each(|_| side.send(round))?;
            side.collect(1, round)?;
        } else {
            side.expect(count)?;
            side.collect(count, round)?;
            side.send(round)?;
        }
    }
    Ok(())
}

async fn ping_pong_async(peer: &Peer, leader: bool, rounds: usize) -> Result<()> {
    let mut buffer = Vec::new();
    for round in 0..rounds {
        if leader {
            buffer.clear();
            buffer.extend(round.to_le_bytes());
            buffer = peer.send(TAG, buffer).await?;
        }
        buffer = peer.receive_into(TAG, buffer).await?.body;
        ensure!(buffer == round.to_le_bytes(), "a wrong payload");
        if !leader {
            buffer = peer.send(TAG, buffer).await?;
        }
    }
    Ok(())
}

async fn ping_pong_socket(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    leader: bool,
    rounds: usize,
) -> Result<()> {
    for round in 0..rounds as u64 {
        if leader {
            socket.write_u64(round).await?;
        }
        ensure!(socket.read_u64().await? == round, "a wrong payload");
        if !leader {
            socket.write_u64(round).await?;
        }
    }
    Ok(())
}

async fn sockets(partner: &mut Partner, directory: &Path, leader: bool) -> Result<(TcpStream, UnixStream)> {
    let (path, tcp) = (directory.join("stream"), TcpListener::bind("127.0.0.1:0").await?);
    let unix = leader.then(|| UnixListener::bind(&path)).transpose()?;
    let theirs = partner.trade(tcp.local_addr()?)?;
    let (tcp, unix) = match unix {
        Some(unix) => (tcp.accept().await?.0, unix.accept().await?.0),
        None => (TcpStream::connect(theirs).await?, UnixStream::connect(path).await?),
    };
    tcp.set_nodelay(true)?;
    Ok((tcp, unix))
}

/// The other process, outside the timed work.
struct Partner(BufReader<std::os::unix::net::UnixStream>);

impl Partner {
    fn meet(directory: &Path, leader: bool) -> Result<Partner> {
        use std::os::unix::net::{UnixListener, UnixStream};
        let path = directory.join("partner");
        let listener = leader.then(|| UnixListener::bind(&path)).transpose()?;
        loop {
            match listener
                .as_ref()
                .map_or_else(|| UnixStream::connect(&path), |listener| Ok(listener.accept()?.0))
            {
                Ok(stream) => return Ok(Partner(BufReader::new(stream))),
                Err(_) => std::thread::yield_now(),
            }
        }
    }

    fn trade<T: serde::Serialize + serde::de::DeserializeOwned>(&mut self, own: T) -> Result<T> {
        let mut theirs = Vec::new();
        self.0.get_mut().write_all(&postcard::to_allocvec_cobs(&own).ok().context("cannot encode")?)?;
        self.0.read_until(0, &mut theirs)?;
        postcard::from_bytes_cobs(&mut theirs).ok().context("the other worker has ended")
    }
}

/// Takes the `index`th of the cores that we may use, if there are that many.
fn pin(index: usize) -> std::io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    let mut only = CpuSet::new();
    let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index) else {
        return Ok(());
    };
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}
