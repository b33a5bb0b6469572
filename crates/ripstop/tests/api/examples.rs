//! The examples, which check their own results, under each launcher.

use std::path::PathBuf;

use crate::support::{built, command, have, outcome, succeed};

fn example(name: &str) -> PathBuf {
    let path = built().join("examples").join(name);
    assert!(path.exists(), "cargo builds the examples only if no single test target is named");
    path
}

/// Where `.ci/run` puts a launcher from conda-forge.
fn conda(name: &str) -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME")
        .map_or_else(home, PathBuf::from)
        .join("ripstop/mpi")
        .join(name)
        .join("bin/mpiexec")
}

fn run_all(launcher: PathBuf, options: &[&str]) {
    if !have(&launcher) {
        return;
    }
    for transport in ["shm", "tcp"] {
        for (name, ranks, says) in
            [("ping_pong", "2", "rank 1: ok"), ("stencil", "4", "2 x 2"), ("accumulate", "6", "ok: 6 ranks")]
        {
            let mut job = command(&launcher);
            job.env("RIPSTOP_TRANSPORTS", transport).args(options).args(["-n", ranks]).arg(example(name));
            let printed = succeed(&mut job);
            assert!(printed.contains(says), "{printed}");
        }
    }
}

const OPEN_MPI: &[&str] = &["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"];

#[test]
fn under_mpich() {
    run_all(conda("mpich5"), &[]);
}

#[test]
fn under_open_mpi_5() {
    run_all(conda("openmpi5"), OPEN_MPI);
}

#[test]
fn under_open_mpi_4() {
    run_all("mpiexec.openmpi".into(), OPEN_MPI);
}

/// Slurm's PMI variables outlive its socket, whose number may go to one of the rank's own.
#[test]
fn under_open_mpi_within_another_launchers_step() {
    if !have(conda("openmpi5")) {
        return;
    }
    for number in ["3", "4", "5", "99"] {
        let mut job = command(conda("openmpi5"));
        job.envs([("PMI_FD", number), ("PMI_RANK", "0"), ("PMI_SIZE", "1")]);
        assert!(succeed(job.args(OPEN_MPI).args(["-n", "2"]).arg(example("stencil"))).contains("1 x 2"));
    }
}

#[test]
fn alone_a_process_is_a_job_of_one() {
    assert!(succeed(&mut command(example("stencil"))).contains("1 x 1"));
}

#[test]
fn a_launcher_that_cannot_be_asked_is_an_error() {
    let broken = [("PMI_FD", "99"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")];
    for (variables, hint) in [(&[("SLURM_STEP_NUM_TASKS", "4")][..], "--mpi=pmix"), (&broken, "PMI_FD=99")] {
        let (success, printed) = outcome(command(example("stencil")).envs(variables.iter().copied()));
        assert!(!success && printed.contains(hint), "{printed}");
    }
}

#[test]
fn the_kv_cache_survives_a_restart() {
    for transport in ["shm", "tcp"] {
        let printed = succeed(command(example("kv_cache")).env("RIPSTOP_TRANSPORTS", transport));
        assert!(
            printed.contains("failed in mid-transfer") && printed.contains("every block was right"),
            "{printed}"
        );
    }
}

/// How soon the survivors agree is the drill's own figure, which a loaded test machine would not keep to.
#[test]
fn the_array_store_survives_its_drill() {
    for transport in ["shm", "tcp"] {
        let mut drill = command(example("array_store"));
        let printed =
            succeed(drill.env("RIPSTOP_TRANSPORTS", transport).args(["drill", "--agree-within", "60"]));
        assert!(printed.contains("read back right"), "{printed}");
    }
}
