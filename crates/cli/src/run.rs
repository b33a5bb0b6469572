//! `ripstop run`: the environment in which programs and MPIs use our library.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use ripstop_runtime::settings::VARIABLES;
use ripstop_runtime::witness::VARIABLE;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::witness::Witness;

/// Some hosts allow a billion, and some programs close every one that they might have.
const DESCRIPTORS_MAX: u64 = 1 << 20;

/// Open MPI sends only variables with its own prefix to other hosts. Ours travel under this one, and
/// the `ripstop run` that starts each rank there takes it off again.
const FORWARDED: &str = "OMPI_RIPSTOP_";

/// A variable that we set unless the user has set it, or one of the others that mean the same.
struct Default {
    names: &'static [&'static str],
    /// The value when an MPI may keep its own path between the ranks of one host.
    usual: Option<&'static str>,
    /// The value under `RIPSTOP_TRANSPORTS`, when all traffic is to be ours.
    exclusive: &'static str,
}

const fn always(names: &'static [&'static str], value: &'static str) -> Default {
    Default { names, usual: Some(value), exclusive: value }
}

const fn if_exclusive(names: &'static [&'static str], value: &'static str) -> Default {
    Default { names, usual: None, exclusive: value }
}

const DEFAULTS: &[Default] = &[
    // Open MPI. Its own defaults rule out our aliases, and Debian's rule out libfabric altogether.
    always(&["OMPI_MCA_pml"], "cm"),
    always(&["OMPI_MCA_mtl"], "ofi"),
    always(&["OMPI_MCA_btl"], "self,ofi"),
    // `sm` serves only windows that Open MPI allocates, and shared ones cannot do without it.
    always(&["OMPI_MCA_osc"], "sm,rdma"),
    always(
        &[
            "OMPI_MCA_opal_common_ofi_provider_include",
            "OMPI_MCA_opal_common_ofi_provider_exclude",
            "OMPI_MCA_mtl_ofi_provider_include",
            "OMPI_MCA_mtl_ofi_provider_exclude",
            "OMPI_MCA_btl_ofi_provider_include",
            "OMPI_MCA_btl_ofi_provider_exclude",
        ],
        "ripstop,tcp,shm",
    ),
    if_exclusive(&["OMPI_MCA_coll"], "^sm,xhc,ucc,hcoll"),
    // MPICH.
    always(&["MPIR_CVAR_CH4_NETMOD", "MPICH_CH4_NETMOD"], "ofi"),
    if_exclusive(&["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"], "1"),
    // Intel MPI.
    Default { names: &["I_MPI_FABRICS"], usual: Some("shm:ofi"), exclusive: "ofi" },
    // Of a provider that it does not know, it asks for an acknowledgement of every send.
    always(&["I_MPI_OFI_PROVIDER", "FI_PROVIDER"], "tcp"),
    if_exclusive(&["I_MPI_COLL_INTRANODE"], "pt2pt"),
];

/// What Open MPI 4 and 5 call the command that they start every rank through.
const FORK_AGENTS: [&str; 2] = ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"];

/// The program could not be executed.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {}", .program.display())]
pub struct NotStarted {
    program: OsString,
    source: io::Error,
}

impl NotStarted {
    /// As a shell's.
    pub fn exit_code(&self) -> ExitCode {
        if self.source.kind() == io::ErrorKind::NotFound { 127 } else { 126 }.into()
    }
}

/// A variable that an MPI will be given.
pub struct MpiVariable {
    pub name: &'static str,
    pub value: String,
    /// It is in the environment already.
    pub is_users: bool,
    /// And differs from ours.
    pub overrides: bool,
}

/// Those that `run` sets, or would have set if the user had not.
pub fn mpi_variables() -> Vec<MpiVariable> {
    let transports = env::var_os("RIPSTOP_TRANSPORTS").or_else(|| forwarded("RIPSTOP_TRANSPORTS"));
    let exclusive = transports.is_some_and(|value| !value.is_empty());
    let resolve = |default: &Default| {
        let ours = if exclusive { Some(default.exclusive) } else { default.usual }?;
        let users = default.names.iter().find_map(|&name| Some((name, env::var_os(name)?)));
        let (name, value) = users.clone().unwrap_or((default.names[0], ours.into()));
        Some(MpiVariable {
            name,
            overrides: value != ours,
            value: value.to_string_lossy().into(),
            is_users: users.is_some(),
        })
    };
    DEFAULTS.iter().filter_map(resolve).collect()
}

/// A setting's value as a `ripstop run` outside the launcher saw it.
pub fn forwarded(name: &str) -> Option<OsString> {
    env::var_os(format!("{FORWARDED}{name}"))
}

/// The soft limit on descriptors that a program gets.
pub fn descriptor_limit() -> u64 {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    maximum.unwrap_or(u64::MAX).min(DESCRIPTORS_MAX).max(current.unwrap_or(u64::MAX))
}

/// Replaces this process with the command, so that its signals and its exit status are the program's.
pub fn run(command: &[OsString]) -> anyhow::Result<()> {
    let arrived: Vec<_> = VARIABLES
        .iter()
        .filter(|variable| env::var_os(variable.name).is_none())
        .filter_map(|variable| Some((variable.name, forwarded(variable.name)?)))
        .collect();
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]).envs(arrived.iter().cloned());
    if arrived.is_empty() {
        crate::checked_settings()?;
    }
    program.envs(mpi_variables().into_iter().filter(|it| !it.is_users).map(|it| (it.name, it.value)));
    program.env("LD_PRELOAD", preload(&crate::library::path()?));
    reach_other_hosts(&mut program);

    // Neither the limit nor the warning is a reason not to run.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(descriptor_limit()), ..getrlimit(Resource::Nofile) },
    );
    // A `ripstop run` further out is listening for the whole job.
    let witness = env::var_os(VARIABLE).is_none().then(Witness::new).and_then(Result::ok);
    let witness = witness.filter(|witness| witness.post(&command[0]).is_ok());
    program.envs(witness.iter().map(|witness| (VARIABLE, &witness.name)));
    let source = program.exec();
    witness.iter().for_each(Witness::dismiss);
    Err(NotStarted { source, program: command[0].clone() }.into())
}

/// Ours goes last: sanitizers must come first, and a libfabric that the user preloads is their choice.
fn preload(library: &Path) -> OsString {
    let mut list = env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.to_string_lossy().split([':', ' ']).any(|entry| Path::new(entry) == library) {
        list.extend([OsStr::new(if list.is_empty() { "" } else { ":" }), library.as_os_str()]);
    }
    list
}

/// MPICH and Intel MPI send the whole environment to other hosts. Open MPI must be told to start each
/// rank through this command.
fn reach_other_hosts(program: &mut Command) {
    for variable in VARIABLES {
        if let Some(value) = env::var_os(variable.name) {
            program.env(format!("{FORWARDED}{}", variable.name), value);
        }
    }
    // Open MPI splits the agent at spaces, so a path with one cannot be an agent.
    let exe = env::current_exe().ok().and_then(|exe| exe.into_os_string().into_string().ok());
    if let Some(exe) = exe.filter(|exe| !exe.contains(' ')) {
        for name in FORK_AGENTS.into_iter().filter(|name| env::var_os(name).is_none()) {
            program.env(name, format!("{exe} run --"));
        }
    }
}
