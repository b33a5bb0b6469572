//! A socket and the bytes waiting to enter it, shared with the flusher and the exit handler.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ripstop_engine::Unreadable;
use ripstop_memory::Span;
use ripstop_os::process::{ExitGuard, ExitMutex, Fd};
use ripstop_os::sys;
use rustix::io::Errno;
use rustix::net::{SendFlags, Shutdown, sockopt};

use super::envelope::Sealer;
use crate::Header;
use crate::record::{HEADER_END, LINE, Prefix};

pub(super) const PADDING: [u8; LINE] = [0; LINE];

pub(crate) struct Wire {
    pub socket: Fd,
    pub(super) outbox: ExitMutex<Outbox>,
    /// How far into the stream the bytes go that must arrive even if the endpoint closes.
    pub owed: AtomicU64,
    /// How long closing waits for them while none moves.
    pub patience: Duration,
    /// The exit handler drops what arrives, so whatever another thread reads is no part of a stream.
    pub discarding: AtomicBool,
    /// The flusher has it on its list. That changes only under the outbox's lock.
    pub listed: AtomicBool,
    /// The endpoint has left bytes to the flusher since that last looked.
    pub deferred: AtomicBool,
}

/// What became of a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Through {
    Taken,
    NoRoom,
    /// Its memory cannot be read. The peer gets nothing, or else some of it and zeros for all but its last byte.
    Unreadable {
        filler: usize,
    },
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
    /// The kernel holds back a last short packet, to fill it with the next write.
    corked: bool,
    /// The stream ends with what it holds now.
    pub is_last: bool,
    /// Why writing failed for good. Nothing more is taken, and the read side ends the link.
    pub error: Option<Errno>,
    /// If the path is encrypted.
    pub sealer: Option<Sealer>,
}

