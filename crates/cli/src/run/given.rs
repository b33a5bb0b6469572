//! What the user has told the MPI: on the command line, in the environment, and in Open MPI's files.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::installation::{Family, Installation};
use super::{FORWARDED, OURS, mca_files, program};

/// Makes an Open MPI parameter's name that of its variable.
pub const MCA: &str = "OMPI_MCA_";

/// The names of launchers, before any suffix such as `.openmpi`.
const LAUNCHERS: [&str; 9] =
    ["mpiexec", "mpirun", "orterun", "prterun", "oshrun", "shmemrun", "srun", "jsrun", "aprun"];

const SLURM_COMMANDS: [&str; 3] = ["srun", "sbatch", "salloc"];

/// Where launchers put a process's rank. Slurm's counts only in a step, since a batch script has one too.
const RANKS: [&str; 3] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"];

/// The parameters that name files of parameters, and so stand for `--tune` and `-am`.
const TUNE: &str = "OMPI_MCA_mca_base_envar_file_prefix";
const AGGREGATE: &str = "OMPI_MCA_mca_base_param_file_prefix";

pub struct Given {
    /// By variable name. The command line overrules the environment, and that overrules the files.
    values: HashMap<String, String>,
    /// Those of the values that only a file has. The site's file is included.
    filed: HashMap<String, String>,
    /// The variables that a `ripstop run` further out set, and that nobody has changed.
    pub left_by_us: Vec<String>,
    /// Whether the command has a launcher in it.
    pub launches: bool,
    /// Whether it hands its work to Slurm.
    pub leaves_the_host: bool,
    /// The MPI of that launcher, or of the one that started us.
    pub installation: Option<Installation>,
    pub family: Option<Family>,
    /// Ours, if a launcher started us.
    pub rank: Option<u32>,
}

impl Given {
    pub fn read(command: &[OsString]) -> Self {
        let words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
        let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
        let launcher = words.iter().position(|word| is_launcher(word));
        let under_open_mpi = launcher.is_none() && env::var_os(RANKS[0]).is_some();
        let installation = match launcher {
            Some(index) => program::find(&command[index]).and_then(|path| Installation::of(&path)),
            None if under_open_mpi => parent_daemon(Family::OpenMpi),
            None => rank().and_then(|_| parent_daemon(Family::Intel)),
        };
        let family = installation.as_ref().map(|it| it.family).or(under_open_mpi.then_some(Family::OpenMpi));

        let (mut values, left_by_us) = environment();
        if let Some(index) = launcher {
            // As in `env NAME=VALUE mpiexec`.
            values.extend(words[..index].iter().filter_map(|word| assignment(word)));
            values.extend(options(&words[index + 1..]));
        }
        // As in `mpiexec env NAME=VALUE app`.
        let set_by_env = words.iter().enumerate().filter(|&(index, _)| is_after_env(&command[..index]));
        values.extend(
            set_by_env
                .filter_map(|(_, word)| assignment(word))
                .filter(|(name, _)| !name.starts_with("RIPSTOP_")),
        );
        let users: HashMap<_, _> = user_files(&values, installation.as_ref())
            .iter()
            .rev()
            .flat_map(|it| mca_files::read(it))
            .collect();
        let site = installation.iter().filter(|it| it.family == Family::OpenMpi);
        let mut filed: HashMap<_, _> = site.flat_map(|it| mca_files::read(&it.site_file())).collect();
        filed.extend(users.clone());
        filed.retain(|name, _| !values.contains_key(name));
        values.extend(users.into_iter().filter(|(name, _)| filed.contains_key(name)));
        let leaves_the_host =
            words.iter().any(|word| SLURM_COMMANDS.contains(&word.rsplit('/').next().unwrap_or(word)));
        Given {
            values,
            filed,
            left_by_us,
            launches: launcher.is_some(),
            leaves_the_host,
            installation,
            family,
            rank: rank(),
        }
    }

    /// For a setting that an option of `ripstop run` stands for.
    pub fn set(&mut self, name: &str, value: String) {
        self.values.insert(name.into(), value);
    }

    /// The user's value. The site's does not count: Debian's rules out libfabric for everybody.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|value| value.trim())
    }

    /// The first of these that the user has given a value that is not empty.
    pub fn first(&self, names: &[&'static str]) -> Option<(&'static str, &str)> {
        names.iter().find_map(|&name| Some((name, self.get(name).filter(|value| !value.is_empty())?)))
    }

    /// A value that Open MPI will find in a file, where our library cannot see it.
    pub fn only_in_a_file(&self, name: &str) -> Option<&str> {
        self.filed.get(name).map(String::as_str)
    }
}

