//! One of the two measured processes. It prints its card and reads its peer's, and then answers each task
//! with its timing. Each is a line of JSON.

use std::io::{self, BufRead};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use ripstop_driver::{Library, Link, Wishes};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cases::Side;
use super::pair::Subject;

#[derive(clap::Args)]
pub struct Options {
    library: PathBuf,
    subject: String,
    address: IpAddr,
    #[arg(long)]
    leader: bool,
}

/// The command that starts a worker whose endpoint is at `address`.
pub fn command(subject: &Subject, library: &Path, address: IpAddr, leader: bool) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("bench-worker").arg(library).args([serde_json::to_string(subject)?, address.to_string()]);
    command.args(leader.then_some("--leader")).env("RIPSTOP_TRANSPORTS", &subject.transport);
    Ok(command)
}

pub fn run(options: &Options) -> Result<()> {
    // A worker that polls for a dead parent's other child would spin for ever.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    pin(options.leader.into())?;
    let Subject { library, transport, atomics, rpc, thread_safe, buffer_len } =
        serde_json::from_str(&options.subject)?;
    if rpc {
        return super::rpc::work(options.address, options.leader);
    }
    // Another libfabric has a provider for each path, and its shm takes no address.
    let provider = if library == 0 { "ripstop" } else { &transport };
    let node = (provider != "shm").then(|| options.address.to_string());
    let wishes = Wishes { provider, node: node.as_deref(), atomics, thread_safe };
    let mut link = Link::open(Library::open(&options.library)?, wishes, buffer_len)
        .with_context(|| format!("{}, provider {provider}", options.library.display()))?;
    println!("{:?}", link.card()?);

    let mut lines = io::stdin().lock().lines();
    link.connect(&serde_json::from_str::<Vec<u8>>(&lines.next().context("no card came")??)?)?;
    let mut side = Side::new(link, options.leader);
    for line in lines {
        println!("{}", serde_json::to_string(&side.measure(&serde_json::from_str(&line?)?)?)?);
    }
    Ok(())
}

/// Takes the `index`th of the cores that we may use, if there are that many.
fn pin(index: usize) -> io::Result<()> {
    let allowed = sched_getaffinity(None)?;
    if let Some(core) = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(index) {
        let mut only = CpuSet::new();
        only.set(core);
        sched_setaffinity(None, &only)?;
    }
    Ok(())
}
