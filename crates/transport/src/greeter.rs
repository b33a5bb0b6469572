//! Carrying greetings, and the descriptors that come with them, over a socket of either transport.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use ripstop_link::handshake::{self, Bytes};
use ripstop_os::process::{DESCRIPTORS, Fd};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags,
};

const DESCRIPTORS_MAX: usize = 2;

/// The next connection at a listening socket, if there is one.
pub fn accept(listener: impl AsFd) -> io::Result<Option<Fd>> {
    loop {
        match Fd::open(|| rustix::net::accept_with(&listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)) {
            Ok(socket) => return Ok(Some(socket)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Sends a greeting on a connected socket that has carried nothing else, so it has room for all of it.
pub fn send(socket: impl AsFd, greeting: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        assert!(control.push(SendAncillaryMessage::ScmRights(descriptors)));
    }
    match rustix::net::sendmsg(socket, &[IoSlice::new(greeting)], &mut control, SendFlags::NOSIGNAL)? {
        sent if sent == greeting.len() => Ok(()),
        _ => Err(io::ErrorKind::WriteZero.into()),
    }
}

/// Collects one greeting at a time, and never reads past it.
#[derive(Default)]
pub struct Greeter {
    bytes: Bytes,
    /// What came with the greetings so far.
    pub descriptors: Vec<Fd>,
}

impl Greeter {
    /// For a socket whose first greeting has been read elsewhere.
    pub fn holding(greeting: Bytes) -> Self {
        Greeter { bytes: greeting, descriptors: Vec::new() }
    }

    /// The next greeting once it is whole, or sooner if it plainly is none. If the process has no room
    /// for its descriptors the error is `EMFILE`, and nothing has been consumed.
    pub fn receive(&mut self, socket: impl AsFd) -> io::Result<Option<Bytes>> {
        while let missing @ 1.. = handshake::length(&self.bytes) - self.bytes.len() {
            if !self.read(socket.as_fd(), &mut vec![0; missing])? {
                return Ok(None);
            }
        }
        Ok(Some(std::mem::take(&mut self.bytes)))
    }

    /// Returns whether anything came.
    fn read(&mut self, socket: BorrowedFd<'_>, rest: &mut [u8]) -> io::Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS_MAX + 1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut descriptors = Vec::new();
        // Peeking copies the descriptors and leaves the originals, which a failed read would lose.
        let peeked = {
            let mut registry = DESCRIPTORS.lock();
            let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
            let peeked = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(rest)], &mut control, flags);
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    descriptors.extend(received.map(|fd| registry.adopt(fd)));
                }
            }
            peeked
        };
        let len = match peeked {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Err(error) => return Err(error.into()),
            Ok(_) if self.descriptors.len() + descriptors.len() > DESCRIPTORS_MAX => {
                return Err(io::ErrorKind::InvalidData.into());
            }
            Ok(peeked) if peeked.flags.contains(ReturnFlags::CTRUNC) => return Err(Errno::MFILE.into()),
            Ok(peeked) if peeked.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(peeked) => peeked.bytes,
        };
        let len = rustix::io::read(socket, &mut rest[..len])?;
        self.bytes.extend_from_slice(&rest[..len]);
        self.descriptors.append(&mut descriptors);
        Ok(true)
    }
}
