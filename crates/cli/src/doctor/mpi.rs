//! Whether each MPI on the PATH really uses ripstop, found out by running a job of two ranks on it.

use std::collections::HashSet;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use ripstop_runtime::witness::{self, Use};
use rustix::fs::{Access, access};

use super::{Report, Verdict, child};
use crate::witness::Witness;

struct Family {
    name: &'static str,
    /// What its launcher's `--version` has, one or another.
    marks: &'static [&'static str],
    libraries: &'static [&'static str],
    /// They keep the job on this host, even within a batch system's allocation.
    arguments: &'static [&'static str],
    /// Of its variables.
    prefix: &'static str,
    /// How to come by a build that can use libfabric.
    remedy: &'static str,
}

/// Debian tells its MPIs apart by suffix.
const LAUNCHERS: [&str; 4] = ["mpiexec", "mpirun", "mpiexec.openmpi", "mpiexec.mpich"];

const HYDRA: &[&str] = &["-launcher", "fork", "-hosts", "localhost", "-n", "2"];

const FAMILIES: &[Family] = &[
    Family {
        name: "Open MPI",
        marks: &["Open MPI", "OpenRTE"],
        libraries: &["libmpi.so.40"],
        arguments: &["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"],
        prefix: "OMPI_",
        remedy: "use a build configured --with-ofi, for which `ompi_info` lists \"mtl: ofi\"",
    },
    Family {
        name: "Intel MPI",
        marks: &["Intel"],
        libraries: &["libmpi.so.12"],
        arguments: HYDRA,
        prefix: "I_MPI_",
        remedy: "load its vars.sh or its module, and unset I_MPI_OFI_LIBRARY",
    },
    Family {
        name: "MPICH",
        marks: &["HYDRA"],
        libraries: &["libmpich.so.12", "libmpi.so.12"],
        arguments: HYDRA,
        prefix: "MPI",
        remedy: "use a build configured --with-device=ch4:ofi and --with-libfabric=DIR, not its embedded copy",
    },
];

/// Every launcher, in the PATH's order, and each once however many names it has.
fn launchers() -> Vec<PathBuf> {
    let (path, mut seen) = (env::var_os("PATH").unwrap_or_default(), HashSet::new());
    let candidates = env::split_paths(&path).flat_map(|directory| LAUNCHERS.map(|name| directory.join(name)));
    let executable = candidates.filter(|path| access(path, Access::EXEC_OK).is_ok());
    executable.filter(|path| path.canonicalize().is_ok_and(|real| seen.insert(real))).collect()
}

/// The library that was installed with a launcher.
fn library(launcher: &Path, family: &Family) -> Option<PathBuf> {
    let real = launcher.canonicalize().ok()?;
    let prefix = real.parent()?.parent()?;
    let debian = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let directories = ["lib", "lib64", "lib/release", &debian].map(|directory| prefix.join(directory));
    let mut candidates =
        family.libraries.iter().flat_map(|name| directories.iter().map(move |it| it.join(name)));
    candidates.find_map(|path| path.canonicalize().ok())
}

pub fn check(report: &mut Report, patience: Duration) -> Result<()> {
    let (launchers, mut tried) = (launchers(), HashSet::new());
    if launchers.is_empty() {
        report.ok("mpi", "there is no mpiexec on the PATH");
    }
    for launcher in &launchers {
        let version = child::run(Command::new(launcher).arg("--version"), patience)?.output;
        let family = FAMILIES.iter().find(|family| family.marks.iter().any(|mark| version.contains(mark)));
        match family.and_then(|family| Some((family, library(launcher, family)?))) {
            Some((family, library)) if tried.insert(library.clone()) => {
                // Only the first is what `mpiexec` means.
                let verdict = if *launcher == launchers[0] { Verdict::Problem } else { Verdict::Warning };
                try_job(report, verdict, (family, launcher, &library), patience)?;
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
    (family, launcher, library): (&Family, &Path, &Path),
    patience: Duration,
) -> Result<()> {
    let (witness, exe) = (Witness::new()?, env::current_exe()?);
    let mut job = Command::new(&exe);
    job.args(["run", "--"])
        .arg(launcher)
        .args(family.arguments)
        .arg(&exe)
        .args(["trial", "mpi"])
        .arg(library);
    // Launchers take these to mean that they are to start ranks on the allocation's other hosts.
    let is_batch =
        |name: &str| ["SLURM_", "PBS_", "LSB_", "SGE_", "PE_"].iter().any(|it| name.starts_with(it));
    for (name, _) in env::vars_os().filter(|(name, _)| is_batch(&name.to_string_lossy())) {
        job.env_remove(name);
    }
    let outcome = child::run(job.env(witness::VARIABLE, &witness.name), patience)?;
    let name = format!("{} ({})", launcher.display(), family.name);
    let (what, remedy) = match (witness.heard(), &outcome.failure) {
        (Some(Use::Opened), None) => {
            report.ok("mpi", format!("{name} ran two ranks on ripstop"));
            return Ok(());
        }
        (Some(Use::Opened), Some(failure)) => {
            (format!("opened an endpoint, and then {failure}"), "run a job with FI_LOG_LEVEL=warn to see why")
        }
        (Some(Use::Asked), _) => (
            "loaded ripstop, and opened no endpoint".into(),
            "run a job with FI_LOG_LEVEL=warn, which names any hint that was refused",
        ),
        (None, Some(failure)) => (format!("{failure} before it called libfabric"), family.remedy),
        (None, None) => ("ran without calling libfabric".into(), family.remedy),
    };
    let variables = crate::run::mpi_variables();
    let overrides = variables.iter().filter(|it| it.overrides && it.name.starts_with(family.prefix));
    let overrides: Vec<String> = overrides.map(|it| format!("{}={}", it.name, it.value)).collect();
    let remedy = match overrides.is_empty() {
        true => remedy.into(),
        false => format!(
            "unset {}, which `ripstop run` leaves as it is; failing that, {remedy}",
            overrides.join(" ")
        ),
    };
    report.fault(verdict, "mpi", format!("{name} {what}{}", outcome.quote()), remedy);
    Ok(())
}
