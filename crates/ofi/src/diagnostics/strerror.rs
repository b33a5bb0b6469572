//! The texts for error numbers, ours and libfabric's.

use std::ffi::{CStr, c_char, c_int};

use ripstop_abi::*;

use crate::call::copy_text;

/// `prov_errno`: the operation had no effect at any peer, and will have none.
pub const NEVER_LEFT: c_int = 1;
/// `prov_errno`: the peer may have seen the operation, or a part of a write.
pub const OUTCOME_UNKNOWN: c_int = 2;

pub extern "C" fn fi_strerror(number: c_int) -> *const c_char {
    let text = match number.saturating_abs() {
        // SAFETY: it takes any number, and its text lives at least until this thread's next call.
        number if number < FI_EOTHER => return unsafe { libc::strerror(number) },
        FI_ETOOSMALL => c"The buffer is too small",
        FI_EOPBADSTATE => c"Not allowed in the object's present state",
        FI_EAVAIL => c"An error entry is waiting",
        FI_EBADFLAGS => c"Unsupported flags",
        FI_ENOEQ => c"No event queue is bound",
        FI_EDOMAIN => c"The object is of another domain",
        FI_ENOCQ => c"No completion queue is bound",
        FI_ECRC => c"A checksum did not match",
        FI_ETRUNC => c"The message was truncated",
        FI_ENOKEY => c"The key is not available",
        FI_ENOAV => c"No address vector is bound",
        FI_EOVERRUN => c"A queue has overflowed",
        FI_ENORX => c"The peer has no receive posted",
        FI_ENOMR => c"No more memory can be registered",
        FI_EFIREWALLADDR => c"The peer is behind a firewall",
        _ => c"Unspecified error",
    };
    text.as_ptr()
}

pub fn describe(prov_errno: c_int) -> &'static CStr {
    match prov_errno {
        NEVER_LEFT => c"never left: the operation had no effect at the peer",
        OUTCOME_UNKNOWN => c"outcome unknown: the peer may have seen the operation",
        _ => c"no further detail",
    }
}

/// `fi_cq_strerror` and `fi_eq_strerror`.
pub unsafe extern "C" fn queue_strerror<Q>(
    _: Q,
    prov_errno: c_int,
    _: In,
    buffer: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = describe(prov_errno);
    // SAFETY: the buffer is null or has `len` bytes.
    unsafe { copy_text(text.to_bytes(), buffer, len) };
    if buffer.is_null() || len == 0 { text.as_ptr() } else { buffer }
}
