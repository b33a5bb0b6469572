//! Endpoints on loopback, child processes, and outside programs.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use ripstop::{Address, Builder, Endpoint, Pages, Transport};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid};

/// Only turns a hang into a failure.
pub const LIMIT: Duration = Duration::from_secs(200);
/// For an operation that is meant to time out.
pub const MOMENT: Duration = Duration::from_millis(30);
pub const MIB: usize = 1 << 20;
/// No path sends this much before the receiver asks for it.
pub const LARGE: usize = 2 * MIB;

const ROLE: &str = "RIPSTOP_TEST_ROLE";

/// Makes a test of each function for each transport.
macro_rules! on_both_transports {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn shm() {
                $crate::support::run(super::$test(ripstop::Transport::Shm));
            }

            #[test]
            fn tcp() {
                $crate::support::run(super::$test(ripstop::Transport::Tcp));
            }
        }
    )*};
}
pub(crate) use on_both_transports;

pub fn run<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(LIMIT, test).await.expect("it hung") })
}

pub fn builder(transport: Transport) -> Builder {
    Endpoint::builder().address(Address::LOOPBACK).only(transport)
}

pub fn endpoints<const N: usize>(transport: Transport) -> [Endpoint; N] {
    [(); N].map(|()| builder(transport).bind().unwrap())
}

/// An address where nothing listens, and that stays so while the guard lives.
pub fn vacant_address() -> (Address, impl Sized) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(Address::LOOPBACK.into()).unwrap();
    (socket.local_addr().unwrap().into(), socket)
}

/// Bytes that differ from place to place, and from seed to seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub fn pages_of(bytes: &[u8]) -> Pages {
    let mut pages = Pages::new(bytes.len()).unwrap();
    pages.copy_from_slice(bytes);
    pages
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// This test program again, running one ignored test that calls [`play`]. It is killed when this is dropped.
pub struct Child {
    process: std::process::Child,
    output: BufReader<ChildStdout>,
    pub address: Address,
}

impl Child {
    pub fn start(test: &str, transport: Transport) -> Child {
        Child::start_at(test, transport, Address::LOOPBACK)
    }

    pub fn start_at(test: &str, transport: Transport, address: Address) -> Child {
        let mut command = command(std::env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "--nocapture", test])
            .env(ROLE, format!("{transport:?} {address}"));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut child = Child { process, output, address };
        child.address = child.hear().parse().unwrap();
        child
    }

    pub fn tell(&mut self, line: impl std::fmt::Display) {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    /// The next thing that it [`say`]s.
    pub fn hear(&mut self) -> String {
        let mut lines = (&mut self.output).lines().map(Result::unwrap);
        lines.find_map(|line| Some(line.split_once("child: ")?.1.to_owned())).expect("the child has ended")
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn stop(&self) {
        let id = Pid::from_child(&self.process);
        kill_process(id, Signal::STOP).unwrap();
        waitid(WaitId::Pid(id), WaitIdOptions::STOPPED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        self.process.wait().unwrap();
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The body of a [`Child`]. It then stays until its parent goes.
pub fn play(role: impl AsyncFnOnce(Endpoint)) {
    let Ok(setting) = std::env::var(ROLE) else { return };
    let (transport, address) = setting.split_once(' ').unwrap();
    let transport = if transport == "Shm" { Transport::Shm } else { Transport::Tcp };
    let endpoint = builder(transport).address(address.parse::<Address>().unwrap()).bind().unwrap();
    say(endpoint.address());
    run(role(endpoint.clone()));
    std::io::stdin().lines().for_each(drop);
}

pub fn say(line: impl std::fmt::Display) {
    println!("child: {line}");
}

/// The next thing that the parent tells.
pub fn listen() -> String {
    std::io::stdin().lines().next().expect("the parent has gone").unwrap()
}

/// A command with none of the user's settings, whose endpoints stay on loopback.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if ["RIPSTOP_", "FI_", "OMPI_", "PMI", "SLURM_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            command.env_remove(name);
        }
    }
    command.env("FI_TCP_IFACE", "lo");
    command
}

/// Runs a program in a process group of its own. Returns whether it succeeded, and all that it printed.
pub fn outcome(command: &mut Command) -> (bool, String) {
    let mut file = tempfile::tempfile().unwrap();
    command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file.try_clone().unwrap());
    let (mut child, start) = (command.process_group(0).spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() {
        if start.elapsed() > LIMIT {
            kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let mut printed = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut printed)).unwrap();
    (child.wait().unwrap().success(), printed)
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let (success, printed) = outcome(command);
    assert!(success, "{command:?} failed:\n{printed}");
    printed
}

/// Cargo's directory for this profile.
pub fn built() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
}

/// Whether a path, or a program on the PATH, is there. If not, the test should return.
#[must_use]
pub fn have(need: impl AsRef<Path>) -> bool {
    let (need, path) = (need.as_ref(), std::env::var_os("PATH").unwrap_or_default());
    if std::env::split_paths(&path).any(|directory| directory.join(need).exists()) {
        return true;
    }
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let notice =
        format!("{test} SKIPPED: it needs {}; .ci/run installs what the tests need\n", need.display());
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{notice}");
    // Not `eprintln`, whose output a passing test would hide.
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}
