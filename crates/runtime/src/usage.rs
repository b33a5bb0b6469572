//! How `ripstop run` learns that a program used ripstop: by a datagram to a socket that it names.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// Holds the name of an abstract Unix socket. It is no setting: only the command sets it.
pub const VARIABLE: &str = "RIPSTOP_WITNESS";

/// How far a process has gone. A datagram is one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// It has asked what is offered.
    Asked = 1,
    /// It has opened an endpoint.
    Opened = 2,
}

/// Tells the listener, if there is one and this is news. It never waits.
pub fn report(stage: Use) {
    static REPORTED: AtomicU8 = AtomicU8::new(0);
    if REPORTED.fetch_max(stage as u8, Relaxed) < stage as u8
        && let Some(name) = std::env::var_os(VARIABLE)
        && let (Ok(address), Ok(socket)) =
            (SocketAddr::from_abstract_name(name.as_bytes()), UnixDatagram::unbound())
    {
        let _ = socket.set_nonblocking(true).and_then(|()| socket.send_to_addr(&[stage as u8], &address));
    }
}
