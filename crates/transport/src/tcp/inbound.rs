//! Turning a TCP stream back into frames and chunks.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Acquire;

use ripstop_memory::Span;
use ripstop_os::sys;
use rustix::io::Errno;
use rustix::net::sockopt;

use super::wire::Wire;
use crate::record::{HEADER_END, Kind, LINE, Prefix, head_words};
use crate::{Closed, Header, Receiver, deliver_chunk};

const STAGING_LEN: usize = 64 << 10;
/// The first read may meet a long chunk, whose bytes are then copied twice.
const FIRST_READ_MAX: usize = 36 << 10;
/// Beyond this length that is dearer than a second call, so after such a chunk the first read is short.
const LONG_CHUNK: usize = 20 << 10;
/// The same, for one that follows a post of ours. Its read is unlikely to meet a further chunk.
const LONG_REPLY: usize = 33 << 10;
/// The most looks for the end of a chunk. Together they take about as long as one packet on loopback.
const TAIL_LOOKS_MAX: usize = 24;
/// With this much of a chunk to come, it is read straight into its place.
const DIRECT_MIN: usize = 2048;
/// How far a direct read goes past its chunk: enough for its last byte, and the records that open the next.
const LOOKAHEAD: usize = 8 * LINE;
/// With fewer bytes than this left, frames are delivered one by one.
const RUN_MIN: usize = 4 * LINE;
/// Reads per poll, so that one busy link cannot starve the others.
pub(super) const READS_MAX: usize = 16;
/// A poll also ends once it has read this much, since its caller holds the endpoint meanwhile.
const BYTES_MAX: usize = 4 << 20;

/// Where bytes land before it is known what they are. One serves all of an endpoint's links.
#[derive(Default)]
pub struct Staging(Vec<u8>);

impl Staging {
    /// Aligned like the records in the stream, which is what makes the kernel's copy fast.
    fn bytes(&mut self) -> Option<&mut [u8]> {
        if self.0.is_empty() {
            self.0.try_reserve_exact(STAGING_LEN + LINE).ok()?;
            self.0.resize(STAGING_LEN + LINE, 0);
        }
        let start = self.0.as_ptr().align_offset(LINE);
        Some(&mut self.0[start..start + STAGING_LEN])
    }
}

/// Where in a record the stream stopped.
#[derive(Default)]
pub(super) struct Inbound {
    /// The start of a frame, or of a chunk's first line.
    partial: Vec<u8>,
    /// Of a chunk: the padding before its bytes, the bytes, and the padding after, still to come.
    lead: usize,
    left: usize,
    trail: usize,
    lane: u8,
    /// There has been a long chunk since a first read was last filled.
    follows_long: bool,
    /// How many long chunks have begun since our own last post.
    unanswered: u8,
}

/// The frames of one line each that start these bytes.
struct ShortFrames<'a>(&'a [u8]);

impl<'a> Iterator for ShortFrames<'a> {
    type Item = (Header, Span<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (line, rest) = self.0.split_first_chunk::<LINE>()?;
        let [word, header @ ..] = head_words(*line.first_chunk()?);
        let len = Prefix::short_frame_len(word, 0)?;
        self.0 = rest;
        Some((header, Span::from(&line[HEADER_END..][..len])))
    }
}

#[inline(always)]
pub(super) fn received(wire: &Wire, result: rustix::io::Result<usize>) -> Result<usize, Closed> {
    match result {
        _ if wire.discarding.load(Acquire) => Ok(0),
        Ok(len @ 1..) => Ok(len),
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        // A write takes the socket's error with it, and leaves only the end of the stream.
        _ => Err(match result.err().or_else(|| wire.outbox().error) {
            Some(Errno::CONNRESET) => Closed::Reset,
            Some(Errno::CONNABORTED) => Closed::Failed,
            Some(Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH | Errno::HOSTDOWN) => {
                Closed::TimedOut
            }
            _ => Closed::Lost,
        }),
    }
}

