//! A survey as lines of text, for the screen and for `--once` alike.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use ripstop_runtime::view::{Aged, Awaited, Item, LinkState, Listing, View};

use super::screen::Page;
use super::survey::{Endpoint, Process};
use super::terms::{Call, Reading, Terms};
use super::units::{bytes, duration, or_dash, word};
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

    /// A heading, and a line for each entry.
    pub fn overview(&self) -> Vec<String> {
        if self.entries.is_empty() {
            return vec!["No process of this user has a ripstop endpoint open on this host.".into()];
        }
        let heading =
            ["PID", "RANK", "PROGRAM", "PEERS", "OUT/s", "IN/s", "WAITING", "UNRECEIVED", "ERRORS", "BUDGET"];
        let mut rows = vec![row(heading)];
        for (process, endpoint) in &self.entries {
            let mut cells = vec![
                process.about.pid.to_string(),
                or_dash(process.about.rank),
                process.about.program.clone(),
            ];
            match endpoint {
                Some(Endpoint { view, send_rate, receive_rate }) => cells.extend([
                    peers(view),
                    or_dash(send_rate.map(|rate| bytes(rate as u64))),
                    or_dash(receive_rate.map(|rate| bytes(rate as u64))),
                    own_items(Terms::of(process, view), &view.waiting).1.to_string(),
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
        let rank = process.about.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        let name = format!("{} (pid {}{rank})", process.about.program, process.about.pid);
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
        let terms = Terms::of(process, view);
        let (waiting, unreceived) = (own_items(terms, &view.waiting), own_items(terms, &view.unreceived));
        let probe = view.peek.as_ref().and_then(|item| Some((item.peer, terms.read(item)?)));
        facts.extend(probe.map(|(peer, reading)| {
            let peer = peer.map_or("any source".into(), |peer| self.peer(peer));
            format!("keeps probing for tag {} from {peer}", reading.tag)
        }));
        facts.extend(self.listing(["Waiting operations", "PEER"], terms, &waiting, most));
        facts.extend(self.listing(["Arrived, and not received", "FROM"], terms, &unreceived, most));
        facts.extend(self.links(view, most));
        facts.extend((waiting.1 == 0 && probe.is_none()).then(|| "It waits for nothing.".into()));
        let guard = match (view.open_to_all, view.encrypted) {
            (true, _) => ", open to all",
            (_, true) => ", encrypted",
            _ => "",
        };
        let title = format!("{name} at {}{guard}: {activity}", view.address);
        [title].into_iter().chain(facts.iter().map(|line| format!("  {line}"))).collect()
    }

    /// All about each of a process's endpoints.
    pub fn details_of(&self, process: &Process) -> Vec<String> {
        let own = (0..self.len()).filter(|&index| std::ptr::eq(self.entries[index].0, process));
        own.flat_map(|index| self.details(index, usize::MAX)).collect()
    }

    fn peer(&self, address: SocketAddr) -> String {
        match self.owners.get(&address).map(|owner| (owner.about.rank, owner.about.pid)) {
            Some((Some(rank), _)) => format!("{address} (rank {rank})"),
            Some((None, pid)) => format!("{address} (pid {pid})"),
            None => address.to_string(),
        }
    }

    fn listing(
        &self,
        [title, peer]: [&str; 2],
        terms: Terms,
        (items, count): &OwnItems,
        most: usize,
    ) -> Vec<String> {
        let describe = |&(aged, reading): &(&Aged, Reading)| {
            let Item { peer, data, bytes: len, awaits, .. } = aged.item;
            let peer = peer.map_or("any".into(), |peer| self.peer(peer));
            let extra = if terms.is_mpi() { reading.communicator.to_string() } else { or_dash(data) };
            let (len, awaits) = match reading.call {
                // The item is the receive for its acknowledgement.
                Call::SynchronousSend => (None, Awaited::Receive),
                _ => (len.map(|len| bytes(len as u64)), awaits),
            };
            vec![
                age(aged),
                reading.call.to_string(),
                peer,
                reading.tag.to_string(),
                extra,
                or_dash(len),
                word(awaits),
            ]
        };
        let all: Vec<Vec<String>> = items.iter().map(describe).collect();
        let extra = if terms.is_mpi() { "COMM" } else { "DATA" };
        let mut rows = vec![row(["FOR", "WHAT", peer, "TAG", extra, "SIZE", "AWAITS"])];
        let mut shown = 0;
        for alike in all.chunk_by(|a, b| a == b).take(most) {
            let mut cells = alike[0].clone();
            cells[1].extend((alike.len() > 1).then(|| format!(" x{}", alike.len())));
            rows.push(cells);
            shown += alike.len();
        }
        section(title, &rows, shown, *count)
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

/// Those that are listed, and how many there are in all.
type OwnItems<'a> = (Vec<(&'a Aged, Reading)>, usize);

/// Leaves out the receives that the program's library keeps for itself.
fn own_items(terms: Terms, listing: &Listing) -> OwnItems<'_> {
    let items: Vec<_> =
        listing.oldest.iter().filter_map(|aged| Some((aged, terms.read(&aged.item)?))).collect();
    let unlisted = listing.count.saturating_sub(listing.oldest.len());
    let count = items.len().saturating_add(unlisted);
    (items, count)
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

/// One figure if the bounds are close, and otherwise both.
fn age(&Aged { at_least, at_most, .. }: &Aged) -> String {
    match at_most - at_least <= (at_least / 10.0).max(1.0) {
        true => duration(at_least),
        false => format!("{} to {}", duration(at_least), duration(at_most)),
    }
}

impl Page for Vec<Process> {
    fn overview(&self) -> (Vec<String>, Vec<String>) {
        let mut rows = Text::new(self).overview();
        (vec![rows.remove(0)], rows)
    }

    fn identity(&self, row: usize) -> Option<String> {
        let (process, endpoint) = *Text::new(self).entries.get(row)?;
        Some(format!("{:?}", (process.about.pid, endpoint.map(|it| (it.view.address, it.view.partner)))))
    }

    fn details(&self, row: usize) -> Vec<String> {
        Text::new(self).details(row, usize::MAX)
    }
}
