//! Poll sets and wait sets: one call that looks at several queues and counters.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use ripstop_abi::*;
use ripstop_runtime::{lock, pace};

use crate::call::{self, Error, Result, check_flags, complain, int, invalid, non_null, read, write};
use crate::completion::members::Members;
use crate::guarded::Locking;
use crate::objects::counter::Counter;
use crate::objects::cq::Cq;
use crate::objects::domain::Domain;
use crate::objects::eq::Eq;
use crate::objects::fabric::Fabric;
use crate::objects::{Class, Object, Shared, class_of};

/// An object that can be in a set.
pub trait Source: Sync {
    fn sets(&self) -> &Sets;

    /// Makes progress, and returns whether there may be something to read. `seen` is the set's memory of a counter.
    fn has_news(&self, seen: &mut u64) -> bool;

    /// As `fi_trywait`: returns whether its descriptor may be slept on.
    fn try_wait(&self) -> Result<bool>;

    /// The same for its wait set, whose wake-ups alone have been forgotten. `tried` is as `seen`.
    fn arm_for_set(&self, tried: &mut u64) -> Result<bool>;

    /// What `fi_cq_signal` sets, and the wait that it ends clears.
    fn signal(&self) -> Option<&AtomicBool> {
        None
    }
}

/// # Safety
/// The pointer is null or to an object that stays open while the result is used.
pub unsafe fn source<'a>(object: *mut fid) -> Result<&'a dyn Source> {
    // SAFETY: the object is open, and is taken for the class that it says it is.
    unsafe {
        Ok(match class_of(object)? {
            FI_CLASS_CQ => &**Object::<Cq>::of(object),
            FI_CLASS_CNTR => &**Object::<Counter>::of(object),
            _ => &**Object::<Eq>::checked(object)?,
        })
    }
}

/// The objects of one set. They do not count it as a use, so each takes itself out when it closes.
#[derive(Default)]
struct List(Mutex<Vec<Listed>>);

struct Listed {
    object: *mut fid,
    seen: u64,
    tried: u64,
}

// SAFETY: the pointer is to a `Source`, which is `Sync`.
unsafe impl Send for Listed {}

impl Listed {
    fn source<'a>(&self) -> &'a dyn Source {
        // SAFETY: a listed object is open, and cannot leave while the caller holds the list's lock.
        unsafe { source(self.object) }.expect("only sources are listed")
    }

    fn has_news(&mut self) -> bool {
        self.source().has_news(&mut self.seen)
    }
}

impl List {
    /// Returns whether it was there.
    fn remove(&self, object: *mut fid) -> bool {
        lock(&self.0).extract_if(.., |listed| listed.object == object).count() > 0
    }
}

/// The sets that one object is in.
#[derive(Default)]
pub struct Sets {
    lists: Mutex<Vec<Arc<List>>>,
    wait_set: Option<Shared<WaitSet>>,
}

impl Sets {
    /// For an object that is being opened with these attributes. [`Sets::opened`] must follow.
    ///
    /// # Safety
    /// Under `FI_WAIT_SET`, `wait_set` is null or an open object.
    pub unsafe fn for_wait_object(
        wait_obj: u32,
        wait_set: *mut fid,
        locking: Locking,
    ) -> Result<(Members, Sets)> {
        if wait_obj != FI_WAIT_SET {
            return Ok((Members::new(wait_obj, locking)?, Sets::default()));
        }
        // SAFETY: our caller promises that it is null or open.
        let set = unsafe { Object::<WaitSet>::checked(wait_set) }?;
        let members = Members::within(set.members.waiter.clone(), set.members.wait_obj, locking)?;
        Ok((members, Sets { lists: Mutex::default(), wait_set: Some(set.share()) }))
    }

    /// Puts a new object in its wait set.
    ///
    /// # Safety
    /// `object` is open.
    pub unsafe fn opened(object: *mut fid) -> Result {
        // SAFETY: our caller promises that it is open.
        let sets = unsafe { source(object) }?.sets();
        if let Some(set) = &sets.wait_set {
            sets.join(&set.list, object);
            // A thread that is asleep has not armed the newcomer.
            set.members.wake();
        }
        Ok(())
    }

    fn join(&self, list: &Arc<List>, object: *mut fid) {
        let mut lists = lock(&self.lists);
        // It alone still holds those of sets that have closed.
        lists.retain(|other| Arc::strong_count(other) > 1 && !Arc::ptr_eq(other, list));
        lists.push(list.clone());
        let mut listed = lock(&list.0);
        if listed.iter().all(|it| it.object != object) {
            listed.push(Listed { object, seen: 0, tried: 0 });
        }
    }

    /// The object is closing.
    pub fn leave(&self, object: *mut fid) {
        lock(&self.lists).drain(..).for_each(|list| _ = list.remove(object));
    }
}

pub struct PollSet {
    _domain: Shared<Domain>,
    list: Arc<List>,
}

impl Class for PollSet {
    type Header = fid_poll;
    const CLASS: usize = FI_CLASS_POLL;
}

static POLL_OPS: fi_ops_poll = fi_ops_poll { size: size_of::<fi_ops_poll>(), poll, poll_add, poll_del };

