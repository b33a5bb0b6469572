//! The `ripstop` command.

#![forbid(unsafe_code)]

mod bench;
mod doctor;
mod info;
mod key;
mod library;
mod manual;
mod run;
mod table;
mod top;
mod usage;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// A libfabric in which every operation ends exactly once, and one peer's failure stays that peer's.
#[derive(Parser)]
#[command(name = "ripstop", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program, or a whole MPI job, on ripstop instead of libfabric
    Run {
        /// Print why the job hangs, into its own output, once nothing has moved for this long
        #[arg(long, value_name = "SECONDS", value_parser = ripstop_runtime::settings::parse_time)]
        hang_report: Option<std::time::Duration>,
        /// The program and its arguments, such as `mpiexec -n 4 ./app`
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Print the path of libfabric.so.1
    Lib {
        /// Print the path of libripstop-fi.so instead, a provider for another libfabric to load
        #[arg(long)]
        provider: bool,
    },
    /// List what the library offers on this host, and the settings in effect
    Info(info::Options),
    /// Find out what would keep a job from working on this host, or try a running endpoint
    Doctor(doctor::Options),
    /// Show what the endpoints on this host are waiting for, or why a whole job hangs
    Top(top::Options),
    /// Measure latency, message rate and bandwidth between two processes, on one host or on two
    Bench(bench::Options),
    /// Write a new job key, for RIPSTOP_KEY_FILE
    Key {
        /// The file to make; it must not exist
        file: PathBuf,
    },
    /// Print the completions for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the man page, as roff
    Man,
    /// One of the doctor's trials
    #[command(hide = true, subcommand)]
    Trial(doctor::Trial),
    /// What waits beside a program for its end
    #[command(hide = true)]
    UsageListener(usage::Options),
    /// What waits beside a job for it to hang
    #[command(hide = true)]
    HangWatcher(top::hang_watcher::Options),
    /// The providers that a library lists
    #[command(hide = true)]
    Providers { library: PathBuf },
    /// One of the benchmark's two processes
    #[command(hide = true)]
    BenchWorker(bench::worker::Options),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { hang_report, command } => run::run(&command, hang_report),
        Command::Lib { provider } => {
            let path = if provider { library::provider_path() } else { library::path() };
            path.and_then(|path| Ok(writeln!(io::stdout(), "{}", path.display())?))
        }
        Command::Info(options) => info::print(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Completions { shell } => {
            manual::print_completions(&Arguments::command(), shell).map_err(Into::into)
        }
        Command::Man => manual::print_page(&Arguments::command()).map_err(Into::into),
        Command::Trial(trial) => trial.run(),
        Command::UsageListener(options) => usage::watch(&options).map_err(Into::into),
        Command::HangWatcher(options) => top::hang_watcher::run(&options),
        Command::Providers { library } => run::providers::print(&library),
        Command::Bench(options) => bench::run(&options),
        Command::Key { file } => key::create(&file),
        Command::BenchWorker(options) => bench::worker::run(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has seen enough, as with `ripstop info | head`.
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("ripstop: {error:#}");
            error.downcast_ref::<run::NotStarted>().map_or(ExitCode::FAILURE, run::NotStarted::exit_code)
        }
    }
}

fn print_json(value: &impl serde::Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// The settings, once they are known to be usable on this host.
fn checked_settings() -> anyhow::Result<ripstop_runtime::Settings> {
    let settings = ripstop_runtime::Settings::from_env()?;
    ripstop_runtime::interfaces::usable(&settings)?;
    Ok(settings)
}
