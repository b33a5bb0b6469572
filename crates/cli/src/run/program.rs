//! Finding a program as a shell would or, for a rank, as its launcher would.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, access};

pub fn command(words: &[OsString], rank: Option<u32>) -> Command {
    let mut name = words[0].clone();
    let mut command = Command::new(rank.and_then(|_| find_for_rank(&name)).unwrap_or(name.clone().into()));
    // Open MPI's `--index-argv-by-rank` has marked our name in the place of the program's.
    let own_name = env::args_os().next().unwrap_or_default();
    let suffix = rank.map(|rank| format!("-{rank}")).unwrap_or_default();
    if own_name.as_bytes().ends_with(suffix.as_bytes()) && find(&own_name).is_none() {
        name.push(suffix);
    }
    command.arg0(name).args(&words[1..]);
    command
}

/// Where a shell finds it.
pub fn find(name: &OsStr) -> Option<PathBuf> {
    match name.as_bytes().contains(&b'/') {
        true => Some(PathBuf::from(name)).filter(|path| is_executable(path)),
        false => search(name, directories("PATH")),
    }
}

/// Open MPI 4 looks in its `--path` first. Open MPI and Slurm look in the working directory last.
fn find_for_rank(name: &OsStr) -> Option<PathBuf> {
    let places = directories("OMPI_exec_path").chain(directories("PATH")).chain([".".into()]);
    (!name.as_bytes().contains(&b'/')).then(|| search(name, places))?
}

fn directories(variable: &str) -> impl Iterator<Item = PathBuf> {
    env::var_os(variable).into_iter().flat_map(|list| env::split_paths(&list).collect::<Vec<_>>())
}

fn search(name: &OsStr, directories: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    let here_if_empty = |directory: PathBuf| if directory == Path::new("") { ".".into() } else { directory };
    directories.map(|directory| here_if_empty(directory).join(name)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}
