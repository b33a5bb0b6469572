//! The system calls that take spans, or that have no safe wrapper that will do.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use ripstop_memory::{Span, SpanMut};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::process::Fd;

/// The smallest page of any system.
pub const PAGE_MIN: usize = 4096;

#[inline(always)]
fn byte_count(result: isize) -> rustix::io::Result<usize> {
    result.try_into().map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

fn message_of(parts: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: zeros are a message with no address, parts or control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), parts.len() as _);
    message
}

/// Sends the parts from where they lie. They may be uninitialised or changing, so no slice is made of them.
///
/// The C library's wrappers of this call and the next would let the thread be cancelled, and take two atomics to arrange it.
#[inline(always)]
pub fn send_parts<const N: usize>(socket: BorrowedFd<'_>, parts: [Span<'_>; N]) -> rustix::io::Result<usize> {
    let mut parts =
        parts.map(|part| libc::iovec { iov_base: part.as_ptr().cast_mut().cast(), iov_len: part.len() });
    // SAFETY: the kernel only reads the parts, and gives an error for memory that it cannot.
    byte_count(unsafe {
        libc::syscall(libc::SYS_sendmsg, socket.as_raw_fd(), &message_of(&mut parts), libc::MSG_NOSIGNAL)
            as isize
    })
}

/// Receives into `place`, and what follows into `rest`.
#[inline(always)]
pub fn receive_into(
    socket: BorrowedFd<'_>,
    place: SpanMut<'_>,
    rest: &mut [u8],
) -> rustix::io::Result<usize> {
    let mut parts =
        [place, rest.into()].map(|part| libc::iovec { iov_base: part.as_ptr().cast(), iov_len: part.len() });
    // SAFETY: both spans may be written, and the kernel stays within them.
    byte_count(unsafe {
        libc::syscall(libc::SYS_recvmsg, socket.as_raw_fd(), &mut message_of(&mut parts), 0) as isize
    })
}

pub(crate) fn read_process<const N: usize>(
    pid: libc::pid_t,
    segments: Span<'_>,
    places: [SpanMut<'_>; N],
) -> rustix::io::Result<usize> {
    let places = places.map(|place| libc::iovec { iov_base: place.as_ptr().cast(), iov_len: place.len() });
    let count = segments.len() / size_of::<libc::iovec>();
    // SAFETY: the kernel writes only within the places, whatever the segments say, and only reads those.
    byte_count(unsafe {
        libc::process_vm_readv(pid, places.as_ptr(), N as _, segments.as_ptr().cast(), count as _, 0)
    })
}

/// Drops all that a TCP socket has received.
pub fn discard_received(socket: BorrowedFd<'_>) {
    // SAFETY: with this flag TCP writes nothing, and would give an error for the null buffer if it did.
    unsafe { libc::recv(socket.as_raw_fd(), ptr::null_mut(), i32::MAX as usize, libc::MSG_TRUNC) };
}

/// Whether copying `bytes` would raise no signal.
pub fn is_readable(bytes: Span<'_>) -> bool {
    let (start, end) = (bytes.as_ptr().addr(), bytes.as_ptr().addr() + bytes.len());
    // SAFETY: this advice changes no byte. It only maps pages as a read would, or fails.
    let populate =
        |first: usize| unsafe { libc::madvise(first as _, end - first, libc::MADV_POPULATE_READ) } == 0;
    let can_read_word = |address: usize| {
        let (operation, other) = (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG, 0u32);
        // SAFETY: told to wake and to move no waiter, the call only compares the word at the address.
        let result = unsafe { libc::syscall(libc::SYS_futex, address, operation, 0, 0usize, &other, 0) };
        byte_count(result as isize) != Err(Errno::FAULT)
    };
    // The quick way also fails for a device's memory, and before Linux 5.14.
    let page = rustix::param::page_size();
    let first = start - start % page;
    bytes.is_empty() || populate(first) || (first..end).step_by(page).all(can_read_word)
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

/// Of the other end of a Unix socket. rustix's form of this option cannot hold the pid 0 that a peer in another
/// pid namespace has.
pub(crate) fn peer_credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    // SAFETY: the structure is all integers.
    unsafe { option(socket.as_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED) }
}

/// Whether the other end of a Unix socket is a process of our own user.
pub fn is_same_user(socket: impl AsFd) -> bool {
    peer_credentials(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid().as_raw())
}

/// What the kernel knows of a connection.
pub fn tcp_info(socket: BorrowedFd<'_>) -> io::Result<libc::tcp_info> {
    // SAFETY: the structure is all integers.
    unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }
}

