//! The timed work. Both processes run the same case, one as the leader, and every payload is checked.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ripstop_driver::Buffer::{self, Incoming, Outgoing, Region};
use ripstop_driver::Link;
use serde::{Deserialize, Serialize};

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Case {
    /// Tagged ping-pong, one way
    Latency,
    /// A window of tagged messages, then an acknowledgement
    Stream,
    /// A window of RMA writes, each waiting for delivery
    Put,
    /// One RMA read at a time
    Get,
    /// One atomic fetch-and-add at a time
    FetchAdd,
    /// Many posted receives, matched in the opposite order
    Posted,
    /// Many unexpected messages, received in the opposite order
    Unexpected,
    /// A round trip after 10 ms of silence
    Cold,
    /// A request, and two replies from a peer that then computes
    Burst,
    /// One RPC at a time, echoing its argument
    Call,
    /// The same with 32 in flight
    Calls,
    /// Four RPCs in flight, whose server pulls bulk data
    CallPull,
    /// The same, pushing
    CallPush,
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("no case is hidden").get_name())
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Task {
    pub case: Case,
    pub size: usize,
    pub depth: usize,
    pub time: Duration,
}

/// Nanoseconds for one operation.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timing {
    /// Of several batches, each timed as a whole.
    pub median: f64,
    /// These are of rounds that were timed one by one, and so include reading the clock.
    pub p99: f64,
    pub p999: f64,
}

const DATA: u64 = 1;
const CONTROL: u64 = 2;
const FIRST_DEEP: u64 = 100;

/// A window is 64 messages, or fewer if they would be more than this together.
const WINDOW_BYTES: usize = 8 << 20;
/// The start of each buffer is for atomics and control words.
const PAYLOADS: usize = 4096;
const CONTROL_WORD: Range<usize> = 8..16;
const SILENCE: Duration = Duration::from_millis(10);
const COMPUTING: Duration = Duration::from_millis(1);

impl Task {
    /// How many payloads a round has.
    fn window(&self) -> usize {
        match self.case {
            Case::Stream | Case::Put => (WINDOW_BYTES / self.size).clamp(1, 64),
            Case::Posted | Case::Unexpected => self.depth,
            Case::Burst => 2,
            _ => 1,
        }
    }

    fn operations_per_round(&self) -> f64 {
        match self.case {
            Case::Latency => 2.0,
            Case::Burst => 1.0,
            _ => self.window() as f64,
        }
    }

    pub fn buffer_len(&self) -> usize {
        PAYLOADS + self.size * self.window()
    }

    fn slots(&self) -> impl DoubleEndedIterator<Item = (u64, Range<usize>)> + use<> {
        let size = self.size;
        (0..self.window())
            .map(move |index| (index as u64, PAYLOADS + index * size..PAYLOADS + (index + 1) * size))
    }
}

pub fn quantile(samples: &mut [f64], share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * share) as usize).min(samples.len() - 1)]
}

/// One process's side.
pub struct Side {
    link: Link,
    leader: bool,
    /// Changes every round, so that stale data is noticed.
    stamp: u8,
    /// Time that a case has spent in waits which it does not measure.
    paused: Duration,
}

fn marked(range: &Range<usize>) -> [usize; 3] {
    [range.start, range.start + range.len() / 2, range.end - 1]
}

impl Side {
    pub fn new(link: Link, leader: bool) -> Self {
        Side { link, leader, stamp: 0, paused: Duration::ZERO }
    }

    pub fn measure(&mut self, task: &Task) -> Result<Timing> {
        const WARM_UP: usize = 3;
        const BATCHES: usize = 5;
        let batch_time = task.time.as_secs_f64() / (WARM_UP + BATCHES + 1) as f64;
        let nanoseconds = |time: Duration| time.as_secs_f64() * 1e9 / task.operations_per_round();
        let (mut batches, mut rounds) = (Vec::new(), 1);
        for batch in 0..WARM_UP + BATCHES {
            rounds = self.agree(rounds)?;
            let (start, paused) = (Instant::now(), self.paused);
            let mut end = start;
            self.run(task, rounds, |round, _| end = if round + 1 == rounds { Instant::now() } else { end })?;
            if batch < WARM_UP {
                rounds =
                    1 + (rounds as f64 * batch_time / (end - start).as_secs_f64().max(1e-7)).min(1e7) as u64;
            } else {
                batches.push(nanoseconds(end - start - (self.paused - paused)) / rounds as f64);
            }
        }
        self.agree(rounds)?;
        let mut each = Vec::with_capacity(rounds as usize);
        let mut last = Instant::now() - self.paused;
        self.run(task, rounds, |_, paused| {
            let now = Instant::now() - paused;
            each.push(nanoseconds(now - std::mem::replace(&mut last, now)));
        })?;
        let [p99, p999] = [0.99, 0.999].map(|share| quantile(&mut each, share));
        Ok(Timing { median: quantile(&mut batches, 0.5), p99, p999 })
    }

    /// Meets the other side, and returns the leader's word.
    fn agree(&mut self, word: u64) -> Result<u64> {
        self.link.store(Outgoing, CONTROL_WORD.start, word.to_le_bytes());
        self.link.receive(CONTROL_WORD, CONTROL)?;
        self.link.send(CONTROL_WORD, CONTROL)?;
        self.link.wait()?;
        Ok(if self.leader { word } else { u64::from_le_bytes(self.link.load(Incoming, CONTROL_WORD.start)) })
    }