/// Whether an assignment that follows these words is one for the command `env`.
pub fn is_after_env(before: &[OsString]) -> bool {
    let program = before.iter().rfind(|word| !word.as_encoded_bytes().contains(&b'='));
    program.is_some_and(|word| Path::new(word).file_name().is_some_and(|name| name == "env"))
}

fn is_launcher(word: &str) -> bool {
    let name = word.rsplit('/').next().unwrap_or(word);
    // A script such as `mpirun.sh` may start any launcher, with any options.
    LAUNCHERS.contains(&name.split(['.', '-']).next().unwrap_or(name)) && !name.ends_with(".sh")
}

fn parent_daemon(family: Family) -> Option<Installation> {
    let parent = std::fs::read_link(format!("/proc/{}/exe", std::os::unix::process::parent_id())).ok()?;
    Installation::of(&parent).filter(|it| it.family == family)
}

fn rank() -> Option<u32> {
    let in_step = env::var_os("SLURM_STEP_ID").map(|_| "SLURM_PROCID");
    RANKS.into_iter().chain(in_step).find_map(|name| env::var(name).ok()?.parse().ok())
}

/// The user's variables, with settings from another host, and the names of those that are ours.
fn environment() -> (HashMap<String, String>, Vec<String>) {
    let text = |text: OsString| text.to_string_lossy().into_owned();
    let mut values: HashMap<_, _> = env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let ours = values.remove(OURS).unwrap_or_default();
    let unchanged = ours.split(' ').filter_map(assignment).filter(|(name, it)| values.get(name) == Some(it));
    let left_by_us: Vec<_> = unchanged.map(|(name, _)| name).collect();
    values.retain(|name, _| !left_by_us.contains(name));
    for (name, value) in values.clone() {
        if let Some(name) = name.strip_prefix(FORWARDED) {
            values.entry(name.into()).or_insert(value);
        }
    }
    (values, left_by_us)
}

/// The user's files of Open MPI parameters, strongest first.
fn user_files(values: &HashMap<String, String>, installation: Option<&Installation>) -> Vec<PathBuf> {
    let listed = |name| values.get(name).into_iter().flat_map(|list: &String| list.split([',', ':']));
    let sets = installation.map(Installation::parameter_sets);
    let named = listed(TUNE).chain(listed(AGGREGATE)).map(|name| match &sets {
        Some(sets) if !Path::new(name).exists() => sets.join(name),
        _ => name.into(),
    });
    let mut usual: Vec<PathBuf> = listed("OMPI_MCA_mca_base_param_files")
        .chain(listed("OMPI_MCA_mca_param_files"))
        .map(Into::into)
        .collect();
    if usual.is_empty() {
        usual.extend(env::home_dir().map(|home| home.join(".openmpi/mca-params.conf")));
    }
    named.chain(usual).collect()
}

fn assignment(word: &str) -> Option<(String, String)> {
    word.split_once('=').map(|(name, value)| (name.into(), value.into()))
}

/// The variables that launchers' options stand for. An option of one program counts for the whole job, whose
/// ranks must agree on how they talk.
pub fn options(words: &[&str]) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for (index, word) in words.iter().enumerate().filter(|(_, word)| word.starts_with('-')) {
        let word = word.trim_start_matches('-');
        let (option, attached) = word.split_once('=').map_or((word, None), |(option, it)| (option, Some(it)));
        let mut arguments = attached.into_iter().chain(words[index + 1..].iter().copied());
        let (Some(first), second) = (arguments.next(), arguments.next().map(String::from)) else { continue };
        match option {
            "mca" | "gmca" | "omca" | "gomca" => found.extend(second.map(|it| (format!("{MCA}{first}"), it))),
            "x" => found.extend(assignment(first)),
            "env" | "genv" => found.extend(assignment(first).or(second.map(|it| (first.into(), it)))),
            "export" => found.extend(first.split(',').filter_map(assignment)),
            "tune" => found.push((TUNE.into(), first.into())),
            "am" => found.push((AGGREGATE.into(), first.into())),
            "with-ft" if first != "no" => found.push((format!("{MCA}mpi_ft_enable"), "1".into())),
            _ => {}
        }
    }
    found
}
