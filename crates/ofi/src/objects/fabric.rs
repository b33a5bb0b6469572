//! The fabric: a provider name, the caller's API version, and the settings as they were when it opened.

use std::ffi::c_int;

use ripstop_abi::*;
use ripstop_runtime::Settings;

use crate::call::{Error, Result, array, check_flags, complain, int, invalid, non_null, text};
use crate::diagnostics::logging;
use crate::endpoint;
use crate::info::providers::{self, Provider};
use crate::objects::domain;
use crate::objects::eq;
use crate::objects::sets::{self, WaitSet};
use crate::objects::{Class, Object, class_of};

pub struct Fabric {
    pub provider: &'static Provider,
    /// It sets the sizes of the structures that calls through tables pass.
    pub api_version: u32,
    pub settings: Settings,
}

impl Class for Fabric {
    type Header = fid_fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
}

static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: domain::open,
    passive_ep: endpoint::passive::open,
    eq_open: eq::open,
    wait_open: sets::open_wait_set,
    trywait,
    domain2: domain::open_with_flags,
};

unsafe fn open(
    attr: *mut fi_fabric_attr,
    has_version: bool,
    out: *mut *mut fid_fabric,
    context: Opaque,
) -> Result {
    let settings = logging::settings(FI_EINVAL)?;
    // SAFETY: `attr` is null or valid, with names that are null or C strings, and `out` may be written.
    unsafe {
        let attr = non_null(attr)?;
        let name = text((*attr).prov_name).ok_or_else(|| invalid("fi_fabric needs a prov_name"))?;
        let unknown =
            || complain(FI_ENODEV, format_args!("no provider \"{name}\"; there are: {}", providers::names()));
        let provider = Provider::named(&name).ok_or_else(unknown)?;
        let settings = settings.for_provider(provider.name);
        let api_version = if has_version { (*attr).api_version } else { 0 }.max(version(1, 0));
        let header = |fid| fid_fabric { fid, ops: &OPS, api_version };
        Object::open(out, context, header, Fabric { provider, api_version, settings })
    }
}

pub unsafe extern "C" fn fi_fabric_1_0(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: Opaque,
) -> c_int {
    // SAFETY: `attr` is null or valid as far as version 1.0 goes, and `out` may be written.
    int(|| unsafe { open(attr, false, out, context) })
}

pub unsafe extern "C" fn fi_fabric(
    attr: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    context: Opaque,
) -> c_int {
    // SAFETY: `attr` is null or valid, and `out` may be written.
    int(|| unsafe { open(attr, true, out, context) })
}

pub unsafe extern "C" fn fi_fabric2(
    info: *mut fi_info,
    out: *mut *mut fid_fabric,
    flags: u64,
    context: Opaque,
) -> c_int {
    // SAFETY: `info` is null or valid, and `out` may be written.
    int(|| unsafe {
        check_flags(flags, 0).and_then(|()| open((*non_null(info)?).fabric_attr, true, out, context))
    })
}

unsafe extern "C" fn trywait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: the array has `count` open objects, each taken for the class that it says it is.
    int(|| unsafe {
        for &object in array(objects, count.try_into().map_err(|_| invalid("a negative count"))?)? {
            let may_sleep = match class_of(object)? {
                FI_CLASS_WAIT => Object::<WaitSet>::of(object).try_wait(),
                _ => sets::source(object)?.try_wait(),
            };
            may_sleep?.then_some(()).ok_or(Error(FI_EAGAIN))?;
        }
        Ok(())
    })
}
