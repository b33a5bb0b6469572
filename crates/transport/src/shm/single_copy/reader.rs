//! The receiver's side, which reads offers and times them against the pool.

use std::time::Instant;

use ripstop_memory::SpanMut;
use ripstop_os::process::peer::{PeerProcess, is_filtered, thread_id};
use ripstop_os::process::{Fd, with_stack};
use rustix::io::Errno;

use super::{LEN_MAX, OfferLine, State};
use crate::shm::pool::CHUNK_LEN;

/// So many of the pool's chunks follow each timed one.
const UNTIMED: u8 = 6;

#[derive(Default)]
pub(in crate::shm) struct Reader {
    /// It is looked for at the first offer.
    peer: Option<Option<PeerProcess>>,
    /// The last times for reading a whole chunk of the pool, in nanoseconds.
    pool_times: [u32; 3],
    untimed: u8,
}

impl Reader {
    pub(in crate::shm) fn new(is_allowed: bool) -> Self {
        Reader { peer: (!is_allowed).then_some(None), ..Reader::default() }
    }

    /// Runs `deliver`, which reads `len` bytes of the pool.
    #[inline(always)]
    pub(in crate::shm) fn time_pool<T>(&mut self, len: usize, deliver: impl FnOnce() -> T) -> T {
        let is_timed = len == CHUNK_LEN && (self.untimed == 0 || self.pool_times[0] == 0);
        let start = is_timed.then(Instant::now);
        let outcome = deliver();
        self.untimed = self.untimed.saturating_sub(1);
        if let Some(start) = start {
            let time = start.elapsed().subsec_nanos();
            (self.pool_times, self.untimed) = ([self.pool_times[1], self.pool_times[2], time], UNTIMED);
        }
        outcome
    }

    /// What a read of `len` bytes must beat. The two copies overlap, so ours is most of the pool's time, unless this
    /// core has the other direction's to make too. That counts only for a buffer too long to stay in cache: reading a
    /// shorter one makes it as slow for its owner to write again as the pool is.
    fn pool_nanoseconds(&self, len: usize, is_sending: bool) -> u128 {
        let mut times = self.pool_times;
        times.sort_unstable();
        let eighths = if is_sending && len > LEN_MAX / 2 { 15 } else { 9 };
        (times[1] as usize * len * eighths / 8 / CHUNK_LEN) as u128
    }

    /// Reads the start of an open offer into `place`, and returns how much.
    pub(in crate::shm) fn read(
        &mut self,
        line: OfferLine<'_>,
        place: SpanMut<'_>,
        socket: &Fd,
        is_sending: bool,
    ) -> usize {
        if line.state() != State::Open {
            return 0;
        }
        let find = || with_stack(|| PeerProcess::behind(socket));
        let Some(peer) = self.peer.get_or_insert_with(find).filter(|_| !is_filtered()) else {
            line.change(State::Open, State::Refused);
            return 0;
        };
        let (place, claim) = (place.take(line.len()), State::Claimed { thread: thread_id() });
        // A fault within the call could keep the sender waiting for as long as our file system takes.
        place.fault_in();
        if !line.change(State::Open, claim) {
            return 0;
        }
        let (start, mut proof) = (Instant::now(), [0; 8]);
        let outcome = match peer.read(line.segments(), [proof.as_mut_slice().into(), place]) {
            Ok(read @ 8..) if u64::from_ne_bytes(proof) == line.proof() => {
                let len = read - proof.len();
                State::Read {
                    len: len as u32,
                    quicker: start.elapsed().as_nanos() < self.pool_nanoseconds(len, is_sending),
                }
            }
            Err(Errno::NOMEM) => State::Read { len: 0, quicker: false },
            _ => State::Refused,
        };
        self.untimed = 0;
        match (line.change(claim, outcome), outcome) {
            (true, State::Read { len, .. }) => len as usize,
            _ => 0,
        }
    }
}
