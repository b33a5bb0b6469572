//! Long arguments, which a client keeps until its server has room for them.
//!
//! The endpoint sends them when it is asked, so the server does not wait for the call's future to be polled.

use super::{Owner, State};
use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::message::Channel;
use crate::{Address, Result};

pub(super) struct Kept {
    /// The slots of the arguments, and of the call's reply.
    message: Id,
    reply: Id,
    server: Address,
    tag: u64,
}

/// The tags of the server's empty prompt, and of the client's answer. They are those of replies to the next two
/// numbers, which the call takes too, so that either is dropped as a stray reply if it comes too late.
pub(crate) fn arguments_tags(call: u64) -> [u64; 2] {
    [1, 2].map(|step| Channel::Reply.tag(call.wrapping_add(step)))
}

impl State {
    /// For the call that was numbered last. Returns the slot to give to [`State::drop_arguments`].
    #[cold]
    pub fn keep_arguments(
        &mut self,
        server: Address,
        (call, reply): (u64, Id),
        bytes: Vec<u8>,
    ) -> Result<Id> {
        self.last_call = call.wrapping_add(2);
        let [prompt_tag, tag] = arguments_tags(call);
        let prompt = self.receive_reply(server, prompt_tag, 0)?;
        self.slot(prompt).owner = Owner::Arguments;
        // As `Bytes` they are freed with no lock held.
        let message = self.open(Memory::Bytes(bytes.into()));
        self.kept_arguments.insert(prompt, Kept { message, reply, server, tag });
        Ok(prompt)
    }

    /// The prompt's receive has ended. The caller settles what this starts.
    #[cold]
    pub(super) fn send_arguments(&mut self, prompt: Id) {
        let Some(&Kept { message, reply, server, tag }) = self.kept_arguments.get(&prompt) else { return };
        if !self.buffers.has_failed(prompt) && self.send_own(message, server, tag).is_err() {
            self.buffers.cancel(reply);
        }
    }

    /// The call has ended, however far its arguments have got.
    #[cold]
    pub fn drop_arguments(&mut self, prompt: Id) {
        let kept = self.kept_arguments.remove(&prompt).expect("they are dropped once");
        self.abandon(prompt);
        self.abandon(kept.message);
    }
}
