//! Whether each MPI on the PATH really uses ripstop, found out by sending a message between two ranks.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use ripstop_runtime::usage::{self, Use};
use rustix::fs::{Access, access};

use super::{Report, Verdict, child};
use crate::run::installation::{Family, Installation};
use crate::usage::UsageListener;

/// Debian tells its MPIs apart by suffix.
const LAUNCHERS: [&str; 4] = ["mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich"];

/// What the ranks send each other.
pub const MESSAGE_LEN: usize = 256 << 10;

/// How to try one kind of MPI.
struct Recipe {
    name: &'static str,
    /// They keep the job on this host, even within a batch system's allocation.
    arguments: &'static [&'static str],
    /// Unless the user has set it, this makes ranks of one host talk as those of two would.
    as_two_hosts: Option<(&'static str, &'static str)>,
    /// How to come by a build that can use libfabric.
    remedy: &'static str,
}

fn recipe(family: Family) -> Recipe {
    const HYDRA: &[&str] = &["-launcher", "fork", "-hosts", "localhost", "-n", "2"];
    match family {
        Family::OpenMpi => Recipe {
            name: "Open MPI",
            arguments: &["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
            as_two_hosts: None,
            remedy: "use a build configured --with-ofi, for which `ompi_info` lists \"mtl: ofi\"",
        },
        Family::Intel => Recipe {
            name: "Intel MPI",
            arguments: HYDRA,
            as_two_hosts: Some(("I_MPI_FABRICS", "ofi")),
            remedy: "load its vars.sh or its module, and unset I_MPI_OFI_LIBRARY",
        },
        Family::Mpich => Recipe {
            name: "MPICH",
            arguments: HYDRA,
            as_two_hosts: Some(("MPIR_CVAR_NUM_CLIQUES", "2")),
            remedy: "use a build configured --with-device=ch4:ofi and --with-libfabric=DIR, not its embedded copy",
        },
    }
}

/// Every launcher, in the PATH's order, and each once however many names it has.
fn launchers() -> Vec<PathBuf> {
    let (path, mut seen) = (env::var_os("PATH").unwrap_or_default(), HashSet::new());
    let candidates = env::split_paths(&path).flat_map(|directory| LAUNCHERS.map(|name| directory.join(name)));
    let executable = candidates.filter(|path| access(path, Access::EXEC_OK).is_ok());
    executable.filter(|path| path.canonicalize().is_ok_and(|real| seen.insert(real))).collect()
}

pub fn check(report: &mut Report, patience: Duration) -> Result<()> {
    let (launchers, mut tried) = (launchers(), HashSet::new());
    if launchers.is_empty() {
        report.ok("mpi", "there is no mpiexec on the PATH");
    }
    for launcher in &launchers {
        match Installation::of(launcher).and_then(|it| Some((it.family, it.library()?))) {
            Some((family, library)) if tried.insert(library.clone()) => {
                // Only the first is what `mpiexec` means.
                let verdict = if *launcher == launchers[0] { Verdict::Problem } else { Verdict::Warning };
                try_job(report, verdict, (&recipe(family), launcher, &library), patience)?;
            }
            Some(_) => {}
            None => report.warning(
                "mpi",
                format!(
                    "{} was not tried: it is of no known MPI, or its library is not beside it",
                    launcher.display()
                ),
                "run a job with `RIPSTOP_SUMMARY=1 ripstop run --`, which tells whether it used ripstop",
            ),
        }
    }
    Ok(())
}

fn try_job(
    report: &mut Report,
    verdict: Verdict,
    (recipe, launcher, library): (&Recipe, &Path, &Path),
    patience: Duration,
) -> Result<()> {
    let name = format!("{} ({})", launcher.display(), recipe.name);
    if let Some(reason) = crate::run::obstacle(launcher) {
        let remedy =
            "`ripstop run` leaves that choice as it is: unset it, in the environment or in mca-params.conf";
        report.fault(verdict, "mpi", format!("{name} runs without ripstop: {reason}"), remedy);
        return Ok(());
    }
    let (usage, exe) = (UsageListener::new()?, env::current_exe()?);
    let mut job = Command::new(&exe);
    job.args(["run", "--"])
        .arg(launcher)
        .args(recipe.arguments)
        .arg(&exe)
        .args(["trial", "mpi"])
        .arg(library);
    // Launchers take these to mean that they are to start ranks on the allocation's other hosts.
    let is_batch =
        |name: &str| ["SLURM_", "PBS_", "LSB_", "SGE_", "PE_"].iter().any(|it| name.starts_with(it));
    for (name, _) in env::vars_os().filter(|(name, _)| is_batch(&name.to_string_lossy())) {
        job.env_remove(name);
    }
    job.envs(recipe.as_two_hosts.filter(|(name, _)| env::var_os(name).is_none())).env("RIPSTOP_SUMMARY", "1");
    let outcome = child::run(job.env(usage::VARIABLE, &usage.name), patience)?;
    let (what, remedy) = match (usage.heard(), &outcome.failure) {
        (Some(Use::Opened), None) if sent(&outcome.output) >= MESSAGE_LEN => {
            report.ok("mpi", format!("{name} ran two ranks on ripstop, and their messages came intact"));
            return Ok(());
        }
        (Some(Use::Opened), None) => (
            "opened an endpoint, and sent its messages another way".into(),
            "unset those of the MPI's variables that choose its path between ranks",
        ),
        (Some(Use::Opened), Some(failure)) => {
            (format!("opened an endpoint, and then {failure}"), "run a job with FI_LOG_LEVEL=warn to see why")
        }
        (Some(Use::Asked), _) => (
            "loaded ripstop, and opened no endpoint".into(),
            "run a job with FI_LOG_LEVEL=warn, which names any hint that was refused",
        ),
        (None, Some(failure)) => (format!("{failure} before it called libfabric"), recipe.remedy),
        (None, None) => ("ran without calling libfabric".into(), recipe.remedy),
    };
    report.fault(verdict, "mpi", format!("{name} {what}{}", outcome.quote()), remedy);
    Ok(())
}

/// The payload that the ranks' summaries say went through ripstop.
fn sent(output: &str) -> usize {
    let words = output.lines().filter(|line| line.starts_with("ripstop: ")).flat_map(str::split_whitespace);
    words.filter_map(|word| word.strip_prefix("sent=")?.parse::<usize>().ok()).sum()
}
