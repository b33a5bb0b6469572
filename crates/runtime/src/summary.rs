//! `RIPSTOP_SUMMARY`: what went over each path.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ripstop_transport::Count;
use ripstop_transport::carried::Work;
use ripstop_transport::process::{AtExit, at_exit, lock};
use rustc_hash::FxHashSet;

use crate::Settings;

/// One endpoint's counts. The exit handler may read them while the endpoint is in use.
#[derive(Default)]
pub(crate) struct Summary {
    pub shm: Tally,
    pub tcp: Tally,
    /// Verbs or the bridge, of which an endpoint has only one.
    pub carried: Tally,
    pub work: Arc<Work>,
    bridged: bool,
    /// It is wanted, and has not been printed.
    due: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub sent: Count,
    pub received: Count,
    peers: Mutex<FxHashSet<SocketAddr>>,
}

impl Summary {
    pub(crate) fn new(settings: &Settings) -> Arc<Self> {
        let (wanted, bridged) = (settings.summary, settings.bridge().is_some());
        let summary = Arc::new(Summary { due: wanted.into(), bridged, ..Summary::default() });
        if wanted {
            at_exit(Arc::downgrade(&summary) as _);
        }
        summary
    }

    /// The set of peers only grows, so it is kept only if it will be printed.
    pub(crate) fn note_peer(&self, tally: &Tally, peer: SocketAddr) {
        if self.due.load(Relaxed) {
            lock(&tally.peers).insert(peer);
        }
    }

    pub(crate) fn print(&self) {
        if !self.due.swap(false, Relaxed) {
            return;
        }
        let Work { requests, registrations, copied, relayed } = &*self.work;
        let [requests, registrations, copied, relayed] =
            [requests, registrations, copied, relayed].map(Count::get);
        let work =
            format!(" requests={requests} registrations={registrations} copied={copied} relayed={relayed}");
        let carrier = if self.bridged { "bridge" } else { "verbs" };
        for (path, tally, more) in
            [("shm", &self.shm, ""), ("tcp", &self.tcp, ""), (carrier, &self.carried, &work)]
        {
            let (peers, sent, received) = (lock(&tally.peers).len(), tally.sent.get(), tally.received.get());
            if peers > 0 || sent > 0 {
                // One write, so that the lines of several ranks do not mix.
                let line = format!("ripstop: {path} peers={peers} sent={sent} received={received}{more}\n");
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
        }
    }
}

impl AtExit for Summary {
    fn at_exit(&self) {
        self.print();
    }
}
