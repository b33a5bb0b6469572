//! The engine's state, and the loop that writes what its links have to say.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ripstop_memory::Span;
use slotmap::SlotMap;

use crate::completion::Reporter;
use crate::limits::{BYTES_PER_TURN, FRAME_PAYLOAD_MAX, Limit, Limits, STEPS_PER_TURN, UNREAD_AHEAD_MAX};
use crate::operations::{Operations, ReceiveId};
use crate::peer::credit::{CreditBudget, CreditKind, Each, ReceiveCredit};
use crate::peer::destination::PeerAddress;
use crate::peer::link::{Due, Link, LinkId, Standing};
use crate::peer::peers::{PeerId, Peers};
use crate::recv::inbox::Inbox;
use crate::recv::matching::Posted;
use crate::rma::offload::Chore;
use crate::rma::regions::Regions;
use crate::sink::{Debt, Sink};
use crate::wire::Frame;

/// A peer broke the protocol. The driver ends its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent {0}")]
pub struct Violation(pub &'static str);

/// What an engine holds at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Unfinished operations.
    pub operations: usize,
    /// Messages that have arrived or been announced, and have not been consumed.
    pub messages: usize,
    /// Addresses that something refers to.
    pub peers: usize,
    /// Live links.
    pub links: usize,
    /// The bytes of the receive budget that peers hold or may use.
    pub lent: usize,
    /// The bytes of messages whose senders have left.
    pub departed: usize,
    /// The bytes of injects that have yet to leave.
    pub copied: usize,
}

/// The protocol state of one endpoint. Dropping it discards its operations.
pub struct Engine<R> {
    pub(crate) reporter: R,
    pub(crate) operations: Operations,
    pub(crate) posted: Posted<ReceiveId>,
    pub(crate) inbox: Inbox,
    pub(crate) regions: Regions,
    pub(crate) peers: Peers,
    pub(crate) links: SlotMap<LinkId, Link>,
    pub(crate) budgets: Each<CreditBudget>,
    /// Links that may have something to write.
    pub(crate) active: Vec<LinkId>,
    /// Links whose peers wait for credit that the budget did not have.
    pub(crate) hungry: BTreeSet<LinkId>,
    pub(crate) chores: Vec<(LinkId, Chore)>,
    /// Gathers short messages, and swallows chunks that nobody wants any more.
    pub(crate) scratch: Vec<u8>,
    /// The bytes of chunks that count against this turn.
    pub(crate) pushed: usize,
    pub(crate) inject_max: usize,
    pub(crate) datagrams: bool,
    pub(crate) is_closing: bool,
    pub(crate) orders_after_reads: bool,
    pub(crate) rma_passes_sends: bool,
    pub(crate) limits: Limits,
    /// The limits that it has ever reached.
    pub(crate) reached: Vec<Limit>,
}

/// What came of an attempt to write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Step {
    Advanced,
    /// There is nothing to write until a post or a frame changes that.
    Idle,
    /// The sink has no room.
    Blocked,
}

impl Step {
    #[inline]
    pub(crate) fn from_sent(sent: bool) -> Self {
        if sent { Step::Advanced } else { Step::Blocked }
    }
}

impl<R: Reporter> Engine<R> {
    /// An engine that will hold up to `receive_budget` bytes of unexpected messages.
    pub fn new(reporter: R, receive_budget: usize) -> Self {
        Engine::with_limits(reporter, Limits::new(receive_budget))
    }

    /// An engine with other limits than the usual ones.
    pub fn with_limits(reporter: R, limits: Limits) -> Self {
        Engine {
            reporter,
            operations: Operations::default(),
            posted: Posted::new(),
            inbox: Inbox::new(limits.receive_budget),
            regions: Regions::default(),
            peers: Peers::default(),
            links: SlotMap::default(),
            budgets: Each::new(|kind| CreditBudget::new(kind, &limits)),
            active: Vec::new(),
            hungry: BTreeSet::new(),
            chores: Vec::new(),
            scratch: Vec::new(),
            pushed: 0,
            inject_max: FRAME_PAYLOAD_MAX,
            datagrams: false,
            is_closing: false,
            orders_after_reads: false,
            rma_passes_sends: false,
            limits,
            reached: Vec::new(),
        }
    }

    /// From now on a message fits one frame, and is sent once a link has it, whatever becomes of that link.
    pub fn send_datagrams(&mut self) {
        self.datagrams = true;
    }

