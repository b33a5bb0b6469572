//! Having the engine write, and keeping other processes and adapters out of the memory that it has given back.

use ripstop_engine::{Engine, LinkId, Reporter, Sink};
use ripstop_link::{Links, PathId};
use ripstop_os::process::with_stack;
use ripstop_transport::packet::{PacketDevice, PacketPath};

use super::Network;
use super::paths::Paths;

impl Paths {
    /// The engine waits for this packet path to move a stream.
    pub(super) fn watch_ahead(&mut self, id: PathId) {
        if !self.packets.ahead.contains(&id) {
            self.packets.ahead.push(id);
        }
    }

    /// After it has read what the peer has sent.
    pub(super) fn watch_if_ahead(&mut self, id: PathId) {
        if self.with_packet_path(id, |packet, device| packet.is_moving_ahead(device)) == Some(true) {
            self.watch_ahead(id);
        }
    }

    /// Before a link takes a path.
    pub(super) fn give_way(&mut self, link: LinkId) {
        self.each_ahead(|packet, device| packet.give_way(device, link));
    }

    fn each_ahead(&mut self, mut work: impl FnMut(&mut PacketPath, &mut PacketDevice)) {
        for index in 0..self.packets.ahead.len() {
            let id = self.packets.ahead[index];
            self.with_packet_path(id, &mut work);
            self.flush_later(id);
        }
    }
}

impl Network {
    /// Has the engine write. So an operation that has ended, for whatever reason, is out of every adapter's and
    /// every local peer's reach when the call returns.
    pub(crate) fn transmit<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        self.review_streams(engine);
        if self.paths.has_offers() {
            self.paths.each_offer(|path, _| path.mark_offer_stale());
        }
        let wrote = engine.transmit(self);
        if self.paths.has_offers() {
            self.paths.each_offer(ripstop_transport::shm::Path::review_offer);
        }
        if wrote && let Some(path) = self.paths.only_unflushed() {
            path.answered();
        }
        self.flush();
        let advanced = self.advance_streams(engine);
        if !engine.backlog().is_empty() || self.stock.has_work(&self.links) {
            self.left_work();
        }
        if engine.is_holding_back() {
            self.watch_for_stall();
        }
        wrote || advanced
    }

    /// After anything that may end an operation early or close a region. See [`PacketPath::review`].
    #[inline]
    pub(crate) fn review_streams<R: Reporter>(&mut self, engine: &mut Engine<R>) {
        if engine.needs_adapter() {
            with_stack(|| engine.review_offloads(self.rdma()));
        }
        if !self.paths.packets.ahead.is_empty() {
            self.with_streams(|packet, device, links| packet.review(device, engine, links));
        }
    }

    /// See [`PacketPath::advance`].
    #[inline]
    pub(super) fn advance_streams<R: Reporter>(&mut self, engine: &mut Engine<R>) -> bool {
        let mut advanced = false;
        if !self.paths.packets.ahead.is_empty() {
            self.with_streams(|packet, device, links| advanced |= packet.advance(device, engine, links));
            for id in std::mem::take(&mut self.paths.packets.ahead) {
                self.paths.watch_if_ahead(id);
            }
        }
        advanced
    }

    #[cold]
    fn with_streams(&mut self, mut work: impl FnMut(&mut PacketPath, &mut PacketDevice, &Links)) {
        with_stack(|| self.paths.each_ahead(|packet, device| work(packet, device, &self.links)));
        self.flush();
    }
}
