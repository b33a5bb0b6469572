//! The way in when another libfabric loads this file as `libripstop-fi.so`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};

use ripstop_abi::*;

use crate::call::{Error, int};
use crate::info::alloc::Layout;
use crate::info::{self, API_VERSION, Host, PROVIDER_VERSION};
use crate::objects::fabric;

/// libfabric's own providers pass these when they look for another to stack themselves on.
const LAYERING_FLAGS: u64 = 0b1111 << 58;

struct Provider(UnsafeCell<fi_provider>);

// SAFETY: we never touch it. The libfabric that loads it keeps its own notes there, under its own lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: PROVIDER_VERSION,
    fi_version: API_VERSION,
    context: [0; 4],
    name: c"ripstop".as_ptr(),
    getinfo: Some(getinfo),
    fabric: Some(fabric::fi_fabric),
    cleanup: None,
}));

/// `fi_prov_ini`.
pub extern "C" fn provider() -> *mut fi_provider {
    PROVIDER.0.get()
}

unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> c_int {
    int(|| {
        if flags & LAYERING_FLAGS != 0 {
            return Err(Error(FI_ENODATA));
        }
        let hints = (hints, Layout::at_least(api_version));
        // SAFETY: the strings are null or valid, and the hints are at least as long as the program's API makes
        // them.
        unsafe { info::list(Host::Another, api_version, (node, service, flags), hints, out) }
    })
}
