//! Writing, flushing and reading the paths that start as TCP sockets.

use std::io::{self, ErrorKind};

use ripstop_engine::{Header, Position, Unreadable};
use ripstop_link::{Closed, PathId, Receiver};
use ripstop_memory::Span;
use ripstop_os::poller::{Interest, Poller};
use ripstop_os::process::with_stack;
use ripstop_transport::packet::{Arrival, PacketPath};
use ripstop_transport::tcp::{self, Staging};

use super::delivery::Counted;
use super::hot_path::HotPath;
use super::paths::Paths;
use super::sockets::Token;

/// For this many polls after TCP traffic, more is expected.
const WARMTH: u32 = 4096;

pub(super) struct Remote {
    pub tcp: tcp::Path,
    /// Its channel on the carrier, which takes its records once it has started. `tcp` is then its control socket.
    pub packet: Option<Box<PacketPath>>,
    /// What a poll of the carrier has found for it.
    pub arrivals: Vec<Arrival>,
    pub dialled: bool,
    pub started: bool,
    /// It is among [`Remotes::unflushed`].
    unflushed: bool,
    /// It has turned a record down since it was last flushed.
    pub wants_room: bool,
    /// The poller watches for room in its socket.
    pub stalled: bool,
    /// The poller does not watch for its bytes.
    pub paused: bool,
}

impl Remote {
    pub(super) fn new(tcp: tcp::Path, packet: Option<Box<PacketPath>>, dialled: bool) -> Self {
        let (arrivals, started, unflushed, wants_room, stalled, paused) = Default::default();
        Remote { tcp, packet, arrivals, dialled, started, unflushed, wants_room, stalled, paused }
    }

    /// Has the poller watch for what it waits for.
    pub(super) fn watch(&mut self, poller: &Poller, id: PathId) -> io::Result<()> {
        self.tcp.set_unwatched(false)?;
        let interest = match (self.paused, self.stalled) {
            (false, false) => Interest::Read,
            (false, true) => Interest::ReadWrite,
            (true, true) => Interest::Write,
            (true, false) => {
                poller.forget(&self.tcp);
                return Ok(());
            }
        };
        poller.watch(&self.tcp, Token::Path(id.index()).into(), interest)
    }
}

#[derive(Default)]
pub(super) struct Remotes {
    /// How many have started.
    pub count: usize,
    /// Those written to since the last poll.
    unflushed: Vec<PathId>,
    /// The one that the current post wrote to, and whether it wrote to others too.
    written: Option<PathId>,
    several_written: bool,
    /// Counts down the polls since any was used.
    pub warmth: u32,
    pub hot: HotPath,
    pub staging: Staging,
}

impl Remotes {
    #[inline]
    pub(super) fn wrote(&mut self, id: PathId, remote: &mut Remote) {
        self.several_written |= self.written.replace(id).is_some_and(|other| other != id);
        if !std::mem::replace(&mut remote.unflushed, true) {
            self.unflushed.push(id);
        }
    }

    pub(super) fn keep_warm(&mut self) {
        self.warmth = WARMTH;
    }
}

impl Paths {
    /// Gives `None` if it is a local path.
    #[inline(always)]
    pub(super) fn send_remote(&mut self, id: PathId, header: &Header, payload: Span<'_>) -> Option<bool> {
        let remote = self.table.remote(id)?;
        let sent = match &mut remote.packet {
            Some(packet) if remote.started => {
                packet.send(&mut self.packets.devices[packet.device()], header, payload)
            }
            _ => {
                let sent = remote.tcp.send(header, payload);
                remote.wants_room |= !sent;
                sent
            }
        };
        // Until its welcome a path may yet stay on TCP.
        let carried = remote.packet.is_some() && (remote.started || !self.settings.transports.tcp);
        let tally = if carried { &self.summary.carried } else { &self.summary.tcp };
        tally.sent.add(if sent { payload.len() } else { 0 });
        self.remotes.wrote(id, remote);
        Some(sent)
    }

    pub(super) fn push_remote(
        &mut self,
        id: PathId,
        lane: u8,
        bytes: Span<'_>,
        position: Option<Position>,
    ) -> Result<usize, Unreadable> {
        let Some(remote) = self.table.remote(id) else { return Ok(0) };
        self.remotes.wrote(id, remote);
        let Some(packet) = &mut remote.packet else {
            let taken = remote.tcp.push(lane, bytes)?;
            remote.wants_room |= taken == 0;
            self.summary.tcp.sent.add(taken);
            return Ok(taken);
        };
        let taken = packet.push(&mut self.packets.devices[packet.device()], lane, bytes, position);
        self.summary.carried.sent.add(taken);
        if taken == 0 && position.is_some() {
            self.watch_ahead(id);
        }
        Ok(taken)
    }

    pub(super) fn flush_later(&mut self, id: PathId) {
        self.table.remote(id).into_iter().for_each(|remote| self.remotes.wrote(id, remote));
    }

