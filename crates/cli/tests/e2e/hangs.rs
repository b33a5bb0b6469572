//! `ripstop top --job` and `ripstop run --hang-report`, on MPI jobs that hang across two hosts.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::mpi::{Hosts, MPICH_5, Mpi, OPEN_MPI_4, OPEN_MPI_5};
use crate::support::{RIPSTOP, Running, command, have, run, start};
use crate::top::until;

/// `tests/mpi/hangs.c` on four ranks.
struct Job {
    running: Running,
    hosts: Hosts,
}

impl Job {
    fn start(mpi: &Mpi, manner: &str, options: &[&str], settings: &[(&str, &str)]) -> Option<Job> {
        (mpi.is_installed() && have(&["root", "ip"])).then(|| {
            let hosts = Hosts::new();
            let mut job = mpi.across(&hosts, options);
            let running = start(job.envs(settings.iter().copied()).arg(mpi.program("hangs")).arg(manner));
            assert_eq!(running.first_line(), "started");
            Job { running, hosts }
        })
    }

    /// What the job has written to standard error, but for the warning that Open MPI's launcher gives when its
    /// agent starts before it has set the agent's process group.
    fn errors(&self) -> String {
        let errors = self.running.errors();
        errors.split_inclusive('\n').filter(|line| !line.contains(": Warning: setpgid(")).collect()
    }

    fn top(&self, host: usize, options: &[&str]) -> String {
        let mut top = command("ip");
        top.args(["netns", "exec", &self.hosts.names[host], RIPSTOP, "top", "--job"]).args(options);
        run(&mut top).success().stdout
    }

    /// Waits for the job to settle so that its first verdict is this, from either host. Returns all that is shown.
    #[track_caller]
    fn is_found(&self, hosts: &[usize], verdict: &str) -> String {
        let (start, shown) = (Instant::now(), RefCell::new(String::new()));
        for &host in hosts {
            until(|| {
                shown.replace(self.top(host, &["--still", "2"]));
                assert!(
                    start.elapsed() < Duration::from_secs(200),
                    "no \"{verdict}\" in\n{}",
                    shown.borrow()
                );
                let is_it = shown
                    .borrow()
                    .lines()
                    .nth(1)
                    .is_some_and(|line| line.starts_with(&format!("verdict: {verdict}")));
                is_it || (std::thread::sleep(Duration::from_millis(300)), false).1
            });
        }
        shown.take()
    }
}

fn expect(mpi: &Mpi, manner: &str, settings: &[(&str, &str)], verdict: &str) {
    if let Some(job) = Job::start(mpi, manner, &[], settings) {
        let shown = job.is_found(&[0, 1], verdict);
        assert!(shown.starts_with("hangs-") && shown.contains(": 4 ranks on 2 hosts\n"), "{shown}");
        assert_eq!((shown.matches("verdict:").count(), shown.lines().count()), (1, 8), "{shown}");
        assert_eq!(job.errors(), "");
    }
}

fn silent_network(mpi: &Mpi) {
    let Some(job) = Job::start(mpi, "slow", &[], &[]) else { return };
    run(command("ip").args(["-n", &job.hosts.names[1], "addr", "flush", "dev", "wire"])).success();
    let verdict = "the network to 198.18.0.2 is silent, or that host is down, and links wait for up to \
                   RIPSTOP_PEER_TIMEOUT; ranks 0-1 wait for ranks 2-3";
    job.is_found(&[0], verdict);
}

