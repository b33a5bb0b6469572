//! Opening and tuning sockets.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use ripstop_os::process::Fd;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

fn open(address: SocketAddr) -> io::Result<Fd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Fd::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None))
}

/// Takes a port, even one that a dead endpoint's connections still name. Port 0 means any.
pub fn bind(address: SocketAddr) -> io::Result<Fd> {
    let socket = open(address)?;
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    rustix::net::bind(&socket, &address)?;
    // Two sockets that both allow reuse can share a port until one listens.
    sockopt::set_socket_reuseaddr(&socket, false)?;
    Ok(socket)
}

/// Starts to take connections on a bound socket.
pub fn listen(socket: &Fd) -> io::Result<()> {
    // Its connections inherit this, and a successor can take the port only if they have it.
    sockopt::set_socket_reuseaddr(socket, true)?;
    Ok(rustix::net::listen(socket, i32::MAX)?)
}

/// Lets a dial leave from the port that a socket holds.
pub fn share_port(socket: &Fd) -> io::Result<()> {
    Ok(sockopt::set_socket_reuseaddr(socket, true)?)
}

/// The address that a socket is bound to.
pub fn local_address(socket: &Fd) -> io::Result<SocketAddr> {
    Ok(rustix::net::getsockname(socket)?.try_into()?)
}

/// Starts a connection, which is made or has failed once the socket can be written.
pub fn connect(address: SocketAddr, source: Option<SocketAddr>) -> io::Result<Fd> {
    let socket = open(address)?;
    // Its port may have been a dead endpoint's, whose successor must be able to take it back.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    if let Some(source) = source {
        // Otherwise each dial with no port of its own would take one for itself, whatever its peer.
        let _ = ripstop_os::sys::defer_port(socket.as_fd());
        rustix::net::bind(&socket, &source)?;
    }
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error.into()),
    }
    // Dialling a free local port can pick that very port, and TCP then connects the socket to itself.
    if local_address(&socket)? == address {
        return Err(Errno::CONNREFUSED.into());
    }
    Ok(socket)
}

/// How long a silent host is waited for.
#[derive(Clone, Copy)]
pub struct Patience {
    /// In all.
    pub timeout: Duration,
    /// On a socket with nothing in flight. A link that can dial again needs time left for that.
    pub idle: Duration,
}

/// None of this is needed for a link to work, so a kernel that lacks an option is no error.
pub(super) fn tune(socket: &Fd, peer: SocketAddr, Patience { timeout, idle }: Patience) {
    let _ = sockopt::set_tcp_nodelay(socket, true);
    // Pacing, as bbr does it, only slows a path with no network in it. Any user may choose reno.
    if peer.ip().is_loopback() || local_address(socket).is_ok_and(|local| local.ip() == peer.ip()) {
        let _ = sockopt::set_tcp_congestion(socket, "reno");
    }
    // The peer's kernel answers probes even while its process is stopped. They time out an idle path;
    // `Path::health` tells of one with data in flight.
    let interval = (idle.as_secs() / 15).max(1);
    let _ = sockopt::set_tcp_keepidle(socket, Duration::from_secs(interval));
    let _ = sockopt::set_tcp_keepintvl(socket, Duration::from_secs(interval));
    let _ =
        sockopt::set_tcp_keepcnt(socket, (idle.as_secs().div_ceil(interval) as u32).saturating_sub(1).max(1));
    let _ = sockopt::set_socket_keepalive(socket, true);
    let _ = ripstop_os::sys::set_longest_retry(
        socket.as_fd(),
        (timeout.as_millis() / 8).clamp(1000, 120_000) as i32,
    );
}
