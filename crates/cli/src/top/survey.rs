//! Asking every process on this host about its endpoints.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use ripstop_runtime::view::{self, Contacts, InspectionServer, Report, Request, Scope, Trouble, View};
use serde::Serialize;

#[derive(Serialize)]
pub struct Process {
    #[serde(flatten)]
    pub about: view::Process,
    /// Why some or all of its endpoints are missing.
    pub problem: Option<String>,
    pub endpoints: Vec<Endpoint>,
    /// As in its [`Report`].
    #[serde(skip)]
    pub trouble: Option<Trouble>,
    #[serde(skip)]
    pub contacts: Contacts,
    #[serde(skip)]
    pub ports: Vec<u16>,
}

#[derive(Serialize)]
pub struct Endpoint {
    #[serde(flatten)]
    pub view: View,
    /// Payload bytes a second since the last survey, if it was there then.
    pub send_rate: Option<f64>,
    pub receive_rate: Option<f64>,
}

impl From<Report> for Process {
    fn from(Report { process: mut about, trouble, endpoints, contacts, ports }: Report) -> Self {
        let missing = endpoints.iter().filter(|view| view.is_none()).count();
        let problem = trouble
            .map(|trouble| format!("it {}", explain(trouble)))
            .or((missing > 0).then(|| {
            format!(
                "{missing} of its endpoints failed or stayed inside one call, or it may not use membarrier"
            )
        }));
        let mut views: Vec<View> = endpoints.into_iter().flatten().collect();
        // Any user's process can say these, and root's terminal shows them.
        let in_views = views.iter_mut().flat_map(|view| {
            let paths = view.links.iter_mut().filter_map(|link| link.path.as_mut());
            view.traffic.iter_mut().map(|it| &mut it.path).chain(paths).chain(&mut view.last_failure)
        });
        for text in [&mut about.host, &mut about.program]
            .into_iter()
            .chain(about.variables.values_mut())
            .chain(in_views)
        {
            *text = text.replace(char::is_control, "?");
        }
        let endpoints =
            views.into_iter().map(|view| Endpoint { view, send_rate: None, receive_rate: None }).collect();
        Process { about, problem, endpoints, trouble, contacts, ports }
    }
}

impl Process {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.endpoints.iter().map(|endpoint| &endpoint.view)
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.about.variables.get(name).map(String::as_str)
    }

    /// The name that its launcher has for its job, if it has told one.
    pub fn launch(&self) -> Option<&str> {
        ["I_MPI_HYDRA_UUID", "PMI_JOBID", "PMIX_NAMESPACE"].into_iter().find_map(|name| self.variable(name))
    }
}

fn explain(trouble: Trouble) -> &'static str {
    match trouble {
        Trouble::Stopped => "is stopped, by a signal or a debugger, and its peers will wait for it",
        Trouble::OtherVersion => "uses another version of ripstop",
        Trouble::NotAsked => "could not be asked, for want of descriptors or memory",
        _ => "does not answer; it may be frozen, or starved of the processor",
    }
}

/// The processes that have an endpoint open, or that cannot say.
pub fn ask(is_wanted: impl Fn(&InspectionServer) -> bool, scope: Scope) -> Result<Vec<Process>> {
    // The ranks of a hung job spin on every core.
    ripstop_runtime::ask_for_short_slices();
    let mut servers = InspectionServer::all().context("cannot list this host's sockets in /proc")?;
    servers.retain(is_wanted);
    let mut processes: Vec<Process> = Vec::new();
    view::ask_neighbours(&servers, &Request::new(scope, &[]), |reports| {
        processes.extend(reports.into_iter().map(Process::from))
    });
    processes.retain(|process| process.problem.is_some() || !process.endpoints.is_empty());
    processes.sort_by_key(|process| process.about.pid);
    Ok(processes)
}

pub struct Surveyor {
    /// Empty for all.
    pids: Vec<u32>,
    /// Each endpoint's uptime, and its bytes sent and received. Connected endpoints share addresses.
    last: HashMap<(u32, SocketAddr, Option<SocketAddr>), [f64; 3]>,
}

impl Surveyor {
    pub fn new(pids: Vec<u32>) -> Self {
        Surveyor { pids, last: HashMap::new() }
    }

    pub fn survey(&mut self) -> Result<Vec<Process>> {
        let mut processes =
            ask(|server| self.pids.is_empty() || self.pids.contains(&server.pid), Scope::Detail)?;
        let last = std::mem::take(&mut self.last);
        for process in &mut processes {
            for Endpoint { view, send_rate, receive_rate } in &mut process.endpoints {
                let total = |bytes: fn(&view::Traffic) -> u64| {
                    view.traffic.iter().map(|it| bytes(it) as f64).sum::<f64>()
                };
                let now = [view.uptime, total(|it| it.sent), total(|it| it.received)];
                let key = (process.about.pid, view.address, view.partner);
                if let Some(then) = last.get(&key).filter(|then| then[0] < now[0]) {
                    [*send_rate, *receive_rate] =
                        [1, 2].map(|side| Some(((now[side] - then[side]) / (now[0] - then[0])).max(0.0)));
                }
                self.last.insert(key, now);
            }
        }
        Ok(processes)
    }
}
