//! Giving the engine each of a link's records once and in order, whichever paths bring them.

use ripstop_engine::{Denial, Engine, Header, Lane, Reporter, Violation};
use ripstop_memory::{Span, SpanMut};

use crate::context::Common;
use crate::control::Control;
use crate::driver::{Closed, Receiver};
use crate::inbound::Early;
use crate::link::{Kind, Link};
use crate::outbound::frame_len;

/// The place for a chunk that has come before or comes too soon.
const ASIDE_LEN: usize = 128 << 10;

/// Takes what one path delivers.
pub struct Inlet<'a, R> {
    pub(crate) engine: &'a mut Engine<R>,
    pub(crate) common: &'a mut Common,
    pub(crate) link: &'a mut Link,
    /// Its index in the link's paths.
    pub(crate) path: usize,
}

fn broken(violation: Violation) -> Closed {
    Closed::Broken(violation.0)
}

impl<R: Reporter> Inlet<'_, R> {
    /// Passes over the next `len` numbers on the path, and returns the first.
    #[inline]
    fn advance(&mut self, len: u64) -> u64 {
        let arriving = &mut self.link.paths[self.path].arriving;
        std::mem::replace(arriving, *arriving + len)
    }

    #[inline(always)]
    fn deliver_frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.link.inbound.received += frame_len(payload.len());
        self.engine.handle_frame(self.link.id, header, payload).map_err(broken)
    }

    /// Returns how many bytes `fill` gave.
    #[inline]
    fn deliver_chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<u64, Closed> {
        let mut filled = 0;
        let lane = Lane::try_from(lane).map_err(broken)?;
        let counted = |place: SpanMut<'_>| {
            filled = fill(place);
            filled
        };
        self.engine.handle_chunk(self.link.id, lane, counted).map_err(broken)?;
        self.link.inbound.received += filled as u64;
        Ok(filled as u64)
    }

    #[inline]
    fn catch_up(&mut self) -> Result<(), Closed> {
        if self.link.inbound.has_early() { self.deliver_early() } else { Ok(()) }
    }

    #[inline(never)]
    fn deliver_early(&mut self) -> Result<(), Closed> {
        while let Some((number, Early { head, bytes, len })) = self.link.inbound.pop_due() {
            let had = (self.link.inbound.received - number) as usize;
            let mut rest = Span::from(&bytes[..len]).skip(had);
            match head {
                Ok(header) if had == 0 => self.deliver_frame(&header, rest)?,
                Ok(_) => {}
                Err(lane) => {
                    while !rest.is_empty() {
                        rest = rest.skip(self.deliver_chunk(lane, |place| place.copy_from(rest))? as usize);
                    }
                }
            }
            self.common.spares.give(bytes);
        }
        Ok(())
    }

    fn keep(&mut self, number: u64, record: Early) -> Result<(), Closed> {
        self.link.inbound.keep(number, record, self.common.config.sizes.window)
    }

    fn keep_copy(&mut self, number: u64, head: Result<Header, u8>, bytes: Span<'_>) -> Result<(), Closed> {
        let mut copy = self.common.spares.take(bytes.len()).ok_or(Closed::Failed)?;
        copy.clear();
        bytes.append_to(&mut copy);
        self.keep(number, Early { head, bytes: copy, len: bytes.len() })
    }

    #[inline(never)]
    fn set_aside(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        let (number, received) = (self.advance(0), self.link.inbound.received);
        let mut bytes = self.common.spares.take(ASIDE_LEN).ok_or(Closed::Failed)?;
        bytes.resize(ASIDE_LEN, 0);
        let room = received.checked_sub(number).map_or(ASIDE_LEN, |repeated| repeated as usize);
        let len = fill(SpanMut::from(bytes.as_mut_slice()).take(room));
        self.advance(len as u64);
        if number > received && 2 * len >= ASIDE_LEN {
            return self.keep(number, Early { head: Err(lane), bytes, len });
        }
        if number > received && len > 0 {
            self.keep_copy(number, Err(lane), bytes[..len].into())?;
        }
        self.common.spares.give(bytes);
        Ok(())
    }

    #[inline(never)]
    fn control(&mut self, control: Control) -> Result<(), Closed> {
        let (link, window) = (&mut *self.link, self.common.config.sizes.window);
        match control {
            Control::Ack { received } => link.outbound.acknowledge(received, &mut self.common.spares)?,
            Control::Resend { received, path } => {
                link.outbound.acknowledge(received, &mut self.common.spares)?;
                link.outbound.next = link.outbound.acked;
                self.common.may_withhold |= link.owed > link.outbound.acked;
                (link.dropped_by_peer, link.must_acknowledge) = (Some(path), true);
            }
            Control::Seek { number } => {
                // A chunk may begin just inside the window.
                let lead = if link.kind == Kind::Striped { 2 * window } else { 0 };
                if number > link.inbound.received + lead {
                    return Err(Closed::Broken("a record from beyond its window"));
                }
                link.paths[self.path].arriving = number;
            }
            Control::Void { lane, len, unreadable, closing } => {
                let (id, received) = (link.id, link.inbound.received);
                if len > 2 * window || link.paths[self.path].arriving > received {
                    return Err(Closed::Broken("a void out of turn"));
                }
                let new = (self.advance(len) + len).saturating_sub(received);
                let lane = Lane::try_from(lane).map_err(broken)?;
                let denial = if unreadable { Denial::BadMemory } else { Denial::Interrupted };
                if closing {
                    self.engine.handle_closing(id);
                }
                self.engine.handle_void(id, lane, new as usize, denial).map_err(broken)?;
                self.link.inbound.received += new;
                self.catch_up()?;
            }
            Control::Final { owed } => link.inbound.owed = owed,
        }
        Ok(())
    }
}