/// The bytes that we have written and the peer's kernel has not acknowledged.
pub fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes as usize)
}

/// The memory that a socket's unread bytes take. Asking for that does not lock the socket, as a read would.
pub fn received_memory(socket: BorrowedFd<'_>) -> io::Result<u32> {
    // SAFETY: it is an integer, and the first of those that the kernel has to give.
    unsafe { option(socket, libc::SOL_SOCKET, libc::SO_MEMINFO) }
}

/// Caps the time between retransmissions and between window probes. Linux has it from 6.15.
pub fn set_longest_retry(socket: BorrowedFd<'_>, milliseconds: libc::c_int) -> io::Result<()> {
    const TCP_RTO_MAX_MS: libc::c_int = 44;
    set_option(socket, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, milliseconds)
}

/// Has a socket that is bound to port 0 get its port only when it connects.
pub fn defer_port(socket: BorrowedFd<'_>) -> io::Result<()> {
    set_option(socket, libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)
}

/// Has a TCP socket count as full while it holds about this many bytes that it has not begun to send.
pub fn limit_unsent(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<()> {
    set_option(
        socket,
        libc::IPPROTO_TCP,
        libc::TCP_NOTSENT_LOWAT,
        bytes.try_into().unwrap_or(libc::c_int::MAX),
    )
}

/// Has a socket count as readable only once it holds this many bytes. A read that does not block still gives fewer.
pub fn set_low_water(socket: BorrowedFd<'_>, bytes: libc::c_int) -> io::Result<()> {
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes)
}

fn set_option(
    socket: BorrowedFd<'_>,
    level: libc::c_int,
    name: libc::c_int,
    value: libc::c_int,
) -> io::Result<()> {
    // SAFETY: the kernel reads the four bytes of `value`, and no more.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), 4) })
}

/// Gives this thread a table of descriptors of its own, with none in it. Linux has it from 5.9.
///
/// # Safety
/// This thread must own no descriptor, and from now on use none that another thread opened.
pub(crate) unsafe fn take_empty_descriptor_table() -> io::Result<()> {
    // SAFETY: the table is copied before anything is closed, so other threads keep their descriptors.
    check(unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) }
        as libc::c_int)
}

/// Has the next program that this process starts inherit only the standard descriptors. Linux has that from 5.11.
pub fn pass_on_no_descriptors() {
    // SAFETY: with this flag nothing is closed before an `exec`.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
}

/// How often this thread has lost its core to another while it could have run on.
pub fn preemptions() -> u64 {
    thread_usage().ru_nivcsw as u64
}

/// The microseconds that this thread has run outside the kernel.
pub fn user_time() -> u64 {
    let time = thread_usage().ru_utime;
    time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64
}

/// The processor time of one of this process's threads, unless it has ended.
pub(crate) fn thread_time(thread: u32) -> Option<std::time::Duration> {
    // How the kernel numbers these clocks. `pthread_getcpuclockid` must not be given a thread that has ended.
    let clock = !(thread as libc::clockid_t) << 3 | 6;
    // SAFETY: the structure is plain numbers, which the kernel fills.
    unsafe {
        let mut time = mem::zeroed::<libc::timespec>();
        (libc::clock_gettime(clock, &mut time) == 0)
            .then(|| std::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }
}

fn thread_usage() -> libc::rusage {
    // SAFETY: the structure is plain numbers, which the kernel fills or leaves at zero.
    unsafe {
        let mut usage = mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    }
}

/// Lets this thread run as soon as it wakes, on a core that another keeps busy. Its share of the core is the same.
/// Kernels before 6.12 ignore the request.
pub fn ask_for_short_slices() {
    const SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: the structure is plain numbers, and the kernel is told its size.
    unsafe {
        let mut attr = mem::zeroed::<libc::sched_attr>();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if known && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// Makes a zeroed memory file whose size can never change.
pub fn memory_file(name: &str, len: usize, flags: MemfdFlags) -> io::Result<Fd> {
    // Beyond `ulimit -f` the kernel would not only refuse, but raise SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::Error::new(
            io::ErrorKind::FileTooLarge,
            "the limit on file sizes (ulimit -f) is too low",
        ));
    }
    let file =
        Fd::open(|| rustix::fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}
