//! Chunks that a link may have to send again, and has not copied.
//!
//! A loan names memory and holds no pointer, so its operation can end and its region close at any moment. The
//! link then sends a *void* in the chunk's place, and the transfer fails at the peer too.

use ripstop_memory::Span;

use crate::completion::{Cause, Denial, Reporter};
use crate::engine::{Engine, Violation};
use crate::operations::TransmitId;
use crate::peer::link::{Inflow, LinkId};
use crate::rma::regions::Cursor;
use crate::rma::stride::Stride;
use crate::streams::Position;
use crate::wire::Lane;

/// Where a chunk's bytes can be found again.
#[derive(Clone, Copy)]
pub struct Loan {
    lender: Lender,
    /// Where the chunk starts, if its stream is one that may be moved ahead of its turn.
    pub position: Option<Position>,
}

#[derive(Clone, Copy)]
enum Lender {
    Transmit { op: TransmitId, offset: usize },
    Region(Cursor),
}

/// A send that would have succeeded, but for the loans of its bytes.
#[derive(Clone, Copy)]
pub struct Held(pub(crate) TransmitId);

impl Loan {
    pub(crate) fn of_transmit(op: TransmitId, offset: usize, position: Option<Position>) -> Self {
        Loan { lender: Lender::Transmit { op, offset }, position }
    }

    pub(crate) fn of_region(cursor: Cursor, position: Option<Position>) -> Self {
        Loan { lender: Lender::Region(cursor), position }
    }

    /// Whether this send is waiting for it.
    pub fn holds(self, send: Held) -> bool {
        matches!(self.lender, Lender::Transmit { op, .. } if op == send.0)
    }
}

impl<R: Reporter> Engine<R> {
    /// The memory from the start of a loan on, unless it has been given back.
    pub fn lent(&self, loan: Loan) -> Option<Span<'_>> {
        match loan.lender {
            Lender::Transmit { op, offset } => Some(self.operations.transmits.get(op)?.body.at(offset)),
            Lender::Region(cursor) => Some(self.regions.reach(&cursor, false, Stride::MAX).ok()?.as_span()),
        }
    }

    /// Ends a send that its link was holding, unless it has been cancelled.
    pub fn release(&mut self, id: LinkId, send: Held) {
        self.links[id].held -= 1;
        self.complete_transmit(send.0, Span::EMPTY);
        self.resume_requests(id);
    }

    /// The memory of a loan can no longer be read, so the link sends a void.
    pub fn handle_unreadable(&mut self, loan: Loan) {
        if let Lender::Transmit { op, .. } = loan.lender {
            self.fail_unreadable(op);
        }
    }

    /// The next `len` bytes of a lane will never come. Their transfer is taken back, and the rest of it dropped.
    /// A read fails with `denial`.
    #[cold]
    pub fn handle_void(
        &mut self,
        id: LinkId,
        lane: Lane,
        mut len: usize,
        denial: Denial,
    ) -> Result<(), Violation> {
        while len > 0 {
            self.interrupt_stream(id, lane, denial);
            self.handle_chunk(id, lane, |place| {
                let passed = len.min(place.len());
                len -= passed;
                passed
            })?;
        }
        Ok(())
    }

    fn interrupt_stream(&mut self, id: LinkId, lane: Lane, denial: Denial) {
        let link = &mut self.links[id];
        match (lane, &mut link.inflow) {
            (Lane::Request, Some(Inflow::Write(landing))) => {
                landing.place = landing.place.and(Err(Denial::Interrupted));
            }
            (Lane::Request, &mut Some(Inflow::Message { message, .. })) => {
                let (failure, confirm) = (link.withdrawal(), Err(Denial::Interrupted));
                let dropped = self.rest_of(message, confirm);
                self.forget_message(message, failure);
                self.links[id].inflow = Some(dropped);
            }
            (Lane::Request, _) => {}
            // The sender's `Withdraw` follows.
            (Lane::Pull, _) => link.pull_inflow.receive = Default::default(),
            (Lane::Answer, _) => {
                let read = link.awaiting.front().filter(|awaited| awaited.is_streamed()).map(|it| it.op);
                if let Some(read) = read.filter(|&read| self.operations.transmits.get(read).is_some()) {
                    self.abort_transmit(read, Cause::Denied(denial));
                }
            }
        }
    }
}
