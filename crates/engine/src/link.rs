//! The protocol's state for one link to a peer.

use std::collections::VecDeque;

use crate::answers::{Answers, Awaited};
use crate::credit::{Account, Currency, Each, Purse};
use crate::fifo::Fifo;
use crate::inbox::MessageId;
use crate::limits::ANSWER_WINDOW;
use crate::operations::{ReceiveId, TransmitId};
use crate::peers::PeerId;
use crate::target::Landing;
use crate::wire::Frame;

slotmap::new_key_type! {
    /// A link, from its dial or acceptance to its end. A later link to the same peer has another id.
    pub struct LinkId;
}

impl LinkId {
    /// A small number that no other live link of the engine has, for indexing a table.
    #[inline]
    pub fn index(self) -> usize {
        crate::handle::Handle::slot(self)
    }
}

pub(crate) struct Link {
    pub peer: PeerId,
    pub standing: Standing,
    /// It is in the engine's list of links with something to write.
    pub active: bool,
    pub purses: Each<Purse>,
    pub accounts: Each<Account>,
    pub control: VecDeque<Frame>,

    // What we ask of the peer.
    /// Operations that have not left, in posting order. Some may have been cancelled.
    pub requests: VecDeque<TransmitId>,
    pub cancelled_requests: usize,
    /// The request whose body is leaving.
    pub outflow: Option<Outflow>,
    /// Requests that have left and will be answered, in order.
    pub awaiting: Fifo<Awaited>,
    /// How many have been answered, which is the ordinal of the first in `awaiting`.
    pub answered: u64,
    /// How much of the long read at the front of `awaiting` has landed.
    pub answer_landed: usize,
    pub answer_window: usize,
    /// How many of our sends are announced here.
    pub announced: usize,
    /// Announced sends that have been pulled, and how much of the first has left, once it has begun.
    pub pulled: VecDeque<TransmitId>,
    pub pull_sent: Option<usize>,

    // What the peer asks of us.
    /// The request whose body is arriving.
    pub inflow: Option<Inflow>,
    pub answers: Answers,
    /// The stream that one of our pulls asked for.
    pub pull_inflow: PullInflow,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// We dialled, and have had no frame. The peer may yet refuse us, so no send is reported as sent
    /// until it is acknowledged.
    Unheard,
    Established,
    /// The peer dialled at the same time and its link is the one to keep. Ours acknowledges every
    /// send, so that it can be dropped without loss or reordering as soon as nothing is open on it.
    Retiring {
        successor: LinkId,
        synced: bool,
    },
    /// The endpoint is closing: what arrives is dropped.
    Closing,
}

#[derive(Clone, Copy)]
pub(crate) struct Outflow {
    pub op: TransmitId,
    pub sent: usize,
    /// The operation ends with the peer's answer rather than with the last chunk.
    pub awaited: bool,
}

pub(crate) enum Inflow {
    Message { message: MessageId, confirm: bool },
    Write(Landing),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct PullInflow {
    /// The message's receive when the stream began. Bytes for one that has since let go are dropped.
    pub receive: ReceiveId,
    pub message: MessageId,
    pub landed: usize,
    pub len: usize,
}

impl Link {
    pub(crate) fn new(peer: PeerId, standing: Standing, accounts: Each<Account>) -> Self {
        Link {
            peer,
            standing,
            active: false,
            purses: Each::new(Purse::new),
            accounts,
            control: VecDeque::new(),
            requests: VecDeque::new(),
            cancelled_requests: 0,
            outflow: None,
            awaiting: Fifo::default(),
            answered: 0,
            answer_landed: 0,
            answer_window: ANSWER_WINDOW,
            announced: 0,
            pulled: VecDeque::new(),
            pull_sent: None,
            inflow: None,
            answers: Answers::default(),
            pull_inflow: PullInflow::default(),
        }
    }

    /// Whether a new request may leave without passing an older one.
    #[inline]
    pub(crate) fn is_clear(&self) -> bool {
        self.requests.is_empty() && self.outflow.is_none()
    }

    /// Whether we can pay. If not, the peer is told, once.
    #[inline]
    pub(crate) fn afford(&mut self, currency: Currency, amount: usize) -> bool {
        let purse = &mut self.purses[currency];
        let affordable = purse.credit >= amount;
        if !affordable && !std::mem::replace(&mut purse.asked, true) {
            self.control
                .retain(|frame| !matches!(frame, Frame::Starved { currency: old, .. } if *old == currency));
            self.control.push_back(Frame::Starved { currency, amount });
        }
        affordable
    }
}
