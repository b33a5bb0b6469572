//! Running a trial with a time limit.

use std::io::{self, Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// For a launcher to take its ranks down.
const GRACE: Duration = Duration::from_secs(3);
const QUOTED_MAX: usize = 6;

pub struct Outcome {
    /// How it ended, if that was badly.
    pub failure: Option<String>,
    /// Standard output and standard error together.
    pub output: String,
}

impl Outcome {
    /// The start of what it said, as lines to follow a finding.
    pub fn quote(&self) -> String {
        let lines = self.output.lines().map(str::trim).filter(|line| line.contains(char::is_alphanumeric));
        lines.take(QUOTED_MAX).map(|line| format!("\n| {line}")).collect()
    }
}

pub fn run(command: &mut Command, patience: Duration) -> io::Result<Outcome> {
    // A pipe would stay open for as long as any daemon that it left behind.
    let mut file = std::fs::File::from(rustix::fs::memfd_create("output", rustix::fs::MemfdFlags::CLOEXEC)?);
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
    let failure =
        match command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?).spawn() {
            Ok(mut child) => finish(&mut child, patience)?,
            Err(error) => Some(format!("could not be started: {error}")),
        };
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(Outcome { failure, output: String::from_utf8_lossy(&bytes).into() })
}

fn finish(child: &mut Child, patience: Duration) -> io::Result<Option<String>> {
    if ends_within(child, patience)? {
        let status = child.wait()?;
        return Ok((!status.success()).then(|| format!("failed ({status})")));
    }
    kill_process(Pid::from_child(child), Signal::TERM)?;
    if !ends_within(child, GRACE)? {
        child.kill().and_then(|()| child.wait())?;
    }
    Ok(Some(format!("did not end within {patience:?}")))
}

fn ends_within(child: &mut Child, patience: Duration) -> io::Result<bool> {
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > patience {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(true)
}
