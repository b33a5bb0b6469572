//! A link over a pair of rings.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ripstop_memory::Span;
use ripstop_os::process::Fd;
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::copier::Copier;
use super::mapping::{self, Mapping};
use super::predictor::BatchPredictor;
use super::ring::{Attention, Consumer, IN_RING_MAX, NextSlots, PAIR_LEN, Pair, Producer, Record, SLOTS};
use super::run::Run;
use super::segment::{CHUNK_LEN, LocalSegment, PeerSegment};
use crate::record::{Kind, LINE, PAYLOAD_MAX, Prefix};
use crate::{Closed, Header, Receiver, deliver_chunk, greeter};

/// A link may keep this many chunks that may have been read, before it looks.
const LENT_UNCHECKED: usize = 4;

/// How much of the pool is made ready while a link is idle, in all and at each poll.
const READY_MAX: usize = 4 * CHUNK_LEN;
const READY_STEP: usize = 2048;

/// Frames whose [`early_cost`]s add up to this fit a new link of any transport.
pub const EARLY_MAX: usize = (SLOTS - 1) * LINE;

/// The room that a frame with this much payload takes on a new link.
pub fn early_cost(len: usize) -> usize {
    Prefix::new(Kind::Frame, len).size()
}

/// One end of a link.
pub struct Path {
    pair: Pair,
    producer: Producer,
    consumer: Consumer,
    /// Unknown to the dialer until it is welcomed.
    peer_segment: Option<PeerSegment>,
    /// Our pool chunks that the peer may be reading, each with the count at which it no longer is.
    lent: VecDeque<(u64, u16)>,
    /// How much of the last of those is taken. Frames share a chunk.
    filled: usize,
    /// The pooled bytes written since the link was last idle, and how many have been made ready since.
    burst: usize,
    readied: usize,
    copier: Copier,
    predictor: BatchPredictor,
    socket: Fd,
}

impl Path {
    fn new(socket: Fd, pair: Pair, half: usize, peer_segment: Option<PeerSegment>) -> Self {
        let (producer, consumer) = (Producer::new(half), Consumer::new(1 - half));
        Path {
            pair,
            producer,
            consumer,
            peer_segment,
            lent: VecDeque::new(),
            filled: 0,
            burst: 0,
            readied: 0,
            copier: Copier::default(),
            predictor: BatchPredictor::default(),
            socket,
        }
    }

    /// Makes the pair and sends it with `hello`. The link takes frames at once.
    pub fn dial(socket: Fd, segment: &LocalSegment, hello: &[u8]) -> io::Result<Self> {
        let file = mapping::create("ripstop-pair", PAIR_LEN)?;
        let pair = Mapping::new(&file, 0)?;
        greeter::send(&socket, hello, &[file.as_fd(), segment.as_fd()])?;
        Ok(Path::new(socket, pair, 0, None))
    }

    /// Maps the segment that came with the welcome.
    pub fn welcomed(&mut self, descriptors: &[Fd]) -> io::Result<()> {
        let [segment] = descriptors else { return Err(io::ErrorKind::InvalidData.into()) };
        self.peer_segment = Some(PeerSegment::map(segment)?);
        Ok(())
    }

    /// Maps what came with a hello. On failure the socket is given back, for a refusal.
    pub fn accept(socket: Fd, descriptors: &[Fd]) -> Result<Self, (Fd, io::Error)> {
        let mapped = match descriptors {
            [pair, segment] => Mapping::new(pair, 0).and_then(|pair| Ok((pair, PeerSegment::map(segment)?))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        };
        match mapped {
            Ok((pair, peer_segment)) => Ok(Path::new(socket, pair, 1, Some(peer_segment))),
            Err(error) => Err((socket, error)),
        }
    }

    /// Writes a frame, if there is room. [`Path::notify`] must follow.
    #[inline(always)]
    pub fn send(&mut self, segment: &mut LocalSegment, header: &Header, payload: Span<'_>) -> bool {
        // In an exchange the peer's record is there already.
        self.consumer.fetch_next(&self.pair);
        self.producer.try_write(&self.pair, header, payload) || self.send_long(segment, *header, payload)
    }

    #[inline(never)]
    fn send_long(&mut self, segment: &mut LocalSegment, header: Header, payload: Span<'_>) -> bool {
        self.producer.try_write_long(&self.pair, &header, payload) || self.send_any(segment, header, payload)
    }

    #[inline(never)]
    fn send_any(&mut self, segment: &mut LocalSegment, header: Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= PAYLOAD_MAX);
        let prefix = Prefix::new(Kind::Frame, payload.len());
        // A ring that is filling up is kept for headers, so that a peer which is busy holds up few injects.
        let pooled =
            payload.len() > IN_RING_MAX || (payload.len() > LINE && self.producer.is_filling(&self.pair));
        if pooled && self.may_borrow(segment, payload.len()) {
            return self.write_pooled(segment, prefix, &header, payload);
        }
        self.write_in_ring(prefix, &header, payload)
    }

