//! Noticing that a program ended without using ripstop.
//!
//! `ripstop run` becomes the program, so that no signal needs passing on and none arrives twice. What waits
//! for the end is a process beside it, which leaves as soon as the library reports an endpoint.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::process::Command;

use ripstop_runtime::usage::Use;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

/// The socket that the library reports to.
pub struct UsageListener {
    socket: UnixDatagram,
    /// For [`ripstop_runtime::usage::VARIABLE`].
    pub name: String,
}

impl UsageListener {
    pub fn new() -> io::Result<Self> {
        let name = format!("ripstop-run/{:016x}", u64::from_ne_bytes(ripstop_runtime::random()));
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
        socket.set_nonblocking(true)?;
        Ok(UsageListener { socket, name })
    }

    /// The furthest that any process has gone since the last call.
    pub fn heard(&self) -> Option<Use> {
        drain(&self.socket)
    }

    /// Leaves a process to wait for the end of this one. It is no child, which `wait` in the program would find.
    /// It gives `reason`, if there is one, should the library never be used.
    pub fn post(&self, program: &OsStr, reason: Option<&str>) -> io::Result<()> {
        // An orphan would be this process's child after all, and would die with it.
        if getpid().is_init() {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut watcher = watcher(program, reason)?;
        watcher.env_remove("LD_PRELOAD").stdin(OwnedFd::from(self.socket.try_clone()?));
        // Waiting fails if whoever started us ignores SIGCHLD, but only once the child has gone.
        let _ = watcher.stdout(pidfd_open(getpid(), PidfdFlags::empty())?).spawn()?.wait();
        Ok(())
    }
}

/// Ends the listener of this name: the program never started, or the user has been told already.
pub fn dismiss(name: &OsStr) {
    let send = |socket: UnixDatagram| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&[Use::Opened as u8], &SocketAddr::from_abstract_name(name.as_bytes())?)
    };
    let _ = UnixDatagram::unbound().and_then(send);
}

fn drain(socket: impl AsFd) -> Option<Use> {
    let next = || {
        let mut byte = [0];
        rustix::io::read(&socket, &mut byte).ok()?;
        Some(if byte[0] == Use::Opened as u8 { Use::Opened } else { Use::Asked })
    };
    std::iter::from_fn(next).max()
}

fn watcher(program: &OsStr, reason: Option<&str>) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("usage-listener").arg(OsString::from_iter([OsStr::new("--program="), program]));
    command.args(reason.map(|reason| format!("--reason={reason}")));
    Ok(command)
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    program: OsString,
    #[arg(long)]
    reason: Option<String>,
    #[arg(long)]
    orphaned: bool,
}

/// Its standard input is the socket, and its standard output the program's pidfd.
pub fn watch(options: &Options) -> io::Result<()> {
    if !options.orphaned {
        return watcher(&options.program, options.reason.as_deref())?.arg("--orphaned").spawn().map(drop);
    }
    let (socket, program, mut furthest) = (io::stdin(), io::stdout(), None);
    loop {
        let mut fds = [PollFd::new(&socket, PollFlags::IN), PollFd::new(&program, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        furthest = furthest.max(drain(&socket));
        if furthest == Some(Use::Opened) {
            return Ok(());
        } else if !fds[1].revents().is_empty() {
            break;
        }
    }
    let name = Path::new(&options.program).file_name().unwrap_or_default().display();
    let what = match furthest {
        // Asking is all that it is for.
        Some(_) if name.to_string() == "fi_info" => return Ok(()),
        Some(_) => {
            "it asked what is offered, and opened no endpoint; FI_LOG_LEVEL=warn shows any hint that was refused"
        }
        None => "it never called libfabric; `ripstop doctor` tries each MPI on the PATH",
    };
    let what = options.reason.as_deref().unwrap_or(what);
    // One write, so that the lines of several ranks do not mix.
    let line = format!("ripstop: warning: {name} ended without using ripstop on this host: {what}\n");
    io::stderr().write_all(line.as_bytes())
}
