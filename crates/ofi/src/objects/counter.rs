//! Counters. Reading one makes progress on its endpoints.

use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ripstop_abi::*;
use ripstop_runtime::pace;

use crate::call::{self, Error, Result, check_flags, complain, int, non_null, read_prefix};
use crate::completion::members::Members;
use crate::completion::tally::{ERRORS, SUCCESSES, Tally};
use crate::objects::domain::Domain;
use crate::objects::sets::{Sets, Source};
use crate::objects::{Class, Object, Shared};

pub struct Counter {
    pub domain: Shared<Domain>,
    pub members: Members,
    pub tally: Arc<Tally>,
    sets: Sets,
    /// Its [`Tally::version`] when `fi_trywait` last looked.
    tried_at: AtomicU64,
}

impl Class for Counter {
    type Header = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;

    fn close(this: &Object<Self>) -> Result {
        this.domain.triggers.forget_counter(&this.tally)?;
        this.sets.leave(this.fid());
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: `fi_control`'s caller passes an argument of the type that the command names.
        unsafe { this.members.control(command, argument) }
    }
}

impl Counter {
    #[inline]
    pub fn count(&self, success: bool) {
        self.tally.count(success);
    }

    fn poll(&self) -> Result {
        let (moved, healthy) = self.members.progress();
        self.domain.triggers.fire();
        pace::polled(moved || self.domain.stand_in());
        healthy
    }
}

impl Source for Counter {
    fn sets(&self) -> &Sets {
        &self.sets
    }

    fn has_news(&self, seen: &mut u64) -> bool {
        let has_failed = self.poll().is_err();
        let version = self.tally.version();
        std::mem::replace(seen, version) != version || has_failed
    }

    /// A counter has no entries to show that it has changed, so the first try after a change fails.
    fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        let mut tried = self.tried_at.load(SeqCst);
        let quiet = self.arm_for_set(&mut tried);
        self.tried_at.store(tried, SeqCst);
        quiet
    }

    fn arm_for_set(&self, tried: &mut u64) -> Result<bool> {
        let (quiet, version) = (self.members.arm(|_| true)?, self.tally.version());
        Ok(std::mem::replace(tried, version) == version && quiet)
    }
}

static OPS: fi_ops_cntr = fi_ops_cntr {
    size: size_of::<fi_ops_cntr>(),
    read: get::<SUCCESSES>,
    readerr: get::<ERRORS>,
    add: add::<SUCCESSES>,
    set: set::<SUCCESSES>,
    wait,
    adderr: add::<ERRORS>,
    seterr: set::<ERRORS>,
    export_xpu: call::unsupported,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cntr_attr,
    out: *mut *mut fid_cntr,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `attr` is null or valid, and `out` may be
    // written.
    int(|| unsafe {
        let domain = Object::<Domain>::of(domain);
        let attr: fi_cntr_attr = read_prefix(non_null(attr)?, offset_of!(fi_cntr_attr, xpu_ctx));
        check_flags(attr.flags, 0)?;
        if attr.events != FI_CNTR_EVENTS_COMP {
            return Err(complain(FI_ENOSYS, "counters count completions, not bytes"));
        }
        let (members, sets) = Sets::for_wait_object(attr.wait_obj, attr.wait_set, domain.locking)?;
        let tally = Tally::new(members.waiter.clone(), domain.error_entries.clone());
        let counter = Counter { domain: domain.share(), members, tally, sets, tried_at: 0.into() };
        Object::open(out, context, |fid| fid_cntr { fid, ops: &OPS }, counter)?;
        Sets::opened(out.read().cast())
    })
}

unsafe extern "C" fn get<const WHICH: usize>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    // It has no way to return an error; the value of a failed endpoint's counter just stops rising.
    let _ = call::quick_or(Ok(()), || counter.poll());
    counter.tally.report(WHICH)
}

unsafe extern "C" fn add<const WHICH: usize>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    counter.tally.add(WHICH, amount);
    counter.domain.triggers.fire();
    0
}

unsafe extern "C" fn set<const WHICH: usize>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    // A lower value must not hold back work that is due.
    counter.domain.triggers.settle();
    counter.tally.set(WHICH, value);
    counter.domain.triggers.fire();
    0
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    int(|| {
        // SAFETY: the call came through the table of an open counter.
        let counter = unsafe { Object::<Counter>::of(counter) };
        // An error may have been counted while the program was away, where libfabric would count it in this call.
        let errors = counter.tally.known_errors();
        let outcome = || match counter.tally.get(SUCCESSES) >= threshold {
            true => Some(Ok(())),
            false => (counter.tally.get(ERRORS) != errors).then_some(Err(Error(FI_EAVAIL))),
        };
        let attempt = || counter.poll().err().map(Err).or_else(outcome);
        let arm = || counter.members.arm(|_| true) == Ok(true) && outcome().is_none();
        let waited = counter.members.wait((call::timeout(timeout), Error(FI_ETIMEDOUT)), attempt, arm);
        if waited == Err(Error(FI_EAVAIL)) {
            counter.tally.report(ERRORS);
        }
        waited
    })
}
