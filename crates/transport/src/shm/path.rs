//! A path over a pair of rings.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ripstop_engine::Lane;
use ripstop_memory::Span;
use ripstop_os::process::{Birth, Fd};
use rustix::io::Errno;
use rustix::net::SendFlags;

use super::bell::Bell;
use super::copier::Copier;
use super::mapping::{self, Mapping};
use super::pool::{CHUNK_LEN, FILE_LEN, Pool};
use super::predictor::BatchPredictor;
use super::repeats::{Outcome, Repeats};
use super::ring::{Attention, Consumer, IN_RING_MAX, NextSlots, Pair, Producer, SLOTS};
use super::segment::LocalSegment;
use super::single_copy::{Offers, Reader};
use crate::record::{Kind, LINE, PAYLOAD_MAX, Prefix};
use crate::{Closed, Count, Header, Receiver, deliver_chunk, greeter};

/// A link may keep this many chunks that may have been read, before it looks.
const LENT_UNCHECKED: usize = 8;

/// The room in a new path. A frame takes a line, and the lines of any payload that does not fit in the first.
pub const EARLY_MAX: usize = (SLOTS - 1) * LINE;

/// How many records a poll takes, up to a ring's worth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Take {
    /// The first.
    One,
    /// It stops at an offer, unless that comes first. Our answers then leave before the long read, so in an exchange
    /// both sides read at once.
    UpToOffer,
    /// Every one.
    All,
}

/// One end of a path.
pub struct Path {
    producer: Producer,
    consumer: Consumer,
    pool: Pool,
    /// Without the peer's doorbell, as before the welcome, it is woken through the socket.
    bell: Option<Bell>,
    copier: Copier,
    repeats: Repeats,
    offers: Offers,
    reader: Reader,
    predictor: BatchPredictor,
    /// How much we had written at the last [`Path::wake_if_stuck`], and the peer had read when it was last woken.
    reviewed: u64,
    woken_at: Option<u64>,
    socket: Fd,
    birth: Birth,
}

impl Path {
    /// Gives the socket back on failure.
    fn map(socket: Fd, file: &Fd, half: usize, segment: &LocalSegment) -> Result<Self, (Fd, io::Error)> {
        let mapped = || Ok((Pair::new(file, 0)?, Pool::map(file, half, segment.budget.clone())?));
        let (pair, pool) = match mapped() {
            Ok(mapped) => mapped,
            Err(error) => return Err((socket, error)),
        };
        let (producer, consumer) = (Producer::new(&pair, half), Consumer::new(&pair, 1 - half));
        let (bell, copier, repeats, predictor, reviewed, woken_at) = Default::default();
        let birth = Birth::here();
        Ok(Path {
            producer,
            consumer,
            pool,
            bell,
            copier,
            repeats,
            offers: Offers::new(segment.single_copy),
            reader: Reader::new(segment.single_copy),
            predictor,
            reviewed,
            woken_at,
            socket,
            birth,
        })
    }

    /// Makes the pair and sends it with `hello`. The path takes frames at once.
    pub fn dial(socket: Fd, segment: &LocalSegment, hello: &[u8]) -> io::Result<Self> {
        let file = mapping::create("ripstop-pair", FILE_LEN)?;
        let path = Path::map(socket, &file, 0, segment).map_err(|(_, error)| error)?;
        greeter::send(&path, hello, &[file.as_fd(), segment.as_fd()])?;
        Ok(path)
    }

    /// Maps the doorbell that came with the welcome, if it can.
    pub fn welcomed(&mut self, descriptors: &[Fd]) {
        self.bell = descriptors.last().and_then(|segment| Mapping::new(segment, 0).ok()).map(Bell);
    }

    /// Maps what came with a hello. On failure the socket is given back, for a refusal.
    pub fn accept(socket: Fd, descriptors: &[Fd], segment: &LocalSegment) -> Result<Self, (Fd, io::Error)> {
        let [pair, _] = descriptors else { return Err((socket, io::ErrorKind::InvalidData.into())) };
        let mut path = Path::map(socket, pair, 1, segment)?;
        path.welcomed(descriptors);
        Ok(path)
    }

    /// Writes a frame, which may be a long one, if there is room, and returns where the next will go.
    /// [`Path::notify`] must follow.
    #[inline(always)]
    pub fn send(&mut self, header: &Header, payload: Span<'_>) -> Option<NextSlots> {
        self.send_short(header, payload).or_else(|| self.send_long(*header, payload))
    }

    /// The same, if that takes one slot and no more than the writing.
    #[inline(always)]
    pub fn send_short(&mut self, header: &Header, payload: Span<'_>) -> Option<NextSlots> {
        self.producer.try_write(header, payload)
    }