    #[inline(always)]
    pub(super) fn posted(&mut self, more_follow: bool) {
        if let Some(id) = self.remotes.written {
            std::hint::cold_path();

            self.posted_on(id, false, more_follow);
        }
    }

    /// `owed` marks the frame before it is written, for a post that tells its link only afterwards.
    pub(super) fn posted_on(&mut self, id: PathId, owed: bool, more_follow: bool) {
        self.remotes.written = None;
        match self.table.remote(id) {
            // No thread would post what a carrier was left holding.
            Some(Remote { packet: Some(packet), started: true, unflushed, .. }) => {
                if owed {
                    packet.owe();
                }
                let device = &mut self.packets.devices[packet.device()];
                if self.remotes.unflushed[..] == [id] && with_stack(|| packet.try_flush(device)) {
                    (*unflushed, self.remotes.several_written) = (false, false);
                    return self.remotes.unflushed.clear();
                }
            }
            Some(remote) => {
                if owed {
                    remote.tcp.owe();
                }
                if !self.remotes.several_written {
                    return remote.tcp.posted(more_follow);
                }
            }
            None if !self.remotes.several_written => return,
            None => {}
        }
        self.flush_paths();
    }

    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if !self.remotes.unflushed.is_empty() {
            std::hint::cold_path();

            self.flush_paths();
        }
    }

    /// The path that has been written to, if it is the only one, and plain TCP.
    pub(super) fn only_unflushed(&mut self) -> Option<&mut tcp::Path> {
        let [id] = self.remotes.unflushed[..] else { return None };
        let Remote { tcp, packet: None, started: true, .. } = self.table.remote(id)? else { return None };
        Some(tcp)
    }

    #[inline(never)]
    fn flush_paths(&mut self) {
        (self.remotes.written, self.remotes.several_written) = (None, false);
        if !self.only_unflushed().is_some_and(tcp::Path::awaits_reply) {
            with_stack(|| self.flush_every_path());
        }
    }

    pub(super) fn flush_every_path(&mut self) {
        while let Some(id) = self.remotes.unflushed.pop() {
            let relayed = self.flush_packet_path(id);
            let Some(remote) = self.table.remote(id) else { continue };
            remote.unflushed = false;
            if relayed == Some(false) {
                continue;
            }
            // A stalled peer is no reason to keep looking at sockets.
            if !remote.stalled {
                self.remotes.keep_warm();
            }
            if !remote.tcp.flush() | std::mem::take(&mut remote.wants_room) {
                self.set_stalled(id, true);
            }
        }
    }

    /// A full socket is left alone until the kernel says that it has room.
    fn set_stalled(&mut self, id: PathId, stalled: bool) {
        let Some(remote) = self.table.remote(id).filter(|remote| remote.stalled != stalled) else { return };
        remote.stalled = stalled;
        self.watch_again(id);
    }

    /// After what a path waits for has changed.
    pub(super) fn watch_again(&mut self, id: PathId) {
        if self.remotes.hot.unwatched() == Some(id) {
            self.watch_hot_path();
        } else {
            self.watch(id);
        }
    }

    /// The socket has an event, which may be that it has room.
    #[inline]
    pub(super) fn resume(&mut self, id: PathId) {
        if let Some(Remote { tcp, stalled: true, .. }) = self.table.remote(id) {
            let full = !tcp.resume();
            self.remotes.keep_warm();
            self.set_stalled(id, full);
        }
    }

    #[inline(always)]
    pub(super) fn read_remote(&mut self, id: PathId, receiver: &mut impl Receiver) -> Result<bool, Closed> {
        let outcome = match self.table.remote(id) {
            Some(Remote { tcp, packet: None, .. }) => tcp.poll(
                &mut self.remotes.staging,
                &mut Counted { receiver, bytes: &self.summary.tcp.received },
            ),
            _ => self.read_control_socket(id, receiver),
        };
        match outcome {
            Ok(false) => {}
            Ok(true) => {
                self.note_delivery(id);
                self.remotes.keep_warm();
            }
            Err(_) => self.log_write_error(id),
        }
        outcome
    }

    /// Names the cause of a path's end if it lies with this host rather than with the peer or the network.
    #[cold]
    fn log_write_error(&mut self, id: PathId) {
        use ErrorKind::{
            BrokenPipe, ConnectionAborted, ConnectionReset, HostUnreachable, NetworkUnreachable, TimedOut,
        };
        if let Some(error) = self.table.remote(id).and_then(|remote| remote.tcp.write_error())
            && !matches!(
                error.kind(),
                BrokenPipe
                    | ConnectionReset
                    | ConnectionAborted
                    | HostUnreachable
                    | NetworkUnreachable
                    | TimedOut
            )
        {
            log::error!("{} cannot write to a peer: {error}", self.me.address);
        }
    }
}
