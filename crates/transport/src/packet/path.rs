//! One end of a packet path.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use ripstop_memory::{Span, SpanMut};
use ripstop_os::poller::has_hung_up;
use ripstop_os::process::{AtExit, at_exit, lock, lock_or_give_up, random};
use zerocopy::IntoBytes;

use super::format::{self, HEADING_LEN, Heading, PROBE};
use super::pulse::Pulse;
use super::window::Window;
use super::{Arrival, Buffer, Note, PACKET_MAX, PacketDevice, Token};
use crate::record::{Kind, LINE, Prefix};
use crate::tcp::Relay;
use crate::verbs::{Bulk, Verdict};
use crate::{Closed, Header, Receiver, deliver_chunk};

/// The lane of the control socket that relayed packets are in.
const RELAY_LANE: u8 = u8::MAX;
/// Far more than the window lets us relay to a peer that does not read.
const BACKLOG_MAX: usize = 1024 * PACKET_MAX;

/// A link's channel, from its offer on. It must be given back with [`PacketPath::close`].
pub struct PacketPath {
    token: Token,
    /// For our greeting.
    offer: Vec<u8>,
    their_token: Token,
    /// The link may not go on without the carrier.
    required: bool,
    standing: Standing,
    /// Kept for good, since nothing acknowledges it.
    probe: Option<Buffer>,
    /// Only if a probe would wait for the peer.
    pulse: Option<Pulse>,
    window: Window,
    /// The packet that records are being added to, and its length.
    open: Option<(Buffer, usize)>,
    /// Packets that the carrier will be given together.
    batch: Vec<(Buffer, usize)>,
    /// From the moment that both ends have agreed.
    kept: Option<Arc<Kept>>,
    /// The number after that of the last packet that must arrive.
    owed: u64,
    /// Packets that have overtaken another, and the start of one that is being relayed.
    early: BTreeMap<u64, Vec<u8>>,
    partial: Vec<u8>,
    bulk: Option<Bulk>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// The dialer probes first, since by then both channels are connected.
    Listening,
    MustProbe {
        heard: bool,
    },
    Probed,
    Proven,
    Failed,
}

/// The packets that the peer has not acknowledged, where the exit handler can reach them.
struct Kept {
    relay: Relay,
    packets: Mutex<Unacknowledged>,
}

#[derive(Default)]
struct Unacknowledged {
    packets: VecDeque<(u64, Buffer, usize)>,
    owed: u64,
}

impl Unacknowledged {
    fn take_owed(&mut self) -> impl Iterator<Item = Span<'_>> {
        let owed = std::mem::take(&mut self.owed);
        let packets = self.packets.iter().take_while(move |(number, ..)| *number < owed);
        packets.map(|(_, buffer, len)| buffer.span().as_span().take(*len))
    }
}

impl Kept {
    fn relay_owed(&self) {
        lock(&self.packets).take_owed().for_each(|packet| self.relay.send(RELAY_LANE, packet, true));
    }
}

/// The TCP link's own hook is older, so it runs after this one and waits for the peer to take the packets.
impl AtExit for Kept {
    fn at_exit(&self) {
        if let Some(mut packets) = lock_or_give_up(&self.packets) {
            packets.take_owed().for_each(|packet| self.relay.send_at_exit(RELAY_LANE, packet));
        }
    }
}

impl PacketPath {
    /// Makes a channel. With `required`, the link is refused or lost rather than left on TCP.
    pub fn new(device: &mut PacketDevice, required: bool) -> io::Result<Self> {
        let (token, window) = (Token::from_ne_bytes(random()), device.open_window()?);
        let channel = device.carrier.open(token).inspect_err(|_| device.close_window(&window))?;
        let offer =
            [&[required.into()], token.as_bytes(), device.carrier.name().as_bytes(), &[0], &channel].concat();
        let (their_token, open, batch, kept, owed, early, partial, bulk) = Default::default();
        let standing = Standing::Listening;
        Ok(PacketPath {
            token,
            offer,
            their_token,
            required,
            standing,
            probe: None,
            pulse: device.carrier.connects_in_send().then(Pulse::default),
            window,
            open,
            batch,
            kept,
            owed,
            early,
            partial,
            bulk,
        })
    }