    #[inline(never)]
    fn send_long(&mut self, header: Header, payload: Span<'_>) -> Option<NextSlots> {
        let sent = self.producer.try_write_long(&header, payload) || self.send_any(header, payload);
        sent.then(|| self.producer.next_slots())
    }

    #[inline(never)]
    fn send_any(&mut self, header: Header, payload: Span<'_>) -> bool {
        assert!(payload.len() <= CHUNK_LEN);
        let prefix = Prefix::new(Kind::Frame, payload.len());
        if payload.len() > PAYLOAD_MAX {
            return self.may_borrow(payload.len()) && self.write_bulk(prefix, &header, payload);
        }
        // A ring that is filling up is kept for headers, so that a peer which is busy holds up few injects.
        let pooled = payload.len() > IN_RING_MAX || (payload.len() > LINE && self.producer.is_filling());
        if pooled && self.may_borrow(payload.len()) {
            return self.write_pooled(prefix, &header, payload);
        }
        self.write_in_ring(prefix, &header, payload)
    }

    /// Takes the start of `bytes` as a chunk, adds it to `sent`, and returns how much. The peer may go on to read the
    /// rest of a pulled message in place. That ends with a later push of it, [`Path::cut`] or [`Path::recall`].
    pub fn push(&mut self, lane: u8, bytes: Span<'_>, sent: &Count) -> usize {
        let taken = if lane != Lane::Pull as u8 {
            self.copy_chunk(lane, bytes)
        } else if let Some(read) = self.offers.follow_up(self.producer.offer_line(), sent) {
            return read.min(bytes.len());
        } else {
            let offers = self.offers.chooses(bytes.len(), &self.socket, || self.producer.refresh());
            let taken = if offers { self.offer(lane, bytes) } else { self.copy_chunk(lane, bytes) };
            self.offers.copied(taken == bytes.len());
            taken
        };
        sent.add(taken);
        if taken > 0 && self.notify() { taken } else { 0 }
    }

    /// The first line goes through the ring, so that the peer's engine counts its buffer as touched whatever
    /// becomes of the offer.
    fn offer(&mut self, lane: u8, bytes: Span<'_>) -> usize {
        let prefix = Prefix { lane, ..Prefix::new(Kind::Offer, LINE) };
        let slots = prefix.size() / LINE;
        if !self.producer.reserve(slots) {
            return 0;
        }
        let record_end = self.producer.produced() + slots as u64;
        self.offers.make(self.producer.offer_line(), bytes.skip(LINE), record_end);
        self.producer.write(prefix, &[0; 4], bytes, 0);
        LINE
    }

    /// Whether the peer may read memory that was pushed.
    #[inline]
    pub fn is_offering(&self) -> bool {
        self.offers.is_open()
    }

    /// Ends any offer. The next push says how much of it was read.
    pub fn recall(&mut self, sent: &Count) {
        self.offers.recall(self.producer.offer_line(), sent);
    }

    /// A lane's stream has ended early or starts again.
    pub fn cut(&mut self, lane: u8, sent: &Count) {
        if lane == Lane::Pull as u8 {
            self.offers.cut(self.producer.offer_line(), sent);
        }
    }

    /// Before the engine writes.
    pub fn mark_offer_stale(&mut self) {
        self.offers.mark_stale();
    }

    /// After that: recalls an offer that was not pushed again.
    pub fn review_offer(&mut self, sent: &Count) {
        if self.offers.is_stale() {
            self.recall(sent);
        }
    }

    fn copy_chunk(&mut self, lane: u8, bytes: Span<'_>) -> usize {
        let pooled = bytes.len() > IN_RING_MAX && self.may_borrow(bytes.len());
        // The peer is about to give a chunk back, and that is quicker than the ring.
        if !pooled && bytes.len() > IN_RING_MAX && self.pool.lent() > 0 {
            return 0;
        }
        let bytes = bytes.take(if pooled { CHUNK_LEN } else { PAYLOAD_MAX });
        let prefix = Prefix { lane, ..Prefix::new(Kind::Chunk, bytes.len()) };
        let written = match pooled {
            true => self.write_bulk(prefix, &[0; 4], bytes),
            false => self.write_in_ring(prefix, &[0; 4], bytes),
        };
        if written { bytes.len() } else { 0 }
    }

    #[inline(always)]
    fn write_in_ring(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) -> bool {
        let room = self.producer.reserve(prefix.size() / LINE);
        if room {
            self.producer.write(prefix, header, payload, 0);
        }
        room
    }

    fn may_borrow(&mut self, len: usize) -> bool {
        if !self.pool.has_room(len) {
            self.pool.reclaim(self.producer.refresh());
        }
        self.pool.has_room(len)
    }

