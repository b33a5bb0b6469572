//! The protocol's state for one link to a peer.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::collections::fifo::Fifo;
use crate::completion::{Cause, Denial, Failure};
use crate::limits::ANSWER_WINDOW;
use crate::operations::{ReceiveId, TransmitId};
use crate::peer::credit::{CreditKind, Each, ReceiveCredit, SendCredit};
use crate::peer::peers::PeerId;
use crate::recv::inbox::MessageId;
use crate::rma::answers::{Answers, Awaited};
use crate::rma::guesses::Guesses;
use crate::rma::landing::Landing;
use crate::rma::offload::Initiator;
use crate::rma::regions::{Cursor, Segment};
use crate::send::injects::Copies;
use crate::wire::Frame;

slotmap::new_key_type! {
    /// A link, from its dial or acceptance to its end. A later link to the same peer has another id.
    pub struct LinkId;
}

impl LinkId {
    /// A small number that no other live link of the engine has, for indexing a table.
    #[inline]
    pub fn index(self) -> usize {
        crate::collections::handle::Handle::slot(self)
    }
}

/// Among a link's requests: the later ones wait until the earlier ones have been answered. No operation has
/// this handle, since its version is even.
pub(crate) const BARRIER: TransmitId = TransmitId::new(0);

pub(crate) struct Link {
    pub peer: PeerId,
    /// What receives call it: the peer's whole endpoint.
    pub source: PeerId,
    pub standing: Standing,
    /// It has [put an inject off](crate::Engine::puts_inject_off).
    pub has_put_off: bool,
    /// The last link to the peer did, and then failed.
    pub follows_failure: bool,
    pub guesses: Guesses,
    /// It is in the engine's list of links with something to write.
    pub active: bool,
    /// Since its last `Sync` it has had something that nothing answers: a cancel, or a datagram.
    pub unsynced: bool,
    pub send_credit: Each<SendCredit>,
    pub receive_credit: Each<ReceiveCredit>,
    pub control: VecDeque<Frame>,
    /// The peer's program will receive nothing more.
    pub peer_is_closing: bool,

    // What we ask of the peer.
    /// Operations that have not left, in posting order. Some may have been cancelled, and
    /// some are a [`BARRIER`].
    pub requests: VecDeque<TransmitId>,
    pub cancelled_requests: usize,
    /// The first so many are [urgent](crate::Options::urgent), and so have passed the rest.
    pub urgent: usize,
    pub copies: Copies,
    /// The last operation whose [list](crate::rma::lists) has left.
    pub last_listed: TransmitId,
    /// The request whose body is leaving.
    pub outflow: Option<Outflow>,
    /// How many sends the sink [holds](crate::Sink::hold).
    pub held: usize,
    /// Requests that have left and will be answered, in order.
    pub awaiting: Fifo<Awaited>,
    /// How many have been answered, which is the ordinal of the first in `awaiting`.
    pub answered: u64,
    /// How much of the long read at the front of `awaiting` has landed.
    pub answer_landed: usize,
    pub answer_window: usize,
    /// Once adapters have come into it.
    pub offload: Option<Box<Initiator>>,
    /// Our sends that are announced here.
    pub announced: FxHashSet<TransmitId>,
    /// The last of them to be deferred, and those whose bodies the peer has asked for. Some may have ended.
    pub last_deferred: TransmitId,
    pub unmatched: VecDeque<TransmitId>,
    /// Announced sends that have been pulled, and how much of the first has left, once it has begun.
    pub pulled: VecDeque<TransmitId>,
    pub pull_sent: Option<usize>,

    // What the peer asks of us.
    /// For its next listed request.
    pub segments: Vec<Segment>,
    /// The request whose body is arriving.
    pub inflow: Option<Inflow>,
    /// The segments of the last access that had to be [served](crate::Engine::serve), which may be that request.
    pub cursors: Vec<Cursor>,
    pub answers: Answers,
    /// The peer's announced messages, by its handles for them.
    pub announcements: FxHashMap<u64, MessageId>,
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
    /// The peer speaks another protocol, and the sink [translates](crate::translation).
    Translated {
        announces: bool,
    },
    /// The endpoint is closing: what arrives is dropped.
    Closing,
}

/// What a link may have to write, so that a turn passes over the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Due {
    pub control: bool,
    pub answers: bool,
    pub requests: bool,
    pub pulled: bool,
}

impl Due {
    pub(crate) const NOTHING: Due = Due { control: false, answers: false, requests: false, pulled: false };
}

#[derive(Clone, Copy)]
pub(crate) struct Outflow {
    pub op: TransmitId,
    pub sent: usize,
    /// The operation ends with the peer's answer rather than with the last chunk.
    pub awaited: bool,
}

