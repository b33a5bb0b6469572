//! The receiver's side.

use ripstop_memory::SpanMut;
use ripstop_os::process::peer::{PeerProcess, is_filtered, thread_id};
use ripstop_os::process::{Fd, with_stack};
use rustix::io::Errno;

use super::{OfferLine, State};

pub(in crate::shm) struct Reader {
    /// It is looked for at the first offer.
    peer: Option<Option<PeerProcess>>,
}

impl Reader {
    pub(in crate::shm) fn new(is_allowed: bool) -> Self {
        Reader { peer: (!is_allowed).then_some(None) }
    }

    /// Reads the start of an open offer into `place`, and returns how much.
    pub(in crate::shm) fn read(&mut self, line: OfferLine<'_>, place: SpanMut<'_>, socket: &Fd) -> usize {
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
        let mut proof = [0; 8];
        let len = match peer.read(line.segments(), [proof.as_mut_slice().into(), place]) {
            Ok(read) if u64::from_ne_bytes(proof) == line.proof() => read.checked_sub(proof.len()),
            Err(Errno::NOMEM) => Some(0),
            _ => None,
        };
        let outcome = len.map_or(State::Refused, |len| State::Read { len: len as u32 });
        // If the sender has given up on us, it sends those bytes again.
        if line.change(claim, outcome) { len.unwrap_or(0) } else { 0 }
    }
}
