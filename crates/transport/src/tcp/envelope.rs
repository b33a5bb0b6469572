//! Encryption: records travel in *envelopes*, each a line with a length and a tag, and then whole records, enciphered.
//!
//! The records of a burst share an envelope, which is sealed where it lies in the outbox when that is written.

use ripstop_link::handshake::{Cipher, Tag};
use ripstop_os::process::with_stack;
use rustix::net::RecvFlags;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::inbound::{Inbound, READS_MAX, received};
use super::wire::{PADDING, Wire};
use crate::record::LINE;
use crate::{Closed, Receiver};

/// The whole lines that fit a message of Noise.
const CONTENT_MAX: usize = (64 << 10) - LINE;
/// The longest chunk whose record fits.
pub(super) const CHUNK_MAX: usize = CONTENT_MAX - LINE;
/// What is read at least, since many short envelopes may be waiting.
const READ_MIN: usize = 16 << 10;

#[derive(PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    /// Twice, so that a damaged one is found out before its content is waited for.
    len: [U32; 2],
    tag: Tag,
    zeros: [u8; LINE - 24],
}

impl Head {
    fn new(len: usize, tag: Tag) -> Self {
        Head { len: [(len as u32).into(); 2], tag, zeros: [0; _] }
    }
}

/// The writing side.
pub(super) struct Sealer {
    cipher: Cipher,
    /// How many bytes at the end of the outbox are an envelope that is not yet sealed.
    open: usize,
}

impl Sealer {
    pub(super) fn new(cipher: Cipher) -> Self {
        Sealer { cipher, open: 0 }
    }

    /// What the open envelope adds to its records.
    pub(super) fn overhead(&self) -> usize {
        self.open.min(LINE)
    }

    /// Before a record of this size is appended. The outbox has room for a line more than that.
    pub(super) fn enclose(&mut self, outbox: &mut Vec<u8>, size: usize) {
        if self.open + size > LINE + CONTENT_MAX {
            self.seal(outbox);
        }
        if self.open == 0 {
            outbox.extend_from_slice(&PADDING);
            self.open = LINE;
        }
        self.open += size;
    }

    /// Before the outbox is written.
    pub(super) fn seal(&mut self, outbox: &mut [u8]) {
        let start = outbox.len() - std::mem::take(&mut self.open);
        if let Some((head, content)) = outbox[start..].split_at_mut_checked(LINE) {
            let tag = with_stack(|| self.cipher.seal(&[], content));
            head.copy_from_slice(Head::new(content.len(), tag).as_bytes());
        }
    }
}

/// The reading side. Nothing is delivered of an envelope until all of it has proved sound.
pub(super) struct Opener {
    cipher: Cipher,
    /// From its first whole line on, it has the start of an envelope.
    buffer: Vec<u8>,
    filled: usize,
    /// That envelope's size, once its head has come.
    size: usize,
}

/// The link sends again what the path has not delivered.
#[cold]
fn tampered() -> Closed {
    log::error!("an encrypted path was altered on the way, and is dropped");
    Closed::Failed
}

fn aligned(buffer: &mut [u8]) -> &mut [u8] {
    let start = buffer.as_ptr().align_offset(LINE).min(buffer.len());
    &mut buffer[start..]
}

impl Opener {
    pub(super) fn new(cipher: Cipher) -> Self {
        Opener { cipher, buffer: Vec::new(), filled: 0, size: 0 }
    }

    /// As [`Inbound::poll`].
    #[inline(never)]
    pub(super) fn poll(
        &mut self,
        wire: &Wire,
        inbound: &mut Inbound,
        receiver: &mut impl Receiver,
    ) -> Result<bool, Closed> {
        for reads in 0..READS_MAX {
            // Going no further than the next head leaves nothing of a long envelope to be moved.
            let end = READ_MIN.max(self.size + LINE);
            if !self.make_room(end) {
                return Ok(reads > 0);
            }
            let room = &mut aligned(&mut self.buffer)[self.filled..end];
            let got =
                received(wire, rustix::net::recv(&wire.socket, room, RecvFlags::empty()).map(|it| it.0))?;
            self.filled += got;
            let is_drained = self.filled < end;
            if got > 0 {
                self.deliver(inbound, receiver)?;
            }
            if is_drained {
                return Ok(reads > 0 || got > 0);
            }
        }
        Ok(true)
    }

    fn make_room(&mut self, len: usize) -> bool {
        if self.buffer.len() < len + LINE {
            let (mut buffer, len) = (Vec::new(), len.next_multiple_of(READ_MIN) + LINE);
            if buffer.try_reserve_exact(len).is_err() {
                return false;
            }
            buffer.resize(len, 0);
            aligned(&mut buffer)[..self.filled].copy_from_slice(&aligned(&mut self.buffer)[..self.filled]);
            self.buffer = buffer;
        }
        true
    }

    fn deliver(&mut self, inbound: &mut Inbound, receiver: &mut impl Receiver) -> Result<(), Closed> {
        let (bytes, mut start) = (&mut aligned(&mut self.buffer)[..self.filled], 0);
        self.size = 0;
        while let Ok((head, _)) = Head::read_from_prefix(&bytes[start..]) {
            let len = head.len[0].get() as usize;
            if len > CONTENT_MAX || head != Head::new(len, head.tag) {
                return Err(tampered());
            }
            let Some(content) = bytes[start + LINE..].get_mut(..len) else {
                self.size = LINE + len;
                break;
            };
            if !self.cipher.open(&[], content, head.tag) {
                return Err(tampered());
            }
            inbound.parse_whole(content, receiver)?;
            start += LINE + len;
        }
        if start > 0 {
            bytes.copy_within(start.., 0);
            self.filled -= start;
        }
        Ok(())
    }

    pub(super) fn trim(&mut self) {
        if self.filled == 0 {
            self.buffer = Vec::new();
        }
    }
}
