//! The socket at which a process describes its endpoints, and the thread that sleeps on it.
//!
//! A client sends nothing. It connects, is checked to be this user, and reads until the end.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::process::{self, Birth, Fd, Global};
use crate::sys::is_same_user;

/// How long one inspection waits for endpoints that are in the middle of a call, whose threads may lack a core.
const ENDPOINT_PATIENCE: Duration = Duration::from_secs(2);
/// How long either side waits for the other to read or write.
const SOCKET_PATIENCE: Duration = Duration::from_secs(5);
/// After a failed `accept`, which may fail again at once.
const PAUSE: Duration = Duration::from_millis(100);

/// Describes one endpoint, and gives up at the deadline. It must use no descriptor: its thread has others.
pub type Describe = Box<dyn Fn(Instant) -> Vec<u8> + Send>;

/// The lock is held during an inspection, so no child inherits one under way.
static SUBJECTS: Global<Subjects> = Global::new(Subjects::NONE);

struct Subjects {
    entries: BTreeMap<u64, (Birth, Describe)>,
    next: u64,
    /// The process that the thread was started in.
    started: Option<Birth>,
}

impl Subjects {
    const NONE: Subjects = Subjects { entries: BTreeMap::new(), next: 0, started: None };
}

/// An endpoint's place among those that clients are shown. Dropping it waits for an inspection under way.
pub struct Shown(u64);

impl Shown {
    /// Starts the thread if this is the process's first.
    pub fn new(describe: Describe) -> io::Result<Shown> {
        let mut subjects = SUBJECTS.lock();
        if subjects.started.is_none_or(Birth::is_inherited) {
            process::spawn("ripstop-top", || {
                // SAFETY: this thread is new and owns no descriptor. It uses only those that `serve` opens,
                // since whoever made a subject has promised that describing it uses none.
                let private = unsafe { crate::sys::take_empty_descriptor_table() }.is_ok();
                let _ = serve(private);
            })?;
            subjects.started = Some(Birth::here());
        }
        let id = subjects.next;
        subjects.next += 1;
        subjects.entries.insert(id, (Birth::here(), describe));
        Ok(Shown(id))
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        let entry = SUBJECTS.lock().entries.remove(&self.0);
        // With the lock released, since it may own anything.
        drop(entry);
    }
}

fn prefix() -> String {
    format!("ripstop-top/{}/", rustix::process::geteuid().as_raw())
}

/// With a `private` table of descriptors it can answer when the program has run out of them. That also spares
/// the program what the kernel charges for a shared table: a count on each use, and a long wait to grow it.
fn serve(private: bool) -> io::Result<()> {
    let open = |open: &dyn Fn() -> rustix::io::Result<OwnedFd>| -> io::Result<Box<dyn AsFd>> {
        Ok(if private { Box::new(open()?) } else { Box::new(Fd::open(open)?) })
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let listener = open(&|| rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))?;
    // The random part defeats squatters, and tells apart equal numbers from different containers.
    let name = format!("{}{}/{:016x}", prefix(), std::process::id(), u64::from_ne_bytes(process::random()));
    rustix::net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    rustix::net::listen(&listener, 64)?;
    loop {
        let _ = rustix::event::poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
        match open(&|| rustix::net::accept_with(&listener, SocketFlags::CLOEXEC)) {
            Ok(client) if is_same_user(&client) => drop(answer(client)),
            Ok(_) => {}
            Err(_) => std::thread::sleep(PAUSE),
        }
    }
}

fn answer(client: impl AsFd) -> io::Result<()> {
    // Clients pile up while a process is stopped, and have left by the time that it goes on.
    if crate::poller::has_hung_up(&client) {
        return Ok(());
    }
    let deadline = Instant::now() + ENDPOINT_PATIENCE;
    let mut text = Vec::new();
    for (_, describe) in SUBJECTS.lock().entries.values().filter(|(birth, _)| !birth.is_inherited()) {
        text.extend(describe(deadline));
    }
    set_socket_timeout(&client, Timeout::Send, Some(SOCKET_PATIENCE))?;
    let mut rest = &text[..];
    while !rest.is_empty() {
        rest = &rest[rustix::io::retry_on_intr(|| rustix::net::send(&client, rest, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

/// A process that may be visited.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InspectionServer {
    /// As the process itself knows it.
    pub pid: u32,
    name: String,
}

impl InspectionServer {
    /// Those of this user in this network namespace.
    pub fn all() -> io::Result<Vec<InspectionServer>> {
        let (table, prefix) = (std::fs::read("/proc/thread-self/net/unix")?, prefix());
        let parse = |line: &str| {
            let name = line.rsplit_once(" @")?.1;
            Some(InspectionServer {
                pid: name.strip_prefix(&prefix)?.split_once('/')?.0.parse().ok()?,
                name: name.into(),
            })
        };
        let mut all: Vec<InspectionServer> =
            String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
        all.sort();
        all.dedup();
        Ok(all)
    }

    /// All that its endpoints say. A process that does not answer in time gives `WouldBlock`.
    pub fn inspect(&self) -> io::Result<Vec<u8>> {
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        // The first also limits `connect`, which waits while the backlog is full.
        set_socket_timeout(&socket, Timeout::Send, Some(SOCKET_PATIENCE))?;
        set_socket_timeout(&socket, Timeout::Recv, Some(SOCKET_PATIENCE))?;
        rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(self.name.as_bytes())?)?;
        if !is_same_user(&socket) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let mut text = Vec::new();
        UnixStream::from(socket).read_to_end(&mut text)?;
        Ok(text)
    }
}
