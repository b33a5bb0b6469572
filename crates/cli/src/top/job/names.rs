//! Naming ranks and their operations, however many there are.

use std::collections::BTreeSet;

use ripstop_runtime::view::ItemKind;

use super::members::{Entry, Members, State};
use crate::top::terms::{Call, Reading, Tag};

/// A list has this many parts, and counts the rest.
const PARTS_MAX: usize = 6;

fn shortened(parts: Vec<(String, usize)>, separator: &str) -> String {
    let rest: usize = parts.iter().skip(PARTS_MAX).map(|(_, count)| count).sum();
    let shown: Vec<_> = parts.into_iter().take(PARTS_MAX).map(|(text, _)| text).collect();
    shown.join(separator) + &if rest > 0 { format!(" and {rest} more") } else { String::new() }
}

/// Such as `0-3,8`.
pub fn ranges(ranks: impl IntoIterator<Item = u32>) -> String {
    let ranks = Vec::from_iter(BTreeSet::from_iter(ranks));
    let range = |run: &[u32]| match run {
        [first, .., last] => (format!("{first}-{last}"), run.len()),
        _ => (run[0].to_string(), 1),
    };
    shortened(ranks.chunk_by(|a, b| a + 1 == *b).map(range).collect(), ",")
}

pub fn ranks(ranks: &BTreeSet<u32>) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, ranges(ranks.iter().copied()))
}

/// The subject of a sentence.
pub struct Party {
    pub name: String,
    is_one: bool,
}

impl Party {
    pub fn word<'a>(&self, one: &'a str, many: &'a str) -> &'a str {
        if self.is_one { one } else { many }
    }

    /// Its name, and a verb that agrees with it.
    pub fn does(&self, one: &str, many: &str) -> String {
        format!("{} {}", self.name, self.word(one, many))
    }
}

impl Members {
    /// The members that some rank knows the address of, and that have not been found.
    pub fn lost(&self) -> BTreeSet<usize> {
        let is_lost = |&index: &usize| {
            let member = &self.all[index];
            member.place.is_err() && member.rank.is_none() && member.state != State::Outside
        };
        (0..self.all.len()).filter(is_lost).collect()
    }

    pub fn party(&self, members: &BTreeSet<usize>) -> Party {
        let mut known: BTreeSet<u32> = members.iter().filter_map(|&index| self.all[index].rank).collect();
        let mut others: BTreeSet<usize> =
            members.iter().copied().filter(|&it| self.all[it].rank.is_none()).collect();
        // It cannot be told which is which, but together they are the ranks that are missing.
        if others.len() == self.missing.len() && !others.is_empty() && others == self.lost() {
            (known, others) = (&known | &self.missing, BTreeSet::new());
        }
        let other = |index: usize| match self.all[index].place {
            Ok((_, pid)) => (format!("pid {pid} on {}", self.all[index].host), 1),
            Err(address) => (format!("the process at {address}"), 1),
        };
        let ranks = (!known.is_empty()).then(|| (ranks(&known), known.len()));
        Party {
            name: shortened(ranks.into_iter().chain(others.into_iter().map(other)).collect(), " and "),
            is_one: members.len() == 1,
        }
    }

    pub fn name(&self, member: usize) -> String {
        self.party(&[member].into()).name
    }

    pub fn hosts(&self, members: &BTreeSet<usize>) -> String {
        let hosts: BTreeSet<_> = members.iter().map(|&index| &self.all[index].host).collect();
        shortened(hosts.into_iter().map(|host| (host.clone(), 1)).collect(), ", ")
    }

    /// Such as `a receive from rank 2 with tag 8`.
    pub fn phrase(&self, entry: &Entry) -> String {
        phrase(entry.reading, &entry.peer.map_or("any source".into(), |peer| self.name(peer)))
    }
}

pub fn communicator(number: u64) -> String {
    if number == 0 { "MPI_COMM_WORLD".into() } else { format!("communicator {number}") }
}

pub fn tag(tag: Tag) -> String {
    match tag {
        Tag::None => "no tag".into(),
        Tag::Any => "any tag".into(),
        tag => format!("tag {tag}"),
    }
}

pub fn phrase(reading: Reading, peer: &str) -> String {
    let mut text = match reading.call {
        Call::Collective(name) => name.unwrap_or("a collective").into(),
        Call::Plain(ItemKind::Message | ItemKind::Announcement) => format!("a message from {peer}"),
        Call::Plain(ItemKind::Atomic) => format!("an atomic on {peer}"),
        call if call.receives() || call == Call::Plain(ItemKind::Read) => format!("a {call} from {peer}"),
        call => format!("a {call} to {peer}"),
    };
    text.extend((reading.tag != Tag::None).then(|| format!(" with {}", tag(reading.tag))));
    text.extend((reading.communicator != 0).then(|| format!(" on {}", communicator(reading.communicator))));
    text
}
