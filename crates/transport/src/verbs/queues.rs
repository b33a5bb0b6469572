//! An endpoint's completion queues, and its buffers for packets to arrive in.

use std::io;

use super::hca::{Completion, Hca};
use crate::packet::Buffer;

/// Five buffers for each of 3,000 links, and those that busy links share.
const RECEIVES_MAX: usize = 16 << 10;
/// The size of the first queue, in links.
const LINKS_MIN: usize = 4;

/// One queue that grows. Where it cannot, later links get another, four times as large.
pub struct Cqs<H: Hca> {
    queues: Vec<Cq<H>>,
    /// The most completions that one link can have waiting, if its peer keeps to its window.
    per_link: usize,
}

struct Cq<H: Hca> {
    cq: H::Cq,
    entries: usize,
    links: usize,
}

impl<H: Hca> Cqs<H> {
    pub fn new(hca: &H, per_link: usize) -> io::Result<Self> {
        let mut cqs = Cqs { queues: Vec::new(), per_link };
        cqs.add(hca, LINKS_MIN * per_link).map(|_| cqs)
    }

    fn add(&mut self, hca: &H, entries: usize) -> io::Result<usize> {
        let entries = entries.next_power_of_two().min(hca.features().completions);
        if entries < self.per_link {
            return Err(io::Error::other("the device's completion queues are too short"));
        }
        self.queues.push(Cq { cq: hca.create_cq(entries)?, entries, links: 0 });
        Ok(self.queues.len() - 1)
    }

    /// Makes room for one more link, and returns the index of its queue.
    pub fn join(&mut self, hca: &H) -> io::Result<usize> {
        self.grow(hca, (self.queues[0].links + 1) * self.per_link);
        let index = match self.queues.iter().position(|it| (it.links + 1) * self.per_link <= it.entries) {
            Some(index) => index,
            None => self.add(hca, 4 * self.queues.last().map_or(0, |last| last.entries))?,
        };
        self.queues[index].links += 1;
        Ok(index)
    }

    pub fn leave(&mut self, index: usize) {
        self.queues[index].links -= 1;
    }

    /// Makes room, where that can be had, for a peer that ignores its window and fills every shared buffer.
    pub fn allow_for(&mut self, hca: &H, shared: usize) {
        self.grow(hca, self.queues[0].links * self.per_link + shared);
    }

    fn grow(&mut self, hca: &H, entries: usize) {
        let entries = entries.next_power_of_two().min(hca.features().completions);
        if let [only] = &mut self.queues[..]
            && entries > only.entries
            && hca.resize_cq(&only.cq, entries).is_ok()
        {
            only.entries = entries;
        }
    }

    pub fn get(&self, index: usize) -> &H::Cq {
        &self.queues[index].cq
    }

    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a call through `&mut each` would not be inlined")]
    pub fn poll(&self, hca: &H, mut each: impl FnMut(Completion)) {
        for queue in &self.queues {
            hca.poll_cq(
                &queue.cq,
                #[inline(always)]
                |completion| each(completion),
            );
        }
    }

    pub fn arm(&self, hca: &H) -> bool {
        self.queues.iter().all(|it| hca.arm_cq(&it.cq))
    }
}

/// The buffers are posted to a shared queue, or where there is none, handed out to the queue pairs.
pub struct Receives<H: Hca> {
    /// Declared first, since the adapter has the buffers until it is gone.
    pub srq: Option<H::Srq>,
    /// By the id of their work requests, each with the number of its queue pair if it has one.
    posted: Vec<Option<(Buffer, Option<u32>)>>,
    vacant: Vec<usize>,
    unposted: Vec<Buffer>,
    pub count: usize,
    most: usize,
}

impl<H: Hca> Receives<H> {
    pub fn new(hca: &H) -> io::Result<Self> {
        let shared = hca.features().shared_receives.min(RECEIVES_MAX);
        let srq = (shared > 0).then(|| hca.create_srq(shared)).transpose()?;
        let most = if srq.is_some() { shared } else { RECEIVES_MAX };
        Ok(Receives { srq, posted: Vec::new(), vacant: Vec::new(), unposted: Vec::new(), count: 0, most })
    }

    pub fn add(&mut self, hca: &H, buffers: Vec<Buffer>) -> io::Result<()> {
        if self.count + buffers.len() > self.most {
            return Err(io::Error::other("the device's receive queue is full"));
        }
        self.vacant.extend(self.count..self.count + buffers.len());
        self.count += buffers.len();
        self.posted.resize(self.count, None);
        buffers.into_iter().try_for_each(|buffer| self.give(hca, buffer))
    }

    #[inline(always)]
    pub fn give(&mut self, hca: &H, buffer: Buffer) -> io::Result<()> {
        let Some(srq) = &self.srq else {
            self.unposted.push(buffer);
            return Ok(());
        };
        let id = self.vacant.pop().expect("each buffer has a place");
        hca.post_srq_receive(srq, id as u64, &self.posted[id].insert((buffer, None)).0)
    }

    /// Posts so many to a queue pair, if there is no shared queue.
    pub fn hand_out(&mut self, hca: &H, qp: &H::Qp, count: usize) -> io::Result<()> {
        for buffer in self.unposted.drain(self.unposted.len().saturating_sub(count)..) {
            let id = self.vacant.pop().expect("each buffer has a place");
            hca.post_receive(qp, id as u64, &self.posted[id].insert((buffer, Some(H::number(qp)))).0)?;
        }
        Ok(())
    }

    /// The buffer that a completion is for.
    #[inline(always)]
    pub fn take(&mut self, id: u64) -> Option<Buffer> {
        let (buffer, _) = self.posted.get_mut(id as usize)?.take()?;
        self.vacant.push(id as usize);
        Some(buffer)
    }

    /// Takes back those of a queue pair that has been destroyed, and has no completion left.
    pub fn reclaim(&mut self, number: u32) {
        for (id, place) in self.posted.iter_mut().enumerate() {
            if let Some((buffer, _)) = place.take_if(|(_, owner)| *owner == Some(number)) {
                self.unposted.push(buffer);
                self.vacant.push(id);
            }
        }
    }
}
