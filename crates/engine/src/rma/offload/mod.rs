//! Reads and writes that an RDMA adapter carries out by itself, with no part for the target's processor.
//!
//! ```text
//! initiator                    target
//!   Open, Opened     <------>              once: a queue pair for this direction, which outlives paths
//!   AskKey, Key      <------>              beside a region's first access, unless its key embeds the adapter's
//!   RDMA read, write  ------>
//!   Recall, Recalled <------>              after a failure or a cancel: how many packets were taken?
//! ```
//!
//! An adapter fails its whole queue pair for one bad access, and says little of why. So what had not landed is
//! then sent again as ordinary requests, and the target's engine serves or denies each. No write lands twice.

mod initiator;
pub(crate) mod keys;
mod signal;
mod target;

use ripstop_memory::{Span, SpanMut};

pub(crate) use self::initiator::{Initiator, Route};
use self::keys::Registrar;
pub(crate) use self::signal::Signal;
use crate::completion::Reporter;
use crate::engine::{Engine, Violation};
use crate::peer::link::LinkId;
use crate::wire::Frame;

/// The most keys that a link may have asked for and not been told of.
const ASKS_MAX: usize = 64;

/// A queue pair numbers its packets modulo this.
pub const PACKET_NUMBERS: u32 = 1 << 24;

/// How to reach a queue pair. Only adapters know what it means, and it is never all zeros.
pub type Contact = [u64; 3];

/// An address in a peer's memory as its adapter knows it, and the key to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Target {
    pub address: u64,
    pub key: u32,
}

/// Our side of an offloaded operation.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Transfer<'a> {
    /// It has no `place` if that is in several parts.
    Read {
        len: usize,
        place: Option<SpanMut<'a>>,
    },
    Write(Span<'a>),
}

/// What an adapter has made of a transfer.
#[derive(Clone, Copy)]
pub enum Start {
    /// It takes so many of the queue pair's packets. If `is_lent`, the adapter uses the caller's memory until it
    /// ends or is [stopped](Rdma::stop), and otherwise a buffer of its own.
    #[allow(missing_docs)]
    Posted { packets: u32, is_lent: bool },
    /// There will be room when an earlier one has ended.
    Full,
    /// It must go as an ordinary request.
    Unfit,
}

/// What an adapter has to report about a link.
pub enum RdmaEvent<'a> {
    /// The peer's adapter has been heard.
    Reachable,
    /// The oldest transfer has succeeded. These are the bytes of a read that was not lent.
    Done(Span<'a>),
    /// The oldest transfer has failed, and the rest have been stopped. If `is_refused`, its key or range was wrong.
    #[allow(missing_docs)]
    Failed { is_refused: bool },
}

/// An endpoint's adapter. A link has at most one queue pair on it for our transfers, and one for the peer's.
pub trait Rdma {
    /// Makes the one for our transfers, if the peer is reachable.
    fn open(&mut self, link: LinkId) -> Option<Contact>;

    /// Aims that at the peer's.
    fn connect(&mut self, link: LinkId, theirs: Contact) -> bool;

    /// Transfers land and end in the order of their starts.
    fn start(&mut self, link: LinkId, transfer: Transfer<'_>, target: Target) -> Start;

    /// Destroys that queue pair. Its transfers touch nothing more here, and have no more events.
    fn stop(&mut self, link: LinkId);

    /// Makes the one for the peer's transfers.
    fn accept(&mut self, link: LinkId, theirs: Contact) -> Option<Contact>;

    /// Destroys that, and gives the number of the packet that it expected next, if the adapter tells.
    fn shut(&mut self, link: LinkId) -> Option<u32>;

    /// What makes regions reachable through it.
    fn registrar(&self) -> &dyn Registrar;

    /// Looks for transfers that have ended, as each poll of its endpoint does.
    fn poll(&mut self);

    /// Gives `each` what the last poll has found.
    fn take_events(&mut self, each: &mut dyn FnMut(LinkId, RdmaEvent<'_>));
}

/// What waits for the adapter to be at hand.
#[derive(Clone, Copy)]
pub(crate) enum Chore {
    Connect(Contact),
    Stop,
    /// The link has ended.
    End,
    Accept(Contact),
    Register {
        key: u64,
        is_long: bool,
    },
    Shut,
}

impl<R: Reporter> Engine<R> {
    #[cold]
    pub(crate) fn on_signal(&mut self, id: LinkId, signal: Signal) -> Result<(), Violation> {
        let link = &mut self.links[id];
        if let Signal::AskKey { key, .. } = signal {
            link.guesses.look_up(&mut self.regions, key);
            link.guesses.check()?;
        }
        let initiator = link.offload.get_or_insert_default();
        let chore = match signal {
            Signal::Open(contact) => Chore::Accept(contact),
            Signal::AskKey { key, is_long } => Chore::Register { key, is_long },
            Signal::Recall => Chore::Shut,
            Signal::Opened { contact, salt } => return self.on_opened(id, contact, salt),
            Signal::Recalled { next_packet } => return self.on_recalled(id, next_packet),
            Signal::Key { key, remote } => return initiator.keys.on_answer(key, Ok(remote)),
            Signal::NoKey { key, is_final } => return initiator.keys.on_answer(key, Err(is_final)),
            Signal::Retract { key } => {
                initiator.keys.retract(key);
                return Ok(());
            }
        };
        let is_answer = |frame: &&Frame| {
            use Signal::{Key, NoKey, Opened, Recalled};
            matches!(frame, Frame::Offload(Opened { .. } | Key { .. } | NoKey { .. } | Recalled { .. }))
        };
        if link.control.len() > ASKS_MAX && link.control.iter().filter(is_answer).count() > ASKS_MAX {
            return Err(Violation("more questions about offloading than it has read answers"));
        }
        self.add_chore(id, chore);
        Ok(())
    }

    fn signal(&mut self, id: LinkId, signal: Signal) {
        self.queue_control(id, Frame::Offload(signal));
    }

    /// The link joins the backlog even if it has ended, so that the driver comes by.
    pub(crate) fn add_chore(&mut self, id: LinkId, chore: Chore) {
        self.chores.push((id, chore));
        if self.links.contains_key(id) { self.activate(id) } else { self.active.push(id) }
    }

    /// While this holds, [`Engine::review_offloads`] must come before the engine writes and before the call returns,
    /// since an adapter may have memory that has been given back.
    #[inline]
    pub fn needs_adapter(&self) -> bool {
        !self.chores.is_empty()
    }

    /// Does what has been waiting for the adapter, if there is one.
    #[cold]
    pub fn review_offloads(&mut self, mut rdma: Option<&mut dyn Rdma>) {
        for (id, chore) in std::mem::take(&mut self.chores) {
            match (chore, rdma.as_deref_mut()) {
                (Chore::Stop, Some(rdma)) => rdma.stop(id),
                (Chore::End, Some(rdma)) => _ = (rdma.stop(id), rdma.shut(id)),
                (Chore::Stop | Chore::End, None) => {}
                _ if !self.links.contains_key(id) => {}
                (Chore::Connect(contact), rdma) => {
                    self.on_connected(id, rdma.is_some_and(|rdma| rdma.connect(id, contact)))
                }
                (Chore::Accept(contact), rdma) => self.accept_offloads(id, contact, rdma),
                (Chore::Register { key, is_long }, rdma) => {
                    self.answer_ask(id, key, is_long, rdma.map(|rdma| rdma.registrar()))
                }
                (Chore::Shut, rdma) => {
                    self.signal(id, Signal::Recalled { next_packet: rdma.and_then(|rdma| rdma.shut(id)) })
                }
            }
        }
    }
}
