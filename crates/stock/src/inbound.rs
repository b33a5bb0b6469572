//! From the peer's bytes to the engine's frames and chunks.
//!
//! Each frame becomes a few steps. A step either is done or changes nothing, so it can wait for more bytes or for
//! the engine.

use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, MESSAGE_OVERHEAD};
use ripstop_engine::translation::{CreditKind, Frame, answer_cost, encode_segments};
use ripstop_engine::{Engine, Label, Lane, Remote, Reporter, Violation};
use ripstop_link::Fault;
use ripstop_memory::{Span, SpanMut};

use crate::driver::{Streams, Unread};
use crate::translator::{
    Announced, Answer, Awaited, Clearance, Deferred, Fate, Flow, Owed, Stop, Translator,
};
use crate::wire::{Head, Segments, total};

/// A read may meet a long payload, whose bytes are then copied twice. Up to here that is cheaper than a second call.
const STAGING_LEN: usize = 36 << 10;
/// With this much of a payload to come, it is read straight into its place.
const DIRECT_MIN: usize = 2048;
/// How far such a read goes past its payload: enough for the next head, and a short frame or two.
const LOOKAHEAD: usize = 512;
/// Reads per turn, so that one busy peer cannot starve the others.
const READS_MAX: usize = 16;

/// Where bytes land before it is known what they are. One serves all of an endpoint's connections.
#[derive(Default)]
pub struct Staging(Vec<u8>);

impl Staging {
    fn bytes(&mut self) -> Option<&mut [u8]> {
        self.0.try_reserve_exact(STAGING_LEN - self.0.len()).ok()?;
        self.0.resize(STAGING_LEN, 0);
        Some(&mut self.0)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Step {
    Message {
        label: Label,
        len: usize,
        confirm: bool,
    },
    /// With no `index` the peer has not announced it, and its payload is next in the stream.
    Announce {
        label: Label,
        len: usize,
        index: Option<u8>,
        confirm: bool,
    },
    /// The payload of an announced message is next.
    Collect {
        handle: u64,
    },
    /// With no `remote`, the engine has been given its segments.
    Write {
        remote: Option<Remote>,
        len: usize,
        data: Option<u64>,
        confirm: bool,
    },
    Read {
        remote: Option<Remote>,
        len: usize,
    },
    /// Has the engine answer in its turn.
    Sync(Answer),
    /// Nothing may be delivered after a request that has been turned down.
    Check,
    Reply {
        len: usize,
        whole: usize,
    },
    Chunks {
        lane: Lane,
        left: usize,
    },
    Skip {
        left: usize,
    },
}

enum Outcome {
    /// The step is done, and these come next.
    Done([Option<Step>; 3]),
    NeedsBytes,
    NeedsEngine,
}

const DONE: Outcome = Outcome::Done([None; 3]);

fn then(step: Option<Step>) -> Outcome {
    Outcome::Done([step, None, None])
}

fn chunks(lane: Lane, left: usize) -> Option<Step> {
    (left > 0).then_some(Step::Chunks { lane, left })
}

fn skip(left: usize) -> Option<Step> {
    (left > 0).then_some(Step::Skip { left })
}

/// How much of a payload goes in the engine's frame, and how much follows in chunks.
fn split(len: usize) -> (usize, usize) {
    if len > FRAME_PAYLOAD_MAX { (0, len) } else { (len, 0) }
}

/// The frame that `plain` makes, or its listed form.
fn access(remote: Option<Remote>, plain: impl FnOnce(Remote) -> Frame) -> Frame {
    let frame = plain(remote.unwrap_or(Remote { key: 0, address: 0 }));
    if remote.is_some() { frame } else { frame.listed() }
}

impl Translator {
    /// Delivers some of what has arrived, and returns whether anything had. [`Engine::transmit`] must follow.
    pub fn receive<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        streams: &mut impl Streams,
        staging: &mut Staging,
    ) -> Result<bool, Stop> {
        let mut moved = self.flow == Flow::Woken;
        if moved {
            self.flow = Flow::Reading;
            let unread = std::mem::take(&mut self.unread);
            self.digest(engine, streams, &unread)?;
        }
        // With no memory the bytes stay in the kernel, which holds the peer back.
        let Some(staging) = staging.bytes() else { return Ok(moved) };
        for _ in 0..READS_MAX {
            let (got, asked) = match self.steps.front() {
                _ if self.is_paused() => break,
                Some(&Step::Chunks { lane, left }) if left >= DIRECT_MIN => {
                    self.read_direct(engine, streams, (lane, left), &mut staging[..LOOKAHEAD])?
                }
                _ => {
                    let kept = self.unread.len();
                    let got = streams.read_some(self.path, SpanMut::EMPTY, &mut staging[kept..]);
                    let got = got.map_err(|unread| self.stop_for(unread))?;
                    if got > 0 {
                        staging[..kept].copy_from_slice(&self.unread);
                        self.digest(engine, streams, &staging[..kept + got])?;
                    }
                    (got, STAGING_LEN - kept)
                }
            };
            moved |= got > 0;
            if got < asked {
                break;
            }
        }
        self.write_deferred(streams);
        Ok(moved)
    }

    fn stop_for(&self, unread: Unread) -> Stop {
        match unread {
            Unread::Ended(Fault::HungUp) if self.steps.is_empty() && self.unread.is_empty() => Stop::Closed,
            Unread::Ended(fault) => Stop::Failed(fault),
            Unread::Unwritable => unreachable!("our own memory can be written"),
        }
    }

    /// Returns how many bytes came, and how many could have.
    fn read_direct<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        streams: &mut impl Streams,
        (lane, left): (Lane, usize),
        lookahead: &mut [u8],
    ) -> Result<(usize, usize), Stop> {
        let (mut outcome, mut landed, mut asked) = (Ok(0), 0, 0);
        engine.handle_chunk(self.link, lane, |place| {
            let place = place.take(left);
            let beyond = if place.len() == left { lookahead.len() } else { 0 };
            outcome = streams.read_some(self.path, place, &mut lookahead[..beyond]);
            (landed, asked) = (outcome.unwrap_or(0).min(place.len()), place.len() + beyond);
            landed
        })?;
        if outcome == Err(Unread::Unwritable) {
            engine.handle_unwritable(self.link, lane);
            return Ok((0, 0));
        }
        let got = outcome.map_err(|unread| self.stop_for(unread))?;
        streams.count_payload(landed);
        self.replace_step([chunks(lane, left - landed), None, None]);
        self.digest(engine, streams, &lookahead[..got - landed])?;
        Ok((got, asked))
    }

