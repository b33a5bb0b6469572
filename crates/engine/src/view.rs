//! What an engine is waiting for, as plain data.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::completion::{Cause, Kind, Reporter};
use crate::engine::Engine;
use crate::operations::{ReceiveId, Request, Role, Stage, TransmitId};
use crate::peer::credit::CreditKind;
use crate::peer::link::{LinkId, Standing};
use crate::recv::inbox::{Content, Holder, Message};
use crate::recv::matching::{Filter, Selector};

/// How many operations have been posted and how many messages have been kept. Each has its number in
/// one of these sequences, so a driver that notes them now and then can tell its age.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Sequence {
    pub posts: u64,
    pub arrivals: u64,
}

/// An unfinished operation, or a message that no receive has taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    /// Its place in [`Sequence`].
    pub number: u64,
    /// What it is.
    pub kind: ItemKind,
    /// A receive may have none.
    pub peer: Option<SocketAddr>,
    /// Only tagged messages, sends and receives have one.
    pub tag: Option<u64>,
    /// The bits of the tag that a receive ignores.
    pub ignore: u64,
    /// The word that travels with a message.
    pub data: Option<u64>,
    /// Not known for a short write or atomic that has left.
    pub bytes: Option<usize>,
    /// What must happen next.
    pub awaits: Awaited,
}

/// What an [`Item`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum ItemKind {
    Send,
    Receive,
    MultiReceive,
    Peek,
    Read,
    Write,
    Atomic,
    Message,
    /// A message whose body is still with its sender.
    Announcement,
}

/// What an [`Item`] waits for. The names are those of `ripstop top --json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Awaited {
    #[serde(rename = "credit from the peer")]
    Credit,
    #[serde(rename = "its turn on the link")]
    Turn,
    #[serde(rename = "room on the link")]
    Room,
    #[serde(rename = "a matching receive")]
    Receive,
    #[serde(rename = "the peer's adapter")]
    Adapter,
    #[serde(rename = "the peer's answer")]
    Answer,
    #[serde(rename = "the rest of its message")]
    Rest,
    #[serde(rename = "a matching message")]
    Message,
    #[serde(rename = "its claim's receive")]
    Claim,
}

/// The operations that failed because of a peer or the network.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Failures {
    pub count: u64,
    pub last: Option<Cause>,
}