pub(crate) enum Inflow {
    Message {
        message: MessageId,
        confirm: bool,
    },
    /// The rest of a message that has nowhere to go.
    Dropped {
        left: usize,
        /// What its sender is told, if it asked.
        answer: Option<Result<(), Denial>>,
    },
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
    pub(crate) fn new(
        (peer, source): (PeerId, PeerId),
        standing: Standing,
        receive_credit: Each<ReceiveCredit>,
    ) -> Self {
        Link {
            peer,
            source,
            standing,
            has_put_off: false,
            follows_failure: false,
            guesses: Guesses::default(),
            active: false,
            unsynced: false,
            send_credit: Each::new(SendCredit::new),
            receive_credit,
            control: VecDeque::new(),
            requests: VecDeque::new(),
            cancelled_requests: 0,
            urgent: 0,
            last_listed: TransmitId::default(),
            outflow: None,
            held: 0,
            awaiting: Fifo::default(),
            answered: 0,
            answer_landed: 0,
            answer_window: ANSWER_WINDOW,
            offload: None,
            announced: FxHashSet::default(),
            last_deferred: TransmitId::default(),
            unmatched: VecDeque::new(),
            announcements: FxHashMap::default(),
            copies: Copies::default(),
            peer_is_closing: false,
            pulled: VecDeque::new(),
            pull_sent: None,
            segments: Vec::new(),
            inflow: None,
            cursors: Vec::new(),
            answers: Answers::default(),
            pull_inflow: PullInflow::default(),
        }
    }

    /// What a receive learns if the peer takes back the message that it has matched. From a peer that is closing,
    /// no other will come.
    pub(crate) fn withdrawal(&self) -> Failure {
        match self.peer_is_closing {
            true => Failure { cause: Cause::Reset, outcome_unknown: true },
            false => Failure::certain(Cause::NoMessage),
        }
    }

    /// Whether a new request may leave without passing an older one.
    #[inline]
    pub(crate) fn is_clear(&self) -> bool {
        self.requests.is_empty() && self.outflow.is_none()
    }

    /// Whether our messages wait for the peer already, and there is the credit to announce another.
    pub(crate) fn is_streaming(&self) -> bool {
        (!self.requests.is_empty() || self.announced.contains(&self.last_deferred))
            && self.send_credit[CreditKind::Announcements].available > 0
    }

    /// Whether any request has left and not ended.
    #[inline]
    pub(crate) fn has_open_requests(&self) -> bool {
        !self.awaiting.is_empty() || !self.announced.is_empty() || self.held > 0 || self.offloaded() > 0
    }

    #[inline]
    pub(crate) fn offloaded(&self) -> usize {
        self.offload.as_ref().map_or(0, |offload| offload.len())
    }

    /// Whether there is a control frame to write.
    #[inline]
    pub(crate) fn has_control(&self) -> bool {
        !self.control.is_empty() || self.send_credit.iter().any(|credit| credit.unsent_ask.is_some())
    }

    #[inline(always)]
    pub(crate) fn due(&self) -> Due {
        Due {
            control: self.has_control() || self.receive_credit.iter().any(ReceiveCredit::has_news),
            answers: !self.answers.is_empty(),
            requests: !self.is_clear()
                || !self.unmatched.is_empty()
                || self.standing != Standing::Established,
            pulled: !self.pulled.is_empty(),
        }
    }

    /// About how many of our operations are unfinished: one that was cancelled may still count.
    pub(crate) fn transmit_count(&self) -> usize {
        let streaming = self.outflow.is_some_and(|outflow| !outflow.awaited);
        let queued = self.requests.len() - self.cancelled_requests;
        queued
            + self.awaiting.len()
            + self.offloaded()
            + self.announced.len()
            + self.held
            + usize::from(streaming)
    }

    /// The peer's messages that have begun to arrive, or been announced.
    pub(crate) fn unfinished_messages(&self) -> impl Iterator<Item = MessageId> {
        let arriving = match self.inflow {
            Some(Inflow::Message { message, .. }) => Some(message),
            _ => None,
        };
        self.announcements.values().copied().chain(arriving)
    }

    /// Makes room for all that one more announcement, ours or the peer's, may add to the link's queues.
    pub(crate) fn reserve_announcement(&mut self) -> bool {
        let (ours, theirs) = (self.announced.len() + 1, self.announcements.len() + 1);
        self.announced.try_reserve(1).is_ok()
            && self.announcements.try_reserve(1).is_ok()
            && self.pulled.try_reserve(ours.saturating_sub(self.pulled.len())).is_ok()
            && self.control.try_reserve(ours + theirs).is_ok()
    }
}
