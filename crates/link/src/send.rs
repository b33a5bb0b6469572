//! Writing a link's records, for the first time and again.

use std::time::Duration;

use ripstop_engine::{Debt, Engine, Header, Held, Lane, Loan, Reporter, Unreadable};
use ripstop_memory::Span;

use crate::config::EARLY_MAX;
use crate::context::Context;
use crate::control::Control;
use crate::driver::{Closed, Driver, PathId};
use crate::link::{Kind, Link, Reason, State};
use crate::outbound::{Body, Record, frame_len};

/// The most that is copied for one chunk.
const COPY_MAX: usize = 1 << 20;
/// Bytes that are sent again are first checked for being readable, so this bounds that work for a path with little room.
const RESENT_MAX: usize = 128 << 10;
/// A socket would take a whole transfer at once. Given out a few at a time, stripes follow the speed that each
/// network shows meanwhile.
const STRIPES_AHEAD: usize = 3;
/// A program whose polls are closer than this does nothing else.
const BRISK: Duration = Duration::from_micros(5);
const LINE: usize = 64;

#[cold]
fn send_seek(driver: &mut impl Driver, path: PathId, number: u64) -> bool {
    driver.send(path, &Control::Seek { number }.encode(), Span::EMPTY)
}

impl Link {
    #[inline]
    fn is_writable(&self) -> bool {
        let outbound = &self.outbound;
        !self.paths.is_empty() && outbound.next == outbound.end && outbound.end - outbound.acked < self.window
    }

    /// Makes `number` that of the next record on a path. Returns whether there was room to say so.
    #[inline]
    fn seek(&mut self, driver: &mut impl Driver, index: usize, number: u64) -> bool {
        let path = &mut self.paths[index];
        if path.sending != number && send_seek(driver, path.id, number) {
            path.sending = number;
        }
        path.sending == number
    }

    #[inline]
    pub(crate) fn send<D: Driver>(
        &mut self,
        cx: &mut Context<'_, D>,
        header: &Header,
        payload: Span<'_>,
        written: impl FnOnce(&mut D),
    ) -> bool {
        if self.kind == Kind::Plain || !self.is_writable() {
            std::hint::cold_path();
            return self.send_unnumbered(cx, *header, payload).then(|| written(cx.driver)).is_some();
        }
        let sent = self.outbound.reserve_frame(payload.len()) && self.write_frame(cx, header, payload);
        if sent {
            written(cx.driver);
            self.outbound.keep_frame(header, payload);
            (self.outbound.next, self.paths[0].sending) = (self.outbound.end, self.outbound.end);
        }
        sent
    }

    /// It is kept as a header and a chunk, which take the same numbers and fit any path that may have to send them again.
    #[inline(never)]
    pub(crate) fn send_long<D: Driver>(
        &mut self,
        cx: &mut Context<'_, D>,
        header: &Header,
        payload: Span<'_>,
        written: impl FnOnce(&mut D),
    ) -> bool {
        if !self.is_writable() || !self.is_established() || !cx.driver.takes_long_frames(self.paths[0].id) {
            return false;
        }
        if self.kind == Kind::Plain {
            return self.send(cx, header, payload, written);
        }
        let has_room = self.outbound.reserve_frame(0) && self.outbound.reserve_chunk();
        let Some(mut copy) = cx.common.spares.take(payload.len()).filter(|_| has_room) else { return false };
        let sent = self.write_frame(cx, header, payload);
        if sent {
            written(cx.driver);
            copy.clear();
            payload.append_to(&mut copy);
            self.outbound.keep_frame(header, Span::EMPTY);
            self.outbound.keep_chunk(Lane::Request as u8, payload.len(), Body::Copied(copy));
            (self.outbound.next, self.paths[0].sending) = (self.outbound.end, self.outbound.end);
        }
        sent
    }

    /// Gives the first path a frame that is then to be kept.
    #[inline(always)]
    fn write_frame(&mut self, cx: &mut Context<'_, impl Driver>, header: &Header, payload: Span<'_>) -> bool {
        if self.inbound.unacknowledged() >= cx.common.config.sizes.piggyback {
            self.acknowledge(cx);
        }
        self.inbound.in_dialogue = true;
        self.mark_busy(cx);
        self.seek(cx.driver, 0, self.outbound.end) && cx.driver.send(self.paths[0].id, header, payload)
    }

