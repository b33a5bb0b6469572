//! A job as lines of text: the verdict, and a row for each rank or for each group of like ranks.

use std::collections::{BTreeSet, HashMap};

use ripstop_runtime::view::Trouble;

use super::Job;
use super::members::{Entry, Member, State};
use super::names::{phrase, ranges};
use crate::table::{self, row};
use crate::top::screen::Page;
use crate::top::text::Text;
use crate::top::units::{counted, duration, or_dash};

const GAP: &str = "  ";

fn state_name(state: State) -> &'static str {
    match state {
        State::Lost(Trouble::Unreachable) => "unreachable",
        State::Lost(Trouble::Stopped) => "stopped",
        State::Lost(Trouble::Mute) => "no answer",
        State::Lost(Trouble::Gone) => "gone",
        State::Lost(_) | State::Outside => "unknown",
        State::Away | State::Working => "computing",
        State::Moving => "active",
        State::Waiting => "waiting",
        State::Idle => "polling",
    }
}

impl Job {
    fn title(&self) -> String {
        let (first, hosts) =
            (&self.processes[0], BTreeSet::from_iter(self.processes.iter().map(|it| &it.about.host)));
        let found = match first.about.ranks.map(|size| size as usize) {
            Some(size) if size == self.processes.len() => counted(size, "rank"),
            Some(size) if size > self.processes.len() => format!("{} of {size} ranks", self.processes.len()),
            _ if self.processes.len() == 1 => "1 process".into(),
            _ => format!("{} processes", self.processes.len()),
        };
        let slurm = first.variable("SLURM_JOB_ID").map(|id| format!(" (Slurm job {id})")).unwrap_or_default();
        format!("{}{slurm}: {found} on {}", first.about.program, counted(hosts.len(), "host"))
    }

    fn preamble(&self) -> Vec<String> {
        let verdicts = self.verdicts.iter().map(|verdict| format!("verdict: {}", verdict.text));
        [self.title()].into_iter().chain(verdicts).chain([String::new()]).collect()
    }

    /// By rank. A service may know of any number of clients that have gone.
    fn listed(&self) -> Vec<usize> {
        let (all, has_ranks) = (&self.members.all, !self.members.missing.is_empty());
        let is_listed = |it: &Member| {
            it.place.is_ok() || it.rank.is_some() || has_ranks || it.state != State::Lost(Trouble::Gone)
        };
        let mut listed: Vec<usize> = (0..all.len()).filter(|&index| is_listed(&all[index])).collect();
        listed.sort_by_key(|&index| (all[index].rank.is_none(), all[index].rank));
        listed
    }

    /// The group's waits all start alike, but for their peers.
    fn summarise(&self, group: &BTreeSet<usize>) -> String {
        let lists = || group.iter().map(|&index| &self.members.all[index].waits[..]);
        let Some(first) = lists().find_map(<[Entry]>::first) else { return "-".into() };
        let peers: BTreeSet<usize> = lists().filter_map(|list| list.first()?.peer).collect();
        let peers = match first.peer {
            None => "any source".into(),
            Some(_) if peers.len() > 1 => format!("one of {}", self.members.party(&peers).name),
            Some(peer) => self.members.name(peer),
        };
        let more = lists().map(<[Entry]>::len).max().unwrap_or(1) - 1;
        phrase(first.reading, &peers) + &if more > 0 { format!(", and {more} more") } else { String::new() }
    }

    fn table(&self, groups: &[BTreeSet<usize>]) -> Vec<String> {
        let mut rows = vec![row(["RANK", "HOST", "PID", "STATE", "FOR", "IN", "UNRECEIVED"])];
        for group in groups {
            let members = || group.iter().map(|&index| &self.members.all[index]);
            let (first, hosts) = (
                members().next().expect("a group has members"),
                BTreeSet::from_iter(members().map(|it| &it.host)),
            );
            let is_timed = !matches!(first.state, State::Lost(_) | State::Outside | State::Moving);
            let seconds = members().map(|member| member.seconds).fold(f64::INFINITY, f64::min);
            let unreceived: usize = members()
                .filter_map(|it| it.place.ok())
                .flat_map(|(index, _)| self.processes[index].views())
                .map(|view| view.unreceived.count)
                .fold(0, usize::saturating_add);
            let is_all_lost = group.len() == self.members.missing.len() && *group == self.members.lost();
            let missing = self.members.missing.iter().copied().filter(|_| is_all_lost);
            rows.push(vec![
                or_dash(
                    Some(ranges(members().filter_map(|member| member.rank).chain(missing)))
                        .filter(|it| !it.is_empty()),
                ),
                if hosts.len() == 1 { first.host.clone() } else { counted(hosts.len(), "host") },
                or_dash(first.place.ok().filter(|_| group.len() == 1).map(|(_, pid)| pid)),
                state_name(first.state).into(),
                or_dash(is_timed.then(|| duration(seconds))),
                self.summarise(group),
                or_dash(Some(unreceived).filter(|&count| count > 0)),
            ]);
        }
        table::lines(&rows, usize::MAX, GAP)
    }

    /// With more ranks than `most`, like ones share a row.
    pub fn lines(&self, most: usize) -> Vec<String> {
        let (listed, mut groups, mut places) = (self.listed(), Vec::<BTreeSet<usize>>::new(), HashMap::new());
        let lost = self.members.lost();
        for &index in &listed {
            let member = &self.members.all[index];
            let wait = member.waits.first().map(|wait| (wait.reading, wait.peer.is_some()));
            let place = *places
                .entry((
                    member.state,
                    wait,
                    (listed.len() <= most && !lost.contains(&index)).then_some(index),
                ))
                .or_insert(groups.len());
            groups.resize_with(groups.len().max(place + 1), BTreeSet::new);
            groups[place].insert(index);
        }
        let rest: usize = groups.drain(most.min(groups.len())..).map(|group| group.len()).sum();
        let rest = (rest > 0).then(|| format!("and {rest} more; --rows shows them"));
        self.preamble().into_iter().chain(self.table(&groups)).chain(rest).collect()
    }
}

impl Page for Job {
    fn overview(&self) -> (Vec<String>, Vec<String>) {
        let mut rows = self.table(&self.listed().into_iter().map(|index| [index].into()).collect::<Vec<_>>());
        (self.preamble().into_iter().chain([rows.remove(0)]).collect(), rows)
    }

    fn identity(&self, row: usize) -> Option<String> {
        Some(self.members.name(*self.listed().get(row)?))
    }

    fn details(&self, row: usize) -> Vec<String> {
        let place = self.listed().get(row).and_then(|&index| self.members.all[index].place.ok());
        place
            .map(|(index, _)| Text::new(&self.processes).details_of(&self.processes[index]))
            .unwrap_or_default()
    }
}
