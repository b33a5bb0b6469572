//! One end of a packet path: its life, and what it sends.

mod receive;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ripstop_engine::{Engine, LinkId, Position, Reporter};
use ripstop_link::Links;
use ripstop_memory::Span;
use ripstop_os::process::{at_exit, lock, with_stack};
use zerocopy::IntoBytes;

use super::bulk::LinkStreams;
use super::control::{ControlSocket, Kept, RELAY_LANE};
use super::format::{self, HEADING_LEN, Heading, PROBE};
use super::pulse::Pulse;
use super::window::{PROBE_ROOM, Window};
use super::{Buffer, Note, PACKET_MAX, PacketDevice, Token, Verdict, WriterNote};
use crate::Header;
use crate::record::{Kind, LINE, Prefix};

/// A link's channel, from its offer on. It must be given back with [`PacketPath::close`].
pub struct PacketPath {
    device: usize,
    peer: SocketAddr,
    made: Instant,
    token: Token,
    /// For our greeting.
    offer: Vec<u8>,
    their_token: Token,
    link: LinkId,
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
    notes: VecDeque<Note>,
    /// A note has come since [`PacketPath::needs_attention`] was last asked.
    has_heard_note: bool,
    /// The control socket may have a backlog.
    has_relayed: bool,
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

impl PacketPath {
    /// Makes a channel. With `required`, the link is refused or lost rather than left on TCP.
    pub fn new(
        device: &mut PacketDevice,
        token: Token,
        required: bool,
        peer: SocketAddr,
        now: Instant,
    ) -> io::Result<Self> {
        let window = device.open_window()?;
        let channel = device.carrier.open(token).inspect_err(|_| device.close_window(&window))?;
        device.carrier.widen(token, window.size + PROBE_ROOM);
        let offer =
            [&[required.into()], token.as_bytes(), device.carrier.name().as_bytes(), &[0], &channel].concat();
        let (their_token, link, open, batch, kept, owed, early, partial, notes) = Default::default();
        let standing = Standing::Listening;
        Ok(PacketPath {
            device: device.index,
            peer,
            made: now,
            token,
            offer,
            their_token,
            link,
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
            notes,
            has_heard_note: false,
            has_relayed: false,
        })
    }

    /// What arrivals for it will say.
    pub fn token(&self) -> Token {
        self.token
    }

    /// The index of the device that it was made on, and that each call must be given.
    #[inline]
    pub fn device(&self) -> usize {
        self.device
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
        device.carrier.connect(self.token, &channel[1..])?;
        self.standing = Standing::Listening;
        Ok(())
    }

