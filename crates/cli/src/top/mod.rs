//! `ripstop top`: this user's endpoints on this host, and what each is waiting for.

mod screen;
mod survey;
mod text;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, ensure};

use self::survey::Surveyor;

/// Between the two looks that `--once` takes its rates from.
const SAMPLE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Print the view once, as happens anyway without a terminal
    #[arg(long)]
    once: bool,
    /// Print it once, as JSON
    #[arg(long)]
    json: bool,
    /// Look only at these processes
    #[arg(short, long, value_delimiter = ',')]
    pid: Vec<u32>,
    /// The most rows of each list that --once prints for an endpoint
    #[arg(long, value_name = "N", default_value_t = 20)]
    rows: usize,
}

pub fn run(options: &Options) -> Result<()> {
    let mut surveyor = Surveyor::new(options.pid.clone());
    if !options.once && !options.json && io::stdout().is_terminal() {
        return screen::run(surveyor);
    }
    let mut processes = surveyor.survey()?;
    if processes.iter().any(|process| !process.endpoints.is_empty()) {
        std::thread::sleep(SAMPLE);
        processes = surveyor.survey()?;
    }
    for pid in &options.pid {
        let found = processes.iter().any(|process| process.pid == *pid);
        ensure!(found, "process {pid} is not one of this user's with a ripstop endpoint open");
    }
    if options.json {
        return crate::print_json(&processes);
    }
    let text = text::Text::new(&processes);
    let mut lines = text.overview();
    for index in 0..text.len() {
        lines.push(String::new());
        lines.extend(text.details(index, options.rows));
    }
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}
