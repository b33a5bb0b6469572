//! A failure drill with real processes. One server and a quarter of the clients are killed in mid-run.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ripstop::group::View;
use ripstop::rpc::Client;
use ripstop::{Address, Endpoint, block_on};

use crate::client::read_back;
use crate::protocol::{BLOCK, COUNT, Key, VIEW};

const SERVERS: usize = 4;
const CLIENTS: usize = 64;
const BLOCKS_EACH: usize = 32;
const BYTES_MIN: usize = 256 << 20;
/// The one that started the group, that the clients know, and that hands out ranks.
const VICTIM: usize = 0;
/// This long without a word from anybody is a hang.
const SILENCE_MAX: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// How many seconds the survivors have to agree on the new view
    #[arg(long, value_name = "SECONDS", default_value_t = 3)]
    agree_within: u32,
}

/// A process's index, a line that it printed or `None` at its end, and when.
type Line = (usize, Option<String>, Instant);

/// The servers and then the clients. Dropping it kills them.
struct Drill {
    processes: Vec<Child>,
    lines: (Sender<Line>, Receiver<Line>),
    addresses: Vec<Address>,
    /// What each server last printed of its view, and when it first printed that.
    views: [(String, Instant); SERVERS],
    ready: usize,
    ended: usize,
    /// Every acknowledged block, and the rank that has it.
    stored: Vec<(Key, usize)>,
}

pub fn run(options: Options) -> Result<()> {
    let mut drill = Drill::start()?;
    let endpoint = Endpoint::bind(Address::LOOPBACK)?;
    let view_at = |server| block_on(Client::new(&endpoint, server).call(VIEW, &()));
    let before = view_at(drill.addresses[VICTIM])?;

    drill.processes[SERVERS..].iter_mut().for_each(|client| drop(client.stdin.take()));
    drill.until(|drill| drill.stored.len() >= CLIENTS * BLOCKS_EACH / 3)?;
    let (killed_at, stored_before) = (Instant::now(), drill.stored.len());
    // The clients that are furthest behind, which surely have writes under way.
    let mut clients: Vec<_> = (SERVERS..SERVERS + CLIENTS).collect();
    clients.sort_by_cached_key(|&client| {
        drill.stored.iter().filter(|(key, _)| key.array == client as u64).count()
    });
    let (doomed, spared) = clients.split_at(CLIENTS / 4);
    doomed.iter().chain([&VICTIM]).try_for_each(|&index| drill.processes[index].kill())?;
    println!(
        "killed server {VICTIM} and {} clients after {} MiB",
        doomed.len(),
        (stored_before * BLOCK) >> 20
    );

    let survivors: Vec<_> = (0..SERVERS).filter(|&rank| rank != VICTIM).collect();
    drill.until(|drill| drill.ended == CLIENTS + 1 && drill.agree(&survivors))?;
    let agreed =
        survivors.iter().map(|&rank| drill.views[rank].1 - killed_at).max().context("no survivor")?;
    println!("the survivors agreed on {} after {agreed:.2?}", drill.views[survivors[0]].0);
    ensure!(agreed <= Duration::from_secs(options.agree_within.into()), "that took too long");
    for &client in spared {
        ensure!(drill.processes[client].wait()?.success(), "client {client} failed");
    }
    drill.check(&endpoint, &before, &view_at(drill.addresses[survivors[0]])?)
}

impl Drill {
    /// Returns once the servers agree and the clients wait for the word.
    fn start() -> Result<Drill> {
        let (processes, addresses, stored) = Default::default();
        let views = std::array::from_fn(|_| (String::new(), Instant::now()));
        let mut drill = Drill { processes, lines: channel(), addresses, views, ready: 0, ended: 0, stored };
        for rank in 0..SERVERS {
            let seed = drill.addresses.last().map(|seed| format!("--join={seed}"));
            drill.spawn(["server".into()].into_iter().chain(seed))?;
            drill.until(|drill| drill.addresses.len() > rank)?;
        }
        drill.until(|drill| drill.agree(&Vec::from_iter(0..SERVERS)))?;
        for array in SERVERS..SERVERS + CLIENTS {
            let line = format!(
                "client {} --drilled --array={array} --blocks={BLOCKS_EACH}",
                drill.addresses[VICTIM]
            );
            drill.spawn(line.split(' ').map(String::from))?;
        }
        drill.until(|drill| drill.ready == CLIENTS)?;
        Ok(drill)
    }

    fn spawn(&mut self, arguments: impl Iterator<Item = String>) -> Result<()> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("no output")?);
        let (index, sender) = (self.processes.len(), self.lines.0.clone());
        self.processes.push(child);
        let lines = output.lines().map_while(Result::ok).map(Some).chain([None]);
        std::thread::spawn(move || {
            lines.map(|line| sender.send((index, line, Instant::now()))).all(|sent| sent.is_ok())
        });
        Ok(())
    }

    /// Takes in what the processes print until the condition holds.
    fn until(&mut self, condition: impl Fn(&Drill) -> bool) -> Result<()> {
        while !condition(self) {
            let (index, line, time) = self.lines.1.recv_timeout(SILENCE_MAX).context("somebody hangs")?;
            let Some(line) = line else {
                ensure!(
                    self.ready == CLIENTS && (index == VICTIM || index >= SERVERS),
                    "process {index} ended early"
                );
                self.ended += 1;
                continue;
            };
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["listening", "at", address, ..] => self.addresses.push(address.parse()?),
                ["view", ..] if self.views[index].0 != line => self.views[index] = (line, time),
                ["ready"] => self.ready += 1,
                ["stored", block, rank] => {
                    self.stored.push((Key { array: index as u64, index: block.parse()? }, rank.parse()?))
                }
                ["view" | "wrote" | "read" | "lost", ..] => {}
                _ => bail!("process {index} said \"{line}\""),
            }
        }
        Ok(())
    }

    /// Whether these servers have one view, of just themselves.
    fn agree(&self, ranks: &[usize]) -> bool {
        let first = &self.views[ranks[0]].0;
        first.ends_with(&format!("{ranks:?}")) && ranks.iter().all(|&rank| self.views[rank].0 == *first)
    }

    /// Reads back every acknowledged block that a survivor has, the killed clients' too.
    fn check(&self, endpoint: &Endpoint, before: &View, after: &View) -> Result<()> {
        let written = self.stored.len() * BLOCK;
        ensure!(written >= BYTES_MIN, "only {written} bytes were written");
        ensure!(
            self.stored.len() < CLIENTS * BLOCKS_EACH,
            "the clients had finished before they were killed"
        );
        let kept: Vec<_> =
            self.stored.iter().filter_map(|&(key, rank)| Some((key, *after.member(rank)?))).collect();
        ensure!(block_on(read_back(endpoint, &kept))? == kept.len(), "a surviving server is gone");

        // A block may have been stored for a client that died before it could say so.
        let counted = block_on(before.call(endpoint, COUNT, &(), SILENCE_MAX))?;
        ensure!(
            counted.missing == [VICTIM] && counted.value >= Some(kept.len()),
            "the group counts {counted:?}"
        );
        println!(
            "ok: {} MiB acknowledged, and the {} MiB on survivors read back right",
            written >> 20,
            (kept.len() * BLOCK) >> 20
        );
        Ok(())
    }
}

impl Drop for Drill {
    fn drop(&mut self) {
        for process in &mut self.processes {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
