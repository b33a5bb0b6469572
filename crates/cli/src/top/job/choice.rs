//! Telling the jobs on this host apart, and choosing one.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail, ensure};
use petgraph::unionfind::UnionFind;
use ripstop_runtime::view::Scope;

use super::gather::addresses;
use super::names::ranges;
use crate::table::{self, row};
use crate::top::survey::{self, Process};
use crate::top::units::or_dash;

pub enum Choice {
    Only,
    /// Of a rank, or of a process that has started some.
    Pid(u32),
    /// The same, or that of a Slurm job or of one of its steps.
    Id(String),
    /// The tokens of the processes that were chosen before.
    Again(Vec<u64>),
}

pub fn parent_of(pid: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&status).rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
}

impl Choice {
    pub fn new(id: Option<&str>, pids: &[u32]) -> Result<Self> {
        Ok(match (id, pids) {
            (None, []) => Choice::Only,
            (Some(id), []) => Choice::Id(id.trim().into()),
            (None, &[pid]) => Choice::Pid(pid),
            _ => bail!("--job shows one job, so give it one pid or one Slurm job id"),
        })
    }

    /// The job's processes on this host. Later calls keep to the same job.
    pub fn local_ranks(&mut self) -> Result<Vec<Process>> {
        let jobs = divide(survey::ask(|_| true, Scope::Process)?);
        // A number that is a rank's pid or a job's id is not also taken for some far ancestor's.
        let is_exact = jobs.iter().flatten().any(|process| self.names(process, false));
        let (mut chosen, others): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| job.iter().any(|process| self.names(process, !is_exact)));
        ensure!(
            chosen.len() < 2,
            "this host has {} such jobs; choose one with --job PID\n{}",
            chosen.len(),
            list(&chosen)
        );
        let Some(job) = chosen.pop() else {
            let whose = if rustix::process::geteuid().is_root() { "" } else { " of this user's" };
            match self {
                Choice::Again(_) => bail!("the job has no process left on this host"),
                _ if others.is_empty() => {
                    bail!(
                        "no process{whose} has a ripstop endpoint open on this host; run this on one of the job's nodes"
                    )
                }
                _ => bail!("that is not among the jobs{whose} on this host:\n{}", list(&others)),
            }
        };
        *self = Choice::Again(job.iter().map(|process| process.about.token).collect());
        Ok(job)
    }

    fn names(&self, process: &Process, by_ancestors: bool) -> bool {
        let has_pid = |pid: u32| {
            let mut line = std::iter::successors(Some(process.about.pid), |&pid| {
                parent_of(pid).filter(|_| by_ancestors)
            });
            pid != 0 && line.any(|it| it == pid)
        };
        match self {
            Choice::Only => true,
            Choice::Pid(pid) => has_pid(*pid),
            Choice::Id(id) => {
                id.parse().is_ok_and(has_pid)
                    || process.variable("SLURM_JOB_ID") == Some(id)
                    || step(process).as_ref() == Some(id)
            }
            Choice::Again(tokens) => tokens.contains(&process.about.token),
        }
    }
}

/// Processes are of one job if they have one user, and their launcher says so or one knows the other's address.
fn divide(processes: Vec<Process>) -> Vec<Vec<Process>> {
    let hosts: Vec<_> = processes.iter().flat_map(Process::views).map(|view| view.address.ip()).collect();
    let hosts = hosts.into_iter().collect();
    let (mut owners, mut launches, mut jobs) =
        (HashMap::new(), HashMap::new(), UnionFind::new(processes.len()));
    for (index, process) in processes.iter().enumerate() {
        owners.extend(addresses(process, &hosts).map(|address| ((process.about.user, address), index)));
        if let Some(launch) = process.launch() {
            jobs.union(index, *launches.entry((process.about.user, launch)).or_insert(index));
        }
    }
    for (index, process) in processes.iter().enumerate() {
        for (address, _) in process.contacts.list.iter().flatten() {
            owners
                .get(&(process.about.user, *address))
                .into_iter()
                .for_each(|&owner| _ = jobs.union(index, owner));
        }
    }
    let mut divided = BTreeMap::<usize, Vec<Process>>::new();
    jobs.into_labeling()
        .into_iter()
        .zip(processes)
        .for_each(|(job, it)| divided.entry(job).or_default().push(it));
    divided.into_values().collect()
}

/// Slurm's id for its job, and its step if it is in one.
fn step(process: &Process) -> Option<String> {
    let job = process.variable("SLURM_JOB_ID")?;
    Some(process.variable("SLURM_STEP_ID").map_or(job.into(), |step| format!("{job}.{step}")))
}

fn list(jobs: &[Vec<Process>]) -> String {
    let mut rows = vec![row(["PID", "UID", "SLURM JOB", "PROGRAM", "RANKS HERE"])];
    rows.extend(jobs.iter().map(|job| {
        let (first, ranks) = (&job[0].about, ranges(job.iter().filter_map(|process| process.about.rank)));
        let (slurm, ranks) = (step(&job[0]), Some(ranks).filter(|it| !it.is_empty()));
        vec![
            first.pid.to_string(),
            first.user.to_string(),
            or_dash(slurm),
            first.program.clone(),
            or_dash(ranks),
        ]
    }));
    table::lines(&rows, usize::MAX, "  ").join("\n")
}
