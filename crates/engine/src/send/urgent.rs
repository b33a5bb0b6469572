//! Messages that pass the other requests on their link, so that bulk data does not hold up a probe or a call.
//!
//! One can leave in the middle of a write only if it wants no answer, since answers come in order, and has no stream,
//! since the lane has one. So a long one is announced, and its body takes the pull lane.

use crate::completion::Reporter;
use crate::engine::{Engine, Step};
use crate::operations::{Request, Transmit, TransmitId};
use crate::peer::link::{Link, LinkId, Standing};
use crate::send::post::Level;
use crate::sink::Sink;

impl Transmit {
    /// Whether it is urgent, and will want no answer.
    pub(crate) fn is_out_of_order(&self, link: &Link) -> bool {
        self.urgent && self.level == Level::Sent && link.standing == Standing::Established
    }
}

impl<R: Reporter> Engine<R> {
    #[cold]
    pub(crate) fn queue_urgent(&mut self, sink: &mut impl Sink, id: LinkId, op: TransmitId) {
        let link = &mut self.links[id];
        link.requests.insert(link.urgent, op);
        link.urgent += 1;
        self.activate(id);
        self.write_urgent(sink, id, &mut false);
    }

    /// Writes as many as may leave now.
    #[cold]
    pub(crate) fn write_urgent(&mut self, sink: &mut impl Sink, id: LinkId, advanced: &mut bool) -> Step {
        while self.links[id].urgent > 0 {
            let (link, transmits) = (&mut self.links[id], &self.operations.transmits);
            let op = link.requests[0];
            let is_write =
                |op| transmits.get(op).is_some_and(|it| matches!(it.request, Request::Write { .. }));
            let may_leave = |it: &Transmit| {
                link.outflow.is_none_or(|other| is_write(other.op) && it.is_out_of_order(link))
            };
            match transmits.get(op).map(may_leave) {
                None => link.cancelled_requests -= 1,
                Some(false) => break,
                Some(true) => match self.issue(sink, id, op) {
                    Step::Advanced => {}
                    step => return step,
                },
            }
            let link = &mut self.links[id];
            link.requests.pop_front();
            (link.urgent, *advanced) = (link.urgent - 1, true);
        }
        Step::Idle
    }
}
