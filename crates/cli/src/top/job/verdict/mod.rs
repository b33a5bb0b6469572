//! Drawing conclusions from a job's members. The likeliest causes come first, and what follows from one is not repeated.

mod collectives;
mod lost;
mod remainder;

use std::collections::{BTreeSet, HashMap};

use ripstop_runtime::view::Limit;
use serde::Serialize;

use super::members::{Member, Members, State};
use super::near_match::{self, Field, NearMatch};
use super::waits::{Edge, Waits};
use crate::top::units::{counted, duration};

/// Of one kind, and of the steps that are told of a cycle.
const LINES_MAX: usize = 3;

#[derive(Serialize)]
pub struct Verdict {
    pub kind: Kind,
    /// Those that it lays the wait on.
    pub ranks: BTreeSet<u32>,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Network,
    Stopped,
    Gone,
    Limit,
    Mismatch,
    Cycle,
    Collective,
    Computing,
    Idle,
    Hint,
    NoHang,
    Unknown,
}

type Set = BTreeSet<usize>;

struct Judge<'a> {
    members: &'a Members,
    waits: Waits,
    verdicts: Vec<Verdict>,
    /// The members that a verdict has named, as its cause or as waiting for that.
    explained: Set,
}

pub fn reach(members: &Members) -> Vec<Verdict> {
    let mut judge =
        Judge { members, waits: Waits::new(members), verdicts: Vec::new(), explained: Set::new() };
    let (found, early): (Vec<_>, _) = near_match::find(members, &judge.waits)
        .into_iter()
        .partition(|it| judge.waits.deadlocked.contains(&it.receiver));
    let (strong, weak): (_, Vec<_>) = found.into_iter().partition(|it| it.field < Field::Source);
    judge.lost_ranks();
    judge.limits(&judge.waits.deadlocked.clone());
    judge.near_matches(strong, Kind::Mismatch);
    judge.cycles(Edge::Direct);
    judge.near_matches(
        weak.into_iter().filter(|it| !judge.explained.contains(&it.receiver)).collect(),
        Kind::Mismatch,
    );
    judge.collectives();
    judge.computing_ranks();
    judge.limits(&(&judge.those(|member| member.state != State::Moving) - &judge.waits.deadlocked));
    judge.near_matches(early, Kind::Hint);
    judge.unlike_collectives();
    judge.cycles(Edge::Collective);
    judge.idle_ranks();
    judge.the_rest();
    judge.verdicts
}

