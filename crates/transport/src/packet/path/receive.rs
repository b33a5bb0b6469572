//! Checking a path's packets, putting them in order, and delivering their records.

use ripstop_memory::{Span, SpanMut};
use ripstop_os::process::lock;

use super::{PacketPath, Standing};
use crate::packet::control::RELAY_LANE;
use crate::packet::format::{self, HEADING_LEN, Heading, PROBE};
use crate::packet::{Arrival, Note, PACKET_MAX, PacketDevice};
use crate::record::Kind;
use crate::{Closed, Header, Receiver, deliver_chunk};

/// Far more than the window lets us relay to a peer that does not read.
const BACKLOG_MAX: usize = 1024 * PACKET_MAX;

impl PacketPath {
    /// Takes what the carrier has for this link. A flush must follow if it [needs that](PacketPath::needs_attention).
    #[inline(always)]
    pub fn take(
        &mut self,
        device: &mut PacketDevice,
        arrival: Arrival,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        let (buffer, len) = match arrival.packet {
            Ok(packet) => packet,
            Err(reason) => return self.on_failure(device, &reason, receiver.may_resume()),
        };
        match self.standing {
            Standing::Proven | Standing::Failed => {}
            Standing::Probed => self.prove(device),
            Standing::Listening | Standing::MustProbe { .. } => {
                self.standing = Standing::MustProbe { heard: true }
            }
        }
        let outcome = self.take_packet(device, buffer.span().as_span().take(len), receiver);
        device.carrier.repost(self.token, buffer);
        outcome
    }

    #[cold]
    fn on_failure(
        &mut self,
        device: &mut PacketDevice,
        reason: &str,
        may_resume: bool,
    ) -> Result<(), Closed> {
        match self.standing {
            Standing::Failed => Ok(()),
            _ if self.standing == Standing::Proven || self.required => {
                log::warn!("{} failed: {reason}", device.carrier.name());
                Err(if self.standing == Standing::Proven { Closed::Failed } else { Closed::Lost })
            }
            _ => {
                log::error!(
                    "{} cannot reach a peer, which gets TCP instead: {reason}",
                    device.carrier.name()
                );
                self.standing = Standing::Failed;
                device.note_unreached(self.peer, self.made);
                // The link's next path will be plain TCP. One that can have no other goes on relaying.
                if may_resume { Err(Closed::Failed) } else { Ok(()) }
            }
        }
    }

    #[inline(always)]
    fn take_packet(
        &mut self,
        device: &mut PacketDevice,
        packet: Span<'_>,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        let heading =
            Heading::of(packet).filter(|it| it.token == self.token && it.len as usize == packet.len());
        let Heading { number, taken, window, .. } = heading.ok_or(Closed::Broken("a malformed packet"))?;
        if number == PROBE || number < self.window.taken {
            return Ok(());
        }
        if !self.window.admits(number) {
            return Err(Closed::Broken("a packet beyond its window"));
        }
        if self.has_relayed {
            let backlog = self.kept().relay.backlog();
            self.has_relayed = backlog > 0;
            if backlog > BACKLOG_MAX {
                return Err(Closed::Broken("acknowledgements of packets that it has not read"));
            }
        }
        self.window.hear(taken, window);
        let mut unacknowledged = lock(&self.kept().packets);
        while let Some((_, buffer, _)) = unacknowledged.packets.pop_front_if(|(number, ..)| *number < taken) {
            device.recycle(buffer);
        }
        drop(unacknowledged);
        let is_next = number == self.window.taken && self.early.is_empty();
        let Some((header, payload)) = format::only_short_frame(packet.skip(HEADING_LEN)).filter(|_| is_next)
        else {
            return self.sequence(device, number, packet, receiver);
        };
        self.window.taken += 1;
        device.work.copied.add(payload.len());
        receiver.frame(&header, payload)
    }

    /// Delivers a packet if it is the next, and those that have been waiting for it.
    #[inline(never)]
    fn sequence(
        &mut self,
        device: &mut PacketDevice,
        number: u64,
        packet: Span<'_>,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        if number > self.window.taken {
            self.early.insert(number, packet.to_vec());
            return Ok(());
        }
        self.deliver(device, packet, receiver)?;
        while let Some(packet) = self.early.remove(&self.window.taken) {
            self.deliver(device, packet.as_slice().into(), receiver)?;
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        device: &mut PacketDevice,
        packet: Span<'_>,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        self.window.taken += 1;
        let mut records = packet.skip(HEADING_LEN);
        while !records.is_empty() {
            let (prefix, header, payload) = format::read_record(&mut records)?;
            device.work.copied.add(payload.len());
            match (prefix.kind, device.carrier.bulk()) {
                (Kind::Frame, _) => receiver.frame(&header, payload)?,
                (Kind::Chunk, _) => deliver_chunk(receiver, prefix.lane, payload)?,
                (_, Some(bulk)) => {
                    self.has_heard_note = true;
                    let landed = bulk.on_note(self.token, Note::decode(header)?, &mut self.notes)?;
                    landed.map_or(Ok(()), |landed| landed.deliver(receiver))?
                }
                _ => return Err(Closed::Broken("a note that its carrier has no use for")),
            }
        }
        Ok(())
    }

    /// What to poll the control socket with. A flush must follow.
    pub fn unwrap<'a>(
        &'a mut self,
        device: &'a mut PacketDevice,
        receiver: &'a mut impl Receiver,
    ) -> impl Receiver {
        Unwrapper { packet_path: self, device, receiver }
    }
}

/// Puts relayed packets together again, and passes on the frames that came before the first.
struct Unwrapper<'a, R> {
    packet_path: &'a mut PacketPath,
    device: &'a mut PacketDevice,
    receiver: &'a mut R,
}

impl<R: Receiver> Receiver for Unwrapper<'_, R> {
    fn frame(&mut self, header: &Header, payload: Span<'_>) -> Result<(), Closed> {
        self.receiver.frame(header, payload)
    }

    fn chunk(&mut self, lane: u8, fill: impl FnOnce(SpanMut<'_>) -> usize) -> Result<(), Closed> {
        let length =
            |start: &[u8]| Heading::of(start.into()).map_or(HEADING_LEN, |heading| heading.len as usize);
        let mut packet = std::mem::take(&mut self.packet_path.partial);
        let (have, wanted) = (packet.len(), length(&packet));
        if lane != RELAY_LANE || wanted <= have || wanted > PACKET_MAX {
            return Err(Closed::Broken("a malformed packet"));
        }
        packet.resize(wanted, 0);
        let filled = fill(SpanMut::from(&mut packet[have..]));
        packet.truncate(have + filled);
        if packet.len() == length(&packet) {
            return self.packet_path.take_packet(self.device, packet.as_slice().into(), self.receiver);
        }
        self.packet_path.partial = packet;
        Ok(())
    }
}
