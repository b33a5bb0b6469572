//! Finding a message that a receive would take but for one field.

use std::collections::HashMap;

use ripstop_runtime::view::ItemKind;

use super::members::{Entry, Members, State};
use super::names::{communicator, tag};
use super::waits::Waits;
use crate::top::terms::{Call, Reading};

/// In the order of how strongly each suggests a mistake.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Field {
    Tag,
    Communicator,
    Source,
    Destination,
}

pub struct NearMatch {
    pub receiver: usize,
    pub receive: Entry,
    pub field: Field,
    /// And the member that has it.
    pub message: (Entry, usize),
}

fn is_message(entry: &&Entry) -> bool {
    matches!(entry.reading.call, Call::Plain(ItemKind::Message | ItemKind::Announcement))
}

fn differences(receive: &Entry, message: &Entry) -> Vec<Field> {
    let differences = [
        (Field::Tag, !receive.reading.tag.takes(message.reading.tag)),
        (Field::Communicator, receive.reading.communicator != message.reading.communicator),
        (Field::Source, receive.peer.is_some() && receive.peer != message.peer),
    ];
    differences.into_iter().filter_map(|(field, differs)| differs.then_some(field)).collect()
}

/// The likeliest for each member that has one.
pub fn find(members: &Members, waits: &Waits) -> Vec<NearMatch> {
    let mut sent_by = HashMap::<Option<usize>, Vec<(Entry, usize)>>::new();
    for (holder, member) in members.all.iter().enumerate() {
        member
            .unreceived
            .iter()
            .filter(is_message)
            .for_each(|it| sent_by.entry(it.peer).or_default().push((*it, holder)));
    }
    let likeliest = |receiver: usize| {
        let member = &members.all[receiver];
        let receives =
            member.waits.iter().filter(|wait| member.state == State::Waiting && wait.reading.call.receives());
        let of_receive = |&receive: &Entry| {
            let held = member.unreceived.iter().filter(is_message).filter_map(move |message| {
                let &[field] = &differences(&receive, message)[..] else { return None };
                Some((field, (*message, receiver)))
            });
            let elsewhere = sent_by.get(&receive.peer).into_iter().flatten();
            let elsewhere = elsewhere.filter(move |(message, holder)| {
                *holder != receiver && differences(&receive, message).is_empty()
            });
            let candidates = held.chain(elsewhere.map(|&message| (Field::Destination, message)));
            candidates.map(move |(field, message)| NearMatch { receiver, receive, field, message })
        };
        // Messages often come before their receives. That is worth a word only if no other is likely to come.
        let is_likely =
            |found: &NearMatch| match (found.field, found.message.0.peer.map(|it| members.all[it].state)) {
                _ if waits.deadlocked.contains(&receiver) => true,
                (Field::Tag | Field::Communicator, Some(sender)) => sender == State::Away,
                _ => false,
            };
        receives.flat_map(of_receive).filter(is_likely).min_by_key(|found| found.field)
    };
    (0..members.all.len()).filter_map(likeliest).collect()
}

impl NearMatch {
    /// The same for those that are one mistake in many ranks.
    pub fn pattern(&self) -> (Field, Reading, Reading) {
        (self.field, self.receive.reading, self.message.0.reading)
    }

    pub fn describe(&self, members: &Members) -> String {
        let (message, holder) = self.message;
        let sender = message.peer.map_or("a peer that has left".into(), |sender| members.name(sender));
        let (field, difference) = match self.field {
            Field::Tag => ("tags", format!("has sent it {}", tag(message.reading.tag))),
            Field::Communicator => {
                ("communicators", format!("has sent that on {}", communicator(message.reading.communicator)))
            }
            Field::Source => ("sources", "has sent it that".into()),
            Field::Destination => ("destinations", format!("has sent that to {}", members.name(holder))),
        };
        let (receiver, receive) = (members.name(self.receiver), members.phrase(&self.receive));
        format!("the {field} differ: {receiver} waits in {receive}, and {sender} {difference}")
    }
}
