//! The ranks that have not answered, and why.

use std::collections::BTreeMap;

use ripstop_runtime::view::Trouble;

use super::{Judge, Kind, Set};
use crate::top::job::members::State;
use crate::top::job::names::Party;

impl Judge<'_> {
    pub(super) fn lost_ranks(&mut self) {
        let mut by_trouble = BTreeMap::<Trouble, Set>::new();
        for (index, member) in self.members.all.iter().enumerate() {
            if let State::Lost(trouble) = member.state {
                by_trouble.entry(trouble).or_default().insert(index);
            }
            // A link's own network may be silent although ours is not.
            by_trouble
                .entry(Trouble::Unreachable)
                .or_default()
                .extend(member.silent.iter().filter(|_| member.is_stuck()));
        }
        for (trouble, mut lost) in by_trouble {
            // Ranks finish at different times, and a service keeps the addresses of clients that have.
            if trouble == Trouble::Gone {
                lost = self.awaited_by_name(&lost);
            }
            if !lost.is_empty() {
                let (kind, text) =
                    describe_trouble(trouble, &self.members.party(&lost), &self.members.hosts(&lost));
                self.blame(kind, &lost, text);
            }
        }
    }
}

fn describe_trouble(trouble: Trouble, party: &Party, hosts: &str) -> (Kind, String) {
    let on = |one, many| format!("{}, on {hosts}, {}", party.name, party.word(one, many));
    match trouble {
        Trouble::Unreachable => (
            Kind::Network,
            format!(
                "the network to {hosts} is silent, or that host is down, and links wait for up to RIPSTOP_PEER_TIMEOUT"
            ),
        ),
        Trouble::Stopped => {
            (Kind::Stopped, format!("{} stopped, by a signal or a debugger", on("is", "are")))
        }
        Trouble::Mute => {
            (Kind::Stopped, format!("{} not answer, and may be stopped, frozen or starved", on("does", "do")))
        }
        Trouble::Gone => (
            Kind::Gone,
            format!("{} died, or closed its endpoint as in MPI_Finalize", on("has", "have each")),
        ),
        Trouble::Refused => (
            Kind::Unknown,
            format!("cannot tell: {} another user's, or hidden by RIPSTOP_TOP=0", on("is", "are")),
        ),
        Trouble::OtherVersion => {
            (Kind::Unknown, format!("cannot tell: {} another version of ripstop", on("uses", "use")))
        }
        Trouble::NotAsked => {
            (Kind::Unknown, format!("cannot tell: no rank could pass a question on to {}", party.name))
        }
    }
}