impl Judge<'_> {
    fn those(&self, test: impl Fn(&Member) -> bool) -> Set {
        (0..self.members.all.len()).filter(|&index| test(&self.members.all[index])).collect()
    }

    fn each<'a>(&'a self, set: &'a Set) -> impl Iterator<Item = &'a Member> {
        set.iter().map(|&index| &self.members.all[index])
    }

    fn least_time(&self, set: &Set) -> String {
        duration(self.each(set).map(|member| member.seconds).fold(f64::INFINITY, f64::min))
    }

    /// Those of the set that somebody waits for.
    fn awaited(&self, set: Set) -> Set {
        let unexplained = &self.waits.waiting_for(&set, Edge::Possible) - &self.explained;
        let by_name = self.awaited_by_name(&set);
        if unexplained.is_subset(&self.waits.waiting_for(&by_name, Edge::Possible)) { by_name } else { set }
    }

    fn add(&mut self, mut kind: Kind, causes: &Set, mut text: String) {
        let threaded = causes & &self.those(|member| member.is_threaded);
        if matches!(kind, Kind::Cycle | Kind::Mismatch) && !threaded.is_empty() {
            let others = self.members.party(&threaded).name;
            (kind, text) = (
                Kind::Unknown,
                format!("cannot tell, since another thread of {others} may still act: {text}"),
            );
        }
        self.explained.extend(causes);
        let ranks = self.each(causes).filter_map(|member| member.rank).collect();
        self.verdicts.push(Verdict { kind, ranks, text });
    }

    /// The same, and says who waits for the causes.
    fn blame(&mut self, kind: Kind, causes: &Set, mut text: String) {
        let mut waiting = self.waits.waiting_for(causes, Edge::Possible);
        let known = self.explained.clone();
        self.explained.extend(&waiting);
        waiting.retain(|index| self.members.all[*index].state == State::Waiting && !known.contains(index));
        if !waiting.is_empty() {
            let (waiters, causes) = (self.members.party(&waiting), self.members.party(causes));
            text += &format!("; {} for {}", waiters.does("waits", "wait"), causes.name);
        }
        self.add(kind, causes, text);
    }

    fn awaited_by_name(&self, set: &Set) -> Set {
        let waiting = self.members.all.iter().filter(|member| member.state == State::Waiting);
        waiting
            .flat_map(|member| &member.waits)
            .filter_map(|wait| wait.peer)
            .filter(|peer| set.contains(peer))
            .collect()
    }

    fn limits(&mut self, held: &Set) {
        let limits: BTreeSet<Limit> =
            self.each(held).flat_map(|member| member.stalls.iter().copied()).collect();
        for limit in limits {
            let full = &self.those(|member| member.stalls.contains(&limit)) & held;
            self.blame(
                Kind::Limit,
                &full,
                format!("{} at a limit: {limit}", self.members.party(&full).does("is", "are")),
            );
        }
    }

    fn near_matches(&mut self, mut found: Vec<NearMatch>, kind: Kind) {
        found.retain(|it| self.members.all[it.receiver].stalls.is_empty());
        let mut by_pattern = HashMap::<_, Vec<&NearMatch>>::new();
        found.iter().for_each(|it| by_pattern.entry(it.pattern()).or_default().push(it));
        let mut groups: Vec<_> = by_pattern.into_values().collect();
        groups.sort_by_key(|group| (group[0].field, group[0].receiver));
        // Tags that follow the rank give each its own pattern.
        let rest = groups.split_off(groups.len().min(LINES_MAX)).concat();
        groups.last_mut().into_iter().for_each(|last| last.extend(&rest));
        for group in groups {
            let (receivers, mut text): (Set, _) =
                (group.iter().map(|it| it.receiver).collect(), group[0].describe(self.members));
            if group.len() > 1 {
                text += &format!(
                    "; likewise {}",
                    self.members.party(&(&receivers - &[group[0].receiver].into())).name
                );
            }
            let start = if kind == Kind::Hint { "unless the right message is still to come, " } else { "" };
            self.blame(kind, &receivers, format!("{start}{text}"));
        }
    }

    fn cycles(&mut self, loosest: Edge) {
        let mut cycles = self.waits.cycles(loosest);
        let causes: BTreeSet<u32> =
            self.verdicts.iter().flat_map(|verdict| verdict.ranks.iter().copied()).collect();
        cycles.retain(|cycle| match loosest {
            Edge::Direct => {
                self.each(cycle).all(|member| member.rank.is_none_or(|rank| !causes.contains(&rank)))
            }
            _ => cycle.is_disjoint(&self.explained),
        });
        let Some(first) = cycles.first() else { return };
        let (party, all) = (self.members.party(first), cycles.iter().flatten().copied().collect::<Set>());
        let mut text =
            format!("{}: {}", party.does("waits for itself", "wait for each other"), self.steps(first));
        if cycles.len() > 1 {
            let others = self.members.party(&(&all - first)).name;
            text += &format!("; likewise {others}, in {}", counted(cycles.len() - 1, "more cycle"));
        }
        self.blame(Kind::Cycle, &all, text);
    }

    /// The start of a walk round a cycle.
    fn steps(&self, cycle: &Set) -> String {
        let mut next = cycle.iter().copied().min_by_key(|&index| self.members.all[index].rank);
        let (mut seen, mut steps) = (Set::new(), Vec::new());
        while let Some(index) = next.filter(|&index| seen.insert(index)) {
            if steps.len() == LINES_MAX {
                return steps.join(", ") + ", and so on";
            }
            let wait = self.members.all[index]
                .waits
                .iter()
                .find(|wait| wait.peer.is_some_and(|it| cycle.contains(&it)));
            steps.extend(
                wait.map(|wait| format!("{} in {}", self.members.name(index), self.members.phrase(wait))),
            );
            next = wait.and_then(|wait| wait.peer);
        }
        steps.join(", ")
    }

    fn computation(&self, set: &Set) -> String {
        let library = if self.each(set).all(|member| member.is_mpi) { "MPI" } else { "ripstop" };
        let (party, time) = (self.members.party(set), self.least_time(set));
        format!("{} been computing, or blocked outside {library}, for {time}", party.does("has", "have"))
    }

    fn idleness(&self, set: &Set) -> String {
        let (party, time) = (self.members.party(set), self.least_time(set));
        format!(
            "{} been polling with nothing posted for {time}, as in MPI_Finalize or on shared memory of the MPI's own",
            party.does("has", "have")
        )
    }

    fn computing_ranks(&mut self) {
        let busy = self.awaited(
            &self.those(|member| matches!(member.state, State::Away | State::Working)) - &self.explained,
        );
        if !busy.is_empty() {
            self.blame(Kind::Computing, &busy, self.computation(&busy));
        }
    }

    fn idle_ranks(&mut self) {
        let idle =
            &self.those(|member| member.state == State::Idle && !member.may_wait_unseen()) - &self.explained;
        let idle = self.awaited(idle);
        if !self.waits.waiting_for(&idle, Edge::Possible).is_disjoint(&self.waits.deadlocked) {
            self.blame(Kind::Idle, &idle, self.idleness(&idle));
        }
    }
}
