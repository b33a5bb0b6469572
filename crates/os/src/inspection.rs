//! The socket at which a process describes its endpoints, and the thread that sleeps on it.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::process::{self, Fd};
use crate::sys::peer_credentials;

const PREFIX: &str = "ripstop-top/";
/// After a failed `accept`, which may fail again at once.
const PAUSE: Duration = Duration::from_millis(100);
/// How long the program waits for the socket to be there.
const START_MAX: Duration = Duration::from_secs(1);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A process that may be visited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct InspectionServer {
    /// As the process itself knows it.
    pub pid: u32,
    /// Whose it is.
    pub user: u32,
    /// Random. It defeats squatters, and tells apart equal numbers from different containers or hosts.
    pub token: u64,
}

fn open() -> io::Result<Fd> {
    Fd::open(|| rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
}

impl InspectionServer {
    /// Starts the thread. It gives `answer` each client that is this user or root.
    ///
    /// The thread has a table of descriptors of its own, so that it can answer when the program has run out. That also
    /// spares the program what the kernel charges for a shared table: a count on each use, and a long wait to grow it.
    /// So `answer` must use no descriptor that another thread has opened.
    pub fn start(answer: fn(Fd)) -> io::Result<Self> {
        let (pid, user, token) =
            (std::process::id(), geteuid().as_raw(), u64::from_ne_bytes(process::random()));
        let server = InspectionServer { pid, user, token };
        let (starting, started) = mpsc::channel::<()>();
        process::spawn("ripstop-top", move || {
            // SAFETY: this thread is new and owns no descriptor, and `answer` keeps to those that it opens.
            let _ = unsafe { process::take_own_descriptors() };
            crate::sys::ask_for_short_slices();
            let _ = server.serve(answer, starting);
        })?;
        // On a busy host the thread may run late, and the process could not be found until then.
        let _ = started.recv_timeout(START_MAX);
        Ok(server)
    }

    fn name(&self) -> io::Result<SocketAddrUnix> {
        let InspectionServer { pid, user, token } = self;
        Ok(SocketAddrUnix::new_abstract_name(format!("{PREFIX}{user}/{pid}/{token:016x}").as_bytes())?)
    }

    fn serve(&self, answer: fn(Fd), starting: mpsc::Sender<()>) -> io::Result<()> {
        let listener = open()?;
        rustix::net::bind(&listener, &self.name()?)?;
        rustix::net::listen(&listener, 128)?;
        drop(starting);
        let may_ask =
            |client: &Fd| peer_credentials(client).is_ok_and(|it| [0, geteuid().as_raw()].contains(&it.uid));
        loop {
            let _ = rustix::event::poll(&mut [PollFd::new(&listener, PollFlags::IN)], None);
            match Fd::open(|| rustix::net::accept_with(&listener, FLAGS)) {
                // Clients pile up while a process is stopped, and have left by the time that it goes on.
                Ok(client) if may_ask(&client) && !crate::poller::has_hung_up(&client) => answer(client),
                Ok(_) => {}
                Err(_) => std::thread::sleep(PAUSE),
            }
        }
    }

    /// Those in this network namespace that would answer us.
    pub fn all() -> io::Result<Vec<InspectionServer>> {
        let parse = |line: &str| {
            let mut parts = line.rsplit_once(" @")?.1.strip_prefix(PREFIX)?.splitn(3, '/');
            let (user, pid) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
            Some(InspectionServer { pid, user, token: u64::from_str_radix(parts.next()?, 16).ok()? })
        };
        // The kernel resumes the table by position at each page, and skips a line if a socket before
        // it has just closed. A second reading makes up for that, unless the same line is hit again.
        let read = || std::fs::read("/proc/thread-self/net/unix");
        let (table, us) = ([read()?, read()?].concat(), geteuid());
        let mut all: Vec<_> = String::from_utf8_lossy(&table).lines().filter_map(parse).collect();
        all.retain(|server| us.is_root() || server.user == us.as_raw());
        all.sort();
        all.dedup();
        Ok(all)
    }

    /// Gives a socket that does not block. `WouldBlock` means that too many clients are waiting already.
    pub fn connect(&self) -> io::Result<Fd> {
        let socket = open()?;
        rustix::net::connect(&socket, &self.name()?)?;
        match peer_credentials(&socket)?.uid == self.user {
            true => Ok(socket),
            false => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }
}