    /// Both ends have agreed, so from here on all records go in packets. A flush must follow.
    pub fn start(
        &mut self,
        device: &mut PacketDevice,
        relay: impl ControlSocket + 'static,
        link: LinkId,
        dialled: bool,
    ) {
        self.link = link;
        let kept = Arc::new(Kept { relay: Box::new(relay), packets: Mutex::default() });
        at_exit(Arc::downgrade(&kept) as _);
        self.kept = Some(kept);
        // The first packet is relayed. So nothing overtakes the frames that came before it.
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

    #[inline]
    fn kept(&self) -> &Kept {
        self.kept.as_ref().expect("a link that has started")
    }

    #[inline(always)]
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

    /// Notes go before any later record. Returns whether all have gone.
    fn write_notes(&mut self, device: &mut PacketDevice) -> bool {
        while let Some(note) = self.notes.front()
            && self.append(device, Prefix::new(Kind::Note, 0), &note.encode(), Span::EMPTY)
        {
            self.notes.pop_front();
        }
        self.notes.is_empty()
    }

    fn append(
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

    /// Takes a frame, if there is room. A flush must follow.
    #[inline(always)]
    pub fn send(&mut self, device: &mut PacketDevice, header: &Header, payload: Span<'_>) -> bool {
        let prefix = Prefix::new(Kind::Frame, payload.len());
        if self.open.is_some() || !self.notes.is_empty() || !self.window.may_send_records() {
            return with_stack(|| self.write_notes(device) && self.append(device, prefix, header, payload));
        }
        let Some(buffer) = device.take_buffer() else { return false };
        format::write_record(buffer.span().skip(HEADING_LEN), prefix, header, payload);
        device.work.copied.add(payload.len());
        self.open = Some((buffer, HEADING_LEN + prefix.size()));
        true
    }

    /// Takes the start of `bytes` as a chunk, and returns how much. A flush must follow.
    ///
    /// Bytes that have a position may be left to the adapter. It then returns 0 until they are in place, for which
    /// [`PacketPath::advance`] must be called.
    pub fn push(
        &mut self,
        device: &mut PacketDevice,
        lane: u8,
        bytes: Span<'_>,
        at: Option<Position>,
    ) -> usize {
        if !self.write_notes(device) {
            return 0;
        }
        let proven = at.filter(|_| self.standing == Standing::Proven);
        let Some((at, bulk)) = proven.zip(device.carrier.bulk()) else {
            return self.copy(device, lane, bytes);
        };
        let taken = match bulk.push(self.token, at, bytes.len()) {
            Verdict::Wait => return 0,
            Verdict::Copy { most } => self.copy(device, lane, bytes.take(most)),
            Verdict::Commit { id, len } => {
                let commit = Note::Writer(WriterNote::Commit { id }).encode();
                len * usize::from(self.append(device, Prefix::new(Kind::Note, 0), &commit, Span::EMPTY))
            }
        };
        device.carrier.bulk().into_iter().for_each(|bulk| bulk.pushed(self.token, at, taken));
        taken
    }

    fn copy(&mut self, device: &mut PacketDevice, lane: u8, bytes: Span<'_>) -> usize {
        let Some(room) = self.room(device, (LINE + bytes.len().next_multiple_of(LINE)).min(PACKET_MAX / 8))
        else {
            return 0;
        };
        let bytes = bytes.take(room / LINE * LINE - LINE);
        self.append(device, Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) }, &[0; 4], bytes);
        bytes.len()
    }

    /// See [`Sink::moves_ahead`](ripstop_engine::Sink::moves_ahead).
    pub fn moves_ahead(&mut self, device: &mut PacketDevice, len: usize) -> bool {
        self.standing == Standing::Proven
            && device.carrier.bulk().is_some_and(|bulk| bulk.pays(self.token, len))
    }

    /// Whether an adapter may have memory of the engine's, or the peer waits for some.
    pub fn is_moving_ahead(&self, device: &mut PacketDevice) -> bool {
        device.carrier.bulk().is_some_and(|bulk| !bulk.is_idle(self.token))
    }

    /// While that holds, this must follow anything that can end an operation or close a region, before the engine
    /// writes and before the call returns. A flush must follow.
    pub fn review<R: Reporter>(&mut self, device: &mut PacketDevice, engine: &mut Engine<R>, links: &Links) {
        let streams = &mut self.streams(engine, links);
        device.carrier.bulk().into_iter().for_each(|bulk| bulk.review(self.token, streams, &mut self.notes));
    }

    /// The same, and then it takes the next steps. Returns whether there were any, in which case it should soon be
    /// called again although nothing has arrived.
    pub fn advance<R: Reporter>(
        &mut self,
        device: &mut PacketDevice,
        engine: &mut Engine<R>,
        links: &Links,
    ) -> bool {
        self.review(device, engine, links);
        self.write_notes(device);
        let streams = &mut self.streams(engine, links);
        device.carrier.bulk().is_some_and(|bulk| bulk.advance(self.token, streams, &mut self.notes))
    }

