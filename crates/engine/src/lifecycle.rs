//! How links begin and end, and what that means for the operations on them.

use std::net::SocketAddr;

use crate::completion::{Cause, Failure, Reporter};
use crate::credit::{Currency, Each};
use crate::engine::{Engine, Sink};
use crate::inbox::{Content, Inbox, MessageId};
use crate::link::{Link, LinkId, Standing};
use crate::matching::Posted;
use crate::operations::{Operations, Stage};
use crate::peers::PeerId;
use crate::wire::Frame;

/// Why a link is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The peer closed it on purpose.
    Goodbye,
    /// The peer vanished or broke the protocol.
    Lost,
    /// The dial was turned down, so no frame was taken.
    Refused,
    /// The dial got no answer, so no frame was taken.
    Unreachable,
}

impl Ending {
    /// What the link's operations fail with.
    pub fn cause(self) -> Cause {
        match self {
            Ending::Goodbye | Ending::Lost => Cause::Reset,
            Ending::Refused => Cause::Refused,
            Ending::Unreachable => Cause::Unreachable,
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// Dials a peer now, unless it has a link.
    pub fn connect(&mut self, sink: &mut impl Sink, peer: PeerId) {
        self.route(sink, peer);
    }

    /// The link for requests to a peer, dialled if there is none.
    #[inline]
    pub(crate) fn route(&mut self, sink: &mut impl Sink, peer: PeerId) -> LinkId {
        self.peers[peer].route.unwrap_or_else(|| {
            self.peers.hold(peer);
            let id = self.add_link(peer, Standing::Unheard);
            self.peers[peer].route = Some(id);
            sink.dial(id, self.peers[peer].address);
            id
        })
    }

    /// Whether a new peer can be let in: not while the messages of departed ones fill the budget.
    pub fn can_accept(&self) -> bool {
        !self.banks[Currency::Bytes].is_full_of_orphans()
    }

    /// Takes a link that a peer dialled. If we have dialled too, exactly one side must say that the
    /// other's link is `preferred`; that side moves over and retires its own.
    pub fn accept(&mut self, address: SocketAddr, preferred: bool) -> LinkId {
        let peer = self.peers.hold_address(address);
        let id = self.add_link(peer, Standing::Established);
        let route = *self.peers[peer].route.get_or_insert(id);
        if route != id && preferred {
            self.links[route].standing = Standing::Retiring { successor: id, synced: false };
            self.activate(route);
            self.prime_successor(route);
        }
        id
    }

    /// Asks for credit on the link that will replace a busy one, so that moving does not stall its sender.
    pub(crate) fn prime_successor(&mut self, id: LinkId) {
        let Standing::Retiring { successor, .. } = self.links[id].standing else { return };
        for currency in Currency::ALL {
            let busy = self.links[id].purses[currency].topped_up;
            let Some(purse) = self.links.get_mut(successor).map(|link| &mut link.purses[currency]) else {
                return;
            };
            if busy && !purse.topped_up && !std::mem::replace(&mut purse.asked, true) {
                self.queue_control(successor, Frame::Starved { currency, amount: 1 });
            }
        }
    }

    fn add_link(&mut self, peer: PeerId, standing: Standing) -> LinkId {
        let id =
            self.links.insert(Link::new(peer, standing, Each::new(|currency| self.banks[currency].open())));
        self.peers[peer].links.push(id);
        id
    }

    pub(crate) fn retire_if_drained(&mut self, sink: &mut impl Sink, id: LinkId) {
        let link = &mut self.links[id];
        let Standing::Retiring { successor, synced: true } = link.standing else { return };
        if !link.is_clear() || !link.awaiting.is_empty() || link.announced > 0 {
            return;
        }
        let peer = link.peer;
        if self.links.contains_key(successor) {
            self.handle_ending(id, Ending::Goodbye);
            self.peers[peer].route = Some(successor);
            sink.hang_up(id);
        } else {
            self.links[id].standing = Standing::Established;
        }
    }

    /// Ends a link, once all that arrived on it has been handled.
    ///
    /// Its transmit operations fail, and so do receives that had begun to take one of its messages.
    /// Messages that had wholly arrived stay. If the peer has no other link and did not say goodbye,
    /// the receives directed at it fail too.
    pub fn handle_ending(&mut self, id: LinkId, ending: Ending) {
        let cause = ending.cause();
        let failure = |left: bool| Failure { cause, outcome_unknown: left && cause == Cause::Reset };
        let link = &self.links[id];
        let peer = link.peer;
        let receiving = link.accounts[Currency::Announcements].is_in_use() || link.inflow.is_some();

        for op in self.operations.transmits.select(|transmit| transmit.link == id) {
            self.fail_transmit(op, failure(self.operations.transmits[op].stage != Stage::Queued));
        }
        if receiving {
            for message in self.unfinished_messages(id) {
                self.forget_message(message, failure(true));
            }
        }

        self.inbox.spares.clear();
        let link = self.links.remove(id).expect("a live link");
        for currency in Currency::ALL {
            self.banks[currency].close(&link.accounts[currency]);
        }
        self.feed_hungry();
        let entry = &mut self.peers[peer];
        entry.links.retain(|other| *other != id);
        if entry.route == Some(id) {
            entry.route = entry.links.last().copied();
        }
        if entry.links.is_empty() && ending != Ending::Goodbye {
            self.abort_receives(|receive| receive.filter.names(peer), cause);
        }
        self.peers.release(peer);
    }

    fn unfinished_messages(&self, id: LinkId) -> Vec<MessageId> {
        let messages = self.inbox.messages.iter().filter(|(_, message)| {
            message.link == id
                && matches!(message.content, Content::Arriving { .. } | Content::Announced { .. })
        });
        let mut messages: Vec<_> = messages.map(|(id, message)| (message.order, id)).collect();
        messages.sort_unstable();
        messages.into_iter().map(|(_, id)| id).collect()
    }

    /// Discards every operation and message, and gives up all lent memory. What is left in
    /// [`Engine::backlog`] after [`Engine::transmit`] is acknowledgements that peers are owed.
    /// From here on the driver may not send or accept, and what arrives is dropped.
    pub fn close(&mut self) {
        self.operations = Operations::default();
        self.posted = Posted::new();
        self.inbox = Inbox::new(0);
        self.inbox.deserted = Some(Cause::Cancelled);
        self.hungry.clear();
        for link in self.links.values_mut() {
            link.standing = Standing::Closing;
            link.control.retain(|frame| matches!(frame, Frame::Done { .. }));
            link.requests.clear();
            link.pulled.clear();
            (link.outflow, link.inflow) = (None, None);
            link.answers.interrupt(|_| true);
            link.answers.keep_successes();
            for currency in Currency::ALL {
                link.accounts[currency].granted();
            }
        }
    }
}
