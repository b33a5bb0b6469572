//! Whom to ask next, and through whom. It does no I/O and reads no clock.
//!
//! One rank on each host is asked, and tells of the others there. Only a member that has answered is asked to pass a
//! request on, so the tree grows from this host outward, and a rank that does not answer holds up nobody else.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use ripstop_runtime::view::{
    Answer, Contacts, InspectionServer, Request, Scope, TARGETS_MAX, Trouble, VIA_MAX,
};

/// While no rank of a host has answered, one more is asked this often, up to this many.
const HEDGE_AFTER: Duration = Duration::from_millis(200);
const HEDGES: usize = 8;
/// Each takes a thread of a local process.
const REQUESTS_MAX: usize = 64;
const FAMILIAR_MAX: usize = 64;

/// Who has told of a process.
#[derive(Clone, Copy)]
pub enum Source {
    Local(InspectionServer),
    Target(SocketAddr),
}

#[derive(Default)]
pub struct Plan {
    relays: Vec<Relay>,
    /// For each digest of contacts, the relays that have it. For each address, the digests that list it.
    relays_with: HashMap<u64, Vec<usize>>,
    listed_in: HashMap<SocketAddr, Vec<u64>>,
    familiar: Vec<u64>,
    hosts: BTreeMap<IpAddr, Host>,
    found: HashSet<SocketAddr>,
    failed: BTreeMap<SocketAddr, Trouble>,
    /// Every target so far, with the relay that last asked it and in which request.
    asked: HashMap<SocketAddr, (usize, u64)>,
    /// Those under way, with their targets.
    requests: HashMap<u64, Vec<SocketAddr>>,
    numbers: u64,
}

/// A member that can pass requests on, and the way to it.
struct Relay {
    start: InspectionServer,
    via: Vec<SocketAddr>,
    /// How many targets it is asking, and has been given in all.
    asking: usize,
    given: usize,
    is_broken: bool,
}

#[derive(Default)]
struct Host {
    wanted: BTreeSet<SocketAddr>,
    /// With whether each has taken its request.
    asking: HashMap<SocketAddr, bool>,
    first_asked: Option<Instant>,
    /// One of its ranks has told of the others.
    has_told: bool,
}

impl Host {
    /// How many more of its ranks may be asked now.
    fn room(&self, now: Instant) -> usize {
        let waited = self.first_asked.map_or(Duration::ZERO, |first| now - first);
        let most = match () {
            () if self.has_told => HEDGES,
            () if self.asking.values().any(|&is_reached| is_reached) => 0,
            () => HEDGES.min(1 + waited.div_duration_f32(HEDGE_AFTER) as usize),
        };
        most.saturating_sub(self.asking.len())
    }
}

impl Plan {
    /// A process has been described. It has no contacts if it did not answer itself.
    pub fn found(&mut self, source: Source, addresses: &[SocketAddr], contacts: Option<Contacts>) {
        for address in addresses {
            let host = self.hosts.entry(address.ip()).or_default();
            host.wanted.remove(address);
            host.has_told |= matches!(source, Source::Local(_));
            self.found.insert(*address);
        }
        let Some(Contacts { digest, list }) = contacts else { return };
        let is_new = !self.relays_with.contains_key(&digest);
        for (address, _) in list.into_iter().flatten().filter(|&(_, may_be_asked)| is_new && may_be_asked) {
            let listed_in = self.listed_in.entry(address).or_default();
            if listed_in.is_empty() && !self.found.contains(&address) {
                self.hosts.entry(address.ip()).or_default().wanted.insert(address);
            }
            listed_in.push(digest);
        }
        if is_new && self.familiar.len() < FAMILIAR_MAX {
            self.familiar.push(digest);
        }
        // Each host is one node of the tree, unless its ranks know different addresses. This host has a second to spare.
        let relays = self.relays_with.entry(digest).or_default();
        let way = match source {
            Source::Local(server) => (relays.len() < 2).then_some((server, Vec::new())),
            Source::Target(target) => self.asked.get(&target).and_then(|&(parent, _)| {
                let hop = addresses.iter().find(|it| is_new && self.listed_in.contains_key(it));
                let hops = if addresses.contains(&target) { vec![target] } else { vec![target, *hop?] };
                Some((self.relays[parent].start, [&self.relays[parent].via[..], &hops].concat()))
            }),
        };
        if let Some((start, via)) = way.filter(|(_, via)| via.len() <= VIA_MAX) {
            relays.push(self.relays.len());
            self.relays.push(Relay { start, via, asking: 0, given: 0, is_broken: false });
        }
    }

