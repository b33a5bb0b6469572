//! Links whose peers speak a simpler protocol than ours, and what a sink needs to translate for them.
//!
//! The translator stands in for the peer's engine: it takes our frames, and hands us frames of its own. The peer knows
//! no credit, so the translator spends that on its behalf, and we spend none.

use crate::completion::{Cause, Denial, Failure, Reporter};
use crate::engine::{Engine, Step};
use crate::limits::Limit;
use crate::operations::{Request, TransmitId};
pub use crate::peer::credit::{CreditKind, SendCredit};
use crate::peer::link::{LinkId, Standing};
pub use crate::rma::answers::answer_cost;
pub use crate::rma::lists::{decode_segments, encode_segments};
pub use crate::rma::target::Verb;
use crate::send::post::Level;
pub use crate::wire::Frame;
use crate::wire::Label;

/// How a request leaves on a translated link.
pub(crate) enum Form {
    Frame(Frame),
    Announced(Label),
    None,
}

impl Form {
    /// Tagged messages are announced if they are longer than `eager_max`. Without one, none can be.
    #[inline(never)]
    pub(crate) fn of(
        request: Request,
        (len, result_len): (usize, usize),
        level: Level,
        eager_max: Option<usize>,
    ) -> Form {
        match (request, level) {
            (Request::Message { label: label @ Label { tag: Some(_), .. } }, _)
                if eager_max.is_some_and(|most| len > most || level == Level::Matched) =>
            {
                Form::Announced(label)
            }
            (Request::Message { label: Label { tag: Some(_), .. } }, Level::Matched) => Form::None,
            // Such a peer holds no untagged message, so one that it confirms has matched.
            (Request::Message { label }, _) => {
                Form::Frame(Frame::Message { label, len, confirm: level != Level::Sent })
            }
            // No thread answers for a peer whose program is away, so waiting unasked could hang.
            (Request::Write { remote, data }, Level::Sent) => Form::Frame(Frame::Put { remote, len, data }),
            (Request::Write { .. } | Request::Read { .. }, _) => Form::Frame(request.frame(len, result_len)),
            (Request::Atomic { .. }, _) => Form::None,
        }
    }
}

impl<R: Reporter> Engine<R> {
    /// From now on the sink translates for this link, on which nothing has left or arrived. `announces` says whether
    /// the peer takes announcements of tagged messages.
    pub fn translate(&mut self, id: LinkId, announces: bool) {
        let link = &mut self.links[id];
        assert!(!link.has_open_requests(), "a link is translated from its start");
        if link.standing != Standing::Closing {
            link.standing = Standing::Translated { announces };
        }
        for kind in CreditKind::ALL {
            link.send_credit[kind].on_grant(usize::MAX);
        }
        self.activate(id);
    }

    /// Why the request that a link has just brought was turned down, if it was.
    pub fn last_denial(&self, id: LinkId) -> Option<Denial> {
        self.links[id].answers.last_denial()
    }

    /// Whether any send, read or write on this link is unfinished.
    pub fn has_transmits(&self, id: LinkId) -> bool {
        self.links[id].transmit_count() > 0
    }

    #[cold]
    pub(crate) fn fail_untranslatable(&mut self, op: TransmitId) -> Step {
        self.reach(Limit::Untranslatable);
        self.release_copy(op);
        self.fail_transmit(op, Failure::certain(Cause::Unsupported));
        Step::Advanced
    }
}
