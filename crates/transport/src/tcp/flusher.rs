//! The background thread that writes an outbox if its endpoint never calls again.
//!
//! It touches only sockets and outboxes, never an engine or a caller's memory.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ripstop_os::poller::Signal;
use ripstop_os::process::{self, Birth, Global, lock};
use rustix::event::{PollFd, PollFlags};

use super::wire::Wire;

/// How long deferred bytes wait.
const TICK_MIN: Duration = Duration::from_micros(100);
/// Each look takes the core from the program, so looks grow rarer while it flushes for itself.
pub(super) const TICK_MAX: Duration = Duration::from_millis(1);

static FLUSHER: Global<Option<(Birth, Arc<Flusher>)>> = Global::new(None);

pub(super) struct Flusher {
    arrivals: Mutex<Vec<Weak<Wire>>>,
    signal: Signal,
}

impl Flusher {
    /// The process's flusher, started now if there is none.
    #[cold]
    pub(super) fn get() -> io::Result<Arc<Flusher>> {
        process::with_stack(|| {
            let mut current = FLUSHER.lock();
            // A forked child has its parent's flusher, but not the thread.
            if let Some((_, flusher)) = current.as_ref().filter(|(birth, _)| !birth.is_inherited()) {
                return Ok(flusher.clone());
            }
            let flusher = Arc::new(Flusher { arrivals: Mutex::default(), signal: Signal::new()? });
            let own = flusher.clone();
            process::spawn("ripstop-flush", move || own.run())?;
            *current = Some((Birth::here(), flusher.clone()));
            Ok(flusher)
        })
    }

    pub(super) fn enlist(&self, wire: &Arc<Wire>) {
        lock(&self.arrivals).push(Arc::downgrade(wire));
        self.nudge();
    }

    /// Has the thread look at its list again, and so let go of a closed link's socket.
    pub(super) fn nudge(&self) {
        self.signal.raise();
    }

    fn run(&self) {
        let mut entries: Vec<Weak<Wire>> = Vec::new();
        let mut blocked: Vec<Arc<Wire>> = Vec::new();
        let mut tick = TICK_MIN;
        loop {
            if entries.len() == blocked.len() {
                self.sleep(&blocked);
                tick = TICK_MIN;
            }
            blocked.clear();
            std::thread::sleep(tick);
            self.signal.clear();
            entries.append(&mut lock(&self.arrivals));
            let mut needed = false;
            entries.retain(|wire| {
                let Some(wire) = wire.upgrade() else { return false };
                let mut outbox = wire.outbox();
                let busy = wire.deferred.swap(false, Relaxed);
                needed |= !busy && outbox.is_pending();
                let drained = outbox.flush(&wire.socket);
                let listed = busy || !drained;
                wire.listed.store(listed, Relaxed);
                drop(outbox);
                if !drained {
                    blocked.push(wire);
                }
                listed
            });
            tick = if needed { TICK_MIN } else { TICK_MAX.min(2 * tick) };
        }
    }

    /// Until there is a new wire, or room in a socket.
    fn sleep(&self, blocked: &[Arc<Wire>]) {
        let mut fds: Vec<_> = blocked.iter().map(|wire| PollFd::new(&wire.socket, PollFlags::OUT)).collect();
        fds.push(PollFd::new(&self.signal, PollFlags::IN));
        if rustix::event::poll(&mut fds, None).is_err() {
            std::thread::sleep(TICK_MAX);
        }
    }
}
