//! Event queues: the news of connections, and what the caller writes. Reading one makes progress on its
//! passive and connected endpoints.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;
use std::sync::Mutex;

use ripstop_abi::*;
use ripstop_runtime::{lock, pace};

use crate::call::{
    self, Error, ErrorData, Result, array, check_flags, complain, copy_out, int, invalid, non_null, read,
    ssize, write,
};
use crate::completion::members::Members;
use crate::diagnostics::strerror::{NEVER_LEFT, queue_strerror};
use crate::guarded::Locking;
use crate::objects::fabric::Fabric;
use crate::objects::handles::Offered;
use crate::objects::sets::{Sets, Source};
use crate::objects::{Class, Object, Shared};

/// The events that the caller may write to a queue, unless it was opened for more. Ours are bounded by
/// the endpoints that there are, and their backlogs.
const EVENTS_MIN: usize = 1 << 16;

pub struct Eq {
    fabric: Shared<Fabric>,
    pub members: Members,
    sets: Sets,
    events: Mutex<VecDeque<Event>>,
    capacity: usize,
    error_data: ErrorData,
}

/// The address of an endpoint's `fid`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subject(usize);

impl Subject {
    pub fn of<T: Class>(object: &Object<T>) -> Self {
        Subject(ptr::from_ref(object).expose_provenance())
    }
}

pub enum Event {
    Written { kind: u32, bytes: Vec<u8> },
    Connection { subject: Subject, kind: u32, request: Option<Offered>, note: Vec<u8> },
    Failure { subject: Subject, error: c_int, note: Vec<u8> },
}

impl Class for Eq {
    type Header = fid_eq;
    const CLASS: usize = FI_CLASS_EQ;

    fn close(this: &Object<Self>) -> Result {
        this.sets.leave(this.fid());
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: `fi_control`'s caller passes an argument of the type that the command names.
        unsafe { this.members.control(command, argument) }
    }
}

impl Eq {
    pub fn push(&self, event: Event) {
        lock(&self.events).push_back(event);
        self.members.wake();
    }

    /// Drops the events of an endpoint that is closing, so that none names a freed `fid`.
    pub fn forget(&self, closing: Subject) {
        lock(&self.events).retain(|event| match event {
            Event::Written { .. } => true,
            Event::Connection { subject, .. } | Event::Failure { subject, .. } => *subject != closing,
        });
    }

    fn arm(&self) -> Result<bool> {
        Ok(self.members.arm(|_| true)? && lock(&self.events).is_empty())
    }

    fn poll(&self) -> Result {
        let (moved, healthy) = self.members.progress();
        pace::polled(moved || !lock(&self.events).is_empty());
        healthy
    }

    unsafe fn read(&self, kind_out: *mut u32, out: Out, room: usize, flags: u64) -> Result<usize> {
        let healthy = self.poll();
        let mut events = lock(&self.events);
        let (kind, bytes, least) = match events.front() {
            None => return healthy.and(Err(Error(FI_EAGAIN))),
            Some(Event::Failure { .. }) => return Err(Error(FI_EAVAIL)),
            Some(Event::Written { kind, bytes }) => (*kind, bytes.clone(), bytes.len()),
            // Connection data is cut to fit, for callers that have no use for it.
            Some(Event::Connection { subject, kind, request, note }) => {
                let entry = [subject.0, request.as_ref().map_or(0, Offered::info)].map(usize::to_ne_bytes);
                (*kind, [entry.as_flattened(), note].concat(), size_of::<fi_eq_cm_entry>())
            }
        };
        if room < least {
            return Err(Error(FI_ETOOSMALL));
        }
        // SAFETY: the reader's buffer has `room` bytes, and `kind_out` is null or a place for a word.
        unsafe { copy_out(&bytes, out, &mut { room }).and_then(|_| write(kind_out, kind)) }?;
        if let Some(Event::Connection { request: Some(request), .. }) =
            events.pop_front_if(|_| flags & FI_PEEK == 0)
        {
            request.give_away();
        }
        Ok(room.min(bytes.len()))
    }
}

