//! Unmodified MPIs under `ripstop run`. The summary lines must account for the payload, since an MPI
//! that quietly took its own path would pass every other check.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Outcome, RIPSTOP, artifact, command, have, ripstop, run, source};

/// Where `.ci/run` puts an environment from conda-forge.
pub fn conda(name: &str) -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("ripstop/mpi").join(name)
}

pub struct Mpi {
    pub name: &'static str,
    built: Mutex<BTreeMap<&'static str, PathBuf>>,
}

pub static OPEN_MPI_4: Mpi = Mpi { name: "openmpi4", built: Mutex::new(BTreeMap::new()) };
pub static OPEN_MPI_5: Mpi = Mpi { name: "openmpi5", built: Mutex::new(BTreeMap::new()) };
pub static MPICH_5: Mpi = Mpi { name: "mpich5", built: Mutex::new(BTreeMap::new()) };

impl Mpi {
    fn tool(&self, tool: &str) -> String {
        match self.name {
            "openmpi4" => format!("{tool}.openmpi"),
            name => conda(name).join("bin").join(tool).to_str().unwrap().into(),
        }
    }

    fn is_open_mpi(&self) -> bool {
        self.name.starts_with("openmpi")
    }

    pub fn is_installed(&self) -> bool {
        let header =
            if self.name == "openmpi4" { "/usr/lib/x86_64-linux-gnu/openmpi/include/mpi.h" } else { "cc" };
        have(&["cc", header, &self.tool("mpicc"), &self.tool("mpiexec")])
    }

    /// Builds `mpi/NAME.c`, once.
    pub fn program(&self, name: &'static str) -> PathBuf {
        let build = || {
            artifact(&format!("{name}-{}", self.name), |out| {
                let mut compiler = command(self.tool("mpicc"));
                compiler.env("OMPI_CC", "cc").env("MPICH_CC", "cc");
                compiler
                    .args(["-O2", "-Wall", "-Wextra", "-Wno-stringop-overflow", "-Werror", "-o"])
                    .arg(out);
                let libraries = format!("-Wl,-rpath,{}", conda(self.name).join("lib").display());
                run(compiler.arg(source(&format!("mpi/{name}.c"))).arg(libraries)).success();
            })
        };
        self.built.lock().unwrap().entry(name).or_insert_with(build).clone()
    }

    /// Adds the launcher to a command.
    pub fn launch<'a>(&self, command: &'a mut Command, ranks: u64) -> &'a mut Command {
        command.env("RIPSTOP_SUMMARY", "1").arg(self.tool("mpiexec")).args(["-n", &ranks.to_string()]);
        if self.is_open_mpi() {
            command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        }
        command
    }

    fn check(&self, transport: &str, ranks: u64, parts: &[&str]) {
        if !self.is_installed() {
            return;
        }
        for part in parts {
            let mut job = ripstop();
            job.args(["run", "--"]).env("RIPSTOP_TRANSPORTS", transport);
            let outcome = run(self.launch(&mut job, ranks).arg(self.program("check")).arg(part)).success();
            let [lines, _, sent, received] = outcome.summary(transport);
            assert!(lines >= ranks && sent.min(received) >= payload(&outcome), "{part}: {outcome:?}");
            assert_eq!(outcome.stderr.lines().count() as u64, lines, "{part}: {outcome:?}");
        }
    }

    fn check_provider(&self, provider: &str) {
        if self.is_installed() {
            let mut job = ripstop();
            job.args(["run", "--"]).env("RIPSTOP_TRANSPORTS", "shm").env("FI_PROVIDER", provider);
            let outcome = run(self.launch(&mut job, 2).arg(self.program("check")).arg("one-sided")).success();
            assert!(outcome.summary("shm")[2] >= payload(&outcome), "{provider}: {outcome:?}");
        }
    }

    /// With no setting of ours, and with `ripstop run` inside the launcher.
    fn check_inside(&self) {
        if self.is_installed() {
            let mut job = command("env");
            self.launch(&mut job, 2)
                .args([RIPSTOP, "run", "--"])
                .arg(self.program("check"))
                .args(["all", "4"]);
            let outcome = run(&mut job).success();
            // MPICH keeps its own path between the ranks of one host.
            assert_eq!(outcome.summary("shm")[2] >= payload(&outcome), self.is_open_mpi(), "{outcome:?}");
        }
    }

    /// `ripstop run` with these options, and a launcher that puts two ranks on each host.
    pub fn across(&self, hosts: &Hosts, options: &[&str]) -> Command {
        let mut job = command("ip");
        job.args(["netns", "exec", &hosts.names[0], RIPSTOP, "run"]).args(options).arg("--");
        self.launch(job.env_remove("FI_TCP_IFACE"), 4);
        let placement = format!("{}:2,{}:2", ADDRESSES[0], ADDRESSES[1]);
        match self.name {
            "openmpi4" => job.args(["--host", &placement, "--mca", "plm_rsh_agent"]),
            "openmpi5" => job.args(["--host", &placement, "--prtemca", "plm_ssh_agent"]),
            _ => job.args([
                "-hosts",
                &placement,
                "-localhost",
                ADDRESSES[0],
                "-launcher",
                "rsh",
                "-launcher-exec",
            ]),
        };
        job.arg(hosts.agent());
        job
    }

    fn check_two_hosts(&self) {
        if !self.is_installed() || !have(&["root", "ip"]) {
            return;
        }
        let hosts = Hosts::new();
        let mut job = self.across(&hosts, &[]);
        let outcome =
            run(job.env("RIPSTOP_TRANSPORTS", "shm,tcp").arg(self.program("check")).args(["all", "16"]))
                .success();
        let ([shm_lines, shm_peers, shm_sent, _], [tcp_lines, _, tcp_sent, _]) =
            (outcome.summary("shm"), outcome.summary("tcp"));
        assert!(shm_lines >= 4 && tcp_lines >= 4 && shm_peers <= 2 * shm_lines, "{outcome:?}");
        // Of the four steps round the ring of ranks, two are within a host and two are between them.
        let payload = payload(&outcome);
        assert!(shm_sent + tcp_sent >= payload && shm_sent.min(tcp_sent) > payload / 3, "{outcome:?}");
    }
}

