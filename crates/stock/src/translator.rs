//! The state of one open connection, between the engine's frames and the peer's.
//!
//! The peer's wire is one stream in each direction, with no credit, no cancel and no way to turn a request down. So:
//! - what the engine has no room for stays unread, which holds the peer back;
//! - while a payload is leaving, the engine's other lanes wait;
//! - what the wire cannot say is said by ending our direction, a *cut*. All that went before it still arrives.

use std::collections::VecDeque;

use ripstop_engine::limits::ANSWER_WINDOW;
use ripstop_engine::translation::{CreditKind, SendCredit};
use ripstop_engine::{Denial, Lane, LinkId, Segment, Violation};
use ripstop_link::{Fault, PathId};

use crate::inbound::Step;
use crate::wire::Head;

/// Stands in for the engine of a stock peer.
pub struct Translator {
    pub(crate) link: LinkId,
    pub(crate) path: PathId,
    pub(crate) cut: Option<Cut>,

    // From the peer to the engine.
    /// Bytes that have been read, and are only part of something or have had to wait.
    pub(crate) unread: Vec<u8>,
    /// What remains to be done for the frame that is arriving.
    pub(crate) steps: VecDeque<Step>,
    pub(crate) flow: Flow,
    /// By [`CreditKind`].
    pub(crate) credit: [SendCredit; 2],
    /// The longest unexpected message that credit is asked for. A longer one waits for its receive.
    pub(crate) held_max: usize,
    pub(crate) answer_window: usize,
    /// The peer's messages that the engine knows as announced, and how many there have been.
    pub(crate) announced: Vec<Announced>,
    pub(crate) announcements: u64,
    /// What each of the engine's next answers becomes.
    pub(crate) owed: VecDeque<Owed>,
    /// The first half of a short read that was asked for in two.
    pub(crate) first_half: Vec<u8>,

    // From the engine to the peer.
    pub(crate) serial: u8,
    /// The lane whose payload is leaving, and how much is left of that.
    pub(crate) leaving: Option<(Lane, usize)>,
    /// The segments of the engine's next listed request.
    pub(crate) segments: Vec<Segment>,
    /// The head of the second frame of the write that is leaving, if it needs two.
    pub(crate) second_head: Option<Box<Head>>,
    /// Frames of our own, which wait for that or for room.
    pub(crate) deferred: VecDeque<Deferred>,
    /// The engine's announced sends, until their payloads begin to leave.
    pub(crate) offers: Vec<Offer>,
    /// What the peer's next answers are for.
    pub(crate) awaited: VecDeque<Awaited>,
    /// The payload that is leaving is of the last of those.
    pub(crate) is_last_awaited_leaving: bool,
}

/// Why a connection delivers nothing more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The peer closed it between two frames. Stock does that both when it means to and when it dies.
    Closed,
    /// It ended in any other way.
    Failed(Fault),
    /// The peer sent something that no correct peer sends.
    Broken(&'static str),
}

impl From<Violation> for Stop {
    fn from(violation: Violation) -> Self {
        Stop::Broken(violation.0)
    }
}

/// Why we ended our direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Cut {
    #[error("a transfer that had begun was taken back")]
    TakenBack,
    #[error("a receive let go of a message that cannot be sent again")]
    Abandoned,
    #[error("its request was turned down, and it would have been told that {0}")]
    Denied(Denial),
    #[error("the endpoint is closing")]
    Closing,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Reading,
    /// The next step waits for a frame from the engine.
    Paused,
    /// One has come since.
    Woken,
    /// Something has been lost, so nothing after it may be delivered.
    Discarding,
}

pub(crate) struct Announced {
    /// What the engine knows it by.
    pub handle: u64,
    pub len: usize,
    pub confirm: bool,
    /// The peer's name for it, if the peer announced it and still has the payload.
    pub index: Option<u8>,
    pub clearance: Clearance,
    pub fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clearance {
    NotDue,
    Deferred,
    Sent,
}

/// What the engine has said of an announced message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    Undecided,
    /// No receive was there, so the engine would hold it.
    Unmatched,
    Pulled {
        receive: u64,
        len: usize,
    },
    Unwanted,
    /// Its payload has gone to a receive, and cannot be had again.
    Delivered,
}

#[derive(Clone, Copy)]
pub(crate) struct Owed {
    /// What the answer starts with. Some requests want none, and a long read has none left once it has begun.
    pub head: Option<Answer>,
    /// The bytes that it has yet to bring.
    pub left: usize,
    /// Its share of the engine's answer window.
    pub cost: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Answer {
    Ack,
    Response { len: usize },
}

#[derive(Clone, Copy)]
pub(crate) enum Deferred {
    Clear {
        index: u8,
    },
    /// The engine starts no stream for a message with no bytes.
    EmptyData {
        index: u8,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Offer {
    pub send: u64,
    pub len: usize,
    pub index: u8,
    pub is_cleared: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaited {
    Ack,
    /// The same, for an announced send.
    Done {
        send: u64,
    },
    /// It brings `len` of the `whole` bytes of a read, which may have been asked for in two frames.
    Response {
        len: usize,
        whole: usize,
    },
}

impl Translator {
    /// For a link that the engine has been told to [translate](ripstop_engine::Engine::translate).
    pub fn new(link: LinkId, path: PathId, receive_budget: usize) -> Self {
        Translator {
            link,
            path,
            cut: None,
            unread: Vec::new(),
            steps: VecDeque::new(),
            flow: Flow::Reading,
            credit: [CreditKind::Bytes, CreditKind::Announcements].map(SendCredit::new),
            // A window grows to half of the budget at most, and part of it may be in use.
            held_max: receive_budget / 4,
            answer_window: ANSWER_WINDOW,
            announced: Vec::new(),
            announcements: 0,
            owed: VecDeque::new(),
            first_half: Vec::new(),
            serial: 0,
            leaving: None,
            segments: Vec::new(),
            second_head: None,
            deferred: VecDeque::new(),
            offers: Vec::new(),
            awaited: VecDeque::new(),
            is_last_awaited_leaving: false,
        }
    }

    /// Whether it reads nothing until the engine has written something.
    pub fn is_paused(&self) -> bool {
        matches!(self.flow, Flow::Paused | Flow::Woken)
    }

    /// Whether that has happened, so that [`Translator::receive`] is due although no byte has come.
    pub fn is_woken(&self) -> bool {
        self.flow == Flow::Woken
    }

    /// Why we have ended our direction, if we have.
    pub fn cut(&self) -> Option<Cut> {
        self.cut
    }

    pub(crate) fn wake(&mut self) {
        if self.flow == Flow::Paused {
            self.flow = Flow::Woken;
        }
    }

    /// Gives back the memory that only a busy connection needs.
    pub(crate) fn trim(&mut self) {
        self.unread.shrink_to_fit();
        self.owed.shrink_to_fit();
        self.first_half.shrink_to_fit();
        self.awaited.shrink_to_fit();
    }
}
