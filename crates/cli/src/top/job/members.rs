//! A survey as one record for each rank: what state it is in, and whom it waits for.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use ripstop_runtime::view::{Item, ItemKind, Limit, LinkState, Trouble, View};

use super::gather::Survey;
use crate::top::survey::Process;
use crate::top::terms::{self, Call, Reading, Terms};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum State {
    /// It has not said what it does.
    Lost(Trouble),
    /// It is waited for, and may not be asked.
    Outside,
    /// It has not polled for long.
    Away,
    /// It polls now and then, between work of its own.
    Working,
    /// It has lately posted something or moved some payload.
    Moving,
    /// It does nothing but poll, with operations unfinished or with none.
    Waiting,
    Idle,
}

pub struct Member {
    pub rank: Option<u32>,
    pub host: String,
    /// Its index in the survey and its pid, or else its address.
    pub place: Result<(usize, u32), SocketAddr>,
    pub state: State,
    /// For how long it has been so.
    pub seconds: f64,
    pub waits: Vec<Entry>,
    /// It has more than were listed.
    pub waits_for_more: bool,
    pub unreceived: Vec<Entry>,
    pub stalls: BTreeSet<Limit>,
    /// The members whose hosts do not answer its links.
    pub silent: Vec<usize>,
    /// It waits on another thread than its main one, as the Rust API does, and so may still act.
    pub is_threaded: bool,
    pub is_mpi: bool,
    pub hides_local_traffic: bool,
}

/// An operation or a message.
#[derive(Clone, Copy, PartialEq)]
pub struct Entry {
    pub reading: Reading,
    /// A receive from any source has none.
    pub peer: Option<usize>,
}

#[derive(Default)]
pub struct Members {
    /// The survey's processes come first, in its order.
    pub all: Vec<Member>,
    /// The ranks that the launcher has started, and that have not been found.
    pub missing: BTreeSet<u32>,
    /// Some endpoint lets in anybody, and so tells nobody on another host.
    pub is_public: bool,
    by_address: HashMap<SocketAddr, usize>,
}

/// An MPI never sleeps on an endpoint, so there a sleeper is a thread of the library's.
fn unpolled(process: &Process) -> f64 {
    let of = |view: &View| if view.asleep && !terms::is_mpi(process) { 0.0 } else { view.unpolled };
    process.views().map(of).fold(f64::INFINITY, f64::min)
}

/// For how long nothing has moved. What a program posts just before it leaves is noted only when somebody looks.
pub fn quiet_for(process: &Process) -> f64 {
    process.views().map(|view| view.still.max(view.unpolled)).fold(f64::INFINITY, f64::min)
}

impl Member {
    fn new(place: Result<(usize, u32), SocketAddr>, host: String, state: State) -> Self {
        Member {
            rank: None,
            host,
            place,
            state,
            seconds: 0.0,
            waits: Vec::new(),
            waits_for_more: false,
            unreceived: Vec::new(),
            stalls: BTreeSet::new(),
            silent: Vec::new(),
            is_threaded: false,
            is_mpi: false,
            hides_local_traffic: false,
        }
    }

    /// Whether only another member can get it going again.
    pub fn is_stuck(&self) -> bool {
        matches!(self.state, State::Waiting | State::Idle)
    }

    pub fn collective(&self) -> Option<Reading> {
        self.waits.iter().map(|wait| wait.reading).find(|reading| reading.call.is_collective())
    }

    /// It seems idle, and may be waiting on its MPI's own path.
    pub fn may_wait_unseen(&self) -> bool {
        self.state == State::Idle && self.hides_local_traffic
    }
}

impl Members {
    /// `still` is how long nothing must have moved before a rank counts as stuck.
    pub fn new(survey: &Survey, still: f64) -> Self {
        let mut members = Members { by_address: survey.owners.clone(), ..Members::default() };
        members.is_public = survey.processes.iter().flat_map(Process::views).any(|view| view.open_to_all);
        let mut ranks = BTreeSet::new();
        for (index, process) in survey.processes.iter().enumerate() {
            let mut member =
                Member::new(Ok((index, process.about.pid)), process.about.host.clone(), State::Idle);
            // Ranks that were spawned or have connected count from 0 again, and so go by their pids.
            let is_launched_with_first = process.launch() == survey.processes[0].launch();
            member.rank = process.about.rank.filter(|&rank| is_launched_with_first && ranks.insert(rank));
            members.all.push(member);
        }
        // A process may claim any size.
        let size =
            survey.processes.first().and_then(|first| first.about.ranks).filter(|&size| size <= 1 << 24);
        members.missing = (0..size.unwrap_or(0)).filter(|rank| !ranks.contains(rank)).collect();
        for (&address, &trouble) in &survey.lost {
            members.add_stranger(survey, address, State::Lost(trouble));
        }
        if let ([only], 1) = (&mut members.all[survey.processes.len()..], members.missing.len()) {
            only.rank = members.missing.pop_first();
        }
        for (index, process) in survey.processes.iter().enumerate() {
            process.views().for_each(|view| members.read(survey, index, view));
            settle(&mut members.all[index], process, still);
        }
        members.find_false_sleepers(survey);
        members
    }

