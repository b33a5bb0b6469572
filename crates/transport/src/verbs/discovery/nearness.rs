//! Which port of one fabric suits this process best.

use std::cmp::Reverse;
use std::path::Path;

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::Port;
use super::listing::{line, names};

/// Slurm's is last, since ranks inherit it from the daemon of any launcher that Slurm has started.
const LOCAL_RANKS: [&str; 5] = [
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];

pub struct Process {
    /// Those that it may run on.
    pub cpus: Vec<usize>,
    /// Its place among its job's processes on this host.
    pub local_rank: usize,
}

impl Process {
    pub fn this() -> Process {
        // The first thread's, so that every thread makes the same choice.
        let allowed = sched_getaffinity(Some(getpid())).unwrap_or_default();
        Process {
            cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect(),
            local_rank: LOCAL_RANKS
                .iter()
                .find_map(|name| std::env::var(name).ok()?.parse().ok())
                .unwrap_or(0),
        }
    }

    /// Whether it may run on any of a list such as `0-15,32-47`.
    fn runs_on(&self, list: &str) -> bool {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?)
        };
        list.split(',').filter_map(range).any(|range| self.cpus.iter().any(|cpu| range.contains(cpu)))
    }

    /// The nearest, and of those the fastest. Ranks take turns at ports that are as good as each other.
    pub fn pick<'a>(&self, sys: &Path, fabric: &[&'a Port]) -> &'a Port {
        if let [only] = fabric {
            return only;
        }
        let nodes = sys.join("devices/system/node");
        let is_node = |name: &String| name.strip_prefix("node").is_some_and(|it| it.parse::<u32>().is_ok());
        let is_ours = |node: String| self.runs_on(&line(&nodes.join(node).join("cpulist")));
        let ours: Vec<bool> = names(&nodes).into_iter().filter(is_node).map(is_ours).collect();
        let cost = |port: &&Port| {
            let node = line(&sys.join("class/infiniband").join(&port.device).join("device/numa_node"));
            // Where a socket has several nodes, most have no adapter of their own.
            let distances = line(&nodes.join(format!("node{node}/distance")));
            let to_us = distances.split(' ').zip(&ours).filter(|(_, ours)| **ours);
            let distance = to_us.filter_map(|(distance, _)| distance.parse().ok()).min();
            (distance.unwrap_or(u32::MAX), Reverse(port.rate(sys)))
        };
        let costs: Vec<_> = fabric.iter().map(cost).collect();
        let least = costs.iter().min();
        let best: Vec<_> = fabric.iter().zip(&costs).filter(|(_, cost)| Some(*cost) == least).collect();
        // Launchers may deal ranks to the sockets in turn, so that one socket has only the even ones.
        let groups = fabric.len() / best.len();
        best[self.local_rank / groups % best.len()].0
    }
}
