//! Event queues. Unconnected endpoints have no events, so these hold what the caller writes to them.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Mutex;

use ripstop_abi::*;
use ripstop_runtime::{lock, pace};

use crate::call::{
    self, Error, Result, array, check_flags, complain, copy_out, int, invalid, read, ssize, write,
};
use crate::fabric::Fabric;
use crate::guarded::Locking;
use crate::members::Members;
use crate::object::{Class, Object, Shared};
use crate::strerror::queue_strerror;

/// The events that a queue holds, unless it was opened for more.
const EVENTS_MIN: usize = 1 << 16;

pub struct Eq {
    _fabric: Shared<Fabric>,
    members: Members,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    capacity: usize,
}

impl Class for Eq {
    type Header = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: the contract.
        unsafe { this.members.control(command, argument) }
    }
}

impl Eq {
    fn arm(&self) -> Result<bool> {
        Ok(self.members.arm(|_| true)? && lock(&self.events).is_empty())
    }

    pub fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        self.arm()
    }

    unsafe fn read(&self, kind: *mut u32, out: Out, mut len: usize, flags: u64) -> Result<usize> {
        let mut events = lock(&self.events);
        let (number, bytes) = events.front().ok_or(Error(FI_EAGAIN))?;
        // SAFETY: the contract.
        unsafe {
            copy_out(bytes, out, &mut len)?.then_some(()).ok_or(Error(FI_ETOOSMALL))?;
            write(kind, *number)?;
        }
        events.pop_front_if(|_| flags & FI_PEEK == 0);
        Ok(len)
    }
}

static OPS: fi_ops_eq = fi_ops_eq {
    size: size_of::<fi_ops_eq>(),
    read: read_event,
    readerr,
    write: write_event,
    sread,
    strerror: queue_strerror,
};

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    attr: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    context: Opaque,
) -> c_int {
    // SAFETY: the contract.
    int(|| unsafe {
        let attr = read(attr)?;
        check_flags(attr.flags, FI_WRITE | FI_AFFINITY)?;
        let (members, capacity) = (Members::new(attr.wait_obj, Locking::Ours)?, attr.size.max(EVENTS_MIN));
        let eq =
            Eq { _fabric: Object::<Fabric>::of(fabric).share(), members, events: Mutex::default(), capacity };
        Object::open(out, context, |fid| fid_eq { fid, ops: &OPS }, eq)
    })
}

unsafe extern "C" fn read_event(eq: *mut fid_eq, kind: *mut u32, out: Out, len: usize, flags: u64) -> isize {
    // SAFETY: the contract.
    ssize(|| unsafe { Object::<Eq>::of(eq).read(kind, out, len, flags) })
}

unsafe extern "C" fn sread(
    eq: *mut fid_eq,
    kind: *mut u32,
    out: Out,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    // SAFETY: the contract.
    ssize(|| unsafe {
        let eq = Object::<Eq>::of(eq);
        if !eq.members.can_block() {
            return Err(invalid("fi_eq_sread needs a queue with a wait object"));
        }
        let attempt = || {
            let outcome =
                Some(eq.read(kind, out, len, flags)).filter(|outcome| *outcome != Err(Error(FI_EAGAIN)));
            pace::polled(outcome.is_some());
            outcome
        };
        eq.members
            .wait(call::timeout(timeout), attempt, || eq.arm() == Ok(true))
            .unwrap_or(Err(Error(FI_EAGAIN)))
    })
}

extern "C" fn readerr(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    -FI_EAGAIN as isize
}

unsafe extern "C" fn write_event(eq: *mut fid_eq, kind: u32, start: In, len: usize, _flags: u64) -> isize {
    ssize(|| {
        // SAFETY: the contract.
        let (eq, bytes) = unsafe { (Object::<Eq>::of(eq), array(start.cast::<u8>(), len)?) };
        let mut events = lock(&eq.events);
        if events.len() >= eq.capacity {
            return Err(complain(FI_EAGAIN, "an event queue is full"));
        }
        events.push_back((kind, bytes.to_vec()));
        eq.members.wake();
        Ok(len)
    })
}
