//! Starting the two workers, and giving them cases.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;

use super::cases::Case;

/// Two connected workers. Dropping it ends them.
pub struct Pair {
    /// The leader is the second.
    workers: Vec<Child>,
    /// Lines from either, so that the death of one is seen while the other waits for it.
    lines: Receiver<(usize, Option<String>)>,
}

impl Pair {
    pub fn start(library: &Path, provider: &str, transport: &str, largest: usize) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let mut pair = Pair { workers: Vec::new(), lines };
        for index in 0..2 {
            let mut worker = Command::new(std::env::current_exe()?)
                .arg("bench-worker")
                .arg(library)
                .args([provider, &largest.to_string()])
                .args((index == 1).then_some("--leader"))
                .env("RIPSTOP_TRANSPORTS", transport)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .context("cannot start a worker")?;
            let (output, sender): (ChildStdout, _) = (worker.stdout.take().expect("piped"), sender.clone());
            pair.workers.push(worker);
            std::thread::spawn(move || {
                let lines = BufReader::new(output).lines().map_while(Result::ok).map(Some).chain([None]);
                lines.map(|line| sender.send((index, line))).all(|sent| sent.is_ok())
            });
        }
        let [first, second] = pair.answers()?;
        pair.tell([&second, &first])?;
        Ok(pair)
    }

    /// Nanoseconds per operation, for each batch.
    pub fn measure(&mut self, case: Case, size: usize, time: Duration) -> Result<Vec<f64>> {
        let name = case.to_possible_value().expect("no case is hidden");
        let line = format!("{} {size} {}", name.get_name(), time.as_millis());
        self.tell([&line, &line])?;
        let [_, samples] = self.answers()?;
        Ok(samples.split(' ').map(str::parse).collect::<Result<_, _>>()?)
    }

    fn tell(&mut self, lines: [&str; 2]) -> Result<()> {
        for (worker, line) in self.workers.iter_mut().zip(lines) {
            writeln!(worker.stdin.as_mut().expect("piped"), "{line}")
                .map_err(|_| anyhow!("a worker has ended"))?;
        }
        Ok(())
    }

    fn answers(&mut self) -> Result<[String; 2]> {
        let mut answers = [String::new(), String::new()];
        for _ in 0..2 {
            let (index, line) = self.lines.recv()?;
            answers[index] = line.context("a worker has ended")?;
        }
        Ok(answers)
    }

    /// Lets the workers close their endpoints and exit.
    pub fn finish(mut self) -> Result<()> {
        self.workers.iter_mut().for_each(|worker| drop(worker.stdin.take()));
        for worker in &mut self.workers {
            anyhow::ensure!(worker.wait()?.success(), "a worker failed");
        }
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for worker in &mut self.workers {
            let _ = worker.kill();
            let _ = worker.wait();
        }
    }
}
