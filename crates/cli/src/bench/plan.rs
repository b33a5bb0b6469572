//! Which cases are measured at which sizes.

use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, MESSAGE_OVERHEAD};

use super::Options;
use super::cases::{Case, Task};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const BUFFER_MAX: usize = 1 << 30;

pub type Sweep = RangeInclusive<usize>;

const SELECTION: &[Case] = &[Case::Latency, Case::Stream, Case::Put, Case::Get, Case::FetchAdd];

fn usual_sizes(case: Case) -> &'static [usize] {
    match case {
        Case::Latency => &[8, 4 * KIB, 64 * KIB],
        Case::Stream => &[8, 64 * KIB, MIB],
        Case::Put => &[8, MIB],
        Case::CallPull | Case::CallPush => &[MIB],
        _ => &[8],
    }
}

pub fn tasks(options: &Options, receive_budget: usize) -> Result<Vec<Task>> {
    let cases = match options.cases.as_slice() {
        [] if options.sweep.is_some() => &SELECTION[..2],
        [] => SELECTION,
        named => named,
    };
    let mut tasks = Vec::new();
    for &case in cases {
        let sizes = match &options.sweep {
            _ if case == Case::FetchAdd => vec![8],
            Some(range) => half_octaves(range),
            None if options.size.is_empty() => usual_sizes(case).to_vec(),
            None => options.size.clone(),
        };
        let (depth, time) = (options.depth as usize, Duration::from_millis(options.time));
        tasks.extend(sizes.into_iter().map(|size| Task { case, size, depth, time }));
    }
    for task in &tasks {
        // One peer gets under half of the budget, and the sender would wait for more.
        let waiting = task.depth * (task.size.min(FRAME_PAYLOAD_MAX) + MESSAGE_OVERHEAD);
        ensure!(
            task.case != Case::Unexpected || waiting <= receive_budget / 7 * 3,
            "{} messages cannot wait at once; lower --depth, or raise RIPSTOP_RECEIVE_BUDGET",
            task.depth
        );
        ensure!(
            task.buffer_len() <= 2 * BUFFER_MAX,
            "{} of {} needs too much memory",
            task.case,
            size_name(task.size)
        );
    }
    Ok(tasks)
}

/// 1, 2, 3, 4, 6, 8, 12 and so on, and both ends of the range.
fn half_octaves(range: &Sweep) -> Vec<usize> {
    let steps = (0..=BUFFER_MAX.ilog2()).flat_map(|octave| [1 << octave, (3 << octave) / 2]);
    let inner = steps.filter(|size| range.contains(size));
    let mut sizes: Vec<usize> = [*range.start()].into_iter().chain(inner).chain([*range.end()]).collect();
    sizes.dedup();
    sizes
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let size = ripstop_runtime::settings::parse_bytes(text).filter(|size| (1..=BUFFER_MAX).contains(size));
    size.ok_or("expected a size from 1 to 1G")
}

pub fn parse_sweep(text: &str) -> Result<Sweep, &'static str> {
    let (from, to) = text.split_once("..").ok_or("expected a range such as 8..4M")?;
    Some(parse_size(from)?..=parse_size(to)?).filter(|range| !range.is_empty()).ok_or("the range is empty")
}

pub fn size_name(size: usize) -> String {
    match size {
        MIB.. if size.is_multiple_of(MIB) => format!("{} MiB", size / MIB),
        KIB.. if size.is_multiple_of(KIB) => format!("{} KiB", size / KIB),
        _ => format!("{size} B"),
    }
}
