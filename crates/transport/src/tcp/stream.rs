//! A path as a plain stream of bytes, for a protocol that has records of its own.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Acquire;

use ripstop_engine::Unreadable;
use ripstop_memory::{Span, SpanMut};
use ripstop_os::sys;
use rustix::io::Errno;

use super::path::{CHUNK_MAX, COPIED_CHUNK_MAX, OUTBOX_MAX, Path, defer};

impl Path {
    /// Queues both parts, if there is room. As for frames, [`Path::posted`] or [`Path::flush`] must follow.
    pub fn write(&mut self, head: &[u8], payload: Span<'_>) -> bool {
        let mut outbox = self.wire.outbox();
        if outbox.len() >= OUTBOX_MAX && (outbox.blocked || !outbox.flush(&self.wire.socket)) {
            return false;
        }
        let taken = outbox.append_raw(head, payload);
        self.end = outbox.end();
        taken
    }

    /// Takes the start of `bytes`, and returns how much. Long ones go straight from where they lie.
    pub fn write_some(&mut self, bytes: Span<'_>) -> Result<usize, Unreadable> {
        self.pushed = true;
        if bytes.len() <= COPIED_CHUNK_MAX {
            return Ok(if self.write(&[], bytes) { bytes.len() } else { 0 });
        }
        let mut outbox = self.wire.outbox();
        let taken = outbox.write_raw_through(&self.wire.socket, bytes.take(2 * CHUNK_MAX));
        self.end = outbox.end();
        taken
    }

    /// Ends the stream after what is queued, however long that takes to leave. Reading goes on.
    pub fn end_stream(&mut self) {
        let mut outbox = self.wire.outbox();
        outbox.is_last = true;
        if !outbox.flush(&self.wire.socket) {
            defer(&self.wire, &mut outbox, &mut self.flusher);
        }
    }

    /// Reads into `place`, and what follows into `rest`. Gives 0 if nothing has come.
    pub fn read(&mut self, place: SpanMut<'_>, rest: &mut [u8]) -> io::Result<usize> {
        match sys::receive_into(self.as_fd(), place, rest) {
            _ if self.wire.discarding.load(Acquire) => Ok(0),
            Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            outcome => Ok(outcome?),
        }
    }
}