    /// What arrivals for it will say.
    pub fn token(&self) -> Token {
        self.token
    }

    /// For our hello or our welcome.
    pub fn offer(&self) -> Vec<u8> {
        self.offer.clone()
    }

    /// Whether the maker of an offer will have no link without the carrier.
    pub fn is_required(offer: &[u8]) -> bool {
        offer.first() == Some(&1)
    }

    /// Aims the channel at the one in the peer's offer.
    pub fn connect(&mut self, device: &mut PacketDevice, offer: &[u8]) -> io::Result<()> {
        let malformed = || io::Error::other("its offer is malformed");
        let (token, rest) = offer.get(1..).and_then(<[u8]>::split_first_chunk).ok_or_else(malformed)?;
        self.their_token = Token::from_ne_bytes(*token);
        let (name, channel) = rest.split_at(rest.iter().position(|&byte| byte == 0).ok_or_else(malformed)?);
        self.standing = Standing::Failed;
        if name != device.carrier.name().as_bytes() {
            return Err(io::Error::other(format!("it offers {}", String::from_utf8_lossy(name))));
        }
        self.bulk = device.carrier.connect(self.token, &channel[1..])?;
        self.standing = Standing::Listening;
        Ok(())
    }

    /// Both ends have agreed, so from here on all records go in packets. A flush must follow.
    pub fn start(&mut self, device: &mut PacketDevice, relay: Relay, dialled: bool) {
        let kept = Arc::new(Kept { relay, packets: Mutex::default() });
        at_exit(Arc::downgrade(&kept) as _);
        self.kept = Some(kept);
        // The first packet is relayed. So nothing overtakes the frames that came before it, and its place
        // in the window is free for the probe.
        self.begin_packet(device);
        self.flush(device);
        if dialled && self.standing == Standing::Listening {
            self.standing = Standing::MustProbe { heard: false };
        }
    }

    /// Whether it needs flushing again, though nothing may tell when.
    pub fn is_probing(&self) -> bool {
        matches!(self.standing, Standing::MustProbe { .. }) && self.pulse.is_none()
    }

    fn kept(&self) -> &Kept {
        self.kept.as_ref().expect("a link that has started")
    }

    fn begin_packet(&mut self, device: &mut PacketDevice) {
        self.open = device.take_buffer().map(|buffer| (buffer, HEADING_LEN));
    }

    /// The room in a packet that has at least `least`, if the window allows one.
    fn room(&mut self, device: &mut PacketDevice, least: usize) -> Option<usize> {
        if self.open.as_ref().is_some_and(|(_, len)| PACKET_MAX - len < least) {
            self.seal(device);
        }
        if self.open.is_none() && self.window.may_send_records() {
            self.begin_packet(device);
        }
        self.open.as_ref().map(|(_, len)| PACKET_MAX - len)
    }

    fn write(
        &mut self,
        device: &mut PacketDevice,
        prefix: Prefix,
        header: &Header,
        payload: Span<'_>,
    ) -> bool {
        let Some((buffer, len)) = self.room(device, prefix.size()).and(self.open.as_mut()) else {
            return false;
        };
        format::write_record(buffer.span().skip(*len), prefix, header, payload);
        *len += prefix.size();
        device.work.copied.add(payload.len());
        true
    }

    fn write_note(&mut self, device: &mut PacketDevice, note: Note) -> bool {
        self.write(device, Prefix::new(Kind::Note, 0), &note.encode(), Span::EMPTY)
    }

    /// Takes a frame, if there is room. A flush must follow.
    pub fn send(&mut self, device: &mut PacketDevice, header: &Header, payload: Span<'_>) -> bool {
        self.write(device, Prefix::new(Kind::Frame, payload.len()), header, payload)
    }

