//! Completion queues. Reading one makes progress on its endpoints and collects their entries.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{
    AtomicBool, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

use ripstop_abi::*;
use ripstop_runtime::{lock, pace};

use crate::call::{
    self, Error, ErrorData, Result, check_flags, int, invalid, non_null, number, read_prefix, ssize,
};
use crate::completion::entries::{Entries, Entry};
use crate::completion::members::Members;
use crate::completion::rotation::Polled;
use crate::completion::router::UNREAD_MAX;
use crate::diagnostics::strerror::queue_strerror;
use crate::endpoint::State;
use crate::objects::domain::Domain;
use crate::objects::sets::{Sets, Source};
use crate::objects::{Class, Object, Shared};

/// What a read of an empty queue returns.
const NOTHING: isize = -FI_EAGAIN as isize;

pub struct Cq {
    pub domain: Shared<Domain>,
    pub members: Members,
    sets: Sets,
    format: u32,
    /// Entries whose endpoints have closed, and how many.
    orphans: Mutex<Entries>,
    orphan_count: AtomicUsize,
    signalled: AtomicBool,
    error_data: ErrorData,
}

impl Class for Cq {
    type Header = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;

    fn close(this: &Object<Self>) -> Result {
        this.sets.leave(this.fid());
        Ok(())
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        // SAFETY: `fi_control`'s caller passes an argument of the type that the command names.
        unsafe { this.members.control(command, argument) }
    }
}

/// The caller's arrays, as far as they have been filled.
struct Harvest {
    format: u32,
    entries: Out,
    /// May be null.
    sources: *mut fi_addr_t,
    room: usize,
    count: usize,
    /// What stopped it, where entries are left.
    met_error: bool,
    has_more: bool,
}

impl Harvest {
    /// # Safety
    /// The arrays have `room` elements.
    #[inline(always)]
    unsafe fn take_from(&mut self, queue: &mut Entries) {
        if queue.is_empty() {
            return;
        }
        let waiting = queue.waiting();
        let wanted = &waiting[..waiting.len().min(self.room - self.count)];
        // SAFETY: there is room for those.
        let taken = unsafe {
            match self.format {
                FI_CQ_FORMAT_TAGGED => self.put::<fi_cq_tagged_entry>(wanted),
                FI_CQ_FORMAT_DATA => self.put::<fi_cq_data_entry>(wanted),
                FI_CQ_FORMAT_MSG => self.put::<fi_cq_msg_entry>(wanted),
                _ => self.put::<fi_cq_entry>(wanted),
            }
        };
        self.count += taken;
        if let Some(left) = waiting.get(taken) {
            self.met_error |= left.error != 0;
            self.has_more = true;
        }
        queue.consume(taken);
    }

    /// Copies out the entries before the first error, and returns how many.
    #[inline(always)]
    unsafe fn put<Format>(&self, entries: &[Entry]) -> usize {
        let mut at = self.count;
        for entry in entries.iter().take_while(|entry| entry.error == 0) {
            // SAFETY: the caller has checked for room, and each format is a prefix of `Entry`.
            unsafe {
                let (from, to) = (ptr::from_ref(entry).cast::<u64>(), self.entries.cast::<Format>().add(at));
                // Word by word, as it has just been written. A wider load would wait for every store under way.
                for word in 0..size_of::<Format>() / size_of::<u64>() {
                    to.cast::<u64>().add(word).write(from.add(word).read_volatile());
                }
                if !self.sources.is_null() {
                    self.sources.add(at).write(entry.source);
                }
            }
            at += 1;
        }
        at - self.count
    }

    /// Takes from one of several sources. An error that is next in turn ends the read, or the other sources'
    /// entries could hide it for ever.
    ///
    /// # Safety
    /// The arrays have `room` elements.
    #[inline(always)]
    unsafe fn take_in_turn(&mut self, queue: &mut Entries) -> Polled {
        if queue.is_empty() {
            return Polled::Idle;
        }
        let before = self.count;
        // SAFETY: our caller promises that the arrays have `room` elements.
        unsafe { self.take_from(queue) };
        match () {
            () if self.count > before => Polled::Served,
            () if self.count == self.room => Polled::Busy,
            () => {
                self.room = self.count;
                Polled::Owed
            }
        }
    }

    /// What the read returns. `healthy` is the error of an endpoint that has failed.
    #[inline(always)]
    fn outcome(self, moved: bool, healthy: Result) -> Result<usize> {
        pace::polled(moved || self.count > 0 || self.has_more);
        match self {
            Harvest { count: count @ 1.., .. } => Ok(count),
            Harvest { met_error: true, .. } => Err(Error(FI_EAVAIL)),
            Harvest { has_more: true, .. } => Ok(0),
            _ => healthy.and(Err(Error(FI_EAGAIN))),
        }
    }
}

impl Cq {
    pub fn adopt(&self, entries: &mut Entries) {
        self.with_orphans(|orphans| orphans.append(entries));
        self.members.wake();
    }

