//! One of the two measured processes. It prints its card, reads its peer's, and then answers each line
//! `CASE SIZE MILLISECONDS` with a line of nanoseconds per operation.

use std::io::{self, BufRead};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use ripstop_driver::{Library, Link};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::cases::{Case, Side, buffer_len};

#[derive(clap::Args)]
pub struct Options {
    library: PathBuf,
    provider: String,
    /// The largest size that will be asked for
    largest: usize,
    #[arg(long)]
    leader: bool,
}

pub fn run(options: &Options) -> Result<()> {
    // A worker that polls for a dead parent's other child would spin for ever.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    pin(options.leader.into())?;
    let library = Library::open(&options.library)?;
    let mut link =
        Link::open(library, &options.provider, Some("127.0.0.1"), true, buffer_len(options.largest))?;
    println!("{}", link.card()?.iter().map(u8::to_string).collect::<Vec<_>>().join(" "));

    let mut lines = io::stdin().lock().lines();
    let card = lines.next().context("no card came")??;
    link.connect(&card.split(' ').map(str::parse).collect::<Result<Vec<u8>, _>>()?)?;
    let mut side = Side { link, leader: options.leader, stamp: 0 };
    for line in lines {
        let line = line?;
        let [case, size, milliseconds] = line.split(' ').collect::<Vec<_>>()[..] else {
            bail!("not a case: {line}")
        };
        let case = Case::from_str(case, false).map_err(|problem| anyhow!(problem))?;
        let samples = side.measure(case, size.parse()?, Duration::from_millis(milliseconds.parse()?))?;
        println!("{}", samples.iter().map(f64::to_string).collect::<Vec<_>>().join(" "));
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
