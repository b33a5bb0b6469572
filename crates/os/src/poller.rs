//! The descriptors that waiting is built from: a set of others, a timer and a signal.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec};
use rustix::thread::futex;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::process::Fd;

/// The most events that one look reports.
pub const EVENTS_MAX: usize = 64;

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().min(1 << 30) as i64, tv_nsec: duration.subsec_nanos().into() }
}

/// What a descriptor is watched for, besides hang-ups and errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Bytes or connections to take.
    Read,
    /// That, or room to write.
    ReadWrite,
    /// Only room to write.
    Write,
    /// As `Read`, but after one event it must be watched anew.
    ReadOnce,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Interest::Read => EventFlags::IN,
            Interest::ReadWrite => EventFlags::IN | EventFlags::OUT,
            Interest::Write => EventFlags::OUT,
            Interest::ReadOnce => EventFlags::IN | EventFlags::ONESHOT,
        }
    }
}

/// A set of descriptors, which is itself readable while any of them is ready.
#[derive(Debug)]
pub struct Poller(Fd);

impl Poller {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        Fd::open(|| epoll::create(epoll::CreateFlags::CLOEXEC)).map(Poller)
    }

    /// Watches a descriptor, whether or not it was watched before.
    pub fn watch(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        match epoll::add(&self.0, &fd, EventData::new_u64(token), interest.flags()) {
            Err(rustix::io::Errno::EXIST) => {
                epoll::modify(&self.0, fd, EventData::new_u64(token), interest.flags())
            }
            added => added,
        }
        .map_err(Into::into)
    }

    /// Stops watching a descriptor, if it was watched.
    pub fn forget(&self, fd: impl AsFd) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Puts the tokens of what is ready now in `tokens`.
    pub fn ready(&self, tokens: &mut Vec<u64>) {
        tokens.clear();
        crate::sys::ready_tokens::<EVENTS_MAX>(self.0.as_fd(), tokens);
    }

    /// Sleeps until something is ready, a signal handler runs, or the time is up.
    pub fn sleep(&self, limit: Option<Duration>) -> Woken {
        sleep_on(self.0.as_fd(), limit)
    }
}

/// How a sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Woken {
    /// By what it waited for, by its time limit, or for no reason.
    Normally,
    /// A signal handler ran on the sleeping thread.
    ByHandler,
}

impl<T> From<rustix::io::Result<T>> for Woken {
    fn from(outcome: rustix::io::Result<T>) -> Self {
        if outcome.err() == Some(rustix::io::Errno::INTR) { Woken::ByHandler } else { Woken::Normally }
    }
}

/// Sleeps while `word` is `value`, until [`wake_all`]. Unlike a `Condvar` it tells of signals.
pub fn sleep_while(word: &AtomicU32, value: u32, limit: Option<Duration>) -> Woken {
    // With no limit the kernel would restart the call after a handler that has `SA_RESTART`.
    futex::wait(word, futex::Flags::PRIVATE, value, Some(&timespec(limit.unwrap_or(Duration::MAX)))).into()
}

/// Wakes the threads in [`sleep_while`] on `word`.
pub fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::PRIVATE, i32::MAX as u32);
}

fn sleep_on(fd: BorrowedFd<'_>, limit: Option<Duration>) -> Woken {
    let mut fds = [rustix::event::PollFd::from_borrowed_fd(fd, rustix::event::PollFlags::IN)];
    rustix::event::poll(&mut fds, limit.map(timespec).as_ref()).into()
}

/// Whether the other end of a socket has closed, even if what it sent has not all been read.
pub fn has_hung_up(socket: impl AsFd) -> bool {
    let mut fds = [rustix::event::PollFd::new(&socket, rustix::event::PollFlags::RDHUP)];
    rustix::event::poll(&mut fds, Some(&timespec(Duration::ZERO))).is_ok_and(|ready| ready > 0)
}

/// Readable from when it is raised until it is cleared.
#[derive(Debug)]
pub struct Signal(Fd);

impl Signal {
    /// A signal that is not raised.
    pub fn new() -> io::Result<Self> {
        Fd::open(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Signal)
    }

    /// Makes it readable.
    pub fn raise(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes it unreadable.
    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    /// Sleeps until it is raised or the time is up.
    pub fn sleep(&self, limit: Option<Duration>) {
        sleep_on(self.0.as_fd(), limit);
    }
}

/// Readable from a set time until it is set again.
#[derive(Debug)]
pub struct Timer(Fd);

impl Timer {
    /// A timer that is not running.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Fd::open(|| rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)).map(Timer)
    }

    /// Starts it, or stops it.
    pub fn set(&self, delay: Option<Duration>) {
        let value = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        let setting = Itimerspec { it_interval: timespec(Duration::ZERO), it_value: timespec(value) };
        let _ = rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }
}

macro_rules! descriptors {
    ($($wrapper:ty),*) => {$(
        impl AsFd for $wrapper {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }
    )*};
}
descriptors!(Poller, Signal, Timer);

/// A number that changes every few milliseconds, and costs a few nanoseconds to read.
#[inline]
pub fn coarse_tick() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