    fn write_pooled(&mut self, prefix: Prefix, header: &Header, payload: Span<'_>) -> bool {
        if !self.producer.reserve(1) {
            return false;
        }
        let (offset, place) = self.pool.lend(payload.len(), self.producer.produced() + 1);
        self.copier.copy(place, payload);
        self.producer.write(Prefix { pooled: true, ..prefix }, header, Span::EMPTY, offset as u64);
        // Now rather than before the next copy, where its cache miss would delay that message.
        if self.pool.lent() >= LENT_UNCHECKED && !self.pool.has_recycled() {
            self.pool.reclaim(self.producer.refresh());
        }
        true
    }

    /// If their buffer is being sent again and again, it puts the bytes where they were, and writes only what has changed.
    fn write_bulk(&mut self, prefix: Prefix, header: &Header, bytes: Span<'_>) -> bool {
        let source = bytes.as_ptr().addr();
        if !self.producer.reserve(1) || !self.repeats.keeps(source) {
            return self.write_pooled(prefix, header, bytes);
        }
        let kept = self.pool.find_kept(source).or_else(|| {
            self.pool.reclaim(self.producer.refresh());
            self.pool.find_kept(source)
        });
        let Some((offset, place)) = self.pool.lend_to_keep(bytes, kept, self.producer.produced() + 1) else {
            self.repeats.learn(Outcome::NotInPool);
            return self.write_pooled(prefix, header, bytes);
        };
        let outcome = match kept {
            Some(_) if place.update_from(bytes) => Outcome::Unchanged,
            Some(_) => Outcome::Changed,
            None => {
                place.copy_cold_from(bytes);
                Outcome::NotInPool
            }
        };
        self.repeats.learn(outcome);
        self.producer.write(Prefix { pooled: true, ..prefix }, header, Span::EMPTY, offset as u64);
        true
    }

    /// For a poll that found nothing.
    #[inline(always)]
    pub fn idle(&mut self) {
        self.predictor.found_nothing();
        self.grant_wish();
        if self.pool.was_in_use() {
            self.pool.make_ready(!self.copier.is_bypassing());
        }
    }

    /// Tells the peer of what has been written, unless it is watching. Returns `false` if it has closed
    /// without reading that.
    #[inline(always)]
    pub fn notify(&mut self) -> bool {
        match self.producer.attention() {
            Attention::Watching => true,
            attention => self.alert(attention),
        }
    }

    #[cold]
    fn alert(&mut self, attention: Attention) -> bool {
        match (attention, &self.bell) {
            (Attention::Closed, _) if self.has_closed() => {
                return self.producer.refresh() == self.producer.produced();
            }
            (Attention::Doorbell(bit), Some(bell)) if !bell.ring(bit) => {}
            _ => self.wake(),
        }
        true
    }

    /// Whether the peer has closed its end. One that has died shows only on the socket.
    #[inline]
    pub fn has_closed(&self) -> bool {
        self.producer.has_closed()
    }

    /// Wakes the peer if it has not read all that had been written at the last call, and so is not polling.
    pub fn wake_if_stuck(&mut self) {
        let written = std::mem::replace(&mut self.reviewed, self.producer.produced());
        self.wake_if_short_of(written);
    }

    /// Wakes the peer if it has anything to read.
    pub fn wake_if_behind(&mut self) {
        self.wake_if_short_of(self.producer.produced());
    }

    /// One wake-up will do until the peer has read something.
    fn wake_if_short_of(&mut self, written: u64) {
        let read = self.producer.peek_consumed();
        if read < written && self.woken_at.replace(read) != Some(read) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        // A full socket has wake-ups waiting already, and a closed one shows when it is read.
        let _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }

