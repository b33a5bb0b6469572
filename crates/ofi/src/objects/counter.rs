//! Counters. Reading one makes progress on its endpoints.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use ripstop_abi::*;
use ripstop_runtime::pace;

use crate::call::{self, Error, Result, check_flags, complain, int, read};
use crate::completion::members::Members;
use crate::objects::domain::Domain;
use crate::objects::{Class, Object, Shared};

const SUCCESSES: usize = 0;
const ERRORS: usize = 1;

pub struct Counter {
    pub domain: Shared<Domain>,
    pub members: Members,
    values: [AtomicU64; 2],
    /// The sum of the values when `fi_trywait` last looked.
    tried_at: AtomicU64,
}

impl Class for Counter {
    type Header = fid_cntr;
    const CLASS: usize = FI_CLASS_CNTR;

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: `fi_control`'s caller passes an argument of the type that the command names.
        unsafe { this.members.control(command, argument) }
    }
}

impl Counter {
    #[inline]
    pub fn count(&self, success: bool) {
        self.values[if success { SUCCESSES } else { ERRORS }].fetch_add(1, SeqCst);
    }

    fn poll(&self) -> Result {
        let (moved, healthy) = self.members.progress();
        pace::polled(moved);
        healthy
    }

    /// A counter has no entries to show that it has changed, so the first try after a change fails.
    pub fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        let quiet = self.members.arm(|_| true)?;
        let sum = self.values[SUCCESSES].load(SeqCst).wrapping_add(self.values[ERRORS].load(SeqCst));
        Ok(self.tried_at.swap(sum, SeqCst) == sum && quiet)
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
        let (domain, attr) = (Object::<Domain>::of(domain), read(attr)?);
        check_flags(attr.flags, 0)?;
        if attr.events != FI_CNTR_EVENTS_COMP {
            return Err(complain(FI_ENOSYS, "counters count completions, not bytes"));
        }
        let (members, (values, tried_at)) =
            (Members::new(attr.wait_obj, domain.locking)?, Default::default());
        let counter = Counter { domain: domain.share(), members, values, tried_at };
        Object::open(out, context, |fid| fid_cntr { fid, ops: &OPS }, counter)
    })
}

unsafe extern "C" fn get<const WHICH: usize>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    // It has no way to return an error; the value of a failed endpoint's counter just stops rising.
    let _ = call::quick_or(Ok(()), || counter.poll());
    counter.values[WHICH].load(SeqCst)
}

unsafe extern "C" fn add<const WHICH: usize>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    counter.values[WHICH].fetch_add(amount, SeqCst);
    counter.members.wake();
    0
}

unsafe extern "C" fn set<const WHICH: usize>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the call came through the table of an open counter.
    let counter = unsafe { Object::<Counter>::of(counter) };
    counter.values[WHICH].store(value, SeqCst);
    counter.members.wake();
    0
}

unsafe extern "C" fn wait(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    int(|| {
        // SAFETY: the call came through the table of an open counter.
        let counter = unsafe { Object::<Counter>::of(counter) };
        let errors = counter.values[ERRORS].load(SeqCst);
        let outcome = || match counter.values[SUCCESSES].load(SeqCst) >= threshold {
            true => Some(Ok(())),
            false => (counter.values[ERRORS].load(SeqCst) != errors).then_some(Err(Error(FI_EAVAIL))),
        };
        let attempt = || counter.poll().err().map(Err).or_else(outcome);
        let arm = || counter.members.arm(|_| true) == Ok(true) && outcome().is_none();
        counter.members.wait((call::timeout(timeout), Error(FI_ETIMEDOUT)), attempt, arm)
    })
}
