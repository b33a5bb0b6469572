//! The Unix socket by which local peers find an endpoint.

use std::io;

use ripstop_engine::PeerAddress;
use ripstop_os::process::Fd;
use ripstop_os::sys::is_same_user;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

fn open(address: PeerAddress) -> io::Result<(Fd, SocketAddrUnix)> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = Fd::open(|| rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))?;
    Ok((socket, SocketAddrUnix::new_abstract_name(format!("ripstop/{address}").as_bytes())?))
}

/// Listens under the name of `address`, whose TCP port the caller holds.
pub fn listen(address: impl Into<PeerAddress>) -> io::Result<Fd> {
    let (socket, name) = open(address.into())?;
    rustix::net::bind(&socket, &name)?;
    rustix::net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Connects to the endpoint at `address`, if it is on this host and this user's.
/// `WouldBlock` means that it has too many dials waiting.
pub fn connect(address: impl Into<PeerAddress>) -> io::Result<Option<Fd>> {
    let (socket, name) = open(address.into())?;
    match rustix::net::connect(&socket, &name) {
        Ok(()) => Ok(is_same_user(&socket).then_some(socket)),
        Err(error @ rustix::io::Errno::AGAIN) => Err(error.into()),
        Err(_) => Ok(None),
    }
}
