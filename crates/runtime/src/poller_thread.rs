//! A thread that sleeps on a poller, and takes a step whenever that has news.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use ripstop_os::poller::{Interest, Poller, Signal};
use ripstop_os::process::{Birth, spawn};

/// The token by which the poller tells of the thread's own signal.
const STOP: u64 = u64::MAX;

/// How long a step waits that lacked descriptors or memory.
const RETRY: Duration = Duration::from_millis(10);

/// Dropping it ends the thread.
pub(crate) struct PollerThread {
    stop: Arc<(AtomicBool, Signal)>,
    thread: Option<JoinHandle<()>>,
    birth: Birth,
}

impl PollerThread {
    /// `step` gives the longest time to sleep before the next. After an error it is tried again shortly.
    pub(crate) fn start(
        name: &str,
        poller: Arc<Poller>,
        mut step: impl FnMut() -> io::Result<Option<Duration>> + Send + 'static,
    ) -> io::Result<Self> {
        let stop = Arc::new((AtomicBool::new(false), Signal::new()?));
        poller.watch(&stop.1, STOP, Interest::Read)?;
        let own = stop.clone();
        let thread = spawn(name, move || {
            while !own.0.load(SeqCst) {
                match step() {
                    Ok(limit) => _ = poller.sleep(limit),
                    Err(_) => own.1.sleep(Some(RETRY)),
                }
            }
        })?;
        Ok(PollerThread { stop, thread: Some(thread), birth: Birth::here() })
    }
}

impl Drop for PollerThread {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if !self.birth.is_inherited() => {
                self.stop.0.store(true, SeqCst);
                self.stop.1.raise();
                let _ = thread.join();
            }
            // A forked child has the handle, but not the thread.
            thread => std::mem::forget(thread),
        }
    }
}
