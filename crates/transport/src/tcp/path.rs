//! A path over one socket, and the policy for when its outbox is written.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ripstop_engine::Unreadable;
use ripstop_engine::limits::LONG_FRAME_MAX;
use ripstop_link::Health;
use ripstop_link::handshake::Ciphers;
use ripstop_memory::Span;
use ripstop_os::poller::has_hung_up;
use ripstop_os::process::{self, Fd};
use ripstop_os::sys;
use rustix::io::Errno;

use super::bursts::Bursts;
use super::envelope::{self, Opener, Sealer};
use super::flusher::Flusher;
use super::inbound::{Inbound, Staging};
use super::piggyback::Piggyback;
use super::socket::{self, Patience};
use super::wire::{Outbox, Through, Wire};
use crate::packet::ControlSocket;
use crate::record::{Kind, LINE, Prefix, SHORT_PAYLOAD_MAX};
use crate::{Closed, Header, Receiver};

/// An outbox this full is written before it takes more.
pub(super) const OUTBOX_MAX: usize = 124 << 10;
/// Up to this length, copying a chunk to share a system call is cheaper than a call of its own.
pub(super) const COPIED_CHUNK_MAX: usize = 12 << 10;
/// The most that other frames wait behind, and that the outbox may have to keep of a chunk. Half of it would
/// cost a stream a tenth of its rate.
pub(super) const CHUNK_MAX: usize = 1 << 20;
/// What an encrypted path takes of a transfer at a time, and so writes with one call.
const ENVELOPED_MAX: usize = 4 * envelope::CHUNK_MAX;
/// No peer can close and be replaced in less time than this.
const RESTART_MIN: Duration = Duration::from_micros(50);
/// Reading the clock for every read would slow a round trip by a hundredth.
const READS_PER_CLOCK: u8 = 8;
/// Just under a whole packet of loopback. Acknowledging those too as they arrive would take the sender's time.
const UNWATCHED_LOW_WATER: i32 = 63 << 10;

/// One end of a path.
pub struct Path {
    pub(super) wire: Arc<Wire>,
    inbound: Inbound,
    /// If it is encrypted.
    opener: Option<Box<Opener>>,
    /// How reading ended.
    closed: Option<Closed>,
    said_goodbye: bool,
    is_unwatched: bool,
    /// The time of the last post, or of a read that found the peer still there.
    checked: Instant,
    reads: u8,
    /// The length of the stream so far, kept here so that [`Path::owe`] needs no lock.
    pub(super) end: u64,
    bursts: Bursts,
    /// A chunk has been pushed since the last flush.
    pub(super) pushed: bool,
    piggyback: Piggyback,
    pub(super) flusher: Option<Arc<Flusher>>,
}

impl Path {
    fn new(socket: Fd, peer: SocketAddr, patience: Patience) -> Self {
        socket::tune(&socket, peer, patience);
        let wire = Arc::new(Wire::new(socket, patience.timeout));
        process::at_exit(Arc::downgrade(&wire) as _);
        Path {
            wire,
            inbound: Inbound::default(),
            opener: None,
            closed: None,
            said_goodbye: false,
            is_unwatched: false,
            checked: Instant::now(),
            reads: 0,
            end: 0,
            bursts: Bursts::default(),
            pushed: false,
            piggyback: Piggyback::default(),
            flusher: None,
        }
    }

    /// Starts to connect, from `source` if there is one. The path takes greetings and frames at once.
    pub fn dial(address: SocketAddr, source: Option<SocketAddr>, patience: Patience) -> io::Result<Self> {
        Ok(Path::new(socket::connect(address, source)?, address, patience))
    }

    /// Takes over a socket whose handshake is done.
    pub fn accept(socket: Fd, peer: SocketAddr, patience: Patience) -> Self {
        Path::new(socket, peer, patience)
    }

    /// Queues a greeting. Like frames, it needs a flush.
    pub fn greet(&mut self, greeting: &[u8]) {
        let mut outbox = self.wire.outbox();
        if !outbox.append_raw(greeting, Span::EMPTY) {
            outbox.fail(&self.wire.socket, Errno::NOMEM);
        }
        self.end = outbox.end();
    }

