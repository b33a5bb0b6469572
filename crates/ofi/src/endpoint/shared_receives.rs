//! Shared receive contexts: receives that any of several endpoints may take, and then report.

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ripstop_abi::*;
use ripstop_engine::{Pool, Reporter, Selector};
use ripstop_runtime::lock;

use crate::call::{Error, Result, check_flags, complain, int, read, ssize, unsupported_table};
use crate::calls::buffers::Buffer;
use crate::calls::message::{self, tables};
use crate::calls::options;
use crate::endpoint::Core;
use crate::endpoint::state::{Flags, Post};
use crate::objects::counter::Counter;
use crate::objects::cq::Cq;
use crate::objects::domain::Domain;
use crate::objects::{Class, Object, Shared, class_of};

pub struct SharedReceives {
    pub domain: Shared<Domain>,
    pub pool: Arc<Mutex<Pool>>,
    /// Its enabled endpoints. The lock is held through each post, so that all see one before the next.
    pub endpoints: Mutex<Vec<Arc<Core>>>,
    defaults: u64,
}

// SAFETY: the pool's spans are of memory that a C caller has lent to whichever of its threads makes progress.
unsafe impl Send for SharedReceives {}
// SAFETY: the pool, the one field that is not `Sync` by itself, is under a mutex.
unsafe impl Sync for SharedReceives {}

impl Class for SharedReceives {
    type Header = fid_ep;
    const CLASS: usize = FI_CLASS_SRX_CTX;

    /// The endpoint that takes a receive reports it, so this changes nothing. libfabric's `tcp` needs the
    /// same queue bound here too, or it has nowhere to report a cancel.
    unsafe fn bind(this: &Object<Self>, other: *mut fid, flags: u64) -> Result {
        check_flags(flags, FI_RECV)?;
        // SAFETY: the caller passes an open object, which is taken for the class that it says it is.
        this.domain.check_own(unsafe {
            match class_of(other)? {
                FI_CLASS_CNTR => &Object::<Counter>::of(other).domain,
                _ => &Object::<Cq>::checked(other)?.domain,
            }
        })
    }

    unsafe fn control(_: &Object<Self>, command: c_int, _: Opaque) -> Result {
        if command == FI_ENABLE { Ok(()) } else { Err(Error(FI_ENOSYS)) }
    }
}

tables!(UNTAGGED, TAGGED: receive, send);

static OPS: fi_ops_ep = fi_ops_ep { cancel, getopt, setopt, ..options::OPS };

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_rx_attr,
    out: *mut Ep,
    context: Opaque,
) -> c_int {
    // SAFETY: the call came through the table of an open domain, `attr` is null or valid, and `out` may be
    // written.
    int(|| unsafe {
        let attr = if attr.is_null() { std::mem::zeroed() } else { read(attr)? };
        check_flags(attr.op_flags, FI_COMPLETION)?;
        let (domain, (pool, endpoints)) = (Object::<Domain>::of(domain).share(), Default::default());
        let header = |fid| fid_ep {
            fid,
            ops: &OPS,
            msg: &UNTAGGED,
            tagged: &TAGGED,
            cm: unsupported_table(),
            rma: unsupported_table(),
            atomic: unsupported_table(),
            collective: unsupported_table(),
        };
        Object::open(
            out,
            context,
            header,
            SharedReceives { domain, pool, endpoints, defaults: attr.op_flags },
        )
    })
}

unsafe fn send(_: Ep, _: Buffer, _: fi_addr_t, _: Option<u64>, _: u64, _: Flags, _: Opaque) -> Result {
    Err(complain(FI_ENOSYS, "a receive context does not send"))
}

unsafe fn receive(
    ep: Ep,
    buffer: Buffer,
    _: fi_addr_t,
    tag: Option<u64>,
    ignore: u64,
    flags: Flags,
    context: Opaque,
) -> Result {
    // SAFETY: the call came through the table of an open receive context.
    let shared = unsafe { Object::<SharedReceives>::of(ep) };
    let post = Post::new(flags, shared.defaults, 0, context);
    let (mut endpoints, selector) = (lock(&shared.endpoints), Selector { source: None, tag, ignore });
    let special = post.flags & (FI_PEEK | FI_CLAIM | FI_DISCARD);
    if post.flags & FI_MULTI_RECV != 0 {
        return Err(complain(FI_EBADFLAGS, "a shared receive context takes no multi-receive buffers"));
    }
    if endpoints.iter().any(|core| core.with(|state| Ok(state.runtime.reporter().has_room())) == Ok(false)) {
        return Err(Error(FI_EAGAIN));
    }
    if special == 0 {
        // SAFETY: the caller of a receive lends its buffer until the operation ends.
        lock(&shared.pool).receive(tag, ignore, unsafe { buffer.landing() }?, post.options())?;
        let draws = |core: &Arc<Core>| core.with(|state| Ok(state.runtime.draw())) == Ok(true);
        if let Some(taker) = endpoints.iter().position(draws) {
            // It goes to the back, so that endpoints whose messages wait get the receives in turn.
            endpoints[taker..].rotate_left(1);
        }
        return Ok(());
    }
    let has_it = |core: &&Arc<Core>| {
        core.with(|state| match special & FI_PEEK {
            0 => Ok(state.runtime.has_claim(context as u64)),
            _ => Ok(state.runtime.has_waiting(selector)),
        }) == Ok(true)
    };
    endpoints.iter().find(has_it).or(endpoints.first()).ok_or_else(unbound)?.with(|state| {
        let post = Post::new(flags, shared.defaults, state.implied_for_receives(), context);
        // SAFETY: the caller of a receive lends its buffer until the operation ends.
        unsafe { message::receive_specially(state, selector, buffer, special, post) }
    })
}

fn unbound() -> Error {
    complain(
        FI_ENOCQ,
        "a shared receive context has no queue to report to until an endpoint is enabled with it",
    )
}

/// A receive that no endpoint has taken is reported by the first.
unsafe extern "C" fn cancel(ep: *mut fid, context: Opaque) -> isize {
    ssize(|| {
        // SAFETY: the call came through the table of an open receive context.
        let endpoints = lock(&unsafe { Object::<SharedReceives>::of(ep) }.endpoints);
        if !endpoints
            .first()
            .ok_or_else(unbound)?
            .with(|state| Ok(state.runtime.cancel_pooled(context as u64)))?
        {
            endpoints.iter().any(|core| core.with(|state| Ok(state.cancel(context as u64))) == Ok(true));
        }
        Ok(())
    })
}

extern "C" fn getopt(_: *mut fid, _: c_int, _: c_int, _: Out, _: *mut usize) -> c_int {
    -FI_ENOPROTOOPT
}

extern "C" fn setopt(_: *mut fid, _: c_int, _: c_int, _: In, _: usize) -> c_int {
    -FI_ENOPROTOOPT
}
