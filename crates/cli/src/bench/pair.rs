//! Starting the two workers, and giving them tasks.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::cases::{Task, Timing};
use super::remote::Host;
use super::worker;

/// What a worker opens.
#[derive(Serialize, Deserialize)]
pub struct Subject {
    /// 0 is ours, and 1 the other.
    pub library: usize,
    pub transport: String,
    pub atomics: bool,
    pub rpc: bool,
    pub thread_safe: bool,
    pub buffer_len: usize,
}

enum Worker {
    Here(Child),
    Far(TcpStream),
}

/// Two connected workers. Dropping it ends them.
pub struct Pair {
    /// The leader is the second.
    workers: Vec<Worker>,
    /// Lines from either, so that the death of one is seen while the other waits for it.
    lines: Receiver<(usize, Option<String>)>,
}

fn forward(output: impl Read + Send + 'static, index: usize, sender: Sender<(usize, Option<String>)>) {
    std::thread::spawn(move || {
        let lines = BufReader::new(output).lines().map_while(Result::ok).map(Some).chain([None]);
        lines.map(|line| sender.send((index, line))).all(|sent| sent.is_ok())
    });
}

impl Pair {
    pub fn start(subject: &Subject, libraries: &[PathBuf], far: Option<&Host>) -> Result<Self> {
        let (sender, lines) = mpsc::channel();
        let mut pair = Pair { workers: Vec::new(), lines };
        if let Some(host) = far {
            let stream = host.start_worker(subject)?;
            forward(stream.try_clone()?, 0, sender.clone());
            pair.workers.push(Worker::Far(stream));
        }
        let address = far.map_or(Ipv4Addr::LOCALHOST.into(), |host| host.our_address);
        for index in pair.workers.len()..2 {
            let mut command = worker::command(subject, &libraries[subject.library], address, index == 1)?;
            let mut child = command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .context("cannot start a worker")?;
            forward(child.stdout.take().expect("piped"), index, sender.clone());
            pair.workers.push(Worker::Here(child));
        }
        let [first, second] = pair.answers()?;
        pair.tell([&second, &first])?;
        Ok(pair)
    }

    pub fn measure(&mut self, task: &Task) -> Result<Timing> {
        let line = serde_json::to_string(task)?;
        self.tell([&line, &line])?;
        let [_, timing] = self.answers()?;
        Ok(serde_json::from_str(&timing)?)
    }

    fn tell(&mut self, lines: [&str; 2]) -> Result<()> {
        for (worker, line) in self.workers.iter_mut().zip(lines) {
            let input: &mut dyn Write = match worker {
                Worker::Here(child) => child.stdin.as_mut().expect("piped"),
                Worker::Far(stream) => stream,
            };
            input.write_all(format!("{line}\n").as_bytes()).map_err(|_| anyhow!("a worker has ended"))?;
        }
        Ok(())
    }

    fn answers(&mut self) -> Result<[String; 2]> {
        let mut answers = [String::new(), String::new()];
        for _ in 0..2 {
            let (index, line) = self.lines.recv()?;
            answers[index] = line.with_context(|| match self.workers[index] {
                Worker::Here(_) => "a worker has ended",
                Worker::Far(_) => "the other host's worker has ended; see what was printed there",
            })?;
        }
        Ok(answers)
    }

    /// Lets the workers close their endpoints and exit.
    pub fn finish(mut self) -> Result<()> {
        for worker in &mut self.workers {
            match worker {
                Worker::Here(child) => drop(child.stdin.take()),
                Worker::Far(stream) => stream.shutdown(Shutdown::Write)?,
            }
        }
        for worker in &mut self.workers {
            if let Worker::Here(child) = worker {
                ensure!(child.wait()?.success(), "a worker failed");
            }
        }
        // Each output ends once.
        self.lines.iter().count();
        Ok(())
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        for worker in &mut self.workers {
            if let Worker::Here(child) = worker {
                let _ = child.kill();
                let _ = child.wait();
            }
        }
    }
}
