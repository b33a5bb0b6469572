//! `ripstop run`: the environment in which programs and MPIs use our library.
//!
//! It may run twice for one rank: outside the launcher, and again as the command that Open MPI starts each
//! rank through. The second sees all that the user chose on the way, so it takes back what the first set and
//! chooses again.

mod choice;
mod given;
pub mod installation;
mod mca_files;
mod program;
pub mod providers;

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use ripstop_runtime::settings::VARIABLES;
use ripstop_runtime::usage::VARIABLE;
use ripstop_runtime::{Settings, hang_watcher};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::choice::MpiVariable;
use self::choice::{Choice, Unused};
use self::given::{Given, is_after_env};
use crate::usage::UsageListener;

/// Some hosts allow a billion, and some programs close every one that they might have.
const DESCRIPTORS_MAX: u64 = 1 << 20;

/// Open MPI sends only variables with its own prefix to other hosts. Ours travel under this one, and
/// the `ripstop run` that starts each rank there takes it off again.
const FORWARDED: &str = "OMPI_RIPSTOP_";

/// The `NAME=VALUE` words that we set, by which a `ripstop run` further in tells them from the user's.
const OURS: &str = "OMPI_RIPSTOP_DEFAULTS";

/// Set once the job has been told that it does not use ripstop.
const TOLD: &str = "OMPI_RIPSTOP_TOLD";

const HANG_REPORT: &str = "RIPSTOP_HANG_REPORT";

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

/// The variables that `run` would give an MPI, with the user's own in the place of ours.
pub fn mpi_variables() -> Vec<MpiVariable> {
    Choice::new(&Given::read(&[])).variables
}

/// The user's setting that keeps this launcher's jobs off ripstop, if there is one.
pub fn obstacle(launcher: &Path) -> Option<String> {
    Choice::new(&Given::read(&[launcher.into()])).unused.and_then(Unused::by_choice)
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
pub fn run(command: &[OsString], hang_report: Option<Duration>) -> anyhow::Result<()> {
    let mut given = Given::read(command);
    if let Some(after) = hang_report {
        given.set(HANG_REPORT, after.as_secs_f64().to_string());
    }
    let choice = Choice::new(&given);
    let library = crate::library::path()?;
    let words = if choice.preload { keep_preloaded(command, &library) } else { command.into() };
    let mut program = program::command(&words, given.rank);
    if choice.preload {
        check_settings(&given)?;
        allow_address_sanitizer(&mut program);
        start_ranks_through_us(&mut program, &library);
        // The limit is no reason not to run.
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(descriptor_limit()), ..getrlimit(Resource::Nofile) },
        );
    }
    preload(&mut program, &library, choice.preload);
    search_first(&mut program, &library, choice.preload);
    forward_settings(&mut program);
    set_variables(&mut program, &given, &choice);
    report_hangs(&mut program, hang_report);

    let usage = match choice.unused {
        Some(Unused::Chosen(reason)) => {
            tell(&mut program, &given, &reason);
            None
        }
        // The reason is the whole job's.
        Some(Unused::Likely(_)) if given.family.is_some() && given.rank.is_some_and(|rank| rank > 0) => None,
        Some(Unused::Likely(reason)) => listen_for_usage(&mut program, &command[0], Some(&reason)),
        // Its ranks may all run on other hosts, from which no word would come.
        None if given.leaves_the_host => None,
        None => listen_for_usage(&mut program, &command[0], None),
    };
    let source = program.exec();
    usage.iter().for_each(|usage| crate::usage::dismiss(usage.name.as_ref()));
    Err(NotStarted { source, program: command[0].clone() }.into())
}

/// A mistake is better named once, here, than by every rank.
fn check_settings(given: &Given) -> anyhow::Result<()> {
    if VARIABLES.iter().any(|variable| arrived(variable.name).is_some()) {
        return Ok(());
    }
    // A launcher's host need not have the interfaces that its ranks' hosts have.
    if given.launches {
        Settings::from_env().map(drop)?
    } else {
        crate::checked_settings().map(drop)?
    }
    Ok(())
}

/// The value of a setting that only a `ripstop run` on another host had.
fn arrived(name: &str) -> Option<OsString> {
    forwarded(name).filter(|_| env::var_os(name).is_none())
}

fn forward_settings(program: &mut Command) {
    for name in VARIABLES.iter().map(|variable| variable.name) {
        program.envs(arrived(name).map(|value| (name, value)));
        program.envs(env::var_os(name).map(|value| (format!("{FORWARDED}{name}"), value)));
    }
}

/// Rank 0 starts the process that watches, and has to be told where this command is.
fn report_hangs(program: &mut Command, after: Option<Duration>) {
    if let Some(seconds) = after.map(|after| after.as_secs_f64().to_string()) {
        program.envs([HANG_REPORT.into(), format!("{FORWARDED}{HANG_REPORT}")].map(|name| (name, &seconds)));
    }
    if after.is_some() || env::var_os(HANG_REPORT).or(forwarded(HANG_REPORT)).is_some() {
        program.envs(env::current_exe().map(|path| (hang_watcher::VARIABLE, path)));
    }
}

fn set_variables(program: &mut Command, given: &Given, choice: &Choice) {
    for name in &given.left_by_us {
        program.env_remove(name);
    }
    let ours = choice.variables.iter().filter(|variable| !variable.is_users);
    program.envs(ours.clone().map(|variable| (variable.name, &variable.value)));
    program.env(OURS, ours.map(|it| format!("{}={}", it.name, it.value)).collect::<Vec<_>>().join(" "));
    program.envs(choice.amended.clone());
}

