//! Version 1 of the process management interface: lines of `key=value` on a socket that we inherit.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::str::FromStr;

/// Linux's `O_CLOEXEC`.
const CLOSE_ON_EXEC: u32 = 0o2_000_000;

pub(super) fn exchange(own: &str) -> Result<Vec<String>, String> {
    let (rank, size): (usize, usize) = (variable("PMI_RANK")?, variable("PMI_SIZE")?);
    let mut launcher = Launcher(BufReader::new(inherited_socket(variable("PMI_FD")?)?));
    launcher.ask("cmd=init pmi_version=1 pmi_subversion=1")?;
    let store = field(&launcher.ask("cmd=get_my_kvsname")?, "kvsname")?;
    launcher.ask(&format!("cmd=put kvsname={store} key=ripstop-{rank} value={own}"))?;
    launcher.ask("cmd=barrier_in")?;
    let get = |rank| field(&launcher.ask(&format!("cmd=get kvsname={store} key=ripstop-{rank}"))?, "value");
    let addresses = (0..size).map(get).collect::<Result<_, _>>()?;
    launcher.ask("cmd=finalize")?;
    Ok(addresses)
}

fn variable<T: FromStr>(name: &str) -> Result<T, String> {
    let value = std::env::var(name).ok().and_then(|value| value.parse().ok());
    value.ok_or_else(|| format!("{name} is not set to a number"))
}

/// Whether `PMI_FD` still names the launcher's socket. Its number may have gone to one that this process opened,
/// but that would be marked to close on `exec`.
pub(super) fn has_socket() -> bool {
    let is_inherited = |number: RawFd| {
        let about = std::fs::read_to_string(format!("/proc/self/fdinfo/{number}")).unwrap_or_default();
        let flags =
            about.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
        flags.is_some_and(|flags| flags & CLOSE_ON_EXEC == 0)
    };
    variable("PMI_FD").is_ok_and(|number| is_socket(number) && is_inherited(number))
}

fn is_socket(number: RawFd) -> bool {
    std::fs::metadata(format!("/proc/self/fd/{number}"))
        .is_ok_and(|metadata| metadata.file_type().is_socket())
}

/// A copy of the descriptor, which is not ours to close.
fn inherited_socket(number: RawFd) -> Result<File, String> {
    if !is_socket(number) {
        return Err(format!(
            "PMI_FD={number} is not an open socket; something between the launcher and us closed it"
        ));
    }
    // SAFETY: the descriptor is open, and the launcher left it to us for the life of the process.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    socket.try_clone_to_owned().map(File::from).map_err(|error| error.to_string())
}

struct Launcher(BufReader<File>);

impl Launcher {
    fn ask(&mut self, request: &str) -> Result<String, String> {
        let mut answer = String::new();
        let sent = self.0.get_mut().write_all(format!("{request}\n").as_bytes());
        match sent.and_then(|()| self.0.read_line(&mut answer)) {
            Err(error) => Err(error.to_string()),
            Ok(0) => Err("the launcher hung up".into()),
            Ok(_) if field(&answer, "rc").is_ok_and(|code| code != "0") => {
                Err(format!("the launcher answered \"{request}\" with \"{}\"", answer.trim()))
            }
            Ok(_) => Ok(answer),
        }
    }
}

fn field(answer: &str, name: &str) -> Result<String, String> {
    let value = answer.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.map(String::from).ok_or_else(|| format!("the launcher's \"{}\" has no {name}", answer.trim()))
}