    /// Enciphers all records, which must be yet to come. It can then be neither a [`Relay`] nor a plain stream.
    pub fn encrypt(&mut self, Ciphers { outbound, inbound }: Ciphers) {
        (self.wire.outbox().sealer, self.opener) =
            (Some(Sealer::new(outbound)), Some(Box::new(Opener::new(inbound))));
    }

    /// Queues a frame, if there is room. [`Path::posted`] or [`Path::flush`] must follow.
    #[inline]
    pub fn send(&mut self, header: &Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= LONG_FRAME_MAX);
        match payload.len() {
            ..=SHORT_PAYLOAD_MAX => self.send_short(header, payload),
            _ => self.append(Prefix::new(Kind::Frame, payload.len()), header, payload),
        }
    }

    /// A copy of [`Path::append`] is compiled for frames of one line, free of the others' arithmetic.
    fn send_short(&mut self, header: &Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= SHORT_PAYLOAD_MAX);
        self.append(Prefix::new(Kind::Frame, payload.len()), header, payload)
    }

    #[inline(always)]
    fn append(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) -> bool {
        let mut outbox = self.wire.outbox();
        if outbox.len() >= OUTBOX_MAX && (outbox.blocked || !outbox.flush(&self.wire.socket)) {
            return false;
        }
        let taken = outbox.append(prefix, header, payload);
        self.end = outbox.end();
        taken
    }

    /// Takes the start of `bytes` as a chunk, and returns how much. A flush must follow, as for frames.
    pub fn push(&mut self, lane: u8, bytes: Span<'_>) -> Result<usize, Unreadable> {
        if self.opener.is_some() {
            return Ok(self.push_enveloped(lane, bytes));
        }
        let bytes = bytes.take(CHUNK_MAX);
        // The kernel's copies are twice as fast when the stream and the memory are aligned alike.
        let lead = (bytes.as_ptr().addr() % LINE) as u8;
        let prefix = Prefix { lane, lead, ..Prefix::new(Kind::Chunk, bytes.len()) };
        let first = !std::mem::replace(&mut self.pushed, true);
        let taken = if bytes.len() <= COPIED_CHUNK_MAX {
            self.append(prefix, &[0; 4], bytes)
        } else {
            let (socket, mut outbox) = (&self.wire.socket, self.wire.outbox());
            if outbox.blocked {
                return Ok(0);
            }
            // In a stream, the end of one chunk shares a packet with the start of the next.
            if !first {
                outbox.cork(socket);
            }
            let outcome = outbox.write_through(socket, prefix, bytes);
            self.end = outbox.end();
            if let Through::Unreadable { filler } = outcome {
                return Err(Unreadable { filler });
            }
            outcome == Through::Taken
        };
        Ok(if taken { bytes.len() } else { 0 })
    }

    /// Every byte is copied, to be enciphered in the outbox while it is still in the cache.
    fn push_enveloped(&mut self, lane: u8, bytes: Span<'_>) -> usize {
        let (socket, mut outbox) = (&self.wire.socket, self.wire.outbox());
        let (bytes, mut taken) = (bytes.take(ENVELOPED_MAX), 0);
        self.pushed = true;
        if outbox.len() >= OUTBOX_MAX && !outbox.blocked {
            outbox.cork(socket);
            outbox.write(socket);
        }
        let has_room = outbox.len() < OUTBOX_MAX;
        while has_room && taken < bytes.len() {
            let part = bytes.skip(taken).take(envelope::CHUNK_MAX);
            if !outbox.append(Prefix { lane, ..Prefix::new(Kind::Chunk, part.len()) }, &[0; 4], part) {
                break;
            }
            taken += part.len();
        }
        self.end = outbox.end();
        taken
    }

    /// All that the link has taken must arrive, even if the caller closes, exits or never calls again.
    #[inline]
    pub fn owe(&self) {
        self.wire.owed.store(self.end, Relaxed);
    }

    /// After a poll has written to it, in place of a flush. A short frame, and its link's
    /// acknowledgement, may wait for a reply. So a flush must follow as soon as the link no longer [`Path::awaits_reply`].
    pub fn answered(&mut self) {
        let mut outbox = self.wire.outbox();
        let records = outbox.len().saturating_sub(outbox.sealer.as_ref().map_or(0, Sealer::overhead));
        if (LINE..=2 * LINE).contains(&records) && !outbox.blocked && !self.pushed {
            self.bursts.polled();
            if self.piggyback.pays() || !outbox.flush(&self.wire.socket) {
                defer(&self.wire, &mut outbox, &mut self.flusher);
            }
            self.piggyback.start(Instant::now());
        }
    }

    /// Whether another frame may yet follow its last answer in time to share a packet.
    pub fn awaits_reply(&mut self) -> bool {
        self.piggyback.is_hoping(Instant::now)
    }

    /// After a post: writes now, or leaves it to the next flush or, failing that, to the flusher.
    #[inline(always)]
    pub fn posted(&mut self, more_follow: bool) {
        // Only a post counts as a reply: the answer to a further request would not have come while the last one waited.
        self.piggyback.replied(Instant::now);
        self.inbound.note_post();
        let is_prompt = !more_follow && self.bursts.post_is_prompt();
        // The post has had the lock, and the flusher flushes under it before it takes a wire off its list.
        if !is_prompt && self.wire.is_listed() {
            return self.wire.deferred.store(true, Relaxed);
        }
        self.write_or_defer(is_prompt);
    }

    fn write_or_defer(&mut self, is_prompt: bool) {
        let mut outbox = self.wire.outbox();
        if is_prompt && !outbox.blocked {
            outbox.flush(&self.wire.socket);
        }
        if outbox.is_pending() {
            defer(&self.wire, &mut outbox, &mut self.flusher);
        }
    }

    /// Writes what the kernel will take, ending any burst. Returns `false` if the socket is full: the
    /// link then makes no more attempts of its own until [`Path::resume`].
    pub fn flush(&mut self) -> bool {
        self.bursts.polled();
        self.pushed = false;
        let mut outbox = self.wire.outbox();
        if !outbox.blocked {
            outbox.flush(&self.wire.socket);
        }
        if outbox.blocked && self.wire.owed.load(Relaxed) > outbox.written {
            defer(&self.wire, &mut outbox, &mut self.flusher);
        }
        !outbox.blocked
    }

    /// For when a full socket may have room again. Flushes.
    pub fn resume(&mut self) -> bool {
        self.wire.outbox().blocked = false;
        self.flush()
    }

    /// Delivers what has arrived, and returns whether anything had.
    #[inline(always)]
    pub fn poll(&mut self, staging: &mut Staging, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        self.closed.map_or(Ok(()), Err)?;
        self.reads = self.reads.wrapping_add(1);
        let now = self.reads.is_multiple_of(READS_PER_CLOCK).then(Instant::now);
        let outcome = match &mut self.opener {
            None => self.inbound.poll(&self.wire, staging, receiver),
            Some(opener) => opener.poll(&self.wire, &mut self.inbound, receiver),
        };
        match outcome {
            Ok(true) => {}
            Ok(false) => self.checked = now.unwrap_or(self.checked),
            Err(closed) => self.closed = Some(closed),
        }
        outcome
    }

    /// While no poller watches the socket, its low-water mark is free for another use. Below the mark, the kernel
    /// acknowledges the end of a long message as it arrives, and not in the read that our program is waiting for.
    pub fn set_unwatched(&mut self, is_unwatched: bool) -> io::Result<()> {
        if self.is_unwatched != is_unwatched {
            sys::set_low_water(self.as_fd(), if is_unwatched { UNWATCHED_LOW_WATER } else { 1 })?;
            self.is_unwatched = is_unwatched;
        }
        Ok(())
    }

    /// Whether the next post will wait with others for one system call.
    #[inline]
    fn is_in_burst(&self) -> bool {
        self.bursts.is_coalescing() && self.wire.is_listed()
    }

    /// Before a post: whether the peer has hung up, which writing would not show. Posts that follow closely
    /// on another or on an empty read, or that share a system call, do not ask again.
    #[inline]
    pub fn has_ended(&mut self) -> bool {
        if self.is_in_burst() {
            return false;
        }
        let now = Instant::now();
        let has_ended = now > self.checked + RESTART_MIN && has_hung_up(&self.wire.socket);
        if !has_ended {
            self.checked = now;
        }
        has_ended
    }

    /// Whether the kernel has taken any byte, which it does only once the connection is made.
    pub fn has_connected(&self) -> bool {
        self.wire.outbox().written > 0
    }

    /// Resets the connection now, although another thread may have the socket. Returns whether anything had left.
    pub fn abort(self) -> bool {
        let mut outbox = self.wire.outbox();
        let _ = rustix::net::connect_unspec(&self.wire.socket);
        outbox.fail(&self.wire.socket, Errno::CONNABORTED);
        outbox.written > 0
    }

    /// Why writing failed. A write takes the socket's error with it, so a read may not see it.
    pub fn write_error(&self) -> Option<io::Error> {
        self.wire.outbox().error.map(Into::into)
    }

    /// After a refused dial: whether that came by ICMP, as a firewall's does. A host refuses with a reset.
    pub fn was_rejected(&self) -> bool {
        rustix::net::recv(&self.wire.socket, &mut [0; 1], rustix::net::RecvFlags::ERRQUEUE).is_ok()
    }

    /// Tells a silent host from a slow peer: a stopped process's kernel still answers window probes.
    pub fn health(&mut self) -> Health {
        // We may have been away while the connection was made.
        if !self.has_connected() && !self.resume() {
            return Health::Connecting;
        }
        let mut outbox = self.wire.outbox();
        if self.wire.acknowledged(&outbox) == outbox.end() {
            outbox.trim();
            self.inbound.trim();
            self.opener.iter_mut().for_each(|opener| opener.trim());
            return Health::Idle;
        }
        match sys::tcp_info(self.as_fd()) {
            Ok(info) if info.tcpi_retransmits > 0 || info.tcpi_probes > 1 => Health::Silent(
                Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into()),
            ),
            _ => Health::Busy,
        }
    }

    /// The bytes that the peer's kernel has still to take.
    pub fn backlog(&self) -> u64 {
        let outbox = self.wire.outbox();
        outbox.end() - self.wire.acknowledged(&outbox)
    }

    /// Flushes, and returns how many owed bytes the peer's kernel has still to take.
    pub fn debt(&self) -> u64 {
        self.wire.debt(&mut self.wire.outbox())
    }

    /// Queues a goodbye that will be written however long that takes. The link ends when the peer hangs up.
    pub fn shut_down(&mut self) {
        self.say_goodbye();
        defer(&self.wire, &mut self.wire.outbox(), &mut self.flusher);
    }

    /// From now on only the result may write records.
    pub fn relay(&mut self) -> Relay {
        assert!(self.opener.is_none(), "an endpoint that encrypts has no packet path");
        self.flusher = self.flusher.take().or_else(|| Flusher::get().ok());
        Relay { wire: self.wire.clone(), flusher: self.flusher.clone() }
    }

    /// Makes the coming hang-up a goodbye, if the socket has room to say so.
    pub fn say_goodbye(&mut self) {
        if std::mem::replace(&mut self.said_goodbye, true) {
            return;
        }
        let mut outbox = self.wire.outbox();
        if !outbox.append(Prefix::new(Kind::Goodbye, 0), &[0; 4], Span::EMPTY)
            && outbox.flush(&self.wire.socket)
        {
            // With no memory to say so, hanging up must do.
            outbox.fail(&self.wire.socket, Errno::NOMEM);
        }
        outbox.flush(&self.wire.socket);
    }
}

