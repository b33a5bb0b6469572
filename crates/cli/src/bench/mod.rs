//! `ripstop bench`: two processes that use a libfabric through its C interface.

mod cases;
mod pair;
mod plan;
mod plot;
mod remote;
mod report;
mod rpc;
pub mod worker;

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};

use self::cases::{Case, Task, Timing};
use self::pair::{Pair, Subject};
use self::plan::{Sweep, parse_size, parse_sweep};
use self::report::Figure;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: a selection]
    cases: Vec<Case>,
    /// The sizes, such as 8,4K,1M
    #[arg(long, value_name = "SIZES", value_delimiter = ',', value_parser = parse_size)]
    size: Vec<usize>,
    /// Every half-octave in a range of sizes
    #[arg(long, value_name = "FROM..TO", num_args = 0..=1, default_missing_value = "1..64M")]
    #[arg(value_parser = parse_sweep, conflicts_with = "size", require_equals = true)]
    sweep: Option<Sweep>,
    /// How many receives or messages wait in `posted` and `unexpected`
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=200_000))]
    depth: u32,
    /// The paths to measure [default: shm and tcp, as far as the settings allow]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = ["shm", "tcp", "verbs", "bridge"])]
    transport: Vec<String>,
    /// Another libfabric.so.1, to run in turns beside ours
    #[arg(long, value_name = "PATH")]
    against: Option<PathBuf>,
    /// Ask for FI_THREAD_SAFE rather than FI_THREAD_DOMAIN
    #[arg(long)]
    thread_safe: bool,
    /// How long to measure each figure
    #[arg(long, value_name = "MS", default_value_t = 400, value_parser = value_parser!(u64).range(1..=60_000))]
    time: u64,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Also draw the figures against their sizes
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Be the other side for one run of `--connect` on another host
    #[arg(long, value_name = "IP:PORT", conflicts_with = "connect")]
    listen: Option<SocketAddr>,
    /// Measure to a host that runs `--listen`
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
}

/// Each library gets this many turns at a figure, so that a change in the machine hits both alike.
const TURNS: u64 = 3;

pub fn run(options: &Options) -> Result<()> {
    let settings = crate::checked_settings()?;
    let allowed = settings.transports;
    let mut libraries = vec![crate::library::path()?];
    if let Some(path) = &options.against {
        libraries.push(path.canonicalize().with_context(|| format!("--against {}", path.display()))?);
    }
    if let Some(address) = options.listen {
        return remote::serve(address, &libraries);
    }
    let far = options.connect.as_deref().map(remote::Host::connect).transpose()?;
    let usual = [("shm", allowed.shm && far.is_none()), ("tcp", allowed.tcp)];
    let transports = match options.transport.as_slice() {
        [] => usual.into_iter().filter(|(_, usable)| *usable).map(|(name, _)| name.into()).collect(),
        named => named.to_vec(),
    };
    ensure!(!transports.is_empty(), "the settings leave neither shm nor tcp; name a path with --transport");

    let tasks = plan::tasks(options, settings.receive_budget)?;
    let calls = tasks.iter().any(|task| task.case.calls().is_some());
    ensure!(
        !calls || options.against.is_none(),
        "the RPC cases use no libfabric, so --against cannot run them"
    );
    let bar = ProgressBar::new((transports.len() * tasks.len()) as u64);
    bar.set_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let mut figures = Vec::new();
    for transport in &transports {
        // A libfabric that is asked for atomics may give a slower provider, so each case has its own pairs.
        for tasks in tasks.chunk_by(|a, b| a.case == b.case) {
            let subject = |library| Subject {
                library,
                transport: transport.clone(),
                atomics: tasks[0].case == Case::FetchAdd,
                rpc: tasks[0].case.calls().is_some(),
                thread_safe: options.thread_safe,
                buffer_len: tasks.iter().map(Task::buffer_len).max().unwrap_or(0),
            };
            let pairs =
                (0..libraries.len()).map(|library| Pair::start(&subject(library), &libraries, far.as_ref()));
            let mut pairs = pairs.collect::<Result<Vec<_>>>()?;
            for task in tasks {
                bar.set_message(format!("{transport} {} {}", task.case, plan::size_name(task.size)));
                figures.push(Figure::new(transport, task, &take_turns(&mut pairs, task)?));
                bar.inc(1);
            }
            pairs.into_iter().try_for_each(Pair::finish)?;
        }
    }
    bar.finish_and_clear();

    if options.json {
        crate::print_json(&figures)?;
    } else {
        report::print_table(&figures)?;
    }
    options.plot.as_deref().map_or(Ok(()), |path| plot::draw(&figures, path))
}

/// The timings of each pair, turn by turn.
fn take_turns(pairs: &mut [Pair], task: &Task) -> Result<Vec<Vec<Timing>>> {
    let mut timings = vec![Vec::new(); pairs.len()];
    for _ in 0..TURNS {
        for (pair, timings) in pairs.iter_mut().zip(&mut timings) {
            timings.push(pair.measure(&Task { time: task.time / TURNS as u32, ..*task })?);
        }
    }
    Ok(timings)
}