pub fn payload(outcome: &Outcome) -> u64 {
    outcome.stdout.lines().find_map(|line| line.strip_prefix("payload ")).unwrap().parse().unwrap()
}

const ADDRESSES: [&str; 2] = ["198.18.0.1", "198.18.0.2"];

/// Two network namespaces, joined by a veth pair.
pub struct Hosts {
    pub names: [String; 2],
    directory: tempfile::TempDir,
}

impl Hosts {
    pub fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let label = MADE.fetch_add(1, Relaxed);
        let hosts = Hosts {
            names: ["near", "far"].map(|side| format!("ripstop-{}-{label}-{side}", std::process::id())),
            directory: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(),
        };
        let ip = |line: String| run(command("ip").args(line.split(' '))).success();
        let [near, far] = &hosts.names;
        hosts.names.iter().for_each(|name| drop(ip(format!("netns add {name}"))));
        ip(format!("-n {near} link add wire type veth peer name wire netns {far}"));
        for (name, address) in hosts.names.iter().zip(ADDRESSES) {
            ip(format!("-n {name} addr add {address}/24 dev wire"));
            ip(format!("-n {name} link set lo up"));
            ip(format!("-n {name} link set wire up"));
        }
        while !hosts
            .names
            .iter()
            .all(|name| ip(format!("-n {name} link show wire")).stdout.contains("state UP"))
        {}
        hosts
    }

    /// Stands in for ssh: it starts a command on the far host, under another name, with an empty environment.
    fn agent(&self) -> PathBuf {
        let (far, address, path) = (&self.names[1], ADDRESSES[1], self.directory.path().join("agent"));
        let script = format!(
            "#!/bin/sh\n\
             while [ \"$1\" != {address} ]; do shift; done; shift\n\
             exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=\"$HOME\" \
             ip netns exec {far} unshare --uts sh -c \"hostname far; $*\"\n"
        );
        fs::write(&path, script).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for name in &self.names {
            // A job that hangs leaves its ranks, in process groups of their own.
            for pid in run(command("ip").args(["netns", "pids", name])).stdout.lines() {
                let _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::KILL);
            }
            run(command("ip").args(["netns", "delete", name]));
        }
    }
}

const PARTS: &[&str] = &["point-to-point", "probes", "collectives", "one-sided"];

macro_rules! tests_of {
    ($($module:ident: $mpi:ident),*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn two_ranks_over_shm() {
                $mpi.check("shm", 2, PARTS);
            }

            #[test]
            fn two_ranks_over_tcp() {
                $mpi.check("tcp", 2, PARTS);
            }

            #[test]
            fn four_ranks_over_shm() {
                $mpi.check("shm", 4, PARTS);
            }

            #[test]
            fn four_ranks_over_tcp() {
                $mpi.check("tcp", 4, PARTS);
            }

            #[test]
            fn strided_accumulates_between_fences_on_six_ranks() {
                $mpi.check("shm", 6, &["fences"]);
                $mpi.check("tcp", 6, &["fences"]);
            }

            #[test]
            fn windows_under_the_providers_that_job_scripts_name() {
                $mpi.check_provider("tcp;ofi_rxm");
                $mpi.check_provider("sockets");
            }

            #[test]
            fn inside_the_launcher() {
                $mpi.check_inside();
            }

            #[test]
            fn across_two_hosts() {
                $mpi.check_two_hosts();
            }
        }
    )*};
}

tests_of!(open_mpi_4: OPEN_MPI_4, open_mpi_5: OPEN_MPI_5, mpich_5: MPICH_5);

/// libfabric 2.6 itself.
pub fn stock() -> PathBuf {
    conda("mpich5").join("lib/libfabric.so.1")
}
