//! The one port of an endpoint that has several contexts.
//!
//! A dial names its context in its hello. A thread reads that far and passes the socket on, so that no context waits
//! for another's program. Local dials need none of this, since each context has an abstract socket of its own.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ripstop_link::handshake::{self, Bytes, Identity, Refusal};
use ripstop_os::poller::{EVENTS_MAX, Interest, Poller, Signal};
use ripstop_os::process::{Fd, lock};
use ripstop_transport::greeter::{self, Greeter};

use crate::poller_thread::PollerThread;

/// A dialer that is turned away at these limits dials again, so a slow one loses nothing by them.
const HELLO_MAX: Duration = Duration::from_secs(5);
const UNREAD_MAX: usize = 256;
/// The same, for dials that their context has yet to take.
const WAITING_MAX: usize = 1024;

const LISTENERS: u64 = 0;

/// One context's share of the port.
pub(super) struct PortShare {
    mailbox: Arc<Mailbox>,
    sorter: Arc<Mutex<Sorter>>,
    _thread: Arc<PollerThread>,
}

struct Mailbox {
    /// Each dial with its hello. There is no list once the context has closed.
    dials: Mutex<Option<Vec<(Fd, Bytes)>>>,
    signal: Signal,
}

struct Sorter {
    me: Identity,
    listeners: Vec<Fd>,
    poller: Arc<Poller>,
    /// The dials whose hellos are not yet whole, by token, which is the order of their coming.
    unread: BTreeMap<u64, (Fd, Greeter, Instant)>,
    accepted: u64,
    mailboxes: Vec<Arc<Mailbox>>,
}

impl PortShare {
    /// Gives a share for each of `count` contexts. `me` is the first.
    pub(super) fn divide(listeners: Vec<Fd>, me: Identity, count: usize) -> io::Result<Vec<Self>> {
        let poller = Arc::new(Poller::new()?);
        listeners.iter().try_for_each(|listener| poller.watch(listener, LISTENERS, Interest::Read))?;
        let mailbox = |_| Ok(Arc::new(Mailbox { dials: Some(Vec::new()).into(), signal: Signal::new()? }));
        let mailboxes = (0..count).map(mailbox).collect::<io::Result<Vec<_>>>()?;
        let (unread, accepted) = Default::default();
        let sorter =
            Sorter { me, listeners, poller: poller.clone(), unread, accepted, mailboxes: mailboxes.clone() };
        let sorter = Arc::new(Mutex::new(sorter));
        let own = sorter.clone();
        let thread = Arc::new(PollerThread::start("ripstop-port", poller, move || lock(&own).sort())?);
        let share = |mailbox| PortShare { mailbox, sorter: sorter.clone(), _thread: thread.clone() };
        Ok(mailboxes.into_iter().map(share).collect())
    }

    /// The context's dials, including any that the thread has not yet come to.
    pub(super) fn take(&self) -> Vec<(Fd, Bytes)> {
        // The thread tries again after an error.
        let _ = lock(&self.sorter).sort();
        self.mailbox.signal.clear();
        lock(&self.mailbox.dials).as_mut().map(std::mem::take).unwrap_or_default()
    }
}

/// It is readable while there are dials to take.
impl AsFd for PortShare {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.signal.as_fd()
    }
}

impl Drop for PortShare {
    fn drop(&mut self) {
        *lock(&self.mailbox.dials) = None;
    }
}

impl Sorter {
    /// Returns how soon it must be called again, at the latest.
    fn sort(&mut self) -> io::Result<Option<Duration>> {
        let (accepted, mut tokens) = (self.accept(), Vec::new());
        self.poller.ready(&mut tokens);
        tokens.into_iter().for_each(|token| self.read(token));
        // Silent strangers must not hold the descriptors that real peers need.
        let patience = if accepted.is_ok() { HELLO_MAX } else { HELLO_MAX / 50 };
        while let Some((&token, &(_, _, came))) = self.unread.first_key_value()
            && (came.elapsed() >= patience || self.unread.len() > UNREAD_MAX)
        {
            self.read(token);
            if let Some((socket, ..)) = self.unread.remove(&token) {
                self.refuse(socket, Refusal::Expired);
            }
        }
        accepted.map(|()| (!self.unread.is_empty()).then_some(HELLO_MAX))
    }

    fn accept(&mut self) -> io::Result<()> {
        for listener in 0..self.listeners.len() {
            for _ in 0..EVENTS_MAX {
                let Some(socket) = greeter::accept(&self.listeners[listener])? else { break };
                self.accepted += 1;
                if self.poller.watch(&socket, self.accepted, Interest::Read).is_ok() {
                    self.unread.insert(self.accepted, (socket, Greeter::default(), Instant::now()));
                    self.read(self.accepted);
                } else {
                    self.refuse(socket, Refusal::Expired);
                }
            }
        }
        Ok(())
    }

    fn read(&mut self, token: u64) {
        let Some((socket, greeter, _)) = self.unread.get_mut(&token) else { return };
        let Some(hello) = greeter.receive(socket).transpose() else { return };
        let (socket, ..) = self.unread.remove(&token).expect("it has just been found");
        self.poller.forget(&socket);
        let Ok(hello) = hello else { return };
        // The first context answers whatever is for no other.
        let mailbox =
            self.mailboxes.get(usize::from(handshake::addressee(&hello))).unwrap_or(&self.mailboxes[0]);
        match &mut *lock(&mailbox.dials) {
            Some(dials) if dials.len() < WAITING_MAX => {
                dials.push((socket, hello));
                mailbox.signal.raise();
            }
            Some(_) => self.refuse(socket, Refusal::Expired),
            None => self.refuse(socket, Refusal::Closing),
        }
    }

    fn refuse(&self, socket: Fd, refusal: Refusal) {
        let _ = greeter::send(socket, &refusal.to_bytes(self.me), &[]);
    }
}