impl Outbox {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.bytes.len() - self.head
    }

    /// Whether anything waits for a flush, here or in the kernel.
    #[inline]
    pub(super) fn is_pending(&self) -> bool {
        self.len() > 0 || self.corked
    }

    /// The length of the stream so far.
    #[inline]
    pub(super) fn end(&self) -> u64 {
        self.written + self.len() as u64
    }

    /// Returns `false` if there is no memory for them.
    pub(super) fn append_raw(&mut self, head: &[u8], payload: Span<'_>) -> bool {
        let room = self.make_room(head.len() + payload.len());
        if room {
            self.bytes.extend_from_slice(head);
            payload.append_to(&mut self.bytes);
        }
        room
    }

    /// Returns `false` if there is no memory for the record, or writing has failed.
    #[inline(always)]
    pub(super) fn append(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) -> bool {
        if !self.make_room(prefix.size() + 2 * LINE) {
            return false;
        }
        if let Some(sealer) = &mut self.sealer {
            std::hint::cold_path();
            sealer.enclose(&mut self.bytes, prefix.size());
        }
        let start = self.bytes.len();
        self.append_head(prefix, header);
        payload.append_to(&mut self.bytes);
        self.bytes.extend_from_slice(&PADDING);
        self.bytes.truncate(start + prefix.size());
        true
    }

    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        self.error.is_none()
            && (self.bytes.capacity() - self.bytes.len() >= len
                || self.move_to(2 * (self.len() + len))
                || self.move_to(self.len() + len))
    }

    /// Moves to a new buffer, where the next record starts a cache line. The kernel's copy is several
    /// times slower from any other place.
    #[cold]
    fn move_to(&mut self, room: usize) -> bool {
        let mut bytes = Vec::<u8>::new();
        if bytes.try_reserve_exact(room + LINE).is_err() {
            return false;
        }
        let head = (bytes.as_ptr().addr() + self.len()).wrapping_neg() % LINE;
        bytes.resize(head, 0);
        bytes.extend_from_slice(&self.bytes[self.head..]);
        (self.bytes, self.head) = (bytes, head);
        true
    }

    /// It needs room for two lines. Here and after a payload, padding of a fixed length needs no call to `memset`.
    #[inline(always)]
    fn append_head(&mut self, prefix: Prefix, header: &Header) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&prefix.head(header));
        if prefix.payload_offset() > HEADER_END {
            self.bytes.extend_from_slice(&[0; 2 * LINE - HEADER_END]);
            self.bytes.truncate(start + prefix.payload_offset());
        }
    }

    /// Writes what the kernel will take, of which it may hold back the end if it is corked.
    #[inline]
    pub(super) fn write(&mut self, socket: &Fd) {
        if self.len() > 0 {
            if let Some(sealer) = &mut self.sealer {
                sealer.seal(&mut self.bytes);
            }
            let sent = rustix::net::send(socket, &self.bytes[self.head..], SendFlags::NOSIGNAL);
            if let Some(taken) = self.taken(socket, sent, self.len()) {
                self.consume(taken);
            }
        }
    }

    /// Writes what the kernel will take, and returns whether nothing is left.
    pub(super) fn flush(&mut self, socket: &Fd) -> bool {
        self.write(socket);
        self.uncork(socket);
        if self.is_last && self.len() == 0 {
            // It fails only if the connection has ended anyway.
            let _ = rustix::net::shutdown(socket, Shutdown::Write);
        }
        self.len() == 0
    }

    /// Has the kernel send only full packets until the next flush. `MSG_MORE` would not do, since every
    /// acknowledgement that arrives sends what it has held back.
    pub(super) fn cork(&mut self, socket: &Fd) {
        self.corked = self.corked || sockopt::set_tcp_cork(socket, true).is_ok();
    }

    #[inline]
    fn uncork(&mut self, socket: &Fd) {
        if std::mem::take(&mut self.corked) {
            // It could be set, so it can be cleared.
            let _ = sockopt::set_tcp_cork(socket, false);
        }
    }

    /// Writes a chunk from the caller's memory in the same call as what is waiting. If the kernel
    /// stops part-way through it, the rest is copied, so that the caller's memory is free on return.
    ///
    /// A record that has begun must be finished, even if its memory proves unreadable. So the last byte is a
    /// record of its own, which is then left out, and the peer cannot take the chunk for whole.
    pub(super) fn write_through(&mut self, socket: &Fd, prefix: Prefix, bytes: Span<'_>) -> Through {
        let prefix = Prefix { len: bytes.len() - 1, ..prefix };
        let (most, last) = (bytes.take(prefix.len), bytes.skip(prefix.len));
        // Anywhere else it is readable if the byte before it is.
        if last.as_ptr().addr().is_multiple_of(sys::PAGE_MIN) && !sys::is_readable(last) {
            return Through::Unreadable { filler: 0 };
        }
        let waiting = self.len();
        if !self.make_room(2 * LINE) {
            return Through::NoRoom;
        }
        self.append_head(prefix, &[0; 4]);
        let head = self.len();
        // That byte ends its line, so that no padding need follow it.
        let (mut lines, lead) = ([0; 3 * LINE - 1], LINE as u8 - 1);
        lines[LINE..][..HEADER_END].copy_from_slice(&Prefix { len: 1, lead, ..prefix }.head(&[0; 4]));
        let between = &lines[LINE - (prefix.size() - prefix.payload_offset() - prefix.len)..];
        let parts = [self.bytes[self.head..].into(), most, between.into(), last];
        let offered = parts.iter().map(|part| part.len()).sum();
        let sent = sys::send_parts(socket.as_fd(), parts);
        if sent == Err(Errno::FAULT) {
            self.bytes.truncate(self.head + waiting);
            return Through::Unreadable { filler: 0 };
        }
        let Some(taken) = self.taken(socket, sent, offered) else { return Through::NoRoom };
        if taken <= waiting {
            self.bytes.truncate(self.head + waiting);
            self.consume(taken);
            return Through::NoRoom;
        }
        self.consume(taken.min(head));
        if taken == offered {
            return Through::Taken;
        }

        let mut skipped = taken.saturating_sub(head);
        let rest = offered - head - skipped;
        if !self.make_room(rest) {
            self.fail(socket, Errno::NOMEM);
            return Through::NoRoom;
        }
        if skipped < most.len() && !sys::is_readable(most.skip(skipped)) {
            self.bytes.resize(self.bytes.len() + rest - 2 * LINE, 0);
            return Through::Unreadable { filler: most.len() };
        }
        for part in [most, between.into(), last] {
            part.skip(skipped).append_to(&mut self.bytes);
            skipped = skipped.saturating_sub(part.len());
        }
        Through::Taken
    }

    /// Writes bytes from the caller's memory in the same call as what is waiting. Returns how many the kernel took.
    pub(super) fn write_raw_through(&mut self, socket: &Fd, bytes: Span<'_>) -> Result<usize, Unreadable> {
        if self.blocked || self.error.is_some() {
            return Ok(0);
        }
        let waiting = self.len();
        let sent = sys::send_parts(socket.as_fd(), [self.bytes[self.head..].into(), bytes]);
        if sent == Err(Errno::FAULT) {
            return Err(Unreadable { filler: 0 });
        }
        let Some(taken) = self.taken(socket, sent, waiting + bytes.len()) else { return Ok(0) };
        if waiting > 0 {
            self.consume(taken.min(waiting));
        }
        Ok(taken.saturating_sub(waiting))
    }

    /// How many of the bytes offered the kernel has, unless writing has failed for good.
    pub(super) fn taken(
        &mut self,
        socket: &Fd,
        sent: rustix::io::Result<usize>,
        offered: usize,
    ) -> Option<usize> {
        let taken = match sent {
            Ok(taken) => taken,
            Err(Errno::AGAIN | Errno::INTR | Errno::NOBUFS | Errno::NOMEM) => 0,
            Err(error) => {
                self.fail(socket, error);
                return None;
            }
        };
        self.written += taken as u64;
        self.blocked = taken < offered;
        // A full socket gets no flush until it has room.
        if self.blocked {
            self.uncork(socket);
        }
        Some(taken)
    }

    /// Ends the stream here. Both ends read what has already been written, and then find the link lost.
    #[cold]
    pub(super) fn fail(&mut self, socket: &Fd, error: Errno) {
        self.error.get_or_insert(error);
        (self.head, self.blocked) = (self.bytes.len(), false);
        let _ = rustix::net::shutdown(socket, Shutdown::Both);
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
        let (outbox, owed, discarding, listed, deferred) = Default::default();
        Wire { socket, outbox, owed, patience, discarding, listed, deferred }
    }

    #[inline]
    pub(super) fn is_listed(&self) -> bool {
        self.listed.load(Relaxed)
    }

    #[inline]
    pub(super) fn outbox(&self) -> ExitGuard<'_, Outbox> {
        self.outbox.lock()
    }

    /// The bytes of the stream that the peer's kernel has taken.
    pub(super) fn acknowledged(&self, outbox: &Outbox) -> u64 {
        outbox.written.saturating_sub(sys::unacknowledged(self.socket.as_fd()).unwrap_or(0) as u64)
    }

    /// Flushes, and returns how many owed bytes the peer's kernel has still to take. Closing a socket
    /// before that lets one byte from the peer reset it and drop them.
    pub(super) fn debt(&self, outbox: &mut Outbox) -> u64 {
        outbox.flush(&self.socket);
        self.owed.load(Relaxed).saturating_sub(self.acknowledged(outbox))
    }

    pub(super) fn is_alive(&self, outbox: &Outbox) -> bool {
        const CLOSED: u8 = 7;
        outbox.error.is_none()
            && sys::tcp_info(self.socket.as_fd()).is_ok_and(|info| info.tcpi_state != CLOSED)
    }
}
