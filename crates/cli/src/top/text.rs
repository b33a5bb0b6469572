//! A survey as lines of text, for the screen and for `--once` alike.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use ripstop_runtime::view::{Aged, Item, LinkState, Listing, View};

use super::survey::{Endpoint, Process};
use crate::table::{self, row};

/// Narrow, for the overview to fit 80 columns.
const GAP: &str = "  ";

pub struct Text<'a> {
    /// One for each endpoint, and one for each process that has a problem.
    entries: Vec<(&'a Process, Option<&'a Endpoint>)>,
    owners: HashMap<SocketAddr, &'a Process>,
}

impl<'a> Text<'a> {
    pub fn new(processes: &'a [Process]) -> Self {
        let of = |process: &'a Process| {
            let endpoints = process.endpoints.iter().map(Some).chain(process.problem.as_ref().map(|_| None));
            endpoints.map(move |endpoint| (process, endpoint))
        };
        let entries: Vec<_> = processes.iter().flat_map(of).collect();
        let owners = entries
            .iter()
            .filter_map(|&(process, endpoint)| Some((endpoint?.view.address, process)))
            .collect();
        Text { entries, owners }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// What stays the same of an entry from one survey to the next.
    pub fn identity(&self, index: usize) -> Option<(u32, Option<[Option<SocketAddr>; 2]>)> {
        let (process, endpoint) = self.entries.get(index)?;
        Some((process.pid, endpoint.map(|it| [Some(it.view.address), it.view.partner])))
    }

    /// A heading, and a line for each entry.
    pub fn overview(&self) -> Vec<String> {
        if self.entries.is_empty() {
            return vec!["No process of this user has a ripstop endpoint open on this host.".into()];
        }
        let heading =
            ["PID", "RANK", "PROGRAM", "PEERS", "OUT/s", "IN/s", "WAITING", "UNRECEIVED", "ERRORS", "BUDGET"];
        let mut rows = vec![row(heading)];
        for (process, endpoint) in &self.entries {
            let mut cells = vec![process.pid.to_string(), or_dash(process.rank), process.program.clone()];
            match endpoint {
                Some(Endpoint { view, send_rate, receive_rate }) => cells.extend([
                    peers(view),
                    or_dash(send_rate.map(|rate| bytes(rate as u64))),
                    or_dash(receive_rate.map(|rate| bytes(rate as u64))),
                    view.waiting.count.to_string(),
                    view.unreceived.count.to_string(),
                    (view.failed_operations + view.failed_links).to_string(),
                    format!("{}%", view.budget_lent.saturating_mul(100) / view.budget.max(1)),
                ]),
                None => cells.resize(heading.len(), "?".into()),
            }
            rows.push(cells);
        }
        table::lines(&rows, 4, GAP)
    }

    /// All about one entry, with up to `most` rows in each list.
    pub fn details(&self, index: usize, most: usize) -> Vec<String> {
        let Some(&(process, endpoint)) = self.entries.get(index) else { return Vec::new() };
        let rank = process.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let name = format!("{} (pid {}{rank})", process.program, process.pid);
        let Some(Endpoint { view, .. }) = endpoint else {
            return vec![format!("{name}: {}", process.problem.as_deref().unwrap_or_default())];
        };
        let activity = match view.unpolled {
            seconds if view.asleep => format!("went to sleep {} ago", duration(seconds)),
            ..0.5 => "polling".into(),
            seconds => format!("has not polled for {}", duration(seconds)),
        };
        let mut facts: Vec<String> = (view.traffic.iter())
            .map(|it| format!("{}: sent {}, received {}", it.path, bytes(it.sent), bytes(it.received)))
            .collect();
        facts.extend(view.stalls.iter().map(|stall| format!("at a limit: {stall}")));
        if view.budget_lent > 0 {
            let [lent, budget] = [view.budget_lent, view.budget].map(|count| bytes(count as u64));
            facts.push(format!("receive budget: {lent} of {budget} lent to peers"));
        }
        facts.extend(
            view.last_failure
                .iter()
                .map(|why| format!("failed operations: {}, the last because {why}", view.failed_operations)),
        );
        facts.extend(
            view.last_failed_peer
                .map(|peer| format!("failed links: {}, the last to {}", view.failed_links, self.peer(peer))),
        );
        if view.shared_receives > 0 {
            facts.push(format!("receives in its shared context: {}", view.shared_receives));
        }
        facts.extend(self.listing("Waiting operations", "PEER", &view.waiting, most));
        facts.extend(self.listing("Arrived, and not received", "FROM", &view.unreceived, most));
        facts.extend(self.links(view, most));
        facts.extend((view.waiting.count == 0).then(|| "It waits for nothing.".into()));
        let guard = match (view.open_to_all, view.encrypted) {
            (true, _) => ", open to all",
            (_, true) => ", encrypted",
            _ => "",
        };
        let title = format!("{name} at {}{guard}: {activity}", view.address);
        [title].into_iter().chain(facts.iter().map(|line| format!("  {line}"))).collect()
    }