impl<R: Reporter> Receiver for Inlet<'_, R> {
    #[inline(always)]
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        if Control::is_marked(header) && self.link.kind != Kind::Plain {
            return self.control(Control::decode(header)?);
        }
        let (number, received) = (self.advance(frame_len(payload.len())), self.link.inbound.received);
        if number == received {
            self.deliver_frame(header, payload)?;
            return self.catch_up();
        }
        std::hint::cold_path();
        if number > received { self.keep_copy(number, Ok(*header), payload) } else { Ok(()) }
    }

    fn frames<'a>(&mut self, frames: &mut impl Iterator<Item = (Header, Span<'a>)>) -> Result<(), Closed> {
        let mut next = frames.next();
        while let Some((header, payload)) = next.take() {
            self.frame(&header, payload)?;
            if self.advance(0) != self.link.inbound.received || self.link.inbound.has_early() {
                next = frames.next();
                continue;
            }
            // Up to the next control frame, all are in turn.
            let mut len = 0;
            let mut run = std::iter::from_fn(
                #[inline(always)]
                || {
                    let (header, payload) = frames.next()?;
                    if Control::is_marked(&header) {
                        next = Some((header, payload));
                        return None;
                    }
                    len += frame_len(payload.len());
                    Some((header, payload))
                },
            );
            let handled = self.engine.handle_frames(self.link.id, &mut run);
            self.advance(len);
            self.link.inbound.received += len;
            handled.map_err(broken)?;
        }
        Ok(())
    }

    #[inline]
    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        if self.advance(0) != self.link.inbound.received {
            return self.set_aside(lane, fill);
        }
        let len = self.deliver_chunk(lane, fill)?;
        self.advance(len);
        self.catch_up()
    }

    fn frees_a_send(&self) -> bool {
        self.link.held.front().is_some_and(|&(_, end)| end <= self.link.outbound.acked)
            && self.engine.is_arriving_unexpected(self.link.id)
    }

    fn may_resume(&self) -> bool {
        self.link.kind != Kind::Plain
    }

    #[cold]
    fn unwritable(&mut self, lane: u8) -> Result<(), Closed> {
        self.engine.handle_unwritable(self.link.id, Lane::try_from(lane).map_err(broken)?);
        Ok(())
    }
}
