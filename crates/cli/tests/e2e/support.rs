//! Running programs with a time limit, and skipping a test that lacks one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

pub const RIPSTOP: &str = env!("CARGO_BIN_EXE_ripstop");
pub const HEADERS: &str = "/usr/include/rdma/fabric.h";

/// Only turns a hang into a failure.
const LIMIT: Duration = Duration::from_secs(400);

pub static LIBRARY: LazyLock<PathBuf> =
    LazyLock::new(|| run(ripstop().arg("lib")).success().stdout.trim().into());

/// A release build of the library, for what depends on the optimiser. It is made where `build.rs` would make it.
pub static OPTIMISED_LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = env!("LIBRARY_TARGET");
    let directory = Path::new(RIPSTOP).ancestors().nth(2).unwrap().join("release/build/libfabric");
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--release", "--package", "ripstop-ofi", "--target", target]);
    assert!(cargo.arg("--target-dir").arg(&directory).status().unwrap().success());
    let built = directory.join(target).join("release/libfabric.so");
    fs::create_dir_all(Path::new(env!("CARGO_TARGET_TMPDIR")).join("optimised")).unwrap();
    artifact("optimised/libfabric.so.1", |out| _ = fs::copy(built, out).unwrap())
});

/// A command with none of the user's settings, whose endpoints stay on loopback.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let prefixes = ["RIPSTOP_", "FI_", "OMPI_", "PRTE_", "MPIR_", "I_MPI_", "LD_PRELOAD"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("FI_TCP_IFACE", "lo");
    command
}

pub fn ripstop() -> Command {
    command(RIPSTOP)
}

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

/// Has `build` make a file, and moves it into place, since other test processes may be making it too.
pub fn artifact(name: &str, build: impl FnOnce(&Path)) -> PathBuf {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (made, kept) =
        (directory.path().join(name.replace('/', "-")), Path::new(env!("CARGO_TARGET_TMPDIR")).join(name));
    build(&made);
    fs::rename(made, &kept).unwrap();
    kept
}

/// Whether everything is there: a path, a program on the PATH, or "root". If not, the test should return.
#[must_use]
pub fn have(needs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let present = |need: &str| match need {
        "root" => {
            command("unshare").args(["--net", "true"]).output().is_ok_and(|output| output.status.success())
        }
        _ => std::env::split_paths(&path).any(|directory| directory.join(need).exists()),
    };
    let Some(missing) = needs.iter().find(|need| !present(need)) else { return true };
    let notice = format!("{} SKIPPED: it needs {missing}; .ci/run installs what the tests need", test_name());
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{notice}");
    // Not `eprintln`, whose output a passing test would hide.
    std::io::stderr().write_all(format!("{notice}\n").as_bytes()).unwrap();
    false
}

fn test_name() -> String {
    std::thread::current().name().unwrap_or("a test").into()
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// The sums of a path's summary lines: how many there are, their peers, and the bytes sent and received.
    pub fn summary(&self, path: &str) -> [u64; 4] {
        let prefix = format!("ripstop: {path} ");
        self.stderr.lines().filter_map(|line| line.strip_prefix(&prefix)).fold([0; 4], |sums, line| {
            let field = |name| {
                line.split(' ').find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok()).unwrap()
            };
            [sums[0] + 1, sums[1] + field("peers="), sums[2] + field("sent="), sums[3] + field("received=")]
        })
    }
}

/// A program in a process group of its own, which ends with it.
pub struct Running {
    child: Child,
    output: [File; 2],
}

pub fn start(command: &mut Command) -> Running {
    let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command
        .stdin(Stdio::null())
        .stdout(output[0].try_clone().unwrap())
        .stderr(output[1].try_clone().unwrap());
    Running { child: command.process_group(0).spawn().unwrap(), output }
}

impl Running {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits for the first line of its output.
    pub fn first_line(&self) -> String {
        let (start, mut bytes) = (Instant::now(), [0; 4096]);
        loop {
            let len = self.output[0].read_at(&mut bytes, 0).unwrap();
            if let Some((line, _)) = String::from_utf8_lossy(&bytes[..len]).split_once('\n') {
                return line.into();
            }
            assert!(start.elapsed() < LIMIT, "it printed no line");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// The start of what it has written to standard error so far.
    pub fn errors(&self) -> String {
        let mut bytes = [0; 4096];
        let len = self.output[1].read_at(&mut bytes, 0).unwrap();
        String::from_utf8_lossy(&bytes[..len]).into()
    }

    pub fn wait(mut self) -> Outcome {
        let start = Instant::now();
        while self.child.try_wait().unwrap().is_none() && start.elapsed() < LIMIT {
            std::thread::sleep(Duration::from_millis(5));
        }
        let [stdout, stderr] = self.output.each_mut().map(|file| {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let status = self.child.try_wait().unwrap().unwrap_or_else(|| panic!("it hung:\n{stdout}\n{stderr}"));
        Outcome { code: status.code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|status| status.is_none()) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

pub fn run(command: &mut Command) -> Outcome {
    start(command).wait()
}
