//! An endpoint's carrier, and the buffers that its links share.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ripstop_engine::Rdma;
use ripstop_os::process::with_stack;
use rustc_hash::FxHashMap;

use super::buffer::SLAB_BUFFERS;
use super::window::{PROBE_ROOM, WINDOW_MAX, WINDOW_MIN, Window};
use super::{Buffer, Carrier, Registration, Token, Work};
use crate::{bridge, verbs};

/// The receive buffers that busy links may have among them, beyond what every link has: 8 MiB.
const SHARED_MAX: u64 = 1024;
/// From a path's making until the next may try a peer that its probe did not reach. An adapter gives up in about 7 s.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// What a carrier has to report about one link.
pub struct Arrival {
    /// Which link. It may have closed.
    pub token: Token,
    /// A packet and its length, or why the carrier has failed.
    pub(crate) packet: Result<(Buffer, usize), Box<str>>,
}

impl Arrival {
    #[cold]
    pub(crate) fn failure(token: Token, reason: impl ToString) -> Self {
        Arrival { token, packet: Err(reason.to_string().into()) }
    }

    /// Whether it is a packet, and not a failure.
    pub fn is_packet(&self) -> bool {
        self.packet.is_ok()
    }
}

/// See the module.
pub struct PacketDevice {
    /// Its place among its endpoint's devices. Only the first has reads and writes offloaded to it.
    pub(super) index: usize,
    /// Buffers to send from. Those that a carrier still holds collect at the front.
    spare: VecDeque<Buffer>,
    pub(super) carrier: Box<dyn Carrier>,
    pub(super) work: Arc<Work>,
    /// The receive buffers that there are, how many of them links have been promised, and how many of those
    /// are beyond the least.
    posted: u64,
    promised: u64,
    shared: u64,
    /// No more memory could be registered, so windows stay as they are.
    exhausted: bool,
    /// The peers that probes have not reached, and when each of those paths was made.
    unreached: FxHashMap<SocketAddr, Instant>,
}

impl PacketDevice {
    /// On an RDMA adapter. `index` is its place among its endpoint's devices.
    pub fn verbs(
        index: usize,
        hca: impl verbs::Hca,
        sizes: verbs::Sizes,
        work: Arc<Work>,
    ) -> io::Result<Self> {
        PacketDevice::new(index, Box::new(verbs::Adapter::new(hca, sizes, work.clone())?), work)
    }

    /// On a provider of another libfabric.
    pub fn bridge(library: &Path, provider: &str, address: IpAddr, work: Arc<Work>) -> io::Result<Self> {
        PacketDevice::new(0, Box::new(bridge::Vendor::open(library, provider, address, work.clone())?), work)
    }

    fn new(index: usize, carrier: Box<dyn Carrier>, work: Arc<Work>) -> io::Result<Self> {
        let (spare, posted, promised, shared, exhausted, unreached) = Default::default();
        let mut device =
            PacketDevice { index, spare, carrier, work, posted, promised, shared, exhausted, unreached };
        device.add_spares()?;
        Ok(device)
    }

    pub(super) fn note_unreached(&mut self, peer: SocketAddr, tried: Instant) {
        self.unreached.retain(|_, earlier| tried < *earlier + RETRY_AFTER);
        self.unreached.insert(peer, tried);
    }

    /// Whether a new path to this peer had better be plain TCP, which is quicker than relaying packets.
    pub fn avoids(&self, peer: SocketAddr, now: Instant) -> bool {
        self.unreached.get(&peer).is_some_and(|&tried| now < tried + RETRY_AFTER)
    }

    fn add_spares(&mut self) -> io::Result<()> {
        self.spare.extend(Buffer::slab(|memory| self.carrier.register(memory))?);
        Ok(())
    }

    /// A buffer to send from. If no more can be registered it is a plain one, which can only be relayed.
    #[inline(always)]
    pub(super) fn take_buffer(&mut self) -> Option<Buffer> {
        self.spare.pop_back_if(|buffer| buffer.is_only_ours()).or_else(|| with_stack(|| self.find_buffer()))
    }

