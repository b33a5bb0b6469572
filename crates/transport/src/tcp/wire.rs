//! A socket and the bytes waiting to enter it, shared with the flusher and the exit handler.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ripstop_memory::Span;
use rustix::io::Errno;
use rustix::net::SendFlags;

use crate::process::{AtExit, Fd, lock};
use crate::record::{HEADER_END, LINE, Prefix};
use crate::{Header, sys};

const PADDING: [u8; LINE] = [0; LINE];

pub(crate) struct Wire {
    pub socket: Fd,
    outbox: Mutex<Outbox>,
    /// How far into the stream the bytes go that must arrive even if the endpoint closes.
    pub owed: AtomicU64,
    /// How long closing waits for them while none moves.
    pub patience: Duration,
}

#[derive(Default)]
pub(super) struct Outbox {
    bytes: Vec<u8>,
    /// How many of `bytes` have been written, or only align the rest.
    head: usize,
    /// The bytes of the stream that the kernel has taken.
    pub written: u64,
    /// The kernel took less than it was last offered.
    pub blocked: bool,
    /// Why writing failed for good. Later bytes are dropped; the read side ends the link.
    pub error: Option<Errno>,
    /// The flusher has this wire on its list.
    pub listed: bool,
    /// How often the endpoint has left bytes to the flusher.
    pub deferrals: u64,
}

impl Outbox {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.head
    }

    /// The length of the stream so far.
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.written + self.len() as u64
    }

    pub(super) fn append_raw(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    #[inline]
    pub(super) fn append(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) {
        self.make_room(prefix.size());
        let start = self.bytes.len();
        self.append_head(prefix, header);
        payload.append_to(&mut self.bytes);
        self.bytes.resize(start + prefix.size(), 0);
    }

    #[inline]
    fn make_room(&mut self, len: usize) {
        if self.bytes.capacity() - self.bytes.len() < len {
            self.move_to(2 * (self.len() + len));
        }
    }

    /// Moves to a new buffer, where the next record starts a cache line. The kernel's copy is several
    /// times slower from any other place.
    #[cold]
    fn move_to(&mut self, room: usize) {
        let mut bytes = Vec::<u8>::with_capacity(room + LINE);
        let head = (bytes.as_ptr().addr() + self.len()).wrapping_neg() % LINE;
        bytes.resize(head, 0);
        bytes.extend_from_slice(&self.bytes[self.head..]);
        (self.bytes, self.head) = (bytes, head);
    }

    #[inline]
    fn append_head(&mut self, prefix: Prefix, &[a, b, c, d]: &Header) {
        self.bytes.extend_from_slice([prefix.encode(), a, b, c, d].map(u64::to_le_bytes).as_flattened());
        self.bytes.resize(self.bytes.len() + prefix.payload_offset() - HEADER_END, 0);
    }

    /// Writes what the kernel will take, and returns whether that was all.
    pub(super) fn flush(&mut self, socket: &Fd) -> bool {
        if self.len() > 0 {
            let taken = self
                .taken(rustix::net::send(socket, &self.bytes[self.head..], SendFlags::NOSIGNAL), self.len());
            self.consume(taken);
        }
        self.len() == 0
    }

    /// Writes a chunk from the caller's memory in the same call as what is waiting. If the kernel
    /// stops part-way through it, the rest is copied, so that the caller's memory is free on return.
    /// Returns `false` if the kernel did not get as far as the chunk.
    pub(super) fn write_through(&mut self, socket: &Fd, prefix: Prefix, bytes: Span<'_>) -> bool {
        let waiting = self.len();
        self.make_room(prefix.payload_offset());
        self.append_head(prefix, &[0; 4]);
        let (head, padding) = (self.len(), &PADDING[..prefix.size() - prefix.payload_offset() - prefix.len]);
        let sent = sys::send_around(socket.as_fd(), &self.bytes[self.head..], bytes, padding);
        let taken = self.taken(sent, waiting + prefix.size());
        if taken <= waiting {
            self.bytes.truncate(self.head + waiting);
            self.consume(taken);
            return false;
        }
        self.consume(taken.min(head));
        let (rest, padding) =
            (bytes.skip(taken.saturating_sub(head)), &padding[taken.saturating_sub(head + bytes.len())..]);
        self.make_room(rest.len() + padding.len());
        rest.append_to(&mut self.bytes);
        self.bytes.extend_from_slice(padding);
        true
    }

    /// How many of the bytes offered are dealt with. After an error, all are.
    fn taken(&mut self, sent: rustix::io::Result<usize>, offered: usize) -> usize {
        let taken = match sent {
            Ok(taken) => taken,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(error) => {
                self.error.get_or_insert(error);
                self.blocked = false;
                return offered;
            }
        };
        self.written += taken as u64;
        self.blocked = taken < offered;
        taken
    }

    fn consume(&mut self, count: usize) {
        self.head += count;
        if self.len() == 0 {
            self.head = self.bytes.as_ptr().align_offset(LINE);
            self.bytes.resize(self.head, 0);
        } else if self.head >= self.len() {
            self.bytes.drain(..self.head / LINE * LINE);
            self.head %= LINE;
        }
    }

    /// Gives the buffer back, so that a quiet peer costs little.
    pub(super) fn trim(&mut self) {
        if self.len() == 0 {
            (self.bytes, self.head) = (Vec::new(), 0);
        }
    }
}

impl Wire {
    pub(super) fn new(socket: Fd, patience: Duration) -> Self {
        Wire { socket, outbox: Mutex::default(), owed: AtomicU64::new(0), patience }
    }

    #[inline]
    pub(super) fn outbox(&self) -> MutexGuard<'_, Outbox> {
        lock(&self.outbox)
    }

    /// Flushes, and returns how many owed bytes the peer's kernel has still to take. Closing a socket
    /// before that lets one byte from the peer reset the link and drop them.
    pub(super) fn debt(&self) -> u64 {
        const CLOSED: u8 = 7;
        let mut outbox = self.outbox();
        outbox.flush(&self.socket);
        let alive = outbox.error.is_none()
            && sys::tcp_info(self.socket.as_fd()).is_ok_and(|info| info.tcpi_state != CLOSED);
        let in_flight = sys::unacknowledged(self.socket.as_fd()).unwrap_or(0) as u64;
        if alive {
            self.owed.load(Relaxed).saturating_sub(outbox.written.saturating_sub(in_flight))
        } else {
            0
        }
    }
}

impl AtExit for Wire {
    fn at_exit(&self) {
        let (mut least, mut since) = (u64::MAX, Instant::now());
        while let debt @ 1.. = self.debt() {
            if debt < least {
                (least, since) = (debt, Instant::now());
            } else if since.elapsed() > self.patience {
                return log::error!(
                    "exiting with {debt} bytes that a peer has not taken in {:?}",
                    self.patience
                );
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
