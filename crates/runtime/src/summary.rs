//! `RIPSTOP_SUMMARY`: what went over each path.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ripstop_os::process::{AtExit, Birth, Global, at_exit, lock, print_short_line};
use ripstop_transport::Count;
use ripstop_transport::packet::Work;
use rustc_hash::FxHashSet;

use crate::Settings;

/// Is there once an endpoint has wanted a summary.
static PROCESS: Global<Option<Arc<Process>>> = Global::new(None);
static PRINTED: AtomicBool = AtomicBool::new(false);

/// Speaks for all of a process's endpoints, since an MPI may leave one of several unused.
struct Process {
    birth: Birth,
}

impl AtExit for Process {
    fn at_exit(&self) {}

    fn after_exit_handlers(&self) {
        if !PRINTED.load(Relaxed) {
            print_short_line(format_args!(
                "ripstop: nothing went through this process's endpoints; an MPI may have a path of its own within a host"
            ));
        }
    }
}

/// One endpoint's counts. The exit handler may read them while the endpoint is in use.
#[derive(Default)]
pub(crate) struct Summary {
    pub shm: Tally,
    pub tcp: Tally,
    /// TCP to peers that run stock libfabric.
    pub stock: Tally,
    /// Verbs or the bridge, of which an endpoint has only one.
    pub carried: Tally,
    pub work: Arc<Work>,
    pub direct: Arc<DirectBytes>,
    bridged: bool,
    /// It is wanted, and has not been printed.
    due: AtomicBool,
}

/// What an endpoint's threads have copied from and to the regions of local peers that it has mapped.
#[derive(Default)]
#[allow(missing_docs)]
pub struct DirectBytes {
    pub read: AtomicU64,
    pub written: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub sent: Count,
    pub received: Count,
    peers: Mutex<FxHashSet<SocketAddr>>,
    /// The size of `peers`, for the exit handler, which must not wait for the lock.
    peer_count: AtomicUsize,
}

impl Summary {
    pub(crate) fn new(settings: &Settings) -> Arc<Self> {
        let (wanted, bridged) = (settings.summary, settings.bridge().is_some());
        let summary = Arc::new(Summary { due: wanted.into(), bridged, ..Summary::default() });
        if wanted {
            at_exit(Arc::downgrade(&summary) as _);
            let mut process = PROCESS.lock();
            process.take_if(|it| it.birth.is_inherited());
            process.get_or_insert_with(|| {
                let process = Arc::new(Process { birth: Birth::here() });
                PRINTED.store(false, Relaxed);
                at_exit(Arc::downgrade(&process) as _);
                process
            });
        }
        summary
    }

    /// The set of peers only grows, so it is kept only if it will be printed.
    pub(crate) fn note_peer(&self, tally: &Tally, peer: SocketAddr) {
        if self.due.load(Relaxed) {
            tally.peer_count.fetch_add(lock(&tally.peers).insert(peer).into(), Relaxed);
        }
    }

    /// What has been sent and received on one of its paths.
    pub(crate) fn bytes(&self, tally: &Tally) -> [u64; 2] {
        let [written, read] = match tally {
            _ if std::ptr::eq(tally, &self.carried) => [self.work.written.get(), self.work.read.get()],
            _ if std::ptr::eq(tally, &self.shm) => {
                [&self.direct.written, &self.direct.read].map(|bytes| bytes.load(Relaxed))
            }
            _ => [0, 0],
        };
        [tally.sent.get() + written, tally.received.get() + read]
    }

    /// All that has been sent and received.
    pub(crate) fn total(&self) -> u64 {
        [&self.shm, &self.tcp, &self.stock, &self.carried]
            .into_iter()
            .flat_map(|tally| self.bytes(tally))
            .sum()
    }

    pub(crate) fn print(&self) {
        if !self.due.swap(false, Relaxed) {
            return;
        }
        let Work { requests, registrations, copied, relayed, read, written } = &*self.work;
        let [requests, registrations, copied, relayed] =
            [requests, registrations, copied, relayed].map(Count::get);
        let offloaded = read.get() + written.get();
        let work = format_args!(
            " requests={requests} registrations={registrations} copied={copied} relayed={relayed} offloaded={offloaded}"
        );
        let none = format_args!("");
        let carrier = if self.bridged { "bridge" } else { "verbs" };
        for (path, tally, more) in [
            ("shm", &self.shm, none),
            ("tcp", &self.tcp, none),
            ("stock", &self.stock, none),
            (carrier, &self.carried, work),
        ] {
            let (peers, [sent, received]) = (tally.peer_count.load(Relaxed), self.bytes(tally));
            if peers > 0 || sent > 0 {
                PRINTED.store(true, Relaxed);
                print_short_line(format_args!(
                    "ripstop: {path} peers={peers} sent={sent} received={received}{more}"
                ));
            }
        }
    }
}

impl AtExit for Summary {
    fn at_exit(&self) {
        self.print();
    }
}
