//! Receives that lose no message. One that is dropped after it has ended gives its message to another.

use super::State;
use crate::buffer_table::{Ended, Id};
use crate::{Address, Message, Result, Tags};

fn takes((source, tags): (Option<Address>, Tags), message: &Message) -> bool {
    tags.contains(message.tag) && source.is_none_or(|source| source == message.source)
}

/// Ends a receive with a message that another one had taken.
#[cold]
pub(super) fn adopt(ended: &mut Ended, message: Message) {
    let buffer = ended.memory.vec();
    if buffer.capacity() < message.body.len() {
        *buffer = message.body;
    } else {
        buffer.clear();
        buffer.extend_from_slice(&message.body);
    }
    (ended.result, ended.peer, ended.tag) = (Ok(()), message.source, message.tag);
}

impl State {
    #[inline]
    pub fn receive(&mut self, id: Id, source: Option<Address>, tags: Tags) -> Result<()> {
        self.clock += 1;
        let slot = self.buffers.note(id);
        (slot.wants, slot.order) = (Some((source, tags)), self.clock);
        let found = self.returned.iter().position(|(_, message)| takes((source, tags), message));
        if let Some((order, message)) = found.and_then(|index| self.returned.remove(index)) {
            (slot.adopted, slot.order, slot.ready) = (Some(Box::new(message)), order, true);
            return Ok(());
        }
        let limit = self.buffers.message_limit();
        self.buffers.receive(id, source, tags, Some(limit))
    }

    /// Whether a slot has ended, and holds no message that a drop would lose.
    #[inline]
    pub fn has_nothing_to_give_back(&mut self, id: Id) -> bool {
        let slot = self.slot(id);
        slot.ready && slot.wants.is_none()
    }

    /// Gives a message to the oldest unfinished receive that takes it, or keeps it for the next.
    #[cold]
    pub(super) fn give_back(&mut self, order: u64, ended: &mut Ended) {
        let body = match &mut ended.memory {
            crate::buffer::Memory::Vec(bytes) => std::mem::take(bytes),
            pooled => pooled.span().to_vec(),
        };
        let message = Message { source: ended.peer, tag: ended.tag, body };
        let takers = (0..self.buffers.id_limit()).filter_map(|id| {
            let lent = self.buffers.is_lent(id);
            let slot = self.slot(id);
            (lent && takes(slot.wants?, &message)).then_some((slot.order, id))
        });
        match takers.min() {
            Some((_, id)) => {
                self.cancel(id);
                let slot = self.slot(id);
                (slot.adopted, slot.order) = (Some(Box::new(message)), order);
            }
            None => {
                let index = self.returned.partition_point(|&(other, _)| other < order);
                self.returned.insert(index, (order, message));
            }
        }
    }
}
