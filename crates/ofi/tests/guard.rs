//! No call from C can make the library panic or time an intrusion, so the guard is tested from within.

#![allow(unsafe_code, dead_code)]

#[path = "../src/call.rs"]
mod call;
#[path = "../src/guarded.rs"]
mod guarded;

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use guarded::{Guarded, Locking};
use ripstop_abi::FI_EOTHER;

#[test]
fn a_panic_is_an_error_and_its_object_can_only_be_closed() {
    for locking in [Locking::Always, Locking::Biased] {
        let state = Guarded::new(7usize, locking);
        let read = || call::int(|| state.with(|value| Ok(*value)));
        assert_eq!(read(), 7);
        assert_eq!(call::int(|| state.with::<()>(|_| panic!("a bug"))), -FI_EOTHER);
        assert_eq!(std::thread::scope(|scope| scope.spawn(read).join().unwrap()), -FI_EOTHER);
        assert_eq!(read(), -FI_EOTHER);
        assert_eq!(state.salvage(), 7);
    }
}

#[test]
fn an_intruder_and_a_busy_owner_are_never_inside_together() {
    for locking in [Locking::Always, Locking::Biased] {
        let (state, done) = (Guarded::new([0u64; 2], locking), AtomicBool::new(false));
        // Each side leaves the two numbers equal, and an overlap would lose a step or show half of one.
        let step = |pair: &mut [u64; 2]| {
            let seen = *black_box(&mut *pair);
            pair.iter_mut().for_each(|number| *black_box(number) += 1);
            seen[0] == seen[1]
        };
        let (owned, borrowed) = std::thread::scope(|scope| {
            let owner = scope.spawn(|| {
                let steps = std::iter::repeat_with(|| state.with(|pair| Ok(step(pair))));
                steps.inspect(|whole| assert!(*whole == Ok(true))).take_while(|_| !done.load(Relaxed)).count()
                    + 1
            });
            let deadline = Instant::now() + Duration::from_secs(300);
            let borrowed = (0..200).filter(|_| state.borrow_until(deadline, step) == Some(true)).count();
            done.store(true, Relaxed);
            (owner.join().unwrap(), borrowed)
        });
        assert_eq!((borrowed, state.salvage()), (200, [(owned + borrowed) as u64; 2]));
    }
}

#[test]
fn an_intruder_gives_up_on_a_call_that_does_not_return() {
    for locking in [Locking::Always, Locking::Biased] {
        let state = Guarded::new(7usize, locking);
        let borrow_until = || state.borrow_until(Instant::now(), |value| *value);
        let during =
            state.with(|_| Ok(std::thread::scope(|scope| scope.spawn(borrow_until).join().unwrap())));
        assert!(during == Ok(None) && borrow_until() == Some(7));
    }
}

#[test]
fn threads_take_turns_while_the_bias_moves_between_them() {
    const THREADS: u64 = 20;
    const STEPS: u64 = 200_000;
    let state = Guarded::new(0u64, Locking::Biased);
    let step = |count: &mut u64| std::mem::replace(count, black_box(*count) + 1);
    let work = || {
        for done in 0..STEPS {
            if state.if_unlocked(|count| Some(step(count))).is_none() {
                assert!(state.with(|count| Ok(step(count))).is_ok());
            }
            // Long enough for another thread to earn the bias.
            if done % 10_000 == 0 {
                std::thread::sleep(Duration::from_micros(300));
            }
        }
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|_| drop(scope.spawn(work))));
    assert_eq!(state.salvage(), THREADS * STEPS);
}

#[test]
fn the_bias_follows_the_thread_that_does_the_work_and_survives_an_intruder() {
    let state = Guarded::new((), Locking::Biased);
    let has_bias = || state.if_unlocked(|()| Some(())).is_some();
    let deadline = Instant::now() + Duration::from_secs(300);
    std::thread::scope(|scope| drop(scope.spawn(|| state.borrow_until(deadline, |()| ()).unwrap())));
    assert!(has_bias());
    let earn = || {
        assert!(!has_bias());
        (0..10_000).for_each(|_| state.with(|()| Ok(())).unwrap());
        assert!(has_bias());
    };
    std::thread::scope(|scope| drop(scope.spawn(earn)));
    earn();
}

#[test]
fn a_use_from_within_a_use_is_an_error_and_harms_nothing() {
    for locking in [Locking::Always, Locking::Biased] {
        let state = Guarded::new(7usize, locking);
        let within = state.with(|_| Ok((state.with(|_| Ok(())), state.salvage())));
        assert_eq!(within, Ok((Err(call::Error(FI_EOTHER)), 0)));
        assert_eq!(state.with(|value| Ok(*value)), Ok(7));
    }
}
