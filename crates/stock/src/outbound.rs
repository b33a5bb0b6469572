//! From the engine's frames and chunks to the peer's bytes.

use ripstop_engine::translation::{Frame, decode_segments};
use ripstop_engine::{Header, Lane, Remote, Unreadable};
use ripstop_memory::Span;

use crate::driver::Streams;
use crate::translator::{Answer, Awaited, Clearance, Cut, Deferred, Fate, Flow, Offer, Translator};
use crate::wire::{Head, Segment, Segments};

fn one(remote: Remote, len: usize) -> Segments {
    [Some(Segment { remote, len }), None, None, None]
}

impl From<Answer> for Head {
    fn from(answer: Answer) -> Head {
        match answer {
            Answer::Ack => Head::Ack,
            Answer::Response { len } => Head::Response { len },
        }
    }
}

impl Translator {
    /// See [`Sink::send`](ripstop_engine::Sink::send). A control frame is always taken, or it would hold up the
    /// payload that it waits behind.
    pub fn send(&mut self, streams: &mut impl Streams, header: &Header, payload: Span<'_>) -> bool {
        let frame = Frame::decode(header).expect("the engine wrote it");
        let (head, awaited) = match frame {
            Frame::Message { label, len, confirm } => {
                (Head::Message { label, len, confirm }, confirm.then_some(Awaited::Ack))
            }
            Frame::Write { remote, len, data } => {
                (Head::Write { segments: one(remote, len), data, confirm: true }, Some(Awaited::Ack))
            }
            Frame::Put { remote, len, data } => {
                (Head::Write { segments: one(remote, len), data, confirm: false }, None)
            }
            Frame::Read { remote, len } => {
                (Head::Read { segments: one(remote, len) }, Some(Awaited::Response { len, whole: len }))
            }
            Frame::Segments => {
                decode_segments(payload, &mut self.segments).expect("the engine wrote it");
                return true;
            }
            Frame::Listed { verb, len, confirm } => {
                return self.start_listed(streams, (verb, len, confirm), payload);
            }
            Frame::Announce { label, len, send, .. } => {
                // Stock's tables have no place 0.
                let Some(index) = (1..=u8::MAX).find(|&index| self.offers.iter().all(|it| it.index != index))
                else {
                    return false;
                };
                let sent = self.start(
                    streams,
                    Lane::Request,
                    Head::Ready { label, len, index, confirm: true },
                    payload,
                );
                self.offers.extend(sent.then_some(Offer { send, len, index, is_cleared: false }));
                return sent;
            }
            Frame::Begin { receive: index, .. } => return self.start_data(streams, index as u8),
            Frame::Ack { count } => return self.acknowledge(streams, count),
            Frame::Reply => return self.answer(streams, payload),
            control => {
                self.take_control(streams, control);
                return true;
            }
        };
        self.start(streams, Lane::Request, head, payload) && {
            self.await_answer(awaited);
            true
        }
    }

    /// See [`Sink::push`](ripstop_engine::Sink::push).
    pub fn push(
        &mut self,
        streams: &mut impl Streams,
        lane: Lane,
        bytes: Span<'_>,
    ) -> Result<usize, Unreadable> {
        if self.cut.is_some() {
            // Answers are dropped, since the peer learns of their fate from the cut.
            let dropped = if lane == Lane::Answer { bytes.len() } else { 0 };
            self.answered(lane, dropped);
            return Ok(dropped);
        }
        if lane == Lane::Answer && self.owed[0].head.is_some() && !self.answer(streams, Span::EMPTY) {
            return Ok(0);
        }
        assert!(matches!(self.leaving, Some((own, left)) if own == lane && bytes.len() <= left));
        let Some(room) = self.room_in_frame(streams) else { return Ok(0) };
        let taken = streams.write_some(self.path, bytes.take(room))?;
        self.answered(lane, taken);
        self.advance(streams, taken);
        Ok(taken)
    }

    /// The engine has given up the memory of its operations, and so will finish no payload that has begun.
    pub fn close(&mut self, streams: &mut impl Streams) {
        if self.leaving.is_some() {
            self.end_stream(streams, Cut::Closing);
        }
    }

    /// Ends our direction after what has been written.
    pub fn end_stream(&mut self, streams: &mut impl Streams, cut: Cut) {
        if self.cut.is_none() {
            self.cut = Some(cut);
            streams.end_stream(self.path);
        }
    }

    /// Writes a head with the start of its payload, unless another payload is leaving.
    fn start(&mut self, streams: &mut impl Streams, lane: Lane, head: Head, payload: Span<'_>) -> bool {
        let is_free = self.cut.is_none() && self.leaving.is_none();
        let sent = is_free && streams.write(self.path, head.encode(self.serial).as_ref(), payload);
        if sent {
            let left = head.payload_len() - payload.len();
            (self.serial, self.leaving) = (self.serial.wrapping_add(1), (left > 0).then_some((lane, left)));
        }
        sent
    }

    fn advance(&mut self, streams: &mut impl Streams, written: usize) {
        self.leaving = self.leaving.map(|(lane, left)| (lane, left - written)).filter(|&(_, left)| left > 0);
        if self.leaving.is_none() {
            self.is_last_awaited_leaving = false;
            self.write_deferred(streams);
        }
    }