    /// Before the welcome a few frames are kept, since another path may have to take them.
    #[inline(never)]
    fn send_unnumbered(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        header: Header,
        payload: Span<'_>,
    ) -> bool {
        match &mut self.state {
            State::Dialling(dial) if !dial.awaits_welcome() => {
                let cost = dial.early_cost
                    + LINE
                    + if payload.len() > 24 { payload.len().next_multiple_of(LINE) } else { 0 };
                if cost > EARLY_MAX || !self.outbound.reserve_frame(payload.len()) {
                    return false;
                }
                dial.early_cost = cost;
                self.outbound.keep_frame(&header, payload);
                self.write_early(cx);
                true
            }
            State::Dialling(_) | State::Ended(_) => false,
            _ if self.kind == Kind::Plain && self.outbound.next == self.outbound.end => {
                self.mark_busy(cx);
                cx.driver.send(self.paths[0].id, &header, payload)
            }
            _ => false,
        }
    }

    /// The dial that takes frames behind its hello, if it has got that far.
    fn early_path(&self) -> Option<PathId> {
        let attempt = self.addresses.first()?.attempt.as_ref()?;
        (attempt.early.is_some() && attempt.dialer.may_send_frames()).then_some(attempt.path)
    }

    pub(crate) fn write_early(&mut self, cx: &mut Context<'_, impl Driver>) {
        let Some(path) = self.early_path().filter(|_| !self.is_established()) else { return };
        let Some(sent) = self.addresses[0].attempt.as_mut().and_then(|attempt| attempt.early.as_mut()) else {
            return;
        };
        while *sent < self.outbound.end
            && let Ok(Record::Frame(header, payload)) = self.outbound.record(*sent)
            && cx.driver.send(path, &header, payload.into())
        {
            *sent += frame_len(payload.len());
        }
        if self.owed > 0 {
            cx.driver.owe(path);
        }
    }

    pub(crate) fn push(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable> {
        let sizes = cx.common.config.sizes;
        if !self.is_writable() || !self.outbound.reserve_chunk() {
            return Ok(0);
        }
        self.mark_busy(cx);
        let position = loan.and_then(|loan| loan.position).filter(|_| self.may_move_ahead());
        if self.kind == Kind::Plain {
            return cx.driver.push(self.paths[0].id, lane as u8, bytes, position);
        }
        let loan = loan.filter(|_| bytes.len() > sizes.copied);
        let striped = self.kind == Kind::Striped && self.paths.len() > 1 && 2 * bytes.len() >= sizes.stripe;
        let (index, bytes) = match (striped, loan) {
            (true, _) => (self.quickest_path(cx, sizes.stripe.min(bytes.len())), bytes.take(sizes.stripe)),
            (false, Some(_)) => (0, bytes),
            (false, None) => (0, bytes.take(COPY_MAX)),
        };
        let Some(mut body) = loan
            .map(|loan| Body::Lent(loan, Vec::new()))
            .or_else(|| cx.common.spares.take(bytes.len()).map(Body::Copied))
        else {
            return Ok(0);
        };
        let outcome = match self.seek(cx.driver, index, self.outbound.end) {
            true => cx.driver.push(self.paths[index].id, lane as u8, bytes, position),
            false => Ok(0),
        };
        let (Ok(len) | Err(Unreadable { filler: len })) = outcome;
        match (&mut body, outcome) {
            (_, Err(_)) => body = Body::Void,
            (Body::Copied(copy), Ok(0)) => cx.common.spares.give(std::mem::take(copy)),
            (Body::Copied(copy), _) => {
                copy.clear();
                bytes.take(len).append_to(copy);
            }
            (_, Ok(1..)) if lane == Lane::Request => self.last_loan = loan,
            _ => {}
        }
        if len > 0 {
            self.outbound.keep_chunk(lane as u8, len, body);
            (self.outbound.next, self.paths[index].sending) = (self.outbound.end, self.outbound.end);
            self.pushed = true;
            if striped {
                (0..)
                    .zip(&mut self.paths)
                    .for_each(|(other, path)| path.gauge.given(if other == index { len } else { 0 }));
            }
        }
        outcome
    }

    fn quickest_path(&mut self, cx: &mut Context<'_, impl Driver>, len: usize) -> usize {
        let now = cx.driver.now();
        for path in &mut self.paths {
            if path.gauge.is_new() {
                cx.driver.limit_unsent(path.id, STRIPES_AHEAD * cx.common.config.sizes.stripe);
            }
            path.gauge.measure(now, cx.driver.backlog(path.id));
        }
        let guess = self.paths.iter().filter_map(|path| path.gauge.speed()).fold(1.0, f64::max);
        let finishes = self.paths.iter().map(|path| path.gauge.finish(len, guess)).enumerate();
        finishes.min_by(|(_, a), (_, b)| a.total_cmp(b)).map_or(0, |(index, _)| index)
    }

    pub(crate) fn hold(&mut self, cx: &mut Context<'_, impl Driver>, send: Held) -> bool {
        let is_lent = self.last_loan.take().is_some_and(|loan| loan.holds(send));
        if is_lent {
            if self.held.is_empty() && !cx.common.holding.contains(&self.id) {
                cx.common.holding.push(self.id);
            }
            self.held.push_back((send, self.outbound.end));
        }
        is_lent
    }

    /// Ends the oldest held send by copying it, unless more has been pushed since the last call. So a stream is
    /// acknowledged before it is copied, and a program that only waits for its send does not wait for its peer.
    /// While the program polls briskly each call copies only a part, since a reply may yet spare the rest.
    /// Returns `false` if memory has run out.
    pub(crate) fn copy_held<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
    ) -> bool {
        let Some(&oldest) = self.held.front() else { return true };
        let mut copied = Some(false);
        if !std::mem::take(&mut self.pushed) {
            let is_brisk = self.copied_at.is_some_and(|then| cx.driver.now() - then < BRISK);
            let most = if is_brisk { cx.common.config.sizes.copy_step } else { usize::MAX };
            copied = self.outbound.copy_loans(oldest, most, |loan| engine.lent(loan), &mut cx.common.spares);
        }
        self.copied_at = Some(cx.driver.now());
        if copied == Some(true) {
            self.held.pop_front();
            engine.release(self.id, oldest.0);
        }
        copied.is_some()
    }

