//! Calls that every rank makes, and how a failure reaches them all.
//!
//! In every algorithm here a rank talks only to its *neighbours*, those a power of two before or after it.
//! A rank that finds the job failed tells its neighbours, and every wait listens for that. So whoever a
//! rank waits for is alive and will send or tell, or is dead, which ends the wait too.

use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{Either, poll_immediate, select};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Job, NO_SUCH_RANK};
use crate::message::Channel;
use crate::{Error, Message, Operation, Result, rpc};

/// Carries the rank that the job failed for. Collective calls number their messages from 1.
const FAILED: u64 = Channel::Job.tag(0);
const NEVER_SENT: u64 = Channel::Job.tag(u64::MAX);

impl Job {
    /// Returns once every rank has called it, in ⌈log₂ n⌉ steps.
    pub async fn barrier(&self) -> Result<()> {
        let call = self.begin()?;
        for distance in self.distances() {
            let sent = call.send(self.rank() + distance, Bytes::new());
            call.receive(self.rank() + self.size() - distance).await?;
            self.guard(sent).await?;
        }
        call.end(())
    }

    /// Returns the `value` of rank `root` on every rank, in ⌈log₂ n⌉ steps. The others' are ignored.
    pub async fn broadcast<T: Serialize + DeserializeOwned>(&self, root: usize, value: T) -> Result<T> {
        if root >= self.size() {
            return Err(NO_SUCH_RANK);
        }
        let call = self.begin()?;
        let value = call.spread(root, value).await?;
        call.end(value)
    }

    /// Combines everybody's value in rank order, and returns the very same result on every rank, in
    /// 2⌈log₂ n⌉ steps. `combine` must be associative.
    pub async fn allreduce<T: Serialize + DeserializeOwned>(
        &self,
        mut value: T,
        mut combine: impl FnMut(T, T) -> T,
    ) -> Result<T> {
        let (call, last) = (self.begin()?, self.size() - 1);
        for distance in self.distances() {
            if (last - self.rank()) & distance != 0 {
                self.guard(call.send(self.rank() + distance, encode(&value)?)).await?;
                break;
            } else if self.rank() >= distance {
                value = combine(decode(&call.receive(self.rank() - distance).await?)?, value);
            }
        }
        let value = call.spread(last, value).await?;
        call.end(value)
    }

    /// Returns everybody's value, by rank.
    pub async fn allgather<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        let append = |mut lower: Vec<T>, higher| {
            lower.extend(higher);
            lower
        };
        self.allreduce(vec![value], append).await
    }

    fn distances(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        (0..self.size().next_power_of_two().ilog2()).map(|power| 1 << power)
    }

    fn begin(&self) -> Result<Call<'_>> {
        self.check()?;
        Ok(Call { job: self, tag: Channel::Job.tag(self.0.calls.fetch_add(1, Relaxed)) })
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.0.culprit.get().map_or(Ok(()), |&rank| Err(Error::RankLost(rank)))
    }

    /// Waits for something that involves another rank, unless the job fails first. Losing a rank fails it.
    pub(crate) async fn guard<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = pin!(work);
        let notice = || self.endpoint().receive_own(None, FAILED);
        let result = match poll_immediate(&mut work).await {
            Some(result) => result,
            None => match select(work, notice()).await {
                Either::Left((result, _)) => result,
                Either::Right((notice, _)) => return Err(self.fail(self.named_by(&notice?))),
            },
        };
        result.map_err(|error| self.blame(error))
    }

    /// Fails the job if the error is the loss of a rank.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        let (Error::Lost(peer, _) | Error::Unreachable(peer)) = error else { return error };
        let lost = self.addresses().iter().position(|&address| address == peer).unwrap_or(self.rank());
        // The peer may have left only because it had heard of another's end.
        let notice = self.endpoint().receive_own(None, FAILED).cancel();
        self.fail(notice.map_or(lost, |notice| self.named_by(&notice)))
    }

    /// Waits a while, unless this rank dies or the job fails.
    pub(crate) async fn watch(&self, rank: usize, time: Duration) -> Result<()> {
        let address = *self.addresses().get(rank).ok_or(NO_SUCH_RANK)?;
        match self.guard(self.endpoint().receive_own(Some(address), NEVER_SENT).timeout(time)).await {
            Ok(_) | Err(Error::TimedOut(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn named_by(&self, notice: &Message) -> usize {
        decode(&notice.body).unwrap_or(self.rank())
    }

    /// Marks the job as failed, and tells the neighbours if that is news.
    pub(crate) fn fail(&self, culprit: usize) -> Error {
        if self.0.culprit.set(culprit).is_ok() {
            let notice = encode(&culprit).expect("a number can be encoded");
            for offset in self.distances().flat_map(|distance| [distance, self.size() - distance]) {
                let neighbour = self.addresses()[(self.rank() + offset) % self.size()];
                self.endpoint().send_own(neighbour, FAILED, notice.clone()).detach();
            }
        }
        Error::RankLost(*self.0.culprit.get().unwrap_or(&culprit))
    }
}

/// One collective call. Unless it is ended, dropping it fails the job, since other ranks wait for us.
struct Call<'a> {
    job: &'a Job,
    tag: u64,
}

/// Ranks here wrap around.
impl Call<'_> {
    fn send(&self, rank: usize, body: Bytes) -> Operation<Result<()>> {
        self.job.endpoint().send_own(self.job.addresses()[rank % self.job.size()], self.tag, body)
    }

    async fn receive(&self, rank: usize) -> Result<Vec<u8>> {
        let source = self.job.addresses()[rank % self.job.size()];
        Ok(self.job.guard(self.job.endpoint().receive_own(Some(source), self.tag)).await?.body)
    }

    /// Passes the root's value down a binomial tree.
    async fn spread<T: Serialize + DeserializeOwned>(&self, root: usize, value: T) -> Result<T> {
        let (rank, size) = (self.job.rank(), self.job.size());
        let place = (rank + size - root) % size;
        let (reach, body) = match place {
            0 => (size, encode(&value)?),
            _ => {
                let reach = 1 << place.trailing_zeros();
                (reach, self.receive(rank + size - reach).await?.into())
            }
        };
        let children =
            self.job.distances().rev().filter(|&distance| distance < reach && place + distance < size);
        let sends: Vec<_> = children.map(|distance| self.send(rank + distance, body.clone())).collect();
        for sent in sends {
            self.job.guard(sent).await?;
        }
        if place == 0 { Ok(value) } else { decode(&body) }
    }

    fn end<T>(self, value: T) -> Result<T> {
        std::mem::forget(self);
        Ok(value)
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        self.job.fail(self.job.rank());
    }
}

fn encode(value: &impl Serialize) -> Result<Bytes> {
    rpc::encode(value, Vec::new()).map(Bytes::from).ok_or(Error::Invalid("the value cannot be serialised"))
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rpc::decode(bytes)
        .ok_or(Error::Invalid("the ranks disagree on a collective call, or on the type of its value"))
}
