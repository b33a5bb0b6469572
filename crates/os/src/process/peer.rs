//! Another process on this host, whose memory may be read or which may be reading ours.

use std::cell::Cell;
use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd;

use ripstop_memory::{Span, SpanMut};

use super::Birth;
use super::scheduling::stat_fields;
use crate::sys;

/// A thread that has run for this many clock ticks has finished any one copy.
const TICKS_PER_COPY_MAX: u64 = 5;

/// A process whose thread ids mean the same to us as to it.
#[derive(Clone, Copy)]
pub struct PeerProcess(libc::pid_t);

impl PeerProcess {
    /// The one at the other end of a Unix socket, if `/proc` shows that it is in our pid namespace.
    pub fn behind(socket: impl AsFd) -> Option<Self> {
        let pid = sys::peer_credentials(socket).ok()?.pid;
        let is_our_proc = fs::read_link("/proc/self").ok()?.to_str()?.parse() == Ok(std::process::id());
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
        (is_our_proc && namespace("self")? == namespace(&pid.to_string())?).then_some(PeerProcess(pid))
    }

    /// Its process id.
    pub fn id(self) -> u32 {
        self.0 as u32
    }

    /// Fills `places` from its memory. `segments` is an array of `iovec`, which the kernel reads first.
    pub fn read<const N: usize>(
        self,
        segments: Span<'_>,
        places: [SpanMut<'_>; N],
    ) -> rustix::io::Result<usize> {
        sys::read_process(self.0, segments, places)
    }

    /// One of its threads, which may have begun a [`PeerProcess::read`] by now.
    pub fn reader(self, thread: u32) -> Reader {
        Reader { directory: format!("/proc/{}/task/{thread}", self.0), first_ticks: None }
    }
}

/// See [`PeerProcess::reader`].
pub struct Reader {
    directory: String,
    first_ticks: Option<u64>,
}

impl Reader {
    /// Whether that call, if there was one, is certainly over. No signal stops a thread within it.
    pub fn has_left(&mut self) -> bool {
        let stat = match stat_fields(&self.directory) {
            Ok(stat) => stat,
            Err(error) => {
                return error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH);
            }
        };
        let fields: Vec<&str> = stat.split_whitespace().collect();
        let ticks: u64 = fields.iter().skip(11).take(2).filter_map(|field| field.parse::<u64>().ok()).sum();
        match fields.first().copied() {
            _ if ticks > *self.first_ticks.get_or_insert(ticks) + TICKS_PER_COPY_MAX => true,
            Some("T" | "t" | "Z" | "X") => true,
            Some("R") | None => false,
            Some(state) => match fs::read_to_string(format!("{}/syscall", self.directory)) {
                Ok(call) => (call.split(' ').next().and_then(|number| number.parse().ok()))
                    .is_some_and(|number: libc::c_long| number != libc::SYS_process_vm_readv),
                Err(_) => state == "S",
            },
        }
    }
}

/// This thread's id, which costs a system call only the first time.
pub fn thread_id() -> u32 {
    thread_local!(static KNOWN: Cell<Option<(Birth, u32)>> = const { Cell::new(None) });
    let known = KNOWN.get().filter(|(birth, _)| !birth.is_inherited());
    let known = known.unwrap_or_else(|| (Birth::here(), rustix::thread::gettid().as_raw_pid() as u32));
    KNOWN.set(Some(known));
    known.1
}

/// Whether a filter is on this thread's system calls. One may kill the process for a call that it does not expect.
pub fn is_filtered() -> bool {
    use rustix::thread::{SecureComputingMode, secure_computing_mode};
    matches!(secure_computing_mode(), Ok(SecureComputingMode::Filter) | Err(rustix::io::Errno::PERM))
}
