//! An endpoint's posts, and what must follow each.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use ripstop_engine::limits::BUFFERED_MAX;
use ripstop_engine::{
    AtomicRequest, Cause, Engine, Label, Limit, Options, Peek, PeerId, PostError, Remote, Reporter, Segment,
    Selector,
};
use ripstop_memory::{Gather, Scatter, Span, SpanMut};

use crate::Endpoint;
use crate::network::{Express, Network};

impl<R: Reporter> Endpoint<R> {
    /// See [`Engine::send`].
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: PeerId,
        label: Label,
        body: &Gather,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(
            peer,
            body.len(),
            options,
            #[inline(always)]
            |engine, sink| engine.send(sink, peer, label, body, options),
        )
    }

    /// See [`Engine::try_send`]. The `try_` posts do only the commonest case, which keeps them short. If `SHORT`,
    /// that is only a payload of up to [`SHORT_PAYLOAD_MAX`](crate::SHORT_PAYLOAD_MAX) on shared memory.
    #[inline(always)]
    pub fn try_send<const SHORT: bool>(
        &mut self,
        peer: PeerId,
        label: Label,
        payload: Span<'_>,
        options: Options,
    ) -> bool {
        self.network.anticipate();
        self.sleepers.is_empty()
            && self.engine.try_send(
                &mut Express::<SHORT> { network: &mut self.network, more: options.more },
                peer,
                label,
                payload,
                options,
            )
    }

    /// See [`Engine::try_write`].
    #[inline(always)]
    pub fn try_write(
        &mut self,
        peer: PeerId,
        remote: Remote,
        payload: Span<'_>,
        data: Option<u64>,
        options: Options,
    ) -> bool {
        self.network.anticipate();
        self.sleepers.is_empty()
            && self.engine.try_write(
                &mut Express::<false> { network: &mut self.network, more: options.more },
                peer,
                remote,
                payload,
                data,
                options,
            )
    }

    /// See [`Engine::try_receive`].
    #[inline(always)]
    pub fn try_receive(&mut self, selector: Selector, buffer: SpanMut<'static>, options: Options) -> bool {
        self.sleepers.is_empty()
            && self.engine.backlog().is_empty()
            && self.engine.try_receive(selector, buffer, options)
    }

    /// See [`Engine::write`].
    #[inline(always)]
    pub fn write(
        &mut self,
        peer: PeerId,
        remote: Remote,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(
            peer,
            body.len(),
            options,
            #[inline(always)]
            |engine, sink| engine.write(sink, peer, remote, body, data, options),
        )
    }

    /// See [`Engine::read`].
    #[inline(always)]
    pub fn read(
        &mut self,
        peer: PeerId,
        remote: Remote,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(
            peer,
            result.len(),
            options,
            #[inline(always)]
            |engine, sink| engine.read(sink, peer, remote, result, options),
        )
    }

    /// See [`Engine::atomic`].
    #[inline(always)]
    pub fn atomic(
        &mut self,
        peer: PeerId,
        remote: Remote,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(
            peer,
            0,
            options,
            #[inline(always)]
            |engine, sink| engine.atomic(sink, peer, remote, request, options),
        )
    }

    /// See [`Engine::write_segments`].
    #[inline(never)]
    pub fn write_segments(
        &mut self,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        body: &Gather,
        data: Option<u64>,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(peer, body.len(), options, |engine, sink| {
            engine.write_segments(sink, peer, segments, body, data, options)
        })
    }

    /// See [`Engine::read_segments`].
    #[inline(never)]
    pub fn read_segments(
        &mut self,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        result: &Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(peer, result.len(), options, |engine, sink| {
            engine.read_segments(sink, peer, segments, result, options)
        })
    }

    /// See [`Engine::atomic_segments`].
    #[inline(never)]
    pub fn atomic_segments(
        &mut self,
        peer: PeerId,
        segments: impl ExactSizeIterator<Item = Segment>,
        request: &AtomicRequest,
        options: Options,
    ) -> Result<(), PostError> {
        self.post(peer, 0, options, |engine, sink| {
            engine.atomic_segments(sink, peer, segments, request, options)
        })
    }

    /// See [`Engine::receive`].
    #[inline(always)]
    pub fn receive(
        &mut self,
        selector: Selector,
        buffer: Scatter,
        options: Options,
    ) -> Result<(), PostError> {
        let posted = self.engine.receive(selector, buffer, options);
        self.after_receive(posted)
    }

    /// See [`Engine::receive_many`].
    pub fn receive_many(
        &mut self,
        source: Option<PeerId>,
        buffer: SpanMut<'static>,
        min_free: usize,
        options: Options,
    ) -> Result<(), PostError> {
        let posted = self.engine.receive_many(source, buffer, min_free, options);
        self.after_receive(posted)
    }

    /// See [`Engine::peek`]. It makes progress only after a miss, for a caller that does nothing but peek.
    /// Doing so first would show messages sooner than libfabric does, which trips MPICH over a race of its own.
    pub fn peek(&mut self, selector: Selector, action: Peek, options: Options) -> Result<(), PostError> {
        let missed = !self.engine.has_waiting(selector);
        let posted = self.engine.peek(selector, action, options);
        if missed {
            self.progress(None);
        }
        self.after_receive(posted)
    }

    /// See [`Engine::receive_claimed`].
    pub fn receive_claimed(&mut self, buffer: Scatter, options: Options) -> Result<(), PostError> {
        let posted = self.engine.receive_claimed(buffer, options);
        self.after_receive(posted)
    }

    /// See [`Engine::discard_claimed`].
    pub fn discard_claimed(&mut self, options: Options) -> Result<(), PostError> {
        let posted = self.engine.discard_claimed(options);
        self.after_receive(posted)
    }

    /// See [`Engine::cancel`].
    pub fn cancel(&mut self, context: u64) -> bool {
        let found = self.end_early(|engine| engine.cancel(context));
        self.draw();
        self.after_receive(found)
    }

    /// See [`Engine::disown`].
    pub fn disown(&mut self, address: SocketAddr) {
        if let Some(peer) = self.engine.peers().find(address) {
            self.end_early(|engine| engine.disown(peer));
            self.draw();
            self.after_receive(());
        }
    }

    /// See [`Engine::allow_injects`].
    pub fn allow_injects(&mut self, len: usize) {
        self.engine.allow_injects(len);
    }

    /// See [`Engine::inject_max`].
    pub fn inject_max(&self) -> usize {
        self.engine.inject_max()
    }

    /// See [`Engine::order_after_reads`].
    pub fn order_after_reads(&mut self) {
        self.engine.order_after_reads();
    }

    /// See [`Engine::let_rma_pass_sends`].
    pub fn let_rma_pass_sends(&mut self) {
        self.engine.let_rma_pass_sends();
    }

    /// See [`Engine::reach`].
    pub fn reach(&mut self, limit: Limit) -> PostError {
        self.engine.reach(limit)
    }

    /// Before closing: cancels every receive, and any that is posted later.
    pub fn cancel_receives(&mut self) {
        self.end_early(|engine| engine.fail_receives(Cause::Cancelled));
    }

    /// See [`Engine::has_waiting`]. It makes progress first.
    pub fn has_waiting(&mut self, selector: Selector) -> bool {
        self.progress(None);
        self.engine.has_waiting(selector)
    }

    /// See [`Engine::has_claim`].
    pub fn has_claim(&self, context: u64) -> bool {
        self.engine.has_claim(context)
    }

    /// Has `end` give memory back, which local peers and adapters may be using.
    pub(crate) fn end_early<T>(&mut self, end: impl FnOnce(&mut Engine<R>) -> T) -> T {
        self.network.paths.recall_offers();
        let outcome = end(&mut self.engine);
        self.network.review_streams(&mut self.engine);
        outcome
    }

    /// Makes a post that may write to a link, and moves about `len` bytes.
    #[inline(always)]
    fn post(
        &mut self,
        peer: PeerId,
        len: usize,
        options: Options,
        post: impl FnOnce(&mut Engine<R>, &mut Network) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        self.network.anticipate();
        // Otherwise the post would go to a peer that has closed, and not to its successor.
        if self.engine.peers().route(peer).is_some_and(|link| self.network.has_ended(link)) {
            std::hint::cold_path();
            self.progress_fully();
        }
        self.post_on_route(len, options, post)
    }

    /// The same, on the peer's link as it stands, although that may have ended.
    #[inline(always)]
    pub(crate) fn post_on_route(
        &mut self,
        len: usize,
        options: Options,
        post: impl FnOnce(&mut Engine<R>, &mut Network) -> Result<(), PostError>,
    ) -> Result<(), PostError> {
        let queued = self.engine.unsent_injects();
        let posted = post(&mut self.engine, &mut self.network);
        self.network.posted(options.more);
        if self.engine.has_open_transmits() {
            self.network.left_work();
            if len > BUFFERED_MAX {
                self.network.posted_long_transfer();
            }
        }
        self.wake_sleepers(None);
        // A caller that only retries, or only injects, must still get there.
        if posted == Err(PostError::Full) || self.engine.unsent_injects() > queued {
            self.make_room(queued == 0);
        }
        posted
    }

    /// A peer that is polling makes room within microseconds. Waiting that long for the `first` inject of a queue
    /// keeps a stream from ever building one, which `_exit` would lose.
    #[cold]
    fn make_room(&mut self, first: bool) {
        const PATIENCE: Duration = Duration::from_micros(50);
        let start = Instant::now();
        self.progress(None);
        while first && self.engine.unsent_injects() > 0 && start.elapsed() < PATIENCE {
            self.progress(None);
        }
    }

    /// A match may have made an acknowledgement, which must not wait for another call.
    #[inline(always)]
    pub(crate) fn after_receive<T>(&mut self, outcome: T) -> T {
        if !self.engine.backlog().is_empty() {
            std::hint::cold_path();

            self.transmit();
        }
        self.wake_sleepers(None);
        outcome
    }
}
