//! What RPC needs of the reactor, beyond ordinary operations.

use std::time::Instant;

use ripstop_engine::limits::FRAME_PAYLOAD_MAX;

use super::State;
use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::message::Channel;
use crate::{Address, Result};

impl State {
    #[inline]
    pub fn number_call(&mut self) -> u64 {
        self.last_call = self.last_call.wrapping_add(1);
        self.last_call
    }

    /// Posts the receive for a call's reply. If that is abandoned, its message is dropped.
    #[inline]
    pub fn expect_reply(&mut self, server: Address, call: u64, deadline: Instant) -> Result<Id> {
        let id = self.receive_reply(server, Channel::Reply.tag(call), self.buffers.message_limit())?;
        self.set_deadline(id, deadline);
        Ok(id)
    }

    #[inline]
    pub(super) fn receive_reply(&mut self, server: Address, tag: u64, limit: usize) -> Result<Id> {
        let id = self.open(Memory::Vec(Vec::new()));
        if let Err(error) = self.buffers.receive(id, Some(server), tag.into(), Some(limit)) {
            self.buffers.reclaim(id);
            return Err(error);
        }
        // A server may have answered a call that was yet to be made.
        if !self.buffers.is_lent(id) {
            self.settle();
        }
        Ok(id)
    }

    /// Frees the ready slot of a reply.
    #[inline(always)]
    pub fn take_reply(&mut self, id: Id) -> Result<Vec<u8>> {
        if self.buffers.has_failed(id) {
            return self.finish(id).result.map(|()| Vec::new());
        }
        self.untaken = self.untaken.saturating_sub(1);
        Ok(self.buffers.reclaim_vec(id).0)
    }

    /// A call has been given up, so a reply may have come, or may yet, that nothing will receive.
    pub fn expect_stray_replies(&mut self) {
        self.stray_replies = true;
        self.buffers.discard(Channel::Reply.all());
    }

    /// Whether other futures are about to run or to poll, so that a message can share their system call.
    #[inline]
    pub fn has_company(&self) -> bool {
        self.untaken > 0 || self.lead.has_leader()
    }

    /// Sends on one of the crate's own channels. Probes, calls and replies pass bulk data.
    pub fn send_own(&mut self, id: Id, to: Address, tag: u64) -> Result<()> {
        self.buffers.send_as(id, to, tag, !Channel::Job.has(tag))
    }

    /// Sends a short message with no slot, if it can leave at once.
    #[inline]
    pub fn try_send(&mut self, to: Address, tag: u64, bytes: &[u8], more: bool) -> bool {
        self.posted = true;
        let sent = bytes.len() <= FRAME_PAYLOAD_MAX && self.buffers.inject(to, tag, bytes, more).is_ok();
        // An inject that finds no room makes progress.
        if !sent {
            self.settle();
        }
        sent
    }
}