    /// Writes the start of `bytes` as a chunk, and returns how much. [`Path::notify`] must follow.
    pub fn push(&mut self, segment: &mut LocalSegment, lane: u8, bytes: Span<'_>) -> usize {
        let pooled = bytes.len() > IN_RING_MAX && self.may_borrow(segment, bytes.len());
        // The peer is about to give a chunk back, and that is quicker than the ring.
        if !pooled && bytes.len() > IN_RING_MAX && !self.lent.is_empty() {
            return 0;
        }
        let bytes = bytes.take(if pooled { CHUNK_LEN } else { PAYLOAD_MAX });
        let prefix = Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) };
        let written = match pooled {
            true => self.write_pooled(segment, prefix, &[0; 4], bytes),
            false => self.write_in_ring(prefix, &[0; 4], bytes),
        };
        if written { bytes.len() } else { 0 }
    }

    #[inline(always)]
    fn write_in_ring(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) -> bool {
        let room = self.producer.reserve(&self.pair, prefix.size() / LINE);
        if room {
            self.producer.write(&self.pair, prefix, header, payload, 0);
        }
        room
    }

    fn fits_last_chunk(&self, len: usize) -> bool {
        !self.lent.is_empty() && self.filled + len <= CHUNK_LEN
    }

    fn may_borrow(&mut self, segment: &mut LocalSegment, len: usize) -> bool {
        if self.fits_last_chunk(len) {
            return true;
        }
        if self.lent.len() >= segment.share() {
            self.reclaim(segment);
        }
        self.lent.len() < segment.share()
    }

    fn write_pooled(
        &mut self,
        segment: &mut LocalSegment,
        prefix: Prefix,
        header: &Header,
        payload: Span<'_>,
    ) -> bool {
        if !self.producer.reserve(&self.pair, 1) {
            return false;
        }
        let shared = self.fits_last_chunk(payload.len()).then(|| self.lent.pop_back()).flatten();
        let (chunk, offset) =
            shared.map_or_else(|| (segment.take_chunk(), 0), |(_, chunk)| (chunk, self.filled));
        let place = usize::from(chunk) * CHUNK_LEN + offset;
        self.filled = offset + payload.len().next_multiple_of(LINE);
        self.burst = if std::mem::take(&mut self.readied) > 0 { 0 } else { self.burst } + payload.len();
        self.copier.copy(segment.place(place, payload.len()), payload);
        self.producer.write(&self.pair, Prefix { pooled: true, ..prefix }, header, Span::EMPTY, place as u64);
        self.lent.push_back((self.producer.produced(), chunk));
        // Now rather than before the next copy, where its cache miss would delay that message.
        if self.lent.len() >= LENT_UNCHECKED && !segment.has_recycled() {
            self.reclaim(segment);
        }
        true
    }

    /// For a poll that found nothing.
    #[inline(always)]
    pub fn idle(&mut self, segment: Option<&LocalSegment>) {
        self.predictor.found_nothing();
        self.grant_wish();
        if self.burst > 0
            && let Some(segment) = segment
        {
            self.make_ready(segment);
        }
    }

    /// The next burst is likely to be like the last. Taking its lines back from the reader now, a few at
    /// each idle poll, spares its copy the wait.
    #[cold]
    fn make_ready(&mut self, segment: &LocalSegment) {
        let wanted = self.burst.min(READY_MAX);
        let start =
            if self.fits_last_chunk(wanted.min(CHUNK_LEN)) { self.filled } else { CHUNK_LEN } + self.readied;
        let chunk = match start / CHUNK_LEN {
            0 => self.lent.back().map(|&(_, chunk)| chunk),
            later => segment.upcoming(later - 1),
        };
        let len = READY_STEP.min(wanted - self.readied).min(CHUNK_LEN - start % CHUNK_LEN);
        match chunk.filter(|_| len > 0 && !self.copier.is_bypassing()) {
            Some(chunk) => {
                segment.own(usize::from(chunk) * CHUNK_LEN + start % CHUNK_LEN, len);
                self.readied += len;
            }
            None => (self.burst, self.readied) = (0, 0),
        }
    }

    /// Takes back the chunks that the peer has read.
    pub fn reclaim(&mut self, segment: &mut LocalSegment) {
        if !self.lent.is_empty() {
            let consumed = self.producer.refresh(&self.pair);
            while let Some((_, chunk)) = self.lent.pop_front_if(|(until, _)| *until <= consumed) {
                segment.recycle(chunk);
            }
        }
    }

    /// Where the next record will go.
    #[inline(always)]
    pub fn next_slots(&self) -> NextSlots {
        self.producer.next_slots(&self.pair)
    }

    /// Tells the peer of what has been written, unless it is watching.
    #[inline(always)]
    pub fn notify(&self) {
        match self.producer.attention(&self.pair) {
            Attention::Watching => {}
            attention => self.call(attention),
        }
    }

    #[cold]
    fn call(&self, attention: Attention) {
        if let (Attention::Doorbell(bit), Some(peer_segment)) = (attention, &self.peer_segment)
            && !peer_segment.bell.ring(bit)
        {
            return;
        }
        // A full socket has wake-ups waiting already, and a closed one shows when it is read.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    /// Whether a poll would do anything.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.consumer.is_ready(&self.pair)
    }

    /// The same, for a link that is polled all the time.
    #[inline(always)]
    pub fn look(&mut self) -> bool {
        self.consumer.await_similar(&self.pair);
        self.is_ready()
    }

    /// Before a poll of a link that is ready: whether it should stop at one record.
    #[inline(always)]
    pub fn expects_just_one(&mut self, after_post: bool) -> bool {
        self.predictor.is_lone(after_post)
    }

    /// Delivers up to a ring's worth of records, or `just_one`, and returns whether there were any.
    #[inline(always)]
    pub fn poll(&mut self, receiver: &mut impl Receiver, just_one: bool) -> Result<bool, Closed> {
        let found = self.is_ready();
        if !just_one {
            self.deliver_backlog(receiver)?;
        } else if let Some((header, payload)) = self.consumer.next_short(&self.pair) {
            receiver.frame(&header, payload)?;
        } else {
            self.deliver_long(receiver)?;
        }
        self.consumer.commit(&self.pair);
        self.grant_wish();
        Ok(found)
    }

    #[inline(never)]
    fn deliver_backlog(&mut self, receiver: &mut impl Receiver) -> Result<(), Closed> {
        let (start, mut records) = (self.consumer.consumed(), 0);
        // Counted too, since a peer could take a record back each time that it was seen.
        for _ in 0..SLOTS {
            if !self.is_ready() || self.consumer.consumed() - start >= SLOTS as u64 {
                break;
            }
            let mut run = Run::new(&mut self.consumer, &self.pair, self.peer_segment.as_ref());
            receiver.frames(&mut run)?;
            records += run.taken.max(1);
            if run.taken == 0 {
                self.deliver_long(receiver)?;
            }
            self.consumer.commit(&self.pair);
        }
        self.predictor.took_all(records > 1);
        Ok(())
    }

    #[inline(never)]
    fn deliver_long(&mut self, receiver: &mut impl Receiver) -> Result<(), Closed> {
        let Some(Record { prefix, header, place, .. }) = self.consumer.next(&self.pair)? else {
            return Ok(());
        };
        let payload = match &self.peer_segment {
            Some(peer_segment) if prefix.pooled => peer_segment.payload(place, prefix.len)?,
            _ => self.pair.span(place, prefix.len),
        };
        match prefix.kind {
            Kind::Frame => receiver.frame(&header, payload)?,
            Kind::Chunk => deliver_chunk(receiver, prefix.lane, payload)?,
            Kind::Wrap => {}
            Kind::Goodbye | Kind::Note => return Err(Closed::Broken("a malformed record")),
        }
        Ok(())
    }

    /// Wakes a peer that sleeps until we have made room. A poll that finds nothing must still do this.
    #[inline]
    fn grant_wish(&self) {
        if self.consumer.take_wish(&self.pair) {
            self.call(Attention::Unknown);
        }
    }

    /// From now on we poll this link without being told.
    ///
    /// Watching `loosely` spares the peer a fence per record, which would have it wait for each cache
    /// line in turn. The price is that a record still in its store buffer when we look away rings no
    /// bell, so the ring must be looked at again once that has surely drained.
    pub fn watch(&self, loosely: bool) {
        self.consumer.watch(&self.pair, loosely);
    }

    /// From now on the peer rings `bit` of our doorbell. Returns `false` if records came in before that.
    pub fn look_away(&self, bit: usize) -> bool {
        self.consumer.look_away(&self.pair, bit);
        self.grant_wish();
        !self.is_ready()
    }

    /// Asks the peer to wake us when it has made room. Returns `false` if it already has made some.
    pub fn want_room(&mut self) -> bool {
        self.producer.want_room(&self.pair)
    }

    /// For when the socket is readable: takes the wake-ups, and says if the peer is gone. The ring must
    /// be polled after this, whatever it returns.
    pub fn check_socket(&self) -> Result<(), Closed> {
        match rustix::io::read(&self.socket, &mut [0; 256]) {
            Ok(1..) | Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            _ if self.consumer.heard_goodbye(&self.pair) => Err(Closed::Goodbye),
            _ => Err(Closed::Lost),
        }
    }

    /// Makes the coming hang-up a goodbye.
    pub fn say_goodbye(&self) {
        self.producer.say_goodbye(&self.pair);
    }

    /// Says goodbye now. The link ends when the peer hangs up.
    pub fn shut_down(&self) {
        self.say_goodbye();
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }

    /// Ends the link. A peer that lives may still read what it was sent, so its chunks are held back.
    pub fn close(mut self, segment: &mut LocalSegment) {
        self.reclaim(segment);
        let chunks: Vec<u16> = self.lent.iter().map(|&(_, chunk)| chunk).collect();
        if !chunks.is_empty() {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
            segment.hold_back(self.socket, chunks);
        }
    }
}

impl AsFd for Path {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
