//! A log that the processes of one user and host find by its name, and that leaves nothing behind.
//!
//! It is a memory file. Its creator holds the name as an abstract socket, and passes the file to whoever connects.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use ripstop_os::poller::{Interest, Poller};
use ripstop_os::process::Fd;
use ripstop_os::sys::is_same_user;
use ripstop_transport::greeter::{self, Greeter};
use rustix::fs::{MemfdFlags, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, geteuid, getrlimit};

use crate::poller_thread::PollerThread;

/// It divides a page, so a writer that is killed leaves no part of one.
pub const RECORD_LEN: usize = 64;

/// The longest name, which with its prefix fills a socket's.
const NAME_MAX: usize = 80;
/// How often a step is tried again that met a creator who was coming or going.
const RETRY: Duration = Duration::from_millis(1);
/// So many such meetings in a row mean that the name's holder is no creator.
const ATTEMPTS_MAX: usize = 5000;

/// An open log. Its name lasts as long as the one that created it, and its records as long as any.
pub struct SharedLog {
    file: Arc<Fd>,
    _holder: Option<PollerThread>,
}

fn socket() -> io::Result<Fd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Fd::open(|| rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))
}

impl SharedLog {
    /// Opens the log of this name. If there is none, it makes one or fails with `ENOENT`.
    pub fn open(name: &str, may_create: bool) -> io::Result<Self> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let name = format!("ripstop-log/{}/{name}", geteuid().as_raw());
        let name = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        for _ in 0..ATTEMPTS_MAX {
            let socket = socket()?;
            let opened = match rustix::net::connect(&socket, &name) {
                Ok(()) => Self::receive(&socket)?,
                Err(Errno::CONNREFUSED) if may_create => Self::create(socket, &name)?,
                Err(Errno::CONNREFUSED) => return Err(Errno::NOENT.into()),
                Err(Errno::AGAIN) => None,
                Err(error) => return Err(error.into()),
            };
            match opened {
                Some(log) => return Ok(log),
                None => std::thread::sleep(RETRY),
            }
        }
        Err(Errno::ADDRINUSE.into())
    }

    /// Gives `None` if the creator has just closed it.
    fn receive(socket: &Fd) -> io::Result<Option<Self>> {
        if !is_same_user(socket) {
            return Err(Errno::ACCESS.into());
        }
        let (poller, mut greeter) = (Poller::new()?, Greeter::default());
        poller.watch(socket, 0, Interest::Read)?;
        loop {
            match greeter.receive(socket) {
                Ok(None) => _ = poller.sleep(None),
                Ok(Some(_)) => break,
                Err(error)
                    if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(greeter.descriptors.pop().map(|file| SharedLog { file: file.into(), _holder: None }))
    }

    /// Gives `None` if another process has just taken the name.
    fn create(listener: Fd, name: &SocketAddrUnix) -> io::Result<Option<Self>> {
        let file = Arc::new(Fd::open(|| rustix::fs::memfd_create("ripstop-log", MemfdFlags::CLOEXEC))?);
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        match rustix::net::bind(&listener, name) {
            Err(Errno::ADDRINUSE) => return Ok(None),
            bound => bound.and_then(|()| rustix::net::listen(&listener, i32::MAX))?,
        }
        let (poller, own_file) = (Arc::new(Poller::new()?), file.clone());
        poller.watch(&listener, 0, Interest::Read)?;
        let holder = PollerThread::start("ripstop-log", poller, move || {
            if let Some(socket) = greeter::accept(&listener)?.filter(|socket| is_same_user(socket)) {
                // Any bytes that are no greeting will do to carry the file.
                let _ = greeter::send(socket, b"log", &[own_file.as_fd()]);
            }
            Ok(None)
        })?;
        Ok(Some(SharedLog { file, _holder: Some(holder) }))
    }

    /// How many it has.
    pub fn records(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(&self.file)?.st_size as u64 / RECORD_LEN as u64)
    }

    /// Adds a record behind all others.
    pub fn append(&self, record: &[u8; RECORD_LEN]) -> io::Result<()> {
        // Beyond `ulimit -f` the kernel would raise SIGXFSZ. The margin is for what others append meanwhile.
        if let Some(limit) = getrlimit(Resource::Fsize).current
            && limit / RECORD_LEN as u64 <= 2 * self.records()?
        {
            return Err(Errno::FBIG.into());
        }
        rustix::io::write(&self.file, record).map(drop).map_err(Into::into)
    }

    /// Reads from the record with this number on, and returns how many there were.
    pub fn read(&self, first: u64, records: &mut [[u8; RECORD_LEN]]) -> io::Result<usize> {
        Ok(rustix::io::pread(&self.file, records.as_flattened_mut(), first * RECORD_LEN as u64)? / RECORD_LEN)
    }
}
