//! The benchmark between two hosts. The listener starts a worker on each connection after the first, and
//! ends when the first closes. It runs only the libraries that its own user named.

use std::io::{self, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::pair::Subject;
use super::worker;

const REQUEST_MAX: usize = 1024;

/// A host that runs `--listen`.
pub struct Host {
    first: TcpStream,
    /// The address by which it reaches us.
    pub our_address: IpAddr,
}

impl Host {
    pub fn connect(name: &str) -> Result<Self> {
        let first = TcpStream::connect(name)
            .with_context(|| format!("no `ripstop bench --listen` answers at {name}"))?;
        Ok(Host { our_address: first.local_addr()?.ip(), first })
    }

    pub fn start_worker(&self, subject: &Subject) -> Result<TcpStream> {
        let mut stream = TcpStream::connect(self.first.peer_addr()?)?;
        stream.set_nodelay(true)?;
        writeln!(stream, "{}", serde_json::to_string(subject)?)?;
        Ok(stream)
    }
}

pub fn serve(address: SocketAddr, libraries: &[PathBuf]) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    println!("waiting for: ripstop bench --connect {}", listener.local_addr()?);
    let (mut first, client) = listener.accept()?;
    // The workers end with this process.
    std::thread::spawn(move || {
        let _ = io::copy(&mut first, &mut io::sink());
        std::process::exit(0)
    });
    let mut workers = Vec::new();
    loop {
        let (stream, from) = listener.accept()?;
        if from.ip() != client.ip() {
            continue;
        }
        // A byte at a time, since what follows the line is the worker's.
        #[allow(clippy::unbuffered_bytes)]
        let bytes = (&stream).bytes().take(REQUEST_MAX).map_while(Result::ok);
        let line: Vec<u8> = bytes.take_while(|&byte| byte != b'\n').collect();
        let subject: Subject =
            serde_json::from_slice(&line).context("that was not `ripstop bench --connect`")?;
        ensure!(subject.library < libraries.len(), "the other host has --against, so this one needs it too");
        stream.set_nodelay(true)?;
        let mut command =
            worker::command(&subject, &libraries[subject.library], stream.local_addr()?.ip(), false)?;
        workers
            .push(command.stdin(OwnedFd::from(stream.try_clone()?)).stdout(OwnedFd::from(stream)).spawn()?);
        workers.retain_mut(|worker| worker.try_wait().is_ok_and(|status| status.is_none()));
    }
}
