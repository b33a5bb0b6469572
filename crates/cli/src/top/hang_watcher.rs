//! The process beside rank 0 that prints the verdict when nothing in the job has moved for a while.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use ripstop_runtime::settings::parse_time;
use ripstop_runtime::view::{InspectionServer, Scope};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::job::{Choice, Job, parent_of, quiet_for};
use super::survey;
use super::units::duration;

/// The job is looked at no more often than this many times in the time that it must be still.
const LOOKS: u32 = 8;
const ROWS: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    pid: u32,
    #[arg(value_parser = parse_time)]
    still: Duration,
    /// The launcher that started that process. It is given once we are an orphan.
    launcher: Option<u32>,
}

pub fn run(&Options { pid, still, launcher }: &Options) -> Result<()> {
    let Some(launcher) = launcher else {
        // A launcher takes its ranks for alive while their sockets to it are open.
        ripstop_runtime::pass_on_no_descriptors();
        let launcher = parent_of(pid).unwrap_or(0).to_string();
        Command::new(std::env::current_exe()?).args(std::env::args_os().skip(1)).arg(launcher).spawn()?;
        return Ok(());
    };
    let is_rank =
        survey::ask(|server| server.pid == pid, Scope::Process)?.iter().any(|it| it.about.rank.is_some());
    let (mut followed, mut pause, mut is_reported) = (Some(pid), still, false);
    while let Some(pid) = followed {
        if ends_within(pid, pause) {
            // Rank 0 may finish and leave the others waiting.
            let others = InspectionServer::all()?.into_iter().map(|server| server.pid);
            followed =
                others.filter(|_| is_rank).find(|&other| other != pid && parent_of(other) == Some(launcher));
            pause = still / LOOKS;
            continue;
        }
        // The whole job is asked only once this host is still.
        let local = Choice::new(None, &[pid])?.local_ranks().unwrap_or_default();
        let mut quiet = local.iter().map(quiet_for).reduce(f64::min).unwrap_or(0.0);
        if quiet >= still.as_secs_f64() && !is_reported {
            let job = Job::new(local, still);
            quiet = job.processes.iter().map(quiet_for).fold(quiet, f64::min);
            if quiet >= still.as_secs_f64() && job.is_waiting() {
                let heading = format!("ripstop: nothing has moved in this job for {}\n", duration(quiet));
                // One write, so that the ranks' own lines do not come between.
                io::stderr().write_all((heading + &job.lines(ROWS).join("\n") + "\n").as_bytes())?;
                is_reported = true;
            }
        }
        let left = Duration::try_from_secs_f64(still.as_secs_f64() - quiet);
        is_reported &= left.is_err() || left == Ok(Duration::ZERO);
        pause = left.unwrap_or(still / 2).max(still / LOOKS);
    }
    Ok(())
}

/// The job's output stays open while we live, so we must not outlast it.
fn ends_within(pid: u32, time: Duration) -> bool {
    let open =
        || -> Option<OwnedFd> { pidfd_open(Pid::from_raw(pid.try_into().ok()?)?, PidfdFlags::empty()).ok() };
    open().is_none_or(|process| {
        poll(&mut [PollFd::new(&process, PollFlags::IN)], time.try_into().ok().as_ref()) != Ok(0)
    })
}