    fn find_buffer(&mut self) -> Option<Buffer> {
        for _ in 0..self.spare.len().min(SLAB_BUFFERS) {
            match self.spare.pop_back_if(|buffer| buffer.is_only_ours()) {
                None => self.spare.rotate_right(1),
                free => return free,
            }
        }
        if self.exhausted || self.add_spares().inspect_err(|error| self.note_exhausted(error)).is_err() {
            self.spare.extend(Buffer::slab(|_| Ok(Registration::none())).ok()?);
        }
        self.spare.pop_back()
    }

    #[inline]
    pub(super) fn recycle(&mut self, buffer: Buffer) {
        self.spare.push_back(buffer);
    }

    fn note_exhausted(&mut self, error: &io::Error) {
        if !std::mem::replace(&mut self.exhausted, true) {
            log::error!("{} goes on with the buffers that it has: {error}", self.carrier.name());
        }
    }

    fn promise(&mut self, count: u64) -> io::Result<()> {
        while self.posted < self.promised + count {
            let buffers = Buffer::slab(|memory| self.carrier.register(memory))?;
            self.carrier.add_receives(buffers)?;
            self.posted += SLAB_BUFFERS as u64;
        }
        self.promised += count;
        Ok(())
    }

    pub(super) fn open_window(&mut self) -> io::Result<Window> {
        self.promise(WINDOW_MIN + PROBE_ROOM).map(|()| Window::new())
    }

    pub(super) fn close_window(&mut self, window: &Window) {
        self.promised -= window.size + PROBE_ROOM;
        self.shared -= window.size - WINDOW_MIN;
    }

    /// Before a link gives room back: a window in use grows, or shrinks if little is left for the others.
    #[inline(always)]
    pub(super) fn review(&mut self, token: Token, window: &mut Window) {
        if window.size < WINDOW_MAX || self.shared > SHARED_MAX - SHARED_MAX / 8 {
            self.resize(token, window);
        }
    }

    #[inline(never)]
    fn resize(&mut self, token: Token, window: &mut Window) {
        let left = SHARED_MAX - self.shared;
        if left < SHARED_MAX / 8 && self.carrier.shares_receives() {
            let less = ((window.size - WINDOW_MIN) / 2).min(window.untold().saturating_sub(window.size / 4));
            (window.size, self.promised, self.shared) =
                (window.size - less, self.promised - less, self.shared - less);
            return;
        }
        let more = window.untold().min(WINDOW_MAX - window.size).min(left / 8);
        if more > 0
            && !self.exhausted
            && self.promise(more).inspect_err(|error| self.note_exhausted(error)).is_ok()
        {
            window.size += more;
            self.shared += more;
            self.carrier.widen(token, more);
        }
    }

    /// Appends what has happened, and returns whether [`PacketDevice::rdma`] has events too. Each arrival must be given
    /// to [`PacketPath::take`](super::PacketPath::take) or [`PacketDevice::discard`].
    #[inline]
    pub fn poll(&mut self, arrivals: &mut Vec<Arrival>) -> bool {
        self.carrier.poll(arrivals)
    }

    /// For [`Engine::poll_offloads`](ripstop_engine::Engine::poll_offloads) and its like.
    pub fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.carrier.rdma()
    }

    /// Drops an arrival whose link has gone.
    #[inline]
    pub fn discard(&mut self, arrival: Arrival) {
        if let Ok((buffer, _)) = arrival.packet {
            self.carrier.repost(arrival.token, buffer);
        }
    }

    /// Those that become readable after [`PacketDevice::arm`]. With none, it must be polled.
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.carrier.descriptors()
    }

    /// Prepares to sleep. Returns `false` if there is news already.
    pub fn arm(&mut self) -> bool {
        self.carrier.arm()
    }

    /// One of its descriptors is readable.
    pub fn on_ready(&mut self) {
        self.carrier.on_ready();
    }
}
