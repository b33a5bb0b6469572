//! Memory that a transport could not read or write, such as a mapping of a file that has been truncated.
//! Only the operation that lent it fails.

use crate::completion::{Cause, Denial, Failure, Reporter};
use crate::engine::{Engine, Step};
use crate::operations::TransmitId;
use crate::peer::link::{Inflow, LinkId};
use crate::recv::inbox::{Holder, MessageId};
use crate::recv::receive::describe;
use crate::wire::Lane;

impl<R: Reporter> Engine<R> {
    /// The peer sees this as a cancel.
    #[cold]
    pub(crate) fn fail_unreadable(&mut self, op: TransmitId) -> Step {
        self.abort_transmit(op, Cause::BadBuffer);
        Step::Advanced
    }

    /// The place that [`Engine::handle_chunk`] has just given for this lane could not be written. The rest
    /// of its stream is taken and dropped.
    #[cold]
    pub fn handle_unwritable(&mut self, id: LinkId, lane: Lane) {
        let link = &mut self.links[id];
        match (lane, &mut link.inflow) {
            (Lane::Request, Some(Inflow::Write(landing))) => landing.place = Err(Denial::BadMemory),
            (Lane::Request, &mut Some(Inflow::Message { message, .. })) => {
                self.drop_rest(message, Ok(()));
                self.fail_unwritable(message);
            }
            (Lane::Pull, _) => {
                let message = link.pull_inflow.message;
                self.fail_unwritable(message);
            }
            (Lane::Answer, _) => {
                let read = link.awaiting.front().expect("a read gave the place").op;
                self.abort_transmit(read, Cause::BadBuffer);
            }
            (Lane::Request, _) => unreachable!("the engine's own memory can be written"),
        }
    }

    /// The receive consumes its message, as one that is too short would.
    fn fail_unwritable(&mut self, id: MessageId) {
        let message = &self.inbox.messages[id];
        let Holder::Receive(receive) = message.holder else { unreachable!("a receive gave the place") };
        let failure = message.blame(Failure { cause: Cause::BadBuffer, outcome_unknown: true });
        let envelope = message.envelope;
        self.operations.failures.note(failure.cause);
        self.end_receive(receive, |_, completion| {
            describe(completion, &envelope);
            (completion.len, completion.overflow) = (0, envelope.len);
            completion.failure = Some(failure);
        });
        self.consume(id);
    }
}