    /// Takes the start of `bytes` as a chunk, and returns how much. A flush must follow.
    ///
    /// When it returns 0 it may have lent the bytes to the peer's adapter. [`PacketPath::review_loan`] takes
    /// them back, unless they have been pushed again since [`PacketPath::mark_loan_stale`].
    pub fn push(&mut self, device: &mut PacketDevice, lane: u8, bytes: Span<'_>) -> usize {
        if let Some(mut bulk) = self.bulk.take_if(|_| self.standing == Standing::Proven) {
            let verdict = bulk.push(lane, bytes, |note| self.write_note(device, note));
            self.bulk = Some(bulk);
            if let Verdict::Moved(len) = verdict {
                return len;
            }
        }
        let Some(room) = self.room(device, (LINE + bytes.len().next_multiple_of(LINE)).min(PACKET_MAX / 8))
        else {
            return 0;
        };
        let bytes = bytes.take(room / LINE * LINE - LINE);
        self.write(device, Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) }, &[0; 4], bytes);
        self.bulk.iter_mut().for_each(|bulk| bulk.copied(bytes.len()));
        bytes.len()
    }

    /// A lane's stream has ended early, so what is pushed next is no part of it.
    pub fn cut(&mut self, lane: u8) {
        self.bulk.iter_mut().for_each(|bulk| bulk.cut(lane));
    }

    /// See [`PacketPath::push`].
    pub fn mark_loan_stale(&mut self) {
        self.bulk.iter_mut().for_each(Bulk::mark_stale);
    }

    /// Returns whether anything is still lent.
    pub fn review_loan(&mut self) -> bool {
        self.bulk.as_mut().is_some_and(Bulk::review)
    }

    /// All that the link has taken must arrive, even if the caller closes or exits.
    pub fn owe(&mut self) {
        self.owed = self.window.next + u64::from(self.open.is_some());
    }

    fn write_heading(&self, buffer: &Buffer, number: u64, len: usize) {
        let (token, taken, window) = (self.their_token, self.window.taken, self.window.size as u32);
        buffer.span().copy_from(Heading { token, number, taken, window, len: len as u32 }.as_bytes().into());
    }

    fn seal(&mut self, device: &mut PacketDevice) {
        let Some((buffer, len)) = self.open.take() else { return };
        device.review(&mut self.window);
        let number = self.window.tell();
        self.write_heading(&buffer, number, len);
        self.batch.push((buffer, len));
    }

    /// Sends all that has been taken, and whatever the peer is owed for what it sent. Returns whether any
    /// of that was relayed.
    pub fn flush(&mut self, device: &mut PacketDevice) -> bool {
        if let Some(reply) = self.bulk.as_ref().and_then(Bulk::reply)
            && self.write_note(device, reply)
        {
            self.bulk.iter_mut().for_each(Bulk::replied);
        }
        if self.open.is_none() && self.window.must_tell() {
            self.begin_packet(device);
        }
        self.seal(device);
        self.probe(device);
        let first = self.window.next - self.batch.len() as u64;
        let numbered = (first..).zip(&self.batch);
        let fit = numbered
            .take_while(|(number, (buffer, _))| buffer.is_registered() && self.window.has_room_for(*number))
            .count();
        let usable = self.standing == Standing::Proven && fit > 0;
        let carried = if usable { device.carrier.send(self.token, &self.batch[..fit]) } else { 0 };

        let kept = self.kept.as_ref().expect("a link that has started");
        let mut unacknowledged = lock(&kept.packets);
        unacknowledged.owed = self.owed;
        let relayed = carried < self.batch.len();
        for (number, (buffer, len)) in (first..).zip(self.batch.drain(..)) {
            if number < first + carried as u64 {
                unacknowledged.packets.push_back((number, buffer, len));
                continue;
            }
            kept.relay.send(RELAY_LANE, buffer.span().as_span().take(len), number < self.owed);
            device.work.relayed.add(len);
            device.recycle(buffer);
        }
        relayed
    }

    fn probe(&mut self, device: &mut PacketDevice) {
        let Standing::MustProbe { heard } = self.standing else { return };
        if let Some(pulse) = &mut self.pulse
            && (!pulse.beats(&self.window) || has_hung_up(&self.kept().relay))
        {
            return;
        }
        let Some(buffer) = device.take_buffer() else { return };
        self.write_heading(&buffer, PROBE, HEADING_LEN);
        let packet = [(buffer, HEADING_LEN)];
        if packet[0].0.is_registered() && device.carrier.send(self.token, &packet) == 1 {
            self.standing = if heard { Standing::Proven } else { Standing::Probed };
            self.probe = packet.into_iter().next().map(|(buffer, _)| buffer);
        } else {
            packet.into_iter().for_each(|(buffer, _)| device.recycle(buffer));
        }
    }

    /// Before a goodbye.
    pub fn relay_owed(&mut self, device: &mut PacketDevice) {
        self.flush(device);
        self.kept().relay_owed();
        self.owed = 0;
    }

    /// Takes what the carrier has for this link. A flush must follow.
    pub fn take(
        &mut self,
        device: &mut PacketDevice,
        arrival: Arrival,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        let outcome = match &arrival.packet {
            Ok((buffer, len)) => {
                self.standing = match self.standing {
                    Standing::Listening | Standing::MustProbe { .. } => Standing::MustProbe { heard: true },
                    Standing::Probed => Standing::Proven,
                    settled => settled,
                };
                self.take_packet(device, buffer.span().as_span().take(*len), receiver)
            }
            Err(_) if self.standing == Standing::Failed => Ok(()),
            Err(reason) if self.standing == Standing::Proven || self.required => {
                log::warn!("{} failed: {reason}", device.carrier.name());
                Err(if self.standing == Standing::Proven { Closed::Failed } else { Closed::Lost })
            }
            Err(reason) => {
                log::error!(
                    "{} cannot reach a peer, which gets TCP instead: {reason}",
                    device.carrier.name()
                );
                self.standing = Standing::Failed;
                Ok(())
            }
        };
        device.discard(arrival);
        outcome
    }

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
        if self.kept().relay.backlog() > BACKLOG_MAX {
            return Err(Closed::Broken("acknowledgements of packets that it has not read"));
        }
        self.window.hear(taken, window);
        let mut unacknowledged = lock(&self.kept().packets);
        while let Some((_, buffer, _)) = unacknowledged.packets.pop_front_if(|(number, ..)| *number < taken) {
            device.recycle(buffer);
        }
        drop(unacknowledged);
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
        device: &PacketDevice,
        packet: Span<'_>,
        receiver: &mut impl Receiver,
    ) -> Result<(), Closed> {
        self.window.taken += 1;
        let mut records = packet.skip(HEADING_LEN);
        while !records.is_empty() {
            let (prefix, header, payload) = format::read_record(&mut records)?;
            device.work.copied.add(payload.len());
            match (prefix.kind, &mut self.bulk, &self.kept) {
                (Kind::Frame, ..) => receiver.frame(&header, payload)?,
                (Kind::Chunk, ..) => deliver_chunk(receiver, prefix.lane, payload)?,
                (_, Some(bulk), Some(kept)) => bulk.on_note(Note::decode(header)?, receiver, &kept.relay)?,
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

    /// Ends the adapter's part in the link.
    pub fn close(mut self, device: &mut PacketDevice) {
        self.bulk = None;
        device.carrier.close(self.token);
        device.close_window(&self.window);
        let kept = self.kept.iter().flat_map(|kept| std::mem::take(&mut lock(&kept.packets).packets));
        let unsent = self.open.into_iter().chain(self.batch).map(|(buffer, _)| buffer);
        kept.map(|(_, buffer, _)| buffer)
            .chain(unsent)
            .chain(self.probe)
            .for_each(|buffer| device.recycle(buffer));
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
