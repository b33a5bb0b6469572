//! Who is in a group, and how that changes.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use event_listener::EventListener;
use futures_util::Stream;
use ripstop_membership::Membership;
use serde::{Deserialize, Serialize};

use super::driver::Shared;
use crate::Address;

/// A process in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// Its number, which does not change when others go.
    pub rank: usize,
    /// Its endpoint.
    pub address: Address,
    /// How many times the rank has joined: more than once after a restart, or an eviction that it survived.
    pub joins: u32,
}

/// The members at one moment. It can be sent to clients that are not members themselves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// How many joins and departures it reflects. It only grows, and members that agree have the same.
    pub version: u64,
    /// In order of rank.
    pub members: Vec<Member>,
}

impl View {
    pub(super) fn of(membership: &Membership<Address>) -> View {
        let members = membership.members();
        let members = members.map(|it| Member {
            rank: it.rank as usize,
            address: it.address,
            joins: it.life.div_ceil(2),
        });
        View { version: membership.version(), members: members.collect() }
    }

    /// The member with this rank, if it is in the view.
    pub fn member(&self, rank: usize) -> Option<&Member> {
        self.members.binary_search_by_key(&rank, |member| member.rank).ok().map(|index| &self.members[index])
    }
}

/// A difference between one view and the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Change {
    /// It is new, or it is back. If it went and came back between two looks, only this is seen.
    Joined(Member),
    /// It died, or did not answer for too long.
    Failed(Member),
    /// It left of its own accord.
    Left(Member),
    /// This member hears nobody, and takes itself for the one that is cut off. The others are probably
    /// evicting it, so it should not act for the group. It evicts nobody for silence meanwhile.
    Isolated,
    /// This member is no longer isolated.
    Reconnected,
}

/// A stream of [`Change`]s, from [`Group::changes`](super::Group::changes) until this member leaves or its
/// endpoint closes. It compares views, so a slow reader costs no memory and misses no lasting change.
pub struct Changes {
    shared: Arc<Shared>,
    view: View,
    isolated: bool,
    unread: VecDeque<Change>,
    listener: Option<EventListener>,
}

impl Changes {
    pub(super) fn new(shared: Arc<Shared>) -> Changes {
        let view = View::of(&shared.lock().membership);
        Changes { shared, view, isolated: false, unread: VecDeque::new(), listener: None }
    }

    /// The next change. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Change> {
        futures_util::StreamExt::next(self).await
    }

    /// The view that the stream has reached: the one it began from, or the one its latest change is part of.
    pub fn view(&self) -> &View {
        &self.view
    }

    fn compare(&mut self, membership: &Membership<Address>) {
        let old = std::mem::replace(&mut self.view, View::of(membership));
        for &member in &old.members {
            if self.view.member(member.rank).is_none_or(|now| now.address != member.address) {
                let left = membership.record(member.rank as u32).is_some_and(|record| record.has_left());
                self.unread.push_back(if left { Change::Left(member) } else { Change::Failed(member) });
            }
        }
        let joined = self.view.members.iter().filter(|&member| old.member(member.rank) != Some(member));
        self.unread.extend(joined.copied().map(Change::Joined));
        if std::mem::replace(&mut self.isolated, membership.is_isolated()) != self.isolated {
            self.unread.push_back(if self.isolated { Change::Isolated } else { Change::Reconnected });
        }
    }
}

impl Stream for Changes {
    type Item = Change;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Change>> {
        if let Some(change) = self.unread.pop_front() {
            return Poll::Ready(Some(change));
        }
        let (shared, mut listener) = (self.shared.clone(), self.listener.take());
        let next = shared.poll_until(&mut listener, context, |state| {
            if state.over {
                return Some(None);
            }
            self.compare(&state.membership);
            self.unread.pop_front().map(Some)
        });
        self.listener = listener;
        next
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").field("view", &self.view).finish_non_exhaustive()
    }
}