/// A path as the control socket of a packet path.
pub struct Relay {
    wire: Arc<Wire>,
    flusher: Option<Arc<Flusher>>,
}

impl ControlSocket for Relay {
    fn send(&self, lane: u8, bytes: Span<'_>, owed: bool) {
        let mut outbox = self.wire.outbox();
        if !outbox.append(Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) }, &[0; 4], bytes) {
            outbox.fail(&self.wire.socket, Errno::NOMEM);
        }
        if owed {
            // What a failed socket has refused stays a debt, so that closing waits for the link to send it again.
            self.wire.owed.store(outbox.end() + u64::from(outbox.error.is_some()), Relaxed);
        }
        if !outbox.flush(&self.wire.socket) {
            defer(&self.wire, &mut outbox, &mut self.flusher.clone());
        }
    }

    fn backlog(&self) -> usize {
        self.wire.outbox().len()
    }

    fn send_at_exit(&self, lane: u8, bytes: Span<'_>) {
        self.wire.write_at_exit(Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) }, bytes);
    }

    fn has_hung_up(&self) -> bool {
        has_hung_up(&self.wire.socket)
    }
}

/// Leaves an outbox to the flusher. With no thread to be had, it is written now.
#[inline]
pub(super) fn defer(wire: &Arc<Wire>, outbox: &mut Outbox, flusher: &mut Option<Arc<Flusher>>) {
    wire.deferred.store(true, Relaxed);
    if wire.is_listed() {
        return;
    }
    *flusher = flusher.take().or_else(|| Flusher::get().ok());
    match flusher {
        Some(flusher) => {
            wire.listed.store(true, Relaxed);
            flusher.enlist(wire);
        }
        None => drop(outbox.flush(&wire.socket)),
    }
}