    /// Whether a poll would do anything.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.consumer.is_ready()
    }

    /// The same, for a link that is polled all the time.
    #[inline(always)]
    pub fn look(&mut self) -> bool {
        self.consumer.await_similar();
        self.is_ready()
    }

    /// Before that: whether not to look this time, since the last poll has just taken a lone record.
    #[inline(always)]
    pub fn skips_look(&mut self, is_allowed: impl FnOnce() -> bool) -> bool {
        self.predictor.skips(is_allowed)
    }

    /// Before a poll of a link that is ready: whether it should stop at one record.
    #[inline(always)]
    pub fn expects_just_one(&mut self, after_post: bool) -> bool {
        self.predictor.is_lone(after_post)
    }

    /// Delivers records, and adds their payloads to `bytes`.
    #[inline(always)]
    pub fn poll(&mut self, receiver: &mut impl Receiver, take: Take, bytes: &Count) -> Result<(), Closed> {
        if take != Take::One {
            self.deliver_backlog(receiver, take, bytes)?;
        } else if let Some((header, payload)) = self.consumer.next_frame() {
            bytes.add(payload.len());
            receiver.frame(&header, payload)?;
        } else {
            self.deliver_long(receiver, bytes)?;
        }
        self.consumer.commit();
        self.grant_wish();
        Ok(())
    }

    #[inline(never)]
    fn deliver_backlog(
        &mut self,
        receiver: &mut impl Receiver,
        take: Take,
        bytes: &Count,
    ) -> Result<(), Closed> {
        let (start, mut records) = (self.consumer.consumed(), 0);
        // Counted too, since a peer could take a record back each time that it was seen.
        for _ in 0..SLOTS {
            if !self.is_ready() || self.consumer.consumed() - start >= SLOTS as u64 {
                break;
            }
            let frames = self.consumer.deliver_run(&self.pool, receiver, bytes)?;
            if frames == 0 && records > 0 && take == Take::UpToOffer && self.consumer.has_offer_next() {
                break;
            }
            records += frames.max(1);
            if frames == 0 {
                self.deliver_long(receiver, bytes)?;
            }
            self.consumer.commit();
        }
        self.predictor.took_all(records > 1);
        Ok(())
    }

    #[inline(never)]
    fn deliver_long(&mut self, receiver: &mut impl Receiver, bytes: &Count) -> Result<(), Closed> {
        let mut next = self.consumer.next()?;
        if next.as_ref().is_some_and(|record| record.prefix.kind == Kind::Wrap) {
            next = self.consumer.next()?;
        }
        let Some(record) = next else { return Ok(()) };
        let (lane, payload) = (record.prefix.lane, self.consumer.payload(&record, &self.pool)?);
        bytes.add(payload.len());
        self.consumer.fetch_next();
        match record.prefix.kind {
            Kind::Frame => receiver.frame(&record.header, payload),
            Kind::Chunk => deliver_chunk(receiver, lane, payload),
            Kind::Offer => {
                deliver_chunk(receiver, lane, payload)?;
                receiver.chunk(lane, |place| {
                    let read = self.reader.read(self.consumer.offer_line(), place, &self.socket);
                    bytes.add(read);
                    read
                })
            }
            Kind::Wrap => Ok(()),
            Kind::Goodbye | Kind::Note => Err(Closed::Broken("a malformed record")),
        }
    }

    /// Wakes a peer that sleeps until we have made room. A poll that finds nothing must still do this.
    #[inline]
    fn grant_wish(&self) {
        if self.consumer.take_wish() {
            self.wake();
        }
    }

    /// From now on we poll this link without being told.
    ///
    /// Watching `loosely` spares the peer a fence per record, which would have it wait for each cache
    /// line in turn. The price is that a record still in its store buffer when we look away rings no
    /// bell, so the ring must be looked at again once that has surely drained. It is done only if
    /// [`MAY_WATCH_LOOSELY`](super::MAY_WATCH_LOOSELY).
    pub fn watch(&self, loosely: bool) {
        self.consumer.watch(loosely);
    }

    /// From now on the peer rings `bit` of our doorbell. Returns `false` if records came in before that.
    pub fn look_away(&self, bit: usize) -> bool {
        self.consumer.look_away(bit);
        self.grant_wish();
        !self.is_ready()
    }

    /// Asks the peer to wake us when it has made room. Returns `false` if it already has made some.
    pub fn want_room(&mut self) -> bool {
        self.producer.want_room() && !self.offers.is_answered(self.producer.offer_line())
    }

    /// For when the socket is readable: takes the wake-ups, and says if the peer is gone. The ring must
    /// be polled after this, whatever it returns.
    pub fn check_socket(&self) -> Result<(), Closed> {
        let read = rustix::io::read(&self.socket, &mut [0; 256]);
        match !matches!(read, Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) || self.has_closed() {
            false => Ok(()),
            true if self.consumer.heard_goodbye() => Err(Closed::Goodbye),
            true => Err(Closed::Lost),
        }
    }

    /// Makes the coming hang-up a goodbye.
    pub fn say_goodbye(&self) {
        self.producer.say_goodbye();
    }

    /// Says goodbye now. The link ends when the peer hangs up.
    pub fn shut_down(&self) {
        self.say_goodbye();
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
    }
}

/// The peer can still read what it was sent.
impl Drop for Path {
    fn drop(&mut self) {
        // A forked child's copy must not speak for its parent.
        if !self.birth.is_inherited() {
            self.recall(&Count::default());
            self.consumer.close();
        }
    }
}

impl AsFd for Path {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