/// Ours goes last, since a sanitizer must come first and a libfabric that the user preloads is their choice.
fn preload(program: &mut Command, library: &Path, wanted: bool) {
    let (present, ours) = (env::var_os("LD_PRELOAD").unwrap_or_default(), library.as_os_str().as_bytes());
    let others = present.as_bytes().split(|byte| b": ".contains(byte));
    let entries: Vec<_> =
        others.filter(|entry| !entry.is_empty() && *entry != ours).chain(wanted.then_some(ours)).collect();
    match entries.is_empty() {
        true => program.env_remove("LD_PRELOAD"),
        false => program.env("LD_PRELOAD", OsStr::from_bytes(&entries.join(&b':'))),
    };
}

/// A wrapper script may put an `LD_PRELOAD` of its own in the place of ours, and leave the MPI set for ripstop.
/// The library's directory holds no other.
fn search_first(program: &mut Command, library: &Path, wanted: bool) {
    let (present, ours) = (env::var_os("LD_LIBRARY_PATH").unwrap_or_default(), library.parent());
    // An empty entry means the working directory, but an empty list means nothing.
    let others = env::split_paths(&present).filter(|it| !present.is_empty() && Some(it.as_path()) != ours);
    let entries: Vec<PathBuf> = ours.filter(|_| wanted).map(Into::into).into_iter().chain(others).collect();
    match env::join_paths(entries) {
        Ok(list) if !list.is_empty() => program.env("LD_LIBRARY_PATH", list),
        _ => program.env_remove("LD_LIBRARY_PATH"),
    };
}

/// Adds the library to any `LD_PRELOAD` that `env`, or the options of Hydra or `srun`, would put in the place of ours.
fn keep_preloaded(command: &[OsString], library: &Path) -> Vec<OsString> {
    let is_env = |word: &OsString| word == "-genv" || word == "-env";
    let mut words = command.to_vec();
    for (index, word) in words.iter_mut().enumerate() {
        let last_export = word.to_str().and_then(|it| it.strip_prefix("--export=")?.rsplit(',').next());
        let is_list = match &command[..index] {
            [.., option, name] if is_env(option) && name == "LD_PRELOAD" => true,
            [.., option] if is_env(option) => word.as_bytes().starts_with(b"LD_PRELOAD="),
            before if is_after_env(before) => word.as_bytes().starts_with(b"LD_PRELOAD="),
            _ => last_export.is_some_and(|it| it.starts_with("LD_PRELOAD=")),
        };
        if is_list {
            word.extend([OsStr::new(":"), library.as_os_str()]);
        }
    }
    words
}

/// It refuses to start after a preloaded library, which might hide the functions that it intercepts. Ours
/// defines none of them.
fn allow_address_sanitizer(program: &mut Command) {
    let present = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if !present.to_string_lossy().contains("verify_asan_link_order") {
        let separator = if present.is_empty() { "" } else { ":" };
        let options = ["verify_asan_link_order=0".as_ref(), separator.as_ref(), present.as_os_str()];
        program.env("ASAN_OPTIONS", OsString::from_iter(options));
    }
}

/// MPICH and Intel MPI send the whole environment to other hosts. Open MPI must be told to start each
/// rank through this command, which then goes on to any agent of the user's.
fn start_ranks_through_us(program: &mut Command, library: &Path) {
    let Some(exe) = agent_path(library) else { return };
    let agent = format!("{} run --", exe.display());
    for name in FORK_AGENTS {
        let present = env::var(name).unwrap_or_default();
        if !present.starts_with(&agent) {
            program.env(name, format!("{agent} {present}").trim_end());
        }
    }
}

/// Open MPI splits its agent at spaces, so an executable with one in its path gets a link beside the library.
fn agent_path(library: &Path) -> Option<PathBuf> {
    let (exe, link) = (env::current_exe().ok()?, library.with_file_name("ripstop"));
    if exe.to_str().is_some_and(|text| !text.contains(' ')) {
        return Some(exe);
    }
    if !link.exists() {
        // It may be left from an executable that has moved, and another job may be making it too.
        let _ = std::fs::remove_file(&link);
        let _ = std::os::unix::fs::symlink(exe, &link);
    }
    link.exists().then_some(link)
}

/// Says, once for the whole job, that it runs as the user asked and so without us.
fn tell(program: &mut Command, given: &Given, reason: &str) {
    if env::var_os(TOLD).is_none() && given.rank.is_none_or(|rank| rank == 0) {
        let line = format!("ripstop: warning: running as asked, without ripstop: {reason}\n");
        let _ = io::stderr().write_all(line.as_bytes());
    }
    program.env(TOLD, "1");
    env::var_os(VARIABLE).iter().for_each(|name| crate::usage::dismiss(name));
}

/// Without one there is no warning, which is no reason not to run.
fn listen_for_usage(program: &mut Command, name: &OsStr, reason: Option<&str>) -> Option<UsageListener> {
    // A `ripstop run` further out may be listening for the whole job.
    let usage = env::var_os(VARIABLE).is_none().then(UsageListener::new)?.ok()?;
    usage.post(name, reason).ok()?;
    program.env(VARIABLE, &usage.name);
    Some(usage)
}