    /// From now on nothing overtakes a long read, whose bytes are taken from the region only as they leave.
    /// That costs a round trip for the first request of another kind that follows one.
    pub fn order_after_reads(&mut self) {
        self.orders_after_reads = true;
    }

    /// From now on a read or a write may reach the peer's region before its engine has taken an earlier message.
    /// Otherwise the first to follow a message cannot be offloaded.
    pub fn let_rma_pass_sends(&mut self) {
        self.rma_passes_sends = true;
    }

    /// The reporter that the engine was made with.
    #[inline]
    pub fn reporter(&mut self) -> &mut R {
        &mut self.reporter
    }

    /// The peers that the engine knows.
    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// A handle for an address, good until [`Engine::release_peer`]. Nothing is dialled yet.
    pub fn hold_peer(&mut self, address: impl Into<PeerAddress>) -> PeerId {
        self.peers.hold_address(address.into())
    }

    /// Gives a peer a second address, for when its first does not answer.
    pub fn set_fallback(&mut self, peer: PeerId, fallback: Option<IpAddr>) {
        self.peers[peer].fallback = fallback;
    }

    /// One more hold on a peer that is held already, without looking its address up.
    #[inline]
    pub fn hold_again(&mut self, peer: PeerId) {
        self.peers.hold(peer);
    }

    /// Gives a handle back. The peer's links, messages and operations carry on.
    pub fn release_peer(&mut self, peer: PeerId) {
        self.peers.release(peer);
    }

    /// What the engine holds now.
    pub fn usage(&self) -> Usage {
        Usage {
            operations: self.operations.transmits.len() + self.operations.receive_count(),
            messages: self.inbox.messages.len(),
            peers: self.peers.len(),
            links: self.links.len(),
            lent: self.budgets[CreditKind::Bytes].lent(),
            departed: self.budgets[CreditKind::Bytes].orphaned(),
            copied: self.operations.copies.bytes,
        }
    }

    /// Whether any send, read, write or atomic is unfinished.
    #[inline]
    pub fn has_open_transmits(&self) -> bool {
        self.operations.transmits.len() > 0
    }

    /// Whether so much waits for the program that taking more on its behalf could bring it to a limit.
    pub fn is_ahead_of_program(&self) -> bool {
        self.inbox.unexpected_bytes > self.limits.receive_budget / 8
            || self.reporter.unread() > UNREAD_AHEAD_MAX
    }

    /// A quick test for whether [`Engine::awaits`] may hold of any link.
    #[inline]
    pub fn may_await_peers(&self) -> bool {
        self.has_open_transmits() || !self.inbox.messages.is_empty() || !self.active.is_empty()
    }

    /// Whether anything may be waiting for the peer to read what this link has sent.
    pub fn awaits(&self, id: LinkId) -> bool {
        let waits = |link: &Link| link.active || link.transmit_count() > 0 || !link.announcements.is_empty();
        self.links.get(id).is_some_and(waits)
    }

    /// The links that had more to write when [`Engine::transmit`] last returned.
    #[inline]
    pub fn backlog(&self) -> &[LinkId] {
        &self.active
    }

    /// Writes what is waiting, giving each link one turn. Returns whether anything was written.
    #[inline]
    pub fn transmit(&mut self, sink: &mut impl Sink) -> bool {
        !self.active.is_empty() && self.transmit_active(sink)
    }

    fn transmit_active(&mut self, sink: &mut impl Sink) -> bool {
        let mut advanced = false;
        let mut index = 0;
        while let Some(&id) = self.active.get(index) {
            if self.links.contains_key(id) && self.take_turn(sink, id, &mut advanced) != Step::Idle {
                index += 1;
                continue;
            }
            self.active.swap_remove(index);
            if let Some(link) = self.links.get_mut(id) {
                link.active = false;
                if link.standing != Standing::Established {
                    self.retire_if_drained(sink, id);
                }
            }
        }
        advanced
    }

