//! Asking every process about its endpoints.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use anyhow::{Context, Result};
use ripstop_runtime::view::{self, InspectionServer, View};
use serde::Serialize;

/// Where launchers put a process's rank.
const RANK_VARIABLES: [&str; 4] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];

/// A process that does not answer holds up only its own share of the others.
const THREADS: usize = 32;

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub program: String,
    pub rank: Option<u32>,
    /// Why some or all of its endpoints are missing.
    pub problem: Option<String>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Serialize)]
pub struct Endpoint {
    #[serde(flatten)]
    pub view: View,
    /// Payload bytes a second since the last survey, if it was there then.
    pub send_rate: Option<f64>,
    pub receive_rate: Option<f64>,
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
        let mut servers = InspectionServer::all().context("cannot list this host's sockets in /proc")?;
        servers.retain(|server| self.pids.is_empty() || self.pids.contains(&server.pid));
        let mut processes: Vec<Process> = std::thread::scope(|scope| {
            let shares = servers.chunks(servers.len().div_ceil(THREADS).max(1));
            let threads: Vec<_> = shares
                .map(|share| scope.spawn(|| share.iter().filter_map(inspect).collect::<Vec<_>>()))
                .collect();
            threads
                .into_iter()
                .flat_map(|thread| thread.join().expect("an inspection does not panic"))
                .collect()
        });
        let last = std::mem::take(&mut self.last);
        for process in &mut processes {
            for Endpoint { view, send_rate, receive_rate } in &mut process.endpoints {
                let total =
                    |bytes: fn(&view::Traffic) -> u64| view.traffic.iter().map(bytes).sum::<u64>() as f64;
                let now = [view.uptime, total(|it| it.sent), total(|it| it.received)];
                let key = (process.pid, view.address, view.partner);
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

/// `None` if it has gone, or has closed all its endpoints.
fn inspect(server: &InspectionServer) -> Option<Process> {
    let pid = server.pid;
    let read = |file| {
        String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default()).into_owned()
    };
    let environment = read("environ");
    let value = |name: &&str| {
        environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    };
    let mut process = Process {
        pid,
        program: read("comm").trim_end().replace(char::is_control, "?"),
        rank: RANK_VARIABLES.iter().find_map(value),
        problem: None,
        endpoints: Vec::new(),
    };
    let stopped = read("stat").rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with(['T', 't']));
    match if stopped { Err(ErrorKind::WouldBlock.into()) } else { view::inspect(server) } {
        Ok(views) if views.is_empty() => return None,
        Ok(views) => {
            let missing = views.iter().filter(|view| view.is_none()).count();
            process.problem = (missing > 0)
                .then(|| format!("{missing} of its endpoints failed or stayed inside one call, or it may not use membarrier"));
            let endpoint = |view| Endpoint { view, send_rate: None, receive_rate: None };
            process.endpoints = views.into_iter().flatten().map(endpoint).collect();
        }
        Err(error) => process.problem = Some(explain(&error, stopped)?),
    }
    Some(process)
}

fn explain(error: &io::Error, stopped: bool) -> Option<String> {
    Some(match error.kind() {
        _ if stopped => "it is stopped, by a signal or a debugger, and its peers will wait for it".into(),
        ErrorKind::WouldBlock => "it does not answer; it may be frozen, or starved of the processor".into(),
        ErrorKind::InvalidData => "it uses another version of ripstop".into(),
        // It has just ended, or another user has taken a name like ours.
        ErrorKind::ConnectionRefused
        | ErrorKind::ConnectionReset
        | ErrorKind::UnexpectedEof
        | ErrorKind::PermissionDenied => return None,
        _ => error.to_string(),
    })
}
