//! Whole messages over a socket, each by a deadline. Between hosts they are enciphered.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ripstop_link::Contact;
use ripstop_link::handshake::{Ciphers, Next, Tag, VERSIONS};
use ripstop_os::process::{Fd, random};
use ripstop_transport::greeter::{self, Greeter};
use ripstop_transport::tcp;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::SendFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::{Reply, Trouble};

const REPLY_MAX: usize = 16 << 20;
/// Far less, since any peer may have many under way.
const REQUEST_MAX: usize = 4 << 10;
/// A message follows its version and its length.
type Head = [u8; 6];

pub(super) struct Channel {
    socket: Fd,
    ciphers: Option<Ciphers>,
}

/// Waits until any of the sockets is ready, and gives `TimedOut` if none is by the deadline.
pub(super) fn wait(sockets: &mut [PollFd<'_>], deadline: Instant) -> io::Result<()> {
    let left = || deadline.saturating_duration_since(Instant::now()).try_into().unwrap_or_default();
    match rustix::io::retry_on_intr(|| rustix::event::poll(sockets, Some(&left())))? {
        0 => Err(ErrorKind::TimedOut.into()),
        _ => Ok(()),
    }
}

fn head(len: usize) -> Head {
    let mut head = Head::default();
    head[..2].copy_from_slice(&VERSIONS.end().to_le_bytes());
    head[2..].copy_from_slice(&(len as u32).to_le_bytes());
    head
}

impl Channel {
    pub(super) fn new(socket: Fd, ciphers: Option<Ciphers>) -> Self {
        // Its messages are written whole, and answers wait for them.
        let _ = rustix::net::sockopt::set_tcp_nodelay(&socket, true);
        Channel { socket, ciphers }
    }

    /// Reaches a peer by its port, and proves that we may look in.
    pub(super) fn dial(contact: &Contact, deadline: Instant) -> Result<Self, Trouble> {
        let second = contact.fallback.map(|ip| SocketAddr::new(ip, contact.address.port()));
        let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
        let socket = match (connect(contact.address, second.map_or(deadline, |_| halfway)), second) {
            (Err(Trouble::Unreachable), Some(second)) => {
                connect(second, deadline).or(Err(Trouble::Unreachable))
            }
            (socket, _) => socket,
        }?;
        let (mut dialer, mut greeter) = (contact.dialer(random()), Greeter::default());
        let mut ours = dialer.hello();
        loop {
            greeter::send(&socket, &ours, &[])?;
            let theirs = loop {
                wait(&mut [PollFd::new(&socket, PollFlags::IN)], deadline)?;
                if let Some(greeting) = greeter.receive(&socket)? {
                    break greeting;
                }
            };
            match dialer.receive(&theirs, || false).or(Err(Trouble::Refused))? {
                Next::Send(proof) => ours = proof,
                Next::Open(_) => return Ok(Channel::new(socket, dialer.ciphers())),
            }
        }
    }

    pub(super) fn send(&mut self, message: &impl Serialize, deadline: Instant) -> io::Result<()> {
        let mut body = postcard::to_allocvec(message).map_err(io::Error::other)?;
        let head = head(body.len());
        let tag = self.ciphers.as_mut().map(|ciphers| ciphers.outbound.seal(&head, &mut body));
        let bytes = [&head[..], &body, tag.as_ref().map_or(&[], |tag| &tag[..])].concat();
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            match rustix::net::send(&self.socket, rest, SendFlags::NOSIGNAL) {
                Ok(len) => rest = &rest[len..],
                Err(Errno::AGAIN | Errno::INTR) => {
                    wait(&mut [PollFd::new(&self.socket, PollFlags::OUT)], deadline)?
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub(super) fn receive_request<T: DeserializeOwned>(&mut self, deadline: Instant) -> io::Result<T> {
        self.receive(REQUEST_MAX, deadline)
    }

    pub(super) fn receive_reply(&mut self, deadline: Instant) -> io::Result<Reply> {
        self.receive(REPLY_MAX, deadline)
    }

    /// `InvalidData` means another version, or a message that has been altered.
    fn receive<T: DeserializeOwned>(&mut self, most: usize, deadline: Instant) -> io::Result<T> {
        let mut theirs = Head::default();
        self.read(&mut theirs, deadline)?;
        let len = u32::from_le_bytes(*theirs.last_chunk().expect("a head ends in a length")) as usize;
        if theirs != head(len) || len > most {
            return Err(ErrorKind::InvalidData.into());
        }
        let (mut body, mut tag) = (Vec::new(), Tag::default());
        body.try_reserve_exact(len)?;
        body.resize(len, 0);
        self.read(&mut body, deadline)?;
        if self.ciphers.is_some() {
            self.read(&mut tag, deadline)?;
        }
        let is_sound =
            self.ciphers.as_mut().is_none_or(|ciphers| ciphers.inbound.open(&theirs, &mut body, tag));
        is_sound.then(|| postcard::from_bytes(&body).ok()).flatten().ok_or(ErrorKind::InvalidData.into())
    }

    fn read(&self, mut place: &mut [u8], deadline: Instant) -> io::Result<()> {
        while !place.is_empty() {
            match rustix::io::read(&self.socket, &mut *place) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => place = &mut place[len..],
                Err(Errno::AGAIN | Errno::INTR) => {
                    wait(&mut [PollFd::new(&self.socket, PollFlags::IN)], deadline)?
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn connect(address: SocketAddr, deadline: Instant) -> Result<Fd, Trouble> {
    let connected = tcp::connect(address, None).and_then(|socket| {
        wait(&mut [PollFd::new(&socket, PollFlags::OUT)], deadline)?;
        rustix::net::sockopt::socket_error(&socket)??;
        Ok(socket)
    });
    connected.map_err(|error| match error.kind() {
        ErrorKind::ConnectionRefused => Trouble::Gone,
        _ if ripstop_os::process::is_shortage(&error) => Trouble::NotAsked,
        _ => Trouble::Unreachable,
    })
}
