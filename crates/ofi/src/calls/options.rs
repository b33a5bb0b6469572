//! An endpoint's options, and `fi_cancel`.

use std::ffi::c_int;

use ripstop_abi::*;
use ripstop_engine::limits::{FRAME_PAYLOAD_MAX, RECEIVES_MAX, TRANSMITS_MAX};
use ripstop_runtime::NOTE_MAX;

use crate::call::{Error, Result, complain, copy_out, int, invalid, read, ssize, unsupported};
use crate::endpoint::{Core, Endpoint};
use crate::info::limits::message_max;
use crate::objects::Object;

pub const OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: not_scalable,
    rx_ctx: not_scalable,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
    export_xpu: unsupported,
};

extern "C" fn not_scalable<Attr>(_: Ep, _: c_int, _: *mut Attr, _: *mut Ep, _: Opaque) -> c_int {
    int::<()>(|| Err(complain(FI_ENOSYS, "only an endpoint from fi_scalable_ep has contexts")))
}

/// An operation that has already ended is no error: its entry is on its way.
unsafe extern "C" fn cancel(ep: *mut fid, context: Opaque) -> isize {
    // SAFETY: the call came through the table of an open endpoint.
    let endpoint = unsafe { Object::<Endpoint>::of(ep) };
    ssize(|| match endpoint.domain.triggers.cancel(&endpoint.core, context) {
        true => Ok(()),
        false => endpoint.core.with(|state| Ok(state.cancel(context as u64))).map(drop),
    })
}

/// The options that are limits of ours. A caller may promise to stay below one, which changes nothing.
pub(crate) fn limit(level: c_int, option: c_int, endpoint_type: u32) -> Result<usize> {
    match option {
        _ if level != FI_OPT_ENDPOINT => Err(Error(FI_ENOPROTOOPT)),
        FI_OPT_CM_DATA_SIZE if endpoint_type == FI_EP_MSG => Ok(NOTE_MAX),
        FI_OPT_TX_SIZE => Ok(TRANSMITS_MAX),
        FI_OPT_RX_SIZE => Ok(RECEIVES_MAX),
        FI_OPT_MAX_MSG_SIZE..=FI_OPT_MAX_RMA_SIZE => Ok(message_max(endpoint_type)),
        FI_OPT_MAX_ATOMIC_SIZE..=FI_OPT_INJECT_ATOMIC_SIZE => Ok(FRAME_PAYLOAD_MAX),
        _ => Err(Error(FI_ENOPROTOOPT)),
    }
}

/// # Safety
/// As [`copy_out`].
pub(crate) unsafe fn write_size(value: usize, out: Out, len: *mut usize) -> Result {
    // SAFETY: our caller promises that `out` has room for as many bytes as `len` says.
    unsafe { copy_out(&value.to_ne_bytes(), out, len) }?.then_some(()).ok_or(Error(FI_ETOOSMALL))
}

unsafe extern "C" fn getopt(ep: *mut fid, level: c_int, option: c_int, out: Out, len: *mut usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and `out` has the room that `len` says.
    int(|| unsafe {
        let endpoint = Object::<Endpoint>::of(ep);
        if (level, option) == (FI_OPT_ENDPOINT, FI_OPT_FIREWALL_ADDR) {
            // The header says `bool`, but libfabric writes an `int`, and Mercury reads one.
            let value = c_int::from(endpoint.core.with(|state| Ok(state.runtime.is_firewalled()))?);
            return copy_out(&value.to_ne_bytes(), out, len)?.then_some(()).ok_or(Error(FI_ETOOSMALL));
        }
        let value = match (level, option) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => endpoint.core.with(|state| Ok(state.min_multi_recv)),
            (FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE..=FI_OPT_INJECT_RMA_SIZE) => {
                endpoint.core.with(|state| Ok(state.runtime.inject_max()))
            }
            _ => limit(level, option, endpoint.endpoint_type),
        };
        write_size(value?, out, len)
    })
}

unsafe extern "C" fn setopt(ep: *mut fid, level: c_int, option: c_int, value: In, len: usize) -> c_int {
    // SAFETY: the call came through the table of an open endpoint, and the value is read only if it is long
    // enough.
    int(|| unsafe {
        let size = || {
            if len == size_of::<usize>() {
                read(value.cast::<usize>())
            } else {
                Err(invalid("the option is a size_t"))
            }
        };
        match (level, option) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => {
                let set = |core: &Core| core.with(|state| size().map(|size| state.min_multi_recv = size));
                Object::<Endpoint>::of(ep).cores().try_for_each(set)
            }
            (FI_OPT_ENDPOINT, FI_OPT_INJECT_MSG_SIZE..=FI_OPT_INJECT_RMA_SIZE)
                if Object::<Endpoint>::of(ep).core.with(|state| Ok(state.runtime.inject_max()))?
                    >= size()? =>
            {
                Ok(())
            }
            // We never call CUDA, whether or not we may.
            (FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED) => Ok(()),
            _ if limit(level, option, Object::<Endpoint>::of(ep).endpoint_type)? >= size()? => Ok(()),
            _ => Err(invalid("the option is above our limit")),
        }
    })
}