impl Source for Eq {
    fn sets(&self) -> &Sets {
        &self.sets
    }

    fn has_news(&self, _: &mut u64) -> bool {
        self.poll().is_err() || !lock(&self.events).is_empty()
    }

    fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        self.arm()
    }

    fn arm_for_set(&self, _: &mut u64) -> Result<bool> {
        self.arm()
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
    // SAFETY: the call came through the table of an open fabric, `attr` is null or valid, and `out` may be
    // written.
    int(|| unsafe {
        let attr = read(attr)?;
        check_flags(attr.flags, FI_WRITE | FI_AFFINITY)?;
        let (members, sets) = Sets::for_wait_object(attr.wait_obj, attr.wait_set, Locking::Always)?;
        let eq = Eq {
            fabric: Object::<Fabric>::of(fabric).share(),
            members,
            sets,
            events: Mutex::default(),
            capacity: attr.size.max(EVENTS_MIN),
            error_data: ErrorData::default(),
        };
        Object::open(out, context, |fid| fid_eq { fid, ops: &OPS }, eq)?;
        Sets::opened(out.read().cast())
    })
}

unsafe extern "C" fn read_event(eq: *mut fid_eq, kind: *mut u32, out: Out, len: usize, flags: u64) -> isize {
    // SAFETY: the call came through the table of an open event queue, and `out` has `len` bytes.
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
    // SAFETY: the call came through the table of an open event queue, and `out` has `len` bytes.
    ssize(|| unsafe {
        let eq = Object::<Eq>::of(eq);
        if !eq.members.can_block() {
            return Err(invalid("fi_eq_sread needs a queue with a wait object"));
        }
        let attempt =
            || Some(eq.read(kind, out, len, flags)).filter(|outcome| *outcome != Err(Error(FI_EAGAIN)));
        eq.members.wait((call::timeout(timeout), Error(FI_EAGAIN)), attempt, || eq.arm() == Ok(true))
    })
}

unsafe extern "C" fn readerr(eq: *mut fid_eq, out: *mut fi_eq_err_entry, flags: u64) -> isize {
    // SAFETY: the entry is as long as the caller's API version makes it. The subject is
    // open, or its events would be gone.
    ssize(|| unsafe {
        let (eq, out) = (Object::<Eq>::of(eq), non_null(out)?);
        let mut events = lock(&eq.events);
        let Some(Event::Failure { subject, error, note }) = events.front() else {
            return Err(Error(FI_EAGAIN));
        };
        let has_size = eq.fabric.api_version >= version(1, 5);
        let lent = has_size.then(|| ((*out).err_data, (*out).err_data_size));
        let (err_data, err_data_size) = eq.error_data.give(note, lent);
        let fid = ptr::with_exposed_provenance_mut::<fid>(subject.0);
        let (context, err, prov_errno) = ((*fid).context, *error, NEVER_LEFT);
        let whole = fi_eq_err_entry { fid, context, data: 0, err, prov_errno, err_data, err_data_size };
        let len = if has_size { size_of_val(&whole) } else { offset_of!(fi_eq_err_entry, err_data_size) };
        ptr::copy_nonoverlapping((&raw const whole).cast::<u8>(), out.cast(), len);
        events.pop_front_if(|_| flags & FI_PEEK == 0);
        Ok(len)
    })
}

unsafe extern "C" fn write_event(eq: *mut fid_eq, kind: u32, start: In, len: usize, _flags: u64) -> isize {
    ssize(|| {
        // SAFETY: the call came through the table of an open event queue, with an event of `len` bytes.
        let (eq, bytes) = unsafe { (Object::<Eq>::of(eq), array(start.cast::<u8>(), len)?) };
        if lock(&eq.events).len() >= eq.capacity {
            return Err(complain(FI_EAGAIN, "an event queue is full"));
        }
        eq.push(Event::Written { kind, bytes: bytes.to_vec() });
        Ok(len)
    })
}
