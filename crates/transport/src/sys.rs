//! The system calls that take spans, or that have no safe wrapper that will do.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{mem, slice};

use ripstop_memory::{Span, SpanMut};
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags};

/// Sends `middle` from where it lies, between two slices of ours.
pub(crate) fn send_around(
    socket: BorrowedFd<'_>,
    head: &[u8],
    middle: Span<'_>,
    tail: &[u8],
) -> rustix::io::Result<usize> {
    // SAFETY: the span is readable, and only the kernel looks through the slice.
    let middle = unsafe { slice::from_raw_parts(middle.as_ptr(), middle.len()) };
    let parts = [head, middle, tail].map(IoSlice::new);
    rustix::net::sendmsg(socket, &parts, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)
}

/// Receives into `place`, and what follows into `rest`.
pub(crate) fn receive_into(
    socket: BorrowedFd<'_>,
    place: SpanMut<'_>,
    rest: &mut [u8],
) -> rustix::io::Result<usize> {
    // SAFETY: the span is writable, and only the kernel looks through the slice.
    let place = unsafe { slice::from_raw_parts_mut(place.as_ptr(), place.len()) };
    let mut parts = [place, rest].map(IoSliceMut::new);
    Ok(rustix::net::recvmsg(socket, &mut parts, &mut RecvAncillaryBuffer::default(), RecvFlags::empty())?
        .bytes)
}

/// Appends the tokens of up to `N` descriptors that are ready now. rustix's form of this leaves an unused
/// argument unset, which Valgrind reports to our users.
pub(crate) fn ready_tokens<const N: usize>(poller: BorrowedFd<'_>, tokens: &mut Vec<u64>) {
    let mut events = [mem::MaybeUninit::<libc::epoll_event>::uninit(); N];
    let (fd, none) = (poller.as_raw_fd() as usize, 0usize);
    // SAFETY: the kernel fills at most `N` events, and says how many.
    unsafe {
        let count = libc::syscall(libc::SYS_epoll_pwait, fd, events.as_mut_ptr(), N, none, none, none);
        tokens.extend(events[..count.max(0) as usize].iter().map(|event| event.assume_init().u64));
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// # Safety
/// Any bits must be a valid `T`.
unsafe fn option<T>(socket: BorrowedFd<'_>, level: libc::c_int, name: libc::c_int) -> io::Result<T> {
    let mut value = mem::MaybeUninit::<T>::zeroed();
    let mut len = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes.
    unsafe {
        check(libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut len))?;
        Ok(value.assume_init())
    }
}

/// rustix's form of this cannot hold the pid 0 that a peer in another pid namespace has.
pub(crate) fn peer_user(socket: BorrowedFd<'_>) -> io::Result<libc::uid_t> {
    // SAFETY: the structure is all integers.
    Ok(unsafe { option::<libc::ucred>(socket, libc::SOL_SOCKET, libc::SO_PEERCRED) }?.uid)
}

pub(crate) fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<libc::tcp_info> {
    // SAFETY: the structure is all integers.
    unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }
}

/// The bytes that we have written and the peer's kernel has not acknowledged.
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}

/// Caps the time between retransmissions and between window probes. Linux has it from 6.15.
pub(crate) fn set_longest_retry(socket: BorrowedFd<'_>, milliseconds: libc::c_int) -> io::Result<()> {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    let value = (&raw const milliseconds).cast();
    // SAFETY: the option is one `int`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, 4) })
}

/// Gives this thread a table of descriptors of its own, with none in it. From then on it must not use
/// one that another thread opened. Linux has it from 5.9.
pub(crate) fn take_empty_descriptor_table() -> io::Result<()> {
    // SAFETY: the table is copied before anything is closed, so other threads keep their descriptors.
    check(unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) }
        as libc::c_int)
}

/// How often this thread has lost its core to another while it could have run on.
pub fn preemptions() -> u64 {
    // SAFETY: the structure is plain numbers, which the kernel fills or leaves at zero.
    unsafe {
        let mut usage = mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}
