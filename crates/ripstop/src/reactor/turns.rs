//! Fairness between those who make progress, in *turns*, and those who wait for the lock.
//!
//! A mutex lets its holder take it again before a sleeper has woken, so one long transfer would keep out every
//! other thread. Instead, all who are waiting when a turn ends get the lock before the next begins. Posts still
//! pass each other, since handing over at every release would cost each a context switch.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{MutexGuard, TryLockError};

use ripstop_runtime::{Waiter, lock};

use super::{Reactor, State};

/// Numbers the threads that find the lock taken. A number is only a hint to the holder, and publishes nothing.
#[derive(Default)]
pub(super) struct Arrivals(AtomicU64);

#[derive(Default)]
pub(super) struct Turns {
    /// How many arrivals have had the lock.
    admitted: u64,
    /// The arrivals before this one came before the last turn ended, and `owed` of them are still waiting.
    cutoff: u64,
    owed: u64,
}

impl Reactor {
    #[inline]
    pub(super) fn acquire(&self) -> MutexGuard<'_, State> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.wait_for_lock(),
        }
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, State> {
        let number = self.arrivals.0.fetch_add(1, Relaxed);
        let mut state = lock(&self.state);
        state.turns.admitted += 1;
        state.turns.owed -= u64::from(number < state.turns.cutoff);
        state
    }

    #[inline]
    pub(super) fn is_lock_wanted(&self, state: &State) -> bool {
        self.arrivals.0.load(Relaxed) != state.turns.admitted
    }

    /// Makes progress, and returns whether anything moved. With `None` others come first, so the caller should
    /// release the lock, yield its core, and try again.
    #[inline]
    pub(super) fn take_turn(&self, state: &mut State, reader: Option<&Waiter>) -> Option<bool> {
        if state.turns.owed > 0 {
            return None;
        }
        let moved = state.progress(reader);
        if moved {
            state.turns.cutoff = self.arrivals.0.load(Relaxed);
            state.turns.owed = state.turns.cutoff - state.turns.admitted;
        }
        Some(moved)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use crate::buffer::Memory;
    use crate::{Access, Address, Endpoint, Transport};

    #[test]
    fn posting_receives_copies_nothing_of_a_transfer() {
        const MIB: usize = 1 << 20;
        let builder = Endpoint::builder().address(Address::LOOPBACK).only(Transport::Shm);
        let [here, there] = [(); 2].map(|()| builder.bind().unwrap());
        let region = there.expose(vec![0; 256 * MIB], Access::Write);
        let remote = here.remote(region.handle());
        let has_landed = |mebibyte: &usize| {
            let mut byte = [0];
            region.copy_out(mebibyte * MIB, &mut byte).unwrap();
            byte == [1]
        };
        remote.write(0..1, vec![1]).wait().unwrap();
        let _write = remote.write(0..256 * MIB, vec![1; 256 * MIB]);
        let (mut state, before) = (here.reactor().lock(), (0..256).take_while(has_landed).count());
        for tag in 0..200 {
            state
                .start(Memory::Vec(Vec::new()), |state, id| state.receive(id, None, tag.into()))
                .ok()
                .unwrap();
            there.reactor().take_turn(&mut there.reactor().lock(), None);
        }
        // What the path held already may still land.
        assert!((0..256).take_while(has_landed).count() <= before + 8);
    }

    #[test]
    fn no_turn_begins_until_those_who_waited_through_the_last_have_had_the_lock() {
        let [here, there] = [(); 2].map(|()| Endpoint::bind(Address::LOOPBACK).unwrap());
        let reactor = here.reactor();
        thread::scope(|scope| {
            let mut state = loop {
                let state = reactor.lock();
                if state.turns.owed == 0 {
                    break state;
                }
            };
            scope.spawn(|| drop(reactor.lock()));
            while !reactor.is_lock_wanted(&state) {
                thread::yield_now();
            }
            there.peer(here.address()).send(1, "something to move").detach();
            while reactor.take_turn(&mut state, None) == Some(false) {}
            assert_eq!(reactor.take_turn(&mut state, None), None);
        });
        while reactor.take_turn(&mut reactor.lock(), None).is_none() {}
    }
}