fn healthy(mpi: &Mpi) {
    for (manner, still, last) in [("slow", "5", "no_hang"), ("overlap", "2", "computing")] {
        let Some(job) = Job::start(mpi, manner, &[], &[]) else { return };
        let start = Instant::now();
        until(|| {
            let shown: Value = serde_json::from_str(&job.top(0, &["--json", "--still", still])).unwrap();
            let kinds: Vec<_> =
                shown["verdicts"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect();
            assert!(kinds.iter().all(|kind| [last, "no_hang"].contains(kind)), "{:#}", shown["verdicts"]);
            assert_eq!(shown["processes"].as_array().unwrap().len(), 4);
            std::thread::sleep(Duration::from_millis(300));
            let is_still = |process: &Value| {
                process["endpoints"].as_array().unwrap().iter().all(|it| it["still"].as_f64() > Some(3.0))
            };
            match manner {
                // Long enough that it would count as hung if its messages were overlooked.
                "slow" => start.elapsed() > Duration::from_secs(7),
                _ => shown["processes"].as_array().unwrap().iter().all(is_still),
            }
        });
    }
}

fn hang_report(mpi: &Mpi) {
    let Some(job) = Job::start(mpi, "tag", &["--hang-report", "2s"], &[]) else { return };
    until(|| job.errors().contains(&format!("\nverdict: {TAGS}")));
    assert!(job.errors().starts_with("ripstop: nothing has moved in this job for "));
}

/// Open MPI has an endpoint that it never polls, and whose posts are thus first noted by a look.
#[test]
fn the_first_look_finds_the_hang() {
    let Some(job) = Job::start(&OPEN_MPI_4, "ring", &[], &[]) else { return };
    std::thread::sleep(Duration::from_secs(8));
    let shown = job.top(0, &["--still", "2"]);
    assert!(
        shown.contains("verdict: ranks 0-3 wait for each other: rank 0 in a receive from rank 1"),
        "{shown}"
    );
}

#[test]
fn a_wait_between_a_receive_and_a_collective_is_laid_on_both() {
    let verdict = "ranks 0,2 wait for each other: rank 0 has not joined MPI_Barrier: rank 0 waits in a receive from rank 2";
    expect(&OPEN_MPI_4, "forgotten", &[], verdict);
    expect(
        &OPEN_MPI_4,
        "unlike",
        &[],
        "the collectives differ: ranks 0-1 are in MPI_Barrier, ranks 2-3 are in MPI_Barrier on",
    );
}

#[test]
fn no_deadlock_is_claimed_while_some_rank_or_thread_may_still_send() {
    let Some(job) = Job::start(&OPEN_MPI_4, "early", &[], &[]) else { return };
    let shown = job.is_found(&[0], "rank 2 has been computing");
    assert!(
        shown.contains("\nverdict: unless the right message is still to come, the tags differ"),
        "{shown}"
    );
    drop(job);
    expect(&OPEN_MPI_4, "threads", &[], "cannot tell, since another thread of ranks 0-3 may still act");
}

/// Its masks are those of the usual layout, and its fields are elsewhere.
#[test]
fn a_layout_that_is_not_recognised_is_shown_raw() {
    if let Some(job) = Job::start(&OPEN_MPI_4, "tag", &[], &[("OMPI_MCA_mtl_ofi_tag_mode", "ofi_tag_1")]) {
        until(|| job.top(0, &[]).contains("a receive from any source with tag 0x8 ignoring 0x100000000"));
    }
}

#[test]
fn the_view_of_one_host_has_the_same_terms_and_none_of_the_mpis_own_receives() {
    let Some(job) = Job::start(&MPICH_5, "cycle", &[], &[]) else { return };
    let top =
        || run(command("ip").args(["netns", "exec", &job.hosts.names[0], RIPSTOP, "top"])).success().stdout;
    until(|| top().contains("synchronous send"));
    let shown = top().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        shown.contains("Waiting operations: 1 ") && shown.contains(" 1001 0 - a matching receive"),
        "{shown}"
    );
    assert!(!shown.contains("multi-receive"), "{shown}");
}

const TAGS: &str =
    "the tags differ: rank 2 waits in a receive from rank 0 with tag 8, and rank 0 has sent it tag 7";

macro_rules! tests_of {
    ($($module:ident: $mpi:ident),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn a_cycle() {
                let verdict = "ranks 0,2 wait for each other: rank 0 in a synchronous send to rank 2 with tag 1001, \
                               rank 2 in a synchronous send to rank 0 with tag 1001";
                expect(&$mpi, "cycle", &[], verdict);
            }

            #[test]
            fn a_near_match() {
                expect(&$mpi, "tag", &[("RIPSTOP_ENCRYPT", "1")], TAGS);
                let verdict = "the communicators differ: rank 2 waits in a probe from any source with tag 7, and rank 0 \
                               has sent that on communicator ";
                expect(&$mpi, "communicator", &[], verdict);
            }

            #[test]
            fn a_rank_that_has_not_joined_a_collective() {
                expect(&$mpi, "absent", &[], "rank 3 has not joined MPI_Barrier: rank 3 has been computing");
            }

            #[test]
            fn a_rank_that_is_computing_or_stopped() {
                expect(&$mpi, "stopped", &[], "rank 2, on far, is stopped, by a signal or a debugger; ranks 0-1");
                if let Some(job) = Job::start(&$mpi, "computing", &[], &[("RIPSTOP_PROGRESS", "manual")]) {
                    let shown = job.is_found(&[0], "rank 2 has ");
                    assert!(shown.contains("rank 2 has been computing, or blocked outside MPI"), "{shown}");
                }
            }

            #[test]
            fn a_limit_that_is_full() {
                if let Some(job) = Job::start(&$mpi, "limit", &[], &[("RIPSTOP_RECEIVE_BUDGET", "1M")]) {
                    job.is_found(&[0], "rank 2 is at a limit: a peer's unreceived messages fill its share of RIPSTOP_RECEIVE_BUDGET");
                }
            }

            #[test]
            fn a_network_that_is_silent() {
                silent_network(&$mpi);
            }

            #[test]
            fn a_healthy_job_that_is_slow() {
                healthy(&$mpi);
            }

            #[test]
            fn a_report_in_the_jobs_own_output() {
                hang_report(&$mpi);
            }
        }
    )*};
}

tests_of!(open_mpi_4: OPEN_MPI_4, open_mpi_5: OPEN_MPI_5, mpich_5: MPICH_5);
