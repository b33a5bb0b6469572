//! Collectives that some rank has not joined, or has joined in another's place.

use std::collections::{BTreeMap, BTreeSet};

use super::{Judge, Kind, LINES_MAX, Set};
use crate::top::job::members::{Entry, Member, State};
use crate::top::job::names;
use crate::top::terms::{Call, Reading};

impl Judge<'_> {
    pub(super) fn collectives(&mut self) {
        let joined = self.those(|member| member.state == State::Waiting && member.collective().is_some());
        let Some(collective) = self.each(&joined).find_map(Member::collective) else { return };
        let is_outside = |member: &Member| {
            member.collective().is_none() && !matches!(member.state, State::Lost(_) | State::Outside)
        };
        let outside = self.those(is_outside);
        let steps = || {
            self.each(&joined).flat_map(|member| &member.waits).filter(|it| it.reading.call.is_collective())
        };
        let mut absent: Set =
            steps().filter_map(|step| step.peer).filter(|peer| outside.contains(peer)).collect();
        // A barrier's root may take from any source, and who is in its communicator is known only of MPI_COMM_WORLD.
        let is_sure =
            |step: &Entry| step.reading.communicator == 0 || (outside.len() == 1 && absent.is_empty());
        if steps().any(|step| step.peer.is_none() && is_sure(step)) {
            absent.extend(&outside);
        }
        // A host's leader may have joined, and be waiting for its host on a path that we do not see.
        let hosts: BTreeSet<_> =
            self.each(&absent).filter(|it| it.may_wait_unseen()).map(|it| &it.host).collect();
        absent.extend(self.those(|member| is_outside(member) && hosts.contains(&member.host)));
        let is_late = |member: &Member| !member.may_wait_unseen() && member.state != State::Moving;
        // One that waits for a rank that can still act is not the cause.
        let held_up = &self.those(|member| member.state == State::Waiting) - &self.waits.deadlocked;
        let absent = &(&(&absent & &self.those(is_late)) - &held_up) - &self.explained;
        let Some(&first) = absent.first() else { return };

        let (party, member) = (self.members.party(&absent), &self.members.all[first]);
        let alike = &absent & &self.those(|it| it.state == member.state && (it.state != State::Waiting));
        let doing = match (member.state, member.waits.first()) {
            (State::Waiting, Some(wait)) => {
                format!("{} waits in {}", self.members.name(first), self.members.phrase(wait))
            }
            (State::Idle, _) => self.idleness(&alike),
            _ => self.computation(&alike),
        };
        let is_one =
            self.each(&joined).all(|member| member.collective().map(|it| it.call) == Some(collective.call));
        // Its communicator may be one that the MPI has made for the step.
        let name = names::phrase(
            Reading {
                communicator: 0,
                call: if is_one { collective.call } else { Call::Collective(None) },
                ..collective
            },
            "",
        );
        let text = format!("{} not joined {name}: {doing}", party.does("has", "have"));
        // Either the one should not be waiting, or the other should have sent.
        let is_stuck = self.waits.deadlocked.contains(&first) && absent.len() == 1;
        match member.waits.first().and_then(|wait| wait.peer).filter(|peer| is_stuck && joined.contains(peer))
        {
            Some(peer) => {
                let both = [first, peer].into();
                let text = format!(
                    "{} wait for each other: {text}, which has joined",
                    self.members.party(&both).name
                );
                self.blame(Kind::Cycle, &both, text)
            }
            None => self.blame(Kind::Collective, &absent, text),
        }
    }

    /// Every deadlocked rank that is left is in some collective.
    pub(super) fn unlike_collectives(&mut self) {
        let stuck = &(&self.waits.deadlocked - &self.explained)
            & &self.those(|member| member.state == State::Waiting);
        let mut groups = BTreeMap::<String, Set>::new();
        for (&index, member) in stuck.iter().zip(self.each(&stuck)) {
            let Some(collective) = member.collective() else { return };
            groups.entry(names::phrase(collective, "")).or_default().insert(index);
        }
        let place = |(name, group): (&String, &Set)| {
            format!("{} in {name}", self.members.party(group).does("is", "are"))
        };
        let places = groups.iter().take(LINES_MAX).map(place).collect::<Vec<_>>().join(", ");
        let is_all_seen = self.those(Member::may_wait_unseen).is_empty() && stuck.len() > 1;
        match groups.len() {
            _ if !is_all_seen || !self.those(|it| it.state == State::Idle).is_subset(&self.explained) => {}
            1 => self.add(
                Kind::Mismatch,
                &stuck,
                format!("{places}, and no step can end, as when roots or the order of calls differ"),
            ),
            _ => self.add(Kind::Mismatch, &stuck, format!("the collectives differ: {places}")),
        }
    }
}