/// Waits a moment for the short packet that ends a chunk. If that found the socket locked by a read, the kernel would
/// leave its work to the reader, and that of its acknowledgement too.
fn await_tail(wire: &Wire) {
    (0..TAIL_LOOKS_MAX).all(|_| sys::received_memory(wire.socket.as_fd()).is_ok_and(|held| held == 0));
}

impl Inbound {
    #[inline(always)]
    pub(super) fn note_post(&mut self) {
        self.unanswered = 0;
    }

    /// Delivers what the socket has, and returns whether it had anything.
    pub(super) fn poll(
        &mut self,
        wire: &Wire,
        staging: &mut Staging,
        receiver: &mut impl Receiver,
    ) -> Result<bool, Closed> {
        // With no memory the bytes stay in the kernel, which holds the peer back.
        let Some(staging) = staging.bytes() else { return Ok(false) };
        let mut total = 0;
        for reads in 0..READS_MAX {
            let (got, asked) = if self.left >= DIRECT_MIN && self.lead == 0 {
                self.read_direct(wire, staging, receiver)?
            } else {
                let kept = self.partial.len();
                let (rest, is_first) = (self.lead + self.left + self.trail, reads == 0);
                let end = match reads {
                    _ if self.follows_long && rest > 0 => STAGING_LEN.min(rest + LOOKAHEAD),
                    0 if self.follows_long => kept + LOOKAHEAD,
                    0 => FIRST_READ_MAX,
                    _ => STAGING_LEN,
                };
                let room = &mut staging[kept..end];
                let got = received(
                    wire,
                    rustix::net::recv(&wire.socket, room, rustix::net::RecvFlags::empty())
                        .map(|(len, _)| len),
                )?;
                if got > 0 {
                    staging[..kept].copy_from_slice(&self.partial);
                    if is_first && rest == 0 && got == end - kept {
                        self.follows_long = false;
                    }
                    self.parse(&staging[..kept + got], receiver)?;
                }
                (got, end - kept)
            };
            total += got;
            if got > LONG_CHUNK && self.unanswered > 1 {
                // In a stream no reply carries the kernel's acknowledgement, which the sender needs to reuse its pages.
                let _ = sockopt::set_tcp_quickack(&wire.socket, true);
            }
            if got > LONG_CHUNK && got < asked && (1..DIRECT_MIN).contains(&self.left) {
                await_tail(wire);
            }
            // The rest of a chunk has often come while its start was being copied.
            let is_drained = got < asked && (got == 0 || self.left + self.trail == 0);
            if is_drained || total >= BYTES_MAX || (self.left > 0 && receiver.frees_a_send()) {
                return Ok(reads > 0 || got > 0);
            }
        }
        Ok(true)
    }

    /// Returns how many bytes came, and how many could have.
    fn read_direct(
        &mut self,
        wire: &Wire,
        staging: &mut [u8],
        receiver: &mut impl Receiver,
    ) -> Result<(usize, usize), Closed> {
        let (mut outcome, mut landed, mut asked, mut unwritable) = (Ok(0), 0, 0, false);
        receiver.chunk(self.lane, |place| {
            let place = place.take(self.left);
            let beyond = if place.len() == self.left { LOOKAHEAD } else { 0 };
            let result = sys::receive_into(wire.socket.as_fd(), place, &mut staging[..beyond]);
            (unwritable, outcome) = (result == Err(Errno::FAULT), received(wire, result));
            (landed, asked) = (outcome.unwrap_or(0).min(place.len()), place.len() + beyond);
            landed
        })?;
        if unwritable {
            // The kernel has kept the bytes, so the caller should read again.
            return receiver.unwritable(self.lane).map(|()| (0, 0));
        }
        let got = outcome?;
        self.left -= landed;
        self.parse(&staging[..got - landed], receiver)?;
        Ok((got, asked))
    }

    /// Delivers bytes that must be whole records.
    pub(super) fn parse_whole(&mut self, bytes: &[u8], receiver: &mut impl Receiver) -> Result<(), Closed> {
        self.parse(bytes, receiver)?;
        let is_whole = self.partial.len() + self.lead + self.left + self.trail == 0;
        if is_whole { Ok(()) } else { Err(Closed::Broken("a malformed record")) }
    }

