//! The timed work. Both processes run the same case, one as the leader, and every payload is checked.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use ripstop_driver::Buffer::{self, Incoming, Outgoing, Region};
use ripstop_driver::Link;

/// What is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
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
}

const DATA: u64 = 1;
const CONTROL: u64 = 2;

/// A window is 64 messages, or fewer if they would be more than this together.
const WINDOW_BYTES: usize = 8 << 20;
/// The start of each buffer is for control words and atomics.
const PAYLOADS: usize = 4096;

impl Case {
    fn window(self, size: usize) -> usize {
        match self {
            Case::Stream | Case::Put => (WINDOW_BYTES / size).clamp(1, 64),
            _ => 1,
        }
    }
}

/// The buffers that sizes up to `largest` need.
pub fn buffer_len(largest: usize) -> usize {
    PAYLOADS + largest.max(WINDOW_BYTES)
}

/// One process's side.
pub struct Side {
    pub link: Link,
    pub leader: bool,
    /// Changes every round, so that stale data is noticed.
    pub stamp: u8,
}

fn slots(size: usize, window: usize) -> impl Iterator<Item = Range<usize>> {
    (0..window).map(move |index| PAYLOADS + index * size..PAYLOADS + (index + 1) * size)
}

fn marked(range: &Range<usize>) -> [usize; 3] {
    [range.start, range.start + range.len() / 2, range.end - 1]
}

impl Side {
    /// Runs a case for about `time`. Returns nanoseconds per operation, for each of several batches.
    pub fn measure(&mut self, case: Case, size: usize, time: Duration) -> Result<Vec<f64>> {
        const WARM_UP: usize = 3;
        const BATCHES: usize = 9;
        let batch_time = time.as_secs_f64() / (WARM_UP + BATCHES) as f64;
        let (mut samples, mut rounds) = (Vec::new(), 2);
        for batch in 0..WARM_UP + BATCHES {
            rounds = self.agree(rounds)?;
            let start = Instant::now();
            let operations = self.run(case, size, rounds)?;
            self.agree(0)?;
            let elapsed = start.elapsed().as_secs_f64();
            if batch < WARM_UP {
                rounds = 1 + (rounds as f64 * batch_time / elapsed) as u64;
            } else {
                samples.push(elapsed * 1e9 / operations as f64);
            }
        }
        Ok(samples)
    }

    /// Meets the other side, and returns the leader's word.
    pub fn agree(&mut self, word: u64) -> Result<u64> {
        self.link.store(Outgoing, 8, word.to_le_bytes());
        self.link.receive(8..16, CONTROL)?;
        self.link.send(8..16, CONTROL)?;
        self.link.wait()?;
        Ok(if self.leader { word } else { u64::from_le_bytes(self.link.load(Incoming, 8)) })
    }

    fn mark(&mut self, buffer: Buffer, range: &Range<usize>, stamp: u8) {
        marked(range).into_iter().for_each(|offset| self.link.store(buffer, offset, [stamp]));
    }

    fn check(&self, buffer: Buffer, range: &Range<usize>) -> Result<()> {
        let right = marked(range).into_iter().all(|offset| self.link.load(buffer, offset) == [self.stamp]);
        ensure!(right, "a payload of {} bytes arrived wrong", range.len());
        Ok(())
    }

    /// Returns how many operations that was.
    fn run(&mut self, case: Case, size: usize, rounds: u64) -> Result<u64> {
        let window = case.window(size);
        let first = PAYLOADS..PAYLOADS + size;
        match case {
            Case::Latency => {
                return (0..rounds).try_for_each(|_| self.ping_pong(&first)).map(|()| 2 * rounds);
            }
            Case::Stream => (0..rounds).try_for_each(|_| self.stream(size, window))?,
            Case::Put => self.put(size, window, rounds)?,
            Case::Get => self.get(&first, rounds)?,
            Case::FetchAdd => self.fetch_add(rounds)?,
        }
        Ok(rounds * window as u64)
    }

    fn ping_pong(&mut self, slot: &Range<usize>) -> Result<()> {
        self.stamp = self.stamp.wrapping_add(1);
        self.mark(Outgoing, slot, self.stamp);
        self.link.receive(slot.clone(), DATA)?;
        if !self.leader {
            self.link.wait()?;
        }
        self.link.send(slot.clone(), DATA)?;
        self.link.wait()?;
        self.check(Incoming, slot)
    }

    fn stream(&mut self, size: usize, window: usize) -> Result<()> {
        self.stamp = self.stamp.wrapping_add(1);
        if self.leader {
            for slot in slots(size, window) {
                self.mark(Outgoing, &slot, self.stamp);
                self.link.send(slot, DATA)?;
            }
            self.link.receive(8..16, CONTROL)?;
        } else {
            slots(size, window).try_for_each(|slot| self.link.receive(slot, DATA))?;
            self.link.wait()?;
            slots(size, window).try_for_each(|slot| self.check(Incoming, &slot))?;
            self.link.send(8..16, CONTROL)?;
        }
        Ok(self.link.wait()?)
    }

    fn put(&mut self, size: usize, window: usize, rounds: u64) -> Result<()> {
        for _ in 0..rounds {
            self.stamp = self.stamp.wrapping_add(1);
            for slot in slots(size, if self.leader { window } else { 0 }) {
                self.mark(Outgoing, &slot, self.stamp);
                self.link.write(slot)?;
            }
            self.link.wait()?;
        }
        self.agree(0)?;
        slots(size, if self.leader { 0 } else { window }).try_for_each(|slot| self.check(Region, &slot))
    }

    fn get(&mut self, slot: &Range<usize>, rounds: u64) -> Result<()> {
        self.stamp = self.stamp.wrapping_add(1);
        self.mark(Region, slot, self.stamp);
        self.agree(0)?;
        for _ in 0..if self.leader { rounds } else { 0 } {
            self.mark(Incoming, slot, !self.stamp);
            self.link.read(slot.clone())?;
            self.link.wait()?;
            self.check(Incoming, slot)?;
        }
        Ok(())
    }

    fn fetch_add(&mut self, rounds: u64) -> Result<()> {
        self.link.store(Region, 0, 0u64.to_ne_bytes());
        self.link.store(Outgoing, 0, 1u64.to_ne_bytes());
        self.agree(0)?;
        for round in 0..if self.leader { rounds } else { 0 } {
            self.link.fetch_add()?;
            self.link.wait()?;
            ensure!(self.link.load(Incoming, 0) == round.to_ne_bytes(), "an atomic gave the wrong sum");
        }
        Ok(())
    }
}