    fn replace_step(&mut self, next: [Option<Step>; 3]) {
        self.steps.pop_front();
        next.into_iter().rev().flatten().for_each(|step| self.steps.push_front(step));
    }

    /// Takes as much of `bytes` as it can, and keeps the rest.
    fn digest<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        streams: &mut impl Streams,
        mut bytes: &[u8],
    ) -> Result<(), Stop> {
        self.unread.clear();
        while self.flow == Flow::Reading {
            let Some(&step) = self.steps.front() else {
                let Some(head) = Head::take(&mut bytes)? else { break };
                self.plan(engine, head)?;
                continue;
            };
            let before = bytes.len();
            match self.take_step(engine, step, &mut bytes)? {
                Outcome::Done(next) => self.replace_step(next),
                Outcome::NeedsBytes => break,
                Outcome::NeedsEngine => self.flow = Flow::Paused,
            }
            streams.count_payload(before - bytes.len());
        }
        if self.flow == Flow::Discarding {
            self.steps.clear();
            return Ok(());
        }
        self.unread.try_reserve(bytes.len()).or(Err(Stop::Failed(Fault::Shortage)))?;
        self.unread.extend_from_slice(bytes);
        Ok(())
    }

    fn give<R: Reporter>(
        &self,
        engine: &mut Engine<R>,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Violation> {
        engine.handle_frame(self.link, &frame.encode(), payload.into())
    }

    /// Returns where an access goes, if that is one segment, and otherwise gives the engine the list. Segments with no
    /// bytes are left out, unless there are no others.
    fn aim<R: Reporter>(
        &self,
        engine: &mut Engine<R>,
        segments: &Segments,
    ) -> Result<Option<Remote>, Violation> {
        let most = if total(segments) == 0 { 1 } else { segments.len() };
        let used = segments.iter().flatten().copied().filter(|it| it.len > 0 || most == 1).take(most);
        if used.clone().count() == 1 {
            return Ok(used.last().map(|only| only.remote));
        }
        let mut payload = Vec::new();
        encode_segments(used, &mut payload);
        self.give(engine, Frame::Segments, &payload).map(|()| None)
    }

    fn plan<R: Reporter>(&mut self, engine: &mut Engine<R>, head: Head) -> Result<(), Violation> {
        match head {
            Head::Message { label, len, confirm } => {
                self.steps.push_back(Step::Message { label, len, confirm })
            }
            Head::Ready { index, .. } if self.announced.iter().any(|it| it.index == Some(index)) => {
                return Err(Violation("one announcement twice"));
            }
            Head::Ready { label, len, index, confirm } => {
                self.steps.push_back(Step::Announce { label, len, index: Some(index), confirm })
            }
            Head::Data { index, len } => {
                let is_it = |it: &&mut Announced| it.index == Some(index) && it.clearance == Clearance::Sent;
                let message = self.announced.iter_mut().find(is_it).filter(|message| message.len == len);
                let message = message.ok_or(Violation("a payload that was not asked for"))?;
                message.index = None;
                self.steps.push_back(Step::Collect { handle: message.handle });
            }
            Head::Write { ref segments, data, confirm } => {
                let remote = self.aim(engine, segments)?;
                self.steps.push_back(Step::Write { remote, len: total(segments), data, confirm });
            }
            Head::Read { ref segments } => {
                let remote = self.aim(engine, segments)?;
                self.steps.push_back(Step::Read { remote, len: total(segments) });
            }
            Head::Clear { index } => {
                let offer = self.offers.iter_mut().find(|offer| offer.index == index && !offer.is_cleared);
                let offer = offer.ok_or(Violation("a request for a message that was not announced"))?;
                offer.is_cleared = true;
                match (offer.send, offer.len) {
                    (_, 0) => self.deferred.push_back(Deferred::EmptyData { index }),
                    (send, len) => {
                        self.give(engine, Frame::Pull { send, receive: index.into(), len }, &[])?
                    }
                }
            }
            // An answer cannot come before all of its request has left.
            Head::Ack | Head::Response { .. } if self.awaited.len() == 1 && self.is_last_awaited_leaving => {
                return Err(Violation("an answer to a request that has not left"));
            }
            Head::Ack => match self.awaited.pop_front() {
                Some(Awaited::Ack) => self.give(engine, Frame::Ack { count: 1 }, &[])?,
                Some(Awaited::Done { send }) => self.give(engine, Frame::Done { send }, &[])?,
                _ => return Err(Violation("an acknowledgement of nothing")),
            },
            Head::Response { len } => match self.awaited.pop_front() {
                Some(Awaited::Response { len: asked, whole }) if asked == len => match whole {
                    0..=FRAME_PAYLOAD_MAX => self.steps.push_back(Step::Reply { len, whole }),
                    _ => self.steps.extend(chunks(Lane::Answer, len)),
                },
                _ => return Err(Violation("bytes that no read asked for")),
            },
        }
        Ok(())
    }

    fn take_step<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        step: Step,
        bytes: &mut &[u8],
    ) -> Result<Outcome, Violation> {
        match step {
            Step::Message { label, len, confirm } => self.take_message(engine, (label, len, confirm), bytes),
            Step::Announce { label, len, index, confirm } => {
                if !self.spend(engine, CreditKind::Announcements, 1)? {
                    return Ok(Outcome::NeedsEngine);
                }
                self.announcements += 1;
                let (handle, deferred) = (self.announcements, index.is_none() && len > FRAME_PAYLOAD_MAX);
                let (clearance, fate) = (Clearance::NotDue, Fate::Undecided);
                self.announced.push(Announced { handle, len, confirm, index, clearance, fate });
                self.give(engine, Frame::Announce { label, len, send: handle, deferred }, &[])?;
                Ok(then(index.is_none().then_some(Step::Collect { handle })))
            }
            Step::Collect { handle } => self.collect(engine, handle),
            Step::Write { remote, len, data, confirm } => {
                let (short, long) = split(len);
                if bytes.len() < short {
                    return Ok(Outcome::NeedsBytes);
                } else if !self.expect_answer(confirm.then_some(Answer::Ack), 0) {
                    return Ok(Outcome::NeedsEngine);
                }
                self.give(
                    engine,
                    access(remote, |remote| Frame::Write { remote, len, data }),
                    bytes.split_off(..short).unwrap_or_default(),
                )?;
                Ok(Outcome::Done([chunks(Lane::Request, long), Some(Step::Check), None]))
            }
            Step::Read { remote, len } if self.expect_answer(Some(Answer::Response { len }), len) => self
                .give(engine, access(remote, |remote| Frame::Read { remote, len }), &[])
                .map(|()| then(Some(Step::Check))),
            Step::Sync(head) if self.expect_answer(Some(head), 0) => {
                self.give(engine, Frame::Sync, &[]).map(|()| DONE)
            }
            Step::Read { .. } | Step::Sync(_) => Ok(Outcome::NeedsEngine),
            Step::Check => {
                if engine.last_denial(self.link).is_some() {
                    self.flow = Flow::Discarding;
                }
                Ok(DONE)
            }
            Step::Reply { len, whole } => match bytes.split_off(..len) {
                Some(payload) if len == whole => self.give(engine, Frame::Reply, payload).map(|()| DONE),
                Some(half) => {
                    self.first_half.extend_from_slice(half);
                    if self.first_half.len() == whole {
                        self.give(engine, Frame::Reply, &self.first_half)?;
                        self.first_half.clear();
                    }
                    Ok(DONE)
                }
                None => Ok(Outcome::NeedsBytes),
            },
            Step::Chunks { .. } | Step::Skip { .. } if bytes.is_empty() => Ok(Outcome::NeedsBytes),
            Step::Chunks { lane, left } => {
                let mut copied = 0;
                engine.handle_chunk(self.link, lane, |place| {
                    copied = place.copy_from(Span::from(*bytes).take(left));
                    copied
                })?;
                *bytes = &bytes[copied..];
                Ok(then(chunks(lane, left - copied)))
            }
            Step::Skip { left } => {
                let skipped = left.min(bytes.len());
                *bytes = &bytes[skipped..];
                Ok(then(skip(left - skipped)))
            }
        }
    }

    /// A message that there is no credit for is announced, so that a posted receive can take it all the same.
    fn take_message<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        (label, len, confirm): (Label, usize, bool),
        bytes: &mut &[u8],
    ) -> Result<Outcome, Violation> {
        let ((short, long), cost) = (split(len), len + MESSAGE_OVERHEAD);
        let credit = &self.credit[CreditKind::Bytes as usize];
        if credit.available < cost && (long > 0 || credit.refused) {
            return Ok(then(Some(Step::Announce { label, len, index: None, confirm })));
        } else if bytes.len() < short {
            return Ok(Outcome::NeedsBytes);
        } else if !self.may_expect_answer(0) || !self.spend(engine, CreditKind::Bytes, cost)? {
            return Ok(Outcome::NeedsEngine);
        } else if confirm {
            self.expect_answer(Some(Answer::Ack), 0);
        }
        self.give(
            engine,
            Frame::Message { label, len, confirm },
            bytes.split_off(..short).unwrap_or_default(),
        )?;
        Ok(then(chunks(Lane::Request, long)))
    }

    fn collect<R: Reporter>(&mut self, engine: &mut Engine<R>, handle: u64) -> Result<Outcome, Violation> {
        let place = self
            .announced
            .iter()
            .position(|it| it.handle == handle)
            .expect("it is kept until it is collected");
        let Announced { len, confirm, fate, .. } = self.announced[place];
        let ack = confirm.then_some(Answer::Ack);
        Ok(match fate {
            Fate::Pulled { receive, len: wanted } => {
                self.announced[place].fate = Fate::Delivered;
                self.give(engine, Frame::Begin { receive, len: wanted }, &[])?;
                Outcome::Done([chunks(Lane::Pull, wanted), skip(len - wanted), ack.map(Step::Sync)])
            }
            Fate::Unwanted => {
                self.announced.swap_remove(place);
                Outcome::Done([skip(len), ack.map(Step::Sync), None])
            }
            Fate::Unmatched
                if len <= self.held_max
                    && self.may_expect_answer(0)
                    && self.spend(engine, CreditKind::Bytes, len + MESSAGE_OVERHEAD)? =>
            {
                self.announced.swap_remove(place);
                self.expect_answer(ack, 0);
                self.give(engine, Frame::Body { send: handle, len }, &[])?;
                then(chunks(Lane::Request, len))
            }
            Fate::Undecided | Fate::Unmatched => Outcome::NeedsEngine,
            Fate::Delivered => unreachable!("a message is collected once"),
        })
    }

    /// Returns whether there was the credit. If not, the engine is asked for more.
    fn spend<R: Reporter>(
        &mut self,
        engine: &mut Engine<R>,
        kind: CreditKind,
        cost: usize,
    ) -> Result<bool, Violation> {
        let credit = &mut self.credit[kind as usize];
        if credit.afford(cost) {
            credit.available -= cost;
            return Ok(true);
        }
        if let Some(amount) = credit.unsent_ask.take() {
            self.give(engine, Frame::Starved { kind, amount }, &[])?;
        }
        Ok(false)
    }

    fn may_expect_answer(&self, len: usize) -> bool {
        self.answer_window >= answer_cost(len)
    }

    /// Before the engine is given a request whose answer brings `len` bytes. Returns whether it has room for that.
    fn expect_answer(&mut self, head: Option<Answer>, len: usize) -> bool {
        let has_room = self.may_expect_answer(len);
        if has_room {
            self.answer_window -= answer_cost(len);
            self.owed.push_back(Owed { head, left: len, cost: answer_cost(len) });
        }
        has_room
    }
}
