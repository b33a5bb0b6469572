//! `ripstop top`: the endpoints on this host and what each is waiting for, or a whole job and why it hangs.

pub mod hang_watcher;
mod job;
mod metrics;
mod screen;
mod survey;
mod terms;
mod text;
mod units;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use ripstop_runtime::settings::parse_time;

use self::job::{Choice, Job};
use self::survey::Surveyor;

/// Between the two looks that `--once` takes its rates from.
const SAMPLE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Show a whole job, on all its hosts, and say why it hangs. Of several, choose by a pid or a Slurm job id
    #[arg(short, long, value_name = "ID")]
    job: Option<Option<String>>,
    /// With --job: how long nothing must have moved before that is a hang
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = parse_time, requires = "job")]
    still: Duration,
    /// Print the view once, as happens anyway without a terminal
    #[arg(long)]
    once: bool,
    /// Print it once, as JSON
    #[arg(long)]
    json: bool,
    /// Print the counters once, in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    metrics: bool,
    /// Look only at these processes, or with --job at their job
    #[arg(short, long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// The most rows of each list that --once prints. A job with more ranks has like ones folded together
    #[arg(long, value_name = "N", default_value_t = 20)]
    rows: usize,
}

impl Options {
    fn is_live(&self) -> bool {
        !self.once && !self.json && !self.metrics && io::stdout().is_terminal()
    }
}

pub fn run(options: &Options) -> Result<()> {
    let lines = match &options.job {
        Some(id) => show_job(options, id.as_deref())?,
        None => show_host(options)?,
    };
    Ok(lines.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?)
}

/// Returns what is left to print.
fn show_host(options: &Options) -> Result<Vec<String>> {
    let mut surveyor = Surveyor::new(options.pid.clone());
    let mut processes = surveyor.survey()?;
    if options.is_live() {
        return screen::run(processes, move || surveyor.survey()).map(|()| Vec::new());
    } else if !options.metrics && processes.iter().any(|process| !process.endpoints.is_empty()) {
        std::thread::sleep(SAMPLE);
        processes = surveyor.survey()?;
    }
    for pid in &options.pid {
        let found = processes.iter().any(|process| process.about.pid == *pid);
        ensure!(found, "process {pid} is not one of this user's with a ripstop endpoint open");
    }
    if options.json {
        return Ok(vec![serde_json::to_string_pretty(&processes)?]);
    } else if options.metrics {
        return Ok(metrics::lines(&processes));
    }
    let text = text::Text::new(&processes);
    let details =
        (0..text.len()).flat_map(|index| [vec![String::new()], text.details(index, options.rows)].concat());
    Ok(text.overview().into_iter().chain(details).collect())
}

fn show_job(options: &Options, id: Option<&str>) -> Result<Vec<String>> {
    let (mut choice, still) = (Choice::new(id, &options.pid)?, options.still);
    let job = Job::new(choice.local_ranks()?, still);
    Ok(match () {
        () if options.json => vec![serde_json::to_string_pretty(&job)?],
        () if options.metrics => metrics::lines_of_job(&job),
        () if options.is_live() => {
            screen::run(job, move || Ok(Job::new(choice.local_ranks()?, still))).map(|()| Vec::new())?
        }
        () => job.lines(options.rows),
    })
}
