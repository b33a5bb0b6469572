//! Real traffic between two endpoints, with one transport allowed and the data checked.

use std::net::IpAddr;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ripstop_driver::{Buffer, Library, Link, Wishes};

use super::{Report, child};

/// One for each of the protocols: a frame, a stream, and a rendezvous.
const SIZES: [usize; 3] = [8, 32 << 10, LARGEST];
const LARGEST: usize = 1 << 20;

pub fn check(report: &mut Report, transport: &str, address: IpAddr, patience: Duration) -> Result<()> {
    let mut trial = Command::new(std::env::current_exe()?);
    trial.args(["trial", "traffic", &address.to_string()]);
    trial.envs([("RIPSTOP_TRANSPORTS", transport), ("RIPSTOP_SUMMARY", "1"), ("FI_LOG_LEVEL", "warn")]);
    let outcome = child::run(&mut trial, patience)?;
    let carried = outcome.output.contains(&format!("ripstop: {transport} "));
    let remedy = match transport {
        "shm" => "allow memfd_create and abstract Unix sockets, which a sandbox may forbid",
        _ if outcome.output.contains("needs a job key") => "set RIPSTOP_KEY_FILE, or unset RIPSTOP_PUBLIC",
        "tcp" => "let this host's firewall pass TCP to the endpoints' ports",
        "verbs" => {
            "install libibverbs and the device's provider (rdma-core), and lift any limit on locked memory"
        }
        _ => "check that the vendor's own `fi_info -p PROVIDER` lists the provider in RIPSTOP_BRIDGE",
    };
    match outcome.failure.as_deref().or((!carried).then_some("took another path")) {
        None => report.ok("traffic", format!("{transport} carried messages and RMA of up to 1 MiB, intact")),
        Some(failure) => report.problem(
            "traffic",
            format!("the trial of {transport} {failure}{}", outcome.quote()),
            format!("{remedy}; or leave {transport} out of RIPSTOP_TRANSPORTS"),
        ),
    }
    Ok(())
}

/// Plays both sides, a thread each.
pub fn exchange(address: IpAddr) -> Result<()> {
    let library = Library::open(&crate::library::path()?)?;
    // The first that the user's FI_PROVIDER leaves, as a program would take.
    let offers = library.offers(&[])?;
    let offer = offers.iter().find(|offer| offer.endpoint_type == "FI_EP_RDM");
    let provider = &offer.context("FI_PROVIDER leaves no provider with RDM endpoints")?.provider;
    let ((to_first, for_first), (to_second, for_second)) = (mpsc::channel(), mpsc::channel());
    let (done, outcomes) = mpsc::channel();
    for (side, out, cards) in [(0, to_second, for_first), (1, to_first, for_second)] {
        let (done, provider) = (done.clone(), provider.clone());
        std::thread::spawn(move || done.send(play(library, (&provider, address), side, &out, &cards)));
    }
    drop(done);
    // The other side may wait for ever for one that has failed.
    outcomes.iter().collect()
}

fn pattern(side: u64, size: usize, offset: usize) -> [u8; 8] {
    (side << 60 | (size as u64) << 32 | offset as u64).to_le_bytes()
}

fn play(
    library: Library,
    (provider, address): (&str, IpAddr),
    side: u64,
    out: &Sender<Vec<u8>>,
    cards: &Receiver<Vec<u8>>,
) -> Result<()> {
    let wishes = Wishes { provider, node: Some(&address.to_string()), atomics: false, thread_safe: false };
    let link = &mut Link::open(library, wishes, LARGEST)?;
    out.send(link.card()?)?;
    link.connect(&cards.recv()?)?;
    let swap = |link: &mut Link, size| -> Result<()> {
        link.receive(0..size, 0)?;
        link.send(0..size, 0)?;
        Ok(link.wait()?)
    };
    for size in SIZES {
        let words = || (0..size).step_by(8);
        let holds =
            |link: &Link, buffer, owner| words().all(|at| link.load(buffer, at) == pattern(owner, size, at));
        words().for_each(|at| link.store(Buffer::Outgoing, at, pattern(side, size, at)));
        swap(link, size)?;
        ensure!(holds(link, Buffer::Incoming, 1 - side), "a message of {size} bytes was altered");
        link.write(0..size).and_then(|()| link.wait())?;
        link.read(0..size).and_then(|()| link.wait())?;
        ensure!(holds(link, Buffer::Incoming, side), "{size} bytes were altered by a write and a read");
        // Each side serves the other until both are done.
        swap(link, 0)?;
    }
    Ok(())
}
