//! Starting the process that reports a job's hang, under `RIPSTOP_HANG_REPORT`.
//!
//! Rank 0 starts it, since the launcher's host may have no rank to look from, and only a rank has the job's output.

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Settings;
use crate::view::process::own_rank;

/// Holds the path of the `ripstop` command. It is no setting: only the command sets it.
pub const VARIABLE: &str = "RIPSTOP_COMMAND";

/// What Open MPI and MPICH set in processes that a job has spawned, whose ranks count from 0 again.
const SPAWNED: [&str; 2] = ["OMPI_PARENT_PORT", "PMI_SPAWNED"];

pub(crate) fn start(settings: &Settings) {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let is_first = || {
        own_rank().is_none_or(|rank| rank == 0) && SPAWNED.iter().all(|name| std::env::var_os(name).is_none())
    };
    let Some(after) = settings.hang_report.filter(|_| !STARTED.swap(true, Relaxed) && is_first()) else {
        return;
    };
    if !settings.top {
        return log::error!("no hang will be reported, since RIPSTOP_TOP=0 hides the job");
    }
    let mut watcher = Command::new(std::env::var_os(VARIABLE).unwrap_or("ripstop".into()));
    watcher.args(["hang-watcher", &std::process::id().to_string(), &after.as_secs_f64().to_string()]);
    match watcher.env_remove("LD_PRELOAD").stdin(Stdio::null()).stdout(Stdio::null()).spawn() {
        // It leaves an orphan to do the watching, so that `wait` in the program finds no child.
        Ok(mut child) => drop(child.wait()),
        Err(error) => {
            log::error!("no hang will be reported: cannot run {}: {error}", watcher.get_program().display())
        }
    }
}