pub unsafe extern "C" fn open_poll_set(
    domain: *mut fid_domain,
    attr: *mut fi_poll_attr,
    out: *mut *mut fid_poll,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `attr` is null or valid, and `out` may be written.
    int(|| unsafe {
        check_flags(attr.as_ref().map_or(0, |attr| attr.flags), 0)?;
        let set = PollSet { _domain: Object::<Domain>::of(domain).share(), list: Arc::default() };
        Object::open(out, ptr::null_mut(), |fid| fid_poll { fid, ops: &POLL_OPS }, set)
    })
}

unsafe extern "C" fn poll_add(set: *mut fid_poll, object: *mut fid, _flags: u64) -> c_int {
    // SAFETY: the call came through the table of an open poll set, with another open object.
    int(|| unsafe { source(object).map(|it| it.sets().join(&Object::<PollSet>::of(set).list, object)) })
}

unsafe extern "C" fn poll_del(set: *mut fid_poll, object: *mut fid, _flags: u64) -> c_int {
    // SAFETY: the call came through the table of an open poll set.
    let set = unsafe { Object::<PollSet>::of(set) };
    int(|| set.list.remove(object).then_some(()).ok_or_else(|| invalid("the object is not in the poll set")))
}

unsafe extern "C" fn poll(set: *mut fid_poll, contexts: *mut Opaque, room: c_int) -> c_int {
    // SAFETY: the call came through the table of an open poll set, with room for `room` contexts. Listed objects are open.
    int(|| unsafe {
        let room = usize::try_from(room).map_err(|_| invalid("a negative count"))?;
        let mut listed = lock(&Object::<PollSet>::of(set).list.0);
        let (mut count, mut looked_at) = (0, 0);
        for it in listed.iter_mut() {
            if count == room {
                // Its news must stay for the next call, but its progress cannot wait.
                it.source().has_news(&mut { it.seen });
                continue;
            }
            looked_at += 1;
            if it.has_news() {
                write(non_null(contexts)?.add(count), (*it.object).context)?;
                count += 1;
            }
        }
        // Those for which there was no room come first next time.
        listed.rotate_left(looked_at);
        Ok(count)
    })
}

pub struct WaitSet {
    _fabric: Shared<Fabric>,
    /// It has no endpoints, but its waiter stands for the objects'.
    members: Members,
    list: Arc<List>,
}

impl Class for WaitSet {
    type Header = fid_wait;
    const CLASS: usize = FI_CLASS_WAIT;

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: `fi_control`'s caller passes an argument of the type that the command names.
        unsafe { this.members.control(command, argument) }
    }
}

impl WaitSet {
    pub fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        self.arm()
    }

    fn arm(&self) -> Result<bool> {
        lock(&self.list.0).iter_mut().try_fold(true, |quiet, it| {
            let is_armed = it.source().arm_for_set(&mut it.tried)?;
            Ok(quiet && is_armed)
        })
    }

    fn has_news(&self) -> bool {
        let is_signalled =
            |it: &Listed| it.source().signal().is_some_and(|signal| signal.swap(false, SeqCst));
        lock(&self.list.0).iter_mut().fold(false, |any, it| any | it.has_news() | is_signalled(it))
    }
}

static WAIT_OPS: fi_ops_wait = fi_ops_wait { size: size_of::<fi_ops_wait>(), wait };

pub unsafe extern "C" fn open_wait_set(
    fabric: *mut fid_fabric,
    attr: *mut fi_wait_attr,
    out: *mut *mut fid_wait,
) -> c_int {
    // SAFETY: the call came through the table of an open fabric, `attr` is null or valid, and `out` may be written.
    int(|| unsafe {
        let attr = read(attr)?;
        check_flags(attr.flags, 0)?;
        if matches!(attr.wait_obj, FI_WAIT_NONE | FI_WAIT_SET) {
            return Err(complain(FI_EINVAL, "a wait set needs something of its own to wait on"));
        }
        let members = Members::new(attr.wait_obj, Locking::Always)?;
        let set = WaitSet { _fabric: Object::<Fabric>::of(fabric).share(), members, list: Arc::default() };
        Object::open(out, ptr::null_mut(), |fid| fid_wait { fid, ops: &WAIT_OPS }, set)
    })
}

unsafe extern "C" fn wait(set: *mut fid_wait, timeout: c_int) -> c_int {
    int(|| {
        // SAFETY: the call came through the table of an open wait set.
        let set = unsafe { Object::<WaitSet>::of(set) };
        let attempt = || {
            // With no object to poll, the wait would never find itself idle.
            if lock(&set.list.0).is_empty() {
                pace::polled(false);
            }
            set.has_news().then_some(Ok(()))
        };
        // A signal's wake-up may have come before the wake-ups were forgotten.
        let is_signalled = |it: &Listed| it.source().signal().is_some_and(|signal| signal.load(SeqCst));
        let arm = || set.arm() == Ok(true) && !lock(&set.list.0).iter().any(is_signalled);
        set.members.wait((call::timeout(timeout), Error(FI_ETIMEDOUT)), attempt, arm)
    })
}
