//! Real engines and links on a virtual network and clock. One seed draws the workload and the faults, so a failure
//! replays exactly.

#![forbid(unsafe_code)]

mod arena;
mod connection;
mod group;
mod ledger;
mod network;
mod port;
mod rdma;
mod scenario;
#[cfg(test)]
mod slow;
mod stock;
mod storm;
mod workload;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    /// The seeds to play, the last one excluded
    #[arg(long, value_name = "A..B", default_value = "0..300", value_parser = parse_seeds)]
    seeds: Range<u64>,
    /// Play 16 servers and 2,240 clients that write 1 MiB blocks, a tenth of them dying
    #[arg(long)]
    storm: bool,
    /// Give the hosts modelled RDMA adapters, of profiles that the seed draws
    #[arg(long, conflicts_with_all = ["storm", "group"])]
    adapters: bool,
    /// Play two engines that speak the wire of stock libfabric's tcp provider
    #[arg(long, conflicts_with_all = ["storm", "group", "adapters"])]
    stock: bool,
    /// Print the share of the wire that streams reach on each modelled adapter
    #[arg(long, exclusive = true)]
    adapter_speeds: bool,
    /// Print each fault, and what the links make of it
    #[arg(long)]
    trace: bool,
    /// Play a group of this many members for each seed, instead of engines
    #[arg(long, value_name = "MEMBERS", conflicts_with = "storm", value_parser = clap::value_parser!(u32).range(2..=8192))]
    group: Option<u32>,
}

struct Trace;

impl log::Log for Trace {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

fn parse_seeds(text: &str) -> Result<Range<u64>, &'static str> {
    let ends = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    ends.filter(|seeds| !seeds.is_empty()).ok_or("expected a range such as 0..1000")
}

fn main() -> ExitCode {
    let Arguments { seeds, storm, adapters, stock, adapter_speeds, trace, group } = Arguments::parse();
    if trace && log::set_logger(&Trace).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
    if storm {
        println!("{}", storm::play(seeds.start));
        return ExitCode::SUCCESS;
    }
    let (mut arena, mut tally) = (arena::Arena::new(), ledger::Tally::default());
    if adapter_speeds {
        println!("{}", rdma::speed::table(&mut arena));
        return ExitCode::SUCCESS;
    }
    for seed in seeds {
        let play = || match group {
            Some(size) => println!("{}", group::play(seed, size)),
            None if stock => stock::play(seed, &mut arena, &mut tally),
            None => scenario::play(seed, adapters, &mut arena, &mut tally),
        };
        if catch_unwind(AssertUnwindSafe(play)).is_err() {
            let group = group.map(|size| format!(" --group {size}")).unwrap_or_default();
            let mode = if adapters {
                " --adapters"
            } else if stock {
                " --stock"
            } else {
                ""
            };
            eprintln!("seed {seed} failed; replay it with --seeds {seed}..{}{group}{mode}", seed + 1);
            return ExitCode::FAILURE;
        }
    }
    for (outcome, count) in tally {
        println!("{count:>10} {outcome}");
    }
    ExitCode::SUCCESS
}
