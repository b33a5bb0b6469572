//! A lock that costs no atomic instruction while one thread alone uses it.
//!
//! The lock is *biased* to one thread, which enters by plain stores to a word of its own. Any other thread
//! takes the mutex, revokes the bias, has the kernel fence every thread (`membarrier`), and waits for the
//! use under way to end. From then on all take the mutex, until a long run of uses earns one the bias again.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, compiler_fence};
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

use ripstop_abi::{FI_EOPBADSTATE, FI_EOTHER};
use ripstop_runtime::Birth;
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

use crate::call::{Error, Result};

/// So many uses in a row earn the bias. Their mutex costs about ten times what revoking it does.
const RUN_FOR_BIAS: u32 = 4096;

/// One more than the threads that can ever get the bias of one lock. Later ones keep to the mutex.
const SLOTS: usize = 16;
/// The slot that no thread gets.
const NOBODY: usize = 0;

/// A slot holds one of these, or its thread's identity, with `INSIDE` during a use.
const VACANT: usize = 0;
const PANICKED: usize = 2;
const INSIDE: usize = 1;

/// How long a forked child waits for an object of its parent's, whose user may not have come along.
const CHILD_PATIENCE: Duration = Duration::from_secs(1);

/// How an object expects to be used. Either way, uses that overlap take turns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locking {
    /// By a thread of ours as well as the program's, so every use takes the mutex.
    Always,
    /// Mostly by one thread, as in most programs that ask for `FI_THREAD_SAFE`.
    Biased,
}

/// The fields that a biased use touches come first, to share a cache line.
#[repr(C)]
pub struct Guarded<T> {
    state: UnsafeCell<T>,
    /// The slot that has the bias. It changes only under the mutex.
    bias: AtomicUsize,
    /// A word for each thread, because one that has just lost the bias may still write to its own.
    slots: [AtomicUsize; SLOTS],
    mutex: Mutex<Run>,
    /// The thread that holds the mutex, or 0.
    holder: AtomicUsize,
    /// How many threads are waiting for the mutex.
    waiting: AtomicUsize,
    may_bias: bool,
    birth: Birth,
    /// See [`Guarded::abandon`].
    abandoned: AtomicBool,
}

// SAFETY: the state is reached only by the thread that has the bias, or by the holder of the mutex once that
// thread has left and cannot come back.
unsafe impl<T: Send> Sync for Guarded<T> {}

/// The last thread to take the mutex, and how many times in a row it has.
#[derive(Default)]
struct Run {
    thread: usize,
    length: u32,
}

/// A use by the thread that has the bias. Only a panic drops it.
struct Inside<'a>(&'a AtomicUsize);

impl Inside<'_> {
    #[inline(always)]
    fn leave(self) {
        self.0.store(this_thread(), Release);
        std::mem::forget(self);
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.store(PANICKED, Release);
    }
}

/// The mutex, which a panic poisons.
struct Held<'a> {
    run: MutexGuard<'a, Run>,
    holder: &'a AtomicUsize,
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.holder.store(0, Relaxed);
    }
}

impl<T> Guarded<T> {
    pub fn new(state: T, locking: Locking) -> Self {
        let (bias, slots, mutex, holder, waiting, abandoned) = Default::default();
        let may_bias = locking == Locking::Biased
            && membarrier_query().contains_command(MembarrierCommand::PrivateExpedited);
        let this = Guarded {
            state: state.into(),
            bias,
            slots,
            mutex,
            holder,
            waiting,
            may_bias,
            birth: Birth::here(),
            abandoned,
        };
        this.grant_bias();
        this
    }

    /// Fails if a panic has left the state half-changed, or if this thread is using it already.
    #[inline(always)]
    pub fn with<U>(&self, work: impl FnOnce(&mut T) -> Result<U>) -> Result<U> {
        let entry = match self.enter() {
            Some(inside) => Ok(inside),
            None => Err(self.take_turn()?),
        };
        // SAFETY: this thread has the bias or is alone with the mutex, and was not using the state before.
        let outcome = work(unsafe { &mut *self.state.get() });
        match entry {
            Ok(inside) => inside.leave(),
            Err(held) => self.end_turn(held),
        }
        outcome
    }

    /// Gives `None` unless the state can be had with no lock and no wait.
    #[inline(always)]
    pub fn if_unlocked<U>(&self, work: impl FnOnce(&mut T) -> Option<U>) -> Option<U> {
        let inside = self.enter()?;
        // SAFETY: this thread has the bias, and its slot showed that it was not using the state before.
        let outcome = work(unsafe { &mut *self.state.get() });
        inside.leave();
        outcome
    }