    /// A program that has prepared to sleep on a descriptor may have gone on to other work. One that slept would wake
    /// to answer a read, a write or an atomic.
    fn find_false_sleepers(&mut self, survey: &Survey) {
        let is_access = |wait: &&Entry| {
            matches!(wait.reading.call, Call::Plain(ItemKind::Read | ItemKind::Write | ItemKind::Atomic))
        };
        let waiting = self.all.iter().filter(|member| member.state == State::Waiting);
        let targets: BTreeSet<usize> =
            waiting.flat_map(|it| &it.waits).filter(is_access).filter_map(|it| it.peer).collect();
        for (index, (member, process)) in self.all.iter_mut().zip(&survey.processes).enumerate() {
            if member.is_stuck() && targets.contains(&index) && process.views().all(|view| view.asleep) {
                member.state = State::Away;
            }
        }
    }

    fn add_stranger(&mut self, survey: &Survey, address: SocketAddr, state: State) -> usize {
        *self.by_address.entry(address).or_insert_with(|| {
            let host = survey.host_names.get(&address.ip()).cloned().unwrap_or(address.ip().to_string());
            self.all.push(Member::new(Err(address), host, state));
            self.all.len() - 1
        })
    }

    fn read(&mut self, survey: &Survey, index: usize, view: &View) {
        let terms = Terms::of(&survey.processes[index], view);
        let mut entry = |item: &Item| {
            let reading =
                terms.read(item).filter(|_| item.kind != ItemKind::MultiReceive || item.peer.is_some())?;
            let peer = item.peer.or(view.partner).map(|peer| self.add_stranger(survey, peer, State::Outside));
            Some(Entry { reading, peer })
        };
        let waits = view.waiting.oldest.iter().map(|aged| &aged.item).chain(&view.peek);
        let waits: Vec<_> = waits.filter_map(&mut entry).collect();
        let unreceived: Vec<_> = view.unreceived.oldest.iter().filter_map(|aged| entry(&aged.item)).collect();
        let silent =
            view.links.iter().filter(|link| matches!(link.state, LinkState::Dialling | LinkState::Resuming));
        let silent: Vec<_> =
            silent.map(|link| self.add_stranger(survey, link.peer, State::Outside)).collect();

        let member = &mut self.all[index];
        // A long synchronous send has two operations.
        let is_repeated = |wait: &Entry| {
            let twin = Entry { reading: Reading { call: Call::SynchronousSend, ..wait.reading }, ..*wait };
            wait.reading.call == Call::Plain(ItemKind::Send) && waits.contains(&twin)
        };
        member.waits.extend(waits.iter().filter(|wait| !is_repeated(wait)));
        member.waits_for_more |= view.waiting.count > view.waiting.oldest.len() && !waits.is_empty();
        member.unreceived.extend(unreceived);
        member.stalls.extend(&view.stalls);
        member.silent.extend(silent);
    }
}

fn settle(member: &mut Member, process: &Process, still: f64) {
    (member.is_mpi, member.hides_local_traffic) =
        (terms::is_mpi(process), terms::hides_local_traffic(process));
    let (unpolled, quiet) = (unpolled(process), quiet_for(process));
    // With nothing posted, an MPI may poll only rarely while it waits on a path of its own.
    let is_working = !member.waits.is_empty() && process.views().any(|view| view.working);
    member.is_threaded = process.views().any(|view| view.threaded || view.capabilities == 0);
    (member.state, member.seconds) = match process.trouble {
        Some(trouble) => (State::Lost(trouble), 0.0),
        None if process.problem.is_some() => (State::Lost(Trouble::Mute), 0.0),
        None if process.endpoints.is_empty() => (State::Lost(Trouble::Gone), 0.0),
        None if unpolled >= still => (State::Away, unpolled),
        None if quiet < still => (State::Moving, quiet),
        None if unpolled >= still / 2.0 || is_working => (State::Working, quiet),
        None if !member.waits.is_empty() => (State::Waiting, quiet),
        // Any other program may leave the polling to a thread, and compute meanwhile.
        None if member.is_mpi => (State::Idle, quiet),
        None => (State::Away, quiet),
    };
    // A blocking collective is what it is stuck in, whatever it has posted beforehand.
    let is_blocking = |wait: &Entry| matches!(wait.reading.call, Call::Collective(Some(_)));
    if member.waits.iter().any(is_blocking) {
        member.waits.retain(is_blocking);
    }
}
