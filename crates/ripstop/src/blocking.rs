//! The blocking form.

use std::future::IntoFuture;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

struct Sleeper {
    woken: AtomicBool,
    thread: Thread,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, Release);
        self.thread.unpark();
    }
}

/// Runs any of this crate's futures to its end on the calling thread, for programs that want no executor.
///
/// The thread polls the network while things are moving, and sleeps when they are not.
///
/// ```
/// use ripstop::{Address, Endpoint};
///
/// let endpoint = Endpoint::bind(Address::LOOPBACK)?;
/// let message = ripstop::block_on(async {
///     endpoint.peer(endpoint.address()).send(1, "a note to self").await?;
///     endpoint.receive(1).await
/// })?;
/// assert_eq!(message.body, b"a note to self");
/// # Ok::<(), ripstop::Error>(())
/// ```
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let sleeper = Arc::new(Sleeper { woken: AtomicBool::new(false), thread: thread::current() });
    let waker = Waker::from(sleeper.clone());
    let mut future = pin!(future.into_future());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        while !sleeper.woken.swap(false, Acquire) {
            thread::park();
        }
    }
}
