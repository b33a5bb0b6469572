//! What MPI guarantees on order, cancels, progress and privacy: in staged cases, and in seeded programs.

use crate::mpi::{MPICH_5, Mpi, OPEN_MPI_4, OPEN_MPI_5, payload};
use crate::scenarios;
use crate::support::{HEADERS, RIPSTOP, command, have, ripstop, run, source, start};

const PATHS: [&str; 2] = ["shm", "tcp"];

/// MPICH takes the odd ranks for a second host, and keeps its own path within each.
fn check(mpi: &Mpi, path: &str, ranks: u64, arguments: &[&str]) {
    if !mpi.is_installed() {
        return;
    }
    let mut job = ripstop();
    job.args(["run", "--"]).env("MPIR_CVAR_NUM_CLIQUES", "2");
    // Set inside the launcher, or `ripstop run` would turn off MPICH's own path.
    mpi.launch(&mut job, ranks).args(["env", &format!("RIPSTOP_TRANSPORTS={path}")]);
    let outcome = run(job.arg(mpi.program("guarantees")).args(arguments)).success();
    let [_, _, sent, received] = outcome.summary(path);
    assert!(sent.min(received) >= payload(&outcome), "{path}: {outcome:?}");
}

fn check_seeds(mpi: &Mpi, seeds: &str, layout: &str, ranks: &str) {
    if mpi.is_installed() && have(&["python3"]) {
        let mut script = command(source("../../../scripts/mpi-seeds"));
        script.args([seeds, "--ripstop", RIPSTOP, "--mpi", mpi.name, "--layout", layout, "--ranks", ranks]);
        run(script.args(["--failures", "1"])).success();
    }
}

/// The job has a network namespace to itself, so every port there that a rank listens on is one of its endpoints.
fn intrude(mpi: &Mpi) {
    if !mpi.is_installed() || !have(&[HEADERS, "root", "ip", "ss", "nsenter"]) {
        return;
    }
    let (directory, mut job) = (tempfile::tempdir().unwrap(), command("unshare"));
    job.args(["--net", "sh", "-c", "ip link set lo up && exec \"$@\"", "sh", RIPSTOP, "run", "--"]);
    let job = start(mpi.launch(&mut job, 2).arg(mpi.program("intruder")).arg(directory.path()));
    assert_eq!(job.first_line().trim(), "waiting");

    let namespace = format!("--net=/proc/{}/ns/net", job.id());
    let listeners = run(command("nsenter").args([&namespace, "ss", "-Hltnp"])).success().stdout;
    let of_ranks = listeners.lines().filter(|line| line.contains("\"intruder-"));
    let ports: Vec<_> =
        of_ranks.filter_map(|line| line.split_whitespace().nth(3)?.strip_prefix("127.0.0.1:")).collect();
    assert!(ports.len() >= 2, "{listeners}");
    let mut intruder = scenarios::program_in(&["nsenter", &namespace]);
    run(intruder.env("RIPSTOP_TEST_PORTS", ports.join(" ")).args([scenarios::INTRUDER, "tcp"])).success();
    std::fs::write(directory.path().join("tried"), "").unwrap();
    let log = job.wait().success().stderr;
    assert!((1..=ports.len()).contains(&log.matches("RIPSTOP_PUBLIC").count()), "{log}");
}

#[test]
fn mpich_keeps_each_senders_order_under_any_source() {
    for path in PATHS {
        check(&MPICH_5, path, 3, &["any-source-order"]);
    }
}

/// Returns the job's log.
fn break_networks(cases: &[&str]) -> Option<String> {
    (MPICH_5.is_installed() && have(&["root", "ip", "nft", "ss", "tc"])).then(|| {
        let mut script = command(source("../../../scripts/network-faults"));
        let outcome = run(script.arg(RIPSTOP).args(cases).env("OUTAGE", "12")).success();
        assert_eq!(outcome.stdout.matches("once and in order").count(), 2 * cases.len(), "{outcome:?}");
        outcome.stderr
    })
}

#[test]
fn a_job_goes_on_through_resets_and_the_loss_of_a_network() {
    break_networks(&["resets", "cut-0", "cut-1", "dead"]);
}

#[test]
fn a_job_waits_out_an_outage_and_says_so() {
    if let Some(log) = break_networks(&["outage"]) {
        // At most once from each rank of each job.
        assert!((1..=4).contains(&log.matches("has heard nothing from").count()), "{log}");
    }
}

macro_rules! tests_of {
    ($($module:ident: $mpi:ident),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn a_receive_that_has_begun_is_not_cancelled() {
                for path in PATHS {
                    check(&$mpi, path, 2, &["late-cancel"]);
                }
            }

            #[test]
            fn a_barrier_passes_a_flood_of_sends() {
                check(&$mpi, "shm", 2, &["flood", "40000", "1024"]);
                check(&$mpi, "tcp", 2, &["flood", "200000", "8"]);
            }

            #[test]
            fn isend_returns_while_the_receiver_is_outside_mpi() {
                for path in PATHS {
                    let signals = tempfile::tempdir().unwrap();
                    check(&$mpi, path, 2, &["absent-receiver", signals.path().to_str().unwrap()]);
                }
            }

            #[test]
            fn another_user_is_kept_out() {
                intrude(&$mpi);
            }

            #[test]
            fn private_names_pass_through_spawn_connect_and_accept() {
                if $mpi.is_installed() {
                    let mut job = ripstop();
                    run($mpi.launch(job.args(["run", "--"]), 1).arg($mpi.program("spawn"))).success();
                }
            }

            #[test]
            fn seeded_programs_with_local_and_remote_peers() {
                check_seeds(&$mpi, "0..24", "mixed", "3");
            }

            #[test]
            fn seeded_programs_on_one_host() {
                check_seeds(&$mpi, "24..48", "local", "4");
            }
        }
    )*};
}

tests_of!(open_mpi_4: OPEN_MPI_4, open_mpi_5: OPEN_MPI_5, mpich_5: MPICH_5);