    pub(crate) fn await_answer(&mut self, awaited: Option<Awaited>) {
        self.awaited.extend(awaited);
        self.is_last_awaited_leaving = awaited.is_some() && self.leaving.is_some();
    }

    fn start_data(&mut self, streams: &mut impl Streams, index: u8) -> bool {
        let place =
            self.offers.iter().position(|offer| offer.index == index).expect("only an offer is cleared");
        let Offer { send, len, .. } = self.offers[place];
        let sent = self.start(streams, Lane::Pull, Head::Data { index, len }, Span::EMPTY);
        if sent {
            self.offers.swap_remove(place);
            self.await_answer(Some(Awaited::Done { send }));
        }
        sent
    }

    pub(crate) fn write_deferred(&mut self, streams: &mut impl Streams) {
        while let Some(&deferred) = self.deferred.front() {
            match deferred {
                Deferred::EmptyData { index } if self.start_data(streams, index) => {}
                Deferred::Clear { index }
                    if self.start(streams, Lane::Pull, Head::Clear { index }, Span::EMPTY) =>
                {
                    let message = self.announced.iter_mut().find(|it| it.index == Some(index));
                    message.expect("it is kept until its payload comes").clearance = Clearance::Sent;
                }
                _ => return,
            }
            self.deferred.pop_front();
        }
    }

    /// Gives the next so many requests their answers, which bring no bytes.
    fn acknowledge(&mut self, streams: &mut impl Streams, count: usize) -> bool {
        let (mut bytes, mut serial) = (Vec::new(), self.serial);
        for head in self.owed.iter().take(count).filter_map(|owed| owed.head) {
            bytes.extend_from_slice(Head::from(head).encode(serial).as_ref());
            serial = serial.wrapping_add(1);
        }
        let is_needless = bytes.is_empty() || self.cut.is_some();
        let sent = is_needless || (self.leaving.is_none() && streams.write(self.path, &bytes, Span::EMPTY));
        if sent {
            self.serial = serial;
            (0..count).for_each(|_| self.answered(Lane::Answer, 0));
        }
        sent
    }

    /// Writes the head of a read's answer, with its bytes if they are few.
    fn answer(&mut self, streams: &mut impl Streams, payload: Span<'_>) -> bool {
        let head = self.owed[0].head.expect("a read's answer begins once");
        let sent = self.cut.is_some() || self.start(streams, Lane::Answer, head.into(), payload);
        if sent {
            self.owed[0].head = None;
            self.answered(Lane::Answer, payload.len());
        }
        sent
    }

    /// So many more bytes of a lane are done with.
    fn answered(&mut self, lane: Lane, len: usize) {
        if lane != Lane::Answer {
            return;
        }
        self.owed[0].left -= len;
        if let Some(owed) = self.owed.pop_front_if(|owed| owed.left == 0) {
            self.answer_window += owed.cost;
            self.wake();
        }
    }

    fn take_control(&mut self, streams: &mut impl Streams, frame: Frame) {
        match frame {
            Frame::Grant { kind, amount } => {
                self.credit[kind as usize].on_grant(amount);
                self.wake();
            }
            Frame::Unmatched { send } => self.decide(streams, send, Fate::Unmatched),
            Frame::Pull { send, len: 0, .. } => self.decide(streams, send, Fate::Undecided),
            Frame::Pull { send, receive, len } => self.decide(streams, send, Fate::Pulled { receive, len }),
            Frame::Done { send } => self.decide(streams, send, Fate::Unwanted),
            Frame::Deny { denial } => {
                self.answered(Lane::Answer, self.owed[0].left);
                self.end_stream(streams, Cut::Denied(denial));
            }
            Frame::Cut => self.end_stream(streams, Cut::TakenBack),
            Frame::Withdraw { send } => {
                let is_leaving =
                    self.is_last_awaited_leaving && self.awaited.back() == Some(&Awaited::Done { send });
                if is_leaving || self.offers.iter().any(|offer| offer.send == send) {
                    self.end_stream(streams, Cut::TakenBack);
                }
            }
            // The bytes of an abandoned read come all the same, and the engine drops them.
            Frame::Abandon { .. } | Frame::Closing => {}
            _ => unreachable!("{frame:?} is not written on a translated link"),
        }
    }

    /// The engine has said what becomes of a message. One whose payload it holds by now is no longer here.
    fn decide(&mut self, streams: &mut impl Streams, handle: u64, fate: Fate) {
        let Some(place) = self.announced.iter().position(|it| it.handle == handle) else { return };
        let message = &mut self.announced[place];
        match (message.fate, fate) {
            (Fate::Delivered, Fate::Unwanted) => drop(self.announced.swap_remove(place)),
            (Fate::Delivered, _) => {
                self.end_stream(streams, Cut::Abandoned);
                (self.steps, self.unread) = Default::default();
                self.flow = Flow::Discarding;
            }
            _ => {
                message.fate = fate;
                if let (Some(index), Clearance::NotDue, Fate::Pulled { .. } | Fate::Unwanted) =
                    (message.index, message.clearance, fate)
                {
                    message.clearance = Clearance::Deferred;
                    self.deferred.push_back(Deferred::Clear { index });
                    self.write_deferred(streams);
                }
                self.wake();
            }
        }
    }
}