    /// One side tells the other, which waits for that and all else that it has posted.
    fn cue(&mut self, from_leader: bool) -> Result<()> {
        match self.leader == from_leader {
            true => self.link.send(CONTROL_WORD, CONTROL)?,
            false => self.link.receive(CONTROL_WORD, CONTROL).and_then(|()| self.link.wait())?,
        }
        Ok(())
    }

    fn mark(&mut self, buffer: Buffer, range: &Range<usize>, stamp: u8) {
        marked(range).into_iter().for_each(|offset| self.link.store(buffer, offset, [stamp]));
    }

    fn check(&self, buffer: Buffer, range: &Range<usize>) -> Result<()> {
        let right = marked(range).into_iter().all(|offset| self.link.load(buffer, offset) == [self.stamp]);
        ensure!(right, "a payload of {} bytes arrived wrong", range.len());
        Ok(())
    }

    fn send(&mut self, slot: Range<usize>, tag: u64) -> Result<()> {
        self.mark(Outgoing, &slot, self.stamp);
        Ok(self.link.send(slot, tag)?)
    }

    fn check_all(&self, task: &Task, buffer: Buffer) -> Result<()> {
        task.slots().try_for_each(|(_, slot)| self.check(buffer, &slot))
    }

    /// Polls for a while, outside the measured time.
    fn pause(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < time {
            self.link.progress()?;
        }
        self.paused += start.elapsed();
        Ok(())
    }

    /// `after_round` is given each round's number, and the time that has been paused for.
    fn run(&mut self, task: &Task, rounds: u64, mut after_round: impl FnMut(u64, Duration)) -> Result<()> {
        let first = PAYLOADS..PAYLOADS + task.size;
        if let Case::Get | Case::FetchAdd = task.case {
            self.stamp = self.stamp.wrapping_add(1);
            self.mark(Region, &first, self.stamp);
            self.link.store(Region, 0, 0u64.to_ne_bytes());
            self.link.store(Outgoing, 0, 1u64.to_ne_bytes());
            self.agree(0)?;
        }
        for round in 0..rounds {
            self.stamp = self.stamp.wrapping_add((task.case != Case::Get).into());
            match task.case {
                Case::Latency => self.ping_pong(&first)?,
                Case::Cold => {
                    self.pause(SILENCE * u32::from(self.leader)).and_then(|()| self.ping_pong(&first))?
                }
                Case::Stream => self.stream(task)?,
                Case::Posted | Case::Unexpected => self.deep_match(task)?,
                Case::Burst => self.burst(task)?,
                Case::Call | Case::Calls | Case::CallPull | Case::CallPush => unreachable!("see rpc.rs"),
                // The target of these only makes progress, which it does in `agree`.
                _ if !self.leader => {}
                Case::Put => self.put(task)?,
                Case::Get => self.get(&first)?,
                Case::FetchAdd => self.fetch_add(round)?,
            }
            after_round(round, self.paused);
        }
        self.agree(0)?;
        if task.case == Case::Put && !self.leader { self.check_all(task, Region) } else { Ok(()) }
    }

    fn ping_pong(&mut self, slot: &Range<usize>) -> Result<()> {
        self.link.receive(slot.clone(), DATA)?;
        if !self.leader {
            self.link.wait()?;
        }
        self.send(slot.clone(), DATA)?;
        self.link.wait()?;
        self.check(Incoming, slot)
    }

    fn stream(&mut self, task: &Task) -> Result<()> {
        if self.leader {
            task.slots().try_for_each(|(_, slot)| self.send(slot, DATA))?;
        } else {
            task.slots().try_for_each(|(_, slot)| self.link.receive(slot, DATA))?;
            self.link.wait()?;
            self.check_all(task, Incoming)?;
        }
        self.cue(false)
    }

    fn deep_match(&mut self, task: &Task) -> Result<()> {
        let early = task.case == Case::Posted;
        let post = |this: &mut Self| {
            task.slots().try_for_each(|(index, slot)| this.link.receive(slot, FIRST_DEEP + index))
        };
        if early && !self.leader {
            post(self)?;
        }
        self.cue(false)?;
        if self.leader {
            task.slots().rev().try_for_each(|(index, slot)| self.send(slot, FIRST_DEEP + index))?;
        }
        self.cue(true)?;
        if !early && !self.leader {
            post(self)?;
        }
        self.link.wait()?;
        if self.leader { Ok(()) } else { self.check_all(task, Incoming) }
    }

    fn burst(&mut self, task: &Task) -> Result<()> {
        if self.leader {
            self.pause(2 * COMPUTING)?;
            task.slots().try_for_each(|(_, slot)| self.link.receive(slot, DATA))?;
            self.cue(true)?;
            self.link.wait()?;
            return self.check_all(task, Incoming);
        }
        self.cue(true)?;
        task.slots().try_for_each(|(_, slot)| self.send(slot, DATA))?;
        let start = Instant::now();
        while start.elapsed() < COMPUTING {}
        Ok(self.link.wait()?)
    }

    fn put(&mut self, task: &Task) -> Result<()> {
        for (_, slot) in task.slots() {
            self.mark(Outgoing, &slot, self.stamp);
            self.link.write(slot)?;
        }
        Ok(self.link.wait()?)
    }

    fn get(&mut self, slot: &Range<usize>) -> Result<()> {
        self.mark(Incoming, slot, !self.stamp);
        self.link.read(slot.clone())?;
        self.link.wait()?;
        self.check(Incoming, slot)
    }

    fn fetch_add(&mut self, round: u64) -> Result<()> {
        self.link.fetch_add()?;
        self.link.wait()?;
        ensure!(self.link.load(Incoming, 0) == round.to_ne_bytes(), "an atomic gave the wrong sum");
        Ok(())
    }
}