    /// Writes on one link, control frames first and then the lanes in rotation.
    pub(crate) fn take_turn(&mut self, sink: &mut impl Sink, id: LinkId, advanced: &mut bool) -> Step {
        let mut due = self.links[id].due();
        for step in 0..STEPS_PER_TURN {
            if due.control && self.write_control(sink, id, advanced) == Step::Blocked {
                return Step::Blocked;
            }
            // A stream in any lane would otherwise take all the room as it came.
            if due.requests
                && self.links[id].urgent > 0
                && self.write_urgent(sink, id, advanced) == Step::Blocked
            {
                return Step::Blocked;
            }
            let steps = [
                if due.answers { self.write_answer(sink, id) } else { Step::Idle },
                if due.requests { self.write_request(sink, id) } else { Step::Idle },
                if due.pulled { self.write_pulled(sink, id) } else { Step::Idle },
            ];
            let link = &self.links[id];
            if steps.contains(&Step::Advanced) {
                *advanced = true;
            } else if steps.contains(&Step::Blocked) {
                return Step::Blocked;
            } else if !link.has_control() {
                return Step::Idle;
            }
            due = link.due();
            if due == Due::NOTHING {
                return Step::Idle;
            }
            // Counting from here costs nothing to the many turns of one step.
            if step == 0 {
                self.pushed = 0;
            } else if self.pushed >= BYTES_PER_TURN {
                break;
            }
        }
        Step::Advanced
    }

    #[inline(never)]
    fn write_control(&mut self, sink: &mut impl Sink, id: LinkId, advanced: &mut bool) -> Step {
        let link = &mut self.links[id];
        while let Some(&frame) = link.control.front() {
            if !sink.send(id, &frame.encode(), Span::EMPTY) {
                return Step::Blocked;
            }
            if matches!(frame, Frame::Done { .. }) {
                sink.owe(id, Debt::Answer);
            }
            link.control.pop_front();
            *advanced = true;
        }
        for kind in CreditKind::ALL {
            let credit = &mut self.links[id].send_credit[kind];
            if let Some(amount) = credit.unsent_ask {
                if !sink.send(id, &Frame::Starved { kind, amount }.encode(), Span::EMPTY) {
                    return Step::Blocked;
                }
                (credit.unsent_ask, *advanced) = (None, true);
            }
            if self.links[id].receive_credit[kind].has_news() {
                if !self.write_grant(sink, id, kind) {
                    return Step::Blocked;
                }
                *advanced = true;
            }
        }
        Step::Idle
    }

    pub(crate) fn write_grant(&mut self, sink: &mut impl Sink, id: LinkId, kind: CreditKind) -> bool {
        if self.budgets[kind].review(&mut self.links[id].receive_credit[kind]) {
            self.feed_hungry();
        }
        if std::mem::take(&mut self.budgets[kind].lacked_memory) {
            self.reach(Limit::Memory);
        }
        let credit = &mut self.links[id].receive_credit[kind];
        let (amount, hungry) = (credit.grantable(), credit.is_hungry());
        let grant = Frame::Grant { kind, amount };
        if (amount > 0 || hungry) && !sink.send(id, &grant.encode(), Span::EMPTY) {
            return false;
        }
        if hungry {
            credit.refused();
        } else {
            credit.granted();
            if !self.hungry.is_empty() && !self.links[id].receive_credit.iter().any(ReceiveCredit::is_hungry)
            {
                self.hungry.remove(&id);
            }
        }
        true
    }

    /// Notes that a link may have something to write.
    #[inline]
    pub(crate) fn activate(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].active, true) {
            self.active.push(id);
        }
    }

    pub(crate) fn queue_control(&mut self, id: LinkId, frame: Frame) {
        self.links[id].control.push_back(frame);
        self.activate(id);
    }

    #[inline(always)]
    pub(crate) fn free_credit(&mut self, id: LinkId, kind: CreditKind, cost: usize) {
        match self.links.get_mut(id).map(|link| link.receive_credit[kind].free(cost)) {
            Some(false) => {}
            Some(true) => self.activate(id),
            None => self.budgets[kind].free_orphan(cost),
        }
    }

    pub(crate) fn on_starved(&mut self, id: LinkId, kind: CreditKind, amount: usize) {
        let credit = &mut self.links[id].receive_credit[kind];
        self.budgets[kind].relieve(credit, amount);
        if credit.is_hungry() {
            self.hungry.insert(id);
        }
        self.activate(id);
    }

    /// The budget has got something back: offers it to the peers that are waiting.
    pub(crate) fn feed_hungry(&mut self) {
        for id in std::mem::take(&mut self.hungry) {
            let Some(link) = self.links.get_mut(id) else { continue };
            let mut hungry = false;
            for kind in CreditKind::ALL {
                if link.receive_credit[kind].is_hungry() {
                    self.budgets[kind].reconsider(&mut link.receive_credit[kind]);
                    hungry |= link.receive_credit[kind].is_hungry();
                }
            }
            if hungry {
                self.hungry.insert(id);
            }
            self.activate(id);
        }
    }
}
