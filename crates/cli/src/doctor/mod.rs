//! `ripstop doctor`: what would keep a job from working, and what to do about it.

mod child;
mod host;
mod mpi;
mod remote;
mod traffic;
mod verbs;

use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use ripstop_runtime::Settings;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Options {
    /// Try to reach this running endpoint, instead of checking this host
    #[arg(value_name = "HOST:PORT", value_parser = remote::parse)]
    endpoint: Option<String>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Seconds to wait for each trial [default: 5 for an endpoint, otherwise 60]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: Option<u64>,
}

/// What the doctor does in a process of its own, where a hang or a crash is only a finding.
#[derive(clap::Subcommand)]
pub enum Trial {
    Traffic { address: IpAddr },
    Mpi { library: PathBuf },
}

impl Trial {
    pub fn run(&self) -> Result<()> {
        rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        match self {
            Trial::Traffic { address } => traffic::exchange(*address),
            Trial::Mpi { library } => Ok(ripstop_driver::mpi::exchange(library, mpi::MESSAGE_LEN)?),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Some jobs will suffer.
    Warning,
    /// Jobs will fail, or will not use ripstop.
    Problem,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

/// The findings so far. Text is printed as they come, since a trial may take long.
struct Report {
    findings: Vec<Finding>,
    json: bool,
}

impl Report {
    fn ok(&mut self, check: &'static str, detail: impl ToString) {
        self.add(Finding { check, verdict: Verdict::Ok, detail: detail.to_string(), remedy: None });
    }

    fn warning(&mut self, check: &'static str, detail: impl ToString, remedy: impl ToString) {
        self.fault(Verdict::Warning, check, detail, remedy);
    }

    fn problem(&mut self, check: &'static str, detail: impl ToString, remedy: impl ToString) {
        self.fault(Verdict::Problem, check, detail, remedy);
    }

    fn fault(&mut self, verdict: Verdict, check: &'static str, detail: impl ToString, remedy: impl ToString) {
        self.add(Finding { check, verdict, detail: detail.to_string(), remedy: Some(remedy.to_string()) });
    }

    fn add(&mut self, finding: Finding) {
        if !self.json {
            let word = ["ok", "warning", "PROBLEM"][finding.verdict as usize];
            let remedy =
                finding.remedy.as_ref().map(|remedy| format!("\nremedy: {remedy}")).unwrap_or_default();
            let text = format!("{}{remedy}", finding.detail).replace('\n', &format!("\n{:21}", ""));
            // A reader that has left is noticed at the end.
            let _ = writeln!(io::stdout(), "{word:<9}{:<12}{text}", finding.check);
        }
        self.findings.push(finding);
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }
}

pub fn run(options: &Options) -> Result<()> {
    let report = &mut Report { findings: Vec::new(), json: options.json };
    let patience = |default| Duration::from_secs(options.timeout.unwrap_or(default));
    match (host::settings(report), &options.endpoint) {
        (Some(settings), Some(endpoint)) => remote::check(report, &settings, endpoint, patience(5)),
        (Some(settings), None) => check_host(report, &settings, patience(60))?,
        (None, _) => {}
    }
    let (problems, warnings) = (report.count(Verdict::Problem), report.count(Verdict::Warning));
    if options.json {
        crate::print_json(&report.findings)?;
    } else if problems == 0 {
        writeln!(io::stdout(), "\nNo problem found. Warnings: {warnings}.")?;
    }
    match problems {
        0 => Ok(()),
        1 => bail!("found 1 problem"),
        _ => bail!("found {problems} problems"),
    }
}

fn check_host(report: &mut Report, settings: &Settings, patience: Duration) -> Result<()> {
    let loads = host::library(report);
    let Some(address) = host::interface(report, settings) else { return Ok(()) };
    let has_ports = host::ports(report, settings, address);
    host::descriptors(report);
    let has_verbs = verbs::check(report, settings, address);
    // Without these every trial would fail, for a reason that has been given.
    if loads && has_ports {
        let allowed = settings.transports;
        let transports = [
            ("shm", allowed.shm),
            ("tcp", allowed.tcp),
            ("verbs", has_verbs),
            ("bridge", settings.bridge().is_some()),
        ];
        for (transport, _) in transports.into_iter().filter(|&(_, wanted)| wanted) {
            traffic::check(report, transport, address, patience)?;
        }
        mpi::check(report, patience)?;
    }
    Ok(())
}