impl Failures {
    pub(crate) fn note(&mut self, cause: Cause) {
        if cause != Cause::Cancelled {
            *self = Failures { count: self.count + 1, last: Some(cause) };
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// How far its sequences have come.
    pub fn sequence(&self) -> Sequence {
        Sequence { posts: self.operations.posts, arrivals: self.inbox.arrivals }
    }

    /// Since it was made.
    pub fn failures(&self) -> Failures {
        self.operations.failures
    }

    /// The bytes that may be sent on a link before its peer grants more. A stock peer grants none, and needs none.
    pub fn credit(&self, link: LinkId) -> Option<usize> {
        let link =
            self.links.get(link).filter(|link| !matches!(link.standing, Standing::Translated { .. }))?;
        Some(link.send_credit[CreditKind::Bytes].available)
    }

    /// The oldest unfinished operations, up to `most` receives and as many others, in posting order.
    pub fn waiting(&self, most: usize) -> Vec<Item> {
        let transmits = self.operations.transmits.select(|_| true).unwrap_or_default().into_iter().take(most);
        let receives = self.operations.receives.select(|_| true).unwrap_or_default().into_iter().take(most);
        let recent = self.operations.recent.iter().take(most);
        let mut items: Vec<Item> = receives
            .map(|id| self.receive_item(id))
            .chain(recent.map(|it| self.posted_item(it.order, &it.filter, it.buffer.len())))
            .collect();
        items.sort_unstable_by_key(|item| item.number);
        items.truncate(most);
        items.extend(transmits.map(|id| self.transmit_item(id)));
        items.sort_unstable_by_key(|item| item.number);
        items
    }

    /// The last peek to have found nothing, if any has since this was last called.
    pub fn take_missed_peek(&mut self) -> Option<Selector> {
        self.operations.missed_peek.take()
    }

    /// Describes such a peek.
    pub fn peek_item(&self, selector: Selector) -> Item {
        Item { kind: ItemKind::Peek, bytes: None, ..self.posted_item(0, &selector.into(), 0) }
    }

    /// How many messages no receive has taken, and the oldest `most` of them.
    pub fn unreceived(&self, most: usize) -> (usize, Vec<Item>) {
        let unmatched = |message: &&Message| matches!(message.holder, Holder::Waiting | Holder::Claim);
        let mut messages: Vec<&Message> = self.inbox.messages.values().filter(unmatched).collect();
        messages.sort_unstable_by_key(|message| message.order);
        (messages.len(), messages.iter().take(most).map(|message| self.message_item(message)).collect())
    }

    fn transmit_item(&self, id: TransmitId) -> Item {
        let table = &self.operations.transmits;
        let (transmit, kind) = (&table[id], table.ticket(id).kind());
        let link = &self.links[transmit.link];
        let streaming = link.outflow.is_some_and(|outflow| outflow.op == id);
        let is_send = matches!(kind, Kind::Send | Kind::TaggedSend);
        // A request that left at once has its slot's last occupant's `request` and `body`.
        let is_kept = is_send || streaming || matches!(transmit.stage, Stage::Queued | Stage::Offloaded);
        let label = match transmit.request {
            Request::Message { label, .. } if is_send => label,
            _ => Default::default(),
        };
        let short_of_credit = CreditKind::ALL.into_iter().any(|kind| link.send_credit[kind].asked);
        let awaits = match transmit.stage {
            Stage::Queued if short_of_credit => Awaited::Credit,
            Stage::Queued => Awaited::Turn,
            Stage::Issued if streaming => Awaited::Room,
            Stage::Announced { listed: true, .. } => Awaited::Room,
            Stage::Announced { wanted: 0, .. } => Awaited::Receive,
            Stage::Offloaded => Awaited::Adapter,
            Stage::Issued | Stage::Announced { .. } => Awaited::Answer,
        };
        let (kind, bytes) = match kind {
            Kind::Read => (ItemKind::Read, Some(transmit.result.len())),
            Kind::Write => (ItemKind::Write, is_kept.then(|| transmit.body.len())),
            _ => (
                if is_send { ItemKind::Send } else { ItemKind::Atomic },
                is_kept.then(|| transmit.body.len()),
            ),
        };
        Item {
            number: table.order(id),
            kind,
            peer: self.peers.address(link.peer),
            tag: label.tag,
            ignore: 0,
            data: label.data,
            bytes,
            awaits,
        }
    }

    fn receive_item(&self, id: ReceiveId) -> Item {
        let receive = &self.operations.receives[id];
        let number = self.operations.receives.order(id);
        let item = match receive.taking.and_then(|message| self.inbox.messages.get(message)) {
            Some(message) => Item { awaits: Awaited::Rest, ..self.message_item(message) },
            None => self.posted_item(number, &receive.filter, receive.buffer.len()),
        };
        let kind = if matches!(receive.role, Role::Multi { .. }) {
            ItemKind::MultiReceive
        } else {
            ItemKind::Receive
        };
        Item { number, kind, ..item }
    }

    fn posted_item(&self, number: u64, filter: &Filter, room: usize) -> Item {
        let selector = filter.selector();
        Item {
            number,
            kind: ItemKind::Receive,
            peer: selector.source.and_then(|peer| self.peers.address(peer)),
            tag: selector.tag,
            ignore: selector.ignore,
            data: None,
            bytes: Some(room),
            awaits: Awaited::Message,
        }
    }

    fn message_item(&self, message: &Message) -> Item {
        let kind = if matches!(message.content, Content::Announced { .. }) {
            ItemKind::Announcement
        } else {
            ItemKind::Message
        };
        let awaits = if message.holder == Holder::Claim { Awaited::Claim } else { Awaited::Receive };
        Item {
            number: message.order,
            kind,
            peer: self.peers.address(message.envelope.source),
            tag: message.envelope.label.tag,
            ignore: 0,
            data: message.envelope.label.data,
            bytes: Some(message.envelope.len),
            awaits,
        }
    }
}
