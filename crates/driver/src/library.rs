//! Loading a libfabric, and asking what it offers.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::Path;
use std::ptr;

use ripstop_abi::*;

use crate::{Error, Hint, Result};

/// Old enough for the libfabric of any current distribution.
pub(crate) const API_VERSION: u32 = version(1, 17);

type GetInfo =
    unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, *const fi_info, *mut *mut fi_info) -> c_int;

/// A `libfabric.so.1`, which stays loaded until the process ends.
#[derive(Clone, Copy)]
pub struct Library {
    pub(crate) file: &'static libloading::Library,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
    tostr: unsafe extern "C" fn(In, u32) -> *const c_char,
    pub(crate) fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, Opaque) -> c_int,
}

/// One entry of `fi_getinfo`.
#[derive(Clone, Debug, serde::Serialize)]
#[allow(missing_docs)]
pub struct Offer {
    pub provider: String,
    pub endpoint_type: String,
    pub domain: String,
    pub address: String,
    pub capabilities: String,
}

/// What an endpoint is asked for, beyond tagged messages and RMA.
#[derive(Clone, Copy)]
pub struct Wishes<'a> {
    /// The provider's name.
    pub provider: &'a str,
    /// Its own address.
    pub node: Option<&'a str>,
    /// Asking for atomics may get a slower provider.
    pub atomics: bool,
    /// `FI_THREAD_SAFE` rather than `FI_THREAD_DOMAIN`.
    pub thread_safe: bool,
}

/// A list from the library.
pub(crate) struct Info(pub *mut fi_info, Library);

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is the library's, and nothing refers to it any more.
        unsafe { (self.1.freeinfo)(self.0) };
    }
}

/// # Safety
/// The pointer is null or a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: it is not null, and our caller promises that it is a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

impl Library {
    /// Loads a file that the user vouches is a libfabric.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: a libfabric has these functions with these types, and it is never unloaded.
        unsafe {
            let library: &_ = Box::leak(Box::new(libloading::Library::new(path)?));
            Ok(Library {
                file: library,
                getinfo: *library.get("fi_getinfo")?,
                dupinfo: *library.get("fi_dupinfo")?,
                freeinfo: *library.get("fi_freeinfo")?,
                strerror: *library.get("fi_strerror")?,
                tostr: *library.get("fi_tostr")?,
                fabric: *library.get("fi_fabric")?,
            })
        }
    }

    /// Turns a negative result into an error.
    #[inline]
    pub(crate) fn check(&self, call: &'static str, result: isize) -> Result<usize> {
        // SAFETY: it takes any number, and returns a C string.
        let reason = || unsafe { text((self.strerror)(-result as c_int)) };
        result.try_into().map_err(|_| Error::Call { call, reason: reason() })
    }

    fn get_info(&self, node: Option<&str>, hints: *const fi_info) -> Result<Info> {
        let node = node.and_then(|node| CString::new(node).ok());
        let (name, flags) = node.as_ref().map_or((ptr::null(), 0), |node| (node.as_ptr(), FI_SOURCE));
        let mut list = ptr::null_mut();
        // SAFETY: the hints are null or the library's own.
        let result = unsafe { (self.getinfo)(API_VERSION, name, ptr::null(), flags, hints, &mut list) };
        self.check("fi_getinfo", result as isize).map(|_| Info(list, *self))
    }

    fn empty_hints(&self) -> Info {
        // SAFETY: given null, it allocates an empty entry with every attribute.
        let hints = Info(unsafe { (self.dupinfo)(ptr::null()) }, *self);
        assert!(!hints.0.is_null(), "no memory for the hints");
        hints
    }

    /// What it lists when it is given these hints.
    pub fn offers(&self, hints: &[Hint]) -> Result<Vec<Offer>> {
        let given = self.empty_hints();
        // SAFETY: they are from `fi_dupinfo`.
        hints.iter().for_each(|hint| unsafe { hint.apply(given.0) });
        let list = self.get_info(None, if hints.is_empty() { ptr::null() } else { given.0 })?;
        // SAFETY: every entry has all its attributes, and `fi_tostr` is given what each type names.
        unsafe {
            let show = |value: In, kind| text((self.tostr)(value, kind));
            let entries = std::iter::successors(list.0.as_ref(), |entry| entry.next.as_ref());
            let offers = entries.map(|entry| {
                let all = show(ptr::from_ref(entry).cast(), FI_TYPE_INFO);
                Offer {
                    provider: text((*entry.fabric_attr).prov_name),
                    endpoint_type: show((&raw const (*entry.ep_attr).r#type).cast(), FI_TYPE_EP_TYPE),
                    domain: text((*entry.domain_attr).name),
                    address: all
                        .lines()
                        .find_map(|line| line.trim().strip_prefix("src_addr: "))
                        .unwrap_or("")
                        .into(),
                    capabilities: show((&raw const entry.caps).cast(), FI_TYPE_CAPS),
                }
            });
            Ok(offers.collect())
        }
    }

    /// The entries for an unconnected endpoint.
    pub(crate) fn find(&self, Wishes { provider, node, atomics, thread_safe }: Wishes<'_>) -> Result<Info> {
        let provider = CString::new(provider).unwrap_or_default();
        // SAFETY: the library allocates every attribute, and frees the name with them.
        let hints = unsafe {
            let hints = self.empty_hints();
            let info = &mut *hints.0;
            info.caps = FI_TAGGED | FI_RMA | if atomics { FI_ATOMIC } else { 0 };
            (*info.ep_attr).r#type = FI_EP_RDM;
            ((*info.tx_attr).msg_order, (*info.rx_attr).msg_order) = (FI_ORDER_SAS, FI_ORDER_SAS);
            (*info.domain_attr).mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
            (*info.domain_attr).threading = if thread_safe { FI_THREAD_SAFE } else { FI_THREAD_DOMAIN };
            (*info.fabric_attr).prov_name = libc::strdup(provider.as_ptr());
            hints
        };
        self.get_info(node, hints.0)
    }
}