    /// Closed endpoints have left so much unread that no other may add to it.
    pub fn is_clogged(&self) -> bool {
        self.orphan_count.load(SeqCst) >= UNREAD_MAX
    }

    #[cold]
    fn with_orphans(&self, work: impl FnOnce(&mut Entries)) {
        let mut orphans = lock(&self.orphans);
        work(&mut orphans);
        self.orphan_count.store(orphans.len(), SeqCst);
    }

    /// # Safety
    /// The arrays are null or have `room` elements.
    #[inline(always)]
    unsafe fn read(&self, entries: Out, room: usize, sources: *mut fi_addr_t) -> isize {
        if !entries.is_null()
            && self.orphan_count.load(Relaxed) == 0
            && let Some(only) = self.members.only()
        {
            let mut harvest = self.harvest(entries, room, sources);
            // SAFETY: our caller promises that the arrays have `room` elements.
            let polled = only.if_unlocked(
                #[inline(always)]
                |state| Some(unsafe { self.poll(state, &mut harvest) }),
            );
            if let Some(moved) = polled {
                return number(harvest.outcome(moved, Ok(())));
            }
        }
        // SAFETY: our caller promises that the arrays are null or have `room` elements.
        unsafe { self.read_any(entries, room, sources) }
    }

    #[inline(never)]
    unsafe fn read_any(&self, entries: Out, room: usize, sources: *mut fi_addr_t) -> isize {
        if room > 0
            && let Err(error) = non_null(entries)
        {
            return number::<usize>(Err(error));
        }
        let (mut harvest, mut moved) = (self.harvest(entries, room, sources), false);
        if self.orphan_count.load(Relaxed) > 0 {
            // SAFETY: our caller promises that the arrays have `room` elements.
            self.with_orphans(|orphans| _ = unsafe { harvest.take_in_turn(orphans) });
        }
        let healthy = self.members.each(
            #[inline(always)]
            |state| {
                let own_moved = state.poll(self.members.waiter.as_deref());
                moved |= own_moved;
                // SAFETY: the caller promises that the arrays have `room` elements.
                match unsafe { harvest.take_in_turn(state.runtime.reporter().entries_for(self)) } {
                    Polled::Idle => Polled::busy_if(own_moved),
                    polled => polled,
                }
            },
            |state| self.has_nothing_in(state),
        );
        let moved = moved || harvest.count > 0 || self.domain.stand_in();
        number(harvest.outcome(moved, healthy))
    }

    #[inline(always)]
    fn harvest(&self, entries: Out, room: usize, sources: *mut fi_addr_t) -> Harvest {
        Harvest { format: self.format, entries, sources, room, count: 0, met_error: false, has_more: false }
    }

    /// Returns whether anything moved.
    #[inline(always)]
    unsafe fn poll(&self, state: &mut State, harvest: &mut Harvest) -> bool {
        let moved = state.poll(self.members.waiter.as_deref());
        // SAFETY: our caller promises that the harvest's arrays have the room that it says.
        unsafe { harvest.take_from(state.runtime.reporter().entries_for(self)) };
        moved
    }

    fn has_nothing_in(&self, state: &mut State) -> bool {
        state.runtime.reporter().entries_for(self).is_empty()
    }

    fn arm(&self) -> Result<bool> {
        let quiet = self.members.arm(|state| self.has_nothing_in(state))?;
        Ok(quiet && self.orphan_count.load(SeqCst) == 0)
    }
}

impl Source for Cq {
    fn sets(&self) -> &Sets {
        &self.sets
    }

    fn has_news(&self, _: &mut u64) -> bool {
        // SAFETY: a read with no room writes nothing.
        unsafe { self.read_any(ptr::null_mut(), 0, ptr::null_mut()) != NOTHING }
    }

    fn try_wait(&self) -> Result<bool> {
        self.members.prepare();
        self.arm()
    }

    fn arm_for_set(&self, _: &mut u64) -> Result<bool> {
        self.arm()
    }

    fn signal(&self) -> Option<&AtomicBool> {
        Some(&self.signalled)
    }
}

static OPS: fi_ops_cq = fi_ops_cq {
    size: size_of::<fi_ops_cq>(),
    read: read_entries,
    readfrom,
    readerr,
    sread,
    sreadfrom,
    signal,
    strerror: queue_strerror,
    export_xpu: call::unsupported,
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `attr` is null or valid, and `out` may be
    // written.
    int(|| unsafe {
        let domain = Object::<Domain>::of(domain);
        let given: fi_cq_attr = read_prefix(non_null(attr)?, offset_of!(fi_cq_attr, xpu_ctx));
        check_flags(given.flags, FI_AFFINITY)?;
        if given.format > FI_CQ_FORMAT_TAGGED || given.wait_cond > FI_CQ_COND_THRESHOLD {
            return Err(invalid("an unknown format or wait condition for a completion queue"));
        }
        let (members, sets) = Sets::for_wait_object(given.wait_obj, given.wait_set, domain.locking)?;
        let (orphans, orphan_count, signalled, error_data) = Default::default();
        let (domain, format) = (domain.share(), given.format);
        let cq = Cq { domain, members, sets, format, orphans, orphan_count, signalled, error_data };
        Object::open(out, context, |fid| fid_cq { fid, ops: &OPS }, cq)?;
        Sets::opened(out.read().cast())
    })
}