    /// Begins a use, if this thread has the bias.
    #[inline(always)]
    fn enter(&self) -> Option<Inside<'_>> {
        let (bias, thread) = (self.bias.load(Relaxed), this_thread());
        // SAFETY: only indices of slots are ever stored in `bias`.
        let slot = unsafe { self.slots.get_unchecked(bias) };
        if slot.load(Relaxed) != thread {
            std::hint::cold_path();
            return None;
        }
        // Each side writes its own word and then reads the other's. The revoker pays for both fences.
        slot.store(thread | INSIDE, Relaxed);
        compiler_fence(SeqCst);
        if self.bias.load(Acquire) != bias {
            std::hint::cold_path();
            slot.store(thread, Release);
            return None;
        }
        Some(Inside(slot))
    }

    #[inline(never)]
    fn take_turn(&self) -> Result<Held<'_>> {
        let deadline = self.deadline();
        let held =
            self.lock(deadline).ok_or_else(|| if self.is_abandoned() { inherited() } else { in_use() })?;
        match self.revoke_bias(deadline).ok_or_else(in_use)? {
            Health::Sound => Ok(held),
            Health::Panicked => Err(failed()),
        }
    }

    #[inline(never)]
    fn end_turn(&self, mut held: Held<'_>) {
        if self.may_bias {
            let (run, thread) = (&mut *held.run, this_thread());
            *run = Run { thread, length: if run.thread == thread { run.length + 1 } else { 1 } };
            if run.length == RUN_FOR_BIAS {
                run.length = 0;
                self.grant_bias();
            }
        }
    }

    /// The caller holds the mutex, and no thread has the bias.
    fn grant_bias(&self) {
        let thread = this_thread();
        let is_ours = |&slot: &usize| [thread, VACANT].contains(&self.slots[slot].load(Relaxed));
        if let Some(slot) =
            (NOBODY + 1..SLOTS).find(is_ours).filter(|_| self.may_bias && !self.is_abandoned())
        {
            self.slots[slot].store(thread, Relaxed);
            self.bias.store(slot, Release);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.birth.is_inherited().then(|| Instant::now() + CHILD_PATIENCE)
    }

    /// Gives `None` at the deadline, and to a thread that would wait for itself, as in a signal handler.
    #[inline(always)]
    fn lock(&self, deadline: Option<Instant>) -> Option<Held<'_>> {
        if self.is_abandoned() {
            return None;
        }
        let attempt = || match self.mutex.try_lock() {
            Ok(run) => Some(run),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        };
        let run = match attempt() {
            Some(run) => run,
            None if self.is_in_use_by_this_thread() => return None,
            None => {
                self.waiting.fetch_add(1, Relaxed);
                let run = match deadline {
                    Some(_) => until(deadline, attempt),
                    None => Some(ripstop_runtime::lock(&self.mutex)),
                };
                self.waiting.fetch_sub(1, Relaxed);
                run?
            }
        };
        self.holder.store(this_thread(), Relaxed);
        Some(Held { run, holder: &self.holder })
    }

    fn is_in_use_by_this_thread(&self) -> bool {
        let thread = this_thread();
        self.holder.load(Relaxed) == thread
            || self.slots.iter().any(|slot| slot.load(Relaxed) == thread | INSIDE)
    }

    /// Leaves the holder of the mutex alone with the state. If it gives `None`, nothing has changed.
    #[inline(always)]
    fn revoke_bias(&self, deadline: Option<Instant>) -> Option<Health> {
        match self.bias.load(Relaxed) {
            NOBODY if self.mutex.is_poisoned() => Some(Health::Panicked),
            NOBODY => Some(Health::Sound),
            bias => self.revoke_from(bias, deadline),
        }
    }

    #[cold]
    fn revoke_from(&self, bias: usize, deadline: Option<Instant>) -> Option<Health> {
        let slot = &self.slots[bias];
        match slot.load(Acquire) {
            PANICKED => return Some(Health::Panicked),
            word if word == this_thread() | INSIDE => return None,
            _ => {}
        }
        self.bias.store(NOBODY, SeqCst);
        // A thread that closes its own endpoint need not interrupt the others.
        if slot.load(Relaxed) != this_thread() {
            fence_every_thread();
        }
        let word = until(deadline, || Some(slot.load(Acquire)).filter(|word| word & INSIDE == 0));
        if word.is_none_or(|word| word == PANICKED) {
            // So that the next thread looks at the slot too.
            self.bias.store(bias, Release);
        }
        word.map(|word| if word == PANICKED { Health::Panicked } else { Health::Sound })
    }

    /// Uses the state between two other uses, and leaves the bias where it was. It gives up at the deadline,
    /// and on a state that has failed.
    pub fn use_until<U>(&self, deadline: Instant, work: impl FnOnce(&mut T) -> U) -> Option<U> {
        let _held = self.lock(Some(deadline))?;
        let bias = self.bias.load(Relaxed);
        let Health::Sound = self.revoke_bias(Some(deadline))? else { return None };
        // SAFETY: this thread is alone with the mutex until it gives the bias back.
        let outcome = work(unsafe { &mut *self.state.get() });
        self.bias.store(bias, Release);
        Some(outcome)
    }

    /// The same, only to look. A panic in that is no reason for the state to fail.
    pub fn borrow_until<U>(&self, deadline: Instant, look: impl FnOnce(&mut T) -> U) -> Option<U> {
        self.use_until(deadline, |state| catch_unwind(AssertUnwindSafe(|| look(state))).ok())?
    }

    /// Whether another thread is waiting for the use under way to end.
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) > 0
    }

    /// A guess, which interrupts no other thread.
    pub fn seems_in_use(&self) -> bool {
        self.holder.load(Relaxed) != 0 || self.slots[self.bias.load(Relaxed)].load(Relaxed) & INSIDE != 0
    }

    /// Whether a panic has left the state half-changed.
    pub fn has_failed(&self) -> bool {
        self.mutex.is_poisoned() || self.slots[self.bias.load(Relaxed)].load(Relaxed) == PANICKED
    }

    /// Makes every later use fail at once, whatever has become of the one under way.
    ///
    /// # Safety
    /// The process has no other thread.
    pub unsafe fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
        self.bias.store(NOBODY, Relaxed);
    }

    #[inline]
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Relaxed)
    }

    /// Takes the state even after a panic, so that a failed object can still be closed. A state whose use
    /// cannot be waited for stays where it is.
    pub fn salvage(&self) -> T
    where
        T: Default,
    {
        let deadline = self.deadline();
        let Some(_held) = self.lock(deadline).filter(|_| self.revoke_bias(deadline).is_some()) else {
            return T::default();
        };
        self.bias.store(NOBODY, Relaxed);
        self.mutex.clear_poison();
        // SAFETY: this thread is alone with the mutex.
        std::mem::take(unsafe { &mut *self.state.get() })
    }
}

