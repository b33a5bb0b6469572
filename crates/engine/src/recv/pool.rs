//! Receives that several engines share. One leaves the pool when an engine has a message for it.

use ripstop_memory::Scatter;

use crate::collections::table::Table;
use crate::completion::{Cause, Failure, Kind, Reporter};
use crate::engine::Engine;
use crate::limits::{Limit, RECEIVES_MAX};
use crate::operations::{Role, Ticket};
use crate::recv::inbox::Holder;
use crate::recv::matching::{Filter, Posted, Selector};
use crate::send::post::{Options, PostError};

slotmap::new_key_type! {
    struct PooledId;
}

/// The receives that no engine has drawn yet.
pub struct Pool {
    receives: Table<PooledId, Pooled>,
    posted: Posted<PooledId>,
    posts: u64,
    /// The only receive that may match a message which an engine has already offered.
    newest: PooledId,
}

#[derive(Default)]
struct Pooled {
    buffer: Scatter,
    filter: Filter,
}

impl Default for Pool {
    fn default() -> Self {
        Pool { receives: Table::default(), posted: Posted::new(), posts: 0, newest: PooledId::default() }
    }
}

impl Pool {
    /// How many receives it holds.
    pub fn waiting(&self) -> usize {
        self.receives.len()
    }

    /// Adds a receive from any source. Every engine must [draw](Engine::draw) before the next is added.
    pub fn receive(
        &mut self,
        tag: Option<u64>,
        ignore: u64,
        buffer: Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        if self.receives.len() >= RECEIVES_MAX {
            return Err(PostError::Full);
        }
        if !self.receives.reserve(0, |slots| self.posted.reserve(slots)) {
            return Err(PostError::NoMemory);
        }
        self.posts += 1;
        let filter = Selector { source: None, tag, ignore }.into();
        let (id, pooled) = self.receives.occupy(Ticket::new(Kind::receive(tag), options), self.posts);
        *pooled = Pooled { buffer, filter };
        self.posted.insert(id, self.posts, &filter);
        self.newest = id;
        Ok(())
    }

    fn unpost(&mut self, id: PooledId) {
        self.posted.remove(id, &self.receives[id].filter);
    }
}

impl<R: Reporter> Engine<R> {
    /// From now on it notes which messages it has still to offer to a pool.
    pub fn join_pool(&mut self) {
        self.inbox.unoffered = Some(Vec::new());
    }

    /// Takes the pool's receives that its waiting messages match. With `report_all`, none of them is silent.
    pub fn draw(&mut self, pool: &mut Pool, report_all: bool) {
        for message in self.inbox.unoffered.as_mut().map(std::mem::take).unwrap_or_default() {
            while let Some(waiting) =
                self.inbox.messages.get(message).filter(|it| it.holder == Holder::Waiting)
                && let Some(id) = pool.posted.take(&waiting.envelope, |id| &pool.receives[id].filter)
            {
                self.adopt(pool, id, report_all);
            }
        }
        if pool.receives.get(pool.newest).is_some_and(|newest| self.inbox.find(&newest.filter).is_some()) {
            pool.unpost(pool.newest);
            self.adopt(pool, pool.newest, report_all);
        }
    }

    /// Gives a receive the oldest message that it takes. It cannot go back to the pool, so like a claim
    /// it fails if that message never arrives.
    fn adopt(&mut self, pool: &mut Pool, id: PooledId, report_all: bool) {
        let (ticket, Pooled { buffer, filter }) = pool.receives.vacate(id).expect("a live receive");
        let ticket = ticket.reported_if(report_all);
        if !self.reserve_receive() {
            self.reach(Limit::Memory);
            return self.finish(ticket, |it| it.failure = Some(Failure::certain(Cause::NoMemory)));
        }
        let (receive, _) = self.add_receive(ticket, *filter, buffer.clone(), Role::Claim);
        assert!(self.take_waiting(receive), "it was drawn for a waiting message");
    }

    /// Cancels a receive that is still in the pool, and reports it here. Returns whether there was one.
    pub fn cancel_pooled(&mut self, pool: &mut Pool, context: u64) -> bool {
        let Some((id, _)) = pool.receives.with_context(context, pool.posts) else { return false };
        pool.unpost(id);
        let (ticket, _) = pool.receives.vacate(id).expect("a live receive");
        self.finish(ticket, |completion| completion.failure = Some(Failure::certain(Cause::Cancelled)));
        true
    }
}