unsafe extern "C" fn read_entries(cq: *mut fid_cq, entries: Out, room: usize) -> isize {
    // SAFETY: the call came through the table of an open queue, with room for `room` entries.
    call::quick_number(
        #[inline(always)]
        || unsafe { Object::<Cq>::of(cq).read(entries, room, ptr::null_mut()) },
    )
}

#[inline(never)]
unsafe extern "C" fn readfrom(cq: *mut fid_cq, entries: Out, room: usize, sources: *mut fi_addr_t) -> isize {
    // SAFETY: the call came through the table of an open queue, with room for `room` entries and sources.
    call::quick_number(|| unsafe { Object::<Cq>::of(cq).read(entries, room, sources) })
}

unsafe extern "C" fn sread(
    cq: *mut fid_cq,
    entries: Out,
    room: usize,
    condition: In,
    timeout: c_int,
) -> isize {
    // SAFETY: it takes the same arguments, and no array of sources.
    unsafe { sreadfrom(cq, entries, room, ptr::null_mut(), condition, timeout) }
}

/// A threshold is only a hint, and is ignored.
unsafe extern "C" fn sreadfrom(
    pointer: *mut fid_cq,
    entries: Out,
    room: usize,
    sources: *mut fi_addr_t,
    _: In,
    timeout: c_int,
) -> isize {
    ssize(|| {
        // SAFETY: the call came through this queue's table.
        let cq = unsafe { Object::<Cq>::of(pointer) };
        if !cq.members.can_block() {
            return Err(invalid("fi_cq_sread needs a queue with a wait object"));
        }
        let signalled = || cq.signalled.load(SeqCst) && cq.signalled.swap(false, SeqCst);
        // SAFETY: the caller's arrays are as `fi_cq_readfrom` needs them.
        let attempt = || match unsafe { readfrom(pointer, entries, room, sources) } {
            NOTHING if !signalled() => None,
            read => Some(usize::try_from(read).map_err(|_| Error(-read as c_int))),
        };
        let arm = || cq.arm() == Ok(true) && !cq.signalled.load(SeqCst);
        cq.members.wait((call::timeout(timeout), Error(FI_EAGAIN)), attempt, arm)
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    int(|| {
        // SAFETY: the call came through the table of an open queue.
        let cq = unsafe { Object::<Cq>::of(cq) };
        cq.signalled.store(true, SeqCst);
        cq.members.wake();
        Ok(())
    })
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    ssize(|| {
        // SAFETY: the call came through the table of an open queue.
        let (cq, out) = (unsafe { Object::<Cq>::of(cq) }, non_null(out)?);
        let mut found = None;
        cq.with_orphans(|orphans| found = orphans.pop_error());
        let look = |state: &mut State| {
            if found.is_some() {
                return Polled::Idle;
            }
            found = state.runtime.reporter().entries_for(cq).pop_error();
            if found.is_some() { Polled::Served } else { Polled::Idle }
        };
        let healthy = cq.members.each(look, |state| cq.has_nothing_in(state));
        let Some((entry, stranger)) = found else { return healthy.and(Err(Error(FI_EAGAIN))) };
        cq.domain.error_entries.fetch_add(1, SeqCst);

        let api_version = cq.domain.fabric.api_version;
        let len = match api_version {
            _ if api_version >= version(1, 20) => size_of::<fi_cq_err_entry>(),
            _ if api_version >= version(1, 5) => offset_of!(fi_cq_err_entry, src_addr),
            _ => offset_of!(fi_cq_err_entry, err_data_size),
        };
        // SAFETY: the caller's entry is as long as its API version makes it.
        unsafe {
            let lent = (api_version >= version(1, 5)).then(|| ((*out).err_data, (*out).err_data_size));
            let name = stranger.map(|address| cq.domain.format.encode(address)).unwrap_or_default();
            let (err_data, err_data_size) = cq.error_data.give(&name, lent);
            let whole = fi_cq_err_entry {
                op_context: entry.context as Opaque,
                flags: entry.flags,
                len: entry.len,
                buf: entry.place as Opaque,
                data: entry.data,
                tag: entry.tag,
                olen: entry.overflow,
                err: entry.error,
                prov_errno: entry.prov_errno,
                err_data,
                err_data_size,
                src_addr: entry.source,
            };
            ptr::copy_nonoverlapping((&raw const whole).cast::<u8>(), out.cast(), len);
        }
        Ok(1)
    })
}
