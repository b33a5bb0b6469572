//! Waiting for a time.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use crate::buffer::Memory;
use crate::buffer_table::Id;
use crate::reactor::Reactor;

/// A time that far ahead, or as far as makes no difference.
pub(crate) fn after(now: Instant, duration: Duration) -> Instant {
    now + duration.min(Duration::from_secs(1 << 30))
}

/// A timer on the endpoint's thread, so that no runtime is needed. Closing the endpoint ends it early.
pub(crate) struct Sleep {
    reactor: Arc<Reactor>,
    id: Id,
}

impl Sleep {
    pub fn until(reactor: &Arc<Reactor>, deadline: Instant) -> Sleep {
        let mut state = reactor.lock();
        let id = state.open(Memory::None);
        state.set_deadline(id, deadline);
        Sleep { reactor: reactor.clone(), id }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.reactor.poll(self.id, false, context).map(drop)
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.reactor.lock().free(self.id);
    }
}