    fn parse(&mut self, mut bytes: &[u8], receiver: &mut impl Receiver) -> Result<(), Closed> {
        self.partial.clear();
        loop {
            if self.lead + self.left + self.trail > 0 {
                let mut take = |count: &mut usize| {
                    let taken = bytes.split_off(..bytes.len().min(*count)).unwrap_or_default();
                    *count -= taken.len();
                    taken
                };
                let [_, body, _] = [take(&mut self.lead), take(&mut self.left), take(&mut self.trail)];
                deliver_chunk(receiver, self.lane, body.into())?;
            }
            let Some(&head) = bytes.first_chunk().filter(|_| bytes.len() >= LINE) else { break };
            let (prefix, header) = Prefix::from_head(head)?;
            match prefix.kind {
                Kind::Frame if bytes.len() >= RUN_MIN && ShortFrames(bytes).nth(1).is_some() => {
                    let mut run = ShortFrames(bytes);
                    receiver.frames(&mut run)?;
                    bytes = run.0;
                }
                Kind::Frame if !prefix.pooled => {
                    let Some(record) = bytes.split_off(..prefix.size()) else { break };
                    let payload = Span::from(&record[prefix.payload_offset()..][..prefix.len]);
                    receiver.frame(&header, payload)?;
                }
                Kind::Chunk if !prefix.pooled => {
                    (self.lane, self.lead, self.left) = (prefix.lane, prefix.lead.into(), prefix.len);
                    if prefix.len > LONG_CHUNK {
                        self.follows_long = self.unanswered > 0 || prefix.len > LONG_REPLY;
                        self.unanswered = self.unanswered.saturating_add(1);
                    }
                    self.trail = prefix.size() - prefix.payload_offset() - prefix.len;
                    bytes = &bytes[LINE..];
                }
                Kind::Goodbye => return Err(Closed::Goodbye),
                _ => return Err(Closed::Broken("a malformed record")),
            }
        }
        self.partial.try_reserve(bytes.len()).map_err(|_| Closed::Lost)?;
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn trim(&mut self) {
        if self.partial.is_empty() {
            self.partial = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::time::Duration;

    use ripstop_memory::SpanMut;
    use ripstop_os::process::Fd;

    use super::*;
    use crate::tcp::path::CHUNK_MAX;
    use crate::tcp::{Path, Patience};

    /// Has its sender fill the socket again after each read, as a quick peer would.
    struct Refilled {
        sender: Path,
        bytes: Vec<u8>,
        received: usize,
    }

    impl Refilled {
        fn refill(&mut self) {
            while self.sender.resume() && self.sender.push(0, self.bytes.as_slice().into()).unwrap() > 0 {}
        }
    }

    impl Receiver for Refilled {
        fn frame(&mut self, _: &Header, _: Span<'_>) -> Result<(), Closed> {
            Err(Closed::Broken("a frame"))
        }

        fn chunk(&mut self, _: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
            self.received += fill(self.bytes.as_mut_slice().into());
            self.refill();
            Ok(())
        }
    }

    #[test]
    fn a_poll_of_a_socket_that_never_drains_is_bounded_by_its_bytes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let patience = Patience { timeout: Duration::from_secs(60), idle: Duration::from_secs(60) };
        let sender = Path::dial(listener.local_addr().unwrap(), None, patience).unwrap();
        let (socket, peer) = listener.accept().unwrap();
        socket.set_nonblocking(true).unwrap();
        let mut path = Path::accept(Fd::open(|| Ok(socket.into())).unwrap(), peer, patience);
        let (mut peer, mut staging) =
            (Refilled { sender, bytes: vec![0; CHUNK_MAX], received: 0 }, Staging::default());
        while peer.received < 128 * CHUNK_MAX {
            let before = peer.received;
            peer.refill();
            path.poll(&mut staging, &mut peer).unwrap();
            assert!(peer.received - before <= BYTES_MAX + CHUNK_MAX + LOOKAHEAD);
        }
    }
}
