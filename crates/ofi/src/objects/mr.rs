//! Memory regions. Local buffers need no registration.

use std::ffi::c_int;
use std::mem::offset_of;

use ripstop_abi::*;
use ripstop_engine::Region;
use ripstop_memory::{Probe, Ranges, SpanMut};
use ripstop_runtime::{Layout, is_accessible, lock, lock_or_give_up, random};

use crate::call::{
    Error, Result, array, check_flags, complain, copy_out, int, invalid, non_null, read_prefix, write,
};
use crate::info::limits::IOV_LIMIT;
use crate::objects::counter::Counter;
use crate::objects::domain::Domain;
use crate::objects::{Class, Object, Shared, class_of};

pub struct Mr {
    domain: Shared<Domain>,
    key: u64,
    /// What peers call its first byte.
    base: u64,
    exposed: bool,
}

impl Class for Mr {
    type Header = fid_mr;
    const CLASS: usize = FI_CLASS_MR;

    /// The child's own endpoints must not expose it. If the domain's lock is stuck, it can have none there.
    fn close_inherited(this: Shared<Self>) {
        if lock_or_give_up(&this.domain.exposure).is_none_or(|exposure| exposure.is_stuck()) {
            std::mem::forget(this);
        }
    }

    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        // SAFETY: `fi_bind`'s caller passes an open object.
        match unsafe { class_of(other) }? {
            // Every endpoint of the domain exposes it already.
            FI_CLASS_EP | FI_CLASS_SEP | FI_CLASS_TX_CTX | FI_CLASS_RX_CTX => Ok(()),
            // SAFETY: `other` is open, and its class is checked.
            _ => this.count_writes(unsafe { Object::checked(other) }?, flags),
        }
    }

    unsafe fn control(this: &Object<Self>, command: c_int, argument: Opaque) -> Result {
        match command {
            FI_ENABLE | FI_REFRESH => Ok(()),
            // SAFETY: this command passes an `fi_mr_raw_attr`, whose key has the room that it says.
            FI_GET_RAW_MR => unsafe {
                let raw = *non_null(argument.cast::<fi_mr_raw_attr>())?;
                copy_out(&this.key.to_ne_bytes(), raw.raw_key.cast(), raw.key_size)?
                    .then_some(())
                    .ok_or(Error(FI_ETOOSMALL))?;
                write(raw.base_addr, this.base)
            },
            _ => Err(Error(FI_ENOSYS)),
        }
    }
}

impl Mr {
    fn count_writes(&self, counter: &Object<Counter>, flags: u64) -> Result {
        check_flags(flags, FI_REMOTE_WRITE)?;
        self.domain.check_own(&counter.domain)?;
        if !self.exposed {
            return Ok(());
        }
        lock(&self.domain.exposure).count_writes(self.key, counter)
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        if self.exposed {
            lock(&self.domain.exposure).remove_region(self.key);
        }
    }
}

pub static OPS: fi_ops_mr = fi_ops_mr { size: size_of::<fi_ops_mr>(), reg, regv, regattr };

/// A region that is not all memory of the kind that `access` needs is probed at each access.
///
/// # Safety
/// Whatever memory is in the segments is lent until the region is revoked.
unsafe fn lend(segments: &[iovec], base: u64, access: u64, layout: &mut Layout) -> Region {
    let (readable, writable) = (access & FI_REMOTE_READ != 0, access & FI_REMOTE_WRITE != 0);
    let ranges = || segments.iter().map(|segment| (segment.iov_base.cast::<u8>(), segment.iov_len));
    let is_real = ranges().all(|(start, len)| {
        start.addr().checked_add(len).is_some_and(|end| layout.covers(start.addr()..end, writable))
    });
    if let ([only], true) = (segments, is_real) {
        // SAFETY: it was just found to be memory, which our caller lends.
        return Region::new(
            unsafe { SpanMut::from_raw(only.iov_base.cast(), only.iov_len) },
            base,
            readable,
            writable,
        );
    }
    // SAFETY: our caller lends the memory, and unless all was just found to be that, the probe finds which is.
    let ranges = unsafe { Ranges::from_raw(ranges(), (!is_real).then_some(is_accessible as Probe)) };
    Region::of_ranges(ranges, base, readable, writable)
}

unsafe fn register(domain: *mut fid, attr: &fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> Result {
    check_flags(flags, FI_RMA_EVENT)?;
    non_null(out)?;
    // SAFETY: the call came through the table of an open domain, with `iov_count` segments.
    let (domain, segments) = unsafe { (Object::<Domain>::of(domain), array(attr.mr_iov, attr.iov_count)?) };
    if segments.len() > IOV_LIMIT {
        return Err(invalid("more segments than mr_iov_limit"));
    }
    if attr.iface != FI_HMEM_SYSTEM {
        return Err(complain(FI_ENOSYS, "device memory cannot be registered, since FI_HMEM is not offered"));
    }
    if attr.auth_key_size > 0 {
        return Err(complain(FI_ENOSYS, "a region cannot have a key apart from its endpoint's"));
    }
    let start = segments.first().map_or(0, |first| first.iov_base.addr());
    let base = if domain.virtual_addresses { start as u64 } else { attr.offset };
    let exposed = attr.access & (FI_REMOTE_READ | FI_REMOTE_WRITE) != 0;
    let key = if exposed {
        let mut exposure = lock(&domain.exposure);
        // SAFETY: the program lends the memory until it closes the region, which revokes it.
        let region = unsafe { lend(segments, base, attr.access, &mut exposure.layout) };
        match domain.chooses_keys {
            true => exposure.add_region_anywhere(region, flags & FI_RMA_EVENT != 0)?,
            false => exposure.add_region(attr.requested_key, region).map(|()| attr.requested_key)?,
        }
    } else if domain.chooses_keys {
        u64::from_ne_bytes(random()) >> 2
    } else {
        attr.requested_key
    };
    // Some callers take a null descriptor for a failure. We never read one.
    let header = |fid| fid_mr { fid, mem_desc: std::ptr::dangling_mut::<u64>().cast(), key };
    // SAFETY: `out` was found not to be null, so it is a place for the region.
    unsafe { Object::open(out, attr.context, header, Mr { domain: domain.share(), key, base, exposed }) }
}

unsafe extern "C" fn regattr(
    domain: *mut fid,
    attr: *const fi_mr_attr,
    flags: u64,
    out: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the call came through a domain's table, and the caller's structure has the fields of its API version.
    int(|| unsafe {
        let len = match Object::<Domain>::of(domain).fabric.api_version {
            api_version if api_version >= version(1, 9) => offset_of!(fi_mr_attr, device),
            api_version if api_version >= version(1, 5) => offset_of!(fi_mr_attr, iface),
            _ => offset_of!(fi_mr_attr, auth_key_size),
        };
        register(domain, &read_prefix(non_null(attr)?, len), flags, out)
    })
}

unsafe extern "C" fn regv(
    domain: *mut fid,
    mr_iov: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: Opaque,
) -> c_int {
    // SAFETY: zeros are valid attributes, and the rest are our own caller's.
    int(|| unsafe {
        let attr =
            fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..std::mem::zeroed() };
        register(domain, &attr, flags, out)
    })
}

unsafe extern "C" fn reg(
    domain: *mut fid,
    start: In,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    context: Opaque,
) -> c_int {
    let segment = iovec { iov_base: start.cast_mut(), iov_len: len };
    // SAFETY: the one segment outlives the call, and the rest are our own caller's.
    unsafe { regv(domain, &segment, 1, access, offset, key, flags, out, context) }
}
