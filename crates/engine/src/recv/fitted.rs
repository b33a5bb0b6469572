//! Receives for messages of unknown length, which ask the reporter for a buffer when they match.

use ripstop_memory::Scatter;

use crate::completion::{Kind, Reporter};
use crate::engine::Engine;
use crate::operations::{ReceiveId, Role, Ticket};
use crate::recv::matching::Selector;
use crate::send::post::{Options, PostError};

impl<R: Reporter> Engine<R> {
    /// Like [`Engine::receive`], into whatever [`Reporter::room_for`] gives once the length is known.
    pub fn receive_fitted(&mut self, selector: Selector, options: Options) -> Result<(), PostError> {
        let ticket = Ticket::new(Kind::receive(selector.tag), options);
        let id = self.accept_receive(ticket, selector, Scatter::EMPTY, Role::Fitted)?;
        let waiting = self.inbox.find(&selector.into());
        self.start_receive(id, waiting);
        Ok(())
    }

    /// Gives a receive its buffer if it is a fitted one.
    pub(crate) fn fit(&mut self, id: ReceiveId, len: usize) {
        if let Role::Fitted = self.operations.receives[id].role {
            let context = self.operations.receives.ticket(id).context();
            self.operations.receives[id].buffer = self.reporter.room_for(context, len);
        }
    }
}
