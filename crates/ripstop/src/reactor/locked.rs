//! The lock, which runs none of the program's code while it is held.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::MutexGuard;
use std::task::Waker;

use super::{Reactor, State};

/// The state, until this is dropped. Then whoever became ready meanwhile is woken.
pub(crate) struct Locked<'a> {
    state: Option<MutexGuard<'a, State>>,
    reactor: &'a Reactor,
}

impl Reactor {
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { state: Some(self.acquire()), reactor: self }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        self.state.as_ref().expect("held until dropped")
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        self.state.as_mut().expect("held until dropped")
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.wakers.is_empty() || !self.garbage.is_empty() || self.rouse_thread {
            self.release();
        }
    }
}

impl Locked<'_> {
    fn release(&mut self) {
        let (wakers, _garbage) = (mem::take(&mut self.wakers), mem::take(&mut self.garbage));
        let rouse_thread = mem::take(&mut self.rouse_thread);
        self.state = None;
        if rouse_thread {
            self.reactor.waiter.wake();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}