    #[inline(always)]
    pub(crate) fn owe(&mut self, cx: &mut Context<'_, impl Driver>, debt: Debt) {
        self.owed = self.outbound.end;
        if debt == Debt::Message {
            self.reported = self.outbound.end;
        }
        for path in &self.paths {
            cx.driver.owe(path.id);
        }
        if self.paths.is_empty() {
            std::hint::cold_path();
            self.write_early(cx);
            cx.common.may_withhold |= self.is_withholding();
        }
    }

    /// Whether it has owed records that no path has.
    pub(crate) fn is_withholding(&self) -> bool {
        match self.state {
            State::Dialling(_) => {
                self.owed > self.addresses[0].attempt.as_ref().and_then(|it| it.early).unwrap_or(0)
            }
            State::Ended(_) => false,
            _ if self.paths.is_empty() => self.owed > self.outbound.acked,
            _ => self.owed > self.outbound.next,
        }
    }

    /// About how many owed bytes the peer's host has still to take.
    pub(crate) fn debt(&self, driver: &mut impl Driver) -> u64 {
        if self.kind != Kind::Plain && self.owed <= self.outbound.acked {
            return 0;
        }
        let paths = self.paths.iter().map(|path| path.id).chain(self.early_path());
        // A dialer whose first hello never came may turn our welcome down, and all that follows it.
        let is_doubted =
            self.outbound.acked == 0 && self.accepted.is_some_and(|it| it.remembered_since.is_some());
        let withheld = if self.is_withholding() || is_doubted { self.owed - self.outbound.acked } else { 0 };
        withheld + paths.map(|path| driver.debt(path)).sum::<u64>()
    }

    pub(crate) fn acknowledge(&mut self, cx: &mut Context<'_, impl Driver>) {
        let (Some(path), received) = (self.paths.first(), self.inbound.received) else { return };
        let control =
            self.dropped.map_or(Control::Ack { received }, |path| Control::Resend { received, path });
        if cx.driver.send(path.id, &control.encode(), Span::EMPTY) {
            (self.inbound.acked, self.must_acknowledge, self.dropped) = (received, false, None);
            self.inbound.in_dialogue = false;
            self.mark_busy(cx);
        }
    }

