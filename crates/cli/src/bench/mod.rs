//! `ripstop bench`: two local processes that use the library through its C interface.

mod cases;
mod pair;
pub mod worker;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;

use self::cases::Case;
use self::pair::Pair;
use crate::table::{self, row};

#[derive(clap::Args)]
pub struct Options {
    /// How long to measure each figure
    #[arg(long, value_name = "MS", default_value_t = 400, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    time: u64,
}

#[derive(Clone, Copy)]
enum Unit {
    Latency,
    Rate,
    Bandwidth,
}

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const ROWS: &[(&str, Case, usize, Unit)] = &[
    ("latency, one way", Case::Latency, 8, Unit::Latency),
    ("latency, one way", Case::Latency, 4 * KIB, Unit::Latency),
    ("latency, one way", Case::Latency, 64 * KIB, Unit::Latency),
    ("message rate", Case::Stream, 8, Unit::Rate),
    ("bandwidth", Case::Stream, 64 * KIB, Unit::Bandwidth),
    ("bandwidth", Case::Stream, MIB, Unit::Bandwidth),
    ("put rate", Case::Put, 8, Unit::Rate),
    ("put bandwidth", Case::Put, MIB, Unit::Bandwidth),
    ("get, round trip", Case::Get, 8, Unit::Latency),
    ("fetch-add, round trip", Case::FetchAdd, 8, Unit::Latency),
];

pub fn run(options: &Options) -> Result<()> {
    let transports = crate::checked_settings()?.transports;
    let library = crate::library::path()?;
    let mut rows = vec![row(["", "size"])];
    rows.extend(ROWS.iter().map(|&(title, _, size, _)| row([title, &bytes(size)])));
    for (transport, _) in
        [("shm", transports.shm), ("tcp", transports.tcp)].into_iter().filter(|(_, allowed)| *allowed)
    {
        eprintln!("measuring {transport}...");
        let mut pair = Pair::start(&library, "ripstop", transport, MIB)?;
        rows[0].push(transport.into());
        for (&(_, case, size, unit), row) in ROWS.iter().zip(&mut rows[1..]) {
            row.push(unit.show(median(pair.measure(case, size, Duration::from_millis(options.time))?), size));
        }
        pair.finish()?;
    }
    table::print(&rows, 1)?;
    if cfg!(debug_assertions) {
        writeln!(io::stdout(), "\nThis is a debug build; use --release for real figures.")?;
    }
    Ok(())
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn bytes(size: usize) -> String {
    match size {
        MIB.. if size.is_multiple_of(MIB) => format!("{} MiB", size / MIB),
        KIB.. if size.is_multiple_of(KIB) => format!("{} KiB", size / KIB),
        _ => format!("{size} B"),
    }
}

impl Unit {
    fn show(self, nanoseconds: f64, size: usize) -> String {
        match self {
            Unit::Latency => format!("{:.2} µs  ", nanoseconds / 1e3),
            Unit::Rate => format!("{:.2} M/s ", 1e3 / nanoseconds),
            Unit::Bandwidth => format!("{:.2} GB/s", size as f64 / nanoseconds),
        }
    }
}
