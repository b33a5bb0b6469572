//! `ripstop top --job`: all the ranks of one job, and why they wait.

mod choice;
mod gather;
mod members;
mod names;
mod near_match;
mod plan;
mod text;
mod verdict;
mod waits;

use std::time::Duration;

use serde::Serialize;

pub use self::choice::{Choice, parent_of};
pub use self::members::quiet_for;
use self::members::{Members, State};
use self::verdict::Verdict;
use super::survey::Process;

#[derive(Serialize)]
pub struct Job {
    verdicts: Vec<Verdict>,
    pub processes: Vec<Process>,
    #[serde(skip)]
    members: Members,
}

impl Job {
    /// Gathers it, starting from its processes on this host. `still` is how long nothing must have moved in a hang.
    pub fn new(local: Vec<Process>, still: Duration) -> Self {
        let survey = gather::gather(local);
        let members = Members::new(&survey, still.as_secs_f64());
        Job { verdicts: verdict::reach(&members), processes: survey.processes, members }
    }

    /// The ranks that were started, and have not been found.
    pub fn missing(&self) -> usize {
        self.members.all.iter().filter(|it| it.place.is_err() && it.rank.is_some()).count()
            + self.members.missing.len()
    }

    /// Whether any rank is seen to wait. One that only polls may be busy on its MPI's own path.
    pub fn is_waiting(&self) -> bool {
        self.members.all.iter().any(|member| member.state == State::Waiting)
    }
}