    fn streams<'a, R>(&self, engine: &'a mut Engine<R>, links: &Links) -> LinkStreams<'a, R> {
        let may = self.standing == Standing::Proven && links.may_move_ahead(self.link);
        LinkStreams(engine, may.then_some(self.link))
    }

    /// Before `link` takes another path, which may be ours. A flush must follow.
    pub fn give_way(&mut self, device: &mut PacketDevice, link: LinkId) {
        if let Some(bulk) = device.carrier.bulk().filter(|_| link == self.link) {
            bulk.stop(self.token, &mut self.notes);
        }
    }

    /// The bytes that it has taken and not relayed, and whose acknowledgement is due.
    pub fn backlog(&self) -> u64 {
        let unacknowledged = lock(&self.kept().packets);
        let sent = unacknowledged.packets.iter().map(|&(_, _, len)| len);
        let lens = sent.chain(self.batch.iter().chain(&self.open).map(|&(_, len)| len));
        lens.skip(self.window.may_go_untold() as usize).sum::<usize>() as u64
    }

    /// All that the link has taken must arrive, even if the caller closes or exits.
    #[inline]
    pub fn owe(&mut self) {
        self.owed = self.window.next + u64::from(self.open.is_some());
    }

    #[inline(always)]
    fn write_heading(&self, buffer: &Buffer, number: u64, len: usize) {
        let (token, taken, window) = (self.their_token, self.window.taken, self.window.size as u32);
        buffer.span().copy_from(Heading { token, number, taken, window, len: len as u32 }.as_bytes().into());
    }

    fn seal(&mut self, device: &mut PacketDevice) {
        let Some((buffer, len)) = self.open.take() else { return };
        device.review(self.token, &mut self.window);
        let number = self.window.tell();
        self.write_heading(&buffer, number, len);
        self.batch.push((buffer, len));
    }

    /// A [flush](PacketPath::flush), if that is only one packet that the carrier can take. Otherwise it returns `false`,
    /// and one must follow.
    #[inline(always)]
    pub fn try_flush(&mut self, device: &mut PacketDevice) -> bool {
        let is_simple = self.standing == Standing::Proven
            && self.batch.is_empty()
            && self.notes.is_empty()
            && self.window.has_room_for(self.window.next);
        let Some((buffer, len)) = self.open.take_if(|(buffer, _)| is_simple && buffer.is_registered()) else {
            return false;
        };
        device.review(self.token, &mut self.window);
        let number = self.window.tell();
        self.write_heading(&buffer, number, len);
        let packet = [(buffer, len)];
        if device.carrier.send(self.token, &packet) == 0 {
            std::hint::cold_path();
            self.batch.extend(packet);
            return false;
        }
        let ([(buffer, _)], mut unacknowledged) = (packet, lock(&self.kept().packets));
        unacknowledged.owed = self.owed;
        unacknowledged.packets.push_back((number, buffer, len));
        true
    }

    /// After [`PacketPath::take`]: whether it has anything to flush, or may have begun to move a stream ahead.
    #[inline]
    pub fn needs_attention(&mut self) -> bool {
        std::mem::take(&mut self.has_heard_note)
            || self.standing != Standing::Proven
            || self.window.must_tell()
            || !self.notes.is_empty()
    }

    /// Sends all that has been taken, and whatever the peer is owed for what it sent. Returns whether any
    /// of that was relayed.
    pub fn flush(&mut self, device: &mut PacketDevice) -> bool {
        self.write_notes(device);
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
        self.has_relayed |= relayed;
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
            && (!pulse.beats(&self.window) || self.kept().relay.has_hung_up())
        {
            return;
        }
        let Some(buffer) = device.take_buffer() else { return };
        self.write_heading(&buffer, PROBE, HEADING_LEN);
        let packet = [(buffer, HEADING_LEN)];
        if packet[0].0.is_registered() && device.carrier.send(self.token, &packet) == 1 {
            self.standing = Standing::Probed;
            if heard {
                self.prove(device);
            }
            self.probe = packet.into_iter().next().map(|(buffer, _)| buffer);
        } else {
            packet.into_iter().for_each(|(buffer, _)| device.recycle(buffer));
        }
    }

    #[cold]
    fn prove(&mut self, device: &mut PacketDevice) {
        self.standing = Standing::Proven;
        if device.index == 0 {
            device.carrier.prove(self.token, self.link);
        }
    }

    /// Before a goodbye.
    pub fn relay_owed(&mut self, device: &mut PacketDevice) {
        self.flush(device);
        self.kept().relay_owed();
        self.has_relayed = true;
        self.owed = 0;
    }

    /// Ends the adapter's part in the link.
    pub fn close(self, device: &mut PacketDevice) {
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
