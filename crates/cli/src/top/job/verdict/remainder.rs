//! What is said when no cause has been found: that there is no hang, or why that cannot be told.

use ripstop_runtime::view::ItemKind;

use super::{Judge, Kind, Set};
use crate::top::job::members::{Entry, Member, State};
use crate::top::job::names;
use crate::top::job::waits::Edge;
use crate::top::terms::Call;

impl Judge<'_> {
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

    pub(super) fn the_rest(&mut self) {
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
