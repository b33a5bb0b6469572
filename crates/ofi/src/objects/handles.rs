//! What `fi_info::handle` can name: a connection request, or a passive endpoint.
//!
//! Callers copy an `fi_info` about and outlive its handle, so a handle is looked up and never followed.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use ripstop_abi::*;
use ripstop_runtime::{Global, Request};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::address::Format;
use crate::call::{Result, int, invalid, unsupported};
use crate::endpoint::Core;
use crate::info::alloc::OwnedInfo;

enum Handle {
    Request(Box<Header>, Request),
    Passive(Arc<Core>),
}

/// For callers that look at a request's class, or close it.
struct Header(fid);

// SAFETY: its one pointer is to a constant table.
unsafe impl Send for Header {}

static HANDLES: Global<FxHashMap<usize, Handle>> = Global::new(FxHashMap::with_hasher(FxBuildHasher));

static REQUEST_OPS: fi_ops = fi_ops {
    size: size_of::<fi_ops>(),
    close: close_request,
    bind: refuse::<*mut fid, u64>,
    control: refuse::<c_int, Opaque>,
    ops_open: unsupported,
    tostr: unsupported,
    ops_set: unsupported,
};

pub extern "C" fn refuse<A, B>(_: *mut fid, _: A, _: B) -> c_int {
    -FI_ENOSYS
}

extern "C" fn close_request(handle: *mut fid) -> c_int {
    int(|| take_request(handle).map(drop))
}

/// The `fi_info` of a request that the caller has not yet read. Dropping it rejects the request.
pub struct Offered(OwnedInfo);

impl Offered {
    /// `listening` describes the passive endpoint.
    pub fn new(listening: &OwnedInfo, format: Format, local: SocketAddr, request: Request) -> Self {
        let mut header =
            Box::new(Header(fid { fclass: FI_CLASS_CONNREQ, context: ptr::null_mut(), ops: &REQUEST_OPS }));
        let (mut parts, mut ends) =
            (listening.parts(), [local, request.peer()].map(|end| format.encode(end)));
        parts.info.handle = &raw mut header.0;
        (parts.info.src_addr, parts.info.src_addrlen) = (ends[0].as_mut_ptr().cast(), ends[0].len());
        (parts.info.dest_addr, parts.info.dest_addrlen) = (ends[1].as_mut_ptr().cast(), ends[1].len());
        HANDLES.lock().insert(parts.info.handle.addr(), Handle::Request(header, request));
        // SAFETY: the parts point into `listening` and `ends`.
        Offered(unsafe { OwnedInfo::copy_of(parts) })
    }

    pub fn info(&self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    /// The caller now owns the `fi_info`, and decides the request.
    pub fn give_away(self) {
        std::mem::forget(self);
    }
}

impl Drop for Offered {
    fn drop(&mut self) {
        let _ = take_request(self.0.parts().info.handle);
    }
}

pub fn take_request(handle: *mut fid) -> Result<Request> {
    let mut handles = HANDLES.lock();
    match handles.remove(&handle.addr()) {
        Some(Handle::Request(_header, request)) => Ok(request),
        other => {
            handles.extend(other.map(|other| (handle.addr(), other)));
            Err(invalid("the handle is not a connection request that is still undecided"))
        }
    }
}

pub fn add_passive(handle: *mut fid, core: Arc<Core>) {
    HANDLES.lock().insert(handle.addr(), Handle::Passive(core));
}

pub fn remove_passive(closing: &Arc<Core>) {
    HANDLES.lock().retain(|_, handle| !matches!(handle, Handle::Passive(core) if Arc::ptr_eq(core, closing)));
}

pub fn passive(handle: *mut fid) -> Option<Arc<Core>> {
    match HANDLES.lock().get(&handle.addr())? {
        Handle::Passive(core) => Some(core.clone()),
        Handle::Request(..) => None,
    }
}
