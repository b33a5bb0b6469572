//! Drawing conclusions from a job's members. The likeliest causes come first, and what follows from one is not repeated.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ripstop_runtime::view::{ItemKind, Limit, Trouble};
use serde::Serialize;

use super::members::{Entry, Member, Members, State};
use super::names::{self, Party};
use super::near_match::{self, Field, NearMatch};
use super::waits::{Edge, Waits};
use crate::top::terms::{Call, Reading};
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

    fn lost_ranks(&mut self) {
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

    fn collectives(&mut self) {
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
    fn unlike_collectives(&mut self) {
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

    /// A rank that tries a lock again and again is active too.
    fn activity(&self, moving: Set) -> (Kind, Set, String) {
        let is_atomic = |wait: &&Entry| wait.reading.call == Call::Plain(ItemKind::Atomic);
        let atomic = moving
            .iter()
            .find_map(|&index| Some((index, self.members.all[index].waits.iter().find(is_atomic)?)));
        let waiting = self.those(|member| member.state == State::Waiting);
        let mut text = format!("something was posted or moved {} ago", self.least_time(&moving));
        if !waiting.is_empty() {
            text += &format!(
                ", though {} waited for {}",
                self.members.party(&waiting).does("has", "have"),
                self.least_time(&waiting)
            );
        }
        match atomic.filter(|_| !waiting.is_empty()) {
            Some((index, wait)) => {
                let (name, wait) = (self.members.name(index), self.members.phrase(wait));
                (
                    Kind::Unknown,
                    [index].into(),
                    format!("cannot tell: {text}; {name} is in {wait}, and may be trying a lock"),
                )
            }
            None => (Kind::NoHang, Set::new(), format!("no hang is seen so far: {text}")),
        }
    }

    fn the_rest(&mut self) {
        let outside = self.awaited_by_name(&self.those(|member| member.state == State::Outside));
        if !outside.is_subset(&self.explained) {
            let text = format!(
                "cannot tell: {} not in this job, or public",
                self.members.party(&outside).does("is", "are")
            );
            self.blame(Kind::Unknown, &outside, text);
        }
        if self.members.missing.len() > self.members.lost().len() {
            let why = match self.members.is_public {
                true => "a public endpoint tells other hosts nothing, unless the job has a key",
                false => {
                    "they did not answer, have ended or not begun, or no rank that answered has their addresses"
                }
            };
            self.add(
                Kind::Unknown,
                &Set::new(),
                format!("nothing is known of {}: {why}", names::ranks(&self.members.missing)),
            );
        }
        let moving = self.those(|member| member.state == State::Moving);
        let stuck = &(&self.those(Member::is_stuck) - &self.explained)
            - &self.waits.waiting_for(&moving, Edge::Possible);
        let (unseen, waiting) =
            (&stuck & &self.those(Member::may_wait_unseen), &stuck & &self.those(|it| !it.waits.is_empty()));
        let (kind, causes, text) = if !unseen.is_empty()
            && (!waiting.is_empty() || self.verdicts.is_empty() && moving.is_empty())
        {
            let party = self.members.party(&unseen).name;
            let remedy = "RIPSTOP_TRANSPORTS=all shows it, at the next run";
            (
                Kind::Unknown,
                unseen,
                format!(
                    "cannot tell: {party} may be waiting or talking on the MPI's own path within a host; {remedy}"
                ),
            )
        } else if let Some(&first) = waiting.first() {
            let (name, wait) =
                (self.members.name(first), self.members.phrase(&self.members.all[first].waits[0]));
            let (party, time) = (self.members.party(&waiting), self.least_time(&waiting));
            let text = format!("{} waited for {time}, {name} in {wait}", party.does("has", "have"));
            match waiting.is_subset(&self.waits.deadlocked) {
                true => (Kind::Cycle, waiting, format!("no rank is left to send: {text}")),
                false => (Kind::Unknown, waiting, format!("cannot tell: {text}")),
            }
        } else if !self.verdicts.is_empty() {
            return;
        } else if !moving.is_empty() {
            self.activity(moving)
        } else if !stuck.is_empty() {
            (Kind::Unknown, stuck.clone(), format!("cannot tell: {}", self.idleness(&stuck)))
        } else {
            let away = self.those(|member| matches!(member.state, State::Away | State::Working));
            (Kind::NoHang, Set::new(), format!("no rank waits for another: {}", self.computation(&away)))
        };
        self.add(kind, &causes, text);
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