enum Health {
    Sound,
    Panicked,
}

/// The thread pointer, which is aligned, and which no two living threads share. A `thread_local` would cost a
/// call, since this is a shared library.
#[inline(always)]
fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: the platform's ABI keeps the thread pointer there, and it is constant for a thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, pure, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
        #[cfg(target_arch = "powerpc64")]
        std::arch::asm!("mr {}, 13", out(reg) pointer, options(nostack, pure, nomem, preserves_flags));
    }
    pointer
}

/// Does now what would make the first use by another thread take milliseconds.
pub fn prepare_to_borrow() {
    let _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
}

/// Has every running thread of the process pass a full memory fence.
fn fence_every_thread() {
    use MembarrierCommand::{PrivateExpedited, RegisterPrivateExpedited};
    /// Longer than the slowest timer tick, whose interrupt is a fence too.
    const TICK: Duration = Duration::from_millis(20);
    // Registering can take milliseconds, so it is left until it is needed.
    if membarrier(RegisterPrivateExpedited).and_then(|()| membarrier(PrivateExpedited)).is_err() {
        // The kernel offered it when the bias was granted, so the program has since forbidden it.
        std::thread::sleep(TICK);
    }
}

fn until<U>(deadline: Option<Instant>, attempt: impl Fn() -> Option<U>) -> Option<U> {
    loop {
        match attempt() {
            None if deadline.is_none_or(|deadline| Instant::now() < deadline) => {
                std::thread::sleep(Duration::from_micros(20))
            }
            outcome => return outcome,
        }
    }
}

#[cold]
fn failed() -> Error {
    log::error!("an endpoint has failed after a fault in the library, and can only be closed");
    Error(FI_EOTHER)
}

#[cold]
fn inherited() -> Error {
    log::warn!(
        "a forked child can only close the endpoints of its parent: open them after fork() or daemon()"
    );
    Error(FI_EOPBADSTATE)
}

#[cold]
fn in_use() -> Error {
    log::error!("an object was used from within a call on it, or was in use when this process was forked");
    Error(FI_EOTHER)
}
