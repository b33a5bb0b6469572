//! Where an endpoint's completions go.
//!
//! Entries wait in the endpoint, under its own lock, until their queue is read. So endpoints that share
//! a queue share no lock while they post, and a queue cannot overflow.

use std::collections::VecDeque;
use std::ffi::c_int;

use ripstop_abi::*;
use ripstop_engine::{Cause, Completion, Denial, Failure, Kind, Peers, Reporter};

use crate::av::Av;
use crate::counter::Counter;
use crate::cq::Cq;
use crate::object::Shared;
use crate::strerror::{NEVER_LEFT, OUTCOME_UNKNOWN};

/// With this many entries unread, posts get `FI_EAGAIN` and peers' writes with data are turned down.
const UNREAD_MAX: usize = 1 << 20;

/// The events that a counter can be bound to, in the order of [`Outlets::counters`].
pub const COUNTED: [u64; 6] = [FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE];

#[derive(Clone, Copy)]
pub enum Side {
    Transmit,
    Receive,
}

/// It starts as an `fi_cq_tagged_entry` does, and so as the entries of every format do.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entry {
    pub context: u64,
    pub flags: u64,
    pub len: usize,
    pub place: usize,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
    pub overflow: usize,
    pub error: c_int,
    pub prov_errno: c_int,
}

#[derive(Default)]
pub struct Outlets {
    /// By [`Side`].
    pub cqs: [Option<Shared<Cq>>; 2],
    /// The entries for each of `cqs`. If those are one queue, the first has them all, in order.
    entries: [VecDeque<Entry>; 2],
    /// Which of `entries` has the receive side's.
    receive_index: usize,
    pub counters: [Option<Shared<Counter>>; 6],
    /// Under `FI_SOURCE`: names the senders.
    pub sources: Option<Shared<Av>>,
}

impl Outlets {
    pub fn bind_cq(&mut self, side: Side, cq: Shared<Cq>) {
        self.cqs[side as usize] = Some(cq);
        self.receive_index = usize::from(!matches!(&self.cqs, [Some(a), Some(b)] if Shared::ptr_eq(a, b)));
    }

    /// The entries for one of this endpoint's queues.
    #[inline(always)]
    pub fn entries_for(&mut self, cq: &Cq) -> &mut VecDeque<Entry> {
        let transmits = self.cqs[0].as_deref().is_some_and(|own| std::ptr::eq::<Cq>(&**own, cq));
        &mut self.entries[usize::from(!transmits)]
    }

    /// Whether anything would hear of an operation on this side.
    pub fn hears(&self, side: Side) -> bool {
        let counters = match side {
            Side::Transmit => FI_SEND | FI_READ | FI_WRITE,
            Side::Receive => FI_RECV,
        };
        let counted = COUNTED
            .iter()
            .zip(&self.counters)
            .any(|(event, counter)| event & counters != 0 && counter.is_some());
        counted || self.cqs[side as usize].is_some()
    }
}

/// An entry's flags, its side, and the event that counts it.
#[inline(always)]
fn classify(kind: Kind) -> (u64, Side, u64) {
    let message = |tagged| if tagged { FI_TAGGED } else { FI_MSG };
    let (class, side, event) = match kind {
        Kind::Send { tagged } => (message(tagged), Side::Transmit, FI_SEND),
        Kind::Receive { tagged } | Kind::Part { tagged } => (message(tagged), Side::Receive, FI_RECV),
        Kind::Peek { tagged } => (message(tagged) | FI_RECV, Side::Receive, 0),
        Kind::MultiReceive => (FI_MULTI_RECV, Side::Receive, 0),
        Kind::Read => (FI_RMA, Side::Transmit, FI_READ),
        Kind::Write => (FI_RMA, Side::Transmit, FI_WRITE),
        Kind::Atomic { fetch } => (FI_ATOMIC, Side::Transmit, if fetch { FI_READ } else { FI_WRITE }),
        Kind::RemoteRead => (FI_RMA, Side::Receive, FI_REMOTE_READ),
        Kind::RemoteWrite => (FI_RMA, Side::Receive, FI_REMOTE_WRITE),
        Kind::RemoteAtomic { fetch } => {
            (FI_ATOMIC, Side::Receive, if fetch { FI_REMOTE_READ } else { FI_REMOTE_WRITE })
        }
    };
    (class | event, side, event)
}

#[cold]
fn error_numbers(failure: Failure) -> (c_int, c_int) {
    let error = match failure.cause {
        Cause::Truncated => return (FI_ETRUNC, 0),
        Cause::NoMessage => return (FI_ENOMSG, 0),
        Cause::Refused => FI_ECONNREFUSED,
        Cause::Unreachable => FI_EHOSTUNREACH,
        Cause::Reset => FI_ECONNRESET,
        Cause::Cancelled => FI_ECANCELED,
        Cause::Denied(Denial::UnknownKey | Denial::Interrupted) => FI_EKEYREJECTED,
        Cause::Denied(Denial::OutOfBounds | Denial::Forbidden) => FI_EACCES,
        Cause::Denied(Denial::NoRoom) => FI_EOVERRUN,
    };
    log::info!("an operation failed: {}", failure.cause);
    (error, if failure.outcome_unknown { OUTCOME_UNKNOWN } else { NEVER_LEFT })
}

impl Reporter for Outlets {
    #[inline(always)]
    fn report(&mut self, completion: &Completion, peers: &Peers) {
        let (mut flags, side, event) = classify(completion.kind);
        if let Some(index) = COUNTED.iter().position(|&counted| counted == event)
            && let Some(counter) = &self.counters[index]
        {
            counter.count(completion.failure.is_none());
        }
        if (completion.silent && completion.failure.is_none()) || self.cqs[side as usize].is_none() {
            return;
        }
        let (error, prov_errno) = completion.failure.map_or((0, 0), error_numbers);
        if error != 0 && completion.kind == Kind::MultiReceive {
            flags |= FI_MSG | FI_RECV;
        }
        let source = self.sources.as_ref().and_then(|av| Some(av.index(peers.address(completion.source?)?)));
        let index = match side {
            Side::Transmit => 0,
            Side::Receive => self.receive_index & 1,
        };
        self.entries[index].push_back(Entry {
            context: if event & (FI_REMOTE_READ | FI_REMOTE_WRITE) == 0 { completion.context } else { 0 },
            flags: flags | if completion.data.is_some() { FI_REMOTE_CQ_DATA } else { 0 },
            len: completion.len,
            place: completion.place,
            data: completion.data.unwrap_or(0),
            tag: completion.tag,
            source: source.unwrap_or(FI_ADDR_NOTAVAIL),
            overflow: completion.overflow,
            error,
            prov_errno,
        });
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.entries[0].len() + self.entries[1].len() < UNREAD_MAX
    }
}
