//! Where an engine's frames and chunks go.

use ripstop_memory::Span;

use crate::limits::FRAME_PAYLOAD_MAX;
use crate::loans::{Held, Loan};
use crate::peer::destination::Destination;
use crate::peer::link::LinkId;
use crate::rma::offload::Rdma;
use crate::wire::{Header, Lane};

/// Takes frames that leave with their posts. Every [`Sink`] is one.
pub trait FrameWriter {
    /// [`Sink::send`] or [`Sink::send_long`], and then [`Sink::owe`] of a message if the frame is `owed`. It may refuse for
    /// any reason.
    fn take(&mut self, link: LinkId, header: &Header, payload: Span<'_>, owed: bool) -> bool;
}

impl<S: Sink> FrameWriter for S {
    #[inline(always)]
    fn take(&mut self, link: LinkId, header: &Header, payload: Span<'_>, owed: bool) -> bool {
        let sent = match payload.len() {
            ..=FRAME_PAYLOAD_MAX => self.send(link, header, payload),
            _ => self.send_long(link, header, payload),
        };
        if sent && owed {
            self.owe(link, Debt::Message);
        }
        sent
    }
}

/// An engine's links. A sink keeps no span beyond the call that passed it, except one that it is still
/// pushing: it must let go of that if a [`transmit`](crate::Engine::transmit) does not push it again. It may also
/// move [outgoing](crate::Engine::outgoing) streams ahead of their turn, and have an [`Rdma`].
pub trait Sink {
    /// Starts a link, which takes frames at once. If it fails, the driver says so later with
    /// [`handle_ending`](crate::Engine::handle_ending).
    fn dial(&mut self, link: LinkId, to: Destination);

    /// Whether a dial is the exception, and takes no frame until its peer has answered.
    fn is_negotiating(&self, _link: LinkId) -> bool {
        false
    }

    /// Takes a whole frame, or returns `false` if the link has no room now.
    fn send(&mut self, link: LinkId, header: &Header, payload: Span<'_>) -> bool;

    /// The same, for a message that would otherwise be a stream. It may refuse for any reason. The peer may get it
    /// either as it is, or as its header and then chunks of [`Lane::Request`].
    fn send_long(&mut self, _link: LinkId, _header: &Header, _payload: Span<'_>) -> bool {
        false
    }

    /// Takes the start of `bytes` as the next chunk in a lane, and returns how much: 0 if it has no room.
    /// With a `loan` it need keep no copy to send again.
    fn push(
        &mut self,
        link: LinkId,
        lane: Lane,
        bytes: Span<'_>,
        loan: Option<Loan>,
    ) -> Result<usize, Unreadable>;

    /// A message has been pushed whole. If the link still needs its loans, it returns `true`, and gives `send`
    /// to [`release`](crate::Engine::release) when it no longer does.
    fn hold(&mut self, _link: LinkId, _send: Held) -> bool {
        false
    }

    /// A lane's stream has ended early or starts again, so the next push there is no part of the last.
    fn cut(&mut self, _link: LinkId, _lane: Lane) {}

    /// All that the link has taken must reach the peer, even if the endpoint closes now.
    fn owe(&mut self, link: LinkId, debt: Debt);

    /// The longest message that is worth sending before it is asked for, if that is more than
    /// [`BUFFERED_MAX`](crate::limits::BUFFERED_MAX).
    fn eager_max(&self, link: LinkId) -> usize;

    /// Whether a stream of messages this long is quicker announced, since the link would then not copy them.
    fn moves_ahead(&mut self, _link: LinkId, _len: usize) -> bool {
        false
    }

    /// The adapter that reads and writes can be offloaded to.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// Says goodbye on a link that the engine has forgotten.
    fn hang_up(&mut self, link: LinkId);
}

/// Why a record is owed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Debt {
    /// It has been reported as sent, so no operation would fail if it were lost.
    Message,
    /// An operation is waiting for it, or for the answer to it.
    Answer,
}

/// A chunk's memory could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreadable {
    /// How many bytes the peer gets in its place, which is fewer than were pushed.
    pub filler: usize,
}
