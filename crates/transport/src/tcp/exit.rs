//! Delivering what a link owes when the process exits. See [`AtExit`] for what this code may not do.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use ripstop_memory::Span;
use ripstop_os::process::{AtExit, exit_began, print_short_line};
use ripstop_os::sys;
use rustix::io::Errno;

use super::wire::{PADDING, Wire};
use crate::record::{HEADER_END, LINE, Prefix};

const PAUSE: Duration = Duration::from_micros(200);
/// A peer that takes nothing for this long may be exiting too, and waiting for us to read.
const STANDSTILL: Duration = Duration::from_millis(100);

/// What to do at a standstill while bytes from the peer are unread.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unread {
    /// Stop waiting, since the program's later exit handlers may want them.
    Keep,
    Discard,
}

impl Wire {
    /// Waits until `left` is 0, or has not fallen for the peer timeout. Returns whether it is 0.
    fn wait_at_exit(&self, unread: Unread, mut left: impl FnMut() -> u64) -> bool {
        let (mut least, mut since) = (left(), self.last_moved());
        while let left @ 1.. = left() {
            if left < least {
                (least, since) = (left, Instant::now());
            } else if since.elapsed() > self.patience {
                print_short_line(format_args!(
                    "ripstop[{}] error: exiting with {left} bytes that a peer has not taken in {:?}",
                    std::process::id(),
                    self.patience
                ));
                self.owed.store(0, Relaxed);
                return false;
            }
            let stuck = self.discarding.load(Relaxed) || since.elapsed() > STANDSTILL;
            if stuck && rustix::io::ioctl_fionread(&self.socket).is_ok_and(|bytes| bytes > 0) {
                if unread == Unread::Keep {
                    return false;
                }
                self.discarding.store(true, SeqCst);
                sys::discard_received(self.socket.as_fd());
            }
            std::thread::sleep(PAUSE);
        }
        true
    }

    /// Since the exit began. The kernel has gone on sending while other links were waited for.
    fn last_moved(&self) -> Instant {
        let info = sys::tcp_info(self.socket.as_fd()).ok().filter(|info| info.tcpi_retransmits == 0);
        let sent = info
            .and_then(|it| Instant::now().checked_sub(Duration::from_millis(it.tcpi_last_data_sent.into())));
        sent.map_or(exit_began(), |sent| sent.max(exit_began()))
    }

    /// An outbox that the signal interrupted may be half-written. The peer then finds the link lost.
    fn deliver_at_exit(&self, unread: Unread) {
        self.wait_at_exit(unread, || {
            let outbox = self.outbox.lock_at_exit().filter(|outbox| self.is_alive(outbox));
            outbox.map_or(0, |mut outbox| self.debt(&mut outbox))
        });
    }

    /// Writes an owed chunk that has no `lead`, without the outbox's memory.
    pub(super) fn write_at_exit(&self, prefix: Prefix, bytes: Span<'_>) {
        let Some(mut outbox) = self.outbox.lock_at_exit() else { return };
        let (mut head, end) = ([0; LINE], outbox.end() + prefix.size() as u64);
        head[..HEADER_END].copy_from_slice(&prefix.head(&[0; 4]));
        self.owed.store(end, Relaxed);
        let written = self.wait_at_exit(Unread::Discard, || {
            if outbox.flush(&self.socket) && outbox.error.is_none() {
                let left = (end - outbox.written) as usize;
                let mut skipped = prefix.size() - left;
                let parts = [head[..].into(), bytes, PADDING[..prefix.size() - LINE - bytes.len()].into()];
                let rest = parts.map(|part| {
                    let rest = part.skip(skipped);
                    skipped = skipped.saturating_sub(part.len());
                    rest
                });
                outbox.taken(&self.socket, sys::send_parts(self.socket.as_fd(), rest), left);
            }
            if outbox.error.is_some() { 0 } else { end - outbox.written }
        });
        if !written {
            outbox.fail(&self.socket, Errno::TIMEDOUT);
        }
    }
}

impl AtExit for Wire {
    fn at_exit(&self) {
        self.deliver_at_exit(Unread::Keep);
    }

    fn after_exit_handlers(&self) {
        self.deliver_at_exit(Unread::Discard);
    }
}