    /// A target has said something other than a report.
    pub fn heard(&mut self, target: SocketAddr, answer: &Answer) {
        let Some(host) = self.hosts.get_mut(&target.ip()).filter(|host| host.asking.contains_key(&target))
        else {
            return;
        };
        match *answer {
            Answer::Reached | Answer::Reports(_) => {
                host.asking.insert(target, true);
                return;
            }
            Answer::Done => host.has_told = true,
            Answer::Failed(trouble) => _ = self.failed.insert(target, trouble),
        }
        host.asking.remove(&target);
        self.relays[self.asked[&target].0].asking -= 1;
        // To wait as long again for its other ranks would hold up the rest.
        if let Answer::Failed(trouble @ (Trouble::Mute | Trouble::Unreachable)) = *answer
            && !self.found.contains(&target)
            && !host.asking.values().any(|&is_reached| is_reached)
        {
            host.asking.keys().for_each(|other| self.relays[self.asked[other].0].asking -= 1);
            let rest = std::mem::take(&mut host.wanted)
                .into_iter()
                .chain(std::mem::take(&mut host.asking).into_keys());
            self.failed.extend(rest.map(|address| (address, trouble)));
        }
    }

    /// A request will bring no more. If it has left a target out, its relay is not used again.
    pub fn ended(&mut self, number: u64) {
        for target in self.requests.remove(&number).unwrap_or_default() {
            let (host, (relay, last)) = (self.hosts.entry(target.ip()).or_default(), self.asked[&target]);
            if last == number && host.asking.remove(&target).is_some() {
                self.relays[relay].is_broken = true;
                host.wanted.extend(Some(target).filter(|it| !self.found.contains(it)));
            }
        }
    }

    /// The requests to make now, each with its number and the local process to give it to.
    pub fn next_requests(&mut self, now: Instant) -> Vec<(u64, InspectionServer, Request)> {
        let (mut batches, mut full) = (BTreeMap::<(usize, bool), u64>::new(), HashSet::new());
        for host in self.hosts.values_mut() {
            let mut room = host.room(now);
            host.wanted.retain(|&target| {
                let has_room = |&index: &usize| {
                    let (relay, is_begun) =
                        (&self.relays[index], batches.contains_key(&(index, host.has_told)));
                    !relay.is_broken
                        && relay.asking < TARGETS_MAX
                        && (is_begun || self.requests.len() < REQUESTS_MAX)
                };
                let least_used = |digest: &u64| {
                    let relays =
                        self.relays_with.get(digest).filter(|_| room > 0 && !full.contains(digest))?;
                    let share = |&index: &usize| {
                        (self.relays[index].given / TARGETS_MAX, self.relays[index].via.len())
                    };
                    let best = relays.iter().copied().filter(has_room).min_by_key(share);
                    full.extend(best.is_none().then_some(*digest));
                    best
                };
                let Some(index) = self.listed_in[&target].iter().find_map(least_used) else { return true };
                let number = *batches
                    .entry((index, host.has_told))
                    .or_insert_with(|| (self.numbers += 1, self.numbers).1);
                self.requests.entry(number).or_default().push(target);
                self.asked.insert(target, (index, number));
                host.asking.insert(target, false);
                host.first_asked.get_or_insert(now);
                let relay = &mut self.relays[index];
                (relay.asking, relay.given, room) = (relay.asking + 1, relay.given + 1, room - 1);
                false
            });
        }
        let request = |((index, has_told), number): ((usize, bool), u64)| {
            let (relay, scope) = (&self.relays[index], if has_told { Scope::Process } else { Scope::Host });
            let (via, targets) = (relay.via.clone(), self.requests[&number].clone());
            (number, relay.start, Request { via, targets, ..Request::new(scope, &self.familiar) })
        };
        batches.into_iter().map(request).collect()
    }

    /// Whether nothing more can be learnt, once [`Plan::next_requests`] has been called.
    pub fn is_done(&self) -> bool {
        let is_settled = |host: &Host| host.asking.keys().all(|it| host.has_told && self.found.contains(it));
        let is_wanting = self.hosts.values().any(|host| !host.wanted.is_empty());
        self.hosts.values().all(is_settled) && (!is_wanting || self.requests.is_empty())
    }

    /// The addresses at which no process was found.
    pub fn lost(&self) -> BTreeMap<SocketAddr, Trouble> {
        let trouble = |address| match self.failed.get(address) {
            Some(&trouble) => trouble,
            None if self.hosts[&address.ip()].wanted.contains(address) => Trouble::NotAsked,
            // It has answered, and has not shown that endpoint.
            None => Trouble::Refused,
        };
        self.listed_in.keys().filter(|it| !self.found.contains(it)).map(|it| (*it, trouble(it))).collect()
    }
}

#[cfg(test)]
mod tests;
