//! Carrying out a [`Plan`].

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ripstop_runtime::view::{self, Answer, InspectionServer, Reply, Trouble};

use super::plan::{Plan, Source};
use crate::top::survey::Process;

/// How often the plan is asked whether anything has fallen due.
const GLANCE: Duration = Duration::from_millis(50);

/// All that was found of a job.
#[derive(Default)]
pub struct Survey {
    pub processes: Vec<Process>,
    /// The index of the process at each address.
    pub owners: HashMap<SocketAddr, usize>,
    /// The addresses that some member knows, and at which no process was found.
    pub lost: BTreeMap<SocketAddr, Trouble>,
    pub host_names: HashMap<IpAddr, String>,
}

/// A process that has said nothing is known only by its ports, on one of `hosts`.
pub fn addresses<'a>(
    process: &'a Process,
    hosts: &'a BTreeSet<IpAddr>,
) -> impl Iterator<Item = SocketAddr> + 'a {
    let by_port = process.ports.iter().flat_map(|&port| hosts.iter().map(move |&ip| (ip, port).into()));
    process.views().map(|view| view.address).chain(by_port)
}

#[derive(Default)]
struct Gathering {
    plan: Plan,
    survey: Survey,
    tokens: HashSet<u64>,
}

impl Gathering {
    fn add(&mut self, mut process: Process, source: Source, hosts: &BTreeSet<IpAddr>) {
        if self.tokens.insert(process.about.token) {
            let own: Vec<_> = addresses(&process, hosts).collect();
            let contacts = process.trouble.is_none().then(|| std::mem::take(&mut process.contacts));
            self.plan.found(source, &own, contacts);
            // A neighbour has spoken for it, who may be in a container of another name than the job's ranks there.
            for ip in own.iter().map(SocketAddr::ip) {
                match process.trouble {
                    None => {
                        _ = self.survey.host_names.entry(ip).or_insert_with(|| process.about.host.clone())
                    }
                    Some(_) => self
                        .survey
                        .host_names
                        .get(&ip)
                        .into_iter()
                        .for_each(|it| process.about.host.clone_from(it)),
                }
            }
            self.survey.owners.extend(own.into_iter().map(|address| (address, self.survey.processes.len())));
            self.survey.processes.push(process);
        }
    }

    fn hear(&mut self, (target, answer): Reply) {
        match (target, answer) {
            (Some(target), Answer::Reports(reports)) => {
                let hosts = [target.ip()].into();
                reports.into_iter().for_each(|report| self.add(report.into(), Source::Target(target), &hosts))
            }
            (Some(target), answer) => self.plan.heard(target, &answer),
            (None, _) => {}
        }
    }
}

pub fn gather(mut local: Vec<Process>) -> Survey {
    let hosts = local.iter().flat_map(Process::views).map(|view| view.address.ip()).collect();
    let mut gathering = Gathering::default();
    local.sort_by_key(|process| process.trouble.is_some());
    for process in local {
        let server =
            InspectionServer { pid: process.about.pid, user: process.about.user, token: process.about.token };
        gathering.add(process, Source::Local(server), &hosts);
    }
    // A request's last word is its number.
    let (sender, news) = mpsc::channel::<Result<Reply, u64>>();
    loop {
        for (number, server, request) in gathering.plan.next_requests(Instant::now()) {
            let sender = sender.clone();
            std::thread::spawn(move || {
                view::ask_through(&server, &request, |reply| _ = sender.send(Ok(reply)));
                let _ = sender.send(Err(number));
            });
        }
        if gathering.plan.is_done() {
            return Survey { lost: gathering.plan.lost(), ..gathering.survey };
        }
        for item in news.recv_timeout(GLANCE).into_iter().chain(news.try_iter()) {
            match item {
                Ok(reply) => gathering.hear(reply),
                Err(number) => gathering.plan.ended(number),
            }
        }
    }
}