impl AsFd for Path {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.socket.as_fd()
    }
}

impl Drop for Path {
    fn drop(&mut self) {
        // The flusher may hold the socket open for a moment yet; the peer must not wait for that.
        if let Some(flusher) = &self.flusher {
            let _ = rustix::net::shutdown(&self.wire.socket, rustix::net::Shutdown::Write);
            flusher.nudge();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use rustix::net::sockopt;

    use super::*;

    fn connected() -> (Path, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let patience = Patience { timeout: Duration::from_secs(60), idle: Duration::from_secs(60) };
        let path = Path::dial(listener.local_addr().unwrap(), None, patience).unwrap();
        sockopt::set_socket_send_buffer_size(&path, 200 << 10).unwrap();
        (path, listener.accept().unwrap().0)
    }

    fn push_and_see_cork(path: &mut Path) -> bool {
        assert!(path.push(0, vec![0; COPIED_CHUNK_MAX + 1].as_slice().into()).is_ok());
        sockopt::tcp_cork(path).unwrap()
    }

    #[test]
    fn chunks_share_packets_from_the_second_until_a_flush_or_a_full_socket() {
        let (mut path, _peer) = connected();
        assert!(!push_and_see_cork(&mut path) && push_and_see_cork(&mut path));
        assert!(path.flush() && !push_and_see_cork(&mut path));
        while !path.wire.outbox().blocked {
            assert_eq!(push_and_see_cork(&mut path), !path.wire.outbox().blocked);
        }
    }

    #[test]
    fn the_end_of_a_chunk_leaves_although_the_program_never_polls() {
        let (mut path, _peer) = connected();
        assert!(!push_and_see_cork(&mut path) && push_and_see_cork(&mut path));
        path.posted(true);
        let start = Instant::now();
        while sockopt::tcp_cork(&path).unwrap() {
            assert!(start.elapsed() < Duration::from_secs(30), "the flusher never came");
            std::thread::yield_now();
        }
    }

    #[test]
    fn what_is_relayed_to_a_failed_socket_is_still_owed() {
        let (mut path, _peer) = connected();
        path.wire.outbox().fail(&path.wire.socket, Errno::CONNRESET);
        path.relay().send(0, [1; 100].as_slice().into(), true);
        assert!(path.debt() > 0);
    }

    #[test]
    fn answers_that_follow_each_other_closely_do_not_wait_for_a_reply() {
        let (mut path, _peer) = connected();
        for _ in 0..500 {
            assert!(path.send(&[0; 4], Span::EMPTY));
            path.answered();
            assert!(!path.piggyback.pays());
        }
    }
}
