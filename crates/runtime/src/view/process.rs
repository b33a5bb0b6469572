//! What `/proc` says of a process, which it does even while that is stopped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::SocketAddr;

use ripstop_os::inspection::InspectionServer;
use serde::{Deserialize, Serialize};

/// Where launchers put a process's rank, and the number of ranks. Under `mpiexec`, Slurm's are those of a daemon.
const RANKS: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
const SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
/// The starts of the other variables that are told: those that name a job, or say how an MPI uses the library. The rest
/// may hold anybody's secrets.
const VARIABLES: [&str; 10] = [
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "PMI_JOBID",
    "I_MPI_HYDRA_UUID",
    "I_MPI_FABRICS",
    "MPIR_CVAR_CH4_OFI_",
    "MPIR_CVAR_NO",
    "MPICH_NO",
    "OMPI_MCA_mtl_ofi_tag_mode",
];
/// The starts of the names of libraries that lay out tags.
const LIBRARIES: [&str; 3] = ["libmpi", "libna.so", "libmercury.so"];

/// Who a process is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Process {
    /// No other process has the same, on any host.
    pub token: u64,
    pub host: String,
    pub pid: u32,
    pub parent: u32,
    pub user: u32,
    pub program: String,
    pub rank: Option<u32>,
    pub ranks: Option<u32>,
    pub variables: BTreeMap<String, String>,
    pub libraries: BTreeSet<String>,
}

/// A process's directory.
pub(super) struct Proc(String);

/// This process's rank, if it has one.
pub(crate) fn own_rank() -> Option<u32> {
    RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok())
}

fn read(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

impl Proc {
    pub(super) fn own() -> Self {
        Proc("/proc/self".into())
    }

    pub(super) fn of(pid: u32) -> Self {
        Proc(format!("/proc/{pid}"))
    }

    fn read(&self, file: &str) -> String {
        read(&format!("{}/{file}", self.0))
    }

    /// Of those that follow the program's name, which may hold anything.
    fn status_field(&self, index: usize) -> Option<String> {
        self.read("stat").rsplit_once(") ")?.1.split(' ').nth(index).map(Into::into)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.status_field(0).is_some_and(|state| state.eq_ignore_ascii_case("t"))
    }

    pub(super) fn describe(&self, InspectionServer { pid, user, token }: InspectionServer) -> Process {
        let (environment, maps) = (self.read("environ"), self.read("maps"));
        let variables = || environment.split('\0').filter_map(|it| it.split_once('='));
        let number = |names: &[&str]| {
            names.iter().find_map(|name| variables().find(|it| it.0 == *name)?.1.parse().ok())
        };
        let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let files = maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1));
        Process {
            token,
            host: read("/proc/sys/kernel/hostname").trim_end().into(),
            pid,
            parent: self.status_field(1).and_then(|parent| parent.parse().ok()).unwrap_or(0),
            user,
            program: self.read("comm").trim_end().into(),
            rank: number(&RANKS),
            ranks: number(&SIZES),
            variables: variables()
                .filter(|it| starts(it.0, &VARIABLES))
                .map(|it| (it.0.into(), it.1.into()))
                .collect(),
            libraries: files.filter(|name| starts(name, &LIBRARIES)).map(Into::into).collect(),
        }
    }

    /// Those of `listeners` that it holds.
    pub(super) fn ports(&self, listeners: &BTreeMap<u64, u16>) -> Vec<u16> {
        let port = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?;
            listeners
                .get(&target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()?)
                .copied()
        };
        fs::read_dir(format!("{}/fd", self.0)).into_iter().flatten().flatten().filter_map(port).collect()
    }
}

/// The ports that are listened on, by TCP or for shared memory, by their sockets' inodes.
pub(super) fn listeners() -> BTreeMap<u64, u16> {
    const LISTENING: &str = "0A";
    let listener = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTENING, _, _, _, _, _, inode, ..] => {
            Some((inode.parse().ok()?, u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok()?))
        }
        [.., inode, name] => {
            Some((inode.parse().ok()?, name.strip_prefix("@ripstop/")?.parse::<SocketAddr>().ok()?.port()))
        }
        _ => None,
    };
    let tables = ["tcp", "tcp6", "unix"].map(|table| read(&format!("/proc/thread-self/net/{table}")));
    tables.iter().flat_map(|table| table.lines()).filter_map(listener).collect()
}