    /// Does all that need not wait for the engine to write.
    pub(crate) fn flush<R: Reporter>(&mut self, cx: &mut Context<'_, impl Driver>, engine: &mut Engine<R>) {
        while let Some((send, _)) = self.held.pop_front_if(|(_, end)| *end <= self.outbound.acked) {
            engine.release(self.id, send);
        }
        if self.is_ended() {
            return;
        }
        let enough = self.inbound.is_acknowledgement_due(&cx.common.config.sizes);
        if self.kind != Kind::Plain && (enough || self.must_acknowledge || self.dropped.is_some()) {
            self.acknowledge(cx);
        }
        if self.outbound.next < self.outbound.end
            && !self.paths.is_empty()
            && let Err(closed) = self.resend(cx, engine)
        {
            self.end(
                cx,
                if let Closed::Broken(what) = closed { Reason::Broken(what) } else { Reason::Vanished },
            );
        }
        if self.kind == Kind::Plain && self.outbound.end > 0 && self.outbound.next == self.outbound.end {
            (self.outbound, self.owed) = Default::default();
        }
        if self.closing {
            self.say_goodbye(cx);
        }
    }

    #[cold]
    fn resend<R: Reporter>(
        &mut self,
        cx: &mut Context<'_, impl Driver>,
        engine: &mut Engine<R>,
    ) -> Result<(), Closed> {
        self.mark_busy(cx);
        let path = self.paths[0].id;
        while self.outbound.next < self.outbound.end && self.seek(cx.driver, 0, self.outbound.next) {
            let number = self.outbound.next;
            let written = match self.outbound.record(number)? {
                Record::Frame(header, payload) => {
                    u64::from(cx.driver.send(path, &header, payload.into())) * frame_len(payload.len())
                }
                Record::Chunk { lane, body, skip, left } => {
                    let (bytes, loan) = match *body {
                        Body::Copied(ref bytes) => (Some(bytes.as_slice().into()), None),
                        Body::Lent(loan, _) => (engine.lent(loan), Some(loan)),
                        Body::Void => (None, None),
                    };
                    let void = Control::Void {
                        lane,
                        len: left as u64,
                        unreadable: loan.is_none(),
                        closing: engine.is_closing(),
                    };
                    match bytes.map(|bytes| bytes.skip(skip).take(left.min(RESENT_MAX))) {
                        None => u64::from(cx.driver.send(path, &void.encode(), Span::EMPTY)) * left as u64,
                        // Filler will not do here, since another path may yet bring the bytes that complete it.
                        Some(bytes) if !cx.driver.is_readable(bytes) => {
                            loan.into_iter().for_each(|loan| engine.handle_unreadable(loan));
                            self.outbound.make_void(number);
                            continue;
                        }
                        Some(bytes) => cx.driver.push(path, lane, bytes, None).or(Err(Closed::Lost))? as u64,
                    }
                }
            };
            if written == 0 {
                break;
            }
            (self.outbound.next, self.paths[0].sending) = (number + written, number + written);
        }
        if self.owed > self.outbound.acked {
            cx.driver.owe(path);
        }
        Ok(())
    }

    /// The peer reads all its paths when it hears a goodbye, so that waits until its host has what the others owe.
    pub(crate) fn say_goodbye(&mut self, cx: &mut Context<'_, impl Driver>) {
        self.closing = true;
        if let Some(path) = self.early_path().filter(|_| !self.is_established() && !self.is_withholding()) {
            return cx.driver.say_goodbye(path);
        }
        let Some((first, others)) = self.paths.split_first() else { return };
        let unconfirmed = self.owed > self.outbound.acked;
        if first.said_goodbye
            || self.is_withholding()
            || (unconfirmed && others.iter().any(|it| cx.driver.debt(it.id) > 0))
        {
            return;
        }
        let path = first.id;
        if self.kind != Kind::Plain {
            self.acknowledge(cx);
            cx.driver.send(path, &Control::Final { owed: self.reported }.encode(), Span::EMPTY);
        }
        cx.driver.say_goodbye(path);
        self.paths[0].said_goodbye = true;
    }
}
