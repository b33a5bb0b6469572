//! Flushing, reading and monitoring TCP links.

use std::time::{Duration, Instant};

use ripstop_engine::{Engine, Header, Lane, LinkId, Reporter, Unreadable};
use ripstop_memory::Span;
use ripstop_os::poller::Interest;
use ripstop_os::process::with_stack;
use ripstop_transport::Closed;
use ripstop_transport::tcp::{self, Health, Staging};

use super::hot_path::HotPath;
use super::sockets::Token;
use super::{Delivery, Link, Network, Path};
use crate::summary::Summary;

/// How often a link with data in flight is checked for a silent host.
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

/// For this many polls after TCP traffic, more is expected.
const WARMTH: u32 = 4096;

#[derive(Default)]
pub(super) struct Remotes {
    /// How many are established.
    pub count: usize,
    /// Those written to since the last poll.
    unflushed: Vec<LinkId>,
    /// The one that the current post wrote to.
    written: Option<LinkId>,
    /// Those that may have data in flight.
    monitored: Vec<LinkId>,
    /// Counts down the polls since any was used.
    pub warmth: u32,
    pub hot: HotPath,
    staging: Staging,
}

impl Remotes {
    #[inline]
    pub(super) fn wrote(&mut self, link: &mut Link) {
        self.written = Some(link.id);
        if !std::mem::replace(&mut link.unflushed, true) {
            self.unflushed.push(link.id);
        }
    }
}

impl Network {
    #[inline(never)]
    pub(super) fn write_remote(&mut self, id: LinkId, header: Header, payload: Span<'_>) -> bool {
        let link = self.links.live(id);
        let Path::Tcp(path) = &mut link.path else { return false };
        let sent = match (&mut link.packet_path, &link.dial, &mut self.packets.device) {
            (Some(packet_path), None, Some(device)) => {
                with_stack(|| packet_path.send(device, &header, payload))
            }
            _ => path.send(&header, payload),
        };
        // A dial has already accepted the frame, so leaving it out would make a gap.
        if !sent && link.dial.is_some() {
            path.abort();
        }
        // Until its welcome a link may yet stay on TCP.
        let carried = link.packet_path.is_some() && (link.dial.is_none() || !self.settings.transports.tcp);
        let tally = if carried { &self.summary.carried } else { &self.summary.tcp };
        tally.sent.add(if sent { payload.len() } else { 0 });
        self.remotes.wrote(link);
        sent
    }

    pub(super) fn push_remote(
        &mut self,
        id: LinkId,
        lane: Lane,
        bytes: Span<'_>,
    ) -> Result<usize, Unreadable> {
        let link = self.links.live(id);
        self.remotes.wrote(link);
        match (&mut link.packet_path, &mut self.packets.device, &mut link.path) {
            (Some(packet_path), Some(device), _) => {
                let taken = with_stack(|| packet_path.push(device, lane as u8, bytes));
                self.summary.carried.sent.add(taken);
                if taken == 0 {
                    self.note_loan(id);
                }
                Ok(taken)
            }
            (.., Path::Tcp(path)) => {
                let taken = path.push(lane as u8, bytes).ok_or(Unreadable)?;
                self.summary.tcp.sent.add(taken);
                Ok(taken)
            }
            _ => Ok(0),
        }
    }

    /// After a post, which may be one of a burst.
    #[inline(always)]
    pub(crate) fn posted(&mut self, more_follow: bool) {
        if let Some(id) = self.remotes.written {
            std::hint::cold_path();

            self.posted_on(id, more_follow);
        }
    }

    fn posted_on(&mut self, id: LinkId, more_follow: bool) {
        self.remotes.written = None;
        match self.links.get(id) {
            // No thread would post what a carrier was left holding.
            Some(Link { packet_path: Some(_), dial: None, .. }) => self.flush_links(),
            Some(Link { path: Path::Tcp(path), .. }) => path.posted(more_follow),
            _ => {}
        }
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.remotes.unflushed.is_empty() {
            std::hint::cold_path();

            self.flush_links();
        }
    }

    /// The link that has been written to, if it is the only one, and plain TCP.
    pub(super) fn only_unflushed(&mut self) -> Option<&mut tcp::Path> {
        let [id] = self.remotes.unflushed[..] else { return None };
        let Link { path: Path::Tcp(path), packet_path: None, dial: None, .. } = self.links.get(id)? else {
            return None;
        };
        Some(path)
    }

    fn flush_links(&mut self) {
        self.remotes.written = None;
        if !self.only_unflushed().is_some_and(tcp::Path::awaits_reply) {
            with_stack(|| self.flush_every_link());
        }
    }