    fn peer(&self, address: SocketAddr) -> String {
        match self.owners.get(&address) {
            Some(Process { rank: Some(rank), .. }) => format!("{address} (rank {rank})"),
            Some(Process { pid, .. }) => format!("{address} (pid {pid})"),
            None => address.to_string(),
        }
    }

    fn listing(&self, title: &str, peer: &str, listing: &Listing, most: usize) -> Vec<String> {
        let describe = |aged: &Aged| {
            let Item { kind, peer, data, bytes: len, awaits, .. } = &aged.item;
            let peer = peer.map_or("any".into(), |peer| self.peer(peer));
            let len = or_dash(len.map(|len| bytes(len as u64)));
            vec![age(aged), kind.clone(), peer, tag(&aged.item), or_dash(*data), len, awaits.clone()]
        };
        let all: Vec<Vec<String>> = listing.oldest.iter().map(describe).collect();
        let mut rows = vec![row(["FOR", "WHAT", peer, "TAG", "DATA", "SIZE", "AWAITS"])];
        let mut shown = 0;
        for alike in all.chunk_by(|a, b| a == b).take(most) {
            let mut cells = alike[0].clone();
            cells[1].extend((alike.len() > 1).then(|| format!(" x{}", alike.len())));
            rows.push(cells);
            shown += alike.len();
        }
        section(title, &rows, shown, listing.count)
    }

    fn links(&self, view: &View, most: usize) -> Vec<String> {
        let mut links: Vec<_> = view.links.iter().collect();
        links.sort_by_key(|link| (link.state == LinkState::Open, link.peer));
        let mut rows = vec![row(["PEER", "PATH", "CREDIT", "STATE"])];
        rows.extend(links.iter().take(most).map(|link| {
            let state = match link.state {
                LinkState::Dialling => "its host has not answered",
                LinkState::Greeting => "its process has not answered",
                LinkState::Open => "open",
                LinkState::Resuming => "its path is down, and it is dialling again",
            };
            vec![
                self.peer(link.peer),
                or_dash(link.path.as_ref()),
                or_dash(link.credit.map(|credit| bytes(credit as u64))),
                state.into(),
            ]
        }));
        section("Links", &rows, rows.len() - 1, links.len())
    }
}

fn section(title: &str, rows: &[Vec<String>], shown: usize, count: usize) -> Vec<String> {
    let mut lines = Vec::from_iter((count > 0).then(|| format!("{title}: {count}")));
    if shown > 0 {
        lines.extend(table::lines(rows, usize::MAX, GAP).iter().map(|line| format!("  {line}")));
        lines.extend((shown < count).then(|| format!("  and {} more", count - shown)));
    }
    lines
}

fn peers(view: &View) -> String {
    let mut counts = BTreeMap::new();
    for link in &view.links {
        let path = link.path.as_deref().filter(|_| link.state == LinkState::Open);
        *counts.entry(path.unwrap_or("new")).or_insert(0) += 1;
    }
    let counts: Vec<String> = counts.iter().map(|(path, count)| format!("{count} {path}")).collect();
    if counts.is_empty() { "0".into() } else { counts.join(", ") }
}

fn tag(item: &Item) -> String {
    match (item.tag, item.ignore) {
        (None, _) => "-".into(),
        (Some(tag), 0) => format!("{tag:#x}"),
        (Some(_), u64::MAX) => "any".into(),
        (Some(tag), ignore) => format!("{tag:#x} ignoring {ignore:#x}"),
    }
}

/// One figure if the bounds are close, and otherwise both.
fn age(&Aged { at_least, at_most, .. }: &Aged) -> String {
    match at_most - at_least <= (at_least / 10.0).max(1.0) {
        true => duration(at_least),
        false => format!("{} to {}", duration(at_least), duration(at_most)),
    }
}

fn duration(seconds: f64) -> String {
    match seconds as u64 {
        ..10 => format!("{seconds:.1}s"),
        whole @ ..60 => format!("{whole}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string().replace(".00", "")
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