    pub(super) fn flush_every_link(&mut self) {
        while let Some(id) = self.remotes.unflushed.pop() {
            let Some(link) = self.links.get(id) else { continue };
            link.unflushed = false;
            if self.flush_packet_path(id) == Some(false) {
                continue;
            }
            let link = self.links.live(id);
            let Path::Tcp(path) = &mut link.path else { continue };
            // A stalled peer is no reason to keep looking at sockets.
            if !link.stalled {
                self.remotes.warmth = WARMTH;
            }
            let full = !path.flush();
            if !std::mem::replace(&mut link.monitored, true) {
                self.remotes.monitored.push(id);
                self.wake_at(Instant::now() + HEALTH_INTERVAL);
            }
            if full {
                self.set_stalled(id, true);
            }
        }
    }

    /// A full socket is left alone until the kernel says that it has room.
    pub(super) fn set_stalled(&mut self, id: LinkId, stalled: bool) {
        let link = self.links.live(id);
        if std::mem::replace(&mut link.stalled, stalled) == stalled {
            return;
        }
        if self.remotes.hot.unwatched() == Some(id) {
            self.watch_hot_path();
        } else if let Some(socket) = link.path.socket() {
            let interest = if stalled { Interest::ReadWrite } else { Interest::Read };
            // Changing what a watched descriptor is watched for allocates nothing, so it cannot fail.
            let _ = self.poller.watch(socket, Token::Link(id.index()).into(), interest);
        }
    }

    /// The socket has an event, which may be that it has room.
    pub(super) fn resume(&mut self, id: LinkId) {
        if let Link { path: Path::Tcp(path), stalled: true, .. } = self.links.live(id) {
            let full = !path.resume();
            self.remotes.warmth = WARMTH;
            self.set_stalled(id, full);
        }
    }

    /// Returns whether anything happened.
    pub(super) fn read_remote<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) -> bool {
        let Some(link @ Link { dial: None, .. }) = self.links.get(id) else { return false };
        let Path::Tcp(path) = &mut link.path else { return false };
        let (staging, Summary { tcp, carried, .. }) = (&mut self.remotes.staging, &*self.summary);
        let outcome = match (&mut link.packet_path, &mut self.packets.device) {
            (Some(packet_path), Some(device)) => {
                let mut delivery = Delivery { engine, link: id, received: &carried.received };
                let outcome = path.poll(staging, &mut packet_path.unwrap(device, &mut delivery));
                self.remotes.wrote(link);
                link.control_ended = outcome.err();
                // What the carrier has of this link may be older than the end of its control socket.
                if matches!(outcome, Err(Closed::Goodbye | Closed::Lost)) {
                    self.poll_carrier(engine);
                }
                outcome
            }
            _ => path.poll(staging, &mut Delivery { engine, link: id, received: &tcp.received }),
        };
        match outcome {
            _ if self.links.get(id).is_none() => {}
            Ok(false) => return false,
            Ok(true) => {
                self.note_delivery(id);
                self.remotes.warmth = WARMTH;
            }
            Err(closed) => {
                self.log_write_error(id);
                self.end(engine, id, closed);
            }
        }
        true
    }

    /// Names the cause of a link's end if it lies with this host rather than with the peer.
    #[cold]
    fn log_write_error(&mut self, id: LinkId) {
        use std::io::ErrorKind::{BrokenPipe, ConnectionReset, HostUnreachable, TimedOut};
        if let Link { path: Path::Tcp(path), peer, .. } = self.links.live(id)
            && let Some(error) = path.write_error()
            && !matches!(error.kind(), BrokenPipe | ConnectionReset | HostUnreachable | TimedOut)
        {
            log::error!("{} cannot write to {peer}: {error}", self.me.address);
        }
    }

    /// Takes what has arrived on a link that is about to end. A peer that goes on writing cannot keep us here.
    pub(super) fn drain_remote<R: Reporter>(&mut self, engine: &mut Engine<R>, id: LinkId) {
        const READS_MAX: usize = 16_384;
        for _ in 0..READS_MAX {
            if !self.read_remote(engine, id) {
                return;
            }
        }
    }

    /// Ends the links whose hosts have gone silent.
    pub(super) fn check_health<R: Reporter>(&mut self, engine: &mut Engine<R>, now: Instant) {
        for id in std::mem::take(&mut self.remotes.monitored) {
            let Some(link) = self.links.get(id) else { continue };
            let health = match &mut link.path {
                // A dial that has not connected has a deadline of its own.
                Path::Tcp(path) if !path.has_connected() => Health::Busy,
                Path::Tcp(path) => path.check_health(),
                _ => Health::Idle,
            };
            match health {
                Health::Idle => link.monitored = false,
                Health::Busy => self.remotes.monitored.push(id),
                Health::Silent => {
                    self.drain_remote(engine, id);
                    if self.links.get(id).is_some() {
                        self.end(engine, id, Closed::Lost);
                    }
                }
            }
        }
        if !self.remotes.monitored.is_empty() {
            self.wake_at(now + HEALTH_INTERVAL);
        }
    }
}
